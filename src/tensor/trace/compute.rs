//! The elements of a trace's values, for code that reads them. On a path they come from its compiled segments. Otherwise the
//! nodes are computed one by one, as eager code would. Either way no node of a call is computed twice, unless the code then
//! asks for what no path has needed.

use super::path::{Cut, InputKind, Kind};
use super::recorded::{Cause, Recorded};
use super::recorder::Recorder;
use super::{MAX_CUTS, Purpose};
use crate::backend::Array;
use crate::backend::world::Attempt;
use crate::error::{Origin, Result};
use crate::ir::{Binary, Node, Op, Value};
use crate::shape::guards;
use crate::tensor::Tensor;
use crate::tensor::replay::Replay;
use crate::tensor::tape::Suspension;
use crate::tensor::watch::IS_HIDDEN;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;
use std::ops::Range;

/// Whether it does more than give its results, and so runs once and in its turn.
pub(crate) fn has_effects(op: &Op) -> bool {
    op.needs_host() || op.communicates()
}

/// Whether a kernel may refuse the elements that it is given.
fn may_fail(node: &Node) -> bool {
    match &node.op {
        Op::IndexSelect(_) | Op::IndexAdd(_) | Op::Gather(_) | Op::ScatterAdd(_) | Op::Bind(_) => true,
        Op::Binary(Binary::FloorDiv | Binary::Rem) => !node.types[0].dtype.is_float(),
        Op::Heavy(heavy) => !heavy.is_built_in() || heavy.signature.can_fail(),
        op => op.bodies().iter().flat_map(|body| &body.nodes).any(may_fail),
    }
}

impl Recorded {
    /// The nodes that have yet to be computed for these values, in order.
    fn missing(&self, wanted: &[Value]) -> BTreeSet<usize> {
        let (mut nodes, mut waiting) = (BTreeSet::new(), wanted.to_vec());
        while let Some(value) = waiting.pop() {
            if !self.values.contains_key(&value) && nodes.insert(value.node) {
                waiting.extend(&self.node(value.node).operands);
            }
        }
        nodes
    }

    /// Computes values one operation at a time, after all effects so far. One that fails is a failed tensor. Only the nodes
    /// in `certain` show anything. Those after them may never run in the call, so they meet no other rank either.
    pub fn compute(&mut self, wanted: &[Value], certain: Range<usize>) -> Vec<Tensor> {
        let effects = self.checked.iter().filter(|value| has_effects(&self.node(value.node).op));
        let all = Vec::from_iter(effects.chain(wanted).copied());
        let (due, kept) = (self.missing(&all), FxHashSet::from_iter(all.iter().copied()));
        // For each value, the last node that reads it.
        let operands = |&node: &usize| self.node(node).operands.iter().map(move |&operand| (operand, node));
        let last_reads: FxHashMap<_, _> = due.iter().flat_map(operands).collect();
        let (mut replay, mut pretence) = (Replay::new(std::mem::take(&mut self.found), self.device), None);
        let mut values = std::mem::take(&mut self.values);
        for &index in &due {
            let node = self.node(index);
            if index >= certain.end {
                pretence.get_or_insert_with(Attempt::pretending);
            }
            replay.is_silent = !certain.contains(&index);
            let operands = Vec::from_iter(node.operands.iter().map(|operand| &values[operand]));
            let results = IS_HIDDEN.during(true, || replay.input_or_node(node, &operands, &self.inputs));
            for operand in &node.operands {
                let is_passing = due.contains(&operand.node) && !has_effects(&self.node(operand.node).op);
                if is_passing && last_reads[operand] == index && !kept.contains(operand) {
                    values.remove(operand);
                }
            }
            let result = |port: usize| {
                results.as_ref().map_or_else(|error| Tensor::failed(error.clone()), |tensors| tensors[port].clone())
            };
            values.extend((0..node.types.len()).map(|port| (Value { node: index, port }, result(port))));
        }
        (self.found, self.values) = (replay.symbols, values);
        wanted.iter().map(|value| self.values[value].clone()).collect()
    }

    /// As [`compute`](Self::compute) for values that a compiled graph takes, which have usually been computed.
    pub fn fetch(&mut self, wanted: &[Value]) -> Vec<Tensor> {
        wanted.iter().map(|value| self.values.get(value).cloned()).collect::<Option<_>>().unwrap_or_else(|| {
            // The effects that are due belong to the graph.
            let (checked, _suspension) = (std::mem::take(&mut self.checked), Suspension::start());
            let tensors = self.compute(wanted, 0..usize::MAX);
            self.checked = checked;
            tensors
        })
    }

    pub fn provide(&mut self, value: Value, tensor: Tensor) {
        self.values.insert(value, tensor);
    }

    /// Lets go of the inputs, and of all values but those of effects.
    #[inline]
    pub fn release(&mut self) {
        self.inputs.clear();
        if !self.values.is_empty() {
            self.forget(|_| false);
        }
    }

    /// Gives tensors that the code of a failed call has kept their elements, or their own errors.
    pub fn rescue(&mut self, escaped: &[Tensor]) {
        let waiting = Vec::from_iter(escaped.iter().filter_map(|tensor| Some((tensor, tensor.traced_value()?))));
        let (_suspension, values) = (Suspension::start(), Vec::from_iter(waiting.iter().map(|(_, value)| *value)));
        // Only the sizes that depend on data are still of use.
        self.checked = std::mem::take(&mut self.checked)
            .into_iter()
            .filter(|value| self.node(value.node).op.binds().is_some())
            .collect();
        if !values.is_empty() {
            waiting
                .iter()
                .zip(self.compute(&values, 0..0))
                .for_each(|((tensor, _), x)| tensor.fill(x.array().cloned()));
        }
    }

    /// Forgets all that has been computed, and gives the nodes whose effects have yet to show.
    pub fn restart(&mut self) -> Range<usize> {
        self.values.clear();
        self.shown..usize::MAX
    }

    /// Forgets what has been computed, but for the results of effects and the values that are `wanted`.
    pub fn forget(&mut self, wanted: impl Fn(&Value) -> bool) {
        let mut values = std::mem::take(&mut self.values);
        values.retain(|value, _| wanted(value) || has_effects(&self.node(value.node).op));
        self.values = values;
    }
}

impl Recorder {
    /// Whether the code has the elements without computing any: they are a constant, or data that it has just supplied.
    pub(super) fn is_host_data(&self, value: Value) -> bool {
        match self.recorded.node(value.node).op {
            Op::Input(input) => {
                let source = input.checked_sub(self.recorded.inputs.len() - self.recorded.sources.len());
                source.and_then(|source| self.recorded.sources.get(source)) == Some(&InputKind::Data)
            }
            ref op => matches!(op, Op::Constant(_)),
        }
    }

    /// Whether a kernel that has yet to run may find an error on the way to a value, or one has.
    pub(super) fn may_fail(&self, value: Value) -> bool {
        let is_faulty = |tensor: &Tensor| tensor.array().and_then(Array::check_fault).is_err();
        let has_failed = |value: &Value| self.recorded.values.get(value).is_some_and(is_faulty);
        let is_fallible = |node: &Node| may_fail(node) || node.operands.iter().any(has_failed);
        has_failed(&value)
            || self.recorded.missing(&[value]).into_iter().any(|node| is_fallible(self.recorded.node(node)))
    }

    /// The elements of a value in this call. The trace is paused meanwhile, so nothing asks for the recorder.
    pub(super) fn elements(&mut self, value: Value) -> Result<Array> {
        if let Op::Input(input) = self.recorded.node(value.node).op
            && let Some(tensor) = self.recorded.inputs.get(input)
        {
            return tensor.array().cloned();
        }
        let is_certain = self.bodies.is_empty() && self.purpose != Purpose::Gradient;
        let cut =
            (is_certain && self.purpose.is_call() && !self.is_host_data(value)).then(|| self.cut(value)).flatten();
        let (_suspension, end) =
            (Suspension::start(), if self.bodies.is_empty() { usize::MAX } else { self.first_in_body });
        let certain = match self.purpose {
            Purpose::Call | Purpose::WholeCall => 0..end,
            Purpose::Graph => end..end,
            Purpose::Gradient | Purpose::Ahead => 0..0,
        };
        if certain.start < certain.end && !self.is_host_data(value) {
            self.recorded.shown = self.recorded.len.min(end);
        }
        let tensor = guards::paused(|| {
            if self.is_host_data(value) {
                return Ok(self.recorded.fetch(&[value]).remove(0));
            }
            if let Some(Cut::Compiled(segment)) = cut.filter(|_| self.purpose != Purpose::Ahead) {
                segment.run(&mut self.recorded)?;
                if let Some(tensor) = self.recorded.values.get(&value) {
                    return Ok(tensor.clone());
                }
                return Ok(self.recorded.compute(&[value], certain).remove(0));
            }
            // As eager code would, it computes all that is in use, and so can forget the rest.
            self.handles.retain(|tensor| tensor.handles() > 1 || tensor.traced_value().is_none());
            let in_use = self.handles.iter().filter_map(Tensor::traced_value).filter(|&value| !self.has_ended(value));
            let wanted = Vec::from_iter([value].into_iter().chain(in_use).chain(self.recorded.checked.iter().copied()));
            let tensor = self.recorded.compute(&wanted, certain).swap_remove(0);
            let wanted = FxHashSet::from_iter(wanted);
            self.recorded.forget(|value| wanted.contains(value));
            Ok::<_, crate::Error>(tensor)
        })?;
        tensor.array().cloned()
    }

    /// Follows or records the end of a segment, and gives what the path has there.
    fn cut(&mut self, value: Value) -> Option<Cut> {
        let recorded = &mut self.recorded;
        recorded.cuts += 1;
        if recorded.expects(|node, kind| matches!(kind, Kind::Cut(_)) && node.operands[..] == [value]) {
            let node = recorded.advance().node;
            let Kind::Cut(cut) = &recorded.followed()?.notes[node].kind else { return None };
            return Some(cut.clone());
        }
        recorded.depart(Cause::Read);
        let replacements = if recorded.cuts <= MAX_CUTS { guards::replacements() } else { Vec::new() };
        let node = Node::leaf(Op::StopGradient, recorded.ty(value).clone(), Origin::current());
        let node = Node { operands: [value][..].into(), ..node };
        recorded.push(node, Kind::Cut(Cut::New(replacements)));
        None
    }
}
