//! What `#[jit(capture = ast)]` turns `if`, `while` and `for` into. The type of the condition chooses: a `bool` gets Rust's
//! own meaning, and a tensor gets [`cond`](super::cond) or [`while_loop`](super::while_loop).

mod flow;
mod items;

pub use flow::{Condition, Exit, escaped, kind, resume, until};
pub(super) use flow::{can_pad, padded};
pub use items::{Ends, Inert, PlainEnds, PlainSource, Source};

use super::cond::choose;
use super::loops::repeat_while;
use super::staging::Escape;
use crate::cell::{Output, Parts, Return};
use crate::error::{Error, Origin};
use crate::tensor::Tensor;
use std::borrow::Borrow;
use std::cell::Cell;

/// The condition of an `if` or a `while` that has been left as it is.
#[diagnostic::on_unimplemented(
    message = "this `if` or `while` cannot be converted for a condition that is `{Self}`",
    label = "only a `bool` will do here",
    note = "a `return`, `break` or `continue` must be a statement, outside macros and closures, and `break` can have no value",
    note = "a `let` before it must have a value and not hide a variable that is used later; `?` needs a function that returns `Result`"
)]
pub trait Plain {
    /// The condition itself.
    fn get(self) -> bool;
}

impl Plain for bool {
    fn get(self) -> bool {
        self
    }
}

/// A block that can be traced.
#[diagnostic::on_unimplemented(
    message = "this `if` or `while` on a tensor changes something that a graph cannot",
    label = "its block borrows a variable mutably, or moves one that is not `Clone`",
    note = "assign whole variables that hold tensors, as in `x = x + 1`, or use a `Parameter`",
    note = "to collect a value at each step, use `scan`"
)]
pub trait Repeatable {
    /// Another, to run once more.
    fn again(&self) -> Self;
}

#[diagnostic::do_not_recommend]
impl<F: Clone> Repeatable for F {
    fn again(&self) -> Self {
        self.clone()
    }
}

/// The condition of an `if`. Its block is told which branch to take.
#[diagnostic::on_unimplemented(message = "the condition must be a `bool` or a tensor, not `{Self}`")]
pub trait Branch<F, R> {
    /// Runs the `if`.
    fn branch(self, block: F) -> R;
}

impl<F: FnOnce(bool) -> R, R> Branch<F, R> for bool {
    fn branch(self, block: F) -> R {
        block(self)
    }
}

/// The condition of a `while`, the first time. Its block gives the next condition beside the next state.
#[diagnostic::on_unimplemented(message = "the condition must be a `bool` or a tensor, not `{Self}`")]
pub trait Repeat<F, S, E> {
    /// Runs the `while`.
    fn repeat(self, state: S, block: F) -> Result<S, E>;
}

impl<F: FnMut(S) -> Result<(bool, S), E>, S, E> Repeat<F, S, E> for bool {
    fn repeat(mut self, mut state: S, mut block: F) -> Result<S, E> {
        while self {
            (self, state) = block(state)?;
        }
        Ok(state)
    }
}

macro_rules! tensors {
    ($($ty:ty),*) => {$(
        impl<F: FnOnce(bool) -> R + Repeatable, R: Return> Branch<F, R> for $ty {
            #[track_caller]
            fn branch(self, block: F) -> R {
                let origin = Origin::of("if");
                Escape::run(|escape| choose(&origin, &self, &|taken| escape.parts(block.again()(taken))))
            }
        }

        impl<F, C, S, E> Repeat<F, S, E> for $ty
        where
            F: FnMut(S) -> Result<(C, S), E> + Repeatable,
            C: Borrow<Tensor>,
            S: Output,
            E: Failure,
        {
            #[track_caller]
            fn repeat(self, state: S, block: F) -> Result<S, E> {
                repeat(&self, state, block)
            }
        }
)*};
}

tensors!(Tensor, &Tensor);

/// The error of a block in a function that cannot return one. The state's tensors carry it instead.
pub enum Never {}

/// What the block of a `while` can fail with.
pub trait Failure: Sized {
    /// The error in this form, if there is one.
    fn of(error: &Error) -> Option<Self>;
}

impl<E: From<Error>> Failure for E {
    fn of(error: &Error) -> Option<E> {
        Some(error.clone().into())
    }
}

impl Failure for Never {
    fn of(_: &Error) -> Option<Self> {
        None
    }
}

#[track_caller]
fn repeat<C: Borrow<Tensor>, S: Output, E: Failure>(
    first: &Tensor,
    state: S,
    block: impl FnMut(S) -> Result<(C, S), E> + Repeatable,
) -> Result<S, E> {
    let escaped = Cell::new(None);
    let step = |state: Parts| {
        let (condition, state) = block.again()(state.build()).map_err(|error| escaped.set(Some(error))).ok()?;
        Some((condition.borrow().clone(), Parts::of(&state)))
    };
    conclude(repeat_while(&Origin::of("while"), first, Parts::of(&state), &step), &escaped)
}

/// A loop's last state, or the error that its block has left in `escaped`.
fn conclude<S: Output, E: Failure>(last: Option<Parts>, escaped: &Cell<Option<E>>) -> Result<S, E> {
    let last = last.ok_or_else(|| escaped.take().expect("the block gave `Err`"))?;
    last.failure.as_ref().and_then(E::of).map_or_else(|| Ok(last.build()), Err)
}

/// Tells the closure's parameter its type.
pub fn step<S, T, F: FnMut(S) -> T>(_state: &S, block: F) -> F {
    block
}
