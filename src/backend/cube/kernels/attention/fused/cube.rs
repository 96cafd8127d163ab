//! One cube's share of the fused kernel, and what its two ways of multiplying have in common.

use super::{Array, FusedAttention};
use crate::backend::cube::code::{Code, Val};
use crate::backend::cube::kernels::stage::Spot;
use crate::dtype::DType::F32;

#[derive(Clone, Copy)]
pub(super) struct Cube<'c> {
    pub kernel: &'c FusedAttention,
    pub code: &'c Code<'c>,
    /// The number of its head among all, and that head's batch item and number there.
    pub matrix: Val<'c>,
    head: [Val<'c>; 2],
    /// The first row that it holds.
    pub first: Val<'c>,
}

/// Some swept rows.
#[derive(Clone, Copy)]
pub(super) struct Block<'c> {
    pub first: Val<'c>,
    /// Which copy of the stages has them, if they are staged whole.
    pub copy: Val<'c>,
}

pub(super) type Numbers<'c> = Vec<Val<'c>>;

/// How the units share matrices that have a row for each held one. A list of numbers is one unit's part of such a matrix. All
/// units of the cube make each call.
pub(super) trait Multiplier<'c> {
    /// The rows that this unit has a part of.
    fn rows(&self) -> Numbers<'c>;

    /// For each number of a matrix with so many columns, which of those rows it is in, and its column.
    fn places(&self, columns: u32) -> Vec<(usize, Val<'c>)>;

    /// This unit's number among those that share its rows.
    fn place_in_row(&self) -> Val<'c>;

    /// Combines a number for each row with those of the other units there.
    fn across(&self, numbers: &[Val<'c>], combine: fn(Val<'c>, Val<'c>) -> Val<'c>) -> Numbers<'c>;

    /// Carries a state through the blocks of a range.
    fn sweep(
        &self,
        range: [Val<'c>; 2],
        state: &[Val<'c>],
        next: &dyn Fn(Block<'c>, Numbers<'c>) -> Numbers<'c>,
    ) -> Numbers<'c>;

    /// The product of each row of a held array with each row of a block of the swept one of the same number.
    fn pair_products(&self, array: usize, block: Block<'c>) -> Numbers<'c>;

    /// Adds to `sums` the product of `left` with a block of a swept array.
    fn add_product(&self, left: &[Val<'c>], array: usize, block: Block<'c>, sums: &mut [Val<'c>]);
}

impl<'c> Cube<'c> {
    pub fn new(kernel: &'c FusedAttention, code: &'c Code<'c>, index: Val<'c>) -> Self {
        let [heads, tiles] = kernel.counts.map(|count| code.word(count));
        // Under a causal mask the last queries have the most work, so they start first.
        let tile = if kernel.holds_keys { index % tiles } else { tiles - 1 - index % tiles };
        let matrix = index / tiles;
        Self { kernel, code, matrix, head: [matrix / heads, matrix % heads], first: tile * kernel.shape.rows }
    }

    pub fn spot<T>(&self, array: &Array<T>, [row, column]: [Val<'c>; 2]) -> Spot<'c> {
        let (strides, lens) =
            (array.strides.map(|word| self.code.word(word)), array.lens.map(|word| self.code.word(word)));
        let start = self.head[0] * strides[0] + self.head[1] * strides[1] + row * strides[2];
        match array.dense_len {
            Some(len) if len == self.kernel.features => (row.lt(lens[0]), start + column),
            Some(len) => (row.lt(lens[0]) & column.lt(len), start + column),
            None => (row.lt(lens[0]) & column.lt(lens[1]), start + column * strides[3]),
        }
    }

    /// A unit's part of a matrix with so many columns.
    pub fn zeros(&self, columns: u32) -> Numbers<'c> {
        vec![self.code.float(F32, 0.0); (self.kernel.shape.rows * columns / self.code.units()) as usize]
    }
}
