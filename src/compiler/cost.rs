//! How much a step or a whole graph computes, moves and holds.

use super::{Compiled, Home, Place, Plan, Routine, Step, Work};
use crate::ir::{Action, Op};
use crate::shape::Size;

impl Step {
    /// The arithmetic of its definition, whatever a kernel saves. A multiplication and an addition count as two, and
    /// any other function of an element as one.
    pub fn flops(&self, value: &dyn Fn(&Size) -> i64) -> u64 {
        let len = |place: &Place| value(&place.ty.len()) as u64;
        let operand = |index: usize| &self.operands[index];
        let shapes = |places: &[Place]| {
            Vec::from_iter(places.iter().map(|place| place.ty.shape.iter().map(|size| value(size) as usize).collect()))
        };
        match &self.op {
            Op::Heavy(heavy) => heavy.signature.flops(&shapes(&self.operands), &shapes(&self.results)),
            Op::Region(region) => {
                let full = region.instructions.iter().map(|instruction| match &instruction.action {
                    Action::Apply(op) if !instruction.per_row || !op.is_pointwise() => 1,
                    Action::MultiplyAdd if !instruction.per_row => 2,
                    _ => 0,
                });
                full.sum::<u64>() * len(operand(0))
            }
            Op::Reduce(..) | Op::ArgReduce(..) | Op::CumulativeSum => len(operand(0)),
            Op::IndexAdd(_) | Op::ScatterAdd(_) => len(operand(2)),
            _ => 0,
        }
    }

    /// The bytes of its operands and results. An element that is repeated counts once.
    pub fn bytes(&self, value: &dyn Fn(&Size) -> i64) -> u64 {
        let bytes = |place: &Place| {
            let axes = place.ty.shape.iter().zip(place.layout.strides(&place.ty.shape));
            let distinct =
                axes.map(|(size, stride)| if stride == Size::ZERO { value(size).min(1) } else { value(size) });
            place.ty.dtype.row_bytes(distinct.product::<i64>() as usize) as u64
        };
        if self.op == Op::PutRows {
            return bytes(&self.operands[1]) + 2 * bytes(&self.operands[2]);
        }
        // A look-up reads only what it gives.
        let picked = matches!(self.op, Op::IndexSelect(_) | Op::Gather(_)).then_some(&self.results[0]);
        self.operands.iter().skip(picked.iter().len()).chain(picked).chain(&self.results).map(bytes).sum()
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Cost {
    pub kernels: usize,
    pub flops: u64,
    /// The bytes of the largest arena.
    pub arena: u64,
}

impl Compiled {
    /// A `cond` counts as its dearer branch, a `while_loop` as one step, and a size that is not among `symbols` as 1.
    pub fn cost(&self, symbols: &[i64]) -> Cost {
        let value = |size: &Size| {
            size.evaluate(&[symbols, &vec![1; size.symbols().into_iter().max().unwrap_or(0) + 1]].concat()).unwrap_or(0)
        };
        match self {
            Self::Plan(plan) => plan.cost(&value),
            Self::Routine(routine, _) => routine.cost(&value),
        }
    }
}

impl Plan {
    fn cost(&self, value: &dyn Fn(&Size) -> i64) -> Cost {
        let mut slots = vec![0; self.slots];
        for buffer in &self.buffers {
            if let Home::Slot(slot) = buffer.home {
                slots[slot] = slots[slot].max(value(&buffer.ty.len()) as u64 * buffer.ty.dtype.size() as u64);
            }
        }
        let flops = self.steps.iter().map(|step| step.flops(value)).sum();
        Cost { kernels: self.steps.len(), flops, arena: slots.iter().sum() }
    }
}

impl Routine {
    fn cost(&self, value: &dyn Fn(&Size) -> i64) -> Cost {
        let both =
            |a: Cost, b: Cost, flops| Cost { kernels: a.kernels + b.kernels, flops, arena: a.arena.max(b.arena) };
        let stages = self.stages.iter().map(|stage| match &stage.work {
            Work::Kernels { plan, .. } => plan.cost(value),
            Work::Cond { branches, .. } => {
                let [a, b] = branches.each_ref().map(|branch| branch.cost(value));
                both(a, b, a.flops.max(b.flops))
            }
            Work::Loop { body, trips, .. } => {
                let step = body.cost(value);
                Cost { flops: step.flops.saturating_mul(value(&trips.size()) as u64), ..step }
            }
            Work::Bind(_) | Work::Print(_) | Work::Observe(_) => Cost::default(),
        });
        stages.fold(Cost::default(), |sum, cost| both(sum, cost, sum.flops.saturating_add(cost.flops)))
    }
}
