//! Rotary positions.

use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ops::expand;
use crate::ops::heavy::{self, Rotate};
use crate::tensor::{Tensor, operation};
use crate::{Argument, Dim};
use std::f64::consts::TAU;

/// Turns pairs of features by angles that grow with the position, so that the product of a query and a key depends on
/// their distance. Pair `i` of `n` turns by `position * base^(-i / n)`, unless that is [scaled](Self::scaling).
#[doc(alias = "RoPE")]
#[derive(Argument, Clone, Copy, Debug)]
#[must_use]
pub struct Rotary {
    base: f64,
    interleaved: bool,
    scaling: Option<RotaryScaling>,
}

/// How [`Rotary`] slows its pairs down, for sequences `factor` times as long as a model was first trained on. These are the
/// `rope_scaling` types of Hugging Face's configurations, where `original_length` is `original_max_position_embeddings`.
#[derive(Argument, Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum RotaryScaling {
    /// Every pair is `factor` times slower.
    Linear { factor: f64 },
    /// A pair that makes fewer than `low_freq_factor` turns in the original length is slowed, one that makes more than
    /// `high_freq_factor` is not, and those between are blended by their turns.
    Llama3 { factor: f64, original_length: usize, low_freq_factor: f64, high_freq_factor: f64 },
    /// As `Llama3` with `beta_slow` and `beta_fast` turns, blended by the pairs' numbers. The result is multiplied by `attention_factor`.
    Yarn { factor: f64, original_length: usize, beta_slow: f64, beta_fast: f64, attention_factor: f64 },
}

impl RotaryScaling {
    /// YaRN with its paper's settings: 1 and 32 turns, and `0.1 * ln(factor) + 1`.
    pub fn yarn(factor: f64, original_length: usize) -> Self {
        Self::Yarn {
            factor,
            original_length,
            beta_slow: 1.0,
            beta_fast: 32.0,
            attention_factor: 0.1 * factor.max(1.0).ln() + 1.0,
        }
    }

    /// The frequencies of `pairs` pairs, scaled.
    fn apply(self, frequencies: Tensor, base: f64, pairs: Dim) -> Result<Tensor> {
        let (factor, length, [slow, fast]) = match self {
            Self::Linear { factor } => (factor, 1, [1.0, 2.0]),
            Self::Llama3 { factor, original_length, low_freq_factor, high_freq_factor } => {
                (factor, original_length, [low_freq_factor, high_freq_factor])
            }
            Self::Yarn { factor, original_length, beta_slow, beta_fast, .. } => {
                (factor, original_length, [beta_slow, beta_fast])
            }
        };
        let is_sound =
            factor > 0.0 && factor.is_finite() && length > 0 && 0.0 < slow && slow <= fast && fast.is_finite();
        ensure!(
            is_sound,
            Value,
            "{self:?} needs a factor and a length above 0, and turns that are above 0 and in order"
        );
        let slowed = match self {
            Self::Linear { .. } => return Ok(frequencies / factor),
            Self::Llama3 { .. } => (fast - &frequencies * (length as f64 / TAU)) / (fast - slow).max(1e-9),
            Self::Yarn { .. } => {
                let count = pairs.try_get()? as f64;
                let pair = |turns: f64| count * (length as f64 / (turns * TAU)).ln() / base.ln();
                let (first, last) = (pair(fast).floor().max(0.0), pair(slow).ceil().min(2.0 * count - 1.0));
                (frequencies.counting(pairs).cast(frequencies.dtype()) - first)
                    / if first == last { 1e-3 } else { last - first }
            }
        };
        let slowed = slowed.clamp(0, 1);
        Ok(&frequencies / factor * &slowed + frequencies * (1 - slowed))
    }
}

impl Default for Rotary {
    fn default() -> Self {
        Self::new()
    }
}

impl Rotary {
    /// With a base of 10,000, pairing each feature of the first half with its fellow in the second, as Llama does.
    pub fn new() -> Self {
        Self { base: 1e4, interleaved: false, scaling: None }
    }

    /// The base of the angles.
    pub fn base(self, base: f64) -> Self {
        Self { base, ..self }
    }

    /// Pairs neighbouring features, as GPT-J does, and Llama in a GGUF file.
    pub fn interleaved(self, interleaved: bool) -> Self {
        Self { interleaved, ..self }
    }

    /// Scales the frequencies.
    pub fn scaling(self, scaling: impl Into<Option<RotaryScaling>>) -> Self {
        Self { scaling: scaling.into(), ..self }
    }

    /// Turns `[.., positions, features]`, whose first position is `offset`.
    #[track_caller]
    pub fn apply(&self, x: &Tensor, offset: impl Into<Dim>) -> Tensor {
        operation("Rotary", &[x], || self.turn(x, || x.counting(x.dim(-2)) + offset.into(), None))
    }

    /// As [`apply`](Self::apply), with a vector that has each position. With an axis for each of those of `x` but the last, the positions
    /// broadcast instead: `[batch, 1, positions]` gives each sequence of `[batch, heads, positions, features]` its own.
    #[track_caller]
    pub fn apply_at(&self, x: &Tensor, positions: &Tensor) -> Tensor {
        operation("Rotary", &[x, positions], || self.turn(x, || positions.clone(), None))
    }

    /// Each frequency is also divided by its element of `divisors`, if there are any.
    pub(super) fn turn(
        &self,
        x: &Tensor,
        positions: impl FnOnce() -> Tensor,
        divisors: Option<&Tensor>,
    ) -> Result<Tensor> {
        ensure!(self.base > 0.0, Value, "the base must be above 0, not {}", self.base);
        let (shape, pairs) = (x.shape(), x.dim(-1) / 2);
        let fits = shape.len() >= 2 && pairs * 2 == x.dim(-1);
        ensure!(
            fits,
            Shape,
            "the input must be [.., positions, features] with an even number of features, not {shape}"
        );
        let (positions, len) = (positions().into_checked()?, x.dim(-2));
        ensure!(
            positions.rank() > 1 && positions.rank() + 1 == shape.len() || positions.shape() == [len],
            Shape,
            "the positions must have the shape [{len}], or one axis fewer than the input, not {}",
            positions.shape()
        );
        let dtype = if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        let shares = x.counting(pairs).cast(dtype) / pairs;
        let mut frequencies = shares.uniform_like(self.base).pow(-&shares);
        if let Some(scaling) = self.scaling {
            frequencies = scaling.apply(frequencies, self.base, pairs)?;
        }
        let angles = positions.cast(dtype).unsqueeze(-1)
            * divisors.into_iter().fold(frequencies, |tensor, by| tensor / by.cast(dtype));
        let [cos, sin] = [angles.cos(), angles.sin()].map(|factors| match self.scaling {
            Some(RotaryScaling::Yarn { attention_factor, .. }) => factors * attention_factor,
            _ => factors,
        });
        let whole = x.ty()?.resized(shape.len() - 1, pairs.size()?).shape;
        let operands = [&x.cast(dtype), &expand(&cos, &whole)?, &expand(&sin, &whole)?];
        Ok(heavy::apply(Rotate { interleaved: self.interleaved }, dtype, &operands)?.cast(heavy::float_type(x)))
    }
}
