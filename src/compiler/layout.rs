//! Where a value's elements lie in its buffer. Views only change this, in plans and in eager code alike.

use super::Target;
use crate::ir::{Op, Order, Type};
use crate::shape::{AxisList, Size, Sizes, product};
use std::cmp::Reverse;

/// An offset and strides, in elements.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Layout {
    pub offset: Size,
    /// `None` for row-major order without gaps. They are boxed because every tensor has a layout, and few have these.
    strides: Option<Box<Sizes>>,
}

fn dense_strides(shape: &[Size], outermost_first: impl DoubleEndedIterator<Item = usize>) -> Sizes {
    let mut strides = Sizes::from_elem(Size::ZERO, shape.len());
    let mut stride = Size::ONE;
    for axis in outermost_first.rev() {
        let next = &stride * &shape[axis];
        strides[axis] = std::mem::replace(&mut stride, next);
    }
    strides
}

impl Layout {
    pub const ROW_MAJOR: Self = Self { offset: Size::ZERO, strides: None };

    fn new(offset: Size, strides: Sizes, shape: &[Size]) -> Self {
        let row_major = dense_strides(shape, 0..shape.len());
        let plain = (0..shape.len()).all(|axis| shape[axis] == Size::ONE || strides[axis] == row_major[axis]);
        Self { offset, strides: (!plain).then(|| strides.into()) }
    }

    /// Without gaps, and with the axes in this order if it is one for this shape, or else row-major.
    pub fn dense(shape: &[Size], order: Option<&AxisList>) -> Self {
        match order.filter(|order| order.len() == shape.len()) {
            Some(order) => Self::new(Size::ZERO, dense_strides(shape, order.iter().copied()), shape),
            None => Self::ROW_MAJOR,
        }
    }

    pub fn row_major_from(offset: Size) -> Self {
        Self { offset, strides: None }
    }

    /// One element that stands for all.
    pub fn uniform(shape: &[Size]) -> Self {
        Self::new(Size::ZERO, Sizes::from_elem(Size::ZERO, shape.len()), shape)
    }

    #[allow(dead_code, reason = "only the back ends of devices need it")]
    pub fn map_sizes(&self, map: impl Fn(&Size) -> Size) -> Self {
        Self {
            offset: map(&self.offset),
            strides: self.strides.as_ref().map(|shape| Box::new(shape.iter().map(&map).collect())),
        }
    }

    pub fn is_row_major(&self) -> bool {
        self.strides.is_none()
    }

    pub fn is_uniform(&self) -> bool {
        self.strides.as_ref().is_some_and(|strides| strides.iter().all(|stride| *stride == Size::ZERO))
    }

    /// The strides, unless it is row-major.
    pub fn explicit_strides(&self) -> Option<&[Size]> {
        self.strides.as_ref().map(|strides| &strides[..])
    }

    pub fn strides(&self, shape: &[Size]) -> Sizes {
        self.strides.as_deref().cloned().unwrap_or_else(|| dense_strides(shape, 0..shape.len()))
    }

    /// Whether both put each element of this shape at the same distance from the first.
    pub fn has_strides_of(&self, other: &Self, shape: &[Size]) -> bool {
        let (sizes, other) = (self.strides(shape), other.strides(shape));
        (0..shape.len()).all(|axis| shape[axis] == Size::ONE || sizes[axis] == other[axis])
    }

    /// The layout of a view of a value of `shape`. Only a reshape can have none, and then needs a copy first.
    pub fn view(&self, op: &Op, shape: &[Size], result: &[Size]) -> Option<Self> {
        if self.is_row_major() && matches!(op, Op::Reshape(_)) {
            return Some(self.clone());
        }
        let (mut offset, mut strides) = (self.offset.clone(), self.strides(shape));
        match op {
            Op::Reshape(_) => strides = reshaped(shape, &strides, result)?,
            Op::Permute(axes) => strides = axes.iter().map(|&axis| strides[axis].clone()).collect(),
            Op::Broadcast(_) => {
                strides
                    .iter_mut()
                    .zip(shape)
                    .filter(|(_, size)| **size == Size::ONE)
                    .for_each(|(size, _)| *size = Size::ZERO);
            }
            Op::Slice(span) => {
                offset = &offset + &(&span.start * &strides[span.axis]);
                // A step that is never taken may be of any size.
                let step = if matches!(span.len, Size::Const(0 | 1)) { 1 } else { span.step };
                strides[span.axis] = &strides[span.axis] * step;
            }
            _ => {}
        }
        Some(Self::new(offset, strides, result))
    }

    /// The type and layout of the value as a matrix of its last axis, if its other axes can be taken for one.
    pub fn as_matrix(&self, ty: &Type) -> Option<(Type, Self)> {
        let (last, outer) = ty.shape.split_last()?;
        let matrix = Type::new(ty.dtype, &[product(outer), last.clone()]);
        let layout = self.view(&Op::Reshape(Sizes::new()), &ty.shape, &matrix.shape)?;
        Some((matrix, layout))
    }

    /// The axes from the outermost in memory to the innermost, unless one repeats its elements.
    fn order(&self, shape: &[Size], estimate: &dyn Fn(&Size) -> i64) -> Option<AxisList> {
        let mut order: AxisList = (0..shape.len()).collect();
        if let Some(strides) = &self.strides {
            if strides.iter().zip(shape).any(|(stride, size)| *stride == Size::ZERO && *size != Size::ONE) {
                return None;
            }
            order.sort_by_key(|&axis| Reverse((estimate(&strides[axis]).unsigned_abs(), shape[axis] != Size::ONE)));
        }
        Some(order)
    }
}

/// The strides for the same elements under another shape. From the innermost axis out, each run of old axes that
/// is evenly spaced must be cut exactly into new ones.
fn reshaped(shape: &[Size], strides: &[Size], result: &[Size]) -> Option<Sizes> {
    let mut runs: Vec<(Size, Size)> = Vec::new();
    for (size, stride) in shape.iter().zip(strides).rev().filter(|(size, _)| **size != Size::ONE) {
        match runs.last_mut() {
            Some((len, step)) if &*len * &*step == *stride => *len = &*len * size,
            _ => runs.push((size.clone(), stride.clone())),
        }
    }
    let mut new_strides = Sizes::from_elem(Size::ZERO, result.len());
    let mut axes = (0..result.len()).rev();
    for (index, (len, step)) in runs.iter().enumerate() {
        let outermost = index + 1 == runs.len();
        let mut covered = Size::ONE;
        while outermost || covered != *len {
            let Some(axis) = axes.next() else { return outermost.then_some(new_strides) };
            new_strides[axis] = &covered * step;
            covered = &covered * &result[axis];
        }
    }
    Some(new_strides)
}

/// The order in memory for an operation's results; `None` is row-major. Heavy operations choose, and pointwise ones
/// and joined images follow their operands, so a layout carries through a whole network.
pub(crate) fn result_order(
    op: &Op,
    operands: &[(&Type, &Layout)],
    target: &dyn Target,
    estimate: &dyn Fn(&Size) -> i64,
) -> Option<AxisList> {
    let follow = |(ty, layout): &(&Type, &Layout)| layout.order(&ty.shape, estimate);
    let has_channels_last = |operand: &(&Type, &Layout)| {
        !operand.1.is_row_major() && follow(operand).is_some_and(|order| order[..] == [0, 2, 3, 1])
    };
    let sizes = |shape: &[Size]| shape.iter().map(|size| estimate(size).max(0) as usize).collect::<AxisList>();
    match op {
        Op::Region(region) if !region.has_rows() => operands.iter().find_map(follow),
        op if op.is_pointwise() => operands.iter().find_map(follow),
        Op::Concat(_) if operands.iter().all(has_channels_last) => follow(&operands[0]),
        Op::Heavy(heavy) => match heavy.signature.order(operands[0].0) {
            Order::RowMajor => None,
            Order::Axes(axes) => Some(axes.into()),
            Order::LikeLastOperand => follow(operands.last()?),
            Order::Images { shape, groups } => {
                Some(target.image_order(&sizes(shape), &sizes(&operands[1].0.shape), groups))
            }
        },
        _ => None,
    }
}
