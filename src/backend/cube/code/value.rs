//! A scalar or a short vector in a kernel, and the instructions that every device has for it.

use super::{Code, Word, element_type, vector_type};
use crate::dtype::DType;
use cubecl::frontend::{broadcast_value, cast_value, reinterpret_value};
use cubecl::ir::dialect::bitwise::*;
use cubecl::ir::dialect::cmp::*;
use cubecl::ir::dialect::general::{BoolAndOp, BoolNotOp, BoolOrOp, SelectOp};
use cubecl::ir::dialect::math::*;
use cubecl::ir::dialect::plane::ShuffleXorOp;
use cubecl::ir::dialect::vector::{CompositeExtractOp, CompositeInsertOp};
use cubecl::ir::prelude::Value;
use cubecl::ir::{ConstantValue, ExpandValue};
use std::ops;

/// Arithmetic is done in bool and the types of 32 and 64 bits. Narrower ones appear only on the way to memory.
#[derive(Clone, Copy)]
pub struct Val<'c> {
    pub(super) code: &'c Code<'c>,
    pub(super) value: Value,
    pub ty: DType,
    pub width: usize,
}

/// A value, or a number that takes the type of the value that it meets.
pub trait Operand<'c>: Copy {
    fn beside(self, other: Val<'c>) -> Val<'c>;
}

impl<'c> Operand<'c> for Val<'c> {
    fn beside(self, _: Self) -> Self {
        self
    }
}

impl<'c> Operand<'c> for f64 {
    fn beside(self, other: Val<'c>) -> Val<'c> {
        other.code.float(other.ty, self)
    }
}

macro_rules! integer_operands {
    ($($ty:ty),*) => {$(
        impl<'c> Operand<'c> for $ty {
            fn beside(self, other: Val<'c>) -> Val<'c> {
                other.code.integer(other.ty, self as i64)
            }
        }
    )*};
}

integer_operands!(i32, u32, i64, u64);

impl Code<'_> {
    fn constant(&self, ty: DType, value: ConstantValue) -> Val<'_> {
        self.val(ExpandValue::constant(value, element_type(ty)).value(self.scope), ty, 1)
    }

    /// The low bits of `value` for an integer type, and its value for any other.
    pub fn integer(&self, ty: DType, value: i64) -> Val<'_> {
        let value = match ty {
            DType::Bool => ConstantValue::Bool(value != 0),
            DType::U32 => ConstantValue::UInt(u64::from(value as u32)),
            DType::U64 => ConstantValue::UInt(value as u64),
            DType::I32 => ConstantValue::Int(i64::from(value as i32)),
            DType::I64 => ConstantValue::Int(value),
            _ => ConstantValue::Float(value as f64),
        };
        self.constant(ty, value)
    }

    pub fn float(&self, ty: DType, value: f64) -> Val<'_> {
        if value.is_finite() {
            return self.constant(ty, ConstantValue::Float(value));
        }
        // WGSL has no constant for an infinity or a NaN, so it must not look like one.
        (self.word(Word::ZERO) | (value as f32).to_bits()).reinterpret(F32).convert(ty)
    }

    pub fn index(&self, value: u32) -> Val<'_> {
        self.integer(self.header.index_type(), value.into())
    }

    pub fn vector<'c>(&'c self, lanes: &[Val<'c>]) -> Val<'c> {
        let insert = |vector: Val<'c>, (at, lane): (usize, &Val)| {
            vector.with(self.add(|ctx| CompositeInsertOp::new(ctx, vector.value, lane.value, at)))
        };
        lanes.iter().enumerate().skip(1).fold(lanes[0].spread(lanes.len()), insert)
    }
}

/// Applies to two values the instruction for their kind of type: float, signed or unsigned, bool.
macro_rules! instruction {
    ($a:expr, $b:expr, $result:expr; $($kind:pat => $op:ident),+) => {{
        let [a, b] = Val::alike($a, $b.beside($a));
        let width = a.width.max(b.width);
        let (left, right) = (a.spread(width).value, b.spread(width).value);
        let value = match a.ty {
            $($kind => a.code.add(|ctx| $op::new(ctx, left, right)),)+
        };
        a.code.val(value, Option::unwrap_or($result, a.ty), width)
    }};
}

macro_rules! operators {
    ($($name:ident $method:ident: $($kind:pat => $op:ident),+;)*) => {$(
        impl<'c, R: Operand<'c>> ops::$name<R> for Val<'c> {
            type Output = Self;

            fn $method(self, other: R) -> Self {
                instruction!(self, other, None; $($kind => $op),+)
            }
        }
    )*};
}

use DType::{Bool, F32, F64, I32, I64, U32, U64};

operators! {
    Add add: F32 | F64 => FAddOp, _ => IAddOp;
    Sub sub: F32 | F64 => FSubOp, _ => ISubOp;
    Mul mul: F32 | F64 => FMulOp, _ => IMulOp;
    Div div: F32 | F64 => FDivOp, I32 | I64 => SDivOp, _ => UDivOp;
    BitAnd bitand: Bool => BoolAndOp, _ => BitwiseAndOp;
    BitOr bitor: Bool => BoolOrOp, _ => BitwiseOrOp;
    Shl shl: _ => ShiftLeftOp;
    Shr shr: _ => ShiftRightOp;
}

impl<'c, R: Operand<'c>> ops::BitXor<R> for Val<'c> {
    type Output = Self;

    fn bitxor(self, other: R) -> Self {
        match Val::alike(self, other.beside(self)) {
            // CubeCL cannot compare bools in SPIR-V.
            [a, b] if a.ty == Bool => (a | b) & !(a & b),
            [a, b] => instruction!(a, b, None; _ => BitwiseXorOp),
        }
    }
}

/// For unsigned integers.
impl<'c, R: Operand<'c>> ops::Rem<R> for Val<'c> {
    type Output = Self;

    fn rem(self, other: R) -> Self {
        instruction!(self, other, None; _ => URemOp)
    }
}

impl ops::Neg for Val<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        match self.ty {
            F32 | F64 => self.with(self.code.add(|ctx| FNegOp::new(ctx, self.value))),
            _ => self.like(0) - self,
        }
    }
}

impl ops::Not for Val<'_> {
    type Output = Self;

    fn not(self) -> Self {
        match self.ty {
            Bool => self.with(self.code.add(|ctx| BoolNotOp::new(ctx, self.value))),
            _ => self ^ -1,
        }
    }
}

impl<'c> Val<'c> {
    pub(super) fn with(self, value: Value) -> Self {
        Self { value, ..self }
    }

    /// Two values of one type. A `u32` that meets an index of 64 bits is widened.
    fn alike(a: Self, b: Self) -> [Self; 2] {
        let pair =
            if matches!((a.ty, b.ty), (U32, U64) | (U64, U32)) { [a.convert(U64), b.convert(U64)] } else { [a, b] };
        assert_eq!(pair[0].ty, pair[1].ty);
        pair
    }

    /// An integer that is not negative, in the type in which the kernel counts.
    pub fn as_index(self) -> Self {
        self.convert(self.code.header.index_type())
    }

    /// The low 32 bits of an index.
    pub fn low(self) -> Self {
        self.convert(U32)
    }

    /// An index as two words, the low one first.
    pub fn halves(self) -> [Self; 2] {
        [self.low(), if self.ty == U64 { (self >> 32).low() } else { self.like(0) }]
    }

    /// A number of this type.
    pub fn like(self, number: impl Operand<'c>) -> Self {
        number.beside(self)
    }

    /// A vector as it is, and a scalar in each of so many lanes.
    pub fn spread(self, width: usize) -> Self {
        match self.width {
            1 => Self { value: broadcast_value(self.code.scope, self.value, width), width, ..self },
            _ => self,
        }
    }

    pub fn lanes(self) -> Vec<Self> {
        let lane = |lane| self.code.add(|ctx| CompositeExtractOp::new(ctx, self.value, lane));
        match self.width {
            1 => vec![self],
            _ => (0..self.width).map(|index| Self { value: lane(index), width: 1, ..self }).collect(),
        }
    }

    /// For numbers, as are the comparisons that follow.
    pub fn eq(self, other: impl Operand<'c>) -> Self {
        instruction!(self, other, Some(Bool); F32 | F64 => FEqualOp, _ => IEqualOp)
    }

    /// True if either is NaN, whatever a shader compiler makes of its own `!=`.
    pub fn ne(self, other: impl Operand<'c>) -> Self {
        !self.eq(other)
    }

    pub fn lt(self, other: impl Operand<'c>) -> Self {
        instruction!(self, other, Some(Bool); F32 | F64 => FLessThanOp, I32 | I64 => SLessThanOp, _ => ULessThanOp)
    }

    pub fn le(self, other: impl Operand<'c>) -> Self {
        instruction!(self, other, Some(Bool);
            F32 | F64 => FLessThanOrEqualOp, I32 | I64 => SLessThanOrEqualOp, _ => ULessThanOrEqualOp)
    }

    pub fn gt(self, other: impl Operand<'c>) -> Self {
        other.beside(self).lt(self)
    }

    pub fn ge(self, other: impl Operand<'c>) -> Self {
        other.beside(self).le(self)
    }

    /// `then` where this is true, else `otherwise`. Both are computed.
    pub fn select(self, then: Self, otherwise: impl Operand<'c>) -> Self {
        let [then, otherwise] = Self::alike(then, otherwise.beside(then));
        let operands = [self, then, otherwise];
        assert_eq!(self.ty, Bool);
        let width = operands.iter().fold(1, |width, value| width.max(value.width));
        let [condition, first, second] = operands.map(|operand| operand.spread(width).value);
        self.code.val(self.code.add(|ctx| SelectOp::new(ctx, condition, first, second)), then.ty, width)
    }

    /// Either of the two if one is NaN, as for [`Self::larger`].
    pub fn smaller(self, other: impl Operand<'c>) -> Self {
        let other = other.beside(self);
        other.lt(self).select(other, self)
    }

    pub fn larger(self, other: impl Operand<'c>) -> Self {
        let other = other.beside(self);
        self.lt(other).select(other, self)
    }

    /// The device's own conversion between numbers, which is defined only for those that fit.
    pub fn convert(self, ty: DType) -> Self {
        let scope = self.code.scope;
        Self { value: cast_value(scope, self.value, vector_type(scope, ty, self.width)), ty, ..self }
    }

    /// Of an index that is wider than `ty`, it takes the low bits.
    pub fn reinterpret(self, ty: DType) -> Self {
        let (scope, bits) = (self.code.scope, if self.ty == U64 && ty.size() == 4 { self.low() } else { self });
        Self { value: reinterpret_value(scope, bits.value, vector_type(scope, ty, self.width)), ty, ..self }
    }

    /// As an unsigned integer of the same size.
    pub fn bits(self) -> Self {
        self.reinterpret(if self.ty.size() == 8 { U64 } else { U32 })
    }

    pub fn abs(self) -> Self {
        match self.ty {
            F32 | F64 => self.with(self.code.add(|ctx| FAbsOp::new(ctx, self.value))),
            _ => self.lt(0).select(-self, self),
        }
    }

    /// `self * factor + term`, for scalar floats, in one instruction where the device has it.
    pub fn mul_add(self, factor: impl Operand<'c>, term: impl Operand<'c>) -> Self {
        let (factor, term) = (factor.beside(self), term.beside(self));
        self.with(self.code.add(|ctx| FmaOp::new(ctx, self.value, factor.value, term.value)))
    }

    /// This `i32` plus the products of the four signed bytes of two words.
    pub fn add_byte_products(self, left: Self, right: Self) -> Self {
        let [left, right] = [left, right].map(|word| word.reinterpret(I32).value);
        self.with(self.code.add(|ctx| Dp4aOp::new(ctx, left, right, self.value)))
    }

    pub fn floor(self) -> Self {
        self.with(self.code.add(|ctx| FloorOp::new(ctx, self.value)))
    }

    pub fn sqrt(self) -> Self {
        self.with(self.code.add(|ctx| SqrtOp::new(ctx, self.value)))
    }

    /// The value of the unit whose place in the plane differs by these bits.
    pub fn shuffle(self, bits: u32) -> Self {
        let bits = self.code.integer(U32, bits.into()).value;
        self.with(self.code.add(|ctx| ShuffleXorOp::new(ctx, self.value, bits)))
    }
}
