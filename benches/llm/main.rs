//! What the `llm_*` workloads do not show of the files in `GGUF_DIR`: `cargo bench --bench llm -- [KIND...]`.
//!
//! - The time from the start of a process to its first token, and its peak memory after a prompt of 256 tokens and 128 more.
//! - Decoding, as a share of the speed at which the same threads read memory.
//! - Sixteen sequences at once against one.
//!
//! With `--write` it fills the folder with a random model of 1.2 billion parameters instead.

#[path = "../../examples/models/llama/mod.rs"]
#[expect(dead_code, reason = "it reads only GGUF files")]
mod llama;
#[path = "../workloads/llm.rs"]
mod llm;
mod random_model;

use sporecast::prelude::*;
use std::error::Error;
use std::io::BufRead;
use std::process::{Command, Stdio};
use std::time::Instant;

const SEQUENCES: usize = 16;
/// The tokens of the prompt before the first token.
const PROMPT: usize = 32;
const ROUNDS: usize = 3;

fn seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64())
}

fn median(figures: impl Iterator<Item = f64>) -> f64 {
    let mut figures = Vec::from_iter(figures);
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

/// What a new process does. It prints a line at its first token, and then the megabytes that it took beyond the file and the cache.
fn start(kind: &str) -> Result<(), Box<dyn Error>> {
    let (model, positions) = (llm::open(kind)?, llm::PREFILL[1] + llm::DECODE[0]);
    let (cache, config) = (model.new_cache(positions), model.config.clone());
    let mut engine = sporecast::llm::Engine::new(model, cache);
    for (prompt, tokens) in [(PROMPT, 1), (llm::PREFILL[1], llm::DECODE[0])] {
        engine.submit(sporecast::llm::Request::new(Vec::from_iter(0..prompt as u32), tokens))?;
        while !engine.is_idle() {
            engine.step().into_iter().try_for_each(|progress| progress.token.map(drop))?;
        }
        println!("done");
    }
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let peak =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB")?.trim().parse::<f64>().ok());
    let cache = 2 * size_of::<u16>() * positions * config.windows.len() * config.key_heads * config.features;
    let file = llm::path(kind)?.metadata()?.len();
    println!("{:.0}", (peak.unwrap_or(f64::NAN) * 1024.0 - file as f64 - cache as f64) / 1e6);
    Ok(())
}

/// The seconds in which all threads add up these words.
fn read_all(words: &[u64]) -> Result<f64> {
    let sum = |share: &[u64]| std::hint::black_box(share.iter().fold(0u64, |sum, &word| sum.wrapping_add(word)));
    // Several streams keep more reads in flight than one does.
    let streams = |share: &[u64]| {
        let parts = Vec::from_iter(share.chunks(share.len().div_ceil(8)));
        (0..parts[0].len()).step_by(32).for_each(|at| parts.iter().for_each(|part| _ = part.get(at..at + 32).map(sum)));
    };
    seconds(|| {
        std::thread::scope(|scope| {
            words
                .chunks(words.len().div_ceil(sporecast::num_threads()))
                .for_each(|share| _ = scope.spawn(move || streams(share)));
        });
        Ok(())
    })
}

fn measure(kind: &str) -> Result<(), Box<dyn Error>> {
    let (bytes, mut firsts, mut excess) = (llm::path(kind)?.metadata()?.len() as f64, Vec::new(), String::new());
    for _ in 0..ROUNDS {
        let start = Instant::now();
        let mut child =
            Command::new(std::env::current_exe()?).args(["--start", kind]).stdout(Stdio::piped()).spawn()?;
        let mut lines = std::io::BufReader::new(child.stdout.take().ok_or("no pipe")?).lines();
        lines.next().ok_or("the process has failed")??;
        firsts.push(start.elapsed().as_secs_f64());
        excess = lines.last().ok_or("the process has failed")??;
        child.wait()?;
    }
    let (model, words, steps) = (llm::open(kind)?, Vec::from_iter(0..1u64 << 27), llm::DECODE[0]);
    let mut cache = model.new_cache(SEQUENCES * steps);
    [1, SEQUENCES].into_iter().try_for_each(|count| llm::run(&model, &mut cache, count, [3, 1]))?;
    let mut round = |_| {
        let mut rate =
            |count| Ok((count * steps) as f64 / seconds(|| llm::run(&model, &mut cache, count, llm::DECODE))?);
        let (one, many): (Result<f64>, Result<f64>) = (rate(1), rate(SEQUENCES));
        Ok([one?, many?, size_of_val(&words[..]) as f64 / read_all(&words)?])
    };
    let rounds = (0..ROUNDS).map(&mut round).collect::<Result<Vec<_>>>()?;
    let figure = |of: &dyn Fn(&[f64; 3]) -> f64| median(rounds.iter().map(of));
    println!(
        "{kind:7} first token {:.3} s, {excess} MB over file and cache; {:.1} tokens/s, {:.0}% of {:.1} GB/s; {SEQUENCES} sequences {:.2} times that",
        median(firsts.into_iter()),
        figure(&|[one, ..]| *one),
        figure(&|[one, _, speed]| 100.0 * one * bytes / speed),
        figure(&|[.., speed]| speed / 1e9),
        figure(&|[one, many, _]| many / one),
    );
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let (options, kinds): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|argument| argument.starts_with("--"));
    let has = |wanted: &str| options.iter().any(|option| option == wanted);
    if has("--write") {
        return Ok(random_model::write()?);
    }
    let kinds = if kinds.is_empty() { llm::KINDS.map(String::from).into() } else { kinds };
    kinds.iter().try_for_each(|kind| if has("--start") { start(kind) } else { measure(kind) })
}
