//! The four indexing kernels against their definitions, and their errors.

use super::*;
use crate::backend::cpu::samples::{Sample, noise, positions};
use crate::dtype::{DType, Number};
use crate::error::ErrorKind;

/// The shape and strides of an array, an axis, and the number of indices along it.
const CASES: &[(&[usize], &[isize], usize, usize)] = &[
    (&[5], &[1], 0, 9),
    (&[5, 0], &[1, 1], 0, 3),
    (&[0, 3], &[3, 1], 0, 0),
    (&[1, 1], &[1, 1], 1, 1),
    (&[6, 19], &[19, 1], 0, 1),
    (&[6, 19], &[0, 0], 0, 40),
    (&[3, 4, 9], &[1, -3, 12], 1, 6),
    (&[3, 4, 9], &[36, 9, 1], 2, 5),
    (&[2, 7, 130], &[910, 130, 1], 1, 300),
];

#[test]
fn reading_and_adding_follow_the_indices() {
    let level = Level::chosen();
    for dtype in [DType::F32, DType::F64, DType::BF16, DType::I8] {
        for (&(shape, strides, axis, count), listed) in CASES.iter().flat_map(|case| [(case, true), (case, false)]) {
            let (case, size) = (format!("{dtype} {shape:?} {strides:?} on axis {axis}, listed: {listed}"), shape[axis]);
            let mut picked = shape.to_vec();
            picked[axis] = count;
            let array = Sample::with_strides(dtype, shape, strides).filled(|index| (99.0 * noise(index)).round());
            let updates = Sample::blank(dtype, &picked).filled(|index| (50.0 * noise(index + 7)).round());
            let indices = if listed {
                Sample::with_strides(DType::I64, &[count], &[-2])
            } else {
                Sample::blank(DType::I64, &picked)
            };
            let indices = indices.filled(|index| (size as f64 * noise(index)).floor().rem_euclid(size as f64));

            let (mut read, mut sums) = (Vec::new(), array.values());
            for mut position in positions(&picked) {
                let index = indices.get(if listed { &position[axis..=axis] } else { &position });
                let update = updates.get(&position);
                position[axis] = index as usize;
                read.push(array.get(&position));
                sums[position.iter().zip(shape).fold(0, |slot, (index, len)| slot * len + index)] += update;
            }
            sums.iter_mut().for_each(|sum| *sum = Number::Int(*sum as i128).cast(dtype).to_f64());

            let (taken, added, inputs) =
                (Sample::blank(dtype, &picked), Sample::blank(dtype, shape), [&array, &indices, &updates]);
            if listed {
                taken.compute(&inputs[..2], |inputs, out| select(level, axis, inputs, out)).unwrap();
                added.compute(&inputs, |inputs, out| add(level, axis, inputs, out)).unwrap();
            } else {
                taken.compute(&inputs[..2], |inputs, out| gather(level, axis, inputs, out)).unwrap();
                added.compute(&inputs, |inputs, out| scatter_add(level, axis, inputs, out)).unwrap();
            }
            taken.assert_close(&read, 0.0, &case);
            added.assert_close(&sums, 0.0, &case);
        }
    }
}

#[test]
fn an_index_out_of_range_is_an_error_even_when_nothing_is_read() {
    let level = Level::chosen();
    for (rows, size, index) in [(2, 3, 3), (2, 3, -1), (2, 3, i64::MIN), (2, 0, 0), (0, 3, i64::MAX)] {
        let [array, added] = [(); 2].map(|_| Sample::blank(DType::F32, &[rows, size]));
        let [updates, taken] = [(); 2].map(|_| Sample::blank(DType::F32, &[rows, 1]));
        let [list, full] =
            [&[1][..], &[rows, 1]].map(|shape| Sample::blank(DType::I64, shape).filled(|_| index as f64));
        let results = [
            taken.compute(&[&array, &list], |inputs, out| select(level, 1, inputs, out)),
            added.compute(&[&array, &list, &updates], |inputs, out| add(level, 1, inputs, out)),
            taken.compute(&[&array, &full], |inputs, out| gather(level, 1, inputs, out)),
            added.compute(&[&array, &full, &updates], |inputs, out| scatter_add(level, 1, inputs, out)),
        ];
        for error in results.into_iter().take(if rows == 0 { 2 } else { 4 }).map(Result::unwrap_err) {
            assert_eq!(error.kind(), ErrorKind::Index);
            assert_eq!(error.to_string(), format!("index {index} is out of range for axis 1 of size {size}"));
        }
    }
}
