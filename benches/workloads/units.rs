//! One unit of work for each workload. A unit has finished, on any device, when it returns.

use crate::gpt::Gpt;
use crate::lenet::lenet;
use crate::minilm::MiniLm;
use crate::mobilenet::MobileNet;
use crate::resnet::ResNet18;
use sporecast::prelude::*;

pub type Unit = Box<dyn Fn() -> Result<()>>;
type Workload = (&'static str, fn(Way) -> Unit);

/// How a workload is compiled.
#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Checked,
    Once,
    /// A training step reads its loss before the backward pass, or between that and the optimizer.
    ReadsEarly,
    ReadsLate,
}

pub const WORKLOADS: [Workload; 11] = [
    ("tiny_infer", |way| inference(way, Mlp::new(&[32, 64, 64, 8]), vec![Tensor::randn([1, 32])])),
    ("mlp_train", |way| {
        training(way, Mlp::new(&[784, 256, 128, 10]), vec![(Tensor::randn([64, 784]), Tensor::randint(0, 10, [64]))])
    }),
    ("lenet_train", |way| training(way, lenet(), vec![(Tensor::randn([64, 1, 28, 28]), Tensor::randint(0, 10, [64]))])),
    ("gpt_train", |way| language_model(way, [64])),
    ("gpt_ragged", |way| language_model(way, (0..60).map(|step| 16 + 37 * step % 113))),
    ("norm_gelu", |way| {
        let ([x, residual], [gamma, beta]) =
            ([(); 2].map(|()| Tensor::randn([4096, 768])), [(); 2].map(|()| Tensor::randn([768])));
        let norm_gelu = if way == Way::Once { norm_gelu_once } else { norm_gelu };
        Box::new(move || norm_gelu(&x, &residual, &gamma, &beta).check())
    }),
    ("matmul", |_| {
        let [a, b] = [(); 2].map(|()| Tensor::randn([1024, 1024]));
        Box::new(move || a.matmul(&b).check())
    }),
    ("minilm_infer", |way| {
        inference(
            way,
            MiniLm::new(),
            [8, 13, 21, 34, 55, 89, 128].map(|length| Tensor::randint(1000, 20000, [1, length])).into(),
        )
    }),
    ("resnet18_infer", |way| inference(way, ResNet18::new(), vec![Tensor::randn([1, 3, 224, 224])])),
    ("mobilenet_infer", |way| inference(way, MobileNet::new(), vec![Tensor::randn([1, 3, 224, 224])])),
    ("lstm_train", |way| {
        let net = Tagger { lstm: nn::LSTM::new(64, 256).num_layers(2), head: nn::Dense::new(256, 10) };
        training(way, net, vec![(Tensor::randn([32, 64, 64]), Tensor::randint(0, 10, [32, 64]))])
    }),
];

#[jit]
struct Mlp {
    hidden: Vec<nn::Dense>,
    out: nn::Dense,
}

impl Mlp {
    fn new(sizes: &[usize]) -> Self {
        let mut hidden: Vec<_> = sizes.windows(2).map(|pair| nn::Dense::new(pair[0], pair[1])).collect();
        Self { out: hidden.remove(hidden.len() - 1), hidden }
    }
}

impl Construct for Mlp {
    fn construct(&self, x: &Tensor) -> Tensor {
        self.out.call(&self.hidden.iter().fold(x.clone(), |x, layer| layer.call(&x).relu()))
    }
}

#[derive(Cell)]
struct Tagger {
    lstm: nn::LSTM,
    head: nn::Dense,
}

impl Construct for Tagger {
    fn construct(&self, x: &Tensor) -> Tensor {
        self.head.call(&self.lstm.run(x, None, None).0)
    }
}

#[jit]
fn train_step(net: &impl Construct, opt: &optim::Adam, x: &Tensor, labels: &Tensor) -> Result<Tensor> {
    let (loss, grads) = value_and_grad(net, || ops::cross_entropy(&net.call(x), labels))?;
    opt.step(&grads)?;
    Ok(loss)
}

#[jit]
pub fn norm_gelu(x: &Tensor, residual: &Tensor, gamma: &Tensor, beta: &Tensor) -> Tensor {
    ops::layer_norm(&(x + residual), gamma, beta, 1e-5).gelu()
}

#[jit(compile_once)]
struct Once<N>(N);

impl<N: Construct> Construct for Once<N> {
    fn construct(&self, x: &Tensor) -> Tensor {
        self.0.construct(x)
    }
}

#[jit(compile_once)]
fn train_step_once(net: &impl Construct, opt: &optim::Adam, x: &Tensor, labels: &Tensor) -> Result<Tensor> {
    train_step(net, opt, x, labels)
}

#[jit(compile_once)]
fn norm_gelu_once(x: &Tensor, residual: &Tensor, gamma: &Tensor, beta: &Tensor) -> Tensor {
    norm_gelu(x, residual, gamma, beta)
}

#[jit]
fn reading_step(
    net: &impl Construct,
    opt: &optim::Adam,
    x: &Tensor,
    labels: &Tensor,
    is_early: bool,
) -> Result<Tensor> {
    let read = |loss: &Tensor, is_due: bool| is_due.then(|| loss.item::<f32>()).transpose().map(std::hint::black_box);
    let (loss, grads) = value_and_grad(net, || {
        let loss = ops::cross_entropy(&net.call(x), labels);
        read(&loss, is_early).map(|_| loss)
    })?;
    read(&loss, !is_early)?;
    opt.step(&grads)?;
    Ok(loss)
}

fn inference(way: Way, net: impl Construct + 'static, inputs: Vec<Tensor>) -> Unit {
    fn unit(net: impl Construct + 'static, inputs: Vec<Tensor>) -> Unit {
        Box::new(move || inputs.iter().try_for_each(|x| net.call(x).check()))
    }
    if way == Way::Once { unit(Once(net), inputs) } else { unit(net, inputs) }
}

pub fn training(way: Way, net: impl Construct + 'static, batches: Vec<(Tensor, Tensor)>) -> Unit {
    let opt = optim::Adam::new(net.trainable_params(), 1e-3);
    net.set_train(true);
    let step = move |(x, labels): &(Tensor, Tensor)| match way {
        Way::Checked => train_step(&net, &opt, x, labels),
        Way::Once => train_step_once(&net, &opt, x, labels),
        _ => reading_step(&net, &opt, x, labels, way == Way::ReadsEarly),
    };
    Box::new(move || batches.iter().try_for_each(|batch| step(batch)?.check()))
}

fn language_model(way: Way, lengths: impl IntoIterator<Item = usize>) -> Unit {
    let tokens = |length: usize| Tensor::randint(0, 256, [8, length]);
    training(
        way,
        Gpt::new(256, 128, 128, 4, 4),
        lengths.into_iter().map(|length| (tokens(length), tokens(length))).collect(),
    )
}
