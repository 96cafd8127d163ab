//! The cross-entropy of rows of logits against labels.

use super::{apply_wide, elements, gradient_kernel, sizeless};
use crate::backend::host_kernels;
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Attributes, Precision, Signature, Type, Types, alike};
use crate::shape::AxisList;
use crate::tensor::Tensor;
use crate::tensor::heavy::{Batch, Definition, GradientStep, Gradients};

/// From logits `[n, classes]` and labels `[n]` to losses `[n]`.
pub(crate) struct CrossEntropy;

impl Signature for CrossEntropy {
    host_kernels!(&CROSS_ENTROPY);
    sizeless!();

    fn name(&self) -> &'static str {
        "cross_entropy"
    }

    fn attributes(&self) -> Attributes {
        Attributes::default()
    }

    fn infer(&self, operands: &[&Type], precision: Precision) -> Result<Types> {
        let labels = alike(operands[1], &Type::new(DType::I64, &operands[0].shape[..1]))?;
        Ok([Type::new(precision.result, &labels.shape)].into())
    }

    fn can_fail(&self) -> bool {
        true
    }

    fn flops(&self, operands: &[AxisList], _: &[AxisList]) -> u64 {
        elements(&operands[0])
    }
}

impl Definition for CrossEntropy {
    fn decompose(&self, operands: &[Tensor]) -> Result<Option<Vec<Tensor>>> {
        let shifted = super::softmax::shifted(&operands[0])?;
        let logs = &shifted - shifted.exp().sum_keepdim(-1).log();
        Ok(Some(vec![-logs.gather(1, &operands[1].unsqueeze(1)).squeeze(1)]))
    }

    fn gradient(&self, step: &GradientStep) -> Result<Option<Gradients>> {
        let kernel = || apply_wide(CrossEntropyGradient, &[&step.gradient(0), &step.operands[0], &step.operands[1]]);
        step.can_use_kernels().then(|| Ok(vec![Some(kernel()?)])).transpose()
    }

    fn batch(&self, batch: &Batch) -> Result<Option<Vec<Tensor>>> {
        batch.merged(Self, 2)
    }
}

/// From the gradient, the logits and the labels.
pub(crate) struct CrossEntropyGradient;

impl Signature for CrossEntropyGradient {
    host_kernels!(&CROSS_ENTROPY);
    sizeless!();

    fn name(&self) -> &'static str {
        "cross_entropy_gradient"
    }

    fn attributes(&self) -> Attributes {
        Attributes::default()
    }

    fn infer(&self, operands: &[&Type], precision: Precision) -> Result<Types> {
        Ok([Type::new(precision.result, &operands[1].shape)].into())
    }

    fn can_fail(&self) -> bool {
        true
    }

    fn flops(&self, operands: &[AxisList], _: &[AxisList]) -> u64 {
        elements(&operands[1])
    }
}

gradient_kernel!(CrossEntropyGradient, |self, batch| batch.merged(Self, 3));
