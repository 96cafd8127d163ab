//! Makes the model that a GGUF file or Hugging Face's files describe. Whatever it would compute wrongly is refused.

use super::{Config, Llama};
use serde_json::Value;
use sporecast::Error;
use sporecast::prelude::*;

/// Each part of a name in a GGUF file, and what it is here.
pub const GGUF_NAMES: [(&str, &str); 16] = [
    ("token_embd.weight", "embed_tokens.embedding_table"),
    ("output_norm.weight", "norm.gamma"),
    ("blk.", "layers."),
    ("attn_norm.weight", "input_layernorm.gamma"),
    ("attn_q_norm.weight", "self_attn.q_norm.gamma"),
    ("attn_k_norm.weight", "self_attn.k_norm.gamma"),
    ("attn_q.", "self_attn.q_proj."),
    ("attn_k.", "self_attn.k_proj."),
    ("attn_v.", "self_attn.v_proj."),
    ("attn_output.", "self_attn.o_proj."),
    ("ffn_norm.weight", "post_attention_layernorm.gamma"),
    ("ffn_gate.", "gate_proj."),
    ("ffn_up.", "up_proj."),
    ("ffn_down.", "down_proj."),
    ("output.", "lm_head."),
    ("rope_freqs.weight", "layers.0.self_attn.rotary_divisors"),
];

fn unsupported(what: impl std::fmt::Display) -> Error {
    Error::other(format!("{what}, which this model does not support"))
}

fn missing(name: &str) -> Error {
    Error::other(format!("the model's configuration has no number `{name}`"))
}

impl Llama {
    pub fn from_gguf(weights: io::Weights) -> Result<Self> {
        let family = weights.metadata.get("general.architecture").and_then(io::Metadata::as_str).unwrap_or("unnamed");
        if !["llama", "qwen2", "qwen3"].contains(&family) {
            return Err(unsupported(format_args!("the file's architecture is {family}")));
        }
        let value = |name: &str| weights.metadata.get(&format!("{family}.{name}"));
        let number = |name| value(name).and_then(io::Metadata::as_f64).ok_or_else(|| missing(name));
        let size = |name| value(name).and_then(io::Metadata::as_usize).ok_or_else(|| missing(name));
        let (width, heads, context) =
            (size("embedding_length")?, size("attention.head_count")?, size("context_length")?);
        let features = size("attention.key_length").unwrap_or(width / heads.max(1));
        let factor = number("rope.scaling.factor").or(number("rope.scale_linear")).ok().filter(|&factor| factor != 0.0);
        let scaling = match value("rope.scaling.type").and_then(io::Metadata::as_str).unwrap_or("linear") {
            "none" => None,
            "linear" => factor.map(|factor| nn::RotaryScaling::Linear { factor }),
            "yarn" => factor.map(|factor| {
                nn::RotaryScaling::yarn(factor, size("rope.scaling.original_context_length").unwrap_or(context))
            }),
            other => return Err(unsupported(format_args!("its rotary scaling is {other}"))),
        };
        let is_tuned =
            |name: &&String| name.contains(".rope.scaling.yarn_") || name.ends_with(".rope.scaling.attn_factor");
        if let Some(name) = weights.metadata.keys().find(is_tuned) {
            return Err(unsupported(format_args!("it sets `{name}`")));
        }
        if size("rope.dimension_count").is_ok_and(|turned| turned != features) {
            return Err(unsupported("it turns only some features of a head"));
        }
        let config = Config {
            vocabulary: weights.tensors.get("token_embd.weight").map_or(1, |table| table.dim(0).get()),
            width,
            hidden: size("feed_forward_length")?,
            heads,
            key_heads: size("attention.head_count_kv").unwrap_or(heads),
            features,
            epsilon: number("attention.layer_norm_rms_epsilon")?,
            rotary: nn::Rotary::new()
                .base(number("rope.freq_base").unwrap_or(1e4))
                .interleaved(family == "llama")
                .scaling(scaling),
            windows: vec![
                size("attention.sliding_window").ok().filter(|&window| window > 0);
                size("block_count")?.min(weights.tensors.len())
            ],
            context,
        };
        Self::load(config, weights.rename(&GGUF_NAMES)?)
    }

    /// `config` is what `config.json` holds.
    pub fn from_hugging_face(config: &Value, mut weights: io::Weights) -> Result<Self> {
        let (family, activation) = (config["model_type"].as_str().unwrap_or("unnamed"), &config["hidden_act"]);
        if !["llama", "mistral", "qwen2", "qwen3"].contains(&family) || activation != "silu" {
            return Err(unsupported(format_args!("the model's type is {family} and its activation {activation}")));
        }
        let size = |name| config[name].as_u64().map(|size| size as usize).ok_or_else(|| missing(name));
        let (width, heads, context) =
            (size("hidden_size")?, size("num_attention_heads")?, size("max_position_embeddings")?);
        let is_windowed = |layer: usize| match config["layer_types"][layer].as_str() {
            Some(kind) => kind == "sliding_attention",
            None => {
                family == "mistral"
                    || config["use_sliding_window"] == true && layer >= size("max_window_layers").unwrap_or(28)
            }
        };
        let layers = 0..size("num_hidden_layers")?.min(weights.tensors.len());
        let sizes = Config {
            vocabulary: size("vocab_size")?,
            width,
            hidden: size("intermediate_size")?,
            heads,
            key_heads: size("num_key_value_heads").unwrap_or(heads),
            features: size("head_dim").unwrap_or(width / heads.max(1)),
            epsilon: config["rms_norm_eps"].as_f64().unwrap_or(1e-6),
            rotary: rotary(config, context)?,
            windows: layers.map(|layer| size("sliding_window").ok().filter(|_| is_windowed(layer))).collect(),
            context,
        };
        let is_tied = config["tie_word_embeddings"] == true;
        weights.tensors.retain(|name, _| !(name.ends_with("inv_freq") || is_tied && name == "lm_head.weight"));
        if !is_tied && !weights.tensors.contains_key("lm_head.weight") {
            return Err(Error::other("the weights have no `lm_head.weight`, and the embeddings are not tied to it"));
        }
        let names =
            [("model.", ""), ("mlp.", ""), ("norm.weight", "norm.gamma"), ("tokens.weight", "tokens.embedding_table")];
        Self::load(sizes, weights.rename(&names)?)
    }

    /// The weights say which optional parts it has, and keep their types.
    fn load(config: Config, weights: io::Weights) -> Result<Self> {
        let Config { vocabulary, width, features, epsilon, .. } = config;
        let (mut model, has) = (Self::new(config), |name: &str| weights.tensors.contains_key(name));
        model.lm_head = has("lm_head.weight").then(|| nn::Dense::new(width, vocabulary).has_bias(false));
        let divisors =
            has("layers.0.self_attn.rotary_divisors").then(|| Parameter::frozen(Tensor::ones([features / 2])));
        for layer in &mut model.layers {
            let norm = || has("layers.0.self_attn.q_norm.gamma").then(|| nn::RMSNorm::new(features).epsilon(epsilon));
            let attention = &mut layer.self_attn;
            *attention = attention.clone().has_bias(has("layers.0.self_attn.q_proj.bias"));
            attention.o_proj = attention.o_proj.clone().has_bias(has("layers.0.self_attn.o_proj.bias"));
            (attention.q_norm, attention.k_norm, attention.rotary_divisors) = (norm(), norm(), divisors.clone());
        }
        match weights.load_as_stored(&model)?.unused.first() {
            Some(name) => Err(unsupported(format_args!("the weights have `{name}`"))),
            None => Ok(model),
        }
    }
}

/// Transformers 5 has `rope_parameters`, and earlier ones `rope_scaling` beside `rope_theta`.
fn rotary(config: &Value, context: usize) -> Result<nn::Rotary> {
    let rope = if config["rope_scaling"].is_object() { &config["rope_scaling"] } else { &config["rope_parameters"] };
    let number = |name| rope[name].as_f64().or(config[name].as_f64()).ok_or_else(|| missing(name));
    if number("partial_rotary_factor").is_ok_and(|share| share != 1.0)
        || number("mscale").is_ok()
        || rope["truncate"] == false
    {
        return Err(unsupported(format_args!("its rotary settings are {rope}")));
    }
    let original_length = number("original_max_position_embeddings").map_or(context, |length| length as usize);
    let scaling = match rope["rope_type"].as_str().or(rope["type"].as_str()).unwrap_or("default") {
        "default" => None,
        "linear" => Some(nn::RotaryScaling::Linear { factor: number("factor")? }),
        "llama3" => Some(nn::RotaryScaling::Llama3 {
            factor: number("factor")?,
            original_length,
            low_freq_factor: number("low_freq_factor")?,
            high_freq_factor: number("high_freq_factor")?,
        }),
        "yarn" => Some(nn::RotaryScaling::Yarn {
            factor: number("factor")?,
            original_length,
            beta_slow: number("beta_slow").unwrap_or(1.0),
            beta_fast: number("beta_fast").unwrap_or(32.0),
            attention_factor: number("attention_factor").unwrap_or(0.1 * number("factor")?.max(1.0).ln() + 1.0),
        }),
        other => return Err(unsupported(format_args!("its rotary scaling is {other}"))),
    };
    Ok(nn::Rotary::new().base(number("rope_theta").unwrap_or(1e4)).scaling(scaling))
}
