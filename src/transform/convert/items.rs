//! What `for` turns into. Rust prefers a type's own method to a trait's, so tensors and sizes get a `scan`, and all else that
//! can be iterated over keeps its meaning.

use super::flow::{Exit, Flow, Kind, OnBools, OnTensors, goes_on};
use super::{Failure, Repeatable, conclude};
use crate::cell::{Output, Parts};
use crate::error::Origin;
use crate::shape::Dim;
use crate::tensor::Tensor;
use crate::transform::cond::choose;
use crate::transform::loops::scan_parts;
use std::cell::Cell;
use std::ops::{Range, RangeInclusive};
use std::{iter, slice};

/// What a `for` goes over.
pub struct Source<T>(pub T);

/// The same for a range.
pub struct Ends<A, B>(pub A, pub B);

/// The rows of a tensor.
pub struct Rows(Tensor);

/// The items of an iterator.
pub struct Items<I> {
    iterator: I,
    is_inert: bool,
}

/// What can be gone through to its end without anyone noticing.
pub trait Inert {}

macro_rules! inert {
    ($([$($parameters:tt)*] $type:ty),* $(,)?) => { $(impl<$($parameters)*> Inert for $type {})* };
}

inert! {
    [T] &[T], [T] &Vec<T>, [T] Vec<T>, [T, const N: usize] &[T; N], [T, const N: usize] [T; N], [T] Range<T>, [T] RangeInclusive<T>,
    [T] slice::Iter<'_, T>, [T] slice::Chunks<'_, T>, [T] slice::Windows<'_, T>, [T] std::vec::IntoIter<T>,
    [I: Inert] iter::Enumerate<I>, [I: Inert] iter::Rev<I>, [I: Inert] iter::Copied<I>, [I: Inert] iter::Cloned<I>,
    [I: Inert] iter::Skip<I>, [I: Inert] iter::Take<I>, [I: Inert] iter::StepBy<I>, [I: Inert, J: Inert] iter::Zip<I, J>,
}

impl<T: Inert + IntoIterator> Source<T> {
    /// Its items.
    pub fn items(self) -> Items<T::IntoIter> {
        Items { iterator: self.0.into_iter(), is_inert: true }
    }
}

impl Source<Tensor> {
    /// Its rows.
    pub fn items(self) -> Rows {
        Rows(self.0)
    }
}

impl Source<&Tensor> {
    /// Its rows.
    pub fn items(self) -> Rows {
        Rows(self.0.clone())
    }
}

impl<A: Into<Dim>> Ends<A, Dim> {
    /// Its numbers, as `i64` tensors without axes.
    #[track_caller]
    pub fn items(self) -> Rows {
        let start = self.0.into();
        Rows(Tensor::arange((self.1 - start).max(0)) + start)
    }

    /// The same with the end.
    #[track_caller]
    pub fn inclusive(self) -> Rows {
        Ends(self.0, self.1 + 1).items()
    }
}

/// Any other source.
pub trait PlainSource<T: IntoIterator> {
    /// Its items.
    fn items(self) -> Items<T::IntoIter>;
}

impl<T: IntoIterator> PlainSource<T> for Source<T> {
    fn items(self) -> Items<T::IntoIter> {
        Items { iterator: self.0.into_iter(), is_inert: false }
    }
}

/// Any other range.
pub trait PlainEnds<T> {
    /// Its items.
    fn items(self) -> Items<Range<T>>;

    /// The same with the end.
    fn inclusive(self) -> Items<RangeInclusive<T>>;
}

impl<T> PlainEnds<T> for Ends<T, T> {
    fn items(self) -> Items<Range<T>> {
        Items { iterator: self.0..self.1, is_inert: true }
    }

    fn inclusive(self) -> Items<RangeInclusive<T>> {
        Items { iterator: self.0..=self.1, is_inert: true }
    }
}

/// Takes a step from a flow and a state, if the flow says to go on.
fn if_going_on(origin: &Origin, last: Parts, step: &dyn Fn(Parts) -> Option<Parts>) -> Option<Parts> {
    choose(origin, &origin.resume(|| goes_on(&last)), &|goes_on| {
        if goes_on { step(last.clone()) } else { Some(last.clone()) }
    })
}

impl Rows {
    fn scan(self, origin: &Origin, state: Parts, step: &dyn Fn(Tensor, Parts) -> Option<Parts>) -> Option<Parts> {
        scan_parts(origin, state, &Parts::of(&self.0), &|state, row| {
            Some([step(row.build(), state)?, Parts::default()])
        })
    }

    /// Runs `block` on each.
    #[track_caller]
    pub fn each<S: Output, E: Failure>(
        self,
        state: S,
        block: impl FnMut(Tensor, S) -> Result<S, E> + Repeatable,
    ) -> Result<S, E> {
        let escaped = Cell::new(None);
        let step = |row, state: Parts| {
            Some(Parts::of(&block.again()(row, state.build()).map_err(|error| escaped.set(Some(error))).ok()?))
        };
        conclude(self.scan(&Origin::of("for"), Parts::of(&state), &step), &escaped)
    }

    /// The same until a flow says to stop.
    #[track_caller]
    pub fn until<S: Output, X: Output, E: Failure>(
        self,
        _: &Kind<OnTensors>,
        exit: &Exit<X>,
        state: S,
        block: impl FnMut(Tensor, S) -> Result<(Flow<X>, S), E> + Repeatable,
    ) -> Result<(Flow<X>, S), E> {
        let (origin, escaped) = (Origin::of("for"), Cell::new(None));
        let step =
            |row: Tensor, last| if_going_on(&origin, last, &|last| take_step(&block, row.clone(), last, &escaped));
        conclude(self.scan(&origin, origin.resume(|| Parts::of(&(exit.next(), state))), &step), &escaped)
    }
}

fn take_step<T, S: Output, X: Output, E>(
    block: &(impl FnMut(T, S) -> Result<(Flow<X>, S), E> + Repeatable),
    item: T,
    last: Parts,
    escaped: &Cell<Option<E>>,
) -> Option<Parts> {
    let next = Repeatable::again(block)(item, last.build::<(Flow<X>, S)>().1);
    Some(Parts::of(&next.map_err(|error| escaped.set(Some(error))).ok()?))
}

impl<I: Iterator> Items<I> {
    /// Runs `block` on each.
    pub fn each<S, E>(mut self, state: S, mut block: impl FnMut(I::Item, S) -> Result<S, E>) -> Result<S, E> {
        self.iterator.try_fold(state, |state, item| block(item, state))
    }

    /// The same until a flow says to stop.
    #[track_caller]
    pub fn until<K, F, S, X, E>(self, _: &Kind<K>, exit: &Exit<X>, state: S, block: F) -> Result<(Flow<X>, S), E>
    where
        K: EachUntil<I, F, S, X, E>,
        F: FnMut(I::Item, S) -> Result<(Flow<X>, S), E>,
    {
        K::until(self, (exit.next(), state), block)
    }
}

/// What runs a `for` over an iterator, for a kind.
pub trait EachUntil<I, F, S, X, E> {
    /// Runs it.
    #[track_caller]
    fn until(items: Items<I>, first: (Flow<X>, S), block: F) -> Result<(Flow<X>, S), E>;
}

impl<I: Iterator, F: FnMut(I::Item, S) -> Result<(Flow<X>, S), E>, S, X, E> EachUntil<I, F, S, X, E> for OnBools {
    fn until(mut items: Items<I>, mut last: (Flow<X>, S), mut block: F) -> Result<(Flow<X>, S), E> {
        while last.0.goes_on() == Some(true)
            && let Some(item) = items.iterator.next()
        {
            last = block(item, last.1)?;
        }
        Ok(last)
    }
}

/// The most items that each become a branch of the graph. With more, or if they are not [`Inert`], the flow is read after each.
const MAX_UNROLLED: usize = 256;

impl<I: Iterator<Item: Clone>, F, S: Output, X: Output, E: Failure> EachUntil<I, F, S, X, E> for OnTensors
where
    F: FnMut(I::Item, S) -> Result<(Flow<X>, S), E> + Repeatable,
{
    fn until(mut items: Items<I>, mut last: (Flow<X>, S), block: F) -> Result<(Flow<X>, S), E> {
        let is_unrolled = items.is_inert && items.iterator.size_hint().1.is_some_and(|len| len <= MAX_UNROLLED);
        let origin = Origin::of("for");
        loop {
            let read = || origin.run(|| goes_on(&Parts::of(&last.0)).item::<bool>()).unwrap_or(false);
            let known = last.0.goes_on().or_else(|| (!is_unrolled).then(read));
            let Some(item) = (known != Some(false)).then(|| items.iterator.next()).flatten() else { return Ok(last) };
            last = match known {
                Some(_) => block.again()(item, last.1)?,
                None => {
                    let escaped = Cell::new(None);
                    conclude(
                        if_going_on(&origin, Parts::of(&last), &|last| take_step(&block, item.clone(), last, &escaped)),
                        &escaped,
                    )?
                }
            };
        }
    }
}
