//! The clock for every workload, ours and the peers'.

use std::time::{Duration, Instant};

/// Repeats `unit` for `span` and at least three times, and gives the microseconds of each run, ascending.
pub fn repeat(span: Duration, mut unit: impl FnMut()) -> Vec<f64> {
    let (mut times, deadline) = (Vec::new(), Instant::now() + span);
    loop {
        let start = Instant::now();
        if times.len() >= 3 && start >= deadline {
            times.sort_by(f64::total_cmp);
            return times;
        }
        unit();
        times.push(start.elapsed().as_secs_f64() * 1e6);
    }
}

/// Prints the time of the first unit, and the median over two seconds after the second, as one line of JSON.
pub fn measure(workload: &str, peer: &str, mut unit: impl FnMut()) {
    let start = Instant::now();
    unit();
    let first = start.elapsed().as_micros();
    unit();
    let times = repeat(Duration::from_secs(2), unit);
    let median = times[times.len() / 2];
    println!(r#"{{"workload": "{workload}", "peer": "{peer}", "first_us": {first}, "median_us": {median:.2}}}"#);
}
