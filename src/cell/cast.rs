//! Gives a cell's parameters another type: all or none, and without holding two sets of weights.

use super::conversion::{convert, convert_lazily};
use super::parameter::Kind;
use super::state::{self, Locked};
use super::{Parameter, ParameterTuple};
use crate::backend::release_memory;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::shape::guards::current_trace;
use crate::tensor::Tensor;

/// Back ends keep freed memory for later use, which old values of so many bytes are not worth.
const MAX_BYTES_UNRELEASED: usize = 4 << 20;

pub(super) fn cast(parameters: &ParameterTuple, dtype: DType) -> Result<()> {
    ensure!(dtype.is_float(), DType, "parameters can be cast to f16, bf16, f32 or f64, not to {dtype}");
    ensure!(
        current_trace().is_none() && !state::in_transaction(),
        Value,
        "a cell cannot be cast inside #[jit], control flow or a gradient call; cast it before the call"
    );
    let (mut chosen, mut values, mut pending) = (Vec::<Parameter>::new(), Vec::new(), Vec::new());
    for ((name, parameter), old) in parameters.names().iter().zip(parameters).zip(state::read_together(parameters)) {
        let from = old.ty()?.dtype;
        if !from.is_float() || from == dtype || !matches!(parameter.0.kind, Kind::Plain) {
            continue;
        }
        chosen.push(parameter.clone());
        values.push(if old.is_lazy() {
            convert_lazily(name, &old, dtype)?
        } else if dtype.size() > from.size() {
            // Memory may run out, so this is done while the old values are still there.
            Tensor::stored(convert(name, &old, dtype)?.array()?.row_major()?.into_owned())
        } else {
            // This trial finds whatever can fail. The conversion that counts comes later, and frees the old value.
            convert(name, &old, dtype)?;
            let new = convert_lazily(name, &old, dtype)?;
            pending.push((new.clone(), old.numel().get() * from.size()));
            new
        });
    }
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
    Ok(())
}
