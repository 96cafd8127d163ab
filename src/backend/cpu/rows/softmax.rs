//! Softmax and its logarithm along rows of `f32`. A row that holds NaN or infinity, or only negative infinity,
//! gives NaN throughout.

use super::fold::{Peak, Sum, each_span, fold_spans};
use super::{GROUP, RowLoop, groups};
use crate::backend::cpu::simd::math::{exp_bounded, log};
use crate::backend::cpu::simd::{Level, Vector, vectorize};
use pulp::Simd;

pub(crate) const SOFTMAX: RowLoop = |level, &[out, _], &[input, ..], rows, columns, _| {
    // SAFETY: the contract of `RowLoop`.
    unsafe { scaled_softmax(level, out.cast(), input.cast(), rows, columns, (&1.0, 0)) }
};

pub(crate) const LOG_SOFTMAX: RowLoop = |level, &[out, _], &[input, ..], rows, columns, _| {
    // SAFETY: the contract of `RowLoop`.
    unsafe { vectorize!(level, |simd| log_softmax(simd, out.cast(), input.cast(), rows, columns)) }
};

/// Softmax times one number a row, which `scales` gives as an address and a stride.
///
/// # Safety
/// As for [`RowLoop`].
pub(crate) unsafe fn scaled_softmax(
    level: Level,
    out: *mut f32,
    input: *const f32,
    rows: usize,
    columns: usize,
    scales: (*const f32, isize),
) {
    // SAFETY: the caller's promise.
    unsafe { vectorize!(level, |simd| softmax(simd, out, input, rows, columns, scales)) }
}

/// Calls `visit` with each row's index, its maximum and the logarithm of the sum of `exp(x - maximum)`. The two are
/// kept apart because their sum would lose the second to a large maximum.
///
/// # Safety
/// `input` is readable for the whole tile.
#[inline(always)]
pub(crate) unsafe fn each_log_sum<S: Simd>(
    simd: S,
    input: *const f32,
    rows: usize,
    columns: usize,
    mut visit: impl FnMut(usize, f32, f32),
) {
    let (mut peaks, mut sums) = ([0.0; GROUP], [1.0; GROUP]);
    for group in groups(rows, columns) {
        // SAFETY: every row is within the tile, and `sums` holds whole vectors.
        unsafe {
            for (row, peak) in group.clone().zip(&mut peaks) {
                *peak = fold_spans!(Peak, simd, columns, |span| span.load(input.add(row * columns)));
            }
            for (slot, row) in group.clone().enumerate() {
                let (x, peak) = (input.add(row * columns), Vector::splat(simd, peaks[slot]));
                sums[slot] = fold_spans!(Sum, simd, columns, |span| exp_bounded(span.load(x) - peak));
            }
            for lanes in sums.chunks_exact_mut(Vector::<S>::LANES) {
                log(Vector::load(simd, lanes.as_ptr())).store(lanes.as_mut_ptr());
            }
        }
        for (slot, row) in group.enumerate() {
            visit(row, peaks[slot], sums[slot]);
        }
    }
}

#[inline(always)]
unsafe fn log_softmax<S: Simd>(simd: S, out: *mut f32, input: *const f32, rows: usize, columns: usize) {
    // SAFETY: every row is within the tile.
    unsafe {
        each_log_sum(
            simd,
            input,
            rows,
            columns,
            #[inline(always)]
            |row, peak, log_sum| {
                let (x, out) = (input.add(row * columns), out.add(row * columns));
                let (peak, log_sum) = (Vector::splat(simd, peak), Vector::splat(simd, log_sum));
                each_span!(simd, columns, |span| span.store(out, span.load(x) - peak - log_sum));
            },
        );
    }
}

#[inline(always)]
unsafe fn softmax<S: Simd>(
    simd: S,
    out: *mut f32,
    input: *const f32,
    rows: usize,
    columns: usize,
    (scales, scale_stride): (*const f32, isize),
) {
    let (mut peaks, mut factors) = ([0.0; GROUP], [0.0; GROUP]);
    for group in groups(rows, columns) {
        // SAFETY: every row is within the tile, and the last pass reads only what the one before it wrote.
        unsafe {
            for (row, peak) in group.clone().zip(&mut peaks) {
                *peak = fold_spans!(Peak, simd, columns, |span| span.load(input.add(row * columns)));
            }
            // A partial vector is computed twice: reading it back would stall on the store to the row before.
            for (slot, row) in group.clone().enumerate() {
                let (x, out) = (input.add(row * columns), out.add(row * columns));
                let peak = Vector::splat(simd, peaks[slot]);
                let sum = fold_spans!(Sum, simd, columns, |span| {
                    let weights = exp_bounded(span.load(x) - peak);
                    if span.is_whole() {
                        span.store(out, weights);
                    }
                    weights
                });
                factors[slot] = *scales.offset(row as isize * scale_stride) / sum;
            }
            for (slot, row) in group.enumerate() {
                let (x, out) = (input.add(row * columns), out.add(row * columns));
                let (peak, factor) = (Vector::splat(simd, peaks[slot]), Vector::splat(simd, factors[slot]));
                each_span!(simd, columns, |span| {
                    let weights = if span.is_whole() { span.load(out) } else { exp_bounded(span.load(x) - peak) };
                    span.store(out, weights * factor);
                });
            }
        }
    }
}
