//! Max and sum pooling of `f32` images `[N, C, H, W]`, and their gradients, with vectors over the batch or the channels.
//! Each pixel of the target gathers from a window of the source, so overlaps and gaps need no special care.

#[cfg(test)]
mod tests;

use super::conv::offset;
use super::conv::sweep::{Direction, Sweep, sweeps};
use super::copy::staging::{BATCH_LAST, CHANNELS_LAST, Staging, suits};
use super::kernel::{Address, Kernel, Operand};
use super::simd::{Level, Vector, vectorize};
use super::threads;
use crate::error::Result;
use crate::ir::Window;
use pulp::Simd;
use std::ops::Range;

/// The elements, read or written, that are worth a thread.
const GRAIN: usize = 1 << 14;
/// The vectors that share one walk over a window.
const UNROLL: usize = 4;

/// Adds up the window.
const SUM: u8 = 0;
/// Takes the window's first maximum or first NaN, and its tap.
const MAX: u8 = 1;
/// Adds up the elements whose own maximum came from this tap.
const ROUTE: u8 = 2;

/// The outputs are the maxima and, if there is a second, their `I32` taps `ky * KW + kx`, with the same strides.
/// Every window holds a real element.
pub(crate) fn max(level: Level, window: &Window, input: Operand, outputs: &[Operand]) -> Pooling<MAX> {
    Pooling::new(level, window, Direction::Forward, input, outputs.get(1).copied(), outputs[0])
}

/// The inputs are the gradient of the maxima and their taps.
pub(crate) fn max_gradient(level: Level, window: &Window, inputs: &[Operand], output: Operand) -> Pooling<ROUTE> {
    Pooling::new(level, window, Direction::Backward, inputs[0], Some(inputs[1]), output)
}

pub(crate) fn sum(level: Level, window: &Window, input: Operand, output: Operand) -> Pooling<SUM> {
    Pooling::new(level, window, Direction::Forward, input, None, output)
}

pub(crate) fn sum_gradient(level: Level, window: &Window, input: Operand, output: Operand) -> Pooling<SUM> {
    Pooling::new(level, window, Direction::Backward, input, None, output)
}

pub(crate) struct Pooling<const OPERATION: u8> {
    level: Level,
    tasks: usize,
    kernel_width: usize,
    /// The sizes of the axis that vectors do not run along, and of the one that they do.
    planes: usize,
    len: usize,
    plane_axis: usize,
    sweeps: [Sweep; 2],
    source: Staging,
    taps: Option<Staging>,
    target: Staging,
}

/// Something for the source, the taps and the target.
#[derive(Clone, Copy)]
struct Arrays<T> {
    source: T,
    taps: T,
    target: T,
}

impl<const OPERATION: u8> Pooling<OPERATION> {
    fn new(
        level: Level,
        window: &Window,
        direction: Direction,
        source: Operand,
        taps: Option<Operand>,
        target: Operand,
    ) -> Self {
        let image = if direction == Direction::Forward { source } else { target };
        let merit =
            |order: [usize; 4]| image.shape[order[3]].min(level.lanes()) * if suits(image, order) { 3 } else { 1 };
        let order = if merit(BATCH_LAST) > merit(CHANNELS_LAST) { BATCH_LAST } else { CHANNELS_LAST };
        Self {
            level,
            tasks: threads::tasks_for(source.len().saturating_add(target.len()), GRAIN),
            kernel_width: window.kernel[1],
            planes: target.shape[order[0]],
            len: target.shape[order[3]],
            plane_axis: order[0],
            sweeps: sweeps(window, direction, source, target),
            source: Staging::new(level, source, order),
            taps: taps.map(|taps| Staging::new(level, taps, order)),
            target: Staging::new(level, target, order),
        }
    }

    /// Computes some rows of the target, counted over all planes.
    ///
    /// # Safety
    /// `arrays` are the staged operands.
    #[inline(always)]
    unsafe fn run_lines<S: Simd>(&self, simd: S, arrays: Arrays<Address>, lines: Range<usize>) {
        let strides = |staging: &Staging| [self.plane_axis, 2, 3].map(|axis| staging.strides[axis]);
        let (source, target) = (strides(&self.source), strides(&self.target));
        let (taps, [down, across]) = (self.taps.as_ref().map_or([0; 3], strides), &self.sweeps);
        let steps = |strides: [isize; 3]| [down.source_step * strides[1], across.source_step * strides[2]];
        let mut walk = Walk {
            counts: [0; 2],
            source_steps: steps(source),
            taps_steps: steps(taps),
            tap: 0,
            tap_steps: [down.tap_step * self.kernel_width, across.tap_step],
            keeps_taps: self.taps.is_some(),
        };
        for line in lines {
            let (plane, y) = (line / down.reaches.len(), line % down.reaches.len());
            let vertical = down.reaches[y];
            for (x, horizontal) in across.reaches.iter().enumerate() {
                (walk.counts, walk.tap) =
                    ([vertical.taps, horizontal.taps], vertical.tap * self.kernel_width + horizontal.tap);
                let (from, to) = ([plane, vertical.source, horizontal.source], [plane, y, x]);
                let pixel = Arrays {
                    source: arrays.source.cast::<f32>().wrapping_offset(offset(from, source)),
                    taps: arrays
                        .taps
                        .cast::<f32>()
                        .wrapping_offset(offset(if OPERATION == MAX { to } else { from }, taps)),
                    target: arrays.target.cast::<f32>().wrapping_offset(offset(to, target)),
                };
                let mut first = 0;
                // SAFETY: the reaches keep the walk within the source, and the lanes stay within `len`.
                unsafe {
                    while first + UNROLL * S::F32_LANES <= self.len {
                        walk.run::<S, OPERATION, UNROLL>(simd, pixel, first, S::F32_LANES);
                        first += UNROLL * S::F32_LANES;
                    }
                    while first < self.len {
                        walk.run::<S, OPERATION, 1>(simd, pixel, first, S::F32_LANES.min(self.len - first));
                        first += S::F32_LANES;
                    }
                }
            }
        }
    }
}

impl<const OPERATION: u8> Kernel for Pooling<OPERATION> {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        let lines = self.planes * self.sweeps[0].reaches.len();
        if lines == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise covers the operands, and tasks take different lines.
        unsafe {
            let (source, target) = (self.source.read(inputs[0])?, self.target.reserve(outputs[0])?);
            let stage = |taps: &Staging| if OPERATION == MAX { taps.reserve(outputs[1]) } else { taps.read(inputs[1]) };
            let taps = self.taps.as_ref().map(stage).transpose()?;
            let arrays = Arrays {
                source: source.address,
                taps: taps.as_ref().unwrap_or(&target).address,
                target: target.address,
            };
            threads::run(self.tasks, &|task| {
                vectorize!(self.level, |simd| self.run_lines(simd, arrays, threads::share(lines, task, self.tasks)))
            });
            if let (MAX, Some(staging), Some(taps)) = (OPERATION, &self.taps, taps) {
                staging.write_back(taps, outputs[1]);
            }
            self.target.write_back(target, outputs[0]);
        }
        Ok(())
    }
}

/// The taps that one pixel reaches, down and across.
struct Walk {
    counts: [usize; 2],
    source_steps: [isize; 2],
    taps_steps: [isize; 2],
    /// The number of the first tap, and how it grows.
    tap: usize,
    tap_steps: [usize; 2],
    keeps_taps: bool,
}

impl Walk {
    /// Computes `VECTORS` vectors of `lanes` lanes each, from element `first` of the pixel on.
    /// Taps travel as the bits of floats.
    ///
    /// # Safety
    /// Those elements are valid at every step from `pixel`.
    #[inline(always)]
    unsafe fn run<S: Simd, const OPERATION: u8, const VECTORS: usize>(
        &self,
        simd: S,
        pixel: Arrays<*mut f32>,
        first: usize,
        lanes: usize,
    ) {
        let number = |tap: usize| f32::from_bits(tap as u32);
        let zero = simd.splat_f32s(0.0);
        let mut values = [simd.splat_f32s(if OPERATION == MAX { f32::NEG_INFINITY } else { 0.0 }); VECTORS];
        let mut winners = [simd.splat_f32s(number(self.tap)); VECTORS];
        for i in 0..self.counts[0] {
            // Each row of the window has its own sum, which keeps a large window accurate.
            let mut sums = [zero; VECTORS];
            for j in 0..self.counts[1] {
                let tap = simd.splat_f32s(number(self.tap + i * self.tap_steps[0] + j * self.tap_steps[1]));
                for vector in 0..VECTORS {
                    let lane = (first + vector * S::F32_LANES) as isize;
                    // SAFETY: the caller's promise.
                    let element = unsafe {
                        Vector::load_up_to(
                            simd,
                            pixel.source.wrapping_offset(offset([i, j], self.source_steps) + lane),
                            lanes,
                        )
                        .raw
                    };
                    if OPERATION == MAX {
                        // The best so far loses if it is a number, and the element is not less or equal.
                        let best = values[vector];
                        let wins =
                            simd.xor_m32s(simd.equal_f32s(best, best), simd.less_than_or_equal_f32s(element, best));
                        values[vector] = simd.select_f32s(wins, element, best);
                        winners[vector] = simd.select_f32s(wins, tap, winners[vector]);
                    } else if OPERATION == ROUTE {
                        // SAFETY: the caller's promise.
                        let winner = unsafe {
                            Vector::load_up_to(
                                simd,
                                pixel.taps.wrapping_offset(offset([i, j], self.taps_steps) + lane),
                                lanes,
                            )
                            .raw
                        };
                        let won = simd.equal_u32s(bytemuck::cast(winner), bytemuck::cast(tap));
                        values[vector] = simd.add_f32s(values[vector], simd.select_f32s(won, element, zero));
                    } else {
                        sums[vector] = simd.add_f32s(sums[vector], element);
                    }
                }
            }
            if OPERATION == SUM {
                for (value, sum) in values.iter_mut().zip(sums) {
                    *value = simd.add_f32s(*value, sum);
                }
            }
        }
        for vector in 0..VECTORS {
            let lane = first + vector * S::F32_LANES;
            // SAFETY: the caller's promise.
            unsafe {
                Vector { simd, raw: values[vector] }.store_up_to(pixel.target.wrapping_add(lane), lanes);
                if OPERATION == MAX && self.keeps_taps {
                    Vector { simd, raw: winners[vector] }.store_up_to(pixel.taps.wrapping_add(lane), lanes);
                }
            }
        }
    }
}
