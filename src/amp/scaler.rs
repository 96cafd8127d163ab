//! Dynamic loss scaling.

use crate::cell::GradientCall;
use crate::cell::state::Transaction;
use crate::error::{Result, ensure};
use crate::ops::where_;
use crate::optim::Optimizer;
use crate::tensor::{operation, operation_with};
use crate::{Cell, Gradients, Parameter, Tensor};

/// Keeps small `f16` gradients from becoming zero, by scaling the loss up. A step whose gradients overflow is skipped and
/// lowers the scale; a window of good steps raises it. All of that is part of a compiled step, and waits for nothing.
///
/// ```
/// # use sporecast::prelude::*;
/// let net = amp::auto_mixed_precision(nn::Dense::new(4, 2), amp::Policy::new(amp::Level::O2, DType::F16));
/// let (opt, scaler) = (optim::SGD::new(net.trainable_params(), 0.1), amp::LossScaler::new());
/// let (_loss, grads) = scaler.value_and_grad(&net, || net.call(&Tensor::ones([3, 4])).sum_all())?;
/// assert!(!scaler.step(&opt, &grads)?.item::<bool>()?, "2^24 is too much for this loss");
/// assert_eq!(scaler.scale().item::<f32>()?, 2f32.powi(23));
/// # Ok::<(), sporecast::Error>(())
/// ```
#[doc(alias = "GradScaler", alias = "DynamicLossScaler")]
#[derive(Cell, Clone, Debug)]
#[must_use]
pub struct LossScaler {
    scale: Parameter,
    good_steps: Parameter,
    factor: f64,
    window: usize,
}

impl Default for LossScaler {
    fn default() -> Self {
        Self::new()
    }
}

impl LossScaler {
    /// With a scale of 2^24, a factor of 2 and a window of 2000 steps.
    #[track_caller]
    pub fn new() -> Self {
        let (scale, good_steps) = (Tensor::scalar(2f32.powi(24)), Tensor::scalar(0i64));
        Self {
            scale: Parameter::state(scale, None),
            good_steps: Parameter::frozen(good_steps),
            factor: 2.0,
            window: 2000,
        }
    }

    /// The first scale.
    #[track_caller]
    pub fn initial_scale(self, scale: f64) -> Self {
        let scale = operation("initial_scale", &[], || {
            ensure!(
                (1.0..f32::MAX.into()).contains(&scale),
                Value,
                "the scale must be at least 1 and finite, not {scale}"
            );
            Ok(Tensor::scalar(scale as f32))
        });
        Self { scale: Parameter::state(scale, None), ..self }
    }

    /// What the scale is multiplied and divided by. With 1 it is fixed. It never falls below 1.
    pub fn factor(self, factor: f64) -> Self {
        Self { factor, ..self }
    }

    /// The good steps in a row after which the scale rises.
    pub fn window(self, window: usize) -> Self {
        Self { window, ..self }
    }

    /// The present scale.
    pub fn scale(&self) -> Tensor {
        self.scale.value()
    }

    /// As [`value_and_grad`](crate::value_and_grad), with the loss scaled for the backward pass. The loss and the gradients
    /// that it gives have their true size. If a gradient overflows, what `function` has assigned is undone, so running
    /// statistics stay as they were.
    ///
    /// # Errors
    /// As for that.
    #[track_caller]
    pub fn value_and_grad<L: Into<Tensor>>(
        &self,
        cell: &(impl Cell + ?Sized),
        function: impl FnOnce() -> L,
    ) -> Result<(Tensor, Gradients)> {
        let mut call = GradientCall::start("value_and_grad", &cell, &[])?;
        call.skips_overflow = true;
        let loss = function().into();
        let (_, gradients, _) = call.finish(self.scaled(&loss))?;
        let gradients = self.unscaled(&gradients, &loss);
        Ok((loss, gradients))
    }

    pub(crate) fn scaled(&self, loss: &Tensor) -> Tensor {
        operation("loss scaling", &[loss], || Ok(loss.widened() * self.scale().to(loss.device())))
    }

    #[track_caller]
    pub(crate) fn unscaled(&self, gradients: &Gradients, loss: &Tensor) -> Gradients {
        gradients.scale(operation("loss scaling", &[], || Ok(self.scale().to(loss.device()).recip())))
    }

    /// Takes the optimizer's step if every gradient is finite, adjusts the scale, and gives whether it took the step.
    ///
    /// # Errors
    /// As for [`Optimizer::step`], or if the factor is below 1 or the window is 0.
    #[track_caller]
    pub fn step(&self, optimizer: &(impl Optimizer + ?Sized), gradients: &Gradients) -> Result<Tensor> {
        operation_with("LossScaler::step", &[], || {
            let Self { scale, good_steps, factor, window } = self;
            ensure!(
                *factor >= 1.0 && *window > 0,
                Value,
                "the factor must be at least 1 and the window at least one step"
            );
            let (transaction, is_good) = (Transaction::open(), gradients.all_finite());
            optimizer.step_if(&is_good, gradients)?;
            let (count, higher, here) =
                (good_steps.value() + 1, scale.value() * factor, is_good.to(scale.value().device()));
            let rises = count.ge(window);
            let after_good = where_(&(&rises & higher.is_finite()), higher, scale);
            scale.assign(&where_(&here, after_good, (scale.value() / factor).maximum(1)))?;
            good_steps.assign(&where_(&(here & !rises), count, 0))?;
            transaction.commit().map(|()| is_good)
        })
    }
}
