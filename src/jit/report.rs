//! What the caches hold and why, as data and as text.

use super::function::FUNCTIONS;
use std::fmt;
use std::time::Duration;

/// The state of every `#[jit]` function that has been called. Print it, or look at its fields.
///
/// ```
/// # use sporecast::prelude::*;
/// #[jit]
/// fn halve(x: &Tensor) -> Tensor {
///     x / 2.0
/// }
///
/// for rows in [3, 5, 8] {
///     halve(&Tensor::ones([rows, 4])).check()?;
/// }
/// let report = jit::report();
/// let halve = report.function("halve").unwrap();
/// assert_eq!((halve.traces, halve.real.hits, halve.partial.hits), (1, 1, 2));
/// # Ok::<(), sporecast::Error>(())
/// ```
pub fn report() -> Report {
    let functions = FUNCTIONS
        .lock()
        .iter()
        .map(|function| function.lock().report())
        .filter(|function| function.calls > 0)
        .collect();
    Report { functions }
}

/// What [`report`] gives.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// In the order of their first calls. One that has only been called by other compiled code is part of that.
    pub functions: Vec<FunctionReport>,
}

/// One `#[jit]` function, method or cell.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FunctionReport {
    /// The name of the function, or of the cell's type.
    pub name: String,
    /// The file and line of its `#[jit]`.
    pub location: String,
    /// All its calls.
    pub calls: u64,
    /// The calls that ran one operation at a time, without a compiled graph.
    pub eager_calls: u64,
    /// The times that its code was recorded, and not just checked.
    pub traces: u64,
    /// Graphs for exact sizes.
    pub real: CacheReport,
    /// Graphs in which the axes seen to vary are symbols.
    pub partial: CacheReport,
    /// Graphs in which every axis is a symbol.
    pub full: CacheReport,
    /// How many of those the feature `compile-cache` has read from disk.
    pub loaded: u64,
    /// The time spent tracing and compiling.
    pub compile_time: Duration,
    /// Why each of the latest 32 traces was made.
    pub reasons: Vec<TraceReport>,
    /// Its warnings, and where its code reads elements.
    pub notes: Vec<String>,
}

/// One of a function's three caches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheReport {
    /// The graphs that it holds.
    pub entries: usize,
    /// The calls that it has served, those that filled it included.
    pub hits: u64,
}

/// Why a function was traced.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TraceReport {
    /// What was new about the call.
    pub reason: String,
    /// The line of the guard that failed or of the operation that differed, or else of the call.
    pub line: String,
}

impl Report {
    /// The first function of this name.
    pub fn function(&self, name: &str) -> Option<&FunctionReport> {
        self.functions.iter().find(|function| function.name == name)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let functions: Vec<_> = self.functions.iter().map(ToString::to_string).collect();
        f.write_str(&if functions.is_empty() {
            "no #[jit] function has been compiled".into()
        } else {
            functions.join("\n")
        })
    }
}

fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

impl fmt::Display for FunctionReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (calls, traces) = (counted(self.calls, "call", "calls"), counted(self.traces, "trace", "traces"));
        let milliseconds = self.compile_time.as_secs_f64() * 1e3;
        write!(f, "{} ({}): {calls}, {traces}, {milliseconds:.1} ms compiling", self.name, self.location)?;
        for (name, cache) in [("real", self.real), ("partial", self.partial), ("full", self.full)] {
            let (entries, hits) =
                (counted(cache.entries as u64, "entry", "entries"), counted(cache.hits, "hit", "hits"));
            write!(f, "\n  {name:8} {entries}, {hits}")?;
        }
        if self.loaded > 0 {
            write!(f, "\n  on disk  {}", counted(self.loaded, "graph", "graphs"))?;
        }
        if self.eager_calls > 0 {
            write!(f, "\n  eager    {}", counted(self.eager_calls, "call", "calls"))?;
        }
        for (number, trace) in (self.traces - self.reasons.len() as u64 + 1..).zip(&self.reasons) {
            write!(f, "\n  trace {number}: {}, at {}", trace.reason, trace.line)?;
        }
        self.notes.iter().try_for_each(|note| write!(f, "\n  note: {note}"))
    }
}
