//! The end of a product: the epilogue, applied to sums that are still in registers, and the store.

use super::ahead::LINE;
use super::matrix::{Matrix, blocks};
use crate::backend::cpu::simd::{Vector, enter, prefetch};
use pulp::Simd;

/// Where sums go, and what happens to them on the way.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    /// Has contiguous rows.
    pub out: Matrix,
    pub bias: Option<*const f32>,
    /// Has the strides of `out`, and may be `out` itself.
    pub addend: Option<*const f32>,
    pub relu: bool,
}

impl Target {
    /// Adds to `out` if `accumulate`, and otherwise overwrites it.
    #[inline(always)]
    pub fn new(out: Matrix, accumulate: bool) -> Self {
        Self { out, bias: None, addend: accumulate.then_some(out.start), relu: false }
    }

    #[inline(always)]
    pub(super) fn skip(self, row: usize, column: usize) -> Self {
        let offset = row as isize * self.out.row_stride + column as isize;
        Self {
            out: self.out.shifted(offset),
            bias: self.bias.map(|bias| bias.wrapping_add(column)),
            addend: self.addend.map(|addend| addend.wrapping_offset(offset)),
            relu: self.relu,
        }
    }

    /// The target of one block of a sum that is taken in several.
    #[inline(always)]
    pub(super) fn for_block(self, first: bool, last: bool) -> Self {
        Self { relu: self.relu && last, ..if first { self } else { Self::new(self.out, true) } }
    }

    /// Asks for what [`Self::store`] will read or write, which arrives while the sums are taken.
    #[inline(always)]
    pub(super) fn prefetch(&self, rows: usize, columns: usize) {
        let read = Matrix { start: self.addend.map_or(self.out.start, <*const f32>::cast_mut), ..self.out };
        for row in 0..rows {
            (0..columns.div_ceil(LINE)).for_each(|line| prefetch(read.at(row, 0).wrapping_add(line * LINE)));
        }
    }

    /// Finishes and stores one row of sums that are in memory.
    ///
    /// # Safety
    /// The target is valid for the columns, and `sums` for those in whole vectors.
    #[inline(always)]
    pub(super) unsafe fn store_row<S: Simd>(self, simd: S, sums: *const f32, columns: usize) {
        for lanes in blocks(columns, S::F32_LANES) {
            // SAFETY: the caller's promise.
            unsafe {
                self.skip(0, lanes.start).store(simd, [[Vector::load(simd, sums.add(lanes.start))]], lanes.len())
            };
        }
    }

    /// As [`Self::store`], with one copy of the code for any number of rows.
    #[inline(never)]
    pub(super) unsafe fn store_rows<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        sums: &[[Vector<S>; VECTORS]],
        last: usize,
    ) {
        let target = *self;
        enter(
            simd,
            #[inline(always)]
            move || {
                for (row, sums) in sums.iter().enumerate() {
                    // SAFETY: the caller's promise.
                    unsafe { target.skip(row, 0).store(simd, [*sums], last) };
                }
            },
        )
    }

    /// Finishes and stores `sums`, whose last vector holds `last` columns.
    ///
    /// # Safety
    /// The target is valid for that many rows and columns.
    #[inline(always)]
    pub(super) unsafe fn store<S: Simd, const ROWS: usize, const VECTORS: usize>(
        self,
        simd: S,
        mut sums: [[Vector<S>; VECTORS]; ROWS],
        last: usize,
    ) {
        let Self { out, bias, addend, relu } = self;
        let len = |vector| if vector + 1 < VECTORS { S::F32_LANES } else { last };
        let offset = |row, vector| row as isize * out.row_stride + (vector * S::F32_LANES) as isize;
        if let Some(bias) = bias {
            for vector in 0..VECTORS {
                // SAFETY: the caller's promise.
                let bias = unsafe { Vector::load_up_to(simd, bias.offset(offset(0, vector)), len(vector)) };
                for sums in &mut sums {
                    sums[vector] = sums[vector] + bias;
                }
            }
        }
        if let Some(addend) = addend {
            for (row, sums) in sums.iter_mut().enumerate() {
                for (vector, sum) in sums.iter_mut().enumerate() {
                    // SAFETY: the caller's promise.
                    *sum = *sum + unsafe { Vector::load_up_to(simd, addend.offset(offset(row, vector)), len(vector)) };
                }
            }
        }
        if relu {
            for sum in sums.as_flattened_mut() {
                *sum = sum.relu();
            }
        }
        for (row, sums) in sums.iter().enumerate() {
            for (vector, sum) in sums.iter().enumerate() {
                // SAFETY: the caller's promise.
                unsafe { sum.store_up_to(out.start.offset(offset(row, vector)), len(vector)) };
            }
        }
    }
}
