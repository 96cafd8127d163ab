//! Cuts the graph of a function and its gradient into the part that runs now and the part that runs later, and cuts
//! the later part down to the results that got a gradient.

use crate::dtype::Number;
use crate::ir::{Graph, Node, Op, Value, Values};
use rustc_hash::FxHashMap;
use std::ops::Range;

/// Gives the graph for `gradients` and leaves the nodes before `boundary`, with what that graph needs of them added
/// to the outputs. It takes those values as its inputs from `first_saved` on.
pub(super) fn split_off(joint: &mut Graph, boundary: usize, gradients: &[Value], first_saved: usize) -> Graph {
    // What costs nothing to compute again is not worth saving.
    let repeated = |node: &Node| node.op.is_view() || node.operands.is_empty();
    let mut needed = vec![false; joint.nodes.len()];
    gradients.iter().for_each(|gradient| needed[gradient.node] = true);
    for (index, node) in joint.nodes.iter().enumerate().rev() {
        if needed[index] && (index >= boundary || repeated(node)) {
            node.operands.iter().for_each(|operand| needed[operand.node] = true);
        }
    }
    let (mut backward, mut copies, mut saved) = (Graph::default(), FxHashMap::default(), Vec::new());
    let mut find = |backward: &mut Graph, copies: &mut FxHashMap<Value, Value>, value: Value| {
        *copies.entry(value).or_insert_with(|| {
            saved.push(value);
            let (op, types) = (Op::Input(first_saved + saved.len() - 1), [joint.ty(value).clone()].into());
            backward.push(Node { op, operands: Values::new(), types, origin: joint.node(value).origin.clone() })
        })
    };
    for (index, node) in
        joint.nodes.iter().enumerate().filter(|&(index, node)| needed[index] && (index >= boundary || repeated(node)))
    {
        let operands = node.operands.iter().map(|&operand| find(&mut backward, &mut copies, operand)).collect();
        let copy = backward.push(Node { operands, ..node.clone() });
        copies.extend((0..node.types.len()).map(|port| (Value { node: index, port }, Value { port, ..copy })));
    }
    backward.outputs = gradients.iter().map(|&gradient| find(&mut backward, &mut copies, gradient)).collect();
    joint.nodes.truncate(boundary);
    joint.outputs.extend(saved);
    backward
}

/// The backward graph without the paths from the `absent` inputs, which are among the `seeds`. Zeros in their place
/// would not do: zero times NaN is NaN.
pub(super) fn without_seeds(backward: &Graph, seeds: Range<usize>, absent: &dyn Fn(usize) -> bool) -> Graph {
    let mut graph = backward.clone();
    // For each node: nothing if it depends on no seed, else whether it depends on one that is there.
    let mut present: Vec<Option<bool>> = Vec::with_capacity(graph.nodes.len());
    for node in &mut graph.nodes {
        let own = match node.op {
            Op::Input(input) => seeds.contains(&input).then(|| !absent(input)),
            _ => node.operands.iter().filter_map(|operand| present[operand.node]).max(),
        };
        // Paths from different seeds meet only where gradients are added up.
        if own == Some(true) && node.operands.iter().any(|operand| present[operand.node] == Some(false)) {
            node.operands.retain(|operand| present[operand.node] == Some(true));
            node.op = Op::StopGradient;
        }
        present.push(own);
    }
    for (index, &output) in
        backward.outputs.iter().enumerate().filter(|(_, output)| present[output.node] == Some(false))
    {
        let (ty, origin) = (backward.ty(output).clone(), backward.node(output).origin.clone());
        let op = Op::Fill(Number::Int(0).cast(ty.dtype), ty.clone());
        graph.outputs[index] = graph.push(Node { op, operands: Values::new(), types: [ty].into(), origin });
    }
    graph
}
