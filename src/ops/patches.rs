//! Sliding windows as tensors, and blocks of pixels as channels.

use super::walk::{Walk, taps};
use super::{Conv2dOptions, Pair};
use crate::error::{Result, ensure};
use crate::shape::{Axis, Dim};
use crate::tensor::{Tensor, operation};

impl Tensor {
    /// The windows of `size` elements that start every `step` along an axis. That axis counts them, and a new last one has their
    /// elements.
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// assert_eq!(Tensor::arange(6).unfold(0, 3, 2).to_vec2::<i64>()?, [[0, 1, 2], [2, 3, 4]]);
    /// # Ok::<(), sporecast::Error>(())
    /// ```
    #[track_caller]
    pub fn unfold(&self, axis: impl Axis, size: impl Into<Dim>, step: impl Into<Dim>) -> Tensor {
        let (size, step) = (size.into(), step.into());
        operation("unfold", &[self], || {
            let (axis, len) = (self.axis(axis)?.0, self.dim(axis));
            ensure!(step > 0, Value, "the step must be at least 1, not {step}");
            ensure!(
                size >= 0 && size <= len,
                Shape,
                "a window of {size} does not fit in axis {axis}, whose size is {len}"
            );
            let places = (self.counting((len - size) / step + 1) * step).unsqueeze(1) + self.counting(size);
            let order = (0..=self.rank()).filter(|&other| other != axis + 1).chain([axis + 1]);
            Ok(self.index_select(axis, &places).permute(Vec::from_iter(order)))
        })
    }
}

/// The windows that [`conv2d`](super::conv2d) would multiply, as `[batch, channels * taps, windows]`.
#[doc(alias = "im2col")]
#[track_caller]
pub fn unfold(images: &Tensor, kernel_size: impl Pair, options: &Conv2dOptions) -> Tensor {
    let kernel = kernel_size.pair();
    operation("unfold", &[images], || {
        let window = options.window(&*images.ty()?, kernel)?;
        let walks = [0, 1].map(|at| Walk {
            kernel: kernel[at],
            stride: window.stride[at],
            dilation: window.dilation[at],
            pads: [&window.before[at], &window.after[at]].map(|pixels| Dim::new(Ok(pixels.clone()))),
        });
        let fits = (0..2).all(|at| walks[at].steps(images.dim(at + 2)) > 0);
        ensure!(fits, Shape, "the window of the kernel {kernel:?} is larger than the images {}", images.shape());
        Ok(taps(images, &walks, 0).permute([0, 1, 4, 2, 3]).flatten(3, 4).flatten(1, 2))
    })
}

/// Splits the last three axes into these sizes, orders those, and merges them into the new sizes.
fn regrouped(x: &Tensor, parts: [Dim; 5], order: [usize; 5], sizes: [Dim; 3]) -> Result<Tensor> {
    let (front, shape) = (x.axis(-3)?.0, x.shape());
    let order = Vec::from_iter((0..front).chain(order.map(|axis| front + axis)));
    Ok(x.reshape([&shape[..front], &parts].concat()).permute(order).reshape([&shape[..front], &sizes].concat()))
}

/// Makes images `[.., channels * factor², height, width]` into `[.., channels, height * factor, width * factor]`.
#[doc(alias = "depth_to_space")]
#[track_caller]
pub fn pixel_shuffle(images: &Tensor, factor: usize) -> Tensor {
    operation("pixel_shuffle", &[images], || {
        images.axis(-3)?;
        let ([channels, height, width], factor) = ([-3, -2, -1].map(|axis| images.dim(axis)), Dim::from(factor));
        let left = channels / (factor * factor);
        ensure!(
            left * factor * factor == channels,
            Shape,
            "{channels} channels do not divide by the square of {factor}"
        );
        regrouped(
            images,
            [left, factor, factor, height, width],
            [0, 3, 1, 4, 2],
            [left, height * factor, width * factor],
        )
    })
}

/// Undoes [`pixel_shuffle`].
#[doc(alias = "space_to_depth")]
#[track_caller]
pub fn pixel_unshuffle(images: &Tensor, factor: usize) -> Tensor {
    operation("pixel_unshuffle", &[images], || {
        images.axis(-3)?;
        let (channels, factor) = (images.dim(-3), Dim::from(factor));
        let [height, width] = [-2, -1].map(|axis| images.dim(axis) / factor);
        let divides = height * factor == images.dim(-2) && width * factor == images.dim(-1);
        ensure!(divides, Shape, "the sides of the images {} do not divide by {factor}", images.shape());
        regrouped(
            images,
            [channels, height, factor, width, factor],
            [0, 2, 4, 1, 3],
            [channels * factor * factor, height, width],
        )
    })
}
