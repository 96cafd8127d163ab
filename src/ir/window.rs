//! The geometry of a window that slides over the last two axes of an image, for convolution and pooling.

/// Output position `o` and tap `t` meet at input position `o * stride + t * dilation - before`. Each array is
/// `[height, width]`. Positions outside the image are padding: zero to a convolution, and never the maximum.
/// `P` is the type of the padding, which in a graph can depend on the image's size.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Window<P = usize> {
    pub kernel: [usize; 2],
    pub stride: [usize; 2],
    pub dilation: [usize; 2],
    pub before: [P; 2],
    pub after: [P; 2],
}
