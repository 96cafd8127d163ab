//! Our own graph format, as docs/graph-format.md describes it. Files depend on every name here: add, and never change.

use crate::dtype::DType;
use crate::error::{Result, error};
use crate::io::stored::{Contents, Elements};
use crate::ir::{Binary, Compare, Op, Unary};
use crate::shape::Formula;
use serde::{Deserialize, Serialize};

pub(super) const VERSION: u32 = 1;
/// The keys in the metadata.
pub(super) const GRAPH: &str = "sporecast_graph";
pub(super) const GRAPH_VERSION: &str = "sporecast_graph_version";
pub(super) const CHECKSUM: &str = "sporecast_crc32";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Model {
    pub inputs: Vec<Input>,
    pub parameters: Vec<Weight>,
    pub outputs: Vec<String>,
    /// The parameters whose new values follow the outputs.
    pub updated: Vec<usize>,
    pub constraints: Vec<Constraint>,
    /// The rank that it is the part of, and the number of ranks, if it has been split.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rank: Option<[usize; 2]>,
    /// It takes the inputs and then the parameters.
    pub body: Body,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Input {
    pub name: String,
    pub dtype: String,
    pub shape: Vec<Option<usize>>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Weight {
    pub name: String,
    pub trainable: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Constraint {
    pub size: Formula,
    pub is: Relation,
    /// The symbol that must be bound before it is checked, if that is not an input's.
    pub after: Option<usize>,
    pub text: String,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Relation {
    Zero,
    NotZero,
    NotNegative,
}

/// Its values are numbered as they come: what it takes, and then the results of each step.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Body {
    pub steps: Vec<(Operation, Vec<usize>)>,
    pub outputs: Vec<usize>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Window {
    pub kernel: [usize; 2],
    pub stride: [usize; 2],
    pub dilation: [usize; 2],
    pub groups: usize,
    pub before: [Formula; 2],
    pub after: [Formula; 2],
}

/// Floats are text, because JSON has no infinity.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum Operation {
    Constant(String),
    Fill {
        value: String,
        dtype: String,
        shape: Vec<Formula>,
    },
    Size(Formula),
    Iota(Formula),
    Random(Vec<Formula>),
    Elementwise(String),
    Cast(String),
    Identity,
    StopGradient,
    Reshape(Vec<Formula>),
    Permute(Vec<usize>),
    Broadcast(Vec<Formula>),
    Slice {
        axis: usize,
        start: Formula,
        step: i64,
        len: Formula,
    },
    Unslice {
        axis: usize,
        start: Formula,
        step: i64,
        len: Formula,
    },
    Concat(usize),
    Append,
    Sum(Vec<usize>),
    Prod(Vec<usize>),
    Max(Vec<usize>),
    Min(Vec<usize>),
    Argmax(usize),
    Argmin(usize),
    Cumsum,
    Argsort {
        descending: bool,
        len: Formula,
    },
    /// The sum of the operands of so many ranks, which lie a stride apart, or else their stack.
    Collective {
        sums: bool,
        stride: usize,
        ranks: usize,
    },
    Matmul,
    IndexSelect(usize),
    IndexAdd(usize),
    Gather(usize),
    ScatterAdd(usize),
    PutRows,
    Nonzero(Formula),
    Softmax,
    LogSoftmax,
    Normalize(String),
    CrossEntropy,
    Attention {
        scale: String,
        causal: bool,
    },
    Conv(Window),
    ConvTranspose(Window, Vec<Formula>),
    MaxPool(Window),
    SumPool(Window),
    Bind(usize),
    Print(String),
    /// So many of its first operands, whose gradient for the others was the user's code.
    Bprop(usize),
    Cond {
        results: usize,
        if_true: Body,
        if_false: Body,
    },
    Scan {
        len: Formula,
        carries: usize,
        scanned: usize,
        stacked: usize,
        body: Body,
    },
    While {
        symbol: usize,
        carries: usize,
        stacked: usize,
        body: Body,
    },
}

macro_rules! elementwise {
    ($($family:ident: $($name:literal $variant:ident),*;)*) => {
        pub(super) fn elementwise_name(op: &Op) -> Option<&'static str> {
            match op {
                $(Op::$family(item) => Some(match item { $($family::$variant => $name,)* }),)*
                Op::Select => Some("where"),
                _ => None,
            }
        }

        pub(super) fn elementwise(name: &str) -> Result<Op> {
            match name {
                $($($name => Ok(Op::$family($family::$variant)),)*)*
                "where" => Ok(Op::Select),
                _ => Err(error!(Format, "`{name}` is not an operation; update sporecast if a later version wrote it")),
            }
        }
    };
}

elementwise! {
    Unary: "neg" Neg, "abs" Abs, "sign" Sign, "relu" Relu, "not" Not, "recip" Recip, "sqrt" Sqrt, "rsqrt" Rsqrt, "exp" Exp,
        "expm1" Expm1, "log" Log, "log1p" Log1p, "sin" Sin, "cos" Cos, "tan" Tan, "asin" Asin, "acos" Acos, "atan" Atan, "asinh" Asinh,
        "sinh" Sinh, "cosh" Cosh, "tanh" Tanh, "sigmoid" Sigmoid, "erf" Erf, "floor" Floor, "ceil" Ceil, "round" Round,
        "trunc" Trunc, "gelu_erf" Gelu, "gelu_erf_slope" GeluSlope, "gelu" GeluTanh, "gelu_slope" GeluTanhSlope;
    Binary: "add" Add, "sub" Sub, "mul" Mul, "div" Div, "pow" Pow, "maximum" Max, "minimum" Min, "floor_divide" FloorDiv,
        "remainder" Rem, "and" And, "or" Or, "xor" Xor, "chain" Chain, "gate" Gate;
    Compare: "eq" Eq, "ne" Ne, "lt" Lt, "le" Le;
}

pub(super) fn dtype(name: &str) -> Result<DType> {
    DType::ALL
        .iter()
        .copied()
        .find(|dtype| dtype.to_string() == name)
        .ok_or_else(|| error!(Format, "`{name}` is not an element type"))
}

/// Of the graph's text, and then of each tensor's name, type, sizes and elements.
pub(super) fn checksum(contents: &Contents<impl Elements>) -> Result<String> {
    let mut sum = crc32fast::Hasher::new();
    sum.update(contents.texts.get(GRAPH).map_or(&[], String::as_bytes));
    for (name, tensor) in &contents.tensors {
        sum.update(format!("{name} {} {:?}", tensor.ty().dtype, tensor.shape()).as_bytes());
        tensor.stream(&mut |bytes| {
            sum.update(bytes);
            Ok(())
        })?;
    }
    Ok(format!("{:08x}", sum.finalize()))
}
