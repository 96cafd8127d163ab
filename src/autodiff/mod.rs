//! Reverse-mode differentiation. The rules are tensor code, so they run eagerly, are traced, and are themselves
//! differentiated by an enclosing gradient call.

mod collective;
mod control;
mod divisor;
mod heavy;
mod pointwise;
mod rules;
mod sum;

pub(crate) use divisor::divisor;
pub(crate) use sum::{Sum, wide_zeros};

use crate::error::{Result, ensure};
use crate::ir::Op;
use crate::shape::Size;
use crate::shape::guards::{equal, show};
use crate::tensor::heavy::GradientStep;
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
    let sum = differentiate("grad", recording.finish(), &loss, None)?.remove(0);
    operation_with("grad", &[], || Ok(sum.total(&x)?.cast(x.dtype())))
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
    on_final: Option<OnFinal>,
) -> Result<Vec<Sum>> {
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
        sums(tape, &[(loss.clone(), loss.uniform_like(1.0))], on_final)
    })
}

/// From the gradients of some tensors to those of what the tape watches, which are zeros where there is no path.
/// Those of half-precision tensors are `f32`, as they may be parts of larger sums.
pub(crate) fn pull_back(tape: Tape, seeds: &[(Tensor, Tensor)]) -> Result<Vec<Tensor>> {
    let watched = tape.watched.clone();
    let sums = sums(tape, seeds, None)?;
    backward(|| sums.into_iter().zip(&watched).map(|(sum, x)| Ok(sum.total(x)?.widened())).collect())
}

fn backward<R>(work: impl FnOnce() -> R) -> R {
    watch::IS_BACKWARD.during(true, work)
}

/// Is given the position and the dense gradient of each watched tensor, as soon as nothing more will be added to that.
pub(crate) type OnFinal<'a> = &'a mut dyn FnMut(usize, Tensor) -> Result<()>;

/// The position of each watched tensor, after the number of entries that come before its first use. The least is first.
fn first_uses(tape: &Tape) -> Vec<(usize, usize)> {
    let uses = tape.entries.iter().enumerate().rev();
    let first: FxHashMap<_, _> =
        uses.flat_map(|(index, entry)| entry.operands.iter().map(move |operand| (operand.identity(), index))).collect();
    let place = |tensor: &Tensor| first.get(&tensor.identity()).copied().unwrap_or(usize::MAX);
    let mut order = Vec::from_iter(tape.watched.iter().map(place).zip(0..));
    order.sort_unstable();
    order
}

/// The gradients so far, by the identity of their tensors.
type Sums = FxHashMap<usize, Sum>;

fn sums(mut tape: Tape, seeds: &[(Tensor, Tensor)], on_final: Option<OnFinal>) -> Result<Vec<Sum>> {
    let mut sums = Sums::default();
    for (x, gradient) in seeds.iter().filter(|(x, _)| tape.tracks(x)) {
        backward(|| sums.entry(x.identity()).or_default().add(gradient.clone()))?;
    }
    let sum_of = |sums: &Sums, x: &Tensor| sums.get(&x.identity()).cloned().unwrap_or_default();
    let mut listener = on_final.map(|on_final| (on_final, first_uses(&tape)));
    loop {
        if let Some((on_final, waiting)) = &mut listener {
            while let Some((_, position)) = waiting.pop_if(|(before, _)| *before >= tape.entries.len()) {
                let x = &tape.watched[position];
                on_final(position, sum_of(&sums, x).total(x)?.widened())?;
            }
        }
        let Some(entry) = tape.entries.pop() else { break };
        if entry.results.iter().any(|result| sums.contains_key(&result.identity())) {
            let wanted = Vec::from_iter(entry.operands.iter().map(|operand| tape.tracks(operand)));
            backward(|| entry.origin.run(|| pass_through(&entry, &wanted, &mut sums)))?;
        }
    }
    Ok(tape.watched.iter().map(|x| sum_of(&sums, x)).collect())
}

/// Takes the gradients of an entry's results, and adds to those of its `wanted` operands.
fn pass_through(Entry { rule, operands, results, .. }: &Entry, wanted: &[bool], sums: &mut Sums) -> Result<()> {
    let rounds = !matches!(rule, Rule::Primitive(op) if rules::passes_any_type(op));
    let take = |result: &Tensor| {
        let total = sums.remove(&result.identity()).map(|sum| sum.total(result)).transpose()?;
        Ok(total.map(|total| if rounds { total.cast(result.dtype()) } else { total }))
    };
    let incoming = results.iter().map(take).collect::<Result<Vec<_>>>()?;
    let step = &GradientStep { operands, results, incoming: &incoming, wanted, is_decomposed: false };
    let outgoing = match (rule, &incoming[0]) {
        (Rule::Custom(pullback), _) => pullback(&incoming)?,
        (Rule::Primitive(op @ (Op::Cond(_) | Op::Loop(_) | Op::Custom(..))), _) => control::pull_back(op, step)?,
        (Rule::Primitive(Op::Heavy(heavy)), _) => heavy::pull_back(heavy, step)?,
        (Rule::Primitive(Op::Slice(span)), Some(gradient)) => {
            return sums.entry(operands[0].identity()).or_default().add_slice(&operands[0], span, gradient.clone());
        }
        (Rule::Primitive(op @ (Op::IndexSelect(axis) | Op::Gather(axis))), Some(gradient)) => {
            let adds = if let Op::Gather(_) = op { Op::ScatterAdd(*axis) } else { Op::IndexAdd(*axis) };
            sums.entry(operands[0].identity()).or_default().add_lookup(adds, operands[1].clone(), gradient);
            return Ok(());
        }
        (Rule::Primitive(op), Some(gradient)) => rules::pull_back(op, step, gradient)?,
        (Rule::Primitive(op), None) => return Err(rules::missing(op)),
    };
    for ((operand, gradient), _) in operands.iter().zip(outgoing).zip(wanted).filter(|(_, wanted)| **wanted) {
        gradient.map_or(Ok(()), |gradient| sums.entry(operand.identity()).or_default().add(gradient))?;
    }
    Ok(())
}
