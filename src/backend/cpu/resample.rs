//! Weighted sums of slices along one axis, one line of the output at a time. The gradient is such a sum too.

use super::axes::{Axes, Axis};
use super::chain::Strides;
use super::kernel::{Address, Kernel, Operand};
use super::simd::{Level, vectorize};
use super::threads;
use crate::error::{Result, ensure};
use std::ops::Range;

/// The terms that are worth handing to another thread.
const GRAIN: usize = 1 << 15;

/// An offset in the input, and its weight.
type Tap = (isize, f32);

pub(super) struct Resample {
    level: Level,
    /// The output's axes, with its strides, the input's but for the resampled axis, and 1 for that axis alone.
    lines: Axes,
    line: Axis,
    taps: usize,
    new_len: usize,
    old_len: usize,
    stride: isize,
    /// Of the positions and of the weights.
    tap_strides: [[isize; 2]; 2],
    is_gradient: bool,
}

impl Resample {
    /// The inputs are `i64` positions, their `f32` weights, and the `f32` array.
    pub fn new(level: Level, axis: usize, inputs: &[Operand], output: Operand, is_gradient: bool) -> Self {
        let mut strides = Strides::from_slice(inputs[2].strides);
        let stride = std::mem::take(&mut strides[axis]);
        let along = Strides::from_iter((0..strides.len()).map(|other| isize::from(other == axis)));
        let mut lines = Axes::in_memory_order(output.shape, &[output.strides, &strides, &along]);
        let tap_strides = [0, 1].map(|input| [0, 1].map(|axis| inputs[input].strides[axis]));
        let (taps, new_len, old_len) =
            (inputs[0].shape[0], inputs[0].shape[1], if is_gradient { output } else { inputs[2] }.shape[axis]);
        Self { level, line: lines.pop(), lines, taps, new_len, old_len, stride, tap_strides, is_gradient }
    }

    /// Those of each of the output's positions in turn, and how many each has.
    unsafe fn read_taps(&self, inputs: &[Address]) -> Result<(Vec<Tap>, usize)> {
        let read = |index: usize| {
            let (tap, new) = ((index % self.taps) as isize, (index / self.taps) as isize);
            let [position, weight] = self.tap_strides.map(|strides| tap * strides[0] + new * strides[1]);
            // SAFETY: both inputs have this element.
            let (position, weight) =
                unsafe { (*inputs[0].cast::<i64>().offset(position), *inputs[1].cast::<f32>().offset(weight)) };
            let len = self.old_len;
            ensure!((0..len as i64).contains(&position), Index, "index {position} is out of range for a size of {len}");
            Ok((position as usize, new, weight))
        };
        let given = (0..self.taps * self.new_len).map(read).collect::<Result<Vec<_>>>()?;
        if !self.is_gradient {
            return Ok((
                given.iter().map(|&(old, _, weight)| (old as isize * self.stride, weight)).collect(),
                self.taps,
            ));
        }
        let mut lists = vec![Vec::<Tap>::new(); self.old_len];
        for (old, new, weight) in given.into_iter().filter(|&(.., weight)| weight != 0.0) {
            match lists[old].last_mut().filter(|(offset, _)| *offset == new * self.stride) {
                Some((_, sum)) => *sum += weight,
                None => lists[old].push((new * self.stride, weight)),
            }
        }
        let count = lists.iter().map(Vec::len).max().unwrap_or(0);
        let padded = |list: Vec<Tap>| list.into_iter().chain(std::iter::repeat((0, 0.0))).take(count);
        Ok((lists.into_iter().flat_map(padded).collect(), count))
    }

    /// `count` is the number of taps, which the caller makes a constant where it can.
    #[inline(always)]
    unsafe fn write(&self, taps: &[Tap], count: usize, [x, out]: [Address; 2], lines: Range<usize>) {
        let (len, step, mut walk) = (self.line.len, self.line.strides[1], self.lines.walk(lines.start));
        let term = |weight: f32, element: f32| if weight == 0.0 { 0.0 } else { weight * element };
        for _ in lines {
            let &[to, from, new] = walk.offsets() else { unreachable!("there are three strides") };
            // SAFETY: the line is within the output, and the taps have been checked.
            unsafe {
                let (from, to) = (x.cast::<f32>().offset(from), out.cast::<f32>().offset(to));
                let sum = |taps: &[Tap], from: *mut f32| {
                    taps[..count].iter().fold(0.0, |sum, &(offset, weight)| sum + term(weight, *from.offset(offset)))
                };
                let line_taps = &taps[new as usize * count..];
                match (self.line.strides[2], step) {
                    (0, 1) if count <= 4 => {
                        // A copy that the stores cannot alias, so that the loop is vectorised.
                        let mut held = [(0, 0.0); 4];
                        held[..count].copy_from_slice(&line_taps[..count]);
                        (0..len).for_each(|at| to.add(at).write(sum(&held, from.add(at))))
                    }
                    (0, _) => (0..len).for_each(|at| to.add(at).write(sum(line_taps, from.offset(at as isize * step)))),
                    _ => (0..len).for_each(|at| to.add(at).write(sum(&line_taps[at * count..], from))),
                }
            }
            walk.advance();
        }
    }
}

impl Kernel for Resample {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        if self.line.len == 0 {
            return Ok(());
        }
        // SAFETY: the contract of `Kernel`.
        let ((taps, each), arrays, count) =
            (unsafe { self.read_taps(inputs)? }, [inputs[2], outputs[0]], self.lines.len());
        let tasks = threads::tasks_for((count * self.line.len).saturating_mul(each), GRAIN).min(count);
        threads::run(tasks, &|task| {
            let lines = threads::share(count, task, tasks);
            // SAFETY: as above, and tasks have different lines.
            vectorize!(self.level, |_simd| unsafe {
                match each {
                    2 => self.write(&taps, 2, arrays, lines),
                    4 => self.write(&taps, 4, arrays, lines),
                    count => self.write(&taps, count, arrays, lines),
                }
            })
        });
        Ok(())
    }
}
