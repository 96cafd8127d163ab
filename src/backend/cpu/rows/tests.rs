//! The row loops at every level against `f64`, for rows shorter and longer than vectors, groups and blocks.

use super::*;
use crate::backend::cpu::samples::{Sample, noise};
use crate::dtype::{DType, Number};
use crate::ir::Reduction;

const SHAPES: [[usize; 2]; 9] = [[0, 5], [3, 1], [37, 10], [2, 16], [5, 63], [18, 128], [4, 771], [1, 2048], [2, 4201]];

fn call(run: RowLoop, level: Level, outputs: &[&Sample], inputs: &[&Sample], [rows, columns]: [usize; 2]) {
    let address = |samples: &[&Sample], index: usize| samples[index.min(samples.len() - 1)].address();
    let (outputs, inputs) = ([0, 1].map(|i| address(outputs, i)), [0, 1, 2].map(|i| address(inputs, i)));
    // SAFETY: the samples have the sizes and types that the loop needs.
    unsafe { run(level, &outputs, &inputs, rows, columns, 1e-5) }
}

fn by_row(input: &Sample, function: impl Fn(&[f64]) -> Vec<f64>) -> Vec<f64> {
    input.values().chunks(input.shape[1]).flat_map(function).collect()
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    (values.len() as f64).recip() * values.sum::<f64>()
}

#[test]
fn rows_reduce_in_every_type() {
    type Exact = fn(f64, f64) -> f64;
    let table: [(Reduction, Exact); 4] = [
        (Reduction::Sum, |a, b| a + b),
        (Reduction::Prod, |a, b| a * b),
        (Reduction::Max, libm::fmaximum),
        (Reduction::Min, libm::fminimum),
    ];
    for (&dtype, shape) in DType::ALL.iter().flat_map(|dtype| SHAPES.map(|shape| (dtype, shape))) {
        for (reduction, exact) in table.into_iter().filter(|entry| entry.0.accepts(dtype)) {
            let input = Sample::blank(dtype, &shape).filled(|index| match reduction {
                _ if index == 2 * shape[1] - 1 => f64::NAN,
                Reduction::Prod => [2.0, -1.0, 3.0].get(index % 500).copied().unwrap_or(1.0),
                _ => (40.0 * noise(index)).round() - 3.0,
            });
            let expected = by_row(&input, |row| {
                let total = row.iter().copied().reduce(exact).unwrap();
                vec![
                    if dtype.is_float() { Number::Float(total) } else { Number::Int(total as i128) }
                        .cast(dtype)
                        .to_f64(),
                ]
            });
            for level in Level::available() {
                let out = Sample::blank(dtype, &shape[..1]);
                call(reduce(reduction, dtype, dtype), level, &[&out], &[&input], shape);
                out.assert_close(&expected, 0.0, &format!("{reduction:?} of {dtype} {shape:?} at {}", level.name()));
            }
        }
    }
}

#[test]
fn a_long_row_sums_accurately() {
    let (row, out) = (vec![0.1f32; 3_000_001], Sample::blank(DType::F32, &[1]));
    for level in Level::available() {
        let inputs = [Address::of(row.as_ptr()); 3];
        // SAFETY: there is one row of this length.
        unsafe {
            reduce(Reduction::Sum, DType::F32, DType::F32)(level, &[out.address(); 2], &inputs, 1, row.len(), 0.0)
        };
        out.assert_close(&[300_000.1], 1e-6, level.name());
    }
}

#[test]
fn expanding_repeats_each_element_along_its_row() {
    for dtype in [DType::U8, DType::F16, DType::I32, DType::F64] {
        for (level, shape) in Level::available().into_iter().flat_map(|level| SHAPES.map(|shape| (level, shape))) {
            let (input, out) =
                (Sample::blank(dtype, &shape[..1]).filled(|row| row as f64), Sample::blank(dtype, &shape));
            call(expand(dtype), level, &[&out], &[&input], shape);
            let expected: Vec<_> = (0..shape[0] * shape[1]).map(|index| (index / shape[1]) as f64).collect();
            out.assert_close(&expected, 0.0, &format!("{dtype} {shape:?}"));
        }
    }
}

#[test]
fn softmax_matches_f64_for_large_masked_and_broken_rows() {
    for shape in SHAPES {
        let input = Sample::blank(DType::F32, &shape).filled(|index| match (index / shape[1], index % shape[1]) {
            (1, _) => -1e6 + 5.0 * noise(index),
            (2, _) | (0, 3) => f64::NEG_INFINITY,
            (3, 7) => f64::NAN,
            (4, 1) => 3e38,
            _ => 5.0 * noise(index),
        });
        let logarithms = by_row(&input, |row| {
            let peak = row.iter().copied().fold(f64::MIN, f64::max);
            let sum: f64 = row.iter().map(|x| (x - peak).exp()).sum();
            row.iter().map(|x| x - peak - sum.ln()).collect()
        });
        for level in Level::available() {
            let (case, out) = (format!("{shape:?} at {}", level.name()), Sample::blank(DType::F32, &shape));
            call(LOG_SOFTMAX, level, &[&out], &[&input], shape);
            out.assert_close(&logarithms, 1e-6, &case);
            call(SOFTMAX, level, &[&out], &[&input], shape);
            let ratios = out.values().into_iter().zip(logarithms.iter().map(|x| x.exp()));
            for (found, exact) in ratios {
                assert!((found - exact).abs() <= 2e-6 * exact || found.is_nan() && exact.is_nan(), "{case}: {found}");
            }
        }
    }
}

#[test]
fn normalising_and_its_gradient_match_f64() {
    for shape in SHAPES {
        let blank = |shape: &[usize]| Sample::blank(DType::F32, shape);
        let input = blank(&shape).filled(|index| if index / shape[1] == 1 { 1e7 / 3.0 } else { 2.0 + noise(index) });
        let gradient = blank(&shape).filled(|index| 0.3 + noise(index + 99_999));
        let centre = |row: &[f64]| {
            let mean = mean(row.iter().map(|x| x - row[0]));
            row.iter().map(|x| x - row[0] - mean).collect::<Vec<_>>()
        };
        let scale = |row: &[f64]| (mean(centre(row).iter().map(|x| x * x)) + 1e-5).powf(-0.5);
        let normalized = by_row(&input, |row| {
            let scale = scale(row);
            centre(row).iter().map(|x| x * scale).collect()
        });
        let (scales, mut expected) = (by_row(&input, |row| vec![scale(row)]), Vec::new());
        for ((g, y), scale) in gradient.values().chunks(shape[1]).zip(normalized.chunks(shape[1])).zip(&scales) {
            let projection = mean(g.iter().zip(y).map(|(g, y)| g * y));
            expected.extend(centre(g).iter().zip(y).map(|(g, y)| scale * (g - y * projection)));
        }
        for level in Level::available() {
            let case = format!("{shape:?} at {}", level.name());
            let (y, scale, out) = (blank(&shape), blank(&shape[..1]), blank(&shape));
            call(NORMALIZE, level, &[&y, &scale], &[&input], shape);
            y.assert_close(&normalized, 2e-6, &case);
            scale.assert_close(&scales, 2e-6, &case);
            call(NORMALIZE_GRADIENT, level, &[&out], &[&gradient, &y, &scale], shape);
            out.assert_close(&expected, 5e-5, &case);
        }
    }
}

#[test]
fn rms_normalising_and_its_gradient_match_f64() {
    for shape in SHAPES {
        let blank = |shape: &[usize]| Sample::blank(DType::F32, shape);
        // Rows that need `f64` share their groups with ordinary ones.
        let unit = |index: usize| [1.0, 1e25, 1e-3, 1e38, 0.0, f64::NAN, 1e-30][index / shape[1] % 7];
        let input = blank(&shape).filled(|index| unit(index) * (0.5 + noise(index)));
        let gradient = blank(&shape).filled(|index| 0.3 + noise(index + 99_999));
        let scale = |row: &[f64]| (mean(row.iter().map(|x| x * x)) + 1e-5).powf(-0.5);
        let normalized = by_row(&input, |row| {
            let scale = scale(row);
            row.iter().map(|x| x * scale).collect()
        });
        let (scales, mut expected) = (by_row(&input, |row| vec![scale(row)]), Vec::new());
        for (g, y) in gradient.values().chunks(shape[1]).zip(normalized.chunks(shape[1])) {
            let projection = mean(g.iter().zip(y).map(|(g, y)| g * y));
            expected.extend(g.iter().zip(y).map(|(g, y)| g - y * projection));
        }
        for level in Level::available() {
            let case = format!("{shape:?} at {}", level.name());
            let (y, scale, out) = (blank(&shape), blank(&shape[..1]), blank(&shape));
            call(RMS_NORMALIZE, level, &[&y, &scale], &[&input], shape);
            y.assert_close(&normalized, 2e-6, &case);
            scale.assert_close(&scales, 2e-6, &case);
            call(RMS_NORMALIZE_GRADIENT, level, &[&out], &[&gradient, &input, &scale], shape);
            // In units of each row's scale, so that the tiny gradients of large rows count too.
            let found = out.values();
            blank(&shape).filled(|index| found[index] / scales[index / shape[1]]).assert_close(&expected, 1e-5, &case);
        }
    }
}

#[test]
fn the_variance_is_centred() {
    let input = Sample::blank(DType::F32, &[4]).filled(|index| 10_000.0 + index as f64);
    for level in Level::available() {
        let (out, scale) = (Sample::blank(DType::F32, &[4]), Sample::blank(DType::F32, &[1]));
        call(NORMALIZE, level, &[&out, &scale], &[&input], [1, 4]);
        out.assert_close(&[-1.34164, -0.44721, 0.44721, 1.34164], 1e-4, level.name());
    }
}
