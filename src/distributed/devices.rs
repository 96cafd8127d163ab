//! A collective among the devices of one process.

use super::ReduceOp;
use crate::backend::{Array, sum_on_devices};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ops::stack;
use crate::tensor::tape::{self, Rule};
use crate::tensor::{Tensor, is_unobserved, operation_with};
use std::sync::Arc;

/// Combines tensors of one shape and type, and gives the result on the device of each. No other process takes part.
///
/// Sums and means of floats on different CUDA devices go through NCCL, if that is installed and the call is outside
/// `#[jit]`. Everything else is combined on the first device.
///
/// ```
/// # use sporecast::prelude::*;
/// let parts = Vec::from_iter(Device::all().into_iter().map(|device| Tensor::ones([3]).to(device)));
/// let means = distributed::all_reduce_devices(&parts, distributed::ReduceOp::Mean)?;
/// assert_eq!(means[0].to_vec::<f32>()?, [1.0; 3]);
/// # Ok::<(), sporecast::Error>(())
/// ```
///
/// # Errors
/// If a tensor carries one, or they differ in shape or type.
#[track_caller]
pub fn all_reduce_devices(tensors: &[Tensor], op: ReduceOp) -> Result<Vec<Tensor>> {
    operation_with("all_reduce_devices", &Vec::from_iter(tensors), || {
        let Some(first) = tensors.first() else { return Ok(Vec::new()) };
        let is_alike = |tensor: &Tensor| tensor.dtype() == first.dtype() && tensor.shape() == first.shape();
        ensure!(tensors.iter().all(is_alike), Shape, "the tensors must have one shape and one type");
        if let (ReduceOp::Sum | ReduceOp::Mean, true) = (op, first.dtype().is_float() && is_unobserved()) {
            let wide = if first.dtype().is_half() { DType::F32 } else { first.dtype() };
            let finish = |sum: Tensor| if op == ReduceOp::Mean { sum / tensors.len() } else { sum }.cast(first.dtype());
            if let Some(sums) = direct_sums(&Vec::from_iter(tensors.iter().map(|x| x.cast(wide))))? {
                return Ok(sums.into_iter().map(finish).collect());
            }
        }
        let all = stack(&Vec::from_iter(tensors.iter().map(|x| x.to(first.device()))), 0);
        let result = op.apply(&all, tensors.len(), |all| Ok(all.sum(0).cast(all.dtype())), || Ok(all.clone()))?;
        tensors.iter().map(|x| result.to(x.device()).into_checked()).collect()
    })
}

fn direct_sums(tensors: &[Tensor]) -> Result<Option<Vec<Tensor>>> {
    let arrays = tensors.iter().map(Tensor::array).collect::<Result<Vec<&Array>>>()?;
    let Some(sums) = sum_on_devices(&arrays)? else { return Ok(None) };
    let sums = Vec::from_iter(sums.into_iter().map(Tensor::stored));
    let rule = || {
        let zeros = Vec::from_iter(sums.iter().map(|sum| sum.uniform_like(0.0)));
        Rule::Custom(Arc::new(move |gradients: &[Option<Tensor>]| {
            let gradients = gradients.iter().zip(&zeros).map(|(tensor, zero)| tensor.as_ref().unwrap_or(zero).clone());
            Ok(all_reduce_devices(&Vec::from_iter(gradients), ReduceOp::Sum)?.into_iter().map(Some).collect())
        }))
    };
    tape::record(rule, &Vec::from_iter(tensors), &sums)?;
    Ok(Some(sums))
}
