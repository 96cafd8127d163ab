//! The primitives. None broadcasts or promotes: the operations that users call spell that out first.

use super::{
    Binary, Collective, Compare, Cond, Extreme, Literal, Loop, Reduction, Region, Trips, Type, Unary, Unique, Window,
};
use crate::dtype::{DType, Number};
use crate::shape::{AxisList, Size, Sizes};
use std::any::Any;
use std::sync::Arc;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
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

    /// Over ascending axes, which stay with size 1.
    Reduce(Reduction, AxisList),
    /// Along an axis, which stays with size 1.
    ArgReduce(Extreme, usize),
    /// Running sums along the last axis.
    CumulativeSum,
    /// The `i64` positions of so many of the largest or smallest elements along the last axis, in that order. NaN is
    /// the largest, and equal elements keep their order. The elements are `f32`, `f64`, `i64` or `u64`.
    ArgSort(Extreme, Size),
    /// `[batch.., m, k]` by `[batch.., k, n]`, or `[rows.., k]` by `[k, n]`.
    MatMul(Epilogue),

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

    Composite(Composite),
    /// Operations that the compiler has fused.
    Region(Arc<Region>),
}

/// Heavy `f32` operations that a back end may implement directly. Each forward one has a decomposition into the
/// other primitives, which serves every other case, and its gradients of higher order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Composite {
    /// Along the last axis, as are the three that follow.
    Softmax,
    LogSoftmax,
    /// With this epsilon: the centred and scaled operand, and the reciprocal deviation of each row.
    Normalize(Number),
    /// From the gradient and the two results of `Normalize`.
    NormalizeGradient,
    /// Logits `[n, classes]` and labels `[n]` to losses `[n]`.
    CrossEntropy,
    /// From the gradient, the logits and the labels.
    CrossEntropyGradient,
    /// Queries, keys, values and perhaps an additive mask, each `[batch, heads, _, _]`, and with dropout a random
    /// state. It gives the mixed values, and two numbers for each query: its largest score, and the reciprocal of the sum
    /// of `exp(score - largest)`. Their log-sum-exp would lose the second to a large first.
    Attention(Attention),
    /// From the gradient, the two results of `Attention` and its operands, to those of queries, keys and values.
    AttentionGradient(Attention),
    /// Images `[n, c, h, w]` and weights `[o, c / groups, kh, kw]`.
    Conv(Arc<Conv>, Epilogue),
    /// From the gradient and the weights, to images of this shape.
    ConvInputGradient(Arc<Conv>, Sizes),
    /// From the gradient and the images, to weights of this shape.
    ConvWeightGradient(Arc<Conv>, Sizes),
    /// The maxima, and with `taps` also the `i32` position of each in its window.
    MaxPool {
        window: Arc<Window<Size>>,
        taps: bool,
    },
    /// From the gradient and the taps, to images of this shape.
    MaxPoolGradient(Arc<Window<Size>>, Sizes),
    SumPool(Arc<Window<Size>>),
    /// From the gradient, to images of this shape.
    SumPoolGradient(Arc<Window<Size>>, Sizes),
}

/// The positions `start`, `start + step` and so on along an axis. The step may be negative.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Span {
    pub axis: usize,
    pub start: Size,
    pub step: i64,
    pub len: Size,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Attention {
    pub scale: Number,
    /// The last query sees every key, and each earlier one sees one fewer.
    pub causal: bool,
    pub dropout: Option<Dropout>,
}

/// Zeroes each weight whose number in what [`Op::Random`] gives for `stream` is below the probability.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Dropout {
    pub probability: Number,
    pub stream: u64,
}

impl Attention {
    /// The operands before the random state, and that state with the dropout if there is one.
    pub fn split<'a, T>(&self, operands: &'a [T]) -> (&'a [T], Option<(Dropout, &'a T)>) {
        match self.dropout.zip(operands.split_last()) {
            Some((dropout, (state, rest))) => (rest, Some((dropout, state))),
            None => (operands, None),
        }
    }
}

impl Dropout {
    /// Of the elements that stay.
    pub fn factor(self) -> f64 {
        let probability = self.probability.to_f64();
        if probability < 1.0 { 1.0 / (1.0 - probability) } else { 0.0 }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Conv {
    pub window: Window<Size>,
    pub groups: usize,
}

/// What a product or a convolution does to each result before it stores it, in this order. The bias and the addend
/// follow the other operands. Only the compiler sets these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Epilogue {
    /// Adds a contiguous vector with one element for each column or output channel.
    pub bias: bool,
    /// Adds an array with the output's shape and strides.
    pub addend: bool,
    /// Replaces negative numbers by zero; NaN stays NaN.
    pub relu: bool,
}

impl Op {
    /// Whether each element of the result depends on the same element of the operands alone.
    pub fn is_pointwise(&self) -> bool {
        matches!(self, Self::Unary(_) | Self::Binary(_) | Self::Compare(_) | Self::Select | Self::Cast(_))
    }

    /// Whether the results depend on whole rows of the operands, and on nothing else.
    pub fn is_rowwise(&self) -> bool {
        use Composite::*;
        matches!(self, Self::Composite(Softmax | LogSoftmax | Normalize(_) | NormalizeGradient))
    }

    /// Whether the result is the operand's elements, seen another way.
    pub fn is_view(&self) -> bool {
        matches!(self, Self::Reshape(_) | Self::Permute(_) | Self::Broadcast(_) | Self::Slice(_))
            || matches!(self, Self::StopGradient | Self::Barrier)
    }

    pub fn map_sizes(&self, map: &dyn Fn(&Size) -> Size) -> Self {
        let sizes = |sizes: &Sizes| sizes.iter().map(map).collect();
        let span = |span: &Span| Span { start: map(&span.start), len: map(&span.len), ..*span };
        let window = |window: &Window<Size>| Arc::new(window.map(map));
        let conv = |conv: &self::Conv| Arc::new(self::Conv { window: conv.window.map(map), groups: conv.groups });
        use Composite::*;
        match self {
            Self::Fill(value, ty) => Self::Fill(*value, ty.map_sizes(map)),
            Self::SizeValue(size) => Self::SizeValue(map(size)),
            Self::Iota(len) => Self::Iota(map(len)),
            Self::Nonzero(len) => Self::Nonzero(map(len)),
            Self::ArgSort(extreme, len) => Self::ArgSort(*extreme, map(len)),
            Self::Cond(_) => self.map_bodies(&|branch| branch.map_sizes(map)),
            Self::Loop(own) => {
                let trips =
                    if let Trips::Count(size) = &own.trips { Trips::Count(map(size)) } else { own.trips.clone() };
                Self::Loop(Loop { body: own.body.map_sizes(map), trips, ..**own }.into())
            }
            Self::Random { stream, shape } => Self::Random { stream: *stream, shape: sizes(shape) },
            Self::Reshape(shape) => Self::Reshape(sizes(shape)),
            Self::Broadcast(shape) => Self::Broadcast(sizes(shape)),
            Self::Slice(own) => Self::Slice(span(own)),
            Self::Unslice(own) => Self::Unslice(span(own)),
            Self::Composite(composite) => Self::Composite(match composite {
                Conv(own, epilogue) => Conv(conv(own), *epilogue),
                ConvInputGradient(own, shape) => ConvInputGradient(conv(own), sizes(shape)),
                ConvWeightGradient(own, shape) => ConvWeightGradient(conv(own), sizes(shape)),
                MaxPool { window: own, taps } => MaxPool { window: window(own), taps: *taps },
                MaxPoolGradient(own, shape) => MaxPoolGradient(window(own), sizes(shape)),
                SumPool(own) => SumPool(window(own)),
                SumPoolGradient(own, shape) => SumPoolGradient(window(own), sizes(shape)),
                sizeless => sizeless.clone(),
            }),
            sizeless => sizeless.clone(),
        }
    }
}
