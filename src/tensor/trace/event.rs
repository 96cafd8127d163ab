//! A stretch of a path that the library's own code has recorded: a layer, a backward pass or an optimizer's step. That code
//! does what its key decides, so a call that comes to the same key there takes the stretch whole, and does not run the code.

use super::path::{InputKind, Kind, is_self_contained};
use super::recorder::Recorder;
use super::{RECORDER, with};
use crate::backend::Device;
use crate::error::Result;
use crate::ir::Value;
use crate::shape::guards::{self, Facts};
use crate::tensor::tape::{self, Stretch};
use crate::tensor::{Tensor, watch};
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::any::Any;
use std::cell::Cell;
use std::hash::BuildHasher;
use std::sync::Arc;

thread_local! {
    /// A key's lists keep their capacity from event to event.
    static SPARE: Cell<Key> = const { Cell::new(Key { words: Vec::new(), handles: Vec::new() }) };
}

/// Its tensors are numbered: first those that it was given, and then those that it made.
pub(crate) struct Event {
    key: Box<[u64]>,
    /// The number of nodes after it.
    pub end: usize,
    facts: Vec<Facts>,
    checked: Vec<Value>,
    pub draws: u64,
    /// The input for the random state, if it has made the trace's first draw.
    pub random: Option<(Value, Device)>,
    /// The first `returned` are among its results. Only the tape reads the others.
    pub(in crate::tensor) made: Vec<(Value, Device)>,
    returned: usize,
    pub results: Vec<usize>,
    pub(in crate::tensor) taped: Option<Stretch>,
    /// What else the caller needs to put the results together.
    pub form: Box<dyn Any + Send + Sync>,
}

/// All that the library's code can depend on.
#[derive(Default)]
pub(crate) struct Key {
    pub words: Vec<u64>,
    /// The tensors that it is given.
    pub handles: Vec<Tensor>,
}

/// How far the trace had come when the code started.
pub(crate) struct Start {
    nodes: usize,
    checked: usize,
    draws: u64,
    symbols: usize,
    breaks: usize,
    taped: usize,
}

/// Whether the thread's trace can have an event now.
#[inline]
pub(crate) fn is_possible() -> bool {
    let is_plain = |item: &Recorder| {
        item.purpose.is_call() && item.bodies.is_empty() && item.sections.is_empty() && !item.is_decomposing
    };
    guards::current_trace().is_some()
        && RECORDER.with_borrow(|recorder| recorder.as_deref().is_some_and(is_plain))
        && tape::depth() <= 1
        && !watch::is_on()
}

impl Key {
    /// An empty one.
    #[inline]
    pub fn spare() -> Self {
        SPARE.take()
    }

    #[inline]
    pub fn recycle(mut self) {
        self.words.clear();
        self.handles.clear();
        SPARE.set(self);
    }

    /// Adds the words for the tensors, and for the thread's trace. `offset` gives that of the thread's generator.
    #[inline]
    pub fn close(&mut self, offset: impl FnOnce() -> u64) -> Result<()> {
        let depth = tape::depth();
        let random = with(|recorder| {
            for tensor in &self.handles {
                let Value { node, port } = recorder.find(tensor)?;
                let marks = u64::from(depth > 0 && tape::is_tracked(tensor)) | u64::from(tensor.is_split()) << 1;
                self.words.push((node as u64) << 24 | (port as u64) << 2 | marks);
                if tensor.device() != Device::CPU {
                    self.words.push(FxBuildHasher.hash_one(tensor.device()));
                }
            }
            Ok(recorder.random)
        })?;
        self.words.push(depth as u64);
        if let Some(([_, first], value)) = random {
            self.words.extend([value.node as u64, offset().wrapping_sub(first)]);
        }
        Ok(())
    }

    /// Takes the path's event for this key, if it has one here. What that returns follows the `handles`.
    #[inline]
    pub fn skip(&mut self) -> Option<Arc<Event>> {
        let given = self.handles.len();
        let event = RECORDER.with_borrow_mut(|recorder| {
            let recorder = recorder.as_deref_mut()?;
            let (first, recorded) = (recorder.recorded.len, &mut recorder.recorded);
            let find = |events: &[(usize, Arc<Event>)]| {
                let from = events.partition_point(|(start, _)| *start < first);
                let here = events[from..].iter().take_while(|(start, _)| *start == first);
                here.map(|(_, event)| event).position(|event| *event.key == *self.words).map(|at| from + at)
            };
            let position = match find(&recorded.followed()?.events) {
                Some(position) => position,
                None => recorded
                    .choose(|path| find(&path.events).is_some())
                    .then(|| find(&recorded.followed()?.events))??,
            };
            let event = recorded.followed()?.events[position].1.clone();
            event.facts.iter().for_each(guards::assume);
            recorded.checked.extend_from_slice(&event.checked);
            (recorded.len, recorded.draws) = (event.end, recorded.draws + event.draws);
            if recorded.is_copying {
                recorded.copy();
            }
            for &(value, device) in &event.made[..event.returned] {
                self.handles.push(recorder.tensor(value, device));
            }
            Some(event)
        })?;
        if event.taped.is_some() {
            tape::skip(&event, &self.handles, given);
        }
        Some(event)
    }

    pub fn start(&self) -> Option<Start> {
        let start = |Recorder { recorded, breaks, .. }: &mut Recorder| {
            let (nodes, checked, draws) = (recorded.len, recorded.checked.len(), recorded.draws);
            Ok(Start { nodes, checked, draws, symbols: guards::symbol_count(), breaks: *breaks, taped: tape::len() })
        };
        with(start).ok()
    }

    /// Keeps what the code has recorded since `start`, if a later call can do without running it.
    pub fn keep(self, start: Start, results: &[Tensor], form: Box<dyn Any + Send + Sync>) -> Option<()> {
        let (Self { words, handles }, mut numbers) = (self, FxHashMap::default());
        for (number, tensor) in handles.iter().enumerate().rev() {
            numbers.insert(tensor.identity(), number);
        }
        let mut made = Vec::new();
        let mut number = |tensor: &Tensor| {
            *numbers.entry(tensor.identity()).or_insert_with(|| {
                made.push(tensor.clone());
                handles.len() + made.len() - 1
            })
        };
        let results = Vec::from_iter(results.iter().map(&mut number));
        let returned = results.iter().max().map_or(0, |last| (last + 1).saturating_sub(handles.len()));
        let taped = if tape::len() > start.taped { Some(tape::stretch(start.taped, &mut number)?) } else { None };
        if handles.iter().chain(&made).any(Tensor::is_split) || guards::symbol_count() != start.symbols {
            return None;
        }
        let keep = |recorder: &mut Recorder| {
            let made =
                made.iter().map(|tensor| Ok((recorder.find(tensor)?, tensor.device()))).collect::<Result<_>>()?;
            let (recorded, mut random) = (&mut recorder.recorded, None);
            let mut is_repeatable = recorder.breaks == start.breaks && recorded.len > start.nodes;
            for node in start.nodes..recorded.len {
                match recorded.notes[node].kind {
                    Kind::Operation => is_repeatable &= is_self_contained(&recorded.graph.nodes[node].op),
                    Kind::Input(InputKind::Random, device) => random = Some((Value::first(node), device)),
                    _ => is_repeatable = false,
                }
            }
            if is_repeatable {
                let facts = recorded.notes[start.nodes..]
                    .iter()
                    .filter_map(|note| note.facts.clone())
                    .chain(guards::new_facts())
                    .collect();
                let (end, checked, draws) =
                    (recorded.len, recorded.checked[start.checked..].into(), recorded.draws - start.draws);
                let event = Event {
                    key: words[..].into(),
                    end,
                    facts,
                    checked,
                    draws,
                    random,
                    made,
                    returned,
                    results,
                    taped,
                    form,
                };
                let place = recorded.events.partition_point(|(first, _)| *first < start.nodes);
                recorded.events.insert(place, (start.nodes, event.into()));
            }
            Ok(())
        };
        with(keep).ok()
    }
}

/// Whether the thread's trace is recording, and so can keep an event.
pub(crate) fn is_wanted() -> bool {
    RECORDER.with_borrow(|recorder| recorder.as_ref().is_some_and(|recorder| !recorder.recorded.is_following))
}

/// Gives a skipped event's [`random`](Event::random) input this call's state.
pub(crate) fn supply_random(value: Value, state: [u64; 2], words: Tensor) -> Result<()> {
    with(|recorder| {
        recorder.random = Some((state, value));
        recorder.recorded.inputs.push(words);
        recorder.recorded.sources.push(InputKind::Random);
        Ok(())
    })
}

/// Runs the body of a public operation as one event. It depends on its operands alone, and multiplies no matrices.
#[inline]
pub(crate) fn around(name: &str, operands: &[&Tensor], body: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
    if !is_possible() {
        return body();
    }
    let mut key = Key::spare();
    key.words.push(FxBuildHasher.hash_one(name));
    key.handles.extend(operands.iter().copied().cloned());
    // It draws nothing, so any offset will do.
    key.close(|| 0)?;
    if let Some(event) = key.skip() {
        let result = key.handles[event.results[0]].clone();
        key.recycle();
        return Ok(result);
    }
    let (start, result) = (key.start(), body()?.into_checked()?);
    if let Some(start) = start.filter(|_| is_wanted()) {
        key.keep(start, std::slice::from_ref(&result), Box::new(()));
    }
    Ok(result)
}
