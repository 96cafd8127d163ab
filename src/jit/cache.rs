//! The real, partial and full caches of one graph. Filling them compiles, but never traces.

use super::Shapes;
use super::trace::{Bound, Program, Trace};
use crate::error::Result;
use crate::platform::Instant;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

const MAX_REAL: usize = 16;
const MAX_PARTIAL: usize = 4;
/// A shape gets a real entry when it has come this many times.
const RECURRENCES: u32 = 4;
/// The shapes whose recurrences are counted. When there are more, counting starts again.
const MAX_COUNTED: usize = 256;
/// The latest shapes, among which a new one looks for its kin.
const MAX_RECENT: usize = 16;
/// An entry gives way to another only after this many calls without a hit, so that a cycle of many shapes does not compile
/// for ever.
const IDLE_CALLS: u64 = 4096;

/// The positions of the caches in a list of three.
const REAL: usize = 0;
const PARTIAL: usize = 1;
const FULL: usize = 2;

/// What a function's caches have done.
#[derive(Default)]
pub(super) struct Usage {
    pub served: [AtomicU64; 3],
    /// The graphs that have come from the cache on disk.
    pub loaded: AtomicU64,
    compile_nanos: AtomicU64,
}

impl Usage {
    pub fn spend(&self, time: Duration) {
        self.compile_nanos.fetch_add(time.as_nanos() as u64, Relaxed);
    }

    pub fn compile_time(&self) -> Duration {
        Duration::from_nanos(self.compile_nanos.load(Relaxed))
    }
}

pub(super) struct Caches {
    trace: Arc<Trace>,
    /// The sizes of the call that was traced.
    first: Vec<i64>,
    calls: u64,
    /// Each with the number of the call that last used it.
    real: Vec<(Arc<Bound>, u64)>,
    partial: Vec<Partial>,
    full: Option<Arc<Program>>,
    /// The latest binding of a partial or the full program, and which.
    latest: Option<(Arc<Bound>, usize)>,
    recent: VecDeque<Vec<i64>>,
    recurrences: FxHashMap<Vec<i64>, u32>,
}

struct Partial {
    program: Arc<Program>,
    /// The size of each symbol that it has fixed.
    fixed: Vec<Option<i64>>,
    used: u64,
}

fn count_fixed(fixed: &[Option<i64>]) -> usize {
    fixed.iter().flatten().count()
}

impl Caches {
    pub fn new(trace: Trace, first: &[i64]) -> Self {
        let (real, partial, full, latest, recurrences) = Default::default();
        let (trace, recent) = (Arc::new(trace), [first.to_vec()].into());
        Self { trace, first: first.to_vec(), calls: 0, real, partial, full, latest, recent, recurrences }
    }

    pub fn entries(&self) -> [usize; 3] {
        [self.real.len(), self.partial.len(), self.full.iter().len()]
    }

    /// The program for sizes that the graph's guards admit.
    #[inline]
    pub fn serve(&mut self, sizes: &[i64]) -> Result<Arc<Bound>> {
        self.calls += 1;
        let (bound, cache) = match self.real.iter_mut().find(|(bound, _)| bound.sizes == sizes) {
            Some((bound, used)) => {
                *used = self.calls;
                (bound.clone(), REAL)
            }
            None => self.serve_other(sizes)?,
        };
        self.trace.usage.served[cache].fetch_add(1, Relaxed);
        Ok(bound)
    }

    fn compile(&self, sizes: &[i64], fixed: &[bool]) -> Arc<Program> {
        let (start, program) = (Instant::now(), Program::compile(&self.trace, sizes, fixed));
        self.trace.usage.spend(start.elapsed());
        program
    }

    fn serve_other(&mut self, sizes: &[i64]) -> Result<(Arc<Bound>, usize)> {
        if self.deserves_real(sizes) {
            let bound = self.compile(sizes, &vec![true; sizes.len()]).bind(sizes)?;
            self.real.push((bound.clone(), self.calls));
            return Ok((bound, REAL));
        }
        if let Some(latest) = self.latest.as_ref().filter(|(bound, _)| bound.sizes == sizes) {
            return Ok(latest.clone());
        }
        let (program, cache) =
            match (self.trace.config.shapes == Shapes::Auto).then(|| self.partial_for(sizes)).flatten() {
                Some(program) => (program, PARTIAL),
                None => (self.full.clone().unwrap_or_else(|| self.compile(sizes, &vec![false; sizes.len()])), FULL),
            };
        if cache == FULL {
            self.full.get_or_insert_with(|| program.clone());
        }
        Ok(self.latest.insert((program.bind(sizes)?, cache)).clone())
    }

    /// The entry that fits and fixes the most symbols. A recent shape that shares more than that with this one makes a new one.
    fn partial_for(&mut self, sizes: &[i64]) -> Option<Arc<Program>> {
        let shared = |other: &Vec<i64>| {
            Vec::from_iter(sizes.iter().zip(other).map(|(number, other)| (number == other).then_some(*number)))
        };
        let kin = self.recent.iter().filter(|other| *other != sizes).map(shared).max_by_key(|fixed| count_fixed(fixed));
        if !self.recent.iter().any(|other| other == sizes) {
            self.recent.truncate(MAX_RECENT - 1);
            self.recent.push_front(sizes.into());
        }
        let fits = |entry: &&Partial| {
            entry.fixed.iter().zip(sizes).all(|(fixed, size)| fixed.is_none_or(|fixed| fixed == *size))
        };
        let best = self.partial.iter().filter(fits).map(|entry| count_fixed(&entry.fixed)).max().unwrap_or(0);
        if let Some(fixed) = kin.filter(|fixed| count_fixed(fixed) > best) {
            self.partial.retain(|entry| self.calls - entry.used <= IDLE_CALLS);
            if self.partial.len() < MAX_PARTIAL {
                let program = self.compile(sizes, &Vec::from_iter(fixed.iter().map(Option::is_some)));
                self.partial.push(Partial { program, fixed, used: self.calls });
            }
        }
        let entry =
            self.partial.iter_mut().filter(|entry| fits(&&**entry)).max_by_key(|entry| count_fixed(&entry.fixed))?;
        entry.used = self.calls;
        Some(entry.program.clone())
    }

    /// Counts the shape, and makes room if it has earned a real entry.
    fn deserves_real(&mut self, sizes: &[i64]) -> bool {
        match self.trace.config.shapes {
            Shapes::Auto if self.real.is_empty() && sizes == self.first => return true,
            Shapes::Exact => {
                self.real.sort_unstable_by_key(|(_, used)| std::cmp::Reverse(*used));
                self.real.truncate(MAX_REAL - 1);
                return true;
            }
            _ => {}
        }
        if self.recurrences.len() == MAX_COUNTED {
            self.recurrences.clear();
        }
        let count = self.recurrences.entry(sizes.to_vec()).or_default();
        *count = count.saturating_add(1);
        if *count < RECURRENCES {
            return false;
        }
        if self.real.len() == MAX_REAL {
            let Some(idle) = self.real.iter().position(|(_, used)| self.calls - used > IDLE_CALLS) else {
                return false;
            };
            self.real.swap_remove(idle);
        }
        self.recurrences.remove(sizes).is_some()
    }
}
