//! Runs a stretch of cheap float operations in one pass. A few vectors of `f32` at a time stay in the processor's registers
//! from one operation to the next, so intermediate values are not stored, and waiting for one operand's memory or for
//! a division overlaps the rest. Each operation rounds as its own loop does, to half precision too.

use super::super::loops::LoopInput;
use super::super::simd::{Float, Level, Vector, vectorize, with_float};
use crate::dtype::DType;
use crate::ir::{Action, Binary, Instruction, Op, Region, Unary};
use pulp::Simd;
use std::ops::Range;

/// The vectors in the accumulator.
const WIDTH: usize = 8;

/// What a step does to the accumulator `x`, with the values `a` and `b`.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Code {
    Store,
    /// To the step's type.
    Round,
    Neg,
    Relu,
    Sqrt,
    Square,
    // From here on they read `a`.
    /// `x + a * b`, where `b` alone is a scalar.
    AddScaled,
    Load,
    Add,
    Mul,
    Sub,
    SubFrom,
    Div,
    DivInto,
    Chain,
    ChainInto,
    Gate,
    Max,
    Min,
}

pub(super) struct MicroOp {
    code: Code,
    /// That of `a`.
    dtype: DType,
    /// Whether `a` is one element that stands for all.
    is_scalar: bool,
    a: usize,
    b: usize,
}

/// The step for a binary operation with its first operand in the accumulator, and the one with its second there.
fn binary(binary: Binary) -> Option<(Code, Option<Code>)> {
    Some(match binary {
        Binary::Add => (Code::Add, Some(Code::Add)),
        Binary::Mul => (Code::Mul, Some(Code::Mul)),
        Binary::Sub => (Code::Sub, Some(Code::SubFrom)),
        Binary::Div => (Code::Div, Some(Code::DivInto)),
        Binary::Chain => (Code::Chain, Some(Code::ChainInto)),
        Binary::Gate => (Code::Gate, None),
        Binary::Max => (Code::Max, None),
        Binary::Min => (Code::Min, None),
        _ => return None,
    })
}

fn unary(unary: Unary) -> Option<Code> {
    [(Unary::Neg, Code::Neg), (Unary::Relu, Code::Relu), (Unary::Sqrt, Code::Sqrt)]
        .into_iter()
        .find(|entry| entry.0 == unary)
        .map(|entry| entry.1)
}

pub(super) fn takes(region: &Region, position: usize) -> bool {
    let instruction = &region.instructions[position];
    instruction.dtype.widened() == DType::F32
        && match &instruction.action {
            Action::Apply(Op::Cast(_)) => region.instructions[instruction.operands[0]].dtype.widened() == DType::F32,
            Action::MultiplyAdd => true,
            Action::Apply(Op::Binary(function)) => binary(*function).is_some(),
            Action::Apply(Op::Unary(function)) => unary(*function).is_some(),
            _ => false,
        }
}

/// The steps for the instructions at `positions`, all of which it [`takes`].
pub(super) fn translate(
    region: &Region,
    positions: &[usize],
    last_uses: &[usize],
    is_scalar: &dyn Fn(usize) -> bool,
) -> Vec<MicroOp> {
    let plain = |code, a: usize| MicroOp { code, dtype: region.instructions[a].dtype, is_scalar: false, a, b: a };
    let with = |code, a| MicroOp { is_scalar: is_scalar(a), ..plain(code, a) };
    let (mut steps, mut held) = (Vec::new(), None);
    for &position in positions {
        let Instruction { action, operands, dtype, .. } = &region.instructions[position];
        let is_held = |value| held == Some(value);
        let multiply = |a, b| if a == b { plain(Code::Square, a) } else { with(Code::Mul, b) };
        // The operand that has to be in the accumulator, and what is then done to it.
        let (first, rest) = match (action, &operands[..]) {
            (Action::MultiplyAdd, &[a, b, c]) if is_held(c) && is_scalar(b) && !is_scalar(a) => {
                (c, vec![MicroOp { b, ..plain(Code::AddScaled, a) }])
            }
            (Action::MultiplyAdd, &[a, b, c]) if is_held(b) => (b, vec![multiply(b, a), with(Code::Add, c)]),
            (Action::MultiplyAdd, &[a, b, c]) => (a, vec![multiply(a, b), with(Code::Add, c)]),
            (Action::Apply(Op::Binary(Binary::Mul)), &[a, b]) if a == b => (a, vec![multiply(a, b)]),
            (Action::Apply(Op::Binary(function)), &[a, b]) => match binary(*function) {
                Some((_, Some(reversed))) if is_held(b) => (b, vec![with(reversed, a)]),
                forward => (a, Vec::from_iter(forward.map(|(forward, _)| with(forward, b)))),
            },
            (Action::Apply(Op::Unary(function)), &[a]) => {
                (a, Vec::from_iter(unary(*function).map(|code| plain(code, a))))
            }
            (Action::Apply(Op::Cast(_)), &[a]) => (a, Vec::new()),
            _ => unreachable!("the accumulator does not take {action:?}"),
        };
        if let Some(held) = held {
            let reads = |step: &MicroOp| step.code >= Code::AddScaled && !step.is_scalar && step.a == held;
            if last_uses[held] > position || region.results.contains(&held) || rest.iter().any(reads) || first != held {
                steps.push(plain(Code::Store, held));
            }
        }
        steps.extend((!is_held(first)).then(|| with(Code::Load, first)).into_iter().chain(rest));
        let is_exact = matches!(action, Action::Apply(Op::Unary(Unary::Neg | Unary::Relu) | Op::Binary(Binary::Gate)));
        steps.extend((dtype.is_half() && !is_exact).then(|| plain(Code::Round, position)));
        held = Some(position);
    }
    steps.extend(held.map(|held| plain(Code::Store, held)));
    steps
}

/// # Safety
/// Each value that the steps name is valid for `len` elements, or for one if they take it for a scalar.
pub(super) unsafe fn run(level: Level, steps: &[MicroOp], values: &[LoopInput], len: usize) {
    let whole = len - len % (WIDTH * level.lanes());
    // Moving a range into each closure keeps it from being called through a shim, outside the instruction set.
    let (blocks, rest) = (0..whole, whole..len);
    // The many steps for half precision would slow the others down.
    let has_halves = steps.iter().any(|step| step.dtype.is_half());
    // SAFETY: the caller's promise.
    unsafe {
        match has_halves {
            _ if blocks.is_empty() => {}
            true => vectorize!(level, |simd| pass::<_, WIDTH, true>(simd, steps, values, blocks)),
            false => vectorize!(level, |simd| pass::<_, WIDTH, false>(simd, steps, values, blocks)),
        }
        match has_halves {
            _ if rest.is_empty() => {}
            true => vectorize!(level, |simd| pass::<_, 1, true>(simd, steps, values, rest)),
            false => vectorize!(level, |simd| pass::<_, 1, false>(simd, steps, values, rest)),
        }
    }
}

/// Only with one vector at a time may the last be partial.
#[inline(always)]
unsafe fn pass<S: Simd, const VECTORS: usize, const HAS_HALVES: bool>(
    simd: S,
    steps: &[MicroOp],
    values: &[LoopInput],
    elements: Range<usize>,
) {
    let (lanes, zero) = (S::F32_LANES, Vector::splat(simd, 0.0));
    let (mut start, mut held) = (elements.start, [zero; VECTORS]);
    while start < elements.end {
        let len = if VECTORS == 1 { elements.end - start } else { lanes };
        for step in steps {
            let a = values[step.a].address;
            /// Runs `$body` with `$T` naming the step's type.
            macro_rules! typed {
                ($T:ident => $body:expr) => {
                    if const { HAS_HALVES } {
                        with_float!(step.dtype, $T => $body)
                    } else {
                        type $T = f32;
                        $body
                    }
                };
            }
            /// Replaces each vector `$x` of the accumulator, which is number `$index`.
            macro_rules! each {
                (|$index:pat, $x:ident| $new:expr) => {
                    for ($index, $x) in held.iter_mut().enumerate() {
                        *$x = {
                            let $x = *$x;
                            $new
                        };
                    }
                };
            }
            /// The same with `$y` from `a`.
            macro_rules! with {
                (|$x:ident, $y:ident| $new:expr) => {
                    typed!(T => if step.is_scalar {
                        let $y = Vector::splat(simd, a.cast::<T>().read().widen());
                        each!(|_, $x| $new)
                    } else {
                        each!(|index, $x| {
                            let $y = T::load_up_to(simd, a.cast::<T>().add(start + index * lanes), len);
                            $new
                        })
                    })
                };
            }
            // SAFETY: the promise of `run`; these elements lie within the values.
            unsafe {
                match step.code {
                    Code::Store => typed!(T => {
                        for (index, x) in held.iter().enumerate() {
                            let to = a.cast::<T>().add(start + index * lanes);
                            if len >= lanes { T::store_rounded(*x, to) } else { T::store_first(*x, to, len) }
                        }
                    }),
                    Code::Round => typed!(T => each!(|_, x| <T as Float>::round(x))),
                    Code::Neg => each!(|_, x| -x),
                    Code::Relu => each!(|_, x| x.relu()),
                    Code::Sqrt => each!(|_, x| x.sqrt()),
                    Code::Square => each!(|_, x| x * x),
                    Code::AddScaled => {
                        let (at, scale) =
                            (a.cast::<f32>().add(start), Vector::splat(simd, *values[step.b].address.cast()));
                        each!(|index, x| Vector::load_up_to(simd, at.add(index * lanes), len) * scale + x);
                    }
                    Code::Load => with!(|_x, y| y),
                    Code::Add => with!(|x, y| x + y),
                    Code::Mul => with!(|x, y| x * y),
                    Code::Sub => with!(|x, y| x - y),
                    Code::SubFrom => with!(|x, y| y - x),
                    Code::Div => with!(|x, y| x / y),
                    Code::DivInto => with!(|x, y| y / x),
                    Code::Chain => with!(|x, y| x.chain(y)),
                    Code::ChainInto => with!(|x, y| y.chain(x)),
                    Code::Gate => with!(|x, y| x.gate(y)),
                    Code::Max => with!(|x, y| x.maximum(y)),
                    Code::Min => with!(|x, y| x.minimum(y)),
                }
            }
        }
        start += VECTORS * lanes;
    }
}
