//! Traces a cell for a file.

use super::GraphInput;
use super::target::Files;
use crate::backend::Device;
use crate::cell::state::{Snapshot, Transaction, read_together};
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
    pub sources: Vec<Source>,
    pub outputs: Vec<String>,
    pub updated: Vec<usize>,
    pub guards: Vec<Guard>,
    pub symbol_names: Vec<String>,
}

/// A parameter with its name and whether it is trained, or else a tensor that the cell holds.
pub(in crate::io) struct Source {
    pub parameter: Option<(String, bool)>,
    pub value: Tensor,
}

fn named(what: &str, given: Option<&Vec<String>>, own: Vec<String>) -> Result<Vec<String>> {
    let Some(given) = given else { return Ok(own) };
    let are_distinct = given.iter().enumerate().all(|(at, name)| !name.is_empty() && !given[..at].contains(name));
    ensure!(
        given.len() == own.len() && are_distinct,
        Value,
        "the {what} has {} tensors, which need as many different names, not {given:?}",
        own.len()
    );
    Ok(given.clone())
}

pub(super) fn capture<In: Argument + Output + 'static, Out: Output>(
    origin: &Origin,
    cell: &(impl Construct<In, Out> + ?Sized),
    example: &In,
    options: &Options,
) -> Result<Captured> {
    // A trace knows its inputs by their handles, and an example may have one tensor twice.
    let example = Parts::of(example);
    let example: In = example.with(example.tensors().map(Tensor::stop_gradient)).build();
    capture_call(origin, &cell, &example, options, &|| Parts::of(&cell.call(&example)))
}

fn capture_call(
    origin: &Origin,
    cell: &dyn crate::Cell,
    example: &dyn Argument,
    options: &Options,
    call: &dyn Fn() -> Parts,
) -> Result<Captured> {
    let (parameters, mut snapshot, mut held) = (cell.get_parameters(), Snapshot::default(), Vec::new());
    let (mut names, mut tensors) = (Vec::new(), Vec::new());
    walk_with_paths(example, &mut |item, path| {
        if let Item::Tensor(tensor) = item {
            names.push(if path.is_empty() { "input".into() } else { format!("input.{path}") });
            tensors.push(tensor.clone());
        }
    });
    walk(cell, &mut |item| match item {
        Item::Tensor(tensor) | Item::Constant(tensor, _) => held.push(tensor.clone()),
        Item::Mode(mode) => _ = snapshot.flags.insert(mode.0.identity(), mode.is_training()),
        Item::Settings(settings) => _ = snapshot.flags.insert(settings.0.identity(), false),
        Item::Parameter(own) => _ = snapshot.flags.insert(own.flag().identity(), own.requires_grad()),
        _ => {}
    });
    let values = read_together(&parameters);
    snapshot.values = parameters.iter().map(|own| own.identity()).zip(values.iter().cloned()).collect();
    let given = tensors.iter().map(|own| (own, true)).chain(values.iter().chain(&held).map(|own| (own, false)));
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
        Tracing::start(&Vec::from_iter(given), device)?.for_target(Files)
    };
    let (suspension, tracing, transaction) =
        (Suspension::for_export(), origin.run(start)?, Transaction::over(snapshot));
    let result = call();
    let writes = transaction.into_writes();
    origin.run(|| {
        result.error().map_or(Ok(()), Err)?;
        let results = Vec::from_iter(result.pieces.iter().filter_map(|piece| match piece {
            Piece::Tensor(tensor) => Some(tensor.clone()),
            Piece::Dim(size) => Some(Tensor::from(*size)),
            Piece::Parameter(parameter) => Some(parameter.value()),
            Piece::Plain(_) => None,
        }));
        let outputs = results
            .iter()
            .chain(writes.iter().map(|(_, value)| value))
            .map(|own| trace::with(|recorder| recorder.value(own)));
        let outputs = outputs.collect::<Result<Vec<_>>>()?;
        let (recorded, symbols) = tracing.finish();
        drop(suspension);
        give_back_draws(recorded.draws);
        recorded.broken.map_or(Ok(()), |broken| Err(error!(Compile, "the cell must be one graph, but {broken}")))?;

        let mut graph = Graph { outputs, ..recorded.graph.map_sizes(&|size| symbols.resolve(size)) };
        let needed = graph.needed_for(&graph.outputs);
        graph.outputs.extend(recorded.checked.iter().filter(|value| !needed[value.node]));
        let (mut inputs, mut symbol_names) = (Vec::new(), Vec::new());
        for (name, tensor) in named("input", options.input_names.as_ref(), names)?.into_iter().zip(&tensors) {
            let fixed =
                |axis| symbols.resolve(&Size::symbol(symbol_names.len() + axis)).constant().map(|size| size as usize);
            let shape = Some((0..tensor.rank()).map(fixed).collect());
            symbol_names.extend((0..tensor.rank()).map(|axis| format!("{name}.dim({axis})")));
            inputs.push(GraphInput { name, dtype: tensor.dtype(), shape });
        }
        symbol_names.extend((1..=symbols.examples.len() - symbol_names.len()).map(|number| format!("found{number}")));
        let source = |(at, value): (usize, &Tensor)| {
            let parameter = parameters.get(at).map(|own| (parameters.names()[at].clone(), own.requires_grad()));
            Source { parameter, value: value.clone() }
        };
        let own_names =
            (0..results.len()).map(|at| if results.len() == 1 { "output".into() } else { format!("output.{at}") });
        let position = |(written, _): &(_, _)| parameters.iter().position(|own| own == written);
        Ok(Captured {
            graph: legalized(graph, &Files),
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
