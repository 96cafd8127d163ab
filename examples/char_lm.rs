//! Trains a small transformer to continue text, in batches of ever-changing length, and samples from it.

#[path = "models/gpt.rs"]
mod gpt;

use clap::Parser;
use gpt::Gpt;
use sporecast::prelude::*;
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::ExitCode;

const BATCH: usize = 16;
const LONGEST: usize = 96;
/// The characters that sampling looks back on. Later positions occur in few batches, and are learnt less well.
const CONTEXT: i64 = 32;

/// Trains a character-level language model and samples from it.
#[derive(Parser)]
struct Options {
    /// UTF-8 text to learn from [default: the Apache License]
    file: Option<PathBuf>,
    /// Training steps
    #[arg(long, default_value_t = 600)]
    steps: usize,
}

/// Each row of `windows` is a piece of the text, in which every character is the label of the one before.
#[jit]
fn train_step(net: &Gpt, opt: &optim::Adam, windows: &Tensor) -> Result<Tensor> {
    let (tokens, labels) = (windows.slice(1, ..-1), windows.slice(1, 1..));
    let (loss, grads) = value_and_grad(net, || ops::cross_entropy(&net.call(&tokens), &labels))?;
    opt.step(&grads)?;
    Ok(loss)
}

/// The text with one more token. The largest of the logits plus Gumbel noise is a sample of their softmax.
#[jit]
fn extend(net: &Gpt, text: &Tensor, temperature: f64) -> Tensor {
    let logits = net.call(&text.slice(1, -CONTEXT..)).select(1, -1) / temperature;
    let next = (&logits - (-logits.rand_like().log()).log()).argmax(1);
    ops::concat(&[text, &next.unsqueeze(1)], 1)
}

fn run(options: Options) -> Result<(), Box<dyn std::error::Error>> {
    let text = match &options.file {
        Some(file) => std::fs::read_to_string(file).map_err(|error| format!("{}: {error}", file.display()))?,
        None => include_str!("../LICENSE-APACHE").split_whitespace().collect::<Vec<_>>().join(" "),
    };
    let text: Vec<char> = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").chars().collect();
    if text.len() < 2 {
        return Err("the text needs at least two characters".into());
    }
    let alphabet = Vec::from_iter(BTreeSet::from_iter(text.iter().copied()));
    let tokens: Vec<_> =
        text.iter().map(|character| alphabet.partition_point(|other| other < character) as i64).collect();
    let tokens = Tensor::from_vec(tokens, [text.len()]);
    println!("{} characters, {} of them different", text.len(), alphabet.len());

    set_seed(1);
    let net = Gpt::new(alphabet.len(), LONGEST, 96, 4, 2);
    let opt = optim::Adam::new(net.trainable_params(), 0.0);
    net.set_train(true);
    for step in 1..=options.steps {
        let length = (16 + step * 37 % (LONGEST - 15)).min(text.len() - 1);
        let starts = Tensor::randint(0, (text.len() - length) as i64, [BATCH, 1]);
        opt.set_learning_rate(5e-3 * (1.1 - step as f64 / options.steps as f64) * (step as f64 / 20.0).min(1.0))?;
        let loss = train_step(&net, &opt, &tokens.index_select(0, &(starts + Tensor::arange(length + 1))))?;
        if step % 50 == 0 || step == options.steps {
            println!("step {step:4}/{}: length {length:2}, loss {:.3}", options.steps, loss.item::<f32>()?);
        }
    }

    net.set_train(false);
    let sample = (0..300).fold(tokens.slice(0, ..8).unsqueeze(0), |sample, _| extend(&net, &sample, 0.7));
    let sample: String = sample.to_vec::<i64>()?.into_iter().map(|token| alphabet[token as usize]).collect();
    println!("\n{sample}\n\n{}", jit::report());
    Ok(())
}

fn main() -> ExitCode {
    run(Options::parse())
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
