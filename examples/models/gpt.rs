//! A decoder-only transformer, from tokens `[batch, length]` to the logits of each next token.

use sporecast::prelude::*;

#[derive(Cell)]
struct Block {
    ln1: nn::LayerNorm,
    attention: nn::MultiheadAttention,
    ln2: nn::LayerNorm,
    up: nn::Dense,
    down: nn::Dense,
}

impl Construct for Block {
    fn construct(&self, x: &Tensor) -> Tensor {
        let x = x + self.attention.call(&self.ln1.call(x));
        &x + self.down.call(&self.up.call(&self.ln2.call(&x)).gelu())
    }
}

#[jit]
pub struct Gpt {
    token: nn::Embedding,
    place: nn::Embedding,
    blocks: Vec<Block>,
    ln: nn::LayerNorm,
    head: nn::Dense,
}

impl Gpt {
    pub fn new(vocabulary: usize, longest: usize, width: usize, heads: usize, layers: usize) -> Self {
        let norm = || nn::LayerNorm::new(width).epsilon(1e-5);
        let block = |_| Block {
            ln1: norm(),
            attention: nn::MultiheadAttention::new(width, heads).causal(true),
            ln2: norm(),
            up: nn::Dense::new(width, 4 * width),
            down: nn::Dense::new(4 * width, width),
        };
        Self {
            token: nn::Embedding::new(vocabulary, width),
            place: nn::Embedding::new(longest, width),
            blocks: (0..layers).map(block).collect(),
            ln: norm(),
            head: nn::Dense::new(width, vocabulary),
        }
    }
}

impl Construct for Gpt {
    fn construct(&self, tokens: &Tensor) -> Tensor {
        let x = self.token.call(tokens) + self.place.call(&Tensor::arange(tokens.dim(1)));
        self.head.call(&self.ln.call(&self.blocks.iter().fold(x, |x, block| block.call(&x))))
    }
}
