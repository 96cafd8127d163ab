//! The gradient rules of the primitives that move and reduce elements.

use super::{collective, pointwise};
use crate::dtype::DType;
use crate::error::{Error, Result, error};
use crate::ir::{Op, Reduction, Span};
use crate::ops::where_;
use crate::shape::{AxisList, Size};
use crate::tensor::heavy::{GradientStep, Gradients};
use crate::tensor::{Tensor, apply, make};

pub(super) fn missing(op: &Op) -> Error {
    error!(Gradient, "there is no gradient rule for {op:?}")
}

/// Whether the rule only moves or adds elements. The gradient of a half-precision result then stays in `f32`, so that it
/// reaches a parameter unrounded. Other rules get it in the result's type.
pub(super) fn passes_any_type(op: &Op) -> bool {
    op.is_view()
        || op.section().is_some()
        || matches!(op, Op::Copy | Op::Select | Op::Unslice(_) | Op::Concat(_) | Op::Append)
        || matches!(op, Op::IndexSelect(_) | Op::Gather(_) | Op::Cond(_) | Op::Loop(_))
}

/// `g` is the gradient of the first result.
pub(super) fn pull_back(op: &Op, step: &GradientStep, g: &Tensor) -> Result<Gradients> {
    let operands = step.operands;
    let (x, y) = (&operands[0], &step.results[0]);
    let shape = &x.ty()?.shape;
    let only = match op {
        Op::Unary(_) | Op::Binary(_) if x.dtype().is_half() => return widened(op, step, g),
        Op::Unary(unary) => return Ok(vec![pointwise::unary(*unary, x, y, g)?]),
        Op::Binary(binary) => return pointwise::binary(*binary, step, g),
        Op::Select => return step.each(|side| Ok(if side == 1 { where_(x, g, 0) } else { where_(x, 0, g) })),
        Op::Cast(_) => g.cast(x.dtype().widened()),
        Op::Copy | Op::Barrier => g.clone(),
        Op::Collective(collective) => collective::pull_back(*collective, g)?,
        Op::Append => return split(0, step, g),
        Op::CumulativeSum => g.flip(-1).cumsum(-1).flip(-1),
        Op::StopGradient => return Ok(vec![None, Some(g.clone())]),
        Op::Reshape(_) => g.reshaped(shape.clone())?,
        Op::Permute(axes) => apply(Op::Permute(crate::compiler::handover::inverse(axes)), &[g])?,
        Op::Broadcast(to) => {
            let repeated: AxisList =
                (0..to.len()).filter(|&axis| shape[axis] == Size::ONE && to[axis] != Size::ONE).collect();
            crate::ops::wide_sum(g, &repeated)?
        }
        Op::Unslice(span) => apply(Op::Slice(Span { len: shape[span.axis].clone(), ..span.clone() }), &[g])?,
        Op::Concat(axis) => return split(*axis, step, g),
        Op::Reduce(Reduction::Sum, ..) => apply(Op::Broadcast(shape.clone()), &[g])?,
        Op::Reduce(Reduction::Max | Reduction::Min, axes, _) => {
            let winners = x.eq(y) | x.is_nan();
            where_(&winners, g.in_full_precision(|g| Ok(g / winners.cast(g.dtype()).sum_keepdim(&axes[..])))?, 0)
        }
        Op::Reduce(Reduction::Prod, axes, _) => g.chain(product_of_others(&x.widened(), axes[0], step.is_nested())?),
        Op::IndexAdd(axis) | Op::ScatterAdd(axis) => {
            let read = if matches!(op, Op::IndexAdd(_)) { Op::IndexSelect(*axis) } else { Op::Gather(*axis) };
            return step.each(|side| if side == 0 { Ok(g.clone()) } else { apply(read.clone(), &[g, &operands[1]]) });
        }
        op => return Err(missing(op)),
    };
    Ok(vec![Some(only)])
}

/// A slope can overflow half precision where the gradient does not.
fn widened(op: &Op, step: &GradientStep, g: &Tensor) -> Result<Gradients> {
    let wide = |tensors: &[Tensor]| Vec::from_iter(tensors.iter().map(|x| x.cast(DType::F32)));
    let (operands, results) = (&wide(step.operands), &wide(step.results));
    pull_back(op, &GradientStep { operands, results, ..*step }, &g.cast(DType::F32))
}

fn split(axis: usize, step: &GradientStep, g: &Tensor) -> Result<Gradients> {
    let mut edges = vec![Size::ZERO];
    for part in step.operands {
        edges.push(&edges[edges.len() - 1] + &part.ty()?.shape[axis]);
    }
    step.each(|part| g.part(axis, edges[part].clone(), &edges[part + 1] - &edges[part]))
}

/// For each element, the product of the others along the axis.
fn product_of_others(x: &Tensor, axis: usize, nested: bool) -> Result<Tensor> {
    if nested {
        // Dividing an element out has the right value at a zero, but not the right derivatives.
        let positions = make(Op::Iota(x.dim(axis).size()?), x.device())?;
        let others = where_(&positions.unsqueeze(1).eq(&positions), 1, x.transpose(axis, -1).unsqueeze(-2));
        return Ok(others.prod(-1).transpose(axis, -1));
    }
    crate::ops::product_of_others(x, axis)
}
