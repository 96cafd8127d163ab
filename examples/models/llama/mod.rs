//! Llama, Mistral, Qwen 2 and Qwen 3, from a [`nn::Batch`] of tokens to the logits of each sequence's next one.

mod files;

#[allow(unused_imports, reason = "only what writes a GGUF file needs it")]
pub use files::GGUF_NAMES;

use sporecast::prelude::*;

#[derive(Clone, Debug)]
pub struct Config {
    pub vocabulary: usize,
    pub width: usize,
    pub hidden: usize,
    pub heads: usize,
    pub key_heads: usize,
    /// Those of a head.
    pub features: usize,
    pub epsilon: f64,
    pub rotary: nn::Rotary,
    /// One for each layer.
    pub windows: Vec<Option<usize>>,
    /// The longest sequence that it was trained on.
    #[allow(dead_code, reason = "not every program asks")]
    pub context: usize,
}

#[derive(Cell)]
pub struct Layer {
    input_layernorm: nn::RMSNorm,
    pub self_attn: nn::GroupedQueryAttention,
    post_attention_layernorm: nn::RMSNorm,
    gate_proj: nn::Dense,
    up_proj: nn::Dense,
    down_proj: nn::Dense,
}

impl Construct<(Tensor, nn::AttentionContext)> for Layer {
    fn construct(&self, (x, context): &(Tensor, nn::AttentionContext)) -> Tensor {
        // Processors multiply two `bf16` fastest. The sum of the layers stays `f32`.
        let dtype = if self.up_proj.weight.value().dtype() == DType::BF16 { DType::BF16 } else { DType::F32 };
        let x = x + self.self_attn.call(&(self.input_layernorm.call(x).cast(dtype), context.clone()));
        let normed = self.post_attention_layernorm.call(&x).cast(dtype);
        x + self.down_proj.call(&(self.gate_proj.call(&normed).silu() * self.up_proj.call(&normed)))
    }
}

#[jit]
pub struct Llama {
    embed_tokens: nn::Embedding,
    pub layers: Vec<Layer>,
    norm: nn::RMSNorm,
    /// Without one, the embeddings serve.
    lm_head: Option<nn::Dense>,
    #[cell(skip)]
    pub config: Config,
}

impl Llama {
    /// With random weights, which are drawn only if they are used.
    pub fn new(config: Config) -> Self {
        let Config { vocabulary, width, hidden, heads, key_heads, features, epsilon, rotary, .. } = config;
        let (norm, dense) = (
            || nn::RMSNorm::new(width).epsilon(epsilon),
            |inputs, outputs| nn::Dense::new(inputs, outputs).has_bias(false),
        );
        let layer = |&window: &Option<usize>| Layer {
            input_layernorm: norm(),
            self_attn: nn::GroupedQueryAttention::new(width, heads, key_heads, features).rotary(rotary).window(window),
            post_attention_layernorm: norm(),
            gate_proj: dense(width, hidden),
            up_proj: dense(width, hidden),
            down_proj: dense(hidden, width),
        };
        let (embed_tokens, layers) =
            (nn::Embedding::new(vocabulary, width), config.windows.iter().map(layer).collect());
        Self { embed_tokens, layers, norm: norm(), lm_head: None, config }
    }

    /// An empty cache of `f16`s, with room for so many positions.
    pub fn new_cache(&self, positions: usize) -> nn::PagedCache {
        nn::PagedCache::new(self.layers.len(), self.config.key_heads, self.config.features, positions).dtype(DType::F16)
    }

    /// The `f32` features of every token, whatever type the weights have.
    pub fn features(&self, batch: &nn::Batch) -> Tensor {
        let embedded = self.embed_tokens.call(batch.tokens()).cast(DType::F32);
        (0..).zip(&self.layers).fold(embedded, |x, (index, layer)| layer.call(&(x, batch.layer(index))))
    }

    pub fn logits(&self, features: &Tensor) -> Tensor {
        let x = self.norm.call(features);
        self.lm_head
            .as_ref()
            .map_or_else(|| x.matmul(&self.embed_tokens.embedding_table.value().t()), |head| head.call(&x))
    }
}

impl Construct<nn::Batch> for Llama {
    fn construct(&self, batch: &nn::Batch) -> Tensor {
        self.logits(&batch.last_positions(&self.features(batch)))
    }
}
