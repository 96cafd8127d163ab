//! The backward direction. It computes each block of weights again from the scores and the `statistics`. One thread
//! takes a whole head, so that the gradients of its keys and values are summed in one order.

use super::scores::{Queries, transposed_copy};
use super::{Attention, Head, KEY_BLOCK, Strides, Workspace, clear, dropout, fetch};
use crate::backend::cpu::gemm::{AnyMatrix, Matrix, blocks};
use crate::backend::cpu::kernel::{Address, Kernel};
use crate::backend::cpu::simd::math::exp_bounded;
use crate::backend::cpu::simd::{Vector, vectorize};
use crate::error::Result;
use pulp::Simd;
use std::ops::Range;

pub(super) struct Backward {
    pub attention: Attention,
    /// Those of `grad_out`, `out` and `statistics`.
    pub results: [Strides; 3],
    pub gradients: [Strides; 3],
}

impl Kernel for Backward {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        let attention = &self.attention;
        let Attention { queries, keys, query_block, key_features, value_features, .. } = *attention;
        let len = (key_features + 2 * value_features + 2 * KEY_BLOCK + 3) * query_block;
        let ([_, k, v], [grad_q, grad_k, grad_v]) = (attention.qkv, self.gradients);
        let blocks = k.room(KEY_BLOCK, key_features)
            + v.room(KEY_BLOCK, value_features)
            + grad_q.room(query_block, key_features);
        let len = len + blocks + grad_k.room(keys, key_features) + grad_v.room(keys, value_features);
        attention.share(attention.items * attention.heads, len, &|heads, workspace| {
            for place in heads.map(|index| attention.place(index)) {
                let [grad_out, out, statistics] = [0, 1, 2].map(|at| self.results[at].matrix(inputs[at], place));
                let [grad_q, of_keys, of_values] = [0, 1, 2].map(|at| self.gradients[at].matrix(outputs[at], place));
                let mut workspace = workspace;
                let grad_k = workspace.sums_for(of_keys, keys, key_features);
                let grad_v = workspace.sums_for(of_values, keys, value_features);
                // SAFETY: the caller's promise; `len` covers what a pass takes, and tasks have different heads.
                unsafe {
                    let head = attention.head(&inputs[3..], place);
                    let pass = Pass { attention, head, grad_out, out, statistics, grad_q, grad_k, grad_v, workspace };
                    if queries == 0 || attention.options.window.is_some() {
                        clear(grad_k, keys, key_features);
                        clear(grad_v, keys, value_features);
                    }
                    // Without a window the last query sees every key, so its block goes first and initialises their gradients.
                    for start in (0..queries).step_by(query_block).rev() {
                        let range = start..queries.min(start + query_block);
                        vectorize!(attention.level, |simd| pass.differentiate(simd, range));
                    }
                    workspace.store(grad_k, keys, key_features, of_keys);
                    workspace.store(grad_v, keys, value_features, of_values);
                }
            }
        })
    }
}

/// The work on one head.
struct Pass<'a> {
    attention: &'a Attention,
    head: Head,
    grad_out: AnyMatrix,
    out: AnyMatrix,
    statistics: AnyMatrix,
    grad_q: AnyMatrix,
    grad_k: Matrix,
    grad_v: Matrix,
    workspace: Workspace,
}

impl Pass<'_> {
    #[inline(always)]
    unsafe fn differentiate<S: Simd>(&self, simd: S, range: Range<usize>) {
        let Self { attention, ref head, mut workspace, .. } = *self;
        let Attention { key_features, value_features, .. } = *attention;
        let [q, of_queries, grad_out] = [head.q, self.grad_q, self.grad_out].map(|matrix| matrix.skip(range.start, 0));
        let (len, seen) = (range.len(), attention.keys_seen_before(range.end));
        let grad_q = workspace.sums_for(of_queries, len, key_features);
        let follows_others = range.end < attention.queries || attention.options.window.is_some();
        let scale = Vector::splat(simd, attention.options.scale);
        // SAFETY: the promise of `run`. Every block has `width` columns, and is written before it is read.
        unsafe {
            if seen == 0 {
                clear(grad_q, len, key_features);
                return workspace.store(grad_q, len, key_features, of_queries);
            }
            for (matrix, features) in
                [(head.q, key_features), (self.grad_out, value_features), (self.out, value_features)]
            {
                fetch(matrix, range.clone(), features);
            }
            let queries = Queries::new(simd, attention, head, range.clone(), &mut workspace);
            let grad_columns = transposed_copy(self.grad_out, range.clone(), value_features, &mut workspace);
            let out_columns = transposed_copy(self.out, range.clone(), value_features, &mut workspace);
            let statistics = transposed_copy(self.statistics, range.clone(), 2, &mut workspace);
            let [weights, grad_scores] = [(); 2].map(|()| workspace.take(KEY_BLOCK, queries.width));
            // The weighted mean of the gradients of a query's weights is its output times the gradient of that.
            let means = workspace.take(1, queries.width).start;
            for lane in blocks(len, S::F32_LANES).map(|lanes| lanes.start) {
                let mut mean = scale.constant(0.0);
                for feature in 0..value_features {
                    let grad = Vector::load(simd, grad_columns.at(feature, lane));
                    mean = grad.mul_add(Vector::load(simd, out_columns.at(feature, lane)), mean);
                }
                mean.store(means.add(lane));
            }
            for (turn, keys) in attention.key_blocks(&range) {
                let [k, v] = [head.k, head.v].map(|all| all.skip(keys.start, 0));
                let [grad_k, grad_v] = [self.grad_k, self.grad_v].map(|all| all.skip(keys.start, 0));
                if !follows_others {
                    fetch(k, 0..keys.len(), key_features);
                    fetch(v, 0..keys.len(), value_features);
                }
                let mut workspace = workspace;
                let (k, v) =
                    (workspace.widened(k, keys.len(), key_features), workspace.widened(v, keys.len(), value_features));
                queries.score(simd, keys.clone(), k, weights);
                workspace.multiply(
                    [keys.len(), value_features, queries.width],
                    (v, grad_columns.into(), grad_scores),
                    false,
                );
                let mut kept = None;
                if let Some(mask) = head.dropped {
                    let factors =
                        mask.factors(simd, attention, [range.clone(), keys.clone()], queries.width, workspace);
                    dropout::apply(simd, grad_scores, *kept.insert(factors), keys.len(), queries.width);
                }
                for lane in blocks(len, S::F32_LANES).map(|lanes| lanes.start) {
                    let (offset, factor) =
                        (Vector::load(simd, statistics.at(0, lane)), Vector::load(simd, statistics.at(1, lane)));
                    let mean = Vector::load(simd, means.add(lane));
                    let (weights, grad_scores) = (weights.skip(0, lane), grad_scores.skip(0, lane));
                    for key in 0..keys.len() {
                        if lane == 0 && !follows_others {
                            fetch(grad_v.into(), key..key + 1, value_features);
                            fetch(grad_k.into(), key..key + 1, key_features);
                        }
                        // Rounding can leave a huge score above the largest.
                        let exponent = (Vector::load(simd, weights.at(key, 0)) - offset).at_most(scale.constant(0.0));
                        let (weight, grad) =
                            (exp_bounded(exponent) * factor, Vector::load(simd, grad_scores.at(key, 0)));
                        weight.store(weights.at(key, 0));
                        (weight * ((grad - mean) * scale)).store(grad_scores.at(key, 0));
                    }
                }
                if let Some(kept) = kept {
                    dropout::apply(simd, weights, kept, keys.len(), queries.width);
                }
                workspace.multiply([keys.len(), len, value_features], (weights, grad_out, grad_v), follows_others);
                workspace.multiply([keys.len(), len, key_features], (grad_scores, q, grad_k), follows_others);
                let matrices = (grad_scores.transposed(), k.into(), grad_q);
                workspace.multiply([len, keys.len(), key_features], matrices, turn > 0);
            }
            workspace.store(grad_q, len, key_features, of_queries);
        }
    }
}
