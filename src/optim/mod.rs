//! Optimizers, with MindSpore's rules and defaults.
//!
//! An optimizer is a [`Cell`]: its learning rate, step count and moments are frozen parameters. So a compiled step
//! never traces again for them, and a checkpoint of the optimizer holds them. Weight decay skips the parameters
//! whose names contain `gamma` or `beta`.

mod adam;
mod sgd;

pub use adam::{Adam, AdamWeightDecay};
pub use sgd::{Momentum, SGD};

use crate::cell::state::Transaction;
use crate::cell::{Argument, Cell, Gradients, Parameter, ParameterTuple, Walk};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::shape::guards::{all_equal, show};
use crate::tensor::{Tensor, operation, operation_with};

/// Updates parameters from their gradients.
pub trait Optimizer: Cell {
    /// Takes one step. A parameter that is frozen, or has no entry in `gradients`, stays as it is.
    ///
    /// # Errors
    /// If a gradient carries an error or has another shape, a setting is impossible, or none of the gradients is for
    /// this optimizer. Then nothing changes.
    #[track_caller]
    fn step(&self, gradients: &Gradients) -> Result<()>;

    /// The learning rate, an `f32` without axes.
    fn learning_rate(&self) -> &Parameter;

    /// Changes the learning rate. Call it outside compiled code, or [`assign`](Parameter::assign) a tensor inside.
    ///
    /// # Errors
    /// If it is negative or not finite.
    #[track_caller]
    fn set_learning_rate(&self, learning_rate: f64) -> Result<()> {
        self.learning_rate().assign(&rate(learning_rate))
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

/// What every optimizer has.
#[derive(Debug)]
struct Core {
    parameters: ParameterTuple,
    learning_rate: Parameter,
    global_step: Parameter,
    /// For each kind of moment, one for each parameter.
    moments: Vec<ParameterTuple>,
    /// Whether each parameter decays.
    decays: Vec<bool>,
    weight_decay: f64,
    /// Makes threads take their eager steps one after another.
    stepping: parking_lot::Mutex<()>,
}

/// One parameter's part of a step. Half-precision parameters are updated in `f32`.
struct Update<'a> {
    value: Tensor,
    gradient: Tensor,
    moments: Vec<&'a Parameter>,
    weight_decay: f64,
}

impl Update<'_> {
    /// `direction`, plus the parameter's decay.
    fn decayed(&self, direction: &Tensor) -> Tensor {
        if self.weight_decay == 0.0 { direction.clone() } else { direction + &self.value * self.weight_decay }
    }

    /// Replaces a moment by what `rule` makes of it, and gives that.
    fn advance(&self, moment: usize, rule: impl FnOnce(Tensor) -> Tensor) -> Result<Tensor> {
        // A moment whose gradient stays 0 decays until it sticks among the subnormal numbers, on which many processors
        // are a hundred times slower. This rounds to a multiple of 2^-123, and leaves alone all above 2^-75.
        const TINY: f64 = 1.0 / (1u128 << 99) as f64;
        let new = rule(self.moments[moment].value());
        let new = if new.dtype() == DType::F32 { new + TINY - TINY } else { new };
        self.moments[moment].assign(&new).map(|()| new)
    }
}

fn widened(x: &Tensor) -> Tensor {
    if x.dtype().is_half() { x.cast(DType::F32) } else { x.clone() }
}

impl Core {
    #[track_caller]
    fn new(parameters: ParameterTuple, learning_rate: f64, moments: &[&str]) -> Self {
        let device = parameters.first().map_or(crate::Device::CPU, |first| first.value().device());
        let decays = parameters.names().iter().map(|name| !name.contains("gamma") && !name.contains("beta")).collect();
        let (learning_rate, global_step) =
            (Parameter::frozen(rate(learning_rate).to(device)), Parameter::frozen(Tensor::scalar(0i64).to(device)));
        let mut core = Self {
            parameters,
            learning_rate,
            global_step,
            moments: Vec::new(),
            decays,
            weight_decay: 0.0,
            stepping: Default::default(),
        };
        moments.iter().for_each(|name| core.add_moment(name));
        core
    }

    fn add_moment(&mut self, name: &str) {
        let moment = self.parameters.clone_with(name, |value| widened(&value.uniform_like(0.0)));
        moment.iter().for_each(|own| own.set_requires_grad(false));
        self.moments.push(moment);
    }

    /// `prepare` gets the learning rate and the number of this step, from 1. It gives the rule for each parameter's
    /// change, which is subtracted.
    #[track_caller]
    fn step<F: Fn(&Update) -> Result<Tensor>>(
        &self,
        gradients: &Gradients,
        prepare: impl FnOnce(Tensor, Tensor) -> Result<F>,
    ) -> Result<()> {
        operation_with("step", &[], || {
            check_range("weight decay", self.weight_decay, NOT_NEGATIVE)?;
            let known = self.parameters.iter().any(|parameter| gradients.get(parameter).is_some());
            ensure!(
                known,
                Value,
                "none of the {} gradients is for one of this optimizer's {} parameters; give `value_and_grad` the same cell",
                gradients.len(),
                self.parameters.len()
            );
            let (_turn, transaction) = (self.stepping.lock(), Transaction::open());
            self.global_step.assign(&(self.global_step.value() + 1))?;
            let change = prepare(self.learning_rate.value(), self.global_step.value())?;
            for (index, parameter) in self.parameters.iter().enumerate().filter(|(_, own)| own.requires_grad()) {
                let Some(gradient) = gradients.get(parameter) else { continue };
                let (value, name) = (widened(&parameter.value()), &self.parameters.names()[index]);
                let (own, given) = (value.ty()?.shape.clone(), &gradient.ty()?.shape);
                ensure!(
                    all_equal(given, &own),
                    Shape,
                    "`{name}` has the shape {}, but its gradient has {}",
                    show(&own),
                    show(given)
                );
                let update = Update {
                    gradient: gradient.cast(value.dtype()),
                    value,
                    moments: self.moments.iter().map(|moment| &moment[index]).collect(),
                    weight_decay: if self.decays[index] { self.weight_decay } else { 0.0 },
                };
                parameter.assign(&(&update.value - change(&update)?))?;
            }
            transaction.commit()
        })
    }
}

/// An optimizer's own names go straight into its checkpoint. The names of its tuples stay out of the cache key: all
/// that a step takes from them is `decays`.
impl Argument for Core {
    fn walk(&self, walk: &mut Walk<'_>) {
        walk.field("learning_rate", &self.learning_rate);
        walk.field("global_step", &self.global_step);
        walk.key(&self.moments.len());
        self.weight_decay.walk(walk);
        walk.key(&self.decays);
        for tuple in [&self.parameters].into_iter().chain(&self.moments) {
            tuple.names().iter().zip(tuple).for_each(|(name, parameter)| walk.field(name, parameter));
        }
    }
}

/// Implements what all optimizers share for a struct with a `core`, these settings, and a method `rule`.
macro_rules! optimizer {
    ($name:ident: $($setting:ident),*) => {
        impl $name {
            /// The factor of the weight decay, which is 0 by default.
            pub fn weight_decay(mut self, weight_decay: f64) -> Self {
                self.core.weight_decay = weight_decay;
                self
            }
        }

        impl $crate::Argument for $name {
            fn walk(&self, walk: &mut $crate::Walk<'_>) {
                walk.own_type(self);
                $(walk.field(stringify!($setting), &self.$setting);)*
                self.core.walk(walk);
            }
        }

        impl $crate::Cell for $name {}

        impl $crate::optim::Optimizer for $name {
            fn step(&self, gradients: &$crate::Gradients) -> $crate::Result<()> {
                self.core.step(gradients, |learning_rate, step| self.rule(learning_rate, step))
            }

            fn learning_rate(&self) -> &$crate::Parameter {
                &self.core.learning_rate
            }
        }
    };
}

use optimizer;
