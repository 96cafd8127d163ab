//! Element-wise functions that are made of others, and comparisons with a tolerance.

use super::operand::{extent, result_type, tensors};
use super::{Operand, Side, where_};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::tensor::{Tensor, operation, operation_with};
use std::f64::consts::{FRAC_PI_2, PI};

/// Both operands in one shape, and in the type that `dtype` makes of their common one.
fn aligned(sides: &[Side; 2], dtype: impl Fn(DType) -> DType) -> Result<[Tensor; 2]> {
    let (dtype, (shape, device)) = (dtype(result_type(sides, false)?), extent(sides)?);
    Ok([sides[0].expanded(dtype, &shape, device)?.into_owned(), sides[1].expanded(dtype, &shape, device)?.into_owned()])
}

/// Where the sign bit of a number is set, as it is for -0.
fn is_negative(x: &Tensor) -> Tensor {
    x.lt(0) | x.stop_gradient().recip().lt(0)
}

impl Tensor {
    /// The inverse hyperbolic cosine.
    #[track_caller]
    pub fn acosh(&self) -> Tensor {
        operation("acosh", &[self], || self.in_full_precision(|x| Ok(((x - 1) / 2).sqrt().asinh() * 2)))
    }

    /// The inverse hyperbolic tangent.
    #[track_caller]
    pub fn atanh(&self) -> Tensor {
        operation("atanh", &[self], || self.in_full_precision(|x| Ok((x.log1p() - (-x).log1p()) / 2)))
    }

    /// The angle, from -π to π, of the point whose coordinates are `x` and this. Its gradient at the origin is 0.
    #[track_caller]
    pub fn atan2(&self, x: impl Operand) -> Tensor {
        let sides = [self.side(), x.side()];
        operation("atan2", &tensors(&sides), || {
            let [y, x] = aligned(&sides, |dtype| if dtype.is_float() { dtype } else { DType::F32 })?;
            y.in_full_precision(|y| {
                let x = &x.widened();
                let (is_below, is_left) = (is_negative(y), is_negative(x));
                let (is_origin, is_corner) = (y.eq(0) & x.eq(0), y.is_inf() & x.is_inf());
                let unit = |is_negative: &Tensor| where_(is_negative, -1, y.uniform_like(1.0));
                let y = where_(&is_corner, unit(&is_below), where_(&is_origin, y.stop_gradient(), y));
                let x = where_(&(is_origin | is_corner), unit(&is_left), x);
                let is_steep = y.abs().gt(x.abs());
                let angle = (where_(&is_steep, &x, &y) / where_(&is_steep, &y, &x)).atan();
                let flat = where_(&is_left, &angle + unit(&is_below) * PI, &angle);
                Ok(where_(&is_steep, unit(&is_below) * FRAC_PI_2 - angle, flat))
            })
        })
    }

    /// With 0 for NaN, and the type's largest finite numbers for the infinities. For other values, use
    /// [`masked_fill`](Self::masked_fill) with [`is_nan`](Self::is_nan) or [`is_inf`](Self::is_inf).
    #[track_caller]
    pub fn nan_to_num(&self) -> Tensor {
        operation("nan_to_num", &[self], || {
            let largest = match self.ty()?.dtype.dequantized() {
                DType::F16 => half::f16::MAX.into(),
                DType::BF16 => half::bf16::MAX.into(),
                DType::F32 => f32::MAX.into(),
                DType::F64 => f64::MAX,
                _ => return Ok(self.clone()),
            };
            Ok(self.masked_fill(&self.is_nan(), 0).clamp(-largest, largest))
        })
    }

    /// Where the elements are equal, or finite and within `atol + rtol * |other|`. NaN is close to nothing.
    #[track_caller]
    pub fn isclose(&self, other: impl Operand, rtol: f64, atol: f64) -> Tensor {
        let sides = [self.side(), other.side()];
        operation("isclose", &tensors(&sides), || {
            ensure!(rtol >= 0.0 && atol >= 0.0, Value, "the tolerances must be 0 or more, not {rtol} and {atol}");
            let [a, b] = aligned(&sides, |dtype| if dtype.is_float() { dtype.widened() } else { DType::I64 })?;
            let gap = a.maximum(&b) - a.minimum(&b);
            Ok(a.eq(&b) | gap.is_finite() & gap.ge(0) & gap.le(b.abs() * rtol + atol))
        })
    }

    /// Whether [`isclose`](Self::isclose) holds everywhere. PyTorch's defaults are `1e-5` and `1e-8`.
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// let x = Tensor::from([[1.0f32, 2.0], [3.0, 4.0]]);
    /// assert!(x.log().exp().allclose(&x, 1e-4, 0.0)?);
    /// # Ok::<(), sporecast::Error>(())
    /// ```
    ///
    /// # Errors
    /// If a tensor carries one, or the shapes do not broadcast.
    #[track_caller]
    pub fn allclose(&self, other: impl Operand, rtol: f64, atol: f64) -> Result<bool> {
        operation_with("allclose", &[self], || self.isclose(other, rtol, atol).all_all().item())
    }
}

/// Moves the bits of integers. By a negative amount, or by all the bits or more, it leaves what the sign fills in.
#[track_caller]
pub(super) fn shift(name: &'static str, sides: [Side; 2], is_left: bool) -> Tensor {
    operation(name, &tensors(&sides), || {
        let [x, amounts] = aligned(&sides, |dtype| dtype)?;
        let dtype = x.dtype();
        ensure!(dtype.is_integer(), DType, "only integers can be shifted, not {dtype}");
        let is_signed = matches!(dtype, DType::I8 | DType::I16 | DType::I32 | DType::I64);
        let is_within = amounts.ge(0) & amounts.lt(8 * dtype.size() - usize::from(is_signed && !is_left));
        let power = x.uniform_like(2.0).pow(amounts.masked_fill(&!&is_within, 0));
        Ok(match is_left {
            true => (x * power).masked_fill(&!is_within, 0),
            false => where_(&is_within, x.floor_divide(power), -x.lt(0).cast(dtype)),
        })
    })
}
