//! What layers do with a matrix of weights: products and look-ups. A [split](Parameter::shard) matrix gives the same results
//! as a whole one, by the collectives here, so a layer need not know which it has.

use super::{Argument, Parameter, Walk};
use crate::error::{Result, ensure};
use crate::ops::precision::Operations;
use crate::ops::split::{gather_parts, share, sum_parts, take_part};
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
            self.check_split_once()?;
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

    fn check_split_once(&self) -> Result<()> {
        let is_once = self.layout().is_none_or(|layout| layout.outer.is_none());
        ensure!(is_once, Value, "a layer splits its weight among one group; for more, use `distributed::Sharded`");
        Ok(())
    }

    /// The rows at `ids`, as the operation `name`.
    #[track_caller]
    #[inline]
    pub(crate) fn look_up(&self, name: &'static str, ids: &Tensor) -> Tensor {
        let table = self.value();
        operation(name, &[ids, &table], || match self.layout() {
            None => Ok(table.index_select(0, ids)),
            Some(layout) if layout.outer.is_some() => self.check_split_once().map(|()| table.clone()),
            Some(layout) if layout.axis == 0 => look_up_in_part(&table, ids, layout),
            Some(layout) => gather_parts(&table.index_select(0, ids), ids.rank(), layout),
        })
    }
}

/// This rank's channels of a tensor that every rank has.
fn local_channels(whole: &Tensor, layout: &Shard) -> Result<Tensor> {
    take_part(whole, whole.rank().saturating_sub(1), layout)
}

fn with_split_inputs(x: &Tensor, weight: &Tensor, bias: Option<&Parameter>, layout: &Shard) -> Result<Tensor> {
    let x = if x.dim(-1) == layout.range.len() { x.clone() } else { local_channels(x, layout)? };
    Ok(biased(sum_parts(layout.group, &x.matmul(&weight.t()))?, bias.map(Parameter::gather).as_ref()))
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
    let part = affine(&share(layout.group, x)?, weight, bias.as_ref());
    if options.keeps_output_split { Ok(part) } else { gather_parts(&part, part.rank().saturating_sub(1), layout) }
}

fn look_up_in_part(table: &Tensor, ids: &Tensor, layout: &Shard) -> Result<Tensor> {
    sum_parts(layout.group, &select_in_part(table, 0, ids, layout.range.start, layout.shape[0]))
}

/// As `index_select` on an axis of `len` positions, of which `part` has those from `start` on. The others give zeros.
pub(crate) fn select_in_part(part: &Tensor, axis: usize, ids: &Tensor, start: usize, len: usize) -> Tensor {
    // An id that is in no rank's part must fail as it does in the whole table.
    let ids = part.counting(len).index_select(0, ids) - start;
    let is_here = ids.ge(0) & ids.lt(part.dim(axis));
    let rows = part.index_select(axis, &where_(&is_here, ids, 0));
    where_(&is_here.with_trailing_axes(part.rank() - axis - 1), rows, 0)
}
