//! Reading and adding at positions that an array of indices gives along one axis. A list of indices is treated as an
//! array of them that is broadcast along the other axes, so two kernels serve all four operations.

mod gather;
mod scatter;
#[cfg(test)]
mod tests;

use super::axes::{Axes, Axis};
use super::chain::Strides;
use super::kernel::{Address, Kernel, Operand};
use super::simd::Level;
use crate::error::{Result, ensure};
use gather::Gather;
use scatter::Scatter;

/// Inputs: an array and a list of `I64` indices. The output has the array's slices at those indices.
pub(crate) fn select(_: Level, axis: usize, inputs: &[Operand], output: Operand) -> impl Kernel + use<> {
    Gather::new(axis, inputs, &along(axis, inputs[1], output.shape.len()), output)
}

/// Inputs: an array and `I64` indices with the output's shape, which is the array's off the axis.
pub(crate) fn gather(_: Level, axis: usize, inputs: &[Operand], output: Operand) -> impl Kernel + use<> {
    Gather::new(axis, inputs, inputs[1].strides, output)
}

/// Inputs: a base, a list of `I64` indices, and updates with one slice for each index. Repeats accumulate.
pub(crate) fn add(level: Level, axis: usize, inputs: &[Operand], output: Operand) -> impl Kernel + use<> {
    Scatter::new(level, axis, inputs, &along(axis, inputs[1], output.shape.len()))
}

/// Inputs: a base, `I64` indices, and updates with the shape of the indices. Repeats accumulate.
pub(crate) fn scatter_add(level: Level, axis: usize, inputs: &[Operand], _: Operand) -> impl Kernel + use<> {
    Scatter::new(level, axis, inputs, inputs[1].strides)
}

/// The strides that lay a list along one axis and broadcast it along the others.
fn along(axis: usize, list: Operand, rank: usize) -> Strides {
    (0..rank).map(|other| if other == axis { list.strides[0] } else { 0 }).collect()
}

/// The axis that indices point into, and how to reach them all.
struct Target {
    axis: usize,
    len: usize,
    stride: isize,
    index_lines: Axes,
    index_line: Axis,
}

impl Target {
    /// Also gives the strides of `array` with zero on the axis, which the indices take over.
    fn new(axis: usize, array: Operand, indices: Operand) -> (Self, Strides) {
        let mut strides = Strides::from_slice(array.strides);
        let stride = std::mem::take(&mut strides[axis]);
        let mut index_lines = Axes::in_memory_order(indices.shape, &[indices.strides]);
        let index_line = index_lines.pop();
        (Self { axis, len: array.shape[axis], stride, index_lines, index_line }, strides)
    }

    /// # Safety
    /// `indices` is valid for the operand.
    unsafe fn check(&self, indices: Address) -> Result<()> {
        let (Self { axis, len, .. }, step) = (self, self.index_line.strides[0]);
        let mut walk = self.index_lines.walk(0);
        for _ in 0..self.index_lines.len() {
            let first = walk.offsets()[0];
            for position in 0..self.index_line.len as isize {
                // SAFETY: the position is within the operand.
                let index = unsafe { *indices.cast::<i64>().offset(first + position * step) };
                let inside = (0..*len as i64).contains(&index);
                ensure!(inside, Index, "index {index} is out of range for axis {axis} of size {len}");
            }
            walk.advance();
        }
        Ok(())
    }

    /// The offset in elements for an index that is in range.
    #[inline(always)]
    fn offset(&self, index: i64) -> isize {
        index as isize * self.stride
    }
}
