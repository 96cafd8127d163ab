//! Sums of products of bytes, which is all that differs between instruction sets. They are exact.

use super::formats::Format;
use crate::backend::cpu::simd::{BASELINE, Baseline, Vector, enter};
use pulp::Simd;

pub(super) trait Dots: Copy {
    type S: Simd;

    fn simd(self) -> Self::S;

    /// Runs `body`, compiled for the instructions that [`dot`](Self::dot) needs.
    #[inline(always)]
    fn enter(self, body: impl FnOnce()) {
        enter(self.simd(), body);
    }

    /// In each lane, the sum of its unsigned `weights`, less the format's zero, times the signed bytes of `inputs`. `bias` is the
    /// sum of those bytes times minus that zero.
    fn dot<F: Format>(self, weights: &[Vector<Self::S>], inputs: &[i32], bias: i32) -> Vector<Self::S>;

    /// Adds to the `i32` in each lane its four `signed` bytes times the four of `unsigned`.
    #[inline(always)]
    fn add_bytes(self, mut sums: Vector<Self::S>, unsigned: u32, signed: Vector<Self::S>) -> Vector<Self::S> {
        let lanes: &mut [i32] = bytemuck::cast_slice_mut(std::slice::from_mut(&mut sums.raw));
        for (sum, signed) in lanes.iter_mut().zip(bytemuck::cast_slice::<_, [i8; 4]>(signed.as_slice())) {
            *sum =
                sum.wrapping_add((0..4).map(|at| i32::from(unsigned.to_le_bytes()[at]) * i32::from(signed[at])).sum());
        }
        sums
    }
}

/// Plain loops, for any processor.
#[derive(Clone, Copy)]
pub(super) struct Portable;

impl Dots for Portable {
    type S = Baseline;

    #[inline(always)]
    fn simd(self) -> Self::S {
        BASELINE
    }

    #[cfg_attr(target_arch = "x86_64", inline(never))]
    #[cfg_attr(not(target_arch = "x86_64"), inline(always))]
    fn dot<F: Format>(self, weights: &[Vector<Self::S>], inputs: &[i32], bias: i32) -> Vector<Self::S> {
        let mut sums = [bias; 4];
        for (weights, inputs) in weights.iter().zip(inputs) {
            let (weights, inputs): ([[u8; 4]; 4], [i8; 4]) = (bytemuck::cast(weights.raw), bytemuck::cast(*inputs));
            for (sum, weights) in sums.iter_mut().zip(weights) {
                *sum += (0..4).map(|at| i32::from(weights[at]) * i32::from(inputs[at])).sum::<i32>();
            }
        }
        Vector { simd: self.simd(), raw: bytemuck::cast(sums.map(|sum| sum as f32)) }
    }
}

#[cfg(target_arch = "x86_64")]
pub(super) mod x86 {
    use super::*;
    use bytemuck::cast;
    use pulp::x86::{V3, V4};
    use std::arch::x86_64::*;

    /// AVX-512 with its instruction for four products of bytes.
    #[derive(Clone, Copy)]
    pub struct Vnni(V4);

    impl Vnni {
        pub fn new(simd: V4) -> Option<Self> {
            is_x86_feature_detected!("avx512vnni").then_some(Self(simd))
        }
    }

    impl Dots for Vnni {
        type S = V4;

        #[inline(always)]
        fn simd(self) -> V4 {
            self.0
        }

        #[inline(always)]
        fn enter(self, body: impl FnOnce()) {
            #[target_feature(enable = "avx2,f16c,fma,avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx512vnni")]
            fn vnni(body: impl FnOnce()) {
                body();
            }
            // SAFETY: `new` has found the instructions.
            unsafe { vnni(body) }
        }

        #[inline(always)]
        fn dot<F: Format>(self, weights: &[Vector<V4>], inputs: &[i32], bias: i32) -> Vector<V4> {
            // SAFETY: `new` has found the instructions.
            unsafe {
                let mut sum = _mm512_set1_epi32(bias);
                for (weights, &inputs) in weights.iter().zip(inputs) {
                    sum = _mm512_dpbusd_epi32(sum, cast(weights.raw), _mm512_set1_epi32(inputs));
                }
                Vector { simd: self.0, raw: cast(_mm512_cvtepi32_ps(sum)) }
            }
        }

        #[inline(always)]
        fn add_bytes(self, sums: Vector<V4>, unsigned: u32, signed: Vector<V4>) -> Vector<V4> {
            // SAFETY: `new` has found the instructions.
            let raw =
                unsafe { _mm512_dpbusd_epi32(cast(sums.raw), _mm512_set1_epi32(unsigned as i32), cast(signed.raw)) };
            Vector { raw: cast(raw), ..sums }
        }
    }

    impl Dots for V3 {
        type S = Self;

        #[inline(always)]
        fn simd(self) -> Self {
            self
        }

        #[inline(always)]
        fn dot<F: Format>(self, weights: &[Vector<Self>], inputs: &[i32], bias: i32) -> Vector<Self> {
            // So many sums of two products fit 16 bits. Unsigned 8-bit weights would overflow even one, so they give their
            // signs to the inputs.
            let run = if F::BITS == 8 { 1 } else { super::super::formats::WORDS >> (F::BITS - 4) };
            // SAFETY: the token proves that there is AVX2.
            unsafe {
                let mut sum = _mm256_set1_epi32(if F::BITS == 8 { 0 } else { bias });
                for first in (0..weights.len().div_ceil(run)).map(|turn| turn * run) {
                    let mut narrow = _mm256_setzero_si256();
                    for at in first..weights.len().min(first + run) {
                        let (mut weights, mut inputs) = (cast(weights[at].raw), _mm256_set1_epi32(inputs[at]));
                        if F::BITS == 8 {
                            let signed = _mm256_xor_si256(weights, _mm256_set1_epi8(i8::MIN));
                            (weights, inputs) = (_mm256_abs_epi8(signed), _mm256_sign_epi8(inputs, signed));
                        }
                        narrow = _mm256_add_epi16(narrow, _mm256_maddubs_epi16(weights, inputs));
                    }
                    sum = _mm256_add_epi32(sum, _mm256_madd_epi16(narrow, _mm256_set1_epi16(1)));
                }
                Vector { simd: self, raw: cast(_mm256_cvtepi32_ps(sum)) }
            }
        }

        /// The instruction for pairs of bytes saturates, so the even and the odd ones are multiplied as 16 bits.
        #[inline(always)]
        fn add_bytes(self, sums: Vector<Self>, unsigned: u32, signed: Vector<Self>) -> Vector<Self> {
            // SAFETY: the token proves that there is AVX2.
            unsafe {
                let (a, b) = (_mm256_set1_epi32(unsigned as i32), cast(signed.raw));
                let even = _mm256_madd_epi16(
                    _mm256_and_si256(a, _mm256_set1_epi16(255)),
                    _mm256_srai_epi16(_mm256_slli_epi16(b, 8), 8),
                );
                let odd = _mm256_madd_epi16(_mm256_srli_epi16(a, 8), _mm256_srai_epi16(b, 8));
                Vector { raw: cast(_mm256_add_epi32(cast(sums.raw), _mm256_add_epi32(even, odd))), ..sums }
            }
        }
    }
}

#[cfg(target_arch = "aarch64")]
pub(super) mod arm {
    use super::*;
    use bytemuck::cast;
    use pulp::aarch64::Neon;
    use std::arch::aarch64::*;

    /// NEON with its instruction for four products of bytes, which Armv8.2 added.
    #[derive(Clone, Copy)]
    pub struct DotProduct(Neon);

    impl DotProduct {
        pub fn new(simd: Neon) -> Option<Self> {
            std::arch::is_aarch64_feature_detected!("dotprod").then_some(Self(simd))
        }
    }

    /// Both kinds multiply signed bytes, which only 8-bit weights are not already. It gives the first sum and their flipped bit.
    #[inline(always)]
    fn signed<F: Format>(bias: i32) -> (int32x4_t, int8x16_t) {
        if F::BITS == 8 { (cast([0; 4]), cast([i8::MIN; 16])) } else { (cast([bias; 4]), cast([0i8; 16])) }
    }

    impl Dots for DotProduct {
        type S = Neon;

        #[inline(always)]
        fn add_bytes(self, sums: Vector<Neon>, unsigned: u32, signed: Vector<Neon>) -> Vector<Neon> {
            self.0.add_bytes(sums, unsigned, signed)
        }

        #[inline(always)]
        fn simd(self) -> Neon {
            self.0
        }

        #[inline(always)]
        fn enter(self, body: impl FnOnce()) {
            #[target_feature(enable = "neon,dotprod")]
            fn dotprod(body: impl FnOnce()) {
                body();
            }
            // SAFETY: `new` has found the instruction.
            unsafe { dotprod(body) }
        }

        #[inline(always)]
        fn dot<F: Format>(self, weights: &[Vector<Neon>], inputs: &[i32], bias: i32) -> Vector<Neon> {
            /// Adds the products of each of four vectors with its word of `inputs`. The intrinsic is not stable.
            #[inline]
            #[target_feature(enable = "neon,dotprod")]
            fn four(mut sum: int32x4_t, weights: [int8x16_t; 4], inputs: int8x16_t) -> int32x4_t {
                // SAFETY: it only computes in registers.
                unsafe {
                    std::arch::asm!(
                        "sdot {sum:v}.4s, {0:v}.16b, {inputs:v}.4b[0]",
                        "sdot {sum:v}.4s, {1:v}.16b, {inputs:v}.4b[1]",
                        "sdot {sum:v}.4s, {2:v}.16b, {inputs:v}.4b[2]",
                        "sdot {sum:v}.4s, {3:v}.16b, {inputs:v}.4b[3]",
                        in(vreg) weights[0], in(vreg) weights[1], in(vreg) weights[2], in(vreg) weights[3],
                        sum = inout(vreg) sum, inputs = in(vreg) inputs, options(pure, nomem, nostack, preserves_flags),
                    );
                }
                sum
            }
            let (mut sum, flipped) = signed::<F>(bias);
            // SAFETY: `new` has found the instruction.
            unsafe {
                for (weights, inputs) in weights.as_chunks::<4>().0.iter().zip(inputs.as_chunks::<4>().0) {
                    sum = four(sum, weights.map(|weights| veorq_s8(cast(weights.raw), flipped)), cast(*inputs));
                }
                Vector { simd: self.0, raw: cast(vcvtq_f32_s32(sum)) }
            }
        }
    }

    impl Dots for Neon {
        type S = Self;

        #[inline(always)]
        fn add_bytes(self, sums: Vector<Self>, unsigned: u32, signed: Vector<Self>) -> Vector<Self> {
            // SAFETY: the token proves that there is NEON. A product of two bytes fits 16 bits.
            unsafe {
                let (factors, signed) = (vreinterpretq_s16_u16(vmovl_u8(cast([unsigned; 2]))), cast(signed.raw));
                let low = vpaddlq_s16(vmulq_s16(vmovl_s8(vget_low_s8(signed)), factors));
                let high = vpaddlq_s16(vmulq_s16(vmovl_high_s8(signed), factors));
                Vector { simd: self, raw: cast(vaddq_s32(cast(sums.raw), vpaddq_s32(low, high))) }
            }
        }

        #[inline(always)]
        fn simd(self) -> Self {
            self
        }

        #[inline(always)]
        fn dot<F: Format>(self, weights: &[Vector<Self>], inputs: &[i32], bias: i32) -> Vector<Self> {
            let (first, flipped) = signed::<F>(bias);
            // SAFETY: the token proves that there is NEON.
            unsafe {
                let (mut low, mut high) = (vdupq_n_s32(0), vdupq_n_s32(0));
                for (weights, &inputs) in weights.iter().zip(inputs) {
                    let (weights, inputs) = (veorq_s8(cast(weights.raw), flipped), cast([inputs; 4]));
                    low = vpadalq_s16(low, vmull_s8(vget_low_s8(weights), vget_low_s8(inputs)));
                    high = vpadalq_s16(high, vmull_high_s8(weights, inputs));
                }
                Vector { simd: self, raw: cast(vcvtq_f32_s32(vaddq_s32(first, vpaddq_s32(low, high)))) }
            }
        }
    }
}

/// Evaluates `$body` with `$dots` bound to the best [`Dots`] of `$level`.
macro_rules! with_dots {
    ($level:expr, |$dots:ident| $body:expr) => {{
        use $crate::backend::cpu::quantized::dots;
        use $crate::backend::cpu::simd::Level;
        match $level {
            Level::Portable => {
                let $dots = dots::Portable;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            Level::Avx2($dots) => $body,
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(simd) => match dots::x86::Vnni::new(simd).ok_or(*simd) {
                Ok($dots) => $body,
                Err($dots) => $body,
            },
            #[cfg(target_arch = "aarch64")]
            Level::Neon(simd) => match dots::arm::DotProduct::new(simd).ok_or(simd) {
                Ok($dots) => $body,
                Err($dots) => $body,
            },
        }
    }};
}

pub(super) use with_dots;
