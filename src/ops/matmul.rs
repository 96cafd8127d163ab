//! Matrix products.

use super::heavy::{self, Product};
use super::operand::{broadcast, expand, promote, unwatched};
use super::precision::Operations;
use super::split::beside;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::shape::Sizes;
use crate::tensor::{Tensor, operation};

impl Tensor {
    /// The matrix product over the last two axes; the axes before them broadcast. A vector counts as a row on the
    /// left and as a column on the right, and that axis is left out of the result.
    ///
    /// Half precision is read as it is, added up in `f32` and rounded once, also beside an `f32` operand.
    #[track_caller]
    pub fn matmul(&self, other: &Tensor) -> Tensor {
        let (a, b) = (&*self.autocast(Operations::MatMul), &*other.autocast(Operations::MatMul));
        if let Some(small) = unwatched(a).zip(unwatched(b)).and_then(|(a, b)| a.small_product(b)) {
            return Tensor::stored(small);
        }
        operation("matmul", &[a, b], || multiply(a, b, promote(a.dtype(), b.dtype())?))
    }

    /// The product plus a bias, rounded once.
    #[track_caller]
    pub(crate) fn matmul_add(&self, other: &Tensor, bias: &Tensor) -> Tensor {
        let [a, b, bias] = [self, other, bias].map(|x| x.autocast(Operations::MatMul));
        if !a.dtype().is_half() || a.dtype() != b.dtype() {
            return a.matmul(&b) + &*bias;
        }
        let dtype = || promote(a.dtype(), bias.dtype());
        operation("matmul", &[&a, &b], || Ok((multiply(&a, &b, DType::F32)? + bias.widened()).cast(dtype()?)))
    }
}

fn multiply(a: &Tensor, b: &Tensor, dtype: DType) -> Result<Tensor> {
    ensure!(a.ty()?.rank() > 0 && b.ty()?.rank() > 0, Shape, "both operands need an axis; scale with `*`");
    ensure!(dtype != DType::Bool, DType, "it is not defined for bool elements; cast them first");
    let result = if dtype.is_float() { dtype } else { DType::I64 };
    Ok(product(&beside(a, [b])?.accumulable(result), &beside(b, [a])?.accumulable(result), result)?.cast(dtype))
}

fn product(a: &Tensor, b: &Tensor, result: DType) -> Result<Tensor> {
    match (&a.ty()?.shape[..], &b.ty()?.shape[..]) {
        (_, [_]) => Ok(product(a, &b.unsqueeze(1), result)?.squeeze(-1)),
        (_, [_, _]) => heavy::apply(Product, result, &[a, b]),
        ([_], _) => Ok(product(&a.unsqueeze(0), b, result)?.squeeze(-2)),
        (left, right) => {
            let ((left_batch, left), (right_batch, right)) =
                (left.split_at(left.len() - 2), right.split_at(right.len() - 2));
            let batch = broadcast(left_batch, right_batch)?;
            let batched = |x, matrix| expand(x, &batch.iter().chain(matrix).cloned().collect::<Sizes>());
            heavy::apply(Product, result, &[&batched(a, left)?, &batched(b, right)?])
        }
    }
}
