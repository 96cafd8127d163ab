//! Runs the user's code once, with symbols for sizes, and makes a [`Trace`] of what it did.

use super::key::{Details, Key};
use super::output::{Parts, Piece};
use super::split::split_off;
use super::trace::{Backward, Slot, Trace};
use crate::autodiff::pull_back;
use crate::backend::Device;
use crate::cell::Parameter;
use crate::cell::state::{self, Transaction};
use crate::compiler::Role;
use crate::error::{Line, Result};
use crate::ir::{Op, Value};
use crate::shape::guards::Symbols;
use crate::shape::{Dim, Size};
use crate::tensor::tape::{Recording, Suspension};
use crate::tensor::trace::{self, Break, Recorded, Tracing};
use crate::tensor::{Tensor, Tensors, apply_all};
use rustc_hash::FxHashMap;

/// The user's code under way. The fields are dropped in this order if it panics.
pub(super) struct Capture {
    /// Records for the gradient call around this one.
    recording: Option<Recording>,
    transaction: Transaction,
    tracing: Tracing,
    suspension: Suspension,
    device: Device,
}

pub(super) enum Captured {
    /// With the state for this call's random numbers, and the line of any constant made from the host's data.
    Whole { trace: Box<Trace>, random_state: Option<Tensor>, host_data: Option<Line> },
    /// The call has been completed operation by operation.
    Broken(Break),
}

/// What the user's code left behind, with values of the graph for tensors.
struct Outcome {
    results: Vec<Value>,
    sizes: Vec<Size>,
    writes: Vec<(Parameter, Value)>,
    /// The first node of the gradient, the seeded results, and the gradients of the tracked inputs.
    gradient: Option<(usize, Vec<usize>, Vec<Value>)>,
}

fn value_of(tensor: &Tensor) -> Result<Value> {
    trace::with(|recorder| recorder.value(tensor))
}

fn tensors(parts: &Parts) -> impl Iterator<Item = &Tensor> {
    parts.pieces.iter().filter_map(|piece| if let Piece::Tensor(tensor) = piece { Some(tensor) } else { None })
}

impl Capture {
    pub fn start(key: &Key, details: &mut Details) -> Result<Self> {
        let devices = || key.inputs.iter().map(|input| input.tensor.device());
        let device = devices().find(|&device| device != Device::CPU).or(devices().next());
        let device = device.map_or_else(Device::default_device, Ok)?;
        let inputs: Vec<_> = key.inputs.iter().map(|input| (&input.tensor, input.parameter.is_none())).collect();
        let (suspension, tracing) = (Suspension::start(), Tracing::start(&inputs, device)?);
        let transaction = Transaction::over(std::mem::take(&mut details.snapshot));
        let watched: Vec<_> = key.tracked.iter().map(|&index| key.inputs[index].tensor.clone()).collect();
        let recording = (!watched.is_empty()).then(|| Recording::start(watched));
        Ok(Self { recording, transaction, tracing, suspension, device })
    }

    /// `parts` are those of the result. If the trace is broken, they are given this call's values.
    pub fn finish(self, key: &Key, parts: &mut Parts) -> Result<Captured> {
        // An early return drops these from the last to the first.
        let Self { suspension, tracing, transaction, recording, device } = self;
        parts.error().map_or(Ok(()), Err)?;
        let writes = transaction.into_writes();
        let returned =
            parts.pieces.iter().filter_map(|piece| if let Piece::Parameter(own) = piece { Some(own) } else { None });
        if returned.chain(writes.iter().map(|(own, _)| own)).any(|own| key.position(own).is_none()) {
            trace::break_here("it assigns or returns a parameter that is not among its arguments; pass it in");
        }
        let dims =
            parts.pieces.iter().filter_map(|piece| if let Piece::Dim(dim) = piece { Some(dim.size()) } else { None });
        let outcome = Outcome {
            results: tensors(parts).map(value_of).collect::<Result<_>>()?,
            sizes: dims.collect::<Result<_>>()?,
            writes: writes.into_iter().map(|(own, value)| Ok((own, value_of(&value)?))).collect::<Result<_>>()?,
            gradient: recording.map(|recording| trace_gradient(recording, parts)).transpose()?,
        };
        let (recorded, symbols) = tracing.finish();
        drop(suspension);
        match recorded.broken {
            Some(broken) => replay(&recorded, outcome, &key.sizes, device, parts).map(|()| Captured::Broken(broken)),
            None => Ok(assemble(recorded, symbols, outcome, key, device, parts)),
        }
    }
}

fn trace_gradient(recording: Recording, parts: &Parts) -> Result<(usize, Vec<usize>, Vec<Value>)> {
    let tape = recording.finish();
    let (boundary, inputs) = trace::with(|own| Ok((own.recorded.graph.nodes.len(), own.recorded.inputs.len())))?;
    let (mut seeded, mut seeds) = (Vec::new(), Vec::new());
    for (index, result) in tensors(parts).enumerate().filter(|(_, result)| tape.tracks(result)) {
        let ty = result.ty()?.into_owned();
        seeds.push((
            result.clone(),
            trace::with(|own| Ok(own.placeholder(inputs + seeded.len(), ty, result.device())))?,
        ));
        seeded.push(index);
    }
    Ok((boundary, seeded, pull_back(tape, &seeds)?.iter().map(value_of).collect::<Result<_>>()?))
}

fn assemble(
    recorded: Recorded,
    symbols: Symbols,
    outcome: Outcome,
    key: &Key,
    device: Device,
    parts: &Parts,
) -> Captured {
    let Recorded { mut graph, inputs, checked, draws, host_data, .. } = recorded;
    let role = |index: usize| {
        if key.inputs.get(index).is_some_and(|own| own.parameter.is_some()) { Role::Weight } else { Role::Argument }
    };
    let mut roles: Vec<_> = (0..inputs.len()).map(role).collect();
    graph.outputs = outcome.results;
    let mut updated = Vec::new();
    for (input, value) in outcome.writes.iter().filter_map(|(own, value)| Some((key.position(own)?, *value))) {
        roles[input] = Role::Updated(graph.outputs.len());
        graph.outputs.push(value);
        updated.push(input);
    }
    let needed = graph.needed_for(&graph.outputs);
    graph.outputs.extend(checked.into_iter().filter(|value| !needed[value.node]));
    let mut forward = graph.map_sizes(&|size| symbols.resolve(size));
    let backward = outcome.gradient.map(|(boundary, seeded, gradients)| {
        let before = forward.outputs.len();
        let graph = split_off(&mut forward, boundary, &gradients, inputs.len() + seeded.len());
        Backward { graph, seeded, saved: forward.outputs.len() - before }
    });
    let mut sizes = outcome.sizes.into_iter();
    let slot = |piece: &Piece| match piece {
        Piece::Tensor(tensor) => Some(Slot::Tensor(tensor.device())),
        Piece::Dim(_) => sizes.next().map(Slot::Size),
        Piece::Parameter(parameter) => key.position(parameter).map(Slot::Parameter),
        Piece::Plain(_) => Some(Slot::Plain(piece.clone())),
    };
    let result = parts.pieces.iter().filter_map(slot).collect();
    let trace = Trace { forward, roles, backward, guards: symbols.guards, result, updated, draws, device };
    Captured::Whole { trace: Box::new(trace), random_state: inputs.get(key.inputs.len()).cloned(), host_data }
}

/// Does what the trace recorded as eager code would, so that a gradient call around this one sees it.
fn replay(recorded: &Recorded, outcome: Outcome, sizes: &[i64], device: Device, parts: &mut Parts) -> Result<()> {
    let mut known = FxHashMap::default();
    let mut compute = |value: Value| {
        recorded.graph.evaluate(value, sizes, &mut known, |node, op, operands| {
            let results = node.origin.resume(|| match op {
                Op::Input(input) => Ok(Tensors::from([recorded.inputs[input].to(device)])),
                op => apply_all(op, operands, device),
            });
            results.map_err(|error| error.at(|| (node.origin.clone(), String::new())))
        })
    };
    recorded.checked.iter().try_for_each(|&value| compute(value)?.check())?;
    let (mut results, mut dims) = (outcome.results.into_iter(), outcome.sizes.iter());
    for piece in &mut parts.pieces {
        match piece {
            Piece::Tensor(tensor) => {
                *tensor = results.next().map_or(Ok(tensor.clone()), &mut compute)?.to(tensor.device())
            }
            Piece::Dim(dim) => *dim = dims.next().and_then(|size| size.evaluate(sizes)).map_or(*dim, Dim::from),
            _ => {}
        }
    }
    let transaction = Transaction::open();
    for (parameter, value) in outcome.writes {
        state::write(&parameter, &compute(value)?.to(parameter.value().device()))?;
    }
    transaction.commit()
}
