//! Convolution and pooling as files describe them: with padding that may depend on sizes, and nothing taken on trust.

use super::Conv2dOptions;
use super::heavy::{self, Conv, ConvInputGradient, Pool};
use super::image::{MOST, convolve, window_maxima};
use super::precision::Operations;
use crate::error::{Result, ensure};
use crate::ir::{Precision, Signature, Type, Window};
use crate::shape::guards::all_equal;
use crate::shape::{Dim, Size};
use crate::tensor::Tensor;
use std::sync::Arc;

#[derive(Clone, Copy)]
pub(crate) struct Sweep {
    pub stride: [usize; 2],
    pub dilation: [usize; 2],
    pub groups: usize,
    pub before: [Dim; 2],
    pub after: [Dim; 2],
}

impl Sweep {
    fn options(&self) -> Conv2dOptions {
        Conv2dOptions::new().stride(self.stride).dilation(self.dilation).groups(self.groups)
    }

    fn padded(&self, window: &Window<Size>, most: [usize; 2]) -> Result<Window<Size>> {
        let checked = |pixels: [Dim; 2]| {
            let sizes = [pixels[0].size()?, pixels[1].size()?];
            ensure!(
                (0..2).all(|side| pixels[side] >= 0 && pixels[side] <= most[side]),
                Value,
                "the padding {pixels:?} must be from 0 to {most:?}"
            );
            Ok::<_, crate::Error>(sizes)
        };
        Ok(Window { before: checked(self.before)?, after: checked(self.after)?, ..*window })
    }

    fn conv(&self, images: &Type, weight: &Tensor) -> Result<Conv> {
        let plain = self.options().conv(images, weight)?;
        Ok(Conv { window: self.padded(&plain.window, [MOST; 2])?.into(), groups: self.groups })
    }

    pub fn convolve(&self, images: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let conv = self.conv(&*images.ty()?, weight)?;
        convolve(conv, &images.autocast(Operations::Convolution), &weight.autocast(Operations::Convolution), bias)
    }

    /// The transposed convolution that gives this shape.
    pub fn spread(&self, images: &Tensor, weight: &Tensor, shape: &[Dim]) -> Result<Tensor> {
        let (result, given_type) = (weight.zeros_shaped(shape), weight.ty()?);
        let (ty, conv) = (result.ty()?, self.conv(&*result.ty()?, weight)?);
        let wanted = conv.infer(&[&ty, &given_type], Precision::of(ty.dtype))?;
        ensure!(
            all_equal(&wanted[0].shape, &images.ty()?.shape),
            Shape,
            "the images {} do not spread to {shape:?}",
            images.shape()
        );
        convolve(ConvInputGradient(conv, ty.shape.clone()), images, weight, None)
    }

    /// The maxima of the windows, or their sums. They have no dilation.
    pub fn pool(&self, images: &Tensor, kernel: [usize; 2], is_max: bool) -> Result<Tensor> {
        let window = self.options().dilation(1).window(&*images.ty()?, kernel)?;
        let window = Arc::new(self.padded(&window, kernel.map(|size| size - 1))?);
        ensure!(images.dim(2) > 0 && images.dim(3) > 0, Shape, "the images have no pixels");
        if is_max { window_maxima(images, window) } else { heavy::apply(Pool::sum(window), images.dtype(), &[images]) }
    }
}
