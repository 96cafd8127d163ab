//! ONNX's branches, loops and functions. Branches and loops become the library's own, which go step by step where they must.

use super::call::{Call, Value, operators, position};
use super::known::Known;
use crate::backend::Device;
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::io::onnx::body::{Body, Scope};
use crate::ops;
use crate::shape::Dim;
use crate::tensor::Tensor;
use crate::transform::{cond, scan, while_loop};

/// Values in a form that control flow can carry: a tensor, a sequence, or neither for an empty optional.
type Carried = Vec<(Option<Tensor>, Option<Vec<Tensor>>)>;

fn carried<'a>(values: impl IntoIterator<Item = &'a Value>, device: Device) -> Result<Carried> {
    let one = |value: &Value| match value {
        Value::Sequence(tensors) => Ok((None, Some(tensors.clone()))),
        Value::Absent => Ok((None, None)),
        other => Ok((Some(other.tensor(device)?), None)),
    };
    values.into_iter().map(one).collect()
}

fn values(carried: Carried) -> Vec<Value> {
    let one = |(tensor, sequence): (Option<_>, Option<_>)| tensor.map(Value::Tensor).or(sequence.map(Value::Sequence));
    carried.into_iter().map(|pair| one(pair).unwrap_or(Value::Absent)).collect()
}

fn tensors(values: &[Value], device: Device) -> Result<Vec<Tensor>> {
    values.iter().map(|value| value.tensor(device)).collect()
}

/// Runs a body that must get all its inputs.
fn run(call: &Call, body: &Body, inputs: impl IntoIterator<Item = Value>) -> Result<Vec<Value>> {
    let inputs = Vec::from_iter(inputs.into_iter().map(Some));
    ensure!(
        inputs.len() == body.inputs.len(),
        Format,
        "its graph takes {} inputs, not {}",
        body.inputs.len(),
        inputs.len()
    );
    body.run(call.scope, inputs)
}

pub(in crate::io::onnx) fn call_function(call: &Call) -> Result<Vec<Value>> {
    let operands = call.operands.iter().map(|operand| operand.cloned()).collect();
    call.body("body")?.run(&Scope::new(call.scope.parameters, call.device), operands)
}

/// A condition that follows from constants and shapes.
fn known_truth(value: &Value) -> Option<bool> {
    if let Value::Known(Known { items, .. }) = value
        && let [item] = items[..]
    {
        Some(item != 0)
    } else {
        None
    }
}

fn branch(call: &Call) -> Result<Vec<Value>> {
    let branch = |taken| run(call, call.body(if taken { "then_branch" } else { "else_branch" })?, []);
    if let Some(taken) = call.value(0).and_then(known_truth) {
        return branch(taken);
    }
    let branch = |taken| carried(&branch(taken)?, call.device);
    cond(&call.x(0)?, || branch(true), || branch(false)).map(values)
}

/// Whether a loop's body hands on the condition that the loop began with.
fn keeps_condition(call: &Call, body: &Body) -> bool {
    let copies = body.nodes.iter().rev().filter(|node| node.op_type == "Identity");
    let source = copies
        .fold(body.outputs.first(), |name, node| if node.outputs.first() == name { node.inputs.first() } else { name });
    source == body.inputs.get(1) || source == call.node.inputs.get(1)
}

fn repeat(call: &Call) -> Result<Vec<Value>> {
    let (body, device) = (call.body("body")?, call.device);
    let first = carried(call.operands.iter().skip(2).flatten().copied(), device)?;
    let (count, truth) =
        (first.len(), Value::Known(Known { dtype: DType::Bool, shape: Vec::new(), items: vec![1.into()] }));
    ensure!(body.outputs.len() > count, Format, "its graph gives too few outputs for the {count} that it carries");
    let step = |number: Value, state: Carried| {
        let results = run(call, body, [number, truth.clone()].into_iter().chain(values(state)))?;
        Ok((results[0].clone(), carried(&results[1..=count], device)?, tensors(&results[count + 1..], device)?))
    };
    let finish = |(state, stacks): (Carried, Vec<Tensor>)| {
        values(state).into_iter().chain(stacks.into_iter().map(Value::from)).collect()
    };
    let starts = call.value(1).unwrap_or(&truth).tensor(device)?.reshape(());
    let counted = |trips: Dim| {
        let step = |state, number: Tensor| step(number.into(), state).map(|(_, state, rows)| (state, rows));
        scan(first.clone(), &starts.counting(trips), step).map(finish)
    };
    ensure!(
        call.value(0).or(call.value(1)).is_some(),
        Format,
        "it has neither a count nor a condition, so it never ends"
    );
    match (call.value(0), call.value(1).map_or(Some(true), known_truth)) {
        (Some(_), _) if call.value(1).is_some() && !keeps_condition(call, body) => {}
        (Some(Value::Known(_)), Some(starts)) => return counted(call.dim(0, "M")?.max(0) * i32::from(starts)),
        (Some(_), _) => return counted((call.x(0)?.maximum(0) * &starts).to_dim()),
        (None, _) => {}
    }
    // Exporters write the largest integer for no limit, which not every device holds.
    let is_endless =
        |limit: &&Value| matches!(limit, Value::Known(known) if known.items.iter().all(|&item| item == i64::MAX));
    let limit = call.value(0).filter(|limit| !is_endless(limit)).map(|limit| limit.tensor(device)).transpose()?;
    let goes_on = |(number, holds, _): &(Tensor, Tensor, Carried)| {
        limit.iter().fold(holds.clone(), |holds, limit| holds & number.lt(limit))
    };
    let advance = |(number, _, state): (Tensor, Tensor, Carried)| {
        let (holds, state, rows) = step(number.clone().into(), state)?;
        Result::<_>::Ok(((number + 1, holds.tensor(device)?.reshape(()), state), rows))
    };
    let mut state = (starts.counting(1).reshape(()), starts.clone(), first.clone());
    if body.outputs.len() == count + 1 {
        return while_loop(state, goes_on, |state| Ok(advance(state)?.0)).map(|(_, _, state)| values(state));
    }
    let mut steps = Vec::new();
    while goes_on(&state).item()? {
        let rows;
        (state, rows) = advance(state)?;
        steps.push(rows);
    }
    let Some(stacks) = steps.first().map(Vec::len) else { return counted(0.into()) };
    Ok(finish((
        state.2,
        (0..stacks).map(|at| ops::stack(&Vec::from_iter(steps.iter().map(|rows| &rows[at])), 0)).collect(),
    )))
}

/// The order of axes that takes one to the front.
fn to_front(axis: usize, rank: usize) -> Vec<usize> {
    [axis].into_iter().chain((0..rank).filter(|&other| other != axis)).collect()
}

/// Gives the last states and then the stacks.
fn scan_rows(call: &Call, operands: &[Tensor], directions: &str) -> Result<Vec<Tensor>> {
    let (body, scanned) = (call.body("body")?, call.count("num_scan_inputs")?);
    let count = operands.len().checked_sub(scanned).filter(|&count| count <= body.outputs.len());
    let count =
        count.ok_or_else(|| error!(Format, "its {scanned} scanned inputs do not fit its inputs and its graph"))?;
    let setting = |name: &str, at: usize| call.list(name).and_then(|list| list.get(at)).map_or(0, |number| *number);
    let turned = |x: Tensor, name: &str, at| if setting(name, at) != 0 { x.flip(0) } else { x };
    let rows = operands[count..].iter().enumerate().map(|(at, x)| {
        Ok(turned(x.permute(to_front(position(setting("scan_input_axes", at), x.rank())?, x.rank())), directions, at))
    });
    let step = |state: Vec<Tensor>, row: Vec<Tensor>| {
        let mut results = tensors(&run(call, body, state.into_iter().chain(row).map(Value::from))?, call.device)?;
        Result::<_>::Ok((results.drain(..count).collect(), results))
    };
    let (state, stacks) = scan(operands[..count].to_vec(), &rows.collect::<Result<Vec<_>>>()?, step)?;
    let stacks = stacks.into_iter().enumerate().map(|(at, stack)| {
        let mut order = Vec::from_iter(1..stack.rank());
        order.insert(position(setting("scan_output_axes", at), stack.rank())?, 0);
        Ok(turned(stack, "scan_output_directions", at).permute(order))
    });
    state.into_iter().map(Ok).chain(stacks).collect()
}

/// In opset 8 everything has a batch axis first, and each of its items a length.
fn scan_batches(call: &Call) -> Result<Vec<Tensor>> {
    let operands = (1..call.operands.len().max(2)).map(|at| call.x(at)).collect::<Result<Vec<_>>>()?;
    let (states, whole) =
        (operands.len().saturating_sub(call.count("num_scan_inputs")?), operands[operands.len() - 1].dim(1));
    let (lengths, mut items) = (call.dims(0, "sequence_lens")?.unwrap_or_default(), Vec::new());
    for item in 0..operands[0].dim(0).try_get()? {
        let len = lengths.get(item).copied().unwrap_or(whole);
        let part = |(at, x): (usize, &Tensor)| {
            if at < states { x.select(0, item) } else { x.select(0, item).narrow(0, 0, len) }
        };
        let results = scan_rows(call, &Vec::from_iter(operands.iter().enumerate().map(part)), "directions")?;
        let padded = |(at, x): (usize, Tensor)| if at < states { x } else { x.pad_axis(0, [0.into(), whole - len], 0) };
        items.push(Vec::from_iter(results.into_iter().enumerate().map(padded)));
    }
    Ok((0..items.first().map_or(0, Vec::len))
        .map(|at| ops::stack(&Vec::from_iter(items.iter().map(|item| &item[at])), 0))
        .collect())
}

fn map_sequences(call: &Call) -> Result<Vec<Value>> {
    let (body, len) = (call.body("body")?, super::sequence::sequence(call, 0)?.len());
    let mut sequences = vec![Vec::new(); body.outputs.len()];
    for index in 0..len {
        let element = |operand: &&Value| match operand {
            Value::Sequence(tensors) if tensors.len() == len => Ok(tensors[index].clone().into()),
            Value::Sequence(tensors) => Err(error!(Shape, "its sequences have {len} and {} tensors", tensors.len())),
            other => Ok((*other).clone()),
        };
        let results = run(call, body, call.operands.iter().flatten().map(element).collect::<Result<Vec<_>>>()?)?;
        sequences.iter_mut().zip(tensors(&results, call.device)?).for_each(|(sequence, result)| sequence.push(result));
    }
    Ok(sequences.into_iter().map(Value::Sequence).collect())
}

operators! {
    |c| one {}
    many {
        "If" => branch(c)?,
        "Loop" => repeat(c)?,
        "Scan" => if c.opset < 9 { scan_batches(c)? } else { scan_rows(c, &c.all()?, "scan_input_directions")? },
        "SequenceMap" => map_sequences(c)?,
    }
}
