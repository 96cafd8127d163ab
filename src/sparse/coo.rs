//! A sparse matrix as a list of entries.

use super::{CSRTensor, check_values, checked_indices, matrix_shape, starts_run};
use crate::backend::Device;
use crate::error::{Result, ensure};
use crate::ops::{self, Order};
use crate::shape::{Dim, IntoShape, Shape};
use crate::tensor::{Tensor, operation, operation_with};

/// A sparse matrix that lists the row, the column and the value of each entry, in any order. Entries in one place add up.
///
/// ```
/// # use sporecast::prelude::*;
/// let places = Tensor::from_vec(vec![0, 1, 1, 0], [2, 2]);
/// let swap = sporecast::COOTensor::new(&places, &Tensor::ones([2]), [2, 2])?;
/// assert_eq!(swap.matmul(&Tensor::from_vec(vec![3.0f32, 4.0], [2])).to_vec::<f32>()?, [4.0, 3.0]);
/// # Ok::<(), sporecast::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct COOTensor {
    pub(crate) rows: Tensor,
    pub(crate) columns: Tensor,
    pub(crate) values: Tensor,
    pub(crate) sizes: [Tensor; 2],
}

impl COOTensor {
    /// `indices` is `[entries, 2]`, with a row and a column for each of the `values`.
    ///
    /// # Errors
    /// If the shapes do not fit, or an index lies outside `shape`. Under `#[jit]` that fails the compiled call.
    #[track_caller]
    pub fn new(indices: &Tensor, values: &Tensor, shape: impl IntoShape) -> Result<Self> {
        operation_with("COOTensor::new", &[indices, values], || {
            let (sizes, len) = (matrix_shape(shape, values)?, check_values(values).map(|()| values.dim(0))?);
            let shape = indices.shape();
            ensure!(shape == (len, 2), Shape, "the indices must have the shape [{len}, 2], not {shape}");
            let along =
                |what, axis: usize| checked_indices(what, &indices.select(1, axis), values, len, sizes[axis].dim(0));
            Ok(Self { rows: along("rows", 0)?, columns: along("columns", 1)?, values: values.clone(), sizes })
        })
    }

    /// The elements of a matrix that are not zero, in row-major order.
    ///
    /// # Errors
    /// If it is not a matrix of numbers.
    #[track_caller]
    pub fn from_dense(dense: &Tensor) -> Result<Self> {
        operation_with("COOTensor::from_dense", &[dense], || {
            let (sizes, places) = (matrix_shape(dense.shape(), dense)?, dense.nonzero());
            let [rows, columns] = [0, 1].map(|axis| places.select(1, axis));
            let values = dense.flatten(0, 1).index_select(0, &(&rows * dense.dim(1) + &columns));
            check_values(&values).map(|()| Self { rows, columns, values, sizes })
        })
    }

    /// The `i64` row and column of each entry, as `[entries, 2]`.
    #[track_caller]
    pub fn indices(&self) -> Tensor {
        ops::stack(&[&self.rows, &self.columns], 1)
    }

    /// The value of each entry.
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// The numbers of rows and of columns.
    pub fn shape(&self) -> Shape {
        self.sizes.iter().map(|size| size.dim(0)).collect()
    }

    /// The number of entries.
    pub fn nnz(&self) -> Dim {
        self.values.dim(0)
    }

    /// The same places with other values, such as those of a parameter.
    #[track_caller]
    #[must_use]
    pub fn with_values(&self, values: &Tensor) -> Self {
        let values = operation("with_values", &[values], || {
            check_values(values)?;
            ensure!(
                values.dim(0) == self.nnz(),
                Shape,
                "there are {} values for {} entries",
                values.dim(0),
                self.nnz()
            );
            Ok(values.clone())
        });
        Self { values, ..self.clone() }
    }

    /// The transpose.
    #[must_use]
    pub fn t(&self) -> Self {
        let Self { rows, columns, values, sizes: [height, width] } = self.clone();
        Self { rows: columns, columns: rows, values, sizes: [width, height] }
    }

    /// The same on `device`.
    #[track_caller]
    #[must_use]
    pub fn to(&self, device: Device) -> Self {
        let sizes = [self.sizes[0].to(device), self.sizes[1].to(device)];
        Self { rows: self.rows.to(device), columns: self.columns.to(device), values: self.values.to(device), sizes }
    }

    /// The whole matrix.
    #[track_caller]
    pub fn to_dense(&self) -> Tensor {
        operation("to_dense", &[&self.values], || {
            let shape = self.shape();
            let places = &self.rows * shape[1] + &self.columns;
            Ok(self.values.zeros_shaped(shape[0] * shape[1]).index_add(0, &places, &self.values).reshape(shape))
        })
    }

    /// The product with a dense vector or matrix. While it runs it takes a row of `dense` for each entry.
    #[track_caller]
    pub fn matmul(&self, dense: &Tensor) -> Tensor {
        operation("sparse matmul", &[&self.values, dense], || {
            let (shape, other) = (self.shape(), dense.shape());
            let fits = (1..=2).contains(&other.len()) && other[0] == shape[1];
            ensure!(fits, Shape, "a sparse matrix {shape} cannot multiply {other}, which must have {} rows", shape[1]);
            let factors = if other.len() == 2 { self.values.unsqueeze(1) } else { self.values.clone() };
            let terms = dense.index_select(0, &self.columns) * factors;
            Ok(terms.zeros_shaped([&shape[..1], &other[1..]].concat()).index_add(0, &self.rows, &terms))
        })
    }

    /// The entries in row-major order.
    fn sorted(&self) -> Self {
        let by_column = self.columns.argsort(0, Order::Ascending);
        let order = by_column.index_select(0, &self.rows.index_select(0, &by_column).argsort(0, Order::Ascending));
        let [rows, columns, values] =
            [&self.rows, &self.columns, &self.values].map(|tensor| tensor.index_select(0, &order));
        Self { rows, columns, values, sizes: self.sizes.clone() }
    }

    /// One entry for each place that has any, in row-major order. It waits for the device.
    #[must_use]
    pub fn coalesce(&self) -> Self {
        let Self { rows, columns, values, sizes } = self.sorted();
        let is_first = starts_run(&rows) | starts_run(&columns);
        let firsts = is_first.nonzero().squeeze(1);
        let values = values.zeros_shaped(firsts.dim(0)).index_add(0, &(is_first.cumsum(0) - 1), &values);
        Self { rows: rows.index_select(0, &firsts), columns: columns.index_select(0, &firsts), values, sizes }
    }

    /// The same entries, compressed by rows.
    pub fn to_csr(&self) -> CSRTensor {
        CSRTensor { entries: self.sorted() }
    }
}
