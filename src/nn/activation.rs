//! Activations, dropout, and other layers that are one function.

use super::{Construct, Init, parameter};
use crate::error::ensure;
use crate::tensor::{Tensor, operation};
use crate::{Cell, CellSettings, Mode, Parameter, ops};

macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident |$x:ident| $body:expr;)*) => {$(
        $(#[$doc])*
        #[derive(Cell, Clone, Copy, Debug, Default)]
        #[cell(layer)]
        pub struct $name;

        impl Construct for $name {
            #[track_caller]
            fn construct(&self, $x: &Tensor) -> Tensor {
                $body
            }
        }
    )*};
}

functions! {
    /// [`Tensor::relu`] as a layer.
    ReLU |x| x.relu();
    /// [`Tensor::gelu`], the tanh approximation, as a layer.
    GELU |x| x.gelu();
    /// [`Tensor::tanh`] as a layer.
    Tanh |x| x.tanh();
    /// [`Tensor::sigmoid`] as a layer.
    Sigmoid |x| x.sigmoid();
    /// [`Tensor::silu`] as a layer.
    SiLU |x| x.silu();
    /// [`Tensor::mish`] as a layer.
    Mish |x| x.mish();
    /// [`Tensor::selu`] as a layer.
    SeLU |x| x.selu();
    /// [`Tensor::relu6`] as a layer.
    ReLU6 |x| x.relu6();
    /// [`Tensor::softplus`] as a layer.
    Softplus |x| x.softplus();
    /// [`Tensor::softsign`] as a layer.
    Softsign |x| x.softsign();
    /// [`Tensor::log_sigmoid`] as a layer.
    LogSigmoid |x| x.log_sigmoid();
    /// [`Tensor::hardsigmoid`] as a layer.
    HSigmoid |x| x.hardsigmoid();
    /// [`Tensor::hardswish`] as a layer.
    HSwish |x| x.hardswish();
    /// Merges every axis but the first.
    Flatten |x| x.flatten(1, -1);
}

macro_rules! with_setting {
    ($($name:ident $function:ident($setting:ident: $ty:ty = $default:literal);)*) => {$(
        #[doc = concat!("[`Tensor::", stringify!($function), "`] as a layer. By default its `", stringify!($setting), "` is ", $default, ".")]
        #[derive(Cell, Clone, Copy, Debug)]
        pub struct $name {
            $setting: $ty,
        }

        impl $name {
            #[doc = concat!("With this `", stringify!($setting), "`.")]
            pub fn new($setting: $ty) -> Self {
                Self { $setting }
            }
        }

        impl Default for $name {
            fn default() -> Self {
                Self::new($default)
            }
        }

        impl Construct for $name {
            #[track_caller]
            fn construct(&self, x: &Tensor) -> Tensor {
                x.$function(self.$setting)
            }
        }
    )*};
}

with_setting! {
    LeakyReLU leaky_relu(slope: f64 = 0.2);
    ELU elu(alpha: f64 = 1.0);
    Softmax softmax(axis: i64 = -1);
    LogSoftmax log_softmax(axis: i64 = -1);
    GLU glu(axis: i64 = -1);
}

/// [`Tensor::unflatten`] as a layer.
#[derive(Cell, Clone, Debug)]
pub struct Unflatten {
    axis: i64,
    sizes: Vec<i64>,
    settings: CellSettings,
}

impl Unflatten {
    /// It splits this axis into these sizes, of which one may be -1.
    pub fn new(axis: i64, sizes: impl Into<Vec<i64>>) -> Self {
        Self { axis, sizes: sizes.into(), settings: CellSettings::new() }
    }
}

impl Construct for Unflatten {
    #[track_caller]
    fn construct(&self, x: &Tensor) -> Tensor {
        x.unflatten(self.axis, &self.sizes[..])
    }
}

/// A leaky ReLU that learns a slope for each channel, which is axis 1, or one for all.
#[derive(Cell, Clone, Debug)]
#[non_exhaustive]
pub struct PReLU {
    /// The slopes, which start at 0.25.
    pub w: Parameter,
    settings: CellSettings,
}

impl PReLU {
    /// With so many slopes.
    #[track_caller]
    pub fn new(channels: usize) -> Self {
        Self { w: parameter("PReLU::new", [channels], Init::Constant(0.25)), settings: CellSettings::new() }
    }
}

impl Construct for PReLU {
    #[track_caller]
    fn construct(&self, x: &Tensor) -> Tensor {
        let slopes = self.w.value();
        operation("PReLU", &[x, &slopes], || {
            let len = slopes.dim(0);
            ensure!(
                len == 1 || x.rank() > 1 && x.dim(1) == len,
                Shape,
                "the input must be [batch, {len}, ..], not {}",
                x.shape()
            );
            let slopes = if len == 1 { slopes.squeeze(0) } else { slopes.by_channel(x) };
            Ok(ops::where_(&x.gt(0), x, x * slopes))
        })
    }
}

/// Gives its input back. It is a place for hooks beside layers that cannot keep any, such as [`ReLU`].
#[derive(Cell, Clone, Debug, Default)]
pub struct Identity {
    settings: CellSettings,
}

impl Identity {
    /// One with no hooks.
    pub fn new() -> Self {
        Self::default()
    }
}

impl Construct for Identity {
    fn construct(&self, x: &Tensor) -> Tensor {
        x.clone()
    }
}

/// [`ops::dropout`] while training, and nothing in evaluation.
#[derive(Cell, Clone, Debug)]
pub struct Dropout {
    p: f64,
    mode: Mode,
    settings: CellSettings,
}

impl Dropout {
    /// `p` is the probability of *dropping* an element.
    pub fn new(p: f64) -> Self {
        Self { p, mode: Mode::default(), settings: CellSettings::new() }
    }

    /// The probability of dropping in the present mode. One that is impossible is an error in either.
    pub(super) fn probability(&self) -> f64 {
        if self.mode.is_training() || !(0.0..=1.0).contains(&self.p) { self.p } else { 0.0 }
    }
}

impl Construct for Dropout {
    #[track_caller]
    fn construct(&self, x: &Tensor) -> Tensor {
        ops::dropout(x, self.probability())
    }
}

/// As [`Dropout`], for whole channels of images `[batch, channels, height, width]`.
#[derive(Cell, Clone, Debug)]
pub struct Dropout2d {
    dropout: Dropout,
    settings: CellSettings,
}

impl Dropout2d {
    /// `p` is the probability of *dropping* a channel.
    pub fn new(p: f64) -> Self {
        Self { dropout: Dropout::new(p), settings: CellSettings::new() }
    }
}

impl Construct for Dropout2d {
    #[track_caller]
    fn construct(&self, x: &Tensor) -> Tensor {
        crate::tensor::operation("Dropout2d", &[x], || {
            let shape = x.shape();
            crate::error::ensure!(
                shape.len() == 4,
                Shape,
                "the images must be [batch, channels, height, width], not {shape}"
            );
            if self.dropout.probability() == 0.0 {
                return Ok(x.clone());
            }
            x.in_full_precision(|x| Ok(x * self.dropout.construct(&(x.zeros_shaped((shape[0], shape[1], 1, 1)) + 1))))
        })
    }
}
