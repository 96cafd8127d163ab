//! Makes a graph legal for a back end: it widens or decomposes the heavy operations that have no kernel there, and no
//! others. Eager code takes the same decisions for one operation at a time.

use super::rewrite::{keep, rewrite};
use super::{Support, Target};
use crate::dtype::DType;
use crate::error::Origin;
use crate::ir::{Graph, Heavy, Node, Op, Type, Value, Values};
use smallvec::{SmallVec, smallvec};

/// The element types of a heavy operation's operands and then of its results.
pub(crate) type ElementTypes = SmallVec<[DType; 8]>;

/// How a back end can run a heavy operation without decomposing it.
#[derive(Clone, Copy)]
pub(crate) struct Route {
    pub support: Support,
    /// Whether it needs `f32` in place of half precision.
    pub is_widened: bool,
}

impl Route {
    pub fn find(target: &dyn Target, heavy: &Heavy, types: &[DType]) -> Self {
        let direct = Self { support: target.support(heavy, types), is_widened: false };
        if direct.support == Support::Kernel || !types.iter().any(|dtype| dtype.is_half()) {
            return direct;
        }
        let wide: ElementTypes = types.iter().map(|dtype| dtype.widened()).collect();
        let support = target.support(&heavy.widened(), &wide);
        if support > direct.support { Self { support, is_widened: true } } else { direct }
    }
}

pub(super) fn element_types(graph: &Graph, node: &Node) -> ElementTypes {
    node.operands.iter().map(|&operand| graph.ty(operand)).chain(&node.types).map(|ty| ty.dtype).collect()
}

pub(super) fn legalize(graph: &Graph, target: &dyn Target) -> Graph {
    rewrite(graph, |new, _, node| add(new, node, target))
}

fn add(graph: &mut Graph, mut node: Node, target: &dyn Target) -> Values {
    if let Op::Reduce(.., dtype) = node.op
        && !target.has_widening_reductions()
    {
        node.operands[0] = cast(graph, node.operands[0], dtype, &node.origin);
    }
    let Op::Heavy(heavy) = &node.op else { return keep(graph, node) };
    if let Some(decomposition) = &heavy.decomposition {
        let inlined = decomposition.interpret(&node.operands, |inner, operands| {
            let inner = Node { operands: operands.iter().copied().copied().collect(), ..inner.clone() };
            Ok(add(graph, inner, target).into_iter().collect())
        });
        return inlined.expect("copying nodes cannot fail").into();
    }
    if !Route::find(target, heavy, &element_types(graph, &node)).is_widened {
        return keep(graph, node);
    }
    let widened = |graph: &mut Graph, value: Value| cast(graph, value, graph.ty(value).dtype.widened(), &node.origin);
    let wide = Node {
        op: Op::Heavy(heavy.widened()),
        operands: node.operands.iter().map(|&operand| widened(graph, operand)).collect(),
        types: node.types.iter().map(|ty| Type::new(ty.dtype.widened(), &ty.shape)).collect(),
        origin: node.origin.clone(),
    };
    let results = keep(graph, wide).into_iter().zip(&node.types);
    results.map(|(result, ty)| cast(graph, result, ty.dtype, &node.origin)).collect()
}

fn cast(graph: &mut Graph, value: Value, dtype: DType, origin: &Origin) -> Value {
    if graph.ty(value).dtype == dtype {
        return value;
    }
    let types = smallvec![Type::new(dtype, &graph.ty(value).shape)];
    graph.push(Node { op: Op::Cast(dtype), operands: smallvec![value], types, origin: origin.clone() })
}
