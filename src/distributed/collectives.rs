//! The collectives that users call.

use crate::error::{Result, ensure};
use crate::ir::Exchange;
use crate::ops::concat;
use crate::shape::{ProcessGroup, Shape};
use crate::tensor::{Tensor, operation};

/// How the ranks' tensors are combined, element by element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, crate::Argument)]
#[non_exhaustive]
pub enum ReduceOp {
    /// Half precision is added in `f32`, and integers wrap.
    Sum,
    /// The sum divided by the number of ranks. That of integers is a float.
    Mean,
    /// NaN wins. Like `Min` and `Prod`, it brings every rank's tensor to every rank.
    Max,
    /// NaN wins.
    Min,
    /// Integers wrap.
    Prod,
}

impl ReduceOp {
    /// Combines so many tensors, whose sum or stack the closures give.
    pub(super) fn apply(
        self,
        x: &Tensor,
        count: usize,
        sum: impl FnOnce(&Tensor) -> Result<Tensor>,
        stack: impl FnOnce() -> Result<Tensor>,
    ) -> Result<Tensor> {
        Ok(match self {
            Self::Sum => sum(x)?,
            Self::Mean => x.in_full_precision(|x| Ok(sum(x)? / count))?,
            Self::Max => stack()?.max(0),
            Self::Min => stack()?.min(0),
            Self::Prod => stack()?.prod(0).cast(x.dtype()),
        })
    }

    fn purpose(self, scatters: bool) -> &'static str {
        let purposes = match self {
            Self::Sum => ["all_reduce", "reduce_scatter"],
            Self::Mean => ["all_reduce (mean)", "reduce_scatter (mean)"],
            Self::Max => ["all_reduce (max)", "reduce_scatter (max)"],
            Self::Min => ["all_reduce (min)", "reduce_scatter (min)"],
            Self::Prod => ["all_reduce (prod)", "reduce_scatter (prod)"],
        };
        purposes[usize::from(scatters)]
    }
}

/// Gives every rank the combination of all ranks' tensors, which have one shape and type.
///
/// ```
/// # use sporecast::prelude::*;
/// let total = distributed::all_reduce(&Tensor::ones([2]), distributed::ReduceOp::Sum);
/// assert_eq!(total.to_vec::<f32>()?, [distributed::size() as f32; 2]);
/// # Ok::<(), sporecast::Error>(())
/// ```
#[track_caller]
pub fn all_reduce(x: &Tensor, op: ReduceOp) -> Tensor {
    match ProcessGroup::all() {
        Ok(all) => all.all_reduce(x, op),
        Err(error) => Tensor::failed(error),
    }
}

/// As [`all_reduce`], but each rank gets only its share of the first axis, whose size the ranks must divide.
#[track_caller]
pub fn reduce_scatter(x: &Tensor, op: ReduceOp) -> Tensor {
    match ProcessGroup::all() {
        Ok(all) => all.reduce_scatter(x, op),
        Err(error) => Tensor::failed(error),
    }
}

/// Gives every rank all ranks' tensors, joined along the first axis in the order of the ranks. They have one shape and
/// type. Those without axes make a vector.
#[track_caller]
pub fn all_gather(x: &Tensor) -> Tensor {
    match ProcessGroup::all() {
        Ok(all) => all.all_gather(x),
        Err(error) => Tensor::failed(error),
    }
}

/// As [`all_gather`], for tensors whose first axes differ. The result's is a size that depends on data.
#[track_caller]
pub fn all_gather_uneven(x: &Tensor) -> Tensor {
    match ProcessGroup::all() {
        Ok(all) => all.all_gather_uneven(x),
        Err(error) => Tensor::failed(error),
    }
}

/// Gives every rank the tensor of the rank `root`. The others' tensors have its shape and type.
#[track_caller]
pub fn broadcast(x: &Tensor, root: usize) -> Tensor {
    match ProcessGroup::all() {
        Ok(all) => all.broadcast(x, root),
        Err(error) => Tensor::failed(error),
    }
}

impl ProcessGroup {
    /// [`all_reduce`] among the group's ranks.
    #[track_caller]
    pub fn all_reduce(self, x: &Tensor, op: ReduceOp) -> Tensor {
        let purpose = op.purpose(false);
        operation("all_reduce", &[x], || {
            op.apply(x, self.size(), |x| self.exchange(Exchange::Sum, purpose, x), || self.stack(purpose, x))
        })
    }

    /// [`reduce_scatter`] among the group's ranks.
    #[track_caller]
    pub fn reduce_scatter(self, x: &Tensor, op: ReduceOp) -> Tensor {
        operation("reduce_scatter", &[x], || {
            x.axis(0)?;
            let (rank, size, len, purpose) = (self.rank(), self.size(), x.dim(0), op.purpose(true));
            ensure!(
                len % size == 0,
                Shape,
                "the first axis has {len} elements, which {size} ranks cannot share equally"
            );
            let shape: Shape = [size.into(), len / size].into_iter().chain(x.shape()[1..].iter().copied()).collect();
            let rows = x.reshape(shape);
            let stack = || Ok(self.stack(purpose, &rows)?.select(1, rank));
            op.apply(&rows, size, |rows| self.exchange(Exchange::Scatter, purpose, rows), stack)
        })
    }

    /// [`all_gather`] among the group's ranks.
    #[track_caller]
    pub fn all_gather(self, x: &Tensor) -> Tensor {
        operation("all_gather", &[x], || Ok(self.stack("all_gather", x)?.flatten(0, x.rank().min(1))))
    }

    /// [`all_gather_uneven`] among the group's ranks.
    #[track_caller]
    pub fn all_gather_uneven(self, x: &Tensor) -> Tensor {
        const PURPOSE: &str = "all_gather_uneven";
        operation(PURPOSE, &[x], || {
            x.axis(0)?;
            let lengths = self.stack(PURPOSE, &Tensor::from(x.dim(0)).to(x.device()))?;
            let positions = x.counting(lengths.max_all().to_dim());
            let blank = x.zeros_shaped(Shape::from_iter([1.into()].into_iter().chain(x.shape()[1..].iter().copied())));
            let padded = concat(&[x.clone(), blank], 0).index_select(0, &positions.minimum(x.dim(0)));
            let wanted = positions.lt(lengths.unsqueeze(1)).flatten(0, 1).nonzero().squeeze(1);
            Ok(self.stack(PURPOSE, &padded)?.flatten(0, 1).index_select(0, &wanted))
        })
    }

    /// [`broadcast`] among the group's ranks, of which `root` is the number.
    #[track_caller]
    pub fn broadcast(self, x: &Tensor, root: usize) -> Tensor {
        operation("broadcast", &[x], || {
            let size = self.size();
            ensure!(root < size, Value, "there is no rank {root} among {size}");
            self.exchange(Exchange::Broadcast(root), "broadcast", x)
        })
    }
}
