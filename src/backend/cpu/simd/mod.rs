//! Vectors of `f32` at the width of the instruction set, which is chosen when the program runs.
//!
//! A kernel is an `#[inline(always)]` function generic over [`Simd`], entered through [`vectorize!`]. Everything
//! between that entry and the vector operations must be inlined, or it loses the instruction set.

mod float;
pub(crate) mod math;

pub(crate) use float::{Float, with_float};

use pulp::Simd;
use std::any::Any;
use std::ops::{Add, Div, Mul, Neg, Sub};
use std::sync::LazyLock;

/// The token of [`Level::Portable`]. A WebAssembly module cannot ask for instructions as it runs, so it has those it was built with.
#[cfg(not(target_feature = "simd128"))]
pub(crate) type Baseline = pulp::Scalar128b;
#[cfg(all(target_feature = "simd128", not(target_feature = "relaxed-simd")))]
pub(crate) type Baseline = pulp::wasm::Simd128;
#[cfg(target_feature = "relaxed-simd")]
pub(crate) type Baseline = pulp::wasm::RelaxedSimd;

// SAFETY: a token has no bytes, and the whole program is built for these instructions.
pub(crate) const BASELINE: Baseline = unsafe { std::mem::transmute(()) };

/// The vector registers that a tile may count on. WebAssembly may run where there are only 16.
pub(crate) const fn registers<S: Simd>() -> usize {
    if cfg!(target_family = "wasm") { 16 } else { S::REGISTER_COUNT }
}

/// An instruction set that this machine can run.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Level {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(pulp::x86::V3),
    #[cfg(target_arch = "x86_64")]
    Avx512(pulp::x86::V4),
    #[cfg(target_arch = "aarch64")]
    Neon(pulp::aarch64::Neon),
}

impl Level {
    /// The levels of this machine, from the portable one to the widest.
    pub fn available() -> Vec<Self> {
        let levels = [
            Some(Self::Portable),
            #[cfg(target_arch = "x86_64")]
            pulp::x86::V3::try_new().filter(|_| is_x86_feature_detected!("f16c")).map(Self::Avx2),
            #[cfg(target_arch = "x86_64")]
            pulp::x86::V4::try_new().map(Self::Avx512),
            #[cfg(target_arch = "aarch64")]
            pulp::aarch64::Neon::try_new().map(Self::Neon),
        ];
        levels.into_iter().flatten().collect()
    }

    /// The level that `SPORECAST_SIMD` names if the machine has it, or else the widest.
    pub fn chosen() -> Self {
        static CHOSEN: LazyLock<Level> = LazyLock::new(|| {
            let (asked, levels) = (std::env::var("SPORECAST_SIMD").unwrap_or_default(), Level::available());
            let named = levels.iter().find(|level| level.name() == asked);
            named.or(levels.last()).copied().unwrap_or(Level::Portable)
        });
        *CHOSEN
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "neon",
        }
    }

    /// The number of `f32` in a vector.
    #[inline]
    pub fn lanes(self) -> usize {
        fn lanes<S: Simd>(_: S) -> usize {
            S::F32_LANES
        }
        with_token!(self, |simd| lanes(simd))
    }
}

/// Evaluates `$body` with `$simd` bound to the [`Simd`] token of `$level`, without entering its instruction set.
macro_rules! with_token {
    ($level:expr, |$simd:ident| $body:expr) => {
        match $level {
            $crate::backend::cpu::simd::Level::Portable => {
                let $simd = $crate::backend::cpu::simd::BASELINE;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::backend::cpu::simd::Level::Avx2($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::backend::cpu::simd::Level::Avx512($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::backend::cpu::simd::Level::Neon($simd) => $body,
        }
    };
}

/// Evaluates `$body`, compiled for the instruction set `$level`, with `$simd` bound to its [`Simd`] token.
macro_rules! vectorize {
    ($level:expr, |$simd:ident| $body:expr) => {
        $crate::backend::cpu::simd::with_token!($level, |$simd| $crate::backend::cpu::simd::enter(
            $simd,
            #[inline(always)]
            || $body
        ))
    };
}

pub(crate) use {vectorize, with_token};

/// Runs `body`, compiled for the instruction set of `simd`.
#[inline(always)]
pub(crate) fn enter<S: Simd, R>(simd: S, body: impl FnOnce() -> R) -> R {
    if const { cfg!(target_arch = "x86_64") && S::F32_LANES == 8 } {
        /// `pulp`'s own entry lacks the conversions of `f16`.
        #[inline]
        #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi1,bmi2,f16c,fma,lzcnt,popcnt"))]
        unsafe fn avx2<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: only `Level::Avx2` has a token of this width.
        unsafe { avx2(body) }
    } else {
        simd.vectorize(body)
    }
}

/// `simd`, if it is the token `T`. The compiler settles this.
#[inline(always)]
fn token<T: Simd>(simd: impl Simd) -> Option<T> {
    (&simd as &dyn Any).downcast_ref().copied()
}

/// The number of `f32` in the widest vector of any level.
pub(crate) const MAX_LANES: usize = 16;

/// Asks for the cache line at `address`, which need not be valid, to be brought to the second-level cache.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction, and it never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast())
    };
    #[cfg(target_arch = "aarch64")]
    // SAFETY: likewise.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
    };
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// One register of `f32`.
#[derive(Clone, Copy)]
pub(crate) struct Vector<S: Simd> {
    pub simd: S,
    pub raw: S::f32s,
}

impl<S: Simd> Vector<S> {
    pub const LANES: usize = S::F32_LANES;

    #[inline(always)]
    pub fn splat(simd: S, value: f32) -> Self {
        Self { simd, raw: simd.splat_f32s(value) }
    }

    /// # Safety
    /// `LANES` elements are readable at `from`.
    #[inline(always)]
    pub unsafe fn load(simd: S, from: *const f32) -> Self {
        // SAFETY: the caller's promise.
        Self { simd, raw: unsafe { from.cast::<S::f32s>().read_unaligned() } }
    }

    /// # Safety
    /// `LANES` elements are writable at `to`.
    #[inline(always)]
    pub unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<S::f32s>().write_unaligned(self.raw) }
    }

    /// Loads the first `len` lanes and zeroes the rest.
    ///
    /// # Safety
    /// `len` is at most `LANES`, and that many elements are readable at `from`.
    #[inline(always)]
    pub unsafe fn load_first(simd: S, from: *const f32, len: usize) -> Self {
        // SAFETY: the mask covers only the elements that the caller vouches for.
        let raw = unsafe {
            Self::masked(
                #[inline(always)]
                move || simd.mask_load_ptr_f32s(Self::first(simd, len), from),
            )
        };
        Self { simd, raw }
    }

    /// Stores the first `len` lanes.
    ///
    /// # Safety
    /// `len` is at most `LANES`, and that many elements are writable at `to`.
    #[inline(always)]
    pub unsafe fn store_first(self, to: *mut f32, len: usize) {
        // SAFETY: the mask covers only the elements that the caller vouches for.
        Self::masked(
            #[inline(always)]
            move || unsafe { self.simd.mask_store_ptr_f32s(Self::first(self.simd, len), to, self.raw) },
        )
    }

    /// Runs a masked load or store. The portable level spells it out lane by lane, so an x86-64, which seldom runs that level,
    /// keeps one copy.
    #[inline(always)]
    fn masked<R>(access: impl FnOnce() -> R) -> R {
        #[inline(never)]
        fn call<R>(access: impl FnOnce() -> R) -> R {
            access()
        }
        if const { cfg!(target_arch = "x86_64") && S::F32_LANES == 4 } { call(access) } else { access() }
    }

    /// The mask of the first `len` lanes. Rebuilding it selects the masked instruction over an indirect call.
    #[inline(always)]
    fn first(simd: S, len: usize) -> pulp::MemMask<S::m32s> {
        simd.mask_between_m32s(0, len as u32).mask().into()
    }

    /// Loads a whole vector if `len` allows, and otherwise as [`Self::load_first`] does.
    ///
    /// # Safety
    /// `len` or `LANES` elements, whichever is less, are readable at `from`.
    #[inline(always)]
    pub unsafe fn load_up_to(simd: S, from: *const f32, len: usize) -> Self {
        // SAFETY: the caller's promise.
        unsafe { if len >= Self::LANES { Self::load(simd, from) } else { Self::load_first(simd, from, len) } }
    }

    /// Stores every lane if `len` allows, and otherwise the first `len`.
    ///
    /// # Safety
    /// `len` or `LANES` elements, whichever is less, are writable at `to`.
    #[inline(always)]
    pub unsafe fn store_up_to(self, to: *mut f32, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { if len >= Self::LANES { self.store(to) } else { self.store_first(to, len) } }
    }

    /// `self * factor + addend`, fused where the instruction set can.
    #[inline(always)]
    pub fn mul_add(self, factor: Self, addend: Self) -> Self {
        if token::<pulp::Scalar128b>(self.simd).is_some() {
            // Its fused operation would be a library call for each lane.
            return self * factor + addend;
        }
        Self { raw: self.simd.mul_add_e_f32s(self.raw, factor.raw, addend.raw), ..self }
    }

    /// The lanes of `self` and `other` in turn: those of their first halves, then those of their second halves.
    #[inline(always)]
    pub fn interleave(self, other: Self) -> [Self; 2] {
        #[cfg(target_arch = "x86_64")]
        {
            use bytemuck::cast;
            if let Some(pulp::x86::V4 { avx512f, .. }) = token(self.simd) {
                let (a, b) = (cast(self.raw), cast(other.raw));
                let first = cast([0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23]);
                let second = cast([8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31]);
                return [
                    Self { raw: cast(avx512f._mm512_permutex2var_ps(a, first, b)), ..self },
                    Self { raw: cast(avx512f._mm512_permutex2var_ps(a, second, b)), ..self },
                ];
            }
            if let Some(pulp::x86::V3 { avx, .. }) = token(self.simd) {
                let (a, b) = (cast(self.raw), cast(other.raw));
                let (low, high) = (avx._mm256_unpacklo_ps(a, b), avx._mm256_unpackhi_ps(a, b));
                return [
                    Self { raw: cast(avx._mm256_permute2f128_ps::<0x20>(low, high)), ..self },
                    Self { raw: cast(avx._mm256_permute2f128_ps::<0x31>(low, high)), ..self },
                ];
            }
        }
        let sources = [self.raw, other.raw];
        let mut mixed = sources;
        let from: &[f32] = bytemuck::cast_slice(&sources);
        for (index, lane) in bytemuck::cast_slice_mut(&mut mixed).iter_mut().enumerate() {
            *lane = from[index % 2 * Self::LANES + index / 2];
        }
        [Self { raw: mixed[0], ..self }, Self { raw: mixed[1], ..self }]
    }

    /// Zero in the negative lanes; NaN stays NaN.
    #[inline(always)]
    pub fn relu(self) -> Self {
        self.at_least(self.constant(0.0))
    }

    /// The sum of the lanes.
    #[inline(always)]
    pub fn sum(self) -> f32 {
        self.simd.reduce_sum_f32s(self.raw)
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $lanewise:ident),*) => {$(
        impl<S: Simd> $trait for Vector<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self { raw: self.simd.$lanewise(self.raw, other.raw), ..self }
            }
        }
    )*};
}

operators!(Add add add_f32s, Sub sub sub_f32s, Mul mul mul_f32s, Div div div_f32s);

impl<S: Simd> Neg for Vector<S> {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        Self { raw: self.simd.neg_f32s(self.raw), ..self }
    }
}
