//! Transposes four-byte elements in registers, one square of vectors at a time.
//! Interleaving the first half of the vectors with the second, once for each bit of a lane's index, transposes them.

use super::Plane;
use crate::backend::cpu::simd::{MAX_LANES, Vector};
use pulp::Simd;

/// # Safety
/// Every element of `plane` is readable at `from`, whose columns are contiguous, and writable at `to`, whose rows are.
#[inline(always)]
pub(super) unsafe fn copy<S: Simd>(simd: S, plane: Plane, from: *const f32, to: *mut f32) {
    let ([rows, columns], lanes) = (plane.shape, S::F32_LANES);
    for row in (0..rows).step_by(lanes) {
        for column in (0..columns).step_by(lanes) {
            // SAFETY: the square is cut to the plane.
            unsafe {
                let from = from.add(row).offset(column as isize * plane.from[1]);
                let to = to.add(column).offset(row as isize * plane.to[0]);
                let shape = [lanes.min(rows - row), lanes.min(columns - column)];
                copy_square(simd, Plane { shape, ..plane }, from, to);
            }
        }
    }
}

/// # Safety
/// As for [`copy`], and neither side of `square` is longer than a vector.
#[inline(always)]
unsafe fn copy_square<S: Simd>(simd: S, square: Plane, from: *const f32, to: *mut f32) {
    let ([rows, columns], lanes) = (square.shape, S::F32_LANES);
    let mut vectors = [Vector::splat(simd, 0.0); MAX_LANES];
    for (column, vector) in vectors[..lanes].iter_mut().enumerate() {
        if column < columns {
            // SAFETY: the column is in the square.
            *vector = unsafe { Vector::load_up_to(simd, from.offset(column as isize * square.from[1]), rows) };
        }
    }
    for _ in 0..lanes.ilog2() {
        let before = vectors;
        for pair in 0..lanes / 2 {
            [vectors[2 * pair], vectors[2 * pair + 1]] = before[pair].interleave(before[pair + lanes / 2]);
        }
    }
    for (row, vector) in vectors[..lanes].iter().enumerate() {
        if row < rows {
            // SAFETY: the row is in the square.
            unsafe { vector.store_up_to(to.offset(row as isize * square.to[0]), columns) };
        }
    }
}
