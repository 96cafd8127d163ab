//! Where the random numbers of a dataset's stages come from. Resumed runs depend on them, so the mixing is our own.

use crate::ops::drawing_from;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// One time through the stages. Before a slice, the items are those of the first epoch but their random numbers are not.
#[derive(Clone, Copy)]
pub(super) struct Pass {
    /// The epoch that decides which items come, and in which order.
    pub order: usize,
    pub epoch: usize,
}

impl Pass {
    pub fn of(epoch: usize) -> Self {
        Self { order: epoch, epoch }
    }
}

/// SplitMix64's finaliser. It leaves 0 as it is.
fn scrambled(word: u64) -> u64 {
    let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}

/// A number that looks unrelated to these. The epoch is scrambled before it meets the seed, as both tend to be small.
pub(crate) fn mixed(seed: u64, [epoch, position]: [usize; 2]) -> u64 {
    let words = [scrambled(epoch as u64), position as u64, 0];
    words.into_iter().fold(seed, |state, word| scrambled((state ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15)))
}

/// The random numbers of one stage.
#[derive(Clone)]
pub(super) struct Draws {
    seed: u64,
    has_drawn: Arc<AtomicBool>,
}

impl Draws {
    pub fn new(seed: u64) -> Self {
        Self { seed, has_drawn: Arc::default() }
    }

    /// Runs the user's code with the numbers of one position of one epoch.
    pub fn run<R>(&self, place: [usize; 2], work: impl FnOnce() -> R) -> R {
        let (result, [_, draws]) = drawing_from([mixed(self.seed, place), 0], work);
        if draws > 0 {
            self.has_drawn.store(true, Relaxed);
        }
        result
    }

    /// Whether that code has ever used any.
    pub fn has_drawn(&self) -> bool {
        self.has_drawn.load(Relaxed)
    }
}
