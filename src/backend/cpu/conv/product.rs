//! The inner kernel of every convolution: a tile of registers that sums products over three strided loops.
//! Layouts and directions differ only in what its rows, its vectors and its loops stand for.

use super::finish::{Finish, bounded, normalized};
use crate::backend::cpu::simd::{Level, Vector, prefetch, registers, vectorize};
use pulp::Simd;
use std::ops::Range;
use std::ptr::null;

/// Each row multiplies the vectors of the right operand by one scalar of the left.
pub(super) const SCALAR: u8 = 0;
/// Each row multiplies them by as many vectors of the left operand, lane by lane.
pub(super) const LANEWISE: u8 = 1;
/// Each row multiplies them all by one vector of the left operand, and they lie `vector_stride` apart.
pub(super) const SHARED: u8 = 2;

/// The most vectors in a row of a product.
pub(super) fn max_vectors(level: Level) -> usize {
    fn of<S: Simd>(_: S) -> usize {
        registers::<S>() / 8
    }
    vectorize!(level, |simd| of(simd))
}

/// The heights of tile that are compiled, one bit for each. Each costs build time, so rare ones round up to the next.
const fn heights<S: Simd>(mode: u8, vectors: usize) -> u32 {
    let widest = vectors == registers::<S>() / 8;
    match mode {
        LANEWISE => 1 << 3,
        _ if S::F32_LANES <= 4 && registers::<S>() < 32 => 1 << 4,
        SHARED if vectors + 1 >= registers::<S>() / 8 => 1 << 5 | 1 << 6,
        SHARED => 1 << 6,
        _ if widest => 1 << 1 | 1 << 2 | 1 << 4 | 1 << 5 | 1 << 6,
        _ if vectors == 2 => 1 << 3 | 1 << 6 | 1 << 8,
        _ => 1 << 4 | 1 << 8,
    }
}

/// The width of the fewest equal blocks of whole vectors that cover `len` elements.
pub(super) fn block_width(level: Level, len: usize) -> usize {
    even_part(len.div_ceil(level.lanes()), max_vectors(level)) * level.lanes()
}

/// The size, at most `most` and never zero, of the fewest equal parts that cover `len`.
pub(super) fn even_part(len: usize, most: usize) -> usize {
    len.max(1).div_ceil(len.max(1).div_ceil(most.max(1)))
}

/// One loop of a sum, and how far each operand moves in a step.
#[derive(Clone, Copy)]
pub(super) struct Loop {
    pub count: usize,
    pub left: isize,
    pub right: isize,
}

impl Loop {
    pub const ONCE: Self = Self { count: 1, left: 0, right: 0 };

    /// Merges loops, the outermost first, so that the innermost is as long as it can be.
    #[inline]
    pub fn merged(mut loops: [Self; 3]) -> [Self; 3] {
        for _ in 0..2 {
            let [outer, middle, inner] = loops;
            let count = inner.count as isize;
            if inner.count == 1 {
                loops = [Self::ONCE, outer, middle];
            } else if middle.count == 1 || (middle.left, middle.right) == (inner.left * count, inner.right * count) {
                loops = [Self::ONCE, outer, Self { count: middle.count * inner.count, ..inner }];
            }
        }
        loops
    }
}

/// Where one row starts in the left operand and in the output.
#[derive(Clone, Copy)]
pub(super) struct Row {
    pub left: isize,
    pub output: isize,
}

/// What the sums start from.
#[derive(Clone, Copy)]
pub(super) enum Start {
    Zero,
    Bias(*const f32),
    /// What the output holds.
    Output,
}

/// `output[row][lane] = finish(start + sum(left[row] * right[lane]))`.
pub(super) struct Product {
    pub left: *const f32,
    pub right: *const f32,
    pub vector_stride: isize,
    pub loops: [Loop; 3],
    /// The elements in a row of the output: from 1 to what [`max_vectors`] hold.
    pub width: usize,
    pub output: *mut f32,
    pub start: Start,
    pub finish: Finish,
    /// Whether a bias and a norm have an element for each row, and not for each lane.
    pub rows_are_channels: bool,
    /// What is left to fetch into the second cache, and how many bytes of it at each step of a tile.
    ahead: Range<*const f32>,
    ahead_step: usize,
}

impl Product {
    pub fn new(left: *const f32, right: *const f32, loops: [Loop; 3], width: usize, output: *mut f32) -> Self {
        let (start, finish, rows_are_channels, ahead) = (Start::Zero, Finish::NONE, false, null()..null());
        Self {
            left,
            right,
            vector_stride: 0,
            loops,
            width,
            output,
            start,
            finish,
            rows_are_channels,
            ahead,
            ahead_step: 0,
        }
    }

    /// Fetches the `len` elements that follow the `len` of the right operand, while `rows` rows pass over those.
    /// An even pace lets memory keep up, where a burst would stall the tile.
    pub fn fetch_next(&mut self, len: usize, rows: usize) {
        self.ahead = self.right.wrapping_add(len)..self.right.wrapping_add(2 * len);
        self.ahead_step = (4 * self.width * 6).div_ceil(rows).clamp(16, 64);
    }

    /// # Safety
    /// At every step of the loops, whole vectors are readable in the operands that `MODE` reads as vectors. `width`
    /// elements of each row are valid in the output, the addend, and a bias and a norm for each lane.
    #[inline]
    pub unsafe fn run<const MODE: u8>(&mut self, level: Level, rows: &[Row]) {
        // SAFETY: the caller's promise.
        vectorize!(level, |simd| unsafe { self.run_at::<_, MODE>(simd, rows) })
    }

    #[inline(always)]
    unsafe fn run_at<S: Simd, const MODE: u8>(&mut self, simd: S, rows: &[Row]) {
        // SAFETY: as for `run`.
        unsafe {
            match self.width.div_ceil(S::F32_LANES) {
                1 => self.run_tiles::<S, MODE, 1>(simd, rows),
                2 => self.run_tiles::<S, MODE, 2>(simd, rows),
                vectors if const { registers::<S>() >= 32 } => match vectors {
                    3 => self.run_tiles::<S, MODE, 3>(simd, rows),
                    _ => self.run_tiles::<S, MODE, 4>(simd, rows),
                },
                _ => unreachable!("a product is no wider than the registers allow"),
            }
        }
    }

    /// Cuts the rows into tiles of nearly equal height.
    #[inline(always)]
    unsafe fn run_tiles<S: Simd, const MODE: u8, const VECTORS: usize>(&mut self, simd: S, mut rows: &[Row]) {
        while !rows.is_empty() {
            let tallest = const { heights::<S>(MODE, VECTORS).ilog2() };
            let height = match rows.len().div_ceil(tallest as usize) {
                1 => rows.len() as u32,
                tiles @ 2..8 => (rows.len() as u32).div_ceil(tiles as u32),
                _ => tallest,
            };
            macro_rules! first_that_covers {
                ($($height:literal)*) => {
                    $(if const { heights::<S>(MODE, VECTORS) >> $height & 1 == 1 } && height <= $height {
                        // SAFETY: as for `run`.
                        unsafe { self.run_tile::<S, MODE, VECTORS, $height>(simd, rows) }
                    } else)* {
                        unreachable!("no tile is taller than the tallest")
                    }
                };
            }
            let done = first_that_covers!(1 2 3 4 5 6 8);
            rows = &rows[done..];
            if self.rows_are_channels {
                self.finish = self.finish.skip(done, 0);
                if let Start::Bias(bias) = &mut self.start {
                    *bias = bias.wrapping_add(done);
                }
            }
        }
    }

    /// Computes the first `ROWS` rows, repeating the last if there are fewer, and tells how many there were.
    #[inline(never)]
    unsafe fn run_tile<S: Simd, const MODE: u8, const VECTORS: usize, const ROWS: usize>(
        &mut self,
        simd: S,
        rows: &[Row],
    ) -> usize {
        simd.vectorize(
            #[inline(always)]
            move || {
                let Some(last) = rows.len().checked_sub(1) else { return 0 };
                let (mut lefts, mut outputs) = ([self.left; ROWS], [0; ROWS]);
                for row in 0..ROWS {
                    let Row { left, output } = rows[row.min(last)];
                    (lefts[row], outputs[row]) = (self.left.wrapping_offset(left), output);
                }
                // SAFETY: as for `run`.
                unsafe {
                    let mut sums = self.start::<S, VECTORS, ROWS>(simd, outputs, last);
                    self.accumulate::<S, MODE, VECTORS, ROWS>(simd, lefts, &mut sums);
                    self.finish(simd, outputs, last, sums);
                }
                ROWS.min(rows.len())
            },
        )
    }

    /// The lanes in use in the last vector of a row.
    #[inline(always)]
    fn last_lanes<S: Simd>(&self) -> usize {
        self.width.wrapping_sub(1) % S::F32_LANES + 1
    }

    #[inline(always)]
    unsafe fn load<S: Simd, const VECTORS: usize>(&self, simd: S, row: *const f32, vector: usize) -> Vector<S> {
        let from = row.wrapping_add(vector * S::F32_LANES);
        // SAFETY: the caller vouches for `width` elements.
        unsafe {
            if vector + 1 < VECTORS {
                Vector::load(simd, from)
            } else {
                Vector::load_first(simd, from, self.last_lanes::<S>())
            }
        }
    }

    #[inline(always)]
    unsafe fn start<S: Simd, const VECTORS: usize, const ROWS: usize>(
        &self,
        simd: S,
        outputs: [isize; ROWS],
        last: usize,
    ) -> [[Vector<S>; VECTORS]; ROWS] {
        let mut sums = [[Vector::splat(simd, 0.0); VECTORS]; ROWS];
        match self.start {
            Start::Zero => {}
            Start::Output => {
                for (sums, output) in sums.iter_mut().zip(outputs) {
                    for (vector, sum) in sums.iter_mut().enumerate() {
                        // SAFETY: the output has `width` elements in each row.
                        *sum = unsafe { self.load::<S, VECTORS>(simd, self.output.wrapping_offset(output), vector) };
                    }
                }
            }
            Start::Bias(bias) if self.rows_are_channels => {
                for (row, sums) in sums.iter_mut().enumerate() {
                    // SAFETY: the bias has an element for each row.
                    *sums = [Vector::splat(simd, unsafe { *bias.add(row.min(last)) }); VECTORS];
                }
            }
            Start::Bias(bias) => {
                for (vector, sum) in sums[0].iter_mut().enumerate() {
                    // SAFETY: the bias has `width` elements.
                    *sum = unsafe { self.load::<S, VECTORS>(simd, bias, vector) };
                }
                sums = [sums[0]; ROWS];
            }
        }
        sums
    }

    #[inline(always)]
    unsafe fn accumulate<S: Simd, const MODE: u8, const VECTORS: usize, const ROWS: usize>(
        &mut self,
        simd: S,
        lefts: [*const f32; ROWS],
        sums: &mut [[Vector<S>; VECTORS]; ROWS],
    ) {
        let [outer, middle, inner] = self.loops;
        let vector_stride = if MODE == SHARED { self.vector_stride } else { S::F32_LANES as isize };
        let fetching = MODE == SCALAR && self.ahead.start < self.ahead.end;
        let (mut ahead, ahead_step) =
            if fetching { (self.ahead.start, self.ahead_step) } else { (std::ptr::from_ref(self).cast(), 0) };
        for i in 0..outer.count as isize {
            for j in 0..middle.count as isize {
                let mut offset = i * outer.left + j * middle.left;
                let mut right = self.right.wrapping_offset(i * outer.right + j * middle.right);
                for _ in 0..inner.count {
                    // SAFETY: the promise made to `run`, for this step.
                    unsafe {
                        let mut rights = [Vector::splat(simd, 0.0); VECTORS];
                        for (vector, value) in rights.iter_mut().enumerate() {
                            *value =
                                Vector::load(simd, right.wrapping_offset(vector_stride.wrapping_mul(vector as isize)));
                        }
                        for (left, sums) in lefts.iter().zip(&mut *sums) {
                            let left = left.wrapping_offset(offset);
                            for (vector, sum) in sums.iter_mut().enumerate() {
                                let factor = match MODE {
                                    SCALAR => Vector::splat(simd, *left),
                                    LANEWISE => Vector::load(simd, left.wrapping_add(vector * S::F32_LANES)),
                                    _ => Vector::load(simd, left),
                                };
                                *sum = factor.mul_add(rights[vector], *sum);
                            }
                        }
                    }
                    if MODE == SCALAR && VECTORS > 1 {
                        prefetch(ahead);
                        ahead = ahead.wrapping_byte_add(ahead_step);
                    }
                    (offset, right) = (offset.wrapping_add(inner.left), right.wrapping_offset(inner.right));
                }
            }
        }
        if fetching {
            self.ahead.start = ahead;
        }
    }

    /// A repeated row is stored twice with the same values.
    #[inline(always)]
    unsafe fn finish<S: Simd, const VECTORS: usize, const ROWS: usize>(
        &self,
        simd: S,
        outputs: [isize; ROWS],
        last: usize,
        mut sums: [[Vector<S>; VECTORS]; ROWS],
    ) {
        let (output, last_lanes) = (self.output, self.last_lanes::<S>());
        let mut vectors = [Vector::splat(simd, 0.0); 3];
        match self.finish.norm {
            None => {}
            Some(norm) if self.rows_are_channels => {
                for (row, sums) in sums.iter_mut().enumerate() {
                    for (vector, start) in vectors.iter_mut().zip(norm) {
                        // SAFETY: the norm has an element for each row.
                        *vector = Vector::splat(simd, unsafe { *start.cast::<f32>().add(row.min(last)) });
                    }
                    for sum in sums {
                        *sum = normalized(*sum, vectors);
                    }
                }
            }
            Some(norm) => {
                for at in 0..VECTORS {
                    for (vector, start) in vectors.iter_mut().zip(norm) {
                        // SAFETY: the norm has `width` elements.
                        *vector = unsafe { self.load::<S, VECTORS>(simd, start.cast(), at) };
                    }
                    for sums in &mut sums {
                        sums[at] = normalized(sums[at], vectors);
                    }
                }
            }
        }
        if let Some(addend) = self.finish.addend {
            for row in 0..ROWS {
                let addend = addend.cast::<f32>().wrapping_offset(outputs[row]);
                for (vector, sum) in sums[row].iter_mut().enumerate() {
                    // SAFETY: the addend has `width` elements in each row.
                    *sum = *sum + unsafe { self.load::<S, VECTORS>(simd, addend, vector) };
                }
            }
        }
        if let Some(bounds) = self.finish.bounds {
            for sum in sums.as_flattened_mut() {
                *sum = bounded(*sum, bounds);
            }
        }
        for row in 0..ROWS {
            for (vector, sum) in sums[row].iter().enumerate() {
                let to = output.wrapping_offset(outputs[row]).wrapping_add(vector * S::F32_LANES);
                // SAFETY: the output has `width` elements in each row.
                unsafe { if vector + 1 < VECTORS { sum.store(to) } else { sum.store_first(to, last_lanes) } }
            }
        }
    }
}
