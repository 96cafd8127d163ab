//! Scaling rows of `f32` to a root mean square of 1, and the gradient of that. Each takes two passes over a row. A row
//! whose squares leave the range of `f32` shows that in its scale, and is computed again in `f64`.

use super::fold::{Sum, each_span, fold_spans};
use super::normalize::SCALES;
use super::{GROUP, RowLoop, groups};
use crate::backend::cpu::kernel::Address;
use crate::backend::cpu::simd::{Vector, vectorize};
use pulp::Simd;
use std::slice::from_raw_parts;

/// Writes `x * scale`, and for each row `scale = 1 / sqrt(mean(x * x) + parameter)`.
pub(crate) const RMS_NORMALIZE: RowLoop = |level, outputs, &[input, ..], rows, columns, epsilon| {
    // SAFETY: the contract of `RowLoop`.
    unsafe { vectorize!(level, |simd| normalize(simd, outputs, input.cast(), rows, columns, epsilon)) }
};

/// Reads a gradient `g`, and the `x` and `scale` of [`RMS_NORMALIZE`]. Writes `scale * (g - y * mean(g * y))`, where
/// `y = x * scale`.
pub(crate) const RMS_NORMALIZE_GRADIENT: RowLoop = |level, &[out, _], inputs, rows, columns, epsilon| {
    // SAFETY: the contract of `RowLoop`.
    unsafe { vectorize!(level, |simd| gradient(simd, out.cast(), inputs, rows, columns, epsilon)) }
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
    let (out, scales) = (out.cast::<f32>(), scales.cast::<f32>());
    for group in groups(rows, columns) {
        // SAFETY: every row is within the tile.
        unsafe {
            for row in group.clone() {
                let x = input.add(row * columns);
                let squares = fold_spans!(Sum, simd, columns, |span| {
                    let x = span.load(x);
                    x * x
                });
                scales.add(row).write(1.0 / (squares / columns as f32 + epsilon).sqrt());
            }
            for row in group {
                let (x, out, scale) = (input.add(row * columns), out.add(row * columns), *scales.add(row));
                if SCALES.contains(&scale) {
                    let scale = Vector::splat(simd, scale);
                    each_span!(simd, columns, |span| span.store(out, span.load(x) * scale));
                } else {
                    scales.add(row).write(normalize_in_f64(out, from_raw_parts(x, columns), epsilon));
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn gradient<S: Simd>(simd: S, out: *mut f32, inputs: &[Address; 3], rows: usize, columns: usize, epsilon: f32) {
    let [gradients, input, scales] = inputs.map(Address::cast::<f32>);
    let mut projections = [0.0; GROUP];
    for group in groups(rows, columns) {
        // SAFETY: every row is within the tile.
        unsafe {
            for (row, projection) in group.clone().zip(&mut projections) {
                let (g, x) = (gradients.add(row * columns), input.add(row * columns));
                let scale = Vector::splat(simd, *scales.add(row));
                let products = fold_spans!(Sum, simd, columns, |span| span.load(g) * (span.load(x) * scale));
                *projection = products / columns as f32;
            }
            for (row, &projection) in group.zip(&projections) {
                let (g, x) = (gradients.add(row * columns), input.add(row * columns));
                let (out, scale) = (out.add(row * columns), *scales.add(row));
                if SCALES.contains(&scale) && projection.is_finite() {
                    let (scale, against) = (Vector::splat(simd, scale), Vector::splat(simd, -projection));
                    each_span!(simd, columns, |span| {
                        span.store(out, (span.load(x) * scale).mul_add(against, span.load(g)) * scale);
                    });
                } else {
                    gradient_in_f64(out, from_raw_parts(g, columns), from_raw_parts(x, columns), epsilon);
                }
            }
        }
    }
}

fn scale_in_f64(x: &[f32], epsilon: f32) -> f64 {
    let squares: f64 = x.iter().map(|&x| f64::from(x).powi(2)).sum();
    (squares / x.len() as f64 + f64::from(epsilon)).sqrt().recip()
}

/// Normalises one row, and gives its scale.
///
/// # Safety
/// `out` is writable for the length of `x`.
#[cold]
unsafe fn normalize_in_f64(out: *mut f32, x: &[f32], epsilon: f32) -> f32 {
    let scale = scale_in_f64(x, epsilon);
    for (column, &x) in x.iter().enumerate() {
        // SAFETY: the caller's promise.
        unsafe { out.add(column).write((f64::from(x) * scale) as f32) };
    }
    scale as f32
}

/// The gradient of one row.
///
/// # Safety
/// `out` is writable for the length of `x`.
#[cold]
unsafe fn gradient_in_f64(out: *mut f32, g: &[f32], x: &[f32], epsilon: f32) {
    let scale = scale_in_f64(x, epsilon);
    let pairs = || g.iter().zip(x).map(|(&g, &x)| (f64::from(g), f64::from(x) * scale));
    let projection = pairs().map(|(g, y)| g * y).sum::<f64>() / x.len() as f64;
    // As in the decomposition, a row that was masked out afterwards passes no NaN back.
    let is_masked = g.iter().all(|&g| g == 0.0);
    for (column, (g, y)) in pairs().enumerate() {
        // SAFETY: the caller's promise.
        unsafe { out.add(column).write(if is_masked { 0.0 } else { (scale * (g - y * projection)) as f32 }) };
    }
}
