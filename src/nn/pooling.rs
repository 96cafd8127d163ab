//! Layers that resize images `[batch, channels, height, width]` and signals `[batch, channels, length]`.

use super::Construct;
use super::convolution::{along_signal, as_image, flat};
use crate::ops::{self, Interpolation, Padding, Pair, Pool2dOptions};
use crate::tensor::{Tensor, operation};
use crate::{Cell, CellSettings};

macro_rules! pools {
    ($($(#[$doc:meta])* $name:ident($size:ty, $pair:expr, $padding:expr, $is_signal:literal) $function:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Cell, Clone, Copy, Debug)]
        #[cell(layer)]
        #[must_use]
        pub struct $name {
            options: Pool2dOptions,
        }

        impl $name {
            /// Windows of this size. The stride is the same, not MindSpore's 1, and there is no padding.
            pub fn new(kernel_size: $size) -> Self {
                Self { options: Pool2dOptions::new($pair(kernel_size)) }
            }

            /// The step from one window to the next.
            pub fn stride(self, stride: $size) -> Self {
                Self { options: self.options.stride($pair(stride)) }
            }

            /// A [`Padding`], or a number of elements for each side.
            pub fn padding(self, padding: impl Into<Padding>) -> Self {
                Self { options: self.options.padding($padding(padding.into())) }
            }
        }

        impl Construct for $name {
            #[track_caller]
            fn construct(&self, x: &Tensor) -> Tensor {
                let pool = |images: &Tensor| ops::$function(images, &self.options);
                operation(stringify!($name), &[x], || if $is_signal { as_image(x, pool) } else { Ok(pool(x)) })
            }
        }
    )*};
}

pools! {
    /// [`ops::max_pool2d`] as a layer.
    MaxPool2d(impl Pair, Pair::pair, Padding::from, false) max_pool2d;
    /// [`ops::avg_pool2d`] as a layer.
    AvgPool2d(impl Pair, Pair::pair, Padding::from, false) avg_pool2d;
    /// As [`MaxPool2d`], over signals.
    MaxPool1d(usize, flat, along_signal, true) max_pool2d;
    /// As [`AvgPool2d`], over signals.
    AvgPool1d(usize, flat, along_signal, true) avg_pool2d;
}

fn alone(size: usize) -> [usize; 1] {
    [size]
}

macro_rules! adaptive {
    ($($name:ident($size:ty, $sizes:expr) $function:ident $axes:literal;)*) => {$(
        #[doc = concat!("[`ops::", stringify!($function), "`] over ", $axes, ".")]
        #[derive(Cell, Clone, Debug)]
        #[cell(layer)]
        pub struct $name {
            sizes: Vec<usize>,
            settings: CellSettings,
        }

        impl $name {
            /// For a result of this size.
            pub fn new(output_size: $size) -> Self {
                Self { sizes: $sizes(output_size).to_vec(), settings: CellSettings::new() }
            }
        }

        impl Construct for $name {
            #[track_caller]
            fn construct(&self, x: &Tensor) -> Tensor {
                ops::$function(x, &self.sizes[..])
            }
        }
    )*};
}

adaptive! {
    AdaptiveAvgPool1d(usize, alone) adaptive_avg_pool "the last axis";
    AdaptiveMaxPool1d(usize, alone) adaptive_max_pool "the last axis";
    AdaptiveAvgPool2d(impl Pair, Pair::pair) adaptive_avg_pool "the last two axes";
    AdaptiveMaxPool2d(impl Pair, Pair::pair) adaptive_max_pool "the last two axes";
}

/// [`ops::interpolate`] as a layer, which enlarges every axis after the channels.
#[derive(Cell, Clone, Copy, Debug)]
#[cell(layer)]
pub struct Upsample {
    factor: usize,
    mode: Interpolation,
}

impl Upsample {
    /// For sizes `factor` times as large.
    pub fn new(factor: usize, mode: Interpolation) -> Self {
        Self { factor, mode }
    }
}

impl Construct for Upsample {
    #[track_caller]
    fn construct(&self, x: &Tensor) -> Tensor {
        ops::interpolate(x, Vec::from_iter(x.shape().iter().skip(2).map(|&size| size * self.factor)), self.mode)
    }
}
