//! Shifts and scales each row of the last axis to a mean of 0 and a variance of 1.

use super::{apply_wide, elements, gradient_kernel, sizeless};
use crate::dtype::Number;
use crate::error::Result;
use crate::ir::{Attribute, Attributes, Fusion, Precision, Signature, Type, Types, alike};
use crate::ops::range::Centred;
use crate::shape::{AxisList, Size};
use crate::tensor::Tensor;
use crate::tensor::heavy::{Batch, Definition, GradientStep, Gradients};
use smallvec::smallvec;

/// Gives the normal rows, and the reciprocal deviation of each.
pub(crate) struct Normalize {
    pub epsilon: f64,
}

impl Signature for Normalize {
    sizeless!();

    fn name(&self) -> &'static str {
        "normalize"
    }

    fn attributes(&self) -> Attributes {
        [("epsilon", Attribute::Number(Number::Float(self.epsilon)))].into()
    }

    fn infer(&self, operands: &[&Type], precision: Precision) -> Result<Types> {
        let x = Type::new(precision.accumulator, &operands[0].shape);
        Ok(smallvec![Type::new(precision.result, &x.shape), x.resized(x.rank() - 1, Size::ONE)])
    }

    fn flops(&self, operands: &[AxisList], _: &[AxisList]) -> u64 {
        elements(&operands[0])
    }

    fn fusion(&self) -> Fusion {
        Fusion::Rows
    }
}

impl Definition for Normalize {
    fn decompose(&self, operands: &[Tensor]) -> Result<Option<Vec<Tensor>>> {
        let axes = [operands[0].rank() - 1];
        let centred = Centred::new(&operands[0], &axes, self.epsilon);
        Ok(Some(vec![&centred.deviations * centred.scale(&centred.variance(&axes, 0), self.epsilon)]))
    }

    fn gradient(&self, step: &GradientStep) -> Result<Option<Gradients>> {
        let kernel = || apply_wide(NormalizeGradient, &[&step.gradient(0), &step.results[0], &step.results[1]]);
        step.can_use_kernels().then(|| Ok(vec![Some(kernel()?)])).transpose()
    }

    fn batch(&self, batch: &Batch) -> Result<Option<Vec<Tensor>>> {
        batch.apply(&batch.stacks()?).map(Some)
    }
}

/// From the gradient and the two results.
pub(crate) struct NormalizeGradient;

impl Signature for NormalizeGradient {
    sizeless!();

    fn name(&self) -> &'static str {
        "normalize_gradient"
    }

    fn attributes(&self) -> Attributes {
        Attributes::default()
    }

    fn infer(&self, operands: &[&Type], precision: Precision) -> Result<Types> {
        Ok([Type::new(precision.result, &alike(operands[0], operands[1])?.shape)].into())
    }

    fn flops(&self, operands: &[AxisList], _: &[AxisList]) -> u64 {
        elements(&operands[0])
    }

    fn fusion(&self) -> Fusion {
        Fusion::Rows
    }
}

gradient_kernel!(NormalizeGradient, |self, batch| batch.apply(&batch.stacks()?).map(Some));
