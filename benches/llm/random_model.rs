//! Writes a model with the sizes of Llama 3.2 1B and random weights, as `bf16.gguf`, `q8_0.gguf` and `q4_0.gguf`. llama.cpp reads them, and
//! `llama-quantize bf16.gguf q4_k_m.gguf q4_k_m` makes the fourth.

use crate::llama::{Config, GGUF_NAMES, Llama};
use crate::llm::path;
use sporecast::prelude::*;

pub fn write() -> Result<()> {
    let (vocabulary, width, hidden, heads, key_heads, layers, context) = (128_256, 2048, 8192, 32, 8, 16, 8192);
    let (features, epsilon, rotary, windows) = (width / heads, 1e-5, nn::Rotary::new(), vec![None; layers]);
    let model =
        Llama::new(Config { vocabulary, width, hidden, heads, key_heads, features, epsilon, rotary, windows, context });
    model.cast(DType::BF16)?;
    let mut weights = io::Weights::of(&model).rename_with(|name| {
        let renamed = |name: String, (theirs, ours): &(&str, &str)| name.replace(ours, theirs);
        if name == "norm.gamma" {
            GGUF_NAMES[1].0.into()
        } else {
            GGUF_NAMES.iter().filter(|names| names.1 != "norm.gamma").fold(name.into(), renamed)
        }
    })?;
    let sizes = [
        ("vocab_size", vocabulary),
        ("embedding_length", width),
        ("feed_forward_length", hidden),
        ("attention.head_count", heads),
        ("attention.head_count_kv", key_heads),
        ("block_count", layers),
        ("context_length", context),
    ];
    weights.metadata.extend(sizes.map(|(name, size)| (format!("llama.{name}"), (size as u32).into())));
    weights.metadata.extend([
        ("general.architecture".into(), "llama".into()),
        ("tokenizer.ggml.model".into(), "no_vocab".into()),
        ("llama.attention.layer_norm_rms_epsilon".into(), (epsilon as f32).into()),
    ]);
    let save = |dtype: DType| weights.save_with(path(&dtype.to_string())?, &io::Options::new().dtype(dtype));
    [DType::BF16, DType::Q8_0, DType::Q4_0].into_iter().try_for_each(save)
}
