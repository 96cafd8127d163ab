//! Writes the nodes of a MindIR graph, and those that compute sizes. MindSpore infers their types when it loads them.

use super::call::type_code;
use super::schema::{self, Attribute, TensorProto};
use crate::dtype::{Convert, DType, Number, with_element};
use crate::error::Result;
use crate::io::graph::Broadcasting;
use crate::io::protobuf::{code, encode};
use crate::ir::Type;
use crate::shape::{Formula, Size};
use bytes::Bytes;
use indexmap::IndexSet;
use rustc_hash::FxHashMap;

/// The name of the graph, and the start of the names in it.
pub(super) const GRAPH: &str = "sporecast";

/// No size reaches it.
const BEYOND_SIZES: i64 = 1 << 52;

/// An operand or an attribute.
#[derive(Clone, Copy)]
pub(super) enum Given<'a> {
    Name(&'a str),
    Integer(i64),
    Integers(&'a [i64]),
    Flag(bool),
    Text(&'static str),
}

impl<'a> From<&'a String> for Given<'a> {
    fn from(name: &'a String) -> Self {
        Self::Name(name)
    }
}

impl Given<'_> {
    fn attribute(self, name: &str) -> Attribute {
        let empty = Attribute { name: name.into(), ..Default::default() };
        match self {
            Self::Integer(i) => Attribute { kind: 7, i: Some(i), ..empty },
            Self::Flag(flag) => Attribute { kind: 9, i: Some(flag.into()), ..empty },
            Self::Name(text) | Self::Text(text) => Attribute { kind: 8, s: text.to_owned().into(), ..empty },
            Self::Integers(items) => {
                let item = |&number: &i64| encode(&Attribute { kind: 7, ints: vec![number], ..Default::default() });
                Attribute { kind: 20, values: items.iter().map(item).collect(), ..empty }
            }
        }
    }
}

/// Without its elements.
pub(super) fn tensor(name: String, dtype: DType, dims: impl IntoIterator<Item = i64>) -> TensorProto {
    TensorProto { name, dims: dims.into_iter().collect(), data_type: code(dtype), ..Default::default() }
}

#[derive(Default)]
pub(super) struct Builder {
    pub nodes: Vec<Bytes>,
    pub symbols: Vec<String>,
    /// Encoded without their names, which are their positions.
    primitives: IndexSet<Bytes>,
    /// The names of the nodes, by their encoding without one.
    written: FxHashMap<Bytes, String>,
}

impl Builder {
    pub fn primitives(&self) -> Vec<Bytes> {
        let name = |at: usize| encode(&schema::Primitive { name: format!("primitive:{at}"), ..Default::default() });
        self.primitives.iter().enumerate().map(|(at, rest)| [&name(at)[..], rest].concat().into()).collect()
    }

    fn push(&mut self, name: Option<String>, node: schema::Node) -> String {
        let key = encode(&node);
        if let Some(name) = self.written.get(&key).filter(|_| name.is_none()) {
            return name.clone();
        }
        let name = name.unwrap_or_else(|| format!("{GRAPH}:#{}", self.nodes.len()));
        self.nodes.push(encode(&schema::Node { name: name.clone(), outputs: vec![name.clone()], ..node }));
        self.written.insert(key, name.clone());
        name
    }

    fn value(&mut self, value: &Attribute) -> String {
        self.push(
            None,
            schema::Node { op_type: "Constant".into(), attributes: vec![encode(value)], ..Default::default() },
        )
    }

    fn name_of(&mut self, operand: Given) -> String {
        if let Given::Name(name) = operand { name.into() } else { self.value(&operand.attribute("value")) }
    }

    /// `attributes` are absent for a primitive whose settings are operands.
    pub fn named(
        &mut self,
        name: Option<String>,
        op: &str,
        operands: &[Given],
        attributes: Option<&[(&str, Given)]>,
    ) -> String {
        let primitive = schema::Primitive {
            op_type: op.into(),
            attributes: attributes.into_iter().flatten().map(|(name, given)| encode(&given.attribute(name))).collect(),
            kind: if attributes.is_some() { 1 } else { 2 },
            ..Default::default()
        };
        let op_type = format!("REF::primitive:{}", self.primitives.insert_full(encode(&primitive)).0);
        let inputs = operands.iter().map(|&operand| self.name_of(operand)).collect();
        self.push(name, schema::Node { op_type, inputs, ..Default::default() })
    }

    pub fn node(&mut self, op: &str, operands: &[Given]) -> String {
        self.named(None, op, operands, None)
    }

    pub fn with(&mut self, op: &str, operands: &[Given], attributes: &[(&str, Given)]) -> String {
        self.named(None, op, operands, Some(attributes))
    }

    pub fn tuple(&mut self, items: &[String]) -> String {
        self.with("MakeTuple", &Vec::from_iter(items.iter().map(Given::from)), &[])
    }

    pub fn constant(&mut self, dtype: DType, shape: &[usize], bytes: &[u8]) -> String {
        let empty = tensor("value0".into(), dtype, shape.iter().map(|&size| size as i64));
        let tensors = vec![encode(&TensorProto { raw_data: Bytes::copy_from_slice(bytes), ..empty })];
        self.value(&Attribute { name: "value".into(), kind: 19, tensors, ..Default::default() })
    }

    pub fn number(&mut self, value: f64, dtype: DType) -> String {
        self.number_of(Number::Float(value), dtype)
    }

    pub fn cast(&mut self, x: &String, dtype: DType) -> String {
        self.node("Cast", &[x.into(), Given::Integer(type_code(dtype))])
    }

    /// -1 if the size is negative, and else 0. The file's scalars can only add, multiply and divide.
    pub fn minus_one_if_negative(&mut self, size: &String) -> String {
        self.node("ScalarFloorDiv", &[size.into(), Given::Integer(BEYOND_SIZES)])
    }

    fn formula(&mut self, formula: &Formula) -> String {
        let (op, parts) = match formula {
            Formula::Number(number) => return self.name_of(Given::Integer(*number)),
            Formula::Symbol(number) => return self.symbols[*number].clone(),
            Formula::Sum(parts) => ("ScalarAdd", &parts[..]),
            Formula::Product(parts) => ("ScalarMul", &parts[..]),
            Formula::FloorDiv(parts) => ("ScalarFloorDiv", &parts[..]),
            Formula::Min(parts) | Formula::Max(parts) => {
                let [a, b] = parts.each_ref().map(|part| self.formula(part));
                let lead = self.node("ScalarSub", &[(&a).into(), (&b).into()]);
                let sign = self.minus_one_if_negative(&lead);
                let shortfall = self.node("ScalarMul", &[(&lead).into(), (&sign).into()]);
                let (op, from) = if matches!(formula, Formula::Max(_)) { ("ScalarAdd", a) } else { ("ScalarSub", b) };
                return self.node(op, &[(&from).into(), (&shortfall).into()]);
            }
        };
        let parts = Vec::from_iter(parts.iter().map(|part| self.formula(part)));
        let joined = parts.into_iter().reduce(|a, b| self.node(op, &[(&a).into(), (&b).into()]));
        joined.unwrap_or_else(|| self.name_of(Given::Integer((op == "ScalarMul").into())))
    }

    /// A scalar that is not a tensor.
    pub fn size(&mut self, size: &Size) -> String {
        self.formula(&size.formula())
    }

    /// A tuple of such.
    pub fn sizes(&mut self, sizes: &[Size]) -> String {
        if let Some(numbers) = sizes.iter().map(Size::constant).collect::<Option<Vec<_>>>() {
            return self.name_of(Given::Integers(&numbers));
        }
        let items = Vec::from_iter(sizes.iter().map(|size| self.size(size)));
        self.tuple(&items)
    }

    pub fn reshape(&mut self, x: &String, shape: &[Size]) -> String {
        let shape = self.sizes(shape);
        self.node("Reshape", &[x.into(), (&shape).into()])
    }
}

impl Broadcasting for Builder {
    fn number_of(&mut self, value: Number, dtype: DType) -> String {
        with_element!(dtype, T => self.constant(dtype, &[], bytemuck::bytes_of(&T::from_number(value))))
    }

    fn repeat(&mut self, x: &str, ty: &Type) -> Result<String> {
        let shape = self.sizes(&ty.shape);
        Ok(self.node("BroadcastTo", &[Given::Name(x), (&shape).into()]))
    }
}
