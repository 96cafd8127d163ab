//! Attention as matrix products around one kernel over the rows of scores. The scores are scratch of a bounded size, made
//! for a block of heads or of queries at a time, and never kept for the backward pass.

use super::Attention;
use super::dropout::Dropping;
use crate::backend::cube::code::{Code, Slot, Word};
use crate::backend::cube::kernels::product::multiply;
use crate::backend::cube::kernels::region;
use crate::backend::cube::kernels::rows::{Rows, Team};
use crate::backend::cube::launch::{Call, Program, Schedule, Walk};
use crate::backend::cube::view::{Axis, Space, View};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::Epilogue;
use std::ops::Range;

const MAX_SCORE_BYTES: u64 = 1 << 29;

/// Some batch items, heads and queries. It has all of an axis unless it has only one of each before that.
struct Block([Range<usize>; 3]);

impl Block {
    /// Its part of an array with a row for each query, or with 2 `axes` for each key.
    fn cut(&self, view: &View, axes: usize) -> View {
        let ranges = self.0[..axes].iter().enumerate();
        ranges.fold(view.clone(), |view, (axis, range)| view.span(axis, range.start as i64, 1, range.len()))
    }
}

pub(super) fn add(schedule: &mut Schedule, attention: &Attention) -> Result<()> {
    let (shape, keys) = (&attention.inputs[0].shape, attention.lens()[1]);
    let rows = MAX_SCORE_BYTES.min(schedule.device.max_bytes / 2) as usize / size_of::<f32>() / keys.max(1);
    let steps = [rows / (shape[1] * shape[2]).max(1), rows / shape[2].max(1), rows].map(|step| step.max(1));
    // Without queries there is still a block, which writes the keys' gradients.
    let ranges = |axis: usize| {
        let starts = (0..shape[axis].max(usize::from(axis == 2))).step_by(steps[axis]);
        starts.map(move |start| start..shape[axis].min(start + steps[axis]))
    };
    for items in ranges(0) {
        for heads in ranges(1) {
            for queries in ranges(2) {
                let block = Block([items.clone(), heads.clone(), queries]);
                schedule.scoped(|schedule| add_block(schedule, attention, &block))?;
            }
        }
    }
    Ok(())
}

fn add_block(schedule: &mut Schedule, attention: &Attention, block: &Block) -> Result<()> {
    let [q, k, v] = [0, 1, 2].map(|at| block.cut(&attention.inputs[at], if at == 0 { 3 } else { 2 }));
    let weights = pair_products(schedule, &q, &k)?;
    let Some((gradient, results)) = attention.gradients else {
        weigh(schedule, attention, block, &weights, None)?;
        return multiply(schedule, &weights, &v, &block.cut(attention.mixed, 3));
    };
    let gradient = block.cut(gradient, 3);
    let slopes = pair_products(schedule, &gradient, &v)?;
    weigh(schedule, attention, block, &weights, Some(&slopes))?;
    multiply(schedule, &slopes, &k, &block.cut(&results[0], 3))?;
    for (left, right, out) in [(&slopes, &q, &results[1]), (&weights, &gradient, &results[2])] {
        let (left, out) = (transposed(left), block.cut(out, 2));
        if block.0[2].start == 0 {
            multiply(schedule, &left, right, &out)?;
        } else {
            let term = [schedule.scratch(out.dtype, &out.shape)?];
            multiply(schedule, &left, right, &term[0])?;
            region::finish(schedule, Epilogue { addend: true, ..Epilogue::NONE }, (&term, 0), &out, &out)?;
        }
    }
    Ok(())
}

fn transposed(view: &View) -> View {
    view.permuted(&[0, 1, 3, 2])
}

/// The product of each row of `a` with each row of `b`.
fn pair_products(schedule: &mut Schedule, a: &View, b: &View) -> Result<View> {
    let products = schedule.scratch(DType::F32, &[a.shape[0], a.shape[1], a.shape[2], b.shape[2]])?;
    multiply(schedule, a, &transposed(b), &products).map(|()| products)
}

/// Turns products into weights in place. Without `slopes` it writes the statistics. With them it reads those, and
/// turns the gradient of the weights into that of the products.
fn weigh(
    schedule: &mut Schedule,
    attention: &Attention,
    block: &Block,
    weights: &View,
    slopes: Option<&View>,
) -> Result<()> {
    let (options, shape, keys) = (attention.options, &attention.inputs[0].shape, weights.shape[3]);
    let (statistics, mask) = (block.cut(attention.statistics, 3), attention.mask.map(|mask| block.cut(mask, 3)));
    let axis = |axis: usize| {
        let masked = mask.as_ref().map_or(0, |mask| mask.strides[axis]);
        let position = i64::from(axis == 2 && options.is_causal);
        Axis::new(weights.shape[axis], [weights.strides[axis], statistics.strides[axis], masked, position])
    };
    let [item, head, query] = block.0.each_ref().map(|range| range.start);
    let (space, team) = (Space::new(4, (0..3).map(axis)), Team::new(schedule, keys, 3)?);
    let mut call = Call::new(schedule, weights.len());
    let program = Weigh {
        weights: call.output(weights),
        slopes: slopes.map(|view| call.output(view)),
        statistics: (call.bind(&statistics, 1, slopes.is_none()), call.word(statistics.strides[3])),
        dropout: options.dropout.zip(attention.state).map(|(dropout, state)| {
            (Dropping::new(&mut call, dropout, state), call.word((item * shape[1] + head) * shape[2] + query))
        }),
        mask: mask.as_ref().map(|mask| (call.input(mask), call.word(mask.strides[3]))),
        scale: call.word(options.scale.to_bits()),
        lead: call.word(attention.lead() + if options.is_causal { query as i64 } else { 0 }),
        window: options.window.map(|window| call.word(window.min(i32::MAX as u64))),
        walk: call.walk(&space),
        rows: team.rows(&mut call, keys),
    };
    call.launch(program, team.tasks(space.len()))
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Weigh {
    weights: Slot,
    slopes: Option<Slot>,
    /// With the stride between the two of a query.
    statistics: (Slot, Word),
    /// With the number of the block's first row among all.
    dropout: Option<(Dropping, Word)>,
    /// With its stride along the keys.
    mask: Option<(Slot, Word)>,
    scale: Word,
    /// The last key that the first query sees. The walk's fourth array adds what later ones gain.
    lead: Word,
    /// The most keys that a query sees.
    window: Option<Word>,
    walk: Walk,
    rows: Rows,
}

impl Program for Weigh {
    fn write(&self, code: &Code) {
        self.rows.each(code, |row| {
            let point = self.walk.at(code, row.index);
            let [start, statistic, masked, gained] = [0, 1, 2, 3].map(|array| point.offset(array));
            let scale = code.word(self.scale).reinterpret(DType::F32);
            let last = (gained + code.word(self.lead)).reinterpret(DType::I32);
            let score = |key| {
                let key = start.like(key);
                let score = code.load(self.weights, start + key) * scale;
                let score =
                    self.mask.map_or(score, |(mask, step)| score + code.load(mask, masked + code.word(step) * key));
                let distance = last - key.reinterpret(DType::I32);
                let is_near = self.window.map(|window| distance.lt(code.word(window).reinterpret(DType::I32)));
                is_near.into_iter().fold(distance.ge(0), |seen, near| seen & near).select(score, f64::NEG_INFINITY)
            };
            let dropout = self
                .dropout
                .map(|(dropping, first)| (dropping.factors(code, row.columns), code.word(first) + row.index));
            let dropped = |key, value| {
                let factor = dropout.as_ref().map(|(factors, row)| factors(*row, key));
                factor.map_or(value, |factor| factor.eq(0).select(factor, factor * value))
            };
            let (statistics, second) = (self.statistics.0, statistic + code.word(self.statistics.1));
            match self.slopes {
                None => {
                    // A query that sees no key has weights of zero.
                    let peak = row.max(1, score);
                    let peak = (peak.is_infinite() & peak.lt(0)).select(peak.like(f64::from(f32::MIN)), peak);
                    let sum = row.sum(1, |key| (score(key) - peak).exp());
                    let factor = sum.eq(0).select(sum, sum.recip());
                    row.for_columns(|key| {
                        code.store(self.weights, start + key, dropped(key, (score(key) - peak).exp() * factor));
                    });
                    row.once(|| {
                        code.store(statistics, statistic, peak);
                        code.store(statistics, second, factor);
                    });
                }
                Some(slopes) => {
                    let (peak, factor) = (code.load(statistics, statistic), code.load(statistics, second));
                    let weight = |key| (score(key) - peak).exp() * factor;
                    let slope = |key| dropped(key, code.load(slopes, start + key));
                    let mean = row.sum(1, |key| weight(key) * slope(key));
                    row.for_columns(|key| {
                        let weight = weight(key);
                        code.store(slopes, start + key, weight * (slope(key) - mean) * scale);
                        code.store(self.weights, start + key, dropped(key, weight));
                    });
                }
            }
        });
    }
}
