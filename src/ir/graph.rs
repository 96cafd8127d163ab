//! A graph is a list of nodes in an order in which they can run. Nodes name each other by position, so a graph of
//! any depth is walked, copied and dropped without recursion.

use super::{Op, Type, Types};
use crate::error::{Origin, Result};
use crate::shape::Size;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

/// One result of one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Value {
    pub node: usize,
    pub port: usize,
}

pub(crate) type Values = SmallVec<[Value; 3]>;

impl Value {
    pub fn first(node: usize) -> Self {
        Self { node, port: 0 }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub op: Op,
    pub operands: Values,
    pub types: Types,
    pub origin: Origin,
}

/// A pure function. State enters as inputs, and its new values leave as outputs.
#[derive(Clone, Debug, Default)]
pub(crate) struct Graph {
    pub nodes: Vec<Node>,
    pub outputs: Vec<Value>,
}

impl Graph {
    /// Appends a node and gives its first result.
    pub fn push(&mut self, node: Node) -> Value {
        self.nodes.push(node);
        Value::first(self.nodes.len() - 1)
    }

    pub fn node(&self, value: Value) -> &Node {
        &self.nodes[value.node]
    }

    pub fn ty(&self, value: Value) -> &Type {
        &self.nodes[value.node].types[value.port]
    }

    /// How many operands and outputs name each value, by node and port.
    pub fn use_counts(&self) -> Vec<SmallVec<[usize; 2]>> {
        let mut counts: Vec<SmallVec<_>> =
            self.nodes.iter().map(|node| smallvec::smallvec![0; node.types.len()]).collect();
        for value in self.nodes.iter().flat_map(|node| &node.operands).chain(&self.outputs) {
            counts[value.node][value.port] += 1;
        }
        counts
    }

    /// For each node, whether these values depend on it.
    pub fn needed_for(&self, values: &[Value]) -> Vec<bool> {
        let mut needed = vec![false; self.nodes.len()];
        values.iter().for_each(|value| needed[value.node] = true);
        for (index, node) in self.nodes.iter().enumerate().rev() {
            if needed[index] {
                node.operands.iter().for_each(|operand| needed[operand.node] = true);
            }
        }
        needed
    }

    /// Computes one value node by node, when the symbols have these values. `run` gets each node that is needed and
    /// not yet `known`, its operation with numbers for sizes, and its operands.
    pub fn evaluate<T: Clone>(
        &self,
        value: Value,
        symbols: &[i64],
        known: &mut FxHashMap<usize, SmallVec<[T; 1]>>,
        mut run: impl FnMut(&Node, Op, &[&T]) -> Result<SmallVec<[T; 1]>>,
    ) -> Result<T> {
        let mut waiting = vec![value.node];
        while let Some(&index) = waiting.last() {
            let (node, before) = (&self.nodes[index], waiting.len());
            waiting.extend(node.operands.iter().rev().map(|own| own.node).filter(|own| !known.contains_key(own)));
            if waiting.len() == before && waiting.pop().is_some() && !known.contains_key(&index) {
                let op = node.op.map_sizes(&|size| size.evaluate(symbols).unwrap_or(i64::MAX).into());
                let operands: Vec<_> = node.operands.iter().map(|own| &known[&own.node][own.port]).collect();
                let results = run(node, op, &operands)?;
                known.insert(index, results);
            }
        }
        Ok(known[&value.node][value.port].clone())
    }

    pub fn map_sizes(&self, map: &dyn Fn(&Size) -> Size) -> Self {
        // A graph has few distinct sizes, and mapping one takes far longer than finding it.
        let mapped = std::cell::RefCell::new(FxHashMap::<Size, Size>::default());
        let map = |size: &Size| match size {
            Size::Const(_) => size.clone(),
            Size::Sum(_) => mapped.borrow_mut().entry(size.clone()).or_insert_with(|| map(size)).clone(),
        };
        let node = |node: &Node| Node {
            op: node.op.map_sizes(&map),
            operands: node.operands.clone(),
            types: node.types.iter().map(|ty| ty.map_sizes(map)).collect(),
            origin: node.origin.clone(),
        };
        Self { nodes: self.nodes.iter().map(node).collect(), outputs: self.outputs.clone() }
    }
}
