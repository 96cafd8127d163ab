//! The product with a weight that serving uses: each row of the result depends on its own row of the input alone, to the last bit.

use super::{apply, elements, sizeless};
use crate::backend::host_kernels;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ir::{Attributes, Precision, Signature, Type, Types};
use crate::shape::AxisList;
use crate::shape::guards::equal;
use crate::tensor::Tensor;
use crate::tensor::heavy::Row::{Each, Shared};
use crate::tensor::heavy::{Batch, Definition, GradientStep, Gradients};

/// `[rows, inputs]`, of `f32` or the weight's own floats, by the transpose of `[outputs, inputs]`, to `f32`. Beside a quantised weight, each 32 elements of a row are
/// first rounded to integers from -127 to 127 times a scale.
#[derive(Clone, Copy)]
pub(crate) struct Linear<const IS_QUANTIZED: bool>;

impl<const IS_QUANTIZED: bool> Signature for Linear<IS_QUANTIZED> {
    host_kernels!(if IS_QUANTIZED { &QUANTIZED_LINEAR } else { &LINEAR });
    sizeless!();

    fn name(&self) -> &'static str {
        if IS_QUANTIZED { "quantized_linear" } else { "linear" }
    }

    fn attributes(&self) -> Attributes {
        Attributes::default()
    }

    fn infer(&self, operands: &[&Type], _: Precision) -> Result<Types> {
        let (x, weight) = (operands[0], operands[1]);
        let ([_, inner], [outputs, inputs]) = (&x.shape[..], &weight.shape[..]) else {
            unreachable!("both are matrices")
        };
        ensure!(
            equal(inner, inputs),
            Shape,
            "the left operand has {inner} columns but the right one has {inputs} rows; these must be equal"
        );
        ensure!(
            (x.dtype == DType::F32 || x.dtype.is_half() && x.dtype == weight.dtype)
                && weight.dtype.is_quantized() == IS_QUANTIZED,
            DType,
            "it is not defined for {x} and {weight}"
        );
        Ok([Type::new(DType::F32, &x.resized(1, outputs.clone()).shape)].into())
    }

    fn flops(&self, operands: &[AxisList], results: &[AxisList]) -> u64 {
        2 * elements(&results[0]) * operands[0][1] as u64
    }

    fn takes_quantized(&self) -> bool {
        true
    }

    fn has_fixed_types(&self) -> bool {
        true
    }
}

impl<const IS_QUANTIZED: bool> Definition for Linear<IS_QUANTIZED> {
    /// Every back end has a kernel for a quantised weight.
    fn decompose(&self, operands: &[Tensor]) -> Result<Option<Vec<Tensor>>> {
        (!IS_QUANTIZED)
            .then(|| Ok(vec![apply(super::Product, DType::F32, &[&operands[0], &operands[1].t()])?]))
            .transpose()
    }

    /// The gradient passes straight through the rounding.
    fn gradient(&self, step: &GradientStep) -> Result<Option<Gradients>> {
        let (x, weight, g) = (&step.operands[0], &step.operands[1], &step.gradient(0));
        let (operands, transposed) = ([g, weight], g.t());
        step.each(|side| apply(super::Product, DType::F32, &if side == 0 { operands } else { [&transposed, x] }))
            .map(Some)
    }

    fn batch(&self, batch: &Batch) -> Result<Option<Vec<Tensor>>> {
        match batch.operands {
            [Each(_), Shared(_)] => batch.merged(*self, 1),
            _ => Ok(None),
        }
    }
}
