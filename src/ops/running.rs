//! Running products, and other folds of each prefix of an axis. Every round doubles the length that an element has taken in.

use super::product::times_power_of_two;
use super::reduce::widened;
use super::{Operand, where_};
use crate::dtype::DType;
use crate::shape::{Axis, Dim};
use crate::tensor::{Tensor, operation};

/// A factor is kept as a power of two whose exponent is a multiple of this, times a number that is near enough to 1.
const BITS: i32 = 16;

/// The powers of two below `len`, and in a trace some more, so that few lengths need another.
pub(crate) fn doublings(len: Dim) -> Vec<usize> {
    let step = if len.size().is_ok_and(|size| size.constant().is_none()) { 10 } else { 1 };
    let rounds = (step..62).step_by(step).find(|&rounds| len <= 1u64 << rounds).unwrap_or(0);
    (0..rounds).map(|round| 1 << round).collect()
}

/// Each element of the last axis so many places later, after `filler`.
pub(crate) fn delayed(x: &Tensor, distance: usize, filler: impl Operand) -> Tensor {
    x.pad(&[(x.dim(-1).min(distance), 0)], filler).narrow(-1, 0, x.dim(-1))
}

impl Tensor {
    /// The running products along an axis, with the type that a product would have. Each is right whenever it fits.
    #[track_caller]
    pub fn cumprod(&self, axis: impl Axis) -> Tensor {
        operation("cumprod", &[self], || {
            let (rows, distances) = (self.transpose(axis, -1).into_checked()?, doublings(self.dim(axis)));
            let products = match rows.dtype().is_float() {
                true => rows.in_full_precision(|rows| Ok(running_products(rows, &distances)))?,
                false => distances.iter().fold(widened(&rows), |x, &distance| delayed(&x, distance, 1) * x),
            };
            Ok(products.transpose(axis, -1))
        })
    }

    /// The logarithms of the running sums of the exponentials along an axis, without overflow.
    #[track_caller]
    pub fn logcumsumexp(&self, axis: impl Axis) -> Tensor {
        operation("logcumsumexp", &[self], || {
            let add =
                |x: Tensor, distance| super::stack(&[delayed(&x, distance, f64::NEG_INFINITY), x], 0).logsumexp(0);
            let sums = |x: &Tensor| Ok(doublings(x.dim(-1)).into_iter().fold(x.clone(), add));
            Ok(self.transpose(axis, -1).in_full_precision(sums)?.transpose(axis, -1))
        })
    }
}

fn running_products(x: &Tensor, distances: &[usize]) -> Tensor {
    let magnitudes = where_(&(x.is_finite() & x.ne(0)), x.stop_gradient().abs(), 1);
    let exponents = (magnitudes.log2() / BITS).round() * BITS;
    let (mut rests, mut exponents) = (times_power_of_two(x, &-&exponents), exponents.cast(DType::I32));
    for &distance in distances {
        let (products, [step, bound]) =
            (delayed(&rests, distance, 1) * &rests, [BITS, BITS / 2].map(|bits| 2f64.powi(bits)));
        let (is_large, is_small) = (products.abs().gt(bound), products.abs().lt(bound.recip()) & products.ne(0));
        rests = where_(&is_large, &products / step, where_(&is_small, &products * step, &products));
        exponents = delayed(&exponents, distance, 0) + &exponents + (is_large.cast(DType::I32) - is_small) * BITS;
    }
    times_power_of_two(&rests, &exponents.cast(x.dtype()))
}
