//! Does what a graph records, one operation at a time and as eager code would, so that gradient calls see it.

use super::tape::{Suspension, opaque};
use super::trace::{self, Tracing};
use super::{Tensor, Tensors, apply, apply_all, make};
use crate::backend::Device;
use crate::dtype::{DType, Number};
use crate::error::Result;
use crate::ir::{Graph, Loop, Node, Op, Span, Trips, Type, Value};
use crate::shape::Size;
use crate::shape::guards::{current_trace, pin};
use rustc_hash::FxHashMap;

pub(crate) struct Replay {
    /// Late ones join as they are bound.
    pub symbols: Vec<i64>,
    device: Device,
    pub is_silent: bool,
    known: FxHashMap<usize, Tensors>,
}

impl Replay {
    pub fn new(symbols: Vec<i64>, device: Device) -> Self {
        Self { symbols, device, is_silent: false, known: FxHashMap::default() }
    }

    /// One that shows the user nothing.
    pub fn silent(self) -> Self {
        Self { is_silent: true, ..self }
    }

    /// One value of the graph, which is the same at every call. The late symbols that it needs have been bound.
    /// Zeros stand in for an input that is not there.
    pub fn value(&mut self, graph: &Graph, inputs: &[Tensor], value: Value) -> Result<Tensor> {
        let mut known = std::mem::take(&mut self.known);
        let result = graph.evaluate(value, &mut known, |node, operands| self.input_or_node(node, operands, inputs));
        self.known = known;
        result
    }

    pub(super) fn input_or_node(&mut self, node: &Node, operands: &[&Tensor], inputs: &[Tensor]) -> Result<Tensors> {
        let Op::Input(input) = node.op else { return self.node(node, operands) };
        let given = inputs.get(input).map(|given| Ok(node.origin.resume(|| given.to(self.device))));
        Ok([given.unwrap_or_else(|| zeros(self.ty(&node.types[0]), self.device))?].into())
    }

    fn size(&self, size: &Size) -> i64 {
        size.evaluate(&self.symbols).unwrap_or(i64::MAX)
    }

    fn ty(&self, ty: &Type) -> Type {
        ty.map_sizes(|size| self.size(size).into())
    }

    fn bind(&mut self, symbol: usize, value: i64) {
        self.symbols.resize(self.symbols.len().max(symbol + 1), -1);
        self.symbols[symbol] = value;
    }

    fn node(&mut self, node: &Node, operands: &[&Tensor]) -> Result<Tensors> {
        node.origin.run(|| match &node.op {
            Op::Cond(cond) => {
                let branch = &cond.branches[usize::from(!operands[0].item::<bool>()?)];
                let inputs = Vec::from_iter(operands[1..].iter().copied().cloned());
                Ok(self.body(branch, &inputs, cond.results)?.iter().map(opaque).collect())
            }
            Op::Loop(iteration) => self.repeat(iteration, operands, &node.types[iteration.carries..]),
            Op::Bind(symbol) => {
                self.bind(*symbol, operands[0].array()?.to_size()?);
                Ok([operands[0].clone()].into())
            }
            op if op.shows() && self.is_silent => Ok(operands.iter().copied().cloned().collect()),
            // Its graph has symbols, and the tapes have just seen what that does.
            op @ Op::Custom(count, _) if op.section().is_some() => {
                Ok(operands[..*count].iter().copied().cloned().collect())
            }
            op => apply_all(op.map_sizes(&|size| self.size(size).into()), operands, self.device),
        })
    }

    /// The first outputs of a graph. The others are computed for their errors and effects.
    pub fn body(&mut self, body: &Graph, inputs: &[Tensor], count: usize) -> Result<Vec<Tensor>> {
        let mut outputs = body.interpret(inputs, |node, operands| self.node(node, operands))?;
        outputs.drain(count..).try_for_each(|kept| kept.array()?.check_fault())?;
        Ok(outputs)
    }

    fn repeat(&mut self, iteration: &Loop, operands: &[&Tensor], stacks: &[Type]) -> Result<Tensors> {
        let (carries, rest) = operands.split_at(iteration.carries);
        let (scanned, shared) = rest.split_at(iteration.scanned);
        let scanned = scanned.iter().map(|scanned| rows(scanned)).collect::<Result<Vec<_>>>()?;
        let count = if let Trips::Count(size) = &iteration.trips { Some(self.size(size)) } else { None };
        let (mut step, mut state) = (0, Vec::from_iter(carries.iter().copied().cloned()));
        let mut stacked = vec![Vec::new(); stacks.len()];
        while count.map_or_else(|| state[0].item::<bool>(), |count| Ok(step < count))? {
            state.insert(0, make(Op::Fill(Number::Int(step.into()), Type::new(DType::I64, &[])), self.device)?);
            state.extend(scanned.iter().map(|rows| &rows[step as usize]).chain(shared.iter().copied()).cloned());
            state = self.body(&iteration.body, &state, iteration.carries + iteration.stacked)?;
            stacked.iter_mut().zip(state.drain(iteration.carries..)).for_each(|(rows, row)| rows.push(row));
            step += 1;
        }
        if let Trips::While(symbol) = iteration.trips {
            self.bind(symbol, step);
        }
        for (ty, rows) in stacks.iter().zip(stacked) {
            state.push(if rows.is_empty() { zeros(self.ty(ty), self.device) } else { stack(&rows) }?);
        }
        Ok(state.iter().map(opaque).collect())
    }
}

pub(crate) fn zeros(ty: Type, device: Device) -> Result<Tensor> {
    make(Op::Fill(Number::Int(0).cast(ty.dtype), ty), device)
}

/// There is at least one row.
fn stack(rows: &[Tensor]) -> Result<Tensor> {
    let widened = |row: &Tensor| apply(Op::Reshape(row.ty()?.stacked(Size::ONE).shape), &[row]);
    apply(Op::Concat(0), &Vec::from_iter(&rows.iter().map(widened).collect::<Result<Vec<_>>>()?))
}

/// The slices along the first axis, without that axis.
pub(crate) fn rows(x: &Tensor) -> Result<Vec<Tensor>> {
    let ty = x.ty()?;
    let slice = |at: i64| apply(Op::Slice(Span { axis: 0, start: at.into(), step: 1, len: Size::ONE }), &[x]);
    (0..pin(&ty.shape[0])).map(|at| apply(Op::Reshape(ty.row().shape), &[&slice(at)?])).collect()
}

/// Runs `work`, which needs a trace and gives tensors. If the thread has none, it gets one that is then replayed.
pub(crate) fn traced<E: From<crate::Error>>(
    device: Device,
    work: impl FnOnce() -> Result<Vec<Tensor>, E>,
) -> Result<Vec<Tensor>, E> {
    if current_trace().is_some() {
        return work();
    }
    let (suspension, tracing) = (Suspension::for_graph(), Tracing::start(&[], device)?);
    let results = work()?;
    let values = results.iter().map(|result| trace::with(|recorder| recorder.value(result)));
    let values = values.collect::<Result<Vec<_>>>()?;
    let (recorded, _) = tracing.finish();
    drop(suspension);
    let mut replay = Replay::new(Vec::new(), device);
    let mut compute = |value: Value| replay.value(&recorded.graph, &recorded.inputs, value);
    recorded.checked.iter().try_for_each(|&value| compute(value)?.array()?.check_fault())?;
    let results = results
        .iter()
        .zip(values)
        .map(|(result, value)| Ok(compute(value)?.to(result.device()).marked_split(result.split_among())));
    Ok(results.collect::<Result<_>>()?)
}
