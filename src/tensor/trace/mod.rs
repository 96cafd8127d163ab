//! Records a thread's operations as a graph instead of running them, or checks them against one that has been recorded.
//!
//! The user's code keeps the tensors that it was given, because those inside a cell cannot be swapped for others;
//! the recorder knows them by identity.

mod changes;
mod compute;
pub(crate) mod event;
mod path;
mod recorded;
mod recorder;

pub(crate) use compute::has_effects;
pub(super) use path::is_self_contained;
pub(crate) use path::{Cut, InputKind, Kind, Note, Path, Paths, Segment, without_rules};
pub(crate) use recorded::{Cause, Departure, Recorded};
pub(crate) use recorder::Recorder;

use super::{Tensor, Tensors, escaped};
use crate::backend::{Array, Device};
use crate::compiler::Target;
use crate::error::{Line, Origin, Result};
use crate::ir::{Literal, Node, Op, Span, Type, Value};
use crate::shape::Size;
use crate::shape::guards::{self, Scope, Symbols};
use crate::thread::{Name, Part};
use changes::Changes;
use rustc_hash::FxHashMap;
use std::cell::{Cell, RefCell};
use std::sync::Arc;

const RECORDER: Part<RefCell<Option<Box<Recorder>>>> = Part::new(Name::Recorder);

/// A recorder's `known` and `handles`, which keep their capacity from call to call.
type Spare = (FxHashMap<usize, Value>, Vec<Tensor>);

thread_local! {
    static SPARE: Cell<Option<Spare>> = const { Cell::new(None) };
}

/// The most segments that a path may have before its last.
pub(crate) const MAX_CUTS: usize = 64;

/// Something that the code does and a graph cannot.
#[derive(Clone, Copy)]
pub(crate) struct Break {
    pub reason: &'static str,
    /// Unknown if no operation was under way.
    pub line: Option<Line>,
}

impl std::fmt::Display for Break {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.line.map_or(Ok(()), |line| write!(f, "at {line} "))?;
        f.write_str(self.reason)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// A graph that stands alone, such as an export's. It runs later, if at all.
    Graph,
    /// A compiled call.
    Call,
    /// One that is to be a single graph, so that checking a tensor only makes its error count.
    WholeCall,
    /// One that is only compiled.
    Ahead,
    /// The gradient of a call, for the gradient call around it. It runs later, if at all.
    Gradient,
}

impl Purpose {
    #[inline]
    fn is_call(self) -> bool {
        self != Self::Graph
    }
}

/// This thread's trace, until it is finished or dropped.
pub(crate) struct Tracing(Option<Scope>);

impl Tracing {
    /// Starts a graph. The inputs are stored tensors. Each axis of those marked `true` gets the next symbol.
    pub fn start(inputs: &[(&Tensor, bool)], device: Device) -> Result<Self> {
        let mut sizes = Vec::new();
        for (tensor, _) in inputs.iter().filter(|(_, is_symbolic)| *is_symbolic) {
            sizes.extend(tensor.array()?.ty().shape.iter().map(guards::example));
        }
        Self::start_call(Purpose::Graph, inputs.iter().copied(), &sizes, Some(device), Guide::None)
    }

    /// As [`start`](Self::start), where the symbols have these `sizes`. Without a device, the first tensor that it meets has it.
    #[inline]
    pub fn start_call<'a>(
        purpose: Purpose,
        inputs: impl ExactSizeIterator<Item = (&'a Tensor, bool)>,
        sizes: &[i64],
        device: Option<Device>,
        guide: Guide,
    ) -> Result<Self> {
        let (has_device, device) = (device.is_some(), device.map_or_else(Device::default_device, Ok)?);
        let (scope, (mut known, handles)) = (Scope::open(sizes.into()), SPARE.take().unwrap_or_default());
        let (mut recorded, mut symbols) = (Recorded::new(scope.0, device, sizes.into()), 0..);
        match guide {
            Guide::None => {}
            Guide::Earlier(paths, latest) => {
                recorded.paths = paths;
                recorded.changes = latest.map(|path| Changes::after(&path, usize::MAX)).unwrap_or_default();
            }
            Guide::Path(paths, path) => {
                paths.list[path].declared.iter().for_each(guards::assume);
                (recorded.paths, recorded.path, recorded.is_following) = (Some(paths), path, true);
            }
        }
        recorded.inputs.reserve(inputs.len());
        for (number, (tensor, is_symbolic)) in inputs.enumerate() {
            if !recorded.is_following {
                let mut ty = tensor.array()?.ty().clone();
                ty.shape
                    .iter_mut()
                    .filter(|_| is_symbolic)
                    .zip(&mut symbols)
                    .for_each(|(size, symbol)| *size = Size::symbol(symbol));
                recorded.graph.push(Node::leaf(Op::Input(number), ty, Origin::current()));
                recorded.notes.push(Note {
                    trace: None,
                    kind: Kind::Input(InputKind::Key, tensor.device()),
                    facts: None,
                });
            }
            // A tensor that is also a parameter's value reads the input that no update can replace.
            if is_symbolic {
                known.insert(tensor.identity(), Value::first(number));
            }
            recorded.inputs.push(tensor.clone());
        }
        let inputs = recorded.inputs.len();
        recorded.len = inputs;
        RECORDER.set(Some(Box::new(Recorder {
            recorded,
            purpose,
            target: None,
            has_device,
            known,
            unlisted: inputs,
            handles,
            bodies: Vec::new(),
            first_in_body: 0,
            reads_before_body: 0,
            sections: Vec::new(),
            is_ended: Vec::new(),
            is_decomposing: false,
            defers_rules: false,
            random: None,
            slice: None,
            breaks: 0,
        })));
        Ok(Self(Some(scope)))
    }

    /// Makes it the trace of a graph for another target than its device.
    pub fn for_target(self, target: impl Target + 'static) -> Result<Self> {
        with(|recorder| {
            recorder.target = Some(Box::new(target));
            Ok(self)
        })
    }

    pub fn finish(self) -> (Recorded, Symbols) {
        let (recorder, scope) = self.end();
        (recorder.recorded, scope.close())
    }

    /// As [`finish`](Self::finish), for a caller that may not need the symbols.
    #[inline]
    pub fn end(mut self) -> (Box<Recorder>, Scope) {
        let mut recorder = RECORDER.take().expect("the thread is tracing");
        recorder.known.clear();
        recorder.handles.clear();
        SPARE.set(Some((std::mem::take(&mut recorder.known), std::mem::take(&mut recorder.handles))));
        (recorder, self.0.take().expect("only this takes the scope"))
    }

    /// Frees what this thread keeps from call to call.
    pub fn release() {
        SPARE.take();
    }
}

/// What a call knows of earlier ones.
pub(crate) enum Guide {
    None,
    /// The paths of its key, none of which it can follow, and the function's latest path.
    Earlier(Option<Arc<Paths>>, Option<Arc<Path>>),
    /// It starts on the path at this position.
    Path(Arc<Paths>, usize),
}

impl Drop for Tracing {
    #[inline(never)]
    fn drop(&mut self) {
        if self.0.is_some() {
            RECORDER.set(None);
        }
    }
}

#[inline]
pub(crate) fn with<R>(work: impl FnOnce(&mut Recorder) -> Result<R>) -> Result<R> {
    RECORDER.with_borrow_mut(|recorder| work(recorder.as_deref_mut().ok_or_else(escaped)?))
}

/// What `ask` gives, if the thread is tracing.
#[inline]
fn if_tracing<R>(ask: impl FnOnce(&mut Recorder) -> R) -> Option<R> {
    guards::current_trace()?;
    RECORDER.with_borrow_mut(|recorder| recorder.as_deref_mut().map(ask))
}

/// Says that the code does something that no graph repeats, if the thread is tracing.
pub(crate) fn break_here(reason: &'static str) {
    if_tracing(|recorder| recorder.break_here(reason));
}

/// As [`break_here`], for code whose course depends on the elements of this call.
pub(crate) fn depend_on_call(reason: &'static str) {
    if_tracing(|recorder| {
        let here = recorder.break_here(reason);
        recorder.recorded.read.get_or_insert(here);
        recorder.recorded.reads += 1;
    });
}

/// [`Recorded::reads`], if the thread is tracing.
pub(crate) fn reads() -> Option<usize> {
    if_tracing(|recorder| recorder.recorded.reads)
}

/// Whether to try recording the branch or the loop at this line. Otherwise it runs step by step.
pub(crate) fn may_record(line: Line) -> bool {
    let ask = |Recorder { recorded, bodies, reads_before_body, .. }: &mut Recorder| {
        let mut failures = recorded.paths.iter().flat_map(|paths| &paths.unrolled).chain(&recorded.unrolled);
        (
            bodies.is_empty() || recorded.reads == *reads_before_body,
            failures.find(|failure| failure.0 == line).map(|entry| entry.1),
        )
    };
    let Some((is_worthwhile, failure)) = if_tracing(ask) else { return false };
    failure.inspect(|reason| depend_on_call(reason)).is_none() && is_worthwhile
}

/// The size's value in the call whose path the thread follows, or else in this call. Where several ways are right for any size, the
/// one that is chosen by this is the one that the path has taken.
pub(crate) fn as_recorded(size: &Size) -> i64 {
    let recorded = |Recorder { recorded, .. }: &mut Recorder| size.evaluate(&recorded.followed()?.examples);
    size.constant().or_else(|| if_tracing(recorded)?).unwrap_or_else(|| guards::example(size))
}

/// Says that the branch or the loop at this line could not be recorded.
pub(crate) fn unroll(line: Line, reason: &'static str) {
    depend_on_call(reason);
    if_tracing(|Recorder { recorded, .. }| {
        recorded.depart(Cause::Read);
        recorded.unrolled.push((line, reason));
    });
}

/// Whether the thread is recording a branch or a loop, which the call may never enter.
pub(crate) fn is_in_body() -> bool {
    if_tracing(|recorder| !recorder.bodies.is_empty()) == Some(true)
}

/// Whether operations that are recorded now are those of a compiled call, and not the parts of one operation.
pub(super) fn is_recording_call() -> bool {
    if_tracing(|recorder| recorder.purpose.is_call() && !recorder.is_decomposing) == Some(true)
}

/// Makes what follows the gradient of the call. Unless it `trusts_rules`, it does not run those of the user.
pub(crate) fn start_gradient(trusts_rules: bool) {
    if_tracing(|recorder| (recorder.purpose, recorder.defers_rules) = (Purpose::Gradient, !trusts_rules));
}

/// Whether a gradient rule of the user's must not run now, because what it reads may change before the backward pass.
pub(crate) fn defers_rule() -> bool {
    let ask = |recorder: &mut Recorder| {
        recorder.recorded.has_deferred_rule |= recorder.defers_rules;
        recorder.defers_rules
    };
    if_tracing(ask) == Some(true)
}

#[inline]
pub(super) fn record(op: &Op, operands: &[&Tensor], device: Device) -> Result<Tensors> {
    with(|recorder| {
        let node = recorder.operation(op, operands)?.node;
        let mut results = Tensors::new();
        for port in 0..recorder.recorded.node(node).types.len() {
            results.push(recorder.tensor(Value { node, port }, device));
        }
        Ok(results)
    })
}

/// Gives a slice symbols for its numbers that change from call to call.
pub(super) fn generalise(span: &mut Span, operand: &Tensor) -> Result<()> {
    with(|recorder| recorder.generalise(span, operand))
}

pub(super) fn type_of(tensor: &Tensor) -> Result<Type> {
    with(|recorder| recorder.value(tensor).map(|value| recorder.recorded.ty(value).clone()))
}

/// Where the path that the thread follows has made this result. That is quicker to find than the present origin.
pub(super) fn followed_origin(result: &Tensor) -> Option<Origin> {
    let node = result.traced_value()?.node;
    if_tracing(|Recorder { recorded, .. }| Some(recorded.followed()?.graph.nodes.get(node)?.origin.clone()))?
}

pub(super) fn is_permutation(value: Value) -> bool {
    let find = |Recorder { recorded, .. }: &mut Recorder| {
        // A cast keeps the order of its operand in memory.
        let node = recorded.node(value.node);
        let source = if let Op::Cast(_) = node.op { recorded.node(node.operands[0].node) } else { node };
        matches!(source.op, Op::Permute(_))
    };
    if_tracing(find) == Some(true)
}

pub(crate) fn relabel(tensor: &Tensor, device: Device) -> Result<Tensor> {
    with(|recorder| recorder.value(tensor).map(|value| recorder.tensor(value, device)))
}

/// Makes the value of a parameter that is not in the key an input, and gives its number.
pub(crate) fn add_parameter(value: &Tensor) -> Option<usize> {
    let add = |recorder: &mut Recorder| {
        recorder.stored(value, InputKind::Parameter).map(|value| recorder.recorded.node(value.node).op.clone())
    };
    if let Op::Input(input) = if_tracing(add)?.ok()? { Some(input) } else { None }
}

/// Takes in a stored tensor, whose elements the host has just supplied.
pub(super) fn adopt(tensor: &Tensor, bytes: &[u8]) -> Result<()> {
    let literal = Literal { ty: tensor.array()?.ty().clone(), bytes: bytes.to_vec() };
    with(|recorder| recorder.data(tensor, Arc::new(literal)))
}

/// The elements that the tensor has in this call.
pub(super) fn read(tensor: &Tensor) -> Result<Array> {
    let (value, is_host_data) =
        with(|recorder| recorder.value(tensor).map(|value| (value, recorder.is_host_data(value))))?;
    if !is_host_data {
        depend_on_call("it reads a tensor's elements; return the tensor and read it outside");
    }
    with(|recorder| recorder.elements(value))?.to(tensor.device())
}

/// How many values have been [checked](Recorded::checked), if the thread is tracing.
pub(crate) fn checked() -> Option<usize> {
    if_tracing(|recorder| recorder.recorded.checked.len())
}

/// Gives the error that a kernel finds on the way to these tensors, or to the values that have been checked `since`, where the
/// code can be told. Otherwise such an error fails the whole call.
pub(crate) fn check<'a>(tensors: impl IntoIterator<Item = &'a Tensor>, since: Option<usize>) -> Result<()> {
    with(|recorder| {
        let mut values = tensors.into_iter().map(|tensor| recorder.value(tensor)).collect::<Result<Vec<_>>>()?;
        if recorder.purpose != Purpose::Call || !recorder.bodies.is_empty() || !recorder.sections.is_empty() {
            recorder.recorded.checked.append(&mut values);
            return Ok(());
        }
        let since = since.unwrap_or(recorder.recorded.checked.len());
        values.extend(&recorder.recorded.checked[since..]);
        for value in values {
            if recorder.may_fail(value)
                && let Err(error) = recorder.elements(value).and_then(|array| array.wait())
            {
                // The code has been given the error, and what it has assigned since is undone.
                recorder.recorded.checked.truncate(since);
                return Err(error);
            }
        }
        Ok(())
    })
}

/// A late symbol for the element of an `i64` without axes.
pub(super) fn bind(count: &Tensor) -> Result<Size> {
    // Inside a body there may be many values or none, and no guard is allowed to ask.
    let known = (!is_in_body())
        .then(|| with(|recorder| recorder.value(count).and_then(|at| recorder.elements(at)))?.to_size())
        .transpose()?;
    let symbol = guards::late_symbol(known.unwrap_or(2));
    if let Some(value) = known {
        if_tracing(|Recorder { recorded, .. }| {
            recorded.bind(symbol, value);
            recorded.check_guards();
        });
    }
    super::apply(Op::Bind(symbol), &[count])?.keep()?;
    Ok(Size::symbol(symbol))
}

pub(crate) fn has_drawn() -> bool {
    if_tracing(|recorder| recorder.random.is_some()) == Some(true)
}

/// Says that the code has given the thread's generator another state.
pub(crate) fn reseed(reason: &'static str) {
    break_here(reason);
    if_tracing(|recorder| recorder.random = None);
}

/// The operand and the stream for a draw from a generator in the state `[seed, offset]`. `upload` stores that state.
pub(crate) fn draw(state: [u64; 2], device: Device, upload: impl FnOnce() -> Result<Array>) -> Result<(Tensor, u64)> {
    with(|recorder| {
        recorder.recorded.draws += 1;
        let (first, value) = match recorder.random {
            Some((first, value)) if first[0] == state[0] => (first, value),
            _ => (state, recorder.input(&Tensor::stored(upload()?), InputKind::Random)?),
        };
        recorder.random = Some((first, value));
        Ok((recorder.tensor(value, device), state[1].wrapping_sub(first[1])))
    })
}
