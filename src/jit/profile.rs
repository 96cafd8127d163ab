//! The profiler: where the time of compiled graphs goes, kernel by kernel.

use crate::backend::timeline::{Run, Timeline};
use crate::error::{Error, Result};
use crate::platform::Instant;
use crate::shape::Size;
use indexmap::IndexMap;
use rustc_hash::FxHashMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

/// Runs `work`, and times every kernel of the compiled graphs that it runs on this thread. Eager operations are not
/// listed. Call the code a few times first, so that compiling and cold caches stay out of the figures. On a device
/// that queues its work, each kernel is waited for, so its time includes that of a launch.
///
/// ```
/// # use sporecast::prelude::*;
/// #[jit]
/// fn layer(x: &Tensor) -> Tensor {
///     x.matmul(x).tanh()
/// }
///
/// let (_, profile) = jit::profile(|| layer(&Tensor::ones([8, 8])));
/// println!("{profile}");
/// assert_eq!((&*profile.kernels[0].name, profile.kernels[0].flops), ("matmul", 2 * 8 * 8 * 8));
/// ```
pub fn profile<R>(work: impl FnOnce() -> R) -> (R, Profile) {
    let (start, timeline) = (Instant::now(), Timeline::start());
    let result = work();
    (result, Profile::new(start.elapsed(), start, &timeline.finish()))
}

/// What [`profile`] saw. It prints as tables, of the time by kind of kernel and of the slowest kernels. `{:#}` lists all.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Profile {
    /// In the order in which they first ran.
    pub kernels: Vec<KernelProfile>,
    /// The whole time of the work, in kernels or not.
    pub elapsed: Duration,
    /// The kernel, the start and the duration of each launch.
    launches: Vec<(usize, Duration, Duration)>,
}

/// One kernel of one graph, summed over its launches.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelProfile {
    /// The operations fused in it.
    pub name: String,
    /// The types and shapes of its first operands, at its first launch.
    pub operands: String,
    /// The line of the operation that it comes from. A gradient has the line of its forward operation.
    pub line: String,
    /// The path of the cell that it comes from, if any.
    pub cell: Option<String>,
    /// How often it ran.
    pub launches: u64,
    /// Their time.
    pub time: Duration,
    /// Their floating-point operations, by the definition: what a kernel saves, as Winograd's method does, counts.
    pub flops: u64,
    /// The bytes of their operands and results.
    pub bytes: u64,
}

impl Profile {
    fn new(elapsed: Duration, start: Instant, runs: &[Run]) -> Self {
        let (mut kernels, mut launches, mut known) = (Vec::new(), Vec::new(), FxHashMap::default());
        for Run { plan, symbols, instants } in runs {
            let value = |size: &Size| size.evaluate(symbols).unwrap_or(0);
            for (index, (step, ends)) in plan.steps.iter().zip(instants.windows(2)).enumerate() {
                let position = *known.entry((Arc::as_ptr(plan), index)).or_insert_with(|| {
                    let shown = if matches!(step.op, crate::ir::Op::Region(_)) { 1 } else { 2 };
                    let operands = step
                        .operands
                        .iter()
                        .take(shown)
                        .map(|place| place.ty.map_sizes(|size| value(size).into()).to_string());
                    kernels.push(KernelProfile {
                        name: step.op.operations().join(" "),
                        operands: operands.collect::<Vec<_>>().join(", "),
                        line: step.origin.location.to_string(),
                        cell: step.origin.cell.as_ref().map(ToString::to_string),
                        launches: 0,
                        time: Duration::ZERO,
                        flops: 0,
                        bytes: 0,
                    });
                    kernels.len() - 1
                });
                let (kernel, time) = (&mut kernels[position], ends[1].duration_since(ends[0]));
                kernel.launches += 1;
                kernel.time += time;
                kernel.flops += step.flops(&value);
                kernel.bytes += step.bytes(&value);
                launches.push((position, ends[0].duration_since(start), time));
            }
        }
        Self { kernels, elapsed, launches }
    }

    /// Writes every launch as a Chrome trace, which Perfetto and `chrome://tracing` open.
    ///
    /// # Errors
    /// If the file cannot be written.
    #[track_caller]
    pub fn save_chrome_trace(&self, path: impl AsRef<Path>) -> Result<()> {
        let events = self.launches.iter().map(|&(position, start, time)| {
            let (kernel, [start, time]) = (&self.kernels[position], [start, time].map(|duration| duration.as_secs_f64() * 1e6));
            let (flops, bytes) = (kernel.flops / kernel.launches, kernel.bytes / kernel.launches);
            serde_json::json!({
                "name": kernel.name, "ph": "X", "ts": start, "dur": time, "pid": 0, "tid": 0,
                "args": {"operands": kernel.operands, "line": kernel.line, "cell": kernel.cell, "mean flops": flops, "mean bytes": bytes},
            })
        });
        let (path, trace) = (path.as_ref(), serde_json::json!({"traceEvents": events.collect::<Vec<_>>()}));
        match std::fs::write(path, trace.to_string()) {
            Ok(()) => Ok(()),
            Err(cause) => {
                Err(Error::io(format_args!("cannot write {}", path.display()), cause).during("save_chrome_trace"))
            }
        }
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_NAME_LEN: usize = 40;
        let [max_kinds, max_kernels] = if f.alternate() { [usize::MAX; 2] } else { [12, 25] };
        let mut kernels = Vec::from_iter(&self.kernels);
        kernels.sort_by_key(|kernel| std::cmp::Reverse(kernel.time));
        let total: Duration = kernels.iter().map(|kernel| kernel.time).sum();
        let share = |time: Duration| 100.0 * time.as_secs_f64() / total.as_secs_f64().max(1e-9);
        let flops = kernels.iter().map(|kernel| kernel.flops).sum::<u64>() as f64 / 1e6;
        writeln!(f, "{} kernels do {flops:.1} MFLOP in {total:.2?}, of {:.2?} in all", kernels.len(), self.elapsed)?;

        let mut kinds = IndexMap::<&str, (Duration, usize)>::new();
        for kernel in &kernels {
            let (time, count) = kinds.entry(&kernel.name).or_default();
            (*time, *count) = (*time + kernel.time, *count + 1);
        }
        kinds.sort_by(|_, a, _, b| b.cmp(a));
        writeln!(f, "\n share  kernels  kind")?;
        for (name, (time, count)) in kinds.into_iter().take(max_kinds) {
            writeln!(f, "{:5.1}% {count:8}  {name}", share(time))?;
        }

        let unlisted = kernels.split_off(max_kernels.min(kernels.len()));
        let width =
            |column: fn(&KernelProfile) -> usize| kernels.iter().map(|kernel| column(kernel)).fold(8, usize::max);
        let (names, operands) =
            (width(|kernel| kernel.name.len().min(MAX_NAME_LEN)), width(|kernel| kernel.operands.len()));
        write!(
            f,
            "\n share launches   mean µs     MFLOP  GFLOP/s        kB     GB/s  {:names$}  {:operands$}  line",
            "kernel", "operands"
        )?;
        for kernel in &kernels {
            let (seconds, launches) = (kernel.time.as_secs_f64().max(1e-9), kernel.launches as f64);
            write!(f, "\n{:5.1}% {launches:8} {:9.2}", share(kernel.time), 1e6 * seconds / launches)?;
            write!(f, " {:9.3} {:8.1}", kernel.flops as f64 / launches / 1e6, kernel.flops as f64 / seconds / 1e9)?;
            write!(f, " {:9.1} {:8.1}", kernel.bytes as f64 / launches / 1e3, kernel.bytes as f64 / seconds / 1e9)?;
            write!(f, "  {:names$.names$}  {:operands$}  {}", kernel.name, kernel.operands, kernel.line)?;
        }
        if unlisted.is_empty() {
            return Ok(());
        }
        write!(f, "\n{:5.1}% in {} more", share(unlisted.iter().map(|kernel| kernel.time).sum()), unlisted.len())
    }
}
