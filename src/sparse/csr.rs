//! A sparse matrix whose entries are grouped by rows.

use super::{COOTensor, check_values, checked_indices, matrix_shape};
use crate::backend::Device;
use crate::error::Result;
use crate::ops::require;
use crate::shape::{Dim, IntoShape, Shape};
use crate::tensor::{Tensor, operation, operation_with};

/// A sparse matrix in the compressed sparse row format. Its methods are those of [`COOTensor`].
///
/// It keeps each entry's row, which its products need, and works out `indptr` when asked.
#[derive(Clone, Debug)]
pub struct CSRTensor {
    /// In the order of their rows.
    pub(crate) entries: COOTensor,
}

impl CSRTensor {
    /// Row `r` has the entries from `indptr[r]` up to `indptr[r + 1]`, and `indices` has the column of each.
    ///
    /// # Errors
    /// If the shapes do not fit, `indptr` does not rise from 0 to the number of entries, or a column is out of range.
    /// Under `#[jit]` that fails the compiled call.
    #[track_caller]
    pub fn new(indptr: &Tensor, indices: &Tensor, values: &Tensor, shape: impl IntoShape) -> Result<Self> {
        operation_with("CSRTensor::new", &[indptr, indices, values], || {
            let (sizes, len) = (matrix_shape(shape, values)?, check_values(values).map(|()| values.dim(0))?);
            let (height, columns) =
                (sizes[0].dim(0), checked_indices("columns", indices, values, len, sizes[1].dim(0))?);
            let indptr = checked_indices("offsets of `indptr`", indptr, values, height + 1, len + 1)?;
            let (starts, ends) = (indptr.narrow(0, 0, height), indptr.narrow(0, 1, height));
            require(&starts.le(&ends), "`indptr` must not decrease")?;
            let spans_all = indptr.select(0, 0).eq(0) & indptr.select(0, height).eq(len);
            require(&spans_all, "`indptr` must start at 0 and end at the number of values")?;
            let rows =
                ends.zeros_shaped(len + 1).index_add(0, &ends, &ends.uniform_like(1.0)).cumsum(0).narrow(0, 0, len);
            rows.ty()?;
            Ok(Self { entries: COOTensor { rows, columns, values: values.clone(), sizes } })
        })
    }

    /// The elements of a matrix that are not zero.
    ///
    /// # Errors
    /// If it is not a matrix of numbers.
    #[track_caller]
    pub fn from_dense(dense: &Tensor) -> Result<Self> {
        COOTensor::from_dense(dense).map(|entries| Self { entries })
    }

    /// Where each row's entries start, and then their number, as `i64`s.
    #[track_caller]
    pub fn indptr(&self) -> Tensor {
        let rows = &self.entries.rows;
        operation("indptr", &[rows], || {
            Ok(rows.zeros_shaped(self.shape()[0] + 1).index_add(0, &(rows + 1), &rows.uniform_like(1.0)).cumsum(0))
        })
    }

    /// The `i64` column of each entry.
    pub fn indices(&self) -> &Tensor {
        &self.entries.columns
    }

    /// The value of each entry.
    pub fn values(&self) -> &Tensor {
        &self.entries.values
    }

    /// The numbers of rows and of columns.
    pub fn shape(&self) -> Shape {
        self.entries.shape()
    }

    /// The number of entries.
    pub fn nnz(&self) -> Dim {
        self.entries.nnz()
    }

    /// The same places with other values.
    #[track_caller]
    #[must_use]
    pub fn with_values(&self, values: &Tensor) -> Self {
        Self { entries: self.entries.with_values(values) }
    }

    /// The same on `device`.
    #[track_caller]
    #[must_use]
    pub fn to(&self, device: Device) -> Self {
        Self { entries: self.entries.to(device) }
    }

    /// The whole matrix.
    #[track_caller]
    pub fn to_dense(&self) -> Tensor {
        self.entries.to_dense()
    }

    /// The same entries as a list.
    pub fn to_coo(&self) -> COOTensor {
        self.entries.clone()
    }

    /// The product with a dense vector or matrix.
    #[track_caller]
    pub fn matmul(&self, dense: &Tensor) -> Tensor {
        self.entries.matmul(dense)
    }
}
