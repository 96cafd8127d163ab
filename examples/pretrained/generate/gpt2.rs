//! GPT-2 at its smallest width, as distilgpt2 and gpt2 have it.

use crate::hub;
use sporecast::prelude::*;

pub const MODEL: &str = "distilbert/distilgpt2";
pub const LONGEST: usize = 1024;
const WIDTH: usize = 768;

#[derive(Cell)]
pub struct Gpt2 {
    wte: nn::Embedding,
    wpe: nn::Embedding,
    h: Vec<nn::TransformerEncoderLayer>,
    ln_f: nn::LayerNorm,
}

impl Gpt2 {
    pub fn pretrained(model: &str) -> Result<Self> {
        let weights = io::Weights::open(hub::file(model, "model.safetensors")?)?
            .transpose(|name| name.contains(".c_") && name.ends_with("weight"))
            .rename(&[
                ("transformer.", ""),
                ("attn.c_attn.", "self_attn.in_proj_"),
                ("attn.c_proj", "self_attn.out_proj"),
                ("mlp.c_fc", "dense1"),
                ("mlp.c_proj", "dense2"),
            ])?
            .rename_with(|name| match name {
                "wte.weight" | "wpe.weight" => name.replace("weight", "embedding_table"),
                _ if name.contains("ln_") => {
                    name.replace(".ln_", ".norm").replace("weight", "gamma").replace("bias", "beta")
                }
                _ => name.into(),
            })?;
        let layer = |_| {
            let layer = nn::TransformerEncoderLayer::new(WIDTH, 12, 4 * WIDTH).activation(Tensor::gelu);
            layer.dropout(0.0).norm_first(true).layer_norm_eps(1e-5).causal(true)
        };
        let net = Self {
            wte: nn::Embedding::new(50257, WIDTH),
            wpe: nn::Embedding::new(LONGEST, WIDTH),
            h: weights.tensors.keys().filter(|name| name.ends_with("dense1.weight")).map(layer).collect(),
            ln_f: nn::LayerNorm::new(WIDTH).epsilon(1e-5),
        };
        weights.load_into(&net)?;
        Ok(net)
    }

    pub fn new_caches(&self) -> Vec<nn::KvCache> {
        self.h.iter().map(|layer| layer.self_attn.new_cache(1)).collect()
    }
}

/// The logits of what follows the tokens `[1, length]`, and the caches with those tokens added.
#[jit]
pub fn step(net: &Gpt2, tokens: &Tensor, caches: &[nn::KvCache]) -> (Tensor, Vec<nn::KvCache>) {
    let mut x = net.wte.call(tokens) + net.wpe.call(&(Tensor::arange(tokens.dim(1)) + caches[0].len()));
    let through = |(layer, cache): (&nn::TransformerEncoderLayer, _)| {
        let longer;
        (x, longer) = layer.encode_cached(&x, cache);
        longer
    };
    let caches = net.h.iter().zip(caches).map(through).collect();
    (net.ln_f.call(&x.select(1, -1)).matmul(&net.wte.embedding_table.value().t()), caches)
}
