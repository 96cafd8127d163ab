//! Operations and their gradients, eager and compiled, against Burn's.

use burn_tensor::ops::{AttentionModuleOptions, AvgPoolOptions, ConvOptions, MaxPoolOptions, PadMode};
use burn_tensor::{IndexingUpdateOp, Int, TensorData, activation, module, s};
use sporecast::ops::{AttentionOptions, Conv2dOptions, Pool2dOptions};
use sporecast::prelude::*;

type Burn = burn_tensor::Tensor<4>;
type Ours = fn(&Tensor, &Tensor) -> Tensor;
/// A name, and the same function of two tensors in each framework.
type Case = (&'static str, Ours, fn(Burn, Burn) -> Burn);

fn to_burn(x: &Tensor) -> Burn {
    let data = TensorData::new(x.to_vec::<f32>().unwrap(), x.shape().to_vec());
    Burn::from_data(data, &burn_tensor::Device::flex().autodiff())
}

fn assert_same(ours: &Tensor, theirs: Burn, case: &str) {
    assert_eq!(ours.shape().to_vec(), theirs.dims(), "{case}");
    let theirs: Vec<f32> = theirs.into_data().iter().collect();
    let scale = theirs.iter().fold(0.0, |scale, x| x.abs().max(scale));
    for (index, (ours, theirs)) in ours.to_vec::<f32>().unwrap().into_iter().zip(theirs).enumerate() {
        assert!((ours - theirs).abs() <= 5e-5 * scale, "{case}: element {index} is {ours}, not {theirs}");
    }
}

/// The result, the random weights of a sum over it, and that sum's gradients for both operands.
fn eager(function: Ours, a: &Tensor, b: &Tensor) -> Result<Vec<Tensor>> {
    let mut results = Vec::new();
    let (_, _, gradients) = value_and_grad_at(&(), &[a, b], |x| {
        let y = function(&x[0], &x[1]);
        results = vec![y.clone(), y.randn_like()];
        (y * &results[1]).sum_all()
    })?;
    Ok([results, gradients].concat())
}

#[jit]
fn compiled(function: usize, cases: &Cases, a: &Tensor, b: &Tensor) -> Result<Vec<Tensor>> {
    eager(cases.functions[function].1, a, b)
}

/// The name of a table stands for its functions.
#[derive(Argument)]
struct Cases {
    name: &'static str,
    #[cell(skip)]
    functions: &'static [Case],
}

/// Operands are uniform in -1..1.
fn check(name: &'static str, shapes: &[[[usize; 4]; 2]], functions: &'static [Case]) {
    set_seed(0);
    let cases = Cases { name, functions };
    for ((index, &(name, ours, theirs)), shapes) in
        functions.iter().enumerate().flat_map(|case| shapes.iter().map(move |shapes| (case, shapes)))
    {
        let [a, b] = shapes.map(|shape| Tensor::rand(shape) * 2 - 1);
        for results in [eager(ours, &a, &b), compiled(index, &cases, &a, &b)].map(Result::unwrap) {
            let (operands, case) = ([&a, &b].map(|x| to_burn(x).require_grad()), format!("{name} at {shapes:?}"));
            let y = theirs(operands[0].clone(), operands[1].clone());
            assert_same(&results[0], y.clone(), &case);
            let gradients = (y * to_burn(&results[1])).sum().backward();
            for (ours, operand) in results[2..].iter().zip(operands) {
                assert_same(
                    ours,
                    operand.grad(&gradients).unwrap_or(operand.zeros_like()),
                    &format!("the gradient of {case}"),
                );
            }
        }
    }
}

const BROADCASTING: &[[[usize; 4]; 2]] =
    &[[[2, 3, 4, 5], [2, 3, 4, 5]], [[1, 2, 37, 131], [3, 1, 1, 131]], [[3, 2, 9, 3], [3, 2, 9, 1]]];

macro_rules! elementwise {
    ($($name:ident)*; $($ours:ident $theirs:path,)*; $($case:expr,)*) => {&[
        $((stringify!($name), |a, _| (a * 0.4 + 0.5).$name(), |a, _| (a * 0.4 + 0.5).$name()),)*
        $((stringify!($ours), |a, _| (a * 4).$ours(), |a, _| $theirs(a * 4)),)*
        $($case,)*
    ]};
}

#[test]
fn elementwise_operations_agree() {
    let cases: &[Case] = elementwise! {
        exp log log1p sqrt recip sin cos tan asin acos atan sinh cosh tanh erf square;
        relu activation::relu, sigmoid activation::sigmoid, silu activation::silu,
        gelu activation::gelu_approximate, gelu_erf activation::gelu,;
        ("arithmetic", |a, b| (a - b) * a / (b + 2) + a.abs(), |a, b| (a.clone() - b.clone()) * a.clone() / (b + 2) + a.abs()),
        ("rounding", |a, _| (a * 3).floor() + (a * 5).round() * (a * 2).ceil() + a, |a, _| (a.clone() * 3).floor() + (a.clone() * 5).round() * (a.clone() * 2).ceil() + a),
        ("power", |a, b| (a + 1.5).pow(b), |a, b| (a + 1.5).powf(b)),
        ("clamp", |a, _| a.clamp(-0.3, 0.6), |a, _| a.clamp(-0.3, 0.6)),
        ("choice", |a, b| ops::where_(&a.gt(0.2), a * b, a + b), |a, b| (a.clone() + b.clone()).mask_where(a.clone().greater_elem(0.2), a * b)),
        ("softplus", |a, _| (a * 9).softplus(), |a, _| activation::softplus(a * 9, 1.0)),
    };
    check("elementwise", BROADCASTING, cases);
}

fn picks(a: &Burn) -> burn_tensor::Tensor<1, Int> {
    burn_tensor::Tensor::from_data([2, 0, 2, 1], &a.device())
}

#[test]
fn reductions_views_and_indexing_agree() {
    fn our_picks() -> Tensor {
        Tensor::from_vec(vec![2, 0, 2, 1], [4])
    }
    let cases: &[Case] = &[
        (
            "sums",
            |a, _| a.sum_keepdim([0, 2]) * a.mean_keepdim(3),
            |a, _| a.clone().sum_dim(0).sum_dim(2) * a.mean_dim(3),
        ),
        ("extremes", |a, _| a.max_keepdim(2) * a.min_keepdim(3), |a, _| a.clone().max_dim(2) * a.min_dim(3)),
        ("variance", |a, _| a.var_keepdim(2, 1) + a.var_keepdim(3, 0), |a, _| a.clone().var(2) + a.var_bias(3)),
        (
            "softmax",
            |a, _| a.softmax(2) + a.log_softmax(3),
            |a, _| activation::softmax(a.clone(), 2) + activation::log_softmax(a, 3),
        ),
        (
            "views",
            |a, _| a.permute([3, 0, 2, 1]).reshape([1, 2, 1, -1]),
            |a, _| a.permute([3, 0, 2, 1]).reshape([1, 2, 1, -1]),
        ),
        ("slices", |a, _| a.slice_step(2, 1.., 2).slice_step(3, .., -1), |a, _| a.slice(s![.., .., 1..;2, ..;-1])),
        (
            "concat",
            |a, _| ops::concat(&[a, &a.narrow(2, 1, 2)], 2),
            |a, _| Burn::cat(vec![a.clone(), a.narrow(2, 1, 2)], 2),
        ),
        ("pad", |a, _| a.pad(&[(1, 2), (0, 3)], 0.5), |a, _| a.pad([(1, 2), (0, 3)], PadMode::Constant(0.5))),
        ("index_select", |a, _| a.index_select(2, &our_picks()), |a, _| a.clone().select(2, picks(&a))),
        (
            "gather and scatter_add",
            |a, _| {
                let picks = our_picks().broadcast_to((a.dim(0), a.dim(1), a.dim(2), 4));
                a.scatter_add(3, &picks, &a.gather(3, &picks).sin())
            },
            |a, _| {
                let picks = picks(&a).reshape([1, 1, 1, 4]).expand([a.dims()[0], a.dims()[1], a.dims()[2], 4]);
                a.clone().scatter(3, picks.clone(), a.gather(3, picks).sin(), IndexingUpdateOp::Add)
            },
        ),
        (
            "layer norm",
            |a, _| ops::layer_norm(a, &a.mean([0, 1, 2]), &a.max([0, 1, 2]), 1e-3),
            |a, _| {
                module::layer_norm(
                    a.clone(),
                    a.clone().mean_dims(&[0, 1, 2]).reshape([-1]),
                    Some(a.max_dims(&[0, 1, 2]).reshape([-1])),
                    1e-3,
                )
            },
        ),
    ];
    check("structure", BROADCASTING, cases);
}

#[test]
fn products_and_attention_agree() {
    let cases: &[Case] = &[
        ("matmul", |a, b| a.matmul(&b.t()), |a, b| a.matmul(b.transpose())),
        (
            "attention",
            |q, k| ops::attention(q, k, &k.sin(), &AttentionOptions::new()),
            |q, k| module::attention_fallback(q, k.clone(), k.sin(), None, None, AttentionModuleOptions::default()),
        ),
        (
            "causal attention",
            |q, k| ops::attention(q, k, k, &AttentionOptions::new().causal(true).scale(0.7)),
            |q, k| {
                module::attention_fallback(
                    q,
                    k.clone(),
                    k,
                    None,
                    None,
                    AttentionModuleOptions { scale: Some(0.7), softcap: None, is_causal: true },
                )
            },
        ),
    ];
    check(
        "products",
        &[[[2, 3, 4, 5], [2, 3, 4, 5]], [[1, 2, 67, 33], [1, 2, 131, 33]], [[3, 1, 1, 64], [3, 1, 9, 64]]],
        cases,
    );
}

#[test]
fn convolution_and_pooling_agree() {
    let cases: &[Case] = &[
        (
            "convolution",
            |x, w| ops::conv2d(x, w, Some(&w.sum([1, 2, 3])), &Conv2dOptions::new().padding(1)),
            |x, w| {
                module::conv2d(
                    x,
                    w.clone(),
                    Some(w.sum_dims(&[1, 2, 3]).reshape([-1])),
                    ConvOptions::new([1, 1], [1, 1], [1, 1], 1),
                )
            },
        ),
        (
            "strides, dilation and groups",
            |x, w| {
                ops::conv2d(
                    &ops::concat(&[x, &x.sin()], 1),
                    w,
                    None,
                    &Conv2dOptions::new().stride((2, 1)).padding((2, 3)).dilation((1, 2)).groups(2),
                )
            },
            |x, w| {
                module::conv2d(
                    Burn::cat(vec![x.clone(), x.sin()], 1),
                    w,
                    None,
                    ConvOptions::new([2, 1], [2, 3], [1, 2], 2),
                )
            },
        ),
        (
            "max pooling",
            |x, _| ops::max_pool2d(x, &Pool2dOptions::new(3).stride(2).padding(1)),
            |x, _| module::max_pool2d(x, MaxPoolOptions::new([3, 3]).with_stride([2, 2]).with_padding([1, 1])),
        ),
        (
            "average pooling",
            |x, _| ops::avg_pool2d(x, &Pool2dOptions::new((2, 3)).stride((1, 2)).padding(1)),
            |x, _| module::avg_pool2d(x, AvgPoolOptions::new([2, 3]).with_stride([1, 2]).with_padding([1, 1])),
        ),
    ];
    check(
        "images",
        &[[[2, 3, 7, 9], [4, 3, 3, 2]], [[17, 2, 8, 8], [6, 2, 5, 5]], [[1, 32, 15, 14], [34, 32, 3, 3]]],
        cases,
    );
}
