//! Times half precision beside `f32`: `cargo bench --bench half -- [NAME...]`.
//!
//! The types of a workload take turns, so that their ratio holds on a machine whose speed drifts. With `--profile` it
//! prints the time of each kernel instead.

#[path = "../../examples/models/gpt.rs"]
mod gpt;
mod llama;
#[path = "../workloads/timing.rs"]
#[expect(dead_code)]
mod timing;

use gpt::Gpt;
use llama::Llama;
use sporecast::prelude::*;
use std::time::Duration;

/// One unit of work, which has finished when it returns.
type Unit = Box<dyn Fn() -> Result<()>>;
type Workload = (&'static str, fn(DType) -> Result<Unit>);

const TYPES: [DType; 3] = [DType::F32, DType::BF16, DType::F16];
const ROUNDS: usize = 12;
/// The side of a matrix that is 128 MiB in half precision.
const SIDE: usize = 8192;

const WORKLOADS: [Workload; 7] = [
    ("matvec", |dtype| matvec(dtype, true, true)),
    ("matvec_eager", |dtype| matvec(dtype, true, false)),
    ("vecmat", |dtype| matvec(dtype, false, true)),
    ("vecmat_eager", |dtype| matvec(dtype, false, false)),
    ("llama_decode", decode),
    ("gpt_train", |dtype| training(dtype, amp::Level::O0)),
    ("gpt_train_autocast", |dtype| training(dtype, amp::Level::Auto)),
];

#[jit]
fn compiled(x: &Tensor, weight: &Parameter, is_transposed: bool) -> Tensor {
    multiply(x, weight, is_transposed)
}

fn multiply(x: &Tensor, weight: &Parameter, is_transposed: bool) -> Tensor {
    x.matmul(&if is_transposed { weight.value().t() } else { weight.value() })
}

/// A row times weights that are `[outputs, inputs]`, as in `Dense`, or else `[inputs, outputs]`.
fn matvec(dtype: DType, is_transposed: bool, is_compiled: bool) -> Result<Unit> {
    let (x, weight) = (Tensor::randn([1, SIDE]).cast(dtype), Parameter::new(Tensor::randn([SIDE, SIDE]).cast(dtype)));
    Ok(Box::new(move || {
        if is_compiled { compiled(&x, &weight, is_transposed) } else { multiply(&x, &weight, is_transposed) }.check()
    }))
}

/// 32 tokens, one at a time, from an empty cache.
fn decode(dtype: DType) -> Result<Unit> {
    let model = Llama::new();
    model.cast(dtype)?;
    Ok(Box::new(move || {
        let (mut token, mut past) = (Tensor::from_vec(vec![1i64], [1]), model.empty_past(dtype));
        for _ in 0..32 {
            (token, past) = llama::next_token(&model, &token, &past);
        }
        token.check()
    }))
}

#[jit]
fn train_step(net: &impl Construct, opt: &optim::Adam, x: &Tensor, labels: &Tensor) -> Result<Tensor> {
    let (loss, grads) = value_and_grad(net, || ops::cross_entropy(&net.call(x), labels))?;
    opt.step(&grads)?;
    Ok(loss)
}

/// The workload `gpt_train`: with the model cast to `dtype`, or else with `f32` weights under a level of mixed precision.
fn training(dtype: DType, level: amp::Level) -> Result<Unit> {
    let (net, level) = (Gpt::new(256, 128, 128, 4, 4), if dtype == DType::F32 { amp::Level::O0 } else { level });
    if level == amp::Level::O0 {
        net.cast(dtype)?;
    }
    let net = amp::auto_mixed_precision(net, amp::Policy::new(level, dtype));
    let (opt, [x, labels]) =
        (optim::Adam::new(net.trainable_params(), 1e-3), [(); 2].map(|()| Tensor::randint(0, 256, [8, 64])));
    net.set_train(true);
    Ok(Box::new(move || train_step(&net, &opt, &x, &labels)?.check()))
}

fn compare(name: &str, prepare: fn(DType) -> Result<Unit>, profiles: bool) -> Result<()> {
    let units = TYPES.into_iter().map(prepare).collect::<Result<Vec<_>>>()?;
    units.iter().try_for_each(|unit| (0..4).try_for_each(|_| unit()))?;
    let turn =
        |unit: &Unit| timing::repeat(Duration::from_millis(150), || unit().unwrap_or_else(|error| panic!("{error}")));
    if profiles {
        for (dtype, unit) in TYPES.iter().zip(&units) {
            let (times, profile) = jit::profile(|| turn(unit));
            println!("{profile}, for {} units of {name} in {dtype}\n", times.len());
        }
        return Ok(());
    }
    let mut times = TYPES.map(|_| Vec::new());
    (0..ROUNDS).for_each(|_| times.iter_mut().zip(&units).for_each(|(times, unit)| times.extend(turn(unit))));
    let [single, brain, half] = times.map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[times.len() / 2] / 1e3
    });
    println!(
        "{name:20} f32 {single:8.2} ms   bf16 {brain:8.2} ms, {:.2} times as fast   f16 {half:8.2} ms, {:.2} times as fast",
        single / brain,
        single / half
    );
    Ok(())
}

fn main() -> Result<()> {
    let (options, asked): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|argument| argument.starts_with("--"));
    if let Some(unknown) = asked.iter().find(|name| WORKLOADS.iter().all(|workload| workload.0 != *name)) {
        let known = WORKLOADS.map(|workload| workload.0).join(", ");
        return Err(sporecast::Error::other(format!("there is no workload {unknown}; choose from {known}")));
    }
    set_seed(0);
    let mut chosen = WORKLOADS.iter().filter(|(name, _)| asked.is_empty() || asked.iter().any(|wanted| wanted == name));
    chosen.try_for_each(|&(name, prepare)| compare(name, prepare, options.iter().any(|option| option == "--profile")))
}
