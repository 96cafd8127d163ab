//! Conditions on elements, which compiled code checks on every call.

use crate::dtype::DType;
use crate::error::{Origin, Result, ensure};
use crate::shape::guards::current_trace;
use crate::tensor::Tensor;

/// Fails unless every `bool` is true. In a graph the check is an index that is out of range otherwise, under an
/// operation that has the rule for its name.
pub(crate) fn require(holds: &Tensor, rule: &'static str) -> Result<()> {
    let is_broken = holds.logical_not().any_all();
    if current_trace().is_none() {
        ensure!(!is_broken.item::<bool>()?, Value, "{rule}");
        return Ok(());
    }
    let origin = Origin { operation: rule, ..Origin::current() };
    origin.resume(|| is_broken.unsqueeze(0).index_select(0, &is_broken.cast(DType::I64)).keep())
}
