//! Times whole workloads, written as a user would write them: `cargo bench --bench workloads -- [NAME...]`.
//!
//! Each prints one line of JSON, with the time of its first unit of work in a new process, compiling included, and
//! the median over two seconds after that. With `--profile` it prints the time of each kernel instead, and with `--check`
//! what the check and a read cost, against `compile_once`. `--once` times that alone.
//!
//! `llm_decode_KIND` and `llm_prefill_KIND` run only when they are named, on the files of `GGUF_DIR`. So do those for a
//! GPU, or all of them with `--large`, which also selects their `matmul` and `norm_gelu`.

#[path = "../../examples/models/gpt.rs"]
mod gpt;
mod large;
#[path = "../../examples/models/lenet.rs"]
mod lenet;
#[path = "../../examples/models/llama/mod.rs"]
#[expect(dead_code, reason = "it reads only GGUF files")]
mod llama;
mod llm;
#[path = "../../examples/models/minilm.rs"]
mod minilm;
mod mobilenet;
#[path = "../../examples/models/resnet.rs"]
mod resnet;
mod timing;
mod units;

use sporecast::jit::KernelProfile;
use std::error::Error;
use std::process::Command;
use std::time::Duration;
use units::{Unit, WORKLOADS, Way};

fn run(name: &str, unit: &Unit, profile: bool) {
    let unit = || unit().unwrap_or_else(|error| panic!("{name}: {error}"));
    if !profile {
        return timing::measure(name, "sporecast", unit);
    }
    let repeat = || timing::repeat(Duration::from_millis(500), unit).len();
    repeat();
    let (units, profile) = sporecast::jit::profile(repeat);
    let total = |figure: fn(&KernelProfile) -> u64| profile.kernels.iter().map(figure).sum::<u64>() / units as u64;
    let (steps, bytes) = (total(|kernel| kernel.launches), total(|kernel| kernel.bytes));
    println!(
        "{profile:#}\nThat is for {units} units of {name}, each of {steps} steps that move {:.1} MB",
        bytes as f64 / 1e6
    );
}

/// The ways take turns, so that their ratio holds on a machine whose speed drifts.
fn compare_ways(name: &str, prepare: fn(Way) -> Unit) {
    let ways = [Way::Once, Way::Checked, Way::ReadsEarly, Way::ReadsLate];
    let units = Vec::from_iter(ways.into_iter().take(if name.ends_with("train") { 4 } else { 2 }).map(prepare));
    let turn = |unit: &Unit| {
        let times =
            timing::repeat(Duration::from_millis(30), || unit().unwrap_or_else(|error| panic!("{name}: {error}")));
        times[times.len() / 2]
    };
    let rounds =
        Vec::from_iter((0..if name == "gpt_ragged" { 3 } else { 21 }).map(|_| Vec::from_iter(units.iter().map(turn))));
    let median = |figure: &dyn Fn(&Vec<f64>) -> f64| {
        let mut figures = Vec::from_iter(rounds.iter().map(figure));
        figures.sort_by(f64::total_cmp);
        figures[figures.len() / 2]
    };
    print!(
        "{name:16} once {:10.2} us   checked {:.3} times that",
        median(&|times| times[0]),
        median(&|times| times[1] / times[0])
    );
    for (way, place) in (2..units.len()).zip(["before the backward pass", "before the optimizer"]) {
        print!("   a read {place} {:.3} times checked", median(&|times| times[way] / times[1]));
    }
    println!();
}

/// The unit of a language-model workload, if that is what the name means.
fn language_unit(name: &str) -> Option<sporecast::Result<Unit>> {
    let (phase, kind) = name.strip_prefix("llm_")?.split_once('_').filter(|(_, kind)| llm::KINDS.contains(kind))?;
    let (_, steps) =
        [("decode", llm::DECODE), ("prefill", llm::PREFILL)].into_iter().find(|(other, _)| *other == phase)?;
    Some(llm::open(kind).map(|model| {
        let cache = std::cell::RefCell::new(model.new_cache(steps.iter().product()));
        Box::new(move || llm::run(&model, &mut cache.borrow_mut(), 1, steps)) as Unit
    }))
}

fn main() -> Result<(), Box<dyn Error>> {
    let (options, asked): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|argument| argument.starts_with("--"));
    let has = |wanted: &str| options.iter().any(|option| option == wanted);
    let small = WORKLOADS.map(|(name, _)| name);
    let known =
        Vec::from_iter(if has("--large") { &large::NAMES[..] } else { &small }.iter().copied().map(String::from));
    if let [name] = &asked[..] {
        let is_large = has("--large") || !small.contains(&&**name);
        if let Some(unit) = language_unit(name).or_else(|| is_large.then(|| large::unit(name))?) {
            run(name, &unit?, has("--profile"));
            return Ok(());
        }
        let workload = WORKLOADS.iter().find(|(other, _)| other == name);
        let (_, prepare) =
            workload.ok_or_else(|| format!("there is no workload {name}; choose from {}", known.join(", ")))?;
        sporecast::set_seed(0);
        if has("--check") {
            compare_ways(name, *prepare);
        } else {
            run(name, &prepare(if has("--once") { Way::Once } else { Way::Checked }), has("--profile"));
        }
        return Ok(());
    }
    let mut failed = Vec::new();
    for name in if asked.is_empty() { &known[..] } else { &asked } {
        if !Command::new(std::env::current_exe()?).arg(name).args(&options).status()?.success() {
            failed.push(&**name);
        }
    }
    if failed.is_empty() { Ok(()) } else { Err(format!("{} failed", failed.join(", ")).into()) }
}
