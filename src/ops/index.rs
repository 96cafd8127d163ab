//! Reading and adding at the positions that a tensor of integers gives. An index outside `0..size` is an error.

use super::Operand;
use super::operand::{broadcast, expand, promote};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ir::Op;
use crate::shape::guards::{all_equal, at_most, show};
use crate::shape::{Axis, Size, Sizes};
use crate::tensor::{Tensor, apply, operation};

/// The indices as `i64`.
pub(crate) fn positions(indices: &Tensor) -> Result<Tensor> {
    let dtype = indices.ty()?.dtype;
    ensure!(dtype.is_integer(), DType, "indices must be integers, not {dtype}; cast them first");
    Ok(if dtype == DType::U64 { indices.minimum(i64::MAX) } else { indices.clone() }.cast(DType::I64))
}

/// The shape of `x` with that of the indices in place of one axis.
fn spliced(x: &Tensor, axis: usize, indices: &Tensor) -> Result<Sizes> {
    let shape = &x.ty()?.shape;
    Ok(shape[..axis].iter().chain(&indices.ty()?.shape).chain(&shape[axis + 1..]).cloned().collect())
}

/// Cuts `x` down to the shape of the indices on every axis but `spared`.
fn cut_to(x: &Tensor, indices: &Tensor, spared: Option<usize>) -> Result<Tensor> {
    let (shape, wanted) = (&x.ty()?.shape, &indices.ty()?.shape);
    let mut axes = (0..shape.len()).filter(|&axis| Some(axis) != spared);
    let fits = shape.len() == wanted.len() && axes.clone().all(|axis| at_most(&wanted[axis], &shape[axis]));
    ensure!(fits, Shape, "the indices {} must have the rank of {} and be no larger", show(wanted), show(shape));
    axes.try_fold(x.clone(), |x, axis| {
        if shape[axis] == wanted[axis] { Ok(x) } else { x.part(axis, Size::ZERO, wanted[axis].clone()) }
    })
}

/// The row-major positions at which a tensor of `bool`s is true.
fn true_positions(mask: &Tensor) -> Result<Tensor> {
    let flat = mask.flatten(0, -1);
    apply(Op::Nonzero(flat.sum_all().to_dim().size()?), &[&flat])
}

impl Tensor {
    /// The `i64` coordinates of the elements that are not zero, one row for each, in row-major order. It waits for the
    /// device. Under `#[jit]` the number of rows is a symbol that gets its value as the graph runs.
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// let x = Tensor::from_vec(vec![0, 7, 7, 0], [2, 2]);
    /// assert_eq!(x.nonzero().to_vec::<i64>()?, [0, 1, 1, 0]);
    /// assert_eq!(x.masked_select(&x.gt(0)).to_vec::<i32>()?, [7, 7]);
    /// # Ok::<(), sporecast::Error>(())
    /// ```
    #[track_caller]
    pub fn nonzero(&self) -> Tensor {
        operation("nonzero", &[self], || {
            let mut rest = true_positions(&self.cast(DType::Bool))?.unsqueeze(1);
            let mut columns = vec![rest.narrow(1, 0, 0)];
            for axis in (1..self.rank()).rev() {
                columns.push(rest.remainder(self.dim(axis)));
                rest = rest.floor_divide(self.dim(axis));
            }
            columns.extend((self.rank() > 0).then_some(rest));
            columns.reverse();
            Ok(super::concat(&columns, 1))
        })
    }

    /// The elements at which the `bool` mask is true, as a vector; the two broadcast. Its length is found as that of
    /// [`nonzero`](Self::nonzero) is.
    #[track_caller]
    pub fn masked_select(&self, mask: &Tensor) -> Tensor {
        operation("masked_select", &[self, mask], || {
            let dtype = mask.ty()?.dtype;
            ensure!(dtype == DType::Bool, DType, "the mask must be bool, not {dtype}; compare it first, as in `ne(0)`");
            let shape = broadcast(&self.ty()?.shape, &mask.ty()?.shape)?;
            apply(
                Op::IndexSelect(0),
                &[&expand(self, &shape)?.flatten(0, -1), &true_positions(&expand(mask, &shape)?)?],
            )
        })
    }

    /// The slices along an axis at these indices, whose shape takes the place of that axis.
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// let table = Tensor::arange(6).reshape([3, 2]);
    /// let rows = table.index_select(0, &Tensor::from_vec(vec![2, 0], [2]));
    /// assert_eq!(rows.to_vec::<i64>()?, [4, 5, 0, 1]);
    /// # Ok::<(), sporecast::Error>(())
    /// ```
    #[track_caller]
    pub fn index_select(&self, axis: impl Axis, indices: &Tensor) -> Tensor {
        operation("index_select", &[self, indices], || {
            let (axis, _) = self.axis(axis)?;
            apply(Op::IndexSelect(axis), &[self, &positions(indices)?.flatten(0, -1)])?
                .reshaped(spliced(self, axis, indices)?)
        })
    }

    /// This tensor, plus the slices of `updates` at these indices along an axis. `updates` has the shape that
    /// [`index_select`](Self::index_select) would give, and repeated indices add up.
    #[track_caller]
    pub fn index_add(&self, axis: impl Axis, indices: &Tensor, updates: &Tensor) -> Tensor {
        operation("index_add", &[self, indices, updates], || {
            let ((axis, _), dtype) = (self.axis(axis)?, promote(self.dtype(), updates.dtype())?);
            let (shape, wanted) = (&updates.ty()?.shape, spliced(self, axis, indices)?);
            ensure!(
                all_equal(shape, &wanted),
                Shape,
                "the updates must have the shape {}, not {}",
                show(&wanted),
                show(shape)
            );
            let indices = positions(indices)?.flatten(0, -1);
            apply(
                Op::IndexAdd(axis),
                &[&self.cast(dtype), &indices, &updates.cast(dtype).reshaped(spliced(self, axis, &indices)?)?],
            )
        })
    }

    /// Single elements along an axis: for axis 1 of a matrix, `result[i][j] = self[i][indices[i][j]]`.
    #[doc(alias = "gather_elements")]
    #[track_caller]
    pub fn gather(&self, axis: impl Axis, indices: &Tensor) -> Tensor {
        operation("gather", &[self, indices], || {
            let (axis, _) = self.axis(axis)?;
            apply(Op::Gather(axis), &[&cut_to(self, indices, Some(axis))?, &positions(indices)?])
        })
    }

    /// This tensor with each element of `updates` at the place that [`gather`](Self::gather) would read. Of those that
    /// go to one place, the last stays and gets the gradient.
    #[track_caller]
    pub fn scatter(&self, axis: impl Axis, indices: &Tensor, updates: &Tensor) -> Tensor {
        operation("scatter", &[self, indices, updates], || {
            let (places, order) = positions(indices)?.sort(axis, super::Order::Ascending);
            let is_final = self.counting(places.dim(axis)).eq(places.dim(axis) - 1);
            let is_final = is_final.with_trailing_axes(places.rank().saturating_sub(self.axis(axis)?.0 + 1));
            let is_last = places.ne(places.roll(axis, -1)) | is_final;
            let summed = if self.dtype() == DType::Bool { DType::U8 } else { self.dtype() };
            let updates = cut_to(updates, indices, None)?.cast(self.dtype()).cast(summed).gather(axis, &order);
            let placed = |values: Tensor| values.zeros_shaped(self.shape()).scatter_add(axis, &places, &values);
            Ok(self.masked_fill(&placed(is_last.cast(DType::I32)).gt(0), placed(updates.masked_fill(&!is_last, 0))))
        })
    }

    /// This tensor, plus each element of `updates` at the place that [`gather`](Self::gather) would read. Repeated
    /// indices add up.
    #[track_caller]
    pub fn scatter_add(&self, axis: impl Axis, indices: &Tensor, updates: &Tensor) -> Tensor {
        operation("scatter_add", &[self, indices, updates], || {
            let ((axis, size), dtype) = (self.axis(axis)?, promote(self.dtype(), updates.dtype())?);
            let (base, updates) = (self.cast(dtype), cut_to(updates, indices, None)?.cast(dtype));
            let reached = cut_to(&base, indices, Some(axis))?;
            let (shape, wanted) = (&base.ty()?.shape, &indices.ty()?.resized(axis, size).shape);
            if all_equal(shape, wanted) {
                return apply(Op::ScatterAdd(axis), &[&base, &positions(indices)?, &updates]);
            }
            let sums = apply(Op::ScatterAdd(axis), &[&reached.uniform_like(0.0), &positions(indices)?, &updates])?;
            let widen =
                |sums: Tensor, axis: usize| sums.padded(axis, &Size::ZERO, &(&shape[axis] - &wanted[axis]), &0.side());
            Ok(&base + (0..shape.len()).try_fold(sums, widen)?)
        })
    }
}
