//! Heavy operations, such as products and attention, as graphs and kernels know them. No list of them exists: each
//! brings its own [`Signature`], and a back end finds its kernel by name.

use super::{Attributes, Graph, Type, Types, Unique};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::shape::{AxisList, Size};
use std::any::Any;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

/// The half of a heavy operation's definition that needs no tensors. The other is `tensor::heavy::Definition`.
pub(crate) trait Signature: Any + Send + Sync {
    fn name(&self) -> &'static str;

    /// All that tells it from others of its name. Kernels read these.
    fn attributes(&self) -> Attributes;

    /// The same with other sizes, or `None` if it holds none. Like every signature that it gives, it has this type.
    fn map_sizes(&self, map: &dyn Fn(&Size) -> Size) -> Option<Arc<dyn Signature>>;

    /// The types of the results, or why the operands do not fit. Kernels trust what it has checked.
    fn infer(&self, operands: &[&Type], precision: Precision) -> Result<Types>;

    /// The arithmetic of its definition, for operands and results of these shapes. A multiplication and an addition
    /// count as two, and any other function of an element as one.
    fn flops(&self, operands: &[AxisList], results: &[AxisList]) -> u64;

    fn fusion(&self) -> Fusion {
        Fusion::None
    }

    /// The order in memory in which its kernels write their results.
    fn order<'a>(&'a self, _first_operand: &'a Type) -> Order<'a> {
        Order::RowMajor
    }

    /// Whether it reads quantised operands as they are. Otherwise they are converted first.
    fn takes_quantized(&self) -> bool {
        false
    }

    /// Whether its operands and results must keep the types that they have, so that no cast may move into it.
    fn has_fixed_types(&self) -> bool {
        false
    }

    /// Whether the operand at this position must be row-major. Whoever applies it or plans it then sees to that.
    fn needs_row_major(&self, _position: usize) -> bool {
        false
    }

    /// Whether its kernel may refuse the elements that it is given, such as an index.
    fn can_fail(&self) -> bool {
        false
    }

    /// The same with only its first result, if that is less work.
    fn first_result_only(&self) -> Option<Arc<dyn Signature>> {
        None
    }

    /// For a user's operation, which has no attributes: whether the other has its type and equal fields.
    fn has_fields_of(&self, _other: &dyn Any) -> bool {
        false
    }

    /// The host's kernels for a built-in operation, unless it runs inside regions. `host_kernels!` writes this.
    fn host_kernels(&self) -> Option<&'static dyn Any> {
        None
    }

    /// The `backend::Kernels` of a user's operation. No back end knows its name or checks its types.
    fn custom_kernels(&self) -> Option<&dyn Any> {
        None
    }
}

/// A heavy operation converts its float operands to `accumulator`, computes in that, and rounds once to `result`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Precision {
    pub accumulator: DType,
    pub result: DType,
}

impl Precision {
    /// For a result of this type.
    pub fn of(result: DType) -> Self {
        Self { accumulator: result.dequantized().widened(), result: result.dequantized() }
    }
}

/// What the compiler may merge an operation with.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fusion {
    None,
    /// Its results depend on whole rows of the operands and on nothing else, so it joins regions.
    Rows,
    /// It takes an [`Epilogue`] whose bias lies along the last axis. A right operand of two axes meets one tall matrix.
    Product,
    /// It takes an [`Epilogue`] whose bias lies along axis 1.
    Channels,
}

pub(crate) enum Order<'a> {
    RowMajor,
    /// These axes, the outermost first.
    Axes([usize; 4]),
    LikeLastOperand,
    /// What the back end likes around a convolution of images of this shape, whose weights are the second operand.
    Images {
        shape: &'a [Size],
        groups: usize,
    },
}

/// What a product or a convolution does to each sum before it rounds and stores it, in this order. The vectors and the addend
/// follow the other operands, and have the accumulator's type. Only the compiler sets these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Epilogue {
    /// Adds a contiguous vector with one element for each column or output channel.
    pub bias: bool,
    /// A batch norm, by three more such vectors: subtracts the first, multiplies by the second and adds the third. It is only
    /// for the convolutions of a back end that fuses them, and so is the ceiling.
    pub norm: bool,
    /// Adds an array with the output's shape, strides and type.
    pub addend: bool,
    /// Replaces negative numbers by zero; NaN stays NaN.
    pub relu: bool,
    /// The bits of a positive `f32` that replaces larger numbers, after a ReLU.
    pub ceiling: Option<u32>,
}

impl Epilogue {
    pub const NONE: Self = Self { bias: false, norm: false, addend: false, relu: false, ceiling: None };

    /// The number of vectors among the operands.
    pub fn vectors(self) -> usize {
        usize::from(self.bias) + 3 * usize::from(self.norm)
    }
}

#[derive(Clone)]
pub(crate) struct Heavy {
    pub signature: Arc<dyn Signature>,
    /// What leads from the signature to the rest of the definition, which a later layer knows.
    pub rules: &'static (dyn Any + Send + Sync),
    pub precision: Precision,
    pub epilogue: Epilogue,
    /// The same in other operations, if it was recorded for a back end that has no kernel for it. It is recorded with the
    /// node because it may ask about sizes, which only a trace can answer.
    pub decomposition: Option<Unique<Graph>>,
}

impl Heavy {
    pub fn name(&self) -> &'static str {
        self.signature.name()
    }

    pub fn attributes(&self) -> Attributes {
        self.signature.attributes()
    }

    pub fn is_built_in(&self) -> bool {
        self.signature.custom_kernels().is_none()
    }

    pub fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let accumulator = self.precision.accumulator;
        for dtype in operands.iter().map(|ty| ty.dtype).filter(|dtype| dtype.is_float() && self.is_built_in()) {
            let fits = dtype.widened() == accumulator || dtype.is_quantized();
            ensure!(fits, DType, "got {dtype} elements where {accumulator} ones belong");
        }
        let types = self.signature.infer(operands, self.precision)?;
        types.iter().try_for_each(Type::check_limits).map(|()| types)
    }

    /// The same for operands and results that have `f32` in place of half precision.
    pub fn widened(&self) -> Self {
        Self { precision: Precision::of(self.precision.accumulator), ..self.clone() }
    }

    pub fn map_sizes(&self, map: &dyn Fn(&Size) -> Size) -> Self {
        Self {
            signature: self.signature.map_sizes(map).unwrap_or_else(|| self.signature.clone()),
            decomposition: self.decomposition.as_ref().map(|graph| graph.map_sizes(map).into()),
            ..*self
        }
    }

    fn identity(&self) -> impl Eq + Hash + fmt::Debug {
        let user = (!self.is_built_in()).then(|| Arc::as_ptr(&self.signature).addr());
        (self.name(), self.attributes(), user, self.precision, self.epilogue)
    }
}

impl PartialEq for Heavy {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Heavy {}

impl Hash for Heavy {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl fmt::Debug for Heavy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.identity().fmt(f)
    }
}
