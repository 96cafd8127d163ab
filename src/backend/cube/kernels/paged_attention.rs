//! Attention over a pool of pages. A plane, or a unit where there are none, has some features of one head of one token. Each of its units
//! keeps a running softmax over its share of the keys, and at the end they join those.

use crate::backend::cube::code::{Code, Slot, Word};
use crate::backend::cube::launch::{Call, Program, Schedule};
use crate::backend::cube::view::View;
use crate::dtype::DType::{F32, U32};
use crate::error::Result;
use crate::ir::Attributes;

/// The features that a unit has: by itself, and in a plane. The scores are computed once for each such chunk.
const CHUNKS: [u32; 2] = [16, 64];
/// The terms of a score in one round of its loop.
const TERMS: u32 = 16;

/// The operands are those of the operation `paged_attention`.
pub fn add(schedule: &mut Schedule, options: &Attributes, operands: &[View], out: &View) -> Result<()> {
    let [queries, new, pool, list, places] = operands else { unreachable!("it has five operands") };
    let ([tokens, heads, features], key_heads) = ([0, 1, 2].map(|axis| queries.shape[axis]), new.shape[1] / 2);
    let lanes = schedule.device.plane.unwrap_or(1);
    let chunk = CHUNKS[usize::from(lanes > 1 && features > CHUNKS[0] as usize)];
    let (page_len, chunks) = (options.count("page_len") as usize, features.div_ceil(chunk as usize));
    let pages = pool.shape[0] / (2 * key_heads * page_len);
    let window = options.count("window").min((pages * page_len + tokens) as u64) as usize;
    schedule.check_iterations(window.div_ceil(lanes as usize).saturating_mul(features.div_ceil(TERMS as usize) + 2))?;
    let mut call = Call::new(schedule, out.len().saturating_mul(window));
    let program = PagedAttention {
        out: call.output(out),
        inputs: [queries, new, pool, list, places].map(|view| call.input(view)),
        query_strides: [0, 1, 2].map(|axis| call.word(queries.strides[axis])),
        sizes: [heads, key_heads, features, chunks, page_len, window].map(|size| call.word(size)),
        lens: [tokens, pages, list.len()].map(|len| call.word(len)),
        scale: call.word((options.number("scale") as f32).to_bits()),
        lanes,
        chunk,
    };
    call.launch(program, tokens * heads * chunks * lanes as usize)
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct PagedAttention {
    out: Slot,
    inputs: [Slot; 5],
    query_strides: [Word; 3],
    sizes: [Word; 6],
    /// The tokens, the pool's pages and the list's, past which nothing is read whatever the tables say.
    lens: [Word; 3],
    scale: Word,
    lanes: u32,
    chunk: u32,
}

impl Program for PagedAttention {
    fn write(&self, code: &Code) {
        let [queries, new, pool, list, places] = self.inputs;
        let [heads, key_heads, features, chunks, page_len, window] = self.sizes.map(|size| code.word(size));
        let ([tokens, pages, listed], strides) =
            (self.lens.map(|len| code.word(len)), self.query_strides.map(|query_stride| code.word(query_stride)));
        code.each(|task| {
            let (task, lane) = (task / self.lanes, task % self.lanes);
            let (token, head, first) = (task / chunks / heads, task / chunks % heads, task % chunks * self.chunk);
            let [table, position, cached] = [0, 1, 2].map(|at| code.load(places, token * 3 + at).cast(U32));
            let (key_head, zero) = (head / (heads / key_heads), code.float(F32, 0.0));
            let seen = [(position + 1).larger(window) - window + lane, position + 1, code.index(self.lanes)];
            // The largest score, the sum of the weights, and those of the values.
            let start = [vec![zero.like(f64::from(f32::MIN))], vec![zero; 1 + self.chunk as usize]].concat();
            let state = code.fold_all(seen, &start, |key, state| {
                let (entry, source) = (table + key / page_len, token + key - position);
                let page = code.load_if(key.lt(cached) & entry.lt(listed), list, entry).cast(U32);
                let (is_old, is_new) = (key.lt(cached) & page.lt(pages), key.ge(cached) & source.lt(tokens));
                let element = |head, feature| {
                    let (head, feature) = (page.like(head), page.like(feature));
                    let row = (page * key_heads * 2 + head) * page_len + key % page_len;
                    let old = code.load_if(is_old & feature.lt(features), pool, row * features + feature);
                    let at = (source * key_heads * 2 + head) * features + feature;
                    is_old.select(old, code.load_if(is_new & feature.lt(features), new, at))
                };
                let [score] = code.fold([code.index(0), features, code.index(TERMS)], [zero], |first, [sum]| {
                    [(0..TERMS).map(|at| first + at).fold(sum, |sum, feature| {
                        let at = token * strides[0] + head * strides[1] + feature * strides[2];
                        sum + code.load_if(feature.lt(features), queries, at) * element(key_head, feature)
                    })]
                });
                let score = score * code.word(self.scale).reinterpret(F32);
                let peak = state[0].larger(score);
                let (decay, weight) = ((state[0] - peak).exp(), (score - peak).exp());
                let mixed = (0..)
                    .zip(&state[2..])
                    .map(|(at, &sum): (u32, _)| sum * decay + weight * element(key_heads + key_head, first + at));
                [peak, state[1] * decay + weight].into_iter().chain(mixed).collect()
            });
            let bits = || (0..self.lanes.ilog2()).map(|bit| 1 << bit);
            let peak = bits().fold(state[0], |peak, bit| peak.larger(peak.shuffle(bit)));
            let decay = (state[0] - peak).exp();
            let sums = Vec::from_iter(
                state[1..].iter().map(|&sum| bits().fold(sum * decay, |sum, bit| sum + sum.shuffle(bit))),
            );
            for (at, &sum) in (0..self.chunk).zip(&sums[1..]) {
                let feature = first + at;
                code.when(feature.lt(features) & lane.eq(at % self.lanes), || {
                    code.store(self.out, task / chunks * features + feature, sum / sums[0])
                });
            }
        });
    }
}
