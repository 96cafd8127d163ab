//! Softmax and its logarithm, along the last axis.

use super::{elements, sizeless};
use crate::error::Result;
use crate::ir::{Attributes, Fusion, Precision, Signature, Type, Types};
use crate::ops::reduce::shift;
use crate::shape::AxisList;
use crate::tensor::Tensor;
use crate::tensor::heavy::{Batch, Definition, GradientStep, Gradients};

pub(crate) type Softmax = Exponentials<false>;
pub(crate) type LogSoftmax = Exponentials<true>;

#[derive(Default)]
pub(crate) struct Exponentials<const IS_LOG: bool>;

impl<const IS_LOG: bool> Signature for Exponentials<IS_LOG> {
    sizeless!();

    fn name(&self) -> &'static str {
        if IS_LOG { "log_softmax" } else { "softmax" }
    }

    fn attributes(&self) -> Attributes {
        Attributes::default()
    }

    fn infer(&self, operands: &[&Type], precision: Precision) -> Result<Types> {
        Ok([Type::new(precision.result, &operands[0].shape)].into())
    }

    fn flops(&self, operands: &[AxisList], _: &[AxisList]) -> u64 {
        elements(&operands[0])
    }

    fn fusion(&self) -> Fusion {
        Fusion::Rows
    }
}

impl<const IS_LOG: bool> Definition for Exponentials<IS_LOG> {
    fn decompose(&self, operands: &[Tensor]) -> Result<Option<Vec<Tensor>>> {
        let shifted = shifted(&operands[0])?;
        let powers = shifted.exp();
        let total = powers.sum_keepdim(-1);
        Ok(Some(vec![if IS_LOG { shifted - total.log() } else { powers / total }]))
    }

    fn gradient(&self, step: &GradientStep) -> Result<Option<Gradients>> {
        let (g, y) = (&step.gradient(0).widened(), &step.results[0].widened());
        let gradient =
            if IS_LOG { g - g.sum_keepdim(-1).chain(y.exp()) } else { (g - g.chain(y).sum_keepdim(-1)).chain(y) };
        Ok(Some(vec![Some(gradient)]))
    }

    fn batch(&self, batch: &Batch) -> Result<Option<Vec<Tensor>>> {
        batch.apply(&batch.stacks()?).map(Some)
    }
}

/// Less the largest element of each row, so that its exponential cannot overflow.
pub(super) fn shifted(x: &Tensor) -> Result<Tensor> {
    Ok(x - shift(x, &[x.ty()?.rank() - 1][..].into())?)
}
