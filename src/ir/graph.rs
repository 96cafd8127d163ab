//! A graph is a list of nodes in an order in which they can run. Nodes name each other by position, so a graph of
//! any depth is walked, copied and dropped without recursion.

use super::{Op, Type, Types};
use crate::error::{Origin, Result};
use crate::shape::Size;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::cell::RefCell;
use std::collections::BTreeSet;

/// One result of one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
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
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Node {
    pub op: Op,
    pub operands: Values,
    pub types: Types,
    pub origin: Origin,
}

impl Node {
    /// A node without operands.
    pub fn leaf(op: Op, ty: Type, origin: Origin) -> Self {
        Self { op, operands: Values::new(), types: [ty].into(), origin }
    }

    /// Whether it costs nothing to compute again.
    pub fn is_free(&self) -> bool {
        self.op.is_view() || self.operands.is_empty() && !self.op.needs_host()
    }
}

/// A pure function, but for what it prints. State enters as inputs, and its new values leave as outputs.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Graph {
    pub nodes: Vec<Node>,
    pub outputs: Vec<Value>,
}

impl Graph {
    /// Appends a node and gives its first result.
    #[inline(never)]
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

    pub fn output_types(&self) -> impl Iterator<Item = &Type> {
        self.outputs.iter().map(|&output| self.ty(output))
    }

    /// The nodes that the outputs depend on, with their positions.
    pub fn live_nodes(&self) -> impl Iterator<Item = (usize, &Node)> {
        let needed = self.needed_for(&self.outputs);
        self.nodes.iter().enumerate().filter(move |(index, _)| needed[*index])
    }

    /// Computes one value node by node. `run` gets each node that is needed and not yet `known`, and its operands.
    pub fn evaluate<T: Clone>(
        &self,
        value: Value,
        known: &mut FxHashMap<usize, SmallVec<[T; 1]>>,
        mut run: impl FnMut(&Node, &[&T]) -> Result<SmallVec<[T; 1]>>,
    ) -> Result<T> {
        let mut waiting = vec![value.node];
        while let Some(&index) = waiting.last() {
            let (node, before) = (&self.nodes[index], waiting.len());
            waiting.extend(
                node.operands.iter().rev().map(|operand| operand.node).filter(|number| !known.contains_key(number)),
            );
            if waiting.len() == before && waiting.pop().is_some() && !known.contains_key(&index) {
                let operands: Vec<_> =
                    node.operands.iter().map(|operand| &known[&operand.node][operand.port]).collect();
                let results = run(node, &operands)?;
                known.insert(index, results);
            }
        }
        Ok(known[&value.node][value.port].clone())
    }

    /// Computes the outputs, with `run` for each node that they need, in order. It does not see the inputs' nodes.
    pub fn interpret<T: Clone>(
        &self,
        inputs: &[T],
        mut run: impl FnMut(&Node, &[&T]) -> Result<SmallVec<[T; 1]>>,
    ) -> Result<Vec<T>> {
        let mut known: Vec<SmallVec<[T; 1]>> = vec![SmallVec::new(); self.nodes.len()];
        for (index, node) in self.live_nodes() {
            known[index] = match node.op {
                Op::Input(input) => [inputs[input].clone()].into(),
                _ => {
                    run(node, &Vec::from_iter(node.operands.iter().map(|operand| &known[operand.node][operand.port])))?
                }
            };
        }
        Ok(self.outputs.iter().map(|output| known[output.node][output.port].clone()).collect())
    }

    /// The graph that computes `outputs` with the nodes `inside`. Its inputs are the values `given`, to which
    /// those that it needs from outside are added.
    pub fn extract(&self, outputs: &[Value], given: &mut Vec<Value>, inside: &dyn Fn(usize) -> bool) -> Self {
        let mut positions: FxHashMap<Value, usize> = given.iter().copied().zip(0..).collect();
        let (mut members, mut waiting) = (BTreeSet::new(), outputs.to_vec());
        while let Some(value) = waiting.pop() {
            if !positions.contains_key(&value) && inside(value.node) && members.insert(value.node) {
                waiting.extend(&self.node(value).operands);
            }
        }
        let (mut part, mut copies) = (Self::default(), FxHashMap::default());
        let mut find = |part: &mut Self, copies: &mut FxHashMap<Value, Value>, value: Value| {
            *copies.entry(value).or_insert_with(|| {
                let position = *positions.entry(value).or_insert(given.len());
                given.extend((position == given.len()).then_some(value));
                part.push(Node::leaf(Op::Input(position), self.ty(value).clone(), self.node(value).origin.clone()))
            })
        };
        for index in members {
            let node = &self.nodes[index];
            let operands = node.operands.iter().map(|&operand| find(&mut part, &mut copies, operand)).collect();
            let copy = part.push(Node { operands, ..node.clone() });
            copies.extend((0..node.types.len()).map(|port| (Value { node: index, port }, Value { port, ..copy })));
        }
        part.outputs = outputs.iter().map(|&output| find(&mut part, &mut copies, output)).collect();
        part
    }

    /// `map` keeps the types.
    pub fn map_ops(&self, map: &dyn Fn(&Op) -> Op) -> Self {
        let nodes = self.nodes.iter().map(|node| Node { op: map(&node.op), ..node.clone() });
        Self { nodes: nodes.collect(), outputs: self.outputs.clone() }
    }

    /// The symbols from `first` on that it mentions.
    pub fn symbols_from(&self, first: usize) -> BTreeSet<usize> {
        let found = RefCell::new(BTreeSet::new());
        let note = |size: &Size| {
            found.borrow_mut().extend(size.symbols().into_iter().filter(|&symbol| symbol >= first));
            size.clone()
        };
        self.map_sizes(&note);
        found.into_inner()
    }

    pub fn map_sizes(&self, map: &dyn Fn(&Size) -> Size) -> Self {
        // A graph has few distinct sizes, and mapping one takes far longer than finding it.
        let mapped = RefCell::new(FxHashMap::<Size, Size>::default());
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
