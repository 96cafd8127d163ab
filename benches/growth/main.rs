//! Shows how memory and time grow with the job: `cargo bench --bench growth -- [NAME...]`.
//!
//! Each case runs at its own size and at ten times that, in a new process each time. It needs Linux, which tells the peak.

mod cost;
mod files;
mod models;
mod tables;

use cost::Case;
use std::error::Error;
use std::process::Command;

const SCALE: &str = "SPORECAST_BENCH_SCALE";

fn main() -> Result<(), Box<dyn Error>> {
    let cases: Vec<Case> = [files::CASES, models::CASES, tables::CASES].concat();
    let asked = Vec::from_iter(std::env::args().skip(1).filter(|argument| !argument.starts_with("--")));
    if let Some(unknown) = asked.iter().find(|name| cases.iter().all(|case| case.0 != *name)) {
        let known = Vec::from_iter(cases.iter().map(|case| case.0)).join(", ");
        return Err(format!("there is no case {unknown}; choose from {known}").into());
    }
    for (name, case) in cases.into_iter().filter(|case| asked.is_empty() || asked.iter().any(|name| name == case.0)) {
        if let Ok(scale) = std::env::var(SCALE) {
            sporecast::set_seed(0);
            println!("{name:<20} x{scale:<3} {}", case(scale.parse()?)?);
            continue;
        }
        for scale in ["1", "10"] {
            if !Command::new(std::env::current_exe()?).arg(name).env(SCALE, scale).status()?.success() {
                return Err(format!("{name} failed").into());
            }
        }
    }
    Ok(())
}
