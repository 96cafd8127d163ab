//! Reads a MindIR file into graphs whose nodes name their operands.

use super::operators::{self, Operator};
use super::run::STRUCTURE;
use super::schema::{self, Attribute, TensorProto, ValueInfo};
use crate::cell::Parameter;
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::io::Options;
use crate::io::graph::{GraphCell, GraphInput};
use crate::io::protobuf::{self, MAX_DEPTH, Neighbours, decode, each};
use crate::io::stored::Stored;
use bytes::Bytes;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

/// The operands that say how far a batch norm has come in its training.
const STATISTICS: std::ops::Range<usize> = 3..5;

/// A constant, or an attribute of a primitive.
pub(super) enum Literal {
    Integer(i64),
    Float(f64),
    Text(String),
    Tensor(Stored),
    Tuple(Vec<Literal>),
    /// The state before anything has been written.
    Token,
    Nothing,
}

pub(super) struct Primitive {
    pub name: String,
    /// Without one, it is part of the graph's structure.
    pub operator: Option<Operator>,
    pub attributes: FxHashMap<String, Literal>,
}

pub(super) enum Work {
    /// The one of the node's name.
    Constant,
    Primitive(Arc<Primitive>),
    /// Of the graph or the value of this name.
    Call(String),
}

pub(super) struct Node {
    pub name: String,
    pub work: Work,
    pub operands: Vec<String>,
}

impl Node {
    fn called(&self) -> Option<&String> {
        if let Work::Call(called) = &self.work { Some(called) } else { None }
    }
}

pub(super) struct Graph {
    pub inputs: Vec<String>,
    pub nodes: Vec<Node>,
    pub output: String,
}

pub(super) struct Model {
    pub entry: Graph,
    pub functions: FxHashMap<String, Graph>,
    /// The position of each weight among the parameters.
    pub weights: FxHashMap<String, usize>,
    /// A constant is written once, in the first graph that uses it, and any other may read it.
    pub constants: FxHashMap<String, Literal>,
    /// The graphs from which calls lead to a cycle, which is how a loop is written.
    pub looping: FxHashSet<String>,
    pub assigns: bool,
    pub outputs: usize,
}

fn dtype(code: i32) -> Result<DType> {
    if code == 17 { Ok(DType::F64) } else { protobuf::dtype(code.into()) }
}

fn stored(tensor: &TensorProto, neighbours: &mut Neighbours) -> Result<Stored> {
    ensure!(tensor.compression == 0, Format, "`{}` is compressed, which is not supported", tensor.name);
    ensure!(tensor.quantization.is_empty(), Format, "`{}` is quantized, which is not supported", tensor.name);
    let external = tensor
        .external_data
        .as_ref()
        .map(|external| neighbours.read(&external.location, external.offset, Some(external.length)));
    Stored::new(
        &tensor.name,
        dtype(tensor.data_type)?,
        &tensor.dims,
        external.unwrap_or_else(|| Ok(tensor.raw_data.clone()))?,
    )
}

fn literal(attribute: &Attribute, neighbours: &mut Neighbours, depth: usize) -> Result<Literal> {
    ensure!(depth <= MAX_DEPTH, Format, "its tuples nest more than {MAX_DEPTH} deep");
    // Inside a tuple, a scalar is in the field for several.
    Ok(match attribute.kind {
        1 | 10 | 16 => Literal::Float(attribute.floats.first().copied().unwrap_or(attribute.f).into()),
        11 => Literal::Float(attribute.doubles.first().copied().unwrap_or(attribute.d)),
        2..=7 | 9 | 12 | 13 => Literal::Integer(attribute.ints.first().copied().or(attribute.i).unwrap_or(0)),
        8 => Literal::Text(String::from_utf8_lossy(attribute.strings.first().unwrap_or(&attribute.s)).into()),
        19 => match attribute.tensors.first().map(decode::<TensorProto>).transpose()? {
            Some(tensor)
                if !tensor.raw_data.is_empty() || tensor.external_data.is_some() || tensor.dims.contains(&0) =>
            {
                Literal::Tensor(stored(&tensor, neighbours)?.detached())
            }
            // A type alone is written as a tensor without elements.
            Some(tensor) => Literal::Integer(dtype(tensor.data_type).map_or(0, super::call::type_code)),
            None => Literal::Nothing,
        },
        20 | 21 => Literal::Tuple(
            each(&attribute.values).map(|value| literal(&value?, neighbours, depth + 1)).collect::<Result<_>>()?,
        ),
        23 | 24 => Literal::Token,
        _ => Literal::Nothing,
    })
}

/// The number of tensors in a result of this type.
fn leaves(ty: &Attribute, depth: usize) -> Result<usize> {
    ensure!(depth <= MAX_DEPTH, Format, "its tuples nest more than {MAX_DEPTH} deep");
    if matches!(ty.kind, 20 | 21) {
        each(&ty.values).map(|attribute| leaves(&attribute?, depth + 1)).sum()
    } else {
        Ok(1)
    }
}

struct Reader<'a> {
    neighbours: Neighbours<'a>,
    primitives: FxHashMap<String, Arc<Primitive>>,
    constants: FxHashMap<String, Literal>,
}

impl Reader<'_> {
    /// Also gives the number of its outputs.
    fn graph(&mut self, graph: &schema::Graph) -> Result<(Graph, usize)> {
        let names = |list| each::<ValueInfo>(list).map(|info| Ok(info?.name)).collect::<Result<Vec<_>>>();
        let output =
            names(&graph.outputs)?.pop().ok_or_else(|| error!(Format, "the graph `{}` has no output", graph.name))?;
        let (mut nodes, mut outputs) = (Vec::new(), 1);
        for node in each::<schema::Node>(&graph.nodes) {
            let schema::Node { inputs: operands, outputs: mut names, op_type, attributes, .. } = node?;
            let name = names.pop().ok_or_else(|| error!(Format, "a node of `{}` has no name", graph.name))?;
            let attribute = |wanted| {
                each::<Attribute>(&attributes)
                    .find(|attribute| attribute.as_ref().map_or(true, |item| item.name == wanted))
                    .transpose()
            };
            let work = match (op_type.strip_prefix("REF::"), attribute("value")?) {
                (Some(called), _) => self
                    .primitives
                    .get(called)
                    .map_or_else(|| Work::Call(called.into()), |primitive| Work::Primitive(primitive.clone())),
                (None, Some(value)) if op_type == "Constant" => {
                    self.constants.insert(name.clone(), literal(&value, &mut self.neighbours, 0)?);
                    Work::Constant
                }
                (None, _) => {
                    return Err(error!(
                        Format,
                        "the node `{name}` is a `{op_type}`, as only MindSpore before 2.0 writes; export it again"
                    ));
                }
            };
            if name == output {
                // Our own files declare no types, and their tuples do not nest.
                let untyped = if matches!(&work, Work::Primitive(primitive) if primitive.name == "MakeTuple") {
                    operands.len()
                } else {
                    1
                };
                outputs = attribute("shape")?.or(attribute("value")?).map_or(Ok(untyped), |ty| leaves(&ty, 0))?;
            }
            nodes.push(Node { name, work, operands });
        }
        Ok((Graph { inputs: names(&graph.inputs)?, nodes, output }, outputs))
    }
}

pub(in crate::io) fn load(bytes: Bytes, path: &Path, options: &Options) -> Result<GraphCell> {
    let file: schema::Model = decode(&bytes)?;
    let entry: schema::Graph =
        decode(&file.graph.ok_or_else(|| error!(Format, "it has no graph, so it is not a whole MindIR file"))?)?;
    ensure!(file.little_endian != Some(false), Format, "it was written on a big-endian machine");
    let (mut reader, mut missing) = (
        Reader {
            neighbours: Neighbours::new(path, options.clone()),
            primitives: FxHashMap::default(),
            constants: FxHashMap::default(),
        },
        BTreeSet::new(),
    );
    for primitive in each::<schema::Primitive>(&file.primitives) {
        let schema::Primitive { name: key, op_type: name, attributes, .. } = primitive?;
        let attribute = |item: Result<Attribute>| {
            item.and_then(|attribute| Ok((attribute.name.clone(), literal(&attribute, &mut reader.neighbours, 0)?)))
        };
        let (attributes, operator) = (each(&attributes).map(attribute).collect::<Result<_>>()?, operators::find(&name));
        missing.extend((operator.is_none() && !STRUCTURE.contains(&&*name)).then(|| name.clone()));
        reader.primitives.insert(key, Arc::new(Primitive { name, operator, attributes }));
    }
    protobuf::check_supported(missing)?;

    let function =
        |item: Result<schema::Graph>| item.and_then(|graph| Ok((graph.name.clone(), reader.graph(&graph)?.0)));
    let functions = each(&file.functions).map(function).collect::<Result<_>>()?;
    let (graph, outputs) = reader.graph(&entry)?;
    let assigns = reader.primitives.values().any(|value| value.name.starts_with("Assign"));
    let looping = looping(&functions);
    let mut model = Model {
        entry: graph,
        functions,
        looping,
        weights: FxHashMap::default(),
        constants: reader.constants,
        assigns,
        outputs,
    };
    let short =
        |name: &str| name.strip_prefix(&entry.name).and_then(|rest| rest.strip_prefix(':')).unwrap_or(name).to_owned();
    let (statistics, mut parameters) = (statistics(&model), Vec::new());
    for weight in each::<TensorProto>(&entry.parameters) {
        let weight = weight?;
        let value = stored(&weight, &mut reader.neighbours)?.tensor()?;
        let parameter =
            if statistics.contains(&weight.name) { Parameter::frozen(value) } else { Parameter::new(value) };
        model.weights.insert(weight.name.clone(), parameters.len());
        parameters.push((if weight.ref_key.is_empty() { short(&weight.name) } else { weight.ref_key }, parameter));
    }
    check_names(&model)?;

    let input = |info: Result<ValueInfo>| {
        let info = info?;
        let ty: TensorProto =
            decode(info.tensors.first().ok_or_else(|| error!(Format, "the input `{}` is not a tensor", info.name))?)?;
        let shape = (ty.dims != [-2]).then(|| ty.dims.iter().map(|&size| size.try_into().ok()).collect());
        Ok(GraphInput { name: short(&info.name), dtype: dtype(ty.data_type)?, shape })
    };
    let output = short(&model.entry.output).trim_start_matches('#').to_owned();
    let outputs = (0..outputs).map(|at| if outputs == 1 { output.clone() } else { format!("{output}.{at}") }).collect();
    GraphCell::new(model, parameters, each(&entry.inputs).map(input).collect::<Result<_>>()?, outputs)
}

/// What is left when the graphs that call none of the rest have been taken away, again and again.
fn looping(functions: &FxHashMap<String, Graph>) -> FxHashSet<String> {
    let (mut callers, mut counts) = (FxHashMap::<&String, Vec<&String>>::default(), FxHashMap::default());
    for (name, graph) in functions {
        let named = graph.nodes.iter().flat_map(|node| node.operands.iter().chain(node.called()));
        let called = named
            .filter(|text| functions.contains_key(*text))
            .inspect(|text| callers.entry(text).or_default().push(name));
        counts.insert(name, called.count());
    }
    let mut ended = Vec::from_iter(counts.iter().filter(|(_, count)| **count == 0).map(|(name, _)| *name));
    while let Some(name) = ended.pop() {
        for caller in callers.remove(name).unwrap_or_default() {
            let count = counts.entry(caller).or_default();
            *count -= 1;
            ended.extend((*count == 0).then_some(caller));
        }
    }
    counts.into_iter().filter(|(_, count)| *count > 0).map(|(name, _)| name.clone()).collect()
}

/// The weights that are state, and not to be trained: the statistics of batch norms, and whatever is assigned.
fn statistics(model: &Model) -> FxHashSet<String> {
    let nodes = || model.functions.values().chain([&model.entry]).flat_map(|graph| &graph.nodes);
    let is = |node: &Node, start: &str| matches!(&node.work, Work::Primitive(primitive) if primitive.name.starts_with(start));
    let loads: FxHashMap<_, _> =
        nodes().filter(|node| is(node, "Load")).filter_map(|node| Some((&node.name, node.operands.first()?))).collect();
    let state = nodes().filter_map(|node| {
        node.operands.get(if is(node, "BatchNorm") { STATISTICS } else { 0..usize::from(is(node, "Assign")) })
    });
    state.flatten().map(|name| loads.get(name).copied().unwrap_or(name).clone()).collect()
}

/// Refuses an entry graph that reads what it has not computed by then.
fn check_names(Model { entry, functions, weights, constants, .. }: &Model) -> Result<()> {
    let mut known =
        FxHashSet::from_iter(entry.inputs.iter().chain(functions.keys()).chain(weights.keys()).chain(constants.keys()));
    for node @ Node { name, operands, .. } in &entry.nodes {
        if let Some(unknown) = operands.iter().chain(node.called()).find(|operand| !known.contains(operand)) {
            return Err(error!(
                Format,
                "`{name}` uses `{unknown}` before anything gives it: the file is cut short or has a cycle"
            ));
        }
        known.insert(name);
    }
    ensure!(known.contains(&entry.output), Format, "nothing gives the output `{}`", entry.output);
    Ok(())
}
