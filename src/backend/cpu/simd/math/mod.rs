//! Elementary functions on vectors, good to a few units in the last place with or without fused multiply-add.
//! Polynomials are minimax fits of the relative error unless they are called series, lowest power first.

mod lanes;
mod pair;
#[cfg(test)]
mod tests;

use super::Vector;
pub(crate) use pair::{Lanes, Pair};
use pulp::Simd;
use std::f32::consts::{FRAC_2_PI, LOG2_E, SQRT_2};

/// Adding this rounds a small number to an integer and leaves that integer in the low bits.
const ROUNDER: f32 = (3 << 22) as f32;
const MANTISSA_BITS: u32 = 23;
/// `ln 2` in two parts. The first is so short that its product with any exponent is exact.
const LN_2_PARTS: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];

#[inline(always)]
fn polynomial<V: Lanes, const N: usize>(x: V, coefficients: [f32; N]) -> V {
    let mut sum = x.constant(coefficients[N - 1]);
    for power in (0..N - 1).rev() {
        sum = sum.mul_add(x, x.constant(coefficients[power]));
    }
    sum
}

/// Writes `x` as `n ln 2 + rest`, and returns `2^(n - 1)` and `rest`. The power is zero for `n = -126`, and
/// meaningful from there to `n = 128`.
#[inline(always)]
fn split_power<V: Lanes>(x: V) -> (V, V) {
    let rounder = x.constant(ROUNDER + 126.0);
    let biased = x.mul_add(x.constant(LOG2_E), rounder);
    let n = biased - rounder;
    let rest = n.mul_add(x.constant(-LN_2_PARTS[1]), n.mul_add(x.constant(-LN_2_PARTS[0]), x));
    (biased.shift_left(MANTISSA_BITS), rest)
}

/// `e^x` as two factors, for `x` from -87.5 to 89.
#[inline(always)]
fn exp_factors<V: Lanes>(x: V) -> (V, V) {
    const TWICE_EXP: [f32; 6] = [2.0, 2.0, 0.999_984_6, 0.333_342_3, 0.083_780_47, 0.016_624_907];
    let (half_power, rest) = split_power(x);
    (half_power, polynomial(rest, TWICE_EXP))
}

/// `e^x`. Results below 1.7e-38 are zero, because arithmetic on denormal numbers is slow.
#[inline(always)]
pub(crate) fn exp<V: Lanes>(x: V) -> V {
    exp_bounded(x.at_most(x.constant(89.0)))
}

/// [`exp`], one step cheaper, for lanes that are NaN or at most 89, as in a softmax.
#[inline(always)]
pub(crate) fn exp_bounded<V: Lanes>(x: V) -> V {
    let (power, fraction) = exp_factors(x.at_least(x.constant(-87.5)));
    power * fraction
}

/// The natural logarithm.
#[inline(always)]
pub(crate) fn log<S: Simd>(x: Vector<S>) -> Vector<S> {
    /// `(ln(1 + f) - f) / f^2`.
    const CURVE: [f32; 8] = [
        -0.499_999_9,
        0.333_339_48,
        -0.250_017_85,
        0.199_621_57,
        -0.165_700_3,
        0.149_167_63,
        -0.143_098_68,
        0.087_405_376,
    ];
    const LOWEST: u32 = (SQRT_2 / 2.0).to_bits();
    let (zero, infinity) = (x.constant(0.0), x.constant(f32::INFINITY));
    let denormal = x.less(x.constant(f32::MIN_POSITIVE));
    let normal = (x * x.constant((1 << MANTISSA_BITS) as f32)).when(denormal, x);
    // Split into 2^n (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
    let moved = normal.add_bits(1f32.to_bits() - LOWEST);
    let bias = x.constant(ROUNDER + 127.0 + MANTISSA_BITS as f32).when(denormal, x.constant(ROUNDER + 127.0));
    let n = moved.shift_right(MANTISSA_BITS).add_bits(ROUNDER.to_bits()) - bias;
    let f = moved.and_bits((1 << MANTISSA_BITS) - 1).add_bits(LOWEST) - x.constant(1.0);
    let small = (f * f).mul_add(polynomial(f, CURVE), n * x.constant(LN_2_PARTS[1])) + f;
    let positive = n.mul_add(x.constant(LN_2_PARTS[0]), small).when(x.less(infinity), x);
    positive.when(zero.less(x), (-infinity).when(x.equal(zero), x.constant(f32::NAN)))
}

/// `ln(1 + x)`: the logarithm of the rounded sum, corrected by what the rounding lost.
#[inline(always)]
pub(crate) fn log1p<S: Simd>(x: Vector<S>) -> Vector<S> {
    let (zero, one) = (x.constant(0.0), x.constant(1.0));
    let sum = one + x;
    let lost = ((x - (sum - one)) / sum).when(zero.less(sum), zero).when(x.less(x.constant(f32::INFINITY)), zero);
    (log(sum) + lost).copy_sign(x)
}

/// `(e^r - 1) / r`.
const GROWTH: [f32; 6] = [1.0, 0.499_999_94, 0.166_665_21, 0.041_668_266, 0.008_368_676, 0.001_382_074_2];

/// `e^x - 1`.
#[inline(always)]
pub(crate) fn expm1<V: Lanes>(x: V) -> V {
    let (half_power, rest) = split_power(x.at_most(x.constant(89.0)).at_least(x.constant(-20.0)));
    let half = (half_power * rest).mul_add(polynomial(rest, GROWTH), half_power - x.constant(0.5));
    (half + half).copy_sign(x)
}

#[inline(always)]
pub(crate) fn tanh<V: Lanes>(x: V) -> V {
    let magnitude = x.abs().at_most(x.constant(10.0));
    let (half_power, rest) = split_power(magnitude + magnitude);
    let power = half_power + half_power;
    let exp_minus_one = (power * rest).mul_add(polynomial(rest, GROWTH), power - x.constant(1.0));
    (exp_minus_one / (exp_minus_one + x.constant(2.0))).copy_sign(x)
}

#[inline(always)]
pub(crate) fn sigmoid<V: Lanes>(x: V) -> V {
    let one = x.constant(1.0);
    one / (one + exp(x.constant(0.0) - x))
}

/// Beyond this, the normal density is zero in `f32`.
const NORMAL_REACH: f32 = 14.0;

/// The chance that a standard normal variable exceeds `distance`, which is from 0 to [`NORMAL_REACH`], and
/// `exp(-distance^2 / 2)`.
#[inline(always)]
fn normal_tail<V: Lanes>(distance: V) -> (V, V) {
    /// The ratio of the two results, divided by `t`.
    const RATIO: [f32; 9] = [
        0.132_954_88,
        0.133_575_11,
        0.112_418_02,
        0.119_916_28,
        -0.053_372_517,
        0.218_957_26,
        -0.271_281_2,
        0.129_596_68,
        -0.022_764_48,
    ];
    let three = distance.constant(3.0);
    let t = three / (three + distance);
    let bell = exp_bounded(distance * distance * distance.constant(-0.5));
    (polynomial(t, RATIO) * (t * bell), bell)
}

#[inline(always)]
pub(crate) fn erf<V: Lanes>(x: V) -> V {
    /// `erf(x) / x - 1` in powers of `x^2`, up to `x = 1`.
    const NEAR: [f32; 6] =
        [0.128_379_12, -0.376_123_25, 0.112_801_485, -0.026_709_637, 0.004_914_691, -0.000_561_617_4];
    let (one, magnitude) = (x.constant(1.0), x.abs().at_most(x.constant(4.0)));
    let near = polynomial(magnitude * magnitude, NEAR).mul_add(magnitude, magnitude);
    let (tail, _) = normal_tail(magnitude * x.constant(SQRT_2));
    magnitude.if_less(one, near, tail.mul_add(x.constant(-2.0), one)).copy_sign(x)
}

/// The normal distribution function and `exp(-x^2 / 2)`.
#[inline(always)]
fn normal_distribution<V: Lanes>(x: V) -> (V, V) {
    let (tail, bell) = normal_tail(x.abs().at_most(x.constant(NORMAL_REACH)));
    (x.if_less(x.constant(0.0), tail, x.constant(1.0) - tail), bell)
}

#[inline(always)]
pub(crate) fn gelu<V: Lanes>(x: V) -> V {
    x.at_least(x.constant(-NORMAL_REACH)) * normal_distribution(x).0
}

#[inline(always)]
pub(crate) fn gelu_slope<V: Lanes>(x: V) -> V {
    const PEAK_DENSITY: f32 = 0.398_942_3;
    let x = x.at_least(x.constant(-NORMAL_REACH)).at_most(x.constant(NORMAL_REACH));
    let (distribution, bell) = normal_distribution(x);
    (x * x.constant(PEAK_DENSITY)).mul_add(bell, distribution)
}

/// The tanh GELU is `x sigmoid(u)` with `u = LINEAR x + CUBIC x^3`.
const LINEAR: f32 = 1.595_769_2;
const CUBIC: f32 = 0.071_354_814;
/// Here `-u` is 88.9: `e^-u` overflows, so the sigmoid is zero, yet `-u` is within reach of [`exp_factors`].
const GELU_FLOOR: f32 = -10.07;

#[inline(always)]
pub(crate) fn gelu_tanh<V: Lanes>(x: V) -> V {
    let x = x.at_least(x.constant(GELU_FLOOR));
    let exponent = x * polynomial(x * x, [-LINEAR, -CUBIC]);
    let (power, fraction) = exp_factors(exponent.at_least(x.constant(-87.5)));
    x / power.mul_add(fraction, x.constant(1.0))
}

#[inline(always)]
pub(crate) fn gelu_tanh_slope<V: Lanes>(x: V) -> V {
    let x = x.at_least(x.constant(GELU_FLOOR)).at_most(x.constant(9.0));
    let (one, square) = (x.constant(1.0), x * x);
    let (power, fraction) = exp_factors(x * polynomial(square, [-LINEAR, -CUBIC]));
    let odds = power * fraction;
    let sigmoid = one / (one + odds);
    // This is `1 - sigmoid` without cancellation. Infinite odds make the product NaN, which the bound drops.
    let complement = one.at_most(odds * sigmoid);
    (x * polynomial(square, [LINEAR, 3.0 * CUBIC])).mul_add(complement, one) * sigmoid
}

#[inline(always)]
pub(crate) fn sin<S: Simd>(x: Vector<S>) -> Vector<S> {
    turned_sine(x, 0, libm::sinf)
}

#[inline(always)]
pub(crate) fn cos<S: Simd>(x: Vector<S>) -> Vector<S> {
    turned_sine(x, 1, libm::cosf)
}

/// The sine of `x` plus some quarter turns. `exact` is the same function, for lanes that are too large to reduce.
#[inline(always)]
fn turned_sine<S: Simd>(x: Vector<S>, quarter_turns: u32, exact: fn(f32) -> f32) -> Vector<S> {
    const REACH: f32 = 262_144.0;
    const QUARTER_TURN_PARTS: [f64; 2] = [13_176_794.0 / 8_388_608.0, 7.549_789_954_891_882e-8];
    const SINE_SERIES: [f32; 5] = [1.0, -1.0 / 6.0, 1.0 / 120.0, -1.0 / 5040.0, 1.0 / 362_880.0];
    const COSINE_SERIES: [f32; 6] = [1.0, -0.5, 1.0 / 24.0, -1.0 / 720.0, 1.0 / 40320.0, -1.0 / 3_628_800.0];
    let rounded = x.mul_add(x.constant(FRAC_2_PI), x.constant(ROUNDER));
    let rest = x.zip(rounded - x.constant(ROUNDER), |x, turns| {
        (f64::from(x) - f64::from(turns) * QUARTER_TURN_PARTS[0] - f64::from(turns) * QUARTER_TURN_PARTS[1]) as f32
    });
    let (quadrant, square) = (rounded.add_bits(quarter_turns), rest * rest);
    let even = x.simd.equal_u32s(quadrant.and_bits(1).bits(), x.simd.splat_u32s(0));
    let unsigned = (rest * polynomial(square, SINE_SERIES)).when(even, polynomial(square, COSINE_SERIES));
    let reduced = unsigned.xor(quadrant.and_bits(2).shift_left(30));
    if x.simd.first_true_m32s(x.constant(REACH).less(x.abs())) >= Vector::<S>::LANES {
        return reduced;
    }
    x.zip(reduced, |x, reduced| if x.abs() > REACH { exact(x) } else { reduced })
}
