//! Every loop at every level against `f64` or `i128`, in place, with scalar sources and at ragged lengths.

use super::*;
use crate::backend::cpu::samples::{Sample, close, noise};
use crate::dtype::Number;
use half::{bf16, f16};

const LEN: usize = 299;

/// Seventeen awkward numbers in every pairing of the two sources, and then ordinary ones.
fn sample(dtype: DType, source: usize) -> Sample {
    let (inf, nan) = (f64::INFINITY, f64::NAN);
    let awkward = [0., -0., 1., -1., 2., -3., 7., 0.5, -2.5, 1.5, 0.1, -128., 100., 1e19, inf, -inf, nan];
    let pick = |index: usize| awkward[[index, index / 17, index / 3][source] % 17];
    Sample::blank(dtype, &[LEN]).filled(|index| if index < 289 { pick(index) } else { 9.0 * noise(index + source) })
}

fn call(run: Loop, level: Level, out: &Sample, sources: &[LoopInput], len: usize) -> bool {
    let sources = std::array::from_fn(|index| sources.get(index).copied().unwrap_or(LoopInput::UNUSED));
    // SAFETY: all samples hold at least `len` elements of the types that the loop was made for.
    unsafe { run(level, out.address(), &sources, len) }
}

/// Runs a loop in every way that it may be called, and has `agrees` judge each result given its operands.
fn check(name: &str, run: Loop, from: &[DType], to: DType, agrees: &dyn Fn(Number, &[Number]) -> bool) {
    let same = |a: Number, b: Number| a == b || a.to_f64().is_nan() && b.to_f64().is_nan();
    let inputs: Vec<_> = from.iter().enumerate().map(|(source, &dtype)| sample(dtype, source)).collect();
    let arrays: Vec<_> = inputs.iter().map(|input| LoopInput::array(input.address())).collect();
    for level in Level::available() {
        let (case, out) = (format!("{name} of {from:?} to {to} at {}", level.name()), Sample::blank(to, &[LEN]));
        call(run, level, &out, &arrays, LEN);
        for index in 0..LEN {
            let operands: Vec<_> = inputs.iter().map(|input| input.number(&[index])).collect();
            assert!(agrees(out.number(&[index]), &operands), "{case}: {operands:?} gave {}", out.number(&[index]));
        }
        for (source, &dtype) in from.iter().enumerate() {
            let (mut sources, spread) = (arrays.clone(), Sample::blank(to, &[LEN]));
            if dtype == to {
                let shared = sample(dtype, source);
                sources[source] = LoopInput::array(shared.address());
                call(run, level, &shared, &sources, LEN);
                assert!((0..LEN).all(|i| same(shared.number(&[i]), out.number(&[i]))), "{case} in place");
            }
            let repeated = Sample::from_numbers(dtype, &[inputs[source].number(&[296]); LEN]);
            sources[source] = LoopInput::array(repeated.address());
            call(run, level, &spread, &sources, LEN);
            sources[source] = LoopInput::scalar(inputs[source].address().offset(296 * dtype.size() as isize));
            for len in [0, 1, 17, 290] {
                let short = Sample::blank(to, &[LEN]);
                call(run, level, &short, &sources, len);
                assert!((0..len).all(|i| same(short.number(&[i]), spread.number(&[i]))), "{case} with a scalar");
                assert_eq!(short.number(&[len]), short.number(&[LEN - 1]), "{case} wrote past {len}");
            }
        }
    }
}

fn rounds_to(found: Number, exact: f64, dtype: DType) -> bool {
    let tolerance = [(DType::F64, 1e-8), (DType::F32, 1e-6), (DType::F16, 1e-3), (DType::BF16, 8e-3)];
    let tolerance = tolerance.iter().find(|entry| entry.0 == dtype).unwrap().1;
    close(found.to_f64(), Number::Float(exact).cast(dtype).to_f64(), tolerance)
}

fn integer(number: Number) -> i128 {
    if let Number::Int(x) = number { x } else { number.to_f64() as i128 }
}

fn gelu(x: f64) -> f64 {
    if x < -30.0 { 0.0 } else { x * (1.0 + libm::erf(x / 2f64.sqrt())) / 2.0 }
}

fn gelu_tanh(x: f64) -> f64 {
    let inner = (2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3));
    if x < -30.0 { 0.0 } else { x * (1.0 + inner.tanh()) / 2.0 }
}

fn slope(function: fn(f64) -> f64, x: f64) -> f64 {
    let x = x.clamp(-20.0, 20.0);
    (function(x + 1e-5) - function(x - 1e-5)) / 2e-5
}

fn floats() -> impl Iterator<Item = DType> {
    DType::ALL.iter().copied().filter(|dtype| dtype.is_float())
}

#[test]
fn unary_loops_on_floats_match_f64() {
    use Unary::*;
    type Exact = fn(f64) -> f64;
    #[rustfmt::skip]
    let table: &[(Unary, Exact)] = &[
        (Neg, |x| -x), (Abs, f64::abs), (Sign, |x| if x == 0.0 { x } else { x.signum() }),
        (Relu, |x| x.clamp(0.0, f64::INFINITY)), (Recip, f64::recip), (Sqrt, f64::sqrt), (Rsqrt, |x| x.sqrt().recip()),
        (Exp, f64::exp), (Expm1, f64::exp_m1), (Log, f64::ln), (Log1p, f64::ln_1p), (Sin, f64::sin), (Cos, f64::cos),
        (Tan, f64::tan), (Asin, f64::asin), (Acos, f64::acos), (Atan, f64::atan), (Sinh, f64::sinh), (Cosh, f64::cosh),
        (Asinh, f64::asinh),
        (Tanh, f64::tanh), (Sigmoid, |x| 0.5 + (x / 2.0).tanh() / 2.0), (Erf, libm::erf), (Floor, f64::floor),
        (Ceil, f64::ceil), (Round, libm::rint), (Trunc, f64::trunc), (Gelu, gelu), (GeluSlope, |x| slope(gelu, x)),
        (GeluTanh, gelu_tanh), (GeluTanhSlope, |x| slope(gelu_tanh, x)),
    ];
    for dtype in floats() {
        for &(operation, exact) in table {
            let agrees = |found, x: &[Number]| rounds_to(found, exact(x[0].to_f64()), dtype);
            check(&format!("{operation:?}"), unary(operation, dtype), &[dtype], dtype, &agrees);
        }
    }
}

#[test]
fn binary_loops_on_floats_match_f64() {
    use Binary::*;
    type Exact = fn(f64, f64) -> f64;
    #[rustfmt::skip]
    let table: &[(Binary, Exact)] = &[
        (Add, |a, b| a + b), (Sub, |a, b| a - b), (Mul, |a, b| a * b), (Div, |a, b| a / b), (Pow, f64::powf),
        (Max, libm::fmaximum), (Min, libm::fminimum),
        (Chain, |a, b| if a == 0.0 { 0.0 } else { a * b }), (Gate, |a, b| if b > 0.0 { a } else { 0.0 }),
    ];
    for dtype in floats() {
        for &(operation, exact) in table {
            let agrees = |found, x: &[Number]| rounds_to(found, exact(x[0].to_f64(), x[1].to_f64()), dtype);
            check(&format!("{operation:?}"), binary(operation, dtype), &[dtype; 2], dtype, &agrees);
        }
    }
}

#[test]
fn floats_divide_rounding_down() {
    let (inf, nan) = (f64::INFINITY, f64::NAN);
    #[rustfmt::skip]
    let table = [
        [7., 2., 3., 1.], [-7., 2., -4., 1.], [7., -2., -4., -1.], [-7., -2., 3., -1.], [6., -2., -3., 0.],
        [1., 0., inf, nan], [0., 0., nan, nan], [-1., inf, -1., inf], [1., inf, 0., 1.], [5.5, 0.25, 22., 0.],
    ];
    for dtype in floats() {
        let column = |column: usize| Sample::blank(dtype, &[table.len()]).filled(|row| table[row][column]);
        let (a, b, out) = (column(0), column(1), column(0));
        for (operation, expected) in [(Binary::FloorDiv, column(2)), (Binary::Rem, column(3))] {
            let sources = [LoopInput::array(a.address()), LoopInput::array(b.address())];
            assert!(call(binary(operation, dtype), Level::chosen(), &out, &sources, table.len()));
            out.assert_close(&expected.values(), 0.0, &format!("{operation:?} of {dtype}"));
        }
    }
}

#[test]
fn integer_loops_wrap() {
    use {Binary::*, Unary::*};
    type Exact = fn(i128, i128) -> i128;
    fn quotient(a: i128, b: i128) -> i128 {
        (a * b.signum()).checked_div_euclid(b.abs()).unwrap_or(0)
    }
    fn power(a: i128, b: i128) -> i128 {
        let huge = a.wrapping_pow(1 << 31).wrapping_pow(2).wrapping_pow((b >> 32) as u32);
        if b < 0 {
            (a as f64).powi((b % 2 - 2) as i32) as i128 * i128::from(a != 0)
        } else {
            huge.wrapping_mul(a.wrapping_pow(b as u32))
        }
    }
    let unaries: [(Unary, Exact); 5] =
        [(Neg, |x, _| -x), (Abs, |x, _| x.abs()), (Sign, |x, _| x.signum()), (Relu, |x, _| x.max(0)), (Not, |x, _| !x)];
    #[rustfmt::skip]
    let binaries: [(Binary, Exact); 11] = [
        (Add, |a, b| a + b), (Sub, |a, b| a - b), (Mul, i128::wrapping_mul), (Pow, power), (Max, i128::max),
        (Min, i128::min), (And, |a, b| a & b), (Or, |a, b| a | b), (Xor, |a, b| a ^ b), (FloorDiv, quotient),
        (Rem, |a, b| if b == 0 { 0 } else { a - quotient(a, b) * b }),
    ];
    for &dtype in DType::ALL.iter().filter(|dtype| !dtype.is_float()) {
        let wrap = |value: i128| Number::Int(if dtype == DType::Bool { value & 1 } else { value }).cast(dtype);
        for (operation, exact) in unaries.into_iter().filter(|entry| entry.0.accepts(dtype)) {
            let agrees = |found, x: &[Number]| found == wrap(exact(integer(x[0]), 0));
            check(&format!("{operation:?}"), unary(operation, dtype), &[dtype], dtype, &agrees);
        }
        for (operation, exact) in binaries.into_iter().filter(|entry| entry.0.accepts(dtype)) {
            let agrees = |found, x: &[Number]| found == wrap(exact(integer(x[0]), integer(x[1])));
            let run = binary(operation, dtype);
            check(&format!("{operation:?}"), run, &[dtype; 2], dtype, &agrees);
            let operands = Sample::blank(dtype, &[3]).filled(|index| [1.0, 0.0, 1.0][index]);
            let (out, sources) = (Sample::blank(dtype, &[3]), [LoopInput::array(operands.address()); 2]);
            assert!(call(run, Level::chosen(), &out, &sources, 1));
            assert_eq!(call(run, Level::chosen(), &out, &sources, 3), !operation.can_fail(dtype));
        }
    }
}

#[test]
fn comparisons_and_selections_work_on_every_type() {
    use std::cmp::Ordering::*;
    let table = [
        (Compare::Eq, &[Some(Equal)][..]),
        (Compare::Ne, &[Some(Less), Some(Greater), None]),
        (Compare::Lt, &[Some(Less)]),
        (Compare::Le, &[Some(Less), Some(Equal)]),
    ];
    for &dtype in DType::ALL {
        for (comparison, holds) in table {
            check(&format!("{comparison:?}"), compare(comparison, dtype), &[dtype; 2], DType::Bool, &|found, x| {
                found == Number::Bool(holds.contains(&x[0].to_f64().partial_cmp(&x[1].to_f64())))
            });
        }
        check("select", select(dtype), &[DType::Bool, dtype, dtype], dtype, &|found, x| {
            found == x[if x[0] == Number::Bool(true) { 1 } else { 2 }]
        });
    }
}

#[test]
fn casts_follow_the_definition() {
    for &from in DType::ALL {
        for &to in DType::ALL {
            check("cast", cast(from, to), &[from], to, &|found, x| {
                found == x[0].cast(to) || found.to_f64().is_nan() && x[0].to_f64().is_nan()
            });
        }
    }
}

#[test]
fn half_casts_agree_with_the_half_crate_on_every_value_and_tie() {
    let halves: Vec<u16> = (0..=u16::MAX).collect();
    let around = |bits: u32| [bits.wrapping_sub(1), bits, bits + 1].map(f32::from_bits);
    let singles: Vec<f32> = (0..1 << 20).flat_map(|high| around(high << 12)).collect();
    type Conversions = (DType, fn(u16) -> f32, fn(f32) -> u16);
    let table: [Conversions; 2] = [
        (DType::F16, |x| f16::from_bits(x).to_f32(), |x| f16::from_f32(x).to_bits()),
        (DType::BF16, |x| bf16::from_bits(x).to_f32(), |x| bf16::from_f32(x).to_bits()),
    ];
    let same = |a: f32, b: f32| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
    for (dtype, widen, narrow) in table {
        let (mut wide, mut short) = (vec![0f32; halves.len()], vec![0u16; singles.len()]);
        let sources = [Address::of(halves.as_ptr()), Address::of(singles.as_ptr())].map(|at| [LoopInput::array(at); 3]);
        // SAFETY: each output is as long as its source.
        unsafe {
            cast(dtype, DType::F32)(Level::chosen(), Address::of(wide.as_mut_ptr()), &sources[0], wide.len());
            cast(DType::F32, dtype)(Level::chosen(), Address::of(short.as_mut_ptr()), &sources[1], short.len());
        }
        assert!(halves.iter().zip(wide).all(|(&x, found)| same(found, widen(x))), "from {dtype}");
        assert!(singles.iter().zip(short).all(|(&x, found)| same(widen(found), widen(narrow(x)))), "to {dtype}");
    }
}

#[test]
fn multiply_add_rounds_twice() {
    check("multiply_add", multiply_add(), &[DType::F32; 3], DType::F32, &|found, x| {
        let [a, b, c] = [0, 1, 2].map(|source| x[source].to_f64() as f32);
        close(found.to_f64(), (a * b + c).into(), 0.0)
    });
}
