//! The fields that we use of MindIR's messages.

use bytes::Bytes;
use prost::Message;

/// The numbers of the fields that lead from a model to the elements of a weight.
pub(super) const GRAPH_FIELD: u32 = 7;
pub(super) const PARAMETER_FIELD: u32 = 3;
pub(super) const RAW_DATA_FIELD: u32 = 9;

#[derive(Clone, Message)]
pub(super) struct Model {
    #[prost(string, tag = "1")]
    pub ir_version: String,
    #[prost(string, tag = "2")]
    pub producer_name: String,
    #[prost(string, tag = "5")]
    pub model_version: String,
    #[prost(bytes = "bytes", optional, tag = "7")]
    pub graph: Option<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "8")]
    pub functions: Vec<Bytes>,
    #[prost(bool, optional, tag = "10")]
    pub little_endian: Option<bool>,
    #[prost(bytes = "bytes", repeated, tag = "12")]
    pub primitives: Vec<Bytes>,
    #[prost(int64, tag = "13")]
    pub mind_ir_version: i64,
}

#[derive(Clone, Message)]
pub(super) struct Graph {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    pub nodes: Vec<Bytes>,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(bytes = "bytes", repeated, tag = "3")]
    pub parameters: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "5")]
    pub inputs: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "6")]
    pub outputs: Vec<Bytes>,
}

#[derive(Clone, Message)]
pub(super) struct Node {
    #[prost(string, repeated, tag = "1")]
    pub inputs: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    pub outputs: Vec<String>,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(string, tag = "4")]
    pub op_type: String,
    #[prost(bytes = "bytes", repeated, tag = "5")]
    pub attributes: Vec<Bytes>,
}

#[derive(Clone, Message)]
pub(super) struct Primitive {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub op_type: String,
    #[prost(bytes = "bytes", repeated, tag = "3")]
    pub attributes: Vec<Bytes>,
    /// 1 if its settings are attributes, and 2 if they are operands.
    #[prost(int32, tag = "5")]
    pub kind: i32,
}

#[derive(Clone, Message)]
pub(super) struct Attribute {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(float, tag = "2")]
    pub f: f32,
    #[prost(int64, optional, tag = "3")]
    pub i: Option<i64>,
    #[prost(double, tag = "4")]
    pub d: f64,
    #[prost(bytes = "bytes", tag = "5")]
    pub s: Bytes,
    #[prost(float, repeated, packed = "false", tag = "8")]
    pub floats: Vec<f32>,
    #[prost(double, repeated, packed = "false", tag = "9")]
    pub doubles: Vec<f64>,
    #[prost(int64, repeated, packed = "false", tag = "10")]
    pub ints: Vec<i64>,
    #[prost(bytes = "bytes", repeated, tag = "11")]
    pub strings: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "12")]
    pub tensors: Vec<Bytes>,
    #[prost(int32, tag = "16")]
    pub kind: i32,
    #[prost(bytes = "bytes", repeated, tag = "17")]
    pub values: Vec<Bytes>,
}

#[derive(Clone, Message)]
pub(super) struct TensorProto {
    #[prost(int64, repeated, packed = "false", tag = "1")]
    pub dims: Vec<i64>,
    #[prost(int32, tag = "2")]
    pub data_type: i32,
    #[prost(string, tag = "7")]
    pub name: String,
    #[prost(bytes = "bytes", tag = "9")]
    pub raw_data: Bytes,
    #[prost(message, optional, tag = "12")]
    pub external_data: Option<External>,
    #[prost(string, tag = "13")]
    pub ref_key: String,
    #[prost(int32, tag = "16")]
    pub compression: i32,
    #[prost(bytes = "bytes", repeated, tag = "17")]
    pub quantization: Vec<Bytes>,
}

#[derive(Clone, Message)]
pub(super) struct External {
    #[prost(string, tag = "1")]
    pub location: String,
    #[prost(int64, tag = "2")]
    pub offset: i64,
    #[prost(int64, tag = "3")]
    pub length: i64,
}

#[derive(Clone, Message)]
pub(super) struct ValueInfo {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(bytes = "bytes", repeated, tag = "2")]
    pub tensors: Vec<Bytes>,
}
