//! From a traced graph to a plan that a back end can run. Each pass is a function from graph to graph; then
//! [`lower`] gives every value a layout and [`memory`] gives it a place. Sizes may stay symbolic throughout.

mod cost;
mod epilogue;
mod fold;
mod fuse;
mod layout;
mod lower;
mod memory;
mod plan;
mod rewrite;
mod simplify;
#[cfg(test)]
mod tests;

use crate::ir::{Graph, Literal, Op, Type};
use crate::shape::AxisList;
pub(crate) use layout::{Layout, result_order};
pub(crate) use plan::{Home, Place, Plan, Role, Step};

/// What the compiler asks of a back end.
pub(crate) trait Target {
    /// Computes an operation on constants, unless that fails.
    fn evaluate(&self, op: &Op, operands: &[&Literal], result: &Type) -> Option<Literal>;

    /// The order in memory, outermost axis first, for the images around a convolution of about these sizes.
    fn image_order(&self, images: &[usize], weights: &[usize], groups: usize) -> AxisList;

    /// The most operands and results that one region may have together, if there is a limit. It is at least 4.
    fn most_region_buffers(&self) -> Option<usize> {
        None
    }
}

pub(crate) type Pass = fn(&Graph, &dyn Target) -> Graph;

pub(crate) const PASSES: &[(&str, Pass)] = &[
    ("dead code", |graph, _| rewrite::remove_dead_code(graph)),
    ("constant folding", fold::fold_constants),
    ("simplification", |graph, _| simplify::simplify(graph)),
    ("common subexpressions", |graph, _| rewrite::share_common(graph)),
    ("dead code", |graph, _| rewrite::remove_dead_code(graph)),
    ("epilogues", |graph, _| epilogue::absorb(graph)),
    ("dead code", |graph, _| rewrite::remove_dead_code(graph)),
    ("fusion", |graph, target| fuse::fuse(graph, target.most_region_buffers())),
];

/// Runs `passes` and plans the result. `examples` are typical values of the symbols: they steer choices, all of
/// which are right for any value.
pub(crate) fn compile(
    graph: Graph,
    passes: &[(&str, Pass)],
    roles: &[Role],
    examples: &[i64],
    target: &dyn Target,
) -> Plan {
    let graph = passes.iter().fold(graph, |graph, (_, pass)| pass(&graph, target));
    // Sizes of 0 and 1 hide how a layout or a buffer behaves at the others.
    let examples: Vec<_> = examples.iter().map(|&size| size.max(2)).collect();
    let estimate = |size: &crate::shape::Size| size.evaluate(&examples).unwrap_or(1);
    let mut plan = lower::lower(&graph, roles, target, &estimate);
    memory::reuse_parameters(&mut plan);
    memory::assign_slots(&mut plan, &estimate);
    plan
}
