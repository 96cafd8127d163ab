//! A model with the shapes of SmolLM2-135M, as a user would write it from single operations.

use sporecast::prelude::*;

const WIDTH: usize = 576;
const HIDDEN: usize = 1536;
const FEATURES: usize = 64;
/// Each head of keys and values serves `GROUP` heads of queries.
const KEY_HEADS: usize = 3;
const GROUP: usize = 3;
const LAYERS: usize = 30;
const VOCABULARY: usize = 49_152;

/// Each layer's keys and values so far, `[heads, positions, features]`.
type Past = Vec<(Tensor, Tensor)>;

#[derive(Cell)]
struct Layer {
    norms: [Parameter; 2],
    query: Parameter,
    key: Parameter,
    value: Parameter,
    out: Parameter,
    gate: Parameter,
    up: Parameter,
    down: Parameter,
}

#[derive(Cell)]
pub struct Llama {
    embedding: Parameter,
    layers: Vec<Layer>,
    norm: Parameter,
}

fn matrix(rows: usize, columns: usize) -> Parameter {
    Parameter::new(Tensor::randn([rows, columns]) * 0.02)
}

fn linear(x: &Tensor, weight: &Parameter) -> Tensor {
    x.matmul(&weight.value().t())
}

fn rms_norm(x: &Tensor, scale: &Parameter) -> Tensor {
    let wide = x.cast(DType::F32);
    (&wide * (wide.square().mean_keepdim(-1) + 1e-5).rsqrt()).cast(x.dtype()) * scale.value()
}

fn rotated(x: &Tensor, [cos, sin]: &[Tensor; 2]) -> Tensor {
    let (first, second) = (x.narrow(-1, 0, FEATURES / 2), x.narrow(-1, FEATURES / 2, FEATURES / 2));
    ops::concat(&[&first * cos - &second * sin, second * cos + first * sin], -1)
}

impl Layer {
    fn step(&self, x: &Tensor, (keys, values): &(Tensor, Tensor), turn: &[Tensor; 2]) -> (Tensor, (Tensor, Tensor)) {
        let h = rms_norm(x, &self.norms[0]);
        let heads = |weight, count: usize| linear(&h, weight).reshape([KEY_HEADS, count, FEATURES]);
        let keys = ops::concat(&[keys.clone(), rotated(&heads(&self.key, 1), turn)], 1);
        let values = ops::concat(&[values.clone(), heads(&self.value, 1)], 1);
        let scores = rotated(&heads(&self.query, GROUP), turn).matmul(&keys.t()) / (FEATURES as f64).sqrt();
        let x = x + linear(&scores.softmax(-1).matmul(&values).reshape([1, WIDTH]), &self.out);
        let h = rms_norm(&x, &self.norms[1]);
        (x + linear(&(linear(&h, &self.gate).silu() * linear(&h, &self.up)), &self.down), (keys, values))
    }
}

impl Llama {
    pub fn new() -> Self {
        let scale = || Parameter::new(Tensor::ones([WIDTH]));
        let layer = |_| Layer {
            norms: [scale(), scale()],
            query: matrix(WIDTH, WIDTH),
            key: matrix(KEY_HEADS * FEATURES, WIDTH),
            value: matrix(KEY_HEADS * FEATURES, WIDTH),
            out: matrix(WIDTH, WIDTH),
            gate: matrix(HIDDEN, WIDTH),
            up: matrix(HIDDEN, WIDTH),
            down: matrix(WIDTH, HIDDEN),
        };
        Self { embedding: matrix(VOCABULARY, WIDTH), layers: (0..LAYERS).map(layer).collect(), norm: scale() }
    }

    pub fn empty_past(&self, dtype: DType) -> Past {
        let empty = || Tensor::zeros([KEY_HEADS, 0, FEATURES]).cast(dtype);
        self.layers.iter().map(|_| (empty(), empty())).collect()
    }
}

/// The likeliest token after this one.
#[jit]
pub fn next_token(model: &Llama, token: &Tensor, past: &Past) -> (Tensor, Past) {
    let (mut x, mut present) = (model.embedding.value().index_select(0, token), Past::new());
    let rates = (Tensor::arange(FEATURES / 2).cast(DType::F32) * (-2.0 * 1e5f64.ln() / FEATURES as f64)).exp();
    let angles = rates * past[0].0.dim(1);
    let turn = [angles.cos().cast(x.dtype()), angles.sin().cast(x.dtype())];
    for (layer, past) in model.layers.iter().zip(past) {
        let (next, cache) = layer.step(&x, past, &turn);
        x = next;
        present.push(cache);
    }
    (linear(&rms_norm(&x, &model.norm), &model.embedding).argmax(-1), present)
}
