//! Parameters that are split over the ranks.

use super::Parameter;
use super::parameter::{Kind, Shared};
use crate::backend::world::World;
use crate::error::{Result, ensure};
use crate::ops::split::gather_parts;
use crate::shape::{Axis, Shard};
use crate::tensor::{Tensor, operation, operation_with};
use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use std::sync::{Arc, Weak};

/// The part that was last split from a parameter, and the value that the parameter had then.
#[derive(Default)]
pub(super) struct LastPart(Mutex<Option<(Weak<Shared>, Tensor)>>);

impl LastPart {
    fn of(&self, value: &Tensor) -> Option<Parameter> {
        self.0
            .lock()
            .as_ref()
            .filter(|last| last.1.identity() == value.identity())?
            .0
            .upgrade()
            .map(|part| Parameter(part, Default::default()))
    }
}

impl Parameter {
    /// A parameter that holds this rank's part of this one, which is split along an axis. Starting values and
    /// those of a file are computed or read for that part alone, if they have not been used yet.
    ///
    /// Its [`value`](Self::value), its gradient and what it is assigned are parts. Checkpoints hold the whole.
    ///
    /// Tied weights stay tied if every layer splits its own along the same axis: they all get one part. Another axis is an
    /// error, and so is a gradient call for a cell that has both the whole and the part.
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
        let earlier = self.layout().map(|_| self.clone()).or_else(|| self.0.last_part.of(&value));
        let layout = operation_with("shard", &[&value], || {
            let (world, axis) = (World::get()?, value.axis(axis)?.0);
            let Some(layout) = earlier.as_ref().and_then(Self::layout) else {
                return Shard::new(value.shape().to_vec(), axis, world.rank, world.size);
            };
            ensure!(layout.axis == axis, Value, "the parameter is split along axis {} already", layout.axis);
            Ok(layout.clone())
        });
        let part = match (layout, earlier) {
            (Ok(_), Some(earlier)) => return earlier,
            (Ok(layout), None) => {
                let kind = if self.is_optional() { Kind::Optional } else { Kind::Plain };
                let part = Self::of_kind(own_part(&value, &layout).into(), Some(&layout), kind);
                *self.0.last_part.0.lock() = Some((Arc::downgrade(&part.0), value));
                part
            }
            (Err(error), _) => Self::new(Tensor::failed(error)),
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

    /// A new parameter that starts at a whole value, and is split and sparse if this one is.
    #[track_caller]
    pub(crate) fn new_like(&self, whole: Tensor) -> Self {
        let mut new = Self::new(whole);
        if let Some(layout) = self.layout() {
            new = new.shard(layout.axis);
        }
        new.set_sparse_grad(self.has_sparse_grad());
        new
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

/// Refuses parameters among which a weight is both whole and split: the two would be trained apart.
pub(super) fn check_ties(parameters: &[Parameter]) -> Result<()> {
    let parts = parameters.iter().filter(|parameter| parameter.layout().is_some());
    let parts = FxHashSet::from_iter(parts.map(Parameter::identity));
    let has_part_here = |whole: &Parameter| {
        whole.0.last_part.0.lock().as_ref().is_some_and(|(part, _)| parts.contains(&part.as_ptr().addr()))
    };
    ensure!(
        parts.is_empty() || !parameters.iter().any(has_part_here),
        Value,
        "a tied weight is split in one layer and whole in another; split it along the same axis in both"
    );
    Ok(())
}

/// A view would keep the memory of the whole.
fn own_part(whole: &Tensor, layout: &Shard) -> Result<Tensor> {
    let part = whole.shard_of(layout);
    if part.is_lazy() { Ok(part) } else { crate::tensor::apply(crate::ir::Op::Copy, &[&part]) }
}
