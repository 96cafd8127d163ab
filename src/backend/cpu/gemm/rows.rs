//! A row times a matrix whose rows are contiguous. They are read along their length, several at once, as memory delivers
//! them best.

use super::matrix::{Matrix, blocks};
use super::target::Target;
use crate::backend::cpu::rows::fold::each_span;
use crate::backend::cpu::simd::{Float, Vector};
use pulp::Simd;

/// The columns whose sums stay in the first-level cache.
pub(super) const COLUMNS: usize = 4096;
/// The rows of `b` that are read together.
const STREAMS: usize = 8;
/// The most terms that are summed one after another before they join the totals, which keeps long sums accurate.
const RUN: usize = 512;

/// Multiplies the first row of `a` by at most [`COLUMNS`] columns of `b`.
///
/// # Safety
/// The operands and the target are valid for these sizes, and `sums` for [`COLUMNS`] elements.
#[inline(always)]
pub(super) unsafe fn along_rows<S: Simd, T: Float>(
    simd: S,
    (a, b): (Matrix, Matrix<T>),
    [depth, columns]: [usize; 2],
    sums: *mut f32,
    target: Target,
) {
    for run in blocks(depth, RUN) {
        // SAFETY: the caller's promise.
        unsafe {
            sums.write_bytes(0, columns.next_multiple_of(S::F32_LANES));
            let whole = run.end - run.len() % STREAMS;
            for term in (run.start..whole).step_by(STREAMS) {
                add_terms::<S, T, STREAMS>(simd, a.skip(0, term), b.skip(term, 0), columns, sums);
            }
            for term in whole..run.end {
                add_terms::<S, T, 1>(simd, a.skip(0, term), b.skip(term, 0), columns, sums);
            }
            let target = target.for_block(run.start == 0, run.end == depth);
            for lanes in blocks(columns, S::F32_LANES) {
                target.skip(0, lanes.start).store(simd, [[Vector::load(simd, sums.add(lanes.start))]], lanes.len());
            }
        }
    }
}

#[inline(always)]
unsafe fn add_terms<S: Simd, T: Float, const TERMS: usize>(
    simd: S,
    a: Matrix,
    b: Matrix<T>,
    columns: usize,
    sums: *mut f32,
) {
    let mut factors = [Vector::splat(simd, 0.0); TERMS];
    // SAFETY: the promise of `along_rows`.
    unsafe {
        for (term, factor) in factors.iter_mut().enumerate() {
            *factor = Vector::splat(simd, *a.at(0, term));
        }
        each_span!(simd, columns, |span| {
            let mut sum = span.load(sums);
            for (term, factor) in factors.iter().enumerate() {
                sum = factor.mul_add(span.load(b.at(term, 0)), sum);
            }
            span.store(sums, sum);
        });
    }
}
