//! A collective as a step of a plan.

use super::chain::Chain;
use super::kernel::{Address, Kernel, Operand};
use super::simd::Level;
use crate::backend::{Array, Device, world};
use crate::dtype::Number;
use crate::error::{Result, ensure};
use crate::ir::{self, Collective, Type};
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
        let array = match self.collective.exchange {
            // The operand, which is the result of the bucket's beginning, only puts the two in order.
            ir::Exchange::End(_) => Array::filled(Device::CPU, Number::Int(0), sent.clone())?,
            // The exchange may outlast this step, so it gets memory of its own.
            // SAFETY: the contract of `Kernel`; the chain gives `len` contiguous bytes.
            _ => unsafe {
                let (start, _memory) = self.dense.apply(inputs[0])?;
                let bytes = if len == 0 { &[] } else { std::slice::from_raw_parts(start.0, len) };
                Array::from_bytes(Device::CPU, sent.clone(), bytes)?
            },
        };
        let result = world::communicate(self.collective, &array)?;
        ensure!(result.ty() == wanted, Distributed, "a collective gave {} where {wanted} belongs", result.ty());
        if let ir::Exchange::Begin(_) = self.collective.exchange {
            return Ok(());
        }
        result.read(|bytes| {
            // SAFETY: the output has this type.
            unsafe { outputs[0].0.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
            Ok(())
        })
    }
}
