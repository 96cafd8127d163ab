//! From a traced graph to a plan that a back end can run. Each pass is a function from graph to graph; then
//! [`lower`] gives every value a layout and [`memory`] gives it a place. Sizes may stay symbolic throughout.
//! A graph with control flow is first cut into [`stages`].

mod casts;
mod chains;
mod cost;
#[cfg(feature = "compile-cache")]
pub(crate) mod disk;
mod epilogue;
mod fold;
mod fuse;
pub(crate) mod handover;
mod layout;
mod legalize;
mod lower;
mod memory;
mod plan;
mod rewrite;
mod simplify;
mod stages;
#[cfg(test)]
mod tests;

use crate::dtype::DType;
use crate::ir::{Graph, Heavy, Literal, Op};
use crate::shape::AxisList;
pub(crate) use cost::Cost;
pub(crate) use layout::{Layout, result_order};
pub(crate) use legalize::{ElementTypes, Route};
pub(crate) use plan::{Home, Place, Plan, Role, Step};
pub(crate) use stages::{Compiled, Routine, Stage, StageInput, Work, build};

/// What a back end has for a heavy operation, from the worst to the best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Support {
    None,
    /// Only the host has a kernel, so the operands go there and the results come back.
    Host,
    Kernel,
}

/// What the compiler asks of a back end.
pub(crate) trait Target {
    /// `types` are those of the operands' elements and then those of the results'.
    fn support(&self, heavy: &Heavy, types: &[DType]) -> Support;

    /// Whether its reductions can give `f32` from half precision.
    fn has_widening_reductions(&self) -> bool;

    /// Whether its convolutions can apply a batch norm and a ceiling, and run in chains.
    fn fuses_convolutions(&self) -> bool {
        false
    }

    /// Computes an operation on constants, unless that fails.
    fn evaluate(&self, _op: &Op, _operands: &[&Literal]) -> Option<Literal> {
        None
    }

    /// The order in memory, outermost axis first, for the images around a convolution of about these sizes.
    fn image_order(&self, images: &[usize], _weights: &[usize], _groups: usize) -> AxisList {
        (0..images.len()).collect()
    }

    /// The most operands and results that one region may have together, if there is a limit. It is at least 4.
    fn max_region_buffers(&self) -> Option<usize> {
        None
    }
}

/// How much the compiler does to a graph. Every level computes the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Level {
    /// Simplifies the graph and plans its memory, but runs one kernel for each operation.
    O0,
    /// Also fuses operations.
    O1,
    /// Also keeps packed copies of weights, and on a GPU replays the launches of a hot graph.
    #[default]
    O2,
}

pub(crate) struct Pass {
    pub name: &'static str,
    /// The lowest that runs it.
    level: Level,
    rule: fn(&Graph, &dyn Target) -> Graph,
}

const PASSES: &[Pass] = &[
    Pass { name: "dead code", level: Level::O0, rule: |graph, _| rewrite::remove_unread_results(graph) },
    Pass { name: "legalization", level: Level::O0, rule: legalize::legalize },
    Pass { name: "constant folding", level: Level::O0, rule: fold::fold_constants },
    Pass { name: "simplification", level: Level::O0, rule: |graph, _| simplify::simplify(graph) },
    Pass { name: "common subexpressions", level: Level::O0, rule: |graph, _| rewrite::share_common(graph) },
    Pass { name: "dead code", level: Level::O0, rule: |graph, _| rewrite::remove_dead_code(graph) },
    Pass { name: "epilogues", level: Level::O1, rule: epilogue::absorb },
    Pass { name: "dead code", level: Level::O1, rule: |graph, _| rewrite::remove_dead_code(graph) },
    Pass { name: "casts", level: Level::O1, rule: casts::absorb },
    Pass { name: "dead code", level: Level::O1, rule: |graph, _| rewrite::remove_dead_code(graph) },
    Pass { name: "fusion", level: Level::O1, rule: |graph, target| fuse::fuse(graph, target.max_region_buffers()) },
];

impl Level {
    pub(crate) fn passes(self) -> impl Iterator<Item = &'static Pass> {
        PASSES.iter().filter(move |pass| pass.level <= self)
    }

    pub(crate) fn optimise(self, graph: Graph, target: &dyn Target) -> Graph {
        self.passes().fold(graph, |graph, pass| pass.run(&graph, target))
    }
}

/// Only drops what is not needed and makes the rest legal, for a target that runs nothing itself.
pub(crate) fn legalized(graph: Graph, target: &dyn Target) -> Graph {
    PASSES[..2].iter().fold(graph, |graph, pass| pass.run(&graph, target))
}

impl Pass {
    /// Applies it to a graph and to those inside.
    pub fn run(&self, graph: &Graph, target: &dyn Target) -> Graph {
        let mut graph = (self.rule)(graph, target);
        for node in graph.nodes.iter_mut().filter(|node| !node.op.bodies().is_empty()) {
            node.op = node.op.map_bodies(&|body| self.run(body, target));
        }
        graph
    }
}

/// Plans a graph that needs nothing of the host. `examples` are typical values of the symbols: they steer choices, all
/// of which are right for any value.
pub(crate) fn plan(graph: &Graph, roles: &[Role], examples: &[i64], target: &dyn Target) -> Plan {
    // Sizes of 0 and 1 hide how a layout or a buffer behaves at the others.
    let examples: Vec<_> = examples.iter().map(|&size| size.max(2)).collect();
    let estimate = |size: &crate::shape::Size| size.evaluate(&examples).unwrap_or(1);
    let deferred = graph.nodes.iter().any(|node| node.op == Op::PutRows).then(|| rewrite::defer_writes(graph));
    let mut plan = lower::lower(deferred.as_ref().unwrap_or(graph), roles, target, &estimate);
    if target.fuses_convolutions() {
        chains::gather(&mut plan);
    }
    memory::reuse_parameters(&mut plan);
    memory::assign_slots(&mut plan, &estimate);
    plan
}
