//! Runs a model file of any format on the tensors of a safetensors file.
//!
//! `cargo run --release --features onnx,mindspore --example run_model -- MODEL INPUTS OUTPUTS`

use clap::Parser;
use sporecast::prelude::*;
use std::path::PathBuf;
use std::process::ExitCode;

#[derive(Parser)]
struct Arguments {
    /// A `.sporecast`, `.onnx` or `.mindir` file.
    model: PathBuf,
    /// A safetensors file with a tensor for each of the graph's inputs.
    inputs: PathBuf,
    /// The safetensors file to write.
    outputs: PathBuf,
    /// The key of an encrypted model.
    #[arg(long)]
    key: Option<String>,
}

fn run(Arguments { model, inputs, outputs, key }: Arguments) -> Result<()> {
    let graph = io::load_with(model, &key.into_iter().fold(io::Options::new(), io::Options::key))?;
    io::save_tensors(graph.run_named(&io::load_checkpoint(inputs)?)?, outputs)
}

fn main() -> ExitCode {
    run(Arguments::parse()).inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
