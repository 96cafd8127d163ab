//! Opens the language model that a command line names.

#[path = "../hub.rs"]
pub mod hub;
#[path = "../../models/llama/mod.rs"]
mod llama;
#[path = "text.rs"]
mod text;

pub use llama::Llama;
pub use text::Text;

use serde_json::Value;
use sporecast::Error;
use sporecast::prelude::*;
use std::collections::BTreeSet;
use std::path::Path;

#[derive(clap::Parser)]
pub struct Source {
    /// A GGUF file, a folder, or a name on the Hugging Face Hub: Llama, Mistral, Qwen 2 or Qwen 3.
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// The folder or the name whose tokenizer to take, in place of the model's own.
    #[arg(long)]
    tokenizer: Option<String>,
    /// Converts the weights while they are read: f32, f16, bf16, q8_0, q5_1, q5_0, q4_1 or q4_0.
    #[arg(long, value_parser = dtype)]
    pub dtype: Option<DType>,
}

fn dtype(name: &str) -> Result<DType, String> {
    use DType::*;
    let known = [F32, F16, BF16, Q8_0, Q5_1, Q5_0, Q4_1, Q4_0];
    known.into_iter().find(|dtype| dtype.to_string() == name).ok_or_else(|| "there is no such type".into())
}

fn json(model: &str, name: &str) -> Result<Value> {
    let text =
        std::fs::read_to_string(hub::file(model, name)?).map_err(|cause| Error::other(format!("{name}: {cause}")))?;
    serde_json::from_str(&text).map_err(|cause| Error::other(format!("{name}: {cause}")))
}

impl Source {
    pub fn open(&self) -> Result<(Llama, Text)> {
        let (model, options) = (&self.model, self.dtype.into_iter().fold(io::Options::new(), io::Options::dtype));
        let other = self.tokenizer.as_deref().map(Text::from_hugging_face);
        if Path::new(model).is_file() || model.ends_with(".gguf") {
            let weights = io::Weights::open_with(model, &options)?;
            let text = other.unwrap_or_else(|| Text::from_gguf(&weights.metadata))?;
            return Ok((Llama::from_gguf(weights)?, text));
        }
        let config = json(model, "config.json")?;
        let path = hub::file(model, "model.safetensors").or_else(|error| {
            let index = json(model, "model.safetensors.index.json").map_err(|_| error)?;
            let shards =
                index["weight_map"].as_object().into_iter().flat_map(|map| map.values().filter_map(Value::as_str));
            BTreeSet::from_iter(shards).into_iter().try_for_each(|shard| hub::file(model, shard).map(drop))?;
            hub::file(model, "model.safetensors.index.json")
        })?;
        let text = other.unwrap_or_else(|| Text::from_hugging_face(model))?;
        Ok((Llama::from_hugging_face(&config, io::Weights::open_with(path, &options)?)?, text))
    }
}
