//! New sizes for the last axes: interpolation and adaptive pooling. Both go one axis at a time, and find their places in
//! integers, so that one graph serves every size.

use super::heavy::{self, Resample};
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
    #[doc(alias = "Bilinear", alias = "Trilinear")]
    Linear {
        /// Whether the centres of the first and last elements stay in place, rather than their outer edges.
        align_corners: bool,
    },
    /// Cubic or bicubic, by Keys's kernel with a = -0.75.
    #[doc(alias = "Bicubic")]
    Cubic {
        /// As for [`Linear`](Self::Linear).
        align_corners: bool,
    },
}

/// Has `resize` give each of the last axes its size, from the last back.
#[track_caller]
fn resample(
    name: &'static str,
    x: &Tensor,
    sizes: impl IntoShape,
    resize: impl Fn(&Tensor, usize, Dim) -> Result<Tensor>,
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
            resize(&x, axis, size)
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
    resample("interpolate", x, sizes, |x, axis, new| {
        let (old, places) = (x.dim(axis), x.counting(new));
        let (Interpolation::Linear { align_corners } | Interpolation::Cubic { align_corners }) = mode else {
            return Ok(x.index_select(axis, &(places * old).floor_divide(new)));
        };
        let (above, below) = match align_corners {
            true => (places * (old - 1), (new - 1).max(1)),
            false => ((places * 2 + 1) * old - new, new * 2),
        };
        let filter =
            Filter { cubic: matches!(mode, Interpolation::Cubic { .. }).then_some(-0.75), ..Filter::default() };
        x.in_full_precision(|x| Ok(filter.apply(x, axis, split(&above, below, x))))
    })
}

/// Places between elements, from their numerators: the `i64` position at or before each, and its distance from that in the type
/// of `x`.
pub(crate) fn split(above: &Tensor, below: Dim, x: &Tensor) -> [Tensor; 2] {
    [above.floor_divide(below), above.remainder(below).cast(x.dtype()) / below]
}

/// How the elements around a place make its value.
#[derive(Clone, Copy, Default)]
pub(crate) struct Filter {
    /// The `a` of Keys's cubic kernel. Without it, the kernel is a triangle.
    pub cubic: Option<f64>,
    /// The new size over the old, as a fraction. Below 1 the kernel widens, against aliasing.
    pub antialias: Option<[Dim; 2]>,
    /// Whether what lies beyond the edges has no weight. Otherwise the edges repeat.
    pub excludes_outside: bool,
}

impl Filter {
    /// The kernel at distances that are not negative.
    pub fn weights(&self, distances: &Tensor) -> Tensor {
        let Some(a) = self.cubic else { return (1f32 - distances).relu() };
        let near = (distances * (a + 2.0) - (a + 3.0)) * distances.square() + 1;
        where_(&distances.le(1), near, where_(&distances.lt(2), (distances - 1) * (distances - 2).square() * a, 0))
    }

    /// The values at places along an axis, as [`split`] gives them.
    pub fn apply(&self, x: &Tensor, axis: usize, [left, fractions]: [Tensor; 2]) -> Tensor {
        let (len, [new, old]) = (x.dim(axis), self.antialias.unwrap_or([1.into(); 2]));
        let reach = (old.max(new) * (1 + usize::from(self.cubic.is_some())) + new - 1) / new;
        let offsets = (x.counting(reach * 2) - (reach - 1)).unsqueeze(1);
        let (sources, mut weights) =
            (left + &offsets, self.weights(&((offsets - fractions).abs() * new / old.max(new))));
        if self.excludes_outside {
            weights = where_(&(sources.ge(0) & sources.lt(len)), weights, 0);
        }
        if self.excludes_outside || self.antialias.is_some() {
            weights = &weights / weights.sum(0).clamp_min(f32::MIN_POSITIVE);
        }
        let sources = sources.maximum(0).minimum(len - 1);
        operation("resample", &[x], || heavy::apply(Resample { axis }, x.dtype(), &[&sources, &weights, x]))
    }
}

/// The elements of each of `new` windows over an axis, on one more axis after it, and which of those are real. A window that
/// is shorter than the longest repeats its last element.
fn windows(x: &Tensor, axis: usize, new: Dim) -> (Tensor, Tensor) {
    let (old, places) = (x.dim(axis), x.counting(new).unsqueeze(1));
    let (start, end) = ((&places * old).floor_divide(new), ((places + 1) * old + (new - 1)).floor_divide(new));
    let taps = start + x.counting(((old - 1) / new + 2).min(old));
    let is_real = taps.lt(&end).with_trailing_axes(x.rank().saturating_sub(axis + 1));
    (x.index_select(axis, &taps.minimum(end - 1)), is_real)
}

/// Gives the last axes these sizes, by the means of windows that cover them as evenly as they can.
#[track_caller]
pub fn adaptive_avg_pool(x: &Tensor, sizes: impl IntoShape) -> Tensor {
    resample("adaptive_avg_pool", x, sizes, |x, axis, new| {
        if new.size()?.constant() == Some(1) {
            return Ok(x.mean_keepdim(axis));
        }
        x.in_full_precision(|x| {
            let (elements, is_real) = windows(x, axis, new);
            Ok(where_(&is_real, elements, 0).sum(axis + 1) / is_real.sum(1))
        })
    })
}

/// As [`adaptive_avg_pool`], by the largest element of each window. The first of equals gets the gradient.
#[track_caller]
pub fn adaptive_max_pool(x: &Tensor, sizes: impl IntoShape) -> Tensor {
    resample("adaptive_max_pool", x, sizes, |x, axis, new| {
        let ((elements, _), within) = (windows(x, axis, new), axis + 1);
        Ok(elements.gather(within, &elements.argmax(within).unsqueeze(within)).squeeze(within))
    })
}
