//! How alike sentences are, by the cosines of MiniLM's embeddings.
//!
//! `cargo run --release --example embed -- "A fox." "A wolf." "A spreadsheet."`

mod embedder;
#[path = "../hub.rs"]
mod hub;
#[path = "../../models/minilm.rs"]
mod minilm;

use clap::Parser;
use sporecast::Error;
use sporecast::prelude::*;
use std::time::Instant;
use tokenizers::{Encoding, Tokenizer};

#[derive(Parser)]
struct Arguments {
    #[arg(default_values = ["Spores travel a long way on the wind.", "A breeze carries fungi far.", "The invoice is overdue."])]
    sentences: Vec<String>,
    /// A name on the Hugging Face Hub, or a folder.
    #[arg(long)]
    model: Option<String>,
    /// Imports `onnx/model.onnx` in the place of the weights.
    #[arg(long)]
    onnx: bool,
    /// Also times so many more calls.
    #[arg(long, default_value_t = 0)]
    time: usize,
}

fn main() -> Result<()> {
    let Arguments { sentences, model, onnx, time } = Arguments::parse();
    let model = model.as_deref().unwrap_or(if onnx { embedder::ONNX_MODEL } else { embedder::MODEL });
    let mut tokenizer = Tokenizer::from_file(hub::file(model, "tokenizer.json")?).map_err(Error::other)?;
    let encodings =
        tokenizer.with_padding(Some(Default::default())).encode_batch(sentences.clone(), true).map_err(Error::other)?;
    let batch = |part: fn(&Encoding) -> &[u32]| {
        Tensor::from_vec(
            encodings.iter().flat_map(part).copied().map(i64::from).collect(),
            [encodings.len(), encodings[0].len()],
        )
    };
    let (tokens, mask) = (&batch(Encoding::get_ids), &batch(Encoding::get_attention_mask));
    let embed: Box<dyn Fn() -> Tensor> = if onnx {
        let graph = embedder::imported(model)?;
        Box::new(move || embedder::embed_imported(&graph, tokens, mask).into())
    } else {
        let net = embedder::pretrained(model)?;
        Box::new(move || embedder::embed(&net, tokens, mask))
    };

    let embeddings = embed();
    for (sentence, cosines) in
        sentences.iter().zip(embeddings.matmul(&embeddings.t()).to_vec::<f32>()?.chunks(sentences.len()))
    {
        println!("{} {sentence}", String::from_iter(cosines.iter().map(|cosine| format!("{cosine:6.3} "))));
    }
    let timed = |start: Instant| embed().check().map(|()| start.elapsed());
    let mut times = (0..time).map(|_| timed(Instant::now())).collect::<Result<Vec<_>>>()?;
    times.sort();
    if let Some(median) = times.get(time / 2) {
        println!("a call on {} tokens takes {median:.2?}", tokens.shape());
    }
    Ok(())
}
