//! Cuts a path's graph where its code reads elements. Each segment gives what later ones take, and paths that part after a cut
//! share the segments before it.

use super::cache::Caches;
use super::execute::run_segment;
use super::trace::{Trace, permuted};
use crate::compiler::{Role, handover};
use crate::error::Result;
use crate::ir::{Graph, Op, Value};
use crate::shape::{AxisList, Size};
use crate::tensor::Tensor;
use crate::tensor::trace::event::Event;
use crate::tensor::trace::{self, Cut, Kind, Note, Path, Recorded, has_effects};
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use std::any::Any;
use std::sync::Arc;

/// What it takes to cut a graph.
pub(super) struct Plan<'a> {
    /// As it was recorded.
    pub graph: &'a Graph,
    pub events: &'a [(usize, Arc<Event>)],
    pub checked: &'a [Value],
    /// For every symbol.
    pub examples: &'a [i64],
    /// The order in memory of the values that are not row-major.
    pub orders: FxHashMap<Value, AxisList>,
    /// What all segments have in common.
    pub blank: Trace,
    pub sizes: &'a [i64],
}

pub(super) struct Segment {
    /// Its nodes, but for those that cost nothing, which every segment computes for itself.
    members: Vec<usize>,
    has_effects: bool,
    /// All that it could give, and the graph with those outputs.
    values: Vec<Value>,
    all: Trace,
    /// For those that it gives with permuted axes, the order that puts them back.
    inverses: FxHashMap<Value, AxisList>,
    /// What some path needs of it, and the graphs for that.
    program: Mutex<(Arc<[Value]>, Option<Caches>)>,
}

impl Segment {
    pub fn all_of(path: &Path) -> impl Iterator<Item = &Self> {
        path.notes.iter().filter_map(Self::of)
    }

    fn of(note: &Note) -> Option<&Self> {
        if let Kind::Cut(Cut::Compiled(segment)) = &note.kind { (&**segment as &dyn Any).downcast_ref() } else { None }
    }

    pub fn with_caches<R>(&self, work: impl FnOnce(&mut Caches) -> R) -> Option<R> {
        self.program.lock().1.as_mut().map(work)
    }

    /// Makes it give those of these values that it has, too.
    fn give(&self, wanted: &FxHashSet<Value>, plan: &Plan) {
        let (outputs, caches) = &mut *self.program.lock();
        let given = FxHashSet::from_iter(outputs.iter());
        let both = self
            .values
            .iter()
            .zip(&self.all.forward.outputs)
            .filter(|(value, _)| wanted.contains(value) || given.contains(value));
        let (values, inner): (Vec<_>, Vec<_>) = both.map(|(value, inner)| (*value, *inner)).unzip();
        if values.len() > outputs.len() {
            let mut trace = Trace { results: inner.len(), ..self.all.clone() };
            trace.forward.outputs = inner;
            (*outputs, *caches) = (values.into(), Some(Caches::new(trace.with_reads(), plan.sizes)));
        }
    }
}

impl trace::Segment for Segment {
    fn run(&self, recorded: &mut Recorded) -> Result<()> {
        let sizes = &recorded.found[..recorded.sizes];
        let (outputs, bound) = match &mut *self.program.lock() {
            (outputs, Some(caches)) => (outputs.clone(), caches.serve(sizes)?),
            _ => return Ok(()),
        };
        match run_segment(&bound, recorded) {
            Ok(arrays) => {
                for (&value, array) in outputs.iter().zip(arrays) {
                    let restored = self.inverses.get(&value).map(|order| permuted(&array, order).into());
                    recorded.provide(value, restored.unwrap_or_else(|| Tensor::stored(array)));
                }
            }
            Err(error) if self.has_effects => {
                outputs.iter().for_each(|&value| recorded.provide(value, Tensor::failed(error.clone())))
            }
            // One by one, only the values that depend on the fault fail.
            Err(_) => {}
        }
        Ok(())
    }
}

/// Gives each new cut among the notes its segment, and returns what is left of the `whole` call after the last.
pub(super) fn cut(plan: &Plan, notes: &mut [Note], whole: &Trace) -> Trace {
    let (graph, mut wanted) = (plan.graph, FxHashSet::default());
    let cuts = Vec::from_iter((0..notes.len()).filter(|&node| matches!(notes[node].kind, Kind::Cut(_))));
    let read = |&cut: &usize| graph.nodes[cut].operands[0];
    let mut is_done = vec![false; graph.nodes.len()];
    for (number, &cut) in cuts.iter().enumerate() {
        if let Kind::Cut(Cut::New(replacements)) = &notes[cut].kind {
            let later =
                Vec::from_iter(whole.forward.outputs.iter().copied().chain(cuts[number + 1..].iter().map(read)));
            notes[cut].kind = Kind::Cut(Cut::Compiled(Arc::new(segment(plan, cut, replacements, &is_done, &later))));
        }
        let segment = Segment::of(&notes[cut]).expect("it has just been made");
        segment.members.iter().for_each(|&node| is_done[node] = true);
        let of_effects = segment.values.iter().filter(|value| has_effects(&graph.node(**value).op));
        wanted.extend(of_effects.chain(&segment.all.kept).copied().chain([read(&cut)]));
    }
    let last = extract(plan, &whole.forward, &whole.forward.outputs, &is_done, whole.clone_without_graph());
    wanted.extend(&last.kept);
    notes.iter().filter_map(Segment::of).for_each(|segment| segment.give(&wanted, plan));
    last
}

fn is_input(graph: &Graph, node: usize) -> bool {
    matches!(graph.nodes[node].op, Op::Input(_))
}

/// `trace` with the graph for these outputs. It takes the values of the nodes that are done after its own inputs.
fn extract(plan: &Plan, graph: &Graph, outputs: &[Value], is_done: &[bool], mut trace: Trace) -> Trace {
    let mut given = vec![Value::first(usize::MAX); trace.roles.len()];
    for (index, node) in graph.nodes.iter().enumerate() {
        if let Op::Input(input) = node.op
            && let Some(place) = given.get_mut(input)
        {
            *place = Value::first(index);
        }
    }
    trace.forward = graph.extract(outputs, &mut given, &|node| !is_done[node] && !is_input(graph, node));
    trace.kept = given.split_off(trace.roles.len());
    trace.orders = trace.kept.iter().map(|value| plan.orders.get(value).cloned()).collect();
    trace.forward = handover::with_permuted_inputs(&trace.forward, trace.roles.len(), &trace.orders);
    trace.roles.extend(trace.kept.iter().map(|_| Role::Argument));
    trace
}

/// For each node, whether it has yet to be computed for these values.
fn pending(graph: &Graph, values: impl IntoIterator<Item = Value>, is_done: &[bool]) -> Vec<bool> {
    let mut is_pending = vec![false; graph.nodes.len()];
    values.into_iter().for_each(|value| is_pending[value.node] = true);
    for (index, node) in graph.nodes.iter().enumerate().rev() {
        is_pending[index] &= !is_done[index];
        if is_pending[index] {
            node.operands.iter().for_each(|operand| is_pending[operand.node] = true);
        }
    }
    is_pending
}

/// The segment computes what the cut reads and the effects before it. It may also compute all that is needed `later` and
/// precedes the cut or the end of one of the last events, if then fewer bytes have to be handed on.
fn segment(plan: &Plan, cut: usize, replacements: &[Option<Size>], is_done: &[bool], later: &[Value]) -> Segment {
    let (graph, read) = (plan.graph, plan.graph.nodes[cut].operands[0]);
    let effects = plan
        .checked
        .iter()
        .filter(|value| value.node < cut && !is_done[value.node] && has_effects(&graph.node(**value).op));
    let (is_due, is_needed) =
        (pending(graph, effects.copied().chain([read]), is_done), pending(graph, later.iter().copied(), is_done));
    let has_effects = (0..cut).any(|node| is_due[node] && has_effects(&graph.nodes[node].op));
    let members = |end: usize| {
        let is_member = |&node: &usize| (is_due[node] || node < end && is_needed[node]) && !graph.nodes[node].is_free();
        Vec::from_iter((0..cut).filter(is_member))
    };
    let handed_on = |members: &Vec<usize>| {
        let mut is_done = is_done.to_vec();
        members.iter().for_each(|&node| is_done[node] = true);
        let is_pending = pending(graph, later.iter().copied(), &is_done);
        let operands = graph
            .nodes
            .iter()
            .zip(is_pending)
            .filter(|(_, is_pending)| *is_pending)
            .flat_map(|(node, _)| &node.operands);
        let taken =
            FxHashSet::from_iter(operands.chain(later).filter(|value| members.binary_search(&value.node).is_ok()));
        let bytes = |value: &Value| {
            graph.ty(*value).len().evaluate(plan.examples).unwrap_or(0) as f64 * graph.ty(*value).dtype.size() as f64
        };
        taken.into_iter().map(bytes).sum::<f64>() as u64
    };
    let ends = plan.events.iter().rev().map(|(_, event)| event.end).filter(|&end| end <= cut).take(2).chain([cut]);
    let members =
        [0].into_iter().chain(ends.filter(|_| !has_effects)).map(members).min_by_key(handed_on).unwrap_or_default();

    let ports = |&node: &usize| (0..graph.nodes[node].types.len()).map(move |port| Value { node, port });
    let mut values = Vec::from_iter(members.iter().flat_map(ports));
    values.extend((!is_done[read.node] && !values.contains(&read)).then_some(read));
    let inputs = (0..cut).filter(|&node| is_input(graph, node)).count();
    let mut all = extract(
        plan,
        graph,
        &values,
        is_done,
        Trace { roles: plan.blank.roles[..inputs].into(), ..plan.blank.clone() },
    );
    let mut inverses = FxHashMap::default();
    for (output, value) in values.iter().enumerate() {
        if let Some(order) = plan.orders.get(value) {
            let operand = all.forward.outputs[output];
            all.forward.outputs[output] = handover::permute(&mut all.forward, operand, order);
            inverses.insert(*value, handover::inverse(order));
        }
    }
    // What has been learnt of sizes after the cut need not hold on another path.
    all.forward = all.forward.map_sizes(&|size| size.substitute(&|symbol| replacements.get(symbol)?.clone()));
    Segment { members, has_effects, values, all, inverses, program: Mutex::new((Arc::new([]), None)) }
}
