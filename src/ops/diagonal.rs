//! Diagonals of matrices, and grids of vectors.

use super::precision::Operations;
use crate::error::{Result, ensure};
use crate::shape::{Axis, Dim, resolve_axes};
use crate::tensor::{Tensor, operation, operation_with};
use std::borrow::Borrow;

impl Tensor {
    /// The elements of a diagonal of two axes, which a last axis replaces. The offset 0 is the main diagonal, and positive ones
    /// lie above it.
    #[track_caller]
    pub fn diagonal(&self, offset: impl Into<Dim>, rows: impl Axis, columns: impl Axis) -> Tensor {
        let offset = offset.into();
        operation("diagonal", &[self], || {
            let pair = resolve_axes(&[rows.index(), columns.index()], self.ty()?.rank())?;
            let order = Vec::from_iter((0..self.rank()).filter(|axis| !pair.contains(axis)).chain(pair.clone()));
            let (height, width) = (self.dim(rows), self.dim(columns));
            let (down, across) = ((-offset).max(0).min(height), offset.max(0).min(width));
            let places = self.counting((height - down).min(width - across)) * (width + 1) + (down * width + across);
            Ok(self.permute(order).flatten(-2, -1).index_select(-1, &places))
        })
    }

    /// Square matrices of zeros that have the last axis on their diagonal.
    #[doc(alias = "diag")]
    #[track_caller]
    pub fn diag_embed(&self) -> Tensor {
        operation("diag_embed", &[self], || {
            let positions = self.counting(self.dim(-1));
            Ok(self.unsqueeze(-2).masked_fill(&positions.unsqueeze(1).ne(&positions), 0))
        })
    }

    /// The matrix of the products of each element of this vector with each of another.
    #[track_caller]
    pub fn outer(&self, other: &Tensor) -> Tensor {
        operation("outer", &[self, other], || {
            ensure!([self.rank(), other.rank()] == [1; 2], Shape, "both operands must be vectors");
            Ok(self.autocast(Operations::MatMul).unsqueeze(1) * &*other.autocast(Operations::MatMul))
        })
    }
}

/// Each vector repeated over a grid that has one axis for each, in their order. That is PyTorch's `indexing="ij"`.
///
/// ```
/// # use sporecast::prelude::*;
/// let [rows, columns] = ops::meshgrid([Tensor::arange(2), Tensor::arange(3)]);
/// assert_eq!((rows * 10 + columns).to_vec2::<i64>()?, [[0, 1, 2], [10, 11, 12]]);
/// # Ok::<(), sporecast::Error>(())
/// ```
#[track_caller]
pub fn meshgrid<const N: usize>(vectors: [impl Borrow<Tensor>; N]) -> [Tensor; N] {
    let vectors = vectors.each_ref().map(Borrow::borrow);
    let grids: Result<[Tensor; N]> = operation_with("meshgrid", &vectors, || {
        ensure!(vectors.iter().all(|vector| vector.rank() == 1), Shape, "all operands must be vectors");
        let shape = vectors.map(|vector| vector.dim(0));
        Ok(std::array::from_fn(|axis| vectors[axis].with_trailing_axes(N - axis - 1).broadcast_to(&shape[..])))
    });
    grids.unwrap_or_else(|error| std::array::from_fn(|_| Tensor::failed(error.clone())))
}
