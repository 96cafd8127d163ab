//! Comparisons, choices and bit operations on the lanes of a vector.

use crate::backend::cpu::simd::Vector;
use pulp::Simd;

const SIGN: u32 = 1 << 31;

/// Returns a minimum or a maximum by one instruction, which gives its second operand for a NaN and for two zeros.
macro_rules! on_x86 {
    ($x:ident, $avx512:ident, $avx:ident, $bound:ident) => {
        #[cfg(target_arch = "x86_64")]
        {
            use {crate::backend::cpu::simd::token, bytemuck::cast};
            if let Some(pulp::x86::V4 { avx512f, .. }) = token($x.simd) {
                return Self { raw: cast(avx512f.$avx512(cast($bound.raw), cast($x.raw))), ..$x };
            }
            if let Some(pulp::x86::V3 { avx, .. }) = token($x.simd) {
                return Self { raw: cast(avx.$avx(cast($bound.raw), cast($x.raw))), ..$x };
            }
        }
    };
}

impl<S: Simd> Vector<S> {
    /// `value` in every lane of a vector like this one.
    #[inline(always)]
    pub fn constant(self, value: f32) -> Self {
        Self::splat(self.simd, value)
    }

    #[inline(always)]
    pub fn less(self, other: Self) -> S::m32s {
        self.simd.less_than_f32s(self.raw, other.raw)
    }

    #[inline(always)]
    pub fn equal(self, other: Self) -> S::m32s {
        self.simd.equal_f32s(self.raw, other.raw)
    }

    /// `self` in the lanes that `mask` has set and `otherwise` in the rest.
    #[inline(always)]
    pub fn when(self, mask: S::m32s, otherwise: Self) -> Self {
        Self { raw: self.simd.select_f32s(mask, self.raw, otherwise.raw), ..self }
    }

    /// `then` in the lanes where `self` is less than `bound`, and `otherwise` in the rest.
    #[inline(always)]
    pub fn if_less(self, bound: Self, then: Self, otherwise: Self) -> Self {
        then.when(self.less(bound), otherwise)
    }

    /// The larger of each pair, or `self` where either is NaN.
    #[inline(always)]
    pub fn at_least(self, bound: Self) -> Self {
        on_x86!(self, _mm512_max_ps, _mm256_max_ps, bound);
        bound.when(self.less(bound), self)
    }

    /// The smaller of each pair, or `self` where either is NaN.
    #[inline(always)]
    pub fn at_most(self, bound: Self) -> Self {
        on_x86!(self, _mm512_min_ps, _mm256_min_ps, bound);
        bound.when(bound.less(self), self)
    }

    /// The larger of each pair; NaN wins.
    #[inline(always)]
    pub fn maximum(self, other: Self) -> Self {
        self.at_least(other).when(other.equal(other), other)
    }

    /// The smaller of each pair; NaN wins.
    #[inline(always)]
    pub fn minimum(self, other: Self) -> Self {
        self.at_most(other).when(other.equal(other), other)
    }

    /// The product, but 0 wherever `self` is.
    #[inline(always)]
    pub fn chain(self, slope: Self) -> Self {
        self.constant(0.0).when(self.equal(self.constant(0.0)), self * slope)
    }

    /// `self` where `by` is positive, and 0 elsewhere.
    #[inline(always)]
    pub fn gate(self, by: Self) -> Self {
        self.when(self.constant(0.0).less(by), self.constant(0.0))
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        Self { raw: self.simd.abs_f32s(self.raw), ..self }
    }

    #[inline(always)]
    pub fn sqrt(self) -> Self {
        Self { raw: self.simd.sqrt_f32s(self.raw), ..self }
    }

    /// The magnitudes of `self` with the signs of `other`.
    #[inline(always)]
    pub fn copy_sign(self, other: Self) -> Self {
        self.with_bits(self.simd.or_u32s(self.abs().bits(), other.and_bits(SIGN).bits()))
    }

    #[inline(always)]
    pub fn as_slice(&self) -> &[f32] {
        bytemuck::cast_slice(std::slice::from_ref(&self.raw))
    }

    /// Applies a function to each pair of lanes. The compiler turns a simple one into vector instructions.
    #[inline(always)]
    pub fn zip(mut self, other: Self, function: impl Fn(f32, f32) -> f32) -> Self {
        let lanes: &mut [f32] = bytemuck::cast_slice_mut(std::slice::from_mut(&mut self.raw));
        for (lane, &other) in lanes.iter_mut().zip(other.as_slice()) {
            *lane = function(*lane, other);
        }
        self
    }

    #[inline(always)]
    pub fn map(self, function: impl Fn(f32) -> f32) -> Self {
        self.zip(self, |x, _| function(x))
    }

    #[inline(always)]
    pub fn bits(self) -> S::u32s {
        self.simd.transmute_u32s_f32s(self.raw)
    }

    #[inline(always)]
    pub fn with_bits(self, bits: S::u32s) -> Self {
        Self { raw: self.simd.transmute_f32s_u32s(bits), ..self }
    }

    #[inline(always)]
    pub fn and_bits(self, mask: u32) -> Self {
        self.with_bits(self.simd.and_u32s(self.bits(), self.simd.splat_u32s(mask)))
    }

    #[inline(always)]
    pub fn add_bits(self, addend: u32) -> Self {
        self.with_bits(self.simd.add_u32s(self.bits(), self.simd.splat_u32s(addend)))
    }

    #[inline(always)]
    pub fn shift_left(self, places: u32) -> Self {
        self.with_bits(self.simd.wrapping_dyn_shl_u32s(self.bits(), self.simd.splat_u32s(places)))
    }

    #[inline(always)]
    pub fn shift_right(self, places: u32) -> Self {
        self.with_bits(self.simd.wrapping_dyn_shr_u32s(self.bits(), self.simd.splat_u32s(places)))
    }

    #[inline(always)]
    pub fn xor(self, other: Self) -> Self {
        self.with_bits(self.simd.xor_u32s(self.bits(), other.bits()))
    }
}
