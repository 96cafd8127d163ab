//! Several axes at once, by positions and Rust's ranges.

use super::{Operand, SliceRange, concat};
use crate::error::{Result, ensure};
use crate::shape::Dim;
use crate::tensor::{Tensor, operation};

/// What is taken of one axis. It cannot be named outside the crate, which seals the traits.
#[derive(Clone, Copy)]
pub enum Pick {
    At(Dim),
    Range(Bounds),
}

#[derive(Clone, Copy)]
pub struct Bounds(Option<Dim>, Option<Dim>);

impl SliceRange for Bounds {
    fn bounds(self) -> (Option<Dim>, Option<Dim>) {
        (self.0, self.1)
    }
}

/// A position, which removes its axis as [`Tensor::select`] does, or a range, as in [`Tensor::slice`].
pub trait Subscript {
    #[doc(hidden)]
    fn pick(self) -> Pick;
}

impl<R: SliceRange> Subscript for R {
    fn pick(self) -> Pick {
        let (start, end) = self.bounds();
        Pick::Range(Bounds(start, end))
    }
}

macro_rules! positions {
    ($($ty:ty),*) => {$(
        impl Subscript for $ty {
            fn pick(self) -> Pick {
                Pick::At(self.into())
            }
        }
    )*};
}

positions!(Dim, i32, i64, isize, usize);

/// A [`Subscript`] for the first axis, or a tuple of them for the first few.
pub trait Subscripts {
    #[doc(hidden)]
    fn picks(self) -> Vec<Pick>;
}

impl<S: Subscript> Subscripts for S {
    fn picks(self) -> Vec<Pick> {
        vec![self.pick()]
    }
}

macro_rules! tuples {
    ($($($T:ident $index:tt)+;)*) => {$(
        impl<$($T: Subscript),+> Subscripts for ($($T,)+) {
            fn picks(self) -> Vec<Pick> {
                vec![$(self.$index.pick()),+]
            }
        }
    )*};
}

tuples! { A 0; A 0 B 1; A 0 B 1 C 2; A 0 B 1 C 2 D 3; A 0 B 1 C 2 D 3 E 4; A 0 B 1 C 2 D 3 E 4 F 5; }

impl Tensor {
    /// What Python writes as `x[0, :, 1:3]`. It is a view.
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// let x = Tensor::arange(6).reshape([2, 3]);
    /// assert_eq!(x.i((-1, 1..)).to_vec::<i64>()?, [4, 5]);
    /// assert_eq!(x.slice_assign((.., 0), -1).to_vec::<i64>()?, [-1, 1, 2, -1, 4, 5]);
    /// # Ok::<(), sporecast::Error>(())
    /// ```
    #[doc(alias = "index")]
    #[track_caller]
    pub fn i(&self, subscripts: impl Subscripts) -> Tensor {
        operation("i", &[self], || {
            let picks = self.picks(subscripts)?;
            Ok(picks.iter().enumerate().rev().fold(self.clone(), |x, (axis, pick)| x.picked(axis, *pick)))
        })
    }

    /// A copy in which the part that [`i`](Self::i) would give is `value`, which broadcasts to it and takes this
    /// tensor's type.
    #[track_caller]
    pub fn slice_assign(&self, subscripts: impl Subscripts, value: impl Operand) -> Tensor {
        operation("slice_assign", &[self], || self.assigned(0, &self.picks(subscripts)?, &value))
    }

    fn picks(&self, subscripts: impl Subscripts) -> Result<Vec<Pick>> {
        let (picks, rank) = (subscripts.picks(), self.ty()?.rank());
        ensure!(picks.len() <= rank, Shape, "there are {} subscripts for {rank} axes", picks.len());
        Ok(picks)
    }

    fn picked(&self, axis: usize, pick: Pick) -> Tensor {
        match pick {
            Pick::At(position) => self.select(axis, position),
            Pick::Range(Bounds(None, None)) => self.clone(),
            Pick::Range(bounds) => self.slice(axis, bounds),
        }
    }

    fn assigned(&self, axis: usize, picks: &[Pick], value: &dyn Operand) -> Result<Tensor> {
        let Some((&pick, rest)) = picks.split_first() else {
            let ty = self.ty()?;
            return Ok(value.side().expanded(ty.dtype, &ty.shape, self.device())?.into_owned());
        };
        let part = self.picked(axis, pick);
        let (start, part) = match pick {
            Pick::At(position) => (position, part.assigned(axis, rest, value)?.unsqueeze(axis)),
            Pick::Range(Bounds(None, None)) => return part.assigned(axis + 1, rest, value),
            Pick::Range(Bounds(start, _)) => (start.unwrap_or(0.into()), part.assigned(axis + 1, rest, value)?),
        };
        let before = self.slice(axis, ..start);
        let end = before.dim(axis) + part.dim(axis);
        Ok(concat(&[before, part, self.narrow(axis, end, self.dim(axis) - end)], axis))
    }
}
