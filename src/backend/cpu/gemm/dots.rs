//! A row times a matrix whose columns are contiguous, as dot products. With so few rows, a copy of the matrix would
//! cost more than the product.

use super::matrix::{Matrix, Sizes, blocks};
use super::target::Target;
use crate::backend::cpu::simd::{Float, MAX_LANES, Vector, prefetch};
use pulp::Simd;
use std::ops::Range;

/// The most terms in one dot product, which spreads them over its lanes.
const DEPTH: usize = 4096;
/// A matrix of this size stays in the second-level cache. Its columns are taken with their neighbours, because stretches would compete for
/// the same sets of the first.
const CACHED_BYTES: usize = 256 << 10;
/// Half precision has two loads for each cache line, so fewer lines are in flight. It reads so many columns at a time, and asks
/// for their lines so many bytes ahead.
const HALF_STREAMS: usize = 4;
const AHEAD: usize = 2048;

/// Each lane takes its columns from a stretch of its own. Memory then sees a few long streams, and delivers twice as fast
/// as it does neighbouring columns that are a few lines long.
///
/// # Safety
/// The operands and the target are valid for the sizes, and `sums` for the result's elements in whole vectors. The rows of
/// `a` are contiguous, and the depth is not 0.
#[inline(always)]
pub(super) unsafe fn by_dots<S: Simd, T: Float>(
    simd: S,
    (a, b): (Matrix, Matrix<T>),
    sizes: Sizes,
    sums: *mut f32,
    target: Target,
) {
    let (Sizes { rows, depth, columns }, lanes) = (sizes, S::F32_LANES);
    let is_cached = depth.saturating_mul(columns) <= CACHED_BYTES / size_of::<T>();
    let stretch = if is_cached { 0 } else { columns / lanes };
    let sums = Matrix::with_rows(sums, columns.next_multiple_of(lanes));
    for index in 0..columns.div_ceil(lanes) {
        // The columns that are left over are neighbours.
        let (first, step, count) = if index < stretch {
            (index, stretch, lanes)
        } else {
            (index * lanes, 1, lanes.min(columns - index * lanes))
        };
        let b = Matrix { column_stride: b.column_stride.wrapping_mul(step as isize), ..b.skip(0, first) };
        for row in 0..rows {
            let mut totals = Vector::splat(simd, 0.0);
            // SAFETY: these are parts of the operands and of the sums.
            unsafe {
                for terms in blocks(depth, DEPTH) {
                    totals = totals + dots(simd, a.at(row, terms.start), b.skip(terms.start, 0), terms.len(), count);
                }
                totals
                    .as_slice()
                    .iter()
                    .enumerate()
                    .for_each(|(lane, &total)| *sums.at(row, first + lane * step) = total);
            }
        }
    }
    for row in 0..rows {
        // SAFETY: the caller's promise.
        unsafe { target.skip(row, 0).store_row(simd, sums.at(row, 0), columns) };
    }
}

/// Multiplies the `depth` contiguous elements at `row` by at most a vector's worth of `columns` of `b`.
#[inline(always)]
unsafe fn dots<S: Simd, T: Float>(simd: S, row: *const f32, b: Matrix<T>, depth: usize, columns: usize) -> Vector<S> {
    let lanes = S::F32_LANES;
    let mut totals = [Vector::splat(simd, 0.0); MAX_LANES];
    // SAFETY: the row and each column have `depth` elements.
    unsafe {
        // With constant sizes, full steps compile to straight code.
        let full = if columns == lanes { depth / lanes } else { 0 };
        if const { size_of::<T>() == 2 } {
            add_streams::<S, T, 0>(&mut totals, row, b, full);
            add_streams::<S, T, 1>(&mut totals, row, b, full);
            add_streams::<S, T, 2>(&mut totals, row, b, full);
            add_streams::<S, T, 3>(&mut totals, row, b, full);
        } else {
            for at in (0..full).map(|vector| vector * lanes) {
                add_terms(&mut totals, row.add(at), b.shifted(at as isize), lanes, 0..lanes);
            }
        }
        for at in (full..depth.div_ceil(lanes)).map(|vector| vector * lanes) {
            add_terms(&mut totals, row.add(at), b.shifted(at as isize), lanes.min(depth - at), 0..columns);
        }
    }
    sum_lanes(&mut totals)
}

/// Adds so many whole vectors of terms to one group of columns, if the lanes reach that far.
#[inline(always)]
unsafe fn add_streams<S: Simd, T: Float, const GROUP: usize>(
    totals: &mut [Vector<S>; MAX_LANES],
    row: *const f32,
    b: Matrix<T>,
    vectors: usize,
) {
    let (lanes, first) = (S::F32_LANES, GROUP * HALF_STREAMS);
    if first >= lanes {
        return;
    }
    for at in (0..vectors).map(|vector| vector * lanes) {
        (first..first + HALF_STREAMS).for_each(|column| prefetch(b.at(at, column).wrapping_byte_add(AHEAD)));
        // SAFETY: the promise of `dots`.
        unsafe { add_terms(totals, row.add(at), b.shifted(at as isize), lanes, first..first + HALF_STREAMS) };
    }
}

/// Lane `i` gets the sum of the lanes of vector `i`, in the same order for every `i`. Each round halves the vectors.
#[inline(always)]
pub(crate) fn sum_lanes<S: Simd>(totals: &mut [Vector<S>; MAX_LANES]) -> Vector<S> {
    fold::<S, 8>(totals);
    fold::<S, 4>(totals);
    fold::<S, 2>(totals);
    fold::<S, 1>(totals);
    totals[0]
}

/// Adds at most a vector's worth of `terms` to the total of each column.
#[inline(always)]
unsafe fn add_terms<S: Simd, T: Float>(
    totals: &mut [Vector<S>; MAX_LANES],
    row: *const f32,
    b: Matrix<T>,
    terms: usize,
    columns: Range<usize>,
) {
    let (simd, mut start) = (totals[0].simd, b.start);
    // SAFETY: the promise of `dots`.
    unsafe {
        let factor = Vector::load_up_to(simd, row, terms);
        for (column, total) in totals[..S::F32_LANES].iter_mut().enumerate() {
            if columns.contains(&column) {
                *total = factor.mul_add(T::load_up_to(simd, start, terms), *total);
            }
            start = start.wrapping_offset(b.column_stride);
        }
    }
}

#[inline(always)]
fn fold<S: Simd, const HALF: usize>(totals: &mut [Vector<S>; MAX_LANES]) {
    if HALF < S::F32_LANES {
        for index in 0..HALF {
            let [low, high] = totals[index].interleave(totals[index + HALF]);
            totals[index] = low + high;
        }
    }
}
