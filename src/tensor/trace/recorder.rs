//! From tensors and operations to values and nodes.

use super::changes::{Place, bits};
use super::path::{InputKind, Kind, is_alike};
use super::recorded::{Cause, Recorded};
use super::{Break, Purpose};
use crate::backend::{Array, Device};
use crate::compiler::Target;
use crate::dtype::Number;
use crate::error::{Operation, Origin, Result, ensure};
use crate::ir::{Literal, Node, Op, Span, Type, Types, Value, Values};
use crate::shape::Size;
use crate::shape::guards;
use crate::tensor::{Body, Tensor};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::sync::{Arc, OnceLock};

pub(crate) struct Recorder {
    pub recorded: Recorded,
    pub(super) purpose: Purpose,
    /// What the graph will be made legal for, if not its device.
    pub(super) target: Option<Box<dyn Target>>,
    /// Whether a tensor has settled the device, which is otherwise the default one.
    pub(super) has_device: bool,
    /// The value of each stored tensor that the graph reads.
    pub(super) known: FxHashMap<usize, Value>,
    /// The parameters among so many of the first inputs join those only when a tensor is missed. Events do not look for them.
    pub(super) unlisted: usize,
    /// The traced tensors that may be in use, and the stored ones that are no inputs, whose identities stay their own.
    pub(super) handles: Vec<Tensor>,
    /// For each body of control flow that is being recorded, the handle by which it first read each value.
    pub(in crate::tensor) bodies: Vec<FxHashMap<Value, Tensor>>,
    /// The first node of the outermost of those bodies, and the count of reads before it.
    pub(in crate::tensor) first_in_body: usize,
    pub(in crate::tensor) reads_before_body: usize,
    /// As `bodies`, for each open section.
    pub(in crate::tensor) sections: Vec<FxHashMap<Value, Tensor>>,
    /// Marks the nodes of bodies and sections that have ended. They stay in the graph, where nothing may read them.
    pub(super) is_ended: Vec<bool>,
    /// Whether a decomposition is being recorded, which can have no inputs of its own.
    pub(in crate::tensor) is_decomposing: bool,
    pub(super) defers_rules: bool,
    /// The state of the random generator at the first draw, and its value.
    pub(super) random: Option<([u64; 2], Value)>,
    /// The symbols that the next node, a slice, has in place of its numbers.
    pub(super) slice: Option<[bool; 2]>,
    /// How often it has been broken.
    pub(super) breaks: usize,
}

impl Recorder {
    pub(in crate::tensor) fn target(&self) -> &dyn Target {
        self.target.as_deref().unwrap_or(&self.recorded.device)
    }

    pub(super) fn break_here(&mut self, reason: &'static str) -> Break {
        let here = Break { reason, line: Operation::current_line() };
        self.breaks += 1;
        self.recorded.broken.get_or_insert(here);
        here
    }

    #[inline(never)]
    pub fn value(&mut self, tensor: &Tensor) -> Result<Value> {
        let value = self.find(tensor)?;
        for handles in self.bodies.last_mut().into_iter().chain(&mut self.sections) {
            handles.entry(value).or_insert_with(|| tensor.clone());
        }
        Ok(value)
    }

    #[inline]
    pub(super) fn find(&mut self, tensor: &Tensor) -> Result<Value> {
        match &tensor.0.body {
            Body::Traced { trace, value, .. } if *trace == self.recorded.id => {
                ensure!(
                    !self.has_ended(*value),
                    Compile,
                    "this tensor was made inside a branch, a loop or `recompute`, and is used outside it; return it from the closure"
                );
                Ok(*value)
            }
            _ => self.stored(tensor, InputKind::Tensor),
        }
    }

    /// The value of a tensor that has elements, which becomes an input if it is new.
    #[inline]
    pub(super) fn stored(&mut self, tensor: &Tensor, source: InputKind) -> Result<Value> {
        self.known.get(&tensor.identity()).copied().map_or_else(|| self.unknown(tensor, source), Ok)
    }

    fn unknown(&mut self, tensor: &Tensor, source: InputKind) -> Result<Value> {
        for (number, input) in self.recorded.inputs[..std::mem::take(&mut self.unlisted)].iter().enumerate() {
            self.known.entry(input.identity()).or_insert(Value::first(number));
        }
        self.known.get(&tensor.identity()).copied().map_or_else(|| self.input(tensor, source), Ok)
    }

    #[inline]
    pub(super) fn has_ended(&self, value: Value) -> bool {
        self.is_ended.get(value.node) == Some(&true)
    }

    pub(in crate::tensor) fn end(&mut self, nodes: std::ops::Range<usize>) {
        self.is_ended.resize(self.recorded.len, false);
        nodes.for_each(|node| self.is_ended[node] = !matches!(self.recorded.node(node).op, Op::Input(_)));
    }

    #[inline]
    pub(in crate::tensor) fn tensor(&mut self, value: Value, device: Device) -> Tensor {
        let (trace, ty) = (self.recorded.id, self.recorded.ty(value).clone());
        let tensor = Tensor::new(Body::Traced { trace, value, ty, device, elements: OnceLock::new() });
        self.handles.push(tensor.clone());
        tensor
    }

    /// Whether what changes from call to call may become an input here.
    fn takes_changes(&self) -> bool {
        self.purpose.is_call() && !self.is_decomposing
    }

    pub(super) fn input(&mut self, tensor: &Tensor, source: InputKind) -> Result<Value> {
        let (array, number) = (tensor.array()?, self.recorded.inputs.len());
        let (given, device) = (array.ty(), array.device());
        if matches!(source, InputKind::Parameter | InputKind::Tensor) {
            if !self.purpose.is_call() {
                self.break_here(
                    "it uses a tensor or parameter that is not among its arguments; pass it in, or make it a field",
                );
            } else if !std::mem::replace(&mut self.has_device, true) || self.recorded.device == Device::CPU {
                self.recorded.device = device;
            }
        }
        let is_same = |kind: &Kind| matches!(kind, Kind::Input(recorded_kind, place) if (*recorded_kind, *place) == (source, device));
        let fits = |ty: &Type| {
            let mut sizes = ty.shape.iter().zip(&given.shape);
            (ty.dtype, ty.rank()) == (given.dtype, given.rank())
                && sizes.all(|(len, size)| len == size || len.constant().is_none())
        };
        let (value, varying);
        if self.recorded.expects(|node, kind| is_same(kind) && fits(&node.types[0])) {
            value = self.recorded.advance();
            varying = bits(self.recorded.ty(value).shape.iter().map(|size| size.constant().is_none()));
            (0..given.rank())
                .filter(|axis| varying >> axis & 1 == 1)
                .for_each(|axis| _ = self.late(&given.shape[axis]));
        } else {
            let has_other_shape = self.recorded.expects(|_, kind| is_same(kind));
            self.recorded.depart(if has_other_shape { Cause::Shape } else { Cause::Operation });
            let origin = Origin::current();
            let differences = |_: &Op, ty: &Type| match (ty.dtype, ty.rank()) == (given.dtype, given.rank()) {
                true => bits(ty.shape.iter().zip(&given.shape).map(|(len, size)| len != size)),
                false => 0,
            };
            varying = match source {
                InputKind::Tensor | InputKind::Data => {
                    self.recorded.changes.next(origin.location, Place::Input, differences)
                }
                _ => 0,
            };
            // A late symbol of a body could not leave it.
            let is_late = |axis: usize| varying >> axis & 1 == 1;
            let (mut ty, is_in_body) = (given.clone(), !self.bodies.is_empty());
            (0..ty.rank())
                .filter(|&axis| is_late(axis) && !is_in_body)
                .for_each(|axis| ty.shape[axis] = self.late(&given.shape[axis]));
            value = self.recorded.push(Node::leaf(Op::Input(number), ty, origin), Kind::Input(source, device));
        }
        if varying != 0 {
            self.recorded.check_guards();
        }
        self.known.insert(tensor.identity(), value);
        self.recorded.inputs.push(tensor.clone());
        self.recorded.sources.push(source);
        Ok(value)
    }

    /// A symbol for a number that the host has now.
    fn late(&mut self, size: &Size) -> Size {
        let value = guards::example(size);
        let symbol = guards::late_symbol(value);
        self.recorded.bind(symbol, value);
        Size::symbol(symbol)
    }

    /// Follows or records a node. `types` is asked only for one that is new.
    #[inline]
    pub(in crate::tensor) fn add(
        &mut self,
        op: &Op,
        operands: Values,
        types: impl FnOnce(&Recorded, &[Value]) -> Result<Types>,
    ) -> Result<Value> {
        let slice = self.slice.take();
        let is_kind = |kind: &Kind| matches!(kind, Kind::Operation | Kind::Slice(_));
        if self.recorded.expects(|node, kind| node.operands == operands && is_kind(kind) && is_alike(&node.op, op)) {
            // A later gradient must find this call's rules.
            if matches!(op, Op::Custom(..)) {
                self.recorded.copy();
            }
            let value = self.recorded.advance();
            if let Some(node) = self.recorded.graph.nodes.get_mut(value.node) {
                node.op = op.clone();
            }
            return Ok(value);
        }
        // An operation that is refused leaves no node, and so is no departure.
        let types = types(&self.recorded, &operands)?;
        self.recorded.depart(Cause::Operation);
        let node = Node { op: op.clone(), operands, types, origin: Origin::current() };
        Ok(self.recorded.push(node, slice.map_or(Kind::Operation, Kind::Slice)))
    }

    #[inline]
    pub(super) fn operation(&mut self, op: &Op, operands: &[&Tensor]) -> Result<Value> {
        if let Op::Fill(number, ty) = op
            && self.has_changed(op, InputKind::Number)
        {
            return self.number(*number, ty);
        }
        let mut values = Values::new();
        for operand in operands {
            values.push(self.value(operand)?);
        }
        self.add(op, values, |recorded, operands| {
            let types =
                op.infer(&operands.iter().map(|&operand| recorded.ty(operand)).collect::<SmallVec<[_; 4]>>())?;
            Ok(types.iter().map(|ty| ty.map_sizes(guards::simplify)).collect())
        })
    }

    /// Whether a `Fill` or a `Constant` is to be an input.
    fn has_changed(&mut self, op: &Op, source: InputKind) -> bool {
        if !self.takes_changes() {
            return false;
        }
        let is_input = |kind: &Kind| matches!(kind, Kind::Input(recorded_kind, _) if *recorded_kind == source);
        let differs = |earlier: &Op| match (earlier, op) {
            (Op::Fill(earlier, ty), Op::Fill(number, given_type)) => ty.dtype == given_type.dtype && earlier != number,
            (Op::Constant(earlier), Op::Constant(literal)) => earlier != literal,
            _ => false,
        };
        let recorded = &mut self.recorded;
        if recorded.expects(|node, kind| is_input(kind) || node.op == *op) {
            return recorded.followed().is_some_and(|path| is_input(&path.notes[recorded.len].kind));
        }
        let (place, cause) =
            if source == InputKind::Number { (Place::Number, Cause::Number) } else { (Place::Data, Cause::Data) };
        let is_other_value = recorded.expects(|node, _| differs(&node.op));
        recorded.depart(if is_other_value { cause } else { Cause::Operation });
        recorded.changes.next(Origin::current().location, place, |earlier, _| differs(earlier).into()) != 0
    }

    /// A `Fill` whose number is an input.
    fn number(&mut self, number: Number, ty: &Type) -> Result<Value> {
        let one = Type { dtype: ty.dtype, shape: ty.shape.iter().map(|_| Size::ONE).collect() };
        let input = Tensor::stored(Array::single(self.recorded.device, number, one)?);
        self.input(&input, InputKind::Number)?;
        self.operation(&Op::Broadcast(ty.shape.clone()), &[&input])
    }

    /// Takes in a stored tensor whose elements the host has just supplied.
    pub(super) fn data(&mut self, tensor: &Tensor, literal: Arc<Literal>) -> Result<()> {
        if self.has_changed(&Op::Constant(literal.clone()), InputKind::Data) {
            return self.input(tensor, InputKind::Data).map(drop);
        }
        self.recorded.changes.next(Origin::current().location, Place::Input, |_, _| 0);
        self.constant(tensor, literal)
    }

    /// Makes a stored tensor a constant of the graph.
    pub fn constant(&mut self, tensor: &Tensor, literal: Arc<Literal>) -> Result<()> {
        let ty = literal.ty.clone();
        let value = self.add(&Op::Constant(literal), Values::new(), |_, _| Ok([ty].into()))?;
        self.known.insert(tensor.identity(), value);
        self.handles.push(tensor.clone());
        Ok(())
    }

    /// Puts late symbols in the place of a slice's numbers, where those change from call to call.
    pub(super) fn generalise(&mut self, span: &mut Span, operand: &Tensor) -> Result<()> {
        if !self.takes_changes() || !self.bodies.is_empty() {
            return Ok(());
        }
        let operand = self.value(operand)?;
        // For the start and the length: nothing if only a symbol that the code itself has would do, else whether it differs.
        let compare = |earlier: &Op| {
            let Op::Slice(earlier) = earlier else { return None };
            let part =
                |earlier: &Size, size: &Size| (earlier == size || size.constant().is_some()).then(|| earlier != size);
            let is_comparable = (earlier.axis, earlier.step) == (span.axis, span.step);
            Some([part(&earlier.start, &span.start)?, part(&earlier.len, &span.len)?]).filter(|_| is_comparable)
        };
        let symbolic = |kind: &Kind| if let Kind::Slice(parts) = kind { *parts } else { [false; 2] };
        let recorded = &mut self.recorded;
        let parts = if recorded
            .expects(|node, kind| node.operands[..] == [operand] && compare(&node.op) == Some(symbolic(kind)))
        {
            recorded.followed().map(|path| symbolic(&path.notes[recorded.len].kind)).unwrap_or_default()
        } else {
            let is_other_value =
                recorded.expects(|node, _| node.operands[..] == [operand] && compare(&node.op).is_some());
            recorded.depart(if is_other_value { Cause::Number } else { Cause::Operation });
            let differences = |earlier: &Op, _: &Type| compare(earlier).map_or(0, bits);
            let varying = recorded.changes.next(Origin::current().location, Place::Slice, differences);
            [varying & 1 != 0 && span.start.constant().is_some(), varying & 2 != 0 && span.len.constant().is_some()]
        };
        if parts != [false; 2] {
            for (size, _) in [&mut span.start, &mut span.len].into_iter().zip(parts).filter(|(_, is_late)| *is_late) {
                *size = self.late(size);
            }
            self.recorded.check_guards();
            self.slice = Some(parts);
        }
        Ok(())
    }

    /// A tensor that stands for an input which this call does not have yet.
    pub fn placeholder(&mut self, input: usize, ty: Type, device: Device) -> Result<Tensor> {
        if !self.recorded.expects(|node, _| node.op == Op::Input(input) && node.types[0] == ty) {
            self.recorded.depart(Cause::Ending);
        }
        let value = self.add(&Op::Input(input), Values::new(), |_, _| Ok([ty].into()))?;
        Ok(self.tensor(value, device))
    }

    /// The traced tensors that have more handles than `counted` knows of. `total` is the sum of its counts.
    pub fn escaped(&self, total: usize, counted: impl FnOnce() -> FxHashMap<usize, usize>) -> Vec<Tensor> {
        let live =
            || self.handles.iter().filter(|tensor| tensor.traced_value().is_some_and(|value| !self.has_ended(value)));
        if live().map(|tensor| tensor.handles() - 1).sum::<usize>() == total {
            return Vec::new();
        }
        let counted = counted();
        live()
            .filter(|tensor| tensor.handles() - 1 > counted.get(&tensor.identity()).copied().unwrap_or(0))
            .cloned()
            .collect()
    }
}
