//! Cuts a graph where the host must act: at control flow, printing, hooks, and sizes that depend on data. What lies
//! between becomes a plan of kernels, so back ends know nothing of those.

use super::{Level, Plan, Role, Target, plan};
use crate::error::Origin;
use crate::ir::{Graph, Node, Op, Trips, Type, Value};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

/// What a late symbol is taken for, where a choice needs a typical size.
const TYPICAL: i64 = 64;

#[derive(Clone)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Compiled {
    Plan(Arc<Plan>),
    /// With the number of plans in it.
    Routine(Arc<Routine>, usize),
}

/// Stages in order. Their results are numbered as they come.
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Routine {
    pub stages: Vec<Stage>,
    pub outputs: Vec<StageInput>,
}

#[derive(Clone, Copy, PartialEq)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum StageInput {
    Input(usize),
    Result(usize),
}

#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Stage {
    pub work: Work,
    pub operands: Vec<StageInput>,
    /// The results, of this stage or earlier ones, that nothing reads after it.
    pub last_reads: Vec<usize>,
    pub origin: Origin,
}

/// All but the first are the primitives of the same names.
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Work {
    /// With its number, and the late symbols that it mentions.
    Kernels {
        plan: Arc<Plan>,
        number: usize,
        late: Vec<usize>,
    },
    Cond {
        branches: Box<[Routine; 2]>,
        results: usize,
    },
    Loop {
        body: Routine,
        trips: Trips,
        carries: usize,
        scanned: usize,
        stacks: Vec<Type>,
    },
    Bind(usize),
    Print(Arc<String>),
    Observe(
        #[cfg_attr(feature = "compile-cache", serde(with = "super::disk::shared"))]
        Arc<dyn std::any::Any + Send + Sync>,
    ),
}

/// Plans a graph that has been through its passes. `sizes` are examples for the symbols that are not late.
pub(crate) fn build(
    graph: &Graph,
    level: Level,
    roles: &[Role],
    sizes: &[i64],
    late: usize,
    target: &dyn Target,
) -> Compiled {
    let examples = &[sizes, &vec![TYPICAL; late]].concat();
    let mut cutter = Cutter { level, examples, first_late: sizes.len(), target, plans: 0 };
    let is_whole = !graph.nodes.iter().any(|node| node.op.needs_host());
    if is_whole && (late == 0 || graph.symbols_from(sizes.len()).is_empty()) {
        return Compiled::Plan(cutter.plan(graph, roles.to_vec()));
    }
    Compiled::Routine(Arc::new(cutter.cut(graph, roles)), cutter.plans)
}

struct Cutter<'a> {
    level: Level,
    examples: &'a [i64],
    first_late: usize,
    target: &'a dyn Target,
    plans: usize,
}

/// A stage that still names its operands and results by the graph's values.
struct Piece {
    work: Work,
    operands: Vec<Value>,
    results: Vec<Value>,
    origin: Origin,
}

fn input_of(graph: &Graph, value: Value) -> Option<usize> {
    if let Op::Input(input) = graph.node(value).op { Some(input) } else { None }
}

impl Cutter<'_> {
    fn plan(&self, graph: &Graph, mut roles: Vec<Role>) -> Arc<Plan> {
        let is_plain = self.level < Level::O2;
        roles.iter_mut().filter(|role| is_plain && **role == Role::Weight).for_each(|role| *role = Role::Argument);
        Arc::new(Plan { is_never_replayed: is_plain, ..plan(graph, &roles, self.examples, self.target) })
    }

    /// From the last node to the first, so that each stage knows which of its values are wanted.
    fn cut(&mut self, graph: &Graph, roles: &[Role]) -> Routine {
        let (mut pieces, mut wanted) = (Vec::new(), BTreeSet::from_iter(graph.outputs.iter().copied()));
        let mut end = graph.nodes.len();
        loop {
            let host = graph.nodes[..end].iter().rposition(|node| node.op.needs_host());
            let start = host.map_or(0, |host| host + 1);
            let results = wanted.split_off(&Value::first(start)).into_iter();
            let results: Vec<_> = results.filter(|&value| input_of(graph, value).is_none()).collect();
            if !results.is_empty() {
                let piece = self.kernels(graph, start..end, results, roles);
                wanted.extend(&piece.operands);
                pieces.push(piece);
            }
            let Some(host) = host else { break };
            let node = &graph.nodes[host];
            wanted.retain(|value| value.node < host);
            wanted.extend(&node.operands);
            pieces.push(Piece {
                work: self.host_work(graph, node, roles),
                operands: node.operands.to_vec(),
                results: (0..node.types.len()).map(|port| Value { node: host, port }).collect(),
                origin: node.origin.clone(),
            });
            end = host;
        }
        connect(graph, pieces)
    }

    fn kernels(&mut self, graph: &Graph, nodes: Range<usize>, results: Vec<Value>, roles: &[Role]) -> Piece {
        let inside = |node: usize| {
            input_of(graph, Value::first(node)).is_none() && (nodes.contains(&node) || graph.nodes[node].is_free())
        };
        let mut operands = Vec::new();
        let part = graph.extract(&results, &mut operands, &inside);
        // Only the last stage may write over a parameter: nothing can fail after it.
        let role = |&operand: &Value| match input_of(graph, operand).map(|input| roles[input]) {
            Some(Role::Updated(output)) if nodes.end == graph.nodes.len() => {
                let new = graph.outputs[output];
                let is_own = graph.outputs.iter().filter(|&&other| other == new).count() == 1;
                results.binary_search(&new).ok().filter(|_| is_own).map_or(Role::Argument, Role::Updated)
            }
            Some(Role::Weight) => Role::Weight,
            _ => Role::Argument,
        };
        let plan = self.plan(&part, operands.iter().map(role).collect());
        let late = part.symbols_from(self.first_late).into_iter().collect();
        self.plans += 1;
        let origin = graph.node(results[0]).origin.clone();
        Piece { work: Work::Kernels { plan, number: self.plans - 1, late }, operands, results, origin }
    }

    fn host_work(&mut self, graph: &Graph, node: &Node, roles: &[Role]) -> Work {
        let weight_if = |is_weight: bool| if is_weight { Role::Weight } else { Role::Argument };
        match &node.op {
            Op::Cond(cond) => {
                let is_weight = |&operand: &Value| input_of(graph, operand).is_some_and(|at| roles[at] == Role::Weight);
                let roles: Vec<_> = node.operands[1..].iter().map(is_weight).map(weight_if).collect();
                let branches = Box::new(cond.branches.each_ref().map(|branch| self.cut(branch, &roles)));
                Work::Cond { branches, results: cond.results }
            }
            Op::Loop(iteration) => {
                // What every step shares is worth packing, whatever it is.
                let roles =
                    (0..=node.operands.len()).map(|input| weight_if(input > iteration.carries + iteration.scanned));
                let (body, stacks) =
                    (self.cut(&iteration.body, &Vec::from_iter(roles)), node.types[iteration.carries..].to_vec());
                Work::Loop {
                    body,
                    trips: iteration.trips.clone(),
                    carries: iteration.carries,
                    scanned: iteration.scanned,
                    stacks,
                }
            }
            Op::Bind(symbol) => Work::Bind(*symbol),
            Op::Print(label) => Work::Print(label.0.clone()),
            Op::Observe(observer) => Work::Observe(observer.0.clone()),
            op => unreachable!("{op:?} does not need the host"),
        }
    }
}

/// Numbers the results of the pieces, which come last first.
fn connect(graph: &Graph, pieces: Vec<Piece>) -> Routine {
    let numbers: FxHashMap<Value, usize> =
        pieces.iter().rev().flat_map(|piece| piece.results.clone()).zip(0..).collect();
    let source =
        |&value: &Value| input_of(graph, value).map_or_else(|| StageInput::Result(numbers[&value]), StageInput::Input);
    let mut is_read_later = FxHashSet::from_iter(graph.outputs.iter().copied());
    let stage = |Piece { work, operands, results, origin }| {
        let last = operands.iter().chain(&results).filter(|&&value| is_read_later.insert(value));
        let last_reads = last.filter_map(|value| numbers.get(value).copied()).collect();
        Stage { work, operands: operands.iter().map(source).collect(), last_reads, origin }
    };
    let mut stages: Vec<_> = pieces.into_iter().map(stage).collect();
    stages.reverse();
    Routine { stages, outputs: graph.outputs.iter().map(source).collect() }
}
