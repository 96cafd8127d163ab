//! A tensor of which only some rows are not zero.

use super::{carrier, checked_indices, starts_run};
use crate::error::{Result, ensure};
use crate::ops::{Order, where_};
use crate::shape::{IntoShape, Shape};
use crate::tensor::{Tensor, operation, operation_with};

/// A tensor that lists some slices along its first axis, and is zero elsewhere: the gradient of a sparse
/// [`Embedding`](crate::nn::Embedding). Rows that come more than once add up.
#[derive(Clone, Debug)]
pub struct RowTensor {
    pub(crate) indices: Tensor,
    pub(crate) values: Tensor,
    pub(crate) len: Tensor,
}

impl RowTensor {
    /// `values` has a row for each of the `indices`.
    ///
    /// # Errors
    /// If the shapes do not fit, or an index lies outside `shape`. Under `#[jit]` that fails the compiled call.
    #[track_caller]
    pub fn new(indices: &Tensor, values: &Tensor, shape: impl IntoShape) -> Result<Self> {
        let shape = shape.into_shape();
        operation_with("RowTensor::new", &[indices, values], || {
            let given = values.shape();
            let fits = !shape.sizes()?.is_empty() && given.len() == shape.len() && given[1..] == shape[1..];
            ensure!(fits, Shape, "the values {given} are not rows of the shape {shape}");
            let indices = checked_indices("rows", indices, values, given[0], shape[0])?;
            Ok(Self { indices, values: values.clone(), len: carrier(shape[0], values)? })
        })
    }

    /// Rows of `whole`, at `i64` indices that are in range.
    pub(crate) fn of(whole: &Tensor, indices: Tensor, values: Tensor) -> Result<Self> {
        Ok(Self { len: carrier(whole.dim(0), &indices)?, indices, values })
    }

    /// The `i64` position of each row.
    pub fn indices(&self) -> &Tensor {
        &self.indices
    }

    /// The rows.
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// That of the whole tensor.
    pub fn shape(&self) -> Shape {
        [self.len.dim(0)].into_iter().chain(self.values.shape().iter().skip(1).copied()).collect()
    }

    /// The whole tensor.
    #[track_caller]
    pub fn to_dense(&self) -> Tensor {
        operation("to_dense", &[&self.values], || {
            Ok(self.values.zeros_shaped(self.shape()).index_add(0, &self.indices, &self.values))
        })
    }

    /// The sum for each index, in ascending order, and then zeros for row 0. The number of rows stays, so that no size
    /// depends on data.
    pub(crate) fn merged(&self) -> Self {
        let (sorted, order) = self.indices.sort(0, Order::Ascending);
        let (is_first, zeros) = (starts_run(&sorted), sorted.uniform_like(0.0));
        let runs = is_first.cumsum(0) - 1;
        let values = self.values.uniform_like(0.0).index_add(0, &zeros.index_add(0, &order, &runs), &self.values);
        Self { indices: zeros.index_add(0, &runs, &where_(&is_first, &sorted, 0)), values, len: self.len.clone() }
    }
}
