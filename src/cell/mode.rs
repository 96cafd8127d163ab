//! Switches that change behind a shared reference. Their positions are part of the cache key.

use super::{Argument, Item, Walk, state};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

#[derive(Debug, Default)]
pub(crate) struct Flag(AtomicBool);

impl Flag {
    pub fn new(value: bool) -> Self {
        Self(value.into())
    }

    pub fn identity(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// The position, whatever a trace has been told.
    #[inline]
    pub fn load(&self) -> bool {
        self.0.load(Relaxed)
    }

    #[inline]
    pub fn get(&self) -> bool {
        state::traced_flag(self, None).unwrap_or_else(|| self.load())
    }

    pub fn set(&self, value: bool) {
        state::traced_flag(self, Some(value));
        self.0.store(value, Relaxed);
    }
}

/// Whether a cell is training. Give one to a cell whose `construct` needs to know, and
/// [`set_train`](super::Cell::set_train) finds it. It starts in evaluation, and a clone is the same switch.
#[derive(Clone, Debug, Default)]
pub struct Mode(pub(crate) Arc<Flag>);

impl Mode {
    /// Whether it is set to training.
    pub fn is_training(&self) -> bool {
        self.0.get()
    }
}

impl Argument for Mode {
    #[inline]
    fn walk(&self, walk: &mut Walk<'_>) {
        walk.item(Item::Mode(self));
    }
}
