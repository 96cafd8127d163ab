//! Several axes at once, by positions, Rust's ranges, and tensors of indices or `bool`s.

use super::operand::{broadcast, expand};
use super::{Operand, SliceRange, concat, positions};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::shape::{Dim, Sizes};
use crate::tensor::{Tensor, operation};

/// What is taken of one axis. It cannot be named outside the crate, which seals the traits.
#[derive(Clone)]
pub enum Pick {
    At(Dim),
    Range(Bounds),
    Tensor(Tensor),
}

impl Pick {
    /// The number of axes that it applies to.
    fn axes(&self) -> usize {
        if let Some(mask) = self.mask() { mask.rank() } else { 1 }
    }

    fn mask(&self) -> Option<&Tensor> {
        if let Self::Tensor(mask) = self { Some(mask).filter(|mask| mask.dtype() == DType::Bool) } else { None }
    }
}

#[derive(Clone, Copy)]
pub struct Bounds(Option<Dim>, Option<Dim>);

impl SliceRange for Bounds {
    fn bounds(self) -> (Option<Dim>, Option<Dim>) {
        (self.0, self.1)
    }
}

/// A position, which removes its axis as [`Tensor::select`] does, a range, as in [`Tensor::slice`], a tensor of
/// indices, or a `bool` mask over as many axes as it has.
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

impl Subscript for Tensor {
    fn pick(self) -> Pick {
        Pick::Tensor(self)
    }
}

impl Subscript for &Tensor {
    fn pick(self) -> Pick {
        self.clone().pick()
    }
}

macro_rules! integers {
    ($($ty:ty),*) => {$(
        impl Subscript for $ty {
            fn pick(self) -> Pick {
                Pick::At(self.into())
            }
        }
    )*};
}

integers!(Dim, i32, i64, isize, usize);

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
    /// What PyTorch writes as `x[0, :, 1:3]`, `x[rows, columns]` or `x[mask]`. Without tensors, it is a view.
    ///
    /// Tensors of indices broadcast together, and their shape takes the place of their axes, or comes first if a range lies
    /// between those. A mask stands for the indices at which it is true.
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// let x = Tensor::arange(6).reshape([2, 3]);
    /// assert_eq!(x.i((-1, 1..)).to_vec::<i64>()?, [4, 5]);
    /// assert_eq!(x.i((Tensor::from([1, 0]), Tensor::from([0, 2]))).to_vec::<i64>()?, [3, 2]);
    /// assert_eq!(x.slice_assign((.., 0), -1).to_vec::<i64>()?, [-1, 1, 2, -1, 4, 5]);
    /// assert_eq!(x.slice_assign(x.gt(3), 0).to_vec::<i64>()?, [0, 1, 2, 3, 0, 0]);
    /// # Ok::<(), sporecast::Error>(())
    /// ```
    #[doc(alias = "index")]
    #[track_caller]
    pub fn i(&self, subscripts: impl Subscripts) -> Tensor {
        operation("i", &[self], || self.subscripted(&self.picks(subscripts)?))
    }

    /// A copy in which the part that [`i`](Self::i) would give is `value`, which broadcasts to it and takes this
    /// tensor's type. Where indices repeat, the last value stays.
    #[doc(alias = "index_put")]
    #[track_caller]
    pub fn slice_assign(&self, subscripts: impl Subscripts, value: impl Operand) -> Tensor {
        operation("slice_assign", &[self], || {
            let (picks, is_single) = (self.picks(subscripts)?, value.side().tensor().is_none_or(|x| x.rank() == 0));
            match picks.first().and_then(Pick::mask).filter(|_| is_single && picks.len() == 1) {
                Some(mask) => {
                    self.check_mask(0, mask)?;
                    Ok(self.masked_fill(&mask.with_trailing_axes(self.rank().saturating_sub(mask.rank())), value))
                }
                None if picks.iter().any(|pick| matches!(pick, Pick::Tensor(_))) => {
                    let [places, values] = self.places_and_values(&picks, &value)?;
                    Ok(self.flatten(0, -1).scatter(0, &places, &values).reshape(self.shape()))
                }
                None => self.assigned(0, &picks, &value),
            }
        })
    }

    /// As [`slice_assign`](Self::slice_assign), but `value` is added, as often as an index repeats.
    #[track_caller]
    pub fn slice_add(&self, subscripts: impl Subscripts, value: impl Operand) -> Tensor {
        operation("slice_add", &[self], || {
            let [places, values] = self.places_and_values(&self.picks(subscripts)?, &value)?;
            Ok(self.flatten(0, -1).index_add(0, &places, &values).reshape(self.shape()))
        })
    }

    fn picks(&self, subscripts: impl Subscripts) -> Result<Vec<Pick>> {
        let (picks, rank) = (subscripts.picks(), self.ty()?.rank());
        let count = picks.iter().map(Pick::axes).sum::<usize>();
        ensure!(count <= rank, Shape, "there are {count} subscripts for {rank} axes");
        Ok(picks)
    }

    fn check_mask(&self, axis: usize, mask: &Tensor) -> Result<()> {
        let (given, shape) = (mask.shape(), self.shape());
        ensure!(mask.rank() > 0, Shape, "a mask needs at least one axis");
        let wanted = &shape[axis..axis + mask.rank()];
        ensure!(given == wanted, Shape, "the mask {given} does not fit the axes {wanted:?}");
        Ok(())
    }

    fn subscripted(&self, picks: &[Pick]) -> Result<Tensor> {
        let (mut x, mut axis, mut indices) = (self.clone(), 0, Vec::new());
        for pick in picks {
            match pick {
                Pick::At(position) => x = x.select(axis, *position).into_checked()?,
                Pick::Range(bounds) => x = x.ranged(axis, *bounds).into_checked()?,
                Pick::Tensor(mask) if mask.dtype() == DType::Bool => {
                    x.check_mask(axis, mask)?;
                    indices.extend((axis..).zip(mask.nonzero().into_checked()?.unbind(1)));
                }
                Pick::Tensor(tensor) => indices.push((axis, positions(tensor)?)),
            }
            axis += if matches!(pick, Pick::At(_)) { 0 } else { pick.axes() };
        }
        x.indexed(&indices)
    }

    /// At the indices of these axes, which ascend.
    pub(crate) fn indexed(&self, indices: &[(usize, Tensor)]) -> Result<Tensor> {
        let (first, last) = match indices {
            [] => return Ok(self.clone()),
            [(axis, only)] => return Ok(self.index_select(*axis, only)),
            [(first, _), .., (last, _)] => (*first, *last),
        };
        let shape = indices.iter().try_fold(Sizes::new(), |shape, (_, x)| broadcast(&shape, &x.ty()?.shape))?;
        let mut places = expand(&indices[0].1.zeros_shaped(()), &shape)?;
        for (axis, given) in indices {
            // The look-up fails for an index that its own axis lacks.
            places = places * self.dim(*axis) + self.counting(self.dim(*axis)).index_select(0, given);
        }
        if last - first == indices.len() - 1 {
            return Ok(self.flatten(first, last).index_select(first, &places));
        }
        let axes = Vec::from_iter(indices.iter().map(|(axis, _)| *axis));
        let order = Vec::from_iter(axes.iter().copied().chain((0..self.rank()).filter(|axis| !axes.contains(axis))));
        Ok(self.permute(order).flatten(0, axes.len() - 1).index_select(0, &places))
    }

    /// The row-major positions of a part, and a value for each, as vectors.
    fn places_and_values(&self, picks: &[Pick], value: &dyn Operand) -> Result<[Tensor; 2]> {
        let places = self.counting(self.numel()).reshape(self.shape()).subscripted(picks)?;
        let values = value.side().expanded(self.dtype(), &places.ty()?.shape, self.device())?.flatten(0, -1);
        Ok([places.flatten(0, -1), values])
    }

    fn ranged(&self, axis: usize, bounds: Bounds) -> Tensor {
        if let Bounds(None, None) = bounds { self.clone() } else { self.slice(axis, bounds) }
    }

    /// For positions and ranges alone.
    fn assigned(&self, axis: usize, picks: &[Pick], value: &dyn Operand) -> Result<Tensor> {
        let (start, part) = match *picks {
            [Pick::At(position), ref rest @ ..] => {
                (position, self.select(axis, position).assigned(axis, rest, value)?.unsqueeze(axis))
            }
            [Pick::Range(Bounds(None, None)), ref rest @ ..] => return self.assigned(axis + 1, rest, value),
            [Pick::Range(bounds), ref rest @ ..] => {
                (bounds.0.unwrap_or(0.into()), self.slice(axis, bounds).assigned(axis + 1, rest, value)?)
            }
            _ => {
                let ty = self.ty()?;
                return Ok(value.side().expanded(ty.dtype, &ty.shape, self.device())?.into_owned());
            }
        };
        let before = self.slice(axis, ..start);
        let end = before.dim(axis) + part.dim(axis);
        Ok(concat(&[before, part, self.narrow(axis, end, self.dim(axis) - end)], axis))
    }
}
