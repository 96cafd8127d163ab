//! Rows of `f32` times a quantised matrix. The rows are rounded to 8 bits, in parts of 32 with a scale each. A lane sums one
//! result, part after part, so a row gets the same bits whatever the other rows and the threads are.

use super::dots::{Dots, with_dots};
use super::formats::{Format, PART_LEN, Part, Reader, WORDS, with_format};
use super::panels::ROWS;
use crate::backend::cpu::gemm::{Matrix, Scratch, blocks};
use crate::backend::cpu::kernel::{Address, Kernel, Operand};
use crate::backend::cpu::simd::{Level, Vector, prefetch, registers, vectorize};
use crate::backend::cpu::threads;
use crate::dtype::DType;
use crate::error::Result;
use pulp::Simd;
use std::mem::MaybeUninit;
use std::ops::Range;

/// The rows that meet a part of the weights once it has been unpacked.
const GROUP: usize = 32;
/// The bytes of weights that a task takes for one group, and for several, which all meet them in the second-level cache.
const TASK_BYTES: [usize; 2] = [64 << 10, 256 << 10];
/// The bytes of weights, times the rows, that are worth handing to another thread.
const GRAIN: usize = 16 << 10;
/// The parts of rows that are worth a thread to round.
const ROUNDING_GRAIN: usize = 128;
/// How far ahead of the weights their cache lines are asked for.
const AHEAD: usize = 4096;
const LINE: usize = 64;

/// A part of one row.
#[derive(Clone, Copy)]
#[repr(C)]
struct Rounded {
    integers: [i32; WORDS],
    scale: f32,
    /// The sum of the integers times minus the format's zero, or of each half if it has two scales. If it has offsets, the second
    /// has the bits of the sum of the elements.
    sums: [i32; 2],
}

#[repr(C, align(64))]
struct Sums([[f32; ROWS]; GROUP]);

pub(in crate::backend::cpu) struct Product {
    level: Level,
    dtype: DType,
    rows: usize,
    depth: usize,
    columns: usize,
    strides: [isize; 2],
}

impl Product {
    /// The inputs are `f32 [rows, depth]` and quantised `[columns, depth]`. The output is row-major.
    pub fn new(level: Level, inputs: &[Operand]) -> Self {
        let (x, weight) = (inputs[0], inputs[1]);
        let (rows, depth, columns) = (x.shape[0], x.shape[1], weight.shape[0]);
        Self { level, dtype: weight.dtype, rows, depth, columns, strides: [x.strides[0], x.strides[1]] }
    }

    fn parts(&self) -> usize {
        self.depth.next_multiple_of(self.dtype.block_len()) / PART_LEN
    }

    /// Each group of rows has them part after part.
    ///
    /// # Safety
    /// `x` is the left operand, and `rounded` has room for all parts of all rows.
    unsafe fn round(&self, x: Matrix, rows: Range<usize>, rounded: *mut Rounded) {
        let (zero, has_two_scales) = with_format!(self.dtype, F => (F::ZERO, F::HAS_TWO_SCALES));
        let (parts, mut padded) = (self.parts(), [0.0; PART_LEN]);
        vectorize!(self.level, |simd| for row in rows {
            let first = row / GROUP * GROUP;
            for part in 0..parts {
                let (len, mut numbers) = (self.depth.saturating_sub(part * PART_LEN), x.at(row, part * PART_LEN));
                let place = first * parts + part * GROUP.min(self.rows - first) + row - first;
                // SAFETY: the caller's promise.
                unsafe {
                    if len < PART_LEN || x.column_stride != 1 {
                        padded.fill(0.0);
                        (0..len.min(PART_LEN)).for_each(|at| padded[at] = *x.at(row, part * PART_LEN + at));
                        numbers = padded.as_mut_ptr();
                    }
                    rounded.add(place).write(round(simd, numbers, zero, has_two_scales));
                }
            }
        });
    }

    /// Multiplies the group of rows that starts at `first` by some panels.
    ///
    /// # Safety
    /// The addresses are those of the rounded rows, the weights and the output.
    #[inline(always)]
    unsafe fn multiply<D: Dots, F: Format>(
        &self,
        dots: D,
        first: usize,
        panels: Range<usize>,
        addresses: [Address; 3],
    ) {
        let ([rounded, weights, out], simd, lanes) = (addresses, dots.simd(), Vector::<D::S>::LANES);
        let (rows, blocks_in_panel) = (GROUP.min(self.rows - first), self.parts() / F::PARTS);
        // Broadcasting an input takes as long as two products, so two vectors share it if there are the registers.
        let width = if registers::<D::S>() >= 32 { 2 } else { 1 };
        let mut sums = MaybeUninit::<Sums>::uninit();
        let sums = sums.as_mut_ptr().cast::<f32>();
        for panel in panels {
            // SAFETY: the caller's promise, and there are sums for a group's rows.
            unsafe {
                (0..rows * ROWS / lanes).for_each(|vector| Vector::splat(simd, 0.0).store(sums.add(vector * lanes)));
                let mut inputs = rounded.cast::<Rounded>().add(first * self.parts()).cast_const();
                for block in
                    (0..blocks_in_panel).map(|block| weights.0.add((panel * blocks_in_panel + block) * F::BYTES))
                {
                    for part in 0..F::PARTS {
                        if first == 0 {
                            let ahead = block.wrapping_add(AHEAD + part * (F::BYTES / F::PARTS));
                            (0..(F::BYTES / F::PARTS).div_ceil(LINE))
                                .for_each(|line| prefetch(ahead.wrapping_add(line * LINE)));
                        }
                        for lane in (0..ROWS / (width * lanes)).map(|turn| turn * width * lanes) {
                            let first = F::part(Reader::new::<F>(simd, block, lane), part);
                            let second = F::part(Reader::new::<F>(simd, block, lane + (width - 1) * lanes), part);
                            for row in 0..rows {
                                let (input, sums) = (inputs.add(row).read(), sums.add(row * ROWS + lane));
                                add_part::<D, F>(dots, &first, &input, Vector::load(simd, sums)).store(sums);
                                if width == 2 {
                                    add_part::<D, F>(dots, &second, &input, Vector::load(simd, sums.add(lanes)))
                                        .store(sums.add(lanes));
                                }
                            }
                        }
                        inputs = inputs.add(rows);
                    }
                }
                for row in 0..rows {
                    let to = out.cast::<f32>().add((first + row) * self.columns + panel * ROWS);
                    for span in blocks(ROWS.min(self.columns - panel * ROWS), lanes) {
                        Vector::load(simd, sums.add(row * ROWS + span.start))
                            .store_up_to(to.add(span.start), span.len());
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn add_part<D: Dots, F: Format>(dots: D, weights: &Part<D::S>, input: &Rounded, sum: Vector<D::S>) -> Vector<D::S> {
    let (Rounded { integers, sums: [bias, other], .. }, scale) = (input, sum.constant(input.scale));
    if F::HAS_TWO_SCALES {
        let front = dots.dot::<F>(&weights.integers[..WORDS / 2], &integers[..WORDS / 2], *bias);
        let back = dots.dot::<F>(&weights.integers[WORDS / 2..], &integers[WORDS / 2..], *other);
        return front.mul_add(weights.scales[0], back * weights.scales[1]).mul_add(scale, sum);
    }
    let dot = dots.dot::<F>(&weights.integers, integers, if F::HAS_OFFSET { 0 } else { *bias });
    let sum = dot.mul_add(weights.scales[0] * scale, sum);
    if F::HAS_OFFSET { weights.offset.mul_add(sum.constant(f32::from_bits(*other as u32)), sum) } else { sum }
}

/// A part with a number that is not finite gets the scale NaN.
///
/// # Safety
/// A whole part is readable at `numbers`.
#[inline(always)]
unsafe fn round<S: Simd>(simd: S, numbers: *const f32, zero: i32, has_two_scales: bool) -> Rounded {
    /// Adding it leaves a small number's nearest integer in the low bits.
    const SHIFT: f32 = (3 << 22) as f32;
    let (lanes, mut peak, mut shifted) = (S::F32_LANES, Vector::splat(simd, 0.0), [0f32; PART_LEN]);
    let (shift, mut halves) = (peak.constant(SHIFT), [peak; 2]);
    // SAFETY: the caller's promise.
    unsafe {
        for at in (0..PART_LEN / lanes).map(|vector| vector * lanes) {
            peak = peak.at_least(Vector::load(simd, numbers.add(at)).abs());
        }
    }
    let peak = simd.reduce_max_f32s(peak.raw);
    let inverse = shift.constant(if peak >= 127.0 * f32::MIN_POSITIVE { 127.0 / peak } else { 0.0 });
    for at in (0..PART_LEN / lanes).map(|vector| vector * lanes) {
        // SAFETY: the caller's promise.
        unsafe {
            let steps = Vector::load(simd, numbers.add(at)) * inverse + shift;
            steps.store(shifted.as_mut_ptr().add(at));
            halves[2 * at / PART_LEN] = halves[2 * at / PART_LEN] + (steps - shift);
        }
    }
    let (total, mut integers) = ((halves[0] + halves[1]).sum(), [0i8; PART_LEN]);
    for (integer, steps) in integers.iter_mut().zip(shifted) {
        *integer = steps.to_bits() as i8;
    }
    let (scale, bias) = (if total.is_nan() { total } else { peak / 127.0 }, -zero * total as i32);
    let first = if has_two_scales { -zero * halves[0].sum() as i32 } else { bias };
    let sums = [first, if has_two_scales { bias - first } else { (scale * total).to_bits() as i32 }];
    Rounded { integers: bytemuck::cast(integers), scale, sums }
}

impl Kernel for Product {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        let (count, panels) = (self.rows.saturating_mul(self.parts()), self.columns.div_ceil(ROWS));
        if self.rows == 0 || panels == 0 {
            return Ok(());
        }
        let scratch = Scratch::new(count.saturating_mul(size_of::<Rounded>() / size_of::<f32>()))?;
        let (rounded, tasks) = (Address::of(scratch.start()), threads::tasks_for(count, ROUNDING_GRAIN).min(self.rows));
        // SAFETY: the caller's promise, and tasks have different rows.
        threads::run(tasks, &|task| unsafe {
            self.round(Matrix::new(inputs[0], self.strides), threads::share(self.rows, task, tasks), rounded.cast())
        });
        let bytes = panels * ROWS * self.dtype.row_bytes(self.depth);
        let threads = threads::tasks_for(bytes.saturating_mul(self.rows), GRAIN);
        let tasks =
            bytes.div_ceil(TASK_BYTES[usize::from(self.rows > GROUP)]).next_multiple_of(threads).clamp(1, panels);
        threads::run(tasks, &|task| {
            for first in (0..self.rows).step_by(GROUP) {
                let (panels, addresses) = (threads::share(panels, task, tasks), [rounded, inputs[1], outputs[0]]);
                // SAFETY: the caller's promise, and tasks have different columns.
                with_dots!(self.level, |dots| with_format!(self.dtype, F => unsafe {
                    self.enter::<_, F>(dots, first, panels, addresses)
                }));
            }
        });
        Ok(())
    }
}

impl Product {
    /// # Safety
    /// As for [`Self::multiply`].
    unsafe fn enter<D: Dots, F: Format>(&self, dots: D, first: usize, panels: Range<usize>, addresses: [Address; 3]) {
        dots.enter(
            #[inline(always)]
            // SAFETY: the caller's promise.
            move || unsafe { self.multiply::<D, F>(dots, first, panels, addresses) },
        );
    }
}
