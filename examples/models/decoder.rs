//! A small language model with nothing in it about ranks. Its layers are a sequence, so it can also be cut into stages.

use sporecast::nn::{Dense, Embedding, LayerNorm, SequentialCell};
use sporecast::prelude::*;

#[derive(Cell)]
struct Block {
    norm1: LayerNorm,
    query: Dense,
    key: Dense,
    value: Dense,
    out: Dense,
    norm2: LayerNorm,
    up: Dense,
    down: Dense,
    heads: usize,
}

impl Construct for Block {
    fn construct(&self, x: &Tensor) -> Tensor {
        let h = self.norm1.call(x);
        let by_head = |dense: &Dense| dense.call(&h).unflatten(2, (self.heads, x.dim(2) / self.heads)).transpose(1, 2);
        let [query, key, value] = [&self.query, &self.key, &self.value].map(by_head);
        let attended = ops::attention(&query, &key, &value, &ops::AttentionOptions::new().causal(true));
        let x = x + self.out.call(&attended.transpose(1, 2).flatten(2, 3));
        &x + self.down.call(&self.up.call(&self.norm2.call(&x)).gelu())
    }
}

/// An embedding, the blocks, a norm and the head.
pub fn decoder(vocabulary: usize, width: usize, heads: usize, blocks: usize) -> SequentialCell {
    let block = || {
        let [query, key, value, out] = [(); 4].map(|()| Dense::new(width, width).has_bias(false));
        let (up, down) = (Dense::new(width, 4 * width), Dense::new(4 * width, width));
        Block { norm1: LayerNorm::new(width), query, key, value, out, norm2: LayerNorm::new(width), up, down, heads }
    };
    let start = SequentialCell::new().append(Embedding::new(vocabulary, width).weight_init(nn::Init::Normal(1.0)));
    (0..blocks)
        .fold(start, |net, _| net.append(block()))
        .append(LayerNorm::new(width))
        .append(Dense::new(width, vocabulary))
}

pub fn loss(logits: &Tensor, next: &Tensor) -> Tensor {
    ops::cross_entropy(&logits.flatten(0, 1), &next.flatten(0, 1))
}

#[derive(Cell)]
pub struct WithLoss {
    pub net: SequentialCell,
}

impl Construct<(Tensor, Tensor)> for WithLoss {
    fn construct(&self, (ids, next): &(Tensor, Tensor)) -> Tensor {
        loss(&self.net.call(ids), next)
    }
}

/// Random tokens, each with the one to predict: three times it, within the vocabulary.
pub fn batch(step: u64, vocabulary: usize, shape: [usize; 2]) -> (Tensor, Tensor) {
    let ids = Generator::new(step).draw(|| Tensor::randint(0, vocabulary as i64, shape));
    (ids.clone(), ids * 3 % vocabulary)
}

/// The usual one for a transformer: the batch along `data`, and the heads and the hidden features along `model`.
pub fn by_hand(mesh: &distributed::Mesh) -> distributed::Strategy {
    let batch = distributed::Strategy::new(mesh).shard("input.*", 0, "data");
    batch.shard("*.query.weight", 0, "model").shard("*.up.weight", 0, "model")
}
