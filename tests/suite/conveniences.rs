//! The corners of the operations and layers that `pytorch.rs` checks on ordinary numbers, and the short ways to write things.

use crate::support::*;
use sporecast::ErrorKind;
use sporecast::prelude::*;

#[test]
fn angles_have_the_signs_and_the_infinities_of_the_standard_library() {
    let corners = [0.0, -0.0, 1.0, -3e30, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
    let expected = Vec::from_iter(corners.iter().flat_map(|y| corners.map(|x| f64::from(y.atan2(x)))));
    for angles in both_ways(&floats(&corners), |x| Ok(x.unsqueeze(1).atan2(x))) {
        assert_near(&values(&angles), &expected, 1e-5, "atan2");
    }
    assert_values(&floats(&corners[4..]).nan_to_num(), &[f32::MAX.into(), f32::MIN.into(), 0.0]);
}

#[test]
fn shifts_are_those_of_rusts_integers() {
    let (numbers, amounts) = ([i32::MIN, -77, -1, 0, 5, i32::MAX], [-1, 0, 3, 30, 31, 32, 99]);
    let each = |shift: fn(i32, u32) -> i32| numbers.map(|x| amounts.map(|by| shift(x, by as u32)).to_vec());
    for [left, right] in
        both_ways(&Tensor::from(numbers).unsqueeze(1), |x| Ok([x << Tensor::from(amounts), x >> Tensor::from(amounts)]))
    {
        assert_eq!(left.to_vec2::<i32>().unwrap(), each(i32::unbounded_shl));
        assert_eq!(right.to_vec2::<i32>().unwrap(), each(i32::unbounded_shr));
    }
    assert_eq!((Tensor::from([200u8]) >> 7).to_vec::<u8>().unwrap(), [1]);
    assert_fails(&(floats(&[1.0]) << 1), ErrorKind::DType, "only integers");
}

#[test]
fn a_running_product_is_right_whenever_it_fits() {
    for factors in [[1e-30, 1e30, 1e30, 1e-30], [0.0, 1e30, 1e30, 2.0], [1e30, 1e30, 1e-30, -1e-30]] {
        let products =
            factors.iter().scan(1.0, |product, &x| Some(*product * f64::from(x)).inspect(|&next| *product = next));
        let expected = Vec::from_iter(products.map(|product| f64::from(product as f32)));
        both_ways(&floats(&factors), |x| Ok(x.cumprod(0)))
            .iter()
            .for_each(|products| assert_each(products, &expected, 1e-4));
    }
    assert_eq!(integers(&[2, -3, 4]).cumprod(0).to_vec::<i64>().unwrap(), [2, -6, -24]);
}

#[test]
fn searches_take_empty_tensors_and_nan() {
    let (empty, sorted) = (floats(&[]), floats(&[1.0, 1.0, f32::NAN]));
    assert_values(&empty.unique(), &[]);
    assert_values(&integers(&[]).bincount(None, 2), &[0.0, 0.0]);
    assert_values(&empty.searchsorted(&sorted, ops::Tie::Right), &[0.0; 3]);
    assert_values(&sorted.searchsorted(&sorted, ops::Tie::Left), &[0.0, 0.0, 2.0]);
    assert_values(&sorted.searchsorted(&sorted, ops::Tie::Right), &[2.0, 2.0, 3.0]);
    assert_values(&sorted.median_all(), &[f64::NAN]);
    assert_fails(&empty.median_all(), ErrorKind::Shape, "no median");
    assert_fails(&integers(&[1, -1]).bincount(None, 0), ErrorKind::Index, "-1");
}

#[test]
fn an_index_is_checked_against_its_own_axis() {
    let x = counting([2, 3]);
    assert_fails(&x.i((integers(&[0]), integers(&[4]))), ErrorKind::Index, "4");
    assert_fails(&x.slice_assign((integers(&[1]), integers(&[-1])), 0), ErrorKind::Index, "-1");
    assert_fails(&x.i(x.t().gt(0)), ErrorKind::Shape, "does not fit");
    assert_fails(&x.slice_assign(x.i(0).gt(0), 0), ErrorKind::Shape, "does not fit");
}

#[test]
fn a_permutation_has_every_position_once_and_no_favourite() {
    set_seed(3);
    let order = Tensor::randperm(2000);
    assert_close(&order.sort(0, ops::Order::Ascending).0, &Tensor::arange(2000), 0.0, "sorted");
    assert_within(&values(&order.narrow(0, 0, 1000).mean_all()), &[999.5], 60.0, "the first half");
}

#[test]
fn nested_arrays_go_in_and_come_out() {
    let cube = [[[1, 2], [3, 4], [5, 6]]];
    assert_eq!(Tensor::from(cube).to_vec3::<i32>().unwrap(), cube);
    assert_eq!(Tensor::zeros([2, 0]).to_vec2::<f32>().unwrap(), [[0f32; 0]; 2]);
    assert_fails(&Tensor::from(vec![vec![1, 2], vec![3]]), ErrorKind::Shape, "row 1 has 1");
    assert_fails(&Tensor::zeros(Tensor::from(cube).dims2()), ErrorKind::Shape, "must have 2 axes");
    assert_fails(&Tensor::arange_step(0, 5, 0), ErrorKind::Value, "must not be 0");
    assert_eq!(Tensor::arange(20).split(0, [1; 20]).len(), 20);
    assert!(!floats(&[f32::INFINITY, 1.0]).allclose(floats(&[f32::NEG_INFINITY, 1.0]), 1.0, 1.0).unwrap());
}

#[test]
fn dropout_2d_drops_whole_channels() {
    let (drop, x) = (nn::Dropout2d::new(0.5), Tensor::ones([4, 16, 2, 3]));
    assert_close(&drop.call(&x), &x, 0.0, "in evaluation");
    drop.set_train(true);
    let dropped = drop.call(&x);
    assert_close(&dropped.max([2, 3]), &dropped.min([2, 3]), 0.0, "each channel");
    assert_values(&dropped.unique(), &[0.0, 2.0]);
}

#[test]
fn a_spectral_norm_gives_a_largest_singular_value_of_one() {
    let net = nn::SpectralNorm::new(nn::Dense::new(2, 2).has_bias(false), |dense| &dense.weight);
    // Its singular values are 5 and 1.
    net.layer.weight.assign(&Tensor::from([[3.0f32, 2.0], [2.0, 3.0]])).unwrap();
    net.set_train(true);
    let compiled = jit::closure(|net: &&nn::SpectralNorm<nn::Dense>| net.call(&Tensor::eye(2)));
    let outputs = Vec::from_iter((0..8).map(|_| compiled.call(&&net)));
    assert_near(&values(&outputs[7]), &[0.6, 0.4, 0.4, 0.6], 1e-4, "the weight");
    // The result does not change with the weight's scale, so the gradient is at right angles to it.
    let (_, grads) = value_and_grad(&net, || net.call(&floats(&[1.0, -2.0])).square().sum_all()).unwrap();
    let gradient = grads.get(&net.layer.weight).unwrap();
    assert_within(&values(&(gradient * &net.layer.weight).sum_all()), &[0.0], 1e-4, "along the weight");
    assert!(values(&gradient.abs().max_all())[0] > 0.1);
}

#[test]
fn a_moving_average_follows_its_parameters_and_stands_in_for_them() {
    #[jit]
    fn advance(weight: &Parameter, average: &optim::MovingAverage) -> Result<()> {
        weight.assign(&(weight.value() + 1))?;
        average.update()
    }
    let weight = Parameter::new(Tensor::zeros([1]).cast(DType::F16));
    let average = optim::MovingAverage::new(weight.clone(), 0.75);
    (0..2).for_each(|_| advance(&weight, &average).unwrap());
    assert_values(&average.apply(|| weight.value()).unwrap(), &[0.6875]);
    assert_values(&weight.value(), &[2.0]);
    average.assign().unwrap();
    assert_values(&weight.value(), &[0.6875]);
}

#[test]
fn a_call_that_is_compiled_once_skips_its_code_until_a_late_size_breaks_a_guard() {
    let runs = std::sync::atomic::AtomicUsize::new(0);
    let function = jit::closure(|x: &Tensor| {
        runs.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        let (noise, kept) = (Tensor::rand([]), x.masked_select(&x.gt(0)));
        noise + if kept.dim(0) > 2 { kept.sum_all() } else { -kept.sum_all() }
    });
    let function = function.compile_once();
    set_seed(5);
    let noises = [(); 5].map(|()| values(&Tensor::rand([]))[0]);
    set_seed(5);
    for ((first, expected), noise) in
        [(1.0, 6.0), (2.0, 7.0), (3.0, 8.0), (-1.0, -5.0), (4.0, 9.0)].into_iter().zip(noises)
    {
        assert_values(&function.call(&floats(&[first, 2.0, 3.0])), &[expected + noise]);
        assert!(first != 3.0 || runs.load(std::sync::atomic::Ordering::Relaxed) == 1);
    }
}
