//! Memory planning: which buffers can share a slot of the arena, and which parameters can be updated in place.

use super::plan::{Home, Plan, Role, Step};
use crate::ir::{Action, Op};
use crate::shape::Size;
use std::collections::BTreeMap;

/// What lives for more steps than this takes only a slot of about its size: it would keep a larger one from others.
const LONG_LIFE: usize = 16;

/// The buffers that are in use at a step: its own, and at the end of a chain those of all of it.
fn touched(plan: &Plan, index: usize) -> impl Iterator<Item = usize> {
    let first =
        plan.chains.binary_search_by_key(&(index + 1), |chain| chain.end).map_or(index, |at| plan.chains[at].start);
    plan.steps[first..=index]
        .iter()
        .flat_map(|step| step.operands.iter().chain(&step.results))
        .map(|place| place.buffer)
}

/// For each buffer, the last step that touches it. Outputs outlive every step.
fn last_uses(plan: &Plan) -> Vec<usize> {
    let mut last = vec![0; plan.buffers.len()];
    for index in 0..plan.steps.len() {
        touched(plan, index).for_each(|buffer| last[buffer] = index);
    }
    plan.outputs.iter().for_each(|place| last[place.buffer] = usize::MAX);
    last
}

/// Whether the step can write a result into a buffer that it reads: it must read each element only at the position
/// that it then writes, and never afterwards.
fn can_overwrite(plan: &Plan, step: &Step, result: usize, buffer: usize) -> bool {
    if let (Op::PutRows, [base, _, rows]) = (&step.op, &step.operands[..]) {
        let is_whole = base.layout == step.results[0].layout && plan.buffers[buffer].ty == base.ty;
        return base.buffer == buffer && rows.buffer != buffer && is_whole;
    }
    let Op::Region(region) = &step.op else { return false };
    let (written, writer) = (&step.results[result], region.results[result]);
    let last_uses = region.last_uses();
    let harmless = |(position, operand): (usize, usize)| {
        let read = &step.operands[operand];
        read.buffer != buffer
            || (read.ty == written.ty && read.layout == written.layout && last_uses[position] <= writer)
    };
    let loads = region.instructions.iter().enumerate().filter_map(|(position, instruction)| match instruction.action {
        Action::Load(operand) => Some((position, operand)),
        _ => None,
    });
    let ty = &plan.buffers[buffer].ty;
    ty.dtype == written.ty.dtype && ty.len() == written.ty.len() && !region.instructions[writer].needs_rows() && {
        loads
    }
    .all(harmless)
}

/// Lets new values of parameters take the memory of the old ones, where a failed call would still change nothing.
pub(super) fn reuse_parameters(plan: &mut Plan) {
    let last = last_uses(plan);
    // Other steps may meet a bad index, or need scratch memory that is not there.
    let safe = |step: &Step| match &step.op {
        Op::Region(region) => !region.can_fail() && !region.has_rows(),
        op => *op == Op::PutRows,
    };
    let first_safe = plan.steps.iter().rposition(|step| !safe(step)).map_or(0, |step| step + 1);
    for index in first_safe..plan.steps.len() {
        for operand in 0..plan.steps[index].operands.len() {
            let (step, old) = (&plan.steps[index], plan.steps[index].operands[operand].buffer);
            let Home::Input(input) = plan.buffers[old].home else { continue };
            let Role::Updated(output) = plan.roles[input] else { continue };
            let new = plan.outputs[output].buffer;
            let Some(result) = step.results.iter().position(|place| place.buffer == new) else { continue };
            if last[old] == index && can_overwrite(plan, step, result, old) {
                plan.buffers[new].home = Home::Result { over: Some(input) };
            }
        }
    }
}

/// Gives each temporary buffer a slot. Among free slots that fit, the one freed last is taken: it is still in cache.
pub(super) fn assign_slots(plan: &mut Plan, estimate: &dyn Fn(&Size) -> i64) {
    let mut last = last_uses(plan);
    let mut sizes: Vec<i64> = Vec::new();
    let mut free: BTreeMap<i64, Vec<usize>> = BTreeMap::new();
    for index in 0..plan.steps.len() {
        for result in 0..plan.steps[index].results.len() {
            let step = &plan.steps[index];
            let buffer = step.results[result].buffer;
            let (Home::Slot(_), ty) = (&plan.buffers[buffer].home, &plan.buffers[buffer].ty) else { continue };
            let bytes = estimate(&ty.len()).max(1).saturating_mul(ty.dtype.size() as i64);
            let dying = step.operands.iter().filter(|place| last[place.buffer] == index).find_map(|place| {
                let Home::Slot(slot) = plan.buffers[place.buffer].home else { return None };
                can_overwrite(plan, step, result, place.buffer).then_some((place.buffer, slot))
            });
            let slot = if let Some((old, slot)) = dying {
                last[old] = usize::MAX;
                slot
            } else {
                take_fitting(&mut free, bytes, last[buffer] - index > LONG_LIFE).unwrap_or(sizes.len())
            };
            sizes.resize(sizes.len().max(slot + 1), 0);
            sizes[slot] = sizes[slot].max(bytes);
            plan.buffers[buffer].home = Home::Slot(slot);
        }
        for buffer in touched(plan, index) {
            if let (Home::Slot(slot), true) = (&plan.buffers[buffer].home, last[buffer] == index) {
                last[buffer] = usize::MAX;
                free.entry(sizes[*slot]).or_default().push(*slot);
            }
        }
    }
    plan.slots = sizes.len();
}

/// A free slot a little larger than `bytes`, or else a little smaller, which will grow.
fn take_fitting(free: &mut BTreeMap<i64, Vec<usize>>, bytes: i64, lives_long: bool) -> Option<usize> {
    let larger =
        free.range(bytes..=if lives_long { bytes.saturating_add(bytes / 4) } else { bytes.saturating_mul(4) }).next();
    let size = *larger.or_else(|| free.range(bytes / 2..bytes).next_back())?.0;
    let slots = free.get_mut(&size)?;
    let slot = slots.pop();
    if slots.is_empty() {
        free.remove(&size);
    }
    slot
}
