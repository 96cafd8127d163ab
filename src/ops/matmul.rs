//! Matrix products.

use super::heavy::{self, Linear, Product};
use super::operand::{broadcast, expand, promote, unwatched};
use super::precision::{BATCH_INVARIANT, Operations};
use super::split::beside;
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::shape::Sizes;
use crate::tensor::{Tensor, operation};

impl Tensor {
    /// The matrix product over the last two axes; the axes before them broadcast. A vector counts as a row on the
    /// left and as a column on the right, and that axis is left out of the result.
    ///
    /// Half precision is read as it is, added up in `f32` and rounded once, also beside an `f32` operand.
    ///
    /// `x.matmul(&w.t())` reads the blocks of a [quantised](Self::quantize) matrix `w`. It rounds each 32 elements of a row of `x` to
    /// 8 bits and a scale, and the result has the type of `x`. No other operation rounds so, and `f64` is never rounded.
    #[track_caller]
    pub fn matmul(&self, other: &Tensor) -> Tensor {
        let a = &*self.autocast(Operations::MatMul);
        if let Some(weight) = other.quantized_source().filter(|_| a.dtype() != DType::F64) {
            return operation("matmul", &[a, weight], || linear::<true>(a, weight, heavy::float_type(a)));
        }
        let b = &*other.autocast(Operations::MatMul);
        if let Some(linear) = BATCH_INVARIANT.get()
            && b.rank() == 2
            && b.is_transposed()
            && [a, b].iter().all(|x| x.dtype().widened() == DType::F32)
        {
            return operation("matmul", &[a, b], || linear(a, &b.t(), promote(a.dtype(), b.dtype())?));
        }
        if let Some(small) = unwatched(a).zip(unwatched(b)).and_then(|(a, b)| a.small_product(b)) {
            return Tensor::stored(small);
        }
        operation("matmul", &[a, b], || multiply(a, b, promote(a.dtype(), b.dtype())?))
    }

    /// The product plus a bias, rounded once.
    #[track_caller]
    pub(crate) fn matmul_add(&self, other: &Tensor, bias: &Tensor) -> Tensor {
        if other.quantized_source().is_some() {
            return self.matmul(other) + &*bias.autocast(Operations::MatMul);
        }
        let [a, b, bias] = [self, other, bias].map(|x| x.autocast(Operations::MatMul));
        if !a.dtype().is_half() || a.dtype() != b.dtype() || BATCH_INVARIANT.get().is_some() {
            return a.matmul(&b) + &*bias;
        }
        let dtype = || promote(a.dtype(), bias.dtype());
        operation("matmul", &[&a, &b], || Ok((multiply(&a, &b, DType::F32)? + bias.widened()).cast(dtype()?)))
    }
}

/// Runs `work` with products whose rows do not depend on the batch around them.
pub(crate) fn batch_invariant<R>(work: impl FnOnce() -> R) -> R {
    BATCH_INVARIANT.during(Some(linear::<false>), work)
}

/// `x · weightᵀ`, as elements of `dtype`.
fn linear<const IS_QUANTIZED: bool>(x: &Tensor, weight: &Tensor, dtype: DType) -> Result<Tensor> {
    let shape = x.ty()?.shape.clone();
    let Some((inputs, outer)) = shape.split_last() else {
        return Err(error!(Shape, "both operands need an axis; scale with `*`"));
    };
    let rows = if x.dtype() == weight.dtype() && !x.is_quantized() { x.clone() } else { x.cast(DType::F32) };
    let rows = rows.reshaped([crate::shape::product(outer), inputs.clone()])?;
    let product = heavy::apply(Linear::<IS_QUANTIZED>, DType::F32, &[&rows, weight])?;
    Ok(product.reshaped(outer.iter().chain(&weight.ty()?.shape[..1]).cloned())?.cast(dtype))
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
