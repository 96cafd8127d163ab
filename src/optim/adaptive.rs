//! Optimizers that divide each gradient by the size of its past ones. Weight decay is added to the gradient.

use super::{Core, NOT_NEGATIVE, Update, check_range, optimizer};
use crate::error::Result;
use crate::{ParameterTuple, Tensor};

/// `s = decay * s + (1 - decay) * g^2`, from 1; then `m = momentum * m + lr * g / sqrt(s + epsilon)` and `p -= m`.
#[derive(Debug)]
#[must_use]
pub struct RMSProp {
    core: Core,
    decay: f64,
    momentum: f64,
    epsilon: f64,
    centered: bool,
}

optimizer!(RMSProp: decay, momentum, epsilon, centered);

impl RMSProp {
    /// With a decay of 0.9, an epsilon of 1e-10 and no momentum.
    #[track_caller]
    pub fn new(parameters: impl Into<ParameterTuple>, learning_rate: impl Into<f64>) -> Self {
        let core = Core::new(parameters.into(), learning_rate.into(), &[("mean_square", 1.0), ("moment", 0.0)]);
        Self { core, decay: 0.9, momentum: 0.0, epsilon: 1e-10, centered: false }
    }

    /// The weight of the past in `s`.
    pub fn decay(self, decay: f64) -> Self {
        Self { decay, ..self }
    }

    /// The weight of the past steps.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// What is added to `s`.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Takes from `s` the square of the gradients' running mean.
    pub fn centered(mut self, centered: bool) -> Self {
        self.core.moments.truncate(2);
        let mean = centered.then(|| self.core.new_moments("mean_grad", 0.0));
        self.core.moments.extend(mean);
        Self { centered, ..self }
    }

    fn rule(&self, learning_rate: Tensor) -> Result<impl Fn(&mut Update) -> Tensor> {
        check_range("decay", self.decay, 0.0..1.0)?;
        check_range("momentum", self.momentum, NOT_NEGATIVE)?;
        check_range("epsilon", self.epsilon, NOT_NEGATIVE)?;
        Ok(move |update: &mut Update| {
            let gradient = update.decayed(&update.gradient);
            let mut power = update.advance(0, |power| power * self.decay + &gradient * (1.0 - self.decay) * &gradient);
            if self.centered {
                let mean = update.advance(2, |mean| mean * self.decay + &gradient * (1.0 - self.decay));
                // Rounding can leave a steady gradient a variance below 0.
                power = (power - mean.square()).relu();
            }
            update.advance(1, |past| past * self.momentum + gradient * (power + self.epsilon).rsqrt() * &learning_rate)
        })
    }
}

/// `s += g^2`, from 0.1; then `p -= lr * g / sqrt(s)`.
#[derive(Debug)]
#[must_use]
pub struct Adagrad {
    core: Core,
    accum: f64,
}

optimizer!(Adagrad: accum);

impl Adagrad {
    /// With no weight decay.
    #[track_caller]
    pub fn new(parameters: impl Into<ParameterTuple>, learning_rate: impl Into<f64>) -> Self {
        Self { core: Core::new(parameters.into(), learning_rate.into(), &[("accum", 0.1)]), accum: 0.1 }
    }

    /// What `s` starts at.
    pub fn accum(mut self, accum: f64) -> Self {
        self.core.moments = vec![self.core.new_moments("accum", accum)];
        Self { accum, ..self }
    }

    fn rule(&self, learning_rate: Tensor) -> Result<impl Fn(&mut Update) -> Tensor> {
        check_range("first sum", self.accum, NOT_NEGATIVE)?;
        Ok(move |update: &mut Update| {
            let gradient = update.decayed(&update.gradient);
            let total = update.advance(0, |total| total + gradient.square());
            crate::ops::where_(&total.eq(0), 0, gradient * total.rsqrt()) * &learning_rate
        })
    }
}
