//! The heavy operations that a back end may run as one kernel, and what each means in terms of the others. The
//! decompositions serve the types that have no kernel, and the gradients that the kernels do not give.

use super::range::Centred;
use super::reduce::shift;
use super::{Operand, Side, where_};
use crate::dtype::{DType, Number};
use crate::error::{Result, error};
use crate::ir::{Attention, Composite, Conv, Op, Span, Type, Window};
use crate::shape::{Dim, Size};
use crate::tensor::{Tensor, apply, apply_all, make};

/// The composite's first result.
pub(super) fn composite(composite: Composite, operands: &[&Tensor]) -> Result<Tensor> {
    let (device, dtype) = (operands[0].device(), operands[0].ty()?.dtype);
    if device.implements_composites(dtype) {
        return Ok(apply_all(Op::Composite(composite), operands, device)?.swap_remove(0));
    }
    decompose_checked(&composite, operands)
}

/// As [`decompose`], for operands that the composite's type rule has not seen.
pub(super) fn decompose_checked(composite: &Composite, operands: &[&Tensor]) -> Result<Tensor> {
    let types = operands.iter().map(|operand| operand.ty()).collect::<Result<Vec<_>>>()?;
    composite.infer(&types.iter().map(|ty| &**ty).collect::<Vec<&Type>>())?;
    decompose(composite, operands)
}

pub(crate) fn decompose(composite: &Composite, operands: &[&Tensor]) -> Result<Tensor> {
    let x = operands[0];
    Ok(match composite {
        Composite::Softmax => {
            let powers = shifted(x)?.exp();
            &powers / powers.sum_keepdim(-1)
        }
        Composite::LogSoftmax => {
            let shifted = shifted(x)?;
            &shifted - shifted.exp().sum_keepdim(-1).log()
        }
        Composite::Normalize(epsilon) => {
            let (axes, epsilon) = ([x.rank() - 1], epsilon.to_f64());
            let centred = Centred::new(x, &axes, epsilon);
            &centred.deviations * centred.scale(&centred.variance(&axes, 0), epsilon)
        }
        Composite::CrossEntropy => {
            -decompose(&Composite::LogSoftmax, &[x])?.gather(1, &operands[1].unsqueeze(1)).squeeze(1)
        }
        Composite::Attention(attention) => {
            let (operands, state) = attention.split(operands);
            let mut weights = attention_weights(*attention, operands)?;
            if let Some((dropout, state)) = state {
                let draws = apply(Op::Random { stream: dropout.stream, shape: weights.ty()?.shape.clone() }, &[state])?;
                weights = where_(&draws.ge(dropout.probability.to_f64()), weights * dropout.factor(), 0);
            }
            weights.matmul(operands[2])
        }
        Composite::Conv(conv, _) => convolve(conv, x, operands[1])?,
        Composite::ConvInputGradient(conv, shape) => spread(conv, x, operands[1], shape)?,
        Composite::MaxPool { window, .. } => {
            let lowest =
                if x.dtype().is_float() { Number::Float(f64::NEG_INFINITY) } else { lowest_integer(x.dtype()) };
            let first_largest = |best: Tensor, next: Tensor| where_(&(best.ge(&next) | best.is_nan()), &best, &next);
            taps(window, x, &Side::Number(lowest))?.into_iter().reduce(first_largest).unwrap_or_else(|| x.clone())
        }
        Composite::SumPool(window) => super::stack(&taps(window, x, &0.side())?, 0).sum(0),
        _ => return Err(error!(Gradient, "there is no gradient rule for {composite:?}")),
    })
}

fn lowest_integer(dtype: DType) -> Number {
    Number::Float(f64::NEG_INFINITY).cast(if dtype == DType::Bool { DType::U8 } else { dtype })
}

fn shifted(x: &Tensor) -> Result<Tensor> {
    Ok(x - shift(x, &[x.ty()?.rank() - 1][..].into())?)
}

/// How much each query takes from each key. A query that sees no key takes nothing.
fn attention_weights(attention: Attention, operands: &[&Tensor]) -> Result<Tensor> {
    let (q, k) = (operands[0], operands[1]);
    let mut scores = q.matmul(&k.t()) * attention.scale.to_f64();
    if let Some(&mask) = operands.get(3) {
        scores += mask;
    }
    if attention.causal {
        let count = |len: Dim| make(Op::Iota(len.size()?), q.device());
        let last_seen = count(q.dim(2))? + (k.dim(2) - q.dim(2));
        scores = scores.masked_fill(&count(k.dim(2))?.gt(last_seen.unsqueeze(1)), f64::NEG_INFINITY);
    }
    let powers = shifted(&scores)?.exp();
    let total = powers.sum_keepdim(-1);
    Ok(&powers / where_(&total.eq(0), 1, &total))
}

/// For each tap of the window, the element that it meets at each output position.
fn taps(window: &Window<Size>, images: &Tensor, padding: &Side) -> Result<Vec<Tensor>> {
    let output = window.output(&images.ty()?.shape[2..])?;
    let pad = |x: Tensor, side: usize| x.padded(2 + side, &window.before[side], &window.after[side], padding);
    let along = |x: &Tensor, side: usize, tap: usize| {
        let (start, step) = ((tap * window.dilation[side]).into(), window.stride[side] as i64);
        apply(Op::Slice(Span { axis: 2 + side, start, step, len: output[side].clone() }), &[x])
    };
    let (padded, [height, width]) = ((0..2).try_fold(images.clone(), pad)?, window.kernel);
    (0..height * width).map(|tap| along(&along(&padded, 0, tap / width)?, 1, tap % width)).collect()
}

fn convolve(conv: &Conv, images: &Tensor, weights: &Tensor) -> Result<Tensor> {
    let patches = super::stack(&taps(&conv.window, images, &0.side())?, 2);
    let (batch, filters, height, width) = (images.dim(0), weights.dim(0), patches.dim(3), patches.dim(4));
    let depth = weights.dim(1) * patches.dim(2);
    let weights = weights.reshape((conv.groups, filters / conv.groups, depth));
    Ok(weights
        .matmul(&patches.reshape((batch, conv.groups, depth, height * width)))
        .reshape((batch, filters, height, width)))
}

/// A transposed convolution is a plain one, with mirrored weights, over pixels that are spaced out by zeros.
fn spread(conv: &Conv, images: &Tensor, weights: &Tensor, shape: &[Size]) -> Result<Tensor> {
    let (window, groups, mut spaced) = (&conv.window, conv.groups, images.clone());
    for side in 0..2 {
        let margin = window.reach(side) - 1;
        let len = &(&(&shape[2 + side] + &window.before[side]) + &window.after[side]) + margin;
        let span = Span { axis: 2 + side, start: margin.into(), step: window.stride[side] as i64, len };
        spaced = apply(Op::Unslice(span), &[&spaced])?.part(
            2 + side,
            window.before[side].clone(),
            &shape[2 + side] + margin,
        )?;
    }
    let by_group = weights.reshape((groups, weights.dim(0) / groups, weights.dim(1), weights.dim(2), weights.dim(3)));
    let none = || [Size::ZERO, Size::ZERO];
    let plain = Conv { window: Window { stride: [1; 2], before: none(), after: none(), ..*window }, groups };
    convolve(&plain, &spaced, &by_group.transpose(1, 2).flatten(0, 1).flip([2, 3]))
}
