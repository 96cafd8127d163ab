//! The functions that primitives apply element by element or fold along axes, and the types that each accepts.
//! Integer arithmetic wraps.

use crate::dtype::DType;

/// A function of one element. The result has the operand's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Unary {
    Neg,
    Abs,
    /// -1, 0 or 1; NaN stays NaN.
    Sign,
    /// NaN stays NaN.
    Relu,
    /// Logical for bool, bitwise for integers.
    Not,
    Recip,
    Sqrt,
    Rsqrt,
    Exp,
    Expm1,
    Log,
    Log1p,
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Asinh,
    Cosh,
    Tanh,
    Sigmoid,
    Erf,
    Floor,
    Ceil,
    /// Halves go to the even neighbour.
    Round,
    Trunc,
    /// `x * (1 + erf(x / sqrt(2))) / 2`.
    Gelu,
    /// The derivative of [`Self::Gelu`].
    GeluSlope,
    /// `x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2`.
    GeluTanh,
    /// The derivative of [`Self::GeluTanh`].
    GeluTanhSlope,
}

/// A function of two elements of one type, which the result has too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    /// For integers, a negative exponent gives the true power rounded towards zero, and 0 for a base of 0.
    Pow,
    /// NaN wins.
    Max,
    /// NaN wins.
    Min,
    /// Rounds down. A zero integer divisor is an error.
    FloorDiv,
    /// Has the sign of the divisor. A zero integer divisor is an error.
    Rem,
    And,
    Or,
    Xor,
    /// `a * b`, but 0 wherever `a` is 0, even if `b` is infinite or NaN: a branch that got no gradient passes none on.
    Chain,
    /// `a` wherever `b > 0`, else 0.
    Gate,
}

/// A comparison of two elements of one type. The result is bool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Compare {
    Eq,
    Ne,
    Lt,
    Le,
}

/// A fold of many elements into one of the same type. NaN wins in `Max` and `Min`, whose axes are never empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Reduction {
    Sum,
    Prod,
    Max,
    Min,
}

/// Which element an arg-reduction finds: the first NaN if there is one, else the first of the largest or smallest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Extreme {
    Max,
    Min,
}

impl Unary {
    pub fn accepts(self, dtype: DType) -> bool {
        match self {
            Self::Neg | Self::Abs | Self::Sign | Self::Relu => dtype != DType::Bool,
            Self::Not => !dtype.is_float(),
            _ => dtype.is_float(),
        }
    }
}

impl Binary {
    pub fn accepts(self, dtype: DType) -> bool {
        match self {
            Self::Max | Self::Min => true,
            Self::Add | Self::Sub | Self::Mul | Self::Pow | Self::FloorDiv | Self::Rem => dtype != DType::Bool,
            Self::And | Self::Or | Self::Xor => !dtype.is_float(),
            Self::Div | Self::Chain | Self::Gate => dtype.is_float(),
        }
    }

    /// Whether some elements make the operation an error.
    pub fn can_fail(self, dtype: DType) -> bool {
        matches!(self, Self::FloorDiv | Self::Rem) && dtype.is_integer()
    }
}

impl Reduction {
    pub fn accepts(self, dtype: DType) -> bool {
        matches!(self, Self::Max | Self::Min) || dtype != DType::Bool
    }
}
