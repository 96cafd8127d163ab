//! Ranks in a grid with named axes.

use crate::backend::world::World;
use crate::error::{Result, ensure, error};
use crate::shape::ProcessGroup;
use crate::tensor::operation_with;
use serde::{Deserialize, Serialize};
use std::fmt;

const MAX_AXES: usize = 6;

/// The ranks of a job as a grid with named axes, each of which can serve one kind of parallelism. Neighbours along the last axis have
/// consecutive ranks, so that axis is for what needs the fastest links.
///
/// A mesh is only a description, so one process can plan for any.
///
/// ```
/// # use sporecast::prelude::*;
/// let mesh = distributed::Mesh::new([("data", distributed::size()), ("model", 1)])?;
/// assert_eq!(mesh.group("data")?.rank(), distributed::rank());
/// # Ok::<(), sporecast::Error>(())
/// ```
#[doc(alias = "DeviceMesh", alias = "device_matrix", alias = "Layout")]
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "Vec<(String, usize)>", into = "Vec<(String, usize)>")]
pub struct Mesh(Vec<(String, usize)>);

impl Mesh {
    /// From the name and the length of each axis.
    ///
    /// # Errors
    /// If two have one name, a length is 0, or there are more than 6 axes or 2^20 ranks.
    #[track_caller]
    pub fn new(axes: impl IntoIterator<Item = (impl Into<String>, usize)>) -> Result<Self> {
        let axes = Vec::from_iter(axes.into_iter().map(|(name, len)| (name.into(), len)));
        operation_with("Mesh::new", &[], || axes.try_into())
    }

    /// The number of its ranks.
    pub fn size(&self) -> usize {
        self.0.iter().fold(1, |size, (_, len)| size.saturating_mul(*len))
    }

    /// The ranks that differ from this one only along an axis.
    ///
    /// # Errors
    /// If there is no such axis, or the job has another number of ranks than the mesh.
    #[track_caller]
    pub fn group(&self, axis: &str) -> Result<ProcessGroup> {
        operation_with("Mesh::group", &[], || self.own_rank().and_then(|_| Ok(self.group_at(self.position(axis)?))))
    }

    pub(super) fn own_rank(&self) -> Result<usize> {
        let World { rank, size, .. } = World::get()?;
        ensure!(size == self.size(), Distributed, "the mesh {self} has {} ranks, but the job has {size}", self.size());
        Ok(rank)
    }

    pub(super) fn axes(&self) -> &[(String, usize)] {
        &self.0
    }

    pub(super) fn position(&self, axis: &str) -> Result<usize> {
        self.0
            .iter()
            .position(|(name, _)| name == axis)
            .ok_or_else(|| error!(Value, "the mesh {self} has no axis {axis:?}"))
    }

    pub(super) fn group_at(&self, axis: usize) -> ProcessGroup {
        ProcessGroup::new(0, self.0[axis + 1..].iter().map(|(_, len)| len).product(), self.0[axis].1)
    }
}

impl TryFrom<Vec<(String, usize)>> for Mesh {
    type Error = crate::Error;

    fn try_from(axes: Vec<(String, usize)>) -> Result<Self> {
        ensure!(axes.len() <= MAX_AXES, Value, "a mesh has at most {MAX_AXES} axes, not {}", axes.len());
        let mesh = Self(axes);
        for (at, (name, len)) in mesh.0.iter().enumerate() {
            ensure!(mesh.position(name)? == at, Value, "two axes of the mesh are named {name:?}");
            ensure!(*len > 0, Value, "the axis {name:?} of the mesh has no ranks");
        }
        ensure!(mesh.size() <= ProcessGroup::MAX_RANKS, Value, "the mesh {mesh} has more than 2^20 ranks");
        Ok(mesh)
    }
}

impl From<Mesh> for Vec<(String, usize)> {
    fn from(mesh: Mesh) -> Self {
        mesh.0
    }
}

impl fmt::Display for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.0.iter().map(|(name, len)| (name, len))).finish()
    }
}
