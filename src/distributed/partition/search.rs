//! Looks for the pins under which a step is fastest, and fits the memory.
//!
//! It starts with the batch split along each set of the mesh's axes in turn, so plain data parallelism is among its results. From
//! there it adds and removes one dimension at a time for as long as that helps.

use super::cost::{Cluster, CostModel, Estimate};
use super::plan::{Pin, Plan};
use rustc_hash::{FxHashMap, FxHashSet};

/// A step that needs twice the memory counts as so many times as long as it would take on one rank.
const OVERFLOW_PENALTY: f64 = 1e4;
const MAX_ROUNDS: usize = 8;

struct Search<'a> {
    plan: &'a mut Plan,
    model: CostModel<'a>,
    memory: f64,
    /// The seconds of a step on one rank.
    scale: f64,
    /// The nodes that have a cut in each dimension.
    members: FxHashMap<usize, Vec<usize>>,
    pins: Vec<Pin>,
    costs: Vec<Estimate>,
    total: Estimate,
}

/// `fixed` are pins that follow those of the inputs in any case. It does not give them back.
pub(super) fn search(plan: &mut Plan, cluster: &Cluster, fixed: &[Pin]) -> Vec<Pin> {
    let is_free =
        |along: &usize| plan.mesh.axes()[*along].1 > 1 && !cluster.reserved.contains(&plan.mesh.axes()[*along].0);
    let (axes, mut members) =
        (Vec::from_iter((0..plan.mesh.axes().len()).filter(is_free)), FxHashMap::<_, Vec<_>>::default());
    for (node, cuts) in plan.cuts.iter().enumerate() {
        cuts.iter().for_each(|(_, dimension)| members.entry(*dimension).or_default().push(node));
    }
    // Each dimension is named by the first input or parameter that has it.
    let (mut seen, mut named, mut batches, mut stored) = (FxHashSet::default(), Vec::new(), Vec::new(), Vec::new());
    for node in plan.traced.named() {
        for (axis, dimension) in plan.dimensions[node].iter().enumerate() {
            let (is_input, is_new) =
                (node < plan.traced.inputs.len(), members.contains_key(dimension) && seen.insert(*dimension));
            let pins = axes.iter().map(|&along| Pin { node, axis, along, propagates: true });
            stored.extend(pins.clone().filter(|_| !is_input).map(|pin| Pin { propagates: false, ..pin }));
            if is_new {
                if is_input && axis == 0 { &mut batches } else { &mut named }.extend(pins);
            }
        }
    }
    plan.choose_all(&[]);
    let (model, memory) = (CostModel::new(plan, cluster), cluster.memory);
    let (scale, pins, costs, total) = (model.total(plan).seconds(), Vec::new(), Vec::new(), Estimate::default());
    let (mut search, mut best) =
        (Search { plan, model, memory, scale, members, pins, costs, total }, (f64::INFINITY, Vec::new()));
    for set in (0..1usize << axes.len()).rev() {
        let is_in_set =
            |pin: &&Pin| axes.iter().position(|&along| along == pin.along).is_some_and(|bit| set >> bit & 1 == 1);
        for prefers_local in [true, false] {
            search.restart(batches.iter().filter(is_in_set).chain(fixed).copied().collect());
            search.descend(&named, prefers_local);
            // Storing a weight in parts costs time, and only saves memory.
            if search.total.memory() > memory {
                search.descend(&stored, false);
            }
            if search.objective() < best.0 {
                best = (search.objective(), search.pins.clone());
            }
        }
    }
    best.1.into_iter().filter(|pin| !fixed.contains(pin)).collect()
}

impl Search<'_> {
    fn objective(&self) -> f64 {
        self.total.seconds() + OVERFLOW_PENALTY * self.scale * (self.total.memory() / self.memory - 1.0).max(0.0)
    }

    fn restart(&mut self, pins: Vec<Pin>) {
        self.plan.choose_all(&pins);
        self.costs = (0..self.plan.cuts.len()).map(|node| self.model.of_node(self.plan, node)).collect();
        (self.total, self.pins) = (self.model.total(self.plan), pins);
    }

    fn nodes(&self, pin: &Pin) -> Vec<usize> {
        if pin.propagates { self.members[&self.plan.dimensions[pin.node][pin.axis]].clone() } else { vec![pin.node] }
    }

    /// Adds a pin at a position or the end, or removes it and gives its position. Only the nodes around its own are judged again.
    fn toggle(&mut self, pin: &Pin, position: Option<usize>) -> Option<usize> {
        let found = self.pins.iter().position(|other| other == pin);
        match found {
            Some(at) => _ = self.pins.remove(at),
            None => self.pins.insert(position.unwrap_or(self.pins.len()), *pin),
        }
        let mut touched = self.nodes(pin);
        touched.iter().for_each(|&node| self.plan.choose(node, &self.pins));
        for at in 0..touched.len() {
            touched.extend(self.plan.traced.graph.nodes[touched[at]].operands.iter().map(|operand| operand.node));
        }
        touched.sort_unstable();
        touched.dedup();
        for node in touched {
            let old = std::mem::replace(&mut self.costs[node], self.model.of_node(self.plan, node));
            self.total.add(&old, -1.0);
            self.total.add(&self.costs[node], 1.0);
        }
        found
    }

    /// Gives what toggling a pin gains, and leaves it so only if it `keeps` and gains.
    fn attempt(&mut self, pin: &Pin, keeps: bool) -> f64 {
        let (before, total) = (self.objective(), self.total);
        let position = self.toggle(pin, None);
        let gain = before - self.objective() - 1e-9 * before;
        if !keeps || gain <= 0.0 {
            self.toggle(pin, position);
            self.total = total;
        }
        gain
    }

    /// A dimension that runs through the whole model gains much at once, and can stand in the way of better ones in each layer. If
    /// it `prefers_local`, gains count by the node.
    fn descend(&mut self, candidates: &[Pin], prefers_local: bool) {
        for _ in 0..MAX_ROUNDS {
            let mut gains = Vec::new();
            for pin in candidates {
                let nodes = if prefers_local { self.nodes(pin).len() } else { 1 };
                gains.extend(Some((self.attempt(pin, false) / nodes as f64, pin)).filter(|(gain, _)| *gain > 0.0));
            }
            if gains.is_empty() {
                return;
            }
            gains.sort_by(|a, b| b.0.total_cmp(&a.0));
            gains.into_iter().for_each(|(_, pin)| _ = self.attempt(pin, true));
        }
    }
}
