//! Gives parameters the tensors of a checkpoint: all at once or not at all, and without holding two sets of weights.
//!
//! A parameter must keep its old value until nothing can fail any more, and reading a file can fail for as long as another
//! program can write to it. So where the old values take much memory, the file is first copied to a private one on disk. The
//! parameters then get tensors that have yet to be read from that, which frees the old values before the new ones come.

use crate::cell::state::{self, Locked, Transaction, in_transaction};
use crate::cell::{Parameter, conversion};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::Type;
use crate::tensor::{Tensor, tape};
use std::collections::BTreeMap;
use std::sync::Arc;

/// Old values of fewer bytes are not worth a copy of the file.
const MIN_FREED: u64 = 4 << 20;
/// Nor is a file that is more than so many times as large.
const MAX_COPIED_PER_FREED: u64 = 8;

/// A parameter, and a tensor of its whole shape.
pub(super) struct Assignment<'a> {
    pub name: &'a str,
    pub parameter: Parameter,
    pub tensor: &'a Tensor,
    /// The type that the parameter is to have.
    pub dtype: DType,
}

impl Assignment<'_> {
    /// The bytes that the old value takes, if it could go before the new one is read.
    fn bytes_to_free(&self) -> Option<u64> {
        let old = self.parameter.value();
        let holds_memory = !old.is_lazy() && !tape::may_be_differentiated(&old);
        let is_unread = self.tensor.can_wait() && !self.tensor.files().is_empty();
        let ty = (holds_memory && is_unread && self.parameter.layout().is_none()).then(|| old.ty().ok())??;
        Some(ty.bytes() as u64)
    }

    pub fn assign_now(&self) -> Result<()> {
        // A split parameter reads only its own part.
        let tensor = if self.parameter.layout().is_some() { self.tensor.clone() } else { self.tensor.uncached()? };
        let old = self.parameter.value();
        if self.dtype.is_quantized() || self.dtype != old.dtype() {
            return state::write(
                &self.parameter,
                &conversion::convert(self.name, &tensor, self.dtype)?.to(old.device()),
            );
        }
        conversion::check_elements(self.name, &tensor, self.dtype)?;
        self.parameter.assign_whole(&tensor)
    }

    /// The parameter's next value, which has yet to be read.
    fn unread_value(&self) -> Result<Tensor> {
        let old = self.parameter.value();
        let (ty, shape, device) = (Type::new(self.dtype, &old.ty()?.shape), old.shape().to_vec(), old.device());
        conversion::check_elements(self.name, self.tensor, ty.dtype)?;
        Ok(Tensor::deferred(vec![self.tensor.clone()], ty.clone(), device, move |tensors| {
            let tensor = &tensors[0];
            if ty.dtype.is_quantized() {
                tensor.quantize(ty.dtype)
            } else {
                tensor.reshape(shape.clone()).cast(ty.dtype)
            }
            .to(device)
        }))
    }
}

/// Copies the files of these assignments if that is worth it, and tells whether it has.
fn snapshot_files(assignments: &[&Assignment]) -> bool {
    let freed: u64 = assignments.iter().filter_map(|assignment| assignment.bytes_to_free()).sum();
    let files = assignments.iter().flat_map(|assignment| assignment.tensor.files());
    let files = BTreeMap::from_iter(files.map(|file| (Arc::as_ptr(&file).addr(), file)));
    freed >= MIN_FREED
        && files.values().map(|file| file.size()).sum::<u64>() <= MAX_COPIED_PER_FREED * freed
        && files.values().all(|file| file.snapshot())
}

/// The `resets` become zeros.
pub(super) fn assign_all(assignments: &[Assignment], resets: &[Parameter]) -> Result<()> {
    let (later, now): (Vec<_>, Vec<_>) =
        assignments.iter().partition(|assignment| assignment.bytes_to_free().is_some());
    let is_deferred = !in_transaction() && snapshot_files(&later);
    let transaction = Transaction::open();
    resets.iter().try_for_each(|state| state.assign(&state.value().uniform_like(0.0)))?;
    if !is_deferred {
        assignments.iter().try_for_each(Assignment::assign_now)?;
        return transaction.commit();
    }
    let unread = later.iter().map(|assignment| assignment.unread_value()).collect::<Result<Vec<_>>>()?;
    now.into_iter().try_for_each(Assignment::assign_now)?;
    let (mut parameters, values): (Vec<_>, Vec<_>) = transaction.into_writes().into_iter().unzip();
    values.iter().try_for_each(Tensor::check)?;
    parameters.extend(later.iter().map(|assignment| assignment.parameter.clone()));
    Locked::new(&parameters).replace(values.into_iter().chain(unread.iter().cloned()));
    unread.iter().try_for_each(Tensor::check)
}
