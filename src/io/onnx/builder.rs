//! Writes the nodes of an ONNX graph, and those that compute sizes.

use super::schema::{self, Attribute, Dimension, ShapeProto, TensorProto, TensorType, TypeProto, ValueInfo};
use crate::dtype::DType;
use crate::error::{Result, error};
use crate::io::protobuf::{DTYPES, encode};
use crate::io::stored::Stored;
use crate::shape::{Formula, Size};
use bytes::Bytes;
use rustc_hash::FxHashMap;

#[derive(Default)]
pub(super) struct Builder {
    pub initializers: Vec<Bytes>,
    /// Of the innermost graph, as is what follows.
    nodes: Vec<Bytes>,
    pub symbols: FxHashMap<usize, String>,
    /// The nodes that depend on nothing but their operands, by their encoding without a name.
    written: FxHashMap<Bytes, String>,
    count: usize,
}

pub(super) fn code(dtype: DType) -> i32 {
    DTYPES.iter().find(|own| own.1 == dtype).map_or(0, |own| own.0)
}

pub(super) fn int(name: &str, value: impl TryInto<i64>) -> Attribute {
    Attribute { name: name.into(), kind: 2, i: value.try_into().ok(), ..Default::default() }
}

pub(super) fn ints(name: &str, values: &[usize]) -> Attribute {
    Attribute { name: name.into(), kind: 7, ints: values.iter().map(|&own| own as i64).collect(), ..Default::default() }
}

pub(super) fn float(name: &str, value: f64) -> Attribute {
    Attribute { name: name.into(), kind: 1, f: Some(value as f32), ..Default::default() }
}

pub(super) fn text(name: &str, value: &'static str) -> Attribute {
    Attribute { name: name.into(), kind: 3, s: Some(value.into()), ..Default::default() }
}

/// A size that varies has a name.
pub(super) fn value_info(name: &str, dtype: DType, shape: impl Iterator<Item = Result<i64, Option<String>>>) -> Bytes {
    let dims = shape.map(|size| encode(&Dimension { value: size.clone().ok(), param: size.err().flatten() })).collect();
    let tensor = Some(TensorType { elem_type: code(dtype), shape: Some(encode(&ShapeProto { dims })) });
    encode(&ValueInfo { name: name.into(), ty: Some(TypeProto { tensor }) })
}

fn tensor(name: &str, dtype: DType, shape: &[usize], bytes: Bytes) -> Bytes {
    let dims = shape.iter().map(|&own| own as i64).collect();
    encode(&TensorProto {
        name: name.into(),
        dims,
        data_type: code(dtype),
        raw_data: Some(bytes),
        ..Default::default()
    })
}

impl Builder {
    pub fn name(&mut self) -> String {
        self.count += 1;
        format!("#{}", self.count)
    }

    pub fn push(&mut self, name: &str, op_type: &str, inputs: &[&str], outputs: &[String], attributes: &[Attribute]) {
        let (inputs, attributes) =
            (inputs.iter().map(|&own| own.into()).collect(), attributes.iter().map(encode).collect());
        let node = schema::Node {
            name: name.into(),
            op_type: op_type.into(),
            inputs,
            outputs: outputs.into(),
            attributes,
            domain: String::new(),
        };
        self.nodes.push(encode(&node));
    }

    pub fn several(&mut self, op_type: &str, inputs: &[&str], count: usize, attributes: &[Attribute]) -> Vec<String> {
        let outputs = Vec::from_iter((0..count).map(|_| self.name()));
        self.push("", op_type, inputs, &outputs, attributes);
        outputs
    }

    pub fn with(&mut self, op_type: &str, inputs: &[&str], attributes: &[Attribute]) -> String {
        self.push("", op_type, inputs, &[], attributes);
        let key = self.nodes.pop().unwrap_or_default();
        let name =
            self.written.get(&key).cloned().unwrap_or_else(|| self.several(op_type, inputs, 1, attributes).remove(0));
        self.written.insert(key, name.clone());
        name
    }

    pub fn node(&mut self, op_type: &str, inputs: &[&str]) -> String {
        self.with(op_type, inputs, &[])
    }

    pub fn cast(&mut self, x: &str, dtype: DType) -> String {
        self.with("Cast", &[x], &[int("to", code(dtype))])
    }

    pub fn initializer(&mut self, name: &str, value: &Stored) {
        self.initializers.push(tensor(name, value.ty.dtype, &value.shape(), value.bytes.clone()));
    }

    pub fn constant(&mut self, dtype: DType, shape: &[usize], bytes: &[u8]) -> String {
        let t = Some(tensor("", dtype, shape, Bytes::copy_from_slice(bytes)));
        self.with("Constant", &[], &[Attribute { name: "value".into(), kind: 4, t, ..Default::default() }])
    }

    pub fn integer(&mut self, value: i64) -> String {
        self.constant(DType::I64, &[], &value.to_le_bytes())
    }

    pub fn integers(&mut self, values: &[i64]) -> String {
        self.constant(DType::I64, &[values.len()], bytemuck::cast_slice(values))
    }

    pub fn number(&mut self, value: f64, dtype: DType) -> String {
        match dtype {
            DType::F64 => self.constant(dtype, &[], &value.to_le_bytes()),
            DType::F32 => self.constant(dtype, &[], &(value as f32).to_le_bytes()),
            _ => {
                let wide = self.number(value, DType::F64);
                self.cast(&wide, dtype)
            }
        }
    }

    pub fn floor_divide(&mut self, a: &str, b: &str) -> String {
        let rest = self.node("Mod", &[a, b]);
        let multiple = self.node("Sub", &[a, &rest]);
        self.node("Div", &[&multiple, b])
    }

    fn formula(&mut self, formula: &Formula) -> Result<String> {
        let (op_type, parts) =
            match formula {
                Formula::Number(number) => return Ok(self.integer(*number)),
                Formula::Symbol(own) => {
                    return self.symbols.get(own).cloned().ok_or_else(|| {
                        error!(Format, "ONNX cannot use a size outside the branch or loop that finds it")
                    });
                }
                Formula::Sum(parts) => ("Add", &parts[..]),
                Formula::Product(parts) => ("Mul", &parts[..]),
                Formula::FloorDiv(parts) => ("Div", &parts[..]),
                Formula::Min(parts) => ("Min", &parts[..]),
                Formula::Max(parts) => ("Max", &parts[..]),
            };
        let parts = parts.iter().map(|part| self.formula(part)).collect::<Result<Vec<_>>>()?;
        let joined = parts
            .into_iter()
            .reduce(|a, b| if op_type == "Div" { self.floor_divide(&a, &b) } else { self.node(op_type, &[&a, &b]) });
        Ok(joined.unwrap_or_else(|| self.integer((op_type == "Mul").into())))
    }

    /// An `i64` without axes.
    pub fn size(&mut self, size: &Size) -> Result<String> {
        self.formula(&size.formula())
    }

    /// A vector of `i64`s.
    pub fn sizes(&mut self, sizes: &[Size]) -> Result<String> {
        if let Some(numbers) = sizes.iter().map(Size::constant).collect::<Option<Vec<_>>>() {
            return Ok(self.integers(&numbers));
        }
        let front = self.integers(&[0]);
        let parts = sizes
            .iter()
            .map(|size| self.size(size).map(|own| self.node("Unsqueeze", &[&own, &front])))
            .collect::<Result<Vec<_>>>()?;
        Ok(self.with("Concat", &Vec::from_iter(parts.iter().map(String::as_str)), &[int("axis", 0)]))
    }

    pub fn reshape(&mut self, x: &str, shape: &[Size]) -> Result<String> {
        self.sizes(shape).map(|shape| self.with("Reshape", &[x, &shape], &[int("allowzero", 1)]))
    }

    pub fn expand(&mut self, x: &str, shape: &[Size]) -> Result<String> {
        self.sizes(shape).map(|shape| self.node("Expand", &[x, &shape]))
    }

    /// A graph of the nodes that `work` writes, which gives the graph's inputs and outputs.
    pub fn graph(&mut self, work: impl FnOnce(&mut Self) -> Result<[Vec<Bytes>; 2]>) -> Result<schema::Graph> {
        let outer = (std::mem::take(&mut self.nodes), self.symbols.clone(), self.written.clone());
        let [inputs, outputs] = work(self)?;
        let graph = schema::Graph {
            name: self.name(),
            nodes: std::mem::take(&mut self.nodes),
            inputs,
            outputs,
            ..Default::default()
        };
        (self.nodes, self.symbols, self.written) = outer;
        Ok(graph)
    }
}
