//! Measures a model's perplexity on a text as `llama-perplexity` does: in chunks that each start afresh, over the second half of each. Use it to see
//! what quantising costs.
//!
//! `cargo run --release --example perplexity -- TEXT --dtype q4_0`

#[expect(dead_code, reason = "it does not chat")]
mod source;

use clap::Parser;
use source::Llama;
use sporecast::Error;
use sporecast::prelude::*;

const CHUNK: usize = 512;

#[derive(Parser)]
struct Arguments {
    /// A file of text.
    text: std::path::PathBuf,
    #[command(flatten)]
    source: source::Source,
    /// The most chunks of 512 tokens.
    #[arg(long, default_value_t = usize::MAX)]
    chunks: usize,
    /// A token to start each chunk with, for a model that needs one.
    #[arg(long)]
    first_token: Option<u32>,
}

#[jit]
fn loss(model: &Llama, batch: &nn::Batch) -> Tensor {
    let (first, len) = (CHUNK / 2, CHUNK / 2 - 1);
    ops::cross_entropy(
        &model.logits(&model.features(batch).narrow(0, first, len)),
        &batch.tokens().narrow(0, first + 1, len),
    )
}

fn main() -> Result<()> {
    let Arguments { text: path, source, chunks, first_token } = Arguments::parse();
    let (model, text) = source.open()?;
    let contents =
        std::fs::read_to_string(&path).map_err(|cause| Error::other(format!("{}: {cause}", path.display())))?;
    let mut tokens = Vec::from_iter(first_token.into_iter().chain(text.encode(&contents)?));
    let (mut cache, mut losses) = (model.new_cache(CHUNK), Vec::new());
    for chunk in tokens.chunks_exact_mut(CHUNK).take(chunks) {
        chunk[0] = first_token.unwrap_or(chunk[0]);
        let sequence = cache.join();
        losses.push(cache.step(&[(sequence, chunk)], |batch| loss(&model, batch))?.item::<f32>()?);
        cache.leave(sequence);
    }
    if losses.is_empty() {
        return Err(Error::other(format!("the text has {} tokens, and a chunk needs {CHUNK}", tokens.len())));
    }
    println!(
        "perplexity: {:.4} over {} chunks",
        (losses.iter().sum::<f32>() / losses.len() as f32).exp(),
        losses.len()
    );
    Ok(())
}
