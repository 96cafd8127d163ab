//! The one conversion through which operations read a quantised tensor, and what lets a product find the blocks behind a transpose.

use super::heavy::{Batch, Definition, GradientStep, Gradients, heavy};
use super::{Body, Tensor, apply, watch};
use crate::backend::host_kernels;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ir::{Attributes, Op, Precision, Signature, Type, Types};
use crate::shape::guards::current_trace;
use crate::shape::{AxisList, Size};
use std::sync::Arc;

/// A quantised tensor as `f32`. With a vector of `i64` indices, only those positions of its first axis.
pub(crate) struct Dequantize;

impl Signature for Dequantize {
    host_kernels!(&DEQUANTIZE);

    fn name(&self) -> &'static str {
        "dequantize"
    }

    fn attributes(&self) -> Attributes {
        Attributes::default()
    }

    fn map_sizes(&self, _: &dyn Fn(&Size) -> Size) -> Option<Arc<dyn Signature>> {
        None
    }

    fn infer(&self, operands: &[&Type], _: Precision) -> Result<Types> {
        let ty = Type::new(DType::F32, &operands[0].shape);
        ensure!(operands[0].dtype.is_quantized(), DType, "{} is not quantised", operands[0]);
        let Some(indices) = operands.get(1) else { return Ok([ty].into()) };
        ensure!(
            ty.rank() > 1 && (indices.dtype, indices.rank()) == (DType::I64, 1),
            Shape,
            "cannot look up {indices} in {ty}"
        );
        Ok([ty.resized(0, indices.shape[0].clone())].into())
    }

    fn flops(&self, _: &[AxisList], results: &[AxisList]) -> u64 {
        results[0].iter().product::<usize>() as u64
    }

    fn takes_quantized(&self) -> bool {
        true
    }

    fn has_fixed_types(&self) -> bool {
        true
    }

    fn can_fail(&self) -> bool {
        true
    }
}

/// Every back end has a kernel for it.
impl Definition for Dequantize {
    fn decompose(&self, _: &[Tensor]) -> Result<Option<Vec<Tensor>>> {
        Ok(None)
    }

    fn gradient(&self, step: &GradientStep) -> Result<Option<Gradients>> {
        let g = step.gradient(0);
        let spread = |indices| apply(Op::IndexAdd(0), &[&step.operands[0].uniform_like(0.0), indices, &g]);
        step.each(|_| step.operands.get(1).map_or_else(|| Ok(g.clone()), spread)).map(Some)
    }

    fn batch(&self, _: &Batch) -> Result<Option<Vec<Tensor>>> {
        Ok(None)
    }
}

impl Tensor {
    /// It does not make a trace take the tensor in.
    #[inline]
    pub(crate) fn is_quantized(&self) -> bool {
        match &self.0.body {
            Body::Stored(array) => array.ty().dtype.is_quantized(),
            Body::Lazy(lazy) => lazy.ty.dtype.is_quantized(),
            Body::Traced { ty, .. } => ty.dtype.is_quantized(),
            Body::Failed(_) => false,
        }
    }

    /// The quantised matrix of which this is the transpose.
    #[inline]
    pub(crate) fn quantized_source(&self) -> Option<&Tensor> {
        self.0.quantized_source.get()
    }
}

/// Applies a primitive that does not take some of these quantised operands.
#[cold]
pub(super) fn apply_converted(op: Op, operands: &[&Tensor]) -> Result<super::Tensors> {
    let (first, convert) = (operands[0], |operands: &[&Tensor]| heavy(Dequantize, DType::F32, operands));
    match &op {
        Op::Cast(dtype) if dtype.dequantized() == DType::F32 => return convert(operands),
        Op::IndexSelect(0) if first.is_quantized() && first.rank() > 1 => return convert(operands),
        Op::Permute(axes) if axes[..] == [1, 0] => return Ok([transposed(first)?].into()),
        _ => {}
    }
    let converted =
        |(position, &operand): (usize, &&Tensor)| match operand.is_quantized() && !op.takes_quantized(position) {
            true => Ok(convert(&[operand])?.swap_remove(0)),
            false => Ok(operand.clone()),
        };
    let operands = operands.iter().enumerate().map(converted).collect::<Result<Vec<_>>>()?;
    super::apply_all(op, &Vec::from_iter(&operands), first.device())
}

/// Most transposes only go to a product, which takes their source. Eager code then never computes them, and a graph drops them.
fn transposed(source: &Tensor) -> Result<Tensor> {
    let compute = |source: &Tensor| source.cast(DType::F32).t();
    let result = if current_trace().is_some() || !source.is_unmarked() {
        watch::IS_HIDDEN.during(true, || compute(source)).into_checked()?
    } else {
        let (shape, matrix) = (source.ty()?.shape.iter().rev().cloned().collect(), source.clone());
        Tensor::lazy(Type { dtype: DType::F32, shape }, source.device(), move |part| {
            part.into_iter().fold(compute(&matrix), |whole, part| whole.shard_of(part))
        })
    };
    _ = result.0.quantized_source.set(source.clone());
    Ok(result)
}
