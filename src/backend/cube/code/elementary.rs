//! Elementary functions of `f32` and `f64`, from arithmetic and bits alone. Those that devices bring cannot serve:
//! shader languages have none for `f64`, promise few digits for `f32`, and leave infinities and NaN undefined.

use super::{Val, Word};
use crate::dtype::DType;
use std::f64::consts::*;

/// `ln 2` in two parts. Whole multiples of the first are exact.
const LN_2_PARTS: [f64; 2] = [0.693_145_751_953_125, 1.428_606_820_309_417_3e-6];
/// `pi / 2` likewise, for `f32` and for `f64`.
const QUARTER_TURN_PARTS: [[f64; 3]; 2] = [
    [1.570_312_5, 4.837_512_969_970_703e-4, 7.549_789_954_891_882e-8],
    [1.570_796_310_901_641_8, 1.589_325_471_229_585_7e-8, 6.123_233_995_736_766e-17],
];

fn factorial(n: usize) -> f64 {
    (1..=n).map(|factor| factor as f64).product()
}

fn alternating(n: usize) -> f64 {
    if n.is_multiple_of(2) { 1.0 } else { -1.0 }
}

impl<'c> Val<'c> {
    /// The first for `f32` and the second for `f64`.
    fn by_precision<T>(self, single: T, double: T) -> T {
        if self.ty == DType::F64 { double } else { single }
    }

    /// The bits of the mantissa, and the bias of the exponent.
    fn format(self) -> (u64, u64) {
        self.by_precision((23, 127), (52, 1023))
    }

    fn sign_bit(self) -> u64 {
        self.by_precision(1 << 31, 1 << 63)
    }

    /// By its bits, because shader compilers may take `x == x` to be true.
    pub fn is_nan(self) -> Self {
        let (mantissa, bias) = self.format();
        (self.bits() & (self.sign_bit() - 1)).gt((2 * bias + 1) << mantissa)
    }

    pub fn is_infinite(self) -> Self {
        let (mantissa, bias) = self.format();
        (self.bits() & (self.sign_bit() - 1)).eq((2 * bias + 1) << mantissa)
    }

    fn is_sign_negative(self) -> Self {
        self.bits().ge(self.sign_bit())
    }

    pub fn with_sign_of(self, other: Self) -> Self {
        (self.bits() & (self.sign_bit() - 1) | other.bits() & self.sign_bit()).reinterpret(self.ty)
    }

    /// This, unless `source` is NaN.
    pub fn or_nan(self, source: Self) -> Self {
        source.is_nan().select(source, self)
    }

    pub fn recip(self) -> Self {
        self.like(1) / self
    }

    pub fn trunc(self) -> Self {
        self.abs().floor().with_sign_of(self)
    }

    /// For a whole number.
    fn is_odd(self) -> Self {
        ((self * 0.5).floor() * 2).lt(self)
    }

    /// Halves go to the even neighbour.
    pub fn round(self) -> Self {
        let below = self.abs().floor();
        let rest = self.abs() - below;
        (rest.gt(0.5) | rest.eq(0.5) & below.is_odd()).select(below + 1, below).with_sign_of(self)
    }

    /// The power series with these coefficients, cut after so many terms for `f32` and for `f64`.
    fn series(self, terms: [usize; 2], coefficient: impl Fn(usize) -> f64) -> Self {
        let last = self.by_precision(terms[0], terms[1]) - 1;
        (0..last).rev().fold(self.like(coefficient(last)), |sum, n| sum * self + coefficient(n))
    }

    /// `e^x - 1` within half of `ln 2` of zero.
    fn expm1_near_zero(self) -> Self {
        self * self.series([7, 13], |n| 1.0 / factorial(n + 1))
    }

    /// `2^x`, for a whole number in the normal range.
    fn power_of_two(self) -> Self {
        let (mantissa, bias) = self.format();
        let exponent = (self + bias).convert(DType::U32).convert(self.by_precision(DType::U32, DType::U64));
        (exponent << mantissa).reinterpret(self.ty)
    }

    pub fn exp(self) -> Self {
        let (lowest, highest) = self.by_precision((-105.0, 89.0), (-746.0, 710.0));
        let x = self.larger(lowest).smaller(highest);
        let doublings = (x * LOG2_E + 0.5).floor();
        let rest = x - doublings * LN_2_PARTS[0] - doublings * LN_2_PARTS[1];
        // In two steps, because the extreme powers of two are not normal numbers.
        let half = (doublings * 0.5).floor();
        ((rest.expm1_near_zero() + 1) * half.power_of_two() * (doublings - half).power_of_two()).or_nan(self)
    }

    /// `e^x` for a scalar `f32` that is at most 0, within 6e-5 and in a third of the instructions. It serves where the
    /// result is rounded to half precision.
    pub fn quick_exp(self) -> Self {
        // A sum with this has its whole part in the low bits, with the bias of an exponent.
        const ROUNDER: f64 = 1.5 * (1 << 23) as f64 + 127.0;
        let doublings = (self * LOG2_E).larger(-127.0);
        // The zero keeps a compiler from cancelling the rounder.
        let bits = (doublings + ROUNDER).bits() | self.code.word(Word::ZERO);
        let rest = doublings - (bits.reinterpret(DType::F32) - ROUNDER);
        let coefficient = |n: usize| LN_2.powi(n as i32) / factorial(n);
        let power = (0..4).rev().fold(self.like(coefficient(4)), |sum, n| sum.mul_add(rest, coefficient(n)));
        power * (bits << 23).reinterpret(DType::F32)
    }

    pub fn expm1(self) -> Self {
        self.abs().lt(LN_2 / 2.0).select(self.expm1_near_zero(), self.exp() - 1)
    }

    /// `ln(1 + x)`, where `1 + x` is within a factor of `sqrt(2)` of 1.
    fn log1p_near_zero(self) -> Self {
        let ratio = self / (self + 2);
        ratio * (ratio * ratio).series([5, 11], |n| 2.0 / (2 * n + 1) as f64)
    }

    pub fn log(self) -> Self {
        let (mantissa, bias) = self.format();
        let is_subnormal = self.bits().lt(1u64 << mantissa);
        let bits = is_subnormal.select(self * 2f64.powi(60), self).bits();
        let least = self.by_precision(u64::from((FRAC_1_SQRT_2 as f32).to_bits()), FRAC_1_SQRT_2.to_bits());
        let shifted = bits + ((bias << mantissa) - least);
        let fraction = ((shifted & ((1u64 << mantissa) - 1)) + least).reinterpret(self.ty);
        let exponent = (shifted >> mantissa).convert(DType::U32).convert(self.ty);
        let exponent = exponent - is_subnormal.select(self.like(bias + 60), bias);
        let log = exponent * LN_2_PARTS[0] + ((fraction - 1).log1p_near_zero() + exponent * LN_2_PARTS[1]);
        let log = self.eq(0).select(self.like(f64::NEG_INFINITY), self.is_infinite().select(self, log));
        self.lt(0).select(self.like(f64::NAN), log).or_nan(self)
    }

    pub fn log1p(self) -> Self {
        self.abs().lt(0.29).select(self.log1p_near_zero(), (self + 1).log())
    }

    /// Small whole exponents are multiplied out, so that `3^2` is exactly 9.
    pub fn pow(self, exponent: Self) -> Self {
        let (base, is_whole) = (self.abs(), exponent.floor().eq(exponent));
        let is_small = is_whole & exponent.abs().lt(32);
        let count = is_small.select(exponent.abs(), 0).convert(DType::U32);
        let first = (self.like(1), exponent.lt(0).select(base.recip(), base));
        let round = |(product, square): (Self, Self), bit: u32| {
            ((count & (1u32 << bit)).eq(0).select(product, product * square), square * square)
        };
        let size = is_small.select((0..5).fold(first, round).0, (exponent * base.log()).exp());
        let size = base.eq(1).select(self.like(1), size);
        let signed = (self.is_sign_negative() & is_whole & exponent.is_odd()).select(-size, size);
        (self.lt(0) & !self.is_infinite() & !is_whole).select(self.like(f64::NAN), signed)
    }

    /// The exact remainder of truncated division, by long division. Not for vectors.
    pub fn fmod(self, divisor: Self) -> Self {
        let (code, mantissa) = (self.code, self.format().0);
        let (size, unit) = (self.abs(), divisor.abs());
        let is_undefined = self.is_nan() | self.is_infinite() | divisor.is_nan() | divisor.eq(0);
        let divides = !is_undefined & unit.le(size);
        let places = divides.select((size.bits() >> mantissa) - (unit.bits() >> mantissa), 0);
        let rounds = divides.select(places.convert(DType::U32) + 1, 0);
        let first = (unit.bits() + (places << mantissa)).reinterpret(self.ty);
        let [rest, _] = code.fold(code.up_to(rounds), [size, first], |_, [rest, step]| {
            [rest.ge(step).select(rest - step, rest), step * 0.5]
        });
        is_undefined.select(self.like(f64::NAN), rest.with_sign_of(self))
    }

    /// The sine and the cosine.
    pub fn sin_cos(self) -> (Self, Self) {
        let wide = self.convert(if self.code.header.has_doubles { DType::F64 } else { self.ty });
        let turns = (wide * FRAC_2_PI + 0.5).floor();
        let parts = wide.by_precision(QUARTER_TURN_PARTS[0], QUARTER_TURN_PARTS[1]);
        let x = parts.into_iter().fold(wide, |rest, part| rest - turns * part).convert(self.ty);
        let x = x.larger(-1).smaller(1);
        let sin = x * (x * x).series([5, 9], |n| alternating(n) / factorial(2 * n + 1));
        let cos = (x * x).series([6, 10], |n| alternating(n) / factorial(2 * n));
        let (is_odd, is_undefined) = (turns.is_odd(), self.is_nan() | self.is_infinite());
        let is_opposite = (turns * 0.5).floor().is_odd();
        let finish = |value: Self| is_undefined.select(self.like(f64::NAN), is_opposite.select(-value, value));
        (finish(is_odd.select(cos, sin)), finish(is_odd.select(-sin, cos)))
    }

    pub fn atan(self) -> Self {
        let size = self.abs();
        let (is_steep, is_shallow) = (size.gt(SQRT_2 + 1.0), size.lt(SQRT_2 - 1.0));
        let x = is_shallow.select(size, is_steep.select(-size.recip(), (size - 1) / (size + 1)));
        let start = is_shallow.select(self.like(0), is_steep.select(self.like(FRAC_PI_2), FRAC_PI_4));
        (start + x * (x * x).series([9, 21], |n| alternating(n) / (2 * n + 1) as f64)).with_sign_of(self)
    }

    pub fn asin(self) -> Self {
        (self / ((-self + 1) * (self + 1)).sqrt()).atan()
    }

    pub fn acos(self) -> Self {
        ((-self + 1) / (self + 1)).sqrt().atan() * 2
    }

    pub fn sinh(self) -> Self {
        let (size, near) = (self.abs(), self * (self * self).series([6, 10], |n| 1.0 / factorial(2 * n + 1)));
        let (grown, shrunk) = size.halved_exponentials();
        size.lt(1).select(near, (grown - shrunk).with_sign_of(self))
    }

    pub fn asinh(self) -> Self {
        let (size, square) = (self.abs(), self * self);
        let near = (size + square / ((square + 1).sqrt() + 1)).log1p();
        size.lt(1e9).select(near, size.log() + std::f64::consts::LN_2).with_sign_of(self)
    }

    pub fn cosh(self) -> Self {
        let (grown, shrunk) = self.abs().halved_exponentials();
        grown + shrunk
    }

    /// `e^x / 2` and `e^-x / 2`. The first is finite a little beyond `e^x`.
    fn halved_exponentials(self) -> (Self, Self) {
        let root = (self * 0.5).exp();
        let grown = root * 0.5 * root;
        (grown, self.like(0.25) / grown)
    }

    pub fn tanh(self) -> Self {
        let drop = (self.abs() * -2).expm1();
        (drop / (drop + 2)).with_sign_of(self)
    }

    pub fn sigmoid(self) -> Self {
        let small = (-self.abs()).exp();
        self.lt(0).select(small, 1) / (small + 1)
    }

    /// `erfc(x)`, for `x >= 0`. Times `e^(x^2)` it is smooth in `t = 2 / (2 + x)`, and is interpolated there by
    /// Chebyshev polynomials. Further out than they reach, it is too small for its last digits to matter.
    pub fn erfc(self) -> Self {
        let (terms, reach) = self.by_precision((10, 10.0), (24, 6.0));
        let least = 2.0 / (2.0 + reach);
        let (middle, radius) = ((1.0 + least) / 2.0, (1.0 - least) / 2.0);
        let coefficient = |degree: usize| {
            let term = |node: usize| {
                let angle = PI * (node as f64 + 0.5) / terms as f64;
                let t = middle + radius * angle.cos();
                let x = 2.0 / t - 2.0;
                libm::erfc(x) * (x * x).exp() / t * (degree as f64 * angle).cos()
            };
            (0..terms).map(term).sum::<f64>() * 2.0 / terms as f64
        };
        let t = self.like(2) / (self + 2);
        let twice = (t.larger(least) - middle) * (2.0 / radius);
        let round = |(last, before): (Self, Self), degree| (twice * last - before + coefficient(degree), last);
        let (last, before) = (1..terms - 1).rev().fold((self.like(coefficient(terms - 1)), self.like(0)), round);
        (twice * 0.5 * last - before + coefficient(0) / 2.0) * t * (-(self * self)).exp()
    }

    pub fn erf(self) -> Self {
        let coefficient = |n| FRAC_2_SQRT_PI * alternating(n) / (factorial(n) * (2 * n + 1) as f64);
        let near = self * (self * self).series([7, 13], coefficient);
        self.abs().lt(0.5).select(near, (-self.abs().erfc() + 1).with_sign_of(self))
    }
}
