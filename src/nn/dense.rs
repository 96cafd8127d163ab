//! Layers that are one matrix.

use super::{Construct, Init, by_fan_in, initialisers, parameter, restarted};
use crate::error::ensure;
use crate::ops::precision::Operations;
use crate::shape::guards::{equal, show};
use crate::tensor::{Tensor, operation};
use crate::{Cell, Parameter};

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
}

impl Dense {
    /// Weight and bias start uniform in `±1 / sqrt(in_channels)`.
    #[track_caller]
    pub fn new(in_channels: usize, out_channels: usize) -> Self {
        let init = by_fan_in(in_channels);
        let weight = parameter("Dense::new", [out_channels, in_channels], init);
        Self { weight, bias: Some(parameter("Dense::new", [out_channels], init)) }
    }

    /// A layer over existing parameters, such as another layer's weight.
    pub fn from_parameters(weight: Parameter, bias: Option<Parameter>) -> Self {
        Self { weight, bias }
    }

    /// Keeps the bias, or drops it.
    pub fn has_bias(self, has_bias: bool) -> Self {
        Self { bias: self.bias.filter(|_| has_bias), ..self }
    }

    initialisers!();
}

impl Construct for Dense {
    #[track_caller]
    fn construct(&self, x: &Tensor) -> Tensor {
        let weight = self.weight.value();
        operation("Dense", &[x, &weight], || {
            let (shape, own) = (&x.ty()?.shape, &weight.ty()?.shape);
            ensure!(own.len() == 2, Shape, "the weight must be a matrix, not {}", show(own));
            let fits = shape.last().is_some_and(|channels| equal(channels, &own[1]));
            ensure!(
                fits,
                Shape,
                "the input {} must have the layer's {} channels on its last axis",
                show(shape),
                own[1]
            );
            Ok(affine(x, &weight, self.bias.as_ref().map(Parameter::value).as_ref()))
        })
    }
}

pub(super) fn affine(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Tensor {
    bias.into_iter().fold(x.matmul(&weight.t()), |product, bias| product + &*bias.autocast(Operations::MatMul))
}

/// Looks up a vector for each integer. The result has the shape of the input, and one more axis.
#[derive(Cell, Clone, Debug)]
#[must_use]
#[non_exhaustive]
pub struct Embedding {
    /// `[vocab_size, embedding_size]`.
    pub embedding_table: Parameter,
}

impl Embedding {
    /// The table starts normal, with a deviation of 0.01.
    #[track_caller]
    pub fn new(vocab_size: usize, embedding_size: usize) -> Self {
        Self { embedding_table: parameter("Embedding::new", [vocab_size, embedding_size], Init::Normal(0.01)) }
    }

    /// Starts the table afresh.
    #[track_caller]
    pub fn weight_init(self, init: Init) -> Self {
        Self { embedding_table: restarted(&self.embedding_table, init) }
    }

    /// Gives the table a [sparse gradient](Parameter::set_sparse_grad), so that a step costs by the rows that it used.
    #[track_caller]
    pub fn sparse(self, sparse: bool) -> Self {
        self.embedding_table.set_sparse_grad(sparse);
        self
    }
}

impl Construct for Embedding {
    #[track_caller]
    fn construct(&self, ids: &Tensor) -> Tensor {
        let table = self.embedding_table.value();
        operation("Embedding", &[ids, &table], || Ok(table.index_select(0, ids)))
    }
}
