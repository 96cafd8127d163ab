//! Blocks of scores, which both directions compute alike. A block has a row for each key and a lane for each query,
//! so that a softmax never reduces across lanes and the keys are read where they are.

use super::{Attention, Head, Workspace};
use crate::backend::cpu::gemm::{AnyMatrix, Matrix, blocks, copy_panel, whole_vectors};
use crate::backend::cpu::simd::{MAX_LANES, Vector};
use pulp::Simd;
use std::ops::Range;

/// A vector read `n` elements before the middle has its first `n` lanes negative.
static STEP: [[f32; MAX_LANES]; 2] = [[-1.0; MAX_LANES], [1.0; MAX_LANES]];

/// A block of queries, ready to meet keys.
pub(super) struct Queries<'a> {
    attention: &'a Attention,
    head: &'a Head,
    workspace: Workspace,
    range: Range<usize>,
    /// The number of queries, rounded up to whole vectors.
    pub width: usize,
    /// The scaled queries, one in each column.
    columns: Matrix,
}

impl<'a> Queries<'a> {
    /// Takes a block with a row for each feature from `workspace`.
    ///
    /// # Safety
    /// The head has these queries and the workspace has the room.
    #[inline(always)]
    pub unsafe fn new<S: Simd>(
        simd: S,
        attention: &'a Attention,
        head: &'a Head,
        range: Range<usize>,
        workspace: &mut Workspace,
    ) -> Self {
        let (features, width) = (attention.key_features, whole_vectors(range.len(), S::F32_LANES));
        // SAFETY: the caller's promise.
        unsafe {
            let columns = transposed_copy(head.q, range.clone(), features, workspace);
            scale_row(simd, columns.start, features * width, attention.options.scale);
            Self { attention, head, workspace: *workspace, range, width, columns }
        }
    }

    /// Writes the masked scores of `keys`, which are the rows of `k`.
    ///
    /// # Safety
    /// The head has these keys, and `scores` has a row of `width` for each.
    #[inline(always)]
    pub unsafe fn score<S: Simd>(&self, simd: S, keys: Range<usize>, k: Matrix, scores: Matrix) {
        let Self { attention, head, ref range, .. } = *self;
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(mask) = head.mask {
                let mask = mask.skip(range.start, keys.start).transposed();
                copy_panel(attention.level, mask, keys.len(), range.len(), scores);
            }
            let sizes = [keys.len(), attention.key_features, self.width];
            self.workspace.multiply(sizes, (k, self.columns.into(), scores), head.mask.is_some());
        }
        for key in keys.start..keys.end.min(attention.first_key_seen(range.end - 1)) {
            let blind = range.clone().rev().take_while(|&query| attention.first_key_seen(query) > key);
            // SAFETY: these are lanes of the block.
            blind.for_each(|query| unsafe { *scores.at(key - keys.start, query - range.start) = f32::NEG_INFINITY });
        }
        let (zero, hidden) = (Vector::splat(simd, 0.0), Vector::splat(simd, f32::NEG_INFINITY));
        for key in attention.keys_seen_before(range.start + 1).max(keys.start)..keys.end {
            let blind_queries = key + attention.queries - attention.keys - range.start;
            for lanes in blocks(blind_queries, S::F32_LANES) {
                let at = scores.at(key - keys.start, 0).wrapping_add(lanes.start);
                // SAFETY: the block's last query sees the key, so the blind ones lie within the row.
                unsafe {
                    let step = Vector::load(simd, STEP.as_ptr().cast::<f32>().add(MAX_LANES - lanes.len()));
                    hidden.when(step.less(zero), Vector::load(simd, at)).store(at);
                }
            }
        }
    }
}

/// Takes a block from `workspace`, and fills its columns with `rows` of `matrix`.
///
/// # Safety
/// The matrix has these rows of `features` elements, and the workspace has the room.
pub(super) unsafe fn transposed_copy(
    matrix: AnyMatrix,
    rows: Range<usize>,
    features: usize,
    workspace: &mut Workspace,
) -> Matrix {
    let copy = workspace.take(features, whole_vectors(rows.len(), workspace.level.lanes()));
    // SAFETY: the caller's promise.
    unsafe { copy_panel(workspace.level, matrix.skip(rows.start, 0).transposed(), features, rows.len(), copy) };
    copy
}

/// # Safety
/// `len` elements at `row` are initialised and writable.
#[inline(always)]
pub(super) unsafe fn scale_row<S: Simd>(simd: S, row: *mut f32, len: usize, factor: f32) {
    let (factor, whole) = (Vector::splat(simd, factor), len - len % S::F32_LANES);
    // SAFETY: the caller's promise.
    unsafe {
        for at in (0..len / S::F32_LANES).map(|vector| row.add(vector * S::F32_LANES)) {
            (Vector::load(simd, at) * factor).store(at);
        }
        if whole < len {
            (Vector::load_first(simd, row.add(whole), len - whole) * factor).store_first(row.add(whole), len - whole);
        }
    }
}
