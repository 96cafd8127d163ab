//! Results that fit are right, even where a plain intermediate would overflow, vanish or cancel. The references are `f64`.

use crate::exports::assert_exports;
use crate::support::*;
use sporecast::prelude::*;

const INFINITY: f64 = f64::INFINITY;

fn rows() -> Vec<Vec<f32>> {
    let scaled =
        [1e20, 1e30, 1e38, 1e-25, 1e-36, 1.0].map(|unit| [3.0, -1.0, 2.5, -3.0, 0.5].map(|x| x * unit).to_vec());
    let close = [vec![1e7, 1e7 + 1.0, 1e7 + 2.0, 1e7 + 3.0], vec![-3e38; 3], vec![1e20; 7], vec![3e38, 3.2e38, 2.9e38]];
    scaled.into_iter().chain(close).collect()
}

/// The elements less their mean, and their variance.
fn centred(row: &[f32]) -> (Vec<f64>, f64) {
    let len = row.len() as f64;
    let mean = row.iter().map(|&x| f64::from(x)).sum::<f64>() / len;
    let deviations = Vec::from_iter(row.iter().map(|&x| f64::from(x) - mean));
    let variance = deviations.iter().map(|x| x * x).sum::<f64>() / len;
    (deviations, variance)
}

#[test]
fn means_and_deviations() {
    for row in rows() {
        let (deviations, variance) = centred(&row);
        for [mean, std, var] in both_ways(&floats(&row), |x| Ok([x.mean(0), x.std(0, 0), x.var(0, 0)])) {
            assert_each(&mean, &[f64::from(row[0]) - deviations[0]], 1e-5);
            assert_each(&std, &[variance.sqrt()], 1e-5);
            assert_each(&var, &[f64::from(variance as f32)], 1e-5);
        }
    }
}

#[test]
fn the_gradients_of_deviations_and_lengths() {
    for unit in [1e-36, 1e-25, 5e-13, 1.0, 2e12, 1e18, 1e30, 5e37] {
        let row = [3.0, -1.0, 2.5, -3.0, 0.5].map(|x: f32| x * unit);
        let (deviations, variance) = centred(&row);
        let length = row.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt();
        for factor in [1e-6, 1e6] {
            let slopes = |x: &Tensor| {
                let (var, std) = (grad(x, |x| x.var_all(0))?, grad(x, |x| x.std_all(0) * factor)?);
                Ok([var, std, grad(x, |x| x.norm_all() * factor)?])
            };
            for [var, std, norm] in both_ways(&floats(&row), slopes) {
                let times = |factor: f64| Vec::from_iter(deviations.iter().map(|x| x * factor));
                assert_each(&var, &times(0.4), 1e-5);
                assert_each(&std, &times(factor / 5.0 / variance.sqrt()), 1e-5);
                assert_each(&norm, &row.map(|x| f64::from(x) / length * factor), 1e-5);
            }
        }
    }
}

#[test]
fn losses_whose_terms_overflow() {
    let losses = |x: &Tensor| {
        let (gaps, logits) = (x * 2e19, (x * -2e38).broadcast_to([2, 4]));
        let classified = nn::CrossEntropyLoss::new().loss(&logits, &integers(&[0, 0]));
        Ok([ops::mse_loss(&gaps, &x.zeros_like()), nn::MSELoss::new().loss(&gaps, &x.zeros_like()), classified / 2])
    };
    for loss in both_ways(&floats(&[1.0, 0.0, 0.0, 0.0]), losses).into_iter().flatten() {
        assert_each(&loss, &[1e38], 1e-5);
    }
}

#[test]
fn einsum_rounds_half_precision_once() {
    let product = |x: &Tensor| Ok(ops::einsum("i,i,i->i", &[x, x, &x.full_like(1.0 / 1024.0)]));
    if supports(DType::F16) {
        both_ways(&floats(&[512.0]).cast(DType::F16), product).iter().for_each(|y| assert_values(y, &[256.0]));
    }
}

#[test]
fn norms_and_their_gradients() {
    type Norm = fn(&Tensor, f64) -> Tensor;
    let norms: [(&str, Norm); 4] = [
        ("rms", |x, epsilon| ops::rms_norm(x, &x.ones_like(), epsilon)),
        ("layer", |x, epsilon| ops::layer_norm(x, &x.ones_like(), &x.zeros_like(), epsilon)),
        ("group", |x, epsilon| ops::group_norm(&x.unsqueeze(0), 1, &x.ones_like(), &x.zeros_like(), epsilon)),
        ("batch", |x, epsilon| {
            let (x, norm) = (x.unsqueeze(1), &BATCH_NORMS[usize::from(epsilon > 0.0)]);
            norm.call(&x)
        }),
    ];
    static BATCH_NORMS: std::sync::LazyLock<[nn::BatchNorm; 2]> = std::sync::LazyLock::new(|| {
        let norms = [0.0, 1e-5].map(|epsilon| nn::BatchNorm::new(1).epsilon(epsilon));
        norms.set_train(true);
        norms
    });
    for ((name, norm), row) in norms.into_iter().flat_map(|norm| rows().into_iter().map(move |row| (norm, row))) {
        let (len, epsilon) = (row.len() as f64, if row[0].abs() < 1.0 { 0.0 } else { 1e-5 });
        let (x, squares) = match name {
            "rms" => (
                Vec::from_iter(row.iter().map(|&x| f64::from(x))),
                row.iter().map(|&x| f64::from(x).powi(2) / len).sum(),
            ),
            _ => centred(&row),
        };
        let scale = (squares + epsilon).sqrt().recip();
        let y = Vec::from_iter(x.iter().map(|x| x * scale));
        // The loss is the first result, in a unit that keeps its gradient among the normal numbers.
        let (unit, mean) = (scale.recip().sqrt(), if name == "rms" { 0.0 } else { 1.0 / len });
        let slope =
            |(index, element): (usize, &f64)| (f64::from(index == 0) - mean - element * y[0] / len) * scale * unit;
        let both =
            |x: &Tensor| Ok((norm(x, epsilon), grad(x, |x| norm(x, epsilon).flatten(0, -1).select(0, 0) * unit)?));
        for (actual, gradient) in both_ways(&floats(&row), both) {
            assert_near(&values(&actual), &y, 1e-5, &format!("{name} of {row:?}"));
            // A device may flush a subnormal scale.
            if scale > f64::from(f32::MIN_POSITIVE) {
                assert_near(
                    &values(&gradient),
                    &Vec::from_iter(y.iter().enumerate().map(slope)),
                    1e-4,
                    &format!("{name} at {row:?}"),
                );
            }
        }
    }
}

/// The RMS norm of a row, and the gradient of its first element.
fn rms_norm_in_f64(row: &[f64], epsilon: f64) -> [Vec<f64>; 2] {
    let len = row.len() as f64;
    let scale = (row.iter().map(|x| x * x / len).sum::<f64>() + epsilon).sqrt().recip();
    let y = Vec::from_iter(row.iter().map(|x| x * scale));
    let gradient = y.iter().enumerate().map(|(index, other)| (f64::from(index == 0) - other * y[0] / len) * scale);
    [y.clone(), gradient.collect()]
}

#[test]
fn rms_norms_whose_scale_does_not_fit_f32() {
    for (unit, weight) in [(1e-41, 1e-10), (1e38, 1e10)] {
        let x = floats(&[3.0, -1.0, 2.5, -3.0, 0.5].map(|x| x * unit));
        // Other devices may flush subnormal elements.
        if x.device() != Device::CPU {
            return;
        }
        let [y, gradient] = rms_norm_in_f64(&values(&x), 0.0);
        let norm = |x: &Tensor| ops::rms_norm(x, &x.ones_like(), 0.0);
        for found in both_ways(&x, |x| Ok([norm(x), grad(x, |x| norm(x).select(0, 0) * weight)?])) {
            assert_each(&found[0], &y, 1e-6);
            assert_each(&found[1], &Vec::from_iter(gradient.iter().map(|g| g * weight)), 1e-5);
        }
    }
}

#[test]
fn masked_rows_of_an_rms_norm_pass_no_nan_back() {
    let x = floats(&[3.0, 4.0, 0.0, 0.0, f32::NAN, 1.0, f32::INFINITY, 1.0]).reshape([4, 2]);
    let first = |x: &Tensor| ops::rms_norm(x, &Tensor::ones([2]), 0.0).select(0, 0).select(0, 0);
    let [_, mut expected] = rms_norm_in_f64(&[3.0, 4.0], 0.0);
    expected.resize(8, 0.0);
    both_ways(&x, |x| grad(x, first)).iter().for_each(|gradient| assert_values(gradient, &expected));
}

#[test]
fn rms_norms_keep_their_range_when_mapped_and_exported() {
    let x = floats(&rows()[..6].concat()).reshape([6, 5]);
    let expected = Vec::from_iter(values(&x).chunks(5).map(|row| rms_norm_in_f64(row, 1e-6)));
    let norm = |x: &Tensor| ops::rms_norm(x, &x.ones_like(), 1e-6);
    let gradient = |row: Tensor| Tensor::from(grad(&row, |row| norm(row).select(0, 0) * 1e6));
    for [y, gradients] in both_ways(&x, |x| Ok([vmap(x, |row: Tensor| norm(&row)), vmap(x, gradient)])) {
        for (row, [exact, gradient]) in expected.iter().enumerate() {
            assert_each(&y.select(0, row), exact, 1e-5);
            let gradient = Vec::from_iter(gradient.iter().map(|g| g * 1e6));
            assert_near(&values(&gradients.select(0, row)), &gradient, 1e-4, &format!("row {row}"));
        }
    }
    assert_exports("rms_norm_ranges", &nn::RMSNorm::new(5), &[x], true);
}

#[test]
fn norms_of_f64() {
    if supports(DType::F64) {
        for unit in [1e200, 1e-200] {
            let x = Tensor::from_vec(vec![3.0 * unit, -3.0 * unit], [2]);
            let all = |x: &Tensor| {
                Ok([
                    ops::layer_norm(x, &x.ones_like(), &x.zeros_like(), 0.0),
                    ops::rms_norm(x, &x.ones_like(), 0.0),
                    x / x.std(0, 0),
                ])
            };
            both_ways(&x, all).concat().iter().for_each(|y| assert_each(y, &[1.0, -1.0], 1e-12));
        }
    }
}

#[test]
fn products_and_their_gradients() {
    let long = [vec![1e3; 300], vec![1e-3; 300], vec![-2.0]].concat();
    for row in [
        &[1e30, 1e-30, 1e30][..],
        &[1e-30, 1e-30, 1.0],
        &[1e30, 1e30, -1e-30, 1e-30, 1e-20, 1e20, 3.0],
        &[1e30, 1e30, 0.0, 1e-30],
        &[0.0, 2.0, 0.0],
        &[-2.0, f32::INFINITY, 1e-30, 1e-30],
        &[0.0, f32::INFINITY, 3.0],
        &[f32::NAN, 2.0, -3.0],
        &[2.0, -3.0, 4.0],
        &long,
    ] {
        // Large and small factors take turns, so that `f64` has room.
        let product = |without: Option<usize>| {
            let mut factors = Vec::from_iter(
                (0..row.len()).filter(|&index| Some(index) != without).map(|index| f64::from(row[index])),
            );
            factors.sort_by(|a, b| a.abs().total_cmp(&b.abs()));
            let pairs = (0..factors.len())
                .map(|turn| factors[if turn % 2 == 0 { turn / 2 } else { factors.len() - 1 - turn / 2 }]);
            f64::from(pairs.product::<f64>() as f32)
        };
        for (value, gradient) in both_ways(&floats(row), |x| Ok((x.prod_all(), grad(x, Tensor::prod_all)?))) {
            assert_each(&value, &[product(None)], 1e-4);
            assert_each(&gradient, &Vec::from_iter((0..row.len()).map(|index| product(Some(index)))), 1e-4);
        }
    }
    let matrix = floats(&[1e30, 1e30, 1e-30, 3e-30]).reshape([2, 2]);
    for [all, across] in both_ways(&matrix, |x| Ok([x.t().prod_all(), x.prod(1)])) {
        assert_each(&all, &[3.0], 1e-5);
        assert_each(&across, &[INFINITY, 0.0], 0.0);
    }
}

#[test]
fn clipping_by_the_global_norm() {
    let [a, b] = [(); 2].map(|()| Parameter::new(floats(&[0.0])));
    for (unit, max_norm) in
        [(1e19, 1.0), (8e37, 1.0), (8e37, 1e-10), (1e-30, 1e-30), (1.0, 1.0), (1e19, 1e30), (1e-30, 1.0)]
    {
        let clip = |x: &Tensor| {
            let gradients: Gradients = [(a.clone(), x * 3), (b.clone(), x * 4)].into_iter().collect();
            let clipped = gradients.clip_by_global_norm(max_norm);
            Ok((gradients.global_norm(), ops::concat(&[clipped.get(&a).unwrap(), clipped.get(&b).unwrap()], 0)))
        };
        for (norm, clipped) in both_ways(&floats(&[unit as f32]), clip) {
            assert_each(&norm, &[f64::from((5.0 * unit) as f32)], 1e-5);
            assert_each(&clipped, &[0.6, 0.8].map(|share| share * f64::min(max_norm, 5.0 * unit)), 1e-5);
        }
    }
}

#[test]
fn the_derivative_of_asinh_far_from_zero() {
    for gradient in both_ways(&floats(&[-1e30, 0.0, 1e20]), |x| grad(x, |x| x.asinh().sum_all())) {
        assert_each(&gradient, &[1e-30, 1.0, 1e-20], 1e-5);
    }
}

/// The sizes at which the native CPU path uses Winograd's method.
#[test]
fn an_outlier_in_a_convolution_reaches_only_its_own_windows() {
    const SIDE: usize = 18;
    let (x, weight) =
        Generator::new(2).draw(|| (Tensor::rand([1, 32, SIDE, SIDE]) + 0.5, Tensor::randn([40, 32, 3, 3]) * 0.2));
    let options = ops::Conv2dOptions::new().padding(1);
    let forward = |x: &Tensor, weight: &Tensor| ops::conv2d(x, weight, None, &options);
    // As the gradient of the result, for the transposed weights.
    let backward = |g: &Tensor, weight: &Tensor| {
        let zeros = ops::concat(&[g.zeros_like(), g.narrow(1, 0, 8).zeros_like()], 1);
        grad(&zeros, |x| (forward(x, &weight.transpose(0, 1)) * g).sum_all())
    };
    let both = |(x, weight): &(Tensor, Tensor)| Ok([forward(x, weight), backward(x, weight)?]);
    let usual = both(&(x.clone(), weight.clone())).unwrap().map(|y| values(&y));
    for (outlier, [row, column]) in
        [(1e9, [5, 6]), (f32::NAN, [4, 3]), (f32::INFINITY, [16, 16]), (-1e5, [8, 11]), (1e30, [1, 12])]
    {
        let mut elements = x.to_vec::<f32>().unwrap();
        elements[(7 * SIDE + row) * SIDE + column] = outlier;
        let is_reached =
            |index: usize| (index / SIDE % SIDE).abs_diff(row) <= 1 && (index % SIDE).abs_diff(column) <= 1;
        for results in both_ways(&(Tensor::from_vec(elements, x.shape()), weight.clone()), both) {
            for (result, usual) in results.iter().map(values).zip(&usual) {
                let others = |all: &[f64]| {
                    Vec::from_iter((0..all.len()).filter(|&index| !is_reached(index)).map(|index| all[index]))
                };
                assert_near(&others(&result), &others(usual), 2e-5, &format!("beside {outlier}"));
                assert_eq!(
                    result.iter().filter(|y| !y.is_finite()).count(),
                    if outlier.is_finite() { 0 } else { 9 * 40 }
                );
            }
        }
    }
    // Windows of zeros give exactly 0, whatever lies beside them and however large a weight is.
    let half_blank = ops::concat(&[x.narrow(3, 0, 7), x.narrow(3, 7, SIDE - 7).zeros_like()], 3);
    for results in both_ways(&(half_blank, weight * 1e9), both) {
        assert!(results.iter().all(|y| values(&y.narrow(3, 8, SIDE - 8)).iter().all(|&y| y == 0.0)));
    }
}
