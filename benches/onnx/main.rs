//! Times ONNX files: `cargo bench --bench onnx -F onnx -- FILE...`. `compare.py` runs it beside ONNX Runtime. With `--profile` it
//! prints the time of each kernel instead.
//!
//! A file gets the tensors of the `inputs.safetensors` beside it. Without that it is a text encoder, and gets the lengths of
//! `minilm_infer`.

#[path = "../workloads/timing.rs"]
mod timing;

use sporecast::prelude::*;
use std::path::Path;
use std::time::Duration;

/// The inputs of each call of one unit.
fn calls(graph: &io::GraphCell, file: &Path) -> Result<Vec<Vec<Tensor>>> {
    let saved = file.with_file_name("inputs.safetensors");
    if saved.exists() {
        let tensors = io::load_checkpoint(saved)?;
        return Ok(vec![graph.inputs().iter().map(|input| tensors[&input.name].clone()).collect()]);
    }
    let tokens = [8, 13, 21, 34, 55, 89, 128].map(|length| Tensor::randint(1000, 20000, [1, length]));
    Ok(tokens.iter().map(|tokens| vec![tokens.clone(), tokens.ones_like(), tokens.zeros_like()]).collect())
}

fn main() -> Result<()> {
    let (options, files): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|argument| argument.starts_with("--"));
    for file in files {
        let graph = io::load(&file)?;
        let calls = calls(&graph, file.as_ref())?;
        let run = |inputs: &Vec<Tensor>| graph.run(inputs)?[0].check();
        let unit = || calls.iter().try_for_each(run).unwrap_or_else(|error| panic!("{file}: {error}"));
        if options.iter().any(|option| option == "--profile") {
            let repeat = || timing::repeat(Duration::from_millis(500), unit).len();
            repeat();
            let (units, profile) = jit::profile(repeat);
            println!("{profile}, for {units} units\n{}", jit::report());
        } else {
            timing::measure("onnx_infer", "sporecast", unit);
        }
    }
    Ok(())
}
