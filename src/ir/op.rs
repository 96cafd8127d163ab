//! The primitives. None broadcasts or promotes: the operations that users call spell that out first.

use super::{
    Binary, Collective, Compare, Cond, Extreme, Fusion, Heavy, Literal, Loop, Reduction, Region, Trips, Type, Unary,
    Unique,
};
use crate::dtype::{DType, Number};
use crate::shape::{AxisList, Size, Sizes};
use std::any::Any;
use std::sync::Arc;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Op {
    /// The graph's input of this number.
    Input(usize),
    Constant(Arc<Literal>),
    /// One number, already rounded to the type, in every element.
    Fill(Number, Type),
    /// A size, as an `i64` of rank 0.
    SizeValue(Size),
    /// The `i64`s from 0 up to a length.
    Iota(Size),
    /// `f32`s uniform in [0, 1). The operand is `u32 [4]`, a seed and an offset; `stream` is added to the offset.
    Random {
        stream: u64,
        shape: Sizes,
    },

    Unary(Unary),
    Binary(Binary),
    Compare(Compare),
    /// The second operand where the first is true, else the third.
    Select,
    Cast(DType),
    /// The first operand. Its gradient goes to the second, if there is one, and otherwise nowhere.
    StopGradient,
    /// The operand, under a name that no pass sees through: what is computed from it is computed anew.
    Barrier,
    /// The same elements in a buffer of their own.
    Copy,

    Reshape(Sizes),
    /// Axis `i` of the result is axis `self[i]` of the operand.
    Permute(AxisList),
    /// To a shape of the same rank. The axes that repeat are those whose size is the literal 1.
    Broadcast(Sizes),
    /// The elements of a span, whose `len` is their number.
    Slice(Span),
    /// Zeros with the operand laid over a span, whose `len` is the size of the result's axis.
    Unslice(Span),
    Concat(usize),

    /// Over ascending axes, which stay with size 1, to a result of this type. Half precision is accumulated in `f32`, and
    /// may give that.
    Reduce(Reduction, AxisList, DType),
    /// Along an axis, which stays with size 1.
    ArgReduce(Extreme, usize),
    /// Running sums along the last axis.
    CumulativeSum,
    /// The `i64` positions of so many of the largest or smallest elements along the last axis, in that order. NaN is
    /// the largest, and equal elements keep their order. The elements are `f32`, `f64`, `i64` or `u64`.
    ArgSort(Extreme, Size),

    /// Whole slices along an axis, at a vector of indices.
    IndexSelect(usize),
    /// The first operand, plus the slices of the third at the indices in the second.
    IndexAdd(usize),
    /// Single elements along an axis, at indices shaped like the result.
    Gather(usize),
    /// The first operand, plus the elements of the third at the indices in the second.
    ScatterAdd(usize),
    /// The first operand, a matrix, with the rows of the third at the distinct indices in the second. It cannot fail:
    /// an index out of range is passed over.
    PutRows,
    /// The `i64` positions at which a vector of `bool`s is true. The size is their number.
    Nonzero(Size),

    Cond(Unique<Cond>),
    Loop(Unique<Loop>),
    /// The operand, an `i64` without axes, whose value this symbol has from now on.
    Bind(usize),
    /// The operand, which is printed after this label.
    Print(Unique<String>),
    /// The operands, which a back end's `Observer` is shown.
    Observe(Unique<dyn Any + Send + Sync>),
    /// Two operands joined along the first axis, in the memory of the first if that has room.
    Append,
    Collective(Collective),
    /// So many of the first operands. Their gradients go to the other operands: through the graph that leads from
    /// those to these, if this holds one, or else by a rule that only `autodiff` reads.
    Custom(usize, Unique<dyn Any + Send + Sync>),

    Heavy(Heavy),
    /// Operations that the compiler has fused.
    Region(Arc<Region>),
}

/// The positions `start`, `start + step` and so on along an axis. The step may be negative.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Span {
    pub axis: usize,
    pub start: Size,
    pub step: i64,
    pub len: Size,
}

impl Op {
    /// Whether each element of the result depends on the same element of the operands alone.
    pub fn is_pointwise(&self) -> bool {
        matches!(self, Self::Unary(_) | Self::Binary(_) | Self::Compare(_) | Self::Select | Self::Cast(_))
    }

    /// Whether the results depend on whole rows of the operands, and on nothing else.
    pub fn is_rowwise(&self) -> bool {
        self.fusion() == Fusion::Rows
    }

    pub fn fusion(&self) -> Fusion {
        if let Self::Heavy(heavy) = self { heavy.signature.fusion() } else { Fusion::None }
    }

    /// Whether the result is the operand's elements, seen another way.
    pub fn is_view(&self) -> bool {
        matches!(self, Self::Reshape(_) | Self::Permute(_) | Self::Broadcast(_) | Self::Slice(_))
            || matches!(self, Self::StopGradient | Self::Barrier)
    }

    /// Whether the operand at this position may be quantised. Such a value is always whole and row-major, so these only pass it
    /// on, but for the heavy operations that read blocks.
    pub fn takes_quantized(&self, position: usize) -> bool {
        match self {
            Self::StopGradient | Self::Barrier | Self::Cond(_) | Self::Custom(..) => true,
            Self::Loop(iteration) => !(iteration.carries..iteration.carries + iteration.scanned).contains(&position),
            Self::Heavy(heavy) => heavy.signature.takes_quantized(),
            _ => false,
        }
    }

    pub fn needs_row_major(&self, position: usize) -> bool {
        matches!(self, Self::Heavy(heavy) if heavy.signature.needs_row_major(position))
    }

    pub fn map_sizes(&self, map: &dyn Fn(&Size) -> Size) -> Self {
        let sizes = |sizes: &Sizes| sizes.iter().map(map).collect();
        let span = |span: &Span| Span { start: map(&span.start), len: map(&span.len), ..*span };
        match self {
            Self::Fill(value, ty) => Self::Fill(*value, ty.map_sizes(map)),
            Self::SizeValue(size) => Self::SizeValue(map(size)),
            Self::Iota(len) => Self::Iota(map(len)),
            Self::Nonzero(len) => Self::Nonzero(map(len)),
            Self::ArgSort(extreme, len) => Self::ArgSort(*extreme, map(len)),
            Self::Cond(_) => self.map_bodies(&|branch| branch.map_sizes(map)),
            Self::Loop(iteration) => {
                let trips = if let Trips::Count(size) = &iteration.trips {
                    Trips::Count(map(size))
                } else {
                    iteration.trips.clone()
                };
                Self::Loop(Loop { body: iteration.body.map_sizes(map), trips, ..**iteration }.into())
            }
            Self::Random { stream, shape } => Self::Random { stream: *stream, shape: sizes(shape) },
            Self::Reshape(shape) => Self::Reshape(sizes(shape)),
            Self::Broadcast(shape) => Self::Broadcast(sizes(shape)),
            Self::Slice(old) => Self::Slice(span(old)),
            Self::Unslice(old) => Self::Unslice(span(old)),
            Self::Heavy(heavy) => Self::Heavy(heavy.map_sizes(map)),
            sizeless => sizeless.clone(),
        }
    }
}
