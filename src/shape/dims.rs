//! The shape that users hold, and the ways in which they can write one.

use super::{Dim, MAX_AXES, Size, Sizes};
use crate::error::{Error, Operation, Result};
use smallvec::SmallVec;
use std::fmt;

/// The sizes of a tensor's axes. It dereferences to a slice of [`Dim`]s. A failed tensor's shape has no axes, and
/// carries the error into the operation that uses it, as does any size taken from it by index.
///
/// An index beyond the last axis panics, as with any slice. [`Tensor::dim`](crate::Tensor::dim) gives a failed size instead.
#[derive(Clone)]
pub struct Shape {
    dims: SmallVec<[Dim; 4]>,
    error: Option<Error>,
}

impl Shape {
    pub(crate) fn new(sizes: Result<&[Size]>) -> Self {
        match sizes {
            Ok(sizes) => sizes.iter().map(|size| Dim::new(Ok(size.clone()))).collect(),
            Err(error) => {
                Self { dims: SmallVec::from_elem(Dim::new(Err(error.clone())), MAX_AXES), error: Some(error) }
            }
        }
    }

    pub(crate) fn sizes(&self) -> Result<Sizes> {
        self.error.clone().map_or_else(|| self.dims.iter().map(|dim| dim.size()).collect(), Err)
    }

    /// The sizes as numbers. Under `#[jit]` this ties the graph to them, as [`Dim::get`] does.
    #[track_caller]
    pub fn to_vec(&self) -> Vec<usize> {
        let _operation = Operation::enter("Shape::to_vec");
        self.iter().map(|dim| dim.get()).collect()
    }
}

impl std::ops::Deref for Shape {
    type Target = [Dim];

    fn deref(&self) -> &[Dim] {
        if self.error.is_some() { &[] } else { &self.dims }
    }
}

impl<I: std::slice::SliceIndex<[Dim]>> std::ops::Index<I> for Shape {
    type Output = I::Output;

    #[track_caller]
    fn index(&self, index: I) -> &I::Output {
        &self.dims[index]
    }
}

impl IntoIterator for Shape {
    type Item = Dim;
    type IntoIter = std::vec::IntoIter<Dim>;

    fn into_iter(self) -> Self::IntoIter {
        <[Dim]>::to_vec(&self).into_iter()
    }
}

impl<T: Into<Dim>> FromIterator<T> for Shape {
    fn from_iter<I: IntoIterator<Item = T>>(dims: I) -> Self {
        Self { dims: dims.into_iter().map(Into::into).collect(), error: None }
    }
}

impl<S: IntoShape + Clone> PartialEq<S> for Shape {
    #[track_caller]
    fn eq(&self, other: &S) -> bool {
        let _operation = Operation::enter("comparison");
        matches!((self.sizes(), other.clone().into_shape().sizes()), (Ok(a), Ok(b)) if super::guards::all_equal(&a, &b))
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", &**self)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// A way to write a shape: an array, slice or `Vec` of integers or of [`Dim`]s, a tuple that mixes them, or a
/// [`Shape`]. `[]` and `()` are the shape of a single number, and one size alone is that of a vector.
pub trait IntoShape {
    /// The shape.
    fn into_shape(self) -> Shape;
}

impl IntoShape for Shape {
    fn into_shape(self) -> Shape {
        self
    }
}

impl<S: IntoShape + Clone> IntoShape for &S {
    fn into_shape(self) -> Shape {
        self.clone().into_shape()
    }
}

impl<T: Into<Dim> + Copy> IntoShape for &[T] {
    fn into_shape(self) -> Shape {
        self.iter().copied().collect()
    }
}

impl<T: Into<Dim>> IntoShape for Vec<T> {
    fn into_shape(self) -> Shape {
        self.into_iter().collect()
    }
}

// One element type for the empty array, so that `[]` needs no annotation.
impl IntoShape for [usize; 0] {
    fn into_shape(self) -> Shape {
        self.into_iter().collect()
    }
}

impl IntoShape for () {
    fn into_shape(self) -> Shape {
        [].into_shape()
    }
}

macro_rules! vectors {
    ($($len:ty),*) => {$(
        impl IntoShape for $len {
            fn into_shape(self) -> Shape {
                [self].into_shape()
            }
        }
    )*};
}

vectors!(Dim, usize, i32, i64);

macro_rules! shapes {
    ($($rank:literal: $($T:ident $index:tt)+;)*) => {$(
        impl<T: Into<Dim>> IntoShape for [T; $rank] {
            fn into_shape(self) -> Shape {
                self.into_iter().collect()
            }
        }

        impl<$($T: Into<Dim>),+> IntoShape for ($($T,)+) {
            fn into_shape(self) -> Shape {
                [$(self.$index.into()),+].into_shape()
            }
        }
    )*};
}

shapes! {
    1: A 0;
    2: A 0 B 1;
    3: A 0 B 1 C 2;
    4: A 0 B 1 C 2 D 3;
    5: A 0 B 1 C 2 D 3 E 4;
    6: A 0 B 1 C 2 D 3 E 4 F 5;
    7: A 0 B 1 C 2 D 3 E 4 F 5 G 6;
    8: A 0 B 1 C 2 D 3 E 4 F 5 G 6 H 7;
    9: A 0 B 1 C 2 D 3 E 4 F 5 G 6 H 7 I 8;
    10: A 0 B 1 C 2 D 3 E 4 F 5 G 6 H 7 I 8 J 9;
    11: A 0 B 1 C 2 D 3 E 4 F 5 G 6 H 7 I 8 J 9 K 10;
    12: A 0 B 1 C 2 D 3 E 4 F 5 G 6 H 7 I 8 J 9 K 10 L 11;
}

macro_rules! long_arrays {
    ($($len:literal)*) => {$(
        impl<T: Into<Dim>> IntoShape for [T; $len] {
            fn into_shape(self) -> Shape {
                self.into_iter().collect()
            }
        }
    )*};
}

// One implementation for every length would leave the type of `[]` open.
long_arrays!(13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32);

/// A [`Shape`] from a list of any length that mixes integers and [`Dim`]s, which a Rust array cannot.
///
/// ```
/// # use sporecast::prelude::*;
/// let x = Tensor::zeros([2, 6, 4]);
/// let (batch, len, _) = x.dims3();
/// assert_eq!(x.reshape(sporecast::shape![batch, len / 2, -1]).shape().to_vec(), [2, 3, 8]);
/// ```
#[macro_export]
macro_rules! shape {
    ($($size:expr),* $(,)?) => {
        <$crate::Shape as ::core::iter::FromIterator<$crate::Dim>>::from_iter([$($crate::Dim::from($size)),*])
    };
}
