//! Scaled dot-product attention and its gradients: matrix products around one kernel over the rows of scores. The
//! scores are scratch, made for as many heads at a time as fit, and never kept for the backward pass.

use super::product::multiply;
use super::rows::{Rows, Team};
use crate::backend::cube::code::Code;
use crate::backend::cube::launch::{Call, Program, Slot, Walk, Word};
use crate::backend::cube::schedule::Schedule;
use crate::backend::cube::view::{Axis, Space, View};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::Attention;

const MOST_SCORE_BYTES: u64 = 1 << 29;

/// From queries, keys, values and perhaps a mask, to the mixed values and the log-sum-exp.
pub fn forward(schedule: &mut Schedule, options: &Attention, operands: &[View], results: &[View]) -> Result<()> {
    in_parts(schedule, &operands[0], &operands[1], |schedule, part| {
        let [q, k, v, out, logsumexp] = [&operands[0], &operands[1], &operands[2], &results[0], &results[1]].map(part);
        let weights = pair_products(schedule, &q, &k)?;
        weigh(schedule, options, [&weights, &logsumexp], operands.get(3).map(part), None)?;
        multiply(schedule, &weights, &v, &out)
    })
}

/// From the gradient, the results and the operands of [`forward`], to the gradients of queries, keys and values.
pub fn backward(schedule: &mut Schedule, options: &Attention, operands: &[View], results: &[View]) -> Result<()> {
    in_parts(schedule, &operands[3], &operands[4], |schedule, part| {
        let [gradient, logsumexp, q, k, v] = [0, 2, 3, 4, 5].map(|at| part(&operands[at]));
        let (weights, slopes) = (pair_products(schedule, &q, &k)?, pair_products(schedule, &gradient, &v)?);
        weigh(schedule, options, [&weights, &logsumexp], operands.get(6).map(part), Some(&slopes))?;
        multiply(schedule, &slopes, &k, &part(&results[0]))?;
        multiply(schedule, &transposed(&slopes), &q, &part(&results[1]))?;
        multiply(schedule, &transposed(&weights), &gradient, &part(&results[2]))
    })
}

/// Calls `work` for each block of batch items or of heads, with the function that cuts it out of an operand.
fn in_parts(
    schedule: &mut Schedule,
    q: &View,
    k: &View,
    work: impl Fn(&mut Schedule, &dyn Fn(&View) -> View) -> Result<()>,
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
            schedule.scoped(|schedule| work(schedule, &part))?;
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

/// Turns products into weights in place. Without `slopes` it writes the log-sum-exp. With them it reads that, and
/// turns the gradient of the weights into that of the products.
fn weigh(
    schedule: &mut Schedule,
    options: &Attention,
    [weights, logsumexp]: [&View; 2],
    mask: Option<View>,
    slopes: Option<&View>,
) -> Result<()> {
    let (queries, keys) = (weights.shape[2], weights.shape[3]);
    let axis = |axis: usize| {
        let masked = mask.as_ref().map_or(0, |mask| mask.strides[axis]);
        let position = i64::from(axis == 2 && options.causal);
        Axis::new(weights.shape[axis], [weights.strides[axis], logsumexp.strides[axis], masked, position])
    };
    let (space, team) = (Space::new(4, (0..3).map(axis)), Team::new(schedule, keys, 3)?);
    let mut call = Call::new(schedule, weights.len());
    let program = Weigh {
        weights: call.output(weights),
        slopes: slopes.map(|view| call.output(view)),
        logsumexp: call.bind(logsumexp, 1, slopes.is_none()),
        mask: mask.as_ref().map(|mask| (call.input(mask), call.word(mask.strides[3]))),
        scale: call.word((options.scale.to_f64() as f32).to_bits()),
        lead: call.word(keys as i64 - if options.causal { queries as i64 } else { 0 }),
        walk: call.walk(&space),
        rows: team.rows(&mut call, keys),
    };
    call.launch(program, team.tasks(space.len()))
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Weigh {
    weights: Slot,
    slopes: Option<Slot>,
    logsumexp: Slot,
    /// With its stride along the keys.
    mask: Option<(Slot, Word)>,
    scale: Word,
    /// The last key that the first query sees. The walk's fourth array adds what later ones gain.
    lead: Word,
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
                last.ge(key.reinterpret(DType::I32)).select(score, f64::NEG_INFINITY)
            };
            // A query that sees no key has weights of zero.
            match self.slopes {
                None => {
                    let peak = row.max(1, score);
                    let shift = (peak.is_infinite() & peak.lt(0)).select(peak.like(0), peak);
                    let sum = row.sum(1, |key| (score(key) - shift).exp());
                    let factor = sum.eq(0).select(sum, sum.recip());
                    row.for_columns(|key| code.store(self.weights, start + key, (score(key) - shift).exp() * factor));
                    row.once(|| code.store(self.logsumexp, statistic, shift + sum.log()));
                }
                Some(slopes) => {
                    let total = code.load(self.logsumexp, statistic);
                    let shift = (total.is_infinite() & total.lt(0)).select(total.like(0), total);
                    let mean = row.sum(1, |key| (score(key) - shift).exp() * code.load(slopes, start + key));
                    row.for_columns(|key| {
                        let weight = (score(key) - shift).exp();
                        code.store(slopes, start + key, weight * (code.load(slopes, start + key) - mean) * scale);
                        code.store(self.weights, start + key, weight);
                    });
                }
            }
        });
    }
}
