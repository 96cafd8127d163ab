//! The gradient rules of the composites. Most have gradient kernels; where those will not do, the rule
//! differentiates the composite's decomposition.

use super::rules::{Gradients, Step, missing};
use crate::error::Result;
use crate::ir::{Composite, Op};
use crate::ops::composite::decompose;
use crate::tensor::tape::Recording;
use crate::tensor::{Tensor, apply, apply_all};

pub(super) fn pull_back(composite: &Composite, step: &Step) -> Result<Gradients> {
    use Composite::*;
    let Step { operands, results, gradient: g, wanted } = *step;
    let (x, y) = (&operands[0], &results[0]);
    let kernel = |composite, operands: &[&Tensor]| apply(Op::Composite(composite), operands);
    let shape = |x: &Tensor| x.ty().map(|ty| ty.shape.clone());
    let only = match composite {
        Softmax => (g - g.chain(y).sum_keepdim(-1)).chain(y),
        LogSoftmax => g - g.sum_keepdim(-1).chain(y.exp()),
        // The gradient kernels have no rules of their own, and give nothing for a mask.
        _ if step.is_nested() || wanted.get(3) == Some(&true) => return through_decomposition(composite, step),
        Normalize(_) => kernel(NormalizeGradient, &[g, y, &results[1]])?,
        CrossEntropy => kernel(CrossEntropyGradient, &[g, x, &operands[1]])?,
        Attention(attention) => {
            let operands: Vec<_> = [g].into_iter().chain(results).chain(operands).collect();
            let gradients = apply_all(Op::Composite(AttentionGradient(*attention)), &operands, g.device())?;
            return Ok(gradients.into_iter().map(Some).collect());
        }
        Conv(conv, _) => {
            return step.each(|side| match side {
                0 => kernel(ConvInputGradient(conv.clone(), shape(x)?), &[g, &operands[1]]),
                _ => kernel(ConvWeightGradient(conv.clone(), shape(&operands[1])?), &[g, x]),
            });
        }
        ConvInputGradient(conv, _) => {
            return step.each(|side| match side {
                0 => kernel(Conv(conv.clone(), Default::default()), &[g, &operands[1]]),
                _ => kernel(ConvWeightGradient(conv.clone(), shape(&operands[1])?), &[x, g]),
            });
        }
        MaxPool { window, taps: true } => kernel(MaxPoolGradient(window.clone(), shape(x)?), &[g, &results[1]])?,
        MaxPool { taps: false, .. } => return through_decomposition(composite, step),
        SumPool(window) => kernel(SumPoolGradient(window.clone(), shape(x)?), &[g])?,
        _ => return Err(missing(&Op::Composite(composite.clone()))),
    };
    Ok(vec![Some(only)])
}

fn through_decomposition(composite: &Composite, step: &Step) -> Result<Gradients> {
    let operands = step.operands.iter().map(Tensor::alias).collect::<Result<Vec<_>>>()?;
    let watched = operands.iter().zip(step.wanted).filter(|(_, wanted)| **wanted);
    let recording = Recording::start(watched.map(|(operand, _)| operand.clone()).collect());
    let result = decompose(composite, &Vec::from_iter(&operands))?;
    result.ty()?;
    let mut gradients = super::pull_back(recording.finish(), &[(result, step.gradient.clone())])?.into_iter();
    Ok(step.wanted.iter().map(|wanted| wanted.then(|| gradients.next()).flatten()).collect())
}
