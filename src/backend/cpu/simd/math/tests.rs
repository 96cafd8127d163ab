//! Every function against its definition in `f64`, over all magnitudes and at the special values.

use super::*;
use crate::backend::cpu::simd::{Level, vectorize};

fn arguments() -> Vec<f32> {
    let special = [0.0, 1.0, 87.0, 88.72, 88.73, 1e30, 1e-45, 252.898_21, f32::MAX, f32::INFINITY, f32::NAN];
    let magnitudes = (0..f32::MAX.to_bits()).step_by(200_003).map(f32::from_bits);
    let dense = (0..15_000).map(|step| step as f32 * 1.003e-3);
    let mut all: Vec<_> = special.into_iter().chain(magnitudes).chain(dense).flat_map(|x| [x, -x]).collect();
    all.resize(all.len().next_multiple_of(16), 0.5);
    all
}

/// Checks a function to within `$ulps` of `$scale`, which defaults to the true result.
macro_rules! check {
    ($function:ident, $ulps:expr, $exact:expr) => {
        check!($function, $ulps, $exact, |_, exact| exact)
    };
    ($function:ident, $ulps:expr, $exact:expr, $scale:expr) => {
        for level in Level::available() {
            let mut values = arguments();
            vectorize!(level, |simd| for lanes in values.chunks_exact_mut(level.lanes()) {
                // SAFETY: the chunk is one vector long.
                unsafe { $function(Vector::load(simd, lanes.as_ptr())).store(lanes.as_mut_ptr()) }
            });
            compare(&format!("{} at {}", stringify!($function), level.name()), &values, $ulps, $exact, $scale);
        }
    };
}

fn compare(name: &str, results: &[f32], ulps: f64, exact: fn(f64) -> f64, scale: fn(f64, f64) -> f64) {
    let mut worst = (0.0, 0.0);
    for (x, &result) in arguments().into_iter().zip(results) {
        let exact = exact(x.into());
        let error = (f64::from(result) - exact).abs();
        if !(exact as f32).is_finite() || x.is_infinite() {
            assert!(result == exact as f32 || result.is_nan() && exact.is_nan(), "{name}: {x} gave {result}");
        } else if error.is_nan() || error > 2e-38 && (error > 1e-35 || x.abs() < 1.0) {
            let unit = f64::from(f32::EPSILON) * scale(x.into(), exact).abs().log2().floor().exp2();
            assert!(result.is_finite(), "{name}: {x} gave {result}");
            if error / unit > worst.0 {
                worst = (error / unit, x);
            }
        }
    }
    assert!(worst.0 <= ulps, "{name} is off by {} ulp at {}", worst.0, worst.1);
}

fn distribution(x: f64) -> f64 {
    libm::erfc(-x / 2f64.sqrt()) / 2.0
}

fn logistic(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn gelu_argument(x: f64) -> f64 {
    (8.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))
}

#[test]
fn elementary_functions_are_within_a_few_ulp() {
    check!(exp, 3.0, f64::exp);
    check!(log, 2.0, f64::ln);
    check!(log1p, 3.0, f64::ln_1p);
    check!(expm1, 4.0, f64::exp_m1);
    check!(tanh, 3.0, f64::tanh);
    check!(sigmoid, 4.0, logistic);
    check!(erf, 3.0, libm::erf);
    check!(sin, 2.5, f64::sin);
    check!(cos, 2.5, f64::cos);
}

#[test]
fn gelus_and_their_slopes_are_as_accurate_as_their_arguments_allow() {
    // In the negative tail, one ulp of the argument moves the result by about x^2 ulp. The slopes cross zero.
    let tail = |x: f64, exact: f64| exact * (1.0 + x.min(0.0).powi(2));
    let crossing = |x: f64, exact: f64| exact.abs().max(distribution(x)) * (1.0 + x.min(0.0).powi(2));
    check!(gelu, 8.0, |x| x.clamp(-50.0, f64::INFINITY) * distribution(x), tail);
    check!(gelu_tanh, 6.0, |x| x.clamp(-50.0, f64::INFINITY) * logistic(gelu_argument(x)), tail);
    let slope = |x: f64| distribution(x) + x.clamp(-50.0, 50.0) * (-x * x / 2.0).exp() / std::f64::consts::TAU.sqrt();
    check!(gelu_slope, 8.0, slope, crossing);
    let slope = |x: f64| {
        let (x, step) = (x.clamp(-50.0, 50.0), 1e-5);
        let u = gelu_argument(x);
        let rate = (gelu_argument(x + step) - gelu_argument(x - step)) / (2.0 * step);
        logistic(u) * (1.0 + x * rate * logistic(-u))
    };
    check!(gelu_tanh_slope, 6.0, slope, crossing);
}
