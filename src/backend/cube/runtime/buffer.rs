//! The memory behind an array on a device, and the way there and back.

use super::{Fault, Runtime};
use crate::backend::array::Contents;
use crate::backend::{Array, Device};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ir::{Op, Type};
use cubecl::server::Handle;
use std::sync::Arc;

pub struct Buffer {
    pub runtime: &'static Runtime,
    pub handle: Handle,
    /// Set if a kernel on the way to these elements could fail.
    pub fault: Option<Arc<Fault>>,
}

pub(super) fn on_host(dtype: DType, bytes: &[u8]) -> Result<Array> {
    Array::from_bytes(Device::CPU, Type::new(dtype, &[(bytes.len() / dtype.size()).into()]), bytes)
}

pub(super) fn cast(array: &Array, dtype: DType) -> Result<Array> {
    Ok(Device::CPU.apply(&Op::Cast(dtype), &[array])?.remove(0))
}

/// Shows `writer` the size of a buffer for some elements, and those as the device stores them.
pub fn encode<R>(
    runtime: &Runtime,
    dtype: DType,
    bytes: &[u8],
    writer: impl FnOnce(u64, &[u8]) -> Result<R>,
) -> Result<R> {
    let stored = runtime.capabilities.stored(dtype)?;
    let size = runtime.capabilities.bytes(dtype, bytes.len() / dtype.size())?;
    if stored.size() == dtype.size() || dtype.is_quantized() {
        return writer(size, bytes);
    }
    let converted = cast(&on_host(dtype, bytes)?, stored)?;
    ensure!(
        stored.size() > dtype.size() || cast(&converted, dtype)?.bytes() == bytes,
        DType,
        "`{}` has only 32 bits for an i64, and an element needs more; use `cpu`",
        runtime.name
    );
    writer(size, converted.bytes())
}

impl Buffer {
    pub fn holding(runtime: &'static Runtime, dtype: DType, bytes: &[u8]) -> Result<Self> {
        let handle = encode(runtime, dtype, bytes, |size, stored| runtime.queue().upload(size, stored))?;
        Ok(Self { runtime, handle, fault: None })
    }

    /// That of an array which may be on any device.
    pub fn find(array: &Array) -> Option<&Self> {
        if let Contents::Device(_, buffer) = &array.storage.contents { buffer.downcast_ref() } else { None }
    }

    pub fn of(array: &Array) -> &Self {
        Self::find(array).expect("operands are checked to be on their operation's device")
    }

    pub fn into_contents(self) -> Contents {
        Contents::Device(self.runtime.device(), Box::new(self))
    }

    /// The elements of `array`, which is a row-major view of this buffer, as a vector on the host.
    pub fn download(&self, array: &Array) -> Result<Array> {
        let (dtype, stored, count) = match array.ty.dtype {
            dtype if dtype.is_quantized() => (DType::U8, DType::U8, array.ty.bytes()),
            dtype => (dtype, self.runtime.capabilities.stored(dtype)?, array.len()),
        };
        let first = if count == 0 { 0 } else { array.layout.offset.constant().unwrap_or(0) as usize };
        let (start, len) = (first * stored.size(), count * stored.size());
        // Devices copy whole words.
        let (before, end) = (start / 16 * 16, (start + len).max(1).next_multiple_of(16));
        let part = self.handle.clone().offset_start(before as u64).offset_end(self.handle.size_in_used() - end as u64);
        let pending = self.fault.as_ref().filter(|fault| fault.is_pending());
        let handles = std::iter::once(part).chain(pending.map(|fault| fault.record.clone())).collect();
        let contents = self.runtime.download(handles)?;
        pending.map_or(Ok(()), |fault| fault.judge(&contents[1]))?;
        let bytes = &contents[0][start - before..][..len];
        if stored.size() == dtype.size() { on_host(dtype, bytes) } else { cast(&on_host(stored, bytes)?, dtype) }
    }

    pub fn wait(&self) -> Result<()> {
        self.runtime.finish(&self.handle)?;
        self.check_fault()
    }

    pub fn check_fault(&self) -> Result<()> {
        self.fault.as_ref().map_or(Ok(()), |fault| fault.wait(self.runtime))
    }
}
