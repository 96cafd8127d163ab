//! Products in plain Rust, which the compiler vectorises: for `f64` and `i64`, and for matrices of a few elements.

use super::matrix::{Matrix, Sizes, blocks};
use num_traits::Num;

const BLOCK_DEPTH: usize = 256;
const TILE_ROWS: usize = 4;
const TILE_COLUMNS: usize = 8;

/// Whether setting up a tile would take longer than the whole product.
pub(super) fn is_tiny(sizes: Sizes) -> bool {
    sizes.rows.saturating_mul(sizes.columns).saturating_mul(sizes.depth + 2) <= 100
}

/// # Safety
/// The three matrices are valid for the sizes.
#[inline(always)]
pub(super) unsafe fn by_elements<T: Copy + Num>(sizes: Sizes, [a, b, out]: [Matrix<T>; 3]) {
    // Two rows meet two columns at a time; an odd one out is taken twice.
    for rows in blocks(sizes.rows, 2).map(|rows| [rows.start, rows.end - 1]) {
        for columns in blocks(sizes.columns, 2).map(|columns| [columns.start, columns.end - 1]) {
            let mut sums = [[T::zero(); 2]; 2];
            for term in 0..sizes.depth {
                for (row, column) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
                    // SAFETY: the caller's promise.
                    let product = unsafe { *a.at(rows[row], term) * *b.at(term, columns[column]) };
                    sums[row][column] = sums[row][column] + product;
                }
            }
            for (row, column) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
                // SAFETY: the caller's promise.
                unsafe { *out.at(rows[row], columns[column]) = sums[row][column] };
            }
        }
    }
}

/// # Safety
/// The three matrices are valid for the sizes.
#[inline(always)]
pub(super) unsafe fn by_blocks<T: Copy + Num>(sizes: Sizes, [a, b, out]: [Matrix<T>; 3]) {
    let mut panel = [[T::zero(); TILE_COLUMNS]; BLOCK_DEPTH];
    // An empty sum still takes one pass, to write its zeros.
    for terms in blocks(sizes.depth.max(1), BLOCK_DEPTH) {
        let panel = &mut panel[..terms.len().min(sizes.depth)];
        for columns in blocks(sizes.columns, TILE_COLUMNS) {
            for (term, factors) in terms.clone().zip(&mut *panel) {
                for (column, factor) in columns.clone().zip(factors) {
                    // SAFETY: the caller's promise.
                    *factor = unsafe { *b.at(term, column) };
                }
            }
            for rows in blocks(sizes.rows, TILE_ROWS) {
                let mut sums = [[T::zero(); TILE_COLUMNS]; TILE_ROWS];
                for (term, factors) in terms.clone().zip(&*panel) {
                    for (row, sums) in sums.iter_mut().enumerate() {
                        // SAFETY: the caller's promise; a short tile repeats its last row.
                        let element = unsafe { *a.at((rows.start + row).min(rows.end - 1), term) };
                        for column in 0..TILE_COLUMNS {
                            sums[column] = sums[column] + element * factors[column];
                        }
                    }
                }
                // Indexing a copy leaves the sums above in registers.
                for (row, sums) in rows.zip(std::hint::black_box(sums)) {
                    for (column, sum) in columns.clone().zip(sums) {
                        let to = out.at(row, column);
                        // SAFETY: the caller's promise; the first block has written what later ones read.
                        unsafe { *to = if terms.start == 0 { sum } else { *to + sum } };
                    }
                }
            }
        }
    }
}
