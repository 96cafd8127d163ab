//! Weighted sums of slices along one axis, as every interpolation is.

use super::{apply, elements, gradient_kernel, sizeless};
use crate::backend::host_kernels;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ir::{Attribute, Attributes, Order, Precision, Signature, Type, Types};
use crate::shape::guards::all_equal;
use crate::shape::{AxisList, Size, Sizes};
use crate::tensor::Tensor;
use crate::tensor::heavy::{Batch, Definition, GradientStep, Gradients, Row};
use std::sync::Arc;

/// Up to so many taps, adding their terms one by one is cheaper than holding them all.
const FEW_TAPS: i64 = 4;

/// Takes `i64` positions and their weights, both `[taps, new size]`, and then the tensor. A weight of 0 takes nothing from
/// its element, even NaN.
#[derive(Clone, Copy)]
pub(crate) struct Resample {
    pub axis: usize,
}

impl Signature for Resample {
    host_kernels!(&RESAMPLE);
    sizeless!();

    fn name(&self) -> &'static str {
        "resample"
    }

    fn attributes(&self) -> Attributes {
        [("axis", Attribute::Count(self.axis as u64))].into()
    }

    fn infer(&self, operands: &[&Type], precision: Precision) -> Result<Types> {
        let (positions, weights, x) = (operands[0], operands[1], operands[2]);
        let are_taps = positions.dtype == DType::I64 && positions.rank() == 2 && weights.dtype.is_float();
        let fits =
            are_taps && all_equal(&positions.shape, &weights.shape) && x.dtype.is_float() && self.axis < x.rank();
        ensure!(fits, Shape, "cannot resample axis {} of {x} at {positions} with the weights {weights}", self.axis);
        Ok([Type::new(precision.result, &x.resized(self.axis, positions.shape[1].clone()).shape)].into())
    }

    fn flops(&self, operands: &[AxisList], results: &[AxisList]) -> u64 {
        2 * operands[0][0] as u64 * elements(&results[0])
    }

    fn order(&self, _: &Type) -> Order<'_> {
        Order::LikeLastOperand
    }
}

impl Definition for Resample {
    fn decompose(&self, operands: &[Tensor]) -> Result<Option<Vec<Tensor>>> {
        let (positions, x, axis) = (&operands[0], &operands[2], self.axis);
        let weights = operands[1].with_trailing_axes(x.rank().saturating_sub(axis + 1));
        let term = |tap: i64| weights.select(0, tap).chain(x.index_select(axis, &positions.select(0, tap)));
        Ok(Some(vec![match positions.ty()?.shape[0].constant() {
            Some(taps @ 1..=FEW_TAPS) => (1..taps).fold(term(0), |sum, tap| sum + term(tap)),
            _ => weights.chain(x.index_select(axis, positions)).sum(axis),
        }]))
    }

    fn gradient(&self, step: &GradientStep) -> Result<Option<Gradients>> {
        if !step.can_use_kernels() || step.wanted[1] {
            return Ok(None);
        }
        let gradient = ResampleGradient(*self, step.operands[2].ty()?.shape.clone());
        let of_x = apply(gradient, DType::F32, &[&step.operands[0], &step.operands[1], &step.gradient(0)])?;
        Ok(Some(vec![None, None, Some(of_x)]))
    }

    fn batch(&self, batch: &Batch) -> Result<Option<Vec<Tensor>>> {
        let [Row::Shared(positions), Row::Shared(weights), Row::Each(x)] = batch.operands else { return Ok(None) };
        Ok(Some(vec![apply(Self { axis: self.axis + 1 }, batch.heavy.precision.result, &[positions, weights, x])?]))
    }
}

/// From the positions, the weights and the result's gradient, to that of a tensor of this shape.
struct ResampleGradient(Resample, Sizes);

impl Signature for ResampleGradient {
    host_kernels!(&RESAMPLE);

    fn name(&self) -> &'static str {
        "resample_gradient"
    }

    fn attributes(&self) -> Attributes {
        [("axis", Attribute::Count(self.0.axis as u64)), ("shape", Attribute::Shape(self.1.clone()))].into()
    }

    fn map_sizes(&self, map: &dyn Fn(&Size) -> Size) -> Option<Arc<dyn Signature>> {
        Some(Arc::new(Self(self.0, self.1.iter().map(map).collect())))
    }

    fn infer(&self, operands: &[&Type], precision: Precision) -> Result<Types> {
        let (x, gradient) = (Type::new(precision.result, &self.1), operands[2]);
        let result = self.0.infer(&[operands[0], operands[1], &x], precision)?.remove(0);
        ensure!(all_equal(&result.shape, &gradient.shape), Shape, "the gradient must be {result}, not {gradient}");
        Ok([x].into())
    }

    fn flops(&self, operands: &[AxisList], _: &[AxisList]) -> u64 {
        self.0.flops(operands, &operands[2..])
    }

    fn order(&self, _: &Type) -> Order<'_> {
        Order::LikeLastOperand
    }
}

gradient_kernel!(ResampleGradient, |self, _batch| Ok(None));
