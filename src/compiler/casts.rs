//! Moves casts between half precision and `f32` into the heavy operations and reductions beside them, where the back end
//! has a kernel for those types. These compute in `f32` either way, so only the memory that is moved changes.

use super::legalize::element_types;
use super::rewrite::{keep, rewrite};
use super::{Support, Target};
use crate::dtype::DType;
use crate::ir::{Graph, Node, Op, Reduction, Type, Value};
use smallvec::{SmallVec, smallvec};

/// The most views that are looked through.
const MAX_VIEWS: usize = 8;

pub(super) fn absorb(graph: &Graph, target: &dyn Target) -> Graph {
    let uses = graph.use_counts();
    rewrite(graph, |new, index, mut node| {
        match &node.op {
            Op::Cast(dtype) if dtype.is_half() => {
                let views = unshared_views(graph, &uses, graph.nodes[index].operands[0]);
                node = views.and_then(|views| narrowed(new, node.operands[0], views, *dtype, target)).unwrap_or(node);
            }
            Op::Reduce(Reduction::Sum, _, DType::F32) if target.has_widening_reductions() => {
                node.operands[0] = before_widening(new, node.operands[0], MAX_VIEWS).unwrap_or(node.operands[0]);
            }
            Op::Heavy(heavy) if heavy.is_built_in() => {
                let terms = heavy.epilogue.vectors() + usize::from(heavy.epilogue.addend);
                for position in 0..node.operands.len() - terms {
                    let wide = node.operands[position];
                    node.operands[position] = before_widening(new, wide, MAX_VIEWS).unwrap_or(wide);
                    if !has_kernel(new, &node, target) {
                        node.operands[position] = wide;
                    }
                }
            }
            _ => {}
        }
        keep(new, node)
    })
}

fn has_kernel(graph: &Graph, node: &Node, target: &dyn Target) -> bool {
    matches!(&node.op, Op::Heavy(heavy) if !heavy.signature.has_fixed_types() && target.support(heavy, &element_types(graph, node)) == Support::Kernel)
}

/// How many reshapes and permutations lead to `value`, if nothing else reads any of them or their source.
fn unshared_views(graph: &Graph, uses: &[SmallVec<[usize; 2]>], mut value: Value) -> Option<usize> {
    for views in 0..=MAX_VIEWS {
        if uses[value.node][value.port] != 1 {
            return None;
        }
        let node = graph.node(value);
        if !matches!(node.op, Op::Reshape(_) | Op::Permute(_)) {
            return Some(views);
        }
        value = node.operands[0];
    }
    None
}

/// The producer of `value`, where the heavy operation behind so many views writes `dtype` itself.
fn narrowed(graph: &mut Graph, value: Value, views: usize, dtype: DType, target: &dyn Target) -> Option<Node> {
    let mut node = graph.node(value).clone();
    match (&mut node.op, &mut node.types[..]) {
        (Op::Reshape(_) | Op::Permute(_), [ty]) => {
            let source = narrowed(graph, node.operands[0], views.checked_sub(1)?, dtype, target)?;
            (node.operands[0], ty.dtype) = (graph.push(source), dtype);
            return Some(node);
        }
        (Op::Heavy(heavy), [ty]) if heavy.is_built_in() && ty.dtype == DType::F32 && !heavy.epilogue.addend => {
            (heavy.precision.result, ty.dtype) = (dtype, dtype);
        }
        _ => return None,
    }
    has_kernel(graph, &node, target).then_some(node)
}

/// The same elements in half precision, if `value` is a view of such elements that have been cast to `f32`.
fn before_widening(graph: &mut Graph, value: Value, views: usize) -> Option<Value> {
    let node = graph.node(value);
    match &node.op {
        Op::Cast(DType::F32) => Some(node.operands[0]).filter(|&source| graph.ty(source).dtype.is_half()),
        Op::Reshape(_) | Op::Permute(_) | Op::Broadcast(_) | Op::Slice(_) => {
            let node = node.clone();
            let source = before_widening(graph, node.operands[0], views.checked_sub(1)?)?;
            let types = smallvec![Type::new(graph.ty(source).dtype, &node.types[0].shape)];
            Some(graph.push(Node { operands: smallvec![source], types, ..node }))
        }
        _ => None,
    }
}
