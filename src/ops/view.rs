//! Other arrangements of the same elements. They share the tensor's memory wherever strides can express them.

use super::operand::expand;
use crate::error::{Result, ensure};
use crate::ir::Op;
use crate::shape::guards::{equal, show};
use crate::shape::{Axes, Axis, AxisList, IntoShape, Size, fill_in, is_open, product, resolve_axes, resolve_axis};
use crate::tensor::{Tensor, apply, operation};

impl Tensor {
    /// With so many axes of size 1 at the end, so that it broadcasts along them.
    #[track_caller]
    pub(crate) fn with_trailing_axes(&self, count: usize) -> Tensor {
        (0..count).fold(self.clone(), |x, _| x.unsqueeze(-1))
    }

    #[inline(never)]
    pub(crate) fn reshaped(&self, shape: impl IntoIterator<Item = Size>) -> Result<Tensor> {
        apply(Op::Reshape(shape.into_iter().collect()), &[self])
    }

    /// A second handle that gradients pass through.
    pub(crate) fn alias(&self) -> Result<Tensor> {
        self.reshaped(self.ty()?.shape.clone())
    }

    /// The elements, in row-major order, under another shape. One size may be -1, for whatever is left.
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// let x = Tensor::zeros([2, 3, 4]);
    /// assert_eq!(x.reshape((x.dim(0), -1)).shape().to_vec(), [2, 12]);
    /// ```
    #[track_caller]
    pub fn reshape(&self, shape: impl IntoShape) -> Tensor {
        let shape = shape.into_shape();
        operation("reshape", &[self], || self.reshaped(fill_in(shape.sizes()?, &self.ty()?.len())?))
    }

    /// Merges the axes from `first` to `last`, both included, into one.
    #[track_caller]
    pub fn flatten(&self, first: impl Axis, last: impl Axis) -> Tensor {
        operation("flatten", &[self], || self.flattened(first.index(), last.index()))
    }

    fn flattened(&self, first: i64, last: i64) -> Result<Tensor> {
        let mut shape = self.ty()?.shape.clone();
        shape.resize(shape.len().max(1), Size::ONE);
        let (first, last) = (resolve_axis(first, shape.len())?, resolve_axis(last, shape.len())?);
        ensure!(first <= last, Shape, "the first axis, {first}, comes after the last, {last}");
        shape[first] = product(&shape[first..=last]);
        shape.drain(first + 1..=last);
        self.reshaped(shape)
    }

    /// Splits an axis into several of these sizes, of which one may be -1.
    #[track_caller]
    pub fn unflatten(&self, axis: impl Axis, sizes: impl IntoShape) -> Tensor {
        let sizes = sizes.into_shape();
        operation("unflatten", &[self], || {
            let ((axis, len), shape) = (self.axis(axis)?, &self.ty()?.shape);
            let sizes = fill_in(sizes.sizes()?, &len)?;
            ensure!(
                equal(&product(&sizes), &len),
                Shape,
                "cannot arrange the {len} elements of axis {axis} as {}",
                show(&sizes)
            );
            self.reshaped(shape[..axis].iter().chain(&sizes).chain(&shape[axis + 1..]).cloned())
        })
    }

    /// Adds an axis of size 1, which is `axis` of the result.
    #[doc(alias = "expand_dims")]
    #[track_caller]
    pub fn unsqueeze(&self, axis: impl Axis) -> Tensor {
        operation("unsqueeze", &[self], || {
            let mut shape = self.ty()?.shape.clone();
            shape.insert(resolve_axis(axis.index(), shape.len() + 1)?, Size::ONE);
            self.reshaped(shape)
        })
    }

    /// Removes one axis or several. Each must have size 1.
    #[track_caller]
    pub fn squeeze(&self, axes: impl Axes) -> Tensor {
        operation("squeeze", &[self], || self.squeezed(&axes.indices()))
    }

    fn squeezed(&self, axes: &[i64]) -> Result<Tensor> {
        let shape = &self.ty()?.shape;
        let axes = resolve_axes(axes, shape.len())?;
        for &axis in &axes {
            ensure!(equal(&shape[axis], &Size::ONE), Shape, "axis {axis} has size {}, not 1", shape[axis]);
        }
        self.reshaped((0..shape.len()).filter(|axis| !axes.contains(axis)).map(|axis| shape[axis].clone()))
    }

    /// Reorders the axes: axis `i` of the result is axis `axes[i]` of this tensor.
    #[track_caller]
    pub fn permute(&self, axes: impl Axes) -> Tensor {
        operation("permute", &[self], || apply(Op::Permute(resolve_axes(&axes.indices(), self.ty()?.rank())?), &[self]))
    }

    /// Swaps two axes.
    #[track_caller]
    pub fn transpose(&self, a: impl Axis, b: impl Axis) -> Tensor {
        operation("transpose", &[self], || self.transposed(a.index(), b.index()))
    }

    fn transposed(&self, a: i64, b: i64) -> Result<Tensor> {
        let mut axes: AxisList = (0..self.ty()?.rank()).collect();
        let (a, b) = (resolve_axis(a, axes.len())?, resolve_axis(b, axes.len())?);
        axes.swap(a, b);
        if a == b { Ok(self.clone()) } else { apply(Op::Permute(axes), &[self]) }
    }

    /// Swaps the last two axes.
    #[track_caller]
    pub fn t(&self) -> Tensor {
        operation("t", &[self], || Ok(self.transpose(-2, -1)))
    }

    /// Repeats axes of size 1, and adds axes in front, to reach `shape`. A size of -1 keeps the axis as it is.
    #[doc(alias = "expand")]
    #[track_caller]
    pub fn broadcast_to(&self, shape: impl IntoShape) -> Tensor {
        let shape = shape.into_shape();
        operation("broadcast_to", &[self], || {
            let mut shape = shape.sizes()?;
            for (size, len) in
                shape.iter_mut().rev().zip(self.ty()?.shape.iter().rev()).filter(|(size, _)| is_open(size))
            {
                *size = len.clone();
            }
            expand(self, &shape)
        })
    }
}
