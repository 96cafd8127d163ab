//! Makes calls follow one another where the host reads what they go on to change: a parameter, or a generator's numbers.

use super::key::Key;
use crate::cell::{Drawing, state};
use parking_lot::{ReentrantMutex, ReentrantMutexGuard};
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

/// How long a thread waits for another's call before it goes ahead: that call may be waiting for this thread.
pub(super) const PATIENCE: Duration = Duration::from_secs(2);

/// Those of one function.
pub(super) struct Turns {
    /// Whether a call has waited in vain. The others then no longer wait.
    is_impatient: AtomicBool,
}

/// The model's lock and its generators', as far as they could be had.
pub(super) struct Turn {
    _model: Option<ReentrantMutexGuard<'static, ()>>,
    _generators: Vec<Drawing>,
}

impl Turns {
    pub const fn new() -> Self {
        Self { is_impatient: AtomicBool::new(false) }
    }

    /// Generators come first, because the caller may be drawing from one already.
    #[cold]
    pub fn take(&self, key: &Key) -> Box<Turn> {
        static MODELS: [ReentrantMutex<()>; 256] = [const { ReentrantMutex::new(()) }; 256];
        let parameters = || key.inputs.iter().filter_map(|input| input.parameter.as_ref());
        let generators = state::generators(&mut parameters());
        let _generators =
            generators.into_iter().filter_map(|generator| self.wait(|time| Drawing::start(generator, time))).collect();
        let identity = parameters().next().map_or(std::ptr::from_ref(self).addr(), |parameter| parameter.identity());
        let model = &MODELS[rustc_hash::FxBuildHasher.hash_one(identity) as usize % MODELS.len()];
        Box::new(Turn { _generators, _model: self.wait(|time| model.try_lock_for(time)) })
    }

    fn wait<G>(&self, lock: impl FnOnce(Duration) -> Option<G>) -> Option<G> {
        let guard = lock(if self.is_impatient.load(Relaxed) { Duration::ZERO } else { PATIENCE });
        self.is_impatient.fetch_or(guard.is_none(), Relaxed);
        guard
    }
}
