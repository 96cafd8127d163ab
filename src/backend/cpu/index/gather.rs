//! Reading at indices, one line of the output at a time.

use super::Target;
use crate::backend::cpu::axes::{Axes, Axis};
use crate::backend::cpu::kernel::{Address, Kernel, Operand};
use crate::backend::cpu::threads;
use crate::error::Result;
use std::ops::Range;

pub(super) struct Gather {
    target: Target,
    element: usize,
    /// The output's axes, with the strides of the array and of the indices.
    lines: Axes,
    line: Axis,
}

impl Gather {
    pub fn new(axis: usize, inputs: &[Operand], index_strides: &[isize], output: Operand) -> Self {
        let (target, strides) = Target::new(axis, inputs[0], inputs[1]);
        let mut lines = Axes::merged(output.shape, &[&strides, index_strides]);
        Self { target, element: output.dtype.size(), line: lines.pop(), lines }
    }

    /// Whether a line of the output is a contiguous stretch of the array.
    fn copies_lines(&self) -> bool {
        self.line.len > 0 && self.line.strides[..] == [1, 0]
    }

    unsafe fn read<T: Copy>(&self, inputs: &[Address], output: Address, lines: Range<usize>) {
        let (len, step, index_step) = (self.line.len, self.line.strides[0], self.line.strides[1]);
        let (mut walk, copies_lines) = (self.lines.walk(lines.start), self.copies_lines());
        for line in lines {
            // SAFETY: the line is within all three operands, and its indices have been checked.
            unsafe {
                let from = inputs[0].cast::<T>().offset(walk.offsets()[0]);
                let indices = inputs[1].cast::<i64>().offset(walk.offsets()[1]);
                let to = output.cast::<T>().add(line * len);
                if copies_lines {
                    to.copy_from_nonoverlapping(from.offset(self.target.offset(*indices)), len);
                } else {
                    for position in 0..len as isize {
                        let offset = self.target.offset(*indices.offset(position * index_step));
                        to.offset(position).write(*from.offset(position * step + offset));
                    }
                }
            }
            walk.advance();
        }
    }
}

impl Kernel for Gather {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        // SAFETY: the contract of `Kernel`.
        unsafe { self.target.check(inputs[1])? };
        let read = match self.element {
            1 => Self::read::<u8>,
            2 => Self::read::<u16>,
            4 => Self::read::<u32>,
            _ => Self::read::<u64>,
        };
        let (lines, grain) = (self.lines.len(), if self.copies_lines() { 1 << 15 } else { 1 << 13 });
        let tasks = threads::tasks_for(lines * self.line.len, grain).min(lines);
        // SAFETY: the indices are in range, and tasks have different lines.
        threads::run(tasks, &|task| unsafe { read(self, inputs, outputs[0], threads::share(lines, task, tasks)) });
        Ok(())
    }
}
