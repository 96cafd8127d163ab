//! Holds a compiled graph against its own nodes, which are computed one operation at a time.

use super::execute::arrays_for;
use super::modes::Mode;
use super::trace::Bound;
use crate::backend::world::Attempt;
use crate::backend::{Array, Late, Runnable};
use crate::compiler::Role;
use crate::dtype::DType;
use crate::error::{Error, Result, ensure, error};
use crate::ir::{Graph, Node, Value};
use crate::tensor::Tensor;
use crate::tensor::replay::Replay;
use crate::tensor::tape::Suspension;
use crate::tensor::trace::Departure;

struct Comparison<'a> {
    bound: &'a Bound,
    inputs: Vec<Tensor>,
    found: &'a [i64],
    replay: Replay,
    attempt: &'a Attempt,
    tolerance: f64,
}

/// Compares the graph if the thread has asked for that. It changes nothing and prints nothing. What it gives must live until
/// the graph has run.
#[inline]
pub(super) fn if_asked(bound: &Bound, inputs: impl FnOnce() -> Vec<Tensor>, found: &[i64]) -> Result<Option<Attempt>> {
    let Mode::Compare(tolerance) = Mode::current() else { return Ok(None) };
    let (attempt, replay) = (Attempt::start(), Replay::new(found.into(), bound.trace().device).silent());
    Comparison { bound, inputs: inputs(), found, replay, attempt: &attempt, tolerance }.run()?;
    attempt.again();
    Ok(Some(attempt))
}

/// For a function that is compiled once, and whose code has left the path that would have served it.
pub(super) fn frozen(departure: &Departure) -> Error {
    let message = "the compiled graph differs from eager code, because `compile_once` has frozen a value of the host's";
    error!(Compile, "{message}, first here; pass it as an argument").at(|| (departure.origin.clone(), String::new()))
}

impl Comparison<'_> {
    #[cold]
    fn run(mut self) -> Result<()> {
        let (bound, trace, _suspension) = (self.bound, self.bound.trace(), Suspension::start());
        let Some((output, difference)) = self.first_difference(&bound.forward, &trace.forward.outputs)? else {
            return Ok(());
        };
        // With every value an output, the first that differs shows.
        let ports =
            |(node, definition): (usize, &Node)| (0..definition.types.len()).map(move |port| Value { node, port });
        let values: Vec<_> = trace.forward.live_nodes().flat_map(ports).collect();
        let graph = Graph { nodes: trace.forward.nodes.clone(), outputs: values.clone() };
        let compiled = trace.lower(&graph, &vec![Role::Argument; trace.roles.len()], &bound.sizes, bound.fixed());
        let found = self.first_difference(&Runnable::bind(trace.device, &compiled, &bound.sizes)?, &values)?;
        let (value, difference) = found.unwrap_or((output, difference));
        let error = error!(Compile, "the compiled graph differs from eager code, first here: {difference}");
        Err(error.at(|| (trace.forward.node(value).origin.clone(), String::new())))
    }

    /// The first of the values that the program, whose outputs they are, gets wrong, and how.
    fn first_difference(&mut self, program: &Runnable, values: &[Value]) -> Result<Option<(Value, String)>> {
        let (graph, mut outputs) = (&self.bound.trace().forward, Vec::new());
        let (inputs, late) = (
            arrays_for(self.bound.trace(), &self.inputs)?,
            Late { found: &mut self.found.into(), is_silent: true, guards: &[] },
        );
        self.attempt.again();
        let inputs = Vec::from_iter(inputs.iter().map(|array| &**array));
        program.run(&self.bound.sizes, late, &inputs, &|_| false, &mut |array| outputs.push(array))?;
        self.attempt.again();
        for (index, _) in graph.live_nodes().filter(|(_, node)| node.op.is_ordered()) {
            self.replay.value(graph, &self.inputs, Value::first(index))?;
        }
        for (&value, compiled) in values.iter().zip(&outputs) {
            let eager = self.replay.value(graph, &self.inputs, value)?;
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
    let (found, expected) = (numbers(compiled)?, numbers(eager)?);
    let scale = expected.iter().filter(|number| number.is_finite()).fold(1.0, |scale, number| number.abs().max(scale));
    let allowed = if eager.ty().dtype.is_float() { tolerance * scale } else { 0.0 };
    for (index, (number, expected)) in found.into_iter().zip(expected).enumerate() {
        let is_near =
            number == expected || number.is_nan() && expected.is_nan() || (number - expected).abs() <= allowed;
        ensure!(is_near, Value, "element {index} is {number}, not {expected}");
    }
    Ok(())
}
