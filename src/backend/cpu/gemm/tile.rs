//! The microkernel: a few rows by a few vectors of a product, summed in registers. It broadcasts single elements of
//! `a`, so that operand may have any strides, and loads whole vectors from the rows of `b`.

use super::matrix::Matrix;
use crate::backend::cpu::simd::{Level, Vector, prefetch, vectorize};
use pulp::Simd;

pub(super) const TILE_ROWS: usize = 6;

/// The vectors in a row of a full tile: as many as leave registers for one row of `b` and one element of `a`.
const fn tile_vectors<S: Simd>(_: S) -> usize {
    if S::REGISTER_COUNT >= 32 { 4 } else { 2 }
}

/// The columns of a full tile. A panel is that many columns of `b`.
#[inline]
pub(crate) fn panel_width(level: Level) -> usize {
    vectorize!(level, |simd| tile_vectors(simd)) * level.lanes()
}

/// Where sums go, and what happens to them on the way.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    /// Has contiguous rows.
    pub out: Matrix,
    pub bias: Option<*const f32>,
    /// Has the strides of `out`, and may be `out` itself.
    pub addend: Option<*const f32>,
    pub relu: bool,
}

impl Target {
    /// Adds to `out` if `accumulate`, and otherwise overwrites it.
    #[inline(always)]
    pub fn new(out: Matrix, accumulate: bool) -> Self {
        Self { out, bias: None, addend: accumulate.then_some(out.start), relu: false }
    }

    #[inline(always)]
    pub(super) fn skip(self, row: usize, column: usize) -> Self {
        let offset = row as isize * self.out.row_stride + column as isize;
        Self {
            out: self.out.shifted(offset),
            bias: self.bias.map(|bias| bias.wrapping_add(column)),
            addend: self.addend.map(|addend| addend.wrapping_offset(offset)),
            relu: self.relu,
        }
    }

    /// The target of one block of a sum that is taken in several.
    #[inline(always)]
    pub(super) fn for_block(self, first: bool, last: bool) -> Self {
        Self { relu: self.relu && last, ..if first { self } else { Self::new(self.out, true) } }
    }

    /// Finishes and stores `sums`, whose last vector holds `last` columns.
    ///
    /// # Safety
    /// The target is valid for that many rows and columns.
    #[inline(always)]
    pub(super) unsafe fn store<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        mut sums: [[Vector<S>; VECTORS]; ROWS],
        last: usize,
    ) {
        let Self { out, bias, addend, relu } = *self;
        let len = |vector| if vector + 1 < VECTORS { S::F32_LANES } else { last };
        let offset = |row, vector| row as isize * out.row_stride + (vector * S::F32_LANES) as isize;
        if let Some(bias) = bias {
            for vector in 0..VECTORS {
                // SAFETY: the caller's promise.
                let bias = unsafe { Vector::load_up_to(simd, bias.offset(offset(0, vector)), len(vector)) };
                for sums in &mut sums {
                    sums[vector] = sums[vector] + bias;
                }
            }
        }
        if let Some(addend) = addend {
            for (row, sums) in sums.iter_mut().enumerate() {
                for (vector, sum) in sums.iter_mut().enumerate() {
                    // SAFETY: the caller's promise.
                    *sum = *sum + unsafe { Vector::load_up_to(simd, addend.offset(offset(row, vector)), len(vector)) };
                }
            }
        }
        if relu {
            for sum in sums.as_flattened_mut() {
                *sum = sum.relu();
            }
        }
        for (row, sums) in sums.iter().enumerate() {
            for (vector, sum) in sums.iter().enumerate() {
                // SAFETY: the caller's promise.
                unsafe { sum.store_up_to(out.start.offset(offset(row, vector)), len(vector)) };
            }
        }
    }
}

/// Memory that later tiles will need. A tile asks for one cache line at each step of its sum.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    pub start: *const f32,
    pub step: isize,
}

/// At most [`TILE_ROWS`] rows and [`panel_width`] columns of a product, and at least one of each.
pub(super) struct Tile {
    pub a: Matrix,
    /// Has contiguous rows that are readable up to a whole number of vectors.
    pub b: Matrix,
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
    pub target: Target,
    pub ahead: Ahead,
}

impl Tile {
    /// # Safety
    /// The operands and the target are valid for the tile's sizes.
    #[inline]
    pub unsafe fn run(&self, level: Level) {
        // SAFETY: the caller's promise.
        unsafe { vectorize!(level, |simd| self.choose_vectors(simd)) }
    }

    #[inline(always)]
    unsafe fn choose_vectors<S: Simd>(&self, simd: S) {
        // SAFETY: the promise of `run`.
        unsafe {
            match self.columns.div_ceil(S::F32_LANES) {
                1 => self.choose_rows::<S, 1>(simd),
                3 if const { S::REGISTER_COUNT >= 32 } => self.choose_rows::<S, 3>(simd),
                4 if const { S::REGISTER_COUNT >= 32 } => self.choose_rows::<S, 4>(simd),
                _ => self.choose_rows::<S, 2>(simd),
            }
        }
    }

    #[inline(always)]
    unsafe fn choose_rows<S: Simd, const VECTORS: usize>(&self, simd: S) {
        let kernels: &[unsafe fn(&Self, S); TILE_ROWS] = &[
            Self::enter::<S, 1, VECTORS>,
            Self::enter::<S, 2, VECTORS>,
            Self::enter::<S, 3, VECTORS>,
            Self::enter::<S, 4, VECTORS>,
            Self::enter::<S, 5, VECTORS>,
            Self::enter::<S, 6, VECTORS>,
        ];
        // SAFETY: the promise of `run`.
        unsafe { kernels[self.rows - 1](self, simd) }
    }

    /// Each size is a function of its own, so that the compiler gives it all the registers.
    unsafe fn enter<S: Simd, const ROWS: usize, const VECTORS: usize>(&self, simd: S) {
        simd.vectorize(
            #[inline(always)]
            // SAFETY: the promise of `run`.
            || unsafe { self.multiply::<S, ROWS, VECTORS>(simd) },
        )
    }

    #[inline(always)]
    unsafe fn multiply<S: Simd, const ROWS: usize, const VECTORS: usize>(&self, simd: S) {
        let Self { mut a, mut b, mut depth, mut ahead, .. } = *self;
        let mut sums = [[Vector::splat(simd, 0.0); VECTORS]; ROWS];
        // SAFETY: the promise of `run`; the steps number `depth` in all.
        unsafe {
            if const { ROWS == 1 } {
                // One row has too few sums to hide the latency of an addition, so it keeps three sets.
                let mut others = [sums; 2];
                while depth >= 3 {
                    step(simd, &mut sums, &mut a, &mut b);
                    step(simd, &mut others[0], &mut a, &mut b);
                    step(simd, &mut others[1], &mut a, &mut b);
                    depth -= 3;
                }
                for (vector, sum) in sums[0].iter_mut().enumerate() {
                    *sum = *sum + others[0][0][vector] + others[1][0][vector];
                }
            }
            for _ in 0..depth {
                prefetch(ahead.start);
                ahead.start = ahead.start.wrapping_offset(ahead.step);
                step(simd, &mut sums, &mut a, &mut b);
            }
            self.target.store(simd, sums, self.columns - (VECTORS - 1) * S::F32_LANES);
        }
    }
}

/// Adds the first column of `a` times the first row of `b` to `sums`, and moves on to the next.
#[inline(always)]
unsafe fn step<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    sums: &mut [[Vector<S>; VECTORS]; ROWS],
    a: &mut Matrix,
    b: &mut Matrix,
) {
    let mut factors = sums[0];
    for (vector, factor) in factors.iter_mut().enumerate() {
        // SAFETY: the row is readable in whole vectors.
        *factor = unsafe { Vector::load(simd, b.start.add(vector * S::F32_LANES)) };
    }
    for (row, sums) in sums.iter_mut().enumerate() {
        // SAFETY: `a` has this row.
        let element = Vector::splat(simd, unsafe { *a.at(row, 0) });
        for vector in 0..VECTORS {
            sums[vector] = element.mul_add(factors[vector], sums[vector]);
        }
    }
    (*a, *b) = (a.skip(0, 1), b.skip(1, 0));
}
