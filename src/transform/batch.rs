//! Records a graph again for a whole batch: each primitive's rule for operands that have one more axis in front.

use crate::backend::Device;
use crate::error::Result;
use crate::ir::{Cond, Graph, Loop, Node, Op, Span, Trips};
use crate::shape::{AxisList, Size, Sizes};
use crate::tensor::body::{Branches, Steps, repeat};
use crate::tensor::heavy::Row::{Each, Shared};
use crate::tensor::heavy::{self, Row};
use crate::tensor::{Tensor, apply, apply_all};

/// A size that the graph binds could differ from row to row, and other ranks expect a collective for each row.
pub(super) fn is_possible(graph: &Graph) -> bool {
    graph.nodes.iter().all(|node| !node.op.is_ordered())
}

/// The stacks of the graph's first `count` outputs. The others are kept for their errors and effects.
pub(super) fn run(graph: &Graph, inputs: &[Row], count: usize, len: &Size, device: Device) -> Result<Vec<Tensor>> {
    let batch = Batch { len, device };
    let outputs = graph.interpret(inputs, |node, operands| {
        if operands.iter().all(|operand| matches!(operand, Shared(_))) && !prints(&node.op) {
            let operands = Vec::from_iter(operands.iter().map(|operand| operand.tensor()));
            return Ok(repeat(node, node.op.clone(), &operands, device)?.into_iter().map(Shared).collect());
        }
        Ok(node.origin.run(|| batch.node(node, operands))?.into_iter().map(Each).collect())
    })?;
    outputs[count..].iter().try_for_each(|kept| kept.tensor().keep())?;
    outputs[..count].iter().map(|output| output.stacked(len)).collect()
}

fn prints(op: &Op) -> bool {
    op.shows() || op.bodies().iter().flat_map(|body| &body.nodes).any(|node| prints(&node.op))
}

struct Batch<'a> {
    len: &'a Size,
    device: Device,
}

impl Batch<'_> {
    fn shape(&self, row: &[Size]) -> Sizes {
        [self.len].into_iter().chain(row).cloned().collect()
    }

    fn stacks(&self, operands: &[&Row]) -> Result<Vec<Tensor>> {
        operands.iter().map(|operand| operand.stacked(self.len)).collect()
    }

    fn apply(&self, op: Op, operands: &[Tensor]) -> Result<Vec<Tensor>> {
        apply_all(op, &Vec::from_iter(operands), self.device).map(|results| results.into_vec())
    }

    fn node(&self, node: &Node, operands: &[&Row]) -> Result<Vec<Tensor>> {
        let shifted = |axes: &AxisList| axes.iter().map(|axis| axis + 1).collect::<AxisList>();
        let span = |span: &Span| Span { axis: span.axis + 1, ..span.clone() };
        let op = match (&node.op, operands) {
            (op, _) if op.is_pointwise() || matches!(op, Op::StopGradient | Op::Copy) => op.clone(),
            (op @ (Op::Barrier | Op::CumulativeSum | Op::ArgSort(..)), _) => op.clone(),
            (op @ Op::Custom(results, _), _) if op.section().is_some() => return self.stacks(&operands[..*results]),
            (Op::Reshape(shape), _) => Op::Reshape(self.shape(shape)),
            (Op::Broadcast(shape), _) => Op::Broadcast(self.shape(shape)),
            (Op::Permute(axes), _) => Op::Permute([0].into_iter().chain(shifted(axes)).collect()),
            (Op::Slice(old), _) => Op::Slice(span(old)),
            (Op::Unslice(old), _) => Op::Unslice(span(old)),
            (Op::Concat(axis), _) => Op::Concat(axis + 1),
            (Op::Reduce(reduction, axes, dtype), _) => Op::Reduce(*reduction, shifted(axes), *dtype),
            (Op::ArgReduce(extreme, axis), _) => Op::ArgReduce(*extreme, axis + 1),
            (Op::Gather(axis), _) => Op::Gather(axis + 1),
            (Op::ScatterAdd(axis), _) => Op::ScatterAdd(axis + 1),
            (Op::IndexSelect(axis) | Op::IndexAdd(axis), _) => return self.index(node, *axis, operands),
            (Op::Heavy(heavy), _) => {
                let batch = heavy::Batch { heavy, len: self.len, operands, results: &node.types };
                return heavy.definition().batch(&batch)?.map_or_else(|| self.by_rows(node, operands), Ok);
            }
            (op, _) if prints(op) || !op.bodies().iter().all(is_possible) => return self.by_rows(node, operands),
            (Op::Cond(cond), [Shared(condition), rest @ ..]) => return self.branch(cond, condition, rest),
            (Op::Loop(iteration), _) => return self.repeat(iteration, operands),
            _ => return self.by_rows(node, operands),
        };
        self.apply(op, &self.stacks(operands)?)
    }

    /// A loop over the batch, which is right for every primitive.
    fn by_rows(&self, node: &Node, operands: &[&Row]) -> Result<Vec<Tensor>> {
        let stacks = operands.iter().filter(|operand| matches!(operand, Each(_))).map(|stack| stack.tensor().clone());
        let steps = Steps::record(&[], &Vec::from_iter(stacks), self.device, |_, _, rows| {
            let mut rows = rows.iter();
            let operand = |row: &&Row| if let Shared(one) = row { Some(one.clone()) } else { rows.next().cloned() };
            self.apply(node.op.clone(), &Vec::from_iter(operands.iter().filter_map(operand)))
        })?;
        steps.apply(Trips::Count(self.len.clone()))
    }

    fn index(&self, node: &Node, axis: usize, operands: &[&Row]) -> Result<Vec<Tensor>> {
        let selects = operands.len() == 2;
        let mut stacks = self.stacks(operands)?;
        match operands {
            [_, Shared(indices), ..] => {
                stacks[1] = indices.clone();
                self.apply(if selects { Op::IndexSelect(axis + 1) } else { Op::IndexAdd(axis + 1) }, &stacks)
            }
            [Shared(table), Each(indices)] => {
                let mut shape = node.types[0].shape.clone();
                shape.insert(axis, self.len.clone());
                let picked = apply(node.op.clone(), &[table, &indices.flatten(0, 1)])?.reshaped(shape)?;
                let others = (0..picked.rank()).filter(|&other| other != axis);
                self.apply(Op::Permute([axis].into_iter().chain(others).collect()), &[picked])
            }
            _ => {
                let shape = if selects { self.shape(&node.types[0].shape) } else { stacks[2].ty()?.shape.clone() };
                let kept = |at: usize| if at == 0 || at == axis + 1 { shape[at].clone() } else { Size::ONE };
                stacks[1] = apply(Op::Broadcast(shape.clone()), &[&stacks[1].reshaped((0..shape.len()).map(kept))?])?;
                self.apply(if selects { Op::Gather(axis + 1) } else { Op::ScatterAdd(axis + 1) }, &stacks)
            }
        }
    }

    fn branch(&self, cond: &Cond, condition: &Tensor, operands: &[&Row]) -> Result<Vec<Tensor>> {
        let inputs = Vec::from_iter(operands.iter().copied().cloned());
        let branch =
            |taken: bool| run(&cond.branches[usize::from(!taken)], &inputs, cond.results, self.len, self.device);
        Branches::record(self.device, branch)?.apply(condition)
    }

    /// The steps stay the outer axis of what is scanned and stacked, with the batch inside.
    fn repeat(&self, iteration: &Loop, operands: &[&Row]) -> Result<Vec<Tensor>> {
        let (carries, rest) = operands.split_at(iteration.carries);
        let (scanned, shared) = rest.split_at(iteration.scanned);
        let by_step = |row: &&Row| if let Each(stack) = row { stack.transpose(0, 1) } else { row.tensor().clone() };
        let stacks = Vec::from_iter(scanned.iter().map(by_step));
        let steps = Steps::record(&self.stacks(carries)?, &stacks, self.device, |number, carries, rows| {
            let like = |(row, kind): (&Tensor, &&Row)| {
                if let Each(_) = kind { Each(row.clone()) } else { Shared(row.clone()) }
            };
            let taken = carries.iter().cloned().map(Each).chain(rows.iter().zip(scanned).map(like));
            let inputs = [Shared(number.clone())].into_iter().chain(taken).chain(shared.iter().copied().cloned());
            run(&iteration.body, &Vec::from_iter(inputs), iteration.carries + iteration.stacked, self.len, self.device)
        })?;
        let mut results = steps.apply(iteration.trips.clone())?;
        results[iteration.carries..].iter_mut().for_each(|stack| *stack = stack.transpose(0, 1));
        Ok(results)
    }
}
