//! Operations that depend on the order of the elements along an axis: sorting and running sums.

use super::precision::Operations;
use super::reduce::widened;
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Extreme, Op};
use crate::shape::{Axis, Dim};
use crate::tensor::{Tensor, apply, operation};

/// The direction of a sort. NaN counts as the largest number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Order {
    /// The smallest first.
    Ascending,
    /// The largest first.
    Descending,
}

impl Tensor {
    /// The running sums along an axis, with the type that a sum would have.
    #[track_caller]
    pub fn cumsum(&self, axis: impl Axis) -> Tensor {
        let x = &*self.autocast(Operations::Sum);
        operation("cumsum", &[x], || {
            let sums = |x: &Tensor| Ok(apply(Op::CumulativeSum, &[&x.transpose(axis, -1)])?.transpose(axis, -1));
            if x.dtype().is_float() { x.in_full_precision(sums) } else { sums(&widened(x)) }
        })
    }

    fn first_positions(&self, axis: impl Axis, count: Dim, order: Order) -> Result<Tensor> {
        let keys = if self.dtype().is_half() { self.cast(DType::F32) } else { widened(self) };
        let op = Op::ArgSort(if order == Order::Ascending { Extreme::Min } else { Extreme::Max }, count.size()?);
        Ok(apply(op, &[&keys.stop_gradient().transpose(axis, -1)])?.transpose(axis, -1))
    }

    #[track_caller]
    fn first(&self, name: &'static str, axis: impl Axis, count: Dim, order: Order) -> (Tensor, Tensor) {
        let positions = operation(name, &[self], || self.first_positions(axis, count, order));
        (operation(name, &[&positions], || Ok(self.gather(axis, &positions))), positions)
    }

    /// The `i64` positions that put an axis in order. Equal elements keep theirs.
    #[track_caller]
    pub fn argsort(&self, axis: impl Axis, order: Order) -> Tensor {
        operation("argsort", &[self], || self.first_positions(axis, self.dim(axis), order))
    }

    /// The elements in order along an axis, and their positions as [`argsort`](Self::argsort) gives them.
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// let x = Tensor::from_vec(vec![3, 1, 2], [3]);
    /// assert_eq!(x.sort(0, ops::Order::Ascending).0.to_vec::<i32>()?, [1, 2, 3]);
    /// assert_eq!(x.topk(0, 2).1.to_vec::<i64>()?, [0, 2]);
    /// # Ok::<(), sporecast::Error>(())
    /// ```
    #[track_caller]
    pub fn sort(&self, axis: impl Axis, order: Order) -> (Tensor, Tensor) {
        self.first("sort", axis, self.dim(axis), order)
    }

    /// The first `k` of a descending [`sort`](Self::sort).
    #[track_caller]
    pub fn topk(&self, axis: impl Axis, k: impl Into<Dim>) -> (Tensor, Tensor) {
        self.first("topk", axis, k.into(), Order::Descending)
    }
}
