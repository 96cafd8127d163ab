//! Random programs, for the property tests here and for those of the compiler's passes.

use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng, TestRunner};
use sporecast::prelude::*;

/// A kind of operation, and three numbers that choose its operands and settings.
pub type Step = (u8, [u8; 3]);

const KINDS: u8 = 47;
/// Those from here on read [`Hidden`] or elements.
const ALL_KINDS: u8 = 58;

pub fn programs() -> impl Strategy<Value = Vec<Step>> {
    prop::collection::vec((0..KINDS, any::<[u8; 3]>()), 1..14)
}

#[allow(dead_code, reason = "the compiler's tests make no calls")]
pub fn programs_with_hidden_state() -> impl Strategy<Value = Vec<Step>> {
    prop::collection::vec((prop_oneof![0..KINDS, KINDS..ALL_KINDS], any::<[u8; 3]>()), 1..14)
}

/// What a program reads beside its arguments.
#[derive(Default)]
pub struct Hidden {
    number: usize,
    uses: usize,
    tensor: Option<Tensor>,
    layer: Option<nn::Dense>,
    /// What the program has put aside.
    kept: Option<Tensor>,
}

thread_local! {
    static HIDDEN: std::cell::RefCell<Hidden> = Default::default();
}

#[allow(dead_code, reason = "the compiler's tests make no calls")]
impl Hidden {
    /// Gives all of it values that follow from the number. The last call's `kept` tensor must have elements.
    pub fn set(number: u64) {
        let number = number as usize;
        let weight = Parameter::new(Tensor::full([1, 1], 0.3 + (number / 3) as f32 / 9.0));
        let (tensor, layer) =
            (Some(Tensor::arange(1 + number / 4 % 3).cos()), Some(nn::Dense::from_parameters(weight, None)));
        HIDDEN.replace(Self { number, uses: 0, tensor, layer, kept: None }).kept.inspect(|kept| kept.check().unwrap());
    }

    pub fn uses() -> usize {
        HIDDEN.with_borrow(|hidden| hidden.uses)
    }
}

fn hidden_step(kind: u8, a: &Tensor, b: &Tensor, axis: usize, hidden: &mut Hidden) -> Tensor {
    hidden.uses += 1;
    let number = hidden.number + hidden.uses;
    let read = |x: &Tensor| x.gt(0.3).sum_all().item::<i64>().unwrap_or(0);
    match kind {
        47 => a * (1.0 + number as f64 / 16.0),
        48 => a + Tensor::from_vec(vec![0.1, (number / 3) as f32], [2]).sin().sum_all(),
        49 => a + Tensor::from_vec(vec![0.5f32; number % 3], [number % 3]).sum_all(),
        50 => a * hidden.tensor.as_ref().unwrap().sum_all(),
        51 => hidden.layer.as_ref().unwrap().call(&a.cast(DType::F32).unsqueeze(-1)).squeeze(-1),
        52 => [Tensor::sin, Tensor::cos, Tensor::tanh][number / 2 % 3](a),
        53 => a.slice(axis, number as i64 % 3..),
        54 => a + read(a) as f64 / 8.0,
        55 => {
            if read(b) % 2 == 0 {
                a.sin()
            } else {
                a * b.cos().sum_all()
            }
        }
        56 => {
            (number.is_multiple_of(3)).then(|| read(a));
            a.clone()
        }
        _ => hidden.kept.replace(a.sin()).map_or(a.clone(), |kept| a + kept.sum_all()),
    }
}

/// Few sizes, so that 0, 1 and equal ones are common.
pub fn sizes() -> impl Strategy<Value = usize> {
    prop::sample::select(vec![0, 1, 1, 2, 2, 3, 3, 3, 4, 5, 9, 17])
}

/// The same cases on every run. `PROPTEST_CASES` asks for more.
pub fn runner(cases: u32) -> TestRunner {
    let cases = std::env::var("PROPTEST_CASES").map_or(cases, |cases| cases.parse().unwrap());
    let config =
        ProptestConfig { cases, failure_persistence: None, max_shrink_iters: 2000, ..ProptestConfig::default() };
    TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::default()))
}

/// Printing a size records no guard, and unlike `check` it keeps nothing alive.
pub fn has_failed(x: &Tensor) -> bool {
    x.numel().to_string() == "<failed>"
}

/// Gives the inputs and the result of each step. A step that does not fit its operands repeats its first.
pub fn run(program: &[Step], inputs: &[Tensor]) -> Vec<Tensor> {
    let mut all = inputs.to_vec();
    for &(kind, [first, second, setting]) in program {
        // Mostly the latest, so that chains form.
        let pick = |choice: u8| &all[all.len() - 1 - if choice < 128 { 0 } else { usize::from(choice) % all.len() }];
        let result = step(kind, pick(first), &all[usize::from(second) % all.len()], setting);
        all.push(if has_failed(&result) { pick(first).clone() } else { result });
    }
    all
}

fn step(kind: u8, a: &Tensor, b: &Tensor, setting: u8) -> Tensor {
    let (axis, small) = (usize::from(setting) % a.rank().max(1), i64::from(setting / 8 % 3));
    let image = || (a.rank()..4).fold(a.cast(DType::F32), |x, _| x.unsqueeze(0));
    match kind {
        0 => a + b,
        1 => a - b,
        2 => a * b,
        3 => a / (b.abs() + 1),
        4 => a * [1, -1, 2][small as usize] - small,
        5 => a.relu(),
        6 => a.tanh(),
        7 => (-a).gelu(),
        8 => ops::where_(&a.gt(0.3), a, b),
        9 => a.maximum(b + 0.37),
        10 => a.sum(axis),
        11 => a - a.mean_keepdim(-1) * 0.5,
        12 => a.max_keepdim(axis),
        13 => a.transpose(axis, -1),
        14 => a.flatten(0, axis),
        15 => a.reshape((a.dim(-1), a.numel() / a.dim(-1).max(1))),
        16 => a.unsqueeze(axis),
        17 => a.slice_step(axis, small - 1.., [1, 2, -1, -2][usize::from(setting / 64)]),
        18 => a.narrow(axis, 0, a.dim(axis) / 2),
        19 => ops::concat(&[a, b], axis),
        20 => ops::stack(&[a, &(a * 2)], axis),
        21 => a.pad(&[(small, 1)], small),
        22 => a.matmul(b),
        23 => (a.matmul(&a.t()) + Tensor::arange(a.dim(-2))).relu(),
        24 => a.softmax(axis),
        25 => a.log_softmax(-1),
        26 => ops::layer_norm(a, &Tensor::ones([a.dim(-1)]), &Tensor::arange(a.dim(-1)), 0.1),
        27 => a + Tensor::arange(a.dim(-1)) / a.dim(0).max(1),
        28 => a.index_select(axis, &(Tensor::arange(a.dim(axis)).floor_divide(2))),
        29 => a
            .chunk(axis, 2)
            .iter()
            .rev()
            .fold(a.slice(axis, ..0), |joined, part| ops::concat(&[&joined, &part.tanh()], axis)),
        30 => ops::attention(a, a, &a.tanh(), &ops::AttentionOptions::new().causal(small == 0)),
        31 => {
            let options = ops::Conv2dOptions::new().padding(ops::Padding::Same).stride(1 + small as usize);
            let weight = Tensor::linspace(-1.0, 1.0, image().dim(1) * 12).reshape((2, image().dim(1), 2, 3));
            ops::conv2d(&image(), &weight, Some(&Tensor::ones([2])), &options).relu()
        }
        32 => ops::max_pool2d(&image(), &ops::Pool2dOptions::new(2).padding(ops::Padding::Same)),
        33 => ops::avg_pool2d(&image(), &ops::Pool2dOptions::new((1, 2)).stride(1)),
        34 => ops::dropout(a, 0.25),
        35 => a.unsqueeze(0).broadcast_to([&[b.dim(0)], &a.shape()[..]].concat()),
        36 => {
            if a.dim(axis) > 2 {
                a.sin()
            } else {
                a.cos()
            }
        }
        37 => a + (Tensor::from_vec(vec![1.0f32, 2.0], [2]) * 3).sum_all() + a.stop_gradient(),
        38 => ops::cross_entropy_per_item(a, &a.sum(-1).zeros_like().cast(DType::I64)),
        39 => cond(
            &a.cast(DType::F32).sum_all().gt(0.1),
            || a.tanh() * b.sin().sum_all(),
            || ops::dropout(&a.cos(), 0.25),
        ),
        40 => {
            let start = (a.cast(DType::F32), (a.sin().sum_all().tanh() * 2.6).stop_gradient());
            while_loop(start, |(_, left)| left.gt(0.1), |(x, left)| ((x + b.sin().sum_all()).sin(), left - 1)).0
        }
        41 => scan(a.sum(0).sin(), a, |h, x| ((&h * 0.5 + &x).tanh(), h * x)).1,
        42 => scan(b.sin(), a, |h, x| (cond(&x.sin().sum_all().gt(0.1), || h.cos(), || &h * x.sin().sum_all()), ())).0,
        43 => vmap(a, |x| (&x * b.sin().sum_all()).softmax(-1) + x.rand_like()),
        44 => a * a.masked_select(&a.gt(0.3)).sin().sum_all(),
        45 => bprop(&a.sin(), |x| x * 2, |x, y, gradient| gradient * (x + y)),
        46 => a.gather(axis, &(a.gt(0.3) * (a.dim(axis) - 1))),
        _ => HIDDEN.with_borrow_mut(|hidden| hidden_step(kind, a, b, axis, hidden)),
    }
}
