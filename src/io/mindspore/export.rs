//! From a traced graph to a MindIR file: its inputs, constraints, weights and outputs.

use super::builder::Given::{self, Integer, Name};
use super::builder::{Builder, GRAPH, tensor};
use super::schema::{self, GRAPH_FIELD, PARAMETER_FIELD, RAW_DATA_FIELD, TensorProto, ValueInfo};
use super::{container, lower};
use crate::error::{Result, ensure};
use crate::io::extent::Sink;
use crate::io::graph::{Captured, write_nodes};
use crate::io::pieces::{MAX_LEN, Piece, field, total_len};
use crate::io::protobuf::encode;
use crate::io::stored::{Elements, Stored, Unwritten};
use crate::io::{Options, files};
use crate::shape::guards::Sign;
use std::path::Path;

/// The release whose operators the file has.
const MINDSPORE_VERSION: &str = "2.10.0";

pub(in crate::io) fn export(captured: &Captured, path: &Path, options: &Options) -> Result<()> {
    ensure!(!options.has_crc, Value, "the option `crc` is only for a `.ckpt`");
    ensure!(!options.is_cbc || options.key.is_some(), Value, "the option `cbc` needs a key");
    let pieces = pieces(captured)?;
    ensure!(
        total_len(&pieces) <= MAX_LEN,
        Format,
        "a MindIR file of ours holds at most 2 GiB; export it as `.onnx` or `.sporecast`"
    );
    let stream = |sink: Sink| pieces.iter().try_for_each(|piece| piece.stream(sink));
    files::write_without_key(path, options, |sink| match &options.key {
        Some(key) => container::encrypt(key, options.is_cbc, stream, sink),
        None => stream(sink),
    })
}

fn full(name: &str) -> String {
    format!("{GRAPH}:{name}")
}

fn pieces(captured: &Captured) -> Result<Vec<Piece>> {
    captured.check_for("MindIR")?;
    let mut file = Builder::default();
    let (mut values, mut weights) = (inputs(&mut file, captured), Vec::new());
    for source in &captured.sources {
        let Some((name, _)) = &source.parameter else {
            let Stored { ty, bytes } = &Stored::of(&source.value)?;
            values.push(file.constant(ty.dtype, &source.value.shape().to_vec(), bytes));
            continue;
        };
        let weight = Unwritten::of(&source.value)?;
        let header = tensor(full(name), weight.ty().dtype, weight.shape().into_iter().map(|size| size as i64));
        let header = Piece::Encoded(encode(&TensorProto { ref_key: name.clone(), ..header }));
        weights.extend(field(
            PARAMETER_FIELD,
            [vec![header], field(RAW_DATA_FIELD, vec![Piece::Weight(weight)])].concat(),
        ));
        values.push(full(name));
    }
    let results =
        write_nodes(&mut file, &captured.graph, &values, captured.outputs.len(), &|file, node, names, types| {
            node.origin.run(|| lower::operation(file, &node.op, names, types, &node.types[0])).map(|name| vec![name])
        })?;
    let output = match &results[..] {
        [result] => file.named(Some(full(&captured.outputs[0])), "Identity", &[result.into()], None),
        _ => {
            let results = Vec::from_iter(results.iter().map(|result| file.node("Identity", &[result.into()])));
            file.named(Some(full("#output")), "MakeTuple", &Vec::from_iter(results.iter().map(Given::from)), Some(&[]))
        }
    };
    let declared = captured.inputs.iter().map(|input| {
        let dims = input.shape.iter().flatten().map(|size| size.map_or(-1, |size| size as i64));
        encode(&ValueInfo { name: full(&input.name), tensors: vec![encode(&tensor(String::new(), input.dtype, dims))] })
    });
    let model = schema::Model {
        ir_version: "1.1".into(),
        producer_name: "sporecast".into(),
        model_version: MINDSPORE_VERSION.into(),
        little_endian: Some(true),
        primitives: file.primitives(),
        mind_ir_version: 3,
        ..Default::default()
    };
    let outputs = vec![encode(&ValueInfo { name: output, tensors: Vec::new() })];
    let graph = schema::Graph {
        nodes: file.nodes,
        name: GRAPH.into(),
        inputs: declared.collect(),
        outputs,
        parameters: Vec::new(),
    };
    let graph = field(GRAPH_FIELD, [vec![Piece::Encoded(encode(&graph))], weights].concat());
    Ok([vec![Piece::Encoded(encode(&model))], graph].concat())
}

/// Reads the symbols off the inputs, and gives those once the constraints have been checked.
fn inputs(file: &mut Builder, captured: &Captured) -> Vec<String> {
    for input in &captured.inputs {
        for axis in 0..input.shape.as_ref().map_or(0, Vec::len) {
            let shape = file.node("Shape", &[Name(&full(&input.name))]);
            let size = file.with("TupleGetItem", &[Name(&shape), Integer(axis as i64)], &[]);
            file.symbols.push(size);
        }
    }
    let (one, mut symbols) = (checked_one(file, captured), file.symbols.clone().into_iter());
    let checked = captured.inputs.iter().map(|input| {
        let sizes = input.shape.iter().flatten().zip(symbols.by_ref()).map(|(fixed, size)| match (fixed, &one) {
            (Some(fixed), _) => file.size(&(*fixed).into()),
            (None, Some(one)) => file.node("ScalarMul", &[Name(&size), one.into()]),
            (None, None) => size,
        });
        let sizes = Vec::from_iter(sizes);
        let shape = if sizes.is_empty() { file.sizes(&[]) } else { file.tuple(&sizes) };
        file.node("Reshape", &[Name(&full(&input.name)), Name(&shape)])
    });
    checked.collect()
}

/// A 1 whose nodes divide by zero, under the name of a constraint, unless that holds.
fn checked_one(file: &mut Builder, captured: &Captured) -> Option<String> {
    captured.guards.iter().filter(|guard| guard.waits_for.is_none()).enumerate().fold(None, |one, (at, guard)| {
        let size = file.size(&guard.size);
        let mut broken = file.minus_one_if_negative(&size);
        if !matches!(guard.sign, Sign::NotNegative) {
            let opposite = file.node("ScalarSub", &[Integer(0), Name(&size)]);
            let above = file.minus_one_if_negative(&opposite);
            broken = file.node("ScalarAdd", &[Name(&broken), Name(&above)]);
        }
        let holds = match guard.sign {
            Sign::Zero | Sign::NotNegative => file.node("ScalarAdd", &[Name(&broken), Integer(1)]),
            _ => file.node("ScalarSub", &[Integer(0), Name(&broken)]),
        };
        let name = format!(
            "#check {at}: the graph was exported for {}",
            guard.describe(&|symbol| captured.symbol_names[symbol].clone())
        );
        Some(file.named(
            Some(full(&name)),
            "ScalarFloorDiv",
            &[one.as_ref().map_or(Integer(1), Given::from), Name(&holds)],
            None,
        ))
    })
}
