//! A finished trace, and its lowering for some or all of its sizes.

use super::JitConfig;
use super::split::without_seeds;
use crate::backend::{Device, Runnable};
use crate::cell::Piece;
use crate::compiler::{Compiled, Role, build};
use crate::error::{Result, error};
use crate::ir::Graph;
use crate::shape::Size;
use crate::shape::guards::Guard;
use parking_lot::Mutex;
use std::sync::Arc;

/// One piece of the function's result.
pub(super) enum Slot {
    /// The graph's next output, on this device, and whether it is split over the ranks.
    Tensor(Device, bool),
    Size(Size),
    /// The parameter that is this input.
    Parameter(usize),
    Plain(Piece),
}

/// The forward graph takes the key's inputs and, if it draws, the random state. It gives the result's tensors, the
/// new values of parameters, values whose errors count, and last what the backward graph needs.
pub(super) struct Trace {
    pub forward: Graph,
    pub roles: Vec<Role>,
    pub backward: Option<Backward>,
    /// For each input, whether either graph reads it.
    pub is_read: Vec<bool>,
    pub guards: Vec<Guard>,
    /// Those on late symbols, which only a run can check.
    pub late_guards: Vec<Guard>,
    /// Of every symbol, the late ones too.
    pub symbol_names: Vec<String>,
    pub result: Vec<Slot>,
    /// The inputs that get new values.
    pub updated: Vec<usize>,
    pub draws: u64,
    pub device: Device,
    pub config: JitConfig,
}

/// For a call inside a gradient call. It takes the forward graph's inputs, the gradients of the `seeded` tensors of
/// the result, and the `saved` last outputs of the forward graph. It gives the gradients of the tracked inputs, and
/// then values whose errors and effects count.
pub(super) struct Backward {
    pub graph: Graph,
    pub seeded: Vec<usize>,
    /// Those of them that are means. Their divisors are the forward graph's outputs before the `saved` ones.
    pub means: Vec<usize>,
    pub saved: usize,
}

/// The backward programs kept for different sets of results that got a gradient.
const MOST_BACKWARD: usize = 8;

/// What has been made for each set of seeds that are present.
struct BySeeds<T>(Mutex<Vec<(Vec<bool>, Arc<T>)>>);

impl<T> BySeeds<T> {
    const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    fn get(&self, present: &[bool], make: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let mut made = self.0.lock();
        if let Some((_, known)) = made.iter().find(|(own, _)| own == present) {
            return Ok(known.clone());
        }
        let new = Arc::new(make()?);
        made.truncate(MOST_BACKWARD - 1);
        made.insert(0, (present.to_vec(), new.clone()));
        Ok(new)
    }
}

/// A trace compiled with some of its symbols fixed. Its backward graph is compiled when a gradient is asked for.
pub(super) struct Program {
    trace: Arc<Trace>,
    fixed: Vec<bool>,
    forward: Compiled,
    backward: BySeeds<Compiled>,
}

/// A program that is ready to run at exact sizes.
pub(super) struct Bound {
    program: Arc<Program>,
    pub sizes: Vec<i64>,
    pub forward: Runnable,
    backward: BySeeds<Runnable>,
}

/// The graph with numbers for the symbols marked `fixed`.
pub(super) fn specialised(graph: &Graph, sizes: &[i64], fixed: &[bool]) -> Graph {
    graph.map_sizes(&|size| size.substitute(&|symbol| (*fixed.get(symbol)?).then(|| sizes[symbol].into())))
}

impl Trace {
    /// Plans a graph that has been through its passes.
    pub fn build(&self, graph: &Graph, roles: &[Role], sizes: &[i64]) -> Compiled {
        build(graph, self.config.level, roles, sizes, self.symbol_names.len() - sizes.len(), &self.device)
    }

    pub fn lower(&self, graph: &Graph, roles: &[Role], sizes: &[i64], fixed: &[bool]) -> Compiled {
        self.build(&self.config.level.optimise(specialised(graph, sizes, fixed), &self.device), roles, sizes)
    }
}

impl Program {
    /// `sizes` are those of the present call, and the symbols marked `fixed` keep them.
    pub fn compile(trace: &Arc<Trace>, sizes: &[i64], fixed: &[bool]) -> Arc<Self> {
        let forward = trace.lower(&trace.forward, &trace.roles, sizes, fixed);
        Arc::new(Self { trace: trace.clone(), fixed: fixed.to_vec(), forward, backward: BySeeds::new() })
    }

    pub fn bind(self: &Arc<Self>, sizes: &[i64]) -> Result<Arc<Bound>> {
        let forward = Runnable::bind(self.trace.device, &self.forward, sizes)?;
        Ok(Arc::new(Bound { program: self.clone(), sizes: sizes.to_vec(), forward, backward: BySeeds::new() }))
    }
}

impl Bound {
    #[inline]
    pub fn trace(&self) -> &Trace {
        &self.program.trace
    }

    /// Which symbols were numbers when it was compiled.
    pub fn fixed(&self) -> &[bool] {
        &self.program.fixed
    }

    /// The backward program for when these of the seeded results have gradients. It does not read the others'.
    pub fn backward(&self, present: &[bool]) -> Result<Arc<Runnable>> {
        let Program { trace, fixed, backward: plans, .. } = &*self.program;
        let compile = || {
            let Backward { graph, saved, .. } =
                trace.backward.as_ref().ok_or_else(|| error!(Gradient, "the call has no gradient"))?;
            let seeds = trace.roles.len()..trace.roles.len() + present.len();
            let graph = without_seeds(graph, seeds.clone(), &|input| !present[input - seeds.start]);
            Ok(trace.lower(&graph, &vec![Role::Argument; seeds.end + saved], &self.sizes, fixed))
        };
        self.backward.get(present, || Runnable::bind(trace.device, &*plans.get(present, compile)?, &self.sizes))
    }
}
