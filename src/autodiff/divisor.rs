//! Finds what a loss divides its sum by. That is how much its batch counts when gradients are accumulated.

use crate::dtype::DType;
use crate::ir::{Binary, Op, Reduction, Unary};
use crate::ops::where_;
use crate::shape::Size;
use crate::tensor::Tensor;
use crate::tensor::tape::{Entry, Rule, Tape};
use rustc_hash::{FxHashMap, FxHashSet};

/// A way back from the loss on which everything is linear.
#[derive(Clone, Copy, Default)]
struct Way {
    /// The last of its divisors, in a list where each has the position of the one before.
    last: Option<usize>,
    /// Beyond a sum, a quotient may be that of each item by a number of its own, so only means count.
    is_within_sum: bool,
}

/// The product of all that the sum in `loss`, a single number, is divided by. Factors and added terms change nothing. Of
/// several means the first that was computed counts, but one of the watched tensors alone, such as a penalty, comes last.
pub(crate) fn divisor(tape: &Tape, loss: &Tensor) -> Option<Tensor> {
    let mut reached = FxHashMap::from_iter([(loss.identity(), Way::default())]);
    let (mut divisors, mut means, mut hidden_sum) = (Vec::new(), Vec::new(), None);
    for entry in tape.entries.iter().rev() {
        if reached.is_empty() {
            break;
        }
        for result in &entry.results {
            let is_repeated = |way: &Way| way.is_within_sum && result.rank() == 0;
            let Some(mut way) = reached.remove(&result.identity()).filter(|way| !is_repeated(way)) else { continue };
            let mut divide = |way: &mut Way, divisor| {
                divisors.push((divisor, way.last));
                way.last = Some(divisors.len() - 1);
            };
            if let Some(mean) = tape.means.get(&result.identity()) {
                divide(&mut way, &mean.divisor);
                means.extend(way.last.map(|last| (mean.terms.as_ref().unwrap_or(result), last)));
                reached.extend(mean.terms.iter().map(|terms| (terms.identity(), Way { is_within_sum: true, ..way })));
                continue;
            }
            match entry.rule {
                // What comes out of compiled code, control flow or `recompute` to be divided is taken for a sum.
                Rule::Custom(_) | Rule::Primitive(Op::Custom(..) | Op::Cond(_) | Op::Loop(_) | Op::StopGradient) => {
                    hidden_sum = way.last.or(hidden_sum);
                    continue;
                }
                _ if !is_linear(tape, entry) => continue,
                Rule::Primitive(Op::Broadcast(_)) if way.is_within_sum => continue,
                // The losses of several tasks.
                Rule::Primitive(Op::Concat(_)) if entry.operands.iter().all(is_single) => way.is_within_sum = false,
                Rule::Primitive(Op::Reduce(..)) if !way.is_within_sum => {
                    means.extend(way.last.map(|last| (result, last)));
                    way.is_within_sum = true;
                }
                Rule::Primitive(Op::Binary(Binary::Div)) if !way.is_within_sum => divide(&mut way, &entry.operands[1]),
                _ => {}
            }
            reached.extend(
                entry.operands.iter().filter(|operand| tape.tracks(operand)).map(|tensor| (tensor.identity(), way)),
            );
        }
    }
    let alone = if means.len() > 1 { of_watched_alone(tape) } else { FxHashSet::default() };
    let of_data = means.iter().rfind(|(terms, _)| !alone.contains(&terms.identity()));
    let last = of_data.or(means.last()).map(|(_, last)| *last).or(hidden_sum)?;
    let (first, before) = divisors[last];
    if before.is_none() {
        return Some(first.clone());
    }
    let factors = std::iter::successors(Some(last), |&at| divisors[at].1)
        .map(|at| divisors[at].0.stop_gradient().cast(DType::F32).reshape(()).to(loss.device()));
    factors.reduce(|product, factor| product * factor).map(|product| where_(&product.is_finite(), &product, 1))
}

fn is_single(x: &Tensor) -> bool {
    x.ty().is_ok_and(|ty| ty.len() == Size::ONE)
}

fn is_linear(tape: &Tape, Entry { rule, operands, .. }: &Entry) -> bool {
    let Rule::Primitive(op) = rule else { return false };
    match op {
        Op::Binary(Binary::Div) => !tape.tracks(&operands[1]),
        Op::Binary(Binary::Mul) => !operands.iter().all(|operand| tape.tracks(operand)),
        Op::Binary(Binary::Add | Binary::Sub) | Op::Unary(Unary::Neg) | Op::Reduce(Reduction::Sum, ..) => true,
        Op::Select | Op::Cast(_) | Op::Reshape(_) | Op::Broadcast(_) | Op::Concat(_) => true,
        _ => false,
    }
}

/// The identities of the tensors that no data has gone into.
fn of_watched_alone(tape: &Tape) -> FxHashSet<usize> {
    let mut alone = FxHashSet::from_iter(tape.watched.iter().map(Tensor::identity));
    for Entry { rule, operands, results, .. } in &tape.entries {
        let terms = results.first().and_then(|result| tape.means.get(&result.identity())?.terms.as_ref());
        let operands = match (terms, rule) {
            (Some(terms), _) => std::slice::from_ref(terms),
            (_, Rule::Primitive(Op::Binary(Binary::Pow))) => &operands[..1],
            (_, Rule::Primitive(_)) => operands,
            (_, Rule::Custom(_)) => continue,
        };
        if operands.iter().all(|operand| alone.contains(&operand.identity())) {
            alone.extend(results.iter().map(Tensor::identity));
        }
    }
    alone
}
