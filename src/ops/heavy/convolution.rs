//! Convolution of images `[n, c, h, w]` with weights `[o, c / groups, kh, kw]`, and its two gradients. That for the images
//! is also the transposed convolution.

use super::pooling::taps;
use super::{apply_wide, elements, gradient_kernel};
use crate::backend::host_kernels;
use crate::error::{Result, ensure};
use crate::ir::{Attribute, Attributes, Fusion, Op, Order, Precision, Signature, Span, Type, Types, Window};
use crate::ops::{Operand, stack};
use crate::shape::guards::equal;
use crate::shape::{AxisList, Size, Sizes};
use crate::tensor::heavy::{Batch, Definition, GradientStep, Gradients};
use crate::tensor::{Tensor, apply};
use std::sync::Arc;

#[derive(Clone)]
pub(crate) struct Conv {
    pub window: Arc<Window<Size>>,
    pub groups: usize,
}

/// From the gradient and the weights, to images of this shape.
pub(crate) struct ConvInputGradient(pub Conv, pub Sizes);

/// From the gradient and the images, to weights of this shape.
pub(crate) struct ConvWeightGradient(pub Conv, pub Sizes);

impl Conv {
    fn mapped(&self, map: &dyn Fn(&Size) -> Size) -> Self {
        Self { window: self.window.map(map).into(), groups: self.groups }
    }

    fn attributes_with(&self, shape: &Sizes) -> Attributes {
        let mut attributes = self.attributes();
        attributes.0.push(("shape", Attribute::Shape(shape.clone())));
        attributes
    }

    fn convolve(&self, images: &Tensor, weights: &Tensor) -> Result<Tensor> {
        let patches = stack(&taps(&self.window, images, &0.side())?, 2);
        let (batch, filters, height, width) = (images.dim(0), weights.dim(0), patches.dim(3), patches.dim(4));
        let depth = weights.dim(1) * patches.dim(2);
        let weights = weights.reshape((self.groups, filters / self.groups, depth));
        let sums = weights.matmul(&patches.reshape((batch, self.groups, depth, height * width)));
        Ok(sums.reshape((batch, filters, height, width)))
    }

    fn weight_gradient(&self, weights: &Tensor, gradient: &Tensor, images: &Tensor) -> Result<Tensor> {
        apply_wide(ConvWeightGradient(self.clone(), weights.ty()?.shape.clone()), &[gradient, images])
    }
}

fn multiplications(outputs: &AxisList, weights: &AxisList) -> u64 {
    elements(outputs) * (elements(weights) / weights[0].max(1) as u64)
}

impl Signature for Conv {
    host_kernels!(&CONVOLUTION);

    fn name(&self) -> &'static str {
        "conv"
    }

    fn attributes(&self) -> Attributes {
        [("window", Attribute::Window(self.window.clone())), ("groups", Attribute::Count(self.groups as u64))].into()
    }

    fn map_sizes(&self, map: &dyn Fn(&Size) -> Size) -> Option<Arc<dyn Signature>> {
        Some(Arc::new(self.mapped(map)))
    }

    fn infer(&self, operands: &[&Type], precision: Precision) -> Result<Types> {
        let (images, weights, groups) = (&operands[0].shape, &operands[1].shape, self.groups);
        let (channels, filters, wanted) = (&images[1], &weights[0], &weights[1] * &groups.into());
        ensure!(equal(channels, &wanted), Shape, "the images have {channels} channels but the weights expect {wanted}");
        let whole = equal(&(&filters.floor_div(&groups.into()) * &groups.into()), filters);
        ensure!(whole, Shape, "{filters} output channels do not divide into {groups} groups");
        let [height, width] = self.window.output(&images[2..])?;
        Ok([Type::new(precision.result, &[images[0].clone(), filters.clone(), height, width])].into())
    }

    fn flops(&self, operands: &[AxisList], results: &[AxisList]) -> u64 {
        2 * multiplications(&results[0], &operands[1])
    }

    fn fusion(&self) -> Fusion {
        Fusion::Channels
    }

    fn order<'a>(&'a self, images: &'a Type) -> Order<'a> {
        Order::Images { shape: &images.shape, groups: self.groups }
    }
}

impl Definition for Conv {
    fn decompose(&self, operands: &[Tensor]) -> Result<Option<Vec<Tensor>>> {
        Ok(Some(vec![self.convolve(&operands[0], &operands[1])?]))
    }

    fn gradient(&self, step: &GradientStep) -> Result<Option<Gradients>> {
        let (images, weights, g) = (&step.operands[0], &step.operands[1], &step.gradient(0));
        let rule = |side| match side {
            0 => apply_wide(ConvInputGradient(self.clone(), images.ty()?.shape.clone()), &[g, weights]),
            _ => self.weight_gradient(weights, g, images),
        };
        step.can_use_kernels().then(|| step.each(rule)).transpose()
    }

    fn batch(&self, batch: &Batch) -> Result<Option<Vec<Tensor>>> {
        batch.merged(self.clone(), 1)
    }
}

impl Signature for ConvInputGradient {
    host_kernels!(&CONVOLUTION);

    fn name(&self) -> &'static str {
        "conv_input_gradient"
    }

    fn attributes(&self) -> Attributes {
        self.0.attributes_with(&self.1)
    }

    fn map_sizes(&self, map: &dyn Fn(&Size) -> Size) -> Option<Arc<dyn Signature>> {
        Some(Arc::new(Self(self.0.mapped(map), self.1.iter().map(map).collect())))
    }

    fn infer(&self, _: &[&Type], precision: Precision) -> Result<Types> {
        Ok([Type::new(precision.result, &self.1)].into())
    }

    fn flops(&self, operands: &[AxisList], _: &[AxisList]) -> u64 {
        2 * multiplications(&operands[0], &operands[1])
    }

    fn order(&self, _: &Type) -> Order<'_> {
        Order::Images { shape: &self.1, groups: self.0.groups }
    }
}

impl Definition for ConvInputGradient {
    /// It is a plain convolution, with mirrored weights, over pixels that are spaced out by zeros.
    fn decompose(&self, operands: &[Tensor]) -> Result<Option<Vec<Tensor>>> {
        let (Self(Conv { window, groups }, shape), mut spaced, weights) = (self, operands[0].clone(), &operands[1]);
        for side in 0..2 {
            let (margin, before) = (window.reach(side) - 1, &window.before[side]);
            let len = &(&(&shape[2 + side] + before) + &window.after[side]) + margin;
            let span = Span { axis: 2 + side, start: margin.into(), step: window.stride[side] as i64, len };
            spaced = apply(Op::Unslice(span), &[&spaced])?.part(2 + side, before.clone(), &shape[2 + side] + margin)?;
        }
        let by_group =
            weights.reshape((*groups, weights.dim(0) / *groups, weights.dim(1), weights.dim(2), weights.dim(3)));
        let none = || [Size::ZERO, Size::ZERO];
        let window = Window { stride: [1; 2], before: none(), after: none(), ..**window }.into();
        let mirrored = by_group.transpose(1, 2).flatten(0, 1).flip([2, 3]);
        Ok(Some(vec![Conv { window, groups: *groups }.convolve(&spaced, &mirrored)?]))
    }

    fn gradient(&self, step: &GradientStep) -> Result<Option<Gradients>> {
        let (pixels, weights, g) = (&step.operands[0], &step.operands[1], &step.gradient(0));
        let rule = |side| match side {
            0 => apply_wide(self.0.clone(), &[g, weights]),
            _ => self.0.weight_gradient(weights, pixels, g),
        };
        step.can_use_kernels().then(|| step.each(rule)).transpose()
    }

    fn batch(&self, batch: &Batch) -> Result<Option<Vec<Tensor>>> {
        batch.merged(Self(self.0.clone(), batch.merged_shape(&self.1)), 1)
    }
}

impl Signature for ConvWeightGradient {
    host_kernels!(&CONVOLUTION);

    fn name(&self) -> &'static str {
        "conv_weight_gradient"
    }

    fn attributes(&self) -> Attributes {
        self.0.attributes_with(&self.1)
    }

    fn map_sizes(&self, map: &dyn Fn(&Size) -> Size) -> Option<Arc<dyn Signature>> {
        Some(Arc::new(Self(self.0.mapped(map), self.1.iter().map(map).collect())))
    }

    fn infer(&self, _: &[&Type], precision: Precision) -> Result<Types> {
        Ok([Type::new(precision.result, &self.1)].into())
    }

    fn flops(&self, operands: &[AxisList], results: &[AxisList]) -> u64 {
        2 * multiplications(&operands[0], &results[0])
    }
}

gradient_kernel!(ConvWeightGradient, |self, _batch| Ok(None));
