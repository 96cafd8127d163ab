//! How the host holds a quantised matrix: in panels of [`ROWS`] rows, whose blocks are interleaved. Each `f16` and each 32-bit word
//! of a block is followed by the same one of the other rows, so a vector has a lane for each row. It takes the bytes of the
//! file's layout, but for the last panel, which is padded.

use super::formats::{Format, with_format};
use crate::dtype::DType;

pub(in crate::backend::cpu) const ROWS: usize = 32;

/// Transposes bits, so that byte `b` has that of element `4 * word + b` as its bit `word`.
#[inline(always)]
fn by_bytes(bits: u32) -> u32 {
    SWAPS.into_iter().fold(bits, swap)
}

#[inline(always)]
fn by_elements(bits: u32) -> u32 {
    SWAPS.into_iter().rev().fold(bits, swap)
}

/// Each exchanges two binary digits of the bits' positions. Together they rotate the five digits by two places.
const SWAPS: [(u32, u32); 4] = [(3, 0x0a0a_0a0a), (6, 0x00cc_00cc), (12, 0x0000_f0f0), (8, 0x0000_ff00)];

#[inline(always)]
fn swap(bits: u32, (distance, mask): (u32, u32)) -> u32 {
    let differing = (bits >> distance ^ bits) & mask;
    bits ^ differing ^ differing << distance
}

/// Where a file's block has its halves and its words.
const fn starts<F: Format>() -> [usize; 2] {
    if F::HAS_TWO_SCALES { [4 * F::BLOCK_WORDS, 0] } else { [0, 2 * F::HALVES] }
}

/// A panel has its integers unsigned, and the fifth bits of a small block where the integers are.
#[inline(always)]
fn converted<F: Format>(word: u32, index: usize, reorder: fn(u32) -> u32) -> u32 {
    match (F::BITS, F::PARTS, index) {
        (8, ..) => word ^ 0x8080_8080,
        (5, 1, 0) => reorder(word),
        _ => word,
    }
}

/// Fills a panel with at most [`ROWS`] rows of a file, of `row_bytes` each.
pub(super) fn interleave(dtype: DType, rows: &[u8], row_bytes: usize, panel: &mut [u8]) {
    fn run<F: Format>(rows: &[u8], row_bytes: usize, panel: &mut [u8]) {
        let [first_half, first_word] = starts::<F>();
        for (position, block) in panel.chunks_exact_mut(F::BYTES).enumerate() {
            let (halves, words) = block.split_at_mut(2 * ROWS * F::HALVES);
            let (halves, words) = (halves.as_chunks_mut::<2>().0, words.as_chunks_mut::<4>().0);
            for (row, bytes) in (0..ROWS).zip(rows.chunks_exact(row_bytes)) {
                let bytes = &bytes[position * (F::BYTES / ROWS)..][..F::BYTES / ROWS];
                for index in 0..F::HALVES {
                    halves[index * ROWS + row] = bytes[first_half..].as_chunks().0[index];
                }
                for index in 0..F::BLOCK_WORDS {
                    let word = u32::from_le_bytes(bytes[first_word..].as_chunks().0[index]);
                    words[index * ROWS + row] = converted::<F>(word, index, by_bytes).to_le_bytes();
                }
            }
        }
    }
    with_format!(dtype, F => run::<F>(rows, row_bytes, panel));
}

/// The inverse of [`interleave`].
pub(super) fn separate(dtype: DType, panel: &[u8], row_bytes: usize, rows: &mut [u8]) {
    fn run<F: Format>(panel: &[u8], row_bytes: usize, rows: &mut [u8]) {
        let [first_half, first_word] = starts::<F>();
        for (position, block) in panel.chunks_exact(F::BYTES).enumerate() {
            let (halves, words) = block.split_at(2 * ROWS * F::HALVES);
            for (row, bytes) in (0..ROWS).zip(rows.chunks_exact_mut(row_bytes)) {
                let bytes = &mut bytes[position * (F::BYTES / ROWS)..][..F::BYTES / ROWS];
                for index in 0..F::HALVES {
                    bytes[first_half..].as_chunks_mut::<2>().0[index] = halves.as_chunks().0[index * ROWS + row];
                }
                for index in 0..F::BLOCK_WORDS {
                    let word = u32::from_le_bytes(words.as_chunks().0[index * ROWS + row]);
                    bytes[first_word..].as_chunks_mut().0[index] =
                        converted::<F>(word, index, by_elements).to_le_bytes();
                }
            }
        }
    }
    with_format!(dtype, F => run::<F>(panel, row_bytes, rows));
}
