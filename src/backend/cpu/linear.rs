//! Rows of `f32` times weights `[outputs, inputs]` of `f32` or half precision, which are read where they lie. Each result is one
//! dot product, summed in an order that depends on its length alone. So a row gets the same bits whatever the other rows are.

use super::gemm::{AnyMatrix, Matrix, Scratch, blocks, copy_panel, sum_lanes, whole_vectors};
use super::kernel::{Address, Kernel, Operand};
use super::simd::{Float, Level, MOST_LANES, Vector, enter, prefetch, with_float, with_token};
use super::threads;
use crate::dtype::DType;
use crate::error::Result;
use pulp::Simd;
use std::ops::Range;

/// The weights' rows in a tile.
const COLUMNS: usize = 4;
/// The bytes of weights that a task takes, and of rows that meet them all before the next do.
const TASK_BYTES: usize = 128 << 10;
const GROUP_BYTES: usize = 32 << 10;
/// The bytes of weights, times the rows, that are worth handing to another thread.
const GRAIN: usize = 32 << 10;
/// Up to so many rows, weights of half precision are converted in registers. For more, once, into scratch.
const MAX_DIRECT_ROWS: usize = 8;
/// How far ahead of the weights their cache lines are asked for.
const AHEAD: usize = 4096;

pub(super) struct Linear {
    level: Level,
    dtype: DType,
    rows: usize,
    depth: usize,
    columns: usize,
    strides: [[isize; 2]; 2],
}

impl Linear {
    /// The inputs are `f32 [rows, depth]` and `[columns, depth]`. The output is row-major.
    pub fn new(level: Level, inputs: &[Operand]) -> Self {
        let (x, weight) = (inputs[0], inputs[1]);
        let strides = [x, weight].map(|operand| [operand.strides[0], operand.strides[1]]);
        Self { level, dtype: weight.dtype, rows: x.shape[0], depth: x.shape[1], columns: weight.shape[0], strides }
    }

    /// # Safety
    /// `x` has contiguous rows, and the matrices are valid for these rows and columns.
    unsafe fn multiply(&self, x: Matrix, mut weights: AnyMatrix, out: Matrix, columns: usize) -> Result<()> {
        let (pitch, mut _scratch) = (whole_vectors(self.depth, MOST_LANES), None);
        if weights.column_stride != 1 || self.rows > MAX_DIRECT_ROWS && self.dtype.is_half() {
            let copy = Matrix::with_rows(_scratch.insert(Scratch::new(columns * pitch)?).start(), pitch);
            // SAFETY: the caller's promise, and the scratch has room.
            unsafe { copy_panel(self.level, weights, columns, self.depth, copy) };
            weights = copy.into();
        }
        let group = (GROUP_BYTES / size_of::<f32>() / pitch.max(1) / 12).max(1) * 12;
        for rows in blocks(self.rows, group) {
            let (x, out, sizes) = (x.skip(rows.start, 0), out.skip(rows.start, 0), [rows.len(), self.depth, columns]);
            with_token!(self.level, |simd| with_float!(weights.dtype, T => {
                // SAFETY: the caller's promise.
                unsafe { by_tiles(simd, x, weights.of::<T>(), out, sizes) }
            }));
        }
        Ok(())
    }
}

unsafe fn by_tiles<S: Simd, T: Float>(
    simd: S,
    x: Matrix,
    weights: Matrix<T>,
    out: Matrix,
    [rows, depth, columns]: [usize; 3],
) {
    let tallest = if S::REGISTER_COUNT >= 32 { 6 } else { 3 };
    for part in blocks(columns, COLUMNS) {
        let mut row = 0;
        while row < rows {
            let height = [tallest, 4, 2, 1].into_iter().find(|&height| height <= tallest.min(rows - row)).unwrap_or(1);
            let tile = match height {
                6 if const { S::REGISTER_COUNT >= 32 } => tile::<S, T, 6>,
                4 if const { S::REGISTER_COUNT >= 32 } => tile::<S, T, 4>,
                3 if const { S::REGISTER_COUNT < 32 } => tile::<S, T, 3>,
                2 => tile::<S, T, 2>,
                _ => tile::<S, T, 1>,
            };
            // SAFETY: these are parts of the matrices.
            unsafe { tile(simd, x.skip(row, 0), weights, out.skip(row, 0), depth, part.clone()) };
            row += height;
        }
    }
}

/// Each size is a function of its own, so that the compiler gives it all the registers.
unsafe fn tile<S: Simd, T: Float, const ROWS: usize>(
    simd: S,
    x: Matrix,
    weights: Matrix<T>,
    out: Matrix,
    depth: usize,
    columns: Range<usize>,
) {
    // A tile that lacks columns repeats its last.
    let starts: [_; COLUMNS] =
        std::array::from_fn(|column| weights.at((columns.start + column).min(columns.end - 1), 0));
    let rows: [_; ROWS] = std::array::from_fn(|row| x.at(row, 0));
    enter(
        simd,
        #[inline(always)]
        // SAFETY: the promise of `multiply`.
        move || unsafe {
            let (lanes, mut sums) = (S::F32_LANES, [[Vector::splat(simd, 0.0); COLUMNS]; ROWS]);
            let ahead = starts[0].wrapping_byte_add(AHEAD).wrapping_offset(COLUMNS as isize * weights.row_stride);
            for at in (0..depth / lanes).map(|vector| vector * lanes) {
                if const { size_of::<T>() == 2 || ROWS <= 2 } {
                    for line in 0..(COLUMNS * lanes * size_of::<T>()).div_ceil(64) {
                        prefetch(ahead.wrapping_add(COLUMNS * at).wrapping_byte_add(64 * line));
                    }
                }
                add_terms(&mut sums, rows, starts, at, lanes);
            }
            if !depth.is_multiple_of(lanes) {
                add_terms(&mut sums, rows, starts, depth - depth % lanes, depth % lanes);
            }
            for (turn, sums) in sums.as_flattened().chunks(lanes).enumerate() {
                let mut totals = [Vector::splat(simd, 0.0); MOST_LANES];
                totals[..sums.len()].copy_from_slice(sums);
                let totals = sum_lanes(&mut totals);
                for (row, totals) in totals.as_slice()[..sums.len()].as_chunks::<COLUMNS>().0.iter().enumerate() {
                    let to = out.at(turn * lanes / COLUMNS + row, columns.start);
                    if columns.len() == COLUMNS {
                        to.cast::<[f32; COLUMNS]>().write(*totals);
                    } else {
                        to.copy_from_nonoverlapping(totals.as_ptr(), columns.len());
                    }
                }
            }
        },
    );
}

#[inline(always)]
unsafe fn add_terms<S: Simd, T: Float, const ROWS: usize>(
    sums: &mut [[Vector<S>; COLUMNS]; ROWS],
    rows: [*mut f32; ROWS],
    columns: [*mut T; COLUMNS],
    at: usize,
    len: usize,
) {
    let (simd, mut factors) = (sums[0][0].simd, sums[0]);
    // SAFETY: each row and each column has `len` elements from `at` on.
    unsafe {
        for (factor, column) in factors.iter_mut().zip(columns) {
            *factor = T::load_up_to(simd, column.add(at), len);
        }
        for (sums, row) in sums.iter_mut().zip(rows) {
            let element = Vector::load_up_to(simd, row.add(at), len);
            for column in 0..COLUMNS {
                sums[column] = element.mul_add(factors[column], sums[column]);
            }
        }
    }
}

impl Kernel for Linear {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        let (tiles, pitch) = (self.columns.div_ceil(COLUMNS), whole_vectors(self.depth, MOST_LANES));
        if self.rows == 0 || tiles == 0 {
            return Ok(());
        }
        let (mut x, mut strides, mut _scratch) = (inputs[0], self.strides[0], None);
        if strides[1] != 1 {
            let copy =
                Matrix::with_rows(_scratch.insert(Scratch::new(self.rows.saturating_mul(pitch))?).start(), pitch);
            // SAFETY: the caller's promise, and the scratch has room.
            unsafe { copy_panel(self.level, AnyMatrix::new(x, DType::F32, strides), self.rows, self.depth, copy) };
            (x, strides) = (Address::of(copy.start), [pitch as isize, 1]);
        }
        let bytes = self.columns * self.depth * self.dtype.size();
        let threads = threads::tasks_for(bytes.saturating_mul(self.rows), GRAIN);
        let tasks = bytes.div_ceil(TASK_BYTES).next_multiple_of(threads).clamp(1, tiles);
        threads::try_run(tasks, &|task| {
            let tiles = threads::share(tiles, task, tasks);
            let (first, end) = (tiles.start * COLUMNS, self.columns.min(tiles.end * COLUMNS));
            let weights = AnyMatrix::new(inputs[1], self.dtype, self.strides[1]).skip(first, 0);
            let out = Matrix::new(outputs[0], [self.columns as isize, 1]).skip(0, first);
            // SAFETY: the caller's promise, and tasks have different columns.
            unsafe { self.multiply(Matrix::new(x, strides), weights, out, end - first) }
        })
    }
}
