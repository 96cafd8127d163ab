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
    let mut means = [[0.0; 2]; GROUP];
    for group in groups(rows, columns) {
        // SAFETY: every row is within the tile.
        unsafe {
            for (row, mean) in group.clone().zip(&mut means) {
                // Measuring from the first element keeps the digits of elements that lie close together, however large.
                let x = input.add(row * columns);
                let first = if columns == 0 { 0.0 } else { *x };
                let origin = Vector::splat(simd, first);
                *mean = [first, share * fold_spans!(Sum, simd, columns, |span| span.load(x) - origin)];
            }
            for (row, &[origin, mean]) in group.clone().zip(&means) {
                let (x, origin, mean) =
                    (input.add(row * columns), Vector::splat(simd, origin), Vector::splat(simd, mean));
                let squares = fold_spans!(Sum, simd, columns, |span| {
                    let centred = span.load(x) - origin - mean;
                    centred * centred
                });
                scales.add(row).write(1.0 / (squares * share + epsilon).sqrt());
            }
            for (row, &[origin, mean]) in group.zip(&means) {
                let (x, out) = (input.add(row * columns), out.add(row * columns));
                if !SCALES.contains(&*scales.add(row)) {
                    scales.add(row).write(normalize_in_f64(out, x, columns, epsilon));
                    continue;
                }
                let (origin, mean) = (Vector::splat(simd, origin), Vector::splat(simd, mean));
                let scale = Vector::splat(simd, *scales.add(row));
                each_span!(simd, columns, |span| span.store(out, (span.load(x) - origin - mean) * scale));
            }
        }
    }
}

/// Outside these, the squares of a row have overflowed or lost digits, or it is not finite.
pub(super) const SCALES: std::ops::Range<f32> = f32::MIN_POSITIVE..1e15;

/// Normalises one row, and gives its scale.
///
/// # Safety
/// Both rows have so many elements.
#[cold]
unsafe fn normalize_in_f64(out: *mut f32, x: *const f32, columns: usize, epsilon: f32) -> f32 {
    // SAFETY: the caller's promise.
    let elements = || (0..columns).map(|column| f64::from(unsafe { *x.add(column) }));
    let origin = elements().next().unwrap_or(0.0);
    let mean = elements().map(|x| x - origin).sum::<f64>() / columns as f64;
    let squares: f64 = elements().map(|x| (x - origin - mean).powi(2)).sum();
    let scale = (squares / columns as f64 + f64::from(epsilon)).sqrt().recip();
    for (column, x) in elements().enumerate() {
        // SAFETY: the caller's promise.
        unsafe { out.add(column).write(((x - origin - mean) * scale) as f32) };
    }
    scale as f32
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
