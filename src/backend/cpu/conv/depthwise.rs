//! Depthwise windows of the usual widths, with vectors over the channels. Neighbours in a line of the target are summed together,
//! so an element of the source is loaded once for all of them.

use super::channels::{Panels, Schedule};
use super::sweep::Direction;
use super::{Arrays, Filters, Gather, at, offset};
use crate::backend::cpu::simd::{Level, Vector, vectorize};
use crate::backend::cpu::threads;
use crate::ir::Window;
use pulp::Simd;
use std::ops::Range;

/// Those that are summed together.
const PIXELS: usize = 8;

type Run = unsafe fn(&Depthwise, &Gather, &Arrays, Range<usize>, Range<usize>);

pub(super) struct Depthwise {
    /// One for all channels.
    pub panels: Panels,
    /// The padding before a line of the source, and the pixels in one.
    before: usize,
    source_width: usize,
    run: Run,
}

impl Depthwise {
    pub fn new(
        level: Level,
        window: &Window,
        direction: Direction,
        filters: Filters,
        source_width: usize,
    ) -> Option<Self> {
        let run: Run = match (window.kernel[1], window.stride[1], window.dilation[1]) {
            (3, 1, 1) => Self::run_with::<3, 1>,
            (3, 2, 1) => Self::run_with::<3, 2>,
            (5, 1, 1) => Self::run_with::<5, 1>,
            (5, 2, 1) => Self::run_with::<5, 2>,
            (7, 1, 1) => Self::run_with::<7, 1>,
            _ => return None,
        };
        let panels = Panels::of_width(filters, filters.groups);
        (direction == Direction::Forward && filters.is_depthwise() && filters.groups >= level.lanes()).then_some(Self {
            panels,
            before: window.before[1],
            source_width,
            run,
        })
    }

    /// # Safety
    /// `arrays` are valid for `gather`, whose images have their channels innermost, and hold packed weights.
    pub unsafe fn run(&self, gather: &Gather, arrays: Arrays) {
        let (lines, tasks) = (gather.batch * gather.sweeps[0].reaches.len(), gather.filters.tasks(gather.pixels()));
        let vectors = gather.filters.groups / gather.level.lanes();
        // The layers around it share their work in the same way, and leave each part in one core's cache.
        let by_channels = Schedule::prefers_columns(gather.pixels(), gather.filters.groups) && vectors >= tasks;
        threads::run(tasks, &|task| {
            let share = |len, is_shared| if is_shared { threads::share(len, task, tasks) } else { 0..len };
            // SAFETY: the caller's promise, and tasks take different lines or channels.
            unsafe { (self.run)(self, gather, &arrays, share(lines, !by_channels), share(vectors, by_channels)) }
        });
    }

    /// Computes some lines of the target, counted over all images, on this thread.
    ///
    /// # Safety
    /// As for [`Self::run`], for those lines and the ones that they reach.
    pub unsafe fn run_lines(&self, gather: &Gather, arrays: Arrays, lines: Range<usize>) {
        // SAFETY: the caller's promise.
        unsafe { (self.run)(self, gather, &arrays, lines, 0..gather.filters.groups / gather.level.lanes()) }
    }

    /// The last of all `vectors` brings the channels that are left over.
    unsafe fn run_with<const TAPS: usize, const STRIDE: usize>(
        &self,
        gather: &Gather,
        arrays: &Arrays,
        lines: Range<usize>,
        vectors: Range<usize>,
    ) {
        // SAFETY: the caller's promise.
        vectorize!(gather.level, |simd| unsafe {
            self.run_vectors::<_, TAPS, STRIDE>(simd, gather, *arrays, lines, vectors)
        })
    }

    #[inline(always)]
    unsafe fn run_vectors<S: Simd, const TAPS: usize, const STRIDE: usize>(
        &self,
        simd: S,
        gather: &Gather,
        arrays: Arrays,
        lines: Range<usize>,
        vectors: Range<usize>,
    ) {
        let ([down, across], lanes, channels) = (&gather.sweeps, S::F32_LANES, gather.filters.groups);
        let ([source, target], zero) = ([gather.source.strides, gather.target.strides], Vector::splat(simd, 0.0));
        let (height, width, taps) = (down.reaches.len(), across.reaches.len(), self.panels.tap_strides(gather.filters));
        let end = if vectors.end == channels / lanes { channels.div_ceil(lanes) } else { vectors.end };
        for line in lines {
            let (image, y) = (line / height, line % height);
            let (reach, weights) = (down.reaches[y], at(arrays.weights, down.reaches[y].tap as isize * taps[0]));
            for x in (0..width).step_by(PIXELS) {
                let first = (x * STRIDE).wrapping_sub(self.before);
                let corner = offset([image, 0, reach.source, 0], source) + (first as isize).wrapping_mul(source[3]);
                // A last vector that is not whole goes back over some channels.
                for channel in (vectors.start..end).map(|vector| (vector * lanes).min(channels - lanes)) {
                    // SAFETY: the reach keeps to the source's lines, and only the pixels that those have are read.
                    unsafe {
                        let mut sums = [zero; PIXELS];
                        if let Some(bias) = arrays.bias {
                            sums = [Vector::load(simd, at(bias, channel as isize)); PIXELS];
                        }
                        for row in 0..reach.taps as isize {
                            let from =
                                at(arrays.source, corner + row * down.source_step * source[2] + channel as isize);
                            let mut factors = [zero; TAPS];
                            for (tap, factor) in (0..).zip(&mut factors) {
                                *factor =
                                    Vector::load(simd, weights.offset(row * taps[0] + tap * taps[1]).add(channel));
                            }
                            self.add_line::<S, TAPS, STRIDE>(&mut sums, factors, (from, source[3]), first);
                        }
                        let finish = arrays.finish.of_channels(simd, channel, lanes);
                        finish.store(
                            sums,
                            width - x,
                            arrays.target,
                            [offset([image, channel, y, x], target), target[3]],
                        );
                    }
                }
            }
        }
    }

    /// Adds the terms from one line of the source, whose pixel `first` would be at `from`. That may be padding.
    #[inline(always)]
    unsafe fn add_line<S: Simd, const TAPS: usize, const STRIDE: usize>(
        &self,
        sums: &mut [Vector<S>; PIXELS],
        factors: [Vector<S>; TAPS],
        (from, step): (*mut f32, isize),
        first: usize,
    ) {
        macro_rules! columns {
            ($($column:literal)*) => {$(
                if $column < (PIXELS - 1) * STRIDE + TAPS && first.wrapping_add($column) < self.source_width {
                    // SAFETY: the line has this pixel.
                    let element = unsafe { Vector::load(factors[0].simd, from.wrapping_offset($column * step)) };
                    for (pixel, sum) in sums.iter_mut().enumerate() {
                        if let Some(&factor) = factors.get(usize::wrapping_sub($column, pixel * STRIDE)) {
                            *sum = element.mul_add(factor, *sum);
                        }
                    }
                }
            )*};
        }
        const { assert!((PIXELS - 1) * STRIDE + TAPS <= 19) };
        columns!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18);
    }
}
