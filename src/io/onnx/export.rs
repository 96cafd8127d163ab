//! From a traced graph to an ONNX file: its inputs and outputs, constraints and control flow.

use super::builder::{Builder, int, tensor, value_info};
use super::lower;
use super::schema::{self, Attribute, Entry, GRAPH_FIELD, INITIALIZER_FIELD, Opset, RAW_DATA_FIELD};
use crate::dtype::{DType, Number};
use crate::error::{Result, ensure, error};
use crate::io::extent::Sink;
use crate::io::graph::{Broadcasting, Captured, write_nodes};
use crate::io::pieces::{MAX_LEN, Piece, field, total_len};
use crate::io::stored::{Elements, Stored, Unwritten};
use crate::io::{Options, files, protobuf};
use crate::ir::{Cond, Graph, Loop, Op, Trips, Type};
use crate::shape::Size;
use crate::shape::guards::Sign;
use bytes::Bytes;
use std::path::Path;

const OPSET: i64 = 18;
const IR_VERSION: i64 = 8;
/// Each external weight starts at a multiple of this, so that any system can map it.
const ALIGNMENT: usize = 1 << 16;

struct Writer<'a>(&'a Captured);

impl Broadcasting for Builder {
    fn number_of(&mut self, value: Number, dtype: DType) -> String {
        self.scalar(value, dtype)
    }

    fn repeat(&mut self, x: &str, ty: &Type) -> Result<String> {
        self.expand(x, &ty.shape, ty.dtype)
    }
}

fn declared(name: &str, ty: &Type) -> Bytes {
    value_info(name, ty.dtype, ty.shape.iter().map(|size| size.constant().ok_or(None)))
}

/// The output of an inner graph, which must be made inside it.
fn inner_output(file: &mut Builder, name: &str, ty: &Type) -> Bytes {
    declared(&file.several("Identity", &[name], 1, &[])[0], ty)
}

fn attribute(name: &str, graph: &schema::Graph) -> Attribute {
    Attribute { name: name.into(), kind: 5, g: Some(protobuf::encode(graph)), ..Default::default() }
}

/// Writes the file. If it would be too large for one, the weights go into `NAME.data` beside it.
pub(in crate::io) fn write(captured: &Captured, path: &Path, options: &Options) -> Result<()> {
    let stream = |pieces: &[Piece], sink: Sink| pieces.iter().try_for_each(|piece| piece.stream(sink));
    let (whole, _) = encode(captured, None)?;
    if total_len(&whole) <= MAX_LEN {
        return files::write(path, options, |sink| stream(&whole, sink));
    }
    ensure!(!options.is_encrypted(), Format, "an encrypted ONNX file holds at most 2 GiB; export it as `.sporecast`");
    let name = path.file_name().and_then(|name| name.to_str()).ok_or_else(|| error!(Value, "its name is not UTF-8"))?;
    let name = format!("{name}.data");
    let (graph, weights) = encode(captured, Some(&name))?;
    ensure!(total_len(&graph) <= MAX_LEN, Format, "its constants take more than 2 GiB; make them parameters");
    // Both are written in full before either replaces an older file.
    files::write(path, options, |sink| {
        stream(&graph, sink)?;
        files::write(&path.with_file_name(&name), options, |sink| stream(&weights, sink))
    })
}

/// The pieces of the file, and those of the external one if that has a name.
fn encode(captured: &Captured, external: Option<&str>) -> Result<(Vec<Piece>, Vec<Piece>)> {
    captured.check_for("ONNX")?;
    let mut file = Builder::default();
    let graph = file.graph(|file| Writer(captured).entry(file))?;
    let model = schema::Model {
        ir_version: IR_VERSION,
        producer_name: "sporecast".into(),
        producer_version: env!("CARGO_PKG_VERSION").into(),
        graph: None,
        opsets: vec![protobuf::encode(&Opset { domain: String::new(), version: OPSET })],
        functions: Vec::new(),
    };
    let (mut graph, mut weights, mut offset) = (vec![Piece::Encoded(protobuf::encode(&graph))], Vec::new(), 0);
    for source in &captured.sources {
        let Some((name, _)) = &source.parameter else { continue };
        let weight = Unwritten::of(&source.value)?;
        let (mut header, len, mut elements) =
            (tensor(name, weight.ty().dtype, &weight.shape()), weight.byte_len(), Vec::new());
        if let Some(location) = external.filter(|_| len >= ALIGNMENT) {
            let entries = [("location", location.into()), ("offset", offset.to_string()), ("length", len.to_string())];
            header.external_data =
                entries.map(|(key, value)| protobuf::encode(&Entry { key: key.into(), value })).into();
            header.data_location = 1;
            weights
                .extend([Piece::Weight(weight), Piece::Encoded(vec![0; len.next_multiple_of(ALIGNMENT) - len].into())]);
            offset += len.next_multiple_of(ALIGNMENT);
        } else {
            elements = field(RAW_DATA_FIELD, vec![Piece::Weight(weight)]);
        }
        graph.extend(field(INITIALIZER_FIELD, [vec![Piece::Encoded(protobuf::encode(&header))], elements].concat()));
    }
    Ok(([vec![Piece::Encoded(protobuf::encode(&model))], field(GRAPH_FIELD, graph)].concat(), weights))
}

impl Writer<'_> {
    fn entry(&self, file: &mut Builder) -> Result<[Vec<Bytes>; 2]> {
        let Captured { graph, inputs, sources, outputs, symbol_names, .. } = self.0;
        let (mut declarations, mut values) = (Vec::new(), Vec::new());
        for input in inputs {
            let (shape, first) = (input.shape.as_deref().unwrap_or_default(), file.symbols.len());
            let sizes = shape
                .iter()
                .zip(&symbol_names[first..])
                .map(|(size, name)| size.map(|number| number as i64).ok_or_else(|| Some(name.clone())));
            declarations.push(value_info(&input.name, input.dtype, sizes));
            for axis in 0..shape.len() {
                let (shape, at) = (file.node("Shape", &[&input.name]), file.integer(axis as i64));
                let size = file.node("Gather", &[&shape, &at]);
                file.symbols.insert(first + axis, size);
            }
        }
        let zero = self.check(file, None)?;
        for input in inputs {
            let shape = file.node("Shape", &[&input.name]);
            let shape = file.node("Add", &[&shape, &zero]);
            values.push(file.with("Reshape", &[&input.name, &shape], &[int("allowzero", 1)]));
        }
        for source in sources {
            values.push(match &source.parameter {
                Some((name, _)) => name.clone(),
                None => Stored::of(&source.value)
                    .map(|stored| file.constant(stored.ty.dtype, &stored.shape(), &stored.bytes))?,
            });
        }
        let results = self.body(file, graph, &values, outputs.len())?;
        let output = |((name, result), ty): ((&String, &String), &Type)| {
            file.push("", "Identity", &[result], std::slice::from_ref(name), &[]);
            let symbol = |size: &Size| {
                (0..symbol_names.len())
                    .find(|&number| Size::symbol(number) == *size)
                    .map(|number| symbol_names[number].clone())
            };
            value_info(name, ty.dtype, ty.shape.iter().map(|size| size.constant().ok_or_else(|| symbol(size))))
        };
        Ok([declarations, outputs.iter().zip(&results).zip(graph.output_types()).map(output).collect()])
    }

    /// A zero, whose nodes fail unless the constraints that wait for this symbol hold. ONNX has no assertion, so they read
    /// beyond the end of a vector, under the name of the constraint.
    fn check(&self, file: &mut Builder, after: Option<usize>) -> Result<String> {
        let (mut zero, vector) = (file.integer(0), file.integers(&[0]));
        for guard in self.0.guards.iter().filter(|guard| guard.waits_for == after) {
            let size = file.size(&guard.size)?;
            let test =
                file.node(if matches!(guard.sign, Sign::NotNegative) { "Less" } else { "Equal" }, &[&size, &zero]);
            let is_broken = if matches!(guard.sign, Sign::Zero) { file.node("Not", &[&test]) } else { test };
            let (at, text) =
                (file.cast(&is_broken, DType::I64), guard.describe(&|symbol| self.0.symbol_names[symbol].clone()));
            zero = file.name();
            file.push(
                &format!("{zero}: the graph was exported for {text}"),
                "Gather",
                &[&vector, &at],
                std::slice::from_ref(&zero),
                &[],
            );
        }
        Ok(zero)
    }

    fn bind(&self, file: &mut Builder, symbol: usize, size: &str) -> Result<()> {
        file.symbols.insert(symbol, size.into());
        let zero = self.check(file, Some(symbol))?;
        let checked = file.node("Add", &[size, &zero]);
        file.symbols.insert(symbol, checked);
        Ok(())
    }

    /// Gives the first `count` outputs.
    fn body(&self, file: &mut Builder, graph: &Graph, inputs: &[String], count: usize) -> Result<Vec<String>> {
        write_nodes(file, graph, inputs, count, &|file, node, names, types| match &node.op {
            Op::Cond(cond) => self.cond(file, cond, &names),
            Op::Loop(iteration) => self.repeat(file, iteration, &names, &node.types),
            Op::Bind(symbol) => self.bind(file, *symbol, &names[0]).map(|()| names),
            op => Ok(vec![node.origin.run(|| lower::operation(file, op, &names, types, &node.types[0]))?]),
        })
    }

    fn cond(&self, file: &mut Builder, cond: &Cond, operands: &[String]) -> Result<Vec<String>> {
        let mut branch = |name, branch: &Graph| {
            let graph = file.graph(|file| {
                let results = self.body(file, branch, &operands[1..], cond.results)?;
                Ok([
                    Vec::new(),
                    results.iter().zip(branch.output_types()).map(|(name, ty)| inner_output(file, name, ty)).collect(),
                ])
            });
            graph.map(|graph| attribute(name, &graph))
        };
        let branches = [branch("then_branch", &cond.branches[0])?, branch("else_branch", &cond.branches[1])?];
        Ok(if cond.results == 0 { Vec::new() } else { file.several("If", &[&operands[0]], cond.results, &branches) })
    }

    /// Its first carry in the file counts the steps.
    fn repeat(&self, file: &mut Builder, iteration: &Loop, operands: &[String], types: &[Type]) -> Result<Vec<String>> {
        let (first, rest) = operands.split_at(iteration.carries);
        let ((rows, shared), [count, truth]) =
            (rest.split_at(iteration.scanned), [DType::I64, DType::Bool].map(|dtype| Type::new(dtype, &[])));
        let body = file.graph(|file| {
            let taken = Vec::from_iter((0..3 + iteration.carries).map(|_| file.name()));
            let rows = Vec::from_iter(rows.iter().map(|rows| file.node("Gather", &[rows, &taken[0]])));
            let results = self.body(
                file,
                &iteration.body,
                &[&taken[..1], &taken[3..], &rows, shared].concat(),
                iteration.carries + iteration.stacked,
            )?;
            let one = file.integer(1);
            let (goes_on, steps) = (
                if let Trips::While(_) = iteration.trips { &results[0] } else { &taken[1] },
                file.node("Add", &[&taken[2], &one]),
            );
            let inputs = taken
                .iter()
                .zip([&count, &truth, &count].into_iter().chain(types))
                .map(|(name, ty)| declared(name, ty));
            let outputs = [goes_on, &steps]
                .into_iter()
                .chain(&results)
                .zip([&truth, &count].into_iter().chain(iteration.body.output_types()));
            Ok([inputs.collect(), outputs.map(|(name, ty)| inner_output(file, name, ty)).collect()])
        })?;
        let limits = match &iteration.trips {
            Trips::Count(len) => [file.size(len)?, file.constant(DType::Bool, &[], &[1]), file.integer(0)],
            Trips::While(_) => [String::new(), first[0].clone(), file.integer(0)],
        };
        let inputs = Vec::from_iter(limits.iter().chain(first).map(String::as_str));
        let results =
            file.several("Loop", &inputs, 1 + iteration.carries + iteration.stacked, &[attribute("body", &body)]);
        if let Trips::While(symbol) = iteration.trips {
            self.bind(file, symbol, &results[0])?;
        }
        // A stack of no steps does not know its other sizes.
        results[1..].iter().zip(types).map(|(name, ty)| file.reshape(name, &ty.shape)).collect()
    }
}
