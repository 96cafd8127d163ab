//! The primitives on elements of each type, with the meaning that the native CPU gives them.

use super::record::Cause;
use super::{Code, Val, Word};
use crate::dtype::DType::{self, *};
use crate::ir::{Binary, Compare, Op, Reduction, Unary};
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

/// Beyond this, both GELUs are exactly a ReLU.
const GELU_REACH: f64 = 40.0;
/// `sqrt(2 / pi)`.
const GELU_SCALE: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const GELU_CUBIC: f64 = 0.044715;

impl Code<'_> {
    /// The type in which kernels compute with elements of `dtype`.
    pub fn working(&self, dtype: DType) -> DType {
        match dtype {
            F16 | BF16 => F32,
            I64 if !self.header.has_longs => I32,
            I8 | I16 => I32,
            U8 | U16 => U32,
            _ => dtype,
        }
    }

    /// The least and the greatest integer of a type.
    fn limits(&self, dtype: DType) -> (i128, i128) {
        let bits = 8 * dtype.size().min(self.working(dtype).size());
        if dtype.is_unsigned() { (0, (1 << bits) - 1) } else { (-1 << (bits - 1), (1 << (bits - 1)) - 1) }
    }

    /// Applies a pointwise primitive, whose last operand has elements of `dtype`.
    pub fn apply<'c>(&'c self, op: &Op, dtype: DType, operands: &[Val<'c>]) -> Val<'c> {
        match (op, operands) {
            (Op::Unary(unary), &[x]) => x.unary(*unary).settled(dtype),
            (Op::Binary(binary), &[a, b]) => {
                let [a, b] = self.disguised(a, b);
                a.binary(*binary, dtype, b).settled(dtype)
            }
            (Op::Compare(compare), &[a, b]) => {
                let [a, b] = self.disguised(a, b);
                a.compare(*compare, b)
            }
            (Op::Select, &[condition, a, b]) => condition.select(a, b),
            (Op::Cast(to), &[x]) => x.cast(*to),
            _ => unreachable!("{op:?} is not pointwise"),
        }
    }

    /// The same floats, in a form that says nothing of where they came from or whether they are equal. CubeCL and shader
    /// compilers simplify `x - x`, `0 * x` and `(x + y) - y` as if there were no NaN, infinity or rounding.
    fn disguised<'c>(&'c self, a: Val<'c>, b: Val<'c>) -> [Val<'c>; 2] {
        if !a.ty.is_float() {
            return [a, b];
        }
        let zero = self.word(Word::ZERO).convert(a.bits().ty);
        [(a.bits() | zero).reinterpret(a.ty), (b.bits() ^ zero).reinterpret(b.ty)]
    }

    /// The value that leaves others as they are in a reduction.
    pub fn identity(&self, reduction: Reduction, dtype: DType) -> Val<'_> {
        let ty = self.working(dtype);
        match reduction {
            Reduction::Sum | Reduction::Prod => self.integer(ty, (reduction == Reduction::Prod).into()),
            _ if dtype == Bool => self.integer(ty, (reduction == Reduction::Min).into()),
            Reduction::Max if dtype.is_float() => self.float(ty, f64::NEG_INFINITY),
            Reduction::Min if dtype.is_float() => self.float(ty, f64::INFINITY),
            Reduction::Max => self.integer(ty, self.limits(dtype).0 as i64),
            Reduction::Min => self.integer(ty, self.limits(dtype).1 as i64),
        }
    }
}

impl<'c> Val<'c> {
    /// From the type in a buffer to the working type.
    pub(super) fn unpacked(self, dtype: DType) -> Self {
        match (dtype, self.ty) {
            (Bool, _) => self.convert(U32).ne(0),
            (BF16, U16) => (self.convert(U32) << 16).reinterpret(F32),
            _ => self.convert(self.code.working(dtype)),
        }
    }

    pub(super) fn packed(self, dtype: DType, stored: DType) -> Self {
        match (dtype, stored) {
            (Bool, _) => self.count().convert(stored),
            (BF16, U16) => (self.bits() >> 16).convert(U16),
            _ => self.convert(stored),
        }
    }

    /// The `f16` in a word's low bits, on any device. No step makes a subnormal `f32`, which some would take for 0.
    pub fn low_f16(self) -> Self {
        let (size, exponent) = (self & 0x7fff, self & 0x7c00);
        let normal = ((size << 13) + exponent.eq(0x7c00).select(size.like(224 << 23), 112 << 23)).reinterpret(F32);
        let size = exponent.eq(0).select(size.convert(F32) * 2f64.powi(-24), normal);
        (size.bits() | (self & 0x8000) << 16).reinterpret(F32)
    }

    /// 1 for true and 0 for false.
    pub fn count(self) -> Self {
        self.select(self.code.integer(U32, 1), 0)
    }

    /// Wraps or rounds a result in the working type to one that `dtype` can hold.
    pub fn settled(self, dtype: DType) -> Self {
        let keep = |places: u32| {
            let bits = self.bits();
            ((bits + ((1u32 << (places - 1)) - 1) + (bits >> places & 1)) & (u32::MAX << places)).reinterpret(F32)
        };
        match dtype {
            U8 | U16 => self & self.code.limits(dtype).1 as i64,
            I8 | I16 => {
                let half = -self.code.limits(dtype).0 as i64;
                ((self + half) & (2 * half - 1)) - half
            }
            BF16 => self.is_nan().select(self.like(f64::NAN), keep(16)),
            F16 => {
                let subnormal = (self * 2f64.powi(24)).round() * 2f64.powi(-24);
                let size = self.abs().lt(2f64.powi(-14)).select(subnormal, keep(13));
                self.abs().ge(65_520.0).select(self.like(f64::INFINITY), size).with_sign_of(self).or_nan(self)
            }
            _ => self,
        }
    }

    /// Where `i64` has only 32 bits, a result that needs more is a fault. `estimate` gives it as an `f32`.
    fn check_fit(self, dtype: DType, estimate: impl FnOnce() -> Self) -> Self {
        if dtype == I64 && self.ty == I32 {
            // A result that has wrapped is at least 2^32 off.
            self.code.report((estimate() - self.convert(F32)).abs().gt(2f64.powi(31)), Cause::Overflow);
        }
        self
    }

    pub fn cast(self, to: DType) -> Self {
        let ty = self.code.working(to);
        let converted = match self.ty {
            _ if to == Bool => return if self.ty == Bool { self } else { self.ne(0) },
            Bool => return self.select(self.code.integer(ty, 1), 0),
            F32 | F64 if to.is_integer() => {
                let (least, most) = self.code.limits(to);
                let (is_low, is_high) = (self.le(least as f64), self.ge((most + 1) as f64));
                if to == I64 && ty == I32 {
                    self.code.report(self.lt(least as f64) | is_high, Cause::Overflow);
                }
                let inside = (is_low | is_high | self.is_nan()).select(self.like(0), self).convert(ty);
                is_low.select(inside.like(least as i64), is_high.select(inside.like(most as i64), inside))
            }
            _ if to.is_float() => self.convert(ty),
            // The size changes first, so that the sign extends as the source's type says.
            U32 | U64 => self.convert(if ty.size() == 8 { U64 } else { U32 }).reinterpret(ty),
            _ => self.convert(if ty.size() == 8 { I64 } else { I32 }).reinterpret(ty),
        };
        converted.check_fit(to, || self.convert(F32)).settled(to)
    }

    fn compare(self, compare: Compare, other: Self) -> Self {
        let (a, b) = if self.ty == Bool { (self.count(), other.count()) } else { (self, other) };
        match compare {
            Compare::Eq => a.eq(b),
            Compare::Ne => a.ne(b),
            Compare::Lt => a.lt(b),
            Compare::Le => a.le(b),
        }
    }

    pub fn unary(self, unary: Unary) -> Self {
        let x = self;
        let near = || x.larger(-GELU_REACH).smaller(GELU_REACH);
        let logit = |x: Self| x * (x * x * GELU_CUBIC + 1) * (2.0 * GELU_SCALE);
        let distribution = || {
            let tail = (x.abs() * FRAC_1_SQRT_2).erfc() * 0.5;
            x.lt(0).select(tail, -tail + 1)
        };
        let keeping_nan = |result: Self| if x.ty.is_float() { result.or_nan(x) } else { result };
        match unary {
            Unary::Neg => -x,
            Unary::Abs => x.abs(),
            Unary::Sign => keeping_nan(x.lt(0).select(x.like(-1), x.gt(0).select(x.like(1), 0))),
            Unary::Relu => keeping_nan(x.larger(0)),
            Unary::Not => !x,
            Unary::Recip => x.recip(),
            Unary::Sqrt => x.sqrt(),
            Unary::Rsqrt => x.sqrt().recip(),
            Unary::Exp => x.exp(),
            Unary::Expm1 => x.expm1(),
            Unary::Log => x.log(),
            Unary::Log1p => x.log1p(),
            Unary::Sin => x.sin_cos().0,
            Unary::Cos => x.sin_cos().1,
            Unary::Tan => {
                let (sin, cos) = x.sin_cos();
                sin / cos
            }
            Unary::Asin => x.asin(),
            Unary::Acos => x.acos(),
            Unary::Atan => x.atan(),
            Unary::Sinh => x.sinh(),
            Unary::Asinh => x.asinh(),
            Unary::Cosh => x.cosh(),
            Unary::Tanh => x.tanh(),
            Unary::Sigmoid => x.sigmoid(),
            Unary::Erf => x.erf(),
            Unary::Floor => x.floor(),
            Unary::Ceil => -(-x).floor(),
            Unary::Round => x.round(),
            Unary::Trunc => x.trunc(),
            Unary::Gelu => x.larger(-GELU_REACH) * distribution(),
            Unary::GeluSlope => distribution() + near() * (0.5 * GELU_SCALE) * (x * x * -0.5).exp(),
            Unary::GeluTanh => x.larger(-GELU_REACH) * logit(x).sigmoid(),
            Unary::GeluTanhSlope => {
                let x = near();
                let rate = (x * x * (3.0 * GELU_CUBIC) + 1) * (2.0 * GELU_SCALE);
                keeping_nan(logit(x).sigmoid() * (x * rate * (-logit(x)).sigmoid() + 1))
            }
        }
    }

    /// The result is not yet [settled](Self::settled).
    pub fn binary(self, binary: Binary, dtype: DType, b: Self) -> Self {
        let (a, is_float) = (self, self.ty.is_float());
        let checked = |result: Self| result.check_fit(dtype, || a.convert(F32).binary(binary, F32, b.convert(F32)));
        match binary {
            Binary::Add => checked(a + b),
            Binary::Sub => checked(a - b),
            Binary::Mul => checked(a * b),
            Binary::Div => a / b,
            Binary::Pow if is_float => a.pow(b),
            Binary::Pow => a.integer_power(b).check_fit(dtype, || a.convert(F32).pow(b.larger(0).convert(F32))),
            Binary::Max if dtype == Bool => a | b,
            Binary::Min if dtype == Bool => a & b,
            Binary::Max if is_float => a.larger(b).or_nan(a).or_nan(b),
            Binary::Min if is_float => a.smaller(b).or_nan(a).or_nan(b),
            Binary::Max => a.larger(b),
            Binary::Min => a.smaller(b),
            Binary::FloorDiv => a.floor_divide(b).0,
            Binary::Rem => a.floor_divide(b).1,
            Binary::And => a & b,
            Binary::Or => a | b,
            Binary::Xor => a ^ b,
            Binary::Chain => a.eq(0).select(a.like(0), a * b),
            Binary::Gate => b.gt(0).select(a, 0),
        }
    }

    pub fn combine(self, reduction: Reduction, dtype: DType, other: Self) -> Self {
        let binary = match reduction {
            Reduction::Sum => Binary::Add,
            Reduction::Prod => Binary::Mul,
            Reduction::Max => Binary::Max,
            Reduction::Min => Binary::Min,
        };
        self.binary(binary, dtype, other)
    }

    /// The quotient rounded down, and its remainder. Not for vectors.
    fn floor_divide(self, b: Self) -> (Self, Self) {
        let a = self;
        let (quotient, rest) = if a.ty.is_float() {
            let rest = a.fmod(b);
            (((a - rest) / b).round(), rest)
        } else {
            self.code.report(b.eq(0), Cause::ZeroDivisor);
            // The least integer over -1 traps on some devices, as a zero divisor does.
            let negates = b.lt(0) & b.eq(-1);
            let quotient = negates.select(-a, a / (negates | b.eq(0)).select(b.like(1), b));
            (quotient, a - quotient * b)
        };
        let borrows = rest.ne(0) & (rest.lt(0) ^ b.lt(0));
        let (quotient, rest) = (borrows.select(quotient - 1, quotient), borrows.select(rest + b, rest));
        if a.ty.is_float() { (b.eq(0).select(a / b, quotient.with_sign_of(a / b)), rest) } else { (quotient, rest) }
    }

    fn integer_power(self, exponent: Self) -> Self {
        let (code, width) = (self.code, self.width.max(exponent.width));
        let first = [self.like(1), self, exponent.abs().bits()].map(|value| value.spread(width));
        let rounds = code.up_to(code.index(8 * self.ty.size() as u32));
        let [power, ..] = code.fold(rounds, first, |_, [power, square, rest]| {
            [(rest & 1).eq(0).select(power, power * square), square * square, rest >> 1]
        });
        (exponent.lt(0) & self.abs().ne(1)).select(self.like(0), power)
    }
}
