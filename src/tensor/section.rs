//! Stretches of code of which the tapes see only what goes in and what comes out. Their gradient computes them again.

use super::replay::Replay;
use super::tape::Suspension;
use super::trace::{self, Recorder, Tracing};
use super::{Tensor, apply_all};
use crate::backend::Device;
use crate::backend::world::Attempt;
use crate::error::Result;
use crate::ir::{Graph, Op, Unique, Value};
use crate::shape::guards::current_trace;
use std::sync::Arc;

/// A section under way. Eager code gets a trace of its own for it.
pub(crate) struct Section {
    open: Open,
    own_trace: Option<(Tracing, Attempt)>,
    suspension: Suspension,
}

struct Open {
    first_node: usize,
    first_checked: usize,
}

impl Drop for Open {
    fn drop(&mut self) {
        _ = trace::with(|recorder| Ok(recorder.sections.pop()));
    }
}

impl Open {
    /// The section's graph, whose outputs are followed by the values whose errors count, and the tensors that it takes.
    fn extract(&self, outputs: &[Tensor], is_eager: bool) -> Result<(Graph, Vec<Tensor>)> {
        trace::with(|recorder| {
            let mut values = outputs.iter().map(|output| recorder.value(output)).collect::<Result<Vec<_>>>()?;
            let (Recorder { recorded, sections, .. }, mut taken) = (recorder, Vec::new());
            values.extend(&recorded.checked[self.first_checked..]);
            let inside =
                |node: usize| node >= self.first_node && !matches!(recorded.graph.nodes[node].op, Op::Input(_));
            let graph = recorded.graph.extract(&values, &mut taken, &inside);
            let handle = |value: &Value| match recorded.graph.node(*value).op {
                Op::Input(input) if is_eager => recorded.inputs[input].clone(),
                _ => sections[sections.len() - 1][value].clone(),
            };
            Ok((graph, taken.iter().map(handle).collect()))
        })
    }
}

impl Section {
    pub fn start() -> Result<Self> {
        let suspension = Suspension::for_graph();
        let start = || Tracing::start(&[], Device::default_device()?).map(|tracing| (tracing, Attempt::start()));
        let own_trace = current_trace().is_none().then(start).transpose()?;
        let open = trace::with(|Recorder { sections, recorded, .. }| {
            recorded.copy();
            sections.push(Default::default());
            Ok(Open { first_node: recorded.graph.nodes.len(), first_checked: recorded.checked.len() })
        })?;
        Ok(Self { open, own_trace, suspension })
    }

    /// Gives the tensors that stand for `outputs` from now on. Nothing else that the section made can be used.
    pub fn finish(self, outputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let Self { suspension, own_trace, open } = self;
        let (first_node, is_eager) = (open.first_node, own_trace.is_some());
        let (graph, taken) = open.extract(outputs, is_eager)?;
        let device = outputs.iter().chain(&taken).map(Tensor::device).find(|&device| device != Device::CPU);
        let (device, last_node) =
            (device.unwrap_or(Device::CPU), trace::with(|recorder| Ok(recorder.recorded.graph.nodes.len()))?);
        drop(open);
        let _attempt = own_trace.map(|(_, attempt)| attempt).inspect(Attempt::again);
        let moved = || Vec::from_iter(taken.iter().map(|tensor| tensor.to(device)));
        // New handles, which bear no tape's mark.
        let computed: Vec<_> = if is_eager {
            let computed = Replay::new(Vec::new(), device).body(&graph, &moved(), outputs.len())?;
            computed.iter().map(Tensor::stop_gradient).collect()
        } else {
            outputs.iter().map(|output| trace::relabel(output, device)).collect::<Result<_>>()?
        };
        drop(suspension);
        let op = Op::Custom(outputs.len(), Unique(Arc::new(graph)));
        let results = match outputs {
            [] => Default::default(),
            _ => apply_all(op, &Vec::from_iter(computed.iter().chain(&moved())), device)?,
        };
        if !is_eager {
            trace::with(|recorder| {
                recorder.end(first_node..last_node);
                Ok(())
            })?;
        }
        Ok(results
            .iter()
            .zip(outputs)
            .map(|(result, output)| result.to(output.device()).marked_split(output.split_among()))
            .collect())
    }
}
