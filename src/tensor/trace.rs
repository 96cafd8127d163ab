//! Records a thread's operations as a graph instead of running them.
//!
//! The user's code keeps the tensors that it was given, because those inside a cell cannot be swapped for others;
//! the recorder knows them by identity. Whatever a later call could not repeat *breaks* the trace: it still gives
//! this call's result, but it is never cached.

use super::apply::run;
use super::{Body, Tensor, Tensors, escaped};
use crate::backend::{Array, Arrays, Device};
use crate::error::{Line, Operation, Origin, Result};
use crate::ir::{Graph, Literal, Node, Op, Type, Value, Values};
use crate::shape::Size;
use crate::shape::guards::{self, Scope, Symbols, TraceId};
use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};
use std::cell::RefCell;
use std::sync::Arc;

thread_local! {
    static RECORDER: RefCell<Option<Recorder>> = const { RefCell::new(None) };
}

/// Why a trace cannot serve other calls.
#[derive(Clone, Copy)]
pub(crate) struct Break {
    pub reason: &'static str,
    /// Unknown if no operation was under way.
    pub line: Option<Line>,
}

pub(crate) struct Recorder {
    id: TraceId,
    device: Device,
    examples: Vec<i64>,
    /// The value of each stored tensor that the graph reads. Holding the handle keeps its identity its own.
    known: FxHashMap<usize, (Tensor, Value)>,
    /// What has been computed for the user to read.
    computed: FxHashMap<usize, Arrays>,
    /// The state of the random generator at the first draw, and its value.
    random: Option<([u64; 2], Value)>,
    pub recorded: Recorded,
}

/// What a trace leaves behind.
#[derive(Default)]
pub(crate) struct Recorded {
    pub graph: Graph,
    /// This call's tensor for each input. In a whole trace, the one after those given is the random state.
    pub inputs: Vec<Tensor>,
    /// Values that must be computed even if nothing reads them, because their errors count.
    pub checked: Vec<Value>,
    pub draws: u64,
    pub broken: Option<Break>,
    /// Where elements from the host became a constant.
    pub host_data: Option<Line>,
}

/// This thread's trace, until it is finished or dropped.
pub(crate) struct Tracing(Option<Scope>);

impl Tracing {
    /// The inputs are stored tensors. Each axis of those marked `true` gets the next symbol.
    pub fn start(inputs: &[(&Tensor, bool)], device: Device) -> Result<Self> {
        let mut examples = Vec::new();
        let mut types = Vec::new();
        for (tensor, symbolic) in inputs {
            let mut ty = tensor.array()?.ty().clone();
            for size in ty.shape.iter_mut().filter(|_| *symbolic) {
                examples.push(guards::example(size));
                *size = Size::symbol(examples.len() - 1);
            }
            types.push(ty);
        }
        let scope = Scope::open(examples.clone());
        let (known, computed, recorded) = Default::default();
        let mut recorder = Recorder { id: scope.0, device, examples, known, computed, random: None, recorded };
        // A tensor that is also a parameter's value reads the input that no update can replace.
        for ((tensor, symbolic), ty) in inputs.iter().zip(types) {
            let value = recorder.input(tensor, ty);
            if *symbolic || !recorder.known.contains_key(&tensor.identity()) {
                recorder.known.insert(tensor.identity(), ((*tensor).clone(), value));
            }
        }
        RECORDER.set(Some(recorder));
        Ok(Self(Some(scope)))
    }

    pub fn finish(mut self) -> (Recorded, Symbols) {
        let symbols = self.0.take().map(Scope::close).unwrap_or_default();
        (RECORDER.take().map(|recorder| recorder.recorded).unwrap_or_default(), symbols)
    }
}

impl Drop for Tracing {
    fn drop(&mut self) {
        RECORDER.set(None);
    }
}

impl Recorder {
    fn push(&mut self, op: Op, ty: Type) -> Value {
        let node = Node { op, operands: Values::new(), types: smallvec![ty], origin: Origin::current() };
        self.recorded.graph.push(node)
    }

    fn input(&mut self, tensor: &Tensor, ty: Type) -> Value {
        self.recorded.inputs.push(tensor.clone());
        self.push(Op::Input(self.recorded.inputs.len() - 1), ty)
    }

    fn break_here(&mut self, reason: &'static str) {
        self.recorded.broken.get_or_insert(Break { reason, line: Operation::current_line() });
    }

    pub fn value(&mut self, tensor: &Tensor) -> Result<Value> {
        if let Body::Traced { trace, value, .. } = &tensor.0.body {
            return if *trace == self.id { Ok(*value) } else { Err(escaped()) };
        }
        if let Some((_, value)) = self.known.get(&tensor.identity()) {
            return Ok(*value);
        }
        let value = self.input(tensor, tensor.array()?.ty().clone());
        self.known.insert(tensor.identity(), (tensor.clone(), value));
        self.break_here(
            "it uses a tensor or parameter that is not among its arguments; pass it in, or make it a field",
        );
        Ok(value)
    }

    fn tensor(&self, value: Value, device: Device) -> Tensor {
        Tensor::new(Body::Traced { trace: self.id, value, ty: self.recorded.graph.ty(value).clone(), device })
    }

    /// A tensor that stands for an input which this call does not have yet.
    pub fn placeholder(&mut self, input: usize, ty: Type, device: Device) -> Tensor {
        let value = self.push(Op::Input(input), ty);
        self.tensor(value, device)
    }

    fn compute(&mut self, value: Value) -> Result<Array> {
        let (Recorded { graph, inputs, .. }, device) = (&self.recorded, self.device);
        graph.evaluate(value, &self.examples, &mut self.computed, |node, op, operands| match op {
            Op::Input(input) => Ok(smallvec![inputs[input].array()?.to(device)?]),
            op => run(&op, operands, device).map_err(|error| error.at(|| (node.origin.clone(), String::new()))),
        })
    }
}

pub(crate) fn with<R>(work: impl FnOnce(&mut Recorder) -> Result<R>) -> Result<R> {
    RECORDER.with_borrow_mut(|recorder| work(recorder.as_mut().ok_or_else(escaped)?))
}

/// Breaks this thread's trace, if it has one.
pub(crate) fn break_here(reason: &'static str) {
    RECORDER.with_borrow_mut(|recorder| recorder.as_mut().map(|recorder| recorder.break_here(reason)));
}

pub(super) fn record(op: &Op, operands: &[&Tensor], device: Device) -> Result<Tensors> {
    with(|recorder| {
        let operands = operands.iter().map(|operand| recorder.value(operand)).collect::<Result<Values>>()?;
        let graph = &mut recorder.recorded.graph;
        let types = op.infer(&operands.iter().map(|&operand| graph.ty(operand)).collect::<SmallVec<[_; 4]>>())?;
        let types: SmallVec<_> = types.iter().map(|ty| ty.map_sizes(guards::simplify)).collect();
        let ports = 0..types.len();
        let node = graph.push(Node { op: op.clone(), operands, types, origin: Origin::current() }).node;
        Ok(ports.map(|port| recorder.tensor(Value { node, port }, device)).collect())
    })
}

pub(super) fn type_of(tensor: &Tensor) -> Result<Type> {
    with(|recorder| recorder.value(tensor).map(|value| recorder.recorded.graph.ty(value).clone()))
}

pub(super) fn is_permutation(value: Value) -> bool {
    with(|recorder| Ok(matches!(recorder.recorded.graph.node(value).op, Op::Permute(_)))).unwrap_or(false)
}

pub(super) fn relabel(tensor: &Tensor, device: Device) -> Result<Tensor> {
    with(|recorder| recorder.value(tensor).map(|value| recorder.tensor(value, device)))
}

/// Makes a stored tensor, whose elements the host has just supplied, a constant of the graph.
pub(super) fn adopt(tensor: &Tensor, bytes: &[u8]) -> Result<()> {
    let literal = Literal { ty: tensor.array()?.ty().clone(), bytes: bytes.to_vec() };
    with(|recorder| {
        let ty = literal.ty.clone();
        let value = recorder.push(Op::Constant(Arc::new(literal)), ty);
        recorder.known.insert(tensor.identity(), (tensor.clone(), value));
        recorder.recorded.host_data.get_or_insert(Operation::line());
        Ok(())
    })
}

/// The elements that the tensor has in this call.
pub(super) fn read(tensor: &Tensor) -> Result<Array> {
    with(|recorder| {
        let value = recorder.value(tensor)?;
        if !matches!(recorder.recorded.graph.node(value).op, Op::Constant(_)) {
            recorder.break_here("it reads a tensor's elements; return the tensor and read it outside");
        }
        recorder.compute(value)?.to(tensor.device())
    })
}

pub(crate) fn has_drawn() -> bool {
    RECORDER.with_borrow(|recorder| recorder.as_ref().is_some_and(|recorder| recorder.random.is_some()))
}

/// The operand and the stream for a draw from a generator in the state `[seed, offset]`. `upload` stores that state.
pub(crate) fn draw(state: [u64; 2], device: Device, upload: impl FnOnce() -> Result<Array>) -> Result<(Tensor, u64)> {
    with(|recorder| {
        recorder.recorded.draws += 1;
        let (first, value) = match recorder.random {
            Some((first, value)) if first[0] == state[0] => (first, value),
            _ => {
                let array = upload()?;
                let ty = array.ty().clone();
                (state, recorder.input(&Tensor::stored(array), ty))
            }
        };
        recorder.random = Some((first, value));
        Ok((recorder.tensor(value, device), state[1].wrapping_sub(first[1])))
    })
}
