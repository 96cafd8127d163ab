//! The part of a tensor that one rank holds.

use super::ProcessGroup;
use crate::error::{Result, ensure};
use std::fmt;
use std::ops::Range;

/// The layout of a [split](crate::Parameter::shard) parameter: which part of the whole this rank holds.
///
/// The parts lie in the order of the ranks. If they cannot be equal, the first ones are longer by one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Shard {
    /// That of what is split: the whole, or else the part that `outer` names.
    pub shape: Vec<usize>,
    /// The axis that is split.
    pub axis: usize,
    /// This rank's positions on it.
    pub range: Range<usize>,
    /// The ranks that have the parts.
    pub group: ProcessGroup,
    /// An earlier split, along another axis of a mesh.
    pub outer: Option<Box<Shard>>,
}

impl Shard {
    /// The part of the job's rank `rank`.
    pub(crate) fn new(shape: Vec<usize>, axis: usize, group: ProcessGroup, rank: usize) -> Result<Self> {
        let (len, ranks, position) = (shape[axis], group.size(), group.position(rank));
        ensure!(len >= ranks, Shape, "axis {axis} of {shape:?} is too short to give each of {ranks} ranks a part");
        let edge = |position: usize| len / ranks * position + position.min(len % ranks);
        Ok(Self { shape, axis, range: edge(position)..edge(position + 1), group, outer: None })
    }

    /// Itself and the earlier splits, the first one last.
    pub(crate) fn splits(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |shard| shard.outer.as_deref())
    }

    pub(crate) fn whole_shape(&self) -> &[usize] {
        &self.splits().last().unwrap_or(self).shape
    }

    /// Where the part starts in the whole.
    pub(crate) fn corner(&self) -> Vec<usize> {
        let mut corner = vec![0; self.shape.len()];
        self.splits().for_each(|shard| corner[shard.axis] += shard.range.start);
        corner
    }

    pub(crate) fn overlaps(&self, group: ProcessGroup) -> bool {
        self.splits().any(|shard| shard.group.overlaps(group))
    }

    pub(crate) fn own_shape(&self) -> Vec<usize> {
        let mut shape = self.shape.clone();
        shape[self.axis] = self.range.len();
        shape
    }

    /// The row-major positions in the whole of the part's elements.
    pub(crate) fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        let [outer, inner] =
            [&self.shape[..self.axis], &self.shape[self.axis + 1..]].map(|numbers| numbers.iter().product());
        let edge = move |row: usize, position: usize| (row * self.shape[self.axis] + position) * inner;
        (0..outer).map(move |row| edge(row, self.range.start)..edge(row, self.range.end))
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.splits().try_for_each(|shard| write!(f, "{:?} of axis {} of ", shard.range, shard.axis))?;
        write!(f, "{:?}", self.whole_shape())
    }
}
