//! Conversions between element types, as [`Convert`] defines them. The common ones to and from `f32` are written
//! without branches, so that they vectorise.

use super::Loop;
use super::drivers::{blocked, plain, vectors};
use crate::dtype::{Convert, DType, with_element};

/// Between equal types, this is a copy or a fill.
pub(crate) fn cast(from: DType, to: DType) -> Loop {
    use DType::*;
    match (from, to) {
        _ if from == to => match from.size() {
            1 => blocked!(|x: u8, _: (), _: ()| x),
            2 => blocked!(|x: u16, _: (), _: ()| x),
            4 => vectors!(4, |x| x),
            _ => blocked!(|x: u64, _: (), _: ()| x),
        },
        (Bool | U8, F32) => blocked!(|x: u8, _: (), _: ()| f32::from(x)),
        (F32, Bool) => blocked!(|x: f32, _: (), _: ()| u8::from(x != 0.0)),
        (BF16, F32) => blocked!(|x: u16, _: (), _: ()| u32::from(x) << 16),
        (F32, BF16) => blocked!(|x: f32, _: (), _: ()| to_brain(x)),
        (F16, F32) => blocked!(|x: u16, _: (), _: ()| from_half(x)),
        (F32, F16) => blocked!(|x: f32, _: (), _: ()| to_half(x)),
        _ => with_element!(from, A => with_element!(to, B => convert::<A, B>())),
    }
}

fn convert<A: Convert, B: Convert>() -> Loop {
    plain!(|x: A, _: (), _: ()| B::from_number(x.to_number()))
}

/// Drops the low `places` bits, rounding halves to even.
#[inline(always)]
fn round_off(bits: u32, places: u32) -> u32 {
    bits.wrapping_add((1 << (places - 1)) - 1 + (bits >> places & 1)) >> places
}

#[inline(always)]
fn to_brain(x: f32) -> u16 {
    const QUIET: u32 = 1 << 6;
    let (truncated, rounded) = (x.to_bits() >> 16 | QUIET, round_off(x.to_bits(), 16));
    std::hint::select_unpredictable(x.is_nan(), truncated, rounded) as u16
}

/// How many more mantissa bits `f32` has than `f16`.
const EXTRA_BITS: u32 = 13;
/// The difference between the exponent biases of `f32` and `f16`, in place among the bits of an `f32`.
const EXTRA_BIAS: u32 = (127 - 15) << 23;
const HALF_INFINITY: u32 = 0x7c00;
const HALF_SIGN: u32 = 0x8000;
const HALF_SMALLEST_NORMAL: u32 = 0x0400;
/// The steps between `f32` numbers just above this are those between denormal `f16` numbers.
const DENORMAL_BASE: f32 = 0.5;

#[inline(always)]
fn from_half(x: u16) -> u32 {
    let (sign, magnitude) = (u32::from(x) & HALF_SIGN, u32::from(x) & !HALF_SIGN);
    let denormal = f32::from_bits(DENORMAL_BASE.to_bits() + magnitude) - DENORMAL_BASE;
    let normal = (magnitude << EXTRA_BITS) + if magnitude < HALF_INFINITY { EXTRA_BIAS } else { 2 * EXTRA_BIAS };
    sign << 16 | if magnitude < HALF_SMALLEST_NORMAL { denormal.to_bits() } else { normal }
}

#[inline(always)]
fn to_half(x: f32) -> u16 {
    const QUIET: u32 = 1 << 9;
    let magnitude = x.abs().to_bits();
    let denormal = (x.abs() + DENORMAL_BASE).to_bits().wrapping_sub(DENORMAL_BASE.to_bits());
    let normal = round_off(magnitude.wrapping_sub(EXTRA_BIAS), EXTRA_BITS).min(HALF_INFINITY);
    let number = if magnitude < (HALF_SMALLEST_NORMAL << EXTRA_BITS) + EXTRA_BIAS { denormal } else { normal };
    (x.to_bits() >> 16 & HALF_SIGN | number | if x.is_nan() { QUIET } else { 0 }) as u16
}
