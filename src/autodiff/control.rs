//! The gradient rules of branches, loops, sections that are computed again, and the user's own. The gradient of a
//! branch is a branch, and that of a loop is a loop over its steps in reverse. Both compute their bodies again, so a
//! loop keeps only its carries.

use super::rules::missing;
use super::wide_zeros;
use crate::backend::Device;
use crate::error::{Result, ensure};
use crate::ir::{Cond, Graph, Loop, Op, Trips};
use crate::shape::guards::current_trace;
use crate::tensor::body::{Branches, Steps, inline};
use crate::tensor::heavy::{GradientStep, Gradients};
use crate::tensor::replay::Replay;
use crate::tensor::tape::{CustomRule, Recording};
use crate::tensor::{Tensor, apply, make, trace};

pub(super) fn pull_back(op: &Op, step: &GradientStep) -> Result<Gradients> {
    let reads = trace::reads();
    let gradients = match op {
        Op::Cond(cond) => branch(cond, step)?,
        Op::Loop(iteration) => repeat(iteration, step)?,
        Op::Custom(_, rule) if op.section().is_some() => {
            section(rule.downcast_ref().ok_or_else(|| missing(op))?, step)?
        }
        Op::Custom(_, rule) => return custom(rule.downcast_ref().ok_or_else(|| missing(op))?, step),
        op => return Err(missing(op)),
    };
    ensure!(
        trace::reads() == reads,
        Gradient,
        "a `bprop` inside compiled control flow reads a tensor's elements; write it with tensor operations"
    );
    Ok(gradients)
}

fn custom(rule: &CustomRule, step: &GradientStep) -> Result<Gradients> {
    let outputs = step.results.len();
    ensure!(
        !step.wanted[..outputs].contains(&true),
        Gradient,
        "`forward` uses a tensor or parameter that is being differentiated and is not among the inputs; pass it in"
    );
    let gradients = (0..outputs).map(|output| step.gradient(output)).collect::<Vec<_>>();
    let gradients = rule.0(&step.operands[outputs..], step.results, &gradients)?;
    Ok(std::iter::repeat_n(None, outputs).chain(gradients.into_iter().map(Some)).collect())
}

/// The gradients of some operands, in their places among all.
fn spread(step: &GradientStep, operands: &[usize], gradients: impl IntoIterator<Item = Tensor>) -> Gradients {
    let mut all = vec![None; step.operands.len()];
    operands.iter().zip(gradients).for_each(|(&operand, gradient)| all[operand] = Some(gradient));
    all
}

/// From the gradients of some of a body's outputs to those of its `watched` inputs.
fn through(
    body: &Graph,
    mut inputs: Vec<Tensor>,
    watched: &[usize],
    seeds: impl Iterator<Item = (usize, Tensor)>,
    device: Device,
) -> Result<Vec<Tensor>> {
    for &input in watched {
        inputs[input] = inputs[input].alias()?;
    }
    let recording = Recording::start(watched.iter().map(|&input| inputs[input].clone()).collect());
    let outputs = match current_trace() {
        Some(_) => inline(body, &inputs, device)?,
        None => Replay::new(Vec::new(), device).silent().body(body, &inputs, body.outputs.len())?,
    };
    super::pull_back(recording.finish(), &Vec::from_iter(seeds.map(|(output, seed)| (outputs[output].clone(), seed))))
}

fn section(graph: &Graph, step: &GradientStep) -> Result<Gradients> {
    let first = step.results.len();
    let wanted: Vec<_> = (first..step.operands.len()).filter(|&operand| step.wanted[operand]).collect();
    let inputs = step.operands[first..].iter().map(|input| apply(Op::Barrier, &[input])).collect::<Result<_>>()?;
    let seeds = step.incoming.iter().enumerate().filter_map(|(output, seed)| Some((output, seed.clone()?)));
    let watched = Vec::from_iter(wanted.iter().map(|operand| operand - first));
    Ok(spread(step, &wanted, through(graph, inputs, &watched, seeds, step.results[0].device())?))
}

fn branch(cond: &Cond, step: &GradientStep) -> Result<Gradients> {
    let (predicate, device) = (&step.operands[0], step.operands[0].device());
    let wanted: Vec<_> = (1..step.operands.len()).filter(|&operand| step.wanted[operand]).collect();
    let watched: Vec<_> = wanted.iter().map(|operand| operand - 1).collect();
    let branches = Branches::record(device, |taken| {
        let seeds = step.incoming.iter().enumerate().filter_map(|(output, seed)| Some((output, seed.clone()?)));
        through(&cond.branches[usize::from(!taken)], step.operands[1..].to_vec(), &watched, seeds, device)
    })?;
    Ok(spread(step, &wanted, branches.apply(predicate)?))
}

fn repeat(iteration: &Loop, step: &GradientStep) -> Result<Gradients> {
    let (device, first_shared) = (step.results[0].device(), iteration.carries + iteration.scanned);
    // A carry that needs no gradient at first may depend on what does by the next step.
    let carried: Vec<_> = (0..iteration.carries).filter(|&carry| step.operands[carry].dtype().is_float()).collect();
    let [scanned, shared] = [iteration.carries..first_shared, first_shared..step.operands.len()]
        .map(|operands| Vec::from_iter(operands.filter(|&operand| step.wanted[operand])));
    let seeded: Vec<_> =
        (iteration.carries..step.results.len()).filter(|&stack| step.incoming[stack].is_some()).collect();
    let wanted = [&carried[..], &shared, &scanned].concat();

    let sums = shared.iter().map(|&operand| wide_zeros(&step.operands[operand]).into());
    let carries: Vec<_> = carried.iter().map(|&carry| step.gradient(carry).widened()).chain(sums).collect();
    // What each step took, and then the gradients of what it stacked.
    let numbers = make(Op::Iota(iteration.trips.size()), device)?;
    let history = &step.results[step.results.len() - iteration.carries..];
    let taken = [&numbers].into_iter().chain(history).chain(&step.operands[iteration.carries..first_shared]);
    let stacks = taken.chain(seeded.iter().flat_map(|&stack| &step.incoming[stack]));
    let stacks = Vec::from_iter(stacks.map(|stack| stack.flip(0)));

    let steps = Steps::record(&carries, &stacks, device, |_, carries, rows| {
        let ((of_carries, sums), (taken, of_rows)) = (carries.split_at(carried.len()), rows.split_at(1 + first_shared));
        let seeds = carried.iter().chain(&seeded).copied().zip(of_carries.iter().chain(of_rows).cloned());
        let (inputs, watched) = ([taken, &step.operands[first_shared..]].concat(), wanted.iter().map(|at| at + 1));
        let mut gradients = through(&iteration.body, inputs, &Vec::from_iter(watched), seeds, device)?;
        gradients[carried.len()..].iter_mut().zip(sums).for_each(|(gradient, sum)| *gradient += sum);
        Ok::<_, crate::Error>(gradients)
    })?;
    let mut gradients = steps.apply(Trips::Count(iteration.trips.size()))?;
    for stack in &mut gradients[carries.len()..] {
        *stack = stack.flip(0);
    }
    Ok(spread(step, &wanted, gradients))
}
