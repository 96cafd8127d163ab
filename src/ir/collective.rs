//! The primitives in which all ranks of a group take part. Every rank must reach the same ones in the same order, so no pass
//! drops, merges or moves them.

use super::{Op, Type};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::shape::ProcessGroup;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Collective {
    pub exchange: Exchange,
    pub group: ProcessGroup,
    /// What it is for, in the user's words. Ranks that meet with different purposes have lost step.
    pub purpose: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Exchange {
    /// The sum of the ranks' operands.
    Sum,
    /// The operands of so many ranks, stacked.
    Gather(usize),
    /// This rank's row of the sum. The operand has one for each rank.
    Scatter,
    /// The operand of the rank at this position.
    Broadcast(usize),
    /// Starts the sum of the ranks' operands, as the bucket of this number. Its result serves only as the operand of `End`.
    Begin(usize),
    /// That sum.
    End(usize),
}

impl Exchange {
    pub fn infer(self, x: &Type) -> Result<Type> {
        let adds = !matches!(self, Self::Gather(_) | Self::Broadcast(_));
        ensure!(!adds || x.dtype != DType::Bool, DType, "bools cannot be added; cast them first");
        Ok(match self {
            Self::Gather(ranks) => x.stacked(ranks.into()),
            Self::Scatter => x.row(),
            Self::Sum | Self::Broadcast(_) | Self::Begin(_) | Self::End(_) => x.clone(),
        })
    }
}

impl Op {
    /// Whether other ranks take part in it, or in a graph inside.
    pub fn communicates(&self) -> bool {
        let mut inside = self.bodies().iter().flat_map(|body| &body.nodes);
        matches!(self, Self::Collective(_)) || inside.any(|node| node.op.communicates())
    }

    /// Whether it must run, in its turn, even if nothing reads its result.
    pub fn is_ordered(&self) -> bool {
        self.binds().is_some() || self.communicates()
    }
}
