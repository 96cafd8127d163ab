//! Learning rates that change from step to step.

use super::{NOT_NEGATIVE, check_range};
use crate::error::ensure;
use crate::tensor::operation;
use crate::{Argument, DType, Tensor, ops};

/// A factor for an optimizer's learning rate, as a function of the steps that it has taken. A compiled step computes it
/// itself, and a checkpoint of the optimizer holds all that it depends on.
///
/// ```
/// # use sporecast::prelude::*;
/// let schedule = optim::Schedule::cosine(900, 0.0).warmup(100);
/// assert_eq!(schedule.factor(&Tensor::from_vec(vec![49, 100, 1000], [3])).to_vec::<f32>()?, [0.5, 1.0, 0.0]);
/// let opt = optim::Adam::new(nn::Dense::new(2, 2).trainable_params(), 1e-3).schedule(schedule);
/// # Ok::<(), sporecast::Error>(())
/// ```
#[derive(Argument, Clone, Debug)]
#[must_use]
pub struct Schedule {
    curve: Curve,
    warmup: usize,
}

#[derive(Argument, Clone, Debug)]
enum Curve {
    Cosine { steps: usize, last: f64 },
    Polynomial { steps: usize, last: f64, power: f64 },
    Exponential { steps: usize, rate: f64, in_stairs: bool },
    Milestones { steps: Vec<usize>, rate: f64 },
    InverseSqrt,
    OneCycle { steps: usize, rising: f64 },
    Custom(fn(&Tensor) -> Tensor),
}

impl Schedule {
    const fn of(curve: Curve) -> Self {
        Self { curve, warmup: 0 }
    }

    /// Always 1, to have only a [`warmup`](Self::warmup).
    pub fn constant() -> Self {
        Self::custom(Tensor::ones_like)
    }

    /// From 1 to `last` along half a cosine over so many steps, and then `last`.
    pub const fn cosine(steps: usize, last: f64) -> Self {
        Self::of(Curve::Cosine { steps, last })
    }

    /// The same along a line.
    pub const fn linear(steps: usize, last: f64) -> Self {
        Self::polynomial(steps, last, 1.0)
    }

    /// The same along a power of the share of the steps that is left.
    pub const fn polynomial(steps: usize, last: f64, power: f64) -> Self {
        Self::of(Curve::Polynomial { steps, last, power })
    }

    /// Falls smoothly, by a factor of `rate` over so many steps.
    pub const fn exponential(steps: usize, rate: f64) -> Self {
        Self::of(Curve::Exponential { steps, rate, in_stairs: false })
    }

    /// Falls by a factor of `rate` after every so many steps.
    pub const fn step(steps: usize, rate: f64) -> Self {
        Self::of(Curve::Exponential { steps, rate, in_stairs: true })
    }

    /// Falls by a factor of `rate` after each of these numbers of steps.
    pub fn milestones(steps: &[usize], rate: f64) -> Self {
        Self::of(Curve::Milestones { steps: steps.into(), rate })
    }

    /// Falls with the root of the number of the step, from 1 at the end of the warm-up.
    pub const fn inverse_sqrt() -> Self {
        Self::of(Curve::InverseSqrt)
    }

    /// From 1/25 up to 1 over the share `rising` of the steps, and then down to 1/250,000, each along half a cosine. With 0.3
    /// it is the rate of PyTorch's `OneCycleLR`. The momentum stays as it is.
    pub const fn one_cycle(steps: usize, rising: f64) -> Self {
        Self::of(Curve::OneCycle { steps, rising })
    }

    /// What a function makes of the number of steps taken, as an `f32`.
    pub const fn custom(factor: fn(&Tensor) -> Tensor) -> Self {
        Self::of(Curve::Custom(factor))
    }

    /// Rises along a line to 1 over so many steps first. The rest counts its steps from there.
    pub fn warmup(self, steps: usize) -> Self {
        Self { warmup: steps, ..self }
    }

    /// The `f32` factor after each of these numbers of steps.
    #[track_caller]
    pub fn factor(&self, steps_taken: &Tensor) -> Tensor {
        operation("schedule", &[steps_taken], || {
            let since = (steps_taken - self.warmup).relu();
            let time = since.cast(DType::F32);
            if let Curve::Cosine { steps, last: factor }
            | Curve::Polynomial { steps, last: factor, .. }
            | Curve::Exponential { steps, rate: factor, .. } = self.curve
            {
                ensure!(steps > 0, Value, "a schedule needs at least one step");
                check_range("factor of a schedule", factor, NOT_NEGATIVE)?;
            }
            let left = |steps: usize| (1f32 - &time / steps).relu();
            let factor = match self.curve {
                Curve::Cosine { steps, last } => {
                    (left(steps) * std::f64::consts::FRAC_PI_2).sin().square() * (1.0 - last) + last
                }
                Curve::Polynomial { steps, last, power } => {
                    check_range("power of a schedule", power, NOT_NEGATIVE)?;
                    left(steps).pow(power) * (1.0 - last) + last
                }
                Curve::Exponential { steps, rate, in_stairs } => {
                    time.uniform_like(rate).pow(if in_stairs { since.floor_divide(steps) } else { &time / steps })
                }
                Curve::Milestones { ref steps, rate } => {
                    check_range("factor of a schedule", rate, NOT_NEGATIVE)?;
                    steps.iter().fold(time.uniform_like(1.0), |factor, step| {
                        ops::where_(&since.ge(step), &factor * rate, &factor)
                    })
                }
                Curve::OneCycle { steps, rising } => {
                    ensure!(steps > 0, Value, "a schedule needs at least one step");
                    check_range("rising share of a schedule", rising, 0.0..1.0)?;
                    let (peak, end) = (rising * steps as f64 - 1.0, steps as f64 - 1.0);
                    let towards_one = |way: Tensor, from: f64| {
                        (way.clamp(0, 1) * std::f64::consts::FRAC_PI_2).sin().square() * (1.0 - from) + from
                    };
                    let falling = towards_one((end - &time) / (end - peak), 4e-6);
                    ops::where_(&time.lt(peak), towards_one(&time / peak, 0.04), falling)
                }
                Curve::InverseSqrt => ((steps_taken + 1).cast(DType::F32) / self.warmup.max(1)).rsqrt(),
                Curve::Custom(factor) => factor(&time).cast(DType::F32),
            };
            let rising = || ops::where_(&steps_taken.lt(self.warmup), (steps_taken + 1) / self.warmup, &factor);
            Ok(if self.warmup == 0 { factor.clone() } else { rising() })
        })
    }
}
