//! Conversions between element types, as [`Convert`] defines them. The common ones to and from `f32` are vectorised.

use super::drivers::{blocked, plain, vectors};
use super::{Loop, LoopInput};
use crate::backend::cpu::kernel::Address;
use crate::backend::cpu::rows::fold::each_span;
use crate::backend::cpu::simd::{Float, Level, Vector, vectorize};
use crate::dtype::{Convert, DType, with_element};
use half::{bf16, f16};

/// Between equal types, this is a copy or a fill.
pub(crate) fn cast(from: DType, to: DType) -> Loop {
    use DType::*;
    match (from, to) {
        _ if from == to => match from.size() {
            1 => blocked!(|x: u8, _: (), _: ()| x),
            2 => blocked!(|x: u16, _: (), _: ()| x),
            4 => vectors!(4, |x| x),
            _ => blocked!(|x: u64, _: (), _: ()| x),
        },
        (Bool | U8, F32) => blocked!(|x: u8, _: (), _: ()| f32::from(x)),
        (I8, F32) => blocked!(|x: i8, _: (), _: ()| f32::from(x)),
        (I32, F32) => blocked!(|x: i32, _: (), _: ()| x as f32),
        (F32, U8) => blocked!(|x: f32, _: (), _: ()| truncated(x, 0.0, 255.0) as u8),
        (F32, I8) => blocked!(|x: f32, _: (), _: ()| truncated(x, -128.0, 127.0) as i8),
        (F32, Bool) => blocked!(|x: f32, _: (), _: ()| u8::from(x != 0.0)),
        (BF16, F32) => floats::<bf16, f32>,
        (F32, BF16) => floats::<f32, bf16>,
        (F16, F32) => floats::<f16, f32>,
        (F32, F16) => floats::<f32, f16>,
        _ => with_element!(from, A => with_element!(to, B => convert::<A, B>())),
    }
}

/// What `as` gives for an integer type of this range, in a form that the compiler vectorises.
#[inline(always)]
fn truncated(x: f32, low: f32, high: f32) -> i32 {
    // Both parts of NaN are 0.
    let within = x.max(0.0).min(high) + x.min(0.0).max(low);
    // SAFETY: it is a number that an `i32` holds.
    unsafe { within.to_int_unchecked() }
}

fn convert<A: Convert, B: Convert>() -> Loop {
    plain!(|x: A, _: (), _: ()| B::from_number(x.to_number()))
}

unsafe fn floats<A: Float, B: Float>(level: Level, out: Address, &[source, ..]: &[LoopInput; 3], len: usize) -> bool {
    let (from, to) = (source.address.cast::<A>(), out.cast::<B>());
    // SAFETY: the contract of `Loop`.
    vectorize!(level, |simd| unsafe {
        if source.scalar {
            let value = Vector::splat(simd, from.read().widen());
            each_span!(simd, len, |span| span.store(to, value));
        } else {
            each_span!(simd, len, |span| span.store(to, span.load(from)));
        }
    });
    true
}
