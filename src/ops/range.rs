//! Brings elements into the range in which their squares and sums neither overflow nor vanish. The factors are powers of
//! two, so they round nothing, and they are 1 for ordinary elements.

use super::reduce::count;
use super::where_;
use crate::backend::Device;
use crate::dtype::DType;
use crate::error::Result;
use crate::shape::guards::current_trace;
use crate::tensor::Tensor;
use crate::tensor::tape::{Mean, record_mean};

/// The factor for `f32` or `f64` elements whose largest magnitude this is. If `epsilon` is going to be added to their squares,
/// there is no need to raise elements that vanish beside it.
pub(crate) fn range_factor(largest: &Tensor, epsilon: f64) -> Tensor {
    let (bound, step) = if largest.dtype() == DType::F64 { (400, 440) } else { (40, 44) };
    let power = |exponent: i32| largest.uniform_like(2f64.powi(exponent));
    // Gradients are divided by the factor on their way, so it is no further from 1 than it must be.
    [1, 2].into_iter().fold(power(0), |factor, steps| {
        let bound = 2f64.powi(bound + (steps - 1) * step);
        let raises = epsilon.sqrt() < bound.recip();
        let factor = if raises { where_(&largest.lt(bound.recip()), power(steps * step), factor) } else { factor };
        where_(&largest.gt(bound), power(-steps * step), factor)
    })
}

/// The axes stay. It has no gradient, and is 0 for no elements.
pub(super) fn largest_along(x: &Tensor, axes: &[usize]) -> Tensor {
    extreme(&x.stop_gradient().abs(), axes, |x, axes| x.max_keepdim(axes))
}

/// As [`largest_along`], over all elements and without axes.
pub(crate) fn largest_magnitude(x: &Tensor) -> Tensor {
    let rows = largest_along(&as_matrix(x), &[1]);
    extreme(&rows, &[0], |x, axes| x.max_keepdim(axes)).reshape(())
}

/// The sum of the squares of all elements, each times `factor`.
pub(crate) fn scaled_squares(x: &Tensor, factor: &Tensor) -> Tensor {
    (as_matrix(x) * factor).square().sum_keepdim(1).sum_all()
}

/// The reduction of a row joins the kernel that computes it, so nothing of the tensor's size is written.
fn as_matrix(x: &Tensor) -> Tensor {
    if x.rank() < 2 { x.flatten(0, -1).unsqueeze(0) } else { x.flatten(1, -1) }
}

fn extreme(x: &Tensor, axes: &[usize], fold: impl Fn(&Tensor, &[usize]) -> Tensor) -> Tensor {
    if axes.iter().any(|&axis| x.dim(axis) == 0) { x.sum_keepdim(axes) } else { fold(x, axes) }
}

/// Elements less their mean along some axes, in a unit that suits them. All but `deviations` have size 1 on those axes.
pub(super) struct Centred {
    /// Times `factor`.
    pub deviations: Tensor,
    pub factor: Tensor,
    pub mean: Tensor,
}

impl Centred {
    /// `x` is `f32` or `f64`.
    pub fn new(x: &Tensor, axes: &[usize], epsilon: f64) -> Self {
        let fixed = x.stop_gradient();
        let lowest = extreme(&fixed, axes, |x, axes| x.min_keepdim(axes));
        let highest = extreme(&fixed, axes, |x, axes| x.max_keepdim(axes));
        // The mean of elements that lie close together and far from 0 would round away what tells them apart.
        let origin = lowest.relu() - (-&highest).relu();
        let origin = where_(&origin.is_finite(), origin, 0);
        let factor = range_factor(&(highest - &origin).maximum(&origin - lowest), epsilon);
        let moved = (x - &origin) * &factor;
        let mean = moved.sum_keepdim(axes) / count(x, axes);
        Self { deviations: moved - &mean, mean: mean / &factor + origin, factor }
    }

    /// The sum of the squared deviations over their number less `ddof`, times the square of the factor.
    pub fn variance(&self, axes: &[usize], ddof: usize) -> Tensor {
        self.deviations.square().sum_keepdim(axes) / (count(&self.deviations, axes) - ddof).max(0)
    }

    /// What the deviations are multiplied by to normalise them, given that `variance`.
    pub fn scale(&self, variance: &Tensor, epsilon: f64) -> Tensor {
        inverse_root(variance, &self.factor, epsilon)
    }
}

/// `1 / sqrt(squares + epsilon)`, where `squares` and the result are for elements that have been multiplied by `factor`.
pub(super) fn inverse_root(squares: &Tensor, factor: &Tensor, epsilon: f64) -> Tensor {
    (squares + factor * epsilon * factor).rsqrt()
}

/// The mean of `f32` or `f64` elements along axes, which stay. Where their sum overflows, they are scaled down first.
pub(super) fn mean(x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    let (sum, count) = (x.sum_keepdim(axes), count(x, axes));
    let mean = match rescue(&sum, -40)? {
        None => sum / count,
        Some(factor) => (x * &factor).sum_keepdim(axes) / count / factor,
    };
    record_mean(&mean, || Mean { divisor: count.into(), terms: Some(x.clone()) });
    Ok(mean)
}

/// The mean of the squares of all elements, which are `f32` or `f64`. A square may overflow where that does not.
pub(crate) fn mean_square(x: &Tensor) -> Result<Tensor> {
    let (sum, count) = (x.square().sum_all(), x.numel());
    let mean = match rescue(&sum, -20)? {
        None => sum / count,
        Some(factor) => (x * &factor).square().sum_all() / count / &factor / factor,
    };
    record_mean(&mean, || Mean { divisor: count.into(), terms: None });
    Ok(mean)
}

/// Two to this power where the sum is not finite, and elsewhere 1. There is none if it is known to be 1 everywhere.
fn rescue(sum: &Tensor, exponent: i32) -> Result<Option<Tensor>> {
    Ok((!is_known_finite(sum)?).then(|| where_(&sum.is_finite(), 1, sum.uniform_like(2f64.powi(exponent)))))
}

/// Eager code on the host can look, and spare itself the second sum.
fn is_known_finite(x: &Tensor) -> Result<bool> {
    if current_trace().is_some() || x.device() != Device::CPU {
        return Ok(false);
    }
    x.array()?.read(|bytes| {
        Ok(match x.dtype() {
            DType::F64 => bytemuck::cast_slice(bytes).iter().copied().all(f64::is_finite),
            _ => bytemuck::cast_slice(bytes).iter().copied().all(f32::is_finite),
        })
    })
}
