//! The rules for numbers that every back end obeys, eager and compiled.

use crate::support::*;
use sporecast::ErrorKind;
use sporecast::ops::AttentionOptions;
use sporecast::prelude::*;

const NAN: f32 = f32::NAN;

#[jit]
fn compiled_rule(function: fn(&Tensor) -> Tensor, x: &Tensor) -> Tensor {
    function(x)
}

#[track_caller]
fn check(x: &Tensor, function: fn(&Tensor) -> Tensor, expected: &[f64], tolerance: f64) {
    assert_near(&values(&function(x)), expected, tolerance, "eager");
    assert_near(&values(&compiled_rule(function, x)), expected, tolerance, "compiled");
}

#[test]
fn a_query_that_sees_no_key_gets_zeros_and_passes_no_nan_back() {
    fn masked(x: &Tensor) -> Tensor {
        let mask = floats(&[0., 0., 0., 0., 1., 0.]).reshape([2, 3]).eq(1).to(x.device());
        ops::attention(&x.narrow(0, 0, 2), x, x, &AttentionOptions::new().mask(&mask))
    }
    for x in [counting([3, 2]), counting([3, 2]).to(Device::CPU).cast(DType::F64)] {
        check(&x, masked, &[0., 0., 2., 3.], 1e-6);
        check(&x, |x| grad(x, |x| masked(x).sum_all()).unwrap(), &[0., 0., 1., 1., 0., 0.], 1e-6);
    }
    check(&floats(&[f32::NEG_INFINITY; 2]), |x| x.softmax(0), &[f64::NAN; 2], 0.0);
}

#[test]
fn causal_queries_are_the_latest_positions() {
    let latest = |x: &Tensor| ops::attention(&Tensor::zeros([2, 1]), x, x, &AttentionOptions::new().causal(true));
    check(&counting([4, 1]), latest, &[1.0, 1.5], 1e-6);
}

#[test]
fn variance_is_centred_and_long_sums_keep_their_digits() {
    let offset = counting([4]) + 10000;
    check(
        &offset,
        |x| ops::layer_norm(x, &Tensor::ones([4]), &Tensor::zeros([4]), 1e-5),
        &[-1.341635, -0.447212, 0.447212, 1.341635],
        1e-5,
    );
    check(&offset, |x| x.var_all(0), &[1.25], 1e-6);
    let tenths = Tensor::full([1 << 20, 2], 0.1);
    check(&tenths, |x| x.mean_all() * 10, &[1.0], 1e-5);
    check(&tenths, |x| x.mean(0) * 10, &[1.0; 2], 1e-5);
}

#[test]
fn nan_wins_and_argmax_finds_the_first() {
    for len in [3, 1000] {
        let x = ops::concat(&[floats(&[2.0, NAN, 9.0]), Tensor::full([len - 3], NAN)], 0);
        check(
            &x,
            |x| ops::stack(&[x.max(0), x.min(0), x.argmax(0), x.argmin(0)], 0),
            &[f64::NAN, f64::NAN, 1.0, 1.0],
            0.0,
        );
    }
    check(
        &floats(&[NAN]),
        |x| ops::concat(&[x.relu(), x.maximum(1), x.minimum(1), x.clamp(0, 1), x * 0.0], 0),
        &[f64::NAN; 5],
        0.0,
    );
}

#[test]
fn algebra_that_floats_do_not_obey_is_not_applied() {
    type Rule = (fn(&Tensor) -> Tensor, fn(f32) -> f32);
    let rules: [Rule; 8] = [
        (|x| x - x.clone(), |x| if x.is_finite() { 0.0 } else { NAN }),
        (|x| x / x.clone(), |x| if x.is_normal() { 1.0 } else { NAN }),
        (|x| x * 0.0, |x| x * 0.0),
        (|x| 0f32 / x, |x| 0.0 / x),
        (|x| x.zeros_like() / x.zeros_like(), |_| NAN),
        (|x| (x + 1e9) - 1e9, |x| (x + 1e9) - 1e9),
        (|x| (x + x * 1e9) - x * 1e9, |x| (x + x * 1e9) - x * 1e9),
        (|x| x.eq(x).cast(DType::F32), |x| f32::from(!x.is_nan())),
    ];
    // Kernels take four elements at once, and three one by one.
    for elements in [&[0.0, 2.0, f32::INFINITY, NAN][..], &[0.0, f32::INFINITY, NAN]] {
        for (function, rule) in rules {
            check(&floats(elements), function, &Vec::from_iter(elements.iter().map(|&x| rule(x).into())), 0.0);
        }
    }
}

#[test]
fn saturating_functions_stay_finite() {
    check(&floats(&[44.0, 50.0, 100.0, -3e38]), Tensor::tanh, &[1.0, 1.0, 1.0, -1.0], 1e-7);
    check(&floats(&[-20.0, 20.0]), Tensor::gelu, &[0.0, 20.0], 1e-7);
    check(&floats(&[-3e38, 3e38]), |x| x.sigmoid() + x.softmax(0) + x.gelu_erf() / x, &[0.0, 3.0], 1e-6);
    check(&floats(&[-1e30, 1e30]), |x| ops::cross_entropy(x, &Tensor::scalar(0i64)), &[2e30], 1e-6);
}

#[test]
fn integers_wrap_divide_downwards_and_refuse_zero() {
    check(
        &integers(&[-9, 9]),
        |a| ops::concat(&[a.floor_divide(integers(&[4, -4])), a % integers(&[4, -4]), a / 4], 0),
        &[-3., -3., 3., -3., -2.25, 2.25],
        0.0,
    );
    check(&Tensor::from_vec(vec![i32::MAX], [1]), |x| x + 1, &[i32::MIN.into()], 0.0);
    assert_eq!((integers(&[i64::MAX - 1]) + 1).to_vec::<i64>().unwrap(), [i64::MAX]);
    let by_zero: fn(&Tensor) -> Tensor = |x| (x % (x - 1)) + 1;
    for result in [by_zero(&integers(&[2, 1])), compiled_rule(by_zero, &integers(&[2, 1]))] {
        assert_fails(&result, ErrorKind::Value, "divided by zero");
    }
    if supports(DType::U8) {
        check(
            &Tensor::from_vec(vec![44u8], [1]),
            |x| ops::concat(&[x.eq(300), x.gt(-1), (x + 300).eq(88)], 0),
            &[0., 1., 1.],
            0.0,
        );
    }
}

#[test]
fn half_precision_accumulates_in_single() {
    for dtype in [DType::F16, DType::BF16].into_iter().filter(|&dtype| supports(dtype)) {
        check(&Tensor::ones([4096]).cast(dtype), |x| ops::stack(&[x.sum_all(), x.matmul(x)], 0), &[4096.0; 2], 0.0);
        check(&Tensor::ones([100_000]).cast(dtype), |x| x.mean_all(), &[1.0], 0.0);
        check(&floats(&[32768.0]).cast(dtype), |x| x / 131072.0, &[0.25], 0.0);
    }
}

#[test]
fn a_fused_chain_gives_the_very_bits_of_its_operations_at_any_length() {
    let chain: fn(&Tensor) -> Tensor = |x| {
        let (mean, power) = (x * 0.9 + x.square() * 0.1, (1.5f32 - x).relu().sqrt() + 0.25);
        let ratio = -(&mean / &power) - 2.0 / &power;
        (&ratio * &mean + &ratio) * (&ratio - x) + grad(x, |x| (x.relu() * &ratio * x).sum_all()).unwrap()
    };
    for len in [1, 7, 64, 127, 129, 5000, 70_001] {
        let x = Tensor::randn([len]).to(Device::CPU);
        assert_eq!(compiled_rule(chain, &x).to_vec::<f32>().unwrap(), chain(&x).to_vec::<f32>().unwrap());
    }
}

#[test]
fn sorting_scattering_and_padding_at_their_edges() {
    use ops::{Order::*, PadMode::*};
    let x = floats(&[0.0, f32::NAN, -0.0, f32::NEG_INFINITY, 2.0]);
    assert_values(
        &ops::concat(&[x.argsort(0, Ascending), x.argsort(0, Descending)], 0),
        &[3., 0., 2., 4., 1., 1., 4., 0., 2., 3.],
    );
    assert_fails(&x.topk(0, 6).0, sporecast::ErrorKind::Shape, "cannot take 6 of 5");
    let empty = Tensor::zeros([2, 0]);
    for result in [
        empty.sort(1, Ascending).0,
        empty.cumsum(1),
        empty.roll(1, 3),
        empty.flip(1),
        empty.tile([1, 3]),
        empty.tril(0),
    ] {
        assert_close(&result, &empty, 0.0, "empty");
    }
    let scattered = |updates: &Tensor| Tensor::ones([3]).scatter(0, &integers(&[2, 0, 2]), updates);
    assert_values(&scattered(&floats(&[f32::NAN, 5.0, 6.0])), &[5.0, 1.0, 6.0]);
    assert_values(&grad(&Tensor::ones([3]), |updates| scattered(updates).sum_all()).unwrap(), &[0.0, 1.0, 1.0]);
    assert_values(&counting(3).pad_with(&[(2, 3)], Symmetric), &[1.0, 0.0, 0.0, 1.0, 2.0, 2.0, 1.0, 0.0]);
    assert_fails(&counting(3).pad_with(&[(3, 0)], Reflect), sporecast::ErrorKind::Shape, "too few to pad by 3");
    assert_values(&nn::CrossEntropyLoss::new().loss(&Tensor::ones([1, 2]), &integers(&[-100])), &[0.0]);
}
