//! Loops that apply one elementwise operation to a contiguous tile. A fused region looks its loops up once and
//! then calls them tile by tile. An element's result never depends on where in the tile it lies.

mod cast;
mod drivers;
mod float;
mod integer;
#[cfg(test)]
mod tests;

use super::kernel::Address;
use super::simd::{Float, Level, with_float};
use crate::dtype::{DType, with_element};
use crate::ir::{Binary, Compare, Unary};
pub(crate) use cast::cast;
use drivers::{blocked, plain};
pub(crate) use float::multiply_add;

/// One operand of a [`Loop`].
#[derive(Clone, Copy)]
pub(crate) struct LoopInput {
    pub address: Address,
    /// Whether one element stands for the whole tile.
    pub scalar: bool,
}

impl LoopInput {
    /// Fills the places that an operation does not read.
    pub const UNUSED: Self = Self::array(Address(std::ptr::null_mut()));

    pub const fn array(address: Address) -> Self {
        Self { address, scalar: false }
    }

    pub const fn scalar(address: Address) -> Self {
        Self { address, scalar: true }
    }
}

/// Writes `len` elements, and returns false if an integer divisor was zero.
///
/// # Safety
/// `out` and the sources that the operation reads are aligned and valid for `len` elements, or for one if scalar.
/// `out` overlaps no source, except that it may be the very address of one with elements of the same size.
pub(crate) type Loop = unsafe fn(level: Level, out: Address, sources: &[LoopInput; 3], len: usize) -> bool;

/// The loop of an operation that accepts `dtype`.
pub(crate) fn unary(operation: Unary, dtype: DType) -> Loop {
    if dtype.is_float() { float::unary(operation, dtype) } else { integer::unary(operation, dtype) }
}

/// The loop of an operation that accepts `dtype`.
pub(crate) fn binary(operation: Binary, dtype: DType) -> Loop {
    if dtype.is_float() { float::binary(operation, dtype) } else { integer::binary(operation, dtype) }
}

/// Reads two sources of `dtype` and writes bools.
pub(crate) fn compare(comparison: Compare, dtype: DType) -> Loop {
    macro_rules! by {
        ($method:ident) => {
            match dtype {
                DType::F32 | DType::F16 | DType::BF16 => {
                    with_float!(dtype, T => blocked!(|a: T, b: T, _: ()| u8::from(a.widen().$method(&b.widen()))))
                }
                _ => with_element!(dtype, T => plain!(|a: T, b: T, _: ()| a.$method(&b))),
            }
        };
    }
    match comparison {
        Compare::Eq => by!(eq),
        Compare::Ne => by!(ne),
        Compare::Lt => by!(lt),
        Compare::Le => by!(le),
    }
}

/// Reads a bool condition, the elements for where it holds, and the elements for where it does not.
pub(crate) fn select(dtype: DType) -> Loop {
    macro_rules! by {
        ($driver:ident, $T:ty) => {
            $driver!(|condition: u8, then: $T, otherwise: $T| if condition != 0 { then } else { otherwise })
        };
    }
    match dtype.size() {
        1 => by!(plain, u8),
        2 => by!(blocked, u16),
        4 => by!(blocked, u32),
        _ => by!(plain, u64),
    }
}
