//! A collective as a step of a plan.

use super::chain::Chain;
use super::kernel::{Address, Kernel, Operand};
use super::simd::Level;
use crate::backend::{Array, Device, world};
use crate::error::{Result, ensure};
use crate::ir::{Collective, Type};
use crate::shape::Size;

struct Exchange {
    collective: Collective,
    dense: Chain,
    /// Those of the operand and of the result, which is row-major.
    types: [Type; 2],
}

pub(super) fn prepare(level: Level, collective: Collective, input: Operand, output: Operand) -> impl Kernel + use<> {
    let ty = |operand: Operand| Type {
        dtype: operand.dtype,
        shape: operand.shape.iter().copied().map(Size::from).collect(),
    };
    Exchange { collective, dense: Chain::dense(level, input, input.dtype), types: [input, output].map(ty) }
}

impl Kernel for Exchange {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        let [sent, wanted] = &self.types;
        let len = sent.len().constant().unwrap_or(0) as usize * sent.dtype.size();
        // The exchange may outlast this step, so it gets memory of its own.
        // SAFETY: the contract of `Kernel`; the chain gives `len` contiguous bytes.
        let own = unsafe {
            let (start, _memory) = self.dense.apply(inputs[0])?;
            Array::from_bytes(
                Device::CPU,
                sent.clone(),
                if len == 0 { &[] } else { std::slice::from_raw_parts(start.0, len) },
            )?
        };
        let result = world::communicate(self.collective, &own)?;
        ensure!(result.ty() == wanted, Distributed, "a collective gave {} where {wanted} belongs", result.ty());
        result.read(|bytes| {
            // SAFETY: the output has this type.
            unsafe { outputs[0].0.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
            Ok(())
        })
    }
}
