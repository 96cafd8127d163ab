//! Kernels that move, fold and index elements, on strided, empty and long operands.

use super::*;
use crate::ir::{Extreme, Reduction, Span};
use DType::*;

fn span(axis: usize, start: usize, step: i64, len: usize) -> Span {
    Span { axis, start: start.into(), step, len: len.into() }
}

fn indices(device: Device, shape: &[usize], len: usize) -> Array {
    array(device, I64, shape, draws(len).map(|draw| Number::Float(draw * len as f64)).take(shape.iter().product()))
}

#[test]
fn views_are_copied_joined_and_padded() {
    for dtype in [F32, Bool] {
        agree(&every(), EXACT, dtype, |device| {
            let x = sample(device, dtype, &[2, 3, 4, 5, 6], 1.0);
            let backwards = run(Op::Slice(span(3, 4, -2, 3)), &[&x]);
            let empty = run(Op::Slice(span(3, 5, 1, 0)), &[&x]);
            vec![
                permuted(&backwards, &[4, 2, 0, 3, 1]),
                run(Op::Concat(3), &[&backwards, &empty, &x]),
                run(Op::Unslice(span(3, 7, -3, 9)), &[&backwards]),
                run(Op::Unslice(span(3, 0, 1, 2)), &[&empty]),
                run(Op::Copy, &[&empty]),
            ]
        });
    }
}

#[test]
fn counting_gives_i64s() {
    agree(&every(), EXACT, "counting", |device| {
        let ops = [Op::Iota(Size::Const(1000)), Op::Iota(Size::Const(0)), Op::SizeValue(Size::Const(-77))];
        ops.map(|op| device.apply(&op, &[]).unwrap().remove(0)).into()
    });
}

#[test]
fn reductions_fold_any_axes() {
    let cases: [(&[usize], &[usize]); 7] = [
        (&[5, 6, 7], &[1]),
        (&[5, 6, 7], &[0, 2]),
        (&[3, 0], &[1]),
        (&[0, 3], &[1]),
        (&[700, 3], &[0]),
        (&[3, 700], &[1]),
        (&[100_000], &[0]),
    ];
    for (shape, axes) in cases {
        agree(&every(), [1e-5, 1e-3], (shape, axes), |device| {
            vec![run(Op::Reduce(Reduction::Sum, axes.into(), F32), &[&random(device, shape)])]
        });
    }
    let kinds = [
        (Reduction::Max, F32),
        (Reduction::Min, I64),
        (Reduction::Sum, I8),
        (Reduction::Sum, BF16),
        (Reduction::Max, Bool),
    ];
    for (reduction, dtype) in kinds.into_iter().chain([(Reduction::Prod, I32)]) {
        agree(&[&actual(), least()].concat(), [8e-3, 0.0], (reduction, dtype), |device| {
            let x = permuted(&sample(device, dtype, &[600, 3], 100.0), &[1, 0]);
            vec![run(Op::Reduce(reduction, [1].as_slice().into(), x.ty().dtype), &[&x])]
        });
    }
}

#[test]
fn searches_find_the_first_nan_or_else_the_first_extreme() {
    agree(&every(), EXACT, "arg-reductions", |device| {
        let mut long: Vec<_> = draws(3).take(1000).map(|draw| (draw * 20.0).floor()).collect();
        let tied = floats(device, F32, &long);
        (long[700], long[333]) = (f64::NAN, f64::NAN);
        let vectors = [floats(device, F32, &[2.0, f64::NAN, 9.0]), floats(device, F32, &long), tied];
        let mut results = vec![run(Op::ArgReduce(Extreme::Min, 1), &[&sample(device, I64, &[4, 5, 6], 3.0)])];
        for x in &vectors {
            results.push(run(Op::ArgReduce(Extreme::Max, 0), &[x]));
            results.push(run(Op::Reduce(Reduction::Max, [0].as_slice().into(), x.ty().dtype), &[x]));
        }
        results
    });
}

#[test]
fn indices_select_and_add_with_repeats() {
    for dtype in [F32, F16, I64] {
        agree(&every(), CLOSE, dtype, |device| {
            let x = permuted(&sample(device, dtype, &[4, 6, 3], 9.0), &[2, 1, 0]);
            let (list, each) = (integers(device, I64, &[1, 1, 5, 5, 0, 0, 1]), indices(device, &[3, 9, 4], 6));
            let (selected, gathered) = (run(Op::IndexSelect(1), &[&x, &list]), run(Op::Gather(1), &[&x, &each]));
            let none = integers(device, I64, &[]);
            vec![
                run(Op::IndexAdd(1), &[&x, &list, &selected]),
                run(Op::ScatterAdd(1), &[&x, &each, &gathered]),
                run(Op::IndexAdd(1), &[&x, &none, &run(Op::IndexSelect(1), &[&x, &none])]),
                selected,
                gathered,
            ]
        });
    }
    agree(&actual(), [1e-4, 1e-3], "more indices than one launch takes", |device| {
        let indices = indices(device, &[70_000], 10);
        vec![run(Op::IndexAdd(0), &[&random(device, &[10]), &indices, &random(device, &[70_000])])]
    });
}

#[test]
fn rows_are_summed_sorted_listed_and_replaced() {
    for (dtype, len) in [(F32, 1), (F32, 4200), (I64, 67)] {
        agree(&every(), CLOSE, (dtype, len), |device| {
            let x = permuted(&sample(device, dtype, &[len, 2], if dtype == I64 { 9.0 } else { 0.1 }), &[1, 0]);
            let sorted = |extreme, kept: usize| run(Op::ArgSort(extreme, kept.into()), &[&x]);
            vec![run(Op::CumulativeSum, &[&x]), sorted(Extreme::Min, len), sorted(Extreme::Max, len / 2)]
        });
    }
    agree(&every(), EXACT, "NaN, zeros and rows", |device| {
        let x = floats(device, F32, &[0.0, f64::NAN, -0.0, f64::INFINITY, f64::NAN, -1.0]);
        let (places, rows) = (integers(device, I64, &[4, -1, 0]), random(device, &[3, 7]));
        vec![
            run(Op::ArgSort(Extreme::Min, Size::Const(6)), &[&x]),
            run(Op::ArgSort(Extreme::Max, Size::Const(6)), &[&x]),
            run(Op::Nonzero(Size::Const(4)), &[&run(Op::Cast(Bool), &[&x])]),
            run(Op::PutRows, &[&random(device, &[5, 7]), &places, &rows]),
        ]
    });
}
