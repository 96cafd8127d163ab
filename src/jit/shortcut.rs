//! Serves a call without running its code, for functions that are compiled once.

use super::capture::{Captured, are_equal};
use super::execute::{Outputs, execute, moved};
use super::key::{Input, Key};
use super::path::Compiled;
use super::trace::Bound;
use crate::backend::Device;
use crate::cell::{Holder, Parameter, Parts, Piece, WeakHolder};
use crate::error::{Error, Result, error};
use crate::ir::{Op, Type};
use crate::ops::{advance, give_back_draws, words_of};
use crate::shape::guards::Guard;
use crate::shape::{Dim, Size};
use crate::tensor::trace::{InputKind, Kind, Path};
use crate::tensor::{Remembered, Tensor, tape};
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub(super) struct Shortcut {
    result: Vec<Slot>,
    draws: u64,
    /// What the code took from beyond its key when it last ran, if anything. It keeps nothing alive.
    outside: Option<Mutex<Outside>>,
    aliases: Vec<Alias>,
}

/// A tensor or a parameter that the traced call was given. The code may have reached it from outside its arguments too, which
/// a trace cannot tell. So while it is alive, the first call that has another in its place is checked.
struct Alias {
    input: usize,
    identity: usize,
    handle: Handle,
    is_ruled_out: AtomicBool,
}

impl Alias {
    fn all_of(key: &Key) -> Vec<Self> {
        let of_input = |(input, Input { tensor, parameter }): (usize, &Input)| {
            let weak = |candidate: &Parameter| {
                (candidate.identity(), Handle::Parameter(Holder::Parameter(candidate.clone()).downgrade()))
            };
            let handles = [(tensor.identity(), Handle::Tensor(tensor.remember()))]
                .into_iter()
                .chain(parameter.as_ref().map(weak));
            handles.map(move |(identity, handle)| Self { input, identity, handle, is_ruled_out: false.into() })
        };
        key.inputs[..key.given].iter().enumerate().flat_map(of_input).collect()
    }

    #[inline]
    fn is_in(&self, key: &Key) -> bool {
        let Input { tensor, parameter } = &key.inputs[self.input];
        tensor.identity() == self.identity
            || parameter.as_ref().is_some_and(|parameter| parameter.identity() == self.identity)
    }

    #[inline]
    fn is_harmless(&self, key: &Key) -> bool {
        self.is_ruled_out.load(Relaxed) || self.is_in(key) || self.is_gone()
    }

    #[cold]
    fn is_gone(&self) -> bool {
        let is_gone = match &self.handle {
            Handle::Tensor(tensor) => tensor.recall().is_none(),
            Handle::Parameter(holder) => holder.upgrade().is_none(),
            Handle::Random => true,
        };
        self.is_ruled_out.fetch_or(is_gone, Relaxed) || is_gone
    }
}

/// One piece of the function's result.
enum Slot {
    /// The graph's next output, on this device, and the ranks that it is split among.
    Tensor(Device, Option<crate::shape::ProcessGroup>),
    Size(Size),
    /// The parameter that is this input.
    Parameter(usize),
    Plain(Piece),
}

struct Outside {
    inputs: Vec<(Handle, Type, Device)>,
    flags: Vec<(WeakHolder, u64)>,
}

enum Handle {
    Tensor(Remembered),
    Parameter(WeakHolder),
    Random,
}

impl Shortcut {
    /// Gives the path one, if the graph can stand for the code that has just taken it. `parts` are those of its result.
    pub fn offer(path: &Path, captured: &Captured, key: &Key, parts: &Parts) -> Option<()> {
        let recorded = &captured.recorder.recorded;
        let needs_host = |(node, kind): (&crate::ir::Node, &Kind)| match kind {
            Kind::Input(InputKind::Key, _) | Kind::Operation | Kind::Cut(_) => false,
            Kind::Input(..) => node.types[0].len().constant().is_none(),
            Kind::Slice(_) => true,
        };
        // A run that meets a size for which the path does not hold is given up, so it must not have had an effect by then.
        let has_effect = |op: &Op| op.shows() || op.communicates() || !op.bodies().is_empty() || *op == Op::Append;
        let can_give_up =
            || captured.ending.tracked.is_empty() && !path.graph.nodes.iter().any(|node| has_effect(&node.op));
        let is_whole = recorded.broken.is_none()
            && captured.handles.len() == captured.returned
            && (path.late_guards.is_empty() || can_give_up());
        (is_whole && !path.graph.nodes.iter().zip(path.notes.iter().map(|note| &note.kind)).any(needs_host))
            .then_some(())?;
        let input = |(source, Input { tensor, parameter }): (&InputKind, &Input)| {
            let handle = match (source, parameter) {
                (_, Some(parameter)) => Handle::Parameter(Holder::Parameter(parameter.clone()).downgrade()),
                (InputKind::Tensor, None) => Handle::Tensor(tensor.remember()),
                (InputKind::Random, None) => Handle::Random,
                _ => return None,
            };
            Some((handle, tensor.array().ok()?.ty().clone(), tensor.device()))
        };
        let inputs = recorded.sources.iter().zip(&key.inputs[key.given..]).map(input).collect::<Option<Vec<_>>>()?;
        let flags = Vec::from_iter(captured.flags.iter().map(|holder| (holder.downgrade(), holder.flag().load().0)));
        let outside = (!inputs.is_empty() || !flags.is_empty()).then_some(Outside { inputs, flags });
        if let Some(known) = Compiled::of(path).shortcut.get() {
            known
                .aliases
                .iter()
                .filter(|alias| !alias.is_in(key))
                .for_each(|alias| alias.is_ruled_out.store(true, Relaxed));
            return known.outside.as_ref().zip(outside).map(|(known, outside)| *known.lock() = outside);
        }
        let mut sizes = captured.sizes.iter().cloned();
        let slot = |piece: &Piece| match piece {
            Piece::Tensor(tensor) => Some(Slot::Tensor(tensor.device(), tensor.split_among())),
            Piece::Dim(_) => sizes.next().map(Slot::Size),
            Piece::Parameter(parameter) => {
                key.inputs.iter().position(|input| input.parameter.as_ref() == Some(parameter)).map(Slot::Parameter)
            }
            Piece::Plain(_) => Some(Slot::Plain(piece.clone())),
        };
        let result = parts.pieces.iter().map(slot).collect::<Option<_>>()?;
        Compiled::of(path)
            .shortcut
            .set(Self { result, draws: recorded.draws, outside: outside.map(Mutex::new), aliases: Alias::all_of(key) })
            .ok()
    }

    /// Adds the inputs from beyond the key to it, and tells whether they are still there and as they were.
    #[inline]
    pub fn prepare(&self, key: &mut Key, tracked: &[usize]) -> bool {
        if !self.aliases.iter().all(|alias| alias.is_harmless(key)) {
            return false;
        }
        let Some(outside) = &self.outside else { return are_equal(&key.tracked, tracked) };
        let Outside { inputs, flags } = &*outside.lock();
        let is_unchanged =
            |(holder, word): &(WeakHolder, u64)| holder.upgrade().is_some_and(|holder| holder.flag().load().0 == *word);
        let recall = |(handle, ty, device): &(Handle, Type, Device)| {
            let input = match handle {
                Handle::Tensor(tensor) => Input { tensor: tensor.recall()?, parameter: None },
                Handle::Parameter(holder) => match holder.upgrade()? {
                    Holder::Parameter(candidate) if key.position(&candidate).is_none() => {
                        Input { tensor: candidate.value(), parameter: Some(candidate) }
                    }
                    _ => return None,
                },
                Handle::Random => return Some(Input { tensor: words_of(advance(0), *device).ok()?, parameter: None }),
            };
            input.tensor.array().is_ok_and(|array| (array.ty(), array.device()) == (ty, *device)).then_some(input)
        };
        let Some(recalled) =
            inputs.iter().map(recall).collect::<Option<Vec<_>>>().filter(|_| flags.iter().all(is_unchanged))
        else {
            return false;
        };
        let is_tracked = (key.given..).zip(&recalled).filter(|(_, input)| tape::is_tracked(&input.tensor));
        let fits = key.tracked.iter().copied().chain(is_tracked.map(|(number, _)| number)).eq(tracked.iter().copied());
        if fits && (tracked.is_empty() || tape::depth() == 1) {
            key.append(recalled, tracked);
            key.read_together();
            return true;
        }
        false
    }

    /// The key has been [prepared](Self::prepare). If a guard on a late size does not hold, it gives nothing and has done nothing.
    #[inline]
    pub fn run(&self, bound: &Arc<Bound>, key: &mut Key, guards: &[Guard]) -> Option<Parts> {
        if self.draws > 0 {
            advance(self.draws);
        }
        let mut labels = self
            .result
            .iter()
            .filter_map(|slot| if let Slot::Tensor(device, split) = slot { Some((*device, *split)) } else { None });
        let mut place = |array| {
            let (device, split) = labels.next().expect("the graph gives a tensor for each");
            Ok(moved(array, device)?.marked_split(split))
        };
        let outcome = execute(bound, key, None, guards, &mut place);
        if outcome.is_err() && !guards.iter().all(|guard| guard.may_hold(&key.found)) {
            give_back_draws(self.draws);
            return None;
        }
        Some(self.result(outcome, key))
    }

    pub fn failed(&self, error: Error, key: &Key) -> Parts {
        self.result(Err(error), key)
    }

    #[inline]
    fn result(&self, outcome: Result<Outputs>, key: &Key) -> Parts {
        let (mut tensors, failure) = outcome
            .map_or_else(|error| (Outputs::new().into_iter(), Some(error)), |tensors| (tensors.into_iter(), None));
        let piece = |slot: &Slot| match slot {
            Slot::Tensor(..) => tensors.next().or_else(|| failure.clone().map(Tensor::failed)).map(Piece::Tensor),
            Slot::Size(size) => Some(Piece::Dim(evaluated(size, key))),
            Slot::Parameter(input) => key.inputs[*input].parameter.clone().map(Piece::Parameter),
            Slot::Plain(piece) => Some(piece.clone()),
        };
        let mut pieces = smallvec::SmallVec::new();
        self.result.iter().filter_map(piece).for_each(|piece| pieces.push(piece));
        Parts { pieces, failure }
    }
}

/// A size of the result, after the call has run.
pub(super) fn evaluated(size: &Size, key: &Key) -> Dim {
    let value = size.evaluate(if key.found.is_empty() { &key.sizes } else { &key.found });
    Dim::new(value.map(Into::into).ok_or_else(|| error!(Shape, "a size that the function returns overflows")))
}
