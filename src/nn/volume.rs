//! Convolutions over volumes `[batch, channels, depth, height, width]`.

use super::{Construct, by_fan_in, initialisers, parameter};
use crate::error::ensure;
use crate::ops::{self, Conv3dOptions, Padding, Padding3d, Triple};
use crate::tensor::{Tensor, operation};
use crate::{Cell, CellSettings, Parameter};

/// A 3-D convolution: [`ops::conv3d`] with its own parameters.
///
/// ```
/// # use sporecast::prelude::*;
/// let conv = nn::Conv3d::new(1, 4, 3).stride((1, 2, 2)).padding(1);
/// assert_eq!(conv.call(&Tensor::zeros([2, 1, 5, 8, 8])).shape().to_vec(), [2, 4, 5, 4, 4]);
/// ```
#[derive(Cell, Clone, Debug)]
#[cell(layer)]
#[must_use]
pub struct Conv3d {
    /// `[out_channels, in_channels / groups, depth, height, width]`.
    pub weight: Parameter,
    /// `[out_channels]`.
    pub bias: Option<Parameter>,
    /// The output and input channels, and the kernel's sizes.
    sizes: [usize; 5],
    options: Conv3dOptions,
    settings: CellSettings,
}

/// A weight, or with `rank` 1 a bias.
#[track_caller]
fn started(mut sizes: [usize; 5], groups: usize, rank: usize) -> Parameter {
    Parameter::new(operation("Conv3d", &[], || {
        let [outputs, inputs, ..] = sizes;
        let divides = groups > 0 && inputs % groups == 0 && outputs % groups == 0;
        ensure!(divides, Value, "{inputs} input and {outputs} output channels do not divide into {groups} groups");
        sizes[1] /= groups;
        let fan_in = sizes[1..].iter().fold(1usize, |fan_in, &size| fan_in.saturating_mul(size));
        Ok(parameter("Conv3d", &sizes[..rank], by_fan_in(fan_in)).value())
    }))
}

impl Conv3d {
    /// It starts as a [`Conv2d`](super::Conv2d) does: with [`Padding::Same`] and without a bias.
    #[track_caller]
    pub fn new(in_channels: usize, out_channels: usize, kernel_size: impl Triple) -> Self {
        let ([depth, height, width], options) = (kernel_size.triple(), Conv3dOptions::new().padding(Padding::Same));
        let sizes = [out_channels, in_channels, depth, height, width];
        Self { weight: started(sizes, 1, 5), bias: None, sizes, options, settings: CellSettings::new() }
    }

    /// Adds a bias, which starts like the weight, or drops it.
    #[track_caller]
    pub fn has_bias(self, has_bias: bool) -> Self {
        let bias = if has_bias { Some(started(self.sizes, self.options.groups, 1)) } else { None };
        Self { bias, settings: self.settings.fork(), ..self }
    }

    /// The step from one window to the next.
    pub fn stride(self, stride: impl Triple) -> Self {
        Self { options: self.options.stride(stride), settings: self.settings.fork(), ..self }
    }

    /// The step from one tap of the kernel to the next.
    pub fn dilation(self, dilation: impl Triple) -> Self {
        Self { options: self.options.dilation(dilation), settings: self.settings.fork(), ..self }
    }

    /// A [`Padding`], or a number of elements for each side.
    pub fn padding(self, padding: impl Padding3d) -> Self {
        Self { options: self.options.padding(padding), settings: self.settings.fork(), ..self }
    }

    /// Convolves this many groups of channels apart. The parameters start afresh.
    #[track_caller]
    pub fn groups(self, groups: usize) -> Self {
        let has_bias = self.bias.is_some();
        Self { weight: started(self.sizes, groups, 5), options: self.options.groups(groups), ..self }.has_bias(has_bias)
    }

    initialisers!();
}

impl Construct for Conv3d {
    #[track_caller]
    fn construct(&self, x: &Tensor) -> Tensor {
        ops::conv3d(x, &self.weight.value(), self.bias.as_ref().map(Parameter::value).as_ref(), &self.options)
    }
}
