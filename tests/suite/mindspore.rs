//! Four nets and the optimizers against what MindSpore computed.

use crate::support::*;
use sporecast::nn::{BatchNorm2d, Conv2d, Dense, LayerNorm, Padding};
use sporecast::prelude::*;
use std::collections::BTreeMap;

fn path(name: &str) -> String {
    format!("tests/data/{name}.safetensors")
}

#[jit]
struct Mlp {
    fc1: Dense,
    fc2: Dense,
}

impl Construct for Mlp {
    fn construct(&self, x: &Tensor) -> Tensor {
        self.fc2.call(&self.fc1.call(x).relu())
    }
}

fn mlp() -> Mlp {
    Mlp { fc1: Dense::new(8, 16), fc2: Dense::new(16, 4) }
}

#[jit]
struct LeNet {
    conv1: Conv2d,
    conv2: Conv2d,
    fc1: Dense,
    fc2: Dense,
    fc3: Dense,
}

impl Construct for LeNet {
    fn construct(&self, x: &Tensor) -> Tensor {
        let pool = |x: Tensor| nn::MaxPool2d::new(2).call(&x.relu());
        let x = pool(self.conv2.call(&pool(self.conv1.call(x)))).flatten(1, -1);
        self.fc3.call(&self.fc2.call(&self.fc1.call(&x).relu()).relu())
    }
}

#[jit]
struct ResBlock {
    conv0: Conv2d,
    conv1: Conv2d,
    conv2: Conv2d,
    bn0: BatchNorm2d,
    bn1: BatchNorm2d,
    bn2: BatchNorm2d,
    fc: Dense,
}

impl Construct for ResBlock {
    fn construct(&self, x: &Tensor) -> Tensor {
        let stem = self.bn0.call(&self.conv0.call(x)).relu();
        let h = self.bn1.call(&self.conv1.call(&stem)).relu();
        self.fc.call(&(self.bn2.call(&self.conv2.call(&h)) + stem).relu().mean([2, 3]))
    }
}

#[jit]
struct Attention {
    embed: nn::Embedding,
    ln1: LayerNorm,
    ln2: LayerNorm,
    q: Dense,
    k: Dense,
    v: Dense,
    proj: Dense,
    fc1: Dense,
    fc2: Dense,
}

impl Construct for Attention {
    fn construct(&self, ids: &Tensor) -> Tensor {
        let x = self.embed.call(ids);
        let h = self.ln1.call(&x);
        let [q, k, v] = [&self.q, &self.k, &self.v]
            .map(|projection| projection.call(&h).reshape((h.dim(0), h.dim(1), 4, 4)).transpose(1, 2));
        let x = x + self.proj.call(&ops::attention(&q, &k, &v, &Default::default()).transpose(1, 2).flatten(2, 3));
        &x + self.fc2.call(&self.fc1.call(&self.ln2.call(&x)).gelu())
    }
}

#[jit]
fn compiled_gradients(net: &dyn Construct, x: &Tensor) -> Result<(Tensor, Gradients)> {
    value_and_grad(net, || net.call(x).square().sum_all())
}

fn check(name: &str, net: &dyn Construct) {
    io::restore(net, path(name)).unwrap();
    check_results(name, net);
}

pub fn check_results(name: &str, net: &dyn Construct) {
    let expected = io::load_checkpoint(path(&format!("{name}.io"))).unwrap();
    for suffix in ["", "_alt", ""] {
        let Some(x) = expected.get(&format!("input{suffix}")) else { continue };
        for output in [net.construct(x), net.call(x)] {
            assert_close(&output, &expected[&format!("output{suffix}")], 1e-5, name);
        }
    }
    let x = &expected["input"];
    let eager = value_and_grad(net, || net.construct(x).square().sum_all());
    let through = value_and_grad(net, || net.call(x).square().sum_all());
    for (_, grads) in [eager, through, compiled_gradients(net, x)].map(Result::unwrap) {
        let wanted: Vec<_> =
            expected.iter().filter_map(|(key, value)| Some((key.strip_prefix("grad.")?, value))).collect();
        assert_eq!(grads.len(), wanted.len());
        for (parameter, gradient) in wanted {
            let actual = grads.get(net.trainable_params().named(parameter).unwrap()).unwrap();
            // A bias of the keys shifts all scores of a query alike, so its gradient is only rounding.
            if parameter == "k.bias" {
                assert_within(&values(actual), &values(gradient), 1e-5, parameter);
            } else {
                assert_close(actual, gradient, 5e-5, parameter);
            }
        }
    }
}

#[test]
fn the_mlp_matches() {
    check("mlp", &mlp());
}

#[test]
fn lenet_matches() {
    let (conv1, conv2) = (Conv2d::new(1, 6, 5), Conv2d::new(6, 16, 5).padding(Padding::Valid).has_bias(true));
    check("lenet", &LeNet { conv1, conv2, fc1: Dense::new(400, 48), fc2: Dense::new(48, 24), fc3: Dense::new(24, 10) });
}

#[test]
fn the_residual_block_matches() {
    let (conv0, conv1, conv2) = (Conv2d::new(3, 8, 3).stride(2), Conv2d::new(8, 8, 3).padding(1), Conv2d::new(8, 8, 3));
    let [bn0, bn1, bn2] = [8; 3].map(BatchNorm2d::new);
    check("resblock", &ResBlock { conv0, conv1, conv2, bn0, bn1, bn2, fc: Dense::new(8, 5) });
}

#[test]
fn the_attention_net_matches() {
    let ([ln1, ln2], [q, k, v, proj]) = ([16; 2].map(LayerNorm::new), [16; 4].map(|size| Dense::new(size, size)));
    let (embed, fc1, fc2) = (nn::Embedding::new(32, 16), Dense::new(16, 32), Dense::new(32, 16));
    check("attention", &Attention { embed, ln1, ln2, q, k, v, proj, fc1, fc2 });
}

#[test]
fn the_optimizers_match_step_by_step() {
    fn eager(net: &Mlp, opt: &dyn Optimizer, x: &Tensor) -> Result<()> {
        opt.step(&value_and_grad(net, || net.construct(x).square().sum_all())?.1)
    }
    #[jit]
    fn compiled_step(net: &Mlp, opt: &dyn Optimizer, x: &Tensor) -> Result<()> {
        eager(net, opt, x)
    }
    type Run = (&'static str, fn(ParameterTuple) -> Box<dyn Optimizer>);
    let runs: [Run; 7] = [
        ("sgd", |p| Box::new(optim::SGD::new(p, 0.01))),
        ("sgd_momentum", |p| Box::new(optim::SGD::new(p, 0.01).momentum(0.9).dampening(0.1).weight_decay(0.1))),
        ("sgd_nesterov", |p| Box::new(optim::SGD::new(p, 0.01).momentum(0.9).nesterov(true).weight_decay(0.1))),
        ("momentum", |p| Box::new(optim::Momentum::new(p, 0.01, 0.9))),
        ("adam", |p| Box::new(optim::Adam::new(p, 0.01))),
        ("adam_eps", |p| Box::new(optim::Adam::new(p, 0.01).epsilon(0.01).weight_decay(0.1))),
        ("adamweightdecay", |p| Box::new(optim::AdamWeightDecay::new(p, 0.01).weight_decay(0.1))),
    ];
    let file = io::load_checkpoint(path("optim")).unwrap();
    let initial: BTreeMap<_, _> =
        file.iter().filter_map(|(key, value)| Some((key.strip_prefix("init.")?.to_owned(), value.clone()))).collect();
    for ((run, make), step) in runs.into_iter().flat_map(|run| [eager, compiled_step].map(|step| (run, step))) {
        let net = mlp();
        assert!(io::load_param_into_net(&net, &initial).unwrap().not_loaded.is_empty());
        let opt = make(net.trainable_params());
        for number in 1..=5 {
            step(&net, &*opt, &file["input"]).unwrap();
            for (name, parameter) in net.parameters_and_names() {
                let key = format!("{run}.step{number}.{name}");
                assert_close(&parameter.value(), &file[&key], 3e-5, &key);
            }
        }
    }
}
