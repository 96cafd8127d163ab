//! Moves the bias, the residual and the ReLU that follow a product or a convolution into its kernel, which applies
//! them while the results are still in registers.

use super::rewrite::{keep, rewrite};
use crate::dtype::DType;
use crate::ir::{Binary, Fusion, Graph, Node, Op, Type, Unary, Value, Values};
use crate::shape::Size;
use smallvec::smallvec;

pub(super) fn absorb(graph: &Graph) -> Graph {
    let uses = graph.use_counts();
    rewrite(graph, |new, index, node| {
        // The last operand first: it is the one that was computed last, and is least likely to wait long.
        let only_read_here = |&position: &usize| {
            let operand = graph.nodes[index].operands[position];
            uses[operand.node][operand.port] == 1
        };
        let absorbed = (0..node.operands.len()).rev().filter(only_read_here).find_map(|at| absorbed(new, &node, at));
        keep(new, absorbed.unwrap_or(node))
    })
}

/// The producer of operand `position`, grown to do the work of `node` too.
fn absorbed(graph: &mut Graph, node: &Node, position: usize) -> Option<Node> {
    if !matches!(node.op, Op::Unary(Unary::Relu) | Op::Binary(Binary::Add)) || node.types[0].dtype != DType::F32 {
        return None;
    }
    let mut grown = graph.node(node.operands[position]).clone();
    let Op::Heavy(heavy) = &mut grown.op else { return None };
    let channel_axis = match heavy.signature.fusion() {
        Fusion::Product if graph.ty(grown.operands[1]).rank() == 2 => grown.types[0].rank() - 1,
        Fusion::Channels => 1,
        Fusion::Product | Fusion::Rows | Fusion::None => return None,
    };
    let epilogue = &mut heavy.epilogue;
    if epilogue.relu || grown.types != node.types {
        return None;
    }
    let Some(&other) = node.operands.get(1 - position) else {
        epilogue.relu = true;
        return Some(grown);
    };
    if epilogue.addend {
        return None;
    }
    let (channels, source) = (&node.types[0].shape[channel_axis], graph.node(other));
    let repeated = matches!(source.op, Op::Broadcast(_)).then(|| source.operands[0]);
    let bias =
        repeated.or(Some(other)).filter(|&bias| !epilogue.bias && is_vector(graph, bias, channel_axis, channels));
    match bias {
        Some(bias) => {
            epilogue.bias = true;
            let ty = Type::new(DType::F32, std::slice::from_ref(channels));
            let (op, operands): (_, Values) = (Op::Reshape(ty.shape.clone()), smallvec![bias]);
            grown.operands.push(graph.push(Node { op, operands, types: smallvec![ty], origin: node.origin.clone() }));
        }
        // The kernel needs an addend in full, which a fused region would read without repeating it.
        None if matches!(source.op, Op::Broadcast(_) | Op::Fill(..)) => return None,
        None => {
            epilogue.addend = true;
            grown.operands.push(other);
        }
    }
    Some(grown)
}

fn is_vector(graph: &Graph, value: Value, axis: usize, len: &Size) -> bool {
    graph.ty(value).shape.iter().enumerate().all(|(own, size)| size == if own == axis { len } else { &Size::ONE })
}
