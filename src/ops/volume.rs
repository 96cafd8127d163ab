//! Convolution over volumes `[batch, channels, depth, height, width]`.

use super::Padding;
use super::image::MOST;
use super::operand::promote;
use super::walk::{MAX_PLANES, Walk, convolve};
use crate::error::ensure;
use crate::shape::Dim;
use crate::tensor::{Tensor, operation};

/// One number for the depth, the height and the width, or a tuple or array with one for each.
pub trait Triple {
    /// Those three.
    #[doc(hidden)]
    fn triple(self) -> [usize; 3];
}

impl Triple for usize {
    fn triple(self) -> [usize; 3] {
        [self; 3]
    }
}

impl Triple for (usize, usize, usize) {
    fn triple(self) -> [usize; 3] {
        self.into()
    }
}

impl Triple for [usize; 3] {
    fn triple(self) -> [usize; 3] {
        self
    }
}

/// What surrounds a volume: a [`Triple`] for both sides, or a [`Padding`], whose pixels leave the depth alone.
pub trait Padding3d {
    /// The elements before and after each axis, or `None` for [`Padding::Same`].
    #[doc(hidden)]
    fn amounts(self) -> Option<[[usize; 2]; 3]>;
}

impl<T: Triple> Padding3d for T {
    fn amounts(self) -> Option<[[usize; 2]; 3]> {
        Some(self.triple().map(|amount| [amount; 2]))
    }
}

impl Padding3d for Padding {
    fn amounts(self) -> Option<[[usize; 2]; 3]> {
        match self {
            Self::Same => None,
            Self::Valid => 0.amounts(),
            Self::Pad([top, bottom, left, right]) => Some([[0; 2], [top, bottom], [left, right]]),
        }
    }
}

/// Settings for [`conv3d`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Conv3dOptions {
    stride: [usize; 3],
    dilation: [usize; 3],
    padding: Option<[[usize; 2]; 3]>,
    pub(crate) groups: usize,
}

impl Default for Conv3dOptions {
    fn default() -> Self {
        Self::new()
    }
}

impl Conv3dOptions {
    /// Stride 1, no dilation, no padding and one group.
    pub const fn new() -> Self {
        Self { stride: [1; 3], dilation: [1; 3], padding: Some([[0; 2]; 3]), groups: 1 }
    }

    /// The step from one window to the next.
    pub fn stride(self, stride: impl Triple) -> Self {
        Self { stride: stride.triple(), ..self }
    }

    /// The step from one tap of the kernel to the next.
    pub fn dilation(self, dilation: impl Triple) -> Self {
        Self { dilation: dilation.triple(), ..self }
    }

    /// The zeros around the volume.
    pub fn padding(self, padding: impl Padding3d) -> Self {
        Self { padding: padding.amounts(), ..self }
    }

    /// The number of groups of channels that are convolved apart.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }
}

/// As [`conv2d`](super::conv2d), for volumes `[batch, channels, depth, height, width]` and weights `[out_channels,
/// in_channels / groups, depth, height, width]`. It takes one of those for each plane of the kernel.
#[track_caller]
pub fn conv3d(volumes: &Tensor, weight: &Tensor, bias: Option<&Tensor>, options: &Conv3dOptions) -> Tensor {
    operation("conv3d", &Vec::from_iter([volumes, weight].into_iter().chain(bias)), || {
        let (shape, kernel) = (volumes.shape(), weight.shape());
        ensure!(
            [shape.len(), kernel.len()] == [5; 2],
            Shape,
            "the volumes {shape} and the weights {kernel} need 5 axes"
        );
        let kernel = [2, 3, 4].map(|axis| kernel[axis].get());
        for (name, sizes) in [("kernel size", kernel), ("stride", options.stride), ("dilation", options.dilation)] {
            ensure!(
                sizes.iter().all(|size| (1..=MOST).contains(size)),
                Value,
                "the {name} must be from 1 to 2^20, not {sizes:?}"
            );
        }
        ensure!(kernel[0] <= MAX_PLANES, Shape, "the kernel {kernel:?} has more than {MAX_PLANES} planes");
        let walks = [0, 1, 2].map(|at| {
            let walk = Walk {
                kernel: kernel[at],
                stride: options.stride[at],
                dilation: options.dilation[at],
                ..Walk::still()
            };
            let total = walk.same_padding(shape[at + 2]);
            Walk {
                pads: options.padding.map_or([total / 2, total - total / 2], |amounts| amounts[at].map(Dim::from)),
                ..walk
            }
        });
        let dtype = promote(volumes.dtype(), weight.dtype())?;
        let mut sums = convolve(&volumes.widened(), &weight.widened(), &walks, options.groups)?;
        if let Some(bias) = bias {
            let (channels, given) = (weight.dim(0), bias.shape());
            ensure!(given == [channels], Shape, "the bias must have the shape [{channels}], not {given}");
            sums += bias.by_channel(&sums).cast(sums.dtype());
        }
        Ok(if dtype.is_half() { sums.cast(dtype) } else { sums })
    })
}
