//! The workloads on Burn's Flex back end, with the tensor functions that its layers and its Adam call.

use crate::{BATCH, GPT, LENET, MLP, TINY, Unit};
use burn_tensor::activation::{gelu_approximate, log_softmax, relu};
use burn_tensor::module::{attention, conv2d, embedding, layer_norm, linear, max_pool2d};
use burn_tensor::ops::{AttentionModuleOptions, ConvOptions, MaxPoolOptions};
use burn_tensor::{Device, Distribution, Int, Tensor};

/// Flat parameters with Adam's two moments. A model takes them in order, and the first pass makes them.
struct Weights {
    device: Device,
    all: Vec<[Tensor<1>; 3]>,
    next: usize,
}

impl Weights {
    fn take<const RANK: usize>(&mut self, shape: [usize; RANK], start: Distribution) -> Tensor<RANK> {
        if self.next == self.all.len() {
            let value = Tensor::random([shape.iter().product::<usize>()], start, &self.device);
            let zeros = || value.clone().inner().zeros_like();
            self.all.push([value.clone().require_grad(), zeros(), zeros()]);
        }
        self.next += 1;
        self.all[self.next - 1][0].clone().reshape(shape)
    }

    fn dense<const RANK: usize>(&mut self, x: Tensor<RANK>, outputs: usize) -> Tensor<RANK> {
        let inputs = x.dims()[RANK - 1];
        linear(x, self.take([inputs, outputs], uniform(inputs)), Some(self.take([outputs], uniform(inputs))))
    }

    fn mlp(&mut self, x: Tensor<2>, [_, first, second, last]: [usize; 4]) -> Tensor<2> {
        let hidden = [first, second].into_iter().fold(x, |x, outputs| relu(self.dense(x, outputs)));
        self.dense(hidden, last)
    }

    fn pooled(&mut self, x: Tensor<4>, outputs: usize, padding: usize) -> Tensor<4> {
        let (inputs, options) = (x.dims()[1], ConvOptions::new([1, 1], [padding; 2], [1, 1], 1));
        let (weight, bias) =
            (self.take([outputs, inputs, 5, 5], uniform(25 * inputs)), self.take([outputs], uniform(25 * inputs)));
        max_pool2d(relu(conv2d(x, weight, Some(bias), options)), MaxPoolOptions::new([2, 2]).with_stride([2, 2]))
    }

    fn norm(&mut self, x: Tensor<3>) -> Tensor<3> {
        let width = x.dims()[2];
        layer_norm(
            x,
            self.take([width], Distribution::Normal(1.0, 1e-3)),
            Some(self.take([width], uniform(width))),
            1e-5,
        )
    }

    fn gpt(&mut self, tokens: Tensor<2, Int>) -> Tensor<2> {
        let ([batch, length, vocabulary, width, heads, layers, longest], normal) =
            (GPT, Distribution::Normal(0.0, 1.0));
        let places = Tensor::arange(0..length as i64, &self.device).unsqueeze();
        let mut x = embedding(self.take([vocabulary, width], normal), tokens)
            + embedding(self.take([longest, width], normal), places);
        for _ in 0..layers {
            let normed = self.norm(x.clone());
            let joint =
                self.dense(normed, 3 * width).reshape([batch, length, 3 * heads, width / heads]).swap_dims(1, 2);
            let [q, k, v] = [0, 1, 2].map(|part| joint.clone().narrow(1, part * heads, heads));
            let mixed =
                attention(q, k, v, None, None, AttentionModuleOptions { is_causal: true, ..Default::default() });
            x = x + self.dense(mixed.swap_dims(1, 2).reshape([batch, length, width]), width);
            let normed = self.norm(x.clone());
            let hidden = gelu_approximate(self.dense(normed, 4 * width));
            x = x + self.dense(hidden, width);
        }
        let normed = self.norm(x);
        self.dense(normed, vocabulary).flatten(0, 1)
    }
}

fn uniform(fan_in: usize) -> Distribution {
    Distribution::Uniform(-(fan_in as f64).powf(-0.5), (fan_in as f64).powf(-0.5))
}

fn integers<const RANK: usize>(shape: [usize; RANK], end: usize, device: &Device) -> Tensor<RANK, Int> {
    Tensor::random(shape, Distribution::Uniform(0.0, end as f64), device)
}

fn training(device: Device, [rows, classes]: [usize; 2], model: impl Fn(&mut Weights) -> Tensor<2> + 'static) -> Unit {
    let (labels, mut weights, mut step) =
        (integers([rows, 1], classes, &device), Weights { device, all: Vec::new(), next: 0 }, 0);
    Box::new(move || {
        (weights.next, step) = (0, step + 1);
        let mut gradients = log_softmax(model(&mut weights), 1).gather(1, labels.clone()).mean().neg().backward();
        let rate = 1e-3 * (1.0 - 0.999f64.powi(step)).sqrt() / (1.0 - 0.9f64.powi(step));
        let update = |[value, mean, power]: [Tensor<1>; 3]| {
            let gradient = value.grad_remove(&mut gradients).expect("every parameter is used");
            let (mean, power) = (mean * 0.9 + gradient.clone() * 0.1, power * 0.999 + gradient.square() * 0.001);
            let value = value.inner() - mean.clone() / (power.clone().sqrt() + 1e-8) * rate;
            [Tensor::from_inner(value).require_grad(), mean, power]
        };
        weights.all = weights.all.drain(..).map(update).collect();
    })
}

pub fn unit(name: &str) -> Option<Unit> {
    let (device, normal) = (Device::flex().autodiff(), Distribution::Normal(0.0, 1.0));
    Some(match name {
        "tiny_infer" => {
            let device = Device::flex();
            let layer = |at: usize| {
                (
                    Tensor::random([TINY[at], TINY[at + 1]], normal, &device),
                    Tensor::random([TINY[at + 1]], normal, &device),
                )
            };
            let (layers, x) = ([0, 1, 2].map(layer), Tensor::<2>::random([1, TINY[0]], normal, &device));
            Box::new(move || {
                let dense = |x, at: usize| linear(x, layers[at].0.clone(), Some(layers[at].1.clone()));
                std::hint::black_box(dense(relu(dense(relu(dense(x.clone(), 0)), 1)), 2));
            })
        }
        "mlp_train" => {
            let x = Tensor::random([BATCH, MLP[0]], normal, &device);
            training(device, [BATCH, 10], move |weights| weights.mlp(x.clone(), MLP))
        }
        "lenet_train" => {
            let x = Tensor::random([BATCH, 1, 28, 28], normal, &device);
            training(device, [BATCH, 10], move |weights| {
                let x = [(6, 2), (16, 0)]
                    .into_iter()
                    .fold(x.clone(), |x, (outputs, padding)| weights.pooled(x, outputs, padding));
                weights.mlp(x.flatten(1, 3), LENET)
            })
        }
        "gpt_train" => {
            let tokens = integers([GPT[0], GPT[1]], GPT[2], &device);
            training(device, [GPT[0] * GPT[1], GPT[2]], move |weights| weights.gpt(tokens.clone()))
        }
        _ => return None,
    })
}
