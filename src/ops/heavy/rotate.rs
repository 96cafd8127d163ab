//! Turning pairs of features, for rotary positions.

use super::{apply, elements, sizeless};
use crate::backend::host_kernels;
use crate::error::{Result, ensure};
use crate::ir::{Attribute, Attributes, Precision, Signature, Type, Types};
use crate::ops::{concat, stack};
use crate::shape::AxisList;
use crate::shape::guards::{all_equal, equal};
use crate::tensor::Tensor;
use crate::tensor::heavy::{Batch, Definition, GradientStep, Gradients};

/// Takes `[.., 2 * pairs]`, and a cosine and a sine `[.., pairs]`.
#[derive(Clone, Copy)]
pub(crate) struct Rotate {
    /// Whether a pair is two neighbours, and not the same feature of each half.
    pub interleaved: bool,
}

impl Signature for Rotate {
    host_kernels!(&ROTATE);
    sizeless!();

    fn name(&self) -> &'static str {
        "rotate"
    }

    fn attributes(&self) -> Attributes {
        [("interleaved", Attribute::Flag(self.interleaved))].into()
    }

    fn infer(&self, operands: &[&Type], precision: Precision) -> Result<Types> {
        let [x, cos, sin] = [0, 1, 2].map(|position| &operands[position].shape);
        let fits = x.split_last().zip(cos.split_last()).is_some_and(|((features, rows), (pairs, others))| {
            all_equal(rows, others) && equal(features, &(pairs * 2)) && all_equal(cos, sin)
        });
        ensure!(fits, Shape, "{} needs a cosine and a sine for each pair, not {}", operands[0], operands[1]);
        Ok([Type::new(precision.result, x)].into())
    }

    fn flops(&self, _: &[AxisList], results: &[AxisList]) -> u64 {
        3 * elements(&results[0])
    }
}

impl Definition for Rotate {
    fn decompose(&self, operands: &[Tensor]) -> Result<Option<Vec<Tensor>>> {
        let ([x, cos, sin], pairs) = ([0, 1, 2].map(|position| &operands[position]), operands[1].dim(-1));
        let [a, b] = [0, 1].map(|side| match self.interleaved {
            true => x.unflatten(-1, (pairs, 2)).select(-1, side),
            false => x.narrow(-1, pairs * side, pairs),
        });
        let turned = [&a * cos - &b * sin, b * cos + a * sin];
        Ok(Some(vec![if self.interleaved { stack(&turned, -1) } else { concat(&turned, -1) }.reshape(x.shape())]))
    }

    fn gradient(&self, step: &GradientStep) -> Result<Option<Gradients>> {
        if step.wanted[1..].contains(&true) {
            return Ok(None);
        }
        let g = step.gradient(0);
        Ok(Some(vec![
            Some(apply(*self, g.dtype().widened(), &[&g, &step.operands[1], &-&step.operands[2]])?),
            None,
            None,
        ]))
    }

    fn batch(&self, batch: &Batch) -> Result<Option<Vec<Tensor>>> {
        batch.apply(&batch.stacks()?).map(Some)
    }
}
