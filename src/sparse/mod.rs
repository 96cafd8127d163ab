//! Sparse matrices. They are made of dense tensors, and their operations of dense ones, so they have gradients for their
//! values, run on every device, and are compiled for any shape and number of entries.

mod coo;
mod csr;
mod rows;

pub use coo::COOTensor;
pub use csr::CSRTensor;
pub use rows::RowTensor;

use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ops::{positions, require};
use crate::shape::guards::{current_trace, show};
use crate::shape::{Dim, IntoShape};
use crate::tensor::Tensor;

/// A size as the shape of an empty tensor, which makes it an input of compiled code.
fn carrier(size: Dim, beside: &Tensor) -> Result<Tensor> {
    beside.cast(DType::Bool).zeros_shaped((size, 0)).into_checked()
}

fn matrix_shape(shape: impl IntoShape, beside: &Tensor) -> Result<[Tensor; 2]> {
    let shape = shape.into_shape();
    ensure!(shape.sizes()?.len() == 2, Shape, "a sparse matrix has two axes, not the shape {shape}");
    Ok([carrier(shape[0], beside)?, carrier(shape[1], beside)?])
}

/// Gives the indices as `i64`s, if they are `len` integers below `size` on the device of the values.
fn checked_indices(what: &str, indices: &Tensor, values: &Tensor, len: Dim, size: Dim) -> Result<Tensor> {
    let (indices, device) = (positions(indices)?, values.device());
    ensure!(indices.shape() == [len], Shape, "the {what} must have the shape [{len}], not {}", indices.shape());
    ensure!(indices.device() == device, Device, "the {what} are on {} and the values on {device}", indices.device());
    let is_valid = indices.ge(0) & indices.lt(size);
    if current_trace().is_some() {
        return require(&is_valid, "the indices of a sparse tensor must lie within its shape").map(|()| indices);
    }
    let wrong = is_valid.logical_not().nonzero().to_vec::<i64>()?;
    let index = |at: i64| indices.select(0, at).item::<i64>();
    ensure!(
        wrong.is_empty(),
        Index,
        "the {what} must lie in 0..{size}, but entry {} is {}",
        wrong[0],
        index(wrong[0])?
    );
    Ok(indices)
}

fn check_values(values: &Tensor) -> Result<()> {
    let ty = values.ty()?;
    ensure!(ty.rank() == 1, Shape, "the values must be a vector, not {}", show(&ty.shape));
    ensure!(ty.dtype != DType::Bool, DType, "the values must be numbers, not bool; cast them first");
    Ok(())
}

/// For elements in order, whether each is the first of its equals.
fn starts_run(sorted: &Tensor) -> Tensor {
    sorted.ne(sorted.roll(0, 1)) | sorted.counting(sorted.dim(0)).eq(0)
}
