//! Transposes four-byte elements in registers, one square of vectors at a time.
//! Interleaving the first half of the vectors with the second, once for each bit of a lane's index, transposes them.

use super::Plane;
use crate::backend::cpu::simd::{Level, Vector};
use pulp::Simd;

const MOST_LANES: usize = 16;

/// # Safety
/// Every element of `plane` is readable at `from`, whose columns are contiguous, and writable at `to`, whose rows are.
pub(super) unsafe fn copy(level: Level, plane: Plane, from: *const f32, to: *mut f32) {
    // SAFETY: the caller's promise.
    unsafe {
        match level {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(simd) => copy_squares(simd, plane, from, to),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(simd) => copy_squares(simd, plane, from, to),
            _ => copy_squares(pulp::Scalar128b, plane, from, to),
        }
    }
}

trait Zip: Simd {
    /// The lanes of `a` and `b` by turns.
    fn zip(self, a: Self::f32s, b: Self::f32s) -> [Self::f32s; 2];
}

impl Zip for pulp::Scalar128b {
    #[inline(always)]
    fn zip(self, a: Self::f32s, b: Self::f32s) -> [Self::f32s; 2] {
        bytemuck::cast([a.0, b.0, a.1, b.1, a.2, b.2, a.3, b.3])
    }
}

#[cfg(target_arch = "x86_64")]
impl Zip for pulp::x86::V3 {
    #[inline(always)]
    fn zip(self, a: Self::f32s, b: Self::f32s) -> [Self::f32s; 2] {
        let (avx, a, b) = (self.avx, pulp::cast!(a), pulp::cast!(b));
        let (low, high) = (avx._mm256_unpacklo_ps(a, b), avx._mm256_unpackhi_ps(a, b));
        [
            pulp::cast!(avx._mm256_permute2f128_ps::<0x20>(low, high)),
            pulp::cast!(avx._mm256_permute2f128_ps::<0x31>(low, high)),
        ]
    }
}

#[cfg(target_arch = "x86_64")]
impl Zip for pulp::x86::V4 {
    #[inline(always)]
    fn zip(self, a: Self::f32s, b: Self::f32s) -> [Self::f32s; 2] {
        const LOW: [u32; 16] = [0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23];
        const HIGH: [u32; 16] = [8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31];
        let (avx, a, b) = (self.avx512f, pulp::cast!(a), pulp::cast!(b));
        [
            pulp::cast!(avx._mm512_permutex2var_ps(a, pulp::cast!(LOW), b)),
            pulp::cast!(avx._mm512_permutex2var_ps(a, pulp::cast!(HIGH), b)),
        ]
    }
}

/// # Safety
/// As for [`copy`].
unsafe fn copy_squares<S: Zip>(simd: S, plane: Plane, from: *const f32, to: *mut f32) {
    let ([rows, columns], lanes) = (plane.shape, S::F32_LANES);
    simd.vectorize(
        #[inline(always)]
        || {
            for row in (0..rows).step_by(S::F32_LANES) {
                for column in (0..columns).step_by(S::F32_LANES) {
                    // SAFETY: the square is cut to the plane.
                    unsafe {
                        let from = from.add(row).offset(column as isize * plane.from[1]);
                        let to = to.add(column).offset(row as isize * plane.to[0]);
                        let shape = [lanes.min(rows - row), lanes.min(columns - column)];
                        copy_square(simd, Plane { shape, ..plane }, from, to);
                    }
                }
            }
        },
    )
}

/// # Safety
/// As for [`copy`], and neither side of `square` is longer than a vector.
#[inline(always)]
unsafe fn copy_square<S: Zip>(simd: S, square: Plane, from: *const f32, to: *mut f32) {
    let ([rows, columns], lanes) = (square.shape, S::F32_LANES);
    let mut vectors = [simd.splat_f32s(0.0); MOST_LANES];
    for (column, vector) in vectors[..lanes].iter_mut().enumerate() {
        if column < columns {
            // SAFETY: the column is in the square.
            *vector = unsafe { Vector::load_first(simd, from.offset(column as isize * square.from[1]), rows).raw };
        }
    }
    for _ in 0..lanes.ilog2() {
        let before = vectors;
        for pair in 0..lanes / 2 {
            [vectors[2 * pair], vectors[2 * pair + 1]] = simd.zip(before[pair], before[pair + lanes / 2]);
        }
    }
    for (row, &raw) in vectors[..lanes].iter().enumerate() {
        if row < rows {
            // SAFETY: the row is in the square.
            unsafe { Vector { simd, raw }.store_first(to.offset(row as isize * square.to[0]), columns) };
        }
    }
}
