//! Pointwise primitives, at the edges of each type. Several share a region, because each kernel is slow to compile.

use super::*;
use crate::ir::{Action, Binary, Compare, Instruction, Region, Unary};
use DType::*;
use std::sync::Arc;

const UNARIES: [Unary; 32] = {
    use Unary::*;
    [
        Neg,
        Abs,
        Sign,
        Relu,
        Not,
        Recip,
        Sqrt,
        Rsqrt,
        Exp,
        Expm1,
        Log,
        Log1p,
        Sin,
        Cos,
        Tan,
        Asin,
        Acos,
        Atan,
        Sinh,
        Asinh,
        Cosh,
        Tanh,
        Sigmoid,
        Erf,
        Floor,
        Ceil,
        Round,
        Trunc,
        Gelu,
        GeluSlope,
        GeluTanh,
        GeluTanhSlope,
    ]
};
const BINARIES: [Binary; 14] = {
    use Binary::*;
    [Add, Sub, Mul, Div, Pow, Max, Min, FloorDiv, Rem, And, Or, Xor, Chain, Gate]
};

/// Checks each operation on the operands that `make` gives, four to a kernel.
fn check(devices: &[Device], ops: &[Op], tolerance: [f64; 2], make: impl Fn(Device) -> Vec<Array>) {
    let on_cpu = make(Device::CPU);
    let operands: Vec<_> = on_cpu.iter().collect();
    for &device in devices.iter().filter(|&&device| has(device, on_cpu[0].ty().dtype)) {
        let expected = ops.iter().map(|op| (op, run(op.clone(), &operands)));
        let expected: Vec<_> = expected.filter(|(_, result)| has(device, result.ty().dtype)).collect();
        for batch in expected.chunks(4) {
            let instruction = |action, operands, array: &Array| Instruction {
                action,
                operands,
                dtype: array.ty().dtype,
                per_row: false,
            };
            let loads = on_cpu
                .iter()
                .enumerate()
                .map(|(index, array)| instruction(Action::Load(index), [].as_slice().into(), array));
            let apply = |(op, result): &(&Op, Array)| {
                instruction(Action::Apply((*op).clone()), (0..on_cpu.len()).collect(), result)
            };
            let instructions: Vec<_> = loads.chain(batch.iter().map(apply)).collect();
            let region = Region { results: (on_cpu.len()..instructions.len()).collect(), instructions };
            let types = batch.iter().map(|(_, result)| result.ty().clone()).collect();
            let found =
                // SAFETY: the types are those of the region's results.
                unsafe { device.backend().run(&Op::Region(Arc::new(region)), &Vec::from_iter(&make(device)), types) }.unwrap();
            for ((op, expected), found) in batch.iter().zip(&found) {
                assert_close(found, expected, tolerance, &format!("{op:?} of {}", on_cpu[0].ty().dtype));
            }
        }
    }
}

/// The values that a type is tried on, and their negatives.
fn edges(dtype: DType) -> Vec<Number> {
    let floats = [0.0, 1e-30, 1e-4, 0.3, 0.5, 0.999, 1.0, 1.5, 2.0, 2.5, 3.0, 9.0, 20.0, 44.0, 80.0, 1000.0, 7e4];
    let floats = floats.into_iter().chain([f64::INFINITY, f64::NAN]).flat_map(|x| [x, -x]).map(Number::Float);
    let integers = [0, 1, 2, 3, 4, 9, 127, 128, 255, 32_768, (1 << 31) - 1, 1 << 31, 1 << 40, 1 << 63];
    let integers = integers.into_iter().flat_map(|x: i128| [x, -x]).map(Number::Int);
    if dtype.is_float() { floats.collect() } else { integers.collect() }
}

fn vector(device: Device, dtype: DType, numbers: Vec<Number>) -> Array {
    array(device, dtype, &[numbers.len()], numbers.into_iter())
}

/// Some units in the last place. Devices may flush subnormal results to zero.
fn tolerance(dtype: DType) -> [f64; 2] {
    match dtype {
        F64 => [2e-13, 1e-300],
        F16 => [1e-3, 1e-7],
        BF16 => [8e-3, 1e-37],
        _ => [1e-5, 1e-37],
    }
}

#[test]
fn functions_of_one_element_agree_with_the_cpu() {
    for &dtype in DType::ALL {
        let is_wide = matches!(dtype, F32 | F64);
        let ops =
            UNARIES.into_iter().filter(|&unary| unary.accepts(dtype) && (is_wide || (unary as u8) <= Unary::Exp as u8));
        let (gelus, others): (Vec<_>, Vec<_>) = ops.partition(|&unary| unary as u8 >= Unary::Gelu as u8);
        let make = |device| {
            let spread = draws(1).take(400).map(|draw| Number::Float(12.0 * draw - 6.0));
            vec![vector(device, dtype, edges(dtype).into_iter().chain(spread).collect())]
        };
        let devices = if dtype == F32 { [&actual(), least()].concat() } else { actual() };
        let [relative, _] = tolerance(dtype);
        // Their tails and their slopes' roots come from differences.
        for (ops, tolerance) in [(others, tolerance(dtype)), (gelus, [relative, relative / 20.0])] {
            check(&devices, &ops.into_iter().map(Op::Unary).collect::<Vec<_>>(), tolerance, make);
        }
    }
}

#[test]
fn functions_of_two_elements_agree_with_the_cpu() {
    for &dtype in DType::ALL {
        let binaries = BINARIES.into_iter().filter(|binary| binary.accepts(dtype)).map(Op::Binary);
        let ops: Vec<_> =
            binaries.chain([Compare::Eq, Compare::Ne, Compare::Lt, Compare::Le].map(Op::Compare)).collect();
        let make = |device| {
            let all = edges(dtype);
            let is_divisor = |b: &&Number| !dtype.is_integer() || b.cast(dtype) != Number::Int(0);
            let pairs = all.iter().flat_map(|a| all.iter().filter(is_divisor).map(move |b| (*a, *b)));
            let (a, b) = pairs.unzip();
            vec![vector(device, dtype, a), vector(device, dtype, b)]
        };
        let devices = if matches!(dtype, F32 | I8 | Bool) { [&actual(), least()].concat() } else { actual() };
        let [relative, absolute] = tolerance(dtype);
        check(&devices, &ops, [relative.max(if dtype == F64 { 0.0 } else { 3e-5 }), absolute], make);
    }
}

#[test]
fn casts_saturate_wrap_and_round_as_on_the_cpu() {
    let ops: Vec<_> = DType::ALL.iter().map(|&to| Op::Cast(to)).collect();
    for dtype in [F64, F32, I8, I64, U32, U64, Bool] {
        let halves = [65_519.0, 65_520.0, 2049.0, 2051.0, 257.0, 259.0, 6e-8, 3.1e-5, 3e9, -3e9, 1e19, 2e19];
        let make = |device| vec![vector(device, dtype, [edges(dtype), halves.map(Number::Float).into()].concat())];
        check(&if dtype == F32 { [&actual(), least()].concat() } else { actual() }, &ops, EXACT, make);
    }
}

#[test]
fn vectors_give_what_single_elements_do() {
    let ops = [Unary::Gelu, Unary::Log, Unary::Tanh, Unary::Relu].map(Op::Unary);
    let ops = [&ops[..], &[F16, BF16, I64, Bool].map(Op::Cast)].concat();
    let devices = [&actual(), least()].concat();
    check(&devices, &ops, [1e-5, 1e-6], |device| vec![sample(device, F32, &[130, 128], 5.0)]);
    for dtype in [BF16, I8, I64] {
        agree(&devices, EXACT, dtype, |device| {
            let (x, row) = (sample(device, dtype, &[130, 128], 100.0), sample(device, dtype, &[130, 1], 100.0));
            let row = run(Op::Broadcast(sizes(&[130, 128])), &[&row]);
            vec![run(Op::Select, &[&run(Op::Compare(Compare::Lt), &[&x, &row]), &x, &row])]
        });
    }
}

#[test]
fn every_type_goes_to_the_device_and_back() {
    for device in every() {
        for &dtype in DType::ALL.iter().filter(|&&dtype| has(device, dtype) || dtype == I64) {
            let original = sample(Device::CPU, dtype, &[37], 100.0);
            let moved = original.to(device).unwrap();
            assert_close(&moved, &original, EXACT, "a round trip");
            let tail = |array| {
                run(
                    Op::Slice(crate::ir::Span { axis: 0, start: Size::Const(19), step: 1, len: Size::Const(7) }),
                    &[array],
                )
            };
            assert_close(&tail(&moved), &tail(&original), EXACT, "part of a buffer");
        }
    }
}

#[test]
fn random_numbers_are_the_cpus_bit_for_bit() {
    agree(&every(), EXACT, "uniform", |device| {
        let state = integers(device, U32, &[7, 9, u32::MAX.into(), 2]);
        [0, 1, 33, 20_001].map(|len| run(Op::Random { stream: 5 << 32 | 5, shape: sizes(&[len]) }, &[&state])).into()
    });
}
