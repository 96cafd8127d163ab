//! What a piece of work takes.

use std::error::Error;
use std::fmt;
use std::time::{Duration, Instant};

pub type Outcome<T> = Result<T, Box<dyn Error>>;

/// A name, and what prepares and measures the case at so many times its size.
pub type Case = (&'static str, fn(usize) -> Outcome<Cost>);

pub struct Cost {
    data: usize,
    peak: usize,
    time: Duration,
}

/// Runs `work` on a job whose own data takes `data` bytes. The peak counts from the memory that is resident at the start.
pub fn measure<T>(data: usize, work: impl FnOnce() -> sporecast::Result<T>) -> Outcome<Cost> {
    // Linux then sets the peak back to the present size.
    std::fs::write("/proc/self/clear_refs", "5")?;
    let (before, start) = (peak()?, Instant::now());
    let _result = work()?;
    Ok(Cost { data, time: start.elapsed(), peak: peak()? - before })
}

fn peak() -> Outcome<usize> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let kibibytes = status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next());
    Ok(kibibytes.ok_or("the system tells no peak")?.parse::<usize>()? << 10)
}

impl fmt::Display for Cost {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [data, peak] = [self.data, self.peak].map(|bytes| bytes as f64 / 1e6);
        write!(f, "data {data:>8.1} MB   peak +{peak:>8.1} MB   {:>8.3} s", self.time.as_secs_f64())
    }
}
