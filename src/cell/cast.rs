//! Gives a cell's parameters another type: all or none, and without holding two sets of weights.

use super::conversion::{convert, convert_lazily, is_quantizable};
use super::parameter::Kind;
use super::state::{self, Locked};
use super::{Parameter, ParameterTuple};
use crate::backend::release_memory;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ir::Type;
use crate::shape::guards::current_trace;
use crate::tensor::Tensor;

/// Back ends keep freed memory for later use, which old values of so many bytes are not worth.
const MAX_BYTES_UNRELEASED: usize = 4 << 20;

fn check_float(dtype: DType) -> Result<()> {
    ensure!(!dtype.is_quantized(), DType, "parameters cannot be cast to {dtype}; use `quantize`");
    ensure!(dtype.is_float(), DType, "parameters can be cast to f16, bf16, f32 or f64, not to {dtype}");
    Ok(())
}

pub(super) fn cast(parameters: &ParameterTuple, dtype: DType) -> Result<()> {
    check_float(dtype)?;
    convert_all(parameters, dtype, |_, ty| !ty.dtype.is_quantized()).map(drop)
}

pub(super) fn quantize(parameters: &ParameterTuple, dtype: DType) -> Result<ParameterTuple> {
    crate::ops::check_quantizable(dtype)?;
    convert_all(parameters, dtype, |parameter, ty| parameter.layout().is_none() && is_quantizable(ty, dtype))
}

pub(super) fn dequantize(parameters: &ParameterTuple, dtype: DType) -> Result<ParameterTuple> {
    check_float(dtype)?;
    convert_all(parameters, dtype, |_, ty| ty.dtype.is_quantized())
}

/// Converts the parameters of floats that are `wanted`, and gives them.
fn convert_all(
    parameters: &ParameterTuple,
    dtype: DType,
    wanted: impl Fn(&Parameter, &Type) -> bool,
) -> Result<ParameterTuple> {
    ensure!(
        current_trace().is_none() && !state::in_transaction(),
        Value,
        "a cell cannot be cast inside #[jit], control flow or a gradient call; cast it before the call"
    );
    let (mut chosen, mut values, mut pending) = (Vec::new(), Vec::new(), Vec::new());
    for ((name, parameter), old) in parameters.names().iter().zip(parameters).zip(state::read_together(parameters)) {
        let from = old.ty()?.into_owned();
        if !from.dtype.is_float() || !matches!(parameter.0.kind, Kind::Plain) || !wanted(parameter, &from) {
            continue;
        }
        chosen.push((name.clone(), parameter.clone()));
        values.push(if from.dtype == dtype {
            old
        } else if old.is_lazy() {
            convert_lazily(name, &old, dtype)?
        } else if dtype.is_quantized() || Type::new(dtype, &from.shape).bytes() > from.bytes() {
            // Memory may run out, so widening is done while the old values are still there. Blocks are small, and slow to make twice.
            Tensor::stored(convert(name, &old, dtype)?.array()?.row_major()?.into_owned())
        } else {
            // This trial finds whatever can fail. The conversion that counts comes later, and frees the old value.
            convert(name, &old, dtype)?;
            let new = convert_lazily(name, &old, dtype)?;
            pending.push((new.clone(), from.bytes()));
            new
        });
    }
    let chosen = ParameterTuple::unchecked(chosen);
    Locked::new(&chosen).replace(values);
    let mut unreleased = 0;
    for (new, old_bytes) in pending {
        new.check()?;
        unreleased += old_bytes;
        if unreleased >= MAX_BYTES_UNRELEASED {
            release_memory();
            unreleased = 0;
        }
    }
    if dtype.is_quantized() {
        release_memory();
    }
    Ok(chosen)
}
