//! What changes behind a shared reference, apart from a parameter's value. All of it is part of the cache key.

use super::records::{Records, Stamp};
use super::{CellSettings, Item, Mode, Parameter, state};
use crate::shape::guards::{TraceId, current_trace};
use crate::tensor::trace;
use parking_lot::Mutex;
use std::any::Any;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

/// Each [`Parameter`], [`Mode`] and [`CellSettings`] has one, which its clones share.
pub(crate) struct Flag {
    word: AtomicU64,
    /// The trace under way when it was made.
    trace: Option<TraceId>,
    /// A cell's settings or a parameter's hooks, at most one of each type.
    settings: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
    pub(super) records: Records,
}

bitflags::bitflags! {
    /// The low bits of a [`FlagWord`].
    #[derive(Clone, Copy)]
    struct Bits: u64 {
        /// A mode is training, or a parameter requires gradients.
        const ON = 1;
        /// The parameter's gradient is sparse.
        const SPARSE = 1 << 1;
    }
}

/// The bits above [`Bits`] tell one list of settings from all others, and are 0 for none.
const VERSION_SHIFT: u32 = Bits::all().bits().count_ones();

/// What the cache key has of a flag.
#[derive(Clone, Copy)]
pub(crate) struct FlagWord(pub u64);

impl FlagWord {
    #[inline]
    fn has(self, bits: Bits) -> bool {
        Bits::from_bits_retain(self.0).contains(bits)
    }

    pub fn position(self) -> bool {
        self.has(Bits::ON)
    }

    pub(super) fn is_sparse(self) -> bool {
        self.has(Bits::SPARSE)
    }

    #[inline]
    pub(super) fn has_settings(self) -> bool {
        self.0 >> VERSION_SHIFT != 0
    }
}

impl Default for Flag {
    fn default() -> Self {
        Self::new(false)
    }
}

impl Flag {
    pub fn new(is_on: bool) -> Self {
        let word = if is_on { Bits::ON } else { Bits::empty() }.bits().into();
        Self { word, trace: current_trace(), settings: Mutex::default(), records: Records::default() }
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

    pub fn set(&self, is_on: bool, holder: impl FnOnce() -> Holder) {
        // The call may never enter a branch that is being recorded, so that has to go step by step.
        if trace::is_in_body() && is_on != self.load().position() {
            return trace::depend_on_call("a branch or a loop changes the training mode or `requires_grad`");
        }
        state::traced_flag(self, Some(is_on), holder);
        self.set_bits(Bits::ON, is_on);
    }

    pub(super) fn turn_off(&self) {
        self.set_bits(Bits::ON, false);
    }

    pub(super) fn set_sparse(&self, is_sparse: bool) {
        self.set_bits(Bits::SPARSE, is_sparse);
    }

    fn set_bits(&self, bits: Bits, value: bool) {
        _ = if value { self.word.fetch_or(bits.bits(), Relaxed) } else { self.word.fetch_and(!bits.bits(), Relaxed) };
    }

    /// Whether the thread is tracing code that has not made this flag itself.
    #[inline]
    pub(super) fn predates_trace(&self) -> bool {
        current_trace().is_some_and(|trace| self.trace != Some(trace))
    }

    /// The setting of this type.
    pub fn setting<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        self.settings.lock().iter().find_map(|setting| setting.clone().downcast().ok())
    }

    /// Replaces the setting of this type.
    pub fn replace<T: Any + Send + Sync>(&self, new: Option<Arc<T>>) {
        let _old = self.edit(|settings| {
            let old = settings.iter().position(|setting| setting.is::<T>()).map(|index| settings.remove(index));
            settings.extend(new.map(|new| new as _));
            old
        });
    }

    /// One with the same settings, but for a watcher.
    pub(super) fn copy(&self) -> Self {
        let (copy, kept) = (Self::default(), self.settings.lock().clone());
        copy.edit(|settings| settings.extend(kept.into_iter().filter(|setting| !is_watcher(setting))));
        copy
    }

    /// What `edit` gives is dropped outside the lock, as dropping a hook runs the user's code.
    fn edit<R>(&self, edit: impl FnOnce(&mut Vec<Arc<dyn Any + Send + Sync>>) -> R) -> R {
        static VERSIONS: AtomicU64 = AtomicU64::new(1);
        let mut settings = self.settings.lock();
        let result = edit(&mut settings);
        let version = if settings.is_empty() { 0 } else { VERSIONS.fetch_add(1, Relaxed) };
        let next = |word| Bits::from_bits_truncate(word).bits() | version << VERSION_SHIFT;
        _ = self.word.fetch_update(Relaxed, Relaxed, |word| Some(next(word)));
        result
    }
}

fn is_watcher(setting: &Arc<dyn Any + Send + Sync>) -> bool {
    setting.is::<crate::tensor::watch::Watcher>()
}

/// What has a flag.
#[derive(Clone)]
pub(crate) enum Holder {
    Parameter(Parameter),
    Mode(Mode),
    Settings(CellSettings),
}

pub(crate) enum WeakHolder {
    Parameter(Weak<super::parameter::Shared>),
    Mode(Weak<Flag>),
    Settings(Weak<Flag>),
}

impl Holder {
    pub fn of(item: &Item) -> Option<Self> {
        match *item {
            Item::Parameter(parameter) => Some(Self::Parameter(parameter.clone())),
            Item::Mode(mode) => Some(Self::Mode(mode.clone())),
            Item::Settings(settings) => Some(Self::Settings(settings.clone())),
            _ => None,
        }
    }

    pub fn flag(&self) -> &Flag {
        match self {
            Self::Parameter(parameter) => parameter.flag(),
            Self::Mode(Mode(flag, _)) | Self::Settings(CellSettings(flag, _)) => flag,
        }
    }

    pub fn downgrade(&self) -> WeakHolder {
        match self {
            Self::Parameter(parameter) => WeakHolder::Parameter(Arc::downgrade(&parameter.0)),
            Self::Mode(mode) => WeakHolder::Mode(Arc::downgrade(&mode.0)),
            Self::Settings(settings) => WeakHolder::Settings(Arc::downgrade(&settings.0)),
        }
    }
}

impl WeakHolder {
    pub fn upgrade(&self) -> Option<Holder> {
        Some(match self {
            Self::Parameter(shared) => Holder::Parameter(Parameter(shared.upgrade()?, Stamp::default())),
            Self::Mode(flag) => Holder::Mode(Mode(flag.upgrade()?, Stamp::default())),
            Self::Settings(flag) => Holder::Settings(CellSettings(flag.upgrade()?, Stamp::default())),
        })
    }
}
