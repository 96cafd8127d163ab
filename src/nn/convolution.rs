//! Convolutions over images `[batch, channels, height, width]` and signals `[batch, channels, length]`.

use super::{Construct, by_fan_in, initialisers, parameter};
use crate::error::{Result, ensure};
use crate::ops::{self, Conv2dOptions, Padding, Pair};
use crate::tensor::{Tensor, operation};
use crate::{Argument, Cell, CellSettings, Parameter};

/// A signal is an image that is one pixel high.
#[derive(Argument, Clone, Copy, Debug)]
struct Geometry {
    channels: [usize; 2],
    kernel: [usize; 2],
    groups: usize,
    options: Conv2dOptions,
    is_signal: bool,
    /// The output padding, if the convolution is transposed.
    transposed: Option<[usize; 2]>,
}

impl Geometry {
    fn weight_shape(&self) -> Vec<usize> {
        let [inputs, outputs] = self.channels;
        let [whole, grouped] = if self.transposed.is_some() { [inputs, outputs] } else { [outputs, inputs] };
        [&[whole, grouped / self.groups.max(1)], &self.kernel[usize::from(self.is_signal)..]].concat()
    }

    #[track_caller]
    fn parameter(&self, name: &'static str, shape: Vec<usize>) -> Parameter {
        let (Self { channels: [inputs, outputs], groups, .. }, weight) = (*self, self.weight_shape());
        Parameter::new(operation(name, &[], || {
            let divides = groups > 0 && inputs % groups == 0 && outputs % groups == 0;
            ensure!(divides, Value, "{inputs} input and {outputs} output channels do not divide into {groups} groups");
            let fan_in = weight[1..].iter().fold(1usize, |fan_in, &size| fan_in.saturating_mul(size));
            Ok(parameter(name, shape, by_fan_in(fan_in)).value())
        }))
    }

    #[track_caller]
    fn apply(&self, name: &'static str, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Tensor {
        operation(name, &[x, weight], || {
            let convolve = |x: &Tensor, weight: &Tensor| match self.transposed {
                Some(extra) => ops::conv_transpose2d(x, weight, bias, &self.options, extra),
                None => ops::conv2d(x, weight, bias, &self.options),
            };
            if self.is_signal { as_image(x, |x| convolve(x, &weight.unsqueeze(2))) } else { Ok(convolve(x, weight)) }
        })
    }
}

pub(super) fn as_image(signals: &Tensor, work: impl FnOnce(&Tensor) -> Tensor) -> Result<Tensor> {
    ensure!(signals.ty()?.rank() == 3, Shape, "the signals must be [batch, channels, length], not {}", signals.shape());
    Ok(work(&signals.unsqueeze(2)).squeeze(2))
}

/// A number of elements, or those of the left and the right of [`Padding::Pad`].
pub(super) fn along_signal(padding: Padding) -> Padding {
    if let Padding::Pad([_, _, left, right]) = padding { Padding::Pad([0, 0, left, right]) } else { padding }
}

macro_rules! convolutions {
    ($($(#[$doc:meta])* $name:ident($size:ty, $pair:expr, $padding:expr, $is_signal:literal, $transposed:expr) $shape:literal;)*) => {$(
        $(#[$doc])*
        #[derive(Cell, Clone, Debug)]
        #[cell(layer)]
        #[must_use]
        pub struct $name {
            #[doc = concat!("`", $shape, "`.")]
            pub weight: Parameter,
            /// `[out_channels]`.
            pub bias: Option<Parameter>,
            geometry: Geometry,
            settings: CellSettings,
        }

        impl $name {
            /// As in MindSpore, it starts with [`Padding::Same`] and without a bias. The weight starts uniform in
            /// `±1 / sqrt(n)`, where `n` is the number of elements behind its first axis.
            #[track_caller]
            pub fn new(in_channels: usize, out_channels: usize, kernel_size: $size) -> Self {
                let geometry = Geometry {
                    channels: [in_channels, out_channels],
                    kernel: $pair(kernel_size),
                    groups: 1,
                    options: Conv2dOptions::new().padding(Padding::Same),
                    is_signal: $is_signal,
                    transposed: $transposed,
                };
                let weight = geometry.parameter(concat!(stringify!($name), "::new"), geometry.weight_shape());
                Self { weight, bias: None, geometry, settings: CellSettings::new() }
            }

            /// Adds a bias, which starts like the weight, or drops it.
            #[track_caller]
            pub fn has_bias(self, has_bias: bool) -> Self {
                let shape = vec![self.geometry.channels[1]];
                let bias = if has_bias { Some(self.geometry.parameter("has_bias", shape)) } else { None };
                Self { bias, settings: self.settings.fork(), ..self }
            }

            /// The step from one window to the next.
            pub fn stride(mut self, stride: $size) -> Self {
                self.geometry.options = self.geometry.options.stride($pair(stride));
                Self { settings: self.settings.fork(), ..self }
            }

            /// The step from one tap of the kernel to the next.
            pub fn dilation(mut self, dilation: $size) -> Self {
                self.geometry.options = self.geometry.options.dilation($pair(dilation));
                Self { settings: self.settings.fork(), ..self }
            }

            /// A [`Padding`], or a number of elements for each side.
            pub fn padding(mut self, padding: impl Into<Padding>) -> Self {
                self.geometry.options = self.geometry.options.padding($padding(padding.into()));
                Self { settings: self.settings.fork(), ..self }
            }

            /// Convolves this many groups of channels apart. The parameters start afresh.
            #[track_caller]
            pub fn groups(self, groups: usize) -> Self {
                let geometry = Geometry { groups, options: self.geometry.options.groups(groups), ..self.geometry };
                let weight = geometry.parameter(concat!(stringify!($name), "::groups"), geometry.weight_shape());
                Self { weight, bias: None, geometry, settings: self.settings }.has_bias(self.bias.is_some())
            }

            initialisers!();
        }

        impl Construct for $name {
            #[track_caller]
            fn construct(&self, x: &Tensor) -> Tensor {
                self.geometry.apply(stringify!($name), x, &self.weight.value(), self.bias.as_ref().map(Parameter::value).as_ref())
            }
        }
    )*};
}

pub(super) fn flat(size: usize) -> [usize; 2] {
    [1, size]
}

convolutions! {
    /// A 2-D convolution: [`ops::conv2d`] with its own parameters.
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// let conv = nn::Conv2d::new(3, 16, 3).stride(2).padding(1).has_bias(true);
    /// assert_eq!(conv.call(&Tensor::zeros([8, 3, 32, 32])).shape().to_vec(), [8, 16, 16, 16]);
    /// ```
    Conv2d(impl Pair, Pair::pair, Padding::from, false, None) "[out_channels, in_channels / groups, height, width]";
    /// As [`Conv2d`], over signals `[batch, channels, length]`.
    Conv1d(usize, flat, along_signal, true, None) "[out_channels, in_channels / groups, length]";
    /// [`ops::conv_transpose2d`] with its own parameters.
    #[doc(alias = "ConvTranspose2d")]
    Conv2dTranspose(impl Pair, Pair::pair, Padding::from, false, Some([0; 2])) "[in_channels, out_channels / groups, height, width]";
    /// As [`Conv2dTranspose`], over signals `[batch, channels, length]`.
    #[doc(alias = "ConvTranspose1d")]
    Conv1dTranspose(usize, flat, along_signal, true, Some([0; 2])) "[in_channels, out_channels / groups, length]";
}

impl Conv2dTranspose {
    /// More pixels at the bottom and the right of the result: fewer than the stride, and none with [`Padding::Same`].
    pub fn output_padding(mut self, pixels: impl Pair) -> Self {
        self.geometry.transposed = Some(pixels.pair());
        Self { settings: self.settings.fork(), ..self }
    }
}

impl Conv1dTranspose {
    /// More elements at the end of the result: fewer than the stride, and none with [`Padding::Same`].
    pub fn output_padding(mut self, elements: usize) -> Self {
        self.geometry.transposed = Some([0, elements]);
        Self { settings: self.settings.fork(), ..self }
    }
}
