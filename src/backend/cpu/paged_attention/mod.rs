//! Causal attention for the tokens of several sequences, whose earlier keys and values lie in the pages of a pool.
//!
//! A token's result has the same bits whatever other tokens come with it, and whether its keys are in the pool or new. No key that it
//! may not see enters its sums, so another sequence's NaN cannot reach it.

mod tile;

use super::gemm::{AnyMatrix, Matrix, Scratch, Sizes, blocks, copy_panel, whole_vectors};
use super::kernel::{Address, Kernel, Operand};
use super::memory::ALIGN;
use super::simd::math::exp_bounded;
use super::simd::{Level, MAX_LANES, Vector, prefetch, vectorize};
use super::threads;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ir::Attributes;
use pulp::Simd;
use smallvec::SmallVec;
use std::ops::Range;

/// The most queries, over the tokens and the heads that share keys, whose scores are held at once.
const MAX_QUERIES: usize = 48;
/// The keys that are transposed at a time.
const KEY_BLOCK: usize = 64;
/// The multiplications that are worth handing to another thread.
const GRAIN: usize = 1 << 14;

pub(super) struct PagedAttention {
    level: Level,
    scale: f32,
    window: usize,
    page_len: usize,
    dtype: DType,
    tokens: usize,
    key_heads: usize,
    /// The heads of queries for each head of keys.
    group: usize,
    features: usize,
    /// Those of the pool, and those in the list.
    pages: [usize; 2],
    query_strides: [isize; 3],
}

/// Consecutive tokens of one sequence.
#[derive(Clone)]
struct Run {
    tokens: Range<usize>,
    /// Where its sequence's pages start in the list.
    table: usize,
    /// Its first position, and the number of the sequence's positions that are in the pool.
    position: usize,
    cached: usize,
}

impl PagedAttention {
    /// The operands are those of the operation `paged_attention`. All but the queries are row-major, as is the output.
    pub fn new(level: Level, attributes: &Attributes, inputs: &[Operand]) -> Self {
        let (queries, key_heads, page_len) = (inputs[0], inputs[1].shape[1] / 2, attributes.count("page_len") as usize);
        Self {
            level,
            scale: attributes.number("scale") as f32,
            window: usize::try_from(attributes.count("window")).unwrap_or(usize::MAX),
            page_len,
            dtype: inputs[2].dtype,
            tokens: queries.shape[0],
            key_heads,
            group: queries.shape[1] / key_heads,
            features: queries.shape[2],
            pages: [inputs[2].shape[0] / (2 * key_heads * page_len), inputs[3].shape[0]],
            query_strides: [0, 1, 2].map(|axis| queries.strides[axis]),
        }
    }

    /// Checks that every token's keys exist.
    fn runs(&self, list: &[i64], places: &[[i64; 3]]) -> Result<SmallVec<[Run; 16]>> {
        let (mut runs, longest) = (SmallVec::<[Run; 16]>::new(), (MAX_QUERIES / self.group).max(1));
        for (token, place) in places.iter().enumerate() {
            let [table, position, cached] = place.map(|number| usize::try_from(number).unwrap_or(usize::MAX));
            let follows =
                |run: &&mut Run| (run.table, run.cached, run.position + run.tokens.len()) == (table, cached, position);
            if let Some(run) = runs.last_mut().filter(follows).filter(|run| run.tokens.len() < longest) {
                run.tokens.end += 1;
                continue;
            }
            let pages = list.get(table..).and_then(|pages| pages.get(..cached.div_ceil(self.page_len)));
            let is_in_pool =
                pages.is_some_and(|pages| pages.iter().all(|&page| (0..self.pages[0] as i64).contains(&page)));
            let has_new_keys = position.checked_sub(cached).is_some_and(|before| before <= token);
            ensure!(is_in_pool && has_new_keys, Index, "token {token} has keys outside the cache");
            runs.push(Run { tokens: token..token + 1, table, position, cached });
        }
        Ok(runs)
    }

    /// The positions that the token at this one sees.
    fn seen(&self, position: usize) -> Range<usize> {
        (position + 1).saturating_sub(self.window)..position + 1
    }

    /// The keys or values of some positions, in stretches that are each a matrix. `head` counts those of keys, then those of values.
    ///
    /// # Safety
    /// The addresses are those of the inputs, and the run has been checked.
    unsafe fn stretches(
        &self,
        inputs: &[Address],
        run: &Run,
        head: usize,
        mut positions: Range<usize>,
    ) -> impl Iterator<Item = (Range<usize>, AnyMatrix)> {
        let (&Self { features, page_len, dtype, .. }, heads) = (self, 2 * self.key_heads);
        let new = AnyMatrix::new(inputs[1], dtype, [(heads * features) as isize, 1]).skip(0, head * features);
        let pool = AnyMatrix::new(inputs[2], dtype, [features as isize, 1]);
        std::iter::from_fn(move || {
            let first = Some(positions.start).filter(|_| !positions.is_empty())?;
            positions.start = positions.end.min((first / page_len + 1) * page_len);
            if first >= run.cached {
                return Some((first..positions.start, new.skip(run.tokens.start + first - run.position, 0)));
            }
            positions.start = positions.start.min(run.cached);
            // SAFETY: the caller's promise.
            let page = |index: usize| unsafe { *inputs[3].cast::<i64>().add(run.table + index) } as usize;
            let rows = |index: usize| pool.skip((page(index) * heads + head) * page_len, 0);
            // The next page is anywhere.
            if positions.start < run.cached.min(positions.end) {
                let next = rows(first / page_len + 1).start;
                (0..page_len * features * dtype.size())
                    .step_by(ALIGN)
                    .for_each(|byte| prefetch(next.offset(byte as isize).0));
            }
            Some((first..positions.start, rows(first / page_len).skip(first % page_len, 0)))
        })
    }

    /// The queries of a run that share one head of keys.
    ///
    /// # Safety
    /// As for [`Kernel::run`], and the run has been checked.
    unsafe fn attend(&self, inputs: &[Address], out: Address, run: &Run, head: usize) -> Result<()> {
        let (&Self { level, group, features, .. }, count) = (self, run.tokens.len());
        let (first, last) = (self.seen(run.position), self.seen(run.position + count - 1));
        let (all, rows, width) = (first.start..last.end, count * group, whole_vectors(features, MAX_LANES));
        // Rows of scores and of transposed keys have room for one more vector.
        let (pitch, block_pitch) = (whole_vectors(all.len(), MAX_LANES) + MAX_LANES, KEY_BLOCK + MAX_LANES);
        let scratch = Scratch::new(rows * (2 * width + pitch + 1) + features * block_pitch)?;
        let queries = Matrix::with_rows(scratch.start(), width);
        let sums = queries.skip(rows, 0);
        let keys = Matrix::with_rows(sums.at(rows, 0), block_pitch);
        let scores = Matrix::with_rows(keys.at(features, 0), pitch);
        let (factors, [token_stride, strides @ ..]) = (scores.at(rows, 0), self.query_strides);
        let seen = |token: usize| self.seen(run.position + token);
        // SAFETY: the caller's promise, and all these matrices lie within the scratch.
        unsafe {
            for (index, token) in run.tokens.clone().enumerate() {
                let given = AnyMatrix::new(inputs[0], DType::F32, strides).shifted(token as isize * token_stride);
                copy_panel(level, given.skip(head * group, 0), group, features, queries.skip(index * group, 0));
            }
            // Blocks start at pages.
            let skipped = all.start % self.page_len;
            for block in blocks(all.len() + skipped, KEY_BLOCK) {
                let block = all.start + block.start.max(skipped) - skipped..all.start + block.end - skipped;
                for (positions, matrix) in self.stretches(inputs, run, head, block.clone()) {
                    copy_panel(
                        level,
                        matrix.transposed(),
                        features,
                        positions.len(),
                        keys.skip(0, positions.start - block.start),
                    );
                }
                let sizes = Sizes { rows, depth: features, columns: block.len() };
                tile::multiply(level, sizes, queries, keys.into(), scores.skip(0, block.start - all.start), false);
            }
            vectorize!(level, |simd| for row in 0..rows {
                let seen = seen(row / group);
                *factors.add(row) = weigh(simd, scores.at(row, seen.start - all.start), seen.len(), self.scale);
            });
            sums.start.write_bytes(0, rows * width);
            for (positions, values) in self.stretches(inputs, run, self.key_heads + head, all.clone()) {
                let mix = |rows: Range<usize>, seen: Range<usize>| {
                    let sizes = Sizes { rows: rows.len(), depth: seen.len(), columns: features };
                    let (weights, values) =
                        (scores.skip(rows.start, seen.start - all.start), values.skip(seen.start - positions.start, 0));
                    tile::multiply(level, sizes, weights, values, sums.skip(rows.start, 0), true);
                };
                if positions.start >= last.start && positions.end <= first.end {
                    mix(0..rows, positions.clone());
                    continue;
                }
                for token in 0..count {
                    let seen = seen(token).start.max(positions.start)..seen(token).end.min(positions.end);
                    (!seen.is_empty()).then(|| mix(token * group..(token + 1) * group, seen));
                }
            }
            vectorize!(level, |simd| for row in 0..rows {
                let place = ((run.tokens.start + row / group) * self.key_heads + head) * group + row % group;
                for span in blocks(features, level.lanes()) {
                    let mixed = Vector::load(simd, sums.at(row, span.start)) * Vector::splat(simd, *factors.add(row));
                    mixed.store_up_to(out.cast::<f32>().add(place * features + span.start), span.len());
                }
            });
        }
        Ok(())
    }
}

/// Turns products into weights, and gives the factor that normalises those.
///
/// # Safety
/// There are `len` of them, and room for one more vector.
#[inline(always)]
unsafe fn weigh<S: Simd>(simd: S, scores: *mut f32, len: usize, scale: f32) -> f32 {
    let (lanes, scale) = (S::F32_LANES, Vector::splat(simd, scale));
    let (mut largest, mut sum) = (scale.constant(f32::MIN), scale.constant(0.0));
    // SAFETY: the caller's promise.
    unsafe {
        for span in blocks(len, lanes) {
            (Vector::load_up_to(simd, scores.add(span.start), span.len()) * scale).store(scores.add(span.start));
        }
        scale.constant(f32::NEG_INFINITY).store(scores.add(len));
        for span in blocks(len, lanes) {
            largest = largest.at_least(Vector::load(simd, scores.add(span.start)));
        }
        let largest = largest.constant(simd.reduce_max_f32s(largest.raw));
        for span in blocks(len, lanes) {
            let weight = exp_bounded(Vector::load(simd, scores.add(span.start)) - largest);
            weight.store(scores.add(span.start));
            sum = sum + weight;
        }
    }
    let sum = sum.sum();
    if sum == 0.0 { 0.0 } else { sum.recip() }
}

impl Kernel for PagedAttention {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        if self.tokens * self.group * self.features == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        let (list, places) = unsafe {
            (
                std::slice::from_raw_parts(inputs[3].cast(), self.pages[1]),
                std::slice::from_raw_parts(inputs[4].cast(), self.tokens),
            )
        };
        let runs = self.runs(list, places)?;
        let keys: usize =
            runs.iter().map(|run| run.tokens.len() * self.seen(run.position + run.tokens.len()).len()).sum();
        let (units, work) =
            (runs.len() * self.key_heads, keys.saturating_mul(self.key_heads * self.group * self.features));
        // Runs differ in length, so each is a task of its own.
        let tasks = if threads::tasks_for(work, GRAIN) > 1 { units } else { 1 };
        threads::try_run(tasks, &|task| {
            threads::share(units, task, tasks).try_for_each(|unit| {
                // SAFETY: the caller's promise, and units have different queries.
                unsafe { self.attend(inputs, outputs[0], &runs[unit / self.key_heads], unit % self.key_heads) }
            })
        })
    }
}
