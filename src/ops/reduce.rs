//! Reductions. Each comes in three forms: over some axes, which go; the same with `_keepdim`, where they stay with
//! size 1; and with `_all`, over every element.

use super::operand::unwatched;
use super::precision::{Operations, SCOPE};
use super::range::{self, Centred};
use super::where_;
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Extreme, Op, Reduction};
use crate::shape::{Axes, Axis, AxisList, Dim, Size, Sizes, product, resolve_axes};
use crate::tensor::tape::may_be_differentiated;
use crate::tensor::{Tensor, apply, operation};

/// Gives the result with the reduced axes still there. They are ascending.
type Reducer<'a> = &'a dyn Fn(&Tensor, &AxisList) -> Result<Tensor>;

#[track_caller]
fn reduce(name: &'static str, x: &Tensor, axes: Option<Vec<i64>>, keep: bool, reducer: Reducer) -> Tensor {
    let x = &*x.autocast(Operations::Sum);
    operation(name, &[x], || {
        let rank = x.ty()?.rank();
        // A tensor without axes reduces like a vector of its one element.
        let mut axes = axes.map_or_else(|| Ok((0..rank.max(1)).collect()), |axes| resolve_axes(&axes, rank.max(1)))?;
        axes.sort_unstable();
        let result = if rank == 0 { reducer(&x.unsqueeze(0), &axes) } else { reducer(x, &axes) }?;
        if keep && rank > 0 {
            return Ok(result);
        }
        let shape = &result.ty()?.shape;
        let left: Sizes = (0..rank).filter(|axis| !axes.contains(axis)).map(|axis| shape[axis].clone()).collect();
        apply(Op::Reshape(left), &[&result])
    })
}

/// As [`reduce`], where for `f32` the reducer may be one primitive.
#[track_caller]
#[inline]
fn reduce_by(
    name: &'static str,
    x: &Tensor,
    axes: Option<Vec<i64>>,
    keep: bool,
    primitive: Option<Reduction>,
    reducer: Reducer,
) -> Tensor {
    match shortcut(primitive, x, axes.as_deref(), keep) {
        Some(result) => result,
        None => reduce(name, x, axes, keep, reducer),
    }
}

/// The short way for an eager reduction of the last axes of a small `f32` tensor.
#[inline]
fn shortcut(reduction: Option<Reduction>, x: &Tensor, axes: Option<&[i64]>, keep: bool) -> Option<Tensor> {
    let (reduction, array) = (reduction?, unwatched(x).filter(|_| SCOPE.get().is_none())?);
    let rank = array.ty().rank() as i64;
    let are_last = |axes: &[i64]| axes.iter().rev().zip(1..).all(|(&axis, back)| axis == -back || axis == rank - back);
    let count = axes.map_or(Some(rank as usize), |axes| are_last(axes).then_some(axes.len()))?;
    array.small_reduction(reduction, count, keep).filter(|_| count > 0).map(Tensor::stored)
}

fn primitive(reduction: Reduction, x: &Tensor, axes: &AxisList) -> Result<Tensor> {
    if axes.is_empty() { Ok(x.clone()) } else { apply(Op::Reduce(reduction, axes.clone(), x.dtype()), &[x]) }
}

/// A sum over ascending axes, which stay. That of half precision is `f32`.
pub(crate) fn wide_sum(x: &Tensor, axes: &AxisList) -> Result<Tensor> {
    let dtype = x.dtype().widened();
    if axes.is_empty() { Ok(x.cast(dtype)) } else { apply(Op::Reduce(Reduction::Sum, axes.clone(), dtype), &[x]) }
}

/// Bools and narrow integers are added and multiplied as `i64`.
pub(super) fn widened(x: &Tensor) -> Tensor {
    if x.dtype().is_float() || x.dtype() == DType::U64 { x.clone() } else { x.cast(DType::I64) }
}

fn sum(x: &Tensor, axes: &AxisList) -> Result<Tensor> {
    primitive(Reduction::Sum, &widened(x), axes)
}

/// The gradient rule takes one axis, and products along one after another could overflow, so several are merged.
fn prod(x: &Tensor, axes: &AxisList) -> Result<Tensor> {
    match axes[..] {
        _ if !x.dtype().is_float() => primitive(Reduction::Prod, &widened(x), axes),
        [] => Ok(x.clone()),
        [axis] => x.in_full_precision(|x| super::product::product(x, axis)),
        _ => {
            let (kept, ty) = ((0..x.rank()).filter(|axis| !axes.contains(axis)), x.ty()?);
            let (order, first): (AxisList, _) = (kept.chain(axes.iter().copied()).collect(), x.rank() - axes.len());
            let shape = axes.iter().fold(ty.into_owned(), |ty, &axis| ty.resized(axis, Size::ONE)).shape;
            prod(&apply(Op::Permute(order), &[x])?.flatten(first, -1), &[first][..].into())?.reshaped(shape)
        }
    }
}

pub(super) fn count(x: &Tensor, axes: &[usize]) -> Dim {
    Dim::new(x.ty().map(|ty| product(axes.iter().map(|&axis| &ty.shape[axis]))))
}

fn mean(x: &Tensor, axes: &AxisList) -> Result<Tensor> {
    x.in_full_precision(|x| range::mean(x, axes))
}

fn variance(x: &Tensor, axes: &AxisList, ddof: usize) -> Result<Tensor> {
    x.in_full_precision(|x| {
        let centred = Centred::new(&x.stop_gradient(), axes, 0.0);
        let value = centred.variance(axes, ddof) / &centred.factor / &centred.factor;
        if !may_be_differentiated(x) {
            return Ok(value);
        }
        // The gradient has no squares, so it needs no factor, whose square need not even fit.
        let moved = x - centred.mean;
        let squares = (&moved - range::mean(&moved, axes)?).square();
        apply(Op::StopGradient, &[&value, &(sum(&squares, axes)? / (count(x, axes) - ddof).max(0))])
    })
}

fn deviation(x: &Tensor, axes: &AxisList, ddof: usize) -> Result<Tensor> {
    x.in_full_precision(|x| {
        let centred = Centred::new(x, axes, 0.0);
        let variance = centred.variance(axes, ddof);
        Ok(where_(&variance.eq(0), 0, variance.sqrt()) / centred.factor)
    })
}

fn norm(x: &Tensor, axes: &AxisList) -> Result<Tensor> {
    x.in_full_precision(|x| {
        let factor = range::range_factor(&range::largest_along(x, axes), 0.0);
        let squares = sum(&(x * &factor).square(), axes)?;
        Ok(where_(&squares.eq(0), 0, squares.sqrt()) / factor)
    })
}

fn any(x: &Tensor, axes: &AxisList) -> Result<Tensor> {
    Ok(sum(&x.cast(DType::Bool), axes)?.gt(0))
}

/// What to subtract before `exp`, so that it cannot overflow: the largest element, or 0 where that is not finite.
pub(super) fn shift(x: &Tensor, axes: &AxisList) -> Result<Tensor> {
    if count(x, axes) == 0 {
        return sum(&x.stop_gradient(), axes);
    }
    let largest = primitive(Reduction::Max, &x.stop_gradient(), axes)?;
    Ok(where_(&largest.is_finite(), &largest, 0))
}

fn logsumexp(x: &Tensor, axes: &AxisList) -> Result<Tensor> {
    x.in_full_precision(|x| {
        let shift = shift(x, axes)?;
        Ok(sum(&(x - &shift).exp(), axes)?.log() + shift)
    })
}

macro_rules! reductions {
    ($($(#[$doc:meta])* $name:ident $keepdim:ident $all:ident($($extra:ident: $ty:ty)?) $primitive:expr, $reducer:expr;)*) => {
        impl Tensor {$(
            $(#[$doc])*
            #[track_caller]
            pub fn $name(&self, axes: impl Axes $(, $extra: $ty)?) -> Tensor {
                reduce_by(stringify!($name), self, Some(axes.indices()), false, $primitive, &$reducer)
            }

            #[doc = concat!("As [`", stringify!($name), "`](Self::", stringify!($name), "), keeping the axes with size 1.")]
            #[track_caller]
            pub fn $keepdim(&self, axes: impl Axes $(, $extra: $ty)?) -> Tensor {
                reduce_by(stringify!($keepdim), self, Some(axes.indices()), true, $primitive, &$reducer)
            }

            #[doc = concat!("As [`", stringify!($name), "`](Self::", stringify!($name), "), over every element.")]
            #[track_caller]
            pub fn $all(&self $(, $extra: $ty)?) -> Tensor {
                reduce_by(stringify!($all), self, None, false, $primitive, &$reducer)
            }
        )*}
    };
}

reductions! {
    /// The sum along one axis or several. Bools and integers give `i64`, but `u64` stays.
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// let x = Tensor::ones([2, 3, 4]);
    /// assert_eq!(x.sum(-1).shape().to_vec(), [2, 3]);
    /// assert_eq!(x.sum([0, 2]).to_vec::<f32>()?, [8.0; 3]);
    /// # Ok::<(), sporecast::Error>(())
    /// ```
    sum sum_keepdim sum_all() Some(Reduction::Sum), sum;
    /// The product along the axes, with the type that a sum would have.
    prod prod_keepdim prod_all() None, prod;
    /// The mean along the axes: `f32` for integers, and NaN for no elements.
    mean mean_keepdim mean_all() None, mean;
    /// The largest element along the axes, which must not be empty. NaN wins, and ties share the gradient.
    max max_keepdim max_all() Some(Reduction::Max), |x, axes| primitive(Reduction::Max, x, axes);
    /// The smallest element along the axes, which must not be empty. NaN wins, and ties share the gradient.
    min min_keepdim min_all() Some(Reduction::Min), |x, axes| primitive(Reduction::Min, x, axes);
    /// The variance along the axes: the squared deviations over their number less `ddof`, which is 0 for a
    /// population and 1 for a sample.
    var var_keepdim var_all(ddof: usize) None, |x, axes| variance(x, axes, ddof);
    /// The square root of [`var`](Self::var). Where that is 0, so is the gradient.
    std std_keepdim std_all(ddof: usize) None, |x, axes| deviation(x, axes, ddof);
    /// `log(sum(exp(x)))` along the axes, without overflow.
    logsumexp logsumexp_keepdim logsumexp_all() None, logsumexp;
    /// The Euclidean norm. Its gradient at 0 is 0.
    norm norm_keepdim norm_all() None, norm;
    /// Whether any element along the axes is not zero.
    any any_keepdim any_all() None, any;
    /// Whether no element along the axes is zero.
    all all_keepdim all_all() None, |x, axes| Ok(!any(&x.logical_not(), axes)?);
}

impl Tensor {
    /// The `i64` position of the largest element along an axis: the first of them, or the first NaN.
    #[track_caller]
    pub fn argmax(&self, axis: impl Axis) -> Tensor {
        reduce("argmax", self, Some(axis.indices()), false, &|x, axes| {
            apply(Op::ArgReduce(Extreme::Max, axes[0]), &[x])
        })
    }

    /// The `i64` position of the smallest element along an axis: the first of them, or the first NaN.
    #[track_caller]
    pub fn argmin(&self, axis: impl Axis) -> Tensor {
        reduce("argmin", self, Some(axis.indices()), false, &|x, axes| {
            apply(Op::ArgReduce(Extreme::Min, axes[0]), &[x])
        })
    }
}
