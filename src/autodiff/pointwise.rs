//! The gradient rules of elementwise functions. Slopes are applied with `chain`, so an element whose gradient is
//! zero passes zero on, even where its slope is infinite.

use super::rules::missing;
use crate::error::Result;
use crate::ir::{Binary, Op, Unary};
use crate::ops::where_;
use crate::tensor::heavy::{GradientStep, Gradients};
use crate::tensor::{Tensor, apply};
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

/// `sqrt(2 / pi)`.
const ROOT: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;

pub(super) fn unary(unary: Unary, x: &Tensor, y: &Tensor, g: &Tensor) -> Result<Option<Tensor>> {
    let slope = match unary {
        Unary::Sign | Unary::Floor | Unary::Ceil | Unary::Round | Unary::Trunc | Unary::Not => return Ok(None),
        Unary::Neg => return Ok(Some(-g)),
        Unary::Relu => return apply(Op::Binary(Binary::Gate), &[g, y]).map(Some),
        Unary::Abs => x.sign(),
        Unary::Recip => -y.square(),
        Unary::Sqrt => 0.5 / y,
        Unary::Rsqrt => y.square() * y * -0.5,
        Unary::Exp => y.clone(),
        Unary::Expm1 => x.exp(),
        Unary::Log => x.recip(),
        Unary::Log1p => (x + 1).recip(),
        Unary::Sin => x.cos(),
        Unary::Cos => -x.sin(),
        Unary::Tan => y.square() + 1,
        Unary::Asin => (1f64 - x.square()).rsqrt(),
        Unary::Acos => -(1f64 - x.square()).rsqrt(),
        Unary::Atan => (x.square() + 1).recip(),
        Unary::Sinh => x.cosh(),
        // Long before the square overflows, the 1 beside it is lost.
        Unary::Asinh => where_(&x.abs().gt(1e9), x.abs().recip(), (x.square() + 1).rsqrt()),
        Unary::Cosh => x.sinh(),
        Unary::Tanh => 1.0 - y.square(),
        Unary::Sigmoid => y * (1.0 - y),
        Unary::Erf => (-x.square()).exp() * FRAC_2_SQRT_PI,
        Unary::Gelu => apply(Op::Unary(Unary::GeluSlope), &[x])?,
        Unary::GeluTanh => apply(Op::Unary(Unary::GeluTanhSlope), &[x])?,
        Unary::GeluSlope => {
            let square = flat_beyond(x).square();
            (&square * -0.5).exp() * (2.0 - square) * (ROOT / 2.0)
        }
        Unary::GeluTanhSlope => {
            let x = flat_beyond(x);
            let cubic = x.square() * 0.044715;
            let (tanh, inner_slope) = ((&x * (&cubic + 1) * ROOT).tanh(), (&cubic * 3 + 1) * ROOT);
            (1.0 - tanh.square()) * (&inner_slope + cubic * (3.0 * ROOT) - x * tanh * inner_slope.square())
        }
    };
    Ok(Some(g.chain(slope)))
}

/// Beyond this, either GELU is straight to the last bit, and powers of `x` could overflow.
fn flat_beyond(x: &Tensor) -> Tensor {
    x.clamp(-40, 40)
}

pub(super) fn binary(binary: Binary, step: &GradientStep, g: &Tensor) -> Result<Gradients> {
    let (a, b, y) = (&step.operands[0], &step.operands[1], &step.results[0]);
    if binary == Binary::FloorDiv {
        return Ok(Vec::new());
    }
    if binary == Binary::Gate {
        return Ok(vec![Some(apply(Op::Binary(Binary::Gate), &[g, b])?)]);
    }
    step.each(|side| {
        let (tensor, other) = if side == 0 { (a, b) } else { (b, a) };
        Ok(match (binary, side) {
            (Binary::Add, _) | (Binary::Sub | Binary::Rem, 0) => g.clone(),
            (Binary::Sub, _) => -g,
            (Binary::Mul | Binary::Chain, _) => g.chain(other),
            (Binary::Div, 0) => g.chain(b.recip()),
            (Binary::Div, _) => g.chain(-y / b),
            (Binary::Rem, _) => g.chain(-a.floor_divide(b)),
            (Binary::Pow, 0) => g.chain(b.chain(a.pow(b - 1))),
            (Binary::Pow, _) => g.chain(y.chain(where_(&(a.eq(0) & b.eq(0)), 1, a).log())),
            (Binary::Max | Binary::Min, _) => {
                where_(&tensor.eq(other), g * 0.5, where_(&(tensor.eq(y) | tensor.is_nan()), g, 0))
            }
            _ => return Err(missing(&Op::Binary(binary))),
        })
    })
}
