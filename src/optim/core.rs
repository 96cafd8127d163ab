//! What every optimizer does around its rule: its state, its groups, and the writing of dense and sparse updates.

use super::{Group, NOT_NEGATIVE, Schedule, check_range, rate};
use crate::backend::world::World;
use crate::cell::state::Transaction;
use crate::cell::{Argument, Gradients, Parameter, ParameterTuple, Walk};
use crate::dtype::{DType, Number};
use crate::error::{Result, ensure};
use crate::ir::{Op, Type};
use crate::ops::collective::{Part, join_parts};
use crate::ops::{filled, where_};
use crate::shape::Shard;
use crate::tensor::{Tensor, apply, operation_with};

#[derive(Debug)]
pub(super) struct Core {
    pub parameters: ParameterTuple,
    pub learning_rate: Parameter,
    global_step: Parameter,
    /// For each kind of moment, one for each parameter.
    pub moments: Vec<ParameterTuple>,
    /// One for each parameter.
    settings: Vec<Setting>,
    pub weight_decay: f64,
    pub schedule: Option<Schedule>,
    /// Whether a group has named a parameter that is not here.
    has_stranger: bool,
    /// Whether moments, those that are added later too, are split over the ranks.
    is_sharded: bool,
    /// Makes threads take their eager steps one after another.
    stepping: parking_lot::Mutex<()>,
}

#[derive(Clone, Copy, Debug)]
struct Setting {
    lr_factor: f64,
    /// Without one, the optimizer's.
    weight_decay: Option<f64>,
}

/// One parameter's part of a step, or that of some of its rows. Half-precision parameters are updated in `f32`.
pub(super) struct Update {
    value: Tensor,
    pub gradient: Tensor,
    moments: Vec<Tensor>,
    weight_decay: f64,
}

/// Where an update is written.
enum Reach {
    Whole,
    /// The rows for which a column of `bool`s is true.
    Masked(Tensor),
    /// The rows at these indices, but for negative ones.
    Rows(Tensor),
}

impl Update {
    /// `direction`, plus the parameter's decay.
    pub fn decayed(&self, direction: &Tensor) -> Tensor {
        if self.weight_decay == 0.0 { direction.clone() } else { direction + &self.value * self.weight_decay }
    }

    /// Replaces a moment by what `rule` makes of it, and gives that.
    pub fn advance(&mut self, moment: usize, rule: impl FnOnce(&Tensor) -> Tensor) -> Tensor {
        // A moment whose gradient stays 0 decays until it sticks among the subnormal numbers, on which many processors
        // are a hundred times slower. This rounds to a multiple of 2^-123, and leaves alone all above 2^-75.
        const TINY: f64 = 1.0 / (1u128 << 99) as f64;
        let new = rule(&self.moments[moment]);
        self.moments[moment] = if new.dtype() == DType::F32 { new + TINY - TINY } else { new };
        self.moments[moment].clone()
    }
}

impl Reach {
    fn write(&self, parameter: &Parameter, new: &Tensor) -> Result<()> {
        let old = || parameter.value();
        parameter.assign(&match self {
            Self::Whole => new.clone(),
            Self::Masked(mask) => where_(mask, new, old()),
            Self::Rows(indices) => {
                apply(Op::PutRows, &[&old().stop_gradient(), indices, &new.cast(old().dtype()).stop_gradient()])?
            }
        })
    }
}

pub(super) fn widened(x: &Tensor) -> Tensor {
    if x.dtype().is_half() { x.cast(DType::F32) } else { x.clone() }
}

/// Frozen parameters in the shapes of these, which start at a number.
pub(super) fn state_like(parameters: &ParameterTuple, name: &str, first: f64) -> ParameterTuple {
    // They take no memory until they are used, by when they may have been split or loaded.
    let lazy = |value: &Tensor| {
        let (own, device) = (value.ty()?.into_owned(), value.device());
        let ty = Type { dtype: if own.dtype.is_half() { DType::F32 } else { own.dtype }, ..own };
        Ok(Tensor::lazy(ty.clone(), device, move |part| {
            let ty = part.map_or_else(|| ty.clone(), |part| ty.resized(part.axis, part.range.len().into()));
            filled(Number::Float(first).cast(ty.dtype), ty, device).into()
        }))
    };
    let state = parameters.clone_with(name, |value| lazy(value).into());
    state.set_requires_grad(false);
    state
}

impl Core {
    #[track_caller]
    pub fn new(parameters: ParameterTuple, learning_rate: f64, moments: &[(&str, f64)]) -> Self {
        let device = parameters.first().map_or(crate::Device::CPU, |first| first.value().device());
        let setting = |name: &String| Setting {
            lr_factor: 1.0,
            weight_decay: (name.contains("gamma") || name.contains("beta")).then_some(0.0),
        };
        Self {
            learning_rate: Parameter::frozen(rate(learning_rate).to(device)),
            global_step: Parameter::frozen(Tensor::scalar(0i64).to(device)),
            moments: moments.iter().map(|&(name, first)| state_like(&parameters, name, first)).collect(),
            settings: parameters.names().iter().map(setting).collect(),
            parameters,
            weight_decay: 0.0,
            schedule: None,
            has_stranger: false,
            is_sharded: false,
            stepping: Default::default(),
        }
    }

    pub fn join(&mut self, group: &Group) {
        for member in &group.parameters {
            let Some(index) = self.parameters.iter().position(|own| own == member) else {
                self.has_stranger |= member.requires_grad();
                continue;
            };
            let Setting { lr_factor, weight_decay } = &mut self.settings[index];
            (*lr_factor, *weight_decay) = (group.lr_factor.unwrap_or(*lr_factor), group.weight_decay.or(*weight_decay));
        }
    }

    #[track_caller]
    pub fn shard(&mut self) {
        self.is_sharded = true;
        self.moments = Vec::from_iter(self.moments.iter().map(|moments| self.laid_out(moments)));
    }

    /// One for each parameter, which start at a number.
    pub fn new_moments(&self, name: &str, first: f64) -> ParameterTuple {
        self.laid_out(&state_like(&self.parameters, name, first))
    }

    /// Splits those moments that should be, along their first axis that is long enough.
    #[track_caller]
    fn laid_out(&self, moments: &ParameterTuple) -> ParameterTuple {
        let ranks = if self.is_sharded { World::get().map_or(1, |world| world.size) } else { 1 };
        let split = |(moment, parameter): (&Parameter, &Parameter)| {
            let axis = moment.value().shape().iter().position(|&size| size >= ranks);
            let axis = axis.filter(|_| ranks > 1 && moment.layout().is_none() && !parameter.has_sparse_grad());
            axis.map_or_else(|| moment.clone(), |axis| moment.shard(axis))
        };
        ParameterTuple::unchecked(moments.names().iter().cloned().zip(moments.iter().zip(&self.parameters).map(split)))
    }

    /// The part of a whole parameter for which this rank has the moments, if that is not all.
    fn own_part(&self, index: usize) -> Option<&Shard> {
        self.moments.first()?[index].layout().filter(|_| self.parameters[index].layout().is_none())
    }

    /// That of the next step.
    pub fn current_rate(&self) -> Tensor {
        let scheduled = |rate: Tensor, schedule: &Schedule| rate * schedule.factor(&self.global_step.value());
        self.schedule.iter().fold(self.learning_rate.value(), scheduled)
    }

    /// `prepare` gets the learning rate and the number of this step, from 1. It gives the rule for each parameter's
    /// change, which is subtracted.
    #[track_caller]
    pub fn step<F: Fn(&mut Update) -> Tensor>(
        &self,
        gradients: &Gradients,
        prepare: impl FnOnce(Tensor, Tensor) -> Result<F>,
    ) -> Result<()> {
        operation_with("step", &[], || {
            ensure!(!self.has_stranger, Value, "a group has a trainable parameter that the optimizer was not given");
            check_overlap(&self.parameters, gradients)?;
            let (_turn, transaction) = (self.stepping.lock(), Transaction::open());
            // Looking rows up can fail, so it all comes before what writes: compiled code then writes in place.
            let stepped =
                self.parameters.iter().enumerate().filter(|(_, own)| own.requires_grad() && gradients.contains(own));
            let updates =
                stepped.map(|(index, _)| Ok((index, self.read(index, gradients)?))).collect::<Result<Vec<_>>>()?;
            let learning_rate = self.current_rate();
            self.global_step.assign(&(self.global_step.value() + 1))?;
            let rule = prepare(learning_rate, self.global_step.value())?;
            let mut parts = Vec::new();
            for (index, (mut update, reach)) in updates {
                let (change, factor) = (rule(&mut update), self.settings[index].lr_factor);
                check_range("factor of a learning rate", factor, NOT_NEGATIVE)?;
                self.moments
                    .iter()
                    .zip(&update.moments)
                    .try_for_each(|(moment, new)| reach.write(&moment[index], new))?;
                let new = update.value - if factor == 1.0 { change } else { change * factor };
                match self.own_part(index) {
                    Some(part) => parts.push((&self.parameters[index], part, new)),
                    None => reach.write(&self.parameters[index], &new)?,
                }
            }
            assign_joined(parts).and_then(|()| transaction.commit())
        })
    }

    fn read(&self, index: usize, gradients: &Gradients) -> Result<(Update, Reach)> {
        let (parameter, weight_decay) =
            (&self.parameters[index], self.settings[index].weight_decay.unwrap_or(self.weight_decay));
        check_range("weight decay", weight_decay, NOT_NEGATIVE)?;
        let rows = gradients.get_rows(parameter);
        let gradient =
            rows.map(|rows| rows.values()).or_else(|| gradients.get(parameter)).expect("the parameter has one");
        gradient.ty()?;
        let (own, given) = (parameter.value().shape(), rows.map_or_else(|| gradient.shape(), |rows| rows.shape()));
        own.sizes()?;
        ensure!(
            own == given,
            Shape,
            "`{}` has the shape {own}, but its gradient has {given}",
            self.parameters.names()[index]
        );
        let part = self.own_part(index);
        ensure!(
            part.is_none() || !parameter.has_sparse_grad(),
            Value,
            "make the gradient of `{}` sparse before the optimizer is sharded",
            self.parameters.names()[index]
        );
        let reach = match rows {
            Some(rows) => Reach::Rows(where_(&gradient.any(1), rows.indices(), -1)),
            None if parameter.has_sparse_grad() && own.len() == 2 => Reach::Masked(gradient.any_keepdim(1)),
            None => Reach::Whole,
        };
        let read = |own: &Parameter| {
            widened(&rows.iter().fold(own.value(), |whole, rows| whole.index_select(0, rows.indices())))
        };
        let (value, moments) = (read(parameter), self.moments.iter().map(|moment| read(&moment[index])).collect());
        let [gradient, value] =
            [gradient.cast(value.dtype()), value].map(|own| part.iter().fold(own, |own, part| own.shard_of(part)));
        Ok((Update { gradient, value, moments, weight_decay }, reach))
    }
}

/// Gives each parameter the whole of the ranks' parts, with one collective for each type and device.
fn assign_joined(mut parts: Vec<(&Parameter, &Shard, Tensor)>) -> Result<()> {
    parts.iter_mut().for_each(|(parameter, _, new)| *new = new.cast(parameter.value().dtype()));
    for alike in parts.chunk_by(|(.., a), (.., b)| (a.dtype(), a.device()) == (b.dtype(), b.device())) {
        let own = alike.iter().map(|(_, shard, own)| Part { own, axis: shard.axis, len: shard.shape[shard.axis] });
        let wholes = join_parts("the step of a sharded optimizer", &Vec::from_iter(own))?;
        alike.iter().zip(wholes).try_for_each(|((parameter, ..), whole)| parameter.assign(&whole))?;
    }
    Ok(())
}

pub(super) fn check_overlap(parameters: &ParameterTuple, gradients: &Gradients) -> Result<()> {
    ensure!(
        parameters.iter().any(|parameter| gradients.contains(parameter)),
        Value,
        "none of the {} gradients is for one of this optimizer's {} parameters; give `value_and_grad` the same cell",
        gradients.len(),
        parameters.len()
    );
    Ok(())
}

/// An optimizer's own names go straight into its checkpoint. The names of its tuples stay out of the cache key: all
/// that a step takes from them is in `settings`.
impl Argument for Core {
    fn walk(&self, walk: &mut Walk<'_>) {
        walk.field("learning_rate", &self.learning_rate);
        walk.field("global_step", &self.global_step);
        walk.key(&(self.moments.len(), self.settings.len(), self.has_stranger));
        walk.field("schedule", &self.schedule);
        for setting in &self.settings {
            walk.key(&(setting.lr_factor.to_bits(), setting.weight_decay.unwrap_or(self.weight_decay).to_bits()));
        }
        for tuple in [&self.parameters].into_iter().chain(&self.moments) {
            tuple.names().iter().zip(tuple).for_each(|(name, parameter)| walk.field(name, parameter));
        }
    }
}
