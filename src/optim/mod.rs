//! Optimizers, with MindSpore's rules and defaults.
//!
//! An optimizer is a [`Cell`]: its learning rate, step count and moments are frozen parameters. So a compiled step
//! never traces again for them, and a checkpoint of the optimizer holds them. Weight decay skips the parameters
//! whose own field is named `gamma` or `beta`, as those of norms are, unless a [`Group`] says otherwise.
//!
//! A half-precision parameter is updated in an `f32` copy that the optimizer keeps, and is that copy rounded.

mod accumulate;
mod adam;
mod adaptive;
mod average;
mod core;
mod plateau;
mod schedule;
mod sgd;

pub use accumulate::Accumulate;
pub use adam::{Adam, AdamW, AdamWeightDecay};
pub use adaptive::{Adagrad, RMSProp};
pub use average::MovingAverage;
pub use plateau::ReduceOnPlateau;
pub use schedule::Schedule;
pub use sgd::{Momentum, SGD};

use self::core::{Core, Update};
use crate::cell::state::{self, Transaction};
use crate::cell::{Cell, Gradients, Parameter, ParameterTuple};
use crate::error::{Result, ensure};
use crate::tensor::{Tensor, operation, operation_with};
use crate::{jit, ops};

/// Updates parameters from their gradients.
pub trait Optimizer: Cell {
    /// Takes one step. A parameter that is frozen, or has no entry in `gradients`, stays as it is.
    ///
    /// # Errors
    /// If a gradient carries an error or has another shape, a setting is impossible, or none of the gradients is for
    /// this optimizer. Then nothing changes.
    #[track_caller]
    fn step(&self, gradients: &Gradients) -> Result<()>;

    /// Takes a step with the gradients that it has [accumulated](Accumulate), if it has any. Call it after the last batch.
    /// A [`Model`](crate::train::Model) does at the end of each epoch.
    ///
    /// # Errors
    /// As for [`step`](Self::step).
    #[track_caller]
    fn flush(&self) -> Result<()> {
        Ok(())
    }

    /// Offers to leave clipping by a global norm to the optimizer, and says whether it accepts. One that accumulates
    /// does, because it must clip the gradient of a whole window and not that of each batch.
    fn defer_clipping(&mut self, _max_norm: f64) -> bool {
        false
    }

    /// The parameters that it trains.
    fn parameters(&self) -> &ParameterTuple;

    /// The learning rate, an `f32` without axes. A [`Schedule`] and a [`Group`] multiply it.
    fn learning_rate(&self) -> &Parameter;

    /// The learning rate of the next step, with its schedule.
    fn current_learning_rate(&self) -> Tensor {
        self.learning_rate().value()
    }

    /// Changes the learning rate. Call it outside compiled code, or [`assign`](Parameter::assign) a tensor inside.
    ///
    /// # Errors
    /// If it is negative or not finite.
    #[track_caller]
    fn set_learning_rate(&self, learning_rate: f64) -> Result<()> {
        self.learning_rate().assign(&rate(learning_rate))
    }

    /// Takes a step if the one `bool` in `condition` is true, and else changes nothing, not even the step count. It
    /// computes the step either way, so unlike [`cond`](crate::cond) it does not wait for the device.
    ///
    /// # Errors
    /// As for [`step`](Self::step), or if the condition is not one `bool`.
    #[track_caller]
    fn step_if(&self, condition: &Tensor, gradients: &Gradients) -> Result<()> {
        keep_if(condition, || self.step(gradients), |parameter| gradients.condition(parameter))
    }
}

/// Keeps what `step` assigns only if `condition` is true, and for some parameters one more.
#[track_caller]
fn keep_if<'a>(
    condition: &Tensor,
    step: impl Fn() -> Result<()>,
    further: impl Fn(&Parameter) -> Option<&'a Tensor>,
) -> Result<()> {
    let work = || {
        let trial = Transaction::open();
        step()?;
        for (parameter, new) in trial.into_writes() {
            let holds =
                further(&parameter).into_iter().fold(condition.reshape(()), |all, one| one.to(all.device()) & all);
            parameter.assign(&ops::where_(&holds.to(new.device()), new, &parameter))?;
        }
        Ok(())
    };
    operation_with("step_if", &[condition], || state::atomically(work))
}

/// Some of an optimizer's parameters, with settings of their own. Of two groups, the later counts.
///
/// ```
/// # use sporecast::prelude::*;
/// let (body, head) = (nn::Dense::new(8, 8), nn::Dense::new(8, 2));
/// let opt = optim::AdamW::new((&body, &head).trainable_params(), 1e-3)
///     .group(optim::Group::new(body.trainable_params()).lr_factor(0.1).weight_decay(0.0));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Group {
    parameters: ParameterTuple,
    lr_factor: Option<f64>,
    weight_decay: Option<f64>,
}

impl Group {
    /// With no settings yet.
    pub fn new(parameters: impl Into<ParameterTuple>) -> Self {
        Self { parameters: parameters.into(), lr_factor: None, weight_decay: None }
    }

    /// What multiplies the optimizer's learning rate for them.
    pub fn lr_factor(self, lr_factor: f64) -> Self {
        Self { lr_factor: Some(lr_factor), ..self }
    }

    /// Their weight decay, whatever their names.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay: Some(weight_decay), ..self }
    }
}

#[track_caller]
fn rate(learning_rate: f64) -> Tensor {
    operation("learning rate", &[], || {
        check_range("learning rate", learning_rate, 0.0..f32::MAX.into())?;
        Ok(Tensor::scalar(learning_rate as f32))
    })
}

fn check_range(setting: &str, value: f64, range: std::ops::Range<f64>) -> Result<()> {
    let limit = if range.end > 1.0 { "finite" } else { "less than 1" };
    ensure!(range.contains(&value), Value, "the {setting} must be at least {} and {limit}, not {value}", range.start);
    Ok(())
}

const NOT_NEGATIVE: std::ops::Range<f64> = 0.0..f64::INFINITY;

/// Only compiled code writes into a parameter's own memory, which is what makes a sparse step cheap. Its body runs in a
/// transaction.
#[jit(compile_once)]
fn sparse_step<O: Optimizer>(optimizer: &O, gradients: &Gradients) -> Result<()> {
    optimizer.step(gradients)
}

fn wants_compiling(gradients: &Gradients) -> bool {
    gradients.has_rows() && !state::in_transaction()
}

/// Implements what all optimizers share for a struct with a `core`, these settings, and a method `rule`.
macro_rules! optimizer {
    ($name:ident: $($setting:ident),*) => {
        impl $name {
            /// The factor of the weight decay.
            pub fn weight_decay(mut self, weight_decay: f64) -> Self {
                self.core.weight_decay = weight_decay;
                self
            }

            /// Lets the learning rate change with the number of steps taken.
            pub fn schedule(mut self, schedule: $crate::optim::Schedule) -> Self {
                self.core.schedule = Some(schedule);
                self
            }

            /// Gives some of the parameters settings of their own.
            pub fn group(mut self, group: $crate::optim::Group) -> Self {
                self.core.join(&group);
                self
            }

            /// Splits its moments over the ranks. Each then updates its part of every parameter, and a step ends with a
            /// collective that joins those. Every rank must step with the same gradients.
            #[doc(alias = "ZeRO")]
            #[track_caller]
            pub fn sharded(self) -> Self {
                self.sharded_among($crate::shape::ProcessGroup::all().unwrap_or($crate::shape::ProcessGroup::ALONE))
            }

            /// As [`sharded`](Self::sharded), among the ranks of a group, such as a mesh's axis for data parallelism.
            #[track_caller]
            pub fn sharded_among(mut self, group: $crate::shape::ProcessGroup) -> Self {
                self.core.shard(group);
                self
            }
        }

        impl $crate::Argument for $name {
            fn walk(&self, walk: &mut $crate::Walk<'_>) {
                walk.own_cell(self);
                $(walk.field(stringify!($setting), &self.$setting);)*
                self.core.walk(walk);
            }
        }

        impl $crate::Cell for $name {}

        impl $crate::optim::Optimizer for $name {
            fn step(&self, gradients: &$crate::Gradients) -> $crate::Result<()> {
                if $crate::optim::wants_compiling(gradients) {
                    return $crate::optim::sparse_step(self, gradients);
                }
                match $crate::cell::Event::begin(std::any::TypeId::of::<Self>(), &(self, gradients), &[]) {
                    Ok(event) => event.end(self.core.step(gradients, |learning_rate| self.rule(learning_rate))),
                    Err(parts) => $crate::jit::Return::from_parts(parts),
                }
            }

            fn parameters(&self) -> &$crate::ParameterTuple {
                &self.core.parameters
            }

            fn learning_rate(&self) -> &$crate::Parameter {
                &self.core.learning_rate
            }

            fn current_learning_rate(&self) -> $crate::Tensor {
                self.core.current_rate()
            }
        }
    };
}

use optimizer;
