//! Which cut each node takes along each axis of the mesh, and the moves from one layout to another.
//!
//! Axes that cuts tie together, such as the batch of every activation or the heads of one attention layer, form a *dimension*.
//! Splitting one axis splits its whole dimension, and that is how a layout propagates.

use super::cuts::{Cut, cuts, shape};
use super::trace::Traced;
use crate::distributed::Mesh;
use crate::ir::Value;
use crate::shape::AxisList;
use smallvec::SmallVec;

/// What the ranks along one axis of the mesh have of a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Placement {
    Whole,
    /// All of it, for each to use in its own part of the work. So its gradient is summed.
    Shared,
    Split(usize),
    /// A term each.
    Partial,
}

/// One for each axis of the mesh. Of several that split one axis of a tensor, the earlier is the coarser.
pub(super) type Layout = SmallVec<[Placement; 3]>;

/// A step towards another layout, along an axis of the mesh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Move {
    Sum,
    Gather(usize),
    Take(usize),
    Share,
}

pub(super) type Route = SmallVec<[(usize, Move); 3]>;

pub(super) fn route(from: &Layout, to: &Layout) -> Route {
    let axes = || 0..from.len();
    let stays = |along: usize| (0..=along).all(|other| (from[other] == from[along]) == (to[other] == from[along]));
    let split = |layout: &Layout, along: usize| match layout[along] {
        Placement::Split(axis) if from[along] != to[along] || !stays(along) => Some(axis),
        _ => None,
    };
    let sums = axes().filter(|&along| from[along] == Placement::Partial).map(|along| (along, Move::Sum));
    let gathers = axes().rev().filter_map(|along| Some((along, Move::Gather(split(from, along)?))));
    let takes = axes().filter_map(|along| Some((along, Move::Take(split(to, along)?))));
    let shares = axes().filter(|&along| to[along] == Placement::Shared).map(|along| (along, Move::Share));
    sums.chain(gathers).chain(takes).chain(shares).collect()
}

/// An axis of a node's result that is to be split.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Pin {
    pub node: usize,
    pub axis: usize,
    pub along: usize,
    /// Otherwise only this node is split.
    pub propagates: bool,
}

pub(super) struct Plan {
    pub traced: Traced,
    pub mesh: Mesh,
    pub is_live: Vec<bool>,
    /// For each node, its cuts with their dimensions.
    pub cuts: Vec<Vec<(Cut, usize)>>,
    /// The dimension of each axis of each node's first result.
    pub dimensions: Vec<AxisList>,
    /// For each node and each axis of the mesh, the position of its cut.
    choices: Vec<SmallVec<[Option<usize>; 3]>>,
}

fn root(parents: &mut [usize], mut member: usize) -> usize {
    while parents[member] != member {
        parents[member] = parents[parents[member]];
        member = parents[member];
    }
    member
}

impl Plan {
    /// Nothing is split yet.
    pub fn new(traced: Traced, mesh: &Mesh) -> Self {
        let (graph, mut count) = (&traced.graph, 0);
        let mut numbered = |rank: usize| {
            count += rank;
            AxisList::from_iter(count - rank..count)
        };
        let mut dimensions = Vec::from_iter(graph.nodes.iter().map(|node| numbered(node.types[0].rank())));
        let (is_live, mut parents, mut all) = (graph.needed_for(&graph.outputs), Vec::from_iter(0..count), Vec::new());
        for (index, node) in graph.nodes.iter().enumerate() {
            let is_parameter = traced.parameter(index).is_some();
            // Every rank is given all of an input.
            let is_given = matches!(node.op, crate::ir::Op::Input(_)) && !is_parameter;
            let possible = if is_parameter || is_live[index] && !is_given { cuts(graph, node) } else { Vec::new() };
            let tied = |cut: Cut| {
                let operands = node.operands.iter().zip(&cut.operands);
                let operands = operands.filter_map(|(operand, axis)| dimensions[operand.node].get((*axis)?).copied());
                let members =
                    Vec::from_iter(cut.result.map(|axis| dimensions[index][axis]).into_iter().chain(operands));
                let first = root(&mut parents, *members.first()?);
                for member in members {
                    let other = root(&mut parents, member);
                    parents[other] = first;
                }
                Some((cut, first))
            };
            all.push(Vec::from_iter(possible.into_iter().filter_map(tied)));
        }
        let members = dimensions.iter_mut().flatten().chain(all.iter_mut().flatten().map(|(_, dimension)| dimension));
        members.for_each(|member| *member = root(&mut parents, *member));
        let choices = vec![SmallVec::from_elem(None, mesh.axes().len()); graph.nodes.len()];
        Self { traced, mesh: mesh.clone(), is_live, cuts: all, dimensions, choices }
    }

    /// Along each axis of the mesh, a node takes the cut of its own first pin, or else that of the first pin whose dimension it has.
    /// It passes over those that the ranks do not divide.
    pub fn choose(&mut self, node: usize, pins: &[Pin]) {
        let (cuts, mut taken) = (&self.cuts[node], SmallVec::<[Option<usize>; 3]>::new());
        for (along, &(_, ranks)) in self.mesh.axes().iter().enumerate() {
            let parts = |cut: usize| {
                let earlier = taken.iter().zip(self.mesh.axes()).filter(|(taken, _)| **taken == Some(cut));
                earlier.map(|(_, (_, ranks))| ranks).product::<usize>() * ranks
            };
            let find = |is_wanted: &dyn Fn(&(Cut, usize)) -> bool| {
                (0..cuts.len()).find(|&at| is_wanted(&cuts[at]) && cuts[at].0.len.is_multiple_of(parts(at)))
            };
            let pins = || pins.iter().filter(|pin| pin.along == along && ranks > 1 && !cuts.is_empty());
            let number =
                pins().filter(|pin| pin.node == node).find_map(|pin| find(&|(cut, _)| cut.result == Some(pin.axis)));
            let spread = |pin: &Pin| find(&|(_, dimension)| *dimension == self.dimensions[pin.node][pin.axis]);
            let choice = number.or_else(|| pins().filter(|pin| pin.propagates).find_map(spread));
            taken.push(choice);
        }
        self.choices[node] = taken;
    }

    pub fn choose_all(&mut self, pins: &[Pin]) {
        (0..self.cuts.len()).for_each(|node| self.choose(node, pins));
    }

    /// The axes of the mesh along which a node is cut, each with the cut.
    pub fn taken(&self, node: usize) -> impl Iterator<Item = (usize, &Cut)> {
        self.choices[node].iter().enumerate().filter_map(move |(along, at)| Some((along, &self.cuts[node][(*at)?].0)))
    }

    fn layout(&self, node: usize, place: impl Fn(&Cut) -> Placement) -> Layout {
        self.choices[node].iter().map(|at| at.map_or(Placement::Whole, |at| place(&self.cuts[node][at].0))).collect()
    }

    pub fn of_results(&self, node: usize) -> Layout {
        self.layout(node, |cut| cut.result.map_or(Placement::Partial, Placement::Split))
    }

    pub fn of_operand(&self, node: usize, operand: usize) -> Layout {
        self.layout(node, |cut| cut.operands[operand].map_or(Placement::Shared, Placement::Split))
    }

    /// A result is whole, and the new value of a parameter is laid out as that is.
    pub fn of_output(&self, output: usize) -> Option<Layout> {
        let Some(written) = output.checked_sub(self.traced.result.tensors().count()) else {
            return Some(Layout::from_elem(Placement::Whole, self.mesh.axes().len()));
        };
        Some(self.of_results(self.traced.inputs.len() + self.traced.updated.get(written)?))
    }

    /// What one rank has of a value in a layout.
    pub fn local_shape(&self, value: Value, layout: &Layout) -> AxisList {
        let mut shape = shape(self.traced.graph.ty(value));
        for (placement, (_, ranks)) in layout.iter().zip(self.mesh.axes()) {
            if let Placement::Split(axis) = placement {
                shape[*axis] /= ranks;
            }
        }
        shape
    }
}
