//! A row times a matrix whose rows are contiguous, or times packed weights. It waits for memory, which delivers best when it
//! is read in a few long streams.

use super::matrix::{Matrix, blocks};
use super::target::Target;
use crate::backend::cpu::rows::fold::each_span;
use crate::backend::cpu::simd::{Float, Vector};
use pulp::Simd;

/// The columns whose sums stay in the first-level cache. They are whole panels for each stream.
pub(super) const COLUMNS: usize = 64 * 12 * PANEL_STREAMS;
/// The rows of `b` that are read together.
const STREAMS: usize = 8;
/// The same for panels, whose sums have to fit the registers, and for a matrix that has too few panels for that.
pub(super) const PANEL_STREAMS: usize = 6;
pub(super) const MIN_PANEL_STREAMS: usize = 4;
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
            target.for_block(run.start == 0, run.end == depth).store_row(simd, sums, columns);
        }
    }
}

/// Multiplies the first row of `a` by packed weights from `first` on, in `STREAMS` stretches of equally many panels. It
/// gives the number of columns that those hold.
///
/// # Safety
/// The operands and the target are valid for these sizes, and a panel is `VECTORS` wide.
#[inline(always)]
pub(super) unsafe fn along_panels<S: Simd, T: Float, const VECTORS: usize, const STREAMS: usize>(
    simd: S,
    (a, first): (Matrix, *const T),
    [depth, columns]: [usize; 2],
    target: Target,
) -> usize {
    let width = VECTORS * S::F32_LANES;
    let count = columns / (STREAMS * width);
    for panel in 0..count {
        for run in blocks(depth, RUN) {
            let mut sums = [[Vector::splat(simd, 0.0); VECTORS]; STREAMS];
            // SAFETY: the caller's promise.
            unsafe {
                for term in run.clone() {
                    let factor = Vector::splat(simd, *a.at(0, term));
                    for (stream, sums) in sums.iter_mut().enumerate() {
                        let row = first.add(((stream * count + panel) * depth + term) * width);
                        for (vector, sum) in sums.iter_mut().enumerate() {
                            *sum = factor.mul_add(T::load(simd, row.add(vector * S::F32_LANES)), *sum);
                        }
                    }
                }
                let target = target.for_block(run.start == 0, run.end == depth);
                for (stream, sums) in sums.into_iter().enumerate() {
                    target.skip(0, (stream * count + panel) * width).store(simd, [sums], S::F32_LANES);
                }
            }
        }
    }
    count * STREAMS * width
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
