//! One way that a function's code has gone, as later calls compare themselves with it.

use super::Recorded;
use super::event::Event;
use crate::backend::Device;
use crate::backend::observer::Observer;
use crate::error::{Line, Result};
use crate::ir::{Graph, Op, Trips, Unique};
use crate::shape::Size;
use crate::shape::guards::{Facts, Guard, TraceId};
use crate::tensor::tape::CustomRule;
use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The paths of the calls that have one key. A change makes another list.
#[derive(Default)]
pub(crate) struct Paths {
    pub list: Vec<Arc<Path>>,
    /// The position of the one that the latest call took.
    pub latest: AtomicUsize,
    /// The branches and loops that could not be recorded, and so run step by step, each with the reason.
    pub unrolled: Vec<(Line, &'static str)>,
}

pub(crate) struct Path {
    pub graph: Graph,
    /// One for each node.
    pub notes: Vec<Note>,
    /// Each after the number of nodes before it, in that order.
    pub events: Vec<(usize, Arc<Event>)>,
    /// What the function's signature says.
    pub declared: Option<Facts>,
    pub guards: Vec<Guard>,
    /// Those on late symbols, which are checked as each is bound.
    pub late_guards: Vec<Guard>,
    /// The value of each symbol, and a hash of the plain data among the arguments, in the call that was recorded.
    pub examples: Vec<i64>,
    pub plain_data: u64,
    /// What `jit` has made of it.
    pub compiled: Box<dyn Any + Send + Sync>,
}

#[derive(Clone)]
pub(crate) struct Note {
    /// The trace that first recorded the node, unless it is an input of the key. Paths that agree in this at one node
    /// have the same nodes up to it.
    pub trace: Option<TraceId>,
    pub kind: Kind,
    /// What has been assumed of sizes since the node before.
    pub facts: Option<Facts>,
}

#[derive(Clone)]
pub(crate) enum Kind {
    Operation,
    Input(InputKind, Device),
    /// Whether the start and the length of a slice are late symbols, which the host binds.
    Slice([bool; 2]),
    /// The host needs the elements of the operand, so a segment ends.
    Cut(Cut),
}

/// Where an input comes from.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum InputKind {
    Key,
    /// The value of a parameter that is not in the key.
    Parameter,
    /// Any other tensor that is not.
    Tensor,
    /// A number of the host's that has been seen to change, or data for `from_vec` that has.
    Number,
    Data,
    Random,
}

#[derive(Clone)]
pub(crate) enum Cut {
    /// With what had replaced each symbol by then.
    New(Vec<Option<Size>>),
    Compiled(Arc<dyn Segment>),
}

/// The compiled nodes that run at a cut.
pub(crate) trait Segment: Any + Send + Sync {
    /// Makes the values known that the cut and later nodes read, or leaves them to be computed one by one.
    fn run(&self, recorded: &mut Recorded) -> Result<()>;
}

impl Path {
    /// `found` has the value of every symbol so far, starting with the key's sizes.
    #[inline(never)]
    pub fn admits(&self, found: &[i64]) -> bool {
        self.guards.iter().all(|guard| guard.holds(found)) && self.late_guards.iter().all(|guard| guard.may_hold(found))
    }
}

impl Paths {
    /// The position of the likeliest path for a call with these sizes and this plain data.
    #[inline]
    pub fn admitting(&self, sizes: &[i64], plain_data: u64) -> Option<usize> {
        let order = || [self.latest.load(Relaxed)].into_iter().chain(0..self.list.len());
        let admits = |&position: &usize| self.list.get(position).is_some_and(|path| path.admits(sizes));
        let is_alike = |&position: &usize| self.list.get(position).is_some_and(|path| path.plain_data == plain_data);
        order().filter(is_alike).find(admits).or_else(|| order().find(admits))
    }
}

/// Whether two recordings of an operation compute the same. The user's gradient rules do not count: they run on every call.
#[inline]
pub(super) fn is_alike(a: &Op, b: &Op) -> bool {
    match (a, b) {
        (Op::Cond(one), Op::Cond(other)) => one.results == other.results && have_alike_bodies(a, b),
        (Op::Loop(one), Op::Loop(other)) => {
            let [one, other] = [one, other].map(|iteration| {
                (
                    iteration.carries,
                    iteration.scanned,
                    iteration.stacked,
                    matches!(iteration.trips, Trips::While(_)),
                    iteration.trips.size(),
                )
            });
            one == other && have_alike_bodies(a, b)
        }
        (Op::Print(a), Op::Print(b)) => a.0 == b.0,
        (Op::Observe(a), Op::Observe(b)) => {
            let [a, b] = [a, b].map(|item| item.downcast_ref::<Observer>().map(|observer| &observer.identity));
            a == b
        }
        (Op::Custom(a, _), Op::Custom(b, _)) => a == b,
        (Op::Heavy(a), Op::Heavy(b)) if !a.is_built_in() => {
            let are_decomposed_alike = match (&a.decomposition, &b.decomposition) {
                (Some(a), Some(b)) => are_alike(a, b),
                (a, b) => a.is_none() && b.is_none(),
            };
            a.precision == b.precision && a.signature.has_fields_of(&*b.signature) && are_decomposed_alike
        }
        _ => a == b,
    }
}

fn have_alike_bodies(a: &Op, b: &Op) -> bool {
    a.bodies().iter().zip(b.bodies()).all(|(a, b)| are_alike(a, b))
}

fn are_alike(a: &Graph, b: &Graph) -> bool {
    (a.nodes.len(), &a.outputs) == (b.nodes.len(), &b.outputs)
        && a.nodes
            .iter()
            .zip(&b.nodes)
            .all(|(a, b)| (&a.operands, &a.types) == (&b.operands, &b.types) && is_alike(&a.op, &b.op))
}

/// Whether it runs or differentiates without the user's code, and without meeting other ranks.
pub(in crate::tensor) fn is_self_contained(op: &Op) -> bool {
    match op {
        Op::Custom(..) | Op::Collective(_) | Op::Bind(_) | Op::Print(_) | Op::Observe(_) => false,
        Op::Heavy(heavy) => heavy.is_built_in(),
        op => op.bodies().iter().flat_map(|body| &body.nodes).all(|node| is_self_contained(&node.op)),
    }
}

/// The same without the user's gradient rules, so that a path does not keep what they have captured.
pub(crate) fn without_rules(op: &Op) -> Op {
    match (op, op.section()) {
        (Op::Custom(count, _), Some(section)) => Op::Custom(*count, Unique(Arc::new(section.map_ops(&without_rules)))),
        (Op::Custom(count, rule), _) if rule.is::<CustomRule>() => Op::Custom(*count, Unique(Arc::new(()))),
        _ => op.map_bodies(&|body| body.map_ops(&without_rules)),
    }
}
