//! The one way in which tensors come from other tensors, and the frame around each public operation.

use super::tape::{self, Rule};
use super::{Tensor, Tensors, heavy, trace, watch};
use crate::backend::{Array, Device};
use crate::error::{Error, Operation, Origin, Result, ensure};
use crate::ir::{Op, Type};
use crate::shape::guards::current_trace;
use smallvec::SmallVec;

/// Whether no trace and no watcher needs to record this thread's operations.
#[inline]
pub(crate) fn is_unobserved() -> bool {
    current_trace().is_none() && !watch::is_on()
}

/// Applies a primitive with one result to at least one operand.
pub(crate) fn apply(op: Op, operands: &[&Tensor]) -> Result<Tensor> {
    // A view needs no kernel, so what the general way does around one would be most of its cost.
    if let [x] = operands
        && op.is_view()
        && is_unobserved()
        && x.is_unmarked()
        && !x.is_quantized()
    {
        let array = x.array()?;
        return array.view(&op, op.infer(&[array.ty()])?.swap_remove(0)).map(Tensor::stored);
    }
    Ok(apply_all(op, operands, operands[0].device())?.swap_remove(0))
}

/// Applies a primitive that has no operands.
pub(crate) fn make(op: Op, device: Device) -> Result<Tensor> {
    Ok(apply_all(op, &[], device)?.swap_remove(0))
}

pub(crate) fn apply_all(mut op: Op, operands: &[&Tensor], device: Device) -> Result<Tensors> {
    first_error(operands)?;
    for other in operands.iter().map(|operand| operand.device()) {
        ensure!(other == device, Device, "the operands are on {device} and on {other}; move one with `to`");
    }
    if operands.iter().enumerate().any(|(position, operand)| operand.is_quantized() && !op.takes_quantized(position)) {
        return super::quantized::apply_converted(op, operands);
    }
    // An operation that keeps its operand's type gives `f32` for a quantised one.
    if let Op::Cast(dtype) | Op::Fill(_, Type { dtype, .. }) | Op::Reduce(.., dtype) = &mut op {
        *dtype = dtype.dequantized();
    }
    let is_traced = current_trace().is_some();
    if let (Op::Slice(span), true) = (&mut op, is_traced) {
        trace::generalise(span, operands[0])?;
    }
    let mut results = match &op {
        Op::Heavy(heavy) => heavy::compute(&op, heavy, operands, device)?,
        op if is_traced => trace::record(op, operands, device)?,
        op => run(op, operands, device)?,
    };
    if is_traced && watch::is_on() {
        watch::record(&op, operands, &results)?;
    }
    if let Some(group) = operands.iter().find_map(|operand| operand.split_among()) {
        let split = |result: usize| match op {
            // Whoever has recorded a body knows better than its operands tell.
            Op::Collective(_) | Op::Cond(_) | Op::Loop(_) => None,
            Op::Custom(..) | Op::Observe(_) | Op::StopGradient => operands[result].split_among(),
            _ => Some(group),
        };
        results = results.into_iter().enumerate().map(|(index, result)| result.marked_split(split(index))).collect();
    }
    if op != Op::StopGradient || operands.len() > 1 {
        tape::record(|| Rule::Primitive(op), operands, &results)?;
    }
    Ok(results)
}

/// Runs a primitive now, unseen by the tapes.
#[inline]
pub(super) fn run(op: &Op, operands: &[&Tensor], device: Device) -> Result<Tensors> {
    let mut arrays = SmallVec::<[&Array; 4]>::new();
    for operand in operands {
        arrays.push(operand.array()?);
    }
    let results = device.apply(op, &arrays)?;
    if watch::is_on() {
        watch::show(op, &arrays, &results)?;
    }
    Ok(results.into_iter().map(Tensor::stored).collect())
}

#[inline]
fn first_error(operands: &[&Tensor]) -> Result<()> {
    operands.iter().find_map(|operand| operand.error()).cloned().map_or(Ok(()), Err)
}

/// Runs the body of a public operation. An error gets its name, its operands and the user's line, and becomes a
/// failed tensor.
#[track_caller]
#[inline]
pub(crate) fn operation(name: &'static str, operands: &[&Tensor], body: impl FnOnce() -> Result<Tensor>) -> Tensor {
    operation_with(name, operands, || body().and_then(|result| first_error(&[&result]).map(|()| result))).into()
}

/// As [`operation`], for any result.
#[track_caller]
#[inline]
pub(crate) fn operation_with<T>(
    name: &'static str,
    operands: &[&Tensor],
    body: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let operation = Operation::enter(name);
    first_error(operands)?;
    body().map_err(|error| if operation.is_outermost() { blame(error, operands) } else { error })
}

#[cold]
fn blame(error: Error, operands: &[&Tensor]) -> Error {
    let types = operands.iter().filter_map(|operand| Some(operand.ty().ok()?.to_string()));
    error.at(|| (Origin::current(), types.take(8).collect::<Vec<_>>().join(", ")))
}
