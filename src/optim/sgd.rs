//! Gradient descent, with and without momentum.

use super::{Core, NOT_NEGATIVE, Update, check_range, optimizer};
use crate::error::{Result, ensure};
use crate::{ParameterTuple, Tensor, ops};

/// Stochastic gradient descent: `p -= lr * g`, where `g` includes the weight decay.
///
/// With momentum, `m = momentum * m + (1 - dampening) * g` takes the place of `g`, and a parameter's first step sets `m = g`.
#[derive(Debug)]
#[must_use]
pub struct SGD {
    core: Core,
    momentum: f64,
    dampening: f64,
    nesterov: bool,
}

optimizer!(SGD: momentum, dampening, nesterov);

impl SGD {
    /// Without momentum.
    #[track_caller]
    pub fn new(parameters: impl Into<ParameterTuple>, learning_rate: impl Into<f64>) -> Self {
        Self {
            core: Core::new(parameters.into(), learning_rate.into(), &[]),
            momentum: 0.0,
            dampening: 0.0,
            nesterov: false,
        }
    }

    /// The weight of the past steps.
    pub fn momentum(mut self, momentum: f64) -> Self {
        if self.core.moments.is_empty() && momentum != 0.0 {
            self.core.moments.push(self.core.new_moments("accum", 0.0));
        }
        Self { momentum, ..self }
    }

    /// How much less each new gradient counts.
    pub fn dampening(mut self, dampening: f64) -> Self {
        self.core.count_steps();
        Self { dampening, ..self }
    }

    /// Steps along `g + momentum * m`. It needs momentum and no dampening.
    pub fn nesterov(self, nesterov: bool) -> Self {
        Self { nesterov, ..self }
    }

    fn rule(&self, learning_rate: Tensor) -> Result<impl Fn(&mut Update) -> Tensor> {
        check_range("momentum", self.momentum, NOT_NEGATIVE)?;
        check_range("dampening", self.dampening, NOT_NEGATIVE)?;
        let possible = !self.nesterov || self.momentum > 0.0 && self.dampening == 0.0;
        ensure!(possible, Value, "Nesterov's rule needs a momentum above 0 and no dampening");
        let share = (self.dampening != 0.0).then(|| ops::where_(&self.core.steps().eq(1), 1.0, 1.0 - self.dampening));
        Ok(move |update: &mut Update| {
            let direction = if self.momentum == 0.0 {
                update.decayed(&update.gradient)
            } else {
                let share = share.as_ref().map(|share| update.element(share));
                heavy_ball(update, self.momentum, share.as_ref(), self.nesterov)
            };
            direction * &learning_rate
        })
    }
}

/// The direction of a step with momentum, to which the new gradient adds this share of itself, or all.
fn heavy_ball(update: &mut Update, momentum: f64, share: Option<&Tensor>, nesterov: bool) -> Tensor {
    let gradient = update.decayed(&update.gradient);
    let moment =
        update.advance(0, |moment| moment * momentum + share.map_or(gradient.clone(), |share| &gradient * share));
    if nesterov { gradient + moment * momentum } else { moment }
}

/// Descent with momentum: `m = momentum * m + g`, then `p -= lr * m`, where `g` includes the weight decay.
#[derive(Debug)]
#[must_use]
pub struct Momentum {
    core: Core,
    momentum: f64,
    nesterov: bool,
}

optimizer!(Momentum: momentum, nesterov);

impl Momentum {
    /// `momentum` is the weight of the past steps, commonly 0.9.
    #[track_caller]
    pub fn new(parameters: impl Into<ParameterTuple>, learning_rate: impl Into<f64>, momentum: f64) -> Self {
        Self {
            core: Core::new(parameters.into(), learning_rate.into(), &[("moments", 0.0)]),
            momentum,
            nesterov: false,
        }
    }

    /// Steps along `g + momentum * m`.
    pub fn nesterov(self, nesterov: bool) -> Self {
        Self { nesterov, ..self }
    }

    fn rule(&self, learning_rate: Tensor) -> Result<impl Fn(&mut Update) -> Tensor> {
        check_range("momentum", self.momentum, NOT_NEGATIVE)?;
        Ok(move |update: &mut Update| heavy_ball(update, self.momentum, None, self.nesterov) * &learning_rate)
    }
}
