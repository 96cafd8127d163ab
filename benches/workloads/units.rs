//! One unit of work for each workload. A unit has finished, on any device, when it returns.

use crate::gpt::Gpt;
use crate::lenet::lenet;
use crate::minilm::MiniLm;
use crate::resnet::ResNet18;
use sporecast::prelude::*;

pub type Unit = Box<dyn Fn() -> Result<()>>;
type Workload = (&'static str, fn() -> Unit);

pub const WORKLOADS: [Workload; 9] = [
    ("tiny_infer", || inference(Mlp::new(&[32, 64, 64, 8]), vec![Tensor::randn([1, 32])])),
    ("mlp_train", || {
        training(Mlp::new(&[784, 256, 128, 10]), vec![(Tensor::randn([64, 784]), Tensor::randint(0, 10, [64]))])
    }),
    ("lenet_train", || training(lenet(), vec![(Tensor::randn([64, 1, 28, 28]), Tensor::randint(0, 10, [64]))])),
    ("gpt_train", || language_model([64])),
    ("gpt_ragged", || language_model((0..60).map(|step| 16 + 37 * step % 113))),
    ("norm_gelu", || {
        let ([x, residual], [gamma, beta]) =
            ([(); 2].map(|()| Tensor::randn([4096, 768])), [(); 2].map(|()| Tensor::randn([768])));
        Box::new(move || norm_gelu(&x, &residual, &gamma, &beta).check())
    }),
    ("matmul", || {
        let [a, b] = [(); 2].map(|()| Tensor::randn([1024, 1024]));
        Box::new(move || a.matmul(&b).check())
    }),
    ("minilm_infer", || {
        inference(
            MiniLm::new(),
            [8, 13, 21, 34, 55, 89, 128].map(|length| Tensor::randint(1000, 20000, [1, length])).into(),
        )
    }),
    ("resnet18_infer", || inference(ResNet18::new(), vec![Tensor::randn([1, 3, 224, 224])])),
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

#[jit]
fn train_step(net: &impl Construct, opt: &optim::Adam, x: &Tensor, labels: &Tensor) -> Result<Tensor> {
    let (loss, grads) = value_and_grad(net, || ops::cross_entropy(&net.call(x), labels))?;
    opt.step(&grads)?;
    Ok(loss)
}

#[jit]
fn norm_gelu(x: &Tensor, residual: &Tensor, gamma: &Tensor, beta: &Tensor) -> Tensor {
    ops::layer_norm(&(x + residual), gamma, beta, 1e-5).gelu()
}

fn inference(net: impl Construct + 'static, inputs: Vec<Tensor>) -> Unit {
    Box::new(move || inputs.iter().try_for_each(|x| net.call(x).check()))
}

fn training(net: impl Construct + 'static, batches: Vec<(Tensor, Tensor)>) -> Unit {
    let opt = optim::Adam::new(net.trainable_params(), 1e-3);
    net.set_train(true);
    Box::new(move || batches.iter().try_for_each(|(x, labels)| train_step(&net, &opt, x, labels)?.check()))
}

fn language_model(lengths: impl IntoIterator<Item = usize>) -> Unit {
    let tokens = |length: usize| Tensor::randint(0, 256, [8, length]);
    training(
        Gpt::new(256, 128, 128, 4, 4),
        lengths.into_iter().map(|length| (tokens(length), tokens(length))).collect(),
    )
}
