//! Records branches and loops, in a trace. Their code runs once, and its nodes are copied into a graph of their own.
//! The originals stay behind, unread: they compute the first step, which is what a read inside the code is given.

use super::tape::Suspension;
use super::trace::{self, Recorder};
use super::{Tensor, Tensors, apply_all};
use crate::backend::Device;
use crate::dtype::{DType, Number};
use crate::error::{Error, Result};
use crate::ir::{Cond, Graph, Loop, Node, Op, Span, Trips, Type, Value};
use crate::shape::Size;

/// A body that is being recorded.
struct Open {
    first_node: usize,
    first_checked: usize,
    _suspension: Suspension,
}

/// The inputs of one primitive's bodies: first those that it supplies, then what they capture from outside.
#[derive(Default)]
struct Inputs {
    values: Vec<Value>,
    captured: Vec<Tensor>,
    /// Whether a body has errors or effects that count even if no result is read.
    must_run: bool,
}

impl Open {
    fn start() -> Result<Self> {
        trace::with(|Recorder { bodies, first_in_body, reads_before_body, recorded, .. }| {
            recorded.copy();
            let (first_node, first_checked) = (recorded.graph.nodes.len(), recorded.checked.len());
            if bodies.is_empty() {
                (*first_in_body, *reads_before_body) = (first_node, recorded.reads);
            }
            bodies.push(Default::default());
            Ok(Self { first_node, first_checked, _suspension: Suspension::for_graph() })
        })
    }

    fn finish(self, outputs: &[Tensor], inputs: &mut Inputs) -> Result<Graph> {
        trace::with(|recorder| {
            let mut outputs = outputs.iter().map(|output| recorder.value(output)).collect::<Result<Vec<_>>>()?;
            let (graph, checked) = (&recorder.recorded.graph, &recorder.recorded.checked[self.first_checked..]);
            outputs.extend(checked);
            inputs.must_run |= !checked.is_empty();
            let inside = |node: usize| node >= self.first_node && !matches!(graph.nodes[node].op, Op::Input(_));
            let known = inputs.values.len();
            let body = graph.extract(&outputs, &mut inputs.values, &inside);
            let handles = &recorder.bodies[recorder.bodies.len() - 1];
            inputs.captured.extend(inputs.values[known..].iter().map(|value| handles[value].clone()));
            Ok(body)
        })
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        _ = trace::with(|recorder| {
            recorder.bodies.pop();
            recorder.recorded.checked.truncate(self.first_checked);
            recorder.end(self.first_node..recorder.recorded.len);
            Ok(())
        });
    }
}

impl Inputs {
    /// Adds an input that is, at the first step, what `ops` make of an operand. No type rule is asked, so no guard
    /// comes of it.
    fn supply(&mut self, operand: Option<&Tensor>, ops: Vec<(Op, Type)>, device: Device) -> Result<Tensor> {
        trace::with(|recorder| {
            let mut value = operand.map(|operand| recorder.value(operand)).transpose()?;
            for (op, ty) in ops {
                value = Some(recorder.add(&op, value.into_iter().collect(), |_, _| Ok([ty].into()))?);
            }
            self.values.extend(value);
            Ok(recorder
                .tensor(self.values[self.values.len() - 1], device)
                .marked_split(operand.and_then(Tensor::split_among)))
        })
    }

    fn zeros(&mut self, ty: Type, device: Device) -> Result<Tensor> {
        self.supply(None, vec![(Op::Fill(Number::Int(0).cast(ty.dtype), ty.clone()), ty)], device)
    }

    fn carry(&mut self, first: &Tensor) -> Result<Tensor> {
        self.supply(Some(first), vec![(Op::StopGradient, first.ty()?.into_owned())], first.device())
    }

    fn row(&mut self, scanned: &Tensor) -> Result<Tensor> {
        let ty = scanned.ty()?;
        if trace::as_recorded(&ty.shape[0]) == 0 {
            return self.zeros(ty.row(), scanned.device());
        }
        let slice = Op::Slice(Span { axis: 0, start: Size::ZERO, step: 1, len: Size::ONE });
        let ops = vec![(slice, ty.resized(0, Size::ONE)), (Op::Reshape(ty.row().shape), ty.row())];
        self.supply(Some(scanned), ops, scanned.device())
    }

    /// Applies the primitive to these operands and those captured. Each result gets its label.
    fn apply(&self, op: Op, operands: &[Tensor], device: Device, labels: &[Label]) -> Result<Vec<Tensor>> {
        let must_run = self.must_run || op.binds().is_some();
        let operands: Vec<_> = operands.iter().chain(&self.captured).map(|operand| operand.to(device)).collect();
        let results = apply_all(op, &Vec::from_iter(&operands), device)?;
        if must_run {
            results[0].keep()?;
        }
        Ok(results.iter().zip(labels).map(|(result, &(device, split))| result.to(device).marked_split(split)).collect())
    }
}

/// What a handle knows and a graph does not: its device, and the ranks that it is split among.
type Label = (Device, Option<crate::shape::ProcessGroup>);

fn labels(tensors: &[Tensor]) -> Vec<Label> {
    tensors.iter().map(|tensor| (tensor.device(), tensor.split_among())).collect()
}

/// Two recorded branches, which have not been applied yet.
pub(crate) struct Branches {
    cond: Cond,
    inputs: Inputs,
    labels: Vec<Label>,
}

impl Branches {
    /// `branch` gives tensors of the same types for `true` and for `false`.
    pub fn record<E: From<Error>>(
        device: Device,
        mut branch: impl FnMut(bool) -> Result<Vec<Tensor>, E>,
    ) -> Result<Self, E> {
        let (mut inputs, mut results) = (Inputs::default(), Vec::new());
        let mut record = |taken: bool| -> Result<_, E> {
            let open = Open::start()?;
            let mut outputs = branch(taken)?;
            results = labels(&outputs);
            // A node needs a result.
            if outputs.is_empty() {
                outputs.push(super::replay::zeros(Type::new(DType::Bool, &[]), device)?);
            }
            Ok(open.finish(&outputs, &mut inputs)?)
        };
        let branches = [record(true)?, record(false)?];
        Ok(Self { cond: Cond { branches, results: results.len().max(1) }, inputs, labels: results })
    }

    pub fn apply(self, predicate: &Tensor) -> Result<Vec<Tensor>> {
        let op = Op::Cond(self.cond.into());
        self.inputs.apply(op, std::slice::from_ref(predicate), predicate.device(), &self.labels)
    }
}

/// The recorded body of a loop, which has not been applied yet.
pub(crate) struct Steps {
    /// Its outputs are the next carries, the values to stack, and those kept for their errors and effects.
    pub body: Graph,
    operands: Vec<Tensor>,
    carries: usize,
    inputs: Inputs,
    device: Device,
    labels: Vec<Label>,
}

impl Steps {
    /// `step` gets the number of the step, the carries and a row of each scanned tensor. It gives the next carries,
    /// of the same types, and then the values to stack.
    pub fn record<E: From<Error>>(
        carries: &[Tensor],
        scanned: &[Tensor],
        device: Device,
        step: impl FnOnce(&Tensor, &[Tensor], &[Tensor]) -> Result<Vec<Tensor>, E>,
    ) -> Result<Self, E> {
        let (open, mut inputs) = (Open::start()?, Inputs::default());
        let number = inputs.zeros(Type::new(DType::I64, &[]), device)?;
        let taken = carries.iter().map(|first| inputs.carry(first)).collect::<Result<Vec<_>>>()?;
        let rows = scanned.iter().map(|scanned| inputs.row(scanned)).collect::<Result<Vec<_>>>()?;
        let mut outputs = step(&number, &taken, &rows)?;
        for stacked in outputs.iter_mut().skip(carries.len()).filter(|tensor| tensor.is_quantized()) {
            *stacked = stacked.cast(DType::F32);
        }
        let labels = labels(&outputs);
        // A node needs a result.
        outputs.extend(outputs.is_empty().then_some(number));
        outputs.extend(taken);
        let body = open.finish(&outputs, &mut inputs)?;
        Ok(Self { body, operands: [carries, scanned].concat(), carries: carries.len(), inputs, device, labels })
    }

    /// What the body reads from outside: its inputs after the rows.
    pub fn captured(&self) -> &[Tensor] {
        &self.inputs.captured
    }

    /// Gives the last carries and the stacks.
    pub fn apply(self, trips: Trips) -> Result<Vec<Tensor>> {
        let (carries, stacked) = (self.carries, self.labels.len().max(1));
        let iteration = Loop { body: self.body, trips, carries, scanned: self.operands.len() - carries, stacked };
        self.inputs.apply(Op::Loop(iteration.into()), &self.operands, self.device, &self.labels)
    }
}

/// Records a body's operations once more, on these inputs and without its printing. Gives all its outputs.
pub(crate) fn inline(body: &Graph, inputs: &[Tensor], device: Device) -> Result<Vec<Tensor>> {
    body.interpret(inputs, |node, operands| repeat(node, node.op.silenced(), operands, device))
}

/// Records an operation in the place of a node.
pub(crate) fn repeat(node: &Node, op: Op, operands: &[&Tensor], device: Device) -> Result<Tensors> {
    let results = node.origin.run(|| apply_all(op, operands, device))?;
    if node.op.is_ordered() {
        results[0].keep()?;
    }
    Ok(results)
}
