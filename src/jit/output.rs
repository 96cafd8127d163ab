//! What a compiled function can return. A result is taken apart when it is traced, and put together again from new
//! tensors on every later call.

use crate::backend::Device;
use crate::cell::{Gradients, Parameter, for_tuples};
use crate::dtype::DType;
use crate::error::Error;
use crate::shape::Dim;
use crate::tensor::Tensor;
use smallvec::SmallVec;
use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

/// A value that a `#[jit]` function or a `construct` can return: tensors, [`Dim`]s, [`Gradients`] and plain values,
/// in tuples, arrays, `Vec`, `Option`, `Box` and maps. `#[derive(Output)]` implements it for structs and enums.
///
/// Plain values are those of the trace. If the call fails, every tensor and size in the result carries the error.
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
    /// The parts, unless it is an `Err`.
    #[doc(hidden)]
    fn parts(&self) -> Option<Parts>;

    #[doc(hidden)]
    fn from_parts(parts: Parts) -> Self;
}

#[diagnostic::do_not_recommend]
impl<T: Output> Return for T {
    fn parts(&self) -> Option<Parts> {
        let mut parts = Parts::default();
        self.take_apart(&mut parts);
        Some(parts)
    }

    fn from_parts(mut parts: Parts) -> Self {
        parts.start_reading();
        T::put_together(&mut parts)
    }
}

#[diagnostic::do_not_recommend]
impl<T: Output, E: From<Error>> Return for Result<T, E> {
    fn parts(&self) -> Option<Parts> {
        self.as_ref().ok()?.parts()
    }

    fn from_parts(mut parts: Parts) -> Self {
        parts.failure.take().map_or_else(|| Ok(T::from_parts(parts)), |error| Err(error.into()))
    }
}

#[derive(Clone)]
pub(super) enum Piece {
    Tensor(Tensor),
    Dim(Dim),
    Parameter(Parameter),
    Plain(Arc<dyn Any + Send + Sync>),
}

/// The leaves of an [`Output`], in order.
#[derive(Default)]
pub struct Parts {
    pub(super) pieces: SmallVec<[Piece; 2]>,
    pub(super) failure: Option<Error>,
}

impl Parts {
    /// The first error that a piece carries.
    pub(super) fn error(&self) -> Option<Error> {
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
            super::report::warn(&format!(
                "a #[jit] call failed, and its result cannot say so; return a `Result`: {error}"
            ));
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
                Clone::clone(plain.downcast_ref::<Self>().expect(MISMATCH))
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
    [] Gradients: (Parameter, Tensor), (parameter, gradient) => parameter, gradient;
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
