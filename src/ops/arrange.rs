//! Tensors whose elements are those of another, mirrored, shifted, repeated or masked.

use super::concat;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ir::{Op, Span};
use crate::shape::{Axes, Axis, Dim, IntoShape, resolve_axes};
use crate::tensor::{Tensor, apply, operation};

/// What [`Tensor::pad_with`] puts around `a b c`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PadMode {
    /// `c b | a b c | b a`. The amounts must be less than the axis's size.
    Reflect,
    /// `b a | a b c | c b`. The amounts must be at most the axis's size.
    Symmetric,
    /// `a a | a b c | c c`.
    Replicate,
    /// `b c | a b c | a b`. The amounts must be at most the axis's size.
    Circular,
}

impl Tensor {
    /// The elements in reverse along one axis or several. It is a view.
    #[track_caller]
    pub fn flip(&self, axes: impl Axes) -> Tensor {
        operation("flip", &[self], || {
            resolve_axes(&axes.indices(), self.ty()?.rank())?.into_iter().try_fold(self.clone(), |x, axis| {
                let (axis, len) = x.axis(axis)?;
                apply(Op::Slice(Span { axis, start: &len - 1, step: -1, len }), &[&x])
            })
        })
    }

    /// Moves the elements `shift` places along an axis. Those that leave at one end come in at the other.
    #[track_caller]
    pub fn roll(&self, axis: impl Axis, shift: impl Into<Dim>) -> Tensor {
        operation("roll", &[self], || {
            let len = self.dim(axis);
            let moved = shift.into() % len.max(1);
            Ok(concat(&[self.narrow(axis, len - moved, moved), self.narrow(axis, 0, len - moved)], axis))
        })
    }

    /// Copies of the whole tensor side by side, so many along each of the last axes. More counts than axes add axes.
    #[doc(alias = "repeat")]
    #[track_caller]
    pub fn tile(&self, counts: impl IntoShape) -> Tensor {
        let counts = counts.into_shape();
        operation("tile", &[self], || {
            counts.sizes()?;
            let x = (self.rank()..counts.len()).fold(self.clone(), |x, _| x.unsqueeze(0)).into_checked()?;
            (x.rank() - counts.len()..)
                .zip(counts.iter())
                .try_fold(x.clone(), |x, (axis, &count)| x.repeated(axis, 0, count))
        })
    }

    /// Each element `count` times in a row along an axis.
    #[track_caller]
    pub fn repeat_interleave(&self, axis: impl Axis, count: impl Into<Dim>) -> Tensor {
        operation("repeat_interleave", &[self], || self.repeated(self.axis(axis)?.0, 1, count.into()))
    }

    /// Repeats along a new axis before (0) or after (1) this one, and merges the two.
    fn repeated(&self, axis: usize, side: usize, count: Dim) -> Result<Tensor> {
        let mut shape = self.ty()?.shape.clone();
        shape.insert(axis + side, count.size()?);
        Ok(apply(Op::Broadcast(shape), &[&self.unsqueeze(axis + side)])?.flatten(axis, axis + 1))
    }

    /// Zeros above a diagonal of the last two axes: 0 is the main one, and positive ones lie above it.
    #[track_caller]
    pub fn tril(&self, diagonal: impl Into<Dim>) -> Tensor {
        operation("tril", &[self], || Ok(self.masked_fill(&self.diagonals().gt(diagonal.into()), 0)))
    }

    /// Zeros below a diagonal of the last two axes, which is numbered as for [`tril`](Self::tril).
    #[track_caller]
    pub fn triu(&self, diagonal: impl Into<Dim>) -> Tensor {
        operation("triu", &[self], || Ok(self.masked_fill(&self.diagonals().lt(diagonal.into()), 0)))
    }

    fn diagonals(&self) -> Tensor {
        self.counting(self.dim(-1)) - self.counting(self.dim(-2)).unsqueeze(1)
    }

    /// For each integer, an `f32` vector of `classes` zeros with a 1 at that place. One out of range is an error.
    #[track_caller]
    pub fn one_hot(&self, classes: impl Into<Dim>) -> Tensor {
        operation("one_hot", &[self], || {
            let places = super::positions(self)?.unsqueeze(-1);
            let ones = places.cast(DType::F32).uniform_like(1.0);
            Ok(ones.zeros_shaped([&self.shape()[..], &[classes.into()]].concat()).scatter_add(-1, &places, &ones))
        })
    }

    /// As [`pad`](Self::pad), with the tensor's own elements in the place of a value.
    #[track_caller]
    pub fn pad_with(&self, amounts: &[(impl Into<Dim> + Copy, impl Into<Dim> + Copy)], mode: PadMode) -> Tensor {
        operation("pad_with", &[self], || {
            self.padded_axes(amounts.len())?.zip(amounts).try_fold(self.clone(), |x, (axis, &(before, after))| {
                Ok(concat(
                    &[
                        x.margin(axis, before.into(), mode, false)?,
                        x.clone(),
                        x.margin(axis, after.into(), mode, true)?,
                    ],
                    axis,
                ))
            })
        })
    }

    fn margin(&self, axis: usize, amount: Dim, mode: PadMode, is_after: bool) -> Result<Tensor> {
        let (len, skipped) = (self.dim(axis), usize::from(mode == PadMode::Reflect));
        amount.size()?;
        ensure!(amount >= 0, Value, "cannot pad by {amount}; use `slice` to remove elements");
        let taken = if mode == PadMode::Replicate { amount.min(1) } else { amount };
        let skipped = taken.min(skipped);
        ensure!(
            taken + skipped <= len,
            Shape,
            "axis {axis} has {len} elements, too few to pad by {amount} in the mode {mode:?}"
        );
        let start = if is_after != (mode == PadMode::Circular) { len - taken - skipped } else { skipped };
        let edge = self.narrow(axis, start, taken);
        Ok(match mode {
            PadMode::Reflect | PadMode::Symmetric => edge.flip(axis),
            PadMode::Replicate => edge.repeated(axis, 1, amount)?,
            PadMode::Circular => edge,
        })
    }
}
