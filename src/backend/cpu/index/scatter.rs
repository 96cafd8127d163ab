//! Adding updates at indices. Updates that meet are added in their row-major order, whatever the number of threads.

use super::Target;
use crate::backend::cpu::axes::{Axes, Axis};
use crate::backend::cpu::chain::{Chain, row_major};
use crate::backend::cpu::kernel::{Address, Kernel, Operand};
use crate::backend::cpu::loops::{self, LoopInput};
use crate::backend::cpu::simd::Level;
use crate::backend::cpu::threads;
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::Binary;
use std::num::Wrapping;
use std::ops::AddAssign;

pub(super) struct Scatter {
    level: Level,
    target: Target,
    /// The type of the totals, which is wider than the output's for half precision.
    dtype: DType,
    /// From the base to the totals, from the updates to their type, and from the totals to the output.
    start: Chain,
    widen: Chain,
    finish: Chain,
    /// The axes of the updates, with the strides of the totals, of the indices and of the updates.
    lines: Axes,
    line: Axis,
}

impl Scatter {
    pub fn new(level: Level, axis: usize, inputs: &[Operand], index_strides: &[isize]) -> Self {
        let (base, indices, updates) = (inputs[0], inputs[1], inputs[2]);
        let dtype = base.dtype.widened();
        let (target, strides) = Target::new(axis, Operand { strides: &row_major(base.shape), ..base }, indices);
        let (mut start, mut finish) = (Chain::dense(level, base, dtype), Chain::default());
        if start.is_empty() {
            start.copy(level, base);
        }
        finish.cast(level, dtype, base.dtype, base.len());
        let (widen, update_strides) = match updates.dtype == dtype {
            true => (Chain::default(), updates.strides.into()),
            false => (Chain::dense(level, updates, dtype), row_major(updates.shape)),
        };
        let mut lines = Axes::merged(updates.shape, &[&strides, index_strides, &update_strides]);
        Self { level, target, dtype, start, widen, finish, line: lines.pop(), lines }
    }

    unsafe fn add(&self, totals: Address, indices: Address, updates: Address) {
        let add = match (&self.line.strides[..], self.dtype) {
            ([1, 0, 0 | 1], _) if self.line.len >= 8 => Self::add_lines,
            (_, DType::F64) => Self::add_elements::<f64>,
            (_, DType::F32) => Self::add_elements::<f32>,
            (_, DType::I64 | DType::U64) => Self::add_elements::<Wrapping<u64>>,
            (_, DType::I32 | DType::U32) => Self::add_elements::<Wrapping<u32>>,
            (_, DType::I16 | DType::U16) => Self::add_elements::<Wrapping<u16>>,
            _ => Self::add_elements::<Wrapping<u8>>,
        };
        // SAFETY: the caller's promise that the arrays are valid and the indices in range.
        unsafe { add(self, totals, indices, updates) }
    }

    /// For lines that each go to one contiguous place. A task looks at them all, and takes those bound for its own
    /// part of the axis.
    unsafe fn add_lines(&self, totals: Address, indices: Address, updates: Address) {
        let (add, size) = (loops::binary(Binary::Add, self.dtype), self.dtype.size() as isize);
        let tasks = threads::tasks_for(self.lines.len() * self.line.len, 1 << 15);
        threads::run(tasks, &|task| {
            let (range, mut walk) = (threads::share(self.target.len, task, tasks), self.lines.walk(0));
            for _ in 0..self.lines.len() {
                let offsets = walk.offsets();
                // SAFETY: the line is within all three arrays, and no other task adds at its index.
                unsafe {
                    let index = *indices.cast::<i64>().offset(offsets[1]);
                    if range.contains(&(index as usize)) {
                        let total = totals.offset((offsets[0] + self.target.offset(index)) * size);
                        let update =
                            LoopInput { address: updates.offset(offsets[2] * size), scalar: self.line.strides[2] == 0 };
                        add(self.level, total, &[LoopInput::array(total), update, LoopInput::UNUSED], self.line.len);
                    }
                }
                walk.advance();
            }
        });
    }

    unsafe fn add_elements<T: AddAssign + Copy>(&self, totals: Address, indices: Address, updates: Address) {
        let (steps, mut walk) = ([0, 1, 2].map(|array| self.line.strides[array]), self.lines.walk(0));
        for _ in 0..self.lines.len() {
            let first = [0, 1, 2].map(|array| walk.offsets()[array]);
            for position in 0..self.line.len as isize {
                let at = |array: usize| first[array] + position * steps[array];
                // SAFETY: the position is within all three arrays, and its index is in range.
                unsafe {
                    let offset = self.target.offset(*indices.cast::<i64>().offset(at(1)));
                    *totals.cast::<T>().offset(at(0) + offset) += *updates.cast::<T>().offset(at(2));
                }
            }
            walk.advance();
        }
    }
}

impl Kernel for Scatter {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        // SAFETY: the contract of `Kernel`; the indices are checked before they are used.
        unsafe {
            self.target.check(inputs[1])?;
            let (updates, _update_memory) = self.widen.apply(inputs[2])?;
            if self.finish.is_empty() {
                self.start.run(inputs, outputs)?;
                self.add(outputs[0], inputs[1], updates);
                return Ok(());
            }
            let (totals, _total_memory) = self.start.apply(inputs[0])?;
            self.add(totals, inputs[1], updates);
            self.finish.run(&[totals], outputs)
        }
    }
}
