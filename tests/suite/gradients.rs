//! Every gradient rule against finite differences, and the policies at ties and singular points.

use crate::support::*;
use sporecast::ErrorKind;
use sporecast::ops::{AttentionOptions, Conv2dOptions, Padding, Pool2dOptions};
use sporecast::prelude::*;

type Function = fn(&[Tensor]) -> Tensor;
/// A name, the shapes of the inputs, and a function of them. The elements lie between -1 and 1.
type Case = (&'static str, &'static [&'static [usize]], Function);

fn indices(x: &Tensor, values: &[i64]) -> Tensor {
    integers(values).to(x.device())
}

macro_rules! unary {
    ($($name:ident)*; positive $($positive:ident)*) => {
        &[
            $((stringify!($name), &[&[5]], |x| (&x[0] * 0.9).$name()),)*
            $((stringify!($positive), &[&[5]], |x| (&x[0] + 1.5).$positive()),)*
        ]
    };
}

const UNARY: &[Case] = unary!(
    abs sign relu exp expm1 sin cos tan asin acos atan sinh asinh cosh tanh sigmoid erf floor ceil round trunc gelu gelu_erf
    square silu softplus; positive recip sqrt rsqrt log log1p log2 log10
);

const ELEMENTWISE: &[Case] = &[
    ("negation", &[&[3]], |x| -&x[0]),
    ("sum and difference", &[&[2, 3], &[3], &[2, 1]], |x| &x[0] + &x[1] - &x[2]),
    ("product", &[&[2, 1, 3], &[4, 1]], |x| &x[0] * &x[1]),
    ("quotient", &[&[2, 3], &[]], |x| &x[0] / (&x[1] + 2)),
    ("power", &[&[4], &[4]], |x| (&x[0] + 1.5).pow(&x[1]) + x[0].pow(3) + x[0].pow(5)),
    ("remainder", &[&[4], &[4]], |x| (&x[0] * 5) % (&x[1] + 2) + x[0].floor_divide(&x[1])),
    ("extremes", &[&[2, 3], &[3]], |x| x[0].maximum(&x[1]) * x[0].minimum(&x[1]).exp()),
    ("clamp", &[&[9], &[]], |x| x[0].clamp(-0.4, x[1].abs())),
    ("leaky relu", &[&[6]], |x| x[0].leaky_relu(0.1)),
    ("choice", &[&[2, 3], &[3]], |x| ops::where_(&x[0].gt(0), &x[0] * 2, &x[1]).masked_fill(&x[1].lt(0), 3)),
    ("copy", &[&[2, 3], &[]], |x| x[0].full_like(&x[1])),
];

const STRUCTURE: &[Case] = &[
    ("sums", &[&[2, 3, 4]], |x| x[0].sum([0, 2]) * x[0].mean(-1) + x[0].sum_all()),
    ("max and min", &[&[3, 4]], |x| x[0].max(0) * x[0].min_keepdim(1) + x[0].max_all()),
    ("products", &[&[2, 3]], |x| x[0].prod(1) + x[0].prod_all()),
    ("variance", &[&[3, 4]], |x| x[0].var(0, 1) + x[0].std_keepdim(1, 0)),
    ("norm and lerp", &[&[3, 4], &[4], &[3, 1]], |x| x[0].lerp(&x[1], &x[2]).unflatten(1, [2, 2]).norm(-1)),
    ("logsumexp", &[&[3, 4]], |x| x[0].logsumexp(1)),
    ("views", &[&[2, 3, 4]], |x| x[0].permute([2, 0, 1]).reshape((4, -1)).t().unsqueeze(0).broadcast_to([2, 6, 4])),
    ("slices", &[&[7, 3]], |x| x[0].slice_step(0, 1.., 2) * x[0].slice_step(0, ..-1, -2) + x[0].select(0, -1)),
    ("joins", &[&[2, 3], &[2, 1]], |x| ops::stack(&ops::concat(&[&x[0], &x[1], &x[0]], 1).split(1, [3, 3, 1])[..2], 1)),
    ("padding", &[&[2, 3], &[]], |x| x[0].pad(&[(1, 0), (0, 2)], 0) * x[0].pad(&[(0, 1), (1, 1)], &x[1])),
    ("index_select", &[&[3, 4]], |x| x[0].index_select(1, &indices(&x[0], &[3, 0, 3, 1]).reshape([2, 2]))),
    ("index_add", &[&[3, 2], &[4, 2]], |x| x[0].index_add(0, &indices(&x[0], &[2, 0, 2, 2]), &x[1])),
    ("gather", &[&[3, 3]], |x| x[0].gather(1, &indices(&x[0], &[2, 2, 0, 1]).reshape([2, 2]))),
    ("scatter_add", &[&[3, 3], &[2, 3]], |x| {
        x[0].scatter_add(0, &indices(&x[0], &[2, 2, 2, 0]).reshape([2, 2]), &x[1])
    }),
    ("matrices", &[&[2, 3], &[3, 4], &[5, 4]], |x| x[0].matmul(&x[1]).matmul(&x[2].t())),
    ("batches of matrices", &[&[2, 1, 2, 3], &[3, 3, 2], &[2, 4]], |x| x[0].matmul(&x[1]).matmul(&x[2])),
    ("vectors", &[&[3], &[2, 3, 4], &[4]], |x| x[0].matmul(&x[1]).matmul(&x[2]) + x[0].matmul(&x[0])),
];

const COMPOSITES: &[Case] = &[
    ("softmax", &[&[3, 4]], |x| x[0].softmax(0) + x[0].softmax(1) * x[0].log_softmax(-1)),
    ("layer norm", &[&[2, 2, 3], &[2, 3], &[2, 3]], |x| ops::layer_norm(&x[0], &x[1], &x[2], 0.01)),
    ("rms norm", &[&[2, 4], &[4]], |x| ops::rms_norm(&x[0], &x[1], 0.01)),
    ("rms norm of columns", &[&[3, 2, 2], &[2, 3]], |x| ops::rms_norm(&x[0].transpose(0, 2), &x[1], 0.0)),
    ("mapped rms norm", &[&[3, 2, 4], &[4]], |x| vmap(&x[0], |x0: Tensor| ops::rms_norm(&x0, &x[1], 0.01))),
    ("batch norm", &[&[3, 2, 2], &[2], &[2]], |x| {
        ops::batch_norm(&x[0], &x[0].mean([0, 2]), &x[0].var([0, 2], 0), &x[1], &x[2], 0.01)
    }),
    ("cross-entropy", &[&[2, 2, 3]], |x| ops::cross_entropy(&x[0], &indices(&x[0], &[2, 0, 1, 2]).reshape([2, 2]))),
    ("soft cross-entropy", &[&[2, 3], &[2, 3]], |x| ops::cross_entropy_per_item(&x[0], &x[1].softmax(1))),
    ("squared error", &[&[2, 3], &[3]], |x| ops::mse_loss(&x[0], &x[1])),
    ("attention", &[&[2, 2, 3, 4], &[2, 1, 5, 4], &[5, 2]], |x| {
        ops::attention(&x[0], &x[1], &x[2], &AttentionOptions::new().causal(true))
    }),
    ("self-attention", &[&[3, 2]], |x| {
        ops::attention(&x[0], &x[0], &x[0], &AttentionOptions::new().mask(&indices(&x[0], &[1, 0, 1]).eq(1)))
    }),
    ("attention with a bias", &[&[2, 3, 2], &[3, 3]], |x| {
        ops::attention(&x[0], &x[0].sin(), &x[0], &AttentionOptions::new().mask(&x[1]).scale(2.0))
    }),
    ("convolution", &[&[2, 2, 4, 5], &[3, 2, 2, 3], &[3]], |x| {
        ops::conv2d(&x[0], &x[1], Some(&x[2]), &Conv2dOptions::new().padding(1))
    }),
    ("strided groups", &[&[1, 4, 6, 5], &[2, 2, 2, 2]], |x| {
        ops::conv2d(
            &x[0],
            &x[1],
            None,
            &Conv2dOptions::new().stride((2, 3)).dilation((2, 1)).groups(2).padding(Padding::Same),
        )
    }),
    ("max pooling", &[&[2, 2, 5, 4]], |x| ops::max_pool2d(&x[0], &Pool2dOptions::new(3).stride(2).padding(1))),
    ("average pooling", &[&[1, 2, 5, 4]], |x| {
        ops::avg_pool2d(&x[0], &Pool2dOptions::new((2, 3)).stride(2).padding(Padding::Same))
    }),
];

/// Fixed numbers between -1 and 1, with the type and the device of `x`.
fn weights(x: &Tensor, phase: f64) -> Tensor {
    (counting(x.shape()) * 2.39 + phase).sin().to(x.device()).cast(x.dtype())
}

/// For order 0, a number that depends on every result in a way that is not linear. For each higher order, a
/// weighted sum of the gradients of the one below.
fn objective(function: Function, order: usize, x: &[Tensor]) -> Tensor {
    if order == 0 {
        let y = function(x);
        return ((&y * 0.5 + 0.3).sin() * weights(&y, 1.0)).sum_all();
    }
    let gradients = gradients(function, order - 1, x);
    gradients
        .iter()
        .map(|gradient| (gradient * weights(gradient, order as f64)).sum_all())
        .reduce(|a, b| a + b)
        .unwrap()
}

fn gradients(function: Function, order: usize, x: &[Tensor]) -> Vec<Tensor> {
    value_and_grad_at(&(), &Vec::from_iter(x), |x| objective(function, order, x)).unwrap().2
}

/// The differences are taken in `f64` on the CPU. The gradients are checked there, and in `f32` on the device.
fn check(cases: &[Case]) {
    const STEP: f64 = 1e-6;
    for &(name, shapes, function) in cases {
        set_seed(5);
        let singles: Vec<_> = shapes.iter().map(|&shape| Tensor::rand(shape) * 2 - 1).collect();
        let doubles: Vec<_> = singles.iter().map(|x| x.to(Device::CPU).cast(DType::F64)).collect();
        for order in 0..if singles[0].device() == Device::CPU { 3 } else { 2 } {
            let (exact, rounded) = (gradients(function, order, &doubles), gradients(function, order, &singles));
            for (input, x) in doubles.iter().enumerate() {
                let moved = |element: usize, step: f64| {
                    let (mut moved, place) = (doubles.clone(), counting(x.shape()).eq(element).to(Device::CPU));
                    moved[input] = x + place.cast(DType::F64) * step;
                    values(&objective(function, order, &moved))[0]
                };
                let slopes: Vec<_> =
                    (0..x.numel().get()).map(|at| (moved(at, STEP) - moved(at, -STEP)) / (2.0 * STEP)).collect();
                let case = format!("{name}, order {}, input {input}", order + 1);
                assert_near(&values(&exact[input]), &slopes, 1e-6, &case);
                assert_near(&values(&rounded[input]), &slopes, 1e-4, &format!("{case}, in f32"));
            }
        }
    }
}

#[test]
fn unary_functions_match_finite_differences() {
    check(UNARY);
}

#[test]
fn elementwise_operations_match_finite_differences() {
    check(ELEMENTWISE);
}

#[test]
fn reductions_views_indexing_and_products_match_finite_differences() {
    check(STRUCTURE);
}

#[test]
fn composites_match_finite_differences() {
    check(COMPOSITES);
}

fn of_sum(x: &Tensor, function: fn(&Tensor) -> Tensor) -> Tensor {
    #[jit]
    fn compiled(x: &Tensor, function: fn(&Tensor) -> Tensor) -> Result<Tensor> {
        grad(x, |x| function(x).sum_all())
    }
    let eager = grad(x, |x| function(x).sum_all()).unwrap();
    assert_close(&compiled(x, function).unwrap(), &eager, 1e-6, "compiled against eager");
    eager
}

#[test]
fn ties_and_singular_points_follow_the_policies() {
    type Row = (&'static [f32], fn(&Tensor) -> Tensor, &'static [f64]);
    let rows: &[Row] = &[
        (&[0.0], |x| x.relu(), &[0.0]),
        (&[0.0], |x| x.abs(), &[0.0]),
        (&[0.0], |x| x.maximum(0), &[0.5]),
        (&[0.0], |x| x.clamp_min(0), &[1.0]),
        (&[0.0], |x| x.softplus(), &[0.5]),
        (&[2.0, 2.0, 1.0], |x| x.max_all(), &[0.5, 0.5, 0.0]),
        (&[2.0; 4], |x| ops::max_pool2d(&x.reshape([1, 1, 2, 2]), &Pool2dOptions::new(2)), &[1.0, 0.0, 0.0, 0.0]),
        (&[0.0], |x| x.pow(Tensor::arange(4)), &[1.0]),
        (&[0.0, 2.0], |x| Tensor::zeros([2]).pow(x), &[0.0, 0.0]),
        (&[4.0, 0.0, -1.0], |x| ops::where_(&x.gt(0), x.sqrt(), 1), &[0.25, 0.0, 0.0]),
        (&[1.0, 0.0], |x| ops::where_(&x.gt(0), x * x.log(), 0), &[1.0, 0.0]),
        (&[2.0, 0.0, 3.0], |x| x.prod_all(), &[0.0, 6.0, 0.0]),
        (&[0.0, 0.0, 3.0], |x| grad(x, |x| x.prod_all()).unwrap(), &[3.0, 3.0, 0.0]),
        (&[-20.0, 20.0, -1e30, 1e30], |x| x.gelu(), &[0.0, 1.0, 0.0, 1.0]),
        (&[-200.0, 200.0], |x| x.softplus() + x.sigmoid() + x.tanh(), &[0.0, 1.0]),
        (&[5.0, 6.0], |x| x.gather(0, &integers(&[1, 1, 1])) * floats(&[1.0, 2.0, 4.0]), &[0.0, 7.0]),
        (&[3.0, 3.0], |x| x.std_all(0), &[0.0, 0.0]),
        (&[1.0, 2.0], |x| ops::where_(&x.lt(0), (x - f32::INFINITY).softmax(0), x), &[1.0, 1.0]),
        (&[3.0], |x| x * x.stop_gradient(), &[3.0]),
        (&[3.0], |x| x.cast(DType::I64).cast(DType::F32) + Tensor::ones([1]), &[0.0]),
        (&[1.0; 6], |x| x.reshape([3, 2]).index_select(0, &integers(&[])), &[0.0; 6]),
    ];
    rows.iter().for_each(|(x, function, expected)| assert_values(&of_sum(&floats(x), *function), expected));
}

#[test]
fn a_cast_gives_the_gradient_in_the_type_of_its_input() {
    for dtype in [DType::F64, DType::F16, DType::BF16].into_iter().filter(|&dtype| supports(dtype)) {
        let gradient = of_sum(&floats(&[1.5, -2.0]).cast(dtype), |x| x.cast(DType::F32).square());
        assert_eq!((gradient.dtype(), values(&gradient)), (dtype, vec![3.0, -4.0]));
    }
}

#[test]
fn strided_and_grouped_convolutions_have_whole_gradients() {
    let grouped = |w: &Tensor| {
        ops::conv2d(&Tensor::ones([1, 2, 4, 4]), w, None, &Conv2dOptions::new().groups(2).stride(2).padding(1))
    };
    assert_values(
        &of_sum(&Tensor::ones([2, 1, 3, 3]), grouped),
        &[1.0, 2.0, 2.0, 2.0, 4.0, 4.0, 2.0, 4.0, 4.0].repeat(2),
    );
    fn strided(x: &Tensor, w: &Tensor) -> Tensor {
        ops::conv2d(x, w, None, &Conv2dOptions::new().stride(2))
    }
    assert_values(&of_sum(&Tensor::ones([1, 1, 3, 3]), |w| strided(&Tensor::ones([1, 1, 6, 6]), w)), &[4.0; 9]);
    let edge = [1.0, 1.0, 2.0, 1.0, 1.0, 0.0];
    let expected = edge.map(|row| edge.map(|column| row * column)).concat();
    assert_values(&of_sum(&Tensor::ones([1, 1, 6, 6]), |x| strided(x, &Tensor::ones([1, 1, 3, 3]))), &expected);
}

#[test]
fn layers_before_a_norm_get_gradients_and_frozen_ones_none() {
    let net = [nn::Dense::new(4, 4), nn::Dense::new(4, 2), nn::Dense::new(1, 1)];
    net[1].weight.set_requires_grad(false);
    let loss =
        || net[1].call(&ops::rms_norm(&net[0].call(&counting([2, 4])), &Tensor::ones([4]), 1e-6)).square().sum_all();
    let (_, grads) = value_and_grad(&net, loss).unwrap();
    let size = |p: &Parameter| grads.get(p).map(|gradient| values(&gradient.abs().sum_all())[0] > 0.0);
    assert_eq!(net.each_ref().map(|layer| size(&layer.weight)), [Some(true), None, Some(false)]);
}

#[test]
fn an_inner_gradient_treats_the_outer_variable_as_a_constant() {
    let outer = grad(&floats(&[3.0]), |x| grad(x, |y| (x * y * y).sum_all()).map(|inner| (x * inner).sum_all()));
    assert_values(&outer.unwrap(), &[6.0 * 9.0]);
}

#[test]
fn what_has_no_gradient_is_an_error() {
    let p = Parameter::new(floats(&[1.0, 2.0]));
    assert_error(&value_and_grad(&p, || p.value()).unwrap_err(), ErrorKind::Gradient, "must be one number, not [2]");
    assert_error(&value_and_grad(&p, || p.value().argmax(0)).unwrap_err(), ErrorKind::Gradient, "must be a float");
    assert_error(&grad(&integers(&[1]), |x| x.mean_all()).unwrap_err(), ErrorKind::Gradient, "only floats");
    let elsewhere = || std::thread::scope(|scope| scope.spawn(|| p.value() * 2).join().unwrap());
    assert_error(&value_and_grad(&p, || elsewhere().sum_all()).unwrap_err(), ErrorKind::Gradient, "another thread");
    let (_, grads) = value_and_grad(&p, || (elsewhere().stop_gradient() * &p).sum_all()).unwrap();
    assert_values(grads.get(&p).unwrap(), &[2.0, 4.0]);
}

#[test]
fn a_half_precision_gradient_that_fits_does_not_overflow_on_the_way() {
    if supports(DType::F16) {
        let x = floats(&[2f32.powi(-17)]).cast(DType::F16);
        assert_values(&of_sum(&x, |x| x.log() * 2f32.powi(-10)), &[128.0]);
    }
}

#[test]
fn slices_and_look_ups_of_one_tensor_add_up() {
    let x = counting([7, 4]).sin();
    let uses: [fn(&Tensor) -> Vec<Tensor>; 5] = [
        |x| x.unbind(0),
        |x| vec![x.select(0, 5), x.select(0, 1), x.select(0, 5), x.select(1, 2), x.narrow(1, 0, 0)],
        |x| (0..6).map(|start| x.narrow(0, start, 2)).chain((1..7).map(|len| x.narrow(0, 0, len))).collect(),
        |x| vec![x.slice_step(0, .., 2), x.narrow(0, -2, 1), x.clone(), x.narrow(0, 1, 3)],
        |x| {
            let (rows, columns) = (Tensor::arange(3) * 2, (Tensor::arange(14) % 3).reshape([7, 2]));
            let lookups = [
                x.index_select(0, &rows),
                x.index_select(0, &(&rows + 2)),
                x.index_select(1, &(rows / 2).cast(DType::I64)),
            ];
            lookups.into_iter().chain([x.gather(1, &columns), x.gather(1, &(columns + 1))]).collect()
        },
    ];
    for parts in uses {
        let loss = |x: &Tensor| {
            let terms = parts(x).into_iter().enumerate().map(|(index, part)| (part + index).sin().sum_all());
            ops::stack(&Vec::from_iter(terms), 0).sum_all()
        };
        for gradient in both_ways(&x, |x| grad(x, loss)) {
            assert_near(&values(&gradient), &finite_differences(&x, loss), 3e-3, "the gradient");
        }
    }
}
