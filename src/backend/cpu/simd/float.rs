//! The types that vectors of `f32` are loaded from and stored to. Half precision is converted in registers.

use super::{MAX_LANES, Vector};
use crate::dtype::Element;
use half::{bf16, f16};
use pulp::Simd;
#[cfg(target_arch = "aarch64")]
use {bytemuck::cast, std::arch::aarch64::*, std::arch::asm};
#[cfg(target_arch = "x86_64")]
use {bytemuck::cast, std::arch::x86_64::*};

/// `f32`, `f16` or `bf16`. The functions have the safety conditions of their namesakes in [`Vector`].
pub(crate) trait Float: Element + Default {
    fn widen(self) -> f32;

    fn narrow(x: f32) -> Self;

    /// Each lane as the nearest number of this type, with halves going to the even one.
    fn round<S: Simd>(vector: Vector<S>) -> Vector<S>;

    unsafe fn load<S: Simd>(simd: S, from: *const Self) -> Vector<S>;

    /// Stores lanes that have been [rounded](Self::round).
    unsafe fn store_rounded<S: Simd>(vector: Vector<S>, to: *mut Self);

    #[inline(always)]
    unsafe fn store<S: Simd>(vector: Vector<S>, to: *mut Self) {
        // SAFETY: the caller's promise.
        unsafe { Self::store_rounded(Self::round(vector), to) }
    }

    #[inline(always)]
    unsafe fn load_first<S: Simd>(simd: S, from: *const Self, len: usize) -> Vector<S> {
        let mut lanes = [Self::default(); MAX_LANES];
        // SAFETY: the caller's promise, and the array holds a whole vector.
        unsafe {
            lanes.as_mut_ptr().copy_from_nonoverlapping(from, len);
            Self::load(simd, lanes.as_ptr())
        }
    }

    #[inline(always)]
    unsafe fn store_first<S: Simd>(vector: Vector<S>, to: *mut Self, len: usize) {
        let mut lanes = [Self::default(); MAX_LANES];
        // SAFETY: as in `load_first`.
        unsafe {
            Self::store(vector, lanes.as_mut_ptr());
            to.copy_from_nonoverlapping(lanes.as_ptr(), len);
        }
    }

    #[inline(always)]
    unsafe fn load_up_to<S: Simd>(simd: S, from: *const Self, len: usize) -> Vector<S> {
        // SAFETY: the caller's promise.
        unsafe { if len >= S::F32_LANES { Self::load(simd, from) } else { Self::load_first(simd, from, len) } }
    }
}

/// Evaluates `$body` with `$T` naming the [`Float`] of `$dtype`.
macro_rules! with_float {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::dtype::with_element!(@some $dtype, $T, $body, F32 f32, F16 half::f16, BF16 half::bf16)
    };
}

pub(crate) use with_float;

impl Float for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn narrow(x: f32) -> Self {
        x
    }

    #[inline(always)]
    fn round<S: Simd>(vector: Vector<S>) -> Vector<S> {
        vector
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const Self) -> Vector<S> {
        // SAFETY: the caller's promise.
        unsafe { Vector::load(simd, from) }
    }

    #[inline(always)]
    unsafe fn store_rounded<S: Simd>(vector: Vector<S>, to: *mut Self) {
        // SAFETY: the caller's promise.
        unsafe { vector.store(to) }
    }

    #[inline(always)]
    unsafe fn load_first<S: Simd>(simd: S, from: *const Self, len: usize) -> Vector<S> {
        // SAFETY: the caller's promise.
        unsafe { Vector::load_first(simd, from, len) }
    }

    #[inline(always)]
    unsafe fn store_first<S: Simd>(vector: Vector<S>, to: *mut Self, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { vector.store_first(to, len) }
    }
}

/// Gives the expression for AVX2, AVX-512 or NEON, and else the last. A token of that shape proves that the machine has those
/// instructions.
macro_rules! by_width {
    ($S:ident, $avx2:expr, $avx512:expr, $neon:expr, $other:expr) => {{
        #[cfg(target_arch = "x86_64")]
        if const { $S::F32_LANES == 8 } {
            return $avx2;
        } else if const { $S::F32_LANES == 16 } {
            return $avx512;
        }
        #[cfg(target_arch = "aarch64")]
        if const { $S::REGISTER_COUNT == 32 } {
            return $neon;
        }
        $other
    }};
}

impl Float for bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn narrow(x: f32) -> Self {
        Self::from_f32(x)
    }

    #[inline(always)]
    fn round<S: Simd>(x: Vector<S>) -> Vector<S> {
        const QUIET: u32 = 1 << 22;
        let nearest = x.with_bits(x.simd.add_u32s(x.add_bits(0x7fff).bits(), x.shift_right(16).and_bits(1).bits()));
        let quiet = x.with_bits(x.simd.or_u32s(x.bits(), x.simd.splat_u32s(QUIET)));
        nearest.when(x.equal(x), quiet).and_bits(0xffff_0000)
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const Self) -> Vector<S> {
        // SAFETY: the caller's promise.
        unsafe {
            by_width!(
                S,
                {
                    // One shuffle within each half leaves more of the ports to the multiplications than a widening and a shift.
                    let places: [u32; 8] = std::array::from_fn(|lane| 0x0100_8080 + 0x0202_0000 * lane as u32);
                    let twice = _mm256_broadcastsi128_si256(_mm_loadu_si128(from.cast()));
                    Vector { simd, raw: cast(_mm256_shuffle_epi8(twice, cast(places))) }
                },
                Vector {
                    simd,
                    raw: cast(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))))
                },
                Vector { simd, raw: cast(vshll_n_u16::<16>(vld1_u16(from.cast()))) },
                load_lanes(simd, from)
            )
        }
    }

    #[inline(always)]
    unsafe fn store_rounded<S: Simd>(vector: Vector<S>, to: *mut Self) {
        // SAFETY: the caller's promise.
        unsafe {
            by_width!(
                S,
                {
                    let high_halves = _mm256_shuffle_epi8(cast(vector.raw), _mm256_set1_epi64x(0x0f0e_0b0a_0706_0302));
                    _mm_storeu_si128(to.cast(), _mm256_castsi256_si128(_mm256_permute4x64_epi64::<0b1000>(high_halves)))
                },
                _mm256_storeu_si256(to.cast(), _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(cast(vector.raw)))),
                vst1_u16(to.cast(), vshrn_n_u32::<16>(cast(vector.raw))),
                store_lanes(vector, to, |x| Self::from_bits((x.to_bits() >> 16) as u16))
            )
        }
    }
}

impl Float for f16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(from_half(self.to_bits()))
    }

    #[inline(always)]
    fn narrow(x: f32) -> Self {
        Self::from_bits(to_half(x))
    }

    #[inline(always)]
    fn round<S: Simd>(vector: Vector<S>) -> Vector<S> {
        let mut lanes = [Self::ZERO; MAX_LANES];
        // SAFETY: the array holds a whole vector. The compiler keeps it in a register.
        unsafe {
            Self::store(vector, lanes.as_mut_ptr());
            Self::load(vector.simd, lanes.as_ptr())
        }
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const Self) -> Vector<S> {
        // SAFETY: the caller's promise.
        unsafe {
            by_width!(
                S,
                Vector { simd, raw: cast(_mm256_cvtph_ps(_mm_loadu_si128(from.cast()))) },
                Vector { simd, raw: cast(_mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))) },
                {
                    // The intrinsics of these conversions need a later Rust.
                    let half = vld1_u16(from.cast());
                    let wide: float32x4_t;
                    asm!("fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) wide, in(vreg) half, options(pure, nomem, nostack));
                    Vector { simd, raw: cast(wide) }
                },
                load_lanes(simd, from)
            )
        }
    }

    #[inline(always)]
    unsafe fn store_rounded<S: Simd>(vector: Vector<S>, to: *mut Self) {
        // SAFETY: the caller's promise.
        unsafe { Self::store(vector, to) }
    }

    #[inline(always)]
    unsafe fn store<S: Simd>(vector: Vector<S>, to: *mut Self) {
        // SAFETY: the caller's promise.
        unsafe {
            by_width!(
                S,
                _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(vector.raw))),
                _mm256_storeu_si256(to.cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(vector.raw))),
                {
                    let wide: float32x4_t = cast(vector.raw);
                    let half: uint16x4_t;
                    asm!("fcvtn {0:v}.4h, {1:v}.4s", lateout(vreg) half, in(vreg) wide, options(pure, nomem, nostack));
                    vst1_u16(to.cast(), half)
                },
                store_lanes(vector, to, Self::narrow)
            )
        }
    }
}

/// The conversions have no branches, so the compiler vectorises this and [`store_lanes`]. An x86-64 seldom runs them, and is
/// spared a copy in every kernel.
#[cfg_attr(target_arch = "x86_64", inline(never))]
#[cfg_attr(not(target_arch = "x86_64"), inline(always))]
unsafe fn load_lanes<S: Simd, T: Float>(simd: S, from: *const T) -> Vector<S> {
    let mut lanes = [0.0; MAX_LANES];
    // SAFETY: the caller vouches for a whole vector, which the array holds too.
    unsafe {
        (0..S::F32_LANES).for_each(|lane| lanes[lane] = from.add(lane).read().widen());
        Vector::load(simd, lanes.as_ptr())
    }
}

#[cfg_attr(target_arch = "x86_64", inline(never))]
#[cfg_attr(not(target_arch = "x86_64"), inline(always))]
unsafe fn store_lanes<S: Simd, T>(vector: Vector<S>, to: *mut T, narrow: impl Fn(f32) -> T) {
    // SAFETY: the caller vouches for a whole vector.
    vector.as_slice().iter().enumerate().for_each(|(lane, &x)| unsafe { to.add(lane).write(narrow(x)) });
}

/// Drops the low `places` bits, rounding halves to even.
#[inline(always)]
fn round_off(bits: u32, places: u32) -> u32 {
    bits.wrapping_add((1 << (places - 1)) - 1 + (bits >> places & 1)) >> places
}

/// How many more mantissa bits `f32` has than `f16`.
const EXTRA_BITS: u32 = 13;
/// The difference between the exponent biases of `f32` and `f16`, in place among the bits of an `f32`.
const EXTRA_BIAS: u32 = (127 - 15) << 23;
const HALF_INFINITY: u32 = 0x7c00;
const HALF_SIGN: u32 = 0x8000;
const HALF_SMALLEST_NORMAL: u32 = 0x0400;
/// The steps between `f32` numbers just above this are those between denormal `f16` numbers.
const DENORMAL_BASE: f32 = 0.5;

#[inline(always)]
fn from_half(x: u16) -> u32 {
    let (sign, magnitude) = (u32::from(x) & HALF_SIGN, u32::from(x) & !HALF_SIGN);
    let denormal = f32::from_bits(DENORMAL_BASE.to_bits() + magnitude) - DENORMAL_BASE;
    let normal = (magnitude << EXTRA_BITS) + if magnitude < HALF_INFINITY { EXTRA_BIAS } else { 2 * EXTRA_BIAS };
    sign << 16 | if magnitude < HALF_SMALLEST_NORMAL { denormal.to_bits() } else { normal }
}

#[inline(always)]
fn to_half(x: f32) -> u16 {
    const QUIET: u32 = 1 << 9;
    let magnitude = x.abs().to_bits();
    let denormal = (x.abs() + DENORMAL_BASE).to_bits().wrapping_sub(DENORMAL_BASE.to_bits());
    let normal = round_off(magnitude.wrapping_sub(EXTRA_BIAS), EXTRA_BITS).min(HALF_INFINITY);
    let number = if magnitude < (HALF_SMALLEST_NORMAL << EXTRA_BITS) + EXTRA_BIAS { denormal } else { normal };
    (x.to_bits() >> 16 & HALF_SIGN | number | if x.is_nan() { QUIET } else { 0 }) as u16
}
