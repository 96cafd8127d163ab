//! Functions of one element.

use super::Operand;
use super::operand::shortcut;
use super::precision::Operations;
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Op, Unary};
use crate::tensor::{Tensor, apply, operation};

macro_rules! primitives {
    ($($(#[$doc:meta])* $name:ident $unary:ident)*) => {
        impl Tensor {$(
            $(#[$doc])*
            #[track_caller]
            pub fn $name(&self) -> Tensor {
                self.unary(stringify!($name), Unary::$unary)
            }
        )*}
    };
}

primitives! {
    /// The absolute value. Its gradient at 0 is 0.
    abs Abs
    /// -1, 0 or 1; NaN stays NaN.
    sign Sign
    /// `max(x, 0)`. NaN stays NaN, and the gradient at 0 is 0.
    relu Relu
    /// `1 / x`.
    recip Recip
    /// The square root.
    sqrt Sqrt
    /// `1 / sqrt(x)`.
    rsqrt Rsqrt
    /// `e^x`.
    exp Exp
    /// `e^x - 1`, accurate near 0.
    expm1 Expm1
    /// The natural logarithm.
    log Log
    /// `log(1 + x)`, accurate near 0.
    log1p Log1p
    /// The sine.
    sin Sin
    /// The cosine.
    cos Cos
    /// The tangent.
    tan Tan
    /// The inverse sine.
    asin Asin
    /// The inverse cosine.
    acos Acos
    /// The inverse tangent.
    atan Atan
    /// The hyperbolic sine.
    sinh Sinh
    /// The inverse hyperbolic sine.
    asinh Asinh
    /// The hyperbolic cosine.
    cosh Cosh
    /// The hyperbolic tangent.
    tanh Tanh
    /// `1 / (1 + e^-x)`.
    sigmoid Sigmoid
    /// The error function.
    erf Erf
    /// Rounds down.
    floor Floor
    /// Rounds up.
    ceil Ceil
    /// Rounds to the nearest integer, and halves to the even one.
    round Round
    /// Rounds towards zero.
    trunc Trunc
    /// GELU in its tanh approximation, which is MindSpore's default.
    gelu GeluTanh
    /// GELU with the error function, which is PyTorch's default.
    gelu_erf Gelu
}

impl Tensor {
    /// Functions that only floats have turn other elements into `f32` first.
    #[track_caller]
    pub(crate) fn unary(&self, name: &'static str, unary: Unary) -> Tensor {
        let class = match unary {
            Unary::Exp | Unary::Expm1 => Operations::Exp,
            Unary::Log | Unary::Log1p => Operations::Log,
            _ => Operations::Arithmetic,
        };
        self.autocast(class).unary_as_given(name, unary)
    }

    #[track_caller]
    fn unary_as_given(&self, name: &'static str, unary: Unary) -> Tensor {
        if let Some(result) =
            unary.accepts(DType::F32).then(|| shortcut(&Op::Unary(unary), [&self.side(); 2])).flatten()
        {
            return result;
        }
        operation(name, &[self], || match unary {
            _ if unary.accepts(self.dtype().dequantized()) || unary.accepts(DType::I64) => {
                apply(Op::Unary(unary), &[self])
            }
            Unary::Floor | Unary::Ceil | Unary::Round | Unary::Trunc => Ok(self.clone()),
            _ => apply(Op::Unary(unary), &[&self.cast(DType::F32)]),
        })
    }

    /// Runs `work` on the elements in `f32` or `f64`, and gives its result this tensor's type if that is a float.
    pub(crate) fn in_full_precision(&self, work: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        match self.ty()?.dtype {
            DType::F32 | DType::F64 => work(self),
            dtype => Ok(work(&self.cast(DType::F32))?.cast(if dtype.is_half() { dtype } else { DType::F32 })),
        }
    }

    /// In `f32` if it has half precision.
    #[inline(never)]
    pub(crate) fn widened(&self) -> Tensor {
        self.cast(self.dtype().widened())
    }

    /// As an operand of a heavy operation with a result of this type: as it is if that accumulates it, and else cast.
    pub(super) fn accumulable(&self, result: DType) -> Tensor {
        if self.dtype().widened() == result.widened() { self.clone() } else { self.cast(result.widened()) }
    }

    /// The elements in another type. Floats are truncated and saturate into integers, integers wrap into narrower
    /// ones, and anything but zero is true. Only [`quantize`](Self::quantize) makes a quantised tensor.
    #[track_caller]
    pub fn cast(&self, dtype: DType) -> Tensor {
        let is_refused = dtype.is_quantized() && crate::error::Operation::current_line().is_none();
        operation("cast", &[self], || {
            let element_type = self.ty()?.dtype;
            crate::error::ensure!(
                !is_refused || element_type == dtype,
                DType,
                "a cast cannot give {dtype} elements; use `quantize`"
            );
            if element_type == dtype || !element_type.is_quantized() && element_type == dtype.dequantized() {
                Ok(self.clone())
            } else {
                apply(Op::Cast(dtype), &[self])
            }
        })
    }

    /// The same elements, as a constant to every gradient call.
    #[doc(alias = "detach")]
    #[track_caller]
    pub fn stop_gradient(&self) -> Tensor {
        operation("stop_gradient", &[self], || apply(Op::StopGradient, &[self]))
    }

    /// `x * x`.
    #[track_caller]
    pub fn square(&self) -> Tensor {
        operation("square", &[self], || Ok(self * self))
    }

    /// The logarithm to base 2.
    #[track_caller]
    pub fn log2(&self) -> Tensor {
        operation("log2", &[self], || self.in_full_precision(|x| Ok(x.log() / std::f64::consts::LN_2)))
    }

    /// The logarithm to base 10.
    #[track_caller]
    pub fn log10(&self) -> Tensor {
        operation("log10", &[self], || self.in_full_precision(|x| Ok(x.log() / std::f64::consts::LN_10)))
    }

    /// Where the element is zero or false. `!` is the same for bools, and bitwise for integers.
    #[track_caller]
    pub fn logical_not(&self) -> Tensor {
        operation("logical_not", &[self], || Ok(!self.cast(DType::Bool)))
    }

    /// Where the element is NaN.
    #[track_caller]
    pub fn is_nan(&self) -> Tensor {
        operation("is_nan", &[self], || Ok(self.ne(self)))
    }

    /// Where the element is infinite.
    #[track_caller]
    pub fn is_inf(&self) -> Tensor {
        operation("is_inf", &[self], || Ok(self.eq(f64::INFINITY) | self.eq(f64::NEG_INFINITY)))
    }

    /// Where the element is neither NaN nor infinite.
    #[track_caller]
    pub fn is_finite(&self) -> Tensor {
        operation("is_finite", &[self], || Ok(self.lt(f64::INFINITY) & self.gt(f64::NEG_INFINITY)))
    }
}
