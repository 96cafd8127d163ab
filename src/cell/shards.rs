//! Parameters that are split over the ranks.

use super::Parameter;
use crate::autodiff::gather_parts;
use crate::backend::world::World;
use crate::error::{Result, ensure};
use crate::shape::{Axis, Shard};
use crate::tensor::{Tensor, operation, operation_with};

impl Parameter {
    /// A new parameter that holds this rank's part of this one, which is split along an axis. Starting values and
    /// those of a file are computed or read for that part alone, if they have not been used yet.
    ///
    /// Its [`value`](Self::value), its gradient and what it is assigned are parts. Checkpoints hold the whole.
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// let table = Parameter::new(nn::initializer(nn::Init::Normal(0.02), [1000, 64])).shard(0);
    /// assert_eq!(table.layout().unwrap().range, 0..1000, "a world of one");
    /// assert_eq!(table.gather().shape(), [1000, 64]);
    /// ```
    #[track_caller]
    #[must_use]
    pub fn shard(&self, axis: impl Axis) -> Self {
        let value = self.value();
        let layout = operation_with("shard", &[&value], || {
            ensure!(self.layout().is_none(), Value, "the parameter is split already");
            let world = World::get()?;
            Shard::new(value.shape().to_vec(), value.axis(axis)?.0, world.rank, world.size)
        });
        let part = match layout {
            Ok(layout) => Self::laid_out(own_part(&value, &layout).into(), Some(&layout)),
            Err(error) => Self::new(Tensor::failed(error)),
        };
        part.set_requires_grad(self.requires_grad());
        part.set_sparse_grad(self.has_sparse_grad());
        part
    }

    /// The whole value. If the parameter is split, every rank must ask, and go on with it alike: the gradient is that of
    /// the one loss that they then all compute.
    #[track_caller]
    pub fn gather(&self) -> Tensor {
        self.gathered(self.value())
    }

    /// As [`gather`](Self::gather), for a value that it has had.
    #[track_caller]
    pub(crate) fn gathered(&self, value: Tensor) -> Tensor {
        let Some(layout) = self.layout() else { return value };
        operation("gather", &[&value], || gather_parts(&value, layout.axis, layout))
    }

    /// That of the whole value.
    pub(crate) fn whole_shape(&self) -> Result<Vec<usize>> {
        let own = self.value().into_checked()?.shape();
        Ok(self.layout().map_or_else(|| own.to_vec(), |layout| layout.shape.clone()))
    }

    /// As [`assign`](Self::assign), with the whole value.
    #[track_caller]
    pub(crate) fn assign_whole(&self, whole: &Tensor) -> Result<()> {
        match self.layout() {
            Some(layout) => self.assign(&own_part(whole, layout)?),
            None => self.assign(&whole.reshape(self.value().shape())),
        }
    }
}

/// A view would keep the memory of the whole.
fn own_part(whole: &Tensor, layout: &Shard) -> Result<Tensor> {
    let part = whole.shard_of(layout);
    if part.is_lazy() { Ok(part) } else { crate::tensor::apply(crate::ir::Op::Copy, &[&part]) }
}
