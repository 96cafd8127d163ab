//! A fused region: a straight-line program over the rows of one shape. It holds no sizes, so it serves any.

use super::{Op, Type};
use crate::dtype::DType;
use smallvec::SmallVec;

/// Each instruction gives one value, which later ones name by its position. A value has either the region's shape
/// or, if it is `per_row`, that shape with 1 on the last axis.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Region {
    pub instructions: Vec<Instruction>,
    /// The values that leave the region, none twice and none of them a load.
    pub results: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Instruction {
    pub action: Action,
    pub operands: SmallVec<[usize; 3]>,
    pub dtype: DType,
    pub per_row: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Action {
    /// The region's operand of this number. Operands are loaded in order, each once, and the first is not per row.
    Load(usize),
    /// A pointwise or row-wise primitive, or a reduction over the last axis.
    Apply(Op),
    /// `a * b + c` in `f32`, rounded as the two operations are.
    MultiplyAdd,
    /// Repeats a per-row value along its row.
    Expand,
    /// The second result of the instruction before.
    Second,
}

impl Region {
    /// The region that applies one pointwise or row-wise primitive.
    pub fn of(op: &Op, operands: &[&Type], results: &[Type]) -> Self {
        let per_row = |ty: &Type| op.is_rowwise() && ty.shape.last() != operands[0].shape.last();
        let instruction =
            |action, operands, ty: &Type| Instruction { action, operands, dtype: ty.dtype, per_row: per_row(ty) };
        let loads =
            operands.iter().enumerate().map(|(index, ty)| instruction(Action::Load(index), SmallVec::new(), ty));
        let mut instructions: Vec<_> = loads.collect();
        instructions.push(instruction(Action::Apply(op.clone()), (0..operands.len()).collect(), &results[0]));
        instructions.extend(results.get(1).map(|ty| instruction(Action::Second, SmallVec::new(), ty)));
        Self { results: (operands.len()..instructions.len()).collect(), instructions }
    }

    /// Whether it needs whole rows at a time.
    pub fn has_rows(&self) -> bool {
        self.instructions.iter().any(|instruction| instruction.per_row || instruction.needs_rows())
    }

    pub fn can_fail(&self) -> bool {
        let fails = |instruction: &Instruction| matches!(instruction.action, Action::Apply(Op::Binary(binary)) if binary.can_fail(instruction.dtype));
        self.instructions.iter().any(fails)
    }

    /// For each value, the last instruction that reads it, or its own if none does.
    pub fn last_uses(&self) -> Vec<usize> {
        let mut last: Vec<_> = (0..self.instructions.len()).collect();
        for (position, instruction) in self.instructions.iter().enumerate() {
            instruction.operands.iter().for_each(|&operand| last[operand] = position);
        }
        last
    }
}

impl Instruction {
    pub fn needs_rows(&self) -> bool {
        match &self.action {
            Action::Apply(op) => !op.is_pointwise(),
            Action::Expand | Action::Second => true,
            Action::Load(_) | Action::MultiplyAdd => false,
        }
    }
}
