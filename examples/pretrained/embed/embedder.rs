//! MiniLM's sentence embeddings, from its weights or from its ONNX file.

use crate::{hub, minilm::MiniLm};
use sporecast::prelude::*;

pub const MODEL: &str = "sentence-transformers/all-MiniLM-L6-v2";
pub const ONNX_MODEL: &str = "Xenova/all-MiniLM-L6-v2";

pub fn pretrained(model: &str) -> Result<MiniLm> {
    let weights = io::Weights::open(hub::file(model, "model.safetensors")?)?
        .join(&["query.", "key.", "value."], "in_proj_")?
        .rename(&[
            ("LayerNorm.weight", "norm.gamma"),
            ("LayerNorm.bias", "norm.beta"),
            ("_embeddings.weight", "_embeddings.embedding_table"),
            ("encoder.layer.", "layers."),
            ("attention.self.", "attention."),
            ("attention.output.dense", "attention.out_proj"),
            ("attention.output.norm", "attention_norm"),
            ("output.norm", "output_norm"),
            (".dense.", "."),
        ])?
        .rename_with(|name| name.trim_start_matches("embeddings.").into())?;
    let net = MiniLm::new();
    weights.load_into(&net)?;
    Ok(net)
}

pub fn imported(model: &str) -> Result<io::GraphCell> {
    io::load(hub::file(model, "onnx/model.onnx")?)
}

/// The mean over the tokens of each sentence, scaled to length 1.
fn pooled(vectors: &Tensor, mask: &Tensor) -> Tensor {
    let sums = (vectors * mask.unsqueeze(-1)).sum(1);
    &sums * sums.square().sum_keepdim(-1).rsqrt()
}

#[jit]
pub fn embed(net: &MiniLm, tokens: &Tensor, mask: &Tensor) -> Tensor {
    pooled(&net.encode(tokens, Some(&mask.ne(0))), mask)
}

#[jit]
pub fn embed_imported(graph: &io::GraphCell, tokens: &Tensor, mask: &Tensor) -> Result<Tensor> {
    Ok(pooled(&graph.run(&[tokens, mask, &tokens.zeros_like()])?[0], mask))
}
