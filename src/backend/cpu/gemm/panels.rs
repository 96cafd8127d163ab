//! Copies of the right operand in the layout that tiles read best: panels of a few columns, each one contiguous.

use super::matrix::{AnyMatrix, Matrix, blocks};
use super::tile::{TILE_ROWS, panel_width};
use crate::backend::cpu::kernel::{Address, Operand};
use crate::backend::cpu::memory::Block;
use crate::backend::cpu::rows::fold::each_span;
use crate::backend::cpu::simd::{Float, Level, MAX_LANES, Vector, vectorize, with_float};
use crate::backend::cpu::{copy, threads};
use crate::dtype::DType;
use crate::error::Result;
use pulp::Simd;
use std::mem::MaybeUninit;

/// The elements that are worth handing to another thread.
const GRAIN: usize = 1 << 16;

/// The rows that are copied together, so that each is read along its length.
pub(super) const BAND: usize = 8;

/// A kept copy of a right operand, in its own type. It serves any number of rows on the left, at the level that packed it.
pub(crate) struct Packed {
    pub(in crate::backend::cpu) block: Block,
    dtype: DType,
    depth: usize,
    columns: usize,
    lanes: usize,
    width: usize,
}

impl Packed {
    /// Writes the matrix that it was made from.
    ///
    /// # Safety
    /// `to` is writable for that matrix, with these strides.
    pub(in crate::backend::cpu) unsafe fn unpack(&self, level: Level, to: Address, strides: [isize; 2]) {
        for columns in blocks(self.columns, self.width) {
            let (from, to) =
                (self.panel(columns.start), AnyMatrix::new(to, self.dtype, strides).skip(0, columns.start));
            // SAFETY: the caller's promise, and the panel has these columns.
            unsafe { copy_matrix(level, from, [self.depth, columns.len()], to) };
        }
    }

    /// The panel that begins at `column`.
    #[inline]
    pub(super) fn panel(&self, column: usize) -> AnyMatrix {
        let width = self.width.min(whole_vectors(self.columns - column, self.lanes));
        AnyMatrix::new(self.block.address(), self.dtype, [width as isize, 1]).shifted((column * self.depth) as isize)
    }
}

/// Rounds `len` up to a multiple of `lanes`, a power of two.
#[inline(always)]
pub(crate) fn whole_vectors(len: usize, lanes: usize) -> usize {
    (len + lanes - 1) & !(lanes - 1)
}

/// Packs `b`, a matrix of `f32` or of half precision.
///
/// # Safety
/// `address` is valid for `b`.
pub(crate) unsafe fn pack(level: Level, b: Operand, address: Address) -> Result<Packed> {
    let (&[.., depth, columns], &[.., row_stride, column_stride]) = (b.shape, b.strides) else {
        unreachable!("a matrix has two axes")
    };
    let (lanes, width) = (level.lanes(), panel_width(level));
    let len = depth.saturating_mul(whole_vectors(columns, lanes));
    let packed =
        Packed { block: Block::new(len.saturating_mul(b.dtype.size()))?, dtype: b.dtype, depth, columns, lanes, width };
    let tasks = threads::tasks_for(len, GRAIN);
    threads::run(tasks, &|task| {
        for first in threads::share(columns.div_ceil(width), task, tasks).map(|panel| panel * width) {
            let from = AnyMatrix::new(address, b.dtype, [row_stride, column_stride]).skip(0, first);
            let (to, columns) = (packed.panel(first), width.min(columns - first));
            // SAFETY: the caller vouches for `b`, and the block has room for every panel.
            unsafe {
                if b.dtype == DType::F32 {
                    copy_panel(level, from, depth, columns, to.of());
                    continue;
                }
                if columns < to.row_stride as usize {
                    to.start.0.write_bytes(0, depth * to.row_stride as usize * b.dtype.size());
                }
                copy_matrix(level, from, [depth, columns], to);
            }
        }
    });
    Ok(packed)
}

/// # Safety
/// Both are valid for the shape, and have one type.
unsafe fn copy_matrix(level: Level, from: AnyMatrix, shape: [usize; 2], to: AnyMatrix) {
    let [steps, places] = [from, to].map(|side| [side.row_stride, side.column_stride]);
    // SAFETY: the caller's promise.
    unsafe { copy::typed(level, &shape, [from.dtype; 2], (from.start, &steps), (to.start, &places)) }
}

/// Rounds sums to the type of `to`.
///
/// # Safety
/// Both are valid for the sizes, and have contiguous rows.
pub(crate) unsafe fn store_rounded(level: Level, sums: Matrix, rows: usize, columns: usize, to: AnyMatrix) {
    // SAFETY: the caller's promise.
    with_float!(to.dtype, T => vectorize!(level, |simd| unsafe {
        for row in 0..rows {
            let (from, to) = (sums.at(row, 0), to.of::<T>().at(row, 0));
            each_span!(simd, columns, |span| span.store(to, span.load(from)));
        }
    }))
}

/// Copies a left operand whose columns are contiguous, so that each tile's terms follow each other.
///
/// # Safety
/// `from` is readable for these sizes, and `to` is writable for `rows` rounded up to whole tiles.
pub(super) unsafe fn copy_tiles(from: Matrix, rows: usize, depth: usize, to: *mut f32) {
    let (tiles, rest) = (rows / TILE_ROWS, rows % TILE_ROWS);
    for terms in blocks(depth, BAND) {
        // SAFETY: the caller's promise.
        unsafe {
            let place = |tile: usize, term: usize| to.add((tile * depth + term) * TILE_ROWS);
            for tile in 0..tiles {
                terms.clone().for_each(|term| {
                    place(tile, term).copy_from_nonoverlapping(from.at(tile * TILE_ROWS, term), TILE_ROWS)
                });
            }
            for row in 0..rest {
                terms.clone().for_each(|term| *place(tiles, term).add(row) = *from.at(tiles * TILE_ROWS + row, term));
            }
        }
    }
}

/// Copies `rows` by `columns` elements as `f32`, and pads each row with zeros to a whole number of vectors.
///
/// # Safety
/// `from` is readable for these sizes; `to` has contiguous rows and is writable, padding included.
pub(crate) unsafe fn copy_panel(level: Level, from: AnyMatrix, rows: usize, columns: usize, to: Matrix) {
    // SAFETY: the caller's promise.
    unsafe {
        with_float!(from.dtype, T => if from.row_stride == 1 && from.column_stride.unsigned_abs() > 1 {
            vectorize!(level, |simd| copy_columns(simd, from.of::<T>(), rows, columns, to))
        } else {
            vectorize!(level, |simd| copy_rows(simd, from.of::<T>(), rows, columns, to))
        })
    }
}

#[inline(always)]
unsafe fn copy_rows<S: Simd, T: Float>(simd: S, from: Matrix<T>, rows: usize, columns: usize, to: Matrix) {
    let (lanes, rest) = (S::F32_LANES, columns % S::F32_LANES);
    for row in 0..rows {
        let (source, destination) = (from.at(row, 0), to.at(row, 0));
        // SAFETY: the promise of `copy_panel`.
        unsafe {
            if from.column_stride == 1 {
                for at in (0..columns / lanes).map(|vector| vector * lanes) {
                    T::load(simd, source.add(at)).store(destination.add(at));
                }
                if rest > 0 {
                    T::load_first(simd, source.add(columns - rest), rest).store(destination.add(columns - rest));
                }
                continue;
            }
            if rest > 0 {
                Vector::splat(simd, 0.0).store(destination.add(columns - rest));
            }
            let destination = std::slice::from_raw_parts_mut(destination.cast::<MaybeUninit<f32>>(), columns);
            match from.column_stride {
                0 if columns > 0 => destination.fill(MaybeUninit::new(source.read().widen())),
                _ => (0..columns).for_each(|column| _ = destination[column].write(from.at(row, column).read().widen())),
            }
        }
    }
}

/// Reads contiguous columns, and turns square blocks of them into rows in registers.
#[inline(always)]
unsafe fn copy_columns<S: Simd, T: Float>(simd: S, from: Matrix<T>, rows: usize, columns: usize, to: Matrix) {
    let lanes = S::F32_LANES;
    for across in blocks(columns, lanes) {
        for down in blocks(rows, lanes) {
            let (from, to) = (from.skip(down.start, across.start), to.skip(down.start, across.start));
            // SAFETY: the promise of `copy_panel`. With constant sizes, a full block compiles to straight code.
            unsafe {
                if down.len() == lanes && across.len() == lanes {
                    transpose_block(simd, from, lanes, lanes, to);
                } else {
                    transpose_block(simd, from, down.len(), across.len(), to);
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn transpose_block<S: Simd, T: Float>(simd: S, from: Matrix<T>, rows: usize, columns: usize, to: Matrix) {
    let lanes = S::F32_LANES;
    let mut block = [Vector::splat(simd, 0.0); MAX_LANES];
    for (column, vector) in block[..lanes].iter_mut().enumerate() {
        if column < columns {
            // SAFETY: the column has `rows` contiguous elements.
            *vector = unsafe { T::load_up_to(simd, from.at(0, column), rows) };
        }
    }
    // Each perfect shuffle rotates the bits of an element's index by one place.
    for _ in 0..lanes.ilog2() {
        let before = block;
        for pair in 0..lanes / 2 {
            [block[2 * pair], block[2 * pair + 1]] = before[pair].interleave(before[pair + lanes / 2]);
        }
    }
    for (row, vector) in block[..lanes].iter().enumerate() {
        if row < rows {
            // SAFETY: the row is padded to a whole vector.
            unsafe { vector.store(to.at(row, 0)) };
        }
    }
}
