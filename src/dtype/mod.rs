//! Element types, their Rust counterparts, and the rules that promote one to another.

pub(crate) mod blocks;

use half::{bf16, f16};
use std::fmt;

/// The type of a tensor's elements.
///
/// The types that start with `Q` are *quantised*: small integers in blocks that share a scale, as GGUF files have them. Products and
/// look-ups read the blocks, and any other operation sees `f32`s. See [`Tensor::quantize`](crate::Tensor::quantize).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// 64-bit float.
    F64,
    /// 32-bit float, the default.
    F32,
    /// IEEE half precision.
    F16,
    /// Brain float: the range of `f32` in 16 bits.
    BF16,
    /// 8-bit signed integer.
    I8,
    /// 16-bit signed integer.
    I16,
    /// 32-bit signed integer.
    I32,
    /// 64-bit signed integer, the type of indices and labels.
    I64,
    /// 8-bit unsigned integer.
    U8,
    /// 16-bit unsigned integer.
    U16,
    /// 32-bit unsigned integer.
    U32,
    /// 64-bit unsigned integer.
    U64,
    /// True or false, one byte each.
    Bool,
    /// Blocks of 32 integers of 8 bits and a scale: 8.5 bits for each element.
    Q8_0,
    /// Blocks of 32 integers of 4 bits and a scale: 4.5 bits. It holds MindSpore's `qint4x2` exactly.
    #[doc(alias = "qint4x2", alias = "int4")]
    Q4_0,
    /// As `Q4_0`, with an offset: 5 bits.
    Q4_1,
    /// Blocks of 32 integers of 5 bits and a scale: 5.5 bits.
    Q5_0,
    /// As `Q5_0`, with an offset: 6 bits.
    Q5_1,
    /// Blocks of 256 integers of 4 bits, with a scale and an offset for each 32: 4.5 bits. It comes from files only.
    #[expect(non_camel_case_types, reason = "GGUF names it so")]
    Q4_K,
    /// As `Q4_K`, with integers of 5 bits: 5.5 bits.
    #[expect(non_camel_case_types, reason = "GGUF names it so")]
    Q5_K,
    /// Blocks of 256 integers of 6 bits, with a scale for each 16: 6.56 bits. It comes from files only.
    #[expect(non_camel_case_types, reason = "GGUF names it so")]
    Q6_K,
}

impl DType {
    /// Every element type that is not quantised.
    pub const ALL: &[DType] = {
        use DType::*;
        &[F64, F32, F16, BF16, I8, I16, I32, I64, U8, U16, U32, U64, Bool]
    };

    /// The quantised types.
    pub const QUANTIZED: &[DType] = {
        use DType::*;
        &[Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K]
    };

    /// The bytes in one element, or in one block of a quantised type.
    pub const fn size(self) -> usize {
        match self {
            Self::F64 | Self::I64 | Self::U64 => 8,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F16 | Self::BF16 | Self::I16 | Self::U16 => 2,
            Self::I8 | Self::U8 | Self::Bool => 1,
            Self::Q8_0 => 34,
            Self::Q4_0 => 18,
            Self::Q4_1 => 20,
            Self::Q5_0 => 22,
            Self::Q5_1 => 24,
            Self::Q4_K => 144,
            Self::Q5_K => 176,
            Self::Q6_K => 210,
        }
    }

    /// The elements in one block: 1, unless the type is quantised.
    #[inline]
    pub const fn block_len(self) -> usize {
        match self {
            Self::Q8_0 | Self::Q4_0 | Self::Q4_1 | Self::Q5_0 | Self::Q5_1 => 32,
            Self::Q4_K | Self::Q5_K | Self::Q6_K => 256,
            _ => 1,
        }
    }

    /// Whether its elements are held in blocks.
    #[inline]
    pub const fn is_quantized(self) -> bool {
        self.block_len() > 1
    }

    /// The type of what an operation computes from its elements, if that keeps other types: `f32` for a quantised one.
    #[inline]
    pub(crate) const fn dequantized(self) -> Self {
        if self.is_quantized() { Self::F32 } else { self }
    }

    /// Whether its elements are real numbers: it is one of the four floating-point types, or quantised.
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F64 | Self::F32 | Self::F16 | Self::BF16) || self.is_quantized()
    }

    /// Whether this is a signed or an unsigned integer type.
    pub const fn is_integer(self) -> bool {
        !self.is_float() && !matches!(self, Self::Bool)
    }

    pub(crate) const fn is_unsigned(self) -> bool {
        matches!(self, Self::U8 | Self::U16 | Self::U32 | Self::U64)
    }

    pub(crate) const fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    /// The type in which its elements are added up: `f32` for half precision.
    pub(crate) const fn widened(self) -> Self {
        if self.is_half() { Self::F32 } else { self }
    }

    /// Bool, integer or float, in the order in which they promote.
    pub(crate) const fn category(self) -> u8 {
        if self.is_float() { 2 } else { self.is_integer() as u8 }
    }

    /// The narrowest type for values of both. No integer holds both `u64` and negative numbers.
    pub(crate) fn promote(self, other: Self) -> Option<Self> {
        if self.is_quantized() || other.is_quantized() {
            return self.dequantized().promote(other.dequantized());
        }
        if self == other {
            return Some(self);
        }
        if self.category() != other.category() {
            return Some(if self.category() > other.category() { self } else { other });
        }
        if self.is_half() && other.is_half() {
            return Some(Self::F32);
        }
        if self.is_unsigned() == other.is_unsigned() {
            return Some(if self.size() > other.size() { self } else { other });
        }
        let (unsigned, signed) = if self.is_unsigned() { (self, other) } else { (other, self) };
        let size = signed.size().max(2 * unsigned.size());
        [Self::I16, Self::I32, Self::I64].into_iter().find(|wide| wide.size() == size)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// One number of any element type, held without loss.
#[derive(Clone, Copy, Debug)]
pub enum Number {
    Float(f64),
    Int(i128),
    Bool(bool),
}

impl Number {
    /// The number that an element of `dtype` holds after a cast from this one.
    pub(crate) fn cast(self, dtype: DType) -> Self {
        with_element!(dtype.dequantized(), T => T::from_number(self).to_number())
    }

    pub(crate) fn to_f64(self) -> f64 {
        f64::from_number(self)
    }

    fn bits(self) -> (u8, i128) {
        match self {
            Self::Float(x) => (0, x.to_bits().into()),
            Self::Int(x) => (1, x),
            Self::Bool(x) => (2, x.into()),
        }
    }
}

// Equal by bits, so that graphs tell 0.0 from -0.0 and find one NaN equal to another.
impl PartialEq for Number {
    fn eq(&self, other: &Self) -> bool {
        self.bits() == other.bits()
    }
}

impl Eq for Number {}

impl std::hash::Hash for Number {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.bits().hash(state);
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(x) => x.fmt(f),
            Self::Int(x) => x.fmt(f),
            Self::Bool(x) => x.fmt(f),
        }
    }
}

/// Conversions that define what a cast does: floats truncate and saturate into integers, integers wrap into
/// narrower ones, and anything but zero is true. Being unnameable outside the crate, it also seals [`Element`].
pub trait Convert: bytemuck::NoUninit + bytemuck::CheckedBitPattern {
    fn from_number(number: Number) -> Self;
    fn to_number(self) -> Number;
}

/// A Rust type that tensors hold: `f64`, `f32`, [`f16`](struct@f16), [`bf16`],
/// the integers up to 64 bits, and `bool`.
#[diagnostic::on_unimplemented(
    message = "tensors do not hold `{Self}`",
    note = "indices and labels are `i64`: `Tensor::from` converts a list of `usize`, and `to_dim().try_get()` reads one"
)]
pub trait Element: Convert + PartialOrd + fmt::Debug + Send + Sync + 'static {
    /// The tensor type with elements of this type.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($ty:ty, $dtype:ident, $variant:ident, |$x:ident| $float:expr, $int:expr;)*) => {$(
        impl Element for $ty {
            const DTYPE: DType = DType::$dtype;
        }

        impl Convert for $ty {
            #[inline(always)]
            fn from_number(number: Number) -> Self {
                let from_int = |$x: i128| $int;
                match number {
                    Number::Float($x) => $float,
                    Number::Int(x) => from_int(x),
                    Number::Bool(x) => from_int(x.into()),
                }
            }

            #[inline(always)]
            fn to_number(self) -> Number {
                Number::$variant(self.into())
            }
        }
    )*};
}

elements! {
    f64, F64, Float, |x| x, x as f64;
    f32, F32, Float, |x| x as f32, x as f32;
    f16, F16, Float, |x| f16::from_f32(x as f32), f16::from_f32(x as f32);
    bf16, BF16, Float, |x| bf16::from_f32(x as f32), bf16::from_f32(x as f32);
    i8, I8, Int, |x| x as i8, x as i8;
    i16, I16, Int, |x| x as i16, x as i16;
    i32, I32, Int, |x| x as i32, x as i32;
    i64, I64, Int, |x| x as i64, x as i64;
    u8, U8, Int, |x| x as u8, x as u8;
    u16, U16, Int, |x| x as u16, x as u16;
    u32, U32, Int, |x| x as u32, x as u32;
    u64, U64, Int, |x| x as u64, x as u64;
    bool, Bool, Bool, |x| x != 0.0, x != 0;
}

/// Evaluates `$body` with `$T` naming the Rust type of `$dtype`.
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::dtype::with_element!(@some $dtype, $T, $body,
            F64 f64, F32 f32, F16 half::f16, BF16 half::bf16, I8 i8, I16 i16, I32 i32, I64 i64,
            U8 u8, U16 u16, U32 u32, U64 u64, Bool bool)
    };
    (@some $dtype:expr, $T:ident, $body:expr, $($name:ident $ty:ty),*) => {
        match $dtype {
            $($crate::dtype::DType::$name => {
                type $T = $ty;
                $body
            })*
            other => unreachable!("no kernel is prepared for {other} here"),
        }
    };
}

pub(crate) use with_element;
