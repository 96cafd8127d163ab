//! The elementwise primitives as ONNX's operators, with our rules for overflow, zero divisors and casts.

use super::builder::{Builder, int, nodes};
use crate::dtype::{DType, Number};
use crate::ir::{Binary, Unary};
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

/// Nothing if ONNX cannot hold it.
pub(super) fn unary(f: &mut Builder, unary: Unary, x: &String, t: DType) -> Option<String> {
    use Unary::*;
    Some(match unary {
        Neg if t.is_unsigned() => nodes!(f t (Sub [0.0] x)),
        Sign if !t.is_float() => {
            let [is_positive, is_negative] = [nodes!(f t (Greater x [0.0])), nodes!(f t (Less x [0.0]))];
            let [positive, negative] = [f.cast(&is_positive, t), f.cast(&is_negative, t)];
            nodes!(f t (Sub positive negative))
        }
        Neg | Abs | Sign | Sqrt | Exp | Log | Sin | Cos | Tan | Asin | Acos | Atan | Sinh | Asinh | Cosh | Tanh
        | Sigmoid | Erf | Floor | Ceil | Round => f.node(&format!("{unary:?}"), &[x]),
        Relu if t.is_float() => nodes!(f t (Relu x)),
        Relu => {
            let is_positive = nodes!(f t (Greater x [0.0]));
            let kept = f.cast(&is_positive, t);
            nodes!(f t (Mul x kept))
        }
        Not if t == DType::Bool => nodes!(f t (Not x)),
        Not => nodes!(f t (BitwiseNot x)),
        Recip => nodes!(f t (Reciprocal x)),
        Rsqrt => nodes!(f t (Reciprocal (Sqrt x))),
        // These two forms stay accurate near 0.
        Expm1 => nodes!(f t (Mul (Tanh (Mul x [0.5])) (Add (Exp x) [1.0]))),
        Log1p => {
            let sum = nodes!(f t (Add x [1.0]));
            nodes!(f t (Where (Less (Abs x) [0.5]) (Add (Log sum) (Div (Sub x (Sub sum [1.0])) sum)) (Log sum)))
        }
        Trunc => nodes!(f t (Where (Less x [0.0]) (Ceil x) (Floor x))),
        Gelu | GeluTanh => {
            let gelu = if unary == Gelu {
                nodes!(f t (Mul (Mul x [0.5]) (Add (Erf (Mul x [FRAC_1_SQRT_2])) [1.0])))
            } else {
                let cubic = nodes!(f t (Add x (Mul (Mul (Mul x x) x) [0.044715])));
                nodes!(f t (Mul x (Sigmoid (Mul cubic [2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2]))))
            };
            // There it is 0 even in `f64`, and the product would be NaN for an infinity.
            nodes!(f t (Where (Less x [-40.0]) [0.0] gelu))
        }
        GeluSlope | GeluTanhSlope => return None,
    })
}

pub(super) fn binary(f: &mut Builder, binary: Binary, a: &String, b: &String, t: DType) -> String {
    use Binary::*;
    match binary {
        Max | Or if t == DType::Bool => nodes!(f t (Or a b)),
        Min | And if t == DType::Bool => nodes!(f t (And a b)),
        Xor if t == DType::Bool => nodes!(f t (Xor a b)),
        And | Or | Xor => f.node(&format!("Bitwise{binary:?}"), &[a, b]),
        Pow if !t.is_float() => integer_power(f, a, b, t),
        Rem | FloorDiv if !t.is_float() => integer_division(f, binary, a, b, t),
        Add | Sub | Mul | Div | Pow | Max | Min => f.node(&format!("{binary:?}"), &[a, b]),
        Rem | FloorDiv => {
            let rest = f.with("Mod", &[a, b], &[int("fmod", 1)]);
            let differs = nodes!(f t (Less (Mul (Sign rest) b) [0.0]));
            if binary == Rem {
                return nodes!(f t (Where differs (Add rest b) rest));
            }
            nodes!(f t (Where (Equal b [0.0]) (Div a b) (Sub (Round (Div (Sub a rest) b)) (Where differs [1.0] [0.0]))))
        }
        Chain => nodes!(f t (Where (Equal a [0.0]) [0.0] (Mul a b))),
        Gate => nodes!(f t (Where (Greater b [0.0]) a [0.0])),
    }
}

fn integer_division(f: &mut Builder, binary: Binary, a: &str, b: &str, t: DType) -> String {
    let (mut a, mut b) = (a.to_owned(), b.to_owned());
    if !t.is_unsigned() && f.known(&b).is_none_or(|divisor| divisor == Number::Int(-1)) {
        // A processor traps on the smallest integer over -1, so both then change their sign, which wraps.
        let is_minus_one = nodes!(f t (Equal b [-1.0]));
        let flips = f.cast(&is_minus_one, t);
        let sign = nodes!(f t (Sub [1.0] (Add flips flips)));
        (a, b) = (nodes!(f t (Mul a sign)), nodes!(f t (Mul b sign)));
    }
    match binary {
        Binary::Rem => nodes!(f t (Mod a b)),
        _ if t.is_unsigned() => nodes!(f t (Div a b)),
        _ => {
            let rounded_up = nodes!(f t (And (Not (Equal (Mod a b) [0.0])) (Xor (Less a [0.0]) (Less b [0.0]))));
            let excess = f.cast(&rounded_up, t);
            nodes!(f t (Sub (Div a b) excess))
        }
    }
}

/// By squaring. ONNX's `Pow` lacks most integer types, and runtimes compute it in floats, which neither wrap nor hold
/// every `i64`.
fn integer_power(f: &mut Builder, base: &String, exponent: &String, t: DType) -> String {
    let (mut power, mut square) = (nodes!(f t (Add (Mul base [0.0]) [1.0])), base.clone());
    if let Some(Number::Int(exponent @ 0..)) = f.known(exponent) {
        for bit in 0..i128::BITS - exponent.leading_zeros() {
            square = if bit > 0 { nodes!(f t (Mul square square)) } else { square };
            power = if exponent >> bit & 1 == 1 { nodes!(f t (Mul power square)) } else { power };
        }
        return power;
    }
    let mut bits = exponent.clone();
    for bit in 0..8 * t.size() {
        if bit > 0 {
            (square, bits) = (nodes!(f t (Mul square square)), nodes!(f t (Div bits [2.0])));
        }
        power = nodes!(f t (Mul power (Add (Mul (Mod bits [2.0]) (Sub square [1.0])) [1.0])));
    }
    let is_whole = nodes!(f t (Or (GreaterOrEqual exponent [0.0]) (Equal (Abs base) [1.0])));
    let kept = f.cast(&is_whole, t);
    nodes!(f t (Mul power kept))
}

/// Floats saturate into integers and NaN gives 0, which ONNX leaves undefined.
pub(super) fn cast(f: &mut Builder, x: &String, t: DType, to: DType) -> String {
    if !t.is_float() || !to.is_integer() {
        return f.cast(x, to);
    }
    let [min, max] = [f64::NEG_INFINITY, f64::INFINITY].map(|bound| Number::Float(bound).cast(to));
    // Unlike the largest integer, the power of two after it is a float.
    let (low, high) = (min.to_f64(), max.to_f64() + 1.0);
    let inside = nodes!(f t (Where (Less x [high]) (Where (Less x [low]) [low] x) [0.0]));
    let is_above = nodes!(f t (GreaterOrEqual x [high]));
    let [inside, above, max] = [f.cast(&inside, to), f.cast(&is_above, to), f.scalar(max, to)];
    nodes!(f to (Add inside (Mul above max)))
}
