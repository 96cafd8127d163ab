//! Traces a cell for a file.

use super::GraphInput;
use super::obfuscate::{scrambled, secret_tensor};
use super::target::Files;
use crate::backend::Device;
use crate::cell::state::{Snapshot, Transaction, read_together, with_values};
use crate::cell::{Argument, Item, Output, Parts, Piece, walk, walk_with_paths};
use crate::compiler::legalized;
use crate::error::{Origin, Result, ensure, error};
use crate::io::Options;
use crate::ir::Graph;
use crate::nn::Construct;
use crate::ops::give_back_draws;
use crate::shape::Size;
use crate::shape::guards::{Guard, current_trace};
use crate::tensor::Tensor;
use crate::tensor::tape::Suspension;
use crate::tensor::trace::{self, Tracing};

/// The graph takes `inputs`, whose axes are the first symbols, and then `sources`. It gives `outputs`, the new values of the
/// sources that are `updated`, and then the values whose errors and effects count.
pub(in crate::io) struct Captured {
    pub graph: Graph,
    pub inputs: Vec<GraphInput>,
    pub sources: Vec<HeldValue>,
    pub outputs: Vec<String>,
    pub updated: Vec<usize>,
    pub guards: Vec<Guard>,
    pub symbol_names: Vec<String>,
}

#[cfg(any(feature = "mindspore", feature = "onnx"))]
impl Captured {
    /// For a format that has no state, and one set of names, of which those that start with `#` are ours.
    pub fn check_for(&self, format: &str) -> Result<()> {
        ensure!(
            self.updated.is_empty(),
            Format,
            "{format} cannot hold a cell that assigns its parameters; export it in evaluation mode"
        );
        let (mut names, weights) = (
            rustc_hash::FxHashSet::default(),
            self.sources.iter().filter_map(|source| Some(&source.parameter.as_ref()?.0)),
        );
        for name in self.inputs.iter().map(|input| &input.name).chain(&self.outputs).chain(weights) {
            ensure!(
                names.insert(name) && !name.starts_with('#'),
                Value,
                "`{name}` is already the name of something else; give the inputs and outputs other names"
            );
        }
        Ok(())
    }
}

/// A parameter with its name and whether it is trained, or else a tensor that the cell holds.
pub(in crate::io) struct HeldValue {
    pub parameter: Option<(String, bool)>,
    pub value: Tensor,
}

fn named(what: &str, given: Option<&Vec<String>>, defaults: Vec<String>) -> Result<Vec<String>> {
    let Some(given) = given else { return Ok(defaults) };
    let are_distinct = given.iter().enumerate().all(|(at, name)| !name.is_empty() && !given[..at].contains(name));
    ensure!(
        given.len() == defaults.len() && are_distinct,
        Value,
        "the {what} has {} tensors, which need as many different names, not {given:?}",
        defaults.len()
    );
    Ok(given.clone())
}

pub(super) fn capture<In: Argument + Output + 'static, Out: Output>(
    origin: &Origin,
    cell: &(impl Construct<In, Out> + ?Sized),
    example: &In,
    options: &Options,
    target: Files,
) -> Result<Captured> {
    // A trace knows its inputs by their handles, and an example may have one tensor twice.
    let example = Parts::of(example);
    let example: In = example.with(example.tensors().map(Tensor::stop_gradient)).build();
    capture_call(origin, &cell, &example, options, target, &|| Parts::of(&cell.call(&example)))
}

fn capture_call(
    origin: &Origin,
    cell: &dyn crate::Cell,
    example: &dyn Argument,
    options: &Options,
    target: Files,
    call: &dyn Fn() -> Parts,
) -> Result<Captured> {
    let (parameters, mut held) = (cell.get_parameters(), Vec::new());
    let (mut names, mut tensors) = (Vec::new(), Vec::new());
    walk_with_paths(example, &mut |item, path| {
        if let Item::Tensor(tensor) = item {
            names.push(if path.is_empty() { "input".into() } else { format!("input.{path}") });
            tensors.push(tensor.clone());
        }
    });
    walk(cell, &mut |item| {
        if let Item::Tensor(tensor) | Item::Constant(tensor, _) = item {
            held.push(tensor.clone());
        }
    });
    let (mut values, secret) = (read_together(&parameters), options.secret.map(secret_tensor));
    let mut names = origin.run(|| named("input", options.input_names.as_ref(), names))?;
    if let Some(secret) = &secret {
        let hide =
            |(number, value): (usize, &Tensor)| origin.run(|| scrambled(value, number, secret, false).into_checked());
        values = values.iter().enumerate().map(hide).collect::<Result<_>>()?;
        names.push("secret".into());
        tensors.push(secret.clone());
    }
    let snapshot = Snapshot::of(cell, &parameters, &values);
    let given =
        tensors.iter().map(|tensor| (tensor, true)).chain(values.iter().chain(&held).map(|tensor| (tensor, false)));
    let start = || {
        ensure!(current_trace().is_none(), Compile, "a cell cannot be exported inside #[jit]");
        parameters.check_names()?;
        let is_plain = !tensors.iter().chain(&values).chain(&held).any(Tensor::is_quantized);
        ensure!(
            is_plain,
            Format,
            "a graph file cannot hold quantised tensors; `dequantize` the cell, or save its weights alone"
        );
        let device = tensors.iter().chain(&values).next().map_or(Device::CPU, Tensor::device);
        Tracing::start(&Vec::from_iter(given), device)?.for_target(target)
    };
    let (suspension, tracing, transaction) =
        (Suspension::for_export(), origin.run(start)?, Transaction::over(snapshot));
    let result = match &secret {
        None => call(),
        Some(secret) => origin.run(|| {
            let secret = secret.reshape([4]);
            let plain = values.iter().enumerate().map(|(number, value)| scrambled(value, number, &secret, true));
            with_values(parameters.iter().zip(plain), || Ok(call()))
        })?,
    };
    let writes = transaction.into_writes();
    origin.run(|| {
        result.error().map_or(Ok(()), Err)?;
        ensure!(
            secret.is_none() || writes.is_empty(),
            Value,
            "a cell that assigns its parameters cannot be obfuscated"
        );
        let results = Vec::from_iter(result.pieces.iter().filter_map(|piece| match piece {
            Piece::Tensor(tensor) => Some(tensor.clone()),
            Piece::Dim(size) => Some(Tensor::from(*size)),
            Piece::Parameter(parameter) => Some(parameter.value()),
            Piece::Plain(_) => None,
        }));
        let outputs = results
            .iter()
            .chain(writes.iter().map(|(_, value)| value))
            .map(|tensor| trace::with(|recorder| recorder.value(tensor)));
        let outputs = outputs.collect::<Result<Vec<_>>>()?;
        let (recorded, symbols) = tracing.finish();
        drop(suspension);
        give_back_draws(recorded.draws);
        recorded.broken.map_or(Ok(()), |broken| Err(error!(Compile, "the cell must be one graph, but {broken}")))?;

        let mut graph = Graph { outputs, ..recorded.graph.map_sizes(&|size| symbols.resolve(size)) };
        let needed = graph.needed_for(&graph.outputs);
        graph.outputs.extend(recorded.checked.iter().filter(|value| !needed[value.node]));
        let (mut inputs, mut symbol_names) = (Vec::new(), Vec::new());
        for (name, tensor) in names.into_iter().zip(&tensors) {
            let fixed =
                |axis| symbols.resolve(&Size::symbol(symbol_names.len() + axis)).constant().map(|size| size as usize);
            let shape = Some((0..tensor.rank()).map(fixed).collect());
            symbol_names.extend((0..tensor.rank()).map(|axis| format!("{name}.dim({axis})")));
            inputs.push(GraphInput { name, dtype: tensor.dtype(), shape });
        }
        symbol_names.extend((1..=symbols.examples.len() - symbol_names.len()).map(|number| format!("found{number}")));
        let source = |(at, value): (usize, &Tensor)| {
            let parameter =
                parameters.get(at).map(|parameter| (parameters.names()[at].clone(), parameter.requires_grad()));
            HeldValue { parameter, value: value.clone() }
        };
        let own_names =
            (0..results.len()).map(|at| if results.len() == 1 { "output".into() } else { format!("output.{at}") });
        let position = |(written, _): &(_, _)| parameters.iter().position(|parameter| parameter == written);
        Ok(Captured {
            graph: legalized(graph, &target),
            inputs,
            sources: recorded.inputs[tensors.len()..].iter().enumerate().map(source).collect(),
            outputs: named("output", options.output_names.as_ref(), own_names.collect())?,
            updated: writes
                .iter()
                .map(position)
                .collect::<Option<_>>()
                .ok_or_else(|| error!(Compile, "the cell assigns a parameter that is not its own"))?,
            guards: symbols.guards,
            symbol_names,
        })
    })
}
