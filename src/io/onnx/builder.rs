//! Writes the nodes of an ONNX graph, and those that compute sizes.

use super::schema::{self, Attribute, Dimension, ShapeProto, TensorProto, TensorType, TypeProto, ValueInfo};
use crate::dtype::{Convert, DType, Number, with_element};
use crate::error::{Result, error};
use crate::io::protobuf::{code, encode};
use crate::shape::{Formula, Size};
use bytes::Bytes;
use rustc_hash::FxHashMap;

/// Writes the nodes of an expression such as `(Add x (Exp y))`, where a number in brackets has the type `dtype`.
macro_rules! nodes {
    ($file:ident $dtype:ident ($op:ident $($operand:tt)*)) => {{
        let operands = [$(nodes!($file $dtype $operand)),*];
        $file.node(stringify!($op), &operands.each_ref().map(String::as_str))
    }};
    ($file:ident $dtype:ident [$number:expr]) => { $file.number($number, $dtype) };
    ($file:ident $dtype:ident $name:ident) => { String::clone(&$name) };
}
pub(super) use nodes;

#[derive(Default)]
pub(super) struct Builder {
    /// Of the innermost graph, as is what follows.
    nodes: Vec<Bytes>,
    pub symbols: FxHashMap<usize, String>,
    /// The nodes that depend on nothing but their operands, by their encoding without a name.
    written: FxHashMap<Bytes, String>,
    /// The values of the constants without axes.
    scalars: FxHashMap<String, Number>,
    count: usize,
}

pub(super) fn int(name: &str, value: impl TryInto<i64>) -> Attribute {
    Attribute { name: name.into(), kind: 2, i: value.try_into().ok(), ..Default::default() }
}

pub(super) fn ints(name: &str, values: &[usize]) -> Attribute {
    Attribute {
        name: name.into(),
        kind: 7,
        ints: values.iter().map(|&value| value as i64).collect(),
        ..Default::default()
    }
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
    encode(&ValueInfo { name: name.into(), ty: Some(TypeProto { tensor, sequence: None }) })
}

/// Without its elements.
pub(super) fn tensor(name: &str, dtype: DType, shape: &[usize]) -> TensorProto {
    let dims = shape.iter().map(|&size| size as i64).collect();
    TensorProto { name: name.into(), dims, data_type: code(dtype), ..Default::default() }
}

impl Builder {
    pub fn name(&mut self) -> String {
        self.count += 1;
        format!("#{}", self.count)
    }

    pub fn push(&mut self, name: &str, op_type: &str, inputs: &[&str], outputs: &[String], attributes: &[Attribute]) {
        let (inputs, attributes) =
            (inputs.iter().map(|&input| input.into()).collect(), attributes.iter().map(encode).collect());
        let node = schema::Node {
            overload: String::new(),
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
        match self.known(x) {
            Some(value) => self.scalar(value, dtype),
            None => self.with("Cast", &[x], &[int("to", code(dtype))]),
        }
    }

    pub fn constant(&mut self, dtype: DType, shape: &[usize], bytes: &[u8]) -> String {
        let t =
            Some(encode(&TensorProto { raw_data: Some(Bytes::copy_from_slice(bytes)), ..tensor("", dtype, shape) }));
        self.with("Constant", &[], &[Attribute { name: "value".into(), kind: 4, t, ..Default::default() }])
    }

    pub fn integer(&mut self, value: i64) -> String {
        self.constant(DType::I64, &[], &value.to_le_bytes())
    }

    pub fn integers(&mut self, values: &[i64]) -> String {
        self.constant(DType::I64, &[values.len()], bytemuck::cast_slice(values))
    }

    pub fn scalar(&mut self, value: Number, dtype: DType) -> String {
        let name = with_element!(dtype, T => self.constant(dtype, &[], bytemuck::bytes_of(&T::from_number(value))));
        self.scalars.insert(name.clone(), value.cast(dtype));
        name
    }

    /// Its value, if it is a `scalar`.
    pub fn known(&self, name: &str) -> Option<Number> {
        self.scalars.get(name).copied()
    }

    pub fn number(&mut self, value: f64, dtype: DType) -> String {
        self.scalar(Number::Float(value), dtype)
    }

    fn floor_divide(&mut self, a: &str, b: &str) -> String {
        let rest = self.node("Mod", &[a, b]);
        let multiple = self.node("Sub", &[a, &rest]);
        self.node("Div", &[&multiple, b])
    }

    fn formula(&mut self, formula: &Formula) -> Result<String> {
        let (op_type, parts) =
            match formula {
                Formula::Number(number) => return Ok(self.integer(*number)),
                Formula::Symbol(number) => {
                    return self.symbols.get(number).cloned().ok_or_else(|| {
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
            .map(|size| self.size(size).map(|text| self.node("Unsqueeze", &[&text, &front])))
            .collect::<Result<Vec<_>>>()?;
        Ok(self.with("Concat", &Vec::from_iter(parts.iter().map(String::as_str)), &[int("axis", 0)]))
    }

    pub fn reshape(&mut self, x: &str, shape: &[Size]) -> Result<String> {
        self.sizes(shape).map(|shape| self.with("Reshape", &[x, &shape], &[int("allowzero", 1)]))
    }

    pub fn expand(&mut self, x: &str, shape: &[Size], dtype: DType) -> Result<String> {
        if dtype == DType::BF16 {
            // ONNX Runtime cannot repeat these.
            let wide = self.cast(x, DType::F32);
            return self.expand(&wide, shape, DType::F32).map(|wide| self.cast(&wide, dtype));
        }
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
