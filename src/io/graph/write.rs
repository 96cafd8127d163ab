//! From a traced graph to our own format.

use super::capture::Captured;
use super::format::{self, Body, Constraint, Input, Model, Operation, Relation, Weight, Window};
use crate::backend::{Array, Device};
use crate::dtype::Number;
use crate::error::{Result, ensure, error};
use crate::io::stored::{Contents, Unwritten};
use crate::ir::{self, Collective, Exchange, Extreme, Graph, Op, Reduction, Span, Trips};
use crate::shape::guards::Sign;
use crate::shape::{Size, Sizes};

/// Only the part of a `rank` can have collectives.
pub(super) fn encode(captured: &Captured, rank: Option<[usize; 2]>) -> Result<Contents<Unwritten>> {
    let Captured { graph, inputs, sources, outputs, updated, guards, symbol_names } = captured;
    let (mut writer, mut parameters, mut steps) = (Writer(Contents::default(), rank.is_some()), Vec::new(), Vec::new());
    for source in sources {
        match source.parameter.clone() {
            Some((name, trainable)) => {
                writer.0.tensors.insert(name.clone(), Unwritten::of(&source.value)?);
                parameters.push(Weight { name, trainable });
            }
            None => steps.push((writer.constant(Unwritten::of(&source.value)?), Vec::new())),
        }
    }
    let input = |item: &super::GraphInput| Input {
        name: item.name.clone(),
        dtype: item.dtype.to_string(),
        shape: item.shape.clone().unwrap_or_default(),
    };
    let constraints = guards.iter().map(|guard| Constraint {
        size: guard.size.formula(),
        is: match guard.sign {
            Sign::Zero => Relation::Zero,
            Sign::NotZero => Relation::NotZero,
            Sign::NotNegative => Relation::NotNegative,
        },
        after: guard.waits_for,
        text: guard.describe(&|symbol| symbol_names[symbol].clone()),
    });
    let mut body = writer.body(graph, inputs.len() + sources.len())?;
    body.steps.splice(0..0, steps);
    let (inputs, constraints) = (inputs.iter().map(input).collect(), constraints.collect());
    let model =
        Model { inputs, parameters, outputs: outputs.clone(), updated: updated.clone(), constraints, rank, body };
    let (text, mut contents) = (serde_json::to_string(&model).map_err(|cause| error!(Format, "{cause}"))?, writer.0);
    ensure!(
        serde_json::from_str::<Model>(&text).is_ok(),
        Format,
        "its control flow or its sizes nest too deeply to be read again"
    );
    contents.texts = [(format::GRAPH.into(), text), (format::GRAPH_VERSION.into(), format::VERSION.to_string())].into();
    Ok(contents)
}

/// With whether it takes collectives.
struct Writer(Contents<Unwritten>, bool);

fn number(number: Number) -> String {
    match number {
        Number::Float(float) => format!("{float:?}"),
        Number::Int(integer) => integer.to_string(),
        Number::Bool(truth) => u8::from(truth).to_string(),
    }
}

fn window(symbolic: &ir::Window<Size>, groups: usize) -> Window {
    let ir::Window { kernel, stride, dilation, before, after } = symbolic.map(Size::formula);
    Window { kernel, stride, dilation, groups, before, after }
}

impl Writer {
    /// The parameters come first, and one may have a name like a constant's.
    fn constant(&mut self, tensor: Unwritten) -> Operation {
        let mut names = (self.0.tensors.len()..).map(|number| format!("#{number}"));
        let name = names.find(|name| !self.0.tensors.contains_key(name)).unwrap_or_default();
        self.0.tensors.insert(name.clone(), tensor);
        Operation::Constant(name)
    }

    fn body(&mut self, graph: &Graph, inputs: usize) -> Result<Body> {
        let (mut steps, mut next) = (Vec::new(), inputs);
        let outputs = graph.interpret(&Vec::from_iter(0..inputs), |node, operands| {
            let operands = Vec::from_iter(operands.iter().copied().copied());
            let (operation, count) = match &node.op {
                op @ Op::Custom(count, _) if op.section().is_some() => return Ok(operands[..*count].into()),
                Op::Observe(_) => return Ok(operands.into()),
                // Their other results serve only the gradient kernels, which an export does without.
                Op::Heavy(heavy) => (node.origin.run(|| heavy_operation(heavy, &node.types[0].shape))?, 1),
                op => (node.origin.run(|| self.operation(op, operands.len()))?, node.types.len()),
            };
            steps.push((operation, if matches!(node.op, Op::Random { .. }) { Vec::new() } else { operands }));
            next += count;
            Ok((next - count..next).collect())
        })?;
        Ok(Body { steps, outputs })
    }

    fn operation(&mut self, op: &Op, operands: usize) -> Result<Operation> {
        use Operation as O;
        let sizes = |sizes: &Sizes| sizes.iter().map(Size::formula).collect();
        let unwritten = || error!(Format, "a file cannot hold the operation `{}`", op.name());
        Ok(match op {
            Op::Constant(literal) => {
                self.constant(Array::from_bytes(Device::CPU, literal.ty.clone(), &literal.bytes)?.into())
            }
            Op::Fill(value, ty) => {
                O::Fill { value: number(*value), dtype: ty.dtype.to_string(), shape: sizes(&ty.shape) }
            }
            Op::SizeValue(size) => O::Size(size.formula()),
            Op::Iota(len) => O::Iota(len.formula()),
            Op::Random { shape, .. } => O::Random(sizes(shape)),
            Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Select => {
                O::Elementwise(format::elementwise_name(op).ok_or_else(unwritten)?.into())
            }
            Op::Cast(dtype) => O::Cast(dtype.to_string()),
            Op::StopGradient => O::StopGradient,
            Op::Barrier | Op::Copy => O::Identity,
            Op::Reshape(shape) => O::Reshape(sizes(shape)),
            Op::Permute(axes) => O::Permute(axes.to_vec()),
            Op::Broadcast(shape) => O::Broadcast(sizes(shape)),
            Op::Slice(Span { axis, start, step, len }) => {
                O::Slice { axis: *axis, start: start.formula(), step: *step, len: len.formula() }
            }
            Op::Unslice(Span { axis, start, step, len }) => {
                O::Unslice { axis: *axis, start: start.formula(), step: *step, len: len.formula() }
            }
            Op::Concat(axis) => O::Concat(*axis),
            Op::Append => O::Append,
            Op::Reduce(Reduction::Sum, axes, _) => O::Sum(axes.to_vec()),
            Op::Reduce(Reduction::Prod, axes, _) => O::Prod(axes.to_vec()),
            Op::Reduce(Reduction::Max, axes, _) => O::Max(axes.to_vec()),
            Op::Reduce(Reduction::Min, axes, _) => O::Min(axes.to_vec()),
            Op::ArgReduce(Extreme::Max, axis) => O::Argmax(*axis),
            Op::ArgReduce(Extreme::Min, axis) => O::Argmin(*axis),
            Op::CumulativeSum => O::Cumsum,
            Op::ArgSort(extreme, len) => O::Argsort { descending: *extreme == Extreme::Max, len: len.formula() },
            Op::IndexSelect(axis) => O::IndexSelect(*axis),
            Op::IndexAdd(axis) => O::IndexAdd(*axis),
            Op::Gather(axis) => O::Gather(*axis),
            Op::ScatterAdd(axis) => O::ScatterAdd(*axis),
            Op::PutRows => O::PutRows,
            Op::Nonzero(len) => O::Nonzero(len.formula()),
            Op::Bind(symbol) => O::Bind(*symbol),
            Op::Print(label) => O::Print(label.to_string()),
            Op::Custom(results, _) => O::Bprop(*results),
            Op::Cond(cond) => {
                let [if_true, if_false] = &cond.branches;
                O::Cond {
                    results: cond.results,
                    if_true: self.body(if_true, operands - 1)?,
                    if_false: self.body(if_false, operands - 1)?,
                }
            }
            Op::Loop(iteration) => {
                let (&ir::Loop { carries, scanned, stacked, .. }, body) =
                    (&**iteration, self.body(&iteration.body, operands + 1)?);
                match &iteration.trips {
                    Trips::Count(len) => O::Scan { len: len.formula(), carries, scanned, stacked, body },
                    Trips::While(symbol) => O::While { symbol: *symbol, carries, stacked, body },
                }
            }
            Op::Collective(Collective {
                exchange: exchange @ (Exchange::Sum | Exchange::Gather(_)), group, ..
            }) if self.1 => {
                O::Collective { sums: *exchange == Exchange::Sum, stride: group.stride as usize, ranks: group.size() }
            }
            Op::Input(_) | Op::Observe(_) | Op::Region(_) | Op::Heavy(_) | Op::Collective(_) => return Err(unwritten()),
        })
    }
}

fn heavy_operation(heavy: &ir::Heavy, result: &Sizes) -> Result<Operation> {
    use Operation as O;
    let attributes = heavy.attributes();
    let float = |name| number(Number::Float(attributes.number(name)));
    let pool = || window(attributes.window("window"), 1);
    let conv = || window(attributes.window("window"), attributes.count("groups") as usize);
    Ok(match heavy.name() {
        "matmul" => O::Matmul,
        "softmax" => O::Softmax,
        "log_softmax" => O::LogSoftmax,
        "normalize" => O::Normalize(float("epsilon")),
        "cross_entropy" => O::CrossEntropy,
        "attention" => O::Attention { scale: float("scale"), causal: attributes.flag("causal") },
        "conv" => O::Conv(conv()),
        "conv_input_gradient" => O::ConvTranspose(conv(), result.iter().map(Size::formula).collect()),
        "max_pool" => O::MaxPool(pool()),
        "sum_pool" => O::SumPool(pool()),
        name => return Err(error!(Format, "a file cannot hold the operation `{name}`")),
    })
}
