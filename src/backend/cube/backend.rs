//! A CubeCL runtime as a back end.

use super::executable::Executable;
use super::runtime::{Buffer, Runtime};
use super::{eager, kernels};
use crate::backend::array::{Contents, Memory};
use crate::backend::contract::{self, Backend};
use crate::backend::{Array, Arrays, Device};
use crate::compiler::Plan;
use crate::dtype::DType;
use crate::error::{Error, Result, ensure, warn};
use crate::ir::{Heavy, Op, Reduction, Type, Types, Unary};
use crate::shape::AxisList;
use std::sync::Arc;

pub(in crate::backend) fn open(kind: &str, index: usize) -> Option<Result<Device>> {
    let is_built = match kind {
        "cuda" => cfg!(feature = "cuda"),
        "wgpu" => cfg!(feature = "wgpu"),
        _ => kind == "cubecl-cpu" && cfg!(feature = "cubecl-cpu"),
    };
    let is_sound = |device: &Device| {
        let outcome = try_out(*device).inspect_err(|error| warn(&format!("`wgpu` compiles to WGSL instead: {error}")));
        outcome.is_ok()
    };
    let native = || (kind == "wgpu").then(Runtime::open_native)?.map(Runtime::device).filter(is_sound);
    is_built.then(|| native().map_or_else(|| Ok(Runtime::open(kind, index)?.device()), Ok))
}

/// Compares a few kernels with the host's: one with an infinity, one through shared memory, and one of a narrow type.
fn try_out(device: Device) -> Result<()> {
    let numbers = Vec::from_iter((0..4096).map(|at| if at == 5 { f32::NEG_INFINITY } else { (at % 6) as f32 }));
    let compute = |device: Device| {
        let x =
            Array::from_bytes(device, Type::new(DType::F32, &[numbers.len().into()]), bytemuck::cast_slice(&numbers))?;
        let steps = [Op::Unary(Unary::Exp), Op::Cast(DType::U8), Op::Cast(DType::F32)];
        let sum = Op::Reduce(Reduction::Sum, [0][..].into(), DType::F32);
        steps
            .iter()
            .chain([&sum])
            .try_fold(x, |x, op| Ok::<_, Error>(device.apply(op, &[&x])?.swap_remove(0)))?
            .to_vec::<f32>()
    };
    let (found, expected) = (compute(device)?, compute(Device::CPU)?);
    ensure!(found == expected, Device, "its own compiler's kernels gave {found:?}, and not {expected:?}");
    Ok(())
}

impl Backend for Runtime {
    fn name(&self) -> &str {
        &self.name
    }

    #[cfg(feature = "compile-cache")]
    fn describe(&self) -> String {
        format!("{:?}", self.capabilities)
    }

    fn upload(&'static self, dtype: DType, bytes: &[u8]) -> Result<Contents> {
        Buffer::holding(self, dtype, bytes).map(Buffer::into_contents)
    }

    fn download(&self, array: &Array) -> Result<Array> {
        Buffer::of(array).download(array)
    }

    fn spare_rows(&self, rows: i64, _: bool) -> i64 {
        rows / 2
    }

    fn reserve(&'static self, dtype: DType, len: usize, _: bool) -> Result<Contents> {
        let handle = self.queue().allocate(self.capabilities.bytes(dtype, len)?)?;
        Ok(Buffer { runtime: self, handle, fault: None }.into_contents())
    }

    unsafe fn write_after(&self, old: &Array, new: &Array) -> Result<Arc<Memory>> {
        // SAFETY: the caller's promise.
        unsafe { eager::write_after(old, new) }
    }

    fn wait(&self, array: &Array) -> Result<()> {
        Buffer::of(array).wait()
    }

    fn check_fault(&self, array: &Array) -> Result<()> {
        Buffer::of(array).check_fault()
    }

    fn release_memory(&'static self) {
        self.queue().release();
    }

    fn has_kernel(&self, heavy: &Heavy, types: &[DType]) -> bool {
        kernels::has_kernel(&self.capabilities, heavy, types)
    }

    fn fuses_convolutions(&self) -> bool {
        false
    }

    fn image_order(&self, _: &[usize], weights: &[usize], groups: usize) -> AxisList {
        if kernels::wants_channels_last(&self.capabilities, weights, groups) { [0, 2, 3, 1] } else { [0, 1, 2, 3] }
            .into()
    }

    /// One binding is kept for the record of faults.
    fn max_region_buffers(&self) -> Option<usize> {
        Some(self.capabilities.max_bindings.saturating_sub(1))
    }

    unsafe fn run(&'static self, op: &Op, operands: &[&Array], types: Types) -> Result<Arrays> {
        // SAFETY: the caller's promise.
        unsafe { eager::run(self, op, operands, types) }
    }

    fn bind(&'static self, plan: &Arc<Plan>, symbols: &[i64]) -> Result<Box<dyn contract::Executable>> {
        Ok(Box::new(Executable::bind(self, plan, symbols)?))
    }

    #[cfg(feature = "cuda")]
    fn sum_across(&self, arrays: &[&Array]) -> Result<Option<Vec<Array>>> {
        super::nccl::sum(arrays)
    }
}
