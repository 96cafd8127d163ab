//! Shifting and scaling rows of `f32` to zero mean and unit variance, and the gradient of that.

use super::fold::{Sum, each_span, fold_spans};
use super::{GROUP, RowLoop, groups};
use crate::backend::cpu::kernel::Address;
use crate::backend::cpu::simd::{Vector, vectorize};
use pulp::Simd;

/// Writes `(x - mean) * scale`, and for each row `scale = 1 / sqrt(variance + parameter)`.
pub(crate) const NORMALIZE: RowLoop = |level, outputs, &[input, ..], rows, columns, epsilon| {
    // SAFETY: the contract of `RowLoop`.
    unsafe { vectorize!(level, |simd| normalize(simd, outputs, input.cast(), rows, columns, epsilon)) }
};

/// Reads a gradient `g` and both outputs of [`NORMALIZE`], `y` and `scale`, and writes
/// `scale * (g - mean(g) - y * mean(g * y))`.
pub(crate) const NORMALIZE_GRADIENT: RowLoop = |level, &[out, _], inputs, rows, columns, _| {
    // SAFETY: the contract of `RowLoop`.
    unsafe { vectorize!(level, |simd| gradient(simd, out.cast(), inputs, rows, columns)) }
};

#[inline(always)]
unsafe fn normalize<S: Simd>(
    simd: S,
    &[out, scales]: &[Address; 2],
    input: *const f32,
    rows: usize,
    columns: usize,
    epsilon: f32,
) {
    let (out, scales, share) = (out.cast::<f32>(), scales.cast::<f32>(), 1.0 / columns as f32);
    let mut means = [0.0; GROUP];
    for group in groups(rows, columns) {
        // SAFETY: every row is within the tile.
        unsafe {
            for (row, mean) in group.clone().zip(&mut means) {
                // Measuring from the first element keeps the mean exact for a constant row, however large.
                let x = input.add(row * columns);
                let first = if columns == 0 { 0.0 } else { *x };
                let origin = Vector::splat(simd, first);
                *mean = first + share * fold_spans!(Sum, simd, columns, |span| span.load(x) - origin);
            }
            for (row, &mean) in group.clone().zip(&means) {
                let (x, mean) = (input.add(row * columns), Vector::splat(simd, mean));
                let squares = fold_spans!(Sum, simd, columns, |span| {
                    let centred = span.load(x) - mean;
                    centred * centred
                });
                scales.add(row).write(1.0 / (squares * share + epsilon).sqrt());
            }
            for (row, &mean) in group.zip(&means) {
                let (x, out) = (input.add(row * columns), out.add(row * columns));
                let (mean, scale) = (Vector::splat(simd, mean), Vector::splat(simd, *scales.add(row)));
                each_span!(simd, columns, |span| span.store(out, (span.load(x) - mean) * scale));
            }
        }
    }
}

#[inline(always)]
unsafe fn gradient<S: Simd>(simd: S, out: *mut f32, inputs: &[Address; 3], rows: usize, columns: usize) {
    let [gradients, normalized, scales] = inputs.map(Address::cast::<f32>);
    let share = 1.0 / columns as f32;
    let (mut means, mut projections) = ([0.0; GROUP], [0.0; GROUP]);
    for group in groups(rows, columns) {
        // SAFETY: every row is within the tile.
        unsafe {
            for (slot, row) in group.clone().enumerate() {
                let (g, y) = (gradients.add(row * columns), normalized.add(row * columns));
                means[slot] = share * fold_spans!(Sum, simd, columns, |span| span.load(g));
                projections[slot] = share * fold_spans!(Sum, simd, columns, |span| span.load(g) * span.load(y));
            }
            for (slot, row) in group.enumerate() {
                let (g, y) = (gradients.add(row * columns), normalized.add(row * columns));
                let (mean, against) = (Vector::splat(simd, means[slot]), Vector::splat(simd, -projections[slot]));
                let (out, scale) = (out.add(row * columns), Vector::splat(simd, *scales.add(row)));
                each_span!(simd, columns, |span| {
                    span.store(out, span.load(y).mul_add(against, span.load(g) - mean) * scale);
                });
            }
        }
    }
}
