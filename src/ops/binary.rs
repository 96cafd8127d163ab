//! Elementwise operations on two or three operands: arithmetic, comparisons, logic and choice.

use super::operand::{Operand, Side, extent, result_type, shortcut, tensors};
use super::precision::Operations;
use super::split::shared_side;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ir::{Binary, Compare, Op};
use crate::tensor::{Tensor, apply, operation};

/// Applies a primitive to both operands in the type `dtype`.
fn apply_as(op: Op, dtype: DType, sides: &[Side; 2]) -> Result<Tensor> {
    let (shape, device) = extent(sides)?;
    let shared = [shared_side(sides, 0)?, shared_side(sides, 1)?];
    let side = |index: usize| shared[index].as_ref().unwrap_or(&sides[index]).expanded(dtype, &shape, device);
    apply(op, &[&*side(0)?, &*side(1)?])
}

#[track_caller]
pub(super) fn arithmetic(name: &'static str, binary: Binary, mut sides: [Side; 2]) -> Tensor {
    for side in &mut sides {
        side.autocast(Operations::Arithmetic);
    }
    if let Some(result) = binary.accepts(DType::F32).then(|| shortcut(&Op::Binary(binary), sides.each_ref())).flatten()
    {
        return result;
    }
    operation(name, &tensors(&sides), || {
        let dtype = result_type(&sides, matches!(binary, Binary::Add | Binary::Sub | Binary::Mul | Binary::Div))?;
        let (binary, dtype) = match (binary, dtype) {
            (Binary::Div, dtype) if !dtype.is_float() => (binary, DType::F32),
            (Binary::Add, DType::Bool) => (Binary::Or, dtype),
            (Binary::Mul, DType::Bool) => (Binary::And, dtype),
            other => other,
        };
        // A number such as 1e-8 or a length of 70,000 is lost if it is rounded to half precision first.
        if dtype.is_half() && sides.iter().any(|side| side.tensor().is_none_or(|tensor| tensor.dtype() != dtype)) {
            return Ok(apply_as(Op::Binary(binary), DType::F32, &sides)?.cast(dtype));
        }
        apply_as(Op::Binary(binary), dtype, &sides)
    })
}

#[track_caller]
fn compare(name: &'static str, compare: Compare, sides: [Side; 2]) -> Tensor {
    operation(name, &tensors(&sides), || apply_as(Op::Compare(compare), result_type(&sides, false)?, &sides))
}

#[track_caller]
fn logic(name: &'static str, binary: Binary, sides: [Side; 2]) -> Tensor {
    operation(name, &tensors(&sides), || apply_as(Op::Binary(binary), DType::Bool, &sides))
}

/// `if_true` where the boolean `condition` holds, and `if_false` elsewhere. The side that is not chosen gets no
/// gradient, and its elementwise functions pass no NaN back even where their slopes are infinite.
///
/// ```
/// # use sporecast::prelude::*;
/// let x = Tensor::from_vec(vec![4.0f32, -1.0], [2]);
/// assert_eq!(ops::where_(&x.gt(0), x.sqrt(), 0.0).to_vec::<f32>()?, [2.0, 0.0]);
/// # Ok::<(), sporecast::Error>(())
/// ```
#[doc(alias = "where")]
#[track_caller]
pub fn where_(condition: &Tensor, if_true: impl Operand, if_false: impl Operand) -> Tensor {
    choose("where_", [condition.side(), if_true.side(), if_false.side()], None)
}

#[track_caller]
fn choose(name: &'static str, sides: [Side; 3], dtype: Option<DType>) -> Tensor {
    operation(name, &tensors(&sides), || {
        let element_type = result_type(&sides[..1], true)?;
        ensure!(
            element_type == DType::Bool,
            DType,
            "the condition must be bool, not {element_type}; compare it first, as in `ne(0)`"
        );
        let (dtype, (shape, device)) = (dtype.map_or_else(|| result_type(&sides[1..], false), Ok)?, extent(&sides)?);
        let shared = [None, shared_side(&sides, 1)?, shared_side(&sides, 2)?];
        let side =
            |index: usize, dtype| shared[index].as_ref().unwrap_or(&sides[index]).expanded(dtype, &shape, device);
        apply(Op::Select, &[&*side(0, DType::Bool)?, &*side(1, dtype)?, &*side(2, dtype)?])
    })
}

macro_rules! methods {
    ($($(#[$doc:meta])* $name:ident: $family:ident($op:expr, $first:literal);)*) => {
        impl Tensor {$(
            $(#[$doc])*
            #[track_caller]
            pub fn $name(&self, other: impl Operand) -> Tensor {
                let mut sides = [self.side(), other.side()];
                sides.swap(0, $first);
                $family(stringify!($name), $op, sides)
            }
        )*}
    };
}

methods! {
    /// The quotient, rounded down. A zero integer divisor is an error.
    floor_divide: arithmetic(Binary::FloorDiv, 0);
    /// What [`floor_divide`](Self::floor_divide) leaves over, with the sign of the divisor. Also written `%`.
    remainder: arithmetic(Binary::Rem, 0);
    /// The larger of each pair. NaN wins, and a tie shares the gradient equally.
    maximum: arithmetic(Binary::Max, 0);
    /// The smaller of each pair. NaN wins, and a tie shares the gradient equally.
    minimum: arithmetic(Binary::Min, 0);
    /// Where the elements are equal.
    eq: compare(Compare::Eq, 0);
    /// Where the elements differ.
    ne: compare(Compare::Ne, 0);
    /// Where this one is less.
    lt: compare(Compare::Lt, 0);
    /// Where this one is less or equal.
    le: compare(Compare::Le, 0);
    /// Where this one is greater.
    gt: compare(Compare::Lt, 1);
    /// Where this one is greater or equal.
    ge: compare(Compare::Le, 1);
    /// Where neither is zero.
    logical_and: logic(Binary::And, 0);
    /// Where either is not zero.
    logical_or: logic(Binary::Or, 0);
    /// Where exactly one is not zero.
    logical_xor: logic(Binary::Xor, 0);
}

impl Tensor {
    /// Each element to the power `exponent`.
    #[track_caller]
    pub fn pow(&self, exponent: impl Operand) -> Tensor {
        self.power(&exponent)
    }

    #[track_caller]
    fn power(&self, exponent: &dyn Operand) -> Tensor {
        let x = &*self.autocast(Operations::Pow);
        let sides = [x.side(), exponent.side()];
        operation("pow", &tensors(&sides), || {
            let is_float = x.ty()?.dtype.is_float();
            Ok(match &sides[1] {
                Side::Number(number) if is_float && number.to_f64() == 2.0 => x * x,
                Side::Number(number) if is_float && number.to_f64() == 3.0 => x.in_full_precision(|x| Ok(x * x * x))?,
                _ => arithmetic("pow", Binary::Pow, [x.side(), exponent.side()]),
            })
        })
    }

    /// Each element brought within `min..=max`. NaN stays NaN, and an element on a bound keeps its gradient.
    #[track_caller]
    pub fn clamp(&self, min: impl Operand, max: impl Operand) -> Tensor {
        operation("clamp", &[self], || Ok(self.clamp_min(min).clamp_max(max)))
    }

    /// As [`clamp`](Self::clamp), with no upper bound.
    #[track_caller]
    pub fn clamp_min(&self, min: impl Operand) -> Tensor {
        operation("clamp_min", &[self], || Ok(where_(&(self.ge(&min) | self.is_nan()), self, &min)))
    }

    /// As [`clamp`](Self::clamp), with no lower bound.
    #[track_caller]
    pub fn clamp_max(&self, max: impl Operand) -> Tensor {
        operation("clamp_max", &[self], || Ok(where_(&(self.le(&max) | self.is_nan()), self, &max)))
    }

    /// The point at `weight` on the line from these elements, at 0, to `end`, at 1.
    #[track_caller]
    pub fn lerp(&self, end: impl Operand, weight: impl Operand) -> Tensor {
        operation("lerp", &[self], || Ok(self - (self - end) * weight))
    }

    /// `value`, in this tensor's type, where the boolean `mask` holds.
    #[track_caller]
    pub fn masked_fill(&self, mask: &Tensor, value: impl Operand) -> Tensor {
        choose("masked_fill", [mask.side(), value.side(), self.side()], Some(self.dtype()))
    }

    /// One step of the chain rule: this gradient times `slope`, but zero wherever the gradient is.
    pub(crate) fn chain(&self, slope: impl Operand) -> Tensor {
        arithmetic("gradient", Binary::Chain, [self.side(), slope.side()])
    }
}
