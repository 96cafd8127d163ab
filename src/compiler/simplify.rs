//! Algebraic simplification. A rule here gives the same numbers for every input, infinities and NaN included, so
//! there is no `x * 0`, and nothing is reassociated.

use super::rewrite::{keep, rewrite};
use crate::dtype::Number;
use crate::error::Origin;
use crate::ir::{Binary, Compare, Graph, Node, Op, Span, Type, Unary, Value, Values};
use crate::shape::{AxisList, Size};
use smallvec::smallvec;

/// Joining more parts at once would make a chain of concatenations quadratic.
const MAX_PARTS: usize = 32;

pub(super) fn simplify(graph: &Graph) -> Graph {
    let uses = graph.use_counts();
    rewrite(graph, |new, index, mut node| {
        if let Op::Heavy(heavy) = &mut node.op
            && uses[index][1..].iter().all(|&count| count == 0)
            && let Some(signature) = heavy.signature.first_result_only()
        {
            heavy.signature = signature;
            node.types.truncate(1);
        }
        if let Op::Custom(results, _) = node.op {
            return node.operands[..results].into();
        }
        if node.types.len() > 1 {
            return keep(new, node);
        }
        let sole_user = graph.nodes[index].operands.iter().all(|operand| uses[operand.node][operand.port] == 1);
        let ty = node.types.remove(0);
        smallvec![Builder { graph: new, origin: &node.origin, sole_user }.add(node.op, node.operands, ty)]
    })
}

struct Builder<'a> {
    graph: &'a mut Graph,
    origin: &'a Origin,
    /// Whether nothing else reads the operands of the node being rewritten.
    sole_user: bool,
}

impl Builder<'_> {
    /// Adds the simplest form of an operation.
    fn add(&mut self, op: Op, operands: Values, ty: Type) -> Value {
        self.unchanged(&op, &operands, &ty)
            .or_else(|| self.merged_views(&op, &operands, &ty))
            .or_else(|| self.bounded(&op, &operands, &ty))
            .or_else(|| self.before_broadcast(&op, &operands, &ty))
            .or_else(|| self.joined(&op, &operands, &ty))
            .unwrap_or_else(|| {
                self.graph.push(Node { op, operands, types: smallvec![ty], origin: self.origin.clone() })
            })
    }

    /// The operation behind a value, and its operands.
    fn source(&self, value: Value) -> (Op, Values) {
        let node = self.graph.node(value);
        (node.op.clone(), node.operands.clone())
    }

    fn is_filled_with(&self, value: Value, number: f64) -> bool {
        matches!(&self.graph.node(value).op, Op::Fill(fill, ty) if *fill == Number::Float(number).cast(ty.dtype))
    }

    /// The existing value that the operation would only repeat.
    fn unchanged(&self, op: &Op, operands: &[Value], ty: &Type) -> Option<Value> {
        let &x = operands.first()?;
        let (same_type, inner) = (self.graph.ty(x) == ty, self.graph.node(x));
        match (op, operands) {
            (Op::StopGradient, _) | (Op::Concat(_), [_]) => Some(x),
            (Op::Cast(_) | Op::Reshape(_) | Op::Broadcast(_) | Op::Reduce(..), _) if same_type => Some(x),
            (Op::Slice(span) | Op::Unslice(span), _) if same_type && span.step == 1 => Some(x),
            (Op::Permute(axes), _) if axes.is_sorted() => Some(x),
            (Op::Unary(Unary::Neg | Unary::Not), _) if inner.op == *op => Some(inner.operands[0]),
            (Op::Unary(Unary::Relu | Unary::Abs), _) if inner.op == *op => Some(x),
            (Op::Binary(Binary::Mul | Binary::Div | Binary::Pow), &[_, y]) if self.is_filled_with(y, 1.0) => Some(x),
            (Op::Binary(Binary::Mul), &[_, y]) if self.is_filled_with(x, 1.0) => Some(y),
            // Adding a positive zero would turn -0.0 into 0.0.
            (Op::Binary(Binary::Add), &[_, y]) if self.is_filled_with(y, -0.0) => Some(x),
            (Op::Binary(Binary::Add), &[_, y]) if self.is_filled_with(x, -0.0) => Some(y),
            (Op::Binary(Binary::Sub), &[_, y]) if self.is_filled_with(y, 0.0) => Some(x),
            _ => None,
        }
    }

    /// Turns the choices that `clamp` and `relu6` are made of, for the sake of their gradients, into a minimum or a maximum.
    fn bounded(&mut self, op: &Op, operands: &[Value], ty: &Type) -> Option<Value> {
        let (Op::Select, &[condition, then, otherwise]) = (op, operands) else { return None };
        let pair = |value, op: Op| {
            let node = self.graph.node(value);
            (node.op == op).then(|| [node.operands[0], node.operands[1]])
        };
        let number = |value| match self.graph.node(value).op {
            Op::Fill(Number::Float(number), ref filled) if filled == ty && !number.is_nan() => Some(number),
            _ => None,
        };
        let is_same = |a, b| number(a).is_some_and(|a| Some(a.to_bits()) == number(b).map(f64::to_bits));
        let (op, operands): (_, Values) = if let Some([bound, x]) = pair(condition, Op::Compare(Compare::Le)) {
            let rectified = self.graph.node(otherwise);
            let is_relu = rectified.op == Op::Unary(Unary::Relu) && rectified.operands[0] == x;
            (is_relu && is_same(bound, then) && number(bound)? > 0.0)
                .then_some((Op::Binary(Binary::Min), smallvec![otherwise, bound]))?
        } else {
            let [within, is_nan] = pair(condition, Op::Binary(Binary::Or))?;
            let [low, high] = pair(within, Op::Compare(Compare::Le))?;
            let (bound, binary) = if low == then { (high, Binary::Min) } else { (low, Binary::Max) };
            let keeps_nan = pair(is_nan, Op::Compare(Compare::Ne))? == [then; 2];
            match number(bound).filter(|_| keeps_nan && [low, high].contains(&then) && is_same(bound, otherwise))? {
                zero if zero.to_bits() == 0 && binary == Binary::Max => (Op::Unary(Unary::Relu), smallvec![then]),
                // Either of two zeros may count as the smaller.
                0.0 => return None,
                _ => (Op::Binary(binary), smallvec![then, bound]),
            }
        };
        Some(self.add(op, operands, ty.clone()))
    }

    fn merged_views(&mut self, op: &Op, operands: &[Value], ty: &Type) -> Option<Value> {
        let (inner, sources) = self.source(*operands.first().filter(|_| op.is_view())?);
        let op = match (op, inner) {
            (Op::Reshape(_), Op::Reshape(_)) | (Op::Broadcast(_), Op::Broadcast(_)) => op.clone(),
            (Op::Permute(outer), Op::Permute(inner)) => Op::Permute(outer.iter().map(|&axis| inner[axis]).collect()),
            // Joined in the order in which it is read, the result needs no second copy to be reshaped.
            (Op::Permute(axes), Op::Concat(axis)) if std::mem::take(&mut self.sole_user) => {
                let parts = sources.iter().map(|&part| self.permuted(part, axes)).collect();
                return Some(self.add(Op::Concat(axes.iter().position(|&number| number == axis)?), parts, ty.clone()));
            }
            _ => return None,
        };
        Some(self.add(op, sources, ty.clone()))
    }

    fn permuted(&mut self, x: Value, axes: &AxisList) -> Value {
        let Type { dtype, shape } = self.graph.ty(x);
        let ty = Type { dtype: *dtype, shape: axes.iter().map(|&axis| shape[axis].clone()).collect() };
        self.add(Op::Permute(axes.clone()), smallvec![x], ty)
    }

    /// Applies a pointwise operation to what its operands repeat, and repeats the result.
    fn before_broadcast(&mut self, op: &Op, operands: &[Value], ty: &Type) -> Option<Value> {
        if !op.is_pointwise() || matches!(op, Op::Binary(binary) if binary.can_fail(ty.dtype)) {
            return None;
        }
        let mut repeated = operands.iter().map(|&operand| self.graph.node(operand)).filter_map(|node| match node.op {
            Op::Fill(..) => None,
            Op::Broadcast(_) => Some(Some(&self.graph.ty(node.operands[0]).shape)),
            _ => Some(None),
        });
        let shape = repeated.next()??.clone();
        if !repeated.all(|other| other == Some(&shape)) {
            return None;
        }
        let small = operands.iter().map(|&operand| match self.source(operand) {
            (Op::Fill(value, ty), _) => {
                let given_type = Type::new(ty.dtype, &shape);
                self.add(Op::Fill(value, given_type.clone()), Values::new(), given_type)
            }
            (_, sources) => sources[0],
        });
        let small = small.collect();
        let result = self.add(op.clone(), small, Type::new(ty.dtype, &shape));
        Some(self.add(Op::Broadcast(ty.shape.clone()), smallvec![result], ty.clone()))
    }

    /// Turns the sum of neighbouring slices laid over zeros, which is the gradient of a split, into a concatenation.
    fn joined(&mut self, op: &Op, operands: &[Value], ty: &Type) -> Option<Value> {
        let (Op::Binary(Binary::Add), &[a, b]) = (op, operands) else { return None };
        let laid = |value| match self.source(value) {
            (Op::Unslice(span), sources) if span.step == 1 => Some((span, sources[0])),
            _ => None,
        };
        let (a, b) = (laid(a)?, laid(b)?);
        let axis = Some(a.0.axis).filter(|&axis| axis == b.0.axis)?;
        let len = |value| self.graph.ty(value).shape[axis].clone();
        let touches =
            |(first, second): &(&(Span, Value), &(Span, Value))| &first.0.start + &len(first.1) == second.0.start;
        let (first, second) = [(&a, &b), (&b, &a)].into_iter().find(touches)?;
        let joined_len: Size = &len(first.1) + &len(second.1);
        let parts = [first.1, second.1].into_iter().flat_map(|part| match self.source(part) {
            (Op::Concat(number), parts) if number == axis && parts.len() < MAX_PARTS => parts,
            _ => smallvec![part],
        });
        let parts = parts.collect();
        let joined = self.add(Op::Concat(axis), parts, ty.resized(axis, joined_len));
        Some(self.add(Op::Unslice(first.0.clone()), smallvec![joined], ty.clone()))
    }
}
