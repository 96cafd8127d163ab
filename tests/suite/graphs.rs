//! Exporting cells and loading them again.

use crate::exports::assert_exports;
use crate::support::*;
use sporecast::ErrorKind;
use sporecast::ops::{AttentionOptions, Conv2dOptions, Order, PadMode, Padding, Pool2dOptions, where_};
use sporecast::prelude::*;

#[derive(Cell)]
pub struct Function(#[cell(skip)] pub fn(&Tensor) -> Tensor);

impl Construct for Function {
    fn construct(&self, x: &Tensor) -> Tensor {
        self.0(x)
    }
}

pub type Case = (&'static str, fn(&Tensor) -> Tensor);

fn flat(parts: &[Tensor]) -> Tensor {
    ops::concat(&Vec::from_iter(parts.iter().map(|part| part.cast(DType::F32).flatten(0, -1))), 0)
}

fn waves(shape: impl sporecast::IntoShape) -> Tensor {
    (counting(shape) * 1.7 + 0.3).sin() * 0.9
}

fn labels(x: &Tensor) -> Tensor {
    (x.abs() * 4).cast(DType::I64)
}

fn images(x: &Tensor) -> Tensor {
    ops::stack(&[x, &x.cos()], 0).unsqueeze(0)
}

/// Functions of a matrix of at least 4 by 5, one for each family of primitives.
pub const PLAIN: [Case; 9] = [
    ("unary", |x| {
        let signed = [
            Tensor::abs,
            Tensor::sign,
            Tensor::relu,
            Tensor::exp,
            Tensor::expm1,
            Tensor::log1p,
            Tensor::sin,
            Tensor::cos,
            Tensor::tanh,
            Tensor::sigmoid,
            Tensor::erf,
            Tensor::gelu,
            Tensor::gelu_erf,
        ];
        let (positive, whole) = (
            [Tensor::recip, Tensor::sqrt, Tensor::rsqrt, Tensor::log],
            [Tensor::floor, Tensor::ceil, Tensor::round, Tensor::trunc],
        );
        flat(
            &[
                &signed.map(|function| function(x))[..],
                &positive.map(|function| function(&(x + 2))),
                &whole.map(|function| function(&(x * -5))),
            ]
            .concat(),
        )
    }),
    ("binary", |x| {
        let (y, n, truth) = (x.select(0, 0) - 2, (x * 9).cast(DType::I64), x.gt(0));
        let arithmetic = [
            x / &y,
            (x + 2).pow(&y),
            x.maximum(0.1),
            x.minimum(&y + 2),
            (x * 7).floor_divide(&y),
            (x * 7).remainder(&y),
            n.floor_divide(-4),
            n.remainder(4),
        ];
        let logic = [
            x.le(0.3) & !&truth,
            n.eq(3) | n.ne(-2),
            truth.logical_xor(n.lt(4)),
            where_(&truth, n.ge(5), n.lt(-5)),
            where_(&truth, x, 2),
        ];
        flat(&[&arithmetic[..], &logic].concat())
    }),
    ("views", |x| {
        let pads = [x.pad(&[(1, 0), (2, 1)], 0.5), x.pad_with(&[(2, 1)], PadMode::Reflect)];
        flat(
            &[
                &[
                    x.t(),
                    x.flip(1),
                    x.slice_step(1, 1.., 2),
                    x.narrow(0, -2, 2),
                    x.tile([2, 1]),
                    x.tril(1),
                    x.stop_gradient() * x.dim(1),
                ],
                &pads[..],
            ]
            .concat(),
        )
    }),
    ("reductions", |x| {
        flat(&[
            x.sum(0),
            x.prod(1),
            x.max(0),
            x.min_all(),
            x.mean(1),
            x.argmax(0),
            x.argmin(1),
            x.cumsum(0),
            x.gt(0.8).any(1),
            x.topk(1, 2).0,
            x.argsort(0, Order::Ascending),
        ])
    }),
    ("indices", |x| {
        let (at, rows) = (labels(x), labels(x).select(1, 0));
        flat(&[x.index_select(1, &rows), x.index_add(0, &rows, &x.cos()), x.gather(1, &at), x.scatter_add(0, &at, x)])
    }),
    ("rows", |x| {
        let ones = x.select(0, 0).ones_like();
        flat(&[
            x.softmax(0),
            x.log_softmax(1),
            ops::layer_norm(x, &ones, &ones, 1e-3),
            ops::cross_entropy_per_item(x, &labels(x).select(1, 0)),
            x.matmul(&x.t()),
        ])
    }),
    ("attention", |x| {
        let (keys, queries) = (images(x), images(x).slice(2, 1..));
        let masked = AttentionOptions::new().mask(&x.narrow(1, 0, 1).slice(0, 1..).gt(0));
        flat(
            &[AttentionOptions::new(), AttentionOptions::new().causal(true), masked]
                .map(|options| ops::attention(&queries, &keys, &keys.sin(), &options)),
        )
    }),
    ("convolutions", |x| {
        let plain = Conv2dOptions::new();
        let all = [plain.stride(2).padding(Padding::Same), plain.dilation(2).padding(1)]
            .map(|options| ops::conv2d(&images(x), &waves([3, 2, 2, 3]), None, &options));
        flat(
            &[
                &all[..],
                &[ops::conv_transpose2d(
                    &images(x),
                    &waves([2, 1, 3, 2]),
                    None,
                    &plain.stride(2).groups(2).padding(1),
                    1,
                )],
            ]
            .concat(),
        )
    }),
    ("pools", |x| {
        let options = [Pool2dOptions::new(2), Pool2dOptions::new(3).stride(2).padding(Padding::Same)];
        flat(&options.map(|options| ops::max_pool2d(&images(x), &options) + ops::avg_pool2d(&images(x), &options)))
    }),
];

/// Those whose ONNX files have operators that are not imported.
pub const FURTHER: [Case; 6] = [
    ("asinh", Tensor::asinh),
    ("angles", |x| {
        flat(
            &[Tensor::tan, Tensor::asin, Tensor::acos, Tensor::atan, Tensor::sinh, Tensor::cosh]
                .map(|function| function(x)),
        )
    }),
    ("cond", |x| cond(&x.select(0, -1).sum_all().gt(0), || x * 2, || x.exp())),
    ("scan", |x| {
        let (last, all) = scan(x.select(0, 0), x, |state, row| ((&state * 0.5 + &row).tanh(), state * row));
        flat(&[last, all])
    }),
    ("while", |x| while_loop(x.abs(), |y| y.sum_all().lt(100), |y| y * 2 + x.abs())),
    ("found", |x| flat(&[x.masked_select(&x.gt(0)), x.lt(0).nonzero()])),
];

pub fn matrices() -> [Tensor; 2] {
    [waves([4, 5]), waves([7, 6])]
}

#[test]
fn each_family_of_primitives_is_exported_for_any_size() {
    PLAIN.into_iter().for_each(|(name, function)| assert_exports(name, &Function(function), &matrices(), true));
    FURTHER.into_iter().for_each(|(name, function)| assert_exports(name, &Function(function), &matrices(), false));
}

fn endings() -> impl Iterator<Item = &'static str> {
    ["net.sporecast"].into_iter().chain(cfg!(feature = "onnx").then_some("net.onnx"))
}

#[test]
fn a_loaded_graph_has_the_gradients_of_its_cell_and_learns() -> Result<()> {
    set_seed(1);
    let (folder, x) = (tempfile::tempdir().unwrap(), waves([3, 4, 8]));
    let net = nn::TransformerEncoderLayer::new(8, 2, 16).causal(true);
    let (_, wanted) = value_and_grad(&net, || (net.call(&x) - x.cos()).square().mean_all())?;
    for name in endings() {
        io::export(&net, &waves([2, 6, 8]), folder.path().join(name))?;
        let graph = io::load(folder.path().join(name))?;
        let step = || value_and_grad(&graph, || (graph.call(&x) - x.cos()).square().mean_all());
        let ((first, gradients), parameters) = (step()?, graph.trainable_params());
        for (name, parameter) in net.trainable_params().names().iter().zip(&net.trainable_params()) {
            assert_close(
                gradients.get(parameters.named(name).unwrap()).unwrap(),
                wanted.get(parameter).unwrap(),
                1e-5,
                name,
            );
        }
        let opt = optim::Adam::new(parameters, 0.02);
        (0..20).try_for_each(|_| opt.step(&step()?.1))?;
        assert!(step()?.0.item::<f32>()? < first.item::<f32>()? / 2.0);
    }
    Ok(())
}

#[test]
fn a_file_refuses_sizes_that_its_trace_did_not_cover() -> Result<()> {
    let (folder, net) = (tempfile::tempdir().unwrap(), Function(|x| if x.dim(0) > 5 { x * 2 } else { x * 3 }));
    for name in endings() {
        io::export(&net, &Tensor::ones([8]), folder.path().join(name))?;
        let graph = io::load(folder.path().join(name))?;
        assert_values(&graph.call(&Tensor::ones([6])), &[2.0; 6]);
        assert!(graph.call(&Tensor::ones([5])).check().unwrap_err().to_string().contains("was exported for"));
        assert_fails(&graph.call(&Tensor::ones([6, 1])), ErrorKind::Shape, "`input` must have the shape [_]");
        assert_fails(&graph.call(&integers(&[1; 6])), ErrorKind::DType, "must have f32 elements");
    }
    let reads = Function(|x| x * x.sum_all().item::<f32>().unwrap_or(0.0));
    assert_error(
        &io::export(&reads, &Tensor::ones([2]), folder.path().join("reads.sporecast")).unwrap_err(),
        ErrorKind::Compile,
        "one graph",
    );
    Ok(())
}

#[test]
fn a_graph_exported_in_training_goes_on_updating_its_statistics() -> Result<()> {
    let (folder, net, x) = (tempfile::tempdir().unwrap(), nn::BatchNorm::new(3), counting([4, 3]));
    net.set_train(true);
    io::export(&net, &x, folder.path().join("net.sporecast"))?;
    assert_values(&net.moving_mean.value(), &[0.0; 3]);
    let graph = io::load(folder.path().join("net.sporecast"))?;
    assert_close(&graph.call(&x), &net.call(&x), 1e-5, "the output");
    assert_close(
        &graph.get_parameters().named("moving_mean").unwrap().value(),
        &net.moving_mean.value(),
        1e-6,
        "the mean",
    );
    Ok(())
}

#[test]
fn a_parameter_may_be_named_like_a_constant_of_the_file() -> Result<()> {
    #[derive(Cell)]
    struct Affine {
        slope: Parameter,
        shift: Tensor,
    }
    impl Construct for Affine {
        fn construct(&self, x: &Tensor) -> Tensor {
            x * self.slope.value() + &self.shift
        }
    }
    let (folder, x) = (tempfile::tempdir().unwrap(), floats(&[1.0, 2.0]));
    let path = folder.path().join("net.sporecast");
    io::export(&Affine { slope: Parameter::new(floats(&[3.0, 5.0])), shift: floats(&[10.0, 20.0]) }, &x, &path)?;
    let mut weights = io::Weights::open(&path)?.rename(&[("#1", "#9"), ("slope", "#1")])?;
    let graph = weights.texts["sporecast_graph"].replace("#1", "#9").replace("slope", "#1");
    weights.texts.insert("sporecast_graph".into(), graph);
    weights.save(&path)?;
    io::export(&io::load(&path)?, &x, &path)?;
    assert_values(&io::load(&path)?.call(&x), &[13.0, 30.0]);
    Ok(())
}
