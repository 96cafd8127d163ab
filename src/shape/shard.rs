//! The part of a tensor that one rank holds.

use crate::error::{Result, ensure};
use std::fmt;
use std::ops::Range;

/// The layout of a [split](crate::Parameter::shard) parameter: which part of the whole this rank holds.
///
/// The parts lie in the order of the ranks. If they cannot be equal, the first ones are longer by one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Shard {
    /// That of the whole.
    pub shape: Vec<usize>,
    /// The axis that is split.
    pub axis: usize,
    /// This rank's positions on it.
    pub range: Range<usize>,
}

impl Shard {
    pub(crate) fn new(shape: Vec<usize>, axis: usize, rank: usize, ranks: usize) -> Result<Self> {
        let len = shape[axis];
        ensure!(len >= ranks, Shape, "axis {axis} of {shape:?} is too short to give each of {ranks} ranks a part");
        let edge = |rank: usize| len / ranks * rank + rank.min(len % ranks);
        Ok(Self { shape, axis, range: edge(rank)..edge(rank + 1) })
    }

    pub(crate) fn own_shape(&self) -> Vec<usize> {
        let mut shape = self.shape.clone();
        shape[self.axis] = self.range.len();
        shape
    }

    /// The row-major positions in the whole of the part's elements.
    pub(crate) fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        let [outer, inner] = [&self.shape[..self.axis], &self.shape[self.axis + 1..]].map(|own| own.iter().product());
        let edge = move |row: usize, position: usize| (row * self.shape[self.axis] + position) * inner;
        (0..outer).map(move |row| edge(row, self.range.start)..edge(row, self.range.end))
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} of axis {} of {:?}", self.range, self.axis, self.shape)
    }
}
