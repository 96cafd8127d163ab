//! Switches that change behind a shared reference. Their positions are part of the cache key.

use super::settings::Settings;
use super::{Argument, Item, Parameter, Walk, state};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

/// Each parameter and each mode has one. It also keeps the settings of the cells whose first state it is.
#[derive(Debug, Default)]
pub(crate) struct Flag {
    word: AtomicU64,
    pub(super) settings: Settings,
}

/// What the cache key has of a flag: its position, whether a watched cell is around it, whether its parameter's
/// gradient is sparse, and which settings it keeps.
#[derive(Clone, Copy)]
pub(crate) struct FlagWord(pub u64);

impl FlagWord {
    pub fn position(self) -> bool {
        self.0 & 1 != 0
    }

    #[inline]
    pub fn is_watched(self) -> bool {
        self.0 & 2 != 0
    }

    pub(super) fn is_sparse(self) -> bool {
        self.0 & 4 != 0
    }

    pub(super) fn has_settings(self) -> bool {
        self.0 >> 3 != 0
    }
}

impl Flag {
    pub fn new(value: bool) -> Self {
        Self { word: u64::from(value).into(), settings: Settings::default() }
    }

    pub fn identity(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Its state, whatever a trace has been told.
    #[inline]
    pub fn load(&self) -> FlagWord {
        FlagWord(self.word.load(Relaxed))
    }

    #[inline]
    pub fn get(&self, holder: impl FnOnce() -> Holder) -> bool {
        state::traced_flag(self, None, holder).unwrap_or_else(|| self.load().position())
    }

    pub fn set(&self, value: bool, holder: impl FnOnce() -> Holder) {
        state::traced_flag(self, Some(value), holder);
        _ = self.word.fetch_update(Relaxed, Relaxed, |word| Some(word & !1 | u64::from(value)));
    }

    pub(super) fn set_sparse(&self, is_sparse: bool) {
        _ = self.word.fetch_update(Relaxed, Relaxed, |word| Some(word & !4 | u64::from(is_sparse) << 2));
    }

    /// `version` tells its settings from all others.
    pub(super) fn announce(&self, version: u64, is_watched: bool) {
        _ = self.word.fetch_update(Relaxed, Relaxed, |word| Some(version << 3 | u64::from(is_watched) << 1 | word & 5));
    }
}

/// What has a flag.
#[derive(Clone)]
pub(crate) enum Holder {
    Parameter(Parameter),
    Mode(Mode),
}

pub(crate) enum WeakHolder {
    Parameter(Weak<super::parameter::Shared>),
    Mode(Weak<Flag>),
}

impl Holder {
    pub fn flag(&self) -> &Flag {
        match self {
            Self::Parameter(parameter) => parameter.flag(),
            Self::Mode(mode) => &mode.0,
        }
    }

    pub fn downgrade(&self) -> WeakHolder {
        match self {
            Self::Parameter(parameter) => WeakHolder::Parameter(Arc::downgrade(&parameter.0)),
            Self::Mode(mode) => WeakHolder::Mode(Arc::downgrade(&mode.0)),
        }
    }
}

impl WeakHolder {
    pub fn upgrade(&self) -> Option<Holder> {
        match self {
            Self::Parameter(shared) => shared.upgrade().map(|own| Holder::Parameter(Parameter(own))),
            Self::Mode(flag) => flag.upgrade().map(|own| Holder::Mode(Mode(own))),
        }
    }
}

impl Argument for Holder {
    fn walk(&self, walk: &mut Walk<'_>) {
        match self {
            Self::Parameter(parameter) => parameter.walk(walk),
            Self::Mode(mode) => mode.walk(walk),
        }
    }
}

/// Whether a cell is training. Give one to a cell whose `construct` needs to know, and
/// [`set_train`](super::Cell::set_train) finds it. It starts in evaluation, and a clone is the same switch.
#[derive(Clone, Debug, Default)]
pub struct Mode(pub(crate) Arc<Flag>);

impl Mode {
    /// Whether it is set to training.
    pub fn is_training(&self) -> bool {
        self.0.get(|| Holder::Mode(self.clone()))
    }
}

impl Argument for Mode {
    #[inline]
    fn walk(&self, walk: &mut Walk<'_>) {
        walk.item(Item::Mode(self));
    }
}
