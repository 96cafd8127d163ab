//! `vmap`, `vjp`, `jvp`, Jacobians and `bprop`, with each other and with `#[jit]`.

use crate::programs::{Step, programs, run, runner, sizes};
use crate::support::*;
use proptest::prelude::*;
use sporecast::ErrorKind;
use sporecast::prelude::*;

fn by_rows(xs: &Tensor, function: impl Fn(Tensor) -> Tensor) -> Tensor {
    scan((), xs, |(), x| ((), function(x))).1
}

/// The last value of a program, and its gradient for a weight.
fn value_and_slope(program: &[Step], w: &Tensor, shared: &Tensor, x: &Tensor) -> Tensor {
    let mut last = x.clone();
    let slope = grad(w, |w| {
        last = run(program, &[shared.clone(), w.clone(), x * w.mean_all()]).pop().unwrap();
        (&last * 0.3).sin().sum_all()
    });
    ops::concat(&[last.cast(DType::F32).flatten(0, -1), slope.unwrap().flatten(0, -1)], 0)
}

#[jit]
fn compiled_vmap(program: &[Step], w: &Tensor, shared: &Tensor, xs: &Tensor) -> Tensor {
    vmap(xs, |x| value_and_slope(program, w, shared, &x))
}

#[test]
fn vmap_of_random_programs_and_their_gradients_equals_a_loop() {
    let check = |(program, shape, batch): (Vec<Step>, Vec<usize>, usize)| {
        set_seed(0);
        let (w, shared, xs) =
            (Tensor::randn([3, 3]), Tensor::randn(&shape), Tensor::randn([&[batch], &shape[..]].concat()));
        let function = |x: Tensor| value_and_slope(&program, &w, &shared, &x);
        let seeded = |way: &dyn Fn() -> Tensor| (set_seed(1), way()).1;
        let expected = seeded(&|| by_rows(&xs, function));
        assert_close(&seeded(&|| vmap(&xs, function)), &expected, 1e-4, "eager");
        assert_close(&seeded(&|| compiled_vmap(&program, &w, &shared, &xs)), &expected, 1e-4, "compiled");
        Ok(())
    };
    runner(cases(300)).run(&(programs(), prop::collection::vec(sizes(), 0..4), 0..4usize), check).unwrap();
}

#[test]
fn vmap_runs_on_the_whole_batch_and_is_differentiated() {
    fn model(net: &(nn::Conv2d, nn::Dense), image: &Tensor) -> Tensor {
        let features = ops::max_pool2d(&net.0.call(&image.unsqueeze(0)).relu(), &ops::Pool2dOptions::new(2));
        net.1.call(&features.flatten(0, -1)).softmax(0)
    }
    #[jit(fullgraph)]
    fn batched_model(net: &(nn::Conv2d, nn::Dense), images: &Tensor) -> Tensor {
        vmap(images, |image| model(net, &image))
    }
    set_seed(0);
    let (net, images) = ((nn::Conv2d::new(1, 2, 3), nn::Dense::new(8, 3)), Tensor::randn([5, 1, 4, 4]));
    let slope = |all: &dyn Fn() -> Tensor| {
        value_and_grad(&net, || all().square().sum_all()).unwrap().1.get(&net.0.weight).unwrap().clone()
    };
    let expected = slope(&|| by_rows(&images, |image| model(&net, &image)));
    assert_close(&slope(&|| vmap(&images, |image| model(&net, &image))), &expected, 1e-5, "eager");
    assert_close(&slope(&|| batched_model(&net, &images)), &expected, 1e-5, "compiled");
    let graph = jit::inspect(|| batched_model(&net, &images)).unwrap().compiled().text();
    assert!(!graph.contains("loop") && graph.contains("f32[5, 2, 4, 4] = "), "{graph}");
}

#[test]
fn vmap_nests_and_takes_what_it_cannot_batch_row_by_row() {
    let (xs, total) = (floats(&[1.0, 2.0, 3.0]), Parameter::frozen(Tensor::zeros([])));
    let outer = vmap(&xs, |a| vmap(&xs, |b| &a * 10 + b));
    assert_values(&outer, &[11.0, 12.0, 13.0, 21.0, 22.0, 23.0, 31.0, 32.0, 33.0]);
    assert_values(&vmap(&xs, |x| &x * x.item::<f32>().unwrap()), &[1.0, 4.0, 9.0]);
    assert_values(&vmap(&xs, |x| while_loop(x, |x| x.lt(5), |x| x * 2)), &[8.0, 8.0, 6.0]);
    assert_values(
        &vmap(&xs, |x| total.assign(&(total.value() + x)).map(|()| total.value())).unwrap(),
        &[1.0, 3.0, 6.0],
    );
    let (tables, indices) = (counting([2, 3]), integers(&[2, 0, 1, 1]).reshape([2, 2]));
    assert_values(&vmap(&indices, |indices| xs.index_select(0, &indices)), &[3.0, 1.0, 2.0, 2.0]);
    let picked = |tables: &Tensor| vmap(&(tables.clone(), indices.clone()), |(table, at)| table.index_select(0, &at));
    assert_values(&picked(&tables), &[2.0, 0.0, 4.0, 4.0]);
    let counts =
        vmap(&(tables, indices.clone()), |(table, at)| grad(&table, |table| table.index_select(0, &at).sum_all()));
    assert_values(&counts.unwrap(), &[1.0, 0.0, 1.0, 0.0, 2.0, 0.0]);
    assert_fails(&vmap(&(&indices + 1), |indices| xs.index_select(0, &indices)), ErrorKind::Index, "index 3");
}

#[jit]
fn smooth(x: &Tensor, w: &Tensor) -> Tensor {
    let h = ops::layer_norm(&x.matmul(w), &Tensor::ones([3]), &Tensor::zeros([3]), 0.1).gelu();
    scan(Tensor::ones([]), &h, |product, h| (&product * h.cos(), product + h)).1
}

#[test]
fn jacobians_and_products_with_them_match_finite_differences() {
    fn all(x: &Tensor, w: &Tensor, v: &Tensor) -> Result<[Tensor; 5]> {
        let function = |x: &Tensor| smooth(x, w);
        let by_rows = vjp(x, function)?.1.call(&Tensor::ones([3]))?;
        Ok([
            jacrev(x, function)?,
            jacfwd(x, function)?,
            jvp(x, v, function)?.1,
            by_rows,
            hessian(x, |x| function(x).sum_all())?,
        ])
    }
    #[jit(fullgraph)]
    fn compiled_derivatives(x: &Tensor, w: &Tensor, v: &Tensor) -> Result<[Tensor; 5]> {
        all(x, w, v)
    }
    set_seed(5);
    let (x, w, v) = (Tensor::randn([2]), Tensor::randn([2, 3]), floats(&[0.5, -2.0]));
    let rows = |count: i64, function: &dyn Fn(&Tensor) -> Tensor| {
        Vec::from_iter((0..count).flat_map(|row| finite_differences(&x, |x| function(x).select(0, row))))
    };
    let jacobian = rows(3, &|x| smooth(x, &w));
    let along = Vec::from_iter(jacobian.chunks(2).map(|row| 0.5 * row[0] - 2.0 * row[1]));
    let summed = Vec::from_iter((0..2).map(|column| jacobian.iter().skip(column).step_by(2).sum()));
    let second = rows(2, &|x| grad(x, |x| smooth(x, &w).sum_all()).unwrap());
    for results in [all(&x, &w, &v).unwrap(), compiled_derivatives(&x, &w, &v).unwrap()] {
        assert_eq!([0, 1, 4].map(|at| results[at].shape().to_vec()), [[3, 2], [3, 2], [2, 2]]);
        for (index, expected) in [&jacobian, &jacobian, &along, &summed, &second].into_iter().enumerate() {
            assert_near(&values(&results[index]), expected, 1e-2, &format!("result {index}"));
        }
    }
}

#[test]
fn a_jvp_takes_structures_and_is_differentiated() {
    let (a, b) = (Tensor::full([], 2), Tensor::full([], 3));
    let function = |(a, b): &(Tensor, Tensor)| (a * b, vec![a.square() * a, b.ones_like()]);
    let slope = |a: &Tensor| jvp(&(a.clone(), b.clone()), &(a.ones_like(), b.ones_like() * 10), function).unwrap().1;
    let (product, rest) = slope(&a);
    assert_values(&ops::stack(&[&product, &rest[0], &rest[1]], 0), &[23.0, 12.0, 0.0]);
    assert_values(&grad(&a, |a| slope(a).1.remove(0)).unwrap(), &[12.0]);
    assert_error(&jvp(&a, &Tensor::ones([2]), Tensor::exp).unwrap_err(), ErrorKind::Shape, "the tangent is f32 [2]");
    assert_error(&vjp(&Tensor::arange(2), Tensor::clone).unwrap_err(), ErrorKind::Gradient, "only floats");
}

/// The identity, whose gradient is that of `x^2 / 2`.
fn bent(x: &Tensor) -> Tensor {
    bprop(x, Tensor::clone, |x, _, gradient| gradient * x)
}

#[test]
fn a_custom_gradient_holds_under_every_transformation() {
    const WAYS: [fn(&Tensor) -> Tensor; 5] = [
        bent,
        |x| vmap(x, |x| bent(&x)),
        |x| by_rows(x, |x| bent(&x)),
        |x| cond(&x.sum_all().gt(0), || bent(x), || x.clone()),
        |x| bent(x) + x.sum_all().item::<f32>().unwrap(),
    ];
    #[jit]
    fn bent_by(way: usize, x: &Tensor) -> Tensor {
        WAYS[way](x)
    }
    #[jit]
    fn slope_of_bent(way: usize, x: &Tensor) -> Result<Tensor> {
        grad(x, |x| WAYS[way](x).sum_all())
    }
    for (way, x) in (0..WAYS.len()).flat_map(|way| [(way, [2.0, 3.0]), (way, [5.0, -1.0])]) {
        let (expected, x) = (x.map(f64::from), floats(&x));
        assert_values(&grad(&x, |x| WAYS[way](x).sum_all()).unwrap(), &expected);
        assert_values(&grad(&x, |x| bent_by(way, x).sum_all()).unwrap(), &expected);
        assert_values(&slope_of_bent(way, &x).unwrap(), &expected);
        assert_values(&jvp(&x, &x.ones_like(), |x| bent_by(way, x)).unwrap().1, &expected);
        assert_values(&grad(&x, |x| slope_of_bent(way, x).map(|slope| slope.sum_all())).unwrap(), &[1.0, 1.0]);
    }
}

#[test]
fn a_custom_gradient_may_read_elements_and_is_checked() {
    #[jit]
    fn host_slope(x: &Tensor) -> Tensor {
        bprop(x, |x| x * 2, |_, _, gradient| gradient.item::<f32>().map(|value| Tensor::full([], value + 1.0)))
    }
    for scale in [3.0, 5.0] {
        assert_values(&grad(&Tensor::ones([]), |x| host_slope(x) * scale).unwrap(), &[scale + 1.0]);
    }
    let x = Tensor::ones([2]);
    let misshapen = grad(&x, |x| bprop(x, Tensor::sum_all, |_, _, gradient| gradient.clone()));
    assert_error(&misshapen.unwrap_err(), ErrorKind::Gradient, "`backward` gives f32 [] for an input that is f32 [2]");
    let captured = grad(&x, |w| bprop(&x, |x| x * w, |_, _, gradient| gradient.clone()).sum_all());
    assert_error(&captured.unwrap_err(), ErrorKind::Gradient, "is not among the inputs");
}
