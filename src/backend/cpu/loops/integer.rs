//! Arithmetic on integers and bools. It is written once, in `i128`, and wraps as the result is narrowed; the
//! compiler does the work in the narrow type.

use super::Loop;
use super::drivers::{blocked, plain, run_plain};
use crate::dtype::{DType, Element, Number};
use crate::ir::{Binary, Unary};

/// Calls a generic function with the Rust type of an integer `$dtype`.
macro_rules! for_integer {
    ($dtype:expr, $function:ident($operation:expr)) => {
        match $dtype {
            DType::I8 => $function::<i8>($operation),
            DType::I16 => $function::<i16>($operation),
            DType::I32 => $function::<i32>($operation),
            DType::I64 => $function::<i64>($operation),
            DType::U8 => $function::<u8>($operation),
            DType::U16 => $function::<u16>($operation),
            DType::U32 => $function::<u32>($operation),
            _ => $function::<u64>($operation),
        }
    };
}

pub(super) fn unary(operation: Unary, dtype: DType) -> Loop {
    match dtype {
        DType::Bool => blocked!(|x: u8, _: (), _: ()| x ^ 1),
        _ => for_integer!(dtype, unary_of(operation)),
    }
}

pub(super) fn binary(operation: Binary, dtype: DType) -> Loop {
    match (dtype, operation) {
        (DType::Bool, Binary::And | Binary::Min) => blocked!(|a: u8, b: u8, _: ()| a & b),
        (DType::Bool, Binary::Or | Binary::Max) => blocked!(|a: u8, b: u8, _: ()| a | b),
        (DType::Bool, _) => binary_of::<u8>(operation),
        _ => for_integer!(dtype, binary_of(operation)),
    }
}

#[inline(always)]
fn wrap<T: Element>(value: i128) -> T {
    T::from_number(Number::Int(value))
}

fn unary_of<T: Element + Into<i128>>(operation: Unary) -> Loop {
    macro_rules! by {
        (|$x:ident| $body:expr) => {
            plain!(|x: T, _: (), _: ()| {
                let $x: i128 = x.into();
                wrap::<T>($body)
            })
        };
    }
    match operation {
        Unary::Neg => by!(|x| -x),
        Unary::Abs => by!(|x| x.abs()),
        Unary::Sign => by!(|x| x.signum()),
        Unary::Relu => by!(|x| x.max(0)),
        Unary::Not => by!(|x| !x),
        _ => unreachable!("integers do not accept {operation:?}"),
    }
}

fn binary_of<T: Element + Into<i128>>(operation: Binary) -> Loop {
    macro_rules! by {
        (|$a:ident, $b:ident| $body:expr) => {
            plain!(|a: T, b: T, _: ()| {
                let ($a, $b): (i128, i128) = (a.into(), b.into());
                wrap::<T>($body)
            })
        };
    }
    macro_rules! dividing {
        ($part:tt) => {
            |_, out, sources, len| {
                let mut valid = true;
                let divide = |a: T, b: T, _: ()| {
                    let parts = floor_divide(a.into(), b.into());
                    valid &= parts.is_some();
                    wrap::<T>(parts.unwrap_or_default().$part)
                };
                // SAFETY: the contract of `Loop`.
                unsafe { run_plain(out, sources, len, divide) };
                valid
            }
        };
    }
    match operation {
        Binary::Add => by!(|a, b| a + b),
        Binary::Sub => by!(|a, b| a - b),
        Binary::Mul => by!(|a, b| a.wrapping_mul(b)),
        Binary::Pow => by!(|a, b| power(a, b)),
        Binary::Max => by!(|a, b| a.max(b)),
        Binary::Min => by!(|a, b| a.min(b)),
        Binary::And => by!(|a, b| a & b),
        Binary::Or => by!(|a, b| a | b),
        Binary::Xor => by!(|a, b| a ^ b),
        Binary::FloorDiv => dividing!(0),
        Binary::Rem => dividing!(1),
        Binary::Div | Binary::Chain | Binary::Gate => unreachable!("integers do not accept {operation:?}"),
    }
}

/// The quotient rounded down and its remainder, unless the divisor is zero.
#[inline(never)]
fn floor_divide(a: i128, b: i128) -> Option<(i128, i128)> {
    let quotient = a.checked_div(b)?;
    let rest = a - quotient * b;
    Some(if rest != 0 && (rest < 0) != (b < 0) { (quotient - 1, rest + b) } else { (quotient, rest) })
}

/// Right in its low 64 bits.
#[inline(never)]
fn power(base: i128, exponent: i128) -> i128 {
    if exponent < 0 && base.abs() != 1 {
        return 0;
    }
    let (mut result, mut square, mut exponent) = (1u64, base as u64, exponent.unsigned_abs());
    while exponent != 0 {
        if exponent & 1 == 1 {
            result = result.wrapping_mul(square);
        }
        (square, exponent) = (square.wrapping_mul(square), exponent >> 1);
    }
    result.into()
}
