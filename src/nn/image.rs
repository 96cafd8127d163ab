//! Convolution and pooling layers, for images `[batch, channels, height, width]`.

use super::{Construct, fan_in_bound, uniform};
use crate::error::ensure;
use crate::ops::{self, Conv2dOptions, Padding, Pair, Pool2dOptions};
use crate::tensor::{Tensor, operation};
use crate::{Cell, Parameter};

/// A 2-D convolution. As in MindSpore, it starts with [`Padding::Same`] and without a bias.
///
/// ```
/// # use sporecast::prelude::*;
/// let conv = nn::Conv2d::new(3, 16, 3).stride(2).padding(1).has_bias(true);
/// assert_eq!(conv.call(&Tensor::zeros([8, 3, 32, 32])).shape().to_vec(), [8, 16, 16, 16]);
/// ```
#[derive(Cell, Clone, Debug)]
#[must_use]
pub struct Conv2d {
    /// `[out_channels, in_channels / groups, height, width]`.
    pub weight: Parameter,
    /// `[out_channels]`.
    pub bias: Option<Parameter>,
    in_channels: usize,
    /// That of the weight.
    shape: [usize; 4],
    options: Conv2dOptions,
}

fn bound(shape: [usize; 4]) -> f64 {
    fan_in_bound(shape[1..].iter().fold(1, |fan_in, &size| fan_in.saturating_mul(size)))
}

impl Conv2d {
    /// The weight starts uniform in `±1 / sqrt(fan_in)`, where that is the number of inputs to one output.
    #[track_caller]
    pub fn new(in_channels: usize, out_channels: usize, kernel_size: impl Pair) -> Self {
        let [height, width] = kernel_size.pair();
        let (shape, options) =
            ([out_channels, in_channels, height, width], Conv2dOptions::new().padding(Padding::Same));
        Self { weight: uniform("Conv2d::new", shape, bound(shape)), bias: None, in_channels, shape, options }
    }

    /// Adds a bias, which starts like the weight, or drops it.
    #[track_caller]
    pub fn has_bias(self, has_bias: bool) -> Self {
        Self {
            bias: if has_bias { Some(uniform("Conv2d::has_bias", [self.shape[0]], bound(self.shape))) } else { None },
            ..self
        }
    }

    /// The step from one output pixel to the next.
    pub fn stride(self, stride: impl Pair) -> Self {
        Self { options: self.options.stride(stride), ..self }
    }

    /// The step from one tap of the kernel to the next.
    pub fn dilation(self, dilation: impl Pair) -> Self {
        Self { options: self.options.dilation(dilation), ..self }
    }

    /// The zeros around the image: a [`Padding`], or a number of pixels.
    pub fn padding(self, padding: impl Into<Padding>) -> Self {
        Self { options: self.options.padding(padding), ..self }
    }

    /// Convolves this many groups of channels apart. The parameters start afresh.
    #[track_caller]
    pub fn groups(mut self, groups: usize) -> Self {
        let (inputs, outputs) = (self.in_channels, self.shape[0]);
        self.shape[1] = inputs / groups.max(1);
        self.weight = Parameter::new(operation("Conv2d::groups", &[], || {
            let divides = groups > 0 && inputs % groups == 0 && outputs % groups == 0;
            ensure!(divides, Value, "{inputs} input and {outputs} output channels do not divide into {groups} groups");
            Ok(uniform("", self.shape, bound(self.shape)).value())
        }));
        let has_bias = self.bias.is_some();
        Self { options: self.options.groups(groups), ..self }.has_bias(has_bias)
    }
}

impl Construct for Conv2d {
    #[track_caller]
    fn construct(&self, images: &Tensor) -> Tensor {
        ops::conv2d(images, &self.weight.value(), self.bias.as_ref().map(Parameter::value).as_ref(), &self.options)
    }
}

macro_rules! pools {
    ($($(#[$doc:meta])* $name:ident $function:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Cell, Clone, Copy, Debug)]
        #[must_use]
        pub struct $name {
            options: Pool2dOptions,
        }

        impl $name {
            /// Windows of this size. The stride is the same, not MindSpore's 1, and there is no padding.
            pub fn new(kernel_size: impl Pair) -> Self {
                Self { options: Pool2dOptions::new(kernel_size) }
            }

            /// The step from one window to the next.
            pub fn stride(self, stride: impl Pair) -> Self {
                Self { options: self.options.stride(stride) }
            }

            /// What surrounds the image: a [`Padding`], or a number of pixels.
            pub fn padding(self, padding: impl Into<Padding>) -> Self {
                Self { options: self.options.padding(padding) }
            }
        }

        impl Construct for $name {
            #[track_caller]
            fn construct(&self, images: &Tensor) -> Tensor {
                ops::$function(images, &self.options)
            }
        }
    )*};
}

pools! {
    /// [`ops::max_pool2d`] as a layer.
    MaxPool2d max_pool2d;
    /// [`ops::avg_pool2d`] as a layer.
    AvgPool2d avg_pool2d;
}
