//! Matrix products.

use super::operand::{broadcast, expand, promote, unwatched};
use super::precision::Operations;
use super::split::beside;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ir::{Epilogue, Op};
use crate::shape::Sizes;
use crate::tensor::{Tensor, apply, operation};

impl Tensor {
    /// The matrix product over the last two axes; the axes before them broadcast. A vector counts as a row on the
    /// left and as a column on the right, and that axis is left out of the result.
    #[track_caller]
    pub fn matmul(&self, other: &Tensor) -> Tensor {
        let (a, b) = (&*self.autocast(Operations::MatMul), &*other.autocast(Operations::MatMul));
        if let Some(small) = unwatched(a).zip(unwatched(b)).and_then(|(a, b)| a.small_product(b)) {
            return Tensor::stored(small);
        }
        operation("matmul", &[a, b], || {
            ensure!(a.ty()?.rank() > 0 && b.ty()?.rank() > 0, Shape, "both operands need an axis; scale with `*`");
            let dtype = promote(a.dtype(), b.dtype())?;
            ensure!(dtype != DType::Bool, DType, "it is not defined for bool elements; cast them first");
            let inner = if dtype.is_half() {
                DType::F32
            } else if dtype.is_float() {
                dtype
            } else {
                DType::I64
            };
            Ok(product(&beside(a, [b])?.cast(inner), &beside(b, [a])?.cast(inner))?.cast(dtype))
        })
    }
}

fn product(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let op = Op::MatMul(Epilogue::default());
    match (&a.ty()?.shape[..], &b.ty()?.shape[..]) {
        (_, [_]) => Ok(product(a, &b.unsqueeze(1))?.squeeze(-1)),
        (_, [_, _]) => apply(op, &[a, b]),
        ([_], _) => Ok(product(&a.unsqueeze(0), b)?.squeeze(-2)),
        (left, right) => {
            let ((left_batch, left), (right_batch, right)) =
                (left.split_at(left.len() - 2), right.split_at(right.len() - 2));
            let batch = broadcast(left_batch, right_batch)?;
            let batched = |x, matrix| expand(x, &batch.iter().chain(matrix).cloned().collect::<Sizes>());
            apply(op, &[&batched(a, left)?, &batched(b, right)?])
        }
    }
}
