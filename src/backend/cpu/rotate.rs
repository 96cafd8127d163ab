//! Turns pairs of features, as rotary positions do.

use super::axes::Axes;
use super::kernel::{Address, Kernel, Operand};
use super::simd::{Level, vectorize};
use super::threads;
use crate::error::Result;

/// The elements that are worth handing to another thread.
const GRAIN: usize = 1 << 14;

pub(super) struct Rotate {
    level: Level,
    interleaved: bool,
    rows: Axes,
    pairs: usize,
    /// Each input's stride along a row.
    steps: [isize; 3],
}

impl Rotate {
    /// The inputs are `f32` rows, and for each a cosine and a sine for every pair. The output is row-major.
    pub fn new(level: Level, interleaved: bool, inputs: &[Operand]) -> Self {
        let (last, strides) = (inputs[0].shape.len() - 1, [0, 1, 2].map(|input| inputs[input].strides));
        let rows = Axes::merged_along(0..last, inputs[0].shape, &strides);
        Self { level, interleaved, rows, pairs: inputs[1].shape[last], steps: strides.map(|strides| strides[last]) }
    }
}

/// Pair `i` has the features `i * pitch` and `i * pitch + gap`.
///
/// # Safety
/// The rows have so many pairs, at these steps.
#[inline(always)]
unsafe fn turn(
    [x, cos, sin]: [*const f32; 3],
    steps: [isize; 3],
    out: *mut f32,
    pairs: usize,
    [pitch, gap]: [usize; 2],
) {
    for pair in 0..pairs {
        // SAFETY: the caller's promise.
        unsafe {
            let (first, second) = (pair * pitch, pair * pitch + gap);
            let (a, b) = (*x.offset(first as isize * steps[0]), *x.offset(second as isize * steps[0]));
            let (cos, sin) = (*cos.offset(pair as isize * steps[1]), *sin.offset(pair as isize * steps[2]));
            (*out.add(first), *out.add(second)) = (a * cos - b * sin, b * cos + a * sin);
        }
    }
}

impl Kernel for Rotate {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        let (&Self { pairs, steps, .. }, count) = (self, if self.pairs == 0 { 0 } else { self.rows.len() });
        let tasks = threads::tasks_for(count * 2 * pairs, GRAIN).min(count);
        threads::run(tasks, &|task| {
            let rows = threads::share(count, task, tasks);
            let mut walk = self.rows.walk(rows.start);
            vectorize!(self.level, |_simd| for row in rows {
                let starts = [0, 1, 2]
                    .map(|input| inputs[input].cast::<f32>().wrapping_offset(walk.offsets()[input]).cast_const());
                // SAFETY: the caller's promise, and tasks have different rows. With constant steps, the loop is vectorised.
                unsafe {
                    let out = outputs[0].cast::<f32>().add(row * 2 * pairs);
                    match (steps, self.interleaved) {
                        ([1, 1, 1], true) => turn(starts, [1; 3], out, pairs, [2, 1]),
                        ([1, 1, 1], false) => turn(starts, [1; 3], out, pairs, [1, pairs]),
                        _ => turn(starts, steps, out, pairs, if self.interleaved { [2, 1] } else { [1, pairs] }),
                    }
                }
                walk.advance();
            });
        });
        Ok(())
    }
}
