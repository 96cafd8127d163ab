//! From a file's messages to bodies and parameters. It goes on past what is not supported, so that one error can list it all.

use super::body::{Body, Initializer, Node};
use super::call::Setting;
use super::elements::{self, missing_type, narrow_type};
use super::known::Known;
use super::operators;
use super::schema::{self, Attribute, Function, Opset, TensorProto, ValueInfo};
use crate::cell::Parameter;
use crate::error::{Result, ensure, error};
use crate::io::extent::Extent;
use crate::io::protobuf::{MAX_DEPTH, MAX_ENTRIES, Neighbours, decode, each};
use crate::io::stored::Stored;
use bytes::Bytes;
use indexmap::IndexMap;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;
use std::rc::Rc;

const OLDEST_OPSET: i64 = 7;
/// Raising it means comparing each imported operator with its new versions.
const NEWEST_OPSET: i64 = 29;
/// These operators mean in every older opset what they do in the oldest that is supported.
const AGELESS: &[&str] = &[
    "Conv",
    "ConvTranspose",
    "Flatten",
    "Gather",
    "GlobalAveragePool",
    "GlobalMaxPool",
    "Hardmax",
    "Identity",
    "LRN",
    "LogSoftmax",
    "LpNormalization",
    "MatMul",
    "MaxPool",
    "Not",
    "Shape",
    "Size",
    "Softmax",
    "Softplus",
    "Softsign",
    "Transpose",
];

/// The inputs whose floats are read as numbers.
const SETTINGS: &[(&str, &[usize])] = &[("Resize", &[1, 2]), ("Upsample", &[1])];
/// Those that are not trained.
const FROZEN: &[(&str, &[usize])] = &[
    ("BatchNormalization", &[3, 4]),
    ("DequantizeLinear", &[1]),
    ("GatherBlockQuantized", &[2]),
    ("GroupQueryAttention", &[7, 8]),
    ("MatMulNBits", &[2, 3]),
    ("QuantizeLinear", &[1]),
    ("RotaryEmbedding", &[1, 2, 3]),
];

pub(super) struct Reader<'a> {
    neighbours: Neighbours<'a>,
    /// By domain, name and overload.
    functions: FxHashMap<[String; 3], Rc<Function>>,
    pub missing: BTreeSet<String>,
    pub parameters: IndexMap<String, Parameter>,
    /// With each function counted at every call.
    node_count: usize,
    /// The operators whose opset is too old or too new, and that opset.
    outdated: (BTreeSet<String>, i64),
}

/// Where a node stands.
#[derive(Clone, Copy)]
pub(super) struct Place<'a> {
    pub opset: Option<i64>,
    /// The attributes that the function around it was called with.
    pub arguments: &'a [Attribute],
    pub depth: usize,
}

fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

/// The version of the standard operators. Of several imports, the specification takes the highest.
pub(super) fn opset(imports: &[Bytes]) -> Result<Option<i64>> {
    let imports = each::<Opset>(imports).collect::<Result<Vec<_>>>()?;
    Ok(imports.iter().filter(|import| is_standard(&import.domain)).map(|import| import.version).max())
}

/// The values at these inputs of these operators, and those of which they are copies.
fn used_as<'a>(nodes: &'a [Node], inputs: &[(&str, &[usize])]) -> FxHashSet<&'a String> {
    let copies = nodes.iter().filter(|node| matches!(&*node.op_type, "Identity" | "Cast" | "CastLike"));
    let sources = FxHashMap::from_iter(copies.filter_map(|node| node.outputs.first().zip(node.inputs.first())));
    let mut found = FxHashSet::default();
    for node in nodes {
        let positions =
            inputs.iter().filter(|(op_type, _)| *op_type == node.op_type).flat_map(|(_, positions)| *positions);
        for name in positions.filter_map(|&position| node.inputs.get(position)) {
            _ = std::iter::successors(Some(name), |name| sources.get(name).copied()).all(|name| found.insert(name));
        }
    }
    found
}

impl<'a> Reader<'a> {
    pub fn new(neighbours: Neighbours<'a>, functions: &[Bytes]) -> Result<Self> {
        let entry = |function: Function| {
            ([&function.domain, &function.name, &function.overload].map(String::clone), function.into())
        };
        let functions = each(functions).map(|function| function.map(entry)).collect::<Result<_>>()?;
        let (missing, parameters, node_count, outdated) = Default::default();
        Ok(Self { neighbours, functions, missing, parameters, node_count, outdated })
    }

    /// The error for all that it has found and is not supported.
    pub fn check(&self) -> Result<()> {
        let list = |names: &BTreeSet<String>| Vec::from_iter(names.iter().map(String::as_str)).join(", ");
        let ((names, opset), mut causes) = (&self.outdated, Vec::new());
        causes.extend(
            (!self.missing.is_empty()).then(|| format!("it has parts that are not supported: {}", list(&self.missing))),
        );
        causes.extend((!names.is_empty()).then(|| {
            format!("it has opset {opset}, in which {} may have changed; convert it to one from {OLDEST_OPSET} to {NEWEST_OPSET}", list(names))
        }));
        ensure!(causes.is_empty(), Format, "{}", causes.join("; and "));
        Ok(())
    }

    /// It is empty if something is missing.
    pub fn graph(&mut self, graph: &schema::Graph, initializers: Vec<Extent>, place: Place) -> Result<Body> {
        let nodes = self.nodes(&graph.nodes, place)?;
        let (settings, frozen, mut found) = (used_as(&nodes, SETTINGS), used_as(&nodes, FROZEN), Vec::new());
        let mut add = |reader: &mut Self, name: String, value: Stored, bits: Option<usize>| {
            if bits.is_none() && (value.ty.rank() == 0 || Known::holds(&value) || settings.contains(&name)) {
                found.push((name, Initializer::Constant(value.detached())));
            } else if reader.missing.is_empty() {
                let is_trained = value.ty.dtype.is_float() && !frozen.contains(&name);
                let parameter =
                    if is_trained { Parameter::new(value.tensor()?) } else { Parameter::frozen(value.tensor()?) };
                found.push((name.clone(), Initializer::Parameter(reader.keep(name, parameter), bits)));
            }
            Result::<()>::Ok(())
        };
        for initializer in initializers {
            let tensor: TensorProto = decode(&initializer.to_vec()?.into())?;
            if let Some((value, bits)) = self.tensor(&tensor)? {
                add(self, tensor.name, value, bits)?;
            }
        }
        for initializer in &graph.sparse_initializers {
            let (name, value) = elements::sparse(initializer, &mut self.neighbours)?;
            add(self, name, value, None)?;
        }
        if !self.missing.is_empty() {
            return Ok(Body::default());
        }
        let names = |values| each::<ValueInfo>(values).map(|value| Ok(value?.name)).collect::<Result<Vec<_>>>();
        // Old writers list the initializers among the inputs.
        let (mut inputs, initialized) =
            (names(&graph.inputs)?, FxHashSet::from_iter(found.iter().map(|(name, _)| name)));
        inputs.retain(|name| !initialized.contains(name));
        Body::new(inputs, found, nodes, names(&graph.outputs)?)
    }

    /// Gives its position. Inner graphs may repeat a name, which then gets a number.
    fn keep(&mut self, mut name: String, parameter: Parameter) -> usize {
        while self.parameters.contains_key(&name) {
            name = format!("{name}#{}", self.parameters.len());
        }
        self.parameters.insert_full(name, parameter).0
    }

    /// With the bits of its integers, if those are fewer than 8.
    fn tensor(&mut self, tensor: &TensorProto) -> Result<Option<(Stored, Option<usize>)>> {
        let bits = narrow_type(tensor.data_type.into()).map(|(_, bits)| bits);
        match missing_type(tensor.data_type.into()).filter(|_| bits.is_none()) {
            Some(name) => _ = self.missing.insert(name),
            None => return Ok(Some((elements::dense(tensor, &mut self.neighbours)?, bits))),
        }
        Ok(None)
    }

    fn nodes(&mut self, nodes: &[Bytes], place: Place) -> Result<Vec<Node>> {
        ensure!(place.depth <= MAX_DEPTH, Format, "its graphs and functions nest more than {MAX_DEPTH} deep");
        self.node_count += nodes.len();
        ensure!(self.node_count <= MAX_ENTRIES, Format, "with its functions written out, it has more than 2^20 nodes");
        each(nodes).filter_map(|node| node.and_then(|node| self.node(node, place)).transpose()).collect()
    }

    fn node(&mut self, node: schema::Node, place: Place) -> Result<Option<Node>> {
        let schema::Node { inputs, outputs, name, op_type, attributes, domain, overload } = node;
        let given =
            |attribute: Attribute| match place.arguments.iter().find(|argument| argument.name == attribute.reference) {
                _ if attribute.reference.is_empty() => Some(attribute),
                argument => argument.map(|argument| Attribute { name: attribute.name, ..argument.clone() }),
            };
        let mut attributes =
            each(&attributes).filter_map(|attribute| attribute.map(given).transpose()).collect::<Result<Vec<_>>>()?;
        let (prefix, mut settings) =
            (if is_standard(&domain) { String::new() } else { format!("{domain}.") }, FxHashMap::default());
        let mut operator = operators::find(&prefix, &op_type);
        if let Some(function) =
            self.functions.get(&[domain, op_type.clone(), overload]).filter(|_| operator.is_none()).cloned()
        {
            attributes.extend(each(&function.defaults).collect::<Result<Vec<_>>>()?);
            let inner = Place {
                opset: opset(&function.opsets)?.or(place.opset),
                arguments: &attributes,
                depth: place.depth + 1,
            };
            let nodes = self.nodes(&function.nodes, inner)?;
            if !self.missing.is_empty() {
                return Ok(None);
            }
            let body = Body::new(function.inputs.clone(), Vec::new(), nodes, function.outputs.clone())?.closed()?;
            settings.insert("body".into(), Setting::Body(body));
            operator = Some(operators::call_function);
            attributes.clear();
        } else if prefix.is_empty() && operator.is_some() {
            let opset =
                place.opset.ok_or_else(|| error!(Format, "it names no opset, so it is not a whole ONNX file"))?;
            if opset > NEWEST_OPSET || opset < OLDEST_OPSET && !AGELESS.contains(&&*op_type) {
                self.outdated.0.insert(op_type.clone());
                self.outdated.1 = opset;
            }
        }
        let is_function = !settings.is_empty();
        for attribute in attributes {
            settings.extend(self.setting(&attribute, place)?.map(|setting| (attribute.name, setting)));
        }
        let Some(operator) = operator else {
            self.missing.insert(prefix + &op_type);
            return Ok(None);
        };
        let name = if name.is_empty() { outputs.join(", ") } else { name };
        // Shape arithmetic goes by the operator's name, which a function may share.
        let op_type = if is_function { format!("function {prefix}{op_type}") } else { op_type };
        let node =
            Node { name, op_type, operator, opset: place.opset.unwrap_or(NEWEST_OPSET), settings, inputs, outputs };
        if !is_function {
            self.missing.extend(operators::missing_features(&prefix, &node));
        }
        Ok(Some(node))
    }

    /// There is none for a kind that no operator reads.
    fn setting(&mut self, attribute: &Attribute, place: Place) -> Result<Option<Setting>> {
        let text = |bytes: &Bytes| String::from_utf8_lossy(bytes).into_owned();
        let bytes = |field: &Option<Bytes>| field.clone().unwrap_or_default();
        // Writers of proto3 leave a zero out.
        Ok(Some(match attribute.kind {
            1 => Setting::Floats(vec![attribute.f.unwrap_or(0.0)]),
            2 => Setting::Integers(vec![attribute.i.unwrap_or(0)]),
            3 => Setting::Texts(vec![text(&bytes(&attribute.s))]),
            4 => match self.tensor(&decode(&bytes(&attribute.t))?)? {
                Some((value, None)) => Setting::Tensor(value.detached()),
                Some((value, Some(bits))) => Setting::Narrow(value, bits),
                None => return Ok(None),
            },
            5 => {
                let graph: schema::Graph = decode(&bytes(&attribute.g))?;
                let initializers = graph.initializers.iter().cloned().map(Extent::from).collect();
                Setting::Body(self.graph(&graph, initializers, Place { depth: place.depth + 1, ..place })?)
            }
            6 => Setting::Floats(attribute.floats.clone()),
            7 => Setting::Integers(attribute.ints.clone()),
            8 => Setting::Texts(attribute.strings.iter().map(text).collect()),
            11 => Setting::Tensor(elements::sparse(&bytes(&attribute.sparse), &mut self.neighbours)?.1),
            9..=14 => return Ok(None),
            kind => return Err(error!(Format, "the attribute `{}` is of the unknown kind {kind}", attribute.name)),
        }))
    }
}
