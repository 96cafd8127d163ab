//! When each kernel of a plan ran, for a thread that asks.

use crate::compiler::Plan;
use crate::platform::Instant;
use crate::thread::{Name, Part};
use std::cell::RefCell;
use std::sync::Arc;

const RUNS: Part<RefCell<Option<Vec<Run>>>> = Part::new(Name::Timeline);

/// One run of a plan.
#[derive(Clone)]
pub(crate) struct Run {
    pub plan: Arc<Plan>,
    pub symbols: Vec<i64>,
    /// When the first step started, and then when each ended.
    pub instants: Vec<Instant>,
}

/// Records this thread's runs until it is finished or dropped. Recordings nest.
pub(crate) struct Timeline {
    outer: Option<Vec<Run>>,
}

impl Timeline {
    pub fn start() -> Self {
        Self { outer: RUNS.replace(Some(Vec::new())) }
    }

    pub fn finish(mut self) -> Vec<Run> {
        let runs = RUNS.take().unwrap_or_default();
        self.outer.iter_mut().for_each(|outer| outer.extend_from_slice(&runs));
        runs
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        RUNS.set(self.outer.take());
    }
}

/// Times the steps of one run.
pub(super) struct Stopwatch(Run);

impl Stopwatch {
    /// Gives one only if the thread is recording.
    #[inline]
    pub fn new(plan: &Arc<Plan>, symbols: &[i64]) -> Option<Self> {
        RUNS.with_borrow(Option::is_some).then(|| {
            let instants = Vec::with_capacity(plan.steps.len() + 1);
            Self(Run { plan: plan.clone(), symbols: symbols.to_vec(), instants })
        })
    }

    /// To be called just before the first step, and when each has finished.
    pub fn lap(&mut self) {
        self.0.instants.push(Instant::now());
    }

    pub fn stop(self) {
        RUNS.with_borrow_mut(|runs| runs.as_mut().map(|runs| runs.push(self.0)));
    }
}
