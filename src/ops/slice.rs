//! Parts of a tensor along one axis. All are views.

use crate::error::{Result, ensure};
use crate::ir::{Op, Span};
use crate::shape::guards::{at_most, equal, pin, show};
use crate::shape::{Axis, Dim, IntoShape, Size, resolve_axis};
use crate::tensor::{Tensor, apply, operation, operation_with};
use std::ops::{Range, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive};

/// More parts than this are a mistake, and their handles alone could fill the memory.
const MAX_PARTS: usize = 1 << 22;
/// No axis is longer, so a longer step gives the same elements.
const MAX_STEP: i64 = 1 << 36;

/// `a..b`, `a..=b`, `a..`, `..b`, `..=b` or `..`, of integers or of [`Dim`]s.
pub trait SliceRange {
    /// The start and the end, where they are given.
    #[doc(hidden)]
    fn bounds(self) -> (Option<Dim>, Option<Dim>);
}

impl<T: Into<Dim>> SliceRange for Range<T> {
    fn bounds(self) -> (Option<Dim>, Option<Dim>) {
        (Some(self.start.into()), Some(self.end.into()))
    }
}

impl<T: Into<Dim>> SliceRange for RangeFrom<T> {
    fn bounds(self) -> (Option<Dim>, Option<Dim>) {
        (Some(self.start.into()), None)
    }
}

impl<T: Into<Dim>> SliceRange for RangeTo<T> {
    fn bounds(self) -> (Option<Dim>, Option<Dim>) {
        (None, Some(self.end.into()))
    }
}

impl<T: Into<Dim>> SliceRange for RangeInclusive<T> {
    fn bounds(self) -> (Option<Dim>, Option<Dim>) {
        let (start, end) = self.into_inner();
        (Some(start.into()), (..=end).bounds().1)
    }
}

impl<T: Into<Dim>> SliceRange for RangeToInclusive<T> {
    fn bounds(self) -> (Option<Dim>, Option<Dim>) {
        let last = self.end.into();
        (None, (last != -1).then(|| last + 1))
    }
}

impl SliceRange for RangeFull {
    fn bounds(self) -> (Option<Dim>, Option<Dim>) {
        (None, None)
    }
}

/// A position on an axis of this size, where a negative one counts from the end.
fn position(index: &Size, size: &Size) -> Size {
    if at_most(&Size::ZERO, index) { index.clone() } else { index + size }
}

impl Tensor {
    /// The position of an axis, and its size.
    pub(crate) fn axis(&self, axis: impl Axis) -> Result<(usize, Size)> {
        let ty = self.ty()?;
        resolve_axis(axis.index(), ty.rank()).map(|axis| (axis, ty.shape[axis].clone()))
    }

    pub(crate) fn part(&self, axis: usize, start: Size, len: Size) -> Result<Tensor> {
        apply(Op::Slice(Span { axis, start, step: 1, len }), &[self])
    }

    /// `len` elements along an axis, from `start`, which counts from the end if it is negative. Unlike
    /// [`slice`](Self::slice), it is an error if they are not all there.
    #[track_caller]
    pub fn narrow(&self, axis: impl Axis, start: impl Into<Dim>, len: impl Into<Dim>) -> Tensor {
        operation("narrow", &[self], || self.narrowed(axis.index(), start.into(), len.into()))
    }

    fn narrowed(&self, axis: i64, start: Dim, len: Dim) -> Result<Tensor> {
        let ((axis, size), given, len) = (self.axis(axis)?, start.size()?, len.size()?);
        let start = position(&given, &size);
        let fits = at_most(&Size::ZERO, &start) && at_most(&Size::ZERO, &len) && at_most(&(&start + &len), &size);
        ensure!(fits, Shape, "{len} elements from position {given} do not fit in axis {axis}, whose size is {size}");
        self.part(axis, start, len)
    }

    /// The elements at one position of an axis, without that axis. A negative position counts from the end.
    #[track_caller]
    pub fn select(&self, axis: impl Axis, index: impl Into<Dim>) -> Tensor {
        operation("select", &[self], || self.selected(axis.index(), index.into()))
    }

    fn selected(&self, axis: i64, index: Dim) -> Result<Tensor> {
        let ((axis, size), given) = (self.axis(axis)?, index.size()?);
        let index = position(&given, &size);
        let inside = at_most(&Size::ZERO, &index) && at_most(&(&index + 1), &size);
        ensure!(inside, Index, "index {given} is out of range for axis {axis} of size {size}");
        Ok(self.part(axis, index, Size::ONE)?.squeeze(axis))
    }

    /// A range of an axis. As in Python, a negative bound counts from the end, and one past an end stops there.
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// let x = Tensor::arange(4);
    /// assert_eq!(x.slice(0, 1..3).to_vec::<i64>()?, [1, 2]);
    /// assert_eq!(x.slice(0, -9..).to_vec::<i64>()?, [0, 1, 2, 3]);
    /// assert_eq!(x.slice_step(0, .., -2).to_vec::<i64>()?, [3, 1]);
    /// # Ok::<(), sporecast::Error>(())
    /// ```
    #[track_caller]
    pub fn slice(&self, axis: impl Axis, range: impl SliceRange) -> Tensor {
        operation("slice", &[self], || Ok(self.slice_step(axis, range, 1)))
    }

    /// Every `step`th element of a [`slice`](Self::slice). A negative step starts at the slice's last element.
    #[track_caller]
    pub fn slice_step(&self, axis: impl Axis, range: impl SliceRange, step: i64) -> Tensor {
        operation("slice_step", &[self], || {
            ensure!(step != 0, Value, "the step must not be 0");
            let ((axis, size), (start, end)) = (self.axis(axis)?, range.bounds());
            // Each bound, and whether it counts from the end.
            let bound = |bound: Option<Dim>, is_end: bool| -> Result<(Size, bool)> {
                let Some(bound) = bound else { return Ok((Size::ZERO, is_end)) };
                let bound = bound.size()?;
                let bound = bound.constant().map_or(bound, |bound| bound.clamp(-MAX_STEP, MAX_STEP).into());
                Ok((bound.clone(), !at_most(&Size::ZERO, &bound)))
            };
            let clamped = |(bound, from_end): &(Size, bool)| {
                if *from_end { (bound + &size).larger(&Size::ZERO) } else { bound.smaller(&size) }
            };
            let (start, end, step) = (bound(start, false)?, bound(end, true)?, step.clamp(-MAX_STEP, MAX_STEP));
            // A formula that names the axis's size twice would double in length with each slice of a slice.
            let covered = match (&start, &end) {
                ((start, false), (end, true)) => &(&size + end) - start,
                ((start, false), _) => &clamped(&end) - start,
                ((start, true), (end, true)) => &size.smaller(&-start) + end,
                _ => &clamped(&end) - &clamped(&start),
            };
            let (start, end, len) = (clamped(&start), clamped(&end), covered.larger(&Size::ZERO).ceil_div(step.abs()));
            apply(Op::Slice(Span { axis, start: if step > 0 { start } else { &end - 1 }, step, len }), &[self])
        })
    }

    /// `x[start:end:step]` along an axis, where with a negative step `start` is the larger.
    #[cfg(any(feature = "mindspore", feature = "onnx"))]
    pub(crate) fn python_slice(&self, axis: usize, start: Option<Dim>, end: Option<Dim>, step: i64) -> Result<Tensor> {
        let near = |bound: Dim| {
            bound.size().map(|size| size.constant().map_or(bound, |number| number.clamp(-MAX_STEP, MAX_STEP).into()))
        };
        let (start, end, len) = (start.map(near).transpose()?, end.map(near).transpose()?, self.dim(axis));
        // Without an end, the formula for the length stays short.
        if step >= 0 {
            let (start, end) =
                (start.unwrap_or(0.into()), end.filter(|end| end.size().is_ok_and(|end| end != Size::Const(MAX_STEP))));
            return Ok(
                end.map_or_else(|| self.slice_step(axis, start.., step), |end| self.slice_step(axis, start..end, step))
            );
        }
        let after = |bound: Dim| (if bound < 0 { bound + len } else { bound } + 1).max(0);
        Ok(self.slice_step(axis, end.map_or(0.into(), after)..start.map_or(len, after), step))
    }

    /// Cuts an axis into parts of these sizes, which must add up to its own. After an error every part carries it.
    #[track_caller]
    pub fn split(&self, axis: impl Axis, sizes: impl IntoShape) -> Vec<Tensor> {
        let sizes = sizes.into_shape();
        self.parts("split", sizes.len(), || {
            let ((axis, size), sizes) = (self.axis(axis)?, sizes.sizes()?);
            let total = sizes.iter().fold(Size::ZERO, |total, size| &total + size);
            ensure!(
                equal(&total, &size),
                Shape,
                "the sizes {} do not add up to {size}, the size of axis {axis}",
                show(&sizes)
            );
            let mut end = Size::ZERO;
            let mut start = |len: &Size| {
                let next = &end + len;
                std::mem::replace(&mut end, next)
            };
            sizes.iter().map(|len| self.part(axis, start(len), len.clone())).collect()
        })
    }

    /// Cuts an axis into `count` parts of one size, rounded up, so that the last may be shorter or empty.
    #[track_caller]
    pub fn chunk(&self, axis: impl Axis, count: usize) -> Vec<Tensor> {
        self.parts("chunk", count, || {
            ensure!((1..=MAX_PARTS).contains(&count), Value, "the number of parts must be from 1 to 2^22, not {count}");
            let (axis, size) = self.axis(axis)?;
            let len = size.ceil_div(count as i64);
            let edge = |index: i64| if index < 2 { &len * index } else { (&len * index).smaller(&size) };
            (0..count as i64).map(|index| self.part(axis, edge(index), &edge(index + 1) - &edge(index))).collect()
        })
    }

    /// [`select`](Self::select)s every position of an axis. Under `#[jit]` this ties the graph to the axis's size.
    /// After an error there is one part, which carries it.
    #[track_caller]
    pub fn unbind(&self, axis: impl Axis) -> Vec<Tensor> {
        self.parts("unbind", 1, || {
            let count = pin(&self.axis(axis)?.1);
            ensure!(count <= MAX_PARTS as i64, Value, "the number of parts must be at most 2^22, not {count}");
            Ok((0..count).map(|index| self.select(axis, index)).collect())
        })
    }

    #[track_caller]
    fn parts(&self, name: &'static str, count: usize, cut: impl FnOnce() -> Result<Vec<Tensor>>) -> Vec<Tensor> {
        let count = if (1..=MAX_PARTS).contains(&count) { count } else { 1 };
        operation_with(name, &[self], cut).unwrap_or_else(|error| vec![Tensor::failed(error); count])
    }
}
