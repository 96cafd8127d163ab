//! Where a cell keeps its hooks, its declared inputs and its other settings.

use super::flag::{Flag, Holder};
use super::records::{self, Stamp};
use super::{Argument, Cell, Item, Walk, hooks, state};
use crate::error::Result;
use crate::tensor::trace;
use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

/// The field in which a cell keeps its hooks, and what [`set_inputs`](crate::Construct::set_inputs),
/// [`set_jit_config`](crate::Construct::set_jit_config) and [`set_recompute`](crate::Construct::set_recompute) set.
///
/// `#[derive(Cell)]` and `#[jit]` find it by its type. The settings then stay with the cell whatever becomes of its other
/// fields. A clone is the *same* settings, as a clone of a [`Parameter`](super::Parameter) is the same parameter.
///
/// ```
/// # use sporecast::prelude::*;
/// #[derive(Cell, Default)]
/// struct Double {
///     settings: CellSettings,
/// }
///
/// impl Construct for Double {
///     fn construct(&self, x: &Tensor) -> Tensor {
///         x * 2
///     }
/// }
///
/// let cell = Double::default();
/// cell.register_forward_hook(|_, y| y + 1)?;
/// assert_eq!(cell.call(&Tensor::ones([])).item::<f32>()?, 3.0);
/// # Ok::<(), sporecast::Error>(())
/// ```
///
/// The field is optional. A struct without one is known by the layers, parameters and modes in it: it has its settings for as
/// long as it holds one of those that it had when it got the first, and a clone that has them all shares the settings. That takes a walk over
/// its fields in each call.
#[derive(Clone, Default)]
pub struct CellSettings(pub(crate) Arc<Flag>, pub(super) Stamp);

impl CellSettings {
    /// No settings yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The derive calls this on every field. For other types it finds a method that gives nothing.
    #[doc(hidden)]
    #[inline]
    pub fn as_cell_settings(&self) -> Option<&Self> {
        Some(self)
    }

    /// Those of a cell, to be changed.
    pub(crate) fn of(cell: &(impl Cell + ?Sized)) -> Result<Self> {
        cell.own_settings().cloned().map_or_else(|| records::find_or_add(cell), Ok)
    }

    /// Those of a cell that is being called, unless there are none.
    #[inline]
    pub(crate) fn find(cell: &(impl Cell + ?Sized)) -> Option<Cow<'_, Self>> {
        let settings = match cell.own_settings() {
            Some(settings) => Cow::Borrowed(settings),
            None => Cow::Owned(records::find(cell.cell_type(), &cell)?),
        };
        settings.read().then_some(settings)
    }

    /// Whether there are any. A trace that asks depends on them.
    #[inline]
    fn read(&self) -> bool {
        let has_settings = self.0.load().has_settings();
        if self.0.predates_trace() && !state::is_in_key(&self.0, || Holder::Settings(self.clone())) && has_settings {
            trace::break_here("it uses a cell that is not among its arguments; pass it in, or make it a field");
        }
        has_settings
    }

    /// For the layer that a builder makes of this one's: it starts with the same settings, and shares no later change with
    /// the clones of the old layer.
    pub(crate) fn fork(&self) -> Self {
        if !self.read() {
            return Self::new();
        }
        let fork = Self(Arc::new(self.0.copy()), Stamp::default());
        hooks::note_copies(&Holder::Settings(fork.clone()));
        fork
    }
}

impl Argument for CellSettings {
    #[inline]
    fn walk(&self, walk: &mut Walk<'_>) {
        walk.item(Item::Settings(self));
        self.0.records.walk(&self.1, walk);
    }
}

// A setting is replaced whole or not at all.
impl std::panic::UnwindSafe for CellSettings {}
impl std::panic::RefUnwindSafe for CellSettings {}

impl fmt::Debug for CellSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CellSettings").finish_non_exhaustive()
    }
}
