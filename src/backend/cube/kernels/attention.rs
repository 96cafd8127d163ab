//! Scaled dot-product attention and its gradients: matrix products around one kernel over the rows of scores. The
//! scores are scratch, made for as many heads at a time as fit, and never kept for the backward pass.

use super::generate::{Draw, element};
use super::product::multiply;
use super::rows::{Rows, Team};
use crate::backend::cube::code::{Code, Slot, Val, Word};
use crate::backend::cube::launch::{Call, Program, Schedule, Walk};
use crate::backend::cube::view::{Axis, Space, View};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::Attributes;

const MOST_SCORE_BYTES: u64 = 1 << 29;

/// From queries, keys, values, perhaps a mask and perhaps a random state, to the mixed values and each query's statistics.
pub fn forward(schedule: &mut Schedule, options: &Attributes, operands: &[View], results: &[View]) -> Result<()> {
    let (operands, state) = split(options, operands);
    in_parts(schedule, &operands[0], &operands[1], |schedule, first, part| {
        let [q, k, v, out, statistics] = [&operands[0], &operands[1], &operands[2], &results[0], &results[1]].map(part);
        let (weights, mask) = (pair_products(schedule, &q, &k)?, operands.get(3).map(part));
        weigh(schedule, options, [&weights, &statistics], mask, state.map(|state| (state, first)), None)?;
        multiply(schedule, &weights, &v, &out)
    })
}

/// From the gradient, the results and the operands of [`forward`], to the gradients of queries, keys and values.
pub fn backward(schedule: &mut Schedule, options: &Attributes, operands: &[View], results: &[View]) -> Result<()> {
    let (operands, state) = split(options, operands);
    in_parts(schedule, &operands[3], &operands[4], |schedule, first, part| {
        let [gradient, statistics, q, k, v] = [0, 2, 3, 4, 5].map(|at| part(&operands[at]));
        let (weights, slopes) = (pair_products(schedule, &q, &k)?, pair_products(schedule, &gradient, &v)?);
        let mask = operands.get(6).map(part);
        weigh(schedule, options, [&weights, &statistics], mask, state.map(|state| (state, first)), Some(&slopes))?;
        multiply(schedule, &slopes, &k, &part(&results[0]))?;
        multiply(schedule, &transposed(&slopes), &q, &part(&results[1]))?;
        multiply(schedule, &transposed(&weights), &gradient, &part(&results[2]))
    })
}

/// The operands before the random state, and that state if there is dropout.
fn split<'a>(options: &Attributes, operands: &'a [View]) -> (&'a [View], Option<&'a View>) {
    let (operands, state) = operands.split_at(operands.len() - options.find("dropout").iter().len());
    (operands, state.first())
}

/// Calls `work` for each block of batch items or of heads, with the position of its first score among all, and the
/// function that cuts it out of an operand.
fn in_parts(
    schedule: &mut Schedule,
    q: &View,
    k: &View,
    work: impl Fn(&mut Schedule, u64, &dyn Fn(&View) -> View) -> Result<()>,
) -> Result<()> {
    let (items, heads) = (q.shape[0], q.shape[1]);
    let room = MOST_SCORE_BYTES.min(schedule.device.most_bytes / 2) as usize / size_of::<f32>();
    let fitting = (room / q.shape[2].saturating_mul(k.shape[2]).max(1)).max(1);
    let item_step = (fitting / heads.max(1)).max(1);
    for item in (0..items).step_by(item_step) {
        for head in (0..heads).step_by(fitting) {
            let part = |view: &View| {
                view.span(0, item as i64, 1, item_step.min(items - item)).span(
                    1,
                    head as i64,
                    1,
                    fitting.min(heads - head),
                )
            };
            let first = (item * heads + head) as u64 * q.shape[2] as u64 * k.shape[2] as u64;
            schedule.scoped(|schedule| work(schedule, first, &part))?;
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
/// turns the gradient of the weights into that of the products. Dropout comes with its state and the first position.
fn weigh(
    schedule: &mut Schedule,
    options: &Attributes,
    [weights, statistics]: [&View; 2],
    mask: Option<View>,
    dropout: Option<(&View, u64)>,
    slopes: Option<&View>,
) -> Result<()> {
    let (queries, keys) = (weights.shape[2], weights.shape[3]);
    let axis = |axis: usize| {
        let masked = mask.as_ref().map_or(0, |mask| mask.strides[axis]);
        let position = i64::from(axis == 2 && options.flag("causal"));
        Axis::new(weights.shape[axis], [weights.strides[axis], statistics.strides[axis], masked, position])
    };
    let (space, team) = (Space::new(4, (0..3).map(axis)), Team::new(schedule, keys, 3)?);
    let mut call = Call::new(schedule, weights.len());
    let program = Weigh {
        weights: call.output(weights),
        slopes: slopes.map(|view| call.output(view)),
        statistics: (call.bind(statistics, 1, slopes.is_none()), call.word(statistics.strides[3])),
        dropout: dropout.map(|(state, first)| Dropping {
            draw: Draw::new(&mut call, state, options.count("stream")),
            first: [first as u32, (first >> 32) as u32].map(|half| call.word(half)),
            probability: call.word((options.number("dropout") as f32).to_bits()),
            factor: call.word((options.number("factor") as f32).to_bits()),
        }),
        mask: mask.as_ref().map(|mask| (call.input(mask), call.word(mask.strides[3]))),
        scale: call.word((options.number("scale") as f32).to_bits()),
        lead: call.word(keys as i64 - if options.flag("causal") { queries as i64 } else { 0 }),
        window: options.find("window").map(|_| call.word(options.count("window").min(i32::MAX as u64))),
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
    dropout: Option<Dropping>,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Dropping {
    draw: Draw,
    /// The position in the draw of the first weight, low word first.
    first: [Word; 2],
    probability: Word,
    factor: Word,
}

impl Dropping {
    /// `value` times the factor of the weight that lies so far from the first.
    fn apply<'c>(&self, code: &'c Code, key: [Val<'c>; 2], offset: Val<'c>, value: Val<'c>) -> Val<'c> {
        let low = code.word(self.first[0]) + offset;
        let number = element(key, [low, code.word(self.first[1]) + low.lt(offset).count()]);
        let [probability, factor] = [self.probability, self.factor].map(|word| code.word(word).reinterpret(DType::F32));
        number.ge(probability).select(value * factor, 0)
    }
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
            let dropout = self.dropout.map(|dropout| (dropout, dropout.draw.key(code)));
            let dropped = |key, value| {
                let offset = row.index * row.columns + key;
                dropout.map_or(value, |(dropout, seed)| dropout.apply(code, seed, offset, value))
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
