//! Times whole workloads, written as a user would write them: `cargo bench --bench workloads -- [NAME...]`.
//!
//! Each prints one line of JSON, with the time of its first unit of work in a new process, compiling included, and
//! the median over two seconds after that. With `--profile` it prints the time of each kernel instead.

#[path = "../../examples/models/gpt.rs"]
mod gpt;
#[path = "../../examples/models/lenet.rs"]
mod lenet;
#[path = "../../examples/models/minilm.rs"]
mod minilm;
#[path = "../../examples/models/resnet.rs"]
mod resnet;
mod timing;
mod units;

use std::error::Error;
use std::process::Command;
use std::time::Duration;
use units::{Unit, WORKLOADS};

fn run(name: &str, unit: &Unit, profile: bool) {
    let unit = || unit().unwrap_or_else(|error| panic!("{name}: {error}"));
    if !profile {
        return timing::measure(name, "sporecast", unit);
    }
    let repeat = || timing::repeat(Duration::from_millis(500), unit).len();
    repeat();
    let (units, profile) = sporecast::jit::profile(repeat);
    println!("{profile}, for {units} units of {name}");
}

fn main() -> Result<(), Box<dyn Error>> {
    let known = WORKLOADS.map(|(name, _)| name.to_owned());
    let (options, asked): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|argument| argument.starts_with("--"));
    if let [name] = &asked[..] {
        let workload = WORKLOADS.iter().find(|(own, _)| own == name);
        let (_, prepare) =
            workload.ok_or_else(|| format!("there is no workload {name}; choose from {}", known.join(", ")))?;
        sporecast::set_seed(0);
        run(name, &prepare(), options.iter().any(|option| option == "--profile"));
        return Ok(());
    }
    for name in if asked.is_empty() { &known[..] } else { &asked } {
        if !Command::new(std::env::current_exe()?).arg(name).args(&options).status()?.success() {
            return Err(format!("{name} failed").into());
        }
    }
    Ok(())
}
