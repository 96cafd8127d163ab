//! What layers do with a matrix of weights: products and look-ups. A [split](Parameter::shard) matrix gives the same results
//! as a whole one, by the collectives here, so a layer need not know which it has.

use super::{Argument, Parameter, Walk};
use crate::error::{Result, ensure};
use crate::ops::precision::Operations;
use crate::ops::split::{gather_parts, share, sum_parts};
use crate::ops::where_;
use crate::shape::Shard;
use crate::shape::guards::{equal, show};
use crate::tensor::{Tensor, operation};

/// The options of [`Parameter::affine`], which a layer only keeps.
#[derive(Clone, Copy, Debug, Default, Hash)]
pub(crate) struct AffineOptions {
    /// Whether a weight whose outputs are split gives this rank's part of them, and not the whole.
    pub keeps_output_split: bool,
}

impl Argument for AffineOptions {
    #[inline]
    fn walk(&self, walk: &mut Walk<'_>) {
        walk.key(self);
    }
}

/// `x · weightᵀ + bias`. The operands reach the product in their own types.
pub(crate) fn affine(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Tensor {
    bias.map_or_else(|| x.matmul(&weight.t()), |bias| x.matmul_add(&weight.t(), bias))
}

fn biased(product: Tensor, bias: Option<&Tensor>) -> Tensor {
    bias.into_iter().fold(product, |product, bias| product + &*bias.autocast(Operations::MatMul))
}

impl Parameter {
    /// [`affine`] with this weight, as the operation `name`.
    #[track_caller]
    #[inline]
    pub(crate) fn affine(&self, name: &'static str, x: &Tensor, bias: Option<&Self>, options: AffineOptions) -> Tensor {
        let weight = self.value();
        operation(name, &[x, &weight], || {
            let (shape, matrix) = (&x.ty()?.shape, &weight.ty()?.shape);
            ensure!(matrix.len() == 2, Shape, "the weight must be a matrix, not {}", show(matrix));
            let whole = self.layout().map_or_else(|| matrix[1].clone(), |layout| layout.shape[1].into());
            let fits = shape.last().is_some_and(|channels| equal(channels, &matrix[1]) || equal(channels, &whole));
            ensure!(fits, Shape, "the input {} must have the layer's {whole} channels on its last axis", show(shape));
            match self.layout() {
                None => Ok(affine(x, &weight, bias.map(Self::value).as_ref())),
                Some(layout) if layout.axis == 0 => with_split_outputs(x, &weight, bias, layout, options),
                Some(layout) => with_split_inputs(x, &weight, bias, layout),
            }
        })
    }

    /// The rows at `ids`, as the operation `name`.
    #[track_caller]
    #[inline]
    pub(crate) fn look_up(&self, name: &'static str, ids: &Tensor) -> Tensor {
        let table = self.value();
        operation(name, &[ids, &table], || match self.layout() {
            None => Ok(table.index_select(0, ids)),
            Some(layout) if layout.axis == 0 => look_up_in_part(&table, ids, layout),
            Some(layout) => gather_parts(&table.index_select(0, ids), ids.rank(), layout),
        })
    }
}

/// This rank's channels of a tensor that every rank has.
fn local_channels(whole: &Tensor, layout: &Shard) -> Result<Tensor> {
    Ok(share(whole)?.narrow(-1, layout.range.start, layout.range.len()))
}

fn with_split_inputs(x: &Tensor, weight: &Tensor, bias: Option<&Parameter>, layout: &Shard) -> Result<Tensor> {
    let x = if x.dim(-1) == layout.range.len() { x.clone() } else { local_channels(x, layout)? };
    Ok(biased(sum_parts(&x.matmul(&weight.t()))?, bias.map(Parameter::gather).as_ref()))
}

fn with_split_outputs(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Parameter>,
    layout: &Shard,
    options: AffineOptions,
) -> Result<Tensor> {
    let local = |bias: &Parameter| match bias.layout() {
        Some(_) => Ok(bias.value()),
        None => local_channels(&bias.value(), layout),
    };
    let bias = bias.map(local).transpose()?;
    let part = affine(&share(x)?, weight, bias.as_ref());
    if options.keeps_output_split { Ok(part) } else { gather_parts(&part, part.rank().saturating_sub(1), layout) }
}

fn look_up_in_part(table: &Tensor, ids: &Tensor, layout: &Shard) -> Result<Tensor> {
    // An id that is in no rank's part must fail as it does in the whole table.
    let ids = table.counting(layout.shape[0]).index_select(0, ids) - layout.range.start;
    let is_here = ids.ge(0) & ids.lt(layout.range.len());
    sum_parts(&where_(&is_here.unsqueeze(-1), table.index_select(0, &where_(&is_here, ids, 0)), 0))
}
