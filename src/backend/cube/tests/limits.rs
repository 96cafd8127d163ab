//! What a device cannot do, and what its kernels refuse, comes back as an error.

use super::*;
use crate::error::ErrorKind;
use crate::ir::{Binary, Reduction, Unary};
use DType::*;

#[track_caller]
pub(super) fn assert_refused<T>(outcome: Result<T>, kind: ErrorKind, words: &str) {
    let error = outcome.err().expect("it should have failed");
    assert!(error.kind() == kind && error.to_string().contains(words), "{:?}: {error}", error.kind());
}

#[test]
fn faults_come_out_wherever_a_result_is_read() {
    for device in every() {
        let (x, fine) = (random(device, &[3, 2]), integers(device, I64, &[0, 1, 2]));
        let bad = run(Op::IndexSelect(0), &[&x, &integers(device, I64, &[0, -4, 1])]);
        let good = run(Op::IndexSelect(0), &[&x, &fine]);
        let mut sum = run(Op::Binary(Binary::Add), &[&good, &bad]);
        for _ in 0..100 {
            sum = run(Op::Binary(Binary::Add), &[&run(Op::IndexSelect(0), &[&x, &fine]), &sum]);
        }
        let joined = run(Op::Concat(0), &[&good, &run(Op::IndexSelect(0), &[&x, &fine]), &sum]);
        let words = "index -4 is out of range for axis 0 of size 3\n  operands: f32 [3, 2], i64 [3]";
        assert_refused(bad.wait(), ErrorKind::Index, words);
        assert_refused(joined.to_vec::<f32>(), ErrorKind::Index, words);
        assert_refused(sum.to(Device::CPU), ErrorKind::Index, words);
        good.wait().unwrap();

        let losses = run(heavy(CrossEntropy), &[&x, &fine]);
        assert_refused(losses.wait(), ErrorKind::Index, "label 2 is out of range for 2 classes");
        assert_refused(run(Op::Binary(Binary::Rem), &[&fine, &fine]).wait(), ErrorKind::Value, "divided by zero");
        let nowhere = run(Op::IndexAdd(0), &[&random(device, &[0, 2]), &fine, &x]);
        assert_refused(nowhere.wait(), ErrorKind::Index, "axis 0 of size 0");
    }
    for device in actual().into_iter().filter(|&device| has(device, I64)) {
        let far = run(Op::IndexSelect(0), &[&random(device, &[3]), &integers(device, I64, &[1 << 32])]);
        assert_refused(far.wait(), ErrorKind::Index, "index 4294967296 is out of range");
    }
}

#[test]
fn a_type_that_is_missing_or_too_narrow_is_an_error() {
    for &device in least() {
        assert_refused(floats(Device::CPU, F64, &[1.0]).to(device), ErrorKind::DType, "no f64 elements");
        assert_refused(try_run(Op::Cast(U64), &[&random(device, &[1])]), ErrorKind::DType, "no u64 elements");
        assert_refused(integers(Device::CPU, I64, &[1 << 31]).to(device), ErrorKind::DType, "only 32 bits");
        let large = integers(device, I64, &[1 << 30, 1 << 30]);
        let sum = run(Op::Reduce(Reduction::Sum, [0].as_slice().into(), I64), &[&large]);
        let cast = run(Op::Cast(I64), &[&floats(device, F32, &[3e9])]);
        for result in [run(Op::Binary(Binary::Mul), &[&large, &large]), sum, cast] {
            assert_refused(result.wait(), ErrorKind::DType, "only 32 bits");
        }
    }
}

#[test]
fn a_tensor_past_the_largest_buffer_is_an_error_and_the_next_one_works() {
    for device in every() {
        let ones = |len: usize| Array::filled(device, Number::Float(1.0), Type::new(F32, &sizes(&[len]))).unwrap();
        let refused = try_run(Op::Unary(Unary::Neg), &[&ones(1 << 35)]);
        assert_refused(refused, ErrorKind::Memory, "cannot allocate 137438953472 bytes: the limit");
        if runtime_of(device).unwrap().capabilities.wide_from.is_none() {
            let refused = try_run(Op::Reduce(Reduction::Sum, [0].as_slice().into(), F32), &[&ones(1 << 35)]);
            assert_refused(refused, ErrorKind::Memory, "fewer than 2^31");
        }
        assert_eq!(run(Op::Unary(Unary::Neg), &[&ones(2)]).to_vec::<f32>().unwrap(), [-1.0; 2]);
    }
}

#[test]
fn a_tensor_may_have_more_elements_than_32_bits_count() {
    const COLUMNS: usize = (1 << 16) + 1;
    for device in actual().into_iter().filter(|&device| runtime_of(device).unwrap().capabilities.wide_from.is_some()) {
        // Only the last row and the last column are not 0, and the last row lies past 2^32.
        let ends = |last| integers(device, U8, &[vec![0; COLUMNS - 1], vec![last]].concat());
        let spread = |array: Array, shape| {
            run(Op::Broadcast(sizes(&[COLUMNS; 2])), &[&run(Op::Reshape(sizes(shape)), &[&array])])
        };
        let sum = run(Op::Binary(Binary::Add), &[&spread(ends(5), &[COLUMNS, 1]), &spread(ends(2), &[1, COLUMNS])]);
        let flat = run(Op::Reshape(sizes(&[COLUMNS * COLUMNS])), &[&sum]);
        let places = [COLUMNS - 1, 1 << 31, COLUMNS * COLUMNS - 2, COLUMNS * COLUMNS - 1].map(|place| place as i64);
        assert_eq!(
            run(Op::IndexSelect(0), &[&flat, &integers(device, I64, &places)]).to_vec::<u8>().unwrap(),
            [2, 0, 5, 7]
        );
        let largest = run(Op::ArgReduce(crate::ir::Extreme::Max, 0), &[&flat]);
        assert_eq!(largest.to_vec::<i64>().unwrap(), [places[3]]);
    }
}

#[test]
fn a_launch_may_need_more_cubes_than_one_axis_has() {
    // Each matrix takes a cube.
    agree(wide(), CLOSE, "a large batch", |device| {
        let [a, b] = [[1, 8, 1], [66_000, 1, 8]].map(|shape| random(device, &shape));
        let product = run(heavy(Product), &[&run(Op::Broadcast(sizes(&[66_000, 8, 1])), &[&a]), &b]);
        vec![run(
            Op::Slice(crate::ir::Span { axis: 0, start: Size::Const(65_999), step: -1000, len: Size::Const(66) }),
            &[&product],
        )]
    });
}

#[test]
fn operands_on_two_devices_are_an_error() {
    for device in actual() {
        let (here, there) = (random(Device::CPU, &[2]), random(device, &[2]));
        for operands in [[&here, &there], [&there, &here]] {
            assert_refused(try_run(Op::Binary(Binary::Add), &operands), ErrorKind::Device, "move one with `to`");
        }
    }
}

#[test]
fn a_device_that_is_not_there_is_an_error() {
    assert_refused("cuda:999".parse::<Device>(), ErrorKind::Device, "`cuda:999`");
    assert_refused("cuda:first".parse::<Device>(), ErrorKind::Device, "not the name of a device");
    for device in Device::all() {
        assert_eq!(device.to_string().parse::<Device>().unwrap(), device);
    }
}
