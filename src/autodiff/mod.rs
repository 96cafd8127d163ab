//! Reverse-mode differentiation. The rules are tensor code, so they run eagerly, are traced, and are themselves
//! differentiated by an enclosing gradient call.

mod collective;
mod composite;
mod control;
mod pointwise;
mod rules;

pub(crate) use collective::{gather_parts, share, sum_parts};
pub(crate) use control::CustomRule;

use crate::error::{Result, ensure};
use crate::ir::Op;
use crate::shape::Size;
use crate::shape::guards::{equal, show};
use crate::tensor::tape::{Entry, Recording, Rule, Tape};
use crate::tensor::{Tensor, operation_with, watch};
use rustc_hash::FxHashMap;

/// The gradient of `function`, which gives a single number, at `x`. Calls nest, for derivatives of any order.
///
/// `function` may return a `Tensor` or a `Result<Tensor>`. For the gradients of parameters, see
/// [`value_and_grad`](crate::value_and_grad).
///
/// ```
/// # use sporecast::prelude::*;
/// let x = Tensor::from_vec(vec![1.0f32, 2.0], [2]);
/// let slope = |x: &Tensor| grad(x, |x| x.pow(3).sum_all());
/// assert_eq!(slope(&x)?.to_vec::<f32>()?, [3.0, 12.0]);
/// assert_eq!(grad(&x, |x| slope(x).map(|slope| slope.sum_all()))?.to_vec::<f32>()?, [6.0, 12.0]);
/// # Ok::<(), sporecast::Error>(())
/// ```
///
/// # Errors
/// If `x` is not a float tensor, or the function fails or gives anything but one float.
#[track_caller]
pub fn grad<L: Into<Tensor>>(x: &Tensor, function: impl FnOnce(&Tensor) -> L) -> Result<Tensor> {
    let x = variable("grad", x)?;
    let recording = Recording::start(vec![x.clone()]);
    let loss = function(&x).into();
    Ok(differentiate("grad", recording.finish(), &loss, &mut ByRows::default(), None)?.remove(0))
}

/// A handle of its own for a tensor to be watched, so that other uses of the tensor stay constants.
#[track_caller]
pub(crate) fn variable(name: &'static str, x: &Tensor) -> Result<Tensor> {
    operation_with(name, &[x], || {
        ensure!(
            x.ty()?.dtype.is_float(),
            Gradient,
            "only floats have gradients, not {}; cast the tensor first",
            x.dtype()
        );
        x.alias()
    })
}

/// The gradients of a loss for what the tape watches.
#[track_caller]
pub(crate) fn differentiate(
    name: &'static str,
    tape: Tape,
    loss: &Tensor,
    by_rows: &mut ByRows,
    on_final: Option<OnFinal>,
) -> Result<Vec<Tensor>> {
    operation_with(name, &[loss], || {
        let ty = loss.ty()?;
        ensure!(ty.dtype.is_float(), Gradient, "the loss must be a float, not {}", ty.dtype);
        let single = equal(&ty.len(), &Size::ONE);
        ensure!(
            single,
            Gradient,
            "the loss must be one number, not {}; reduce it, as with `mean_all`",
            show(&ty.shape)
        );
        tape.check_seen(loss)?;
        loss.keep()?;
        pull_back_by_rows(tape, &[(loss.clone(), loss.uniform_like(1.0))], by_rows, on_final)
    })
}

/// From the gradients of some tensors to those of what the tape watches, which are zeros where there is no path.
pub(crate) fn pull_back(tape: Tape, seeds: &[(Tensor, Tensor)]) -> Result<Vec<Tensor>> {
    pull_back_by_rows(tape, seeds, &mut ByRows::default(), None)
}

/// For some watched tensors, by identity: the indices of each look-up of their rows, with its gradient. These are left
/// out of the dense gradient. A tensor that is used in any other way leaves the map, and its gradient is all dense.
pub(crate) type ByRows = FxHashMap<usize, Vec<(Tensor, Tensor)>>;

/// Is given the position and the dense gradient of each watched tensor, as soon as nothing more will be added to that.
pub(crate) type OnFinal<'a> = &'a mut dyn FnMut(usize, Tensor) -> Result<()>;

/// The position of each watched tensor, after the number of entries that come before its first use. The least is first.
fn first_uses(tape: &Tape) -> Vec<(usize, usize)> {
    let uses = tape.entries.iter().enumerate().rev();
    let first: FxHashMap<_, _> =
        uses.flat_map(|(index, entry)| entry.operands.iter().map(move |own| (own.identity(), index))).collect();
    let place = |own: &Tensor| first.get(&own.identity()).copied().unwrap_or(usize::MAX);
    let mut order = Vec::from_iter(tape.watched.iter().map(place).zip(0..));
    order.sort_unstable();
    order
}

fn pull_back_by_rows(
    mut tape: Tape,
    seeds: &[(Tensor, Tensor)],
    by_rows: &mut ByRows,
    on_final: Option<OnFinal>,
) -> Result<Vec<Tensor>> {
    fn accumulate(gradients: &mut FxHashMap<usize, Tensor>, of: &Tensor, gradient: Tensor) -> Result<()> {
        let sum = gradients.remove(&of.identity()).map_or_else(|| gradient.clone(), |sum| sum + &gradient);
        sum.ty()?;
        gradients.insert(of.identity(), sum);
        Ok(())
    }
    let mut gradients = FxHashMap::default();
    for (of, gradient) in seeds.iter().filter(|(of, _)| tape.tracks(of)) {
        accumulate(&mut gradients, of, gradient.clone())?;
    }
    let mut listener = on_final.map(|on_final| (on_final, first_uses(&tape)));
    loop {
        if let Some((on_final, waiting)) = &mut listener {
            while let Some((_, position)) = waiting.pop_if(|(before, _)| *before >= tape.entries.len()) {
                let own = &tape.watched[position];
                on_final(position, gradients.get(&own.identity()).cloned().unwrap_or_else(|| own.uniform_like(0.0)))?;
            }
        }
        let Some(Entry { rule, operands, results, origin }) = tape.entries.pop() else { break };
        let incoming: Vec<_> = results.iter().map(|result| gradients.remove(&result.identity())).collect();
        if incoming.iter().all(Option::is_none) {
            continue;
        }
        if let (Rule::Primitive(Op::IndexSelect(0)), Some(gradient)) = (&rule, &incoming[0])
            && let Some(rows) = by_rows.get_mut(&operands[0].identity())
        {
            rows.push((operands[1].clone(), gradient.clone()));
            continue;
        }
        let wanted: Vec<_> = operands.iter().map(|operand| tape.tracks(operand)).collect();
        let step = || {
            let outgoing = match (&rule, &incoming[0]) {
                (Rule::Custom(pullback), _) => pullback(&incoming)?,
                (Rule::Primitive(op @ (Op::Cond(_) | Op::Loop(_) | Op::Custom(..))), _) => control::pull_back(
                    op,
                    &control::Step { operands: &operands, results: &results, incoming: &incoming, wanted: &wanted },
                )?,
                (Rule::Primitive(op), Some(gradient)) => rules::pull_back(
                    op,
                    &rules::Step { operands: &operands, results: &results, gradient, wanted: &wanted },
                )?,
                (Rule::Primitive(op), None) => return Err(rules::missing(op)),
            };
            let mut outgoing = operands.iter().zip(outgoing).zip(&wanted).filter(|(_, wanted)| **wanted);
            outgoing.try_for_each(|((operand, gradient), _)| {
                gradient.map_or(Ok(()), |own| accumulate(&mut gradients, operand, own))
            })
        };
        watch::setting(&watch::IS_BACKWARD, true, || origin.run(step))?;
    }
    let gradient = |watched: &Tensor| {
        let Some(dense) = gradients.get(&watched.identity()) else { return watched.uniform_like(0.0) };
        let rows = by_rows.remove(&watched.identity()).unwrap_or_default();
        rows.iter().fold(dense.clone(), |sum, (indices, rows)| sum.index_add(0, indices, rows))
    };
    Ok(tape.watched.iter().map(gradient).collect())
}
