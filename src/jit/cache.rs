//! The real, partial and full caches of one trace. Filling them compiles, but never runs the user's code.

use super::Shapes;
use super::doubts::Doubts;
use super::key::Key;
use super::trace::{Bound, Program, Trace};
use crate::error::Result;
use rustc_hash::FxHashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

const MOST_REAL: usize = 16;
/// A shape gets a real entry when it has come this many times.
const RECURRENCES: u32 = 4;
/// The shapes whose recurrences are counted. When there are more, counting starts again.
const MOST_COUNTED: usize = 256;
/// A real entry gives way to another only after this many calls without a hit, so that a cycle of many shapes
/// does not compile for ever.
const IDLE_CALLS: u64 = 4096;

/// The positions of the caches in a list of three.
pub(super) const REAL: usize = 0;
pub(super) const PARTIAL: usize = 1;
pub(super) const FULL: usize = 2;

/// What a function's caches have done.
#[derive(Default)]
pub(super) struct Usage {
    pub served: [u64; 3],
    pub compile_time: Duration,
}

pub(super) struct Caches {
    pub trace: Arc<Trace>,
    pub doubts: Doubts,
    /// The sizes of the call that was traced.
    first: Vec<i64>,
    calls: u64,
    /// Each with the number of the call that last used it.
    real: Vec<(Arc<Bound>, u64)>,
    /// With the symbols that stay at their `first` sizes.
    partial: Option<(Arc<Program>, Vec<bool>)>,
    full: Option<Arc<Program>>,
    /// The latest binding of the partial or the full program, and which.
    latest: Option<(Arc<Bound>, usize)>,
    recurrences: FxHashMap<Vec<i64>, u32>,
}

impl Caches {
    pub fn new(trace: Trace, doubts: Doubts, first: &[i64]) -> Self {
        let (real, recurrences) = Default::default();
        Self {
            trace: Arc::new(trace),
            doubts,
            first: first.to_vec(),
            calls: 0,
            real,
            partial: None,
            full: None,
            latest: None,
            recurrences,
        }
    }

    pub fn entries(&self) -> [usize; 3] {
        [self.real.len(), self.partial.iter().len(), self.full.iter().len()]
    }

    #[inline]
    pub fn admits(&self, key: &Key) -> bool {
        let is_real = self.real.iter().any(|(bound, _)| bound.sizes == key.sizes);
        (is_real || self.trace.guards.iter().all(|guard| guard.holds(&key.sizes)))
            && self.trace.late_guards.iter().all(|guard| guard.may_hold(&key.found))
    }

    /// The program for sizes that the trace admits.
    #[inline]
    pub fn serve(&mut self, sizes: &[i64], usage: &mut Usage) -> Result<Arc<Bound>> {
        self.calls += 1;
        match self.real.iter_mut().find(|(bound, _)| bound.sizes == sizes) {
            Some((bound, used)) => {
                *used = self.calls;
                usage.served[REAL] += 1;
                Ok(bound.clone())
            }
            None => self.serve_other(sizes, usage),
        }
    }

    fn serve_other(&mut self, sizes: &[i64], usage: &mut Usage) -> Result<Arc<Bound>> {
        let (trace, compile_time) = (self.trace.clone(), &mut usage.compile_time);
        let mut compile = |fixed: &[bool]| {
            let start = Instant::now();
            let program = Program::compile(&trace, sizes, fixed);
            *compile_time += start.elapsed();
            program
        };
        let (bound, cache) = if self.deserves_real(sizes) {
            let bound = compile(&vec![true; sizes.len()]).bind(sizes)?;
            self.real.push((bound.clone(), self.calls));
            (bound, REAL)
        } else if let Some(latest) = self.latest.as_ref().filter(|(bound, _)| bound.sizes == sizes) {
            latest.clone()
        } else {
            let same: Vec<_> = sizes.iter().zip(&self.first).map(|(size, first)| size == first).collect();
            let is_first = self.partial.is_none() && self.full.is_none();
            if is_first && trace.config.shapes == Shapes::Auto && same.contains(&true) {
                self.partial = Some((compile(&same), same.clone()));
            }
            let fits =
                |(_, fixed): &&(Arc<Program>, Vec<bool>)| fixed.iter().zip(&same).all(|(fixed, same)| !fixed || *same);
            let (program, cache) = match self.partial.as_ref().filter(fits) {
                Some((program, _)) => (program, PARTIAL),
                None => (&*self.full.get_or_insert_with(|| compile(&vec![false; sizes.len()])), FULL),
            };
            self.latest.insert((program.bind(sizes)?, cache)).clone()
        };
        usage.served[cache] += 1;
        Ok(bound)
    }

    /// Counts the shape, and makes room if it has earned a real entry.
    fn deserves_real(&mut self, sizes: &[i64]) -> bool {
        match self.trace.config.shapes {
            Shapes::Auto if self.real.is_empty() && sizes == self.first => return true,
            Shapes::Exact => {
                self.real.sort_by_key(|(_, used)| std::cmp::Reverse(*used));
                self.real.truncate(MOST_REAL - 1);
                return true;
            }
            _ => {}
        }
        if self.recurrences.len() == MOST_COUNTED {
            self.recurrences.clear();
        }
        let count = self.recurrences.entry(sizes.to_vec()).or_default();
        *count = count.saturating_add(1);
        if *count < RECURRENCES {
            return false;
        }
        if self.real.len() == MOST_REAL {
            let Some(idle) = self.real.iter().position(|(_, used)| self.calls - used > IDLE_CALLS) else {
                return false;
            };
            self.real.swap_remove(idle);
        }
        self.recurrences.remove(sizes).is_some()
    }
}
