//! Loops that `break`, `continue` or `return`. A step gives a [`Flow`] beside the loop's variables, and once that has been
//! through a branch on a tensor, it is a tensor too.

use super::{Failure, Repeatable, conclude};
use crate::backend::Device;
use crate::cell::{Output, Parts, Piece, Return};
use crate::error::{Origin, Result};
use crate::ir::Type;
use crate::shape::guards::current_trace;
use crate::tensor::Tensor;
use crate::tensor::replay::zeros;
use crate::transform::cond::choose;
use crate::transform::loops::repeat_while;
use crate::transform::staging::Escape;
use parking_lot::Mutex;
use std::any::Any;
use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::Arc;

const NEXT: i32 = 0;
const STOP: i32 = 1;
const ESCAPE: i32 = 2;

/// Whether a jump depends on a tensor, as a type. It starts as that of an integer literal, which is [`OnBools`] unless a
/// [`Condition`] makes it [`OnTensors`]. Only then must the loop's variables be an [`Output`].
pub struct Kind<K>(PhantomData<K>);

pub(super) type OnBools = i32;
pub(super) type OnTensors = u8;

/// Takes a literal.
pub fn kind<K>(_: K) -> Kind<K> {
    Kind(PhantomData)
}

/// What a jump depends on.
#[diagnostic::on_unimplemented(message = "the condition must be a `bool` or a tensor, not `{Self}`")]
pub trait Condition<K> {
    /// Tells the loop's kind.
    fn note(&self, _: &Kind<K>) {}
}

impl<K> Condition<K> for bool {}
impl Condition<OnTensors> for Tensor {}
impl Condition<OnTensors> for &Tensor {}

/// The form of what escapes from a loop, once a trace has met that: its pieces, and the type and the device of each tensor.
type Form = Mutex<Option<(Parts, Vec<(Type, Device)>)>>;

/// Makes the flows of one loop, from which an `X` may escape.
pub struct Exit<X>(Arc<Form>, PhantomData<X>);

/// How a step has ended.
pub struct Flow<X> {
    status: Status,
    value: Option<X>,
    form: Arc<Form>,
}

enum Status {
    Known(i32),
    Computed(Tensor),
}

/// The piece that comes before a flow's value.
struct Mark {
    has_value: bool,
    form: Arc<Form>,
}

impl std::fmt::Debug for Mark {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.has_value.fmt(f)
    }
}

impl<X> Exit<X> {
    /// For a loop that starts.
    #[expect(clippy::new_without_default)]
    pub fn new() -> Self {
        Self(Arc::default(), PhantomData)
    }

    fn flow(&self, status: i32, value: Option<X>) -> Flow<X> {
        Flow { status: Status::Known(status), value, form: self.0.clone() }
    }

    /// On to the next step.
    pub fn next(&self) -> Flow<X> {
        self.flow(NEXT, None)
    }

    /// On to what follows the loop.
    pub fn stop(&self) -> Flow<X> {
        self.flow(STOP, None)
    }

    /// Past that too, with the value of the block around the loop.
    pub fn escape(&self, value: X) -> Flow<X> {
        self.flow(ESCAPE, Some(value))
    }
}

impl<X> Flow<X> {
    /// Whether it goes on, unless only a tensor can tell.
    pub(super) fn goes_on(&self) -> Option<bool> {
        if let Status::Known(status) = self.status { Some(status == NEXT) } else { None }
    }
}

/// Whether the loop goes on, where these are the parts of a flow and more.
pub(super) fn goes_on(parts: &Parts) -> Tensor {
    parts.tensors().next().expect("a flow starts with its status").eq(NEXT)
}

impl<X: Output> Output for Flow<X> {
    fn take_apart(&self, parts: &mut Parts) {
        match &self.status {
            Status::Known(status) => Tensor::full([], *status).take_apart(parts),
            Status::Computed(status) => status.take_apart(parts),
        }
        parts.pieces.push(Piece::Plain(Arc::new(Mark { has_value: self.value.is_some(), form: self.form.clone() })));
        let Some(value) = self.value.as_ref().map(Parts::of) else { return };
        if current_trace().is_some() && self.form.lock().is_none() {
            let types = value
                .tensors()
                .map(|tensor| Ok((tensor.ty()?.into_owned(), tensor.device())))
                .collect::<Result<Vec<_>>>();
            // The form must not keep the tensors.
            let blank = value.with(std::iter::repeat(Tensor::failed(crate::error::error!(Value, ""))));
            *self.form.lock() = types.ok().map(|types| (blank, types));
        }
        parts.pieces.extend(value.pieces);
    }

    fn put_together(parts: &mut Parts) -> Self {
        let (status, mark) = (Status::Computed(Tensor::put_together(parts)), parts.pieces.pop());
        let Mark { has_value, form } = mark.as_ref().and_then(mark_in).expect("`take_apart` has put it there");
        Self { status, value: has_value.then(|| X::put_together(parts)), form: form.clone() }
    }
}

fn mark_in(piece: &Piece) -> Option<&Mark> {
    if let Piece::Plain(plain) = piece { (&**plain as &dyn Any).downcast_ref() } else { None }
}

/// Whether a flow among the parts has no value, though the form of one is known by now.
pub(in crate::transform) fn can_pad(parts: &Parts) -> bool {
    parts.pieces.iter().filter_map(mark_in).any(|mark| !mark.has_value && mark.form.lock().is_some())
}

/// Gives such flows zeros for a value, because the branches of a graph must give the same types.
pub(in crate::transform) fn padded(mut parts: Parts) -> Parts {
    let mut position = 0;
    while let Some(piece) = parts.pieces.get(position) {
        position += 1;
        let Some(Mark { has_value: false, form }) = mark_in(piece) else { continue };
        let (form, Some((blank, types))) = (form.clone(), form.lock().clone()) else { continue };
        parts.pieces[position - 1] = Piece::Plain(Arc::new(Mark { has_value: true, form }));
        let value = blank.with(types.into_iter().map(|(ty, device)| Tensor::from(zeros(ty, device))));
        parts.pieces.insert_many(position, value.pieces);
    }
    parts
}

/// What runs a `loop`, for a kind.
pub trait Until<F, S, X, E> {
    /// Runs it.
    #[track_caller]
    fn until(exit: &Exit<X>, state: S, block: F) -> Result<(Flow<X>, S), E>;
}

/// Runs `block` until its flow says to stop.
#[track_caller]
pub fn until<K, F, S, X, E>(_: &Kind<K>, exit: &Exit<X>, state: S, block: F) -> Result<(Flow<X>, S), E>
where
    K: Until<F, S, X, E>,
    F: FnMut(S) -> Result<(Flow<X>, S), E>,
{
    K::until(exit, state, block)
}

impl<F: FnMut(S) -> Result<(Flow<X>, S), E>, S, X, E> Until<F, S, X, E> for OnBools {
    fn until(exit: &Exit<X>, state: S, mut block: F) -> Result<(Flow<X>, S), E> {
        let mut last = (exit.next(), state);
        while last.0.goes_on() == Some(true) {
            last = block(last.1)?;
        }
        Ok(last)
    }
}

impl<F, S: Output, X: Output, E: Failure> Until<F, S, X, E> for OnTensors
where
    F: FnMut(S) -> Result<(Flow<X>, S), E> + Repeatable,
{
    fn until(exit: &Exit<X>, state: S, block: F) -> Result<(Flow<X>, S), E> {
        let (origin, escaped) = (Origin::of("loop"), Cell::new(None));
        let step = |last: Parts| {
            let next = block.again()(last.build::<(Flow<X>, S)>().1).map_err(|error| escaped.set(Some(error))).ok()?;
            Some(origin.resume(|| Parts::of(&next))).map(|next| (origin.resume(|| goes_on(&next)), next))
        };
        let first = origin.resume(|| Parts::of(&(exit.next(), state)));
        conclude(repeat_while(&origin, &origin.resume(|| goes_on(&first)), first, &step), &escaped)
    }
}

/// What runs the code after a loop, for a kind.
pub trait Resume<F, X, R> {
    /// Runs it.
    #[track_caller]
    fn resume(flow: Flow<X>, rest: F) -> R;
}

/// Gives `rest` the value that has escaped from a loop, if one has.
#[track_caller]
pub fn resume<K: Resume<F, X, R>, F: FnOnce(Option<X>) -> R, X, R>(_: &Kind<K>, flow: Flow<X>, rest: F) -> R {
    K::resume(flow, rest)
}

impl<F: FnOnce(Option<X>) -> R, X, R> Resume<F, X, R> for OnBools {
    fn resume(flow: Flow<X>, rest: F) -> R {
        rest(flow.value)
    }
}

impl<F: FnOnce(Option<X>) -> R + Repeatable, X: Output, R: Return> Resume<F, X, R> for OnTensors {
    fn resume(Flow { status, value, .. }: Flow<X>, rest: F) -> R {
        let Status::Computed(status) = status else { return rest(value) };
        let (origin, value) = (Origin::of("return"), Parts::of(&value));
        let branch = |has_escaped: bool| rest.again()(value.clone().build::<Option<X>>().filter(|_| has_escaped));
        Escape::run(|escape| {
            choose(&origin, &origin.resume(|| status.eq(ESCAPE)), &|taken| escape.parts(branch(taken)))
        })
    }
}

/// The result of a function that ends in a `loop`, which only `return` leaves.
///
/// # Panics
/// If the loop has failed before it came to a `return`, and the result cannot carry the error without a value.
pub fn escaped<X, R: Return>(flow: Flow<X>, result: impl FnOnce(X) -> R) -> R {
    let error = if let Status::Computed(status) = &flow.status { status.error() } else { None };
    error
        .and_then(R::from_error)
        .or_else(|| flow.value.map(result))
        .unwrap_or_else(|| panic!("the loop has failed: {error:?}"))
}
