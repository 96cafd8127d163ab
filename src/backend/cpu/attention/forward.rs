//! The forward direction. Each query keeps the largest score and the sum of weights so far, and rescales its output
//! when a later block of keys raises the largest.

use super::scores::{Queries, scale_row};
use super::{Attention, Head, KEY_BLOCK, Strides, Workspace, clear, dropout};
use crate::backend::cpu::gemm::{AnyMatrix, Matrix, blocks, copy_panel, whole_vectors};
use crate::backend::cpu::kernel::{Address, Kernel};
use crate::backend::cpu::simd::math::exp_bounded;
use crate::backend::cpu::simd::{Vector, vectorize};
use crate::error::Result;
use pulp::Simd;
use std::ops::Range;

/// So few queries would leave most lanes of a block idle, and go one by one with the keys along the lanes.
const MAX_LONE_QUERIES: usize = 2;
/// Where the largest score starts. Being finite, it gives a hidden key the weight 0 even if every key is hidden.
const LOWEST: f32 = f32::MIN;

pub(super) struct Forward {
    pub attention: Attention,
    /// Those of `out` and `statistics`.
    pub results: [Strides; 2],
}

impl Kernel for Forward {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        let attention = &self.attention;
        let Attention { level, queries, query_block, key_features, value_features, .. } = *attention;
        let are_lone = queries <= MAX_LONE_QUERIES && attention.options.dropout.is_none();
        let blocks_in_head = queries.div_ceil(query_block);
        let len = (key_features + KEY_BLOCK + 3) * query_block + if are_lone { attention.keys } else { 0 };
        let len =
            len + attention.qkv[1].room(KEY_BLOCK, key_features) + self.results[0].room(query_block, value_features);
        attention.share(attention.items * attention.heads * blocks_in_head, len, &|units, workspace| {
            for unit in units {
                let (index, turn) = (unit / blocks_in_head, unit % blocks_in_head);
                // Early and late blocks alternate, so that threads sharing a causal head have equal work.
                let block = if turn % 2 == 0 { turn / 2 } else { blocks_in_head - 1 - turn / 2 };
                let range = block * query_block..queries.min((block + 1) * query_block);
                let place = attention.place(index);
                let [out, statistics] = [0, 1].map(|at| self.results[at].matrix(outputs[at], place));
                // SAFETY: the caller's promise; `len` covers what a pass takes, and units have different queries.
                unsafe {
                    let (head, statistics) = (attention.head(inputs, place), statistics.of());
                    let pass = Pass { attention, head, out, statistics, workspace };
                    if are_lone {
                        range.for_each(|query| vectorize!(level, |simd| pass.attend_alone(simd, query)));
                    } else {
                        vectorize!(level, |simd| pass.attend(simd, range));
                    }
                }
            }
        })
    }
}

/// The work on one head.
struct Pass<'a> {
    attention: &'a Attention,
    head: Head,
    out: AnyMatrix,
    statistics: Matrix,
    workspace: Workspace,
}

impl Pass<'_> {
    #[inline(always)]
    unsafe fn attend<S: Simd>(&self, simd: S, range: Range<usize>) {
        let Self { attention, ref head, mut workspace, .. } = *self;
        let (result, features, len) = (self.out.skip(range.start, 0), attention.value_features, range.len());
        let out = workspace.sums_for(result, len, features);
        let (zero, seen) = (Vector::splat(simd, 0.0), attention.keys_seen_before(range.end));
        // SAFETY: the promise of `run`. Every block has `width` columns, and is written before it is read.
        unsafe {
            let queries = Queries::new(simd, attention, head, range.clone(), &mut workspace);
            let scores = workspace.take(KEY_BLOCK, queries.width);
            let [largest, sums, factors] = [(); 3].map(|()| workspace.take(1, queries.width).start);
            for lanes in blocks(len, S::F32_LANES) {
                zero.constant(LOWEST).store(largest.add(lanes.start));
                zero.store(sums.add(lanes.start));
            }
            if seen == 0 {
                clear(out, len, features);
            }
            for (turn, keys) in attention.key_blocks(&range) {
                let k = { workspace }.widened(head.k.skip(keys.start, 0), keys.len(), attention.key_features);
                queries.score(simd, keys.clone(), k, scores);
                for lane in blocks(len, S::F32_LANES).map(|lanes| lanes.start) {
                    let (before, scores) = (Vector::load(simd, largest.add(lane)), scores.skip(0, lane));
                    let now = largest_of(before, scores, keys.len());
                    let factor = exp_bounded(before - now);
                    let sum = Vector::load(simd, sums.add(lane)).mul_add(factor, weigh(scores, keys.len(), now));
                    now.store(largest.add(lane));
                    sum.store(sums.add(lane));
                    factor.store(factors.add(lane));
                }
                if let Some(mask) = head.dropped {
                    let block = [range.clone(), keys.clone()];
                    let kept = mask.factors(simd, attention, block, queries.width, workspace);
                    dropout::apply(simd, scores, kept, keys.len(), queries.width);
                }
                if turn > 0 {
                    scale_rows(simd, out, len, features, factors);
                }
                let matrices = (scores.transposed(), head.v.skip(keys.start, 0), out);
                workspace.multiply([len, keys.len(), features], matrices, turn > 0);
            }
            for lanes in blocks(len, S::F32_LANES) {
                inverse_or_zero(Vector::load(simd, sums.add(lanes.start))).store(factors.add(lanes.start));
            }
            for (lane, query) in range.enumerate() {
                (*self.statistics.at(query, 0), *self.statistics.at(query, 1)) =
                    (*largest.add(lane), *factors.add(lane));
            }
            scale_rows(simd, out, len, features, factors);
            workspace.store(out, len, features, result);
        }
    }

    #[inline(always)]
    unsafe fn attend_alone<S: Simd>(&self, simd: S, query: usize) {
        let Self { attention, ref head, mut workspace, .. } = *self;
        let Attention { level, key_features, value_features, .. } = *attention;
        let (lanes, first, result) = (S::F32_LANES, attention.first_key_seen(query), self.out.skip(query, 0));
        let (seen, k, v) =
            (attention.keys_seen_before(query + 1) - first, head.k.skip(first, 0), head.v.skip(first, 0));
        let out = workspace.sums_for(result, 1, value_features);
        let q = workspace.take(1, whole_vectors(key_features, lanes));
        let (scores, vectors) = (workspace.take(1, whole_vectors(seen, lanes)), seen.div_ceil(lanes));
        // SAFETY: the promise of `run`. The scores are padded to whole vectors with hidden keys.
        unsafe {
            copy_panel(level, head.q.skip(query, 0), 1, key_features, q);
            scale_row(simd, q.start, key_features, attention.options.scale);
            if let Some(mask) = head.mask {
                copy_panel(level, mask.skip(query, first), 1, seen, scores);
            }
            workspace.multiply([1, key_features, seen], (q, k.transposed(), scores), head.mask.is_some());
            (seen..vectors * lanes).for_each(|key| *scores.at(0, key) = f32::NEG_INFINITY);
            let folded = Matrix::with_rows(scores.start, lanes);
            let largest = largest_of(Vector::splat(simd, LOWEST), folded, vectors);
            let largest = largest.constant(simd.reduce_max_f32s(largest.raw));
            let sum = largest.constant(weigh(folded, vectors, largest).sum());
            workspace.multiply([1, seen, value_features], (scores, v, out), false);
            let factor = inverse_or_zero(sum).as_slice()[0];
            scale_row(simd, out.start, value_features, factor);
            workspace.store(out, 1, value_features, result);
            (*self.statistics.at(query, 0), *self.statistics.at(query, 1)) = (largest.as_slice()[0], factor);
        }
    }
}

/// The largest of `start` and the first vectors of `rows` rows. A NaN is passed over here and spoils the sum later.
#[inline(always)]
unsafe fn largest_of<S: Simd>(start: Vector<S>, scores: Matrix, rows: usize) -> Vector<S> {
    // Two chains hide the latency of a comparison.
    let [mut front, mut back] = [start; 2];
    for pair in 0..rows.div_ceil(2) {
        // SAFETY: the caller vouches for the rows.
        unsafe {
            front = front.at_least(Vector::load(start.simd, scores.at(pair, 0)));
            back = back.at_least(Vector::load(start.simd, scores.at(rows - 1 - pair, 0)));
        }
    }
    front.at_least(back)
}

/// Replaces the first vectors of `rows` rows by their weights, and returns the sum of those.
#[inline(always)]
unsafe fn weigh<S: Simd>(scores: Matrix, rows: usize, largest: Vector<S>) -> Vector<S> {
    let mut sum = largest.constant(0.0);
    for at in (0..rows).map(|row| scores.at(row, 0)) {
        // SAFETY: the caller vouches for the rows.
        unsafe {
            let weight = exp_bounded(Vector::load(largest.simd, at) - largest);
            weight.store(at);
            sum = sum + weight;
        }
    }
    sum
}

#[inline(always)]
fn inverse_or_zero<S: Simd>(sum: Vector<S>) -> Vector<S> {
    sum.when(sum.equal(sum.constant(0.0)), sum.constant(1.0) / sum)
}

#[inline(always)]
unsafe fn scale_rows<S: Simd>(simd: S, matrix: Matrix, rows: usize, columns: usize, factors: *const f32) {
    for row in 0..rows {
        // SAFETY: the caller vouches for the matrix and for a factor for each row.
        unsafe { scale_row(simd, matrix.at(row, 0), columns, *factors.add(row)) };
    }
}
