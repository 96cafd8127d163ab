//! Scaled dot-product attention and its gradients, a block of queries by a block of keys at a time, so that the
//! matrix of scores never exists as a whole. This file finds each head's matrices and hands them to threads.

mod backward;
mod dropout;
mod forward;
mod scores;
#[cfg(test)]
mod tests;

use super::gemm::{
    AnyMatrix, Matrix, Product, Scratch, Sizes, Target, copy_panel, panel_width, scratch_len, store_rounded,
    whole_vectors,
};
use super::kernel::{Address, Kernel, Operand};
use super::memory::ALIGN;
use super::simd::{Level, MAX_LANES, prefetch};
use super::threads;
use crate::dtype::DType;
use crate::error::Result;
pub(crate) use dropout::Dropout;
use dropout::Mask;
use std::ops::Range;

/// The multiplications that are worth handing to another thread.
const GRAIN: usize = 1 << 17;
/// The keys whose scores are held at once.
const KEY_BLOCK: usize = 64;

/// What is done to the product of a query and a key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Options {
    pub scale: f32,
    /// Query `i` sees key `j` only if `j <= i + (Tk - Tq)`.
    pub causal: bool,
    /// With `causal`, the most keys that a query sees: the last ones.
    pub window: Option<usize>,
    pub dropout: Option<Dropout>,
}

/// Prepares attention, whose floats but `statistics` may have half precision. The inputs are `q [B, H, Tq, D]`, `k [B, H, Tk, D]`, `v [B, H, Tk, Dv]`, optionally an
/// additive mask `[B, H, Tq, Tk]`, and with dropout a random state. The outputs are `out [B, H, Tq, Dv]`, which need only
/// have contiguous rows, and `statistics [B, H, Tq, 2]`: each query's largest score, and the factor that normalises its
/// weights. A query that sees no key gets zeros, the lowest finite number and 0.
pub(crate) fn forward(level: Level, options: Options, inputs: &[Operand], outputs: &[Operand]) -> impl Kernel + use<> {
    forward::Forward {
        attention: Attention::new(level, options, inputs),
        results: [0, 1].map(|index| Strides::of(&outputs[index])),
    }
}

/// Prepares the gradients. The inputs are `grad_out`, `out`, `statistics` and then those of [`forward`]. The outputs
/// are the gradients of `q`, `k` and `v`, which need only have contiguous rows.
pub(crate) fn backward(level: Level, options: Options, inputs: &[Operand], outputs: &[Operand]) -> impl Kernel + use<> {
    backward::Backward {
        attention: Attention::new(level, options, &inputs[3..]),
        results: [0, 1, 2].map(|index| Strides::of(&inputs[index])),
        gradients: [0, 1, 2].map(|index| Strides::of(&outputs[index])),
    }
}

/// The steps between batch items, heads, positions and features, in elements of a type.
#[derive(Clone, Copy)]
struct Strides([isize; 4], DType);

impl Strides {
    fn of(operand: &Operand) -> Self {
        let has_one_feature = operand.shape.get(3).is_none_or(|&len| len <= 1);
        let strides = operand.strides;
        Self([strides[0], strides[1], strides[2], if has_one_feature { 1 } else { strides[3] }], operand.dtype)
    }

    /// The matrix of one head of one batch item.
    fn matrix(self, address: Address, [item, head]: [usize; 2]) -> AnyMatrix {
        let Self([item_stride, head_stride, strides @ ..], dtype) = self;
        AnyMatrix::new(address, dtype, strides).shifted(item as isize * item_stride + head as isize * head_stride)
    }

    /// The elements of workspace that stand in for so much of a matrix, if it has half precision.
    fn room(self, rows: usize, columns: usize) -> usize {
        if self.1.is_half() { rows * whole_vectors(columns, MAX_LANES) } else { 0 }
    }
}

/// What both directions know of the operation.
struct Attention {
    level: Level,
    options: Options,
    items: usize,
    heads: usize,
    queries: usize,
    keys: usize,
    key_features: usize,
    value_features: usize,
    /// The queries that are handled together, a whole number of vectors.
    query_block: usize,
    qkv: [Strides; 3],
    mask: Option<Strides>,
}

/// The inputs of one head.
struct Head {
    q: AnyMatrix,
    k: AnyMatrix,
    v: AnyMatrix,
    mask: Option<AnyMatrix>,
    dropped: Option<Mask>,
}

impl Attention {
    fn new(level: Level, options: Options, inputs: &[Operand]) -> Self {
        let (q, v) = (inputs[0].shape, inputs[2].shape);
        // Narrow blocks skip more of what causality hides, which is much of a short sequence.
        let is_narrow = options.causal && v[2] <= 2 * KEY_BLOCK;
        Self {
            level,
            options,
            items: q[0],
            heads: q[1],
            queries: q[2],
            keys: v[2],
            key_features: q[3],
            value_features: v[3],
            query_block: if is_narrow { panel_width(level).min(32) } else { panel_width(level).max(32) },
            qkv: [0, 1, 2].map(|index| Strides::of(&inputs[index])),
            mask: inputs[..inputs.len() - options.dropout.iter().len()].get(3).map(Strides::of),
        }
    }

    /// The batch item and head with this flat index.
    fn place(&self, index: usize) -> [usize; 2] {
        [index / self.heads, index % self.heads]
    }

    /// # Safety
    /// The addresses are those of the inputs.
    unsafe fn head(&self, inputs: &[Address], place: [usize; 2]) -> Head {
        let first = (place[0] * self.heads + place[1]) * self.queries * self.keys;
        // SAFETY: with dropout, the last input is the random state.
        let dropped =
            self.options.dropout.map(|dropout| unsafe { Mask::new(dropout, inputs[inputs.len() - 1], first) });
        let [q, k, v] = [0, 1, 2].map(|index| self.qkv[index].matrix(inputs[index], place));
        Head { q, k, v, mask: self.mask.map(|mask| mask.matrix(inputs[3], place)), dropped }
    }

    /// The number of keys that the queries before `end` may see.
    fn keys_seen_before(&self, end: usize) -> usize {
        if self.options.causal { (end + self.keys).saturating_sub(self.queries) } else { self.keys }
    }

    /// The first key that this query or a later one may see.
    fn first_key_seen(&self, query: usize) -> usize {
        self.options.window.map_or(0, |window| self.keys_seen_before(query + 1).saturating_sub(window))
    }

    /// The blocks of keys that some of these queries may see.
    fn key_blocks(&self, queries: &Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        let (first, end) = (self.first_key_seen(queries.start), self.keys_seen_before(queries.end));
        super::gemm::blocks(end - first, KEY_BLOCK).map(move |keys| first + keys.start..first + keys.end).enumerate()
    }

    /// Shares `0..units` of the work between threads, and gives each a workspace with `len` free elements, and after
    /// them those that dropout needs.
    fn share(&self, units: usize, len: usize, work: &(dyn Fn(Range<usize>, Workspace) + Sync)) -> Result<()> {
        let factors = [self.items, self.heads, self.queries + 8, self.keys, self.key_features + self.value_features];
        let tasks = threads::tasks_for(factors.into_iter().fold(1, usize::saturating_mul), GRAIN).min(units);
        let reserved = scratch_len(self.level);
        let len = len + self.options.dropout.map_or(0, |_| dropout::SCRATCH * self.query_block);
        threads::try_run(tasks, &|task| {
            let scratch = Scratch::new(len.saturating_add(reserved))?;
            let free = scratch.start().wrapping_add(reserved);
            work(threads::share(units, task, tasks), Workspace { level: self.level, panels: scratch.start(), free });
            Ok(())
        })
    }
}

/// One thread's scratch: a part for products to use, and a free part for blocks.
#[derive(Clone, Copy)]
struct Workspace {
    level: Level,
    panels: *mut f32,
    free: *mut f32,
}

impl Workspace {
    /// Sets aside a matrix from the free part.
    fn take(&mut self, rows: usize, columns: usize) -> Matrix {
        let matrix = Matrix::with_rows(self.free, columns);
        self.free = matrix.at(rows, 0);
        matrix
    }

    /// Where sums for `out` are taken: there if it is `f32`, and else in the free part, until they are [stored](Self::store).
    #[inline]
    fn sums_for(&mut self, out: AnyMatrix, rows: usize, columns: usize) -> Matrix {
        if out.dtype.is_half() { self.take(rows, whole_vectors(columns, MAX_LANES)) } else { out.of() }
    }

    /// # Safety
    /// Both are valid for the sizes, and have contiguous rows.
    #[inline]
    unsafe fn store(&self, sums: Matrix, rows: usize, columns: usize, out: AnyMatrix) {
        if out.dtype.is_half() {
            // SAFETY: the caller's promise.
            unsafe { store_rounded(self.level, sums, rows, columns, out) }
        }
    }

    /// The first rows of a matrix as `f32`: where they are, or converted into the free part.
    ///
    /// # Safety
    /// The matrix is valid for the sizes, and there is room.
    #[inline]
    unsafe fn widened(&mut self, matrix: AnyMatrix, rows: usize, columns: usize) -> Matrix {
        let wide = self.sums_for(matrix, rows, columns);
        if matrix.dtype.is_half() {
            // SAFETY: the caller's promise.
            unsafe { copy_panel(self.level, matrix, rows, columns, wide) }
        }
        wide
    }

    /// Adds `a` times `b` to `out` if `accumulate`, and otherwise stores it there.
    ///
    /// # Safety
    /// The matrices are valid for the sizes, and `out` has contiguous rows.
    #[inline]
    unsafe fn multiply(
        &self,
        [rows, depth, columns]: [usize; 3],
        (a, b, out): (Matrix, AnyMatrix, Matrix),
        accumulate: bool,
    ) {
        let (sizes, target) = (Sizes { rows, depth, columns }, Target::new(out, accumulate));
        // SAFETY: the caller's promise, and `share` reserved the scratch.
        unsafe { Product::new(self.level, sizes, a.into(), b, target).run(self.panels) }
    }
}

/// Asks for `rows` of a head's matrix, if they are contiguous. They are short runs far apart, which the processor does
/// not foresee, and a head is done in little more time than they take to arrive one by one.
#[inline(always)]
fn fetch(matrix: AnyMatrix, rows: Range<usize>, features: usize) {
    for row in rows.filter(|_| matrix.column_stride == 1) {
        let start = matrix.skip(row, 0).start;
        (0..features * matrix.dtype.size()).step_by(ALIGN).for_each(|byte| prefetch(start.offset(byte as isize).0));
    }
}

/// Zeroes the first `rows` and `columns` of `matrix`.
///
/// # Safety
/// They are writable, and rows are contiguous.
unsafe fn clear(matrix: Matrix, rows: usize, columns: usize) {
    // SAFETY: the caller's promise.
    (0..rows).for_each(|row| unsafe { matrix.at(row, 0).write_bytes(0, columns) });
}
