//! Fusion: gathers pointwise operations, row-wise ones and row reductions of one shape into regions.
//!
//! A group stays open until something outside it reads one of its values, and only open groups grow or merge. So no
//! path can leave a group and come back, and one pass over the graph is enough.

use crate::dtype::DType;
use crate::ir::{Action, Binary, Graph, Instruction, Node, Op, Region, Value, Values};
use crate::shape::{Size, Sizes};
use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};
use std::sync::Arc;

/// Keeps a region's registers within the first-level cache.
const MAX_MEMBERS: usize = 48;
/// A longer row is reduced by a kernel of its own, which can share it among threads.
const MAX_ROW: i64 = 1 << 14;

struct Group {
    shape: Sizes,
    /// Nodes of the old graph. Empty once the group has been closed or merged into another.
    members: Vec<usize>,
}

struct Fuser<'a> {
    old: &'a Graph,
    max_buffers: Option<usize>,
    uses: Vec<SmallVec<[usize; 2]>>,
    new: Graph,
    values: FxHashMap<Value, Value>,
    groups: Vec<Group>,
    /// For each old node, the open group that holds it.
    group_of: Vec<Option<usize>>,
}

pub(super) fn fuse(old: &Graph, max_buffers: Option<usize>) -> Graph {
    let (new, values, group_of) = (Graph::default(), FxHashMap::default(), vec![None; old.nodes.len()]);
    let mut fuser = Fuser { old, max_buffers, uses: old.use_counts(), new, values, groups: Vec::new(), group_of };
    (0..old.nodes.len()).for_each(|index| fuser.place(index));
    (0..fuser.groups.len()).for_each(|group| fuser.close(group));
    Graph { outputs: old.outputs.iter().map(|output| fuser.values[output]).collect(), ..fuser.new }
}

fn is_row_of(shape: &[Size], full: &[Size]) -> bool {
    matches!((shape.split_last(), full.split_last()), (Some((last, outer)), Some((_, rows))) if *last == Size::ONE && outer == rows)
}

impl Fuser<'_> {
    fn place(&mut self, index: usize) {
        let node = &self.old.nodes[index];
        let shape = self.region_shape(node);
        let mut group = Group { shape: shape.clone().unwrap_or_default(), members: vec![index] };
        let mut merged = SmallVec::<[usize; 3]>::new();
        let mut size = 1;
        for operand in &node.operands {
            let Some(source) = self.group_of[operand.node].filter(|source| !merged.contains(source)) else { continue };
            let Group { shape: sizes, members } = &self.groups[source];
            let grown = || merged.iter().flat_map(|&other| &self.groups[other].members).chain(members).chain([&index]);
            let has_room = || self.max_buffers.is_none_or(|most| self.buffers(grown().copied().collect()) <= most);
            if shape.as_ref() == Some(sizes) && size + members.len() <= MAX_MEMBERS && has_room() {
                size += members.len();
                merged.push(source);
            } else {
                self.close(source);
            }
        }
        // A broadcast with nothing to join is better left a view.
        if shape.is_none() || (merged.is_empty() && node.op.is_view()) {
            let operands = node.operands.iter().map(|operand| self.values[operand]).collect();
            let new = self.new.push(Node { operands, ..node.clone() }).node;
            self.values
                .extend((0..node.types.len()).map(|port| (Value { node: index, port }, Value { node: new, port })));
            return;
        }
        merged.iter().for_each(|&source| group.members.append(&mut self.groups[source].members));
        if merged.is_empty() {
            group.shape = self.old.ty(node.operands[0]).shape.clone();
        }
        group.members.iter().for_each(|&member| self.group_of[member] = Some(self.groups.len()));
        self.groups.push(group);
    }

    /// The shape of the region that the node could be part of.
    fn region_shape(&self, node: &Node) -> Option<Sizes> {
        let operand = &self.old.ty(*node.operands.first()?).shape;
        let result = &node.types[0].shape;
        let open = node.operands.iter().filter_map(|operand| self.group_of[operand.node]);
        let around_rows = open.map(|group| &self.groups[group].shape).find(|full| is_row_of(operand, full));
        match &node.op {
            op if op.is_pointwise() => Some(around_rows.unwrap_or(operand).clone()),
            op if op.is_rowwise() => Some(operand.clone()),
            Op::Reduce(_, axes, _) if axes[..] == [operand.len().wrapping_sub(1)] => {
                let short = operand[axes[0]].constant().map_or(operand.len() > 1, |len| len <= MAX_ROW);
                short.then(|| operand.clone())
            }
            Op::Broadcast(_) => around_rows.filter(|&full| full == result).cloned(),
            _ => None,
        }
    }

    /// How often the members read each value, and those of their own values that something else reads too.
    fn traffic(&self, members: &[usize]) -> (FxHashMap<Value, usize>, Vec<Value>) {
        let mut inner_uses = FxHashMap::<Value, usize>::default();
        for &operand in members.iter().flat_map(|&member| &self.old.nodes[member].operands) {
            *inner_uses.entry(operand).or_default() += 1;
        }
        let leaves = |value: &Value| self.uses[value.node][value.port] > inner_uses.get(value).copied().unwrap_or(0);
        let results = |&node: &usize| (0..self.old.nodes[node].types.len()).map(move |port| Value { node, port });
        let leaving: Vec<_> = members.iter().flat_map(results).filter(leaves).collect();
        (inner_uses, leaving)
    }

    /// The operands and results that a region of these members would have.
    fn buffers(&self, members: Vec<usize>) -> usize {
        let (read, leaving) = self.traffic(&members);
        read.keys().filter(|value| !members.contains(&value.node)).count() + leaving.len()
    }

    /// Adds the group's region to the new graph.
    fn close(&mut self, group: usize) {
        let mut members = std::mem::take(&mut self.groups[group].members);
        members.sort_unstable();
        let Some(&first) = members.first() else { return };
        let (_, leaving) = self.traffic(&members);

        let mut writer =
            Writer { fuser: self, group, region: Region::default(), loaded: Values::new(), at: FxHashMap::default() };
        writer.write(&members);
        let Writer { mut region, loaded, at, .. } = writer;
        region.results = leaving.iter().map(|value| at[value]).collect();

        let nodes = || members.iter().map(|&member| &self.old.nodes[member]);
        let fallible =
            nodes().find(|node| matches!(node.op, Op::Binary(binary) if binary.can_fail(node.types[0].dtype)));
        let node = self.new.push(Node {
            op: Op::Region(Arc::new(region)),
            operands: loaded.iter().map(|operand| self.values[operand]).collect(),
            types: leaving.iter().map(|&value| self.old.ty(value).clone()).collect(),
            origin: fallible.unwrap_or(&self.old.nodes[first]).origin.clone(),
        });
        self.values.extend(leaving.into_iter().enumerate().map(|(port, value)| (value, Value { port, ..node })));
        members.iter().for_each(|&member| self.group_of[member] = None);
    }
}

/// Turns one group's nodes into instructions.
struct Writer<'a> {
    fuser: &'a Fuser<'a>,
    group: usize,
    region: Region,
    loaded: Values,
    /// The instruction that gives each old value.
    at: FxHashMap<Value, usize>,
}

impl Writer<'_> {
    fn write(&mut self, members: &[usize]) {
        let old = self.fuser.old;
        let absorbed: Vec<_> = members.iter().filter_map(|&member| self.product_in(&old.nodes[member])).collect();
        for &member in members.iter().filter(|&&member| !absorbed.contains(&Value::first(member))) {
            let node = &old.nodes[member];
            let (action, operands) = match (self.product_in(node), &node.op) {
                (Some(product), _) => {
                    let addend = node.operands.iter().filter(|&&operand| operand != product);
                    (Action::MultiplyAdd, old.node(product).operands.iter().chain(addend).copied().collect())
                }
                (None, Op::Broadcast(_)) => (Action::Expand, node.operands.clone()),
                (None, op) => (Action::Apply(op.clone()), node.operands.clone()),
            };
            let per_row = self.is_per_row(node);
            // The deviations are the one operand that is per row for an instruction that is not.
            let row_operand =
                |position: usize| per_row && node.op.is_pointwise() || position == 2 && node.op.is_rowwise();
            let operands =
                operands.iter().enumerate().map(|(position, &operand)| self.read(operand, row_operand(position)));
            let operands = operands.collect();
            self.push(Value::first(member), action, operands, per_row);
            if node.types.len() == 2 {
                self.push(Value { node: member, port: 1 }, Action::Second, smallvec![], true);
            }
        }
    }

    /// Whether a member's first result has one element for each row. A pointwise member's first operand has the
    /// very shape of the region or of its rows; the others may only be equal to it by a guard.
    fn is_per_row(&self, node: &Node) -> bool {
        let full = &self.fuser.groups[self.group].shape;
        let shape = &self.fuser.old.ty(node.operands[0]).shape;
        matches!(node.op, Op::Reduce(..)) || node.op.is_pointwise() && shape != full
    }

    /// The product that an `f32` sum can compute itself, because nothing else reads it.
    fn product_in(&self, node: &Node) -> Option<Value> {
        let is_product = |value: &Value| {
            self.fuser.group_of[value.node] == Some(self.group)
                && self.fuser.old.node(*value).op == Op::Binary(Binary::Mul)
                && self.fuser.uses[value.node][0] == 1
        };
        let is_sum = node.op == Op::Binary(Binary::Add) && node.types[0].dtype == DType::F32;
        node.operands.iter().copied().filter(|_| is_sum).find(is_product)
    }

    fn read(&mut self, value: Value, per_row: bool) -> usize {
        if let Some(&position) = self.at.get(&value) {
            return position;
        }
        self.loaded.push(value);
        self.push(value, Action::Load(self.loaded.len() - 1), smallvec![], per_row)
    }

    fn push(&mut self, value: Value, action: Action, operands: SmallVec<[usize; 3]>, per_row: bool) -> usize {
        let (position, dtype) = (self.region.instructions.len(), self.fuser.old.ty(value).dtype);
        self.region.instructions.push(Instruction { action, operands, dtype, per_row });
        self.at.insert(value, position);
        position
    }
}
