//! The exact product of two matrices of bytes, each less its zero points.

use super::{elements, sizeless};
use crate::backend::host_kernels;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ir::{Attributes, Precision, Signature, Type, Types};
use crate::shape::AxisList;
use crate::shape::guards::{all_equal, equal};
use crate::tensor::Tensor;
use crate::tensor::heavy::{Batch, Definition, GradientStep, Gradients};

/// An `f32` holds every sum of so many products of two differences of bytes.
pub(crate) const MAX_EXACT_TERMS: usize = 256;

/// Takes `[rows, depth]` and `[depth, columns]` of `u8` or `i8`, and an `i32` zero point for each row and for each column. Gives `i32`.
#[derive(Clone, Copy)]
pub(crate) struct IntegerProduct;

impl Signature for IntegerProduct {
    host_kernels!(&INTEGER_PRODUCT);
    sizeless!();

    fn name(&self) -> &'static str {
        "integer_matmul"
    }

    fn attributes(&self) -> Attributes {
        Attributes::default()
    }

    fn infer(&self, operands: &[&Type], _: Precision) -> Result<Types> {
        let (a, b, zeros) = (operands[0], operands[1], &operands[2..]);
        let are_bytes = [a, b].iter().all(|x| x.rank() == 2 && matches!(x.dtype, DType::U8 | DType::I8));
        ensure!(are_bytes && equal(&a.shape[1], &b.shape[0]), Shape, "cannot multiply {a} by {b}");
        let shape = [a.shape[0].clone(), b.shape[1].clone()];
        let fit = zeros
            .iter()
            .zip(shape.chunks(1))
            .all(|(zeros, len)| zeros.dtype == DType::I32 && all_equal(&zeros.shape, len));
        ensure!(fit, Shape, "the zero points {} and {} do not fit {a} and {b}", zeros[0], zeros[1]);
        Ok([Type::new(DType::I32, &shape)].into())
    }

    fn flops(&self, operands: &[AxisList], results: &[AxisList]) -> u64 {
        2 * elements(&results[0]) * operands[0][1] as u64
    }

    fn has_fixed_types(&self) -> bool {
        true
    }
}

/// The `i32` product of matrices whose `f32` elements are integers from -255 to 255.
pub(crate) fn exact_product(a: &Tensor, b: &Tensor) -> Tensor {
    let depth = a.dim(-1);
    let parts = ((depth + (MAX_EXACT_TERMS - 1)) / MAX_EXACT_TERMS).max(1);
    let len = (depth + parts - 1) / parts;
    let in_parts = |x: &Tensor| x.pad(&[(0, parts * len - depth)], 0).unflatten(-1, (parts, len)).transpose(-3, -2);
    in_parts(a).matmul(&in_parts(&b.t()).t()).cast(DType::I32).sum(-3).cast(DType::I32)
}

impl Definition for IntegerProduct {
    fn decompose(&self, operands: &[Tensor]) -> Result<Option<Vec<Tensor>>> {
        let [a, b, of_rows, of_columns] = [0, 1, 2, 3].map(|at| operands[at].cast(DType::F32));
        Ok(Some(vec![exact_product(&(a - of_rows.unsqueeze(1)), &(b - of_columns))]))
    }

    fn gradient(&self, _: &GradientStep) -> Result<Option<Gradients>> {
        Ok(None)
    }

    fn batch(&self, _: &Batch) -> Result<Option<Vec<Tensor>>> {
        Ok(None)
    }
}
