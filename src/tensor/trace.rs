//! Records a thread's operations as a graph instead of running them.
//!
//! The user's code keeps the tensors that it was given, because those inside a cell cannot be swapped for others;
//! the recorder knows them by identity. Whatever a later call could not repeat *breaks* the trace: it still gives
//! this call's result, but it is never cached.

use super::replay::Replay;
use super::tape::Suspension;
use super::{Body, Tensor, Tensors, escaped};
use crate::backend::world::Attempt;
use crate::backend::{Array, Device};
use crate::compiler::Target;
use crate::error::{Line, Operation, Origin, Result, ensure};
use crate::ir::{Graph, Literal, Node, Op, Type, Value, Values};
use crate::shape::Size;
use crate::shape::guards::{self, Scope, Symbols, TraceId};
use crate::thread::{Name, Part};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::cell::RefCell;
use std::sync::Arc;

const RECORDER: Part<RefCell<Option<Recorder>>> = Part::new(Name::Recorder);

/// Why a trace cannot serve other calls.
#[derive(Clone, Copy)]
pub(crate) struct Break {
    pub reason: &'static str,
    /// Unknown if no operation was under way.
    pub line: Option<Line>,
}

impl std::fmt::Display for Break {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.line.map_or(Ok(()), |line| write!(f, "at {line} "))?;
        f.write_str(self.reason)
    }
}

pub(crate) struct Recorder {
    id: TraceId,
    /// What the graph will be made legal for.
    pub(super) target: Box<dyn Target>,
    /// The value of each stored tensor that the graph reads. Holding the handle keeps its identity its own.
    known: FxHashMap<usize, (Tensor, Value)>,
    /// What has been computed for the user to read.
    computed: Replay,
    /// For each body of control flow that is being recorded, the handle by which it first read each value.
    pub(super) bodies: Vec<FxHashMap<Value, Tensor>>,
    /// The first node of the outermost of those bodies.
    pub(super) first_in_body: usize,
    /// As `bodies`, for each open section.
    pub(super) sections: Vec<FxHashMap<Value, Tensor>>,
    /// Marks the nodes of bodies and sections that have ended. They stay in the graph, where nothing may read them.
    is_ended: Vec<bool>,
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
    /// How often the code has depended on elements. From the first time on, control flow is recorded step by step.
    pub reads: usize,
    /// The stored tensors that it read and was not given.
    pub strangers: Vec<Tensor>,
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
        let (known, bodies, sections, is_ended, recorded) = Default::default();
        let computed = Replay::new(examples, device).silent();
        let mut recorder = Recorder {
            id: scope.0,
            target: Box::new(device),
            known,
            computed,
            bodies,
            first_in_body: 0,
            sections,
            is_ended,
            random: None,
            recorded,
        };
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

    /// Makes it the trace of a graph for another target than its device.
    pub fn for_target(self, target: impl Target + 'static) -> Result<Self> {
        with(|recorder| {
            recorder.target = Box::new(target);
            Ok(self)
        })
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
        self.recorded.graph.push(Node::leaf(op, ty, Origin::current()))
    }

    fn input(&mut self, tensor: &Tensor, ty: Type) -> Value {
        self.recorded.inputs.push(tensor.clone());
        self.push(Op::Input(self.recorded.inputs.len() - 1), ty)
    }

    fn break_here(&mut self, reason: &'static str) {
        self.recorded.broken.get_or_insert(Break { reason, line: Operation::current_line() });
    }

    pub fn value(&mut self, tensor: &Tensor) -> Result<Value> {
        let value = self.find(tensor)?;
        for handles in self.bodies.last_mut().into_iter().chain(&mut self.sections) {
            handles.entry(value).or_insert_with(|| tensor.clone());
        }
        Ok(value)
    }

    pub(super) fn end(&mut self, nodes: std::ops::Range<usize>) {
        self.is_ended.resize(self.recorded.graph.nodes.len(), false);
        nodes.for_each(|node| self.is_ended[node] = !matches!(self.recorded.graph.nodes[node].op, Op::Input(_)));
    }

    fn find(&mut self, tensor: &Tensor) -> Result<Value> {
        if let Body::Traced { trace, value, .. } = &tensor.0.body {
            ensure!(
                self.is_ended.get(value.node) != Some(&true),
                Compile,
                "this tensor was made inside a branch, a loop or `recompute`, and is used outside it; return it from the closure"
            );
            return if *trace == self.id { Ok(*value) } else { Err(escaped()) };
        }
        if let Some((_, value)) = self.known.get(&tensor.identity()) {
            return Ok(*value);
        }
        let value = self.input(tensor, tensor.array()?.ty().clone());
        self.known.insert(tensor.identity(), (tensor.clone(), value));
        self.recorded.strangers.push(tensor.clone());
        self.break_here(
            "it uses a tensor or parameter that is not among its arguments; pass it in, or make it a field",
        );
        Ok(value)
    }

    pub(super) fn tensor(&self, value: Value, device: Device) -> Tensor {
        Tensor::new(Body::Traced { trace: self.id, value, ty: self.recorded.graph.ty(value).clone(), device })
    }

    /// A tensor that stands for an input which this call does not have yet.
    pub fn placeholder(&mut self, input: usize, ty: Type, device: Device) -> Tensor {
        let value = self.push(Op::Input(input), ty);
        self.tensor(value, device)
    }

    /// Computes what a value is in this call. The trace is paused meanwhile, so nothing asks for the recorder.
    fn compute(&mut self, value: Value) -> Result<Array> {
        let (Recorded { graph, inputs, checked, .. }, _suspension) = (&self.recorded, Suspension::start());
        let first_in_body = if self.bodies.is_empty() { usize::MAX } else { self.first_in_body };
        guards::paused(|| {
            let mut pretence = None;
            for &own in checked.iter().filter(|own| own.node <= value.node && graph.node(**own).op.is_ordered()) {
                // The call may never enter the body.
                if own.node >= first_in_body {
                    pretence.get_or_insert_with(Attempt::pretending);
                }
                self.computed.value(graph, inputs, own)?;
            }
            self.computed.value(graph, inputs, value)?.array().cloned()
        })
    }

    /// Makes a stored tensor a constant of the graph.
    pub fn constant(&mut self, tensor: &Tensor, literal: Arc<Literal>) {
        let ty = literal.ty.clone();
        let value = self.push(Op::Constant(literal), ty);
        self.known.insert(tensor.identity(), (tensor.clone(), value));
    }
}

pub(crate) fn with<R>(work: impl FnOnce(&mut Recorder) -> Result<R>) -> Result<R> {
    RECORDER.with_borrow_mut(|recorder| work(recorder.as_mut().ok_or_else(escaped)?))
}

/// Breaks this thread's trace, if it has one.
pub(crate) fn break_here(reason: &'static str) {
    RECORDER.with_borrow_mut(|recorder| recorder.as_mut().map(|recorder| recorder.break_here(reason)));
}

/// As [`break_here`], for code whose course depends on the elements of this call.
pub(crate) fn depend_on_call(reason: &'static str) {
    break_here(reason);
    RECORDER.with_borrow_mut(|recorder| recorder.as_mut().map(|recorder| recorder.recorded.reads += 1));
}

/// [`Recorded::reads`], if the thread is tracing.
pub(crate) fn reads() -> Option<usize> {
    RECORDER.with_borrow(|recorder| recorder.as_ref().map(|recorder| recorder.recorded.reads))
}

/// Whether the thread is recording a branch or a loop, which the call may never enter.
pub(crate) fn is_in_body() -> bool {
    RECORDER.with_borrow(|recorder| recorder.as_ref().is_some_and(|recorder| !recorder.bodies.is_empty()))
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
    let find = |Recorder { recorded: Recorded { graph, .. }, .. }: &mut Recorder| {
        // A cast keeps the order of its operand in memory.
        let node = graph.node(value);
        let source = if let Op::Cast(_) = node.op { graph.node(node.operands[0]) } else { node };
        Ok(matches!(source.op, Op::Permute(_)))
    };
    with(find).unwrap_or(false)
}

pub(crate) fn relabel(tensor: &Tensor, device: Device) -> Result<Tensor> {
    with(|recorder| recorder.value(tensor).map(|value| recorder.tensor(value, device)))
}

/// Makes a stored tensor, whose elements the host has just supplied, a constant of the graph.
pub(super) fn adopt(tensor: &Tensor, bytes: &[u8]) -> Result<()> {
    let literal = Literal { ty: tensor.array()?.ty().clone(), bytes: bytes.to_vec() };
    with(|recorder| {
        recorder.constant(tensor, Arc::new(literal));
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
            recorder.recorded.reads += 1;
        }
        recorder.compute(value)?.to(tensor.device())
    })
}

/// A late symbol for the element of an `i64` without axes.
pub(super) fn bind(count: &Tensor) -> Result<Size> {
    // Inside a body there may be many values or none, and no guard is allowed to ask.
    let example =
        if is_in_body() { 2 } else { with(|own| own.value(count).and_then(|at| own.compute(at)))?.to_size()? };
    let symbol = guards::late_symbol(example);
    super::apply(Op::Bind(symbol), &[count])?.keep()?;
    Ok(Size::symbol(symbol))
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
