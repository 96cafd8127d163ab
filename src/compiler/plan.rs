//! What the compiler hands to a back end: kernels in order, over buffers whose sizes may be symbolic.

use super::Layout;
use crate::error::Origin;
use crate::ir::{Literal, Op, Type};
use smallvec::SmallVec;
use std::sync::Arc;

#[derive(Debug, Default)]
pub(crate) struct Plan {
    pub roles: Vec<Role>,
    pub buffers: Vec<Buffer>,
    pub steps: Vec<Step>,
    /// Each is row-major and fills a buffer whose home is an input or a result.
    pub outputs: Vec<Place>,
    /// The number of slots in the arena. A slot is as large as the largest of its buffers.
    pub slots: usize,
    /// A device may not capture its launches.
    #[cfg_attr(not(feature = "__cube"), expect(dead_code))]
    pub is_never_replayed: bool,
}

/// What an input of the graph is to the caller. Inputs are row-major.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    Argument,
    /// A parameter that is only read, so that work on it alone is worth keeping between calls.
    Weight,
    /// A parameter that the output of this number replaces.
    Updated(usize),
}

#[derive(Debug)]
pub(crate) struct Buffer {
    pub home: Home,
    pub ty: Type,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Home {
    Input(usize),
    Constant(Arc<Literal>),
    Slot(usize),
    /// Memory that the caller keeps. It may be the memory of the input `over`, if nobody else holds that: no step
    /// from the one that writes it onwards can fail or needs the old contents.
    Result {
        over: Option<usize>,
    },
}

/// A value within a buffer.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Place {
    pub buffer: usize,
    pub ty: Type,
    pub layout: Layout,
}

/// One kernel. It is never a view, and pointwise and row-wise work is always a region.
#[derive(Debug)]
pub(crate) struct Step {
    pub op: Op,
    pub operands: SmallVec<[Place; 2]>,
    /// Each fills a buffer of its own.
    pub results: SmallVec<[Place; 1]>,
    pub origin: Origin,
}
