//! What every optimizer does around its rule: its state, its groups, and the writing of dense and sparse updates.

use super::{Group, NOT_NEGATIVE, Schedule, check_range, rate};
use crate::backend::Device;
use crate::cell::state::atomically;
use crate::cell::{Argument, Gradients, Parameter, ParameterTuple, Walk, unrounded};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ir::{Op, Type};
use crate::ops::collective::{Part, join_parts};
use crate::ops::{filled_lazily, stack, where_};
use crate::shape::{ProcessGroup, Shard};
use crate::tensor::{Tensor, apply, operation_with};

#[derive(Debug)]
pub(super) struct Core {
    pub parameters: ParameterTuple,
    pub learning_rate: Parameter,
    global_step: Parameter,
    /// For each kind of moment, one for each parameter.
    pub moments: Vec<ParameterTuple>,
    /// For each parameter, its value in `f32`. That is used, and takes memory, only once the parameter has half precision.
    masters: Vec<Parameter>,
    /// For each parameter, the steps that it has had no part in. It is empty if the rule does not count steps.
    missed_steps: Vec<Parameter>,
    /// One for each parameter.
    settings: Vec<Setting>,
    pub weight_decay: f64,
    pub schedule: Option<Schedule>,
    /// Whether a group has named a parameter that is not here.
    has_unknown_member: bool,
    /// The ranks that moments are split among, those that are added later too.
    sharded_among: Option<ProcessGroup>,
}

#[derive(Clone, Copy, Debug)]
struct Setting {
    lr_factor: f64,
    /// Without one, the optimizer's.
    weight_decay: Option<f64>,
}

/// One parameter's part of a step, or that of some of its rows. Half-precision parameters are updated in `f32`.
pub(super) struct Update {
    index: usize,
    value: Tensor,
    pub gradient: Tensor,
    moments: Vec<Tensor>,
    weight_decay: f64,
}

/// Where an update is written.
enum Reach {
    Whole,
    /// Where a `bool`, or a column with one for each row, is true.
    Masked(Tensor),
    /// The rows at these indices, but for negative ones.
    Rows(Tensor),
}

impl Update {
    /// This parameter's element of a vector that has one for each.
    pub fn element(&self, vector: &Tensor) -> Tensor {
        vector.select(0, self.index)
    }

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

/// One `i64` for each parameter, from 0.
pub(super) fn counters(parameters: &ParameterTuple, device: Device) -> Vec<Parameter> {
    parameters.iter().map(|_| Parameter::optional_state(DType::I64, &[], device)).collect()
}

/// Frozen parameters in the shapes of these, which start at a number.
pub(super) fn state_like(parameters: &ParameterTuple, name: &str, first: f64) -> ParameterTuple {
    let state = |(path, parameter): (&String, &Parameter)| {
        let value = parameter.value();
        let filled =
            value.ty().map(|ty| filled_lazily(first, Type::new(ty.dtype.widened(), &ty.shape), value.device()));
        (format!("{name}.{path}"), Parameter::state(filled.into(), parameter.layout()))
    };
    ParameterTuple::unchecked(parameters.names().iter().zip(parameters).map(state))
}

impl Core {
    #[track_caller]
    pub fn new(parameters: ParameterTuple, learning_rate: f64, moments: &[(&str, f64)]) -> Self {
        let device = parameters.first().map_or(Device::CPU, |first| first.value().device());
        let setting = |name: &String| Setting {
            lr_factor: 1.0,
            weight_decay: matches!(name.rsplit('.').next(), Some("gamma" | "beta")).then_some(0.0),
        };
        Self {
            learning_rate: Parameter::state(rate(learning_rate).to(device), None),
            global_step: Parameter::frozen(Tensor::scalar(0i64).to(device)),
            moments: moments.iter().map(|&(name, first)| state_like(&parameters, name, first)).collect(),
            masters: parameters.iter().map(Parameter::new_master).collect(),
            missed_steps: Vec::new(),
            settings: parameters.names().iter().map(setting).collect(),
            parameters,
            weight_decay: 0.0,
            schedule: None,
            has_unknown_member: false,
            sharded_among: None,
        }
    }

    /// Makes [`steps`](Self::steps) available.
    pub fn count_steps(&mut self) {
        self.missed_steps = counters(&self.parameters, self.global_step.value().device());
    }

    /// For each parameter, the number of the step under way among those that it has had a part in, from 1.
    pub fn steps(&self) -> Tensor {
        self.global_step.value() + 1 - stack(&Vec::from_iter(self.missed_steps.iter().map(Parameter::value)), 0)
    }

    pub fn join(&mut self, group: &Group) {
        for member in &group.parameters {
            let Some(index) = self.parameters.iter().position(|parameter| parameter == member) else {
                self.has_unknown_member |= member.requires_grad();
                continue;
            };
            let Setting { lr_factor, weight_decay } = &mut self.settings[index];
            (*lr_factor, *weight_decay) = (group.lr_factor.unwrap_or(*lr_factor), group.weight_decay.or(*weight_decay));
        }
    }

    #[track_caller]
    pub fn shard(&mut self, group: ProcessGroup) {
        self.sharded_among = Some(group);
        self.moments = Vec::from_iter(self.moments.iter().map(|moments| self.laid_out(moments)));
        let masters = self.masters.iter().zip(&self.parameters);
        self.masters = masters.map(|(master, parameter)| self.split(master, parameter)).collect();
    }

    /// One for each parameter, which start at a number.
    pub fn new_moments(&self, name: &str, first: f64) -> ParameterTuple {
        self.laid_out(&state_like(&self.parameters, name, first))
    }

    #[track_caller]
    fn laid_out(&self, moments: &ParameterTuple) -> ParameterTuple {
        let split = moments.iter().zip(&self.parameters).map(|(moment, parameter)| self.split(moment, parameter));
        ParameterTuple::unchecked(moments.names().iter().cloned().zip(split))
    }

    /// Splits a parameter's state if it should be, along its first axis that is long enough.
    #[track_caller]
    fn split(&self, state: &Parameter, parameter: &Parameter) -> Parameter {
        let group = self.sharded_among.filter(|group| group.size() > 1 && !parameter.has_sparse_grad());
        let is_free = |group: &ProcessGroup| {
            state.layout() == parameter.layout() && state.layout().is_none_or(|layout| !layout.overlaps(*group))
        };
        let split = group.filter(is_free).and_then(|group| {
            Some(state.shard_among(group, state.value().shape().iter().position(|&size| size >= group.size())?))
        });
        split.unwrap_or_else(|| state.clone())
    }

    #[inline]
    fn master(&self, index: usize) -> Option<&Parameter> {
        self.parameters[index].is_half().then(|| &self.masters[index])
    }

    /// The part of a parameter's value for which this rank has the moments, if that is not all.
    fn own_part(&self, index: usize) -> Option<&Shard> {
        let state = self.moments.first().map(|moments| &moments[index]).or(self.master(index));
        state?.layout().filter(|&layout| Some(layout) != self.parameters[index].layout())
    }

    /// That of the next step.
    pub fn current_rate(&self) -> Tensor {
        let scheduled = |rate: Tensor, schedule: &Schedule| rate * schedule.factor(&self.global_step.value());
        self.schedule.iter().fold(self.learning_rate.value(), scheduled)
    }

    /// `prepare` gets the learning rate. It gives the rule for each parameter's change, which is subtracted.
    #[track_caller]
    pub fn step<F: Fn(&mut Update) -> Tensor>(
        &self,
        gradients: &Gradients,
        prepare: impl Fn(Tensor) -> Result<F>,
    ) -> Result<()> {
        let work = || {
            ensure!(
                !self.has_unknown_member,
                Value,
                "a group has a trainable parameter that the optimizer was not given"
            );
            check_overlap(&self.parameters, gradients)?;
            // Looking rows up can fail, so it all comes before what writes: compiled code then writes in place.
            let is_stepped = |parameter: &Parameter| parameter.requires_grad() && gradients.contains(parameter);
            let stepped = (0..self.parameters.len()).filter(|&index| is_stepped(&self.parameters[index]));
            let updates = stepped.map(|index| self.read(index, gradients)).collect::<Result<Vec<_>>>()?;
            let rule = prepare(self.current_rate())?;
            self.global_step.assign(&(self.global_step.value() + 1))?;
            for (parameter, missed) in self.parameters.iter().zip(&self.missed_steps) {
                match gradients.condition(parameter) {
                    _ if !is_stepped(parameter) => missed.assign(&(missed.value() + 1))?,
                    Some(condition) => missed.assign(&(missed.value() + !condition))?,
                    None => {}
                }
            }
            let mut parts = Vec::new();
            for (mut update, reach) in updates {
                let index = update.index;
                let (change, factor) = (rule(&mut update), self.settings[index].lr_factor);
                check_range("factor of a learning rate", factor, NOT_NEGATIVE)?;
                self.moments
                    .iter()
                    .zip(&update.moments)
                    .try_for_each(|(moment, new)| reach.write(&moment[index], new))?;
                let new = update.value - if factor == 1.0 { change } else { change * factor };
                self.master(index).into_iter().try_for_each(|master| reach.write(master, &new))?;
                match self.own_part(index) {
                    Some(part) => parts.push((&self.parameters[index], part, new)),
                    None => reach.write(&self.parameters[index], &new)?,
                }
            }
            assign_joined(parts)
        };
        operation_with("step", &[], || atomically(work))
    }

    fn read(&self, index: usize, gradients: &Gradients) -> Result<(Update, Reach)> {
        let (parameter, weight_decay) =
            (&self.parameters[index], self.settings[index].weight_decay.unwrap_or(self.weight_decay));
        check_range("weight decay", weight_decay, NOT_NEGATIVE)?;
        let rows = gradients.get_rows(parameter);
        let gradient =
            rows.map(|rows| rows.values()).or_else(|| gradients.get(parameter)).expect("the parameter has one");
        gradient.ty()?;
        let (shape, given) = (parameter.value().shape(), rows.map_or_else(|| gradient.shape(), |rows| rows.shape()));
        shape.sizes()?;
        ensure!(
            shape == given,
            Shape,
            "`{}` has the shape {shape}, but its gradient has {given}",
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
            None if parameter.has_sparse_grad() && shape.len() == 2 => Reach::Masked(gradient.any_keepdim(1)),
            None => gradients.condition(parameter).cloned().map_or(Reach::Whole, Reach::Masked),
        };
        let read =
            |state: &Parameter| rows.iter().fold(state.value(), |whole, rows| whole.index_select(0, rows.indices()));
        let [gradient, value] = [gradient.clone(), read(parameter)]
            .map(|whole| part.iter().fold(whole, |whole, part| whole.shard_of(part)));
        let value = self.master(index).into_iter().fold(value, |value, master| unrounded(&value, &read(master)));
        let moments = self.moments.iter().map(|moment| read(&moment[index])).collect();
        Ok((Update { index, gradient: gradient.cast(value.dtype()), value, moments, weight_decay }, reach))
    }
}

/// Gives each parameter the whole of the ranks' parts, with one collective for each type and device.
fn assign_joined(mut parts: Vec<(&Parameter, &Shard, Tensor)>) -> Result<()> {
    parts.iter_mut().for_each(|(parameter, _, new)| *new = new.cast(parameter.value().dtype()));
    for alike in parts.chunk_by(|(.., a), (.., b)| (a.dtype(), a.device()) == (b.dtype(), b.device())) {
        let parts =
            alike.iter().map(|(_, shard, tensor)| Part { tensor, axis: shard.axis, len: shard.shape[shard.axis] });
        let wholes = join_parts(alike[0].1.group, "the step of a sharded optimizer", &Vec::from_iter(parts))?;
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
        walk.key(&(self.moments.len(), self.missed_steps.len(), self.settings.len(), self.has_unknown_member));
        walk.field("schedule", &self.schedule);
        for setting in &self.settings {
            walk.key(&(setting.lr_factor.to_bits(), setting.weight_decay.unwrap_or(self.weight_decay).to_bits()));
        }
        for (index, name) in self.parameters.names().iter().enumerate() {
            self.master(index).into_iter().for_each(|master| walk.field(format_args!("master_weights.{name}"), master));
            self.missed_steps
                .get(index)
                .into_iter()
                .for_each(|missed| walk.field(format_args!("missed_steps.{name}"), missed));
        }
        for tuple in [&self.parameters].into_iter().chain(&self.moments) {
            tuple.names().iter().zip(tuple).for_each(|(name, parameter)| walk.field(name, parameter));
        }
    }
}
