//! All that one `#[jit]` function remembers: its families, their traces, and why each trace was made.

use super::cache::{Caches, Usage};
use super::key::{Details, Key};
use super::report::{CacheReport, FunctionReport, TraceReport};
use super::trace::{Bound, Trace};
use crate::error::{Error, Line, warn};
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
/// So many traces for one guard, or for one number, earn a warning.
const MOST_FOR_ONE_CAUSE: usize = 8;
const CURE_FOR_GUARDS: &str = "use the `Dim` itself, not `get`, `to_vec` or a comparison";
const CURE_FOR_NUMBERS: &str = "pass a number or a list that keeps changing through `mutable`";
/// The field by which a closure's key tells its instances apart.
pub(super) const INSTANCE: &str = "(instance)";
/// The field by which a cell tells that it is another program, which deserves a trace of its own.
pub(crate) const IDENTITY: &str = "(identity)";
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
    checks: u8,
    is_eager: bool,
    last_call: u64,
}

impl Family {
    /// Why none of its traces serves the call.
    fn explain(&self, key: &Key, caller: Line) -> (String, Line) {
        if let Some(admitting) = self.traces.iter().find(|caches| caches.admits(key)) {
            return (admitting.doubts.open_for(key).unwrap_or_default().into(), caller);
        }
        let Trace { guards, late_guards, symbol_names, .. } = &*self.traces[0].trace;
        let broken = guards.iter().find(|guard| !guard.holds(&key.sizes));
        let Some(guard) = broken.or_else(|| late_guards.iter().find(|guard| !guard.may_hold(&key.found))) else {
            return (String::new(), caller);
        };
        let cause = if guard.is_forced { " (it was assumed because the formula of a size grew too long)" } else { "" };
        (format!("`{}` does not hold{cause}", guard.describe(&|symbol| symbol_names[symbol].clone())), guard.line)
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

    /// Takes back the count of a call that is going to be looked up again.
    pub fn count_again(&mut self) {
        self.calls = self.calls.saturating_sub(1);
    }

    #[inline]
    pub fn decide(&mut self, key: &Key) -> Decision {
        let Some(family) = self.families.get_mut(&key.words[..]) else { return Decision::Trace };
        family.last_call = self.calls;
        if family.is_eager {
            return self.count_eager_call();
        }
        let admitted = family.traces.iter().position(|caches| caches.admits(key));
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
        let (line, is_guard) = (line.to_string(), reason.starts_with('`'));
        let is_alike = |own: &&TraceReport| {
            if is_guard { own.line == line && own.reason.starts_with('`') } else { own.reason == reason }
        };
        let keeps_coming = self.reasons.iter().filter(is_alike).count() + 1 >= MOST_FOR_ONE_CAUSE;
        let (is_new_closure, is_number) = (reason.contains(INSTANCE), reason.contains("the value of"));
        let reason = if is_new_closure { "the closure has been made again".into() } else { reason };
        self.reasons.push_back(TraceReport { reason, line });
        if is_new_closure {
            self.warn_of_churn("keep it, or use `hash_args` or `compile_once`");
        } else if keeps_coming && (is_guard || is_number) {
            self.warn_of_churn(if is_guard { CURE_FOR_GUARDS } else { CURE_FOR_NUMBERS });
        }
    }

    /// Takes back the latest trace, which only found what a closure captures.
    pub fn forget_trace(&mut self, latest: Vec<u64>) {
        (self.calls, self.traces, self.latest) = (self.calls.saturating_sub(1), self.traces.saturating_sub(1), latest);
        self.reasons.pop_back();
    }

    pub fn latest(&self) -> Vec<u64> {
        self.latest.clone()
    }

    pub fn spend(&mut self, time: Duration) {
        self.usage.compile_time += time;
    }

    /// Keeps a new trace, and gives the program for the call that made it. It breaks only under `fullgraph`.
    pub fn keep(
        &mut self,
        key: &Key,
        mut details: Details,
        trace: Trace,
        host_data: Option<Line>,
    ) -> Result<Decision, Break> {
        let reason = "the data that it gives to `from_vec` changes from call to call; pass it in as a tensor";
        let (family, changing) = (self.family(key), Break { reason, line: host_data });
        let earlier = family.traces.iter().position(|caches| caches.admits(key));
        let is_changing = earlier
            .is_some_and(|earlier| !constants(&family.traces[earlier].trace.forward).eq(constants(&trace.forward)));
        if is_changing && trace.config.fullgraph {
            return Err(changing);
        }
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
            self.warn_of_churn(CURE_FOR_GUARDS);
        }
        if is_changing {
            self.give_up(key, changing);
        } else if let Some(line) = host_data {
            self.note(format!("the data given to `from_vec` at {line} is frozen in the graph"));
        }
        Ok(decision)
    }

    /// From now on the key's calls run eagerly.
    pub fn give_up(&mut self, key: &Key, broken: Break) {
        *self.family(key) = Family { is_eager: true, last_call: self.calls, ..Family::default() };
        self.warn(format!("runs eagerly, because {broken}"));
    }

    fn family(&mut self, key: &Key) -> &mut Family {
        if self.families.len() == MOST_FAMILIES && !self.families.contains_key(&key.words[..]) {
            let oldest =
                self.families.iter().min_by_key(|(_, family)| family.last_call).map(|(words, _)| words.clone());
            self.families.remove(&oldest.unwrap_or_default());
            self.warn_of_churn(CURE_FOR_NUMBERS);
        }
        self.families.entry(key.words.clone()).or_insert_with(|| Family { last_call: self.calls, ..Family::default() })
    }

    fn warn_of_churn(&mut self, cure: &str) {
        let is_new = !self.notes.iter().any(|note| note.ends_with(cure));
        let latest = self.reasons.back().filter(|latest| is_new && !latest.reason.contains(IDENTITY));
        if let Some(TraceReport { reason, line }) = latest {
            self.warn(format!("keeps being traced; the latest reason, at {line}: {reason}; {cure}"));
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

/// Those of bodies are among them: a trace leaves their nodes in the graph around them too.
fn constants(graph: &Graph) -> impl Iterator<Item = &Op> {
    graph.nodes.iter().map(|node| &node.op).filter(|op| matches!(op, Op::Constant(_)))
}
