//! MiniLM-L6, a BERT encoder, from tokens `[batch, length]` to a vector for each.

use sporecast::prelude::*;

const WIDTH: usize = 384;

#[derive(Cell)]
struct Layer {
    attention: nn::MultiheadAttention,
    attention_norm: nn::LayerNorm,
    intermediate: nn::Dense,
    output: nn::Dense,
    output_norm: nn::LayerNorm,
}

impl Layer {
    fn encode(&self, x: &Tensor, mask: Option<&Tensor>) -> Tensor {
        let x = self.attention_norm.call(&(self.attention.attend(x, x, x, mask) + x));
        self.output_norm.call(&(self.output.call(&self.intermediate.call(&x).gelu_erf()) + &x))
    }
}

#[jit]
pub struct MiniLm {
    word_embeddings: nn::Embedding,
    position_embeddings: nn::Embedding,
    token_type_embeddings: nn::Embedding,
    norm: nn::LayerNorm,
    layers: Vec<Layer>,
}

impl MiniLm {
    pub fn new() -> Self {
        let norm = || nn::LayerNorm::new(WIDTH).epsilon(1e-12);
        let layer = |_| Layer {
            attention: nn::MultiheadAttention::new(WIDTH, 12),
            attention_norm: norm(),
            intermediate: nn::Dense::new(WIDTH, 4 * WIDTH),
            output: nn::Dense::new(4 * WIDTH, WIDTH),
            output_norm: norm(),
        };
        Self {
            word_embeddings: nn::Embedding::new(30522, WIDTH),
            position_embeddings: nn::Embedding::new(512, WIDTH),
            token_type_embeddings: nn::Embedding::new(2, WIDTH),
            norm: norm(),
            layers: (0..6).map(layer).collect(),
        }
    }

    /// The mask is true for the tokens that are not padding.
    pub fn encode(&self, tokens: &Tensor, mask: Option<&Tensor>) -> Tensor {
        let mask = mask.map(|mask| mask.unsqueeze(1).unsqueeze(1));
        let words = self.word_embeddings.call(tokens) + self.token_type_embeddings.call(&tokens.zeros_like());
        let x = self.norm.call(&(words + self.position_embeddings.call(&Tensor::arange(tokens.dim(1)))));
        self.layers.iter().fold(x, |x, layer| layer.encode(&x, mask.as_ref()))
    }
}

impl Construct for MiniLm {
    fn construct(&self, tokens: &Tensor) -> Tensor {
        self.encode(tokens, None)
    }
}
