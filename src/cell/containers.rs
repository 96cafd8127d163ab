//! [`Argument`] and [`Cell`] for the types of the language, the standard library and the layers below.

use super::walk::Skip;
use super::{Argument, Cell, Item, Walk};
use crate::backend::Device;
use crate::dtype::DType;
use crate::ops::precision::Policy;
use crate::ops::{Conv2dOptions, Interpolation, Order, PadMode, Padding, Pool2dOptions};
use crate::shape::{Dim, Shape};
use crate::tensor::Tensor;
use half::{bf16, f16};
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fmt::Display;
use std::sync::Arc;

impl Argument for Tensor {
    #[inline]
    fn walk(&self, walk: &mut Walk<'_>) {
        walk.item(Item::Tensor(self));
    }
}

macro_rules! plain {
    ($(|$value:ident| $key:expr => $($ty:ty),+;)*) => {$($(
        impl Argument for $ty {
            #[inline]
            fn walk(&self, walk: &mut Walk<'_>) {
                let $value = self;
                walk.key(&$key);
            }
        }
    )+)*};
}

plain! {
    |value| value => (), bool, char, str, String, i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize;
    |value| value => std::path::Path, std::path::PathBuf, std::ops::Range<usize>;
    |value| value => DType, Padding, Policy, PadMode, Interpolation, Order, Conv2dOptions, Pool2dOptions;
    |value| value => crate::ops::Conv3dOptions, crate::ops::Tie;
    |value| value.to_bits() => f16, bf16, f32, f64;
    |value| value.example() => Dim;
    |value| value.iter().map(|dim| dim.example()).collect::<Vec<_>>() => Shape;
}

impl Argument for Device {
    fn walk(&self, walk: &mut Walk<'_>) {
        walk.local(|walk| walk.key(self));
    }
}

impl Argument for fn(&Tensor) -> Tensor {
    fn walk(&self, walk: &mut Walk<'_>) {
        walk.local(|walk| walk.key(self));
    }
}

impl<T: ?Sized> Argument for std::marker::PhantomData<T> {
    fn walk(&self, _: &mut Walk<'_>) {}
}

impl Cell for () {}

macro_rules! pointers {
    ($($pointer:ty: $skip:expr),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<T: Argument + ?Sized> Argument for $pointer {
            #[inline]
            fn walk(&self, walk: &mut Walk<'_>) {
                if !walk.skips($skip) {
                    T::walk(self, walk);
                }
            }
        }

        impl<T: Cell + ?Sized> Cell for $pointer {}
    )*};
}

pointers!(&T: Skip::SHARED, Box<T>: Skip::empty(), Arc<T>: Skip::SHARED);

impl<T: Argument> Argument for Option<T> {
    #[inline]
    fn walk(&self, walk: &mut Walk<'_>) {
        walk.key(&self.is_some());
        self.iter().for_each(|value| value.walk(walk));
    }
}

impl<T: Cell> Cell for Option<T> {}

impl<T: Argument, E: Argument> Argument for Result<T, E> {
    fn walk(&self, walk: &mut Walk<'_>) {
        walk.key(&self.is_ok());
        match self {
            Ok(value) => value.walk(walk),
            Err(error) => error.walk(walk),
        }
    }
}

/// As a failed tensor, so a call that is given one runs eagerly.
impl Argument for crate::Error {
    fn walk(&self, walk: &mut Walk<'_>) {
        Tensor::failed(self.clone()).walk(walk);
    }
}

macro_rules! sequences {
    ($($sequence:ty $(, $len:ident)?;)*) => {$(
        impl<T: Argument $(, const $len: usize)?> Argument for $sequence {
            fn walk(&self, walk: &mut Walk<'_>) {
                walk.key(&self.len());
                self.iter().enumerate().for_each(|(index, value)| walk.field(index, value));
            }
        }

        impl<T: Cell $(, const $len: usize)?> Cell for $sequence {}
    )*};
}

sequences! { [T]; Vec<T>; VecDeque<T>; [T; N], N; }

fn walk_entries<'a, K: Argument + Display + 'a, V: Argument + 'a>(
    entries: impl ExactSizeIterator<Item = (&'a K, &'a V)>,
    walk: &mut Walk<'_>,
) {
    walk.key(&entries.len());
    for (key, value) in entries {
        key.walk(walk);
        walk.field(key, value);
    }
}

impl<K: Argument + Display, V: Argument> Argument for BTreeMap<K, V> {
    fn walk(&self, walk: &mut Walk<'_>) {
        walk_entries(self.iter(), walk);
    }
}

/// Code can see the order of its entries, so that is part of the key: equal `BTreeMap`s share a graph, but equal
/// `HashMap`s may not. Parameters are listed in the order of their keys.
impl<K: Argument + Display + Ord, V: Argument, S> Argument for HashMap<K, V, S> {
    fn walk(&self, walk: &mut Walk<'_>) {
        walk.local(|walk| self.keys().for_each(|key| walk.field("(order)", key)));
        walk_entries(self.iter().collect::<BTreeMap<_, _>>().into_iter(), walk);
    }
}

impl<K: Argument + Display + Send + Sync, V: Cell> Cell for BTreeMap<K, V> {}
impl<K: Argument + Display + Ord + Send + Sync, V: Cell, S: Send + Sync> Cell for HashMap<K, V, S> {}

macro_rules! tuples {
    ($($T:ident $index:tt)+) => {
        impl<$($T: Argument),+> Argument for ($($T,)+) {
            fn walk(&self, walk: &mut Walk<'_>) {
                $(walk.field($index, &self.$index);)+
            }
        }

        impl<$($T: Cell),+> Cell for ($($T,)+) {}
    };
}

/// Calls a macro with the types and positions of each size of tuple.
macro_rules! for_tuples {
    ($macro:ident) => {
        $macro!(A 0);
        $macro!(A 0 B 1);
        $macro!(A 0 B 1 C 2);
        $macro!(A 0 B 1 C 2 D 3);
        $macro!(A 0 B 1 C 2 D 3 E 4);
        $macro!(A 0 B 1 C 2 D 3 E 4 F 5);
        $macro!(A 0 B 1 C 2 D 3 E 4 F 5 G 6);
        $macro!(A 0 B 1 C 2 D 3 E 4 F 5 G 6 H 7);
    };
}

pub(crate) use for_tuples;

for_tuples!(tuples);
