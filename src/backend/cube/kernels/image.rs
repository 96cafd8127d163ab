//! Finding the pixels under a window, for convolution and pooling.

use crate::backend::cube::code::{Code, Val, Word};
use crate::backend::cube::launch::{Call, check_count};
use crate::backend::cube::view::View;
use crate::error::Result;
use crate::ir::Window;

/// Which way a kernel looks through a window. Either way, the pixel that it wants is `position * pace + tap * reach
/// + start`, which backwards must still be divided by the stride.
#[derive(Clone, Copy)]
pub struct Sight<'w> {
    pub window: &'w Window,
    /// From a pixel of the images to the outputs whose windows hold it.
    pub is_backward: bool,
}

impl Sight<'_> {
    pub fn pace(self, axis: usize) -> i64 {
        if self.is_backward { 1 } else { self.window.stride[axis] as i64 }
    }

    pub fn reach(self, axis: usize) -> i64 {
        self.window.dilation[axis] as i64 * if self.is_backward { -1 } else { 1 }
    }

    /// The last two axes of `source` as arguments.
    pub fn image(self, call: &mut Call, source: &View) -> Result<Image> {
        let Window { stride, before, after, .. } = self.window;
        for axis in 0..2 {
            let extent = source.shape[2 + axis].saturating_mul(if self.is_backward { stride[axis] } else { 1 });
            check_count(extent.saturating_add(before[axis]).saturating_add(after[axis]))?;
        }
        Ok(Image {
            sizes: [2, 3].map(|axis| call.word(source.shape[axis])),
            strides: [2, 3].map(|axis| call.word(source.strides[axis])),
            starts: before.map(|padding| call.word(padding as i64 * if self.is_backward { 1 } else { -1 })),
            divisors: (self.is_backward && *stride != [1, 1]).then(|| stride.map(|stride| call.word(stride))),
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Image {
    sizes: [Word; 2],
    strides: [Word; 2],
    starts: [Word; 2],
    divisors: Option<[Word; 2]>,
}

impl Image {
    /// Whether there is a pixel at `position * pace + tap * reach`, and its offset. A negative coordinate has wrapped
    /// around, and lies past the end.
    pub fn locate<'c>(&self, code: &'c Code, coordinates: [Val<'c>; 2]) -> (Val<'c>, Val<'c>) {
        let [(has_row, row), (has_column, column)] = [0, 1].map(|axis| {
            let (spot, size) = (coordinates[axis] + code.word(self.starts[axis]), code.word(self.sizes[axis]));
            let (exists, pixel) = match self.divisors.map(|divisors| code.word(divisors[axis])) {
                Some(divisor) => {
                    let pixel = spot / divisor;
                    ((pixel * divisor).eq(spot) & pixel.lt(size), pixel)
                }
                None => (spot.lt(size), spot),
            };
            (exists, pixel * code.word(self.strides[axis]))
        });
        (has_row & has_column, row + column)
    }
}
