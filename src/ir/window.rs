//! The geometry of a window that slides over the last two axes of an image, for convolution and pooling.

use crate::error::{Error, Result, ensure};
use crate::shape::{Size, guards};

/// Output position `o` and tap `t` meet at input position `o * stride + t * dilation - before`. Each array is
/// `[height, width]`. Positions outside the image are padding: zero to a convolution, and never the maximum.
/// `P` is the type of the padding, which in a graph can depend on the image's size.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Window<P = usize> {
    pub kernel: [usize; 2],
    pub stride: [usize; 2],
    pub dilation: [usize; 2],
    pub before: [P; 2],
    pub after: [P; 2],
}

impl<P> Window<P> {
    pub fn map<Q>(&self, padding: impl Fn(&P) -> Q) -> Window<Q> {
        let (before, after) = (self.before.each_ref().map(&padding), self.after.each_ref().map(&padding));
        Window { kernel: self.kernel, stride: self.stride, dilation: self.dilation, before, after }
    }

    /// The input positions from the first tap to the last.
    pub fn reach(&self, axis: usize) -> i64 {
        ((self.kernel[axis] - 1) * self.dilation[axis] + 1) as i64
    }
}

impl Window<Size> {
    /// The height and width of the output for an image of this height and width.
    pub fn output(&self, image: &[Size]) -> Result<[Size; 2]> {
        let along = |axis: usize| {
            let padded = &(&image[axis] + &self.before[axis]) + &self.after[axis];
            let (reach, side) = (self.reach(axis), ["height", "width"][axis]);
            ensure!(
                guards::at_most(&reach.into(), &padded),
                Shape,
                "the window spans {reach} pixels, but the image's {side} is {padded} with its padding; \
                 use a smaller kernel or more padding"
            );
            Ok::<_, Error>(&(&padded - reach).floor_div(&self.stride[axis].into()) + 1)
        };
        Ok([along(0)?, along(1)?])
    }
}
