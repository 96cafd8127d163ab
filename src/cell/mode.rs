//! The switch between training and evaluation.

use super::flag::{Flag, Holder};
use super::records::Stamp;
use super::{Argument, Item, Walk};
use std::fmt;
use std::sync::Arc;

/// Whether a cell is training. Give one to a cell whose `construct` needs to know, and
/// [`set_train`](super::Cell::set_train) finds it. It starts in evaluation, and a clone is the same switch.
#[derive(Clone, Default)]
pub struct Mode(pub(crate) Arc<Flag>, pub(super) Stamp);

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
        self.0.records.walk(&self.1, walk);
    }
}

impl fmt::Debug for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.load().position() { "Mode(training)" } else { "Mode(evaluation)" })
    }
}
