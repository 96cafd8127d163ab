//! Convolution and pooling over images `[batch, channels, height, width]`.

use super::filled;
use super::heavy::{self, Conv, Pool, apply_wide, float_type};
use super::operand::promote;
use super::precision::Operations;
use crate::dtype::{DType, Number};
use crate::error::{Result, ensure};
use crate::ir::{Type, Window};
use crate::shape::Size;
use crate::shape::guards::{all_equal, at_most, pin, show};
use crate::tensor::heavy::Definition;
use crate::tensor::{Tensor, operation, tape};
use std::sync::Arc;

/// The most that a kernel size, a stride, a dilation, a padding or a number of groups can be.
pub(super) const MOST: usize = 1 << 20;
/// The most elements in a window. The types without a kernel take a view for each.
const MAX_TAPS: usize = 1 << 22;

/// One number for both the height and the width, or a tuple or array with one for each.
pub trait Pair {
    /// The height's and the width's.
    #[doc(hidden)]
    fn pair(self) -> [usize; 2];
}

impl Pair for usize {
    fn pair(self) -> [usize; 2] {
        [self; 2]
    }
}

impl Pair for (usize, usize) {
    fn pair(self) -> [usize; 2] {
        self.into()
    }
}

impl Pair for [usize; 2] {
    fn pair(self) -> [usize; 2] {
        self
    }
}

/// What surrounds an image. A [`Pair`] converts into that many pixels on both sides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Padding {
    /// Enough for an output of `size / stride`, rounded up. An odd pixel goes to the bottom and the right.
    Same,
    /// None.
    Valid,
    /// Pixels at the top, bottom, left and right.
    Pad([usize; 4]),
}

impl<P: Pair> From<P> for Padding {
    fn from(pixels: P) -> Self {
        let [height, width] = pixels.pair();
        Self::Pad([height, height, width, width])
    }
}

/// Settings for [`conv2d`] and [`conv_transpose2d`](super::conv_transpose2d).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Conv2dOptions {
    stride: [usize; 2],
    dilation: [usize; 2],
    pub(super) padding: Padding,
    groups: usize,
}

impl Default for Conv2dOptions {
    fn default() -> Self {
        Self::new()
    }
}

impl Conv2dOptions {
    /// Stride 1, no dilation, no padding and one group.
    pub const fn new() -> Self {
        Self { stride: [1; 2], dilation: [1; 2], padding: Padding::Valid, groups: 1 }
    }

    /// The step from one output pixel to the next.
    pub fn stride(self, stride: impl Pair) -> Self {
        Self { stride: stride.pair(), ..self }
    }

    /// The step from one tap of the kernel to the next.
    pub fn dilation(self, dilation: impl Pair) -> Self {
        Self { dilation: dilation.pair(), ..self }
    }

    /// The zeros around the image.
    pub fn padding(self, padding: impl Into<Padding>) -> Self {
        Self { padding: padding.into(), ..self }
    }

    /// The number of groups of channels that are convolved apart.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    pub(super) fn conv(&self, images: &Type, weight: &Tensor) -> Result<Conv> {
        let (shape, groups) = (&weight.ty()?.shape, self.groups);
        ensure!(
            shape.len() == 4,
            Shape,
            "the weights must have two axes of channels, a height and a width, not {}",
            show(shape)
        );
        ensure!((1..=MOST).contains(&groups), Value, "the number of groups must be from 1 to 2^20, not {groups}");
        Ok(Conv { window: self.window(images, [2, 3].map(|axis| pin(&shape[axis]) as usize))?.into(), groups })
    }

    pub(super) fn window(&self, images: &Type, kernel: [usize; 2]) -> Result<Window<Size>> {
        ensure!(
            images.rank() == 4,
            Shape,
            "the images must be [batch, channels, height, width], not {}",
            show(&images.shape)
        );
        for (name, pair) in [("kernel size", kernel), ("stride", self.stride), ("dilation", self.dilation)] {
            ensure!(
                pair.iter().all(|number| (1..=MOST).contains(number)),
                Value,
                "the {name} must be from 1 to 2^20, not {pair:?}"
            );
        }
        ensure!(kernel[0] * kernel[1] <= MAX_TAPS, Value, "a window has at most 2^22 elements, not {kernel:?}");
        let none = [Size::ZERO, Size::ZERO];
        let mut window =
            Window { kernel, stride: self.stride, dilation: self.dilation, before: none.clone(), after: none };
        for side in 0..2 {
            let (size, stride) = (&images.shape[2 + side], self.stride[side] as i64);
            [window.before[side], window.after[side]] = match self.padding {
                Padding::Valid => continue,
                Padding::Same => {
                    let spanned = &(&(&size.ceil_div(stride) - 1) * stride) + window.reach(side);
                    // Without a `max` that cannot matter, the output's size comes out as one short formula.
                    let total = match window.reach(side) {
                        1 => Size::ZERO,
                        reach if reach >= stride => &spanned - size,
                        _ => (&spanned - size).larger(&Size::ZERO),
                    };
                    let before = total.floor_div(&Size::Const(2));
                    [before.clone(), &total - &before]
                }
                Padding::Pad(pixels) => {
                    ensure!(
                        pixels.iter().all(|&pixel| pixel <= MOST),
                        Value,
                        "padding must be at most 2^20, not {pixels:?}"
                    );
                    [pixels[2 * side].into(), pixels[2 * side + 1].into()]
                }
            };
        }
        Ok(window)
    }
}

/// Cross-correlates images with weights `[out channels, channels / groups, height, width]`, and adds a bias
/// `[out channels]` if there is one.
#[track_caller]
pub fn conv2d(images: &Tensor, weight: &Tensor, bias: Option<&Tensor>, options: &Conv2dOptions) -> Tensor {
    let (images, weight) = (&*images.autocast(Operations::Convolution), &*weight.autocast(Operations::Convolution));
    operation("conv2d", &[images, weight, bias.unwrap_or(weight)][..2 + usize::from(bias.is_some())], || {
        convolve(options.conv(&*images.ty()?, weight)?, images, weight, bias)
    })
}

pub(super) fn convolve(
    conv: impl Definition,
    images: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
) -> Result<Tensor> {
    let dtype = Some(promote(images.dtype(), weight.dtype())?).filter(|dtype| dtype.is_float()).unwrap_or(DType::F32);
    let operands = [&images.accumulable(dtype), &weight.accumulable(dtype)];
    let Some(bias) = bias else { return heavy::apply(conv, dtype, &operands) };
    let sums = apply_wide(conv, &operands)?;
    let channels = [sums.axis(1)?.1];
    ensure!(all_equal(&bias.ty()?.shape, &channels), Shape, "the bias must have the shape {}", show(&channels));
    Ok((&sums + bias.by_channel(&sums)).cast(dtype))
}

pub(super) fn window_maxima(images: &Tensor, window: Arc<Window<Size>>) -> Result<Tensor> {
    heavy::apply(Pool::max(window, tape::may_be_differentiated(images)), images.dtype(), &[images])
}

/// Settings for [`max_pool2d`] and [`avg_pool2d`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Pool2dOptions {
    kernel: [usize; 2],
    sweep: Conv2dOptions,
}

impl Pool2dOptions {
    /// Windows of this size, side by side, with no padding.
    pub fn new(kernel_size: impl Pair) -> Self {
        let kernel = kernel_size.pair();
        Self { kernel, sweep: Conv2dOptions::new().stride(kernel) }
    }

    /// The step from one window to the next.
    pub fn stride(self, stride: impl Pair) -> Self {
        Self { sweep: self.sweep.stride(stride), ..self }
    }

    /// What surrounds the image. It must be smaller than a window.
    pub fn padding(self, padding: impl Into<Padding>) -> Self {
        Self { sweep: self.sweep.padding(padding), ..self }
    }

    fn window(&self, images: &Type) -> Result<Arc<Window<Size>>> {
        let window = self.sweep.window(images, self.kernel)?;
        if let Padding::Pad(pixels) = self.sweep.padding {
            let smaller = (0..4).all(|edge| pixels[edge] < self.kernel[edge / 2]);
            ensure!(smaller, Value, "the padding {pixels:?} must be smaller than the window, {:?}", self.kernel);
        }
        ensure!(images.shape[2..].iter().all(|size| at_most(&Size::ONE, size)), Shape, "the images have no pixels");
        Ok(Arc::new(window))
    }
}

/// The largest element of each window. NaN wins, padding never does, and the first of equals gets the gradient.
#[track_caller]
pub fn max_pool2d(images: &Tensor, options: &Pool2dOptions) -> Tensor {
    operation("max_pool2d", &[images], || window_maxima(images, options.window(&*images.ty()?)?))
}

/// The mean of each window. Pixels of [`Padding::Pad`] count as zeros, and those of [`Padding::Same`] do not count.
#[track_caller]
pub fn avg_pool2d(images: &Tensor, options: &Pool2dOptions) -> Tensor {
    operation("avg_pool2d", &[images], || {
        let window = options.window(&*images.ty()?)?;
        let sum = |images: &Tensor| apply_wide(Pool::sum(window.clone()), &[images]);
        let sums = sum(images)?;
        if options.sweep.padding != Padding::Same {
            return Ok((sums / (options.kernel[0] * options.kernel[1])).cast(float_type(images)));
        }
        let plane = Type { dtype: sums.dtype(), ..images.ty()?.resized(0, Size::ONE).resized(1, Size::ONE) };
        Ok((sums / sum(&filled(Number::Int(1), plane, images.device())?)?).cast(float_type(images)))
    })
}
