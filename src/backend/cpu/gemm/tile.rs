//! The microkernel: a few rows by a few vectors of a product, summed in registers. It broadcasts single elements of
//! `a`, so that operand may have any strides, and loads whole vectors from the rows of `b`.

use super::ahead::Ahead;
use super::matrix::{AnyMatrix, Matrix};
use super::pairs::Pair;
use super::target::Target;
use crate::backend::cpu::simd::{Float, Level, Vector, enter, registers, with_float, with_token};
use pulp::Simd;
use std::hint::black_box;

/// A browser keeps some registers for itself, and needs one for each product that it cannot fuse.
pub(super) const TILE_ROWS: usize = if cfg!(target_family = "wasm") { 4 } else { 6 };
/// The stride between the terms of a tile that has been copied.
const COPIED: isize = TILE_ROWS as isize;
/// From this depth, a sum takes long enough for its target to arrive meanwhile.
const DEEP: usize = 64;
/// The terms in one pass of a tile's loop. Where two threads share a core, the loop's own instructions cost a tenth.
/// A browser would load all their factors first, and spill the sums.
const UNROLLED: usize = if cfg!(target_family = "wasm") { 1 } else { 4 };
/// A single row waits for memory, which delivers a quarter more when it is read in so many places at once.
const STREAMS: usize = 8;

/// The columns of a full tile, which leaves registers for one row of `b` and one element of `a`. A panel is that
/// many columns of `b`.
#[inline]
pub(crate) fn panel_width(level: Level) -> usize {
    fn width<S: Simd>(_: S) -> usize {
        S::F32_LANES * if registers::<S>() >= 32 { 4 } else { 2 }
    }
    with_token!(level, |simd| width(simd))
}

/// An element of `b`, as tiles multiply by it. The functions need an instruction set that has been [entered](Self::enter).
pub(crate) trait Factor: Copy {
    const IS_F32: bool = false;

    /// # Safety
    /// A whole vector is readable.
    unsafe fn factors<S: Simd>(simd: S, from: *const Self) -> Vector<S>;

    /// At most `len` of them, with zeros after.
    ///
    /// # Safety
    /// They are readable.
    unsafe fn factors_up_to<S: Simd>(simd: S, from: *const Self, len: usize) -> Vector<S>;

    unsafe fn add_product<S: Simd>(sum: Vector<S>, a: Vector<S>, b: Vector<S>) -> Vector<S>;

    /// # Safety
    /// The processor has what this type needs.
    unsafe fn enter<S: Simd>(simd: S, body: impl FnOnce());
}

impl<T: Float> Factor for T {
    const IS_F32: bool = size_of::<T>() == 4;

    #[inline(always)]
    unsafe fn factors<S: Simd>(simd: S, from: *const Self) -> Vector<S> {
        // SAFETY: the caller's promise.
        unsafe { T::load(simd, from) }
    }

    #[inline(always)]
    unsafe fn factors_up_to<S: Simd>(simd: S, from: *const Self, len: usize) -> Vector<S> {
        // SAFETY: the caller's promise.
        unsafe { T::load_up_to(simd, from, len) }
    }

    #[inline(always)]
    unsafe fn add_product<S: Simd>(sum: Vector<S>, a: Vector<S>, b: Vector<S>) -> Vector<S> {
        a.mul_add(b, sum)
    }

    #[inline(always)]
    unsafe fn enter<S: Simd>(simd: S, body: impl FnOnce()) {
        enter(simd, body)
    }
}

/// Any number of rows of a product, by at least one and at most [`panel_width`] columns.
pub(super) struct Strip<'a> {
    pub a: Matrix,
    /// The elements from one full tile of `a` to the next, if it has been copied tile by tile.
    pub tile_step: Option<usize>,
    /// Has contiguous rows that are readable up to a whole number of vectors.
    pub b: AnyMatrix,
    pub depth: usize,
    pub columns: usize,
    pub target: Target,
    pub ahead: &'a mut [Ahead; 2],
    /// The terms that a tile sums between two rounds of fetching.
    pub round: usize,
}

/// Multiplies a number of tiles of one size, and moves the strip on past them.
type Tiles<S> = unsafe fn(&mut Strip<'_>, S, usize);

impl Strip<'_> {
    /// # Safety
    /// The operands and the target are valid for `rows` and the strip's sizes.
    #[inline]
    pub unsafe fn run(&mut self, level: Level, rows: usize) {
        // SAFETY: the caller's promise.
        unsafe { with_token!(level, |simd| with_float!(self.b.dtype, T => self.cut::<_, T>(simd, rows))) }
    }

    /// # Safety
    /// As for [`Self::run`], where both operands hold [`Pair`]s and the processor can multiply those.
    pub unsafe fn run_pairs(&mut self, level: Level, rows: usize) {
        #[inline(always)]
        unsafe fn run<S: Simd>(strip: &mut Strip, simd: S, rows: usize) {
            if const { S::F32_LANES == 16 || cfg!(test) } {
                // SAFETY: the caller's promise.
                unsafe { strip.cut::<S, Pair>(simd, rows) }
            } else {
                unreachable!()
            }
        }
        // SAFETY: the caller's promise.
        unsafe { with_token!(level, |simd| run(self, simd, rows)) }
    }

    #[inline(always)]
    unsafe fn cut<S: Simd, T: Factor>(&mut self, simd: S, rows: usize) {
        let by_rows = match self.columns.div_ceil(S::F32_LANES) {
            1 => Self::by_rows::<S, T, 1>(),
            vectors @ 3.. => {
                if const { registers::<S>() < 32 } {
                    unreachable!("a strip is at most a panel wide")
                } else if vectors == 3 {
                    Self::by_rows::<S, T, 3>()
                } else {
                    Self::by_rows::<S, T, 4>()
                }
            }
            _ => Self::by_rows::<S, T, 2>(),
        };
        // A tile of one or two rows is slow, so the last two tiles share what is left.
        let (full, rest) = match (rows / TILE_ROWS, rows % TILE_ROWS) {
            (full @ 1.., rest @ 1..=2) if self.tile_step.is_none() => (full - 1, [4, rest + TILE_ROWS - 4]),
            (full, rest) => (full, [rest, 0]),
        };
        // SAFETY: the promise of `run`; the tiles have `rows` rows in all.
        unsafe {
            if full > 0 {
                by_rows[TILE_ROWS - 1](self, simd, full);
            }
            rest.into_iter().filter(|&rows| rows > 0).for_each(|rows| by_rows[rows - 1](self, simd, 1));
        }
    }

    #[inline(always)]
    fn by_rows<S: Simd, T: Factor, const VECTORS: usize>() -> &'static [Tiles<S>] {
        &[
            tiles::<S, T, 1, VECTORS>,
            tiles::<S, T, 2, VECTORS>,
            tiles::<S, T, 3, VECTORS>,
            tiles::<S, T, 4, VECTORS>,
            tiles::<S, T, 5, VECTORS>,
            tiles::<S, T, 6, VECTORS>,
        ]
    }

    #[inline(always)]
    unsafe fn sum<S: Simd, T: Factor, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        simd: S,
    ) -> [[Vector<S>; VECTORS]; ROWS] {
        let (mut sums, mut done) = ([[Vector::splat(simd, 0.0); VECTORS]; ROWS], 0);
        if self.depth >= DEEP {
            self.target.prefetch(ROWS, VECTORS * S::F32_LANES);
        }
        while done < self.depth {
            let mut left = self.depth - done;
            if ROWS > 1 && !self.ahead.iter().all(Ahead::is_done) {
                // Hiding that there are two keeps one copy of the loop.
                black_box(&mut self.ahead[..]).iter_mut().for_each(Ahead::fetch);
                left = left.min(self.round);
            }
            // If it sees how the rows are related, the compiler spends an addition on each of them for each term.
            let rows = black_box(std::array::from_fn(|row| self.a.at(row, done).cast_const()));
            let mut terms =
                Terms::<T, ROWS> { rows, offset: 0, stride: self.a.column_stride, b: self.b.of().skip(done, 0) };
            done += left;
            // SAFETY: the promise of `run`; the terms number `depth` in all.
            unsafe {
                left = match terms.stride {
                    _ if const { ROWS == 1 } => terms.add_in_streams(simd, &mut sums, left),
                    // Unrolled, the compiler would convert later terms early, and have no registers left for the sums.
                    _ if const { size_of::<T>() == 2 } => left,
                    1 if const { ROWS >= 4 } => terms.add_unrolled(simd, &mut sums, left, 1),
                    COPIED if const { ROWS == TILE_ROWS } => terms.add_unrolled(simd, &mut sums, left, COPIED),
                    _ => left,
                };
                for _ in 0..left {
                    terms.add_next(simd, &mut sums);
                }
            }
        }
        sums
    }
}

/// Each size is a function of its own, so that the compiler gives it all the registers.
unsafe fn tiles<S: Simd, T: Factor, const ROWS: usize, const VECTORS: usize>(strip: &mut Strip, simd: S, count: usize) {
    // SAFETY: the promise of `run`.
    unsafe {
        T::enter(
            simd,
            #[inline(always)]
            move || {
                for _ in 0..count {
                    let sums = strip.sum::<S, T, ROWS, VECTORS>(simd);
                    let last = strip.columns - (VECTORS - 1) * S::F32_LANES;
                    // The epilogue is most of a tile's code, so only the tiles that matter most have a copy each.
                    if const { T::IS_F32 && !(cfg!(target_arch = "x86_64") && S::F32_LANES == 4) } {
                        strip.target.store(simd, sums, last);
                    } else {
                        strip.target.store_rows(simd, &{ sums }, last);
                    }
                    strip.a = strip.tile_step.map_or(strip.a.skip(ROWS, 0), |step| strip.a.shifted(step as isize));
                    strip.target = strip.target.skip(ROWS, 0);
                }
            },
        )
    }
}

/// The terms that a tile has yet to sum.
#[derive(Clone, Copy)]
struct Terms<T, const ROWS: usize> {
    rows: [*const f32; ROWS],
    /// Where the next term is in each of the `rows` of `a`, and the step to the one after.
    offset: isize,
    stride: isize,
    b: Matrix<T>,
}

impl<T: Factor, const ROWS: usize> Terms<T, ROWS> {
    /// Adds most of `count` terms, and gives the number left. `stride` is the terms' own, as a constant.
    #[inline(always)]
    unsafe fn add_unrolled<S: Simd, const VECTORS: usize>(
        &mut self,
        simd: S,
        sums: &mut [[Vector<S>; VECTORS]; ROWS],
        count: usize,
        stride: isize,
    ) -> usize {
        self.stride = stride;
        for _ in 0..count / UNROLLED {
            for _ in 0..UNROLLED {
                // SAFETY: there are `count` terms.
                unsafe { self.add_next(simd, sums) };
            }
        }
        count % UNROLLED
    }

    /// Adds most of `count` terms, from several stretches of them in turn, and gives the number left.
    #[inline(always)]
    unsafe fn add_in_streams<S: Simd, const VECTORS: usize>(
        &mut self,
        simd: S,
        sums: &mut [[Vector<S>; VECTORS]; ROWS],
        count: usize,
    ) -> usize {
        // One row has too few sums to hide the latency of an addition, so it keeps several sets.
        let (mut sets, len) = ([[[Vector::splat(simd, 0.0); VECTORS]; ROWS]; 4], count / STREAMS);
        for term in 0..len {
            let mut next = self.skip(term);
            for stream in 0..STREAMS {
                // SAFETY: there are `count` terms.
                unsafe { { next }.add_next(simd, &mut sets[stream % 4]) };
                next = next.skip(len);
            }
        }
        for (vector, sum) in sums[0].iter_mut().enumerate() {
            *sum = *sum + ((sets[0][0][vector] + sets[1][0][vector]) + (sets[2][0][vector] + sets[3][0][vector]));
        }
        *self = self.skip(len * STREAMS);
        count % STREAMS
    }

    #[inline(always)]
    fn skip(self, terms: usize) -> Self {
        Self { offset: self.offset + terms as isize * self.stride, b: self.b.skip(terms, 0), ..self }
    }

    #[inline(always)]
    unsafe fn add_next<S: Simd, const VECTORS: usize>(&mut self, simd: S, sums: &mut [[Vector<S>; VECTORS]; ROWS]) {
        let mut factors = sums[0];
        for (vector, factor) in factors.iter_mut().enumerate() {
            // SAFETY: a term is left, and the row is readable in whole vectors.
            *factor = unsafe { T::factors(simd, self.b.start.add(vector * S::F32_LANES)) };
        }
        for (row, sums) in sums.iter_mut().enumerate() {
            // SAFETY: a term is left.
            let element = Vector::splat(simd, unsafe { *self.rows[row].offset(self.offset) });
            for vector in 0..VECTORS {
                // SAFETY: `tiles` has entered the instruction set.
                sums[vector] = unsafe { T::add_product(sums[vector], element, factors[vector]) };
            }
        }
        *self = self.skip(1);
    }
}
