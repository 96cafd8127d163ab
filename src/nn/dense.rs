//! Layers that are one matrix.

use super::{Construct, Init, by_fan_in, initialisers, parameter, restarted};
use crate::error::{Error, Result, ensure};
use crate::ops::precision::Operations;
use crate::ops::split::{gather_parts, share, sum_parts};
use crate::ops::where_;
use crate::shape::guards::{equal, show};
use crate::shape::{Axis, Shard};
use crate::tensor::{Tensor, operation};
use crate::{Cell, CellSettings, Parameter};

/// `x · weightᵀ + bias`, on the last axis.
#[doc(alias = "Linear")]
#[derive(Cell, Clone, Debug)]
#[must_use]
#[non_exhaustive]
pub struct Dense {
    /// `[out_channels, in_channels]`.
    pub weight: Parameter,
    /// `[out_channels]`.
    pub bias: Option<Parameter>,
    gather_output: bool,
    settings: CellSettings,
}

impl Dense {
    /// Weight and bias start uniform in `±1 / sqrt(in_channels)`.
    #[track_caller]
    pub fn new(in_channels: usize, out_channels: usize) -> Self {
        let init = by_fan_in(in_channels);
        let weight = parameter("Dense::new", [out_channels, in_channels], init);
        Self::from_parameters(weight, Some(parameter("Dense::new", [out_channels], init)))
    }

    /// A layer over existing parameters, such as another layer's weight.
    pub fn from_parameters(weight: Parameter, bias: Option<Parameter>) -> Self {
        Self { weight, bias, gather_output: true, settings: CellSettings::new() }
    }

    /// Keeps the bias, or drops it.
    pub fn has_bias(self, has_bias: bool) -> Self {
        Self { bias: self.bias.filter(|_| has_bias), settings: self.settings.fork(), ..self }
    }

    initialisers!();

    /// Splits the output channels over the ranks: a column-parallel layer. Every rank gives it the same input.
    #[doc(alias = "ColumnParallelLinear")]
    #[track_caller]
    pub fn shard_outputs(self) -> Self {
        let weight = self.weight.shard(0);
        let Some(bias) = &self.bias else { return Self { weight, settings: self.settings.fork(), ..self } };
        Self { weight, bias: Some(bias.shard(0)), settings: self.settings.fork(), ..self }
    }

    /// Splits the input channels over the ranks: a row-parallel layer. It takes all of them, or this rank's part, and
    /// every rank gets the same output.
    #[doc(alias = "RowParallelLinear")]
    #[track_caller]
    pub fn shard_inputs(self) -> Self {
        Self { weight: self.weight.shard(1), settings: self.settings.fork(), ..self }
    }

    /// Whether split output channels are joined, as they are by default. Without that each rank gets its part, for
    /// elementwise operations and then a layer with [split inputs](Self::shard_inputs), which saves two collectives.
    /// Between the two, each rank draws a dropout mask of its own, and a whole parameter learns from all the parts.
    pub fn gather_output(self, gather_output: bool) -> Self {
        Self { gather_output, settings: self.settings.fork(), ..self }
    }

    fn split_product(&self, x: &Tensor, weight: &Tensor, layout: &Shard) -> Result<Tensor> {
        let own = |whole: &Tensor| Ok::<_, Error>(share(whole)?.narrow(-1, layout.range.start, layout.range.len()));
        if layout.axis == 1 {
            let x = if x.dim(-1) == layout.range.len() { x.clone() } else { own(x)? };
            return Ok(biased(sum_parts(&x.matmul(&weight.t()))?, self.bias.as_ref().map(Parameter::gather).as_ref()));
        }
        let bias =
            self.bias.as_ref().map(|bias| if bias.layout().is_some() { Ok(bias.value()) } else { own(&bias.value()) });
        let part = affine(&share(x)?, weight, bias.transpose()?.as_ref());
        if self.gather_output { gather_parts(&part, part.rank().saturating_sub(1), layout) } else { Ok(part) }
    }
}

impl Construct for Dense {
    #[track_caller]
    fn construct(&self, x: &Tensor) -> Tensor {
        let weight = self.weight.value();
        operation("Dense", &[x, &weight], || {
            let (shape, own) = (&x.ty()?.shape, &weight.ty()?.shape);
            ensure!(own.len() == 2, Shape, "the weight must be a matrix, not {}", show(own));
            let whole = self.weight.layout().map_or_else(|| own[1].clone(), |layout| layout.shape[1].into());
            let fits = shape.last().is_some_and(|channels| equal(channels, &own[1]) || equal(channels, &whole));
            ensure!(fits, Shape, "the input {} must have the layer's {whole} channels on its last axis", show(shape));
            match self.weight.layout() {
                Some(layout) => self.split_product(x, &weight, layout),
                None => Ok(affine(x, &weight, self.bias.as_ref().map(Parameter::value).as_ref())),
            }
        })
    }
}

pub(super) fn affine(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Tensor {
    biased(x.matmul(&weight.t()), bias)
}

fn biased(product: Tensor, bias: Option<&Tensor>) -> Tensor {
    bias.into_iter().fold(product, |product, bias| product + &*bias.autocast(Operations::MatMul))
}

/// Looks up a vector for each integer. The result has the shape of the input, and one more axis.
#[derive(Cell, Clone, Debug)]
#[must_use]
#[non_exhaustive]
pub struct Embedding {
    /// `[vocab_size, embedding_size]`.
    pub embedding_table: Parameter,
    settings: CellSettings,
}

impl Embedding {
    /// The table starts normal, with a deviation of 0.01.
    #[track_caller]
    pub fn new(vocab_size: usize, embedding_size: usize) -> Self {
        Self {
            embedding_table: parameter("Embedding::new", [vocab_size, embedding_size], Init::Normal(0.01)),
            settings: CellSettings::new(),
        }
    }

    /// Starts the table afresh.
    #[track_caller]
    pub fn weight_init(self, init: Init) -> Self {
        Self { embedding_table: restarted(&self.embedding_table, init), settings: self.settings.fork() }
    }

    /// Gives the table a [sparse gradient](Parameter::set_sparse_grad), so that a step costs by the rows that it used.
    #[track_caller]
    pub fn sparse(self, sparse: bool) -> Self {
        self.embedding_table.set_sparse_grad(sparse);
        self
    }

    /// Splits the table over the ranks: the vocabulary along axis 0, or each vector along axis 1. Every rank gives it the
    /// same integers and gets the same vectors.
    #[doc(alias = "VocabParallelEmbedding")]
    #[track_caller]
    pub fn shard(self, axis: impl Axis) -> Self {
        Self { embedding_table: self.embedding_table.shard(axis), settings: self.settings.fork() }
    }
}

impl Construct for Embedding {
    #[track_caller]
    fn construct(&self, ids: &Tensor) -> Tensor {
        let table = self.embedding_table.value();
        operation("Embedding", &[ids, &table], || match self.embedding_table.layout() {
            None => Ok(table.index_select(0, ids)),
            Some(layout) if layout.axis == 0 => look_up_in_part(&table, ids, layout),
            Some(layout) => gather_parts(&table.index_select(0, ids), ids.rank(), layout),
        })
    }
}

fn look_up_in_part(table: &Tensor, ids: &Tensor, layout: &Shard) -> Result<Tensor> {
    // An id that is in no rank's part must fail as it does in the whole table.
    let ids = table.counting(layout.shape[0]).index_select(0, ids) - layout.range.start;
    let is_here = ids.ge(0) & ids.lt(layout.range.len());
    sum_parts(&where_(&is_here.unsqueeze(-1), table.index_select(0, &where_(&is_here, ids, 0)), 0))
}
