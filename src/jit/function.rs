//! All that one `#[jit]` function remembers: its families, their paths, and why each trace was made.

use super::cache::Usage;
use super::key::{Key, Labels};
use super::path::Compiled;
use super::report::{CacheReport, FunctionReport, TraceReport};
use super::segments::Segment;
use crate::error::{Line, warn};
use crate::shape::guards::Guard;
use crate::tensor::trace::{Cause, Departure, Guide, MAX_CUTS, Path, Paths, Recorded, Tracing};
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// Past this, the one that was used longest ago is dropped, with a warning.
const MAX_FAMILIES: usize = 128;
const MAX_PATHS_IN_FAMILY: usize = 128;
/// For one value of the plain arguments. Past this, a call on a new path runs without a graph, unless an old one has been idle
/// for so many calls.
const MAX_PATHS: usize = 32;
const IDLE_CALLS: u64 = 4096;
/// So many traces for one cause earn a warning.
const MAX_FOR_ONE_CAUSE: usize = 8;
const CURE_FOR_GUARDS: &str = "use the `Dim` itself, not `get`, `to_vec` or a comparison";
const CURE_FOR_NUMBERS: &str = "pass a number or a list that keeps changing through `mutable`";
const CURE_FOR_PATHS: &str = "keep the operations and their order the same, and choose with `where_` or `cond`";
const RUNS_RULES: &str =
    "under a gradient call it runs eagerly, because of a `bprop` or a backward hook; put the gradient call inside";
/// The field by which a cell tells that it is another program, which deserves a trace of its own.
pub(crate) const IDENTITY: &str = "loaded_graph";
/// The latest reasons for traces that the report shows.
const MAX_REASONS: usize = 32;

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
    Tracing::release();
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
    usage: Arc<Usage>,
    reasons: VecDeque<TraceReport>,
    notes: Vec<String>,
}

/// The calls that have one key.
#[derive(Default)]
struct Family {
    paths: Arc<Paths>,
    is_eager: bool,
    /// The latest plain data with which its gradient has come to a rule of the user's.
    with_rules: Vec<u64>,
    takes_turns: bool,
    last_call: u64,
}

/// What a call finds of its family.
#[derive(Default)]
pub(super) struct Found {
    pub paths: Option<Arc<Paths>>,
    /// Whether its code reads elements too often to be compiled, or its gradient has a rule of the user's.
    pub is_eager: bool,
    /// Whether it has read elements and assigned parameters, or has drawn from a generator and may read.
    pub takes_turns: bool,
    /// That of the call.
    pub number: u64,
}

impl Found {
    /// The path to start on, if one admits the call's sizes.
    #[inline]
    pub fn start(&mut self, key: &Key) -> Option<Guide> {
        let path = self.paths.as_ref()?.admitting(&key.sizes, key.plain_data)?;
        Some(Guide::Path(self.paths.take()?, path))
    }
}

fn explain_guard(guard: &Guard, path: &Path) -> (String, Line) {
    let names = &Compiled::of(path).symbol_names;
    let name =
        |symbol: usize| names.get(symbol).cloned().unwrap_or_else(|| format!("found{}", symbol + 1 - names.len()));
    let cause = if guard.is_forced { " (it was assumed because the formula of a size grew too long)" } else { "" };
    (format!("`{}` does not hold{cause}", guard.describe(&name)), guard.line)
}

impl Function {
    pub fn new(name: &'static str, location: &'static str) -> Self {
        let (families, latest, usage, reasons, notes) = Default::default();
        Self { name, location, families, latest, calls: 0, eager_calls: 0, traces: 0, usage, reasons, notes }
    }

    /// Counts a call, and finds its family.
    #[inline]
    pub fn call(&mut self, key: &Key) -> Found {
        self.calls += 1;
        self.find(key)
    }

    #[inline]
    pub fn find(&mut self, key: &Key) -> Found {
        let number = self.calls;
        let Some(family) = self.families.get_mut(&key.words[..]) else { return Found { number, ..Found::default() } };
        family.last_call = number;
        let is_eager = family.is_eager || family.with_rules.contains(&key.plain_data);
        Found { paths: Some(family.paths.clone()), is_eager, takes_turns: family.takes_turns, number }
    }

    pub fn count_eager_call(&mut self) {
        self.eager_calls += 1;
    }

    pub fn usage(&self) -> Arc<Usage> {
        self.usage.clone()
    }

    fn latest_path(&self, words: &[u64]) -> Option<&Arc<Path>> {
        self.families.get(words).and_then(|family| family.paths.list.get(family.paths.latest.load(Relaxed)))
    }

    /// Counts a trace that starts on no path, and notes why. It gives the function's latest path.
    pub fn explain(&mut self, key: &Key, labels: &Labels, caller: Line) -> Option<Arc<Path>> {
        let (reason, line) = match self.latest_path(&key.words) {
            Some(path) => {
                let broken = path.guards.iter().find(|guard| !guard.holds(&key.sizes));
                broken.map_or((String::new(), caller), |guard| explain_guard(guard, path))
            }
            None if self.latest.is_empty() => ("first call".into(), caller),
            None if self.latest == key.words => ("the last trace gave no graph".into(), caller),
            None => {
                let common = key.words.iter().zip(&self.latest).take_while(|(new, old)| new == old).count();
                let label = labels.words.iter().rfind(|(start, _)| *start <= common);
                (
                    format!("a change in {}", label.map_or("the type arguments or the options", |(_, label)| label)),
                    caller,
                )
            }
        };
        let latest = self.latest_path(&key.words).or_else(|| self.latest_path(&self.latest)).cloned();
        if self.has_room(key) {
            self.latest.clone_from(&key.words);
            self.count_trace(reason, line);
        }
        latest
    }

    /// Counts a trace that has left this path.
    pub fn explain_departure(
        &mut self,
        Departure { cause, origin }: &Departure,
        path: &Path,
        found: &[i64],
        caller: Line,
    ) {
        let (operation, line) = (origin.operation, origin.location);
        let (reason, line) = match cause {
            // No public operation was under way.
            Cause::Operation if operation == "operation" => ("the code took another path".into(), caller),
            Cause::Operation => (format!("the code took another path, with `{operation}`"), line),
            Cause::Number => (format!("a number in `{operation}` changed, and is an input from now on"), line),
            Cause::Data => (format!("the data for `{operation}` changed, and is an input from now on"), line),
            Cause::Shape => ("a tensor from outside the arguments has another shape or type".into(), line),
            Cause::Read => (format!("the code took another path, on which `{operation}` reads elements"), line),
            Cause::Ending => {
                ("the code took another path, which returns, assigns or differentiates other tensors".into(), caller)
            }
            Cause::Guard => {
                let broken = path.late_guards.iter().find(|guard| !guard.may_hold(found));
                broken.map_or((String::new(), caller), |guard| explain_guard(guard, path))
            }
        };
        self.count_trace(reason, line);
    }

    fn count_trace(&mut self, reason: String, line: Line) {
        self.traces += 1;
        if self.reasons.len() == MAX_REASONS {
            self.reasons.pop_front();
        }
        let (line, is_guard) = (line.to_string(), reason.starts_with('`'));
        let is_alike = |trace: &&TraceReport| {
            if is_guard { trace.line == line && trace.reason.starts_with('`') } else { trace.reason == reason }
        };
        let keeps_coming = self.reasons.iter().filter(is_alike).count() + 1 >= MAX_FOR_ONE_CAUSE;
        let cures = [
            (is_guard, CURE_FOR_GUARDS),
            (reason.contains("the value of"), CURE_FOR_NUMBERS),
            (reason.contains("another path"), CURE_FOR_PATHS),
        ];
        self.reasons.push_back(TraceReport { reason, line });
        if let Some((_, cure)) = cures.into_iter().find(|(applies, _)| *applies && keeps_coming) {
            self.warn_of_churn(cure);
        }
    }

    /// Takes in what a trace has shown of the code, whether or not it becomes a path.
    pub fn learn(&mut self, key: &Key, recorded: &Recorded, takes_turns: bool) {
        let family = self.family(key);
        family.takes_turns |= takes_turns;
        family.is_eager |= recorded.cuts > MAX_CUTS;
        if recorded.has_deferred_rule {
            family.with_rules.truncate(MAX_PATHS_IN_FAMILY - 1);
            family.with_rules.insert(0, key.plain_data);
        }
        if !recorded.unrolled.is_empty() {
            let (list, unrolled) =
                (family.paths.list.clone(), [&family.paths.unrolled[..], &recorded.unrolled].concat());
            family.paths = Arc::new(Paths { list, unrolled, latest: family.paths.latest.load(Relaxed).into() });
        }
        match recorded.read {
            _ if recorded.cuts > MAX_CUTS => {
                self.warn(format!("runs eagerly, because it reads elements more than {MAX_CUTS} times in a call"))
            }
            _ if recorded.has_deferred_rule => {
                self.note(RUNS_RULES.into());
            }
            Some(read) => _ = self.note(format!("it is not one graph, because {read}")),
            None => {}
        }
    }

    /// The position that a new path may take.
    fn vacancy(&self, key: &Key) -> Option<usize> {
        let Some(Family { paths, .. }) = self.families.get(&key.words[..]) else { return Some(0) };
        let last_call = |&position: &usize| Compiled::of(&paths.list[position]).last_call.load(Relaxed);
        let alike =
            Vec::from_iter((0..paths.list.len()).filter(|&number| paths.list[number].plain_data == key.plain_data));
        match paths.list.len() {
            _ if alike.len() == MAX_PATHS => {
                alike.into_iter().find(|number| self.calls.saturating_sub(last_call(number)) > IDLE_CALLS)
            }
            MAX_PATHS_IN_FAMILY => (0..MAX_PATHS_IN_FAMILY).min_by_key(last_call),
            len => Some(len),
        }
    }

    pub fn has_room(&mut self, key: &Key) -> bool {
        let has_room = self.vacancy(key).is_some();
        if !has_room {
            self.warn(format!("has {MAX_PATHS} paths, and runs others one operation at a time; {CURE_FOR_PATHS}"));
        }
        has_room
    }

    pub fn keep(&mut self, key: &Key, path: &Arc<Path>) {
        if let Some(position) = self.vacancy(key) {
            let family = self.family(key);
            let (mut list, unrolled) = (family.paths.list.clone(), family.paths.unrolled.clone());
            list.splice(position..list.len().min(position + 1), [path.clone()]);
            family.paths = Arc::new(Paths { list, unrolled, latest: position.into() });
        }
    }

    fn family(&mut self, key: &Key) -> &mut Family {
        if self.families.len() == MAX_FAMILIES && !self.families.contains_key(&key.words[..]) {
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
        let (mut entries, mut seen) = ([0; 3], FxHashSet::default());
        for path in self.families.values().flat_map(|family| &family.paths.list) {
            let Compiled { last, whole, .. } = Compiled::of(path);
            let segments = Segment::all_of(path).filter(|&segment| seen.insert(std::ptr::from_ref(segment)));
            let counts = segments.filter_map(|segment| segment.with_caches(|caches| caches.entries()));
            for counts in counts.chain(whole.iter().chain([last]).map(|caches| caches.lock().entries())) {
                entries.iter_mut().zip(counts).for_each(|(total, count)| *total += count);
            }
        }
        let [real, partial, full] = std::array::from_fn(|cache| CacheReport {
            entries: entries[cache],
            hits: self.usage.served[cache].load(Relaxed),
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
            loaded: self.usage.loaded.load(Relaxed),
            compile_time: self.usage.compile_time(),
            reasons: self.reasons.iter().cloned().collect(),
            notes: self.notes.clone(),
        }
    }
}
