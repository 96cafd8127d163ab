//! What a compiled function, a branch or a loop can give. A result is taken apart when it is traced, and put together
//! again from other tensors.

use super::{Parameter, for_tuples};
use crate::backend::Device;
use crate::dtype::DType;
use crate::error::{Error, warn};
use crate::shape::Dim;
use crate::tensor::Tensor;
use smallvec::SmallVec;
use std::any::Any;
use std::borrow::Borrow;
use std::collections::{BTreeMap, HashMap};
use std::fmt::Debug;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

/// A value that a `#[jit]` function or a `construct` can return: tensors, [`Dim`]s, [`Gradients`](super::Gradients) and plain values,
/// in tuples, arrays, `Vec`, `Option`, `Box` and maps. `#[derive(Output)]` implements it for structs and enums.
///
/// If the call fails, every tensor and size in the result carries the error.
#[diagnostic::on_unimplemented(
    message = "compiled code cannot return `{Self}`",
    note = "return tensors, or tuples, `Vec`s, `Option`s or maps of them; for a type of your own, add `#[derive(Output)]`"
)]
pub trait Output: Sized {
    /// Calls `take_apart` on each field in turn.
    fn take_apart(&self, parts: &mut Parts);

    /// Calls `put_together` for each field, in the same order.
    fn put_together(parts: &mut Parts) -> Self;
}

/// The result of a `#[jit]` function: an [`Output`], or a `Result` of one whose error converts from [`Error`].
#[diagnostic::on_unimplemented(
    message = "compiled code cannot return `{Self}`",
    note = "return tensors, or tuples, `Vec`s, `Option`s or maps of them; for a type of your own, add `#[derive(Output)]`",
    note = "in a `Result`, the error type must convert from `sporecast::Error`"
)]
pub trait Return: Sized {
    /// The output itself.
    type Value: Output;
    /// The error of a `Result`, or else [`Error`].
    type Error: From<Error>;

    /// The parts, unless it is an `Err`.
    #[doc(hidden)]
    fn parts(&self) -> Option<Parts>;

    #[doc(hidden)]
    fn from_parts(parts: Parts) -> Self;

    /// A result that has only this error, if no parts are needed to make one.
    #[doc(hidden)]
    fn from_error(error: &Error) -> Option<Self>;

    #[doc(hidden)]
    fn into_result(self) -> Result<Self::Value, Self::Error>;

    #[doc(hidden)]
    const IS_RESULT: bool = false;
}

#[diagnostic::do_not_recommend]
impl<T: Output> Return for T {
    type Value = T;
    type Error = Error;

    fn parts(&self) -> Option<Parts> {
        Some(Parts::of(self))
    }

    fn from_parts(parts: Parts) -> Self {
        parts.build()
    }

    fn from_error(error: &Error) -> Option<Self> {
        let is_tensor = typeid::of::<T>() == typeid::of::<Tensor>();
        is_tensor.then(|| Parts::of(&Tensor::failed(error.clone())).build())
    }

    fn into_result(self) -> Result<T, Error> {
        Parts::of(&self).error().map_or(Ok(self), Err)
    }
}

#[diagnostic::do_not_recommend]
impl<T: Output, E: From<Error>> Return for Result<T, E> {
    type Value = T;
    type Error = E;

    const IS_RESULT: bool = true;

    fn parts(&self) -> Option<Parts> {
        self.as_ref().ok()?.parts()
    }

    fn from_parts(mut parts: Parts) -> Self {
        parts.failure.take().map_or_else(|| Ok(parts.build()), |error| Err(error.into()))
    }

    fn from_error(error: &Error) -> Option<Self> {
        Some(Err(error.clone().into()))
    }

    fn into_result(self) -> Self {
        Ok(self?.into_result()?)
    }
}

pub(crate) trait PlainValue: Any + Debug + Send + Sync {}

impl<T: Any + Debug + Send + Sync> PlainValue for T {}

#[derive(Clone)]
pub(crate) enum Piece {
    Tensor(Tensor),
    Dim(Dim),
    Parameter(Parameter),
    Plain(Arc<dyn PlainValue>),
}

impl Piece {
    /// Whether the two differ in nothing but the elements, shapes and types of tensors.
    pub fn is_like(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Tensor(_), Self::Tensor(_)) => true,
            (Self::Dim(a), Self::Dim(b)) => a == b,
            (Self::Parameter(a), Self::Parameter(b)) => a == b,
            // As text, NaN equals itself and the two zeros differ.
            (Self::Plain(a), Self::Plain(b)) => format!("{a:?}") == format!("{b:?}"),
            _ => false,
        }
    }
}

/// The leaves of an [`Output`], in order.
#[derive(Clone, Default)]
pub struct Parts {
    pub(crate) pieces: SmallVec<[Piece; 2]>,
    pub(crate) failure: Option<Error>,
}

impl Parts {
    pub(crate) fn of(value: &impl Output) -> Self {
        let mut parts = Self::default();
        value.take_apart(&mut parts);
        parts
    }

    /// These are the parts of a `T`.
    #[inline]
    pub(crate) fn build<T: Output>(mut self) -> T {
        self.start_reading();
        T::put_together(&mut self)
    }

    pub(crate) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.pieces.iter().filter_map(|piece| if let Piece::Tensor(tensor) = piece { Some(tensor) } else { None })
    }

    pub(crate) fn dims(&self) -> impl Iterator<Item = Dim> {
        self.pieces.iter().filter_map(|piece| if let Piece::Dim(dim) = piece { Some(*dim) } else { None })
    }

    pub(crate) fn to_tensors(&self) -> Vec<Tensor> {
        self.tensors().cloned().collect()
    }

    /// The same, with the first of these in the places of its tensors.
    pub(crate) fn with(&self, tensors: impl IntoIterator<Item = impl Borrow<Tensor>>) -> Self {
        let mut parts = self.clone();
        let places = parts.pieces.iter_mut().filter(|piece| matches!(piece, Piece::Tensor(_)));
        places.zip(tensors).for_each(|(place, tensor)| *place = Piece::Tensor(tensor.borrow().clone()));
        parts
    }

    /// The parts of a pair.
    pub(crate) fn and(mut self, second: Self) -> Self {
        self.pieces.extend(second.pieces);
        Self { pieces: self.pieces, failure: self.failure.or(second.failure) }
    }

    pub(crate) fn is_like(&self, other: &Self) -> bool {
        self.pieces.len() == other.pieces.len() && self.pieces.iter().zip(&other.pieces).all(|(a, b)| a.is_like(b))
    }

    /// The first error that a piece carries.
    pub(crate) fn error(&self) -> Option<Error> {
        self.pieces.iter().find_map(|piece| match piece {
            Piece::Tensor(tensor) => tensor.ty().err(),
            Piece::Dim(dim) => dim.size().err(),
            _ => None,
        })
    }

    #[inline]
    fn start_reading(&mut self) {
        self.pieces.reverse();
        if let Some(error) = self.failure.take() {
            self.spread(&error);
        }
    }

    fn spread(&mut self, error: &Error) {
        for piece in &mut self.pieces {
            match piece {
                Piece::Tensor(tensor) => *tensor = Tensor::failed(error.clone()),
                Piece::Dim(dim) => *dim = Dim::new(Err(error.clone())),
                _ => {}
            }
        }
        if self.error().is_none() {
            warn(&format!("a call failed, and its result cannot say so; return a `Result`: {error}"));
        }
    }
}

const MISMATCH: &str = "`put_together` must ask for what `take_apart` gave, in the same order";

macro_rules! leaves {
    ($($leaf:ident),*) => {$(
        impl Output for $leaf {
            fn take_apart(&self, parts: &mut Parts) {
                parts.pieces.push(Piece::$leaf(Clone::clone(self)));
            }

            #[inline]
            fn put_together(parts: &mut Parts) -> Self {
                let Some(Piece::$leaf(leaf)) = parts.pieces.pop() else { panic!("{MISMATCH}") };
                leaf
            }
        }
    )*};
}

leaves!(Tensor, Dim, Parameter);

macro_rules! plain {
    ($($ty:ty),*) => {$(
        impl Output for $ty {
            fn take_apart(&self, parts: &mut Parts) {
                parts.pieces.push(Piece::Plain(Arc::new(Clone::clone(self))));
            }

            fn put_together(parts: &mut Parts) -> Self {
                let Some(Piece::Plain(plain)) = parts.pieces.pop() else { panic!("{MISMATCH}") };
                Clone::clone((&*plain as &dyn Any).downcast_ref::<Self>().expect(MISMATCH))
            }
        }
    )*};
}

plain!(bool, char, f32, f64, i8, i16, i32, i64, isize, u8, u16, u32, u64, usize, String, &'static str, DType, Device);

impl Output for () {
    fn take_apart(&self, _: &mut Parts) {}

    fn put_together(_: &mut Parts) {}
}

impl<T: Output> Output for Box<T> {
    fn take_apart(&self, parts: &mut Parts) {
        T::take_apart(self, parts);
    }

    fn put_together(parts: &mut Parts) -> Self {
        Box::new(T::put_together(parts))
    }
}

impl<T: Output> Output for Option<T> {
    fn take_apart(&self, parts: &mut Parts) {
        self.is_some().take_apart(parts);
        self.iter().for_each(|value| value.take_apart(parts));
    }

    fn put_together(parts: &mut Parts) -> Self {
        bool::put_together(parts).then(|| T::put_together(parts))
    }
}

impl<T: Output, const N: usize> Output for [T; N] {
    fn take_apart(&self, parts: &mut Parts) {
        self.iter().for_each(|value| value.take_apart(parts));
    }

    fn put_together(parts: &mut Parts) -> Self {
        std::array::from_fn(|_| T::put_together(parts))
    }
}

macro_rules! collections {
    ($([$($generics:tt)*] $ty:ty: $item:ty, $pattern:pat => $($field:ident),+;)*) => {$(
        impl<$($generics)*> Output for $ty {
            fn take_apart(&self, parts: &mut Parts) {
                self.len().take_apart(parts);
                self.iter().for_each(|$pattern| { $($field.take_apart(parts);)+ });
            }

            fn put_together(parts: &mut Parts) -> Self {
                (0..usize::put_together(parts)).map(|_| <$item>::put_together(parts)).collect()
            }
        }
    )*};
}

collections! {
    [T: Output] Vec<T>: T, value => value;
    [K: Output + Ord, V: Output] BTreeMap<K, V>: (K, V), (key, value) => key, value;
    [K: Output + Eq + Hash, V: Output, S: BuildHasher + Default] HashMap<K, V, S>: (K, V), (key, value) => key, value;
}

macro_rules! tuples {
    ($($T:ident $index:tt)+) => {
        impl<$($T: Output),+> Output for ($($T,)+) {
            fn take_apart(&self, parts: &mut Parts) {
                $(self.$index.take_apart(parts);)+
            }

            fn put_together(parts: &mut Parts) -> Self {
                ($($T::put_together(parts),)+)
            }
        }
    };
}

for_tuples!(tuples);
