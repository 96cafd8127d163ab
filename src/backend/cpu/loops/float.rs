//! Arithmetic on floats. Each operation has a loop for `f32` and one for `f64`; the half types borrow the first.

use super::drivers::{interleaved, plain, vectors};
use super::{Loop, LoopInput, cast};
use crate::backend::cpu::kernel::Address;
use crate::backend::cpu::simd::{Level, math};
use crate::dtype::DType;
use crate::ir::{Binary, Unary};
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
use std::mem::MaybeUninit;

/// Picks the loop for `$dtype`, given the loop for `f32` and the function for `f64`.
macro_rules! floats {
    ($dtype:ident, $single:expr, |$a:ident| $double:expr) => {
        floats!($dtype, 1, $single, plain!(|$a: f64, _: (), _: ()| $double))
    };
    ($dtype:ident, $single:expr, |$a:ident, $b:ident| $double:expr) => {
        floats!($dtype, 2, $single, plain!(|$a: f64, $b: f64, _: ()| $double))
    };
    ($dtype:ident, $arity:literal, $single:expr, $double:expr) => {{
        const SINGLE: Loop = $single;
        match $dtype {
            DType::F64 => $double,
            // SAFETY: the contract of `Loop`.
            DType::F16 => |level, out, sources, len| unsafe {
                through_single(level, DType::F16, SINGLE, out, &sources[..$arity], len)
            },
            // SAFETY: the contract of `Loop`.
            DType::BF16 => |level, out, sources, len| unsafe {
                through_single(level, DType::BF16, SINGLE, out, &sources[..$arity], len)
            },
            _ => SINGLE,
        }
    }};
}

/// Widens pieces of half-precision sources, runs the `f32` loop on them and rounds its results.
#[inline(never)]
unsafe fn through_single(
    level: Level,
    half: DType,
    single: Loop,
    out: Address,
    sources: &[LoopInput],
    len: usize,
) -> bool {
    const PIECE: usize = 256;
    #[repr(align(64))]
    struct Buffers(MaybeUninit<[[f32; PIECE]; 3]>);
    let mut buffers = Buffers(MaybeUninit::uninit());
    let buffers = buffers.0.as_mut_ptr().cast::<[f32; PIECE]>();
    let (widen, narrow) = (cast(half, DType::F32), cast(DType::F32, half));
    let mut wide = [LoopInput::UNUSED; 3];
    for start in (0..len).step_by(PIECE) {
        let (count, skipped) = (PIECE.min(len - start), (start * half.size()) as isize);
        // SAFETY: the piece lies within the arrays, and the buffers hold a piece of the results and of two sources.
        unsafe {
            for (index, source) in sources.iter().enumerate().filter(|(_, source)| start == 0 || !source.scalar) {
                wide[index] = LoopInput { address: Address::of(buffers.add(index)), ..*source };
                let piece = [LoopInput::array(source.address.offset(skipped)); 3];
                widen(level, wide[index].address, &piece, if source.scalar { 1 } else { count });
            }
            let results = Address::of(buffers.add(2));
            single(level, results, &wide, count);
            narrow(level, out.offset(skipped), &[LoopInput::array(results); 3], count);
        }
    }
    true
}

pub(super) fn unary(operation: Unary, dtype: DType) -> Loop {
    /// A function that both types compute one element at a time.
    macro_rules! library {
        ($method:ident) => {
            floats!(dtype, plain!(|x: f32, _: (), _: ()| x.$method()), |x| x.$method())
        };
    }
    macro_rules! rounding {
        ($method:ident) => {
            floats!(dtype, vectors!(1, |x| x.map(f32::$method)), |x| x.$method())
        };
    }
    match operation {
        Unary::Neg => floats!(dtype, vectors!(4, |x| -x), |x| -x),
        Unary::Abs => floats!(dtype, vectors!(4, |x| x.abs()), |x| x.abs()),
        Unary::Sign => floats!(
            dtype,
            vectors!(1, |x| x.constant(1.0).copy_sign(x).when(x.constant(0.0).less(x.abs()), x.abs())),
            |x| if x == 0.0 { 0.0 } else { x.signum() }
        ),
        Unary::Relu => floats!(dtype, vectors!(4, |x| x.relu()), |x| if x < 0.0 { 0.0 } else { x }),
        Unary::Recip => floats!(dtype, vectors!(1, |x| x.constant(1.0) / x), |x| 1.0 / x),
        Unary::Sqrt => floats!(dtype, vectors!(1, |x| x.sqrt()), |x| x.sqrt()),
        Unary::Rsqrt => floats!(dtype, vectors!(1, |x| x.constant(1.0) / x.sqrt()), |x| 1.0 / x.sqrt()),
        Unary::Exp => floats!(dtype, interleaved!(math::exp), |x| x.exp()),
        Unary::Log => floats!(dtype, vectors!(1, |x| math::log(x)), |x| x.ln()),
        Unary::Sin => floats!(dtype, vectors!(1, |x| math::sin(x)), |x| x.sin()),
        Unary::Cos => floats!(dtype, vectors!(1, |x| math::cos(x)), |x| x.cos()),
        Unary::Tanh => floats!(dtype, interleaved!(math::tanh), |x| x.tanh()),
        Unary::Sigmoid => floats!(dtype, interleaved!(math::sigmoid), |x| sigmoid(x)),
        Unary::Erf => floats!(dtype, vectors!(1, |x| math::erf(x)), |x| libm::erf(x)),
        Unary::Gelu => floats!(dtype, interleaved!(math::gelu), |x| x.max(-GELU_REACH) * distribution(x)),
        Unary::GeluSlope => floats!(dtype, interleaved!(math::gelu_slope), |x| gelu_slope(x)),
        Unary::GeluTanh => floats!(dtype, interleaved!(math::gelu_tanh), |x| gelu_tanh(x)),
        Unary::GeluTanhSlope => floats!(dtype, interleaved!(math::gelu_tanh_slope), |x| gelu_tanh_slope(x)),
        Unary::Expm1 => floats!(dtype, vectors!(1, |x| math::expm1(x)), |x| x.exp_m1()),
        Unary::Log1p => floats!(dtype, vectors!(1, |x| math::log1p(x)), |x| x.ln_1p()),
        Unary::Tan => library!(tan),
        Unary::Asin => library!(asin),
        Unary::Acos => library!(acos),
        Unary::Atan => library!(atan),
        Unary::Sinh => library!(sinh),
        Unary::Asinh => floats!(dtype, plain!(|x: f32, _: (), _: ()| libm::asinhf(x)), |x| libm::asinh(x)),
        Unary::Cosh => library!(cosh),
        Unary::Floor => rounding!(floor),
        Unary::Ceil => rounding!(ceil),
        Unary::Round => rounding!(round_ties_even),
        Unary::Trunc => rounding!(trunc),
        Unary::Not => unreachable!("floats do not accept {operation:?}"),
    }
}

pub(super) fn binary(operation: Binary, dtype: DType) -> Loop {
    /// A function that `f32` computes in `f64`.
    macro_rules! widened {
        ($function:ident) => {
            floats!(dtype, plain!(|a: f32, b: f32, _: ()| $function(a.into(), b.into()) as f32), |a, b| $function(a, b))
        };
    }
    match operation {
        Binary::Add => floats!(dtype, vectors!(4, |a, b| a + b), |a, b| a + b),
        Binary::Sub => floats!(dtype, vectors!(4, |a, b| a - b), |a, b| a - b),
        Binary::Mul => floats!(dtype, vectors!(4, |a, b| a * b), |a, b| a * b),
        Binary::Div => floats!(dtype, vectors!(1, |a, b| a / b), |a, b| a / b),
        Binary::Pow => floats!(dtype, plain!(|a: f32, b: f32, _: ()| a.powf(b)), |a, b| a.powf(b)),
        Binary::Max => floats!(dtype, vectors!(2, |a, b| a.maximum(b)), |a, b| if a < b || b.is_nan() { b } else { a }),
        Binary::Min => floats!(dtype, vectors!(2, |a, b| a.minimum(b)), |a, b| if b < a || b.is_nan() { b } else { a }),
        Binary::FloorDiv => widened!(floor_divide),
        Binary::Rem => widened!(remainder),
        Binary::Chain => floats!(dtype, vectors!(4, |a, b| a.chain(b)), |a, b| if a == 0.0 { 0.0 } else { a * b }),
        Binary::Gate => {
            floats!(dtype, vectors!(4, |a, b| a.gate(b)), |a, b| if b > 0.0 { a } else { 0.0 })
        }
        Binary::And | Binary::Or | Binary::Xor => unreachable!("floats do not accept {operation:?}"),
    }
}

/// `a * b + c` in `f32`. It rounds twice, so it gives the same bits as a product followed by a sum.
pub(crate) fn multiply_add() -> Loop {
    vectors!(4, |a, b, c| a * b + c)
}

fn remainder(a: f64, b: f64) -> f64 {
    let rest = a % b;
    if rest != 0.0 && (rest < 0.0) != (b < 0.0) { rest + b } else { rest }
}

/// Rounding `a / b` down would be one too high where the quotient had been rounded up to an integer.
fn floor_divide(a: f64, b: f64) -> f64 {
    let rest = a % b;
    if b == 0.0 {
        return a / b;
    }
    let borrow = rest != 0.0 && (rest < 0.0) != (b < 0.0);
    (((a - rest) / b).round() - f64::from(borrow)).copysign(a / b)
}

/// Beyond this, both GELUs are exactly a ReLU in `f64`.
const GELU_REACH: f64 = 40.0;
/// `sqrt(2 / pi)`.
const GELU_SCALE: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const GELU_CUBIC: f64 = 0.044715;

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn distribution(x: f64) -> f64 {
    0.5 * libm::erfc(-x * FRAC_1_SQRT_2)
}

fn gelu_slope(x: f64) -> f64 {
    distribution(x) + x.clamp(-GELU_REACH, GELU_REACH) * 0.5 * GELU_SCALE * (-0.5 * x * x).exp()
}

fn gelu_logit(x: f64) -> f64 {
    2.0 * GELU_SCALE * x * (1.0 + GELU_CUBIC * x * x)
}

fn gelu_tanh(x: f64) -> f64 {
    x.max(-GELU_REACH) * sigmoid(gelu_logit(x))
}

fn gelu_tanh_slope(x: f64) -> f64 {
    let x = x.clamp(-GELU_REACH, GELU_REACH);
    let rate = 2.0 * GELU_SCALE * (1.0 + 3.0 * GELU_CUBIC * x * x);
    sigmoid(gelu_logit(x)) * (1.0 + x * rate * sigmoid(-gelu_logit(x)))
}
