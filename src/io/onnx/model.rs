//! Reads an ONNX file into nodes in the order in which they run, and runs them.

use super::call::{Call, Operator, Setting, Value};
use super::file::File;
use super::known::{self, Known};
use super::schema::{self, Attribute, Dimension, Entry, Opset, ShapeProto, TensorProto, ValueInfo};
use super::{arrange, math, pointwise, windows};
use crate::backend::Device;
use crate::cell::Parameter;
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::io::extent::Extent;
use crate::io::graph::{GraphCell, GraphInput, Program};
use crate::io::protobuf::{self, Neighbours, decode, each};
use crate::io::stored::Stored;
use crate::tensor::Tensor;
use bytes::Bytes;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;
use std::path::Path;

const OLDEST_OPSET: i64 = 11;
/// Raising it means comparing each imported operator with its new versions.
const NEWEST_OPSET: i64 = 29;

pub(super) struct Node {
    pub name: String,
    pub op_type: String,
    operator: Operator,
    pub settings: FxHashMap<String, Setting>,
    /// An empty name leaves one out.
    inputs: Vec<String>,
    pub outputs: Vec<String>,
}

struct Model {
    opset: i64,
    inputs: Vec<String>,
    weights: Vec<String>,
    constants: Vec<(String, Stored)>,
    nodes: Vec<Node>,
    /// For each node, the values that nothing needs after it.
    last_uses: Vec<Vec<String>>,
    outputs: Vec<String>,
}

fn stored(tensor: &TensorProto, neighbours: &mut Neighbours) -> Result<Stored> {
    let dtype =
        protobuf::dtype(tensor.data_type.into()).map_err(|error| error.prefixed(&format_args!("`{}`", tensor.name)))?;
    let narrowed =
        |words: &[u8], width| words.chunks(width).flat_map(|word: &[u8]| word[..dtype.size()].to_vec()).collect();
    let bytes = match (&tensor.raw_data, dtype) {
        _ if tensor.data_location == 1 => {
            let entries: FxHashMap<_, _> = each::<Entry>(&tensor.external_data)
                .map(|own| own.map(|own| (own.key, own.value)))
                .collect::<Result<_>>()?;
            let number = |key| {
                entries
                    .get(key)
                    .map(|text| text.parse().map_err(|_| error!(Format, "the {key} `{text}` is not a number")))
                    .transpose()
            };
            let location = entries
                .get("location")
                .ok_or_else(|| error!(Format, "`{}` is in another file, and does not say which", tensor.name))?;
            neighbours.read(location, number("offset")?.unwrap_or(0), number("length")?)?
        }
        (Some(raw), _) => raw.clone(),
        (None, DType::F32) => Bytes::copy_from_slice(bytemuck::cast_slice(&tensor.float_data)),
        (None, DType::F64) => Bytes::copy_from_slice(bytemuck::cast_slice(&tensor.double_data)),
        (None, DType::I64) => Bytes::copy_from_slice(bytemuck::cast_slice(&tensor.int64_data)),
        (None, DType::U32 | DType::U64) => narrowed(bytemuck::cast_slice(&tensor.uint64_data), 8),
        (None, _) => narrowed(bytemuck::cast_slice(&tensor.int32_data), 4),
    };
    Stored::new(&tensor.name, dtype, &tensor.dims, bytes)
}

fn setting(own: Attribute, neighbours: &mut Neighbours) -> Result<(String, Setting)> {
    // Writers of proto3 leave a zero out.
    let setting = match own.kind {
        1 => Setting::Floats(vec![own.f.unwrap_or(0.0)]),
        2 => Setting::Integers(vec![own.i.unwrap_or(0)]),
        3 => Setting::Text(String::from_utf8_lossy(&own.s.unwrap_or_default()).into()),
        4 => Setting::Tensor(stored(&decode(&own.t.unwrap_or_default())?, neighbours)?.detached()),
        6 => Setting::Floats(own.floats),
        7 => Setting::Integers(own.ints),
        kind => {
            return Err(error!(Format, "the attribute `{}` is of the kind {kind}, which is not supported", own.name));
        }
    };
    Ok((own.name, setting))
}

fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

fn operator(node: &schema::Node) -> Option<Operator> {
    [pointwise::find, math::find, arrange::find, windows::find]
        .iter()
        .find_map(|find| find(&node.op_type))
        .filter(|_| is_standard(&node.domain))
}

/// Adds the operators that we lack, those inside branches and loops included.
fn find_missing(graph: &schema::Graph, missing: &mut BTreeSet<String>, depth: usize) -> Result<()> {
    ensure!(depth <= protobuf::MOST_DEPTH, Format, "its graphs nest more than {} deep", protobuf::MOST_DEPTH);
    for node in each::<schema::Node>(&graph.nodes) {
        let node = node?;
        if operator(&node).is_none() {
            missing.insert(if is_standard(&node.domain) {
                node.op_type
            } else {
                format!("{}.{}", node.domain, node.op_type)
            });
            for attribute in each::<Attribute>(&node.attributes) {
                attribute?.g.map_or(Ok(()), |inner| find_missing(&decode(&inner)?, missing, depth + 1))?;
            }
        }
    }
    Ok(())
}

fn input(own: ValueInfo) -> Result<GraphInput> {
    let ty =
        own.ty.and_then(|ty| ty.tensor).ok_or_else(|| error!(Format, "the input `{}` is not a tensor", own.name))?;
    let size = |own: Result<Dimension>| Ok(own?.value.and_then(|size| size.try_into().ok()));
    let shape =
        ty.shape.map(|shape| each(&decode::<ShapeProto>(&shape)?.dims).map(size).collect::<Result<_>>()).transpose()?;
    Ok(GraphInput { name: own.name, dtype: protobuf::dtype(ty.elem_type.into())?, shape })
}

/// The nodes with each after those that it reads, and otherwise in the order of the file.
fn sorted<'a>(nodes: Vec<Node>, given: impl Iterator<Item = &'a String>, outputs: &[String]) -> Result<Vec<Node>> {
    let mut makers = FxHashMap::<&str, Option<usize>>::default();
    let made =
        nodes.iter().enumerate().flat_map(|(at, node)| node.outputs.iter().map(move |name| (name.as_str(), Some(at))));
    for (name, maker) in Vec::from_iter(given).into_iter().map(|name| (name.as_str(), None)).chain(made) {
        ensure!(makers.insert(name, maker).is_none() || name.is_empty(), Format, "two values are named `{name}`");
    }
    let maker = |name: &str| {
        makers
            .get(name)
            .copied()
            .ok_or_else(|| error!(Format, "nothing gives `{name}`: the file is cut short or damaged"))
    };
    outputs.iter().try_for_each(|name| maker(name).map(drop))?;
    let (mut readers, mut waits) = (vec![Vec::new(); nodes.len()], vec![0; nodes.len()]);
    for (at, node) in nodes.iter().enumerate() {
        for name in node.inputs.iter().filter(|name| !name.is_empty()) {
            if let Some(maker) = maker(name)? {
                readers[maker].push(at);
                waits[at] += 1;
            }
        }
    }
    let mut ready = BTreeSet::from_iter((0..nodes.len()).filter(|&at| waits[at] == 0));
    let (mut waiting, mut order) = (Vec::from_iter(nodes.into_iter().map(Some)), Vec::new());
    while let Some(at) = ready.pop_first() {
        order.extend(waiting[at].take());
        for &reader in &readers[at] {
            waits[reader] -= 1;
            ready.extend((waits[reader] == 0).then_some(reader));
        }
    }
    waiting
        .iter()
        .flatten()
        .next()
        .map_or(Ok(order), |node| Err(error!(Format, "it has a cycle, at or before the node `{}`", node.name)))
}

/// The version of the standard operators. Of several imports, the specification takes the highest.
fn opset(imports: &[Bytes], nodes: &[Node]) -> Result<i64> {
    let imports = each::<Opset>(imports).collect::<Result<Vec<_>>>()?;
    let versions = imports.iter().filter(|import| is_standard(&import.domain)).map(|import| import.version);
    let opset = versions.max().ok_or_else(|| error!(Format, "it names no opset, so it is not a whole ONNX file"))?;
    ensure!(opset >= OLDEST_OPSET, Format, "it has opset {opset}; convert it to {OLDEST_OPSET} or later");
    ensure!(
        opset <= NEWEST_OPSET || nodes.is_empty(),
        Format,
        "it has opset {opset}, in which {} may have changed; convert it to {NEWEST_OPSET}, the newest that is supported",
        Vec::from_iter(BTreeSet::from_iter(nodes.iter().map(|node| node.op_type.as_str()))).join(", ")
    );
    Ok(opset)
}

fn last_uses(nodes: &[Node], outputs: &[String]) -> Vec<Vec<String>> {
    let (mut needed, mut uses) = (FxHashSet::from_iter(outputs), vec![Vec::new(); nodes.len()]);
    for (node, uses) in nodes.iter().zip(&mut uses).rev() {
        uses.extend(node.inputs.iter().chain(&node.outputs).filter(|name| needed.insert(name)).cloned());
    }
    uses
}

/// The values that batch norms take as their statistics, and those of which these are copies.
fn statistics(nodes: &[Node]) -> FxHashSet<&String> {
    let of = |kinds: &'static [&str]| nodes.iter().filter(move |node| kinds.contains(&&*node.op_type));
    let copies = of(&["Identity", "Cast", "CastLike"]).filter_map(|node| node.outputs.first().zip(node.inputs.first()));
    let (sources, mut found) = (FxHashMap::from_iter(copies), FxHashSet::default());
    for name in of(&["BatchNormalization"]).flat_map(|node| node.inputs.iter().skip(3)) {
        _ = std::iter::successors(Some(name), |name| sources.get(name).copied()).all(|name| found.insert(name));
    }
    found
}

pub(in crate::io) fn load(file: Extent, path: &Path) -> Result<GraphCell> {
    let File { opsets, graph, initializers } = File::open(file)?;
    let (mut neighbours, mut missing) = (Neighbours::new(path), BTreeSet::new());
    find_missing(&graph, &mut missing, 0)?;
    protobuf::check_supported(missing)?;
    ensure!(graph.sparse_initializers.is_empty(), Format, "it has sparse initializers, which are not supported");

    let node = |node: Result<schema::Node>| {
        let node = node?;
        let operator = operator(&node).ok_or_else(|| error!(Format, "`{}` is not supported", node.op_type))?;
        let settings = each(&node.attributes).map(|own| setting(own?, &mut neighbours)).collect::<Result<_>>()?;
        let name = if node.name.is_empty() { node.outputs.join(", ") } else { node.name };
        Ok(Node { name, op_type: node.op_type, operator, settings, inputs: node.inputs, outputs: node.outputs })
    };
    let nodes = each(&graph.nodes).map(node).collect::<Result<Vec<_>>>()?;
    let opset = opset(&opsets, &nodes)?;
    let (statistics, mut constants, mut parameters) = (statistics(&nodes), Vec::new(), Vec::new());
    for initializer in initializers {
        let initializer: TensorProto = decode(&initializer.to_vec()?.into())?;
        match (stored(&initializer, &mut neighbours)?, initializer.name) {
            (value, name) if value.ty.rank() == 0 || Known::holds(&value) => constants.push((name, value.detached())),
            (value, name) if !value.ty.dtype.is_float() || statistics.contains(&name) => {
                parameters.push((name, Parameter::frozen(value.tensor()?)))
            }
            (value, name) => parameters.push((name, Parameter::new(value.tensor()?))),
        }
    }

    // Old writers list the initializers among the inputs.
    let weights = Vec::from_iter(parameters.iter().map(|own| own.0.clone()));
    let initialized = || weights.iter().chain(constants.iter().map(|own| &own.0));
    let names = FxHashSet::from_iter(initialized());
    let inputs =
        each::<ValueInfo>(&graph.inputs).filter(|own| !own.as_ref().is_ok_and(|own| names.contains(&own.name)));
    let inputs = inputs.map(|own| input(own?)).collect::<Result<Vec<_>>>()?;
    let outputs = each::<ValueInfo>(&graph.outputs).map(|own| Ok(own?.name)).collect::<Result<Vec<_>>>()?;
    let names = Vec::from_iter(inputs.iter().map(|own| own.name.clone()));
    let nodes = sorted(nodes, initialized().chain(&names), &outputs)?;
    let last_uses = last_uses(&nodes, &outputs);
    GraphCell::new(
        Model { opset, inputs: names, weights, constants, nodes, last_uses, outputs: outputs.clone() },
        parameters,
        inputs,
        outputs,
    )
}

impl Program for Model {
    fn run(&self, parameters: &[Parameter], inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let given = Vec::from_iter(inputs.iter().cloned().chain(parameters.iter().map(Parameter::value)));
        let device = given.first().map_or_else(Device::default_device, |own| Ok(own.device()))?;
        let names = self.inputs.iter().chain(&self.weights).map(String::as_str);
        let mut values = FxHashMap::from_iter(names.zip(given.into_iter().map(Value::Tensor)));
        for (name, constant) in &self.constants {
            values.insert(name, Value::of(constant, device)?);
        }
        for (node, last_uses) in self.nodes.iter().zip(&self.last_uses) {
            let call = Call {
                node,
                opset: self.opset,
                device,
                operands: node.inputs.iter().map(|name| values.get(name.as_str())).collect(),
            };
            let results = || {
                let results = known::compute(&call).map_or_else(|| (node.operator)(&call), Ok)?;
                let wanted = node.outputs.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
                ensure!(wanted <= results.len(), Format, "it names {wanted} outputs, and has {}", results.len());
                results.into_iter().take(wanted).map(Value::checked).collect::<Result<Vec<_>>>()
            };
            let results =
                results().map_err(|error| error.prefixed(&format_args!("node `{}` ({})", node.name, node.op_type)))?;
            values.extend(node.outputs.iter().map(String::as_str).zip(results).filter(|(name, _)| !name.is_empty()));
            last_uses.iter().for_each(|name| _ = values.remove(name.as_str()));
        }
        self.outputs
            .iter()
            .map(|name| {
                values.get(name.as_str()).ok_or_else(|| error!(Format, "an output has no name"))?.tensor(device)
            })
            .collect()
    }
}
