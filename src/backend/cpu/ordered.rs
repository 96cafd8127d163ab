//! Kernels that go through each row in order: running sums and sorting. Their outputs are row-major.

use super::chain::Chain;
use super::kernel::{Address, Kernel, Operand};
use super::memory::Block;
use super::simd::Level;
use super::threads;
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::Extreme;

struct Rows {
    dense: Chain,
    dtype: DType,
    count: usize,
    len: usize,
}

impl Rows {
    fn new(level: Level, input: Operand) -> Self {
        let len = input.shape[input.shape.len() - 1];
        Self {
            dense: Chain::dense(level, input, input.dtype),
            dtype: input.dtype,
            count: input.len() / len.max(1),
            len,
        }
    }

    /// Shares the rows among threads. `work` gets the start of the dense elements, and its rows.
    unsafe fn share(
        &self,
        input: Address,
        grain: usize,
        work: &(dyn Fn(Address, std::ops::Range<usize>) -> Result<()> + Sync),
    ) -> Result<()> {
        // SAFETY: the caller's promise that the input is valid.
        let (input, _memory) = unsafe { self.dense.apply(input)? };
        let tasks = threads::tasks_for(self.count * self.len, grain).min(self.count);
        threads::try_run(tasks.max(1), &|task| work(input, threads::share(self.count, task, tasks.max(1))))
    }
}

pub(super) struct CumulativeSum(Rows);

pub(super) fn cumulative_sum(level: Level, input: Operand) -> CumulativeSum {
    CumulativeSum(Rows::new(level, input))
}

/// # Safety
/// Both addresses have the elements of `row`.
unsafe fn run_along<T: Copy, S: Copy>(
    [from, to]: [Address; 2],
    row: std::ops::Range<usize>,
    mut sum: S,
    add: impl Fn(S, T) -> (S, T),
) {
    for at in row {
        // SAFETY: the caller's promise.
        unsafe {
            let (next, rounded) = add(sum, *from.cast::<T>().add(at));
            to.cast::<T>().add(at).write(rounded);
            sum = next;
        }
    }
}

impl Kernel for CumulativeSum {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        let Rows { dtype, len, .. } = self.0;
        let work = |input, rows: std::ops::Range<usize>| {
            for row in rows.map(|row| row * len..(row + 1) * len) {
                let ends = [input, outputs[0]];
                // SAFETY: the row is within both arrays, and is this task's alone.
                unsafe {
                    match dtype {
                        // An `f32` sum would stop growing after 2^24 ones.
                        DType::F32 => run_along(ends, row, 0.0, |sum, x: f32| {
                            let next = sum + f64::from(x);
                            (next, next as f32)
                        }),
                        DType::F64 => run_along(ends, row, 0.0, |sum, x: f64| (sum + x, sum + x)),
                        _ => run_along(ends, row, 0, |sum: u64, x| (sum.wrapping_add(x), sum.wrapping_add(x))),
                    }
                }
            }
            Ok(())
        };
        // SAFETY: the contract of `Kernel`.
        unsafe { self.0.share(inputs[0], 1 << 14, &work) }
    }
}

pub(super) struct ArgSort {
    rows: Rows,
    extreme: Extreme,
    kept: usize,
}

pub(super) fn arg_sort(level: Level, extreme: Extreme, input: Operand, output: Operand) -> ArgSort {
    ArgSort { rows: Rows::new(level, input), extreme, kept: output.shape[output.shape.len() - 1] }
}

/// Bits whose order is that of the numbers, with one zero and with NaN last.
fn float_key(x: f64) -> u64 {
    let bits = if x.is_nan() { u64::MAX >> 1 } else { (x + 0.0).to_bits() };
    if bits >> 63 == 0 { bits | 1 << 63 } else { !bits }
}

impl ArgSort {
    /// Sorts words that have an element's key above its position. So equal elements keep their order.
    unsafe fn sort<W: Ord + Copy>(
        &self,
        rows: std::ops::Range<usize>,
        output: Address,
        word: impl Fn(usize, u32) -> W,
        position: impl Fn(W) -> u32,
    ) -> Result<()> {
        let (len, kept) = (self.rows.len, self.kept);
        let scratch = Block::new(len * size_of::<W>())?;
        for row in rows.filter(|_| kept > 0) {
            let start = scratch.address().cast::<W>();
            // SAFETY: the block holds `len` words, which are written before they are read. The caller promises that
            // the output has this row.
            unsafe {
                (0..len).for_each(|at| start.add(at).write(word(row * len + at, at as u32)));
                let words = std::slice::from_raw_parts_mut(start, len);
                if kept < len {
                    words.select_nth_unstable(kept);
                }
                words[..kept].sort_unstable();
                (0..kept).for_each(|at| output.cast::<i64>().add(row * kept + at).write(position(words[at]).into()));
            }
        }
        Ok(())
    }
}

impl Kernel for ArgSort {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        let flip = if self.extreme == Extreme::Max { u64::MAX } else { 0 };
        // SAFETY: each element that is read lies in the dense input, and each task has rows of its own.
        let work = |input: Address, rows| unsafe {
            if self.rows.dtype == DType::F32 {
                let key = |x: f32| {
                    let bits = if x.is_nan() { u32::MAX >> 1 } else { (x + 0.0).to_bits() };
                    (if bits >> 31 == 0 { bits | 1 << 31 } else { !bits }) ^ flip as u32
                };
                let word = |at, position| u64::from(key(*input.cast::<f32>().add(at))) << 32 | u64::from(position);
                return self.sort(rows, outputs[0], word, |word| word as u32);
            }
            let key = |bits: u64| match self.rows.dtype {
                DType::F64 => float_key(f64::from_bits(bits)),
                DType::I64 => bits ^ 1 << 63,
                _ => bits,
            };
            self.sort(
                rows,
                outputs[0],
                |at, position| (key(*input.cast::<u64>().add(at)) ^ flip, position),
                |word| word.1,
            )
        };
        // SAFETY: the contract of `Kernel`.
        unsafe { self.rows.share(inputs[0], 1 << 11, &work) }
    }
}
