//! The definitions of the heavy operations, one file for each with its gradient kernels. The functions that users call
//! check and arrange their operands, and then apply these.

mod attention;
mod convolution;
mod cross_entropy;
#[cfg(feature = "onnx")]
mod integer_product;
mod linear;
mod normalize;
mod paged_attention;
mod pooling;
mod product;
mod resample;
mod rms_normalize;
mod rotate;
mod softmax;

pub(crate) use attention::*;
pub(crate) use convolution::*;
pub(crate) use cross_entropy::*;
#[cfg(feature = "onnx")]
pub(crate) use integer_product::*;
pub(crate) use linear::*;
pub(crate) use normalize::*;
pub(crate) use paged_attention::*;
pub(crate) use pooling::*;
pub(crate) use product::*;
pub(crate) use resample::*;
pub(crate) use rms_normalize::*;
pub(crate) use rotate::*;
pub(crate) use softmax::*;

use crate::dtype::DType;
use crate::error::Result;
use crate::shape::AxisList;
use crate::tensor::Tensor;
use crate::tensor::heavy::{Definition, heavy};

/// The first result of a heavy operation, which has the type `result`.
pub(crate) fn apply(definition: impl Definition, result: DType, operands: &[&Tensor]) -> Result<Tensor> {
    Ok(heavy(definition, result, operands)?.swap_remove(0))
}

/// As [`apply`], with the result in the type that the first operand is accumulated in: for one that is not final.
pub(super) fn apply_wide(definition: impl Definition, operands: &[&Tensor]) -> Result<Tensor> {
    let dtype = operands[0].ty()?.dtype;
    if dtype.is_float() {
        return apply(definition, dtype.widened(), operands);
    }
    apply(definition, DType::F32, &[&[&operands[0].cast(DType::F32)], &operands[1..]].concat())
}

/// The type of a final result that has been computed from `x` in floats.
pub(crate) fn float_type(x: &Tensor) -> DType {
    if x.dtype().is_float() { x.dtype().dequantized() } else { DType::F32 }
}

pub(crate) fn elements(shape: &AxisList) -> u64 {
    shape.iter().map(|&size| size as u64).product()
}

/// The part of a signature for an operation that holds no sizes.
macro_rules! sizeless {
    () => {
        fn map_sizes(
            &self,
            _: &dyn Fn(&$crate::shape::Size) -> $crate::shape::Size,
        ) -> Option<std::sync::Arc<dyn $crate::ir::Signature>> {
            None
        }
    };
}

/// The definition of a gradient kernel, which is never differentiated and never stands without its forward kernel.
macro_rules! gradient_kernel {
    ($ty:ty, |$self:ident, $batch:ident| $batched:expr) => {
        impl $crate::tensor::heavy::Definition for $ty {
            fn decompose(&self, _: &[Tensor]) -> Result<Option<Vec<Tensor>>> {
                Ok(None)
            }

            fn gradient(&self, _: &$crate::tensor::heavy::GradientStep) -> Result<Option<$crate::tensor::heavy::Gradients>> {
                Ok(None)
            }

            fn batch(&$self, $batch: &$crate::tensor::heavy::Batch) -> Result<Option<Vec<Tensor>>> {
                $batched
            }
        }
    };
}

pub(crate) use {gradient_kernel, sizeless};
