//! A learning rate that falls when a figure stops improving.

use super::{NOT_NEGATIVE, Optimizer, check_range};
use crate::cell::state::atomically;
use crate::error::Result;
use crate::tensor::operation_with;
use crate::{Cell, CellSettings, DType, Parameter, Tensor};

/// Lowers an optimizer's learning rate when a loss has stopped falling, by PyTorch's rule. It is a [`Cell`], so a checkpoint can
/// hold what it has seen.
///
/// ```
/// # use sporecast::prelude::*;
/// let opt = optim::Adam::new(nn::Dense::new(2, 2).trainable_params(), 1.0);
/// let plateau = optim::ReduceOnPlateau::new(0.5, 1);
/// for validation_loss in [3.0, 2.0, 2.0, 2.1] {
///     plateau.step(&opt, validation_loss)?; // after each epoch, or from a `train::Callback`
/// }
/// assert_eq!(opt.learning_rate().value().item::<f32>()?, 0.5);
/// # Ok::<(), sporecast::Error>(())
/// ```
#[doc(alias = "ReduceLROnPlateau")]
#[derive(Cell, Debug)]
#[must_use]
pub struct ReduceOnPlateau {
    factor: f64,
    patience: usize,
    threshold: f64,
    min_lr: f64,
    best_loss: Parameter,
    bad_epochs: Parameter,
    settings: CellSettings,
}

impl ReduceOnPlateau {
    /// Multiplies the rate by `factor` after more than `patience` losses in a row that are no better than the best.
    pub fn new(factor: f64, patience: usize) -> Self {
        let [best_loss, bad_epochs] = [Tensor::scalar(f32::INFINITY), Tensor::scalar(0i64)].map(Parameter::frozen);
        Self { factor, patience, threshold: 1e-4, min_lr: 0.0, best_loss, bad_epochs, settings: CellSettings::new() }
    }

    /// The share of the best loss's size by which another must be lower: `1e-4` by default.
    pub fn threshold(self, threshold: f64) -> Self {
        Self { threshold, ..self }
    }

    /// The rate that it does not go below.
    pub fn min_lr(self, min_lr: f64) -> Self {
        Self { min_lr, ..self }
    }

    /// Takes in one more loss. Negate a figure that should rise, such as an accuracy.
    ///
    /// # Errors
    /// If the factor is not from 0 to below 1, or another setting is negative.
    #[track_caller]
    pub fn step(&self, optimizer: &(impl Optimizer + ?Sized), loss: f64) -> Result<()> {
        let read = |parameter: &Parameter| parameter.value().cast(DType::F32).item::<f32>().map(f64::from);
        let write = |parameter: &Parameter, value: f64| parameter.assign(&parameter.value().full_like(value));
        let step = || {
            let (best, rate) = (read(&self.best_loss)?, read(optimizer.learning_rate())?);
            if f64::from(loss as f32) < best * (1.0 - self.threshold * best.signum()) {
                return write(&self.best_loss, loss).and(write(&self.bad_epochs, 0.0));
            }
            let waited = read(&self.bad_epochs)?;
            if waited < self.patience as f64 {
                return write(&self.bad_epochs, waited + 1.0);
            }
            optimizer
                .set_learning_rate((rate * self.factor).max(self.min_lr).min(rate))
                .and(write(&self.bad_epochs, 0.0))
        };
        operation_with("ReduceOnPlateau::step", &[], || {
            check_range("factor", self.factor, 0.0..1.0)?;
            check_range("threshold", self.threshold, 0.0..1.0)?;
            check_range("least learning rate", self.min_lr, NOT_NEGATIVE)?;
            atomically(step)
        })
    }
}
