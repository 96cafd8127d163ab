//! The operators that can be imported, each as tensor code.

mod arrange;
mod attention;
mod control;
mod detection;
mod fused;
mod fused_attention;
mod indexing;
mod losses;
mod math;
mod ngrams;
mod norms;
mod packing;
mod pointwise;
mod qlinear;
mod quantized;
mod random;
mod recurrent;
mod resize;
mod sampling;
mod scatter;
mod sequence;
mod signal;
mod windows;

pub(super) use control::call_function;

use super::body::Node;
use super::call::{self, Call, Operator, Setting};
use super::elements::{missing_type, narrow_type};
use super::{known, ratio};
use crate::error::Result;
use crate::tensor::Tensor;
use std::ops::Range;

type Table = fn(&str) -> Option<Operator>;

const STANDARD: &[Table] = &[
    arrange::find,
    attention::find,
    control::find,
    detection::find,
    indexing::find,
    losses::find,
    math::find,
    ngrams::find,
    norms::find,
    packing::find,
    pointwise::find,
    quantized::find,
    random::find,
    recurrent::find,
    resize::find,
    sampling::find,
    sequence::find,
    signal::find,
    windows::find,
];

/// Those that ONNX Runtime's optimiser and quantiser write.
const MICROSOFT: &str = "com.microsoft.";

/// `prefix` is the domain and a dot, or empty for the default one.
pub(super) fn find(prefix: &str, name: &str) -> Option<Operator> {
    let tables: &[Table] = match prefix {
        "" => STANDARD,
        MICROSOFT => &[fused::find, fused_attention::find, qlinear::find],
        _ => &[],
    };
    tables.iter().find_map(|find| find(name))
}

/// What the node asks of its operator that is not supported.
pub(super) fn missing_features(prefix: &str, node: &Node) -> Vec<String> {
    let (name, mut missing) = (&node.op_type, Vec::new());
    for (attribute, setting) in &node.settings {
        match (&**attribute, setting) {
            ("to" | "dtype" | "output_dtype" | "output_datatype", Setting::Integers(codes)) => {
                let is_needed = |&&code: &&i64| code != 0 && (name != "QuantizeLinear" || narrow_type(code).is_none());
                missing.extend(codes.iter().filter(is_needed).filter_map(|&code| missing_type(code)));
            }
            ("value_string" | "value_strings" | "pool_strings", _) => missing.push("strings".into()),
            ("format", Setting::Texts(formats)) if name == "DequantizePacked" => {
                let unknown = formats.iter().filter(|format| packing::block_type(format).is_none());
                missing.extend(unknown.map(|format| format!("{name} of {format}")));
            }
            _ => {}
        }
    }
    if prefix == MICROSOFT {
        missing.extend(
            fused_attention::missing_features(node).into_iter().map(|feature| format!("{prefix}{name} with {feature}")),
        );
    }
    missing
}

type Unpack = fn(&Call) -> Result<Tensor>;

/// For an operator that takes packed weights: the inputs that describe them, of which they are the first, and what unpacks them.
/// The operator takes the result in their place too.
pub(super) fn unpacker(node: &Node) -> Option<(Range<usize>, Unpack)> {
    match &*node.op_type {
        "DequantizePacked" => Some((0..1, packing::blocks)),
        "MatMulNBits" => Some((1..5, qlinear::unpacked_weights)),
        _ => None,
    }
}

/// All that says how a node unpacks its weights.
pub(super) fn packing(node: &Node, inputs: Range<usize>) -> impl PartialEq {
    let describe = |setting: &Setting| match setting {
        Setting::Integers(integers) => format!("{integers:?}"),
        Setting::Texts(texts) => format!("{texts:?}"),
        _ => String::new(),
    };
    let settings =
        std::collections::BTreeMap::from_iter(node.settings.iter().map(|(name, setting)| (name, describe(setting))));
    (&node.op_type, Vec::from_iter(node.inputs.iter().take(inputs.end).skip(inputs.start)), settings)
}
