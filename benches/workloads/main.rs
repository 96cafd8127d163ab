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
mod units;

use std::error::Error;
use std::process::Command;
use std::time::{Duration, Instant};
use units::{Unit, WORKLOADS};

fn measure(name: &str, unit: Unit, profile: bool) -> sporecast::Result<()> {
    let time = || {
        let start = Instant::now();
        unit().map(|()| start.elapsed().as_secs_f64() * 1e6)
    };
    let first = time()?;
    time()?;
    let repeat = |span: Duration| -> sporecast::Result<Vec<f64>> {
        let (mut times, deadline) = (Vec::new(), Instant::now() + span);
        while times.len() < 3 || Instant::now() < deadline {
            times.push(time()?);
        }
        Ok(times)
    };
    if profile {
        repeat(Duration::from_millis(500))?;
        let (times, profile) = sporecast::jit::profile(|| repeat(Duration::from_millis(500)));
        println!("{profile}, for {} units of {name}", times?.len());
        return Ok(());
    }
    let mut times = repeat(Duration::from_secs(2))?;
    times.sort_by(f64::total_cmp);
    let median = times[times.len() / 2];
    println!(r#"{{"workload": "{name}", "peer": "sporecast", "first_us": {first:.0}, "median_us": {median:.2}}}"#);
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let known = WORKLOADS.map(|(name, _)| name.to_owned());
    let (options, asked): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|argument| argument.starts_with("--"));
    if let [name] = &asked[..] {
        let workload = WORKLOADS.iter().find(|(own, _)| own == name);
        let (_, prepare) =
            workload.ok_or_else(|| format!("there is no workload {name}; choose from {}", known.join(", ")))?;
        sporecast::set_seed(0);
        return Ok(measure(name, prepare(), options.iter().any(|option| option == "--profile"))?);
    }
    for name in if asked.is_empty() { &known[..] } else { &asked } {
        if !Command::new(std::env::current_exe()?).arg(name).args(&options).status()?.success() {
            return Err(format!("{name} failed").into());
        }
    }
    Ok(())
}
