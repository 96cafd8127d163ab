//! Continues a text with distilgpt2, a token at a time.
//!
//! `cargo run --release --example generate -- "The compiler reads the graph and"`

mod gpt2;
#[path = "../hub.rs"]
mod hub;

use clap::Parser;
use sporecast::Error;
use sporecast::prelude::*;
use std::io::Write;
use std::time::Instant;

const END_OF_TEXT: u32 = 50256;

#[derive(Parser)]
struct Arguments {
    #[arg(default_value = "The compiler reads the graph and")]
    prompt: String,
    /// A name on the Hugging Face Hub, or a folder.
    #[arg(long, default_value = gpt2::MODEL)]
    model: String,
    /// The most tokens to add. The model sees 1,024 in all.
    #[arg(long, default_value_t = 100)]
    tokens: usize,
    /// At 0 the likeliest token is always taken.
    #[arg(long, default_value_t = 0.0)]
    temperature: f64,
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

fn main() -> Result<()> {
    let Arguments { prompt, model, tokens, temperature, seed } = Arguments::parse();
    let tokenizer = tokenizers::Tokenizer::from_file(hub::file(&model, "tokenizer.json")?).map_err(Error::other)?;
    let encoding = tokenizer.encode(&*prompt, false).map_err(Error::other)?;
    let given = if encoding.is_empty() { &[END_OF_TEXT] } else { encoding.get_ids() };
    if given.len() >= gpt2::LONGEST {
        return Err(Error::other(format!(
            "the prompt has {} tokens, and must have fewer than {}",
            given.len(),
            gpt2::LONGEST
        )));
    }
    let net = gpt2::Gpt2::pretrained(&model)?;
    set_seed(seed);

    print!("{prompt}");
    let (mut next, mut caches) = (Tensor::from_slice(given, [1, given.len()]).cast(DType::I64), net.new_caches());
    let (mut text, mut count, mut first, start) = (tokenizer.decode_stream(true), 0, None, Instant::now());
    while count < tokens.min(gpt2::LONGEST - given.len()) {
        let logits;
        (logits, caches) = gpt2::step(&net, &next, &caches);
        next = if temperature > 0.0 {
            (logits / temperature).softmax(-1).multinomial(1, true)
        } else {
            logits.argmax(-1).unsqueeze(0)
        };
        let token = next.item::<i64>()? as u32;
        count += 1;
        // The first step also reads the weights and compiles.
        first.get_or_insert_with(|| start.elapsed());
        if token == END_OF_TEXT {
            break;
        }
        print!("{}", text.step(token).map_err(Error::other)?.unwrap_or_default());
        std::io::stdout().flush().map_err(Error::other)?;
    }
    let (first, traces) =
        (first.unwrap_or_default(), jit::report().function("step").map_or(0, |function| function.traces));
    let rate = count.saturating_sub(1) as f64 / (start.elapsed() - first).as_secs_f64();
    println!("\n\n{count} tokens: the first after {first:.2?}, then {rate:.1} a second; traces: {traces}");
    Ok(())
}
