//! Finding and counting elements by their order.

use super::running::{delayed, doublings};
use super::{Order, concat, positions, where_};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::shape::{Axis, Dim};
use crate::tensor::{Tensor, operation, operation_with};

/// The side of equal elements at which [`Tensor::searchsorted`] puts a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Tie {
    /// Before them.
    Left,
    /// After them.
    Right,
}

/// What [`Tensor::unique_all`] finds. All but the values are `i64`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Unique {
    /// The distinct elements, in ascending order.
    pub values: Tensor,
    /// The row-major position at which each first occurs.
    pub indices: Tensor,
    /// For each element of the tensor, and in its shape, the position of its value.
    pub inverse: Tensor,
    /// How often each occurs.
    pub counts: Tensor,
}

/// The distinct rows of a matrix, in lexicographic order.
pub(crate) fn unique_rows(rows: &Tensor) -> Result<Unique> {
    let (len, keys) = (rows.dim(0), rows.stop_gradient());
    let order = (0..rows.dim(1).try_get()?).rev().fold(rows.counting(len), |order, column| {
        order.index_select(0, &keys.select(1, column).index_select(0, &order).argsort(0, Order::Ascending))
    });
    let columns = keys.index_select(0, &order).t();
    let is_new = columns.ne(delayed(&columns, 1, 0)).any(0) | rows.counting(len).eq(0);
    let starts = is_new.nonzero().squeeze(1);
    let ends = concat(&[&starts, &(starts.zeros_shaped(1) + len)], 0).narrow(0, 1, starts.dim(0));
    let (indices, inverse) =
        (order.index_select(0, &starts), order.zeros_like().scatter_add(0, &order, &(is_new.cumsum(0) - 1)));
    Ok(Unique { values: rows.index_select(0, &indices).into_checked()?, indices, inverse, counts: ends - starts })
}

impl Tensor {
    /// The distinct elements as a vector, in ascending order. No NaN equals another. Its length is found as that of
    /// [`nonzero`](Self::nonzero) is.
    #[track_caller]
    pub fn unique(&self) -> Tensor {
        operation("unique", &[self], || Ok(self.unique_all().values))
    }

    /// As [`unique`](Self::unique), with where and how often each element occurs.
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// let found = Tensor::from([7, 2, 7]).unique_all();
    /// assert_eq!(found.values.to_vec::<i32>()?, [2, 7]);
    /// assert_eq!((found.inverse.to_vec::<i64>()?, found.counts.to_vec::<i64>()?), (vec![1, 0, 1], vec![1, 2]));
    /// # Ok::<(), sporecast::Error>(())
    /// ```
    #[track_caller]
    pub fn unique_all(&self) -> Unique {
        let found = operation_with("unique_all", &[self], || {
            let found = unique_rows(&self.flatten(0, -1).unsqueeze(1))?;
            Ok(Unique { values: found.values.squeeze(1), inverse: found.inverse.reshape(self.shape()), ..found })
        });
        found.unwrap_or_else(|error| {
            let [values, indices, inverse, counts] = std::array::from_fn(|_| Tensor::failed(error.clone()));
            Unique { values, indices, inverse, counts }
        })
    }

    /// The `i64` positions at which `values` belong in this tensor's last axis, which must ascend. A vector takes values of any
    /// shape; otherwise the axes before the last must be equal.
    #[doc(alias = "bucketize")]
    #[track_caller]
    pub fn searchsorted(&self, values: &Tensor, tie: Tie) -> Tensor {
        operation("searchsorted", &[self, values], || {
            let (len, wanted) = (self.dim(-1), if self.rank() == 1 { values.flatten(0, -1) } else { values.clone() });
            let rank = self.axis(-1)?.0 + 1;
            let fits = wanted.rank() == rank && (0..rank - 1).all(|axis| wanted.dim(axis) == self.dim(axis));
            ensure!(fits, Shape, "the values {} need a row for each of {}", values.shape(), self.shape());
            // With one more element there is always one to read.
            let (sorted, mut found) =
                (self.stop_gradient().pad(&[(1, 0)], 0), self.counting(0).zeros_shaped(wanted.shape()));
            for step in doublings(len + 1).into_iter().rev() {
                let next = &found + step;
                let passed = sorted.gather(-1, &next.minimum(len));
                let is_before = match tie {
                    Tie::Left => passed.lt(&wanted) | wanted.is_nan() & !passed.is_nan(),
                    Tie::Right => passed.le(&wanted) | wanted.is_nan(),
                };
                found = where_(&(is_before & next.le(len)), next, found);
            }
            Ok(found.reshape(values.shape()))
        })
    }

    /// How often each integer from 0 on occurs in a vector, or the sum of its weights. The length is one more than the largest
    /// integer, and at least `min_length`. It is found as that of [`nonzero`](Self::nonzero) is.
    #[track_caller]
    pub fn bincount(&self, weights: Option<&Tensor>, min_length: impl Into<Dim>) -> Tensor {
        let min_length = min_length.into();
        operation("bincount", &[self], || {
            let bins = positions(self)?;
            ensure!(bins.rank() == 1, Shape, "the integers must be a vector, not {}", bins.shape());
            let len = (bins.pad(&[(1, 0)], -1).max_all() + 1).to_dim().max(min_length);
            let weights = weights.map_or_else(|| bins.uniform_like(1.0), Tensor::clone);
            let sums = |weights: &Tensor| Ok(weights.zeros_shaped(len).index_add(0, &bins, weights));
            if weights.dtype().is_float() { weights.in_full_precision(sums) } else { sums(&weights.cast(DType::I64)) }
        })
    }

    /// The middle element along an axis, and its `i64` position. Of two it is the lower, and NaN wins.
    #[track_caller]
    pub fn median(&self, axis: impl Axis) -> (Tensor, Tensor) {
        let found = operation("median", &[self], || {
            let len = self.dim(axis);
            len.size()?;
            ensure!(len > 0, Shape, "an axis without elements has no median");
            let order = self.argsort(axis, Order::Ascending);
            let (middle, last) = (order.narrow(axis, (len - 1) / 2, 1), order.narrow(axis, len - 1, 1));
            Ok(where_(&self.gather(axis, &last).is_nan(), last, middle))
        });
        let squeezed = |x: &Tensor| x.squeeze(axis);
        (operation("median", &[&found], || Ok(squeezed(&self.gather(axis, &found)))), squeezed(&found))
    }

    /// The [`median`](Self::median) of all elements.
    #[track_caller]
    pub fn median_all(&self) -> Tensor {
        operation("median_all", &[self], || Ok(self.flatten(0, -1).median(0).0))
    }

    /// The `i64`s from 0 up to, but without, `len`, in a random order.
    #[track_caller]
    pub fn randperm(len: impl Into<Dim>) -> Tensor {
        let len = len.into();
        operation("randperm", &[], || {
            // One draw has 24 bits, so a long sequence would have ties, which keep their order.
            let shuffled = || Self::rand(len).argsort(0, Order::Ascending);
            Ok(shuffled().index_select(0, &shuffled()))
        })
    }
}
