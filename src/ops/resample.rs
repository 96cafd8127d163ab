//! New sizes for the last axes: interpolation and adaptive pooling. Both go one axis at a time, and find their places in
//! integers, so that one graph serves every size.

use super::where_;
use crate::error::{Result, ensure};
use crate::shape::{Dim, IntoShape};
use crate::tensor::{Tensor, operation};

/// How [`interpolate`] finds the values between elements, as PyTorch's modes do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Interpolation {
    /// The element at `floor(position * old size / new size)`.
    Nearest,
    /// Linear, bilinear or trilinear.
    Linear {
        /// Whether the centres of the first and last elements stay in place, rather than their outer edges.
        align_corners: bool,
    },
    /// Cubic or bicubic, by Keys's kernel with a = -0.75.
    Cubic {
        /// As for [`Linear`](Self::Linear).
        align_corners: bool,
    },
}

/// Makes each of the last axes in turn the last, from the last back, and has `resize` give it its size.
#[track_caller]
fn resample(
    name: &'static str,
    x: &Tensor,
    sizes: impl IntoShape,
    resize: impl Fn(&Tensor, Dim) -> Result<Tensor>,
) -> Tensor {
    let sizes = sizes.into_shape();
    operation(name, &[x], || {
        let (count, rank) = (sizes.sizes()?.len(), x.ty()?.rank());
        ensure!(count <= rank, Shape, "there are sizes for {count} axes, but the tensor has {rank}");
        sizes.iter().rev().zip((0..rank).rev()).try_fold(x.clone(), |x, (&size, axis)| {
            ensure!(
                x.dim(axis) > 0 && size > 0,
                Shape,
                "cannot resize an axis from {} to {size} elements",
                x.dim(axis)
            );
            Ok(resize(&x.transpose(axis, -1), size)?.transpose(axis, -1))
        })
    })
}

/// Gives the last axes these sizes.
///
/// ```
/// # use sporecast::prelude::*;
/// let images = Tensor::randn([1, 3, 5, 7]);
/// let bilinear = ops::Interpolation::Linear { align_corners: false };
/// assert_eq!(ops::interpolate(&images, [images.dim(2) * 2, images.dim(3) * 2], bilinear).shape().to_vec(), [1, 3, 10, 14]);
/// ```
#[track_caller]
pub fn interpolate(x: &Tensor, sizes: impl IntoShape, mode: Interpolation) -> Tensor {
    resample("interpolate", x, sizes, |x, new| {
        let (old, places) = (x.dim(-1), x.counting(new));
        let (Interpolation::Linear { align_corners } | Interpolation::Cubic { align_corners }) = mode else {
            return Ok(x.index_select(-1, &(places * old).floor_divide(new)));
        };
        let (above, below) = match align_corners {
            true => (places * (old - 1), (new - 1).max(1)),
            false => ((places * 2 + 1) * old - new, new * 2),
        };
        x.in_full_precision(|x| {
            let (left, t) = (above.floor_divide(below), above.remainder(below).cast(x.dtype()) / below);
            let tap = |offset: i32| x.index_select(-1, &(&left + offset).maximum(0).minimum(old - 1));
            if matches!(mode, Interpolation::Linear { .. }) {
                return Ok((1f32 - &t).chain(tap(0)) + t.chain(tap(1)));
            }
            const A: f64 = -0.75;
            let near = |d: Tensor| (&d * (A + 2.0) - (A + 3.0)) * d.square() + 1;
            let far = |d: Tensor| ((&d * A - 5.0 * A) * &d + 8.0 * A) * &d - 4.0 * A;
            Ok(tap(-1) * far(&t + 1) + tap(0) * near(t.clone()) + tap(1) * near(1f32 - &t) + tap(2) * far(2f32 - &t))
        })
    })
}

/// The elements of each of `new` windows over the last axis, on one more axis, and which of those are real. A window that
/// is shorter than the longest repeats its last element.
fn windows(x: &Tensor, new: Dim) -> (Tensor, Tensor) {
    let (old, places) = (x.dim(-1), x.counting(new).unsqueeze(1));
    let (start, end) = ((&places * old).floor_divide(new), ((places + 1) * old + (new - 1)).floor_divide(new));
    let taps = start + x.counting(((old - 1) / new + 2).min(old));
    (x.index_select(-1, &taps.minimum(&end - 1)), taps.lt(end))
}

/// Gives the last axes these sizes, by the means of windows that cover them as evenly as they can.
#[track_caller]
pub fn adaptive_avg_pool(x: &Tensor, sizes: impl IntoShape) -> Tensor {
    resample("adaptive_avg_pool", x, sizes, |x, new| {
        if new.size()?.constant() == Some(1) {
            return Ok(x.mean_keepdim(-1));
        }
        x.in_full_precision(|x| {
            let (elements, is_real) = windows(x, new);
            Ok(where_(&is_real, elements, 0).sum(-1) / is_real.sum(-1))
        })
    })
}

/// As [`adaptive_avg_pool`], by the largest element of each window. The first of equals gets the gradient.
#[track_caller]
pub fn adaptive_max_pool(x: &Tensor, sizes: impl IntoShape) -> Tensor {
    resample("adaptive_max_pool", x, sizes, |x, new| {
        let (elements, _) = windows(x, new);
        Ok(elements.gather(-1, &elements.argmax(-1).unsqueeze(-1)).squeeze(-1))
    })
}
