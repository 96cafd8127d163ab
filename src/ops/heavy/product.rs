//! The matrix product.

use super::{apply, elements, sizeless};
use crate::backend::host_kernels;
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::ir::{Attributes, Fusion, Precision, Signature, Type, Types};
use crate::shape::guards::{all_equal, equal};
use crate::shape::{AxisList, product};
use crate::tensor::Tensor;
use crate::tensor::heavy::Row::{Each, Shared};
use crate::tensor::heavy::{Batch, Definition, GradientStep, Gradients};

/// `[batch.., m, k]` by `[batch.., k, n]`, or `[rows.., k]` by `[k, n]`, of floats or of `i64`.
pub(crate) struct Product;

impl Signature for Product {
    host_kernels!(&PRODUCT);
    sizeless!();

    fn name(&self) -> &'static str {
        "matmul"
    }

    fn attributes(&self) -> Attributes {
        Attributes::default()
    }

    fn infer(&self, operands: &[&Type], precision: Precision) -> Result<Types> {
        let (a, b) = (operands[0], operands[1]);
        let (Some(inner), [batch @ .., rows, columns]) = (a.shape.last(), &b.shape[..]) else {
            return Err(error!(Shape, "both operands need at least one axis"));
        };
        ensure!(
            equal(inner, rows),
            Shape,
            "the left operand has {inner} columns but the right one has {rows} rows; these must be equal"
        );
        let batched = a.rank() == b.rank() && all_equal(&a.shape[..batch.len()], batch);
        ensure!(batch.is_empty() || batched, Shape, "the batch axes of {a} and {b} differ");
        let sum = precision.accumulator;
        let defined = (sum.is_float() || sum == DType::I64) && [a, b].iter().all(|ty| ty.dtype.widened() == sum);
        ensure!(defined, DType, "it is not defined for {} and {} elements; cast them first", a.dtype, b.dtype);
        Ok([Type { dtype: precision.result, ..a.resized(a.rank() - 1, columns.clone()) }].into())
    }

    fn flops(&self, operands: &[AxisList], results: &[AxisList]) -> u64 {
        2 * elements(&results[0]) * operands[0][operands[0].len() - 1] as u64
    }

    fn fusion(&self) -> Fusion {
        Fusion::Product
    }
}

impl Definition for Product {
    /// Every back end has a kernel for it.
    fn decompose(&self, _: &[Tensor]) -> Result<Option<Vec<Tensor>>> {
        Ok(None)
    }

    fn gradient(&self, step: &GradientStep) -> Result<Option<Gradients>> {
        let (a, b, g) = (&step.operands[0], &step.operands[1], &step.gradient(0));
        let rows = |x: &Tensor| if b.rank() == 2 { x.unsqueeze(0).flatten(0, -2) } else { x.clone() };
        let rule = |side| match side {
            0 => unrounded(g, &b.t()),
            // The gradient of a transposed weight then comes out in the weight's own layout.
            _ if b.is_transposed() => Ok(unrounded(&rows(g).t(), &rows(a))?.t()),
            _ => unrounded(&rows(a).t(), &rows(g)),
        };
        step.each(rule).map(Some)
    }

    fn batch(&self, batch: &Batch) -> Result<Option<Vec<Tensor>>> {
        let (result, len) = (&batch.results[0], batch.len);
        let multiply = |a: Tensor, b: Tensor| apply(Self, result.dtype, &[&a, &b]);
        let stack = match (batch.operands[0], batch.operands[1]) {
            (Each(a), Shared(b)) if b.rank() == 2 => multiply(a.clone(), b.clone())?,
            // One product with the shared matrix, instead of one for each row.
            (Shared(a), Each(b)) if a.rank() == 2 && b.rank() == 3 => multiply(b.t(), a.t())?.t(),
            (a, b) => match (a.stacked(len)?, b.stacked(len)?) {
                (a, b) if b.rank() == 3 => {
                    let rows = [len.clone(), product(&result.shape[..result.rank() - 1]), a.dim(-1).size()?];
                    multiply(a.reshaped(rows)?, b)?.reshaped(result.stacked(len.clone()).shape)?
                }
                (a, b) => multiply(a, b)?,
            },
        };
        Ok(Some(vec![stack]))
    }
}

/// A gradient may be a part of a larger sum. If it is rounded next, the compiler has the kernel do that.
fn unrounded(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    if a.dtype().is_half() { apply(Product, DType::F32, &[a, b]) } else { Ok(a.matmul(b)) }
}
