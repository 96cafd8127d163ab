//! Cuts the graph of a function and its gradient into the part that runs now and the part that runs later, and cuts
//! the later part down to the results that got a gradient.

use crate::dtype::Number;
use crate::ir::{Binary, Graph, Node, Op, Value};
use std::ops::Range;

/// Gives the graph for `gradients` and leaves the nodes before `boundary`, with what that graph needs of them added
/// to the outputs. It takes those values as its inputs from `first_saved` on.
pub(super) fn split_off(joint: &mut Graph, boundary: usize, gradients: &[Value], first_saved: usize) -> Graph {
    let inside = |node: usize| node >= boundary || joint.nodes[node].is_free();
    let mut saved = Vec::new();
    let mut backward = joint.extract(gradients, &mut saved, &|node| inside(node) && !is_input(joint, node));
    // The forward graph's inputs and the seeds keep their numbers.
    let mut numbers = first_saved..;
    let number =
        |value: &Value| if let Op::Input(input) = joint.node(*value).op { Some(input) } else { numbers.next() };
    let numbers: Vec<_> = saved.iter().filter_map(number).collect();
    for node in &mut backward.nodes {
        if let Op::Input(input) = &mut node.op {
            *input = numbers[*input];
        }
    }
    saved.retain(|value| !is_input(joint, value.node));
    joint.nodes.truncate(boundary);
    joint.outputs.extend(saved);
    backward
}

fn is_input(graph: &Graph, node: usize) -> bool {
    matches!(graph.nodes[node].op, Op::Input(_))
}

/// The backward graph without the paths from the `absent` inputs, which are among the `seeds`. Zeros in their place
/// would not do: zero times NaN is NaN.
pub(super) fn without_seeds(backward: &Graph, seeds: Range<usize>, absent: &dyn Fn(usize) -> bool) -> Graph {
    let mut graph = backward.clone();
    // For each node: nothing if it depends on no seed, else whether it depends on one that is there.
    let mut present: Vec<Option<bool>> = Vec::with_capacity(graph.nodes.len());
    for node in &mut graph.nodes {
        let is_present = match node.op {
            Op::Input(input) => seeds.contains(&input).then(|| !absent(input)),
            _ => node.operands.iter().filter_map(|operand| present[operand.node]).max(),
        };
        if is_present == Some(false) && matches!(node.op, Op::Input(_)) {
            node.op = Op::Fill(Number::Int(0).cast(node.types[0].dtype), node.types[0].clone());
        }
        // Paths from different seeds meet where gradients are added up. Branches and loops take the zeros.
        let is_sum = node.op == Op::Binary(Binary::Add);
        if is_sum
            && is_present == Some(true)
            && node.operands.iter().any(|operand| present[operand.node] == Some(false))
        {
            node.operands.retain(|operand| present[operand.node] == Some(true));
            node.op = Op::StopGradient;
        }
        present.push(is_present);
    }
    for (index, &output) in
        backward.outputs.iter().enumerate().filter(|(_, output)| present[output.node] == Some(false))
    {
        let (ty, origin) = (backward.ty(output).clone(), backward.node(output).origin.clone());
        let op = Op::Fill(Number::Int(0).cast(ty.dtype), ty.clone());
        graph.outputs[index] = graph.push(Node::leaf(op, ty, origin));
    }
    graph
}
