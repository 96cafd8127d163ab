//! The transposed convolution: the gradient of a convolution for its images.

use super::heavy::ConvInputGradient;
use super::image::convolve;
use super::precision::Operations;
use super::{Conv2dOptions, Padding, Pair};
use crate::error::ensure;
use crate::shape::Size;
use crate::shape::guards::{at_most, equal};
use crate::tensor::{Tensor, operation};

/// Spreads each pixel over a window, with weights `[channels, out channels / groups, height, width]`.
///
/// The result is the smallest image that [`conv2d`](super::conv2d) with these options takes to the size of `images`, plus
/// `output_padding` pixels, fewer than the stride, at the bottom and the right. With [`Padding::Same`] it is `stride`
/// times as large as `images`, and takes no `output_padding`.
#[track_caller]
pub fn conv_transpose2d(
    images: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    options: &Conv2dOptions,
    output_padding: impl Pair,
) -> Tensor {
    let (images, weight) = (&*images.autocast(Operations::Convolution), &*weight.autocast(Operations::Convolution));
    operation("conv_transpose2d", &[images, weight], || {
        let (mut ty, extra) = (images.ty()?.into_owned(), output_padding.pair());
        let (conv, is_same) = (options.conv(&ty, weight)?, options.padding == Padding::Same);
        let (shape, window, groups) = (&weight.ty()?.shape, &conv.window, conv.groups);
        ensure!(
            equal(&ty.shape[1], &shape[0]),
            Shape,
            "the images have {} channels but the weights expect {}",
            ty.shape[1],
            shape[0]
        );
        ensure!(weight.dim(0) % groups == 0, Shape, "{} channels do not divide into {groups} groups", shape[0]);
        ty.shape[1] = &shape[1] * &groups.into();
        for (side, size) in ty.shape[2..].iter_mut().enumerate() {
            let (stride, most) = (window.stride[side] as i64, if is_same { 0 } else { window.stride[side] - 1 });
            ensure!(extra[side] <= most, Value, "the output padding must be at most {most} here, not {}", extra[side]);
            ensure!(at_most(&Size::ONE, size), Shape, "the images have no pixels");
            let spanned = &(&(&*size - 1) * stride) + (window.reach(side) + extra[side] as i64);
            *size = if is_same { &*size * stride } else { &(&spanned - &window.before[side]) - &window.after[side] };
            ensure!(at_most(&Size::ONE, size), Shape, "the padding leaves no pixels of the result");
        }
        ty.check_limits()?;
        convolve(ConvInputGradient(options.conv(&ty, weight)?, ty.shape), images, weight, bias)
    })
}
