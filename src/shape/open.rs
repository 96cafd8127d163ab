//! The size that is left open in a shape.

use super::guards::{at_most, equal, example, show};
use super::{AxisList, Size, Sizes, product};
use crate::error::{Result, ensure};

/// Whether the size is the -1 that stands for "whatever fits".
pub(crate) fn is_open(size: &Size) -> bool {
    example(size) < 0 && equal(size, &Size::Const(-1))
}

/// The shape, with its -1 replaced so that it holds `len` elements.
pub(crate) fn fill_in(mut shape: Sizes, len: &Size) -> Result<Sizes> {
    let open: AxisList = (0..shape.len()).filter(|&axis| is_open(&shape[axis])).collect();
    ensure!(open.len() <= 1, Shape, "the shape {} has more than one -1", show(&shape));
    if let Some(&axis) = open.first() {
        let others = product(shape[..axis].iter().chain(&shape[axis + 1..]));
        ensure!(
            at_most(&Size::ONE, &others),
            Shape,
            "the -1 in {} is open, because the other sizes hold nothing; spell it out",
            show(&shape)
        );
        let size = len.floor_div(&others);
        ensure!(equal(&(&size * &others), len), Shape, "cannot arrange {len} elements as {}", show(&shape));
        shape[axis] = size;
    }
    Ok(shape)
}
