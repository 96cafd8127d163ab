//! A graph that a call runs, and its lowering for some or all of its sizes.

use super::JitConfig;
use super::cache::Usage;
use super::split::without_seeds;
use crate::backend::{Array, Device, Runnable};
use crate::compiler::{Compiled, Role, build};
use crate::error::{Result, error};
use crate::ir::{Graph, Op, Value};
use crate::shape::AxisList;
use crate::shape::guards::Guard;
use crate::tensor::Tensor;
use parking_lot::Mutex;
use std::sync::Arc;

/// The forward graph takes the call's inputs, and then what earlier segments have `kept`. It gives its results, the new values
/// of parameters, values whose errors count, and last what the backward graph needs.
#[derive(Clone)]
pub(super) struct Trace {
    pub forward: Graph,
    pub roles: Vec<Role>,
    pub kept: Vec<Value>,
    /// The order of the axes in which it takes each of those, if not their own.
    pub orders: Vec<Option<AxisList>>,
    pub backward: Option<Backward>,
    /// For each input, whether either graph reads it.
    pub is_read: Vec<bool>,
    pub guards: Vec<Guard>,
    /// Of every symbol, the late ones too.
    pub symbol_names: Arc<[String]>,
    pub results: usize,
    /// The inputs that get new values, and where those go.
    pub updated: Vec<(usize, Device)>,
    pub device: Device,
    pub config: JitConfig,
    /// That of its function.
    pub usage: Arc<Usage>,
}

/// For a call inside a gradient call. It takes the call's inputs, the gradients of the `seeded` results, and the `saved` last
/// outputs of the forward graph. It gives the gradients of the tracked inputs, and then values whose errors and effects count.
#[derive(Clone)]
pub(super) struct Backward {
    pub graph: Graph,
    pub seeded: Vec<usize>,
    /// Those of them that are means. Their divisors are the forward graph's outputs before the `saved` ones.
    pub means: Vec<usize>,
    pub saved: usize,
}

/// The backward programs kept for different sets of results that got a gradient.
const MAX_BACKWARD: usize = 8;

/// What has been made for each set of seeds that are present.
struct BySeeds<T>(Mutex<Vec<(Vec<bool>, Arc<T>)>>);

impl<T> BySeeds<T> {
    const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    fn get(&self, present: &[bool], make: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let mut made = self.0.lock();
        if let Some((_, known)) = made.iter().find(|(seeds, _)| seeds == present) {
            return Ok(known.clone());
        }
        let new = Arc::new(make()?);
        made.truncate(MAX_BACKWARD - 1);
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

pub(super) fn permuted(array: &Array, order: &AxisList) -> Result<Tensor> {
    Ok(Tensor::stored(array.device().apply(&Op::Permute(order.clone()), &[array])?.swap_remove(0)))
}

/// The graph with numbers for the symbols marked `fixed`.
pub(super) fn specialised(graph: &Graph, sizes: &[i64], fixed: &[bool]) -> Graph {
    graph.map_sizes(&|size| size.substitute(&|symbol| (*fixed.get(symbol)?).then(|| sizes[symbol].into())))
}

impl Trace {
    pub fn clone_without_graph(&self) -> Self {
        let Self { roles, kept, backward, is_read, guards, symbol_names, updated, .. } = self;
        let (roles, kept, backward, is_read) = (roles.clone(), kept.clone(), backward.clone(), is_read.clone());
        let (guards, symbol_names, updated) = (guards.clone(), symbol_names.clone(), updated.clone());
        Self {
            forward: Graph::default(),
            roles,
            kept,
            orders: self.orders.clone(),
            backward,
            is_read,
            guards,
            symbol_names,
            updated,
            usage: self.usage.clone(),
            ..*self
        }
    }

    /// The values that earlier segments have kept, as it takes them.
    pub fn arranged(&self, mut kept: Vec<Tensor>) -> Vec<Tensor> {
        for (tensor, order) in
            kept.iter_mut().zip(&self.orders).filter_map(|(tensor, order)| Some((tensor, order.as_ref()?)))
        {
            *tensor = tensor.array().and_then(|array| permuted(array, order)).into();
        }
        kept
    }

    /// The number of inputs that are the call's own.
    fn inputs(&self) -> usize {
        self.roles.len() - self.kept.len()
    }

    /// The same with [`is_read`](Self::is_read) worked out.
    pub fn with_reads(mut self) -> Self {
        let backward =
            self.backward.iter().flat_map(|backward| backward.graph.live_nodes()).map(|entry| (entry, self.inputs()));
        let mut is_read = vec![false; self.roles.len()];
        for ((_, node), inputs) in
            self.forward.live_nodes().map(|live_node| (live_node, self.roles.len())).chain(backward)
        {
            if let Op::Input(input) = node.op
                && input < inputs
            {
                is_read[input] = true;
            }
        }
        self.is_read = is_read;
        self
    }

    /// Plans a graph that has been through its passes.
    pub fn build(&self, graph: &Graph, roles: &[Role], sizes: &[i64]) -> Compiled {
        build(graph, self.config.level, roles, sizes, self.symbol_names.len() - sizes.len(), &self.device)
    }

    pub fn lower(&self, graph: &Graph, roles: &[Role], sizes: &[i64], fixed: &[bool]) -> Compiled {
        let (graph, level) = (specialised(graph, sizes, fixed), self.config.level);
        #[cfg(feature = "compile-cache")]
        {
            let (symbols, target) = (sizes.len(), &self.device.describe());
            let request = crate::compiler::disk::Request { graph: &graph, roles, level, symbols, target };
            let compile = || self.build(&level.optimise(graph.clone(), &self.device), roles, sizes);
            let (compiled, is_loaded) = crate::compiler::disk::load_or(&request, compile);
            self.usage.loaded.fetch_add(is_loaded.into(), std::sync::atomic::Ordering::Relaxed);
            compiled
        }
        #[cfg(not(feature = "compile-cache"))]
        self.build(&level.optimise(graph, &self.device), roles, sizes)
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
            let seeds = trace.inputs()..trace.inputs() + present.len();
            let graph = without_seeds(graph, seeds.clone(), &|input| !present[input - seeds.start]);
            Ok(trace.lower(&graph, &vec![Role::Argument; seeds.end + saved], &self.sizes, fixed))
        };
        self.backward.get(present, || Runnable::bind(trace.device, &*plans.get(present, compile)?, &self.sizes))
    }
}
