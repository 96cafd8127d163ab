//! The maximum and the sum of each window of images `[n, c, h, w]`.

use super::{apply_wide, elements, gradient_kernel};
use crate::backend::host_kernels;
use crate::dtype::{DType, Number};
use crate::error::Result;
use crate::ir::{Attribute, Attributes, Op, Order, Precision, Signature, Span, Type, Types, Window};
use crate::ops::{Operand, Side, stack, where_};
use crate::shape::{AxisList, Size, Sizes};
use crate::tensor::heavy::{Batch, Definition, GradientStep, Gradients};
use crate::tensor::{Tensor, apply};
use std::sync::Arc;

#[derive(Clone)]
pub(crate) struct Pool {
    window: Arc<Window<Size>>,
    is_max: bool,
    /// Whether it also gives the `i32` position of each maximum in its window.
    has_taps: bool,
}

/// From the gradient, and for maxima their taps, to images of this shape.
pub(crate) struct PoolGradient(pub Pool, pub Sizes);

impl Pool {
    pub fn max(window: Arc<Window<Size>>, has_taps: bool) -> Self {
        Self { window, is_max: true, has_taps }
    }

    pub fn sum(window: Arc<Window<Size>>) -> Self {
        Self { window, is_max: false, has_taps: false }
    }

    fn mapped(&self, map: &dyn Fn(&Size) -> Size) -> Self {
        Self { window: self.window.map(map).into(), ..*self }
    }
}

impl Signature for Pool {
    host_kernels!(&POOLING);

    fn name(&self) -> &'static str {
        if self.is_max { "max_pool" } else { "sum_pool" }
    }

    fn attributes(&self) -> Attributes {
        [("window", Attribute::Window(self.window.clone())), ("taps", Attribute::Flag(self.has_taps))].into()
    }

    fn map_sizes(&self, map: &dyn Fn(&Size) -> Size) -> Option<Arc<dyn Signature>> {
        Some(Arc::new(self.mapped(map)))
    }

    fn infer(&self, operands: &[&Type], precision: Precision) -> Result<Types> {
        let [height, width] = self.window.output(&operands[0].shape[2..])?;
        let pooled = operands[0].resized(2, height).resized(3, width);
        let types = [precision.result].into_iter().chain(self.has_taps.then_some(DType::I32));
        Ok(types.map(|dtype| Type::new(dtype, &pooled.shape)).collect())
    }

    fn flops(&self, operands: &[AxisList], _: &[AxisList]) -> u64 {
        elements(&operands[0])
    }

    fn order(&self, _: &Type) -> Order<'_> {
        Order::LikeLastOperand
    }

    fn first_result_only(&self) -> Option<Arc<dyn Signature>> {
        self.has_taps.then(|| Arc::new(Self { has_taps: false, ..self.clone() }) as _)
    }
}

impl Definition for Pool {
    fn decompose(&self, operands: &[Tensor]) -> Result<Option<Vec<Tensor>>> {
        let x = &operands[0];
        if !self.is_max {
            return Ok(Some(vec![stack(&taps(&self.window, x, &0.side())?, 0).sum(0)]));
        }
        let lowest =
            Number::Float(f64::NEG_INFINITY).cast(if x.dtype() == DType::Bool { DType::U8 } else { x.dtype() });
        let first_largest = |best: Tensor, next: Tensor| where_(&(best.ge(&next) | best.is_nan()), &best, &next);
        Ok(Some(Vec::from_iter(taps(&self.window, x, &Side::Number(lowest))?.into_iter().reduce(first_largest))))
    }

    fn gradient(&self, step: &GradientStep) -> Result<Option<Gradients>> {
        if !step.can_use_kernels() || self.is_max && !self.has_taps {
            return Ok(None);
        }
        let (g, images) = (step.gradient(0), step.operands[0].ty()?.shape.clone());
        let operands = Vec::from_iter([&g].into_iter().chain(&step.results[1..]));
        Ok(Some(vec![Some(apply_wide(PoolGradient(self.clone(), images), &operands)?)]))
    }

    fn batch(&self, batch: &Batch) -> Result<Option<Vec<Tensor>>> {
        batch.merged(self.clone(), 1)
    }
}

impl Signature for PoolGradient {
    host_kernels!(&POOLING);

    fn name(&self) -> &'static str {
        if self.0.is_max { "max_pool_gradient" } else { "sum_pool_gradient" }
    }

    fn attributes(&self) -> Attributes {
        [("window", Attribute::Window(self.0.window.clone())), ("shape", Attribute::Shape(self.1.clone()))].into()
    }

    fn map_sizes(&self, map: &dyn Fn(&Size) -> Size) -> Option<Arc<dyn Signature>> {
        Some(Arc::new(Self(self.0.mapped(map), self.1.iter().map(map).collect())))
    }

    fn infer(&self, _: &[&Type], precision: Precision) -> Result<Types> {
        Ok([Type::new(precision.result, &self.1)].into())
    }

    fn flops(&self, operands: &[AxisList], _: &[AxisList]) -> u64 {
        elements(&operands[0])
    }

    fn order(&self, _: &Type) -> Order<'_> {
        Order::LikeLastOperand
    }
}

gradient_kernel!(PoolGradient, |self, batch| {
    batch.merged(Self(self.0.clone(), batch.merged_shape(&self.1)), batch.operands.len())
});

/// For each tap of the window, the element that it meets at each output position.
pub(super) fn taps(window: &Window<Size>, images: &Tensor, padding: &Side) -> Result<Vec<Tensor>> {
    let output = window.output(&images.ty()?.shape[2..])?;
    let pad = |x: Tensor, side: usize| x.padded(2 + side, &window.before[side], &window.after[side], padding);
    let along = |x: &Tensor, side: usize, tap: usize| {
        let (start, step) = ((tap * window.dilation[side]).into(), window.stride[side] as i64);
        apply(Op::Slice(Span { axis: 2 + side, start, step, len: output[side].clone() }), &[x])
    };
    let (padded, [height, width]) = ((0..2).try_fold(images.clone(), pad)?, window.kernel);
    (0..height * width).map(|tap| along(&along(&padded, 0, tap / width)?, 1, tap % width)).collect()
}
