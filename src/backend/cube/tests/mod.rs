//! Every kernel against the native CPU, on the device that `SPORECAST_DEVICE` names, or else on all that are there.
//! Each is also tried under the capabilities of other hardware, to reach the kernels that it would not choose itself.

#[cfg(feature = "compile-cache")]
pub(super) mod cache;
mod candidates;
mod contests;
mod elements;
mod graphs;
mod layers;
mod limits;
#[cfg(all(feature = "cuda", feature = "mpi"))]
mod ranks;
mod shapes;

use super::capabilities::{Capabilities, Units};
use super::runtime::Runtime;
use crate::backend::{Array, Arrays, Device};
use crate::dtype::{Convert, DType, Number, with_element};
use crate::error::Result;
use crate::ir::{Epilogue, Heavy, Op, Type};
use crate::ops::heavy::*;
use crate::shape::{Size, Sizes};
use crate::tensor::heavy::Definition;
use std::any::Any;
use std::sync::LazyLock;

fn runtime_of(device: Device) -> Option<&'static Runtime> {
    (device.backend() as &dyn Any).downcast_ref()
}

/// With `f32` results.
fn heavy(definition: impl Definition) -> Op {
    finished(definition, Epilogue::NONE)
}

fn finished(definition: impl Definition, epilogue: Epilogue) -> Op {
    Op::Heavy(Heavy { epilogue, ..Heavy::new(definition.into(), DType::F32) })
}

fn runtimes() -> Vec<&'static Runtime> {
    let chosen = Device::default_device().unwrap();
    let devices = if chosen == Device::CPU { Device::all() } else { vec![chosen] };
    let found: Vec<_> = devices.into_iter().filter_map(runtime_of).collect();
    assert!(!found.is_empty(), "this machine has none of the devices that the build's features add");
    found
}

/// A device of its own on the same hardware, with other capabilities.
fn variant(runtime: &'static Runtime, name: &str, change: impl FnOnce(&mut Capabilities)) -> Device {
    let mut capabilities = runtime.capabilities.clone();
    change(&mut capabilities);
    let client = runtime.queue().client.clone();
    Runtime::new(format!("{} ({name})", runtime.name), capabilities, client).device()
}

/// With the least that WebGPU promises.
fn least() -> &'static [Device] {
    static DEVICES: LazyLock<Vec<Device>> = LazyLock::new(|| {
        let least = |capabilities: &mut Capabilities| {
            (capabilities.types, capabilities.wide_from) = (vec![DType::F32, DType::I32, DType::U32], None);
            (capabilities.max_bindings, capabilities.max_bytes, capabilities.plane, capabilities.has_quick_barriers) =
                (7, 1 << 22, None, true);
        };
        runtimes().into_iter().map(|runtime| variant(runtime, "least", least)).collect()
    });
    &DEVICES
}

/// As wide as a GPU, with planes if the driver has them.
fn wide() -> &'static [Device] {
    static DEVICES: LazyLock<Vec<Device>> = LazyLock::new(|| {
        let wide = |runtime: &'static Runtime| {
            let hardware = runtime.queue().client.properties().hardware.clone();
            variant(runtime, "wide", |capabilities| {
                (capabilities.parallelism, capabilities.has_quick_barriers) = (1 << 12, true);
                if matches!(capabilities.units, Units::Cubes(_)) && hardware.plane_size_min == hardware.plane_size_max {
                    capabilities.plane = Some(hardware.plane_size_min);
                }
            })
        };
        runtimes().into_iter().map(wide).collect()
    });
    &DEVICES
}

/// Those that can count in 64 bits, doing so at any size.
fn with_wide_indices() -> &'static [Device] {
    static DEVICES: LazyLock<Vec<Device>> = LazyLock::new(|| {
        let able = runtimes().into_iter().filter(|runtime| runtime.capabilities.wide_from.is_some());
        able.map(|runtime| variant(runtime, "wide indices", |capabilities| capabilities.wide_from = Some(0))).collect()
    });
    &DEVICES
}

fn actual() -> Vec<Device> {
    runtimes().into_iter().map(Runtime::device).collect()
}

fn every() -> Vec<Device> {
    [&actual(), least(), wide(), with_wide_indices()].concat()
}

/// Whether the device has the whole range of a type.
fn has(device: Device, dtype: DType) -> bool {
    dtype.size() < 8 || runtime_of(device).is_none_or(|runtime| runtime.capabilities.has(dtype))
}

fn sizes(shape: &[usize]) -> Sizes {
    shape.iter().map(|&size| Size::from(size)).collect()
}

fn array(device: Device, dtype: DType, shape: &[usize], numbers: impl Iterator<Item = Number>) -> Array {
    let bytes =
        with_element!(dtype, T => bytemuck::cast_slice(&numbers.map(T::from_number).collect::<Vec<_>>()).to_vec());
    Array::from_bytes(device, Type::new(dtype, &sizes(shape)), &bytes).unwrap()
}

fn floats(device: Device, dtype: DType, values: &[f64]) -> Array {
    array(device, dtype, &[values.len()], values.iter().map(|&value| Number::Float(value)))
}

fn integers(device: Device, dtype: DType, values: &[i64]) -> Array {
    array(device, dtype, &[values.len()], values.iter().map(|&value| Number::Int(value.into())))
}

/// Numbers in `0..1` that depend on `seed` alone.
fn draws(seed: usize) -> impl Iterator<Item = f64> {
    let next =
        |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407));
    std::iter::successors(Some(seed as u64), next).skip(2).map(|state| (state >> 11) as f64 / (1u64 << 53) as f64)
}

/// Elements between `-reach` and `reach`, the same for the same shape.
fn sample(device: Device, dtype: DType, shape: &[usize], reach: f64) -> Array {
    let seed = shape.iter().fold(1, |seed, size| seed * 31 + size);
    let numbers = draws(seed).map(|draw| Number::Float((2.0 * draw - 1.0) * reach).cast(dtype));
    array(device, dtype, shape, numbers.take(shape.iter().product()))
}

fn random(device: Device, shape: &[usize]) -> Array {
    sample(device, DType::F32, shape, 1.0)
}

fn try_run(op: Op, operands: &[&Array]) -> Result<Arrays> {
    operands[0].device().apply(&op, operands)
}

fn run(op: Op, operands: &[&Array]) -> Array {
    try_run(op, operands).unwrap().remove(0)
}

fn permuted(array: &Array, axes: &[usize]) -> Array {
    run(Op::Permute(axes.into()), &[array])
}

fn numbers(array: &Array) -> Vec<Number> {
    with_element!(array.ty().dtype, T => array.to_vec::<T>().unwrap().into_iter().map(T::to_number).collect())
}

/// Floats may differ by `relative` times their size, plus `absolute`.
#[track_caller]
fn assert_close(found: &Array, expected: &Array, [relative, absolute]: [f64; 2], what: &str) {
    assert_eq!(found.ty(), expected.ty(), "{what}");
    for (index, (number, wanted)) in numbers(found).into_iter().zip(numbers(expected)).enumerate() {
        let is_close = match (number, wanted) {
            (Number::Float(a), Number::Float(b)) if b.is_finite() => (a - b).abs() <= relative * b.abs() + absolute,
            (Number::Float(a), Number::Float(b)) => a == b || a.is_nan() && b.is_nan(),
            _ => number == wanted,
        };
        assert!(is_close, "{what} on {}: element {index} of {} is {number}, not {wanted}", found.device(), found.ty());
    }
}

/// Compares what `compute` gives on each of the devices with what it gives on the CPU.
#[track_caller]
fn agree(devices: &[Device], tolerance: [f64; 2], what: impl std::fmt::Debug, compute: impl Fn(Device) -> Vec<Array>) {
    let expected = compute(Device::CPU);
    for &device in devices {
        for (index, (found, expected)) in compute(device).iter().zip(&expected).enumerate() {
            assert_eq!(found.device(), device);
            assert_close(found, expected, tolerance, &format!("result {index} of {what:?}"));
        }
    }
}

const EXACT: [f64; 2] = [0.0, 0.0];
const CLOSE: [f64; 2] = [1e-4, 1e-4];
