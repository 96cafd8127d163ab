//! The loop that passes are written on, and the two passes that need nothing else.

use crate::ir::{Graph, Node, Value, Values};
use rustc_hash::FxHashMap;

/// Builds a new graph node by node. `rule` gets the new graph, the old node's position, and a copy of that node whose
/// operands are already new values. It gives the values that stand for the node's results.
pub(super) fn rewrite(old: &Graph, mut rule: impl FnMut(&mut Graph, usize, Node) -> Values) -> Graph {
    let mut new = Graph { nodes: Vec::with_capacity(old.nodes.len()), outputs: Vec::new() };
    let mut values: Vec<Values> = Vec::with_capacity(old.nodes.len());
    for (index, node) in old.nodes.iter().enumerate() {
        let mut node = node.clone();
        node.operands.iter_mut().for_each(|operand| *operand = values[operand.node][operand.port]);
        values.push(rule(&mut new, index, node));
    }
    new.outputs = old.outputs.iter().map(|output| values[output.node][output.port]).collect();
    new
}

/// Adds a node as it is, and gives its results.
pub(super) fn keep(graph: &mut Graph, node: Node) -> Values {
    let ports = 0..node.types.len();
    let node = graph.push(node).node;
    ports.map(|port| Value { node, port }).collect()
}

/// Drops the nodes that no output depends on.
pub(super) fn remove_dead_code(graph: &Graph) -> Graph {
    let needed = graph.needed_for(&graph.outputs);
    // Only dead nodes read the placeholders.
    let placeholders = |node: Node| Values::from_elem(Value::first(0), node.types.len());
    rewrite(graph, |new, index, node| if needed[index] { keep(new, node) } else { placeholders(node) })
}

/// Computes once what the graph computes twice.
pub(super) fn share_common(graph: &Graph) -> Graph {
    let mut known = FxHashMap::default();
    rewrite(graph, |new, _, node| {
        known.entry((node.op.clone(), node.operands.clone())).or_insert_with(|| keep(new, node)).clone()
    })
}
