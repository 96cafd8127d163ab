//! The builders that split a layer's parameters over the ranks. The parameters then bring their own collectives.

use crate::cell::AffineOptions;
use crate::nn::{Dense, Embedding};
use crate::shape::{Axis, ProcessGroup};

impl Dense {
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

    /// Splits the weight among a group's ranks: its outputs along axis 0, or its inputs along axis 1.
    #[track_caller]
    pub fn shard_among(self, group: ProcessGroup, axis: impl Axis) -> Self {
        let weight = self.weight.shard_among(group, axis);
        let splits_outputs = weight.layout().is_some_and(|layout| layout.axis == 0);
        let bias =
            self.bias.as_ref().map(|bias| if splits_outputs { bias.shard_among(group, 0) } else { bias.clone() });
        Self { weight, bias, settings: self.settings.fork(), ..self }
    }

    /// Whether split output channels are joined, as they are by default. Without that each rank gets its part, for
    /// elementwise operations and then a layer with [split inputs](Self::shard_inputs), which saves two collectives.
    /// Between the two, each rank draws a dropout mask of its own, and a whole parameter learns from all the parts.
    pub fn gather_output(self, gather_output: bool) -> Self {
        let options = AffineOptions { keeps_output_split: !gather_output };
        Self { options, settings: self.settings.fork(), ..self }
    }
}

impl Embedding {
    /// Splits the table over the ranks: the vocabulary along axis 0, or each vector along axis 1. Every rank gives it the
    /// same integers and gets the same vectors.
    #[doc(alias = "VocabParallelEmbedding")]
    #[track_caller]
    pub fn shard(self, axis: impl Axis) -> Self {
        Self { embedding_table: self.embedding_table.shard(axis), settings: self.settings.fork(), ..self }
    }

    /// As [`shard`](Self::shard), among a group's ranks.
    #[track_caller]
    pub fn shard_among(self, group: ProcessGroup, axis: impl Axis) -> Self {
        Self { embedding_table: self.embedding_table.shard_among(group, axis), settings: self.settings.fork(), ..self }
    }
}
