//! Rotary positions.

use crate::error::{Result, ensure};
use crate::ops::{concat, stack};
use crate::tensor::{Tensor, operation};
use crate::{Argument, Dim};

/// Turns pairs of features by angles that grow with the position, so that the product of a query and a key depends on
/// their distance. Pair `i` of `n` turns by `position * base^(-i / n)`.
#[doc(alias = "RoPE")]
#[derive(Argument, Clone, Copy, Debug)]
#[must_use]
pub struct Rotary {
    base: f64,
    interleaved: bool,
}

impl Default for Rotary {
    fn default() -> Self {
        Self::new()
    }
}

impl Rotary {
    /// With a base of 10,000, pairing each feature of the first half with its fellow in the second, as Llama does.
    pub fn new() -> Self {
        Self { base: 1e4, interleaved: false }
    }

    /// The base of the angles.
    pub fn base(self, base: f64) -> Self {
        Self { base, ..self }
    }

    /// Pairs neighbouring features, as GPT-J does.
    pub fn interleaved(self, interleaved: bool) -> Self {
        Self { interleaved, ..self }
    }

    /// Turns `[.., positions, features]`, whose first position is `offset`.
    #[track_caller]
    pub fn apply(&self, x: &Tensor, offset: impl Into<Dim>) -> Tensor {
        operation("Rotary", &[x], || self.turn(x, || x.counting(x.dim(-2)) + offset.into()))
    }

    /// As [`apply`](Self::apply), with a vector that has each position.
    #[track_caller]
    pub fn apply_at(&self, x: &Tensor, positions: &Tensor) -> Tensor {
        operation("Rotary", &[x, positions], || self.turn(x, || positions.clone()))
    }

    fn turn(&self, x: &Tensor, positions: impl FnOnce() -> Tensor) -> Result<Tensor> {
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
            positions.shape() == [len],
            Shape,
            "the positions must have the shape [{len}], not {}",
            positions.shape()
        );
        x.in_full_precision(|x| {
            let shares = x.counting(pairs).cast(x.dtype()) / pairs;
            let speeds = shares.uniform_like(self.base).pow(-&shares);
            let angles = positions.cast(x.dtype()).unsqueeze(1) * speeds;
            let (cos, sin) = (angles.cos(), angles.sin());
            let [a, b] = [0, 1].map(|side| match self.interleaved {
                true => x.reshape([&shape[..shape.len() - 1], &[pairs, 2.into()]].concat()).select(-1, side),
                false => x.narrow(-1, pairs * side, pairs),
            });
            let turned = [&a * &cos - &b * &sin, b * cos + a * sin];
            Ok(if self.interleaved { stack(&turned, -1) } else { concat(&turned, -1) }.reshape(&shape))
        })
    }
}
