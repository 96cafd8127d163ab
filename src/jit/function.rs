//! All that one `#[jit]` function remembers: its families, their traces, and why each trace was made.

use super::cache::{Caches, Usage};
use super::key::{Details, Key};
use super::report::{CacheReport, FunctionReport, TraceReport, warn};
use super::trace::{Bound, Trace};
use crate::error::{Error, Line};
use crate::ir::{Graph, Op};
use crate::tensor::trace::Break;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

/// Past these, the one that was used longest ago is dropped, with a warning.
const MOST_FAMILIES: usize = 128;
const MOST_TRACES: usize = 32;
/// The traces that a family spends on doubts: with its first, the user's code then runs at most three times.
const MOST_CHECKS: u8 = 2;
/// The latest reasons for traces that the report shows.
const MOST_REASONS: usize = 32;

/// Every function that has been called.
pub(super) static FUNCTIONS: Mutex<Vec<&'static Mutex<Function>>> = Mutex::new(Vec::new());

/// Frees every compiled graph and all working memory, and empties the [`report`](super::report). Functions trace
/// again when they are next called. Tensors and parameters are not affected.
pub fn memory_recycle() {
    for function in FUNCTIONS.lock().iter() {
        let mut function = function.lock();
        *function = Function::new(function.name, function.location);
    }
    Key::release();
    crate::backend::release_memory();
}

pub(super) struct Function {
    name: &'static str,
    location: &'static str,
    families: FxHashMap<Vec<u64>, Family>,
    /// The key of the latest family to be traced, against which a new one is explained.
    latest: Vec<u64>,
    calls: u64,
    eager_calls: u64,
    traces: u64,
    usage: Usage,
    reasons: VecDeque<TraceReport>,
    notes: Vec<String>,
}

#[derive(Default)]
struct Family {
    /// The one used most recently first.
    traces: Vec<Caches>,
    symbol_names: Vec<String>,
    checks: u8,
    is_eager: bool,
    last_call: u64,
}

impl Family {
    /// Why none of its traces serves the call.
    fn explain(&self, key: &Key, caller: Line) -> (String, Line) {
        let Some(guard) = self
            .traces
            .iter()
            .all(|own| !own.admits(&key.sizes))
            .then(|| self.traces[0].trace.guards.iter().find(|guard| !guard.holds(&key.sizes)))
            .flatten()
        else {
            let admitting = self.traces.iter().find(|caches| caches.admits(&key.sizes));
            return (admitting.and_then(|caches| caches.doubts.open_for(key)).unwrap_or_default().into(), caller);
        };
        let cause = if guard.is_forced { " (it was assumed because the formula of a size grew too long)" } else { "" };
        (format!("`{}` does not hold{cause}", guard.describe(&|symbol| self.symbol_names[symbol].clone())), guard.line)
    }
}

pub(super) enum Decision {
    Ready(Arc<Bound>),
    /// The trace fits, but not at sizes as large as these.
    Failed(Arc<Trace>, Error),
    Trace,
    Eager,
}

#[inline]
fn serve(caches: &mut Caches, key: &Key, usage: &mut Usage) -> Decision {
    caches.serve(&key.sizes, usage).map_or_else(|error| Decision::Failed(caches.trace.clone(), error), Decision::Ready)
}

impl Function {
    pub fn new(name: &'static str, location: &'static str) -> Self {
        let (families, latest, usage, reasons, notes) = Default::default();
        Self { name, location, families, latest, calls: 0, eager_calls: 0, traces: 0, usage, reasons, notes }
    }

    pub fn count_eager_call(&mut self) -> Decision {
        self.calls += 1;
        self.eager_calls += 1;
        Decision::Eager
    }

    #[inline]
    pub fn decide(&mut self, key: &Key) -> Decision {
        let Some(family) = self.families.get_mut(&key.words[..]) else { return Decision::Trace };
        family.last_call = self.calls;
        if family.is_eager {
            return self.count_eager_call();
        }
        let admitted = family.traces.iter().position(|caches| caches.admits(&key.sizes));
        let Some(position) = admitted
            .filter(|&position| family.checks == MOST_CHECKS || family.traces[position].doubts.open_for(key).is_none())
        else {
            return Decision::Trace;
        };
        family.traces[..=position].rotate_right(1);
        self.calls += 1;
        serve(&mut family.traces[0], key, &mut self.usage)
    }

    /// Counts a trace that is about to start, and notes why.
    pub fn explain(&mut self, key: &Key, details: &Details, caller: Line) {
        let (reason, line) = match self.families.get(&key.words[..]).filter(|family| !family.traces.is_empty()) {
            Some(family) => family.explain(key, caller),
            None if self.latest.is_empty() => ("first call".into(), caller),
            None if self.latest == key.words => ("the last trace failed".into(), caller),
            None => {
                let common = key.words.iter().zip(&self.latest).take_while(|(new, old)| new == old).count();
                let label = details.labels.iter().rfind(|(start, _)| *start <= common);
                (format!("a change in {}", label.map_or("the type arguments", |(_, label)| label)), caller)
            }
        };
        self.latest.clone_from(&key.words);
        self.calls += 1;
        self.traces += 1;
        if self.reasons.len() == MOST_REASONS {
            self.reasons.pop_front();
        }
        self.reasons.push_back(TraceReport { reason, line: line.to_string() });
    }

    pub fn spend(&mut self, time: Duration) {
        self.usage.compile_time += time;
    }

    /// Keeps a new trace, and gives the program for the call that made it.
    pub fn keep(&mut self, key: &Key, mut details: Details, trace: Trace, host_data: Option<Line>) -> Decision {
        let family = self.family(key);
        family.symbol_names = details.symbol_names;
        let earlier = family.traces.iter().position(|caches| caches.admits(&key.sizes));
        let is_changing = earlier
            .is_some_and(|earlier| !constants(&family.traces[earlier].trace.forward).eq(constants(&trace.forward)));
        let mut caches = match earlier.filter(|_| !is_changing) {
            Some(earlier) => {
                family.checks = MOST_CHECKS.min(family.checks + 1);
                family.traces[earlier].doubts.settle(key);
                family.traces.remove(earlier)
            }
            None => {
                details.doubts.host_data = host_data.is_some();
                Caches::new(trace, details.doubts, &key.sizes)
            }
        };
        let decision = serve(&mut caches, key, &mut self.usage);
        let traces = &mut self.family(key).traces;
        traces.insert(0, caches);
        if traces.drain(MOST_TRACES.min(traces.len())..).len() > 0 {
            self.warn_of_churn("use the `Dim` itself, not `get`, `to_vec` or a comparison");
        }
        if is_changing {
            let reason = "the data that it gives to `from_vec` changes from call to call; pass it in as a tensor";
            self.give_up(key, Break { reason, line: host_data });
        } else if let Some(line) = host_data {
            self.note(format!("the data given to `from_vec` at {line} is frozen in the graph"));
        }
        decision
    }

    /// From now on the key's calls run eagerly.
    pub fn give_up(&mut self, key: &Key, broken: Break) {
        *self.family(key) = Family { is_eager: true, last_call: self.calls, ..Family::default() };
        let place = broken.line.map(|line| format!(" at {line}")).unwrap_or_default();
        self.warn(format!("runs eagerly, because{place} {}", broken.reason));
    }

    fn family(&mut self, key: &Key) -> &mut Family {
        if self.families.len() == MOST_FAMILIES && !self.families.contains_key(&key.words[..]) {
            let oldest =
                self.families.iter().min_by_key(|(_, family)| family.last_call).map(|(words, _)| words.clone());
            self.families.remove(&oldest.unwrap_or_default());
            self.warn_of_churn("pass a number that keeps changing as a tensor");
        }
        self.families.entry(key.words.clone()).or_insert_with(|| Family { last_call: self.calls, ..Family::default() })
    }

    fn warn_of_churn(&mut self, cure: &str) {
        if let Some(TraceReport { reason, line }) =
            self.reasons.back().filter(|_| !self.notes.iter().any(|note| note.ends_with(cure)))
        {
            self.warn(format!(
                "keeps being traced, and old graphs are dropped; the latest reason, at {line}: {reason}; {cure}"
            ));
        }
    }

    fn warn(&mut self, note: String) {
        if self.note(note.clone()) {
            warn(&format!("#[jit] `{}` ({}) {note}", self.name, self.location));
        }
    }

    /// Adds a note to the report, unless it is there. Notes name lines of code, so their number is bounded.
    fn note(&mut self, note: String) -> bool {
        let is_new = !self.notes.contains(&note);
        self.notes.extend(is_new.then_some(note));
        is_new
    }

    pub fn report(&self) -> FunctionReport {
        let caches = || self.families.values().flat_map(|family| &family.traces);
        let [real, partial, full] = std::array::from_fn(|cache| CacheReport {
            entries: caches().map(|caches| caches.entries()[cache]).sum(),
            hits: self.usage.served[cache],
        });
        FunctionReport {
            name: self.name.into(),
            location: self.location.into(),
            calls: self.calls,
            eager_calls: self.eager_calls,
            traces: self.traces,
            real,
            partial,
            full,
            compile_time: self.usage.compile_time,
            reasons: self.reasons.iter().cloned().collect(),
            notes: self.notes.clone(),
        }
    }
}

fn constants(graph: &Graph) -> impl Iterator<Item = &Op> {
    graph.nodes.iter().map(|node| &node.op).filter(|op| matches!(op, Op::Constant(_)))
}
