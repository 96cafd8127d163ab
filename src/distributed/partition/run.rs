//! Runs one rank's part of a plan, with ordinary operations. So it is compiled and differentiated like any code.

use super::cuts::Cut;
use super::plan::{Layout, Move, Plan, Route, route};
use super::trace::Traced;
use crate::cell::{Parameter, select_in_part};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Op, Type, Value};
use crate::ops::split::{gather_parts, share, sum_parts, take_part};
use crate::ops::{advanced, concat, far_offset, require, take_draws};
use crate::shape::{ProcessGroup, Shard, Size};
use crate::tensor::replay::traced;
use crate::tensor::{Tensor, Tensors, apply_all};
use rustc_hash::FxHashMap;

/// The elements of an input by which the ranks see that they have the same.
const SAMPLES: usize = 64;

struct Values<'a> {
    plan: &'a Plan,
    rank: usize,
    /// Each value after each route that it has taken.
    known: FxHashMap<(Value, Route), Tensor>,
    /// Those of each node that are still to be read.
    readers: Vec<usize>,
}

impl Values<'_> {
    fn get(&mut self, value: Value, layout: &Layout) -> Result<Tensor> {
        let (route, mut x) =
            (route(&self.plan.of_results(value.node), layout), self.known[&(value, Route::new())].clone());
        for (position, &(along, step)) in route.iter().enumerate() {
            let (key, group) = ((value, Route::from(&route[..=position])), self.plan.mesh.group_at(along));
            let shard =
                |axis: usize, factor: usize| Shard::new(vec![x.dim(axis).try_get()? * factor], 0, group, self.rank);
            x = match (self.known.get(&key), step) {
                (Some(known), _) => known.clone(),
                (None, Move::Sum) => sum_parts(group, &x)?,
                (None, Move::Gather(axis)) => gather_parts(&x, axis, &shard(axis, group.size())?)?,
                (None, Move::Take(axis)) => take_part(&x, axis, &shard(axis, 1)?)?,
                (None, Move::Share) if x.dtype().is_float() => share(group, &x)?,
                (None, Move::Share) => x.clone(),
            };
            self.known.insert(key, x.clone());
        }
        self.readers[value.node] -= 1;
        if self.readers[value.node] == 0 {
            self.known.retain(|(known, _), _| known.node != value.node);
        }
        Ok(x)
    }

    /// This rank's number among those that cut a node in ways that pass a test, and their count.
    fn place(&self, node: usize, test: impl Fn(&Cut) -> bool) -> [usize; 2] {
        let groups =
            self.plan.taken(node).filter(|(_, cut)| test(cut)).map(|(along, _)| self.plan.mesh.group_at(along));
        groups.fold([0, 1], |[number, count], group| {
            [number * group.size() + group.position(self.rank), count * group.size()]
        })
    }

    fn compute(&mut self, index: usize) -> Result<Tensors> {
        let (plan, node) = (self.plan, &self.plan.traced.graph.nodes[index]);
        let operands =
            node.operands.iter().enumerate().map(|(at, &value)| self.get(value, &plan.of_operand(index, at)));
        let (mut operands, device) = (operands.collect::<Result<Vec<_>>>()?, plan.traced.device);
        let shape =
            plan.local_shape(Value::first(index), &plan.of_results(index)).into_iter().map(Size::from).collect();
        let draws = matches!(&node.op, Op::Heavy(heavy) if heavy.attributes().find("dropout").is_some());
        if let Some(state) = operands.last_mut().filter(|_| draws || matches!(node.op, Op::Random { .. })) {
            *state = advanced(state, far_offset(self.place(index, |_| true)[0] as u64));
        }
        let op = match &node.op {
            Op::Reshape(_) => Op::Reshape(shape),
            Op::Broadcast(_) => Op::Broadcast(shape),
            Op::Fill(number, ty) => Op::Fill(*number, Type { dtype: ty.dtype, shape }),
            Op::Random { stream, .. } => Op::Random { stream: *stream, shape },
            Op::IndexSelect(axis) if plan.taken(index).any(|(_, cut)| cut.result.is_none()) => {
                let ([part, parts], len) =
                    (self.place(index, |cut| cut.result.is_none()), operands[0].dim(*axis).try_get()?);
                return Ok(
                    [select_in_part(&operands[0], *axis, &operands[1], part * len, parts * len).into_checked()?].into(),
                );
            }
            op @ (Op::Cond(_) | Op::Loop(_)) => {
                let record = || apply_all(op.clone(), &Vec::from_iter(&operands), device).map(Tensors::into_vec);
                return traced(device, record).map(Tensors::from);
            }
            op => op.clone(),
        };
        apply_all(op, &Vec::from_iter(&operands), device)
    }
}

pub(super) fn run(plan: &Plan, rank: usize, inputs: &[Tensor], parameters: &[Parameter]) -> Result<Vec<Tensor>> {
    let Traced { graph, device, others, draws, updated, .. } = &plan.traced;
    let is_used =
        |along: &usize| (0..graph.nodes.len()).any(|node| plan.taken(node).any(|(number, _)| number == *along));
    for along in (0..plan.mesh.axes().len()).filter(is_used) {
        check_same_inputs(plan.mesh.group_at(along), inputs)?;
    }
    let other = |other: &Option<Tensor>| other.clone().map_or_else(|| take_draws(*draws, *device), Ok);
    let given =
        inputs.iter().cloned().chain(parameters.iter().map(Parameter::value)).map(Ok).chain(others.iter().map(other));
    let (given, mut readers) = (given.collect::<Result<Vec<_>>>()?, vec![0; graph.nodes.len()]);
    graph
        .live_nodes()
        .flat_map(|(_, node)| &node.operands)
        .chain(&graph.outputs)
        .for_each(|value| readers[value.node] += 1);
    let mut values = Values { plan, rank, known: FxHashMap::default(), readers };
    for (index, node) in graph.live_nodes() {
        let results = match node.op {
            Op::Input(input) => [given[input].to(*device)].into(),
            _ => node.origin.run(|| values.compute(index))?,
        };
        let keys = (0..).map(|port| (Value { node: index, port }, Route::new()));
        values.known.extend(keys.zip(results));
    }
    let mut outputs = Vec::new();
    for (position, &output) in graph.outputs.iter().enumerate() {
        match plan.of_output(position) {
            Some(layout) => outputs.push(values.get(output, &layout)?),
            None => values.known[&(output, Route::new())].keep()?,
        }
    }
    let new = outputs.split_off(outputs.len() - updated.len());
    updated.iter().zip(new).try_for_each(|(&position, value)| parameters[position].assign(&value))?;
    Ok(outputs)
}

/// Ranks that gave shards of a dataset would train on a mixture of them, and never know. Inputs may come from other ranks' kernels, so
/// their last digits are allowed to differ.
fn check_same_inputs(group: ProcessGroup, inputs: &[Tensor]) -> Result<()> {
    let sample = |x: &Tensor| {
        let (flat, len) = (x.stop_gradient().reshape([x.numel()]), x.numel().try_get()?);
        let places = flat.counting(len.min(SAMPLES)) * (len / SAMPLES).max(1);
        Ok(flat.index_select(0, &places).cast(DType::F32).to(inputs[0].device()))
    };
    let samples = inputs.iter().map(sample).collect::<Result<Vec<_>>>()?;
    let Some(tensor) = (!samples.is_empty()).then(|| concat(&samples, 0)) else { return Ok(()) };
    let all = group.stack("the start of a sharded call", &tensor)?;
    let first = all.narrow(0, 0, 1);
    let differs = (&all - &first).abs().gt((first.abs() + 1) * 1e-2);
    require(&!differs, "every rank must give a sharded cell the same whole batch; its strategy splits that")
}
