//! ONNX's sequences and optionals. They exist only while a graph is traced, so it holds for the lengths that they had then.

use super::call::{Call, Value, operators};
use super::known::Known;
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::ops;
use crate::shape::Dim;
use crate::tensor::Tensor;

pub(super) fn sequence<'a>(call: &'a Call, at: usize) -> Result<&'a [Tensor]> {
    let Some(Value::Sequence(tensors)) = call.value(at) else {
        return Err(error!(Format, "its input {at} must be a sequence"));
    };
    Ok(tensors)
}

/// The position that an operand names among so many, and otherwise the last. A negative one counts from the sequence's end.
fn place(call: &Call, at: usize, places: usize) -> Result<usize> {
    let len = sequence(call, 0)?.len();
    let given = if call.value(at).is_some() { call.dim(at, "position")? } else { Dim::from(places) - 1 };
    let place = if given < 0 { given + len } else { given };
    ensure!(place >= 0 && place < places, Index, "there is no position {given} in a sequence of {len}");
    place.try_get()
}

/// Takes a tensor out, or puts one in.
fn changed(call: &Call, added: Option<Tensor>) -> Result<Value> {
    let mut tensors = sequence(call, 0)?.to_vec();
    match added {
        Some(tensor) => tensors.insert(place(call, 2, tensors.len() + 1)?, tensor),
        None => drop(tensors.remove(place(call, 1, tensors.len())?)),
    }
    Ok(Value::Sequence(tensors))
}

fn split(call: &Call) -> Result<Vec<Tensor>> {
    let x = call.x(0)?;
    let axis = call.axis(0, x.rank())?;
    let each = match call.optional(1)? {
        Some(sizes) if sizes.rank() > 0 => return Ok(x.split(axis, call.needed_dims(1, "split")?)),
        Some(_) => call.dim(1, "split")?,
        None if call.int("keepdims", 1) == 0 => return Ok(x.unbind(axis)),
        None => 1.into(),
    };
    ensure!(each > 0, Value, "its parts must have at least one element, not {each}");
    let count = ((x.dim(axis) + each - 1) / each).try_get()?;
    Ok(x.split(axis, Vec::from_iter((0..count).map(|part| each.min(x.dim(axis) - each * part)))))
}

fn scalar(dtype: DType, number: usize) -> Value {
    Value::Known(Known { dtype, shape: Vec::new(), items: vec![number.into()] })
}

fn element(call: &Call) -> Option<Value> {
    call.value(0).filter(|value| !matches!(value, Value::Absent)).cloned()
}

operators! {
    |c| one {
        "ConcatFromSequence" => (if c.flag("new_axis") { ops::stack } else { ops::concat })(sequence(c, 0)?, c.int("axis", 0)),
        "SequenceAt" => sequence(c, 0)?[place(c, 1, sequence(c, 0)?.len())?].clone(),
    }
    many {
        "Optional" => [element(c).unwrap_or(Value::Absent)],
        "OptionalGetElement" => [element(c).ok_or_else(|| error!(Value, "the optional is empty"))?],
        "OptionalHasElement" => [scalar(DType::Bool, element(c).is_some().into())],
        "SequenceConstruct" | "SequenceEmpty" => [Value::Sequence(if c.operands.is_empty() { Vec::new() } else { c.all()? })],
                "SequenceErase" => [changed(c, None)?],
        "SequenceInsert" => [changed(c, Some(c.x(1)?))?],
        "SequenceLength" => [scalar(DType::I64, sequence(c, 0)?.len())],
        "SplitToSequence" => [Value::Sequence(split(c)?)],
    }
}
