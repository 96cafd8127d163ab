//! Normalising layers.

use super::Construct;
use crate::cell::state::Transaction;
use crate::cell::unrounded;
use crate::error::ensure;
use crate::jit::{Dispatch, Site};
use crate::ops::precision::Operations;
use crate::tensor::{Tensor, operation};
use crate::{Argument, Cell, CellSettings, Mode, Parameter, Walk, ops};

/// Normalises the last axis: [`ops::layer_norm`] with its own parameters.
#[derive(Cell, Clone, Debug)]
#[cell(layer)]
#[must_use]
pub struct LayerNorm {
    /// The scale, which starts at 1.
    pub gamma: Parameter,
    /// The shift, which starts at 0.
    pub beta: Parameter,
    epsilon: f64,
    settings: CellSettings,
}

impl LayerNorm {
    /// For a last axis of this size. Epsilon is 1e-7.
    #[track_caller]
    pub fn new(size: usize) -> Self {
        let (ones, zeros) = (constant("LayerNorm::new", size, 1), constant("LayerNorm::new", size, 0));
        Self { gamma: Parameter::new(ones), beta: Parameter::new(zeros), epsilon: 1e-7, settings: CellSettings::new() }
    }

    /// What is added to the variance.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, settings: self.settings.fork(), ..self }
    }
}

impl Construct for LayerNorm {
    #[track_caller]
    fn construct(&self, x: &Tensor) -> Tensor {
        ops::layer_norm(x, &self.gamma.value(), &self.beta.value(), self.epsilon)
    }
}

/// [`ops::rms_norm`] over the last axis, with its own scale.
#[derive(Cell, Clone, Debug)]
#[cell(layer)]
#[must_use]
pub struct RMSNorm {
    /// The scale, which starts at 1.
    pub gamma: Parameter,
    epsilon: f64,
    settings: CellSettings,
}

impl RMSNorm {
    /// For a last axis of this size. Epsilon is 1e-6.
    #[track_caller]
    pub fn new(size: usize) -> Self {
        Self { gamma: Parameter::new(constant("RMSNorm::new", size, 1)), epsilon: 1e-6, settings: CellSettings::new() }
    }

    /// What is added to the mean square.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, settings: self.settings.fork(), ..self }
    }
}

impl Construct for RMSNorm {
    #[track_caller]
    fn construct(&self, x: &Tensor) -> Tensor {
        ops::rms_norm(x, &self.gamma.value(), self.epsilon)
    }
}

macro_rules! group_norms {
    ($($(#[$doc:meta])* $name:ident($($groups:ident)?; $channels:ident) $count:expr;)*) => {$(
        $(#[$doc])*
        #[derive(Cell, Clone, Debug)]
        #[cell(layer)]
        #[must_use]
        pub struct $name {
            /// The scale of each channel, which starts at 1.
            pub gamma: Parameter,
            /// The shift of each channel, which starts at 0.
            pub beta: Parameter,
            groups: usize,
            epsilon: f64,
            settings: CellSettings,
        }

        impl $name {
            /// Epsilon is 1e-5.
            #[track_caller]
            pub fn new($($groups: usize,)? $channels: usize) -> Self {
                let name = concat!(stringify!($name), "::new");
                let (gamma, beta) = (Parameter::new(constant(name, $channels, 1)), Parameter::new(constant(name, $channels, 0)));
                Self { gamma, beta, groups: $count, epsilon: 1e-5, settings: CellSettings::new() }
            }

            /// What is added to the variance.
            pub fn epsilon(self, epsilon: f64) -> Self {
                Self { epsilon, settings: self.settings.fork(), ..self }
            }
        }

        impl Construct for $name {
            #[track_caller]
            fn construct(&self, x: &Tensor) -> Tensor {
                ops::group_norm(x, self.groups, &self.gamma.value(), &self.beta.value(), self.epsilon)
            }
        }
    )*};
}

group_norms! {
    /// [`ops::group_norm`] with its own parameters.
    GroupNorm(num_groups; num_channels) num_groups;
    /// A [`GroupNorm`] with a group for each channel. It keeps no running statistics.
    InstanceNorm(; num_channels) num_channels;
}

/// Normalises each channel, which is axis 1, over all the other axes.
///
/// While training it uses the batch's mean and variance, and moves its own towards them. In evaluation it uses its
/// own. A batch with fewer than two values for each channel has no variance to learn, and moves neither. Nor does a
/// channel whose statistics are not finite.
#[derive(Clone, Debug)]
#[must_use]
pub struct BatchNorm {
    /// The running mean, which is frozen and starts at 0.
    pub moving_mean: Parameter,
    /// The running unbiased variance, which is frozen and starts at 1.
    pub moving_variance: Parameter,
    /// The scale, which starts at 1.
    pub gamma: Parameter,
    /// The shift, which starts at 0.
    pub beta: Parameter,
    epsilon: f64,
    momentum: f64,
    mode: Mode,
    /// The two statistics in `f32`, for when they have been given half precision.
    masters: [Parameter; 2],
    settings: CellSettings,
}

impl Argument for BatchNorm {
    fn walk(&self, walk: &mut Walk<'_>) {
        walk.own_cell(self);
        let statistics = [("moving_mean", &self.moving_mean), ("moving_variance", &self.moving_variance)];
        statistics.iter().for_each(|(name, statistic)| walk.field(name, *statistic));
        walk.field("gamma", &self.gamma);
        walk.field("beta", &self.beta);
        walk.field("epsilon", &self.epsilon);
        walk.field("momentum", &self.momentum);
        walk.field("mode", &self.mode);
        walk.field("settings", &self.settings);
        for ((name, _), master) in
            statistics.iter().zip(&self.masters).filter(|((_, statistic), _)| statistic.is_half())
        {
            walk.field(format_args!("master_{name}"), master);
        }
    }
}

impl Cell for BatchNorm {
    fn own_settings(&self) -> Option<&CellSettings> {
        Some(&self.settings)
    }
}

impl Dispatch for BatchNorm {
    fn is_layer(&self) -> bool {
        true
    }

    fn jit_site(&self) -> Option<&'static Site> {
        None
    }
}

/// [`BatchNorm`], which takes any rank from 2 up.
pub type BatchNorm1d = BatchNorm;
/// [`BatchNorm`], which takes any rank from 2 up.
pub type BatchNorm2d = BatchNorm;

impl BatchNorm {
    /// For this many channels. Epsilon is 1e-5 and the momentum 0.9.
    #[track_caller]
    pub fn new(channels: usize) -> Self {
        let (zeros, ones) = (constant("BatchNorm::new", channels, 0), constant("BatchNorm::new", channels, 1));
        let moving_mean = Parameter::frozen(zeros.clone());
        Self {
            masters: [moving_mean.new_master(), moving_mean.new_master()],
            moving_mean,
            moving_variance: Parameter::frozen(ones.clone()),
            gamma: Parameter::new(ones),
            beta: Parameter::new(zeros),
            epsilon: 1e-5,
            momentum: 0.9,
            mode: Mode::default(),
            settings: CellSettings::new(),
        }
    }

    /// What is added to the variance.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, settings: self.settings.fork(), ..self }
    }

    /// The weight of the *old* value in each running statistic.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, settings: self.settings.fork(), ..self }
    }

    fn running(&self) -> [(&Parameter, Option<&Parameter>); 2] {
        let ([mean, variance], masters) = ([&self.moving_mean, &self.moving_variance], &self.masters);
        [(mean, &masters[0]), (variance, &masters[1])]
            .map(|(moving, master)| (moving, moving.is_half().then_some(master)))
    }

    /// The running mean and variance.
    fn statistics(&self) -> [Tensor; 2] {
        self.running().map(|(moving, master)| {
            master.iter().fold(moving.value(), |value, master| unrounded(&value, &master.value()))
        })
    }

    fn train(&self, x: &Tensor) -> crate::Result<Tensor> {
        let (y, [mean, variance]) = ops::normalize_batch(x, &self.gamma.value(), &self.beta.value(), self.epsilon)?;
        let count =
            (0..x.rank()).filter(|&axis| axis != 1).fold(crate::Dim::from(1), |count, axis| count * x.dim(axis));
        // This is NaN for fewer than two values.
        let variance = &variance * (variance.full_like(count) / (count - 1));
        let (moves, transaction) = (mean.is_finite() & variance.is_finite(), Transaction::open());
        for (((moving, master), old), batch) in self.running().into_iter().zip(self.statistics()).zip([mean, variance])
        {
            let new = ops::where_(&moves, &old * self.momentum + batch * (1.0 - self.momentum), &old);
            master.into_iter().chain([moving]).try_for_each(|statistic| statistic.assign(&new))?;
        }
        transaction.commit().map(|()| y)
    }
}

impl Construct for BatchNorm {
    #[track_caller]
    fn construct(&self, x: &Tensor) -> Tensor {
        let x = &*x.autocast(Operations::Norm);
        operation("BatchNorm", &[x], || {
            ensure!(
                (0.0..=1.0).contains(&self.momentum),
                Value,
                "the momentum must be from 0 to 1, not {}",
                self.momentum
            );
            ensure!(x.ty()?.rank() >= 2, Shape, "the input must be [batch, channels, ..]");
            if self.mode.is_training() {
                return x.in_full_precision(|x| self.train(x));
            }
            let [mean, variance] = self.statistics();
            Ok(ops::batch_norm(x, &mean, &variance, &self.gamma.value(), &self.beta.value(), self.epsilon))
        })
    }
}

#[track_caller]
fn constant(layer: &'static str, size: usize, value: i32) -> Tensor {
    operation(layer, &[], || Ok(Tensor::full([size], value)))
}
