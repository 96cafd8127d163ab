//! Layers that are one matrix.

use super::{Construct, Init, by_fan_in, initialisers, parameter, restarted};
use crate::cell::AffineOptions;
use crate::tensor::Tensor;
use crate::{Cell, CellSettings, Parameter};

/// `x · weightᵀ + bias`, on the last axis.
#[doc(alias = "Linear")]
#[derive(Cell, Clone, Debug)]
#[cell(layer)]
#[must_use]
#[non_exhaustive]
pub struct Dense {
    /// `[out_channels, in_channels]`.
    pub weight: Parameter,
    /// `[out_channels]`.
    pub bias: Option<Parameter>,
    pub(crate) options: AffineOptions,
    pub(crate) settings: CellSettings,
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
        Self { weight, bias, options: AffineOptions::default(), settings: CellSettings::new() }
    }

    /// Keeps the bias, or drops it.
    pub fn has_bias(self, has_bias: bool) -> Self {
        Self { bias: self.bias.filter(|_| has_bias), settings: self.settings.fork(), ..self }
    }

    initialisers!();
}

impl Construct for Dense {
    #[track_caller]
    fn construct(&self, x: &Tensor) -> Tensor {
        self.weight.affine("Dense", x, self.bias.as_ref(), self.options)
    }
}

/// Looks up a vector for each integer. The result has the shape of the input, and one more axis.
#[derive(Cell, Clone, Debug)]
#[cell(layer)]
#[must_use]
#[non_exhaustive]
pub struct Embedding {
    /// `[vocab_size, embedding_size]`.
    pub embedding_table: Parameter,
    pub(crate) padding_idx: Option<usize>,
    pub(crate) settings: CellSettings,
}

impl Embedding {
    /// The table starts normal, with a deviation of 0.01.
    #[track_caller]
    pub fn new(vocab_size: usize, embedding_size: usize) -> Self {
        Self {
            embedding_table: parameter("Embedding::new", [vocab_size, embedding_size], Init::Normal(0.01)),
            padding_idx: None,
            settings: CellSettings::new(),
        }
    }

    /// Starts the table afresh.
    #[track_caller]
    pub fn weight_init(self, init: Init) -> Self {
        let table = restarted(&self.embedding_table, init);
        let restarted = Self { embedding_table: table, padding_idx: None, settings: self.settings.fork() };
        if let Some(id) = self.padding_idx { restarted.padding_idx(id) } else { restarted }
    }

    /// Makes the vector of this id zeros, and gives it no gradient.
    #[track_caller]
    pub fn padding_idx(self, id: usize) -> Self {
        let table = self.embedding_table.gather().slice_assign(id, 0);
        Self {
            embedding_table: self.embedding_table.new_like(table),
            padding_idx: Some(id),
            settings: self.settings.fork(),
        }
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
        let vectors = self.embedding_table.look_up("Embedding", ids);
        let Some(padding) = self.padding_idx else { return vectors };
        crate::ops::where_(&ids.eq(padding).unsqueeze(-1), vectors.stop_gradient(), vectors)
    }
}
