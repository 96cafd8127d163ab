//! What the compiler hands to a back end: kernels in order, over buffers whose sizes may be symbolic.

use super::Layout;
use crate::error::Origin;
use crate::ir::{Literal, Op, Type};
use crate::shape::Size;
use smallvec::SmallVec;
use std::ops::Range;
use std::sync::Arc;

#[derive(Debug, Default)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Plan {
    pub roles: Vec<Role>,
    pub buffers: Vec<Buffer>,
    pub steps: Vec<Step>,
    /// Runs of convolutions, each of which alone reads what the one before writes. None of their buffers share a slot.
    pub chains: Vec<Range<usize>>,
    /// Each is row-major, and fills a buffer whose home is an input or a result, or starts one that is appended to.
    pub outputs: Vec<Place>,
    /// The number of slots in the arena. A slot is as large as the largest of its buffers.
    pub slots: usize,
    /// A device may not capture its launches.
    #[allow(dead_code, reason = "the host launches nothing")]
    pub is_never_replayed: bool,
}

/// What an input of the graph is to the caller. Inputs are row-major.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Role {
    Argument,
    /// A parameter that is only read, so that work on it alone is worth keeping between calls.
    Weight,
    /// A parameter that the output of this number replaces.
    Updated(usize),
}

#[derive(Debug)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Buffer {
    pub home: Home,
    pub ty: Type,
}

#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Home {
    Input(usize),
    Constant(Arc<Literal>),
    Slot(usize),
    /// Memory that the caller keeps. It may be the memory of the input `over`, if nobody else holds that: no step
    /// from the one that writes it onwards can fail or needs the old contents.
    Result {
        over: Option<usize>,
    },
    /// Memory that the caller keeps, with room for more. It starts with the elements of `input`, and is that input's own if
    /// there is room after those. Without an input, a step writes the `old_len` elements that are appended to.
    Appended {
        input: Option<usize>,
        old_len: Size,
    },
}

/// A value within a buffer.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Place {
    pub buffer: usize,
    pub ty: Type,
    pub layout: Layout,
}

/// One kernel or collective. It is never a view, and pointwise and row-wise work is always a region. An `Append` is the
/// copy of its one operand into a part of its buffer.
#[derive(Debug)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Step {
    pub op: Op,
    pub operands: SmallVec<[Place; 2]>,
    /// Each has a buffer of its own.
    pub results: SmallVec<[Place; 1]>,
    pub origin: Origin,
}
