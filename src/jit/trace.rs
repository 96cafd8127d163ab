//! A finished trace, and its lowering for some or all of its sizes.

use super::output::Piece;
use crate::backend::{Device, Executable};
use crate::compiler::{PASSES, Plan, Role, compile};
use crate::error::Result;
use crate::ir::Graph;
use crate::shape::Size;
use crate::shape::guards::Guard;
use std::sync::Arc;

/// One piece of the function's result.
pub(super) enum Slot {
    /// The graph's next output, on this device.
    Tensor(Device),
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
    pub guards: Vec<Guard>,
    pub result: Vec<Slot>,
    /// The inputs that get new values.
    pub updated: Vec<usize>,
    pub draws: u64,
    pub device: Device,
}

/// For a call inside a gradient call. It takes the forward graph's inputs, the gradients of the `seeded` tensors of
/// the result, and the `saved` last outputs of the forward graph. It gives the gradients of the tracked inputs.
pub(super) struct Backward {
    pub graph: Graph,
    pub seeded: Vec<usize>,
    pub saved: usize,
}

/// A trace compiled with some of its symbols fixed.
pub(super) struct Program {
    trace: Arc<Trace>,
    forward: Arc<Plan>,
    backward: Option<Arc<Plan>>,
}

/// A program that is ready to run at exact sizes.
pub(super) struct Bound {
    pub trace: Arc<Trace>,
    pub sizes: Vec<i64>,
    pub forward: Executable,
    pub backward: Option<Executable>,
}

impl Program {
    /// `sizes` are those of the present call, and the symbols marked `fixed` keep them.
    pub fn compile(trace: &Arc<Trace>, sizes: &[i64], fixed: &[bool]) -> Self {
        let lower = |graph: &Graph, roles: &[Role]| {
            let graph = graph.map_sizes(&|size| size.substitute(&|symbol| fixed[symbol].then(|| sizes[symbol].into())));
            Arc::new(compile(graph, PASSES, roles, sizes, &trace.device))
        };
        let backward = trace
            .backward
            .as_ref()
            .map(|own| lower(&own.graph, &vec![Role::Argument; trace.roles.len() + own.seeded.len() + own.saved]));
        Self { trace: trace.clone(), forward: lower(&trace.forward, &trace.roles), backward }
    }

    pub fn bind(&self, sizes: &[i64]) -> Result<Arc<Bound>> {
        let bind = |plan| Executable::bind(self.trace.device, plan, sizes);
        let (forward, backward) = (bind(&self.forward)?, self.backward.as_ref().map(bind).transpose()?);
        Ok(Arc::new(Bound { trace: self.trace.clone(), sizes: sizes.to_vec(), forward, backward }))
    }
}
