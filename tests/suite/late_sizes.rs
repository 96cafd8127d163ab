//! Sizes that depend on data.

use crate::support::*;
use sporecast::ErrorKind;
use sporecast::prelude::*;

#[test]
fn nonzero_lists_coordinates_in_row_major_order() {
    #[jit(fullgraph)]
    fn coordinates(x: &Tensor) -> Tensor {
        x.nonzero()
    }
    for shape in [&[][..], &[0], &[5], &[3, 0], &[41, 29], &[2, 3, 4]] {
        let x = counting(shape) % 3;
        let place = |flat: usize| {
            (0..shape.len()).map(move |axis| (flat / shape[axis + 1..].iter().product::<usize>() % shape[axis]) as i64)
        };
        let flats = Vec::from_iter((0..shape.iter().product()).filter(|flat| flat % 3 != 0));
        for found in [x.nonzero(), coordinates(&x)] {
            assert_eq!(found.shape().to_vec(), [flats.len(), shape.len()]);
            assert_eq!(found.to_vec::<i64>().unwrap(), Vec::from_iter(flats.iter().flat_map(|&flat| place(flat))));
        }
    }
    assert_values(&floats(&[0.0, 1.0, 0.0, 0.0, f32::NAN]).slice_step(0, .., -1).nonzero(), &[0.0, 3.0]);
    assert_values(&counting([2, 2]).masked_select(&floats(&[0.0, 1.0]).gt(0)), &[1.0, 3.0]);
    assert_fails(&counting([2]).masked_select(&counting([2])), ErrorKind::DType, "the mask must be bool");
    assert_error(&Tensor::scalar(-1i64).to_dim().try_get().unwrap_err(), ErrorKind::Value, "negative");
}

#[test]
fn one_graph_serves_every_count_with_its_gradient() {
    #[jit(fullgraph)]
    fn ranked(x: &Tensor) -> (Tensor, Dim) {
        let positive = x.masked_select(&x.gt(0));
        ((positive.square() * Tensor::arange(positive.dim(0))).sum_all(), positive.dim(0))
    }
    #[jit(fullgraph)]
    fn slope_of_ranked(x: &Tensor) -> Result<Tensor> {
        grad(x, |x| ranked(x).0)
    }
    let rows: [(&[f32], usize, &[f64]); 3] = [
        (&[1.0, -1.0, 2.0, 3.0], 3, &[0.0, 0.0, 4.0, 12.0]),
        (&[-1.0; 4], 0, &[0.0; 4]),
        (&[-1.0, 5.0, 1.0], 2, &[0.0, 0.0, 2.0]),
    ];
    for (x, count, slope) in rows {
        assert_eq!(ranked(&floats(x)).1.get(), count);
        assert_values(&slope_of_ranked(&floats(x)).unwrap(), slope);
        assert_values(&grad(&floats(x), |x| ranked(x).0).unwrap(), slope);
    }
    assert_traces("ranked", 2);
    assert_traces("slope_of_ranked", 1);
}

#[test]
fn a_guard_on_a_count_is_checked_during_the_run() {
    fn largest(calls: &Parameter, x: &Tensor) -> Result<[Tensor; 2]> {
        calls.assign(&(calls.value() + 1))?;
        let (noise, positive) = (x.rand_like(), x.masked_select(&x.gt(0)));
        Ok([if positive.dim(0) > 0 { positive.max_all() } else { x.sum_all() }, noise])
    }
    #[jit(fullgraph)]
    fn compiled_largest(calls: &Parameter, x: &Tensor) -> Result<[Tensor; 2]> {
        largest(calls, x)
    }
    let calls = Parameter::frozen(Tensor::zeros([]));
    for (seed, (x, expected)) in
        (0..).zip([([1.0, 2.0], 2.0), ([-1.0, -2.0], -3.0), ([3.0, -2.0], 3.0), ([-4.0, 0.0], -4.0)])
    {
        set_seed(seed);
        let [largest, noise] = compiled_largest(&calls, &floats(&x)).unwrap();
        set_seed(seed);
        assert_values(&largest, &[expected]);
        assert_close(&noise, &Tensor::rand([2]), 0.0, "a run that misses draws nothing");
    }
    assert_values(&calls.value(), &[4.0]);
    assert_traces("compiled_largest", 2);
    assert!(report("compiled_largest").reasons[1].reason.contains("found1"));
}

#[test]
fn two_counts_that_must_be_equal_are_an_error_when_they_are_not() {
    #[jit]
    fn paired_sum(a: &Tensor, b: &Tensor) -> Tensor {
        a.masked_select(&a.gt(0)) + b.masked_select(&b.gt(0))
    }
    let a = floats(&[1.0, 0.0, 2.0]);
    assert_values(&paired_sum(&a, &floats(&[0.0, 3.0, 4.0])), &[4.0, 6.0]);
    assert_fails(&paired_sum(&a, &floats(&[1.0, 3.0, 4.0])), ErrorKind::Shape, "do not broadcast");
    assert_values(&paired_sum(&a, &floats(&[0.0, 0.0, 4.0])), &[5.0, 6.0]);
}

#[test]
fn each_step_of_a_loop_finds_its_own_count() {
    #[jit(fullgraph)]
    fn means_of_positives(x: &Tensor) -> Result<(Tensor, Tensor)> {
        let (y, pullback) = vjp(x, |x| vmap(x, |row| row.masked_select(&row.gt(0)).mean_all()))?;
        Ok((pullback.call(&y.ones_like())?, y))
    }
    let (slope, means) = means_of_positives(&floats(&[1.0, 3.0, -1.0, 5.0]).reshape([2, 2])).unwrap();
    assert_values(&means, &[2.0, 5.0]);
    assert_values(&slope, &[0.5, 0.5, 0.0, 1.0]);
}
