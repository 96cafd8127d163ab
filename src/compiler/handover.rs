//! Values that one graph hands to another. Inputs and outputs are row-major, so a value that kernels like in another order
//! crosses with its axes permuted, and neither side copies it.

use super::rewrite::{keep, rewrite};
use super::{Layout, Target, result_order};
use crate::ir::{Graph, Node, Op, Type, Value};
use crate::shape::{AxisList, Size};
use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

/// The order in memory that a plan is likely to give each value, if that is not row-major. `examples` are the symbols' values.
pub(crate) fn likely_orders(graph: &Graph, examples: &[i64], target: &dyn Target) -> FxHashMap<Value, AxisList> {
    let estimate = |size: &Size| size.evaluate(examples).unwrap_or(1).max(1);
    let (mut layouts, mut orders) = (FxHashMap::<Value, Layout>::default(), FxHashMap::default());
    let row_major = Layout::ROW_MAJOR;
    for (index, node) in graph.nodes.iter().enumerate().filter(|(_, node)| !node.operands.is_empty()) {
        let place = |operand: &Value| (graph.ty(*operand), layouts.get(operand).unwrap_or(&row_major));
        let operands: SmallVec<[_; 3]> = node.operands.iter().map(place).collect();
        if node.op.is_view() {
            let layout = operands[0].1.view(&node.op, &operands[0].0.shape, &node.types[0].shape);
            drop(operands);
            layouts.extend(layout.map(|layout| (Value::first(index), layout)));
            continue;
        }
        let order = result_order(&node.op, &operands, target, &estimate).filter(|order| !order.is_sorted());
        drop(operands);
        for (port, ty) in node.types.iter().enumerate() {
            if let Some(order) = order.as_ref().filter(|order| order.len() == ty.rank()) {
                layouts.insert(Value { node: index, port }, Layout::dense(&ty.shape, Some(order)));
                orders.insert(Value { node: index, port }, order.clone());
            }
        }
    }
    orders
}

pub(crate) fn inverse(order: &AxisList) -> AxisList {
    let mut inverse = order.clone();
    order.iter().enumerate().for_each(|(position, &axis)| inverse[axis] = position);
    inverse
}

fn permuted(ty: &Type, order: &AxisList) -> Type {
    Type { dtype: ty.dtype, shape: order.iter().map(|&axis| ty.shape[axis].clone()).collect() }
}

/// Adds a node that has the axes of `value` in this order.
pub(crate) fn permute(graph: &mut Graph, value: Value, order: &AxisList) -> Value {
    let (types, origin) = (smallvec![permuted(graph.ty(value), order)], graph.node(value).origin.clone());
    graph.push(Node { op: Op::Permute(order.clone()), operands: smallvec![value], types, origin })
}

/// The graph that takes the inputs from `first` on with their axes in these orders.
pub(crate) fn with_permuted_inputs(graph: &Graph, first: usize, orders: &[Option<AxisList>]) -> Graph {
    rewrite(graph, |new, _, node| {
        let input = if let Op::Input(input) = node.op { input.checked_sub(first) } else { None };
        let Some(order) = input.and_then(|input| orders.get(input)?.as_ref()) else { return keep(new, node) };
        let input = new.push(Node { types: smallvec![permuted(&node.types[0], order)], ..node });
        smallvec![permute(new, input, &inverse(order))]
    })
}
