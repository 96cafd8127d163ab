//! A row times a matrix whose columns are contiguous, as dot products. With so few rows, a copy of the matrix would
//! cost more than the product.

use super::matrix::{Matrix, blocks};
use super::tile::Target;
use crate::backend::cpu::simd::{MOST_LANES, Vector};
use pulp::Simd;

/// The columns that are summed side by side.
const GROUP: usize = 4;

/// Multiplies the `depth` contiguous elements at `row` by at most a vector's worth of `columns` of `b`.
///
/// # Safety
/// The operands and the target are valid for these sizes, and `columns` is not 0.
#[inline(always)]
pub(super) unsafe fn dots<S: Simd>(simd: S, row: *const f32, b: Matrix, depth: usize, columns: usize, target: Target) {
    let lanes = S::F32_LANES;
    let zero = Vector::splat(simd, 0.0);
    let whole = depth - depth % lanes;
    let mut totals = [zero; MOST_LANES];
    for group in blocks(columns, GROUP) {
        // A short group repeats its last column.
        let starts: [_; GROUP] = std::array::from_fn(|index| b.at(0, (group.start + index).min(columns - 1)));
        let mut sums = [zero; GROUP];
        // SAFETY: the row and each column have `depth` elements.
        unsafe {
            for at in (0..whole / lanes).map(|vector| vector * lanes) {
                let factor = Vector::load(simd, row.add(at));
                for (sum, start) in sums.iter_mut().zip(starts) {
                    *sum = factor.mul_add(Vector::load(simd, start.add(at)), *sum);
                }
            }
            if whole < depth {
                let factor = Vector::load_first(simd, row.add(whole), depth - whole);
                for (sum, start) in sums.iter_mut().zip(starts) {
                    *sum = factor.mul_add(Vector::load_first(simd, start.add(whole), depth - whole), *sum);
                }
            }
        }
        totals[group.start..][..GROUP].copy_from_slice(&sums);
    }
    // Each round halves the vectors, until lane `i` of the last one holds the sum of vector `i`.
    for round in 1..lanes.ilog2() + 1 {
        let half = lanes >> round;
        for index in 0..half {
            let [low, high] = totals[index].interleave(totals[index + half]);
            totals[index] = low + high;
        }
    }
    // SAFETY: the caller's promise.
    unsafe { target.store(simd, [[totals[0]]], columns) }
}
