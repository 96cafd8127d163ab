//! Larger tensors from parts.

use super::operand::promote;
use super::split::beside;
use super::{Operand, Side};
use crate::dtype::Number;
use crate::error::{Result, ensure, error};
use crate::ir::{Op, Span};
use crate::shape::guards::{all_equal, at_most, show};
use crate::shape::{Axis, Dim, Size};
use crate::tensor::{Tensor, apply, operation};
use std::borrow::Borrow;

fn first<'a>(parts: &[&'a Tensor]) -> Result<&'a Tensor> {
    parts.first().copied().ok_or_else(|| error!(Value, "there must be at least one tensor to join"))
}

/// Joins tensors along an axis. Their other sizes must be equal; their types are promoted.
///
/// ```
/// # use sporecast::prelude::*;
/// let (a, b) = (Tensor::ones([2, 3]), Tensor::zeros([2, 1]));
/// assert_eq!(ops::concat(&[&a, &b], 1).shape().to_vec(), [2, 4]);
/// ```
#[doc(alias = "cat")]
#[track_caller]
pub fn concat(parts: &[impl Borrow<Tensor>], axis: impl Axis) -> Tensor {
    let parts: Vec<&Tensor> = parts.iter().map(Borrow::borrow).collect();
    operation("concat", &parts, || concatenated(&parts, axis.index()))
}

fn concatenated(parts: &[&Tensor], axis: i64) -> Result<Tensor> {
    let (axis, _) = first(parts)?.axis(axis)?;
    let dtype = parts.iter().try_fold(parts[0].dtype(), |dtype, part| promote(dtype, part.dtype()))?;
    let split = parts.iter().copied().find(|part| part.is_split());
    let parts = parts.iter().map(|part| Ok(beside(part, split)?.cast(dtype))).collect::<Result<Vec<_>>>()?;
    apply(Op::Concat(axis), &parts.iter().collect::<Vec<_>>())
}

/// Joins tensors of one shape along a new axis.
#[track_caller]
pub fn stack(parts: &[impl Borrow<Tensor>], axis: impl Axis) -> Tensor {
    let parts: Vec<&Tensor> = parts.iter().map(Borrow::borrow).collect();
    operation("stack", &parts, || stacked(&parts, axis.index()))
}

fn stacked(parts: &[&Tensor], axis: i64) -> Result<Tensor> {
    let shape = &first(parts)?.ty()?.shape;
    for part in parts {
        let sizes = &part.ty()?.shape;
        ensure!(all_equal(sizes, shape), Shape, "the shapes {} and {} must be equal", show(shape), show(sizes));
    }
    Ok(concat(&parts.iter().map(|part| part.unsqueeze(axis)).collect::<Vec<_>>(), axis))
}

impl Tensor {
    /// Surrounds the last axes with `value`. `amounts` has a pair, before and after, for each of them in order.
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// let images = Tensor::ones([8, 3, 28, 28]);
    /// assert_eq!(images.pad(&[(2, 2), (0, 1)], 0.0).shape().to_vec(), [8, 3, 32, 29]);
    /// ```
    #[track_caller]
    pub fn pad(&self, amounts: &[(impl Into<Dim> + Copy, impl Into<Dim> + Copy)], value: impl Operand) -> Tensor {
        operation("pad", &[self], || {
            amounts.iter().zip(self.padded_axes(amounts.len())?).try_fold(
                self.clone(),
                |x, (&(before, after), axis)| {
                    x.padded(axis, &before.into().size()?, &after.into().size()?, &value.side())
                },
            )
        })
    }

    /// Along one axis alone.
    pub(crate) fn pad_axis(&self, axis: usize, [before, after]: [Dim; 2], value: impl Operand) -> Tensor {
        let amounts =
            (axis..self.rank()).map(|other| if other == axis { (before, after) } else { (0.into(), 0.into()) });
        self.pad(&Vec::from_iter(amounts), value)
    }

    pub(super) fn padded_axes(&self, axes: usize) -> Result<std::ops::Range<usize>> {
        let rank = self.ty()?.rank();
        ensure!(axes <= rank, Shape, "there are amounts for {axes} axes, but the tensor has {rank}");
        Ok(rank - axes..rank)
    }

    pub(super) fn padded(&self, axis: usize, before: &Size, after: &Size, value: &Side) -> Result<Tensor> {
        let positive = at_most(&Size::ZERO, before) && at_most(&Size::ZERO, after);
        ensure!(positive, Value, "cannot pad by {before} and {after}; use `slice` to remove elements");
        let ty = self.ty()?;
        if (before, after) == (&Size::ZERO, &Size::ZERO) {
            return Ok(self.clone());
        }
        if matches!(value, Side::Number(number) if number.cast(ty.dtype) == Number::Int(0).cast(ty.dtype)) {
            let len = &(before + &ty.shape[axis]) + after;
            return apply(Op::Unslice(Span { axis, start: before.clone(), step: 1, len }), &[self]);
        }
        let edge = |len: &Size| value.expanded(ty.dtype, &ty.resized(axis, len.clone()).shape, self.device());
        apply(Op::Concat(axis), &[&*edge(before)?, self, &*edge(after)?])
    }
}
