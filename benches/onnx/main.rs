//! Times a text encoder from an ONNX file on the lengths of `minilm_infer`: `cargo bench --bench onnx -F onnx -- FILE`.
//! `compare.py` runs it beside ONNX Runtime. With `--profile` it prints the time of each kernel instead.

#[path = "../workloads/timing.rs"]
mod timing;

use sporecast::prelude::*;
use std::time::Duration;

fn main() -> Result<()> {
    let (options, files): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|argument| argument.starts_with("--"));
    for file in files {
        let graph = io::load(&file)?;
        let inputs = [8, 13, 21, 34, 55, 89, 128].map(|length| {
            let tokens = Tensor::randint(1000, 20000, [1, length]);
            vec![tokens.clone(), tokens.ones_like(), tokens.zeros_like()]
        });
        let run = |inputs: &Vec<Tensor>| graph.run(inputs)?[0].check();
        let unit = || inputs.iter().try_for_each(run).unwrap_or_else(|error| panic!("{file}: {error}"));
        if options.iter().any(|option| option == "--profile") {
            let repeat = || timing::repeat(Duration::from_millis(500), unit).len();
            repeat();
            let (units, profile) = jit::profile(repeat);
            println!("{profile}, for {units} units");
        } else {
            timing::measure("onnx_infer", "sporecast", unit);
        }
    }
    Ok(())
}
