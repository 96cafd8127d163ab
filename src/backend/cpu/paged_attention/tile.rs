//! A small product that adds its terms strictly in order, to sums in memory. So a result has the same bits however its rows are
//! grouped, and wherever its sum is interrupted.

use crate::backend::cpu::gemm::{AnyMatrix, Matrix, Sizes, blocks};
use crate::backend::cpu::simd::{Float, Level, Vector, enter, registers, with_float, with_token};
use pulp::Simd;

const MAX_ROWS: usize = 4;

/// Adds `a` times `b` to `sums` if `accumulate`, and otherwise stores it there.
///
/// # Safety
/// The matrices are valid for the sizes, and have contiguous rows.
pub(super) unsafe fn multiply(level: Level, sizes: Sizes, a: Matrix, b: AnyMatrix, sums: Matrix, accumulate: bool) {
    #[inline(always)]
    unsafe fn run<S: Simd, T: Float, const VECTORS: usize>(simd: S, whole: Operands<T>, rows: usize, columns: usize) {
        let (width, tiles) = (
            VECTORS * S::F32_LANES,
            [
                tile::<S, T, 1, VECTORS>,
                tile::<S, T, 2, VECTORS>,
                tile::<S, T, 3, VECTORS>,
                tile::<S, T, MAX_ROWS, VECTORS>,
            ],
        );
        let part = |row, column| Operands {
            a: whole.a.skip(row, 0),
            b: whole.b.skip(0, column),
            sums: whole.sums.skip(row, column),
            ..whole
        };
        // SAFETY: these are parts of the matrices.
        unsafe {
            for column in (0..columns / width).map(|turn| turn * width) {
                blocks(rows, MAX_ROWS)
                    .for_each(|rows| tiles[rows.len() - 1](simd, part(rows.start, column), S::F32_LANES));
            }
            for span in blocks(columns % width, S::F32_LANES) {
                let column = columns - columns % width + span.start;
                for rows in blocks(rows, 2) {
                    let tile = if rows.len() == 2 { tile::<S, T, 2, 1> } else { tile::<S, T, 1, 1> };
                    tile(simd, part(rows.start, column), span.len());
                }
            }
        }
    }
    #[inline(always)]
    unsafe fn by_width<S: Simd, T: Float>(simd: S, operands: Operands<T>, rows: usize, columns: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            if const { registers::<S>() >= 32 } {
                run::<S, T, 4>(simd, operands, rows, columns)
            } else {
                run::<S, T, 2>(simd, operands, rows, columns)
            }
        }
    }
    let Sizes { rows, depth, columns } = sizes;
    // SAFETY: the caller's promise.
    with_token!(level, |simd| with_float!(b.dtype, T => unsafe {
        by_width(simd, Operands { a, b: b.of::<T>(), sums, depth, accumulate }, rows, columns)
    }));
}

#[derive(Clone, Copy)]
struct Operands<T> {
    a: Matrix,
    b: Matrix<T>,
    sums: Matrix,
    depth: usize,
    accumulate: bool,
}

/// A tile of one vector uses `len` lanes of it.
unsafe fn tile<S: Simd, T: Float, const ROWS: usize, const VECTORS: usize>(simd: S, operands: Operands<T>, len: usize) {
    let Operands { a, b, sums: out, depth, accumulate } = operands;
    enter(
        simd,
        #[inline(always)]
        // SAFETY: the promise of `multiply`.
        move || unsafe {
            let (lanes, mut sums) = (S::F32_LANES, [[Vector::splat(simd, 0.0); VECTORS]; ROWS]);
            let len = if VECTORS == 1 { len } else { lanes };
            let place = |matrix: Matrix, row: usize, column: usize| matrix.at(row, 0).add(column);
            if accumulate {
                for (index, sum) in sums.as_flattened_mut().iter_mut().enumerate() {
                    *sum = Vector::load_up_to(simd, place(out, index / VECTORS, index % VECTORS * lanes), len);
                }
            }
            for term in 0..depth {
                let mut factors = sums[0];
                for (vector, factor) in factors.iter_mut().enumerate() {
                    *factor = T::load_up_to(simd, b.at(term, 0).add(vector * lanes), len);
                }
                for (row, sums) in sums.iter_mut().enumerate() {
                    let element = Vector::splat(simd, *place(a, row, term));
                    for vector in 0..VECTORS {
                        sums[vector] = element.mul_add(factors[vector], sums[vector]);
                    }
                }
            }
            for (index, sum) in sums.as_flattened().iter().enumerate() {
                sum.store_up_to(place(out, index / VECTORS, index % VECTORS * lanes), len);
            }
        },
    );
}
