//! Constant folding. The back end does the arithmetic, so a folded value is the one that eager code gets.

use super::Target;
use super::rewrite::{keep, rewrite};
use crate::dtype::Number;
use crate::ir::{Graph, Literal, Node, Op, Type, Values};
use std::sync::Arc;

/// Larger constants would cost more to keep in every cache entry than to compute.
const MAX_ELEMENTS: i64 = 1 << 14;

pub(super) fn fold_constants(graph: &Graph, target: &dyn Target) -> Graph {
    rewrite(graph, |new, _, node| match folded(new, &node, target) {
        Some(op) => keep(new, Node { op, operands: Values::new(), ..node }),
        None => keep(new, node),
    })
}

fn folded(graph: &Graph, node: &Node, target: &dyn Target) -> Option<Op> {
    let [ty] = &node.types[..] else { return None };
    if node.op.needs_host() || matches!(node.op, Op::Custom(..) | Op::Append | Op::Collective(_)) {
        return None;
    }
    let operands = || node.operands.iter().map(|&operand| &graph.node(operand).op);
    if !operands().all(|op| matches!(op, Op::Fill(..) | Op::Constant(_))) {
        return None;
    }
    let uniform = operands().map(|op| match op {
        Op::Fill(value, ty) => Some(Literal::scalar(*value, ty.dtype)),
        _ => None,
    });
    let value = match (&node.op, uniform.collect::<Option<Vec<_>>>()) {
        (Op::Input(_) | Op::Fill(..) | Op::Broadcast(_), None) | (Op::Input(_) | Op::Fill(..), _) => None,
        (Op::Constant(literal), _) => literal.only(),
        (Op::SizeValue(size), _) => size.constant().map(|size| Number::Int(size.into())),
        (op, Some(scalars)) if op.is_view() => scalars[0].only(),
        (op, Some(scalars)) if op.is_pointwise() => target.evaluate(op, &scalars.iter().collect::<Vec<_>>())?.only(),
        _ => return evaluated(&node.op, operands(), ty, target),
    };
    Some(Op::Fill(value?, ty.clone()))
}

fn evaluated<'a>(op: &Op, operands: impl Iterator<Item = &'a Op>, ty: &Type, target: &dyn Target) -> Option<Op> {
    let count = |ty: &Type| {
        let known = ty.shape.iter().all(|size| size.constant().is_some());
        ty.len().constant().filter(|&count| known && count <= MAX_ELEMENTS).map(|count| count as usize)
    };
    count(ty)?;
    let literal = |operand: &Op| match operand {
        Op::Constant(literal) => Some(literal.clone()),
        Op::Fill(value, ty) => Some(Arc::new(Literal {
            bytes: Literal::scalar(*value, ty.dtype).bytes.repeat(count(ty)?),
            ty: ty.clone(),
        })),
        _ => None,
    };
    let operands: Vec<_> = operands.map(literal).collect::<Option<_>>()?;
    // A slice of a known length can still start at a symbol.
    if op.map_sizes(&|size| size.constant().unwrap_or(-1).into()) != *op {
        return None;
    }
    let literal = target.evaluate(op, &operands.iter().map(Arc::as_ref).collect::<Vec<_>>())?;
    Some(literal.only().map_or_else(|| Op::Constant(Arc::new(literal)), |value| Op::Fill(value, ty.clone())))
}
