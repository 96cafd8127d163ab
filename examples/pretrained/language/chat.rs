//! Chats with a Llama-family model, a line of input at a time, and prints each reply as it comes.
//!
//! `cargo run --release --example chat -- --dtype q8_0`, or `--model FILE.gguf`

mod source;

use clap::Parser;
use sporecast::Error;
use sporecast::prelude::*;
use std::io::Write;
use std::time::Instant;

#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    source: source::Source,
    /// The most tokens in a reply.
    #[arg(long, default_value_t = 512)]
    tokens: usize,
    /// At 0 the likeliest token is always taken.
    #[arg(long, default_value_t = 0.3)]
    temperature: f64,
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

fn main() -> Result<()> {
    let Arguments { source, tokens, temperature, seed } = Arguments::parse();
    let (model, text) = source.open()?;
    let mut sampler = llm::Sampler::new().temperature(temperature).top_p(0.9).seed(seed);
    let mut cache = model.new_cache(model.config.context.min(32_768));
    let (sequence, mut turns, mut history) = (cache.join(), Vec::new(), Vec::new());
    eprint!("> ");
    for line in std::io::stdin().lines() {
        turns.push(line.map_err(Error::other)?);
        // The cache keeps what the conversation so far has in common with the new prompt.
        let prompt = text.prompt(&turns)?;
        let common = history.iter().zip(&prompt).take_while(|(old, new)| old == new).count();
        cache.truncate(sequence, common.min(prompt.len().saturating_sub(1)));
        history = prompt;

        let (mut reply, mut pieces, mut times) =
            (String::new(), text.tokenizer.decode_stream(true), vec![Instant::now()]);
        while times.len() <= tokens {
            // A long prompt takes less memory in parts.
            let mut parts = history[cache.len(sequence).unwrap_or(0)..].chunks(128);
            let step = |_, part| cache.step(&[(sequence, part)], |batch| model.call(batch));
            let token = sampler.sample(&parts.try_fold(Tensor::zeros([0]), step)?, &history)?;
            times.push(Instant::now());
            if text.stop_tokens.contains(&token) {
                break;
            }
            history.push(token);
            let piece = pieces.step(token).map_err(Error::other)?.unwrap_or_default();
            print!("{piece}");
            std::io::stdout().flush().map_err(Error::other)?;
            reply += &piece;
        }
        println!();
        if let [start, first, .., last] = times[..] {
            let rate = (times.len() - 2) as f64 / (last - first).as_secs_f64();
            eprintln!("[the first token after {:.2?}, then {rate:.0} a second]", first - start);
        }
        eprint!("> ");
        turns.push(reply);
    }
    Ok(())
}
