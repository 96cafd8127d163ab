//! Parameters that are split over the ranks.

use super::Parameter;
use super::parameter::{Kind, Shared};
use crate::backend::world::World;
use crate::error::{Result, ensure, error};
use crate::ops::split::gather_parts;
use crate::shape::{Axis, ProcessGroup, Shard};
use crate::tensor::{Remembered, Tensor, operation, operation_with};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::sync::{Arc, OnceLock, Weak};

/// How a parameter and the parts that have been split from it know one another.
#[derive(Default)]
pub(super) struct Splits {
    /// The latest part along each axis.
    parts: Mutex<Vec<Part>>,
    /// What it is a part of. This only keeps the identity from being used again.
    whole: OnceLock<Weak<Shared>>,
}

struct Part {
    parameter: Parameter,
    /// The values of the whole and of the part, when it was split.
    values: [Remembered; 2],
}

impl Part {
    /// Whether it still is what splitting this value would give.
    fn is_unchanged(&self, whole: &Tensor) -> bool {
        self.values[0].is(whole) && self.values[1].is(&self.parameter.value())
    }
}

impl Parameter {
    /// A parameter that holds this rank's part of this one, which is split along an axis. Starting values and
    /// those of a file are computed or read for that part alone, if they have not been used yet.
    ///
    /// Its [`value`](Self::value), its gradient and what it is assigned are parts. Checkpoints hold the whole.
    ///
    /// Tied weights stay tied if every layer splits its own along the same axis: they all get one part, as long as
    /// neither that nor the whole has changed. A gradient call for a cell that has the weight in two ways is an error.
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
        self.split(axis, World::get().map(|world| (ProcessGroup::new(0, 1, world.size), world.rank)))
    }

    /// As [`shard`](Self::shard), among the ranks of a group. A part can be split again along another axis of the mesh.
    #[track_caller]
    #[must_use]
    pub fn shard_among(&self, group: ProcessGroup, axis: impl Axis) -> Self {
        self.split(axis, World::get().map(|world| (group, world.rank)))
    }

    /// The part of a rank of the job.
    #[track_caller]
    pub(crate) fn split(&self, axis: impl Axis, place: Result<(ProcessGroup, usize)>) -> Self {
        let value = self.value();
        let layout = operation_with("shard", &[&value], || {
            let ((group, rank), axis) = (place?, value.axis(axis)?.0);
            let mut splits = self.layout().into_iter().flat_map(Shard::splits);
            let Some(old) = splits.find(|old| old.group == group || old.group.overlaps(group)) else {
                let outer = self.layout().cloned().map(Box::new);
                return Ok(Some(Shard { outer, ..Shard::new(value.shape().to_vec(), axis, group, rank)? }));
            };
            ensure!(
                (old.axis, old.group) == (axis, group),
                Value,
                "the parameter is split along axis {} already",
                old.axis
            );
            Ok(None)
        });
        match layout {
            Ok(None) => self.clone(),
            Ok(Some(layout)) => self.part(&value, &layout),
            Err(error) => self.with_same_flags(Self::new(Tensor::failed(error))),
        }
    }

    /// The part that an earlier call has given, if neither has changed since, or else a new one.
    #[track_caller]
    fn part(&self, value: &Tensor, layout: &Shard) -> Self {
        let mut parts = self.0.splits.parts.lock();
        parts.retain(|part| part.is_unchanged(value));
        if let Some(earlier) = parts.iter().find(|part| part.parameter.layout() == Some(layout)) {
            return earlier.parameter.clone();
        }
        let kind = match self.0.kind {
            Kind::State => Kind::State,
            Kind::Optional => Kind::Optional,
            Kind::Plain | Kind::Random(_) => Kind::Plain,
        };
        let part = self.with_same_flags(Self::of_kind(own_part(value, layout).into(), Some(layout), kind));
        _ = part.0.splits.whole.set(Arc::downgrade(&self.0));
        parts.push(Part { parameter: part.clone(), values: [value.remember(), part.value().remember()] });
        part
    }

    #[track_caller]
    fn with_same_flags(&self, other: Self) -> Self {
        other.set_requires_grad(self.requires_grad());
        other.set_sparse_grad(self.has_sparse_grad());
        other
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
        let gather = |part: Tensor, shard: &Shard| gather_parts(&part, shard.axis, shard);
        operation("gather", &[&value], || layout.splits().try_fold(value.clone(), gather))
    }

    /// A new parameter that starts at a whole value, and is split and sparse if this one is.
    #[track_caller]
    pub(crate) fn new_like(&self, whole: Tensor) -> Self {
        let mut new = Self::new(whole);
        for shard in Vec::from_iter(self.layout().into_iter().flat_map(Shard::splits)).into_iter().rev() {
            new = new.shard_among(shard.group, shard.axis);
        }
        new.set_sparse_grad(self.has_sparse_grad());
        new
    }

    /// Frees its value, for which its parts now stand. Whoever reads it gets an error that says why.
    pub(crate) fn retire(&self, dtype: crate::dtype::DType, reason: &'static str) -> Result<()> {
        let old = self.slot().read().clone();
        let gone = Tensor::lazy(crate::ir::Type::new(dtype, &old.ty()?.shape), old.device(), move |_| {
            Tensor::failed(error!(Value, "{reason}"))
        });
        self.0.splits.parts.lock().clear();
        super::state::Locked::new(std::slice::from_ref(self)).replace([gone]);
        Ok(())
    }

    /// That of the whole value.
    pub(crate) fn whole_shape(&self) -> Result<Vec<usize>> {
        let shape = self.value().into_checked()?.shape();
        Ok(self.layout().map_or_else(|| shape.to_vec(), |layout| layout.whole_shape().to_vec()))
    }

    /// As [`assign`](Self::assign), with the whole value.
    #[track_caller]
    pub(crate) fn assign_whole(&self, whole: &Tensor) -> Result<()> {
        match self.layout() {
            Some(layout) => {
                let splits = Vec::from_iter(layout.splits());
                self.assign(&splits.into_iter().try_rfold(whole.clone(), |whole, shard| own_part(&whole, shard))?)
            }
            None if whole.is_quantized() => self.assign(whole),
            None => self.assign(&whole.reshape(self.value().shape())),
        }
    }
}

/// Refuses distinct parameters of which two come from one weight: they would be trained apart.
pub(super) fn check_ties(parameters: &[Parameter]) -> Result<()> {
    if parameters.iter().all(|parameter| parameter.layout().is_none()) {
        return Ok(());
    }
    let mut seen = FxHashMap::default();
    for parameter in parameters {
        let whole = parameter.0.splits.whole.get().map_or(parameter.identity(), |whole| whole.as_ptr().addr());
        let axis = parameter.layout().map(|layout| layout.axis);
        let cause = match seen.insert(whole, axis).map(|other| other.zip(axis)) {
            None => continue,
            Some(None) => "split in one layer and whole in another; split it along the same axis in both".into(),
            Some(Some((a, b))) if a == b => "split twice, and has changed in between; split both layers first".into(),
            Some(Some((a, b))) => {
                format!("split along axis {a} in one layer and along axis {b} in another; choose one")
            }
        };
        return Err(error!(Value, "a tied weight is {cause}"));
    }
    Ok(())
}

/// A view would keep the memory of the whole.
pub(super) fn own_part(whole: &Tensor, layout: &Shard) -> Result<Tensor> {
    let part = whole.shard_of(layout);
    if part.is_lazy() { Ok(part) } else { crate::tensor::apply(crate::ir::Op::Copy, &[&part]) }
}
