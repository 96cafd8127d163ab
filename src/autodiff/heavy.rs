//! The gradient of a heavy operation: by its own rule, or else by differentiating its decomposition.

use crate::compiler::{ElementTypes, Support};
use crate::error::{Result, error};
use crate::ir::Heavy;
use crate::tensor::Tensor;
use crate::tensor::heavy::{GradientStep, Gradients};
use crate::tensor::tape::Recording;

pub(super) fn pull_back(heavy: &Heavy, step: &GradientStep) -> Result<Gradients> {
    let types: ElementTypes = step.operands.iter().chain(step.results).map(Tensor::dtype).collect();
    let is_decomposed = heavy.route(&types, step.results[0].device())?.support != Support::Kernel;
    heavy
        .definition()
        .gradient(&GradientStep { is_decomposed, ..*step })?
        .map_or_else(|| through_decomposition(heavy, step), Ok)
}

fn through_decomposition(heavy: &Heavy, step: &GradientStep) -> Result<Gradients> {
    let operands = step.operands.iter().map(Tensor::alias).collect::<Result<Vec<_>>>()?;
    let types = step.results.iter().map(|result| Ok(result.ty()?.into_owned())).collect::<Result<Vec<_>>>()?;
    let watched = operands.iter().zip(step.wanted).filter(|(_, wanted)| **wanted);
    let recording = Recording::start(watched.map(|(operand, _)| operand.clone()).collect());
    let missing = || error!(Gradient, "`{}` has neither a gradient rule nor a decomposition", heavy.name());
    let results = heavy.decompose(&Vec::from_iter(&operands), &types)?.ok_or_else(missing)?;
    let seeds = results.into_iter().zip(step.incoming).filter_map(|(result, seed)| Some((result, seed.clone()?)));
    let mut gradients = super::pull_back(recording.finish(), &Vec::from_iter(seeds))?.into_iter();
    Ok(step.wanted.iter().map(|wanted| wanted.then(|| gradients.next()).flatten()).collect())
}
