//! The loop that passes are written on, and the passes that need nothing else.

use crate::ir::{Cond, Graph, Loop, Node, Op, Value, Values};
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
#[inline(never)]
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

/// Drops the results of branches, and the stacks of loops, that nothing reads.
pub(super) fn remove_unread_results(graph: &Graph) -> Graph {
    let graph = &remove_dead_code(graph);
    let uses = graph.use_counts();
    rewrite(graph, |new, index, mut node| {
        let carries = if let Op::Loop(iteration) = &node.op { iteration.carries } else { 0 };
        let stays = |port: usize| port < carries || uses[index].get(port).is_none_or(|&count| count > 0);
        let pruned = |body: &Graph| {
            let outputs = body.outputs.iter().enumerate().filter(|(port, _)| stays(*port)).map(|(_, output)| *output);
            Graph { nodes: body.nodes.clone(), outputs: outputs.collect() }
        };
        let ports: Vec<_> = (0..node.types.len()).filter(|&port| stays(port)).collect();
        node.op = match &node.op {
            Op::Cond(cond) => {
                Op::Cond(Cond { branches: cond.branches.each_ref().map(pruned), results: ports.len() }.into())
            }
            Op::Loop(iteration) => {
                let (body, trips, stacked) = (pruned(&iteration.body), iteration.trips.clone(), ports.len() - carries);
                Op::Loop(Loop { body, trips, stacked, ..**iteration }.into())
            }
            _ => return keep(new, node),
        };
        node.types = ports.iter().map(|&port| node.types[port].clone()).collect();
        let node = new.push(node).node;
        (0..uses[index].len()).map(|old| Value { node, port: ports.binary_search(&old).unwrap_or(0) }).collect()
    })
}

/// Computes once what the graph computes twice.
#[expect(clippy::mutable_key_type, reason = "the graphs inside an operation are hashed by their address")]
pub(super) fn share_common(graph: &Graph) -> Graph {
    let mut known = FxHashMap::default();
    rewrite(graph, |new, _, node| {
        if node.op.communicates() {
            return keep(new, node);
        }
        known.entry((node.op.clone(), node.operands.clone())).or_insert_with(|| keep(new, node)).clone()
    })
}

/// Moves the writes of rows that only outputs read to the end, where nothing can fail after them, so that they happen in place.
pub(super) fn defer_writes(graph: &Graph) -> Graph {
    let mut is_read = vec![false; graph.nodes.len()];
    graph.nodes.iter().flat_map(|node| &node.operands).for_each(|operand| is_read[operand.node] = true);
    let (late, mut order): (Vec<_>, Vec<_>) =
        (0..graph.nodes.len()).partition(|&index| graph.nodes[index].op == Op::PutRows && !is_read[index]);
    order.extend(late);
    let mut positions = order.clone();
    order.iter().enumerate().for_each(|(position, &index)| positions[index] = position);
    let moved = |value: &Value| Value { node: positions[value.node], ..*value };
    let node = |index: usize| Node {
        operands: graph.nodes[index].operands.iter().map(moved).collect(),
        ..graph.nodes[index].clone()
    };
    Graph { nodes: order.into_iter().map(node).collect(), outputs: graph.outputs.iter().map(moved).collect() }
}
