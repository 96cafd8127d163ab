//! Reductions over every choice of axes and many layouts, against plain loops in `f64`.

use super::*;
use crate::backend::cpu::kernel::Address;
use crate::backend::cpu::samples::{Sample, noise, positions};
use crate::ir::Extreme;

const LAYOUTS: &[(&[usize], &[isize])] = &[
    (&[], &[]),
    (&[1, 1], &[5, 0]),
    (&[3, 0, 2], &[2, 2, 1]),
    (&[4, 3, 5, 7], &[105, 35, 7, 1]),
    (&[4, 3, 5, 7], &[105, 1, 21, 3]),
    (&[4, 3, 5, 7], &[1, 140, 28, 4]),
    (&[4, 3, 5], &[-40, 11, 2]),
    (&[4, 3, 5], &[0, 1, 0]),
    (&[531, 19], &[19, 1]),
    (&[10, 2051], &[2051, 1]),
];

#[test]
fn any_axes_of_any_layout_reduce() {
    type Exact = fn(f64, f64) -> f64;
    let table: [(Reduction, f64, Exact); 4] = [
        (Reduction::Sum, 0.0, |a, b| a + b),
        (Reduction::Prod, 1.0, |a, b| a * b),
        (Reduction::Max, f64::NEG_INFINITY, libm::fmaximum),
        (Reduction::Min, f64::INFINITY, libm::fminimum),
    ];
    for dtype in [DType::F32, DType::F64, DType::BF16, DType::I8, DType::U64, DType::Bool] {
        for (&(shape, strides), (reduction, identity, exact)) in LAYOUTS.iter().flat_map(|l| table.map(|row| (l, row)))
        {
            if !reduction.accepts(dtype) || shape.contains(&0) && identity.is_infinite() {
                continue;
            }
            let input = Sample::with_strides(dtype, shape, strides).filled(|index| match reduction {
                Reduction::Prod => [2.0, -1.0].get(index % 997).copied().unwrap_or(1.0),
                Reduction::Max | Reduction::Min if index == 77 => f64::NAN,
                _ => (40.0 * noise(index)).round(),
            });
            let elements: Vec<_> = positions(shape).zip(input.values()).collect();
            for mask in 0..1 << shape.len() {
                let kept: Vec<_> =
                    (0..shape.len()).map(|axis| if mask >> axis & 1 == 1 { 1 } else { shape[axis] }).collect();
                let mut expected = vec![identity; kept.iter().product()];
                for (position, value) in &elements {
                    let slot = position.iter().zip(&kept).fold(0, |slot, (index, len)| slot * len + index % len);
                    expected[slot] = exact(expected[slot], *value);
                }
                let number = |x: f64| if dtype.is_float() { Number::Float(x) } else { Number::Int(x as i128) };
                expected.iter_mut().for_each(|x| *x = number(*x).cast(dtype).to_f64());
                for level in if dtype == DType::F32 { Level::available() } else { vec![Level::chosen()] } {
                    let out = Sample::blank(dtype, &kept);
                    out.compute(&[&input], |inputs, out| prepare(level, reduction, inputs[0], out)).unwrap();
                    out.assert_close(
                        &expected,
                        0.0,
                        &format!("{reduction:?} {dtype} {shape:?} {strides:?} to {kept:?}"),
                    );
                }
            }
        }
    }
}

#[test]
fn long_sums_stay_accurate() {
    let tenths = vec![0.1f32; 6_000_000];
    let table: [([usize; 2], [isize; 2], [usize; 2]); 4] = [
        ([3_000_000, 2], [2, 1], [1, 2]),
        ([3_000_000, 2], [2, 1], [1, 1]),
        ([3, 2_000_000], [2_000_000, 1], [3, 1]),
        ([100_000, 10_000], [0, 1], [1, 1]),
    ];
    for (shape, strides, kept) in &table {
        let (input, out) = (Operand { dtype: DType::F32, shape, strides }, Sample::blank(DType::F32, kept));
        let kernel = prepare(Level::chosen(), Reduction::Sum, input, out.operand());
        // SAFETY: every layout is within the vector.
        unsafe { kernel.run(&[Address::of(tenths.as_ptr())], &[out.address()]).unwrap() };
        let len = out.operand().len();
        out.assert_close(&vec![0.1 * (input.len() / len) as f64; len], 2e-6, &format!("{shape:?} to {kept:?}"));
    }
}

#[test]
fn arg_finds_the_first_nan_or_else_the_first_extreme() {
    for dtype in [DType::F32, DType::F16, DType::I64, DType::Bool] {
        for &(shape, strides) in LAYOUTS {
            let value = |index| if matches!(index, 77 | 78 | 4100) { f64::NAN } else { (99.0 * noise(index)).round() };
            let input = Sample::with_strides(dtype, shape, strides).filled(value);
            for axis in (0..shape.len()).filter(|&axis| shape[axis] != 0) {
                let mut kept = shape.to_vec();
                kept[axis] = 1;
                for (extreme, sign) in [(Extreme::Max, 1.0), (Extreme::Min, -1.0)] {
                    let search = |mut position: Vec<usize>| {
                        let element = |index| {
                            position[axis] = index;
                            sign * input.get(&position)
                        };
                        let line: Vec<_> = (0..shape[axis]).map(element).collect();
                        let best = line.iter().copied().reduce(libm::fmaximum).unwrap();
                        line.iter().position(|&x| x == best || x.is_nan()).unwrap() as f64
                    };
                    let expected: Vec<_> = positions(&kept).map(search).collect();
                    for level in Level::available() {
                        let out = Sample::blank(DType::I64, &kept);
                        out.compute(&[&input], |inputs, out| arg(level, extreme, axis, inputs[0], out)).unwrap();
                        out.assert_close(&expected, 0.0, &format!("{extreme:?} {dtype} {shape:?} {strides:?} {axis}"));
                    }
                }
            }
        }
    }
}
