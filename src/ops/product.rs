//! Products of floats along an axis, which are right whenever the result fits, whatever the partial products do.

use super::where_;
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Op, Reduction};
use crate::tensor::{Tensor, apply};
use std::f64::consts::LN_2;

/// The product of `f32` or `f64` elements along an axis, which stays.
pub(super) fn product(x: &Tensor, axis: usize) -> Result<Tensor> {
    let (plain, factors) = (multiplied(x, axis)?, Factors::new(&x.stop_gradient(), axis));
    let total = |terms: Tensor| terms.sum_keepdim(axis);
    let value = where_(&factors.are_tame, plain.stop_gradient(), factors.signed(factors.magnitude(total), total));
    apply(Op::StopGradient, &[&value, &plain])
}

/// For each element, the product of the others along the axis. It has no gradient.
pub(crate) fn product_of_others(x: &Tensor, axis: usize) -> Result<Tensor> {
    let factors = Factors::new(&x.stop_gradient(), axis);
    let total = |terms: Tensor| terms.sum_keepdim(axis) - terms;
    let quotient = multiplied(&factors.magnitudes, axis)? / &factors.magnitudes;
    Ok(factors.signed(where_(&factors.are_tame, quotient, factors.magnitude(total)), total))
}

fn multiplied(x: &Tensor, axis: usize) -> Result<Tensor> {
    apply(Op::Reduce(Reduction::Prod, [axis][..].into(), x.dtype()), &[x])
}

/// Elements taken apart, so that their product follows from sums. Each method takes the function that adds up those
/// elements' terms which belong to a product.
struct Factors {
    elements: Tensor,
    /// With 1 for zeros, infinities and NaN.
    magnitudes: Tensor,
    /// The power of two that is nearest to each of those.
    exponents: Tensor,
    /// Whether no partial product can leave the normal numbers, in whatever order they are multiplied.
    are_tame: Tensor,
}

impl Factors {
    fn new(x: &Tensor, axis: usize) -> Self {
        let magnitudes = where_(&(x.is_finite() & x.ne(0)), x.abs(), 1);
        let logs = magnitudes.log2();
        let are_tame = logs.abs().sum_keepdim(axis).lt(max_exponent(x));
        Self { elements: x.clone(), magnitudes, exponents: logs.round(), are_tame }
    }

    fn magnitude(&self, total: impl Fn(Tensor) -> Tensor) -> Tensor {
        let rest = total(times_power_of_two(&self.magnitudes, &-&self.exponents).log());
        let carry = (&rest / LN_2).round();
        let exponent = total(self.exponents.cast(DType::I64)).cast(rest.dtype()) + &carry;
        times_power_of_two(&(rest - carry * LN_2).exp(), &exponent)
    }

    /// What signs, zeros, infinities and NaN make of a product of the magnitudes.
    fn signed(&self, magnitude: Tensor, total: impl Fn(Tensor) -> Tensor) -> Tensor {
        let (x, count) = (&self.elements, |chosen: Tensor| total(chosen.cast(DType::I64)));
        let (has_zero, has_infinity) = (count(x.eq(0) | x.is_nan()).gt(0), count(!x.is_finite()).gt(0));
        let unbounded = where_(&has_zero, f64::NAN, magnitude.uniform_like(f64::INFINITY));
        let magnitude = where_(&has_infinity, unbounded, where_(&has_zero, 0, magnitude));
        where_(&(count(x.lt(0)) % 2).eq(1), -&magnitude, magnitude)
    }
}

/// Two to this power and its reciprocal are normal numbers of the tensor's type.
fn max_exponent(x: &Tensor) -> i32 {
    if x.dtype() == DType::F64 { 1020 } else { 124 }
}

/// The power itself need not fit.
pub(super) fn times_power_of_two(x: &Tensor, exponent: &Tensor) -> Tensor {
    let exponent = exponent.clamp(-2 * max_exponent(x), 2 * max_exponent(x));
    let (half, two) = ((&exponent / 2).trunc(), x.uniform_like(2.0));
    x * two.pow(&half) * two.pow(exponent - half)
}
