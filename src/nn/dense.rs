//! Layers that are one matrix.

use super::{Construct, fan_in_bound, uniform};
use crate::error::ensure;
use crate::shape::guards::{equal, show};
use crate::tensor::{Tensor, operation};
use crate::{Cell, Parameter};

/// `x · weightᵀ + bias`, on the last axis.
#[doc(alias = "Linear")]
#[derive(Cell, Clone, Debug)]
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
        let bound = fan_in_bound(in_channels);
        let weight = uniform("Dense::new", [out_channels, in_channels], bound);
        Self { weight, bias: Some(uniform("Dense::new", [out_channels], bound)) }
    }

    /// A layer over existing parameters, such as another layer's weight.
    pub fn from_parameters(weight: Parameter, bias: Option<Parameter>) -> Self {
        Self { weight, bias }
    }

    /// Keeps the bias, or drops it.
    #[must_use]
    pub fn has_bias(self, has_bias: bool) -> Self {
        Self { bias: self.bias.filter(|_| has_bias), ..self }
    }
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
            let product = x.matmul(&weight.t());
            Ok(self.bias.iter().fold(product, |product, bias| product + bias))
        })
    }
}

/// Looks up a vector for each integer. The result has the shape of the input, and one more axis.
#[derive(Cell, Clone, Debug)]
#[non_exhaustive]
pub struct Embedding {
    /// `[vocab_size, embedding_size]`.
    pub embedding_table: Parameter,
}

impl Embedding {
    /// The table starts normal, with a deviation of 0.01.
    #[track_caller]
    pub fn new(vocab_size: usize, embedding_size: usize) -> Self {
        let table = operation("Embedding::new", &[], || Ok(Tensor::randn([vocab_size, embedding_size]) * 0.01));
        Self { embedding_table: Parameter::new(table) }
    }
}

impl Construct for Embedding {
    #[track_caller]
    fn construct(&self, ids: &Tensor) -> Tensor {
        let table = self.embedding_table.value();
        operation("Embedding", &[ids, &table], || Ok(table.index_select(0, ids)))
    }
}
