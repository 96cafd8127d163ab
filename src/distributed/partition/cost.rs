//! What a training step under a plan costs each rank, by a model.

use super::plan::{Move, Plan, Route, route};
use crate::ir::{Op, Value};
use crate::shape::AxisList;
use std::fmt;

/// An element of a pointwise operation waits for memory, and takes as long as so many operations of a product.
const FLOPS_PER_ELEMENT: f64 = 32.0;
/// The backward pass has twice the work of the forward one.
const PASSES: f64 = 3.0;
/// A trained element has a gradient and Adam's two moments, and in half precision a copy, all `f32`.
const STATE_BYTES: [usize; 2] = [12, 16];

/// The devices that a [`Strategy`](super::Strategy) is judged for.
#[derive(Clone, Debug)]
#[must_use]
pub struct Cluster {
    flops: f64,
    pub(super) memory: f64,
    bandwidth: f64,
    latency: f64,
    pub(super) links: Vec<(String, f64)>,
    pub(super) reserved: Vec<String>,
}

impl Cluster {
    /// Each device reaches so many floating-point operations a second, has so many bytes of memory, and sends so many a second.
    pub fn new(flops: f64, memory: f64, bandwidth: f64) -> Self {
        Self { flops, memory, bandwidth, latency: 5e-6, links: Vec::new(), reserved: Vec::new() }
    }

    /// Another bandwidth along one axis of the mesh, such as the one within a machine.
    pub fn link(mut self, axis: &str, bandwidth: f64) -> Self {
        self.links.insert(0, (axis.into(), bandwidth));
        self
    }

    /// The seconds that each hop of a collective takes however little it sends: 5 µs by default.
    pub fn latency(self, latency: f64) -> Self {
        Self { latency, ..self }
    }

    /// Keeps the search off an axis of the mesh, which a pipeline or `DataParallel` uses.
    pub fn reserve(mut self, axis: &str) -> Self {
        self.reserved.push(axis.into());
        self
    }

    pub(super) fn is_valid(&self) -> bool {
        let rates = [self.flops, self.memory, self.bandwidth].into_iter().chain(self.links.iter().map(|link| link.1));
        rates.into_iter().all(|rate| rate > 0.0) && (0.0..f64::INFINITY).contains(&self.latency)
    }
}

/// What one training step costs each rank. It is computed, not measured, and nothing in it overlaps.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Estimate {
    /// The seconds of its arithmetic.
    pub compute: f64,
    /// The seconds of its collectives, as rings.
    pub communication: f64,
    /// The bytes that those send.
    pub traffic: f64,
    /// The bytes of its parameters, with their gradients and Adam's moments.
    pub parameters: f64,
    /// The bytes that the forward pass keeps for the backward one.
    pub activations: f64,
}

impl Estimate {
    /// Those of a step.
    pub fn seconds(&self) -> f64 {
        self.compute + self.communication
    }

    /// The bytes that a rank needs.
    pub fn memory(&self) -> f64 {
        self.parameters + self.activations
    }

    pub(super) fn add(&mut self, other: &Self, factor: f64) {
        self.compute += factor * other.compute;
        self.communication += factor * other.communication;
        self.traffic += factor * other.traffic;
        self.parameters += factor * other.parameters;
        self.activations += factor * other.activations;
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [compute, communication] = [self.compute, self.communication].map(|seconds| seconds * 1e3);
        let [traffic, parameters, activations] =
            [self.traffic, self.parameters, self.activations].map(|bytes| bytes / 1e9);
        write!(
            f,
            "{compute:.1} ms of arithmetic and {communication:.1} ms to send {traffic:.2} GB; {parameters:.2} GB for parameters and \
             {activations:.2} GB for activations"
        )
    }
}

pub(super) struct CostModel<'a> {
    cluster: &'a Cluster,
    /// For each axis of the mesh.
    bandwidths: Vec<f64>,
    /// For each node, the nodes that read it and the position of the operand, or the position of the output that it is.
    readers: Vec<Vec<(Option<usize>, usize)>>,
    has_gradient: Vec<bool>,
}

fn elements(shape: &AxisList) -> f64 {
    shape.iter().map(|&size| size as f64).product()
}

impl<'a> CostModel<'a> {
    pub fn new(plan: &Plan, cluster: &'a Cluster) -> Self {
        let (graph, mut has_gradient) = (&plan.traced.graph, Vec::<bool>::new());
        let mut readers = vec![Vec::new(); graph.nodes.len()];
        for (index, node) in graph.nodes.iter().enumerate() {
            let is_trained = plan.traced.parameter(index).is_some_and(|at| plan.traced.parameters[at].requires_grad());
            let passes = node.op != Op::StopGradient && node.operands.iter().any(|operand| has_gradient[operand.node]);
            has_gradient.push(is_trained || passes && node.types[0].dtype.is_float());
            for (position, operand) in node.operands.iter().enumerate().filter(|_| plan.is_live[index]) {
                readers[operand.node].push((Some(index), position));
            }
        }
        graph.outputs.iter().enumerate().for_each(|(position, output)| readers[output.node].push((None, position)));
        let link = |(axis, _): &(String, usize)| cluster.links.iter().find(|link| link.0 == *axis).map(|link| link.1);
        let bandwidths = plan.mesh.axes().iter().map(|axis| link(axis).unwrap_or(cluster.bandwidth)).collect();
        Self { cluster, bandwidths, readers, has_gradient }
    }

    pub fn total(&self, plan: &Plan) -> Estimate {
        let mut total = Estimate::default();
        (0..self.readers.len()).for_each(|node| total.add(&self.of_node(plan, node), 1.0));
        total
    }

    /// That of computing a node, and of bringing its first result to those that read it.
    pub fn of_node(&self, plan: &Plan, index: usize) -> Estimate {
        let (node, layout, mut cost) = (&plan.traced.graph.nodes[index], plan.of_results(index), Estimate::default());
        let (result, size) = (plan.local_shape(Value::first(index), &layout), node.types[0].dtype.size());
        let (bytes, has_gradient) = (elements(&result) * size as f64, self.has_gradient[index]);
        if plan.traced.parameter(index).is_some() {
            let state = if has_gradient { STATE_BYTES[usize::from(node.types[0].dtype.is_half())] } else { 0 };
            cost.parameters = elements(&result) * (size + state) as f64;
        } else if plan.is_live[index] && !node.is_free() {
            let operand =
                |(position, &value): (usize, &Value)| plan.local_shape(value, &plan.of_operand(index, position));
            let operands = Vec::from_iter(node.operands.iter().enumerate().map(operand));
            let mut flops = FLOPS_PER_ELEMENT * elements(&result);
            if let Op::Heavy(heavy) = &node.op {
                flops += heavy.signature.flops(&operands, std::slice::from_ref(&result)) as f64;
                // Pointwise operations are fused, so about what passes between heavy ones is kept.
                cost.activations = if has_gradient { bytes + elements(&operands[0]) * size as f64 } else { 0.0 };
            }
            cost.compute = flops * if has_gradient { PASSES } else { 1.0 } / self.cluster.flops;
        }
        let mut done = Vec::<Route>::new();
        for &(reader, position) in &self.readers[index] {
            let wanted =
                reader.map_or_else(|| plan.of_output(position), |reader| Some(plan.of_operand(reader, position)));
            let (route, mut bytes) = (wanted.map(|wanted| route(&layout, &wanted)).unwrap_or_default(), bytes);
            for (position, &(along, step)) in route.iter().enumerate() {
                let (ranks, before) = (plan.mesh.axes()[along].1 as f64, bytes);
                // A sum goes around the ring twice. Taking and sharing send only gradients.
                let (after, rounds) = match step {
                    Move::Sum => (before, 2.0),
                    Move::Gather(_) => (before * ranks, 1.0),
                    Move::Take(_) => (before / ranks, f64::from(has_gradient)),
                    Move::Share => (before, 2.0 * f64::from(has_gradient)),
                };
                bytes = after;
                if !done.iter().any(|earlier| earlier.starts_with(&route[..=position])) {
                    let sent = rounds * before.max(after) * (ranks - 1.0) / ranks;
                    cost.communication += sent / self.bandwidths[along] + rounds * (ranks - 1.0) * self.cluster.latency;
                    cost.traffic += sent;
                    cost.activations += if after > before && has_gradient { after } else { 0.0 };
                }
            }
            done.push(route);
        }
        cost
    }
}
