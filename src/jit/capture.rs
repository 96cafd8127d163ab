//! Runs the user's code once, with symbols for sizes, and makes a [`Trace`] of what it did.

use super::JitConfig;
use super::config::Options;
use super::key::{Details, Key};
use super::split::split_off;
use super::trace::{Backward, Slot, Trace};
use crate::autodiff::{divisor, pull_back};
use crate::backend::Device;
use crate::cell::state::{self, Transaction};
use crate::cell::{Argument, Parameter, Parts, Piece};
use crate::compiler::Role;
use crate::error::Result;
use crate::ir::{Op, Value};
use crate::ops::give_back_draws;
use crate::shape::guards::Symbols;
use crate::shape::{Dim, Size};
use crate::tensor::Tensor;
use crate::tensor::replay::Replay;
use crate::tensor::tape::{Recording, Suspension};
use crate::tensor::trace::{self, Recorded, Tracing};

/// The user's code under way. The fields are dropped in this order if it panics.
pub(super) struct Capture {
    /// Records for the gradient call around this one.
    recording: Option<Recording>,
    transaction: Transaction,
    tracing: Tracing,
    suspension: Suspension,
    device: Device,
}

/// What the user's code left behind, with values of the graph for tensors.
pub(super) struct Captured {
    pub recorded: Recorded,
    pub symbols: Symbols,
    results: Vec<Value>,
    sizes: Vec<Size>,
    writes: Vec<(Parameter, Value)>,
    gradient: Option<Gradient>,
    device: Device,
}

struct Gradient {
    first_node: usize,
    /// The tensors of the result that have a seed.
    seeded: Vec<usize>,
    /// Those that are means, each with its divisor.
    means: Vec<(usize, Value)>,
    /// The gradients of the tracked inputs, and then values whose errors and effects count.
    outputs: Vec<Value>,
}

fn value_of(tensor: &Tensor) -> Result<Value> {
    trace::with(|recorder| recorder.value(tensor))
}

impl Capture {
    pub fn start(key: &Key, details: &mut Details, options: Options, arguments: &dyn Argument) -> Result<Self> {
        let devices = || key.inputs.iter().map(|input| input.tensor.device());
        let device = devices().find(|&device| device != Device::CPU).or(devices().next());
        let device = device.map_or_else(Device::default_device, Ok)?;
        let inputs: Vec<_> = key.inputs.iter().map(|input| (&input.tensor, input.parameter.is_none())).collect();
        let (suspension, tracing) = (Suspension::start(), Tracing::start(&inputs, device)?);
        for (tensor, literal) in details.constants.drain(..) {
            trace::with(|recorder| {
                recorder.constant(&tensor, literal);
                Ok(())
            })?;
        }
        options.signature.map_or(Ok(()), |signature| signature.declare(arguments))?;
        let transaction = Transaction::over(std::mem::take(&mut details.snapshot));
        let watched: Vec<_> = key.tracked.iter().map(|&index| key.inputs[index].tensor.clone()).collect();
        let recording = (!watched.is_empty()).then(|| Recording::start(watched));
        Ok(Self { recording, transaction, tracing, suspension, device })
    }

    /// `parts` are those of the result.
    pub fn finish(self, key: &Key, parts: &Parts) -> Result<Captured> {
        // An early return drops these from the last to the first.
        let Self { suspension, tracing, transaction, recording, device } = self;
        parts.error().map_or(Ok(()), Err)?;
        let writes = transaction.into_writes();
        let returned =
            parts.pieces.iter().filter_map(|piece| if let Piece::Parameter(own) = piece { Some(own) } else { None });
        if returned.chain(writes.iter().map(|(own, _)| own)).any(|own| key.position(own).is_none()) {
            trace::break_here("it assigns or returns a parameter that is not among its arguments; pass it in");
        }
        let results = parts.tensors().map(value_of).collect::<Result<_>>()?;
        let sizes = parts.dims().map(Dim::size).collect::<Result<_>>()?;
        let writes = writes.into_iter().map(|(own, value)| Ok((own, value_of(&value)?))).collect::<Result<_>>()?;
        let gradient = recording.map(|recording| trace_gradient(recording, parts)).transpose()?;
        let (recorded, symbols) = tracing.finish();
        drop(suspension);
        Ok(Captured { recorded, symbols, results, sizes, writes, gradient, device })
    }

    /// Ends it as though the code had not run.
    pub fn abandon(self) {
        give_back_draws(trace::with(|recorder| Ok(recorder.recorded.draws)).unwrap_or(0));
    }
}

fn trace_gradient(recording: Recording, parts: &Parts) -> Result<Gradient> {
    let progress = |own: &Recorded| (own.graph.nodes.len(), own.inputs.len(), own.checked.len(), own.draws);
    let (tape, mut means) = (recording.finish(), Vec::new());
    let tracked = Vec::from_iter(parts.tensors().enumerate().filter(|(_, result)| tape.tracks(result)));
    // The divisors belong to the forward graph.
    for &(index, result) in &tracked {
        if let Some(divisor) = (result.ty()?.len() == Size::ONE).then(|| divisor(&tape, result)).flatten() {
            means.push((index, value_of(&divisor)?));
        }
    }
    let (first_node, inputs, checked, draws) = trace::with(|own| Ok(progress(&own.recorded)))?;
    let (mut seeded, mut seeds) = (Vec::new(), Vec::new());
    for (index, result) in tracked {
        let ty = result.ty()?.into_owned();
        let seed = trace::with(|own| Ok(own.placeholder(inputs + seeded.len(), ty, result.device())))?;
        seeds.push((result.clone(), seed));
        seeded.push(index);
    }
    let mut outputs = pull_back(tape, &seeds)?.iter().map(value_of).collect::<Result<Vec<_>>>()?;
    let drawn = trace::with(|own| {
        outputs.extend(own.recorded.checked.drain(checked..));
        Ok(std::mem::replace(&mut own.recorded.draws, draws) - draws)
    })?;
    if drawn > 0 {
        give_back_draws(drawn);
        trace::break_here(
            "a `bprop` draws random numbers, branches or loops; put the gradient call inside the function",
        );
    }
    Ok(Gradient { first_node, seeded, means, outputs })
}

impl Captured {
    /// The state for this call's random numbers.
    pub fn random_state(&self, key: &Key) -> Option<Tensor> {
        self.recorded.inputs.get(key.inputs.len()).cloned()
    }

    /// The trace is not broken.
    pub fn assemble(&self, key: &Key, parts: &Parts, names: &[String], config: JitConfig) -> Trace {
        let Self { recorded: Recorded { graph, inputs, checked, draws, .. }, symbols, device, .. } = self;
        let is_parameter = |index: usize| key.inputs.get(index).is_some_and(|own| own.parameter.is_some());
        let role = |index: usize| if is_parameter(index) { Role::Weight } else { Role::Argument };
        let (mut roles, mut updated) = (Vec::from_iter((0..inputs.len()).map(role)), Vec::new());
        let mut forward = graph.map_sizes(&|size| symbols.resolve(size));
        forward.outputs.clone_from(&self.results);
        for (input, value) in self.writes.iter().filter_map(|(own, value)| Some((key.position(own)?, *value))) {
            roles[input] = Role::Updated(forward.outputs.len());
            forward.outputs.push(value);
            updated.push(input);
        }
        let needed = forward.needed_for(&forward.outputs);
        forward.outputs.extend(checked.iter().filter(|value| !needed[value.node]));
        let backward = self.gradient.as_ref().map(|Gradient { first_node, seeded, means, outputs }| {
            let (means, divisors): (_, Vec<_>) = means.iter().copied().unzip();
            forward.outputs.extend(divisors);
            let before = forward.outputs.len();
            let graph = split_off(&mut forward, *first_node, outputs, inputs.len() + seeded.len());
            Backward { graph, seeded: seeded.clone(), means, saved: forward.outputs.len() - before }
        });
        let mut is_read = vec![false; inputs.len()];
        for (_, node) in forward.live_nodes().chain(backward.iter().flat_map(|own| own.graph.live_nodes())) {
            if let Op::Input(input) = node.op
                && input < inputs.len()
            {
                is_read[input] = true;
            }
        }
        let mut sizes = self.sizes.iter().cloned();
        let slot = |piece: &Piece| match piece {
            Piece::Tensor(tensor) => Some(Slot::Tensor(tensor.device(), tensor.is_split())),
            Piece::Dim(_) => sizes.next().map(Slot::Size),
            Piece::Parameter(parameter) => key.position(parameter).map(Slot::Parameter),
            Piece::Plain(_) => Some(Slot::Plain(piece.clone())),
        };
        let result = parts.pieces.iter().filter_map(slot).collect();
        let (late_guards, guards) = symbols.guards.iter().cloned().partition(|guard| guard.waits_for.is_some());
        let late_names = (1..=symbols.examples.len() - names.len()).map(|number| format!("found{number}"));
        let symbol_names = names.iter().cloned().chain(late_names).collect();
        let (draws, device) = (*draws, *device);
        Trace {
            forward,
            roles,
            backward,
            is_read,
            guards,
            late_guards,
            symbol_names,
            result,
            updated,
            draws,
            device,
            config,
        }
    }

    /// Does what the trace recorded as eager code would, so that a gradient call around this one sees it. `parts` get
    /// this call's values.
    pub fn replay(self, sizes: &[i64], parts: &mut Parts) -> Result<()> {
        let (Recorded { graph, inputs, checked, .. }, mut replay) =
            (&self.recorded, Replay::new(sizes.to_vec(), self.device));
        checked.iter().try_for_each(|&value| replay.value(graph, inputs, value)?.check())?;
        let (mut results, mut dims) = (self.results.into_iter(), self.sizes.iter());
        for piece in &mut parts.pieces {
            match piece {
                Piece::Tensor(tensor) => {
                    let result = results.next().map_or(Ok(tensor.clone()), |value| replay.value(graph, inputs, value));
                    *tensor = result?.to(tensor.device()).split_if(tensor.is_split());
                }
                Piece::Dim(dim) => {
                    *dim = dims.next().and_then(|size| size.evaluate(&replay.symbols)).map_or(*dim, Dim::from)
                }
                _ => {}
            }
        }
        let transaction = Transaction::open();
        for (parameter, value) in self.writes {
            state::write(&parameter, &replay.value(graph, inputs, value)?.to(parameter.value().device()))?;
        }
        transaction.commit()
    }
}
