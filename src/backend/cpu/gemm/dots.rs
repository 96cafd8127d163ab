//! A row times a matrix whose columns are contiguous, as dot products. With so few rows, a copy of the matrix would
//! cost more than the product.

use super::matrix::Matrix;
use super::target::Target;
use crate::backend::cpu::simd::{Float, MOST_LANES, Vector};
use pulp::Simd;

/// Multiplies the `depth` contiguous elements at `row` by at most a vector's worth of `columns` of `b`.
///
/// # Safety
/// The operands and the target are valid for these sizes, and `columns` is not 0.
#[inline(always)]
pub(super) unsafe fn dots<S: Simd, T: Float>(
    simd: S,
    row: *const f32,
    b: Matrix<T>,
    depth: usize,
    columns: usize,
    target: Target,
) {
    let lanes = S::F32_LANES;
    let mut totals = [Vector::splat(simd, 0.0); MOST_LANES];
    // SAFETY: the row and each column have `depth` elements.
    unsafe {
        // With constant sizes, full steps compile to straight code.
        let full = if columns == lanes { depth / lanes } else { 0 };
        for at in (0..full).map(|vector| vector * lanes) {
            add_terms(&mut totals, row.add(at), b.shifted(at as isize), lanes, lanes);
        }
        for at in (full..depth.div_ceil(lanes)).map(|vector| vector * lanes) {
            add_terms(&mut totals, row.add(at), b.shifted(at as isize), lanes.min(depth - at), columns);
        }
    }
    // Each round halves the vectors, until lane `i` of the last one holds the sum of vector `i`.
    fold::<S, 8>(&mut totals);
    fold::<S, 4>(&mut totals);
    fold::<S, 2>(&mut totals);
    fold::<S, 1>(&mut totals);
    // SAFETY: the caller's promise.
    unsafe { target.store(simd, [[totals[0]]], columns) }
}

/// Adds at most a vector's worth of `terms` to the total of each column.
#[inline(always)]
unsafe fn add_terms<S: Simd, T: Float>(
    totals: &mut [Vector<S>; MOST_LANES],
    row: *const f32,
    b: Matrix<T>,
    terms: usize,
    columns: usize,
) {
    let (simd, mut start) = (totals[0].simd, b.start);
    // SAFETY: the promise of `dots`.
    unsafe {
        let factor = Vector::load_up_to(simd, row, terms);
        for (column, total) in totals[..S::F32_LANES].iter_mut().enumerate() {
            if column < columns {
                *total = factor.mul_add(T::load_up_to(simd, start, terms), *total);
            }
            start = start.wrapping_offset(b.column_stride);
        }
    }
}

#[inline(always)]
fn fold<S: Simd, const HALF: usize>(totals: &mut [Vector<S>; MOST_LANES]) {
    if HALF < S::F32_LANES {
        for index in 0..HALF {
            let [low, high] = totals[index].interleave(totals[index + HALF]);
            totals[index] = low + high;
        }
    }
}
