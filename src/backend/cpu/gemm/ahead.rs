//! Fetches the operands of the next block, a few cache lines at a time, while this one is multiplied. They can take
//! as long to arrive from memory as to multiply, and the processor does not foresee short runs that lie far apart.

use super::matrix::AnyMatrix;
use crate::backend::cpu::memory::ALIGN;
use crate::backend::cpu::simd::prefetch;

/// The `f32` in a cache line.
pub(super) const LINE: usize = 16;

/// Runs of cache lines that are yet to be fetched. It counts bytes.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    next: *const u8,
    run_end: *const u8,
    run_len: usize,
    run_stride: isize,
    /// The calls of `fetch` that still have something to do.
    rounds: usize,
    lines_in_round: usize,
}

impl Ahead {
    pub const NOTHING: Self = Self {
        next: std::ptr::null(),
        run_end: std::ptr::null(),
        run_len: 0,
        run_stride: 0,
        rounds: 0,
        lines_in_round: 0,
    };

    /// Spreads `rows` by `columns` of a matrix over at most `rounds`, if its rows or its columns are contiguous.
    #[inline]
    pub fn new(matrix: AnyMatrix, rows: usize, columns: usize, rounds: usize) -> Self {
        let (runs, run_len, run_stride) = match (matrix.row_stride, matrix.column_stride) {
            (stride, 1) if stride == columns as isize => (1, rows * columns, 0),
            (stride, 1) => (rows, columns, stride),
            (1, stride) => (columns, rows, stride),
            _ => return Self::NOTHING,
        };
        let (next, size) = (matrix.start.0.cast_const(), matrix.dtype.size());
        let (run_len, run_stride) = ((run_len * size).next_multiple_of(ALIGN), run_stride.wrapping_mul(size as isize));
        let lines = runs * run_len / ALIGN;
        let lines_in_round = lines.div_ceil(rounds.max(1)).max(1);
        let rounds = lines.div_ceil(lines_in_round);
        Self { next, run_end: next.wrapping_add(run_len), run_len, run_stride, rounds, lines_in_round }
    }

    #[inline(always)]
    pub fn is_done(&self) -> bool {
        self.rounds == 0
    }

    #[inline(always)]
    pub fn fetch(&mut self) {
        if self.is_done() {
            return;
        }
        self.rounds -= 1;
        let mut left = self.lines_in_round;
        while left > 0 {
            // Every tile has a copy of this loop, so the compiler must not unroll it.
            left = std::hint::black_box(left - 1);
            prefetch(self.next);
            self.next = self.next.wrapping_add(ALIGN);
            if self.next == self.run_end {
                self.run_end = self.run_end.wrapping_offset(self.run_stride);
                self.next = self.run_end.wrapping_sub(self.run_len);
            }
        }
    }
}
