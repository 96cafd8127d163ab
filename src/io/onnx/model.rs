//! Loads an ONNX file as a program.

use super::body::{Body, Initializer, Scope};
use super::call::{Call, Value};
use super::elements::missing_type;
use super::file::File;
use super::operators;
use super::reader::{Place, Reader, opset};
use super::schema::{Dimension, ShapeProto, ValueInfo};
use crate::backend::Device;
use crate::cell::Parameter;
use crate::error::{Result, ensure, error};
use crate::io::extent::Extent;
use crate::io::graph::{GraphCell, GraphInput, Program};
use crate::io::protobuf::{self, decode, each};
use crate::tensor::Tensor;
use rustc_hash::{FxHashMap, FxHashSet};
use std::path::Path;

fn input(info: ValueInfo) -> Result<GraphInput> {
    let ty =
        info.ty.and_then(|ty| ty.tensor).ok_or_else(|| error!(Format, "the input `{}` is not a tensor", info.name))?;
    let size = |size: Result<Dimension>| Ok(size?.value.and_then(|size| size.try_into().ok()));
    let shape =
        ty.shape.map(|shape| each(&decode::<ShapeProto>(&shape)?.dims).map(size).collect::<Result<_>>()).transpose()?;
    Ok(GraphInput { name: info.name, dtype: protobuf::dtype(ty.elem_type.into())?, shape })
}

pub(in crate::io) fn load(file: Extent, path: &Path, options: &crate::io::Options) -> Result<GraphCell> {
    let File { opsets, functions, graph, initializers } = File::open(file)?;
    ensure!(!opsets.is_empty(), Format, "it names no opset, so it is not a whole ONNX file");
    let mut reader = Reader::new(crate::io::protobuf::Neighbours::new(path, options.without_cipher()), &functions)?;
    let inputs = each::<ValueInfo>(&graph.inputs).collect::<Result<Vec<_>>>()?;
    let outputs = each::<ValueInfo>(&graph.outputs).collect::<Result<Vec<_>>>()?;
    for ty in inputs.iter().chain(&outputs).filter_map(|info| info.ty.as_ref()) {
        reader.missing.extend(ty.sequence.as_ref().map(|_| "sequences as inputs or outputs".into()));
        reader
            .missing
            .extend(ty.tensor.iter().filter(|ty| ty.elem_type != 0).filter_map(|ty| missing_type(ty.elem_type.into())));
    }
    let body = reader.graph(&graph, initializers, Place { opset: opset(&opsets)?, arguments: &[], depth: 0 })?;
    reader.check()?;
    let (body, mut parameters) = (body.closed()?, Vec::from_iter(reader.parameters));
    unpack_weights(&body, &mut parameters)?;
    let names = FxHashSet::from_iter(&body.inputs);
    let inputs = inputs.into_iter().filter(|info| names.contains(&info.name)).map(input).collect::<Result<_>>()?;
    let outputs = body.outputs.clone();
    GraphCell::new(body, parameters, inputs, outputs)
}

/// Replaces each parameter of packed bytes by the weights that they stand for, if all its readers unpack it alike.
fn unpack_weights(body: &Body, parameters: &mut [(String, Parameter)]) -> Result<()> {
    let position =
        |initializer: &Initializer| if let Initializer::Parameter(at, _) = initializer { Some(*at) } else { None };
    let positions =
        FxHashMap::from_iter(body.initializers.iter().filter_map(|(name, value)| Some((name, position(value)?))));
    let mut readers = FxHashMap::<usize, Vec<_>>::default();
    for node in body.all_nodes() {
        node.inputs
            .iter()
            .filter_map(|name| positions.get(name))
            .for_each(|&at| readers.entry(at).or_default().push(node));
    }
    let scope = Scope::new(&[], Device::default_device()?);
    for (at, nodes) in readers {
        let Some((range, unpack)) = operators::unpacker(nodes[0]) else { continue };
        let packed = |node| operators::packing(node, range.clone());
        let names = || nodes[0].inputs.iter().take(range.end).skip(range.start).filter(|name| !name.is_empty());
        let is_alike =
            nodes.iter().all(|node| packed(node) == packed(nodes[0])) && !body.outputs.contains(&parameters[at].0);
        if is_alike
            && names().next().is_some_and(|name| positions.get(name) == Some(&at))
            && names().all(|name| positions.contains_key(name))
        {
            let values = Vec::from_iter(
                nodes[0].inputs.iter().map(|name| Some(Value::from(parameters[*positions.get(name)?].1.value()))),
            );
            let weights = unpack(&Call::new(nodes[0], &scope, values.iter().map(Option::as_ref).collect()))
                .and_then(Tensor::into_checked);
            parameters[at].1 =
                Parameter::frozen(weights.map_err(|error| error.prefixed(&format_args!("node `{}`", nodes[0].name)))?);
        }
    }
    Ok(())
}

impl Program for Body {
    fn run(&self, parameters: &[Parameter], inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let first = inputs.first().cloned().or_else(|| parameters.first().map(Parameter::value));
        let device = first.map_or_else(Device::default_device, |first| Ok(first.device()))?;
        let outputs =
            self.run(&Scope::new(parameters, device), inputs.iter().map(|x| Some(x.clone().into())).collect())?;
        outputs.iter().map(|output| output.tensor(device)).collect()
    }
}
