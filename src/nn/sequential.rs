//! Cells of any types, one after another.

use super::Construct;
use crate::cell::{Argument, Cell, CellSettings, Walk};
use crate::jit::{Dispatch, Site};
use crate::tensor::Tensor;
use std::fmt;

/// Passes a tensor through its cells in order. Their parameters are named by position, as in `0.weight`.
///
/// ```
/// # use sporecast::prelude::*;
/// let net = nn::SequentialCell::new().append(nn::Dense::new(4, 8)).append(nn::ReLU).append(nn::Dense::new(8, 2));
/// assert_eq!(net.call(&Tensor::zeros([5, 4])).shape().to_vec(), [5, 2]);
/// assert_eq!(net.trainable_params().names(), ["0.weight", "0.bias", "2.weight", "2.bias"]);
/// ```
#[derive(Default)]
#[must_use]
pub struct SequentialCell {
    cells: Vec<Box<dyn Construct>>,
    settings: CellSettings,
}

impl SequentialCell {
    /// No cells yet: it gives its input back.
    pub fn new() -> Self {
        Self::default()
    }

    /// With one more cell at the end.
    pub fn append(mut self, cell: impl Construct + 'static) -> Self {
        self.cells.push(Box::new(cell));
        self
    }

    /// The cells, in order.
    pub fn cells(&self) -> &[Box<dyn Construct>] {
        &self.cells
    }

    /// Takes it apart. `from` puts a list of cells together again.
    pub fn into_cells(self) -> Vec<Box<dyn Construct>> {
        self.cells
    }
}

impl From<Vec<Box<dyn Construct>>> for SequentialCell {
    fn from(cells: Vec<Box<dyn Construct>>) -> Self {
        Self { cells, settings: CellSettings::new() }
    }
}

// Not derived, so that the name of the field stays out of the parameters' names.
impl Argument for SequentialCell {
    fn walk(&self, walk: &mut Walk<'_>) {
        walk.own_cell(self);
        self.cells.walk(walk);
        self.settings.walk(walk);
    }
}

impl Cell for SequentialCell {
    fn own_settings(&self) -> Option<&CellSettings> {
        Some(&self.settings)
    }
}

impl Dispatch for SequentialCell {
    fn is_layer(&self) -> bool {
        self.cells.iter().all(|cell| cell.is_layer())
    }

    fn jit_site(&self) -> Option<&'static Site> {
        None
    }
}

impl Construct for SequentialCell {
    #[track_caller]
    fn construct(&self, x: &Tensor) -> Tensor {
        let mut x = x.clone();
        // A closure would hide the caller's line.
        for cell in &self.cells {
            x = cell.call(&x);
        }
        x
    }
}

impl fmt::Debug for SequentialCell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SequentialCell({} cells)", self.cells.len())
    }
}
