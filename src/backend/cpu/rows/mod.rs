//! Loops along the rows of a contiguous tile: reductions, softmax and normalisation. Those with several passes
//! make each pass over a group of rows, so that the wait for one row's horizontal sum overlaps the next row's work.

pub(super) mod fold;
mod normalize;
mod reduce;
mod rms_normalize;
pub(super) mod softmax;
#[cfg(test)]
mod tests;

use super::kernel::Address;
use super::simd::Level;
pub(crate) use normalize::{NORMALIZE, NORMALIZE_GRADIENT};
pub(crate) use reduce::{beats, expand, reduce};
pub(crate) use rms_normalize::{RMS_NORMALIZE, RMS_NORMALIZE_GRADIENT};
pub(crate) use softmax::{LOG_SOFTMAX, SOFTMAX};
use std::ops::Range;

/// Works on a row-major tile of `rows` by `columns`, on the calling thread.
///
/// # Safety
/// The addresses that the operation uses are aligned and valid for the whole tile, or for one element a row where
/// it says so. Outputs overlap no input.
pub(crate) type RowLoop =
    unsafe fn(level: Level, outputs: &[Address; 2], inputs: &[Address; 3], rows: usize, columns: usize, parameter: f32);

/// The most rows in a group.
const GROUP: usize = 16;

/// Cuts `0..rows` into groups that stay in the first-level cache from one pass to the next.
#[inline(always)]
fn groups(rows: usize, columns: usize) -> impl Iterator<Item = Range<usize>> {
    const ELEMENTS: usize = 2048;
    let size = (ELEMENTS >> columns.max(1).ilog2()).clamp(1, GROUP);
    let group = move |start: usize| (start < rows).then(|| start..rows.min(start + size));
    std::iter::successors(group(0), move |last| group(last.end))
}
