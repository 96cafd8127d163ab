//! A moving average of weights.

use super::check_range;
use crate::cell::state::{atomically, with_values};
use crate::error::Result;
use crate::tensor::operation_with;
use crate::{Argument, Cell, Parameter, ParameterTuple, Tensor, Walk};

/// The exponential moving average of some parameters, in `f32` or wider. It is a [`Cell`], so a checkpoint can hold it.
///
/// ```
/// # use sporecast::prelude::*;
/// let (net, x) = (nn::Dense::new(4, 2), Tensor::ones([1, 4]));
/// let average = optim::MovingAverage::new(net.trainable_params(), 0.999);
/// average.update()?; // after each step of the optimizer, also inside `#[jit]`
/// let smoothed = average.apply(|| net.call(&x))?;
/// # Ok::<(), sporecast::Error>(())
/// ```
#[doc(alias = "EMA", alias = "AveragedModel")]
#[derive(Debug)]
#[must_use]
pub struct MovingAverage {
    parameters: Vec<Parameter>,
    averages: ParameterTuple,
    decay: f64,
}

impl MovingAverage {
    /// The averages start at the present values, and each update keeps the share `decay` of them. Parameters of integers or of
    /// quantised blocks are left out.
    pub fn new(parameters: impl Into<ParameterTuple>, decay: f64) -> Self {
        let all = parameters.into();
        let is_float = |value: Tensor| value.dtype().is_float() && !value.is_quantized();
        let floats = || all.names().iter().zip(&all).filter(|(_, parameter)| is_float(parameter.value()));
        let average = |(name, parameter): (&String, &Parameter)| {
            (format!("average.{name}"), Parameter::state(parameter.value().widened(), parameter.layout()))
        };
        let averages = ParameterTuple::unchecked(floats().map(average));
        Self { parameters: floats().map(|(_, parameter)| parameter.clone()).collect(), averages, decay }
    }

    /// Moves the averages towards the parameters.
    ///
    /// # Errors
    /// If the decay is not from 0 to below 1, or a parameter carries an error. Then nothing changes.
    #[track_caller]
    pub fn update(&self) -> Result<()> {
        let step = |(average, parameter): (&Parameter, &Parameter)| {
            let old = average.value();
            average.assign(&old.lerp(parameter.value().cast(old.dtype()), 1.0 - self.decay))
        };
        operation_with("MovingAverage::update", &[], || {
            check_range("decay", self.decay, 0.0..1.0)?;
            atomically(|| self.averages.iter().zip(&self.parameters).try_for_each(step))
        })
    }

    fn values(&self) -> impl Iterator<Item = (&Parameter, Tensor)> {
        let pairs = self.parameters.iter().zip(&self.averages);
        pairs.map(|(parameter, average)| (parameter, average.value().cast(parameter.value().dtype())))
    }

    /// Runs `work`, such as an evaluation, while this thread sees the averages in the place of the parameters.
    ///
    /// # Errors
    /// If what `work` assigns cannot be kept.
    #[track_caller]
    pub fn apply<R>(&self, work: impl FnOnce() -> R) -> Result<R> {
        with_values(self.values(), || Ok(work()))
    }

    /// Gives the parameters their averages for good.
    ///
    /// # Errors
    /// If one carries an error. Then nothing changes.
    #[track_caller]
    pub fn assign(&self) -> Result<()> {
        let assign = || self.values().try_for_each(|(parameter, average)| parameter.assign(&average));
        operation_with("MovingAverage::assign", &[], || atomically(assign))
    }
}

impl Argument for MovingAverage {
    fn walk(&self, walk: &mut Walk<'_>) {
        walk.own_cell(self);
        walk.field("decay", &self.decay);
        self.averages.names().iter().zip(&self.averages).for_each(|(name, average)| walk.field(name, average));
    }
}

impl Cell for MovingAverage {}
