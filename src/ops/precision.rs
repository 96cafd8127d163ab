//! The thread's precision scope, and how operations follow it.

use super::Side;
use crate::backend::allows_tf32;
use crate::dtype::DType;
use crate::error::{Operation, Result};
use crate::tensor::{Tensor, watch};
use crate::thread::{Name, Part};
use std::borrow::Cow;
use std::cell::Cell;

pub(crate) const SCOPE: Part<Cell<Option<Policy>>> = Part::new(Name::Precision);
/// Set while each row of a product with a weight must get the bits that it would get alone. It holds that product, so that only
/// programs which set it link the kernels.
pub(super) const BATCH_INVARIANT: Part<Cell<Option<Linear>>> = Part::new(Name::BatchInvariance);

type Linear = fn(&Tensor, &Tensor, DType) -> Result<Tensor>;

/// What a cache key has of both, and of the leave to use TF32.
#[inline]
pub(crate) fn scope_word() -> u64 {
    let flags = u64::from(BATCH_INVARIANT.get().is_some()) << 61 | u64::from(allows_tf32()) << 60;
    SCOPE.get().map_or(0, |policy| policy.word() | 1 << 62) | flags
}

/// A kind of operations, to which a [`Policy`] gives one precision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operations {
    /// Matrix products, and so `einsum` and the dense and recurrent layers.
    MatMul,
    /// Convolutions, the transposed ones too.
    Convolution,
    /// Attention.
    Attention,
    /// The operators, and the functions of one element that no other kind has.
    Arithmetic,
    /// `exp` and `expm1`.
    Exp,
    /// `log` and `log1p`.
    Log,
    /// `pow`.
    Pow,
    /// `softmax` and `log_softmax`.
    Softmax,
    /// Batch, layer, group, instance and RMS norms.
    Norm,
    /// Reductions, and `cumsum`.
    Sum,
    /// Loss functions.
    Loss,
}

/// MindSpore's levels of mixed precision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Level {
    /// Nothing is cast.
    O0,
    /// Products, convolutions and attention are low, and all else is `f32`.
    O1,
    /// All is low but norms and losses.
    O2,
    /// All is low.
    O3,
    /// Products, convolutions and attention are low, arithmetic keeps the types that it is given, and all else is `f32`.
    Auto,
}

/// Which operations cast their operands to a half-precision type, which to `f32`, and which leave them. Integers and
/// `f64` are always left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Policy {
    pub(crate) dtype: DType,
    pub(crate) level: Level,
    low: Kinds,
    full: Kinds,
}

bitflags::bitflags! {
    /// A set of [`Operations`].
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    struct Kinds: u16 {
        const PRODUCTS = 1 << Operations::MatMul as u16 | 1 << Operations::Convolution as u16 | 1 << Operations::Attention as u16;
        const EXACT = 1 << Operations::Norm as u16 | 1 << Operations::Loss as u16;
        const _ = !0;
    }
}

impl Kinds {
    const fn of(operations: Operations) -> Self {
        Self::from_bits_retain(1 << operations as u16)
    }
}

impl Policy {
    /// That of a level. `dtype` is [`DType::F16`] or [`DType::BF16`]; with another, operations give an error.
    pub const fn new(level: Level, dtype: DType) -> Self {
        let (low, full) = match level {
            Level::O0 => (Kinds::empty(), Kinds::empty()),
            Level::O1 => (Kinds::PRODUCTS, Kinds::PRODUCTS.complement()),
            Level::O2 => (Kinds::EXACT.complement(), Kinds::EXACT),
            Level::O3 => (Kinds::all(), Kinds::empty()),
            Level::Auto => (Kinds::PRODUCTS, Kinds::PRODUCTS.union(Kinds::of(Operations::Arithmetic)).complement()),
        };
        Self { dtype, level, low, full }
    }

    /// Runs these in half precision.
    pub const fn low(self, operations: Operations) -> Self {
        Self { low: self.low.union(Kinds::of(operations)), full: self.full.difference(Kinds::of(operations)), ..self }
    }

    /// Runs these in `f32`.
    pub const fn full(self, operations: Operations) -> Self {
        Self { low: self.low.difference(Kinds::of(operations)), full: self.full.union(Kinds::of(operations)), ..self }
    }

    /// Runs these in the types that they are given.
    pub const fn unchanged(self, operations: Operations) -> Self {
        Self {
            low: self.low.difference(Kinds::of(operations)),
            full: self.full.difference(Kinds::of(operations)),
            ..self
        }
    }

    /// Tells it from every other.
    pub(crate) fn word(self) -> u64 {
        (self.dtype as u64) << 32 | u64::from(self.low.bits()) << 16 | u64::from(self.full.bits())
    }

    /// Products follow the scope wherever the forward pass has them. Other operations do so only if the user calls them:
    /// what the library makes of them, such as an optimizer's step, stays as it is written.
    #[cold]
    #[track_caller]
    fn cast(self, x: &Tensor, operations: Operations) -> Option<Tensor> {
        let kind = Kinds::of(operations);
        let applies = Kinds::PRODUCTS.contains(kind) || Operation::current_line().is_none();
        if !applies || watch::IS_BACKWARD.get() || !(x.dtype().is_half() || x.dtype() == DType::F32) {
            return None;
        }
        if !self.dtype.is_half() {
            let error = crate::error::error!(DType, "mixed precision needs f16 or bf16, not {}", self.dtype);
            return Some(Tensor::failed(error.during("autocast")));
        }
        (self.low | self.full)
            .contains(kind)
            .then(|| x.cast(if self.low.contains(kind) { self.dtype } else { DType::F32 }))
    }
}

impl Tensor {
    /// In the type that the scope gives the operands of these operations. Call it before the operation starts.
    #[inline]
    #[track_caller]
    pub(crate) fn autocast(&self, operations: Operations) -> Cow<'_, Tensor> {
        let Some(policy) = SCOPE.get() else { return Cow::Borrowed(self) };
        policy.cast(self, operations).map_or(Cow::Borrowed(self), Cow::Owned)
    }
}

impl Side<'_> {
    #[inline]
    #[track_caller]
    pub(super) fn autocast(&mut self, operations: Operations) {
        if let (Some(policy), Self::Tensor(x)) = (SCOPE.get(), self)
            && let Some(cast) = policy.cast(x, operations)
        {
            *x = Cow::Owned(cast);
        }
    }
}
