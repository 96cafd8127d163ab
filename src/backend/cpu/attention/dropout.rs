//! Drops attention weights a block at a time. A weight's random number is the one that `rand` would give its place in the
//! whole matrix, so both directions find the same mask and neither stores it.

use super::{Attention, KEY_BLOCK, Workspace};
use crate::backend::cpu::gemm::{Matrix, blocks, copy_panel};
use crate::backend::cpu::kernel::Address;
use crate::backend::cpu::random::{Key, fill_run};
use crate::backend::cpu::simd::{MAX_LANES, Vector};
use pulp::Simd;
use std::ops::Range;

/// A run of random numbers may spill over by one on either side.
const RUN: usize = KEY_BLOCK + MAX_LANES;
/// The elements of the workspace that each query of a block needs.
pub(super) const SCRATCH: usize = RUN + KEY_BLOCK;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Dropout {
    pub probability: f32,
    /// Of the weights that stay.
    pub factor: f32,
    /// What is added to the offset of the random state.
    pub stream: u64,
}

/// The mask of one head.
#[derive(Clone, Copy)]
pub(super) struct Mask {
    dropout: Dropout,
    key: Key,
    /// The place of the head's first weight.
    first: usize,
}

impl Mask {
    /// # Safety
    /// `state` is that of a generator.
    pub unsafe fn new(dropout: Dropout, state: Address, first: usize) -> Self {
        // SAFETY: the caller's promise.
        Self { dropout, key: unsafe { Key::read(state, dropout.stream) }, first }
    }

    /// The factor of each weight, in the layout of a block of scores.
    ///
    /// # Safety
    /// The workspace has [`SCRATCH`] elements for each of `width`, which is the number of queries in whole vectors.
    #[inline(always)]
    pub unsafe fn factors<S: Simd>(
        &self,
        simd: S,
        attention: &Attention,
        [queries, keys]: [Range<usize>; 2],
        width: usize,
        mut workspace: Workspace,
    ) -> Matrix {
        let (runs, factors) = (workspace.take(width, RUN).skip(0, 1), workspace.take(KEY_BLOCK, width));
        let [probability, zero, factor] =
            [self.dropout.probability, 0.0, self.dropout.factor].map(|value| Vector::splat(simd, value));
        // SAFETY: the caller's promise; each run has room on both sides.
        unsafe {
            for (row, query) in queries.clone().enumerate() {
                let start = self.first + query * attention.keys;
                fill_run(runs.at(row, 0), self.key, start + keys.start..start + keys.end);
            }
            copy_panel(attention.level, runs.transposed().into(), keys.len(), queries.len(), factors);
            for lanes in blocks(keys.len() * width, S::F32_LANES) {
                let at = factors.start.add(lanes.start);
                Vector::load(simd, at).if_less(probability, zero, factor).store(at);
            }
        }
        factors
    }
}

/// Multiplies the first `keys` rows of a block by those of `factors`.
///
/// # Safety
/// Both have those rows, of `width` elements in whole vectors and without gaps.
#[inline(always)]
pub(super) unsafe fn apply<S: Simd>(simd: S, block: Matrix, factors: Matrix, keys: usize, width: usize) {
    for lanes in blocks(keys * width, S::F32_LANES) {
        // SAFETY: the caller's promise.
        unsafe {
            let at = block.start.add(lanes.start);
            (Vector::load(simd, at) * Vector::load(simd, factors.start.add(lanes.start))).store(at);
        }
    }
}
