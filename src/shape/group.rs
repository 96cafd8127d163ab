//! Some of a job's ranks.

use serde::{Deserialize, Serialize};

/// The ranks that take part in a collective: all of them, or those along an axis of a [`Mesh`](crate::distributed::Mesh).
///
/// It is the same value on every rank, and means the group that the calling rank is in.
#[doc(alias = "communicator")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ProcessGroup {
    /// Groups are counted from this rank on.
    pub(crate) first: u32,
    /// From one member to the next.
    pub(crate) stride: u32,
    pub(crate) len: u32,
}

const BITS: u32 = 21;

impl ProcessGroup {
    pub(crate) const MAX_RANKS: usize = 1 << (BITS - 1);
    pub(crate) const ALONE: Self = Self::new(0, 1, 1);

    pub(crate) const fn new(first: usize, stride: usize, len: usize) -> Self {
        Self { first: first as u32, stride: stride as u32, len: len as u32 }
    }

    /// The number of its ranks.
    pub fn size(self) -> usize {
        self.len as usize
    }

    /// A rank's number within its group.
    pub(crate) fn position(self, rank: usize) -> usize {
        rank.saturating_sub(self.first as usize) / self.stride as usize % self.size()
    }

    /// The rank at a position of the group that `rank` is in.
    pub(crate) fn member(self, rank: usize, position: usize) -> usize {
        rank + position * self.stride as usize - self.position(rank) * self.stride as usize
    }

    /// Whether a rank's two groups have another rank in common.
    pub(crate) fn overlaps(self, other: Self) -> bool {
        self.len > 1 && other.len > 1 && self.stride < other.stride * other.len && other.stride < self.stride * self.len
    }

    /// It is 0 for none.
    #[inline]
    pub(crate) fn to_word(group: Option<Self>) -> u64 {
        group.map_or(0, |group| {
            u64::from(group.len) | u64::from(group.stride) << BITS | u64::from(group.first) << (2 * BITS)
        })
    }

    #[inline]
    pub(crate) fn from_word(word: u64) -> Option<Self> {
        let field = |at: u32| (word >> (at * BITS)) as u32 % (1 << BITS);
        (word != 0).then(|| Self { len: field(0), stride: field(1), first: field(2) })
    }
}
