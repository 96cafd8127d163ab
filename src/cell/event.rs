//! Lets a compiled call skip the library's own code, where an earlier call has run that with the same key.

use super::flag::Holder;
use super::state::{self, Transaction};
use super::walk::{Skip, walk_without};
use super::{Argument, Item, Parameter, Parts, Piece, Return};
use crate::ops::precision::scope_word;
use crate::ops::{advance, is_forked, words_of};
use crate::shape::{Dim, Size};
use crate::tensor::trace::event::{self, Key, Start};
use crate::tensor::{Tensor, tape};
use std::any::TypeId;
use std::hash::BuildHasher;

/// Code that is under way.
pub(crate) struct Event(Option<Box<Running>>);

struct Running {
    key: Key,
    start: Start,
    parameters: Vec<Parameter>,
    transaction: Transaction,
}

/// The result and the assignments, whose tensors are the event's results in this order. Parameters are named by their
/// positions among the arguments.
struct Form {
    slots: Vec<Slot>,
    assigned: Vec<usize>,
    has_parameters: bool,
}

enum Slot {
    Tensor,
    Size(Size),
    Parameter(usize),
    Plain(Piece),
}

fn parameters_of(arguments: &dyn Argument) -> Vec<Parameter> {
    let mut parameters = Vec::new();
    walk_without(Skip::RECORDS, arguments, &mut |item| {
        if let Item::Parameter(parameter) = item {
            parameters.push(parameter.clone());
        }
    });
    parameters
}

/// There is none where hooks or other ranks may have a say.
fn key_of(code: TypeId, arguments: &dyn Argument, words: &[u64]) -> Option<Key> {
    let (mut key, mut is_plain) = (Key::spare(), !is_forked());
    words.iter().for_each(|&word| key.words.push(word));
    key.words.push(rustc_hash::FxBuildHasher.hash_one(code));
    key.words.push(scope_word());
    let (wants_flags, is_taped) = (state::wants_flags(), tape::depth() > 0);
    walk_without(Skip::RECORDS, arguments, &mut |item| {
        let flag = match item {
            Item::Word(word) => return key.words.push(word),
            Item::Cell(..) => return,
            Item::Tensor(tensor) | Item::Constant(tensor, _) => return key.handles.push(tensor.clone()),
            Item::Parameter(parameter) => {
                is_plain &= parameter.layout().is_none();
                // Only a tape needs the handle of an input.
                let input = if is_taped { None } else { state::input_of(parameter) };
                key.words.push(input.map_or(u64::MAX, |input| input as u64));
                if input.is_none() {
                    key.handles.push(state::read(parameter));
                }
                parameter.flag()
            }
            Item::Mode(mode) => &mode.0,
            Item::Settings(settings) => &settings.0,
        };
        if wants_flags {
            Holder::of(&item).into_iter().for_each(|holder| _ = state::is_in_key(flag, || holder));
        }
        let word = flag.load();
        is_plain &= !word.has_settings();
        key.words.push(word.0);
    });
    (key.close(|| advance(0)[1]).is_ok() && is_plain).then_some(key)
}

impl Event {
    /// For code that is never skipped.
    pub const NONE: Self = Self(None);

    /// Starts code that depends on `arguments` and `words` alone, and changes nothing but their parameters. If it can be
    /// skipped, this gives the parts of its result.
    #[inline]
    pub fn begin(code: TypeId, arguments: &dyn Argument, words: &[u64]) -> Result<Self, Parts> {
        if event::is_possible() { Self::look_up(code, arguments, words) } else { Ok(Self(None)) }
    }

    fn look_up(code: TypeId, arguments: &dyn Argument, words: &[u64]) -> Result<Self, Parts> {
        let Some(mut key) = key_of(code, arguments, words) else { return Ok(Self(None)) };
        let Some(event) = key.skip() else {
            let (parameters, transaction) = (parameters_of(arguments), Transaction::open());
            return Ok(Self(key.start().map(|start| Box::new(Running { key, start, parameters, transaction }))));
        };
        let Form { slots, assigned, has_parameters } = event.form.downcast_ref().expect("`keep` has made it");
        let parameters = if *has_parameters { parameters_of(arguments) } else { Vec::new() };
        let (mut tensors, mut parts) =
            (event.results.iter().map(|&number| key.handles[number].clone()), Parts::default());
        for slot in slots {
            parts.pieces.push(match slot {
                Slot::Tensor => Piece::Tensor(tensors.next().expect("the event has a result for each")),
                Slot::Size(size) => Piece::Dim(Dim::new(Ok(size.clone()))),
                Slot::Parameter(position) => Piece::Parameter(parameters[*position].clone()),
                Slot::Plain(piece) => piece.clone(),
            });
        }
        let draw = || {
            let state = advance(event.draws);
            event.random.map_or(Ok(()), |(value, device)| event::supply_random(value, state, words_of(state, device)?))
        };
        parts.failure = (event.draws > 0).then(draw).and_then(Result::err);
        if !assigned.is_empty() && parts.failure.is_none() {
            parts.failure =
                state::publish(assigned.iter().map(|&at| parameters[at].clone()).zip(tensors).collect()).err();
        }
        key.recycle();
        Err(parts)
    }

    #[inline]
    pub fn end<R: Return>(self, result: R) -> R {
        self.end_with(&|| result.parts());
        result
    }

    #[inline]
    pub fn end_with(self, parts: &dyn Fn() -> Option<Parts>) {
        self.0.into_iter().for_each(|running| running.end(parts));
    }
}

impl Running {
    fn end(self, parts: &dyn Fn() -> Option<Parts>) {
        let Self { key, start, parameters, transaction } = self;
        let writes = transaction.into_writes();
        let keep = || {
            let parts = event::is_wanted().then(parts)?.filter(|parts| parts.error().is_none())?;
            let positions = rustc_hash::FxHashMap::from_iter(parameters.iter().map(Parameter::identity).zip(0..));
            let position = |parameter: &Parameter| positions.get(&parameter.identity()).copied();
            let slot = |piece: &Piece| match piece {
                Piece::Tensor(_) => Some(Slot::Tensor),
                Piece::Dim(dim) => dim.size().ok().map(Slot::Size),
                Piece::Parameter(parameter) => position(parameter).map(Slot::Parameter),
                Piece::Plain(_) => Some(Slot::Plain(piece.clone())),
            };
            let slots = parts.pieces.iter().map(slot).collect::<Option<Vec<_>>>()?;
            let assigned = writes.iter().map(|(parameter, _)| position(parameter)).collect::<Option<Vec<_>>>()?;
            let has_parameters = !assigned.is_empty() || slots.iter().any(|slot| matches!(slot, Slot::Parameter(_)));
            let results: Vec<Tensor> = parts.tensors().chain(writes.iter().map(|(_, value)| value)).cloned().collect();
            key.keep(start, &results, Box::new(Form { slots, assigned, has_parameters }))
        };
        keep();
        // A trace has a transaction, into which this cannot fail.
        _ = state::publish(writes);
    }
}
