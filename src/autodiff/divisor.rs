//! Finds what a loss divides its sum by. That is how much its batch counts when gradients are accumulated.

use crate::ir::{Binary, Op, Reduction};
use crate::tensor::Tensor;
use crate::tensor::tape::{Rule, Tape};
use rustc_hash::FxHashMap;

/// The divisor of the mean that `loss`, a single number, is made of: a sum over something that is not differentiated.
/// Scaling the mean and adding other terms to it changes nothing. Of several means, the first that was computed counts.
pub(crate) fn divisor(tape: &Tape, loss: &Tensor) -> Option<Tensor> {
    // The tensors on the way back from the loss, each with the nearest divisor between the two.
    let mut reached = FxHashMap::from_iter([(loss.identity(), None::<&Tensor>)]);
    let mut found = None;
    for entry in tape.entries.iter().rev() {
        if reached.is_empty() {
            break;
        }
        let Some(mut nearest) = reached.remove(&entry.results[0].identity()) else { continue };
        let tracked = || entry.operands.iter().filter(|operand| tape.tracks(operand));
        let is_linear = match &entry.rule {
            Rule::Mean(divisor) => {
                found = Some(divisor);
                false
            }
            Rule::Primitive(Op::Reduce(Reduction::Sum, _)) => {
                found = nearest.or(found);
                false
            }
            Rule::Primitive(Op::Binary(Binary::Div)) => {
                nearest = Some(&entry.operands[1]);
                !tape.tracks(&entry.operands[1])
            }
            Rule::Primitive(Op::Binary(Binary::Mul)) => tracked().count() == 1,
            Rule::Primitive(op) => matches!(
                op,
                Op::Binary(Binary::Add | Binary::Sub)
                    | Op::Unary(crate::ir::Unary::Neg)
                    | Op::Select
                    | Op::Cast(_)
                    | Op::Reshape(_)
                    | Op::Broadcast(_)
            ),
            Rule::Custom(_) => false,
        };
        if is_linear {
            reached.extend(tracked().map(|operand| (operand.identity(), nearest)));
        }
    }
    found.cloned()
}
