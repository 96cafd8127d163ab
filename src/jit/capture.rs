//! Runs the user's code in a trace, which follows a path if it can, and collects what the code has left behind.

use super::config::Options;
use super::key::{Input, Key};
use super::path::Compiled;
use crate::autodiff::{divisor, pull_back};
use crate::backend::Device;
use crate::cell::state::Transaction;
use crate::cell::{Argument, Holder, Item, Parameter, Parts, walk};
use crate::error::Result;
use crate::ir::Value;
use crate::ops::give_back_draws;
use crate::shape::Size;
use crate::shape::guards::{self, Facts, Symbols};
use crate::tensor::Tensor;
use crate::tensor::tape::{self, Recording, Suspension, Tape};
use crate::tensor::trace::{self, Cause, Guide, Path, Purpose, Recorder, Tracing};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

/// The number of the input that stands for a gradient call's first seed, until the call's own inputs have been counted.
pub(super) const FIRST_SEED: usize = usize::MAX / 2;

/// The user's code under way. The fields are dropped in this order if it panics.
pub(super) struct Capture {
    /// Records for the gradient calls around this one.
    recording: Option<Recording>,
    transaction: Transaction,
    tracing: Tracing,
    suspension: Suspension,
    declared: Option<Facts>,
    compiles_once: bool,
}

/// What a call does with its nodes. Two calls with the same nodes and the same ending compute the same.
#[derive(Clone)]
pub(super) struct Ending {
    /// The number of nodes, without those of a gradient.
    len: usize,
    /// The tensors of the result, and then those that the code has kept in another way.
    pub results: SmallVec<[Value; 2]>,
    /// Each input that is assigned, with its new value and that one's device.
    pub writes: Vec<(usize, Value, Device)>,
    pub checked: Vec<Value>,
    /// The inputs that a gradient call around this one tracks, and what decides the backward pass if words can.
    pub tracked: Vec<usize>,
    tape: Option<Vec<u64>>,
}

/// `==` would hand `memcmp` the dangling pointer of an empty list, which takes some processors a hundred nanoseconds.
#[inline]
pub(super) fn are_equal(a: &[usize], b: &[usize]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a == b)
}

impl PartialEq for Ending {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        let Self { len, results, writes, checked, tracked, tape } = self;
        (len, results, writes, checked, tape)
            == (&other.len, &other.results, &other.writes, &other.checked, &other.tape)
            && are_equal(tracked, &other.tracked)
    }
}

#[derive(Clone, PartialEq)]
pub(super) struct Gradient {
    pub first_node: usize,
    /// The results that have a seed.
    pub seeded: Vec<usize>,
    /// Those that are means, each with its divisor.
    pub means: Vec<(usize, Value)>,
    /// The gradients of the tracked inputs, and then values whose errors and effects count.
    pub outputs: Vec<Value>,
}

/// What the user's code has left behind. If it still follows a path, that is its own.
pub(super) struct Captured {
    pub recorder: Box<Recorder>,
    pub ending: Ending,
    /// It is missing where the gradient cannot be compiled, and on a path that has it already.
    pub gradient: Option<Gradient>,
    /// Those of a trace that follows no path.
    pub symbols: Option<Symbols>,
    pub declared: Option<Facts>,
    /// The handle of each of the ending's results. Those from `returned` on are held outside the result.
    pub handles: SmallVec<[Tensor; 2]>,
    pub returned: usize,
    pub sizes: Vec<Size>,
    /// The flags that it has read beyond its key, for a call that may skip its check.
    pub flags: Vec<Holder>,
}

impl Capture {
    #[inline]
    pub fn start(
        key: &mut Key,
        options: Options,
        arguments: &dyn Argument,
        purpose: Purpose,
        guide: Guide,
    ) -> Result<Self> {
        let mut device = None;
        for Input { tensor, .. } in &key.inputs {
            device = device.filter(|&device| device != Device::CPU).or(Some(tensor.device()));
        }
        let (inputs, is_new) = (
            key.inputs.iter().map(|input| (&input.tensor, input.parameter.is_none())),
            !matches!(guide, Guide::Path(..)),
        );
        let mut suspension = Suspension::start();
        let tracing = Tracing::start_call(purpose, inputs, &key.sizes, device, guide)?;
        for (tensor, literal) in &key.constants {
            trace::with(|recorder| recorder.constant(tensor, literal.clone()))?;
        }
        let declare = options.signature.filter(|_| is_new).map(|signature| signature.declare(arguments)).transpose()?;
        let declared = declare.and_then(|()| guards::take_facts());
        let (compiles_once, mut snapshot) = (options.config.compile_once, key.lend());
        if compiles_once {
            walk(arguments, &mut |item: Item| {
                let position = |holder: Holder| (holder.flag().identity(), holder.flag().load().position());
                snapshot.flags.extend(Holder::of(&item).map(position));
            });
        }
        let transaction = Transaction::pinning(snapshot, compiles_once);
        Ok(Self { recording: suspension.stand_in(), transaction, tracing, suspension, declared, compiles_once })
    }

    /// `parts` are those of the result. The key gets the inputs that it did not have.
    #[inline]
    pub fn finish(self, key: &mut Key, parts: &Parts) -> Result<Captured> {
        if let Some(error) = parts.error() {
            self.abandon();
            return Err(error);
        }
        // An early return drops these from the last to the first.
        let Self { suspension, tracing, transaction, recording, declared, compiles_once } = self;
        let (writes, pins, snapshot) = transaction.close();
        key.take_back(snapshot);
        let outside = pins
            .parameters
            .into_iter()
            .filter_map(|(parameter, value)| Some((trace::add_parameter(&value)?, parameter)));
        let (outside, tape) = (Vec::from_iter(outside), recording.map(Recording::finish_unexpanded));
        let (mut sizes, mut handles) = (Vec::new(), SmallVec::new());
        for dim in parts.dims() {
            sizes.push(dim.size()?);
        }
        parts.tensors().for_each(|tensor| handles.push(tensor.clone()));
        let returned = handles.len();
        let mut ending = trace::with(|recorder| {
            let accounted = || {
                parts
                    .tensors()
                    .chain(&handles)
                    .chain(writes.iter().map(|(_, value)| value))
                    .chain(tape.iter().flat_map(Tape::handles))
            };
            let escaped = recorder
                .escaped(accounted().filter(|tensor| tensor.traced_value().is_some()).count(), || counts(accounted()));
            handles.extend(escaped);
            end(recorder, &handles, &writes, key, &outside)
        })?;
        let mut gradient = None;
        let is_taken = |path: &Path, ending: &Ending| Compiled::of(path).ending == *ending;
        match tape.filter(|tape| note_tracked(&mut ending, tape, &handles)) {
            None => settle(|path, _| is_taken(path, &ending)),
            Some(_)
                if ending.tape.is_some()
                    && trace::with(|recorder| Ok(recorder.recorded.choose(|path| is_taken(path, &ending))))? => {}
            Some(tape) => {
                let count_inputs = || trace::with(|recorder| Ok(recorder.recorded.inputs.len()));
                let inputs = count_inputs()?;
                gradient = trace_gradient(tape, &ending.tracked, &handles, compiles_once)?;
                // Only tracing it finds its inputs.
                let has_inputs = count_inputs()? > inputs;
                ending.tape.take_if(|_| has_inputs);
                let has_gradient = |path: &Path| gradient.is_some() && Compiled::of(path).gradient == gradient;
                settle(|path, len| is_taken(path, &ending) && path.graph.nodes.len() == len && has_gradient(path));
            }
        }
        let (recorder, scope) = tracing.end();
        let symbols = recorder.recorded.followed().is_none().then(|| scope.close());
        drop(suspension);
        key.extend(&recorder.recorded, outside, &ending);
        if key.mark != 0 {
            key.inputs.iter().try_for_each(|input| tape::check_seen(&input.tensor))?;
        }
        Ok(Captured {
            recorder,
            ending,
            gradient,
            symbols,
            declared,
            handles,
            returned,
            sizes,
            flags: pins.flags.unwrap_or_default(),
        })
    }

    /// Ends a call that has failed. What its code has kept still gets its elements.
    #[cold]
    pub fn abandon(self) {
        let Self { suspension, tracing, transaction, recording, .. } = self;
        drop((recording, transaction));
        let escaped = trace::with(|recorder| Ok(recorder.escaped(0, FxHashMap::default))).unwrap_or_default();
        let (mut recorder, scope) = tracing.end();
        drop(scope);
        recorder.recorded.rescue(&escaped);
        drop(suspension);
    }
}

fn counts<'a>(tensors: impl Iterator<Item = &'a Tensor>) -> FxHashMap<usize, usize> {
    let mut counts = FxHashMap::default();
    tensors.for_each(|tensor| *counts.entry(tensor.identity()).or_default() += 1);
    counts
}

#[inline]
fn end(
    recorder: &mut Recorder,
    handles: &[Tensor],
    writes: &[(Parameter, Tensor)],
    key: &Key,
    outside: &[(usize, Parameter)],
) -> Result<Ending> {
    let mut results = SmallVec::new();
    for handle in handles {
        results.push(recorder.value(handle)?);
    }
    let outside = FxHashMap::from_iter(outside.iter().map(|(input, parameter)| (parameter.identity(), *input)));
    let write = |(parameter, value): &(Parameter, Tensor)| {
        let input = key.position(parameter).or(outside.get(&parameter.identity()).copied());
        Ok((input.expect("a parameter is read before it is assigned"), recorder.value(value)?, value.device()))
    };
    let writes = if writes.is_empty() { Vec::new() } else { writes.iter().map(write).collect::<Result<_>>()? };
    let (len, checked) = (recorder.recorded.len, recorder.recorded.checked.clone());
    Ok(Ending { len, results, writes, checked, tracked: Vec::new(), tape: None })
}

/// Tells whether a gradient call tracks any input.
fn note_tracked(ending: &mut Ending, tape: &Tape, results: &[Tensor]) -> bool {
    let (mut seen, words) = (FxHashSet::default(), tape.describe());
    _ = trace::with(|Recorder { recorded, .. }| {
        let is_tracked = |(_, input): &(usize, &Tensor)| tape.tracks(input) && seen.insert(input.identity());
        ending.tracked = recorded.inputs.iter().enumerate().filter(is_tracked).map(|(number, _)| number).collect();
        Ok(())
    });
    if !ending.tracked.is_empty() {
        ending.tape = words
            .map(|words| words.into_iter().chain(results.iter().map(|result| tape.tracks(result).into())).collect());
    }
    !ending.tracked.is_empty()
}

/// Stays on a path only if that, given the number of nodes, is the whole of the call.
#[inline]
fn settle(is_whole: impl Fn(&Path, usize) -> bool) {
    _ = trace::with(|Recorder { recorded, .. }| {
        let len = recorded.len;
        if !recorded.choose(|path| is_whole(path, len)) {
            recorded.depart(Cause::Ending);
        }
        Ok(())
    });
}

/// There is none if it draws random numbers, depends on elements or runs a rule that it does not trust. None of that may happen
/// before the gradient call asks for it.
fn trace_gradient(
    mut tape: Tape,
    tracked: &[usize],
    results: &[Tensor],
    trusts_rules: bool,
) -> Result<Option<Gradient>> {
    let value_of = |tensor: &Tensor| trace::with(|recorder| recorder.value(tensor));
    let progress = || {
        trace::with(|Recorder { recorded, .. }| {
            Ok([recorded.len, recorded.checked.len(), recorded.draws as usize, recorded.reads])
        })
    };
    tape.expand()?;
    tape.watched =
        trace::with(|recorder| Ok(tracked.iter().map(|&input| recorder.recorded.inputs[input].clone()).collect()))?;
    let (tracked, mut means) =
        (Vec::from_iter(results.iter().enumerate().filter(|(_, result)| tape.tracks(result))), Vec::new());
    // The divisors belong to the forward graph.
    for &(index, result) in &tracked {
        if let Some(divisor) = (result.ty()?.len() == Size::ONE).then(|| divisor(&tape, result)).flatten() {
            means.push((index, value_of(&divisor)?));
        }
    }
    trace::start_gradient(trusts_rules);
    let ([first_node, checked, draws, reads], symbols) = (progress()?, guards::symbol_count());
    let (mut seeded, mut seeds) = (Vec::new(), Vec::new());
    for (index, result) in tracked {
        let ty = result.ty()?.into_owned();
        seeds.push((
            result.clone(),
            trace::with(|recorder| recorder.placeholder(FIRST_SEED + seeded.len(), ty, result.device()))?,
        ));
        seeded.push(index);
    }
    let outputs =
        pull_back(tape, &seeds).and_then(|gradients| gradients.iter().map(value_of).collect::<Result<Vec<_>>>());
    let [_, _, all_draws, all_reads] = progress()?;
    give_back_draws((all_draws - draws) as u64);
    let checked = trace::with(|recorder| Ok(recorder.recorded.checked.split_off(checked)))?;
    if trace::with(|recorder| Ok(recorder.recorded.has_deferred_rule))? {
        return Ok(None);
    }
    if (all_draws, all_reads, guards::symbol_count()) != (draws, reads, symbols) {
        trace::depend_on_call(
            "a `bprop` draws random numbers, reads elements, branches or loops; put the gradient call inside the function",
        );
        return Ok(None);
    }
    Ok(Some(Gradient { first_node, seeded, means, outputs: [outputs?, checked].concat() }))
}
