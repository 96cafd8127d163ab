//! Holds a cached program against a new trace of the same call, which is computed one operation at a time.

use super::execute::conformed;
use super::key::Key;
use super::trace::{Bound, Slot, Trace};
use crate::backend::world::Attempt;
use crate::backend::{Array, Late, Runnable, Stop};
use crate::compiler::Role;
use crate::dtype::DType;
use crate::error::{Error, Result, ensure, error};
use crate::ir::{Graph, Node, Op, Value};
use crate::tensor::Tensor;
use crate::tensor::replay::Replay;
use crate::tensor::tape::Suspension;

struct Comparison<'a> {
    bound: &'a Bound,
    fresh: &'a Graph,
    inputs: Vec<Tensor>,
    replay: Replay,
    attempt: Attempt,
    tolerance: f64,
}

/// It changes nothing and prints nothing.
pub(super) fn compare(
    bound: &Bound,
    fresh: &Trace,
    key: &Key,
    random_state: Option<&Tensor>,
    tolerance: f64,
) -> Result<()> {
    let (cached, _suspension) = (bound.trace(), Suspension::start());
    let change = first_change(&cached.forward, &fresh.forward);
    let is_alike = |(a, b): (&Slot, &Slot)| match (a, b) {
        (Slot::Plain(a), Slot::Plain(b)) => a.is_like(b),
        (Slot::Size(a), Slot::Size(b)) => a.evaluate(&key.found) == b.evaluate(&key.found),
        _ => std::mem::discriminant(a) == std::mem::discriminant(b),
    };
    let has_same_form = cached.result.len() == fresh.result.len()
        && cached.result.iter().zip(&fresh.result).all(is_alike)
        && (&cached.updated, cached.draws, cached.forward.outputs.len())
            == (&fresh.updated, fresh.draws, fresh.forward.outputs.len());
    if !has_same_form {
        return Err(change.map_or_else(|| error!(Compile, "{FROZEN}: its result has other plain values"), frozen));
    }
    let inputs = key.inputs.iter().map(|input| &input.tensor).chain(random_state).cloned().collect();
    let replay = Replay::new(key.sizes.clone(), cached.device).silent();
    let mut comparison =
        Comparison { bound, fresh: &fresh.forward, inputs, replay, attempt: Attempt::start(), tolerance };
    let Some((output, difference)) = comparison.first_difference(&bound.forward, &fresh.forward.outputs)? else {
        return Ok(());
    };
    if let Some(node) = change {
        return Err(frozen(node));
    }
    // With every value an output, the first that differs shows.
    let ports = |(node, own): (usize, &Node)| (0..own.types.len()).map(move |port| Value { node, port });
    let values: Vec<_> = fresh.forward.live_nodes().flat_map(ports).collect();
    let graph = Graph { nodes: cached.forward.nodes.clone(), outputs: values.clone() };
    let compiled = cached.lower(&graph, &vec![Role::Argument; cached.roles.len()], &bound.sizes, bound.fixed());
    let found = comparison.first_difference(&Runnable::bind(cached.device, &compiled, &bound.sizes)?, &values)?;
    let (value, difference) = found.unwrap_or((output, difference));
    let error = error!(Compile, "the compiled graph differs from eager code, first here: {difference}");
    Err(error.at(|| (fresh.forward.node(value).origin.clone(), String::new())))
}

const FROZEN: &str = "the compiled graph differs from eager code, because it has frozen a value of the host's";

fn frozen(node: &Node) -> Error {
    error!(Compile, "{FROZEN}, first here; pass it as an argument").at(|| (node.origin.clone(), String::new()))
}

/// The first node of `new` that `old` does not have in its place. A trace leaves the nodes of bodies in the graph too.
fn first_change<'a>(old: &Graph, new: &'a Graph) -> Option<&'a Node> {
    let is_same = |a: &Node, b: &Node| {
        let is_unique = a.op.needs_host() || matches!(a.op, Op::Custom(..));
        a.operands == b.operands && if is_unique { a.op.name() == b.op.name() } else { a.op == b.op }
    };
    let mut nodes = new.nodes.iter().enumerate();
    nodes.find(|(index, node)| old.nodes.get(*index).is_none_or(|old| !is_same(old, node))).map(|(_, node)| node)
}

impl Comparison<'_> {
    /// The first of the values that the program, whose outputs they are, gets wrong, and how.
    fn first_difference(&mut self, program: &Runnable, values: &[Value]) -> Result<Option<(Value, String)>> {
        let trace = self.bound.trace();
        let input = |(tensor, is_read): (&Tensor, &bool)| {
            let array = tensor.array()?;
            Ok(is_read.then(|| conformed(array, trace.device)).transpose()?.flatten().unwrap_or_else(|| array.clone()))
        };
        let (inputs, mut outputs) =
            (self.inputs.iter().zip(&trace.is_read).map(input).collect::<Result<Vec<_>>>()?, Vec::new());
        let late = Late { guards: &trace.late_guards, found: &mut Vec::new(), is_silent: true };
        self.attempt.again();
        match program
            .run(&self.bound.sizes, late, &Vec::from_iter(&inputs), &|_| false, &mut |array| outputs.push(array))
        {
            Ok(()) => {}
            Err(Stop::Missed) => return Ok(None),
            Err(Stop::Failed(error)) => return Err(error),
        }
        self.attempt.again();
        for (index, _) in self.fresh.live_nodes().filter(|(_, node)| node.op.is_ordered()) {
            self.replay.value(self.fresh, &self.inputs, Value::first(index))?;
        }
        for (&value, compiled) in values.iter().zip(&outputs) {
            let eager = self.replay.value(self.fresh, &self.inputs, value)?;
            if let Err(difference) = check_near(compiled, eager.array()?, self.tolerance) {
                return Ok(Some((value, difference.to_string())));
            }
        }
        Ok(None)
    }
}

fn check_near(compiled: &Array, eager: &Array, tolerance: f64) -> Result<()> {
    ensure!(compiled.ty() == eager.ty(), Shape, "it gives {}, not {}", compiled.ty(), eager.ty());
    let numbers = |array: &Array| Tensor::stored(array.clone()).to(crate::Device::CPU).cast(DType::F64).to_vec::<f64>();
    let (own, expected) = (numbers(compiled)?, numbers(eager)?);
    let scale = expected.iter().filter(|number| number.is_finite()).fold(1.0, |scale, number| number.abs().max(scale));
    let allowed = if eager.ty().dtype.is_float() { tolerance * scale } else { 0.0 };
    for (index, (own, expected)) in own.into_iter().zip(expected).enumerate() {
        let is_near = own == expected || own.is_nan() && expected.is_nan() || (own - expected).abs() <= allowed;
        ensure!(is_near, Value, "element {index} is {own}, not {expected}");
    }
    Ok(())
}
