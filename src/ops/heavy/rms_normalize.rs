//! Scales each row of the last axis to a root mean square of 1.

use super::{apply_wide, elements, gradient_kernel, sizeless};
use crate::dtype::Number;
use crate::error::{Result, ensure};
use crate::ir::{Attribute, Attributes, Fusion, Precision, Signature, Type, Types};
use crate::ops::range::{inverse_root, largest_along, range_factor};
use crate::shape::guards::all_equal;
use crate::shape::{AxisList, Size};
use crate::tensor::Tensor;
use crate::tensor::heavy::{Batch, Definition, GradientStep, Gradients};
use smallvec::smallvec;

/// Gives `x * scale`, and for each row `scale = 1 / sqrt(mean(x * x) + epsilon)`.
pub(crate) struct RmsNormalize {
    pub epsilon: f64,
}

/// The type of the scales of the rows of `x`.
fn scales_type(x: &Type, precision: Precision) -> Result<Type> {
    ensure!(x.rank() > 0, Shape, "a tensor without axes has no rows to normalise");
    Ok(Type::new(precision.accumulator, &x.shape).resized(x.rank() - 1, Size::ONE))
}

impl Signature for RmsNormalize {
    sizeless!();

    fn name(&self) -> &'static str {
        "rms_normalize"
    }

    fn attributes(&self) -> Attributes {
        [("epsilon", Attribute::Number(Number::Float(self.epsilon)))].into()
    }

    fn infer(&self, operands: &[&Type], precision: Precision) -> Result<Types> {
        Ok(smallvec![Type::new(precision.result, &operands[0].shape), scales_type(operands[0], precision)?])
    }

    fn flops(&self, operands: &[AxisList], _: &[AxisList]) -> u64 {
        elements(&operands[0])
    }

    fn fusion(&self) -> Fusion {
        Fusion::Rows
    }
}

impl Definition for RmsNormalize {
    fn decompose(&self, operands: &[Tensor]) -> Result<Option<Vec<Tensor>>> {
        let x = &operands[0];
        let factor = range_factor(&largest_along(x, &[x.rank() - 1]), self.epsilon);
        let x = x * &factor;
        Ok(Some(vec![&x * inverse_root(&(x.square().sum_keepdim(-1) / x.dim(-1)), &factor, self.epsilon)]))
    }

    fn gradient(&self, step: &GradientStep) -> Result<Option<Gradients>> {
        if !step.can_use_kernels() {
            return Ok(None);
        }
        let kernel = RmsNormalizeGradient { epsilon: self.epsilon };
        Ok(Some(vec![Some(apply_wide(kernel, &[&step.gradient(0), &step.operands[0], &step.results[1]])?)]))
    }

    fn batch(&self, batch: &Batch) -> Result<Option<Vec<Tensor>>> {
        batch.apply(&batch.stacks()?).map(Some)
    }
}

/// From the gradient, `x` and the scales. With `x` and `epsilon`, a kernel can recompute a scale that does not fit `f32`.
pub(crate) struct RmsNormalizeGradient {
    pub epsilon: f64,
}

impl Signature for RmsNormalizeGradient {
    sizeless!();

    fn name(&self) -> &'static str {
        "rms_normalize_gradient"
    }

    fn attributes(&self) -> Attributes {
        [("epsilon", Attribute::Number(Number::Float(self.epsilon)))].into()
    }

    fn infer(&self, operands: &[&Type], precision: Precision) -> Result<Types> {
        let (gradient, x, scales) = (operands[0], operands[1], operands[2]);
        let fits = all_equal(&gradient.shape, &x.shape) && all_equal(&scales.shape, &scales_type(x, precision)?.shape);
        ensure!(fits, Shape, "the gradient {gradient} and the scales {scales} do not fit the rows of {x}");
        Ok([Type::new(precision.result, &x.shape)].into())
    }

    fn flops(&self, operands: &[AxisList], _: &[AxisList]) -> u64 {
        elements(&operands[0])
    }

    fn fusion(&self) -> Fusion {
        Fusion::Rows
    }
}

gradient_kernel!(RmsNormalizeGradient, |self, batch| batch.apply(&batch.stacks()?).map(Some));
