//! Running and training models.

use crate::cost::{Case, Cost, Outcome, measure};
use sporecast::prelude::*;

pub const CASES: &[Case] = &[
    ("inference", inference),
    ("lora", lora),
    ("attention", |scale| attention(scale, 0.0)),
    ("attention_dropout", |scale| attention(scale, 0.1)),
    ("generate", generate),
    ("generate_by_concat", generate_by_concat),
    ("unbind", unbind),
    ("look_ups", look_ups),
];

/// The width, the heads and the layers of SmolLM2-135M.
const WIDTH: usize = 576;
const HEADS: usize = 9;
const LAYERS: usize = 30;

type Layers = Vec<nn::TransformerEncoderLayer>;

/// Frozen layers with their weights in memory, and the bytes of those.
fn layers(count: usize, width: usize) -> Result<(Layers, usize)> {
    let layer = |_| nn::TransformerEncoderLayer::new(width, HEADS, 4 * width).causal(true).norm_first(true);
    let layers = Vec::from_iter((0..count).map(layer));
    let parameters = layers.freeze();
    parameters.iter().try_for_each(|parameter| parameter.value().check())?;
    memory_recycle();
    Ok((layers, parameters.iter().map(|parameter| 4 * parameter.value().numel().get()).sum()))
}

fn inference(scale: usize) -> Outcome<Cost> {
    #[jit]
    fn serve(layers: &Layers, x: &Tensor) -> Tensor {
        layers.iter().fold(x.clone(), |x, layer| layer.call(&x))
    }
    let ((layers, bytes), x) = (layers(LAYERS * scale, WIDTH)?, Tensor::randn([1, 16, WIDTH]));
    measure(bytes, || (0..6).try_for_each(|_| serve(&layers, &x).check()))
}

fn lora(scale: usize) -> Outcome<Cost> {
    #[jit]
    fn step(layers: &Layers, adapters: &Vec<[nn::Dense; 2]>, opt: &optim::Adam, x: &Tensor) -> Result<()> {
        let adapted = |x: Tensor, (layer, [down, up]): (&nn::TransformerEncoderLayer, &[nn::Dense; 2])| {
            layer.call(&x) + up.call(&down.call(&x))
        };
        opt.step(
            &value_and_grad(adapters, || layers.iter().zip(adapters).fold(x.clone(), adapted).square().mean_all())?.1,
        )
    }
    let ((layers, bytes), x) = (layers(LAYERS * scale, WIDTH)?, Tensor::randn([1, 16, WIDTH]));
    let adapters = Vec::from_iter(layers.iter().map(|_| [nn::Dense::new(WIDTH, 8), nn::Dense::new(8, WIDTH)]));
    let opt = optim::Adam::new(adapters.trainable_params(), 1e-4);
    measure(bytes, || (0..6).try_for_each(|_| step(&layers, &adapters, &opt, &x)))
}

/// Forward and backward. The time grows with the square of the length, as the job does.
fn attention(scale: usize, dropout: f64) -> Outcome<Cost> {
    let x = Tensor::randn([1, 2, 4096 * scale, 64]);
    memory_recycle();
    let options = ops::AttentionOptions::new().causal(true).dropout(dropout);
    measure(4 * x.numel().get(), || grad(&x, |x| ops::attention(x, x, x, &options).sum_all()))
}

/// The data is the cache at the end.
fn generate(scale: usize) -> Outcome<Cost> {
    #[jit]
    fn step(layers: &Layers, x: &Tensor, caches: &[nn::KvCache]) -> (Tensor, Vec<nn::KvCache>) {
        let mut x = x.clone();
        let through = |(layer, cache): (&nn::TransformerEncoderLayer, _)| {
            let longer;
            (x, longer) = layer.encode_cached(&x, cache);
            longer
        };
        let caches = layers.iter().zip(caches).map(through).collect();
        (x, caches)
    }
    let (tokens, width) = (400 * scale, 24 * HEADS);
    let ((layers, _), x) = (layers(LAYERS, width)?, Tensor::randn([1, 1, width]));
    let decode = |count: usize| {
        let empty = Vec::from_iter(layers.iter().map(|layer| layer.self_attn.new_cache(1)));
        (0..count).try_fold(empty, |caches, _| {
            let (y, caches) = step(&layers, &x, &caches);
            y.check().map(|()| caches)
        })
    };
    decode(4)?;
    measure(LAYERS * 2 * tokens * width * 4, || decode(tokens))
}

/// A cache that the user keeps with `concat`, which holds the old and the new one at once and copies at every step.
fn generate_by_concat(scale: usize) -> Outcome<Cost> {
    let (tokens, row) = (400 * scale, Tensor::ones([1, 192]));
    let longer = |caches: Vec<Tensor>, _| Vec::from_iter(caches.iter().map(|cache| ops::concat(&[cache, &row], 0)));
    measure(LAYERS * 2 * tokens * 192 * 4, || Ok((1..tokens).fold(vec![row.clone(); 2 * LAYERS], longer)))
}

fn unbind(scale: usize) -> Outcome<Cost> {
    let x = Tensor::randn([4000 * scale, 64]);
    let loss = |x: &Tensor| x.unbind(0).iter().fold(Tensor::zeros([64]), |state, row| (state + row).tanh()).sum_all();
    measure(4 * x.numel().get(), || grad(&x, loss))
}

/// A table that grows with the number of steps, and is looked up at each of them.
fn look_ups(scale: usize) -> Outcome<Cost> {
    let (table, ids) = (Tensor::randn([4000 * scale, 64]), Tensor::arange(4000 * scale).unbind(0));
    let loss = |table: &Tensor| {
        ids.iter().fold(Tensor::zeros([64]), |state, id| (state + table.index_select(0, id)).tanh()).sum_all()
    };
    measure(4 * table.numel().get(), || grad(&table, loss))
}
