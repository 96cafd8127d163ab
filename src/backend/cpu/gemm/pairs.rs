//! Products of `bf16` by the processor's own instruction, which multiplies two neighbouring terms in each lane and adds
//! both to an `f32` sum. To the tiles, a pair is an element of the size of an `f32`, and the depth is halved.
//!
//! The instruction takes numbers below 2^-126 for zero.

use super::matrix::Matrix;
use super::tile::Factor;
use crate::backend::cpu::simd::{Float, Level, Vector, enter, vectorize};
use half::bf16;
use pulp::Simd;
use std::sync::LazyLock;

/// Two `bf16`, the first in the low half.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Pair(u32);

/// Whether the level has the instruction, and it is faster than multiplying `f32`. On Intel's processors with matrix
/// units, it takes twice as long.
pub(crate) fn are_faster(level: Level) -> bool {
    static ARE_FASTER: LazyLock<bool> = LazyLock::new(|| {
        #[cfg(target_arch = "x86_64")]
        #[allow(unused_unsafe, reason = "older compilers need it")]
        if is_x86_feature_detected!("avx512bf16") {
            const AMX_BF16: u32 = 1 << 22;
            // SAFETY: a processor with AVX-512 has this leaf.
            return unsafe { std::arch::x86_64::__cpuid_count(7, 0) }.edx & AMX_BF16 == 0;
        }
        false
    });
    level.lanes() == 16 && *ARE_FASTER
}

/// At 16 lanes, it needs a processor with the instruction. Other levels spell it out, for tests of the rest.
impl Factor for Pair {
    #[inline(always)]
    unsafe fn factors<S: Simd>(simd: S, from: *const Self) -> Vector<S> {
        // SAFETY: the caller's promise.
        unsafe { Vector::load(simd, from.cast()) }
    }

    #[inline(always)]
    unsafe fn factors_up_to<S: Simd>(simd: S, from: *const Self, len: usize) -> Vector<S> {
        // SAFETY: the caller's promise.
        unsafe { Vector::load_up_to(simd, from.cast(), len) }
    }

    #[inline(always)]
    unsafe fn add_product<S: Simd>(sum: Vector<S>, a: Vector<S>, b: Vector<S>) -> Vector<S> {
        #[cfg(target_arch = "x86_64")]
        if const { S::F32_LANES == 16 } {
            use bytemuck::cast;
            use std::arch::x86_64::{__m512, __m512bh, _mm512_dpbf16_ps};
            // SAFETY: the types are plain bits of one size, and `enter` has enabled the instruction.
            unsafe {
                let a = std::mem::transmute::<__m512, __m512bh>(cast(a.raw));
                let b = std::mem::transmute::<__m512, __m512bh>(cast(b.raw));
                return Vector { raw: cast(_mm512_dpbf16_ps(cast(sum.raw), a, b)), ..sum };
            }
        }
        let sum = a.and_bits(0xffff_0000).mul_add(b.and_bits(0xffff_0000), sum);
        a.shift_left(16).mul_add(b.shift_left(16), sum)
    }

    #[inline(always)]
    unsafe fn enter<S: Simd>(simd: S, body: impl FnOnce()) {
        #[cfg_attr(
            target_arch = "x86_64",
            target_feature(enable = "avx512bf16,avx512cd,avx512dq,avx512vl,bmi1,bmi2,lzcnt,popcnt")
        )]
        unsafe fn with_instruction(body: impl FnOnce()) {
            body()
        }
        // SAFETY: the caller's promise.
        if const { S::F32_LANES == 16 } { unsafe { with_instruction(body) } } else { enter(simd, body) }
    }
}

/// Turns a panel of widened `bf16` into pairs of its rows, in place.
///
/// # Safety
/// The panel has `depth` rows of whole vectors, without gaps.
pub(super) unsafe fn pair_rows(level: Level, panel: Matrix, depth: usize) {
    // SAFETY: the caller's promise. A row is read before it is written over.
    vectorize!(level, |simd| unsafe {
        for pair in 0..depth.div_ceil(2) {
            for column in (0..panel.row_stride as usize).step_by(level.lanes()) {
                let first = Vector::load(simd, panel.at(2 * pair, column)).shift_right(16);
                let is_whole = 2 * pair + 1 < depth;
                let both = if is_whole { first.xor(Vector::load(simd, panel.at(2 * pair + 1, column))) } else { first };
                both.store(panel.at(pair, column));
            }
        }
    })
}

/// Turns rows of widened `bf16` into pairs of their columns, in place.
///
/// # Safety
/// The matrix has these rows, which are padded with zeros to whole vectors.
pub(super) unsafe fn pair_columns(level: Level, matrix: Matrix, rows: usize, depth: usize) {
    // SAFETY: the caller's promise. A vector is read before it is written over.
    vectorize!(level, |simd| unsafe {
        for row in (0..rows).map(|row| matrix.at(row, 0)) {
            for term in (0..depth).step_by(level.lanes()) {
                bf16::store_rounded(Vector::load(simd, row.add(term)), row.cast::<bf16>().add(term));
            }
        }
    })
}
