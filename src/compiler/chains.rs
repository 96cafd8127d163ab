//! Finds each depthwise convolution with the convolutions just before and after it. The images between those are wide and take
//! little arithmetic, so a back end gains by running such a *chain* on a part of them at a time.

use super::plan::{Home, Plan, Step};
use crate::ir::Fusion;
use crate::shape::Size;

/// Makes the steps of each chain neighbours, and lists them in the plan.
pub(super) fn gather(plan: &mut Plan) {
    let Plan { steps, buffers, .. } = &*plan;
    let is_convolution = |step: &Step| step.op.fusion() == Fusion::Channels;
    let is_depthwise = |step: &Step| is_convolution(step) && step.operands[1].ty.shape[1] == Size::ONE;
    if !steps.iter().any(is_depthwise) {
        return;
    }
    let mut readers = vec![Vec::new(); buffers.len()];
    for (index, step) in steps.iter().enumerate() {
        step.operands.iter().for_each(|place| readers[place.buffer].push(index));
    }
    let next = |index: usize| {
        let result = steps[index].results.first().filter(|_| is_convolution(&steps[index]))?;
        let (Home::Slot(_), &[next]) = (&buffers[result.buffer].home, &readers[result.buffer][..]) else { return None };
        (is_convolution(&steps[next]) && steps[next].operands[0] == *result).then_some(next)
    };
    // For each step, the last of its chain.
    let mut ends = vec![None; steps.len()];
    for first in 0..steps.len() {
        let Some(second) = next(first).filter(|_| ends[first].is_none()) else { continue };
        let last = match [first, second].map(|index| is_depthwise(&steps[index])) {
            [false, false] => continue,
            [false, true] => next(second).unwrap_or(second),
            [true, _] => second,
        };
        [first, second, last].into_iter().for_each(|member| ends[member] = Some(last));
    }
    // Only the next member reads what one writes, so all can wait for the last.
    let places = ends.into_iter().enumerate().map(|(index, end)| end.unwrap_or(index));
    let mut placed = Vec::from_iter(places.zip(std::mem::take(&mut plan.steps)));
    placed.sort_by_key(|(place, _)| *place);
    let mut start = 0;
    for members in placed.chunk_by(|a, b| a.0 == b.0) {
        plan.chains.extend((members.len() > 1).then_some(start..start + members.len()));
        start += members.len();
    }
    plan.steps = placed.into_iter().map(|(_, step)| step).collect();
}
