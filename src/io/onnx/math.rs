//! ONNX's products, reductions and norms.

use super::call::{Call, operators, position};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::ops::{self, Order};
use crate::shape::Dim;
use crate::tensor::Tensor;

fn gemm(call: &Call) -> Result<Tensor> {
    let matrix = |at, name| call.x(at).map(|own| own.permute(if call.flag(name) { [1, 0] } else { [0, 1] }));
    let scaled = |x: Tensor, name| if call.float(name, 1.0) == 1.0 { x } else { x * call.float(name, 1.0) };
    let product = scaled(matrix(0, "transA")?.matmul(&matrix(1, "transB")?), "alpha");
    let addend = call.optional(2)?.filter(|_| call.float("beta", 1.0) != 0.0);
    Ok(addend.into_iter().fold(product, |product, addend| product + scaled(addend, "beta")).cast(call.x(0)?.dtype()))
}

fn reduce(call: &Call, function: fn(&Tensor, &[i64]) -> Tensor) -> Result<Tensor> {
    let (x, axes) = (call.x(0)?, call.integers(1, "axes")?.unwrap_or_default());
    let axes =
        if axes.is_empty() && !call.flag("noop_with_empty_axes") { (0..x.rank() as i64).collect() } else { axes };
    let kept = function(&x, &axes).cast(x.dtype());
    Ok(if call.int("keepdims", 1) != 0 { kept } else { kept.squeeze(axes) })
}

/// Integers as floats that hold them.
fn real(x: &Tensor) -> Tensor {
    if x.dtype().is_float() { x.clone() } else { x.cast(DType::F64) }
}

/// The smallest or the largest element that the type of `x` has.
pub(super) fn extreme(x: &Tensor, is_largest: bool) -> Tensor {
    let one = x.zeros_shaped([0; 0]).cast(DType::F32);
    if x.dtype() == DType::Bool {
        one + i32::from(is_largest)
    } else {
        one + if is_largest { f64::INFINITY } else { f64::NEG_INFINITY }
    }
    .cast(x.dtype())
}

/// Of no elements, it is the opposite extreme.
fn extremum(x: &Tensor, axes: &[i64], is_max: bool) -> Tensor {
    match axes.iter().any(|&axis| x.dim(axis) == 0) {
        true => extreme(x, !is_max).broadcast_to(x.sum_keepdim(axes).shape()),
        false if is_max => x.max_keepdim(axes),
        false => x.min_keepdim(axes),
    }
}

fn arg(call: &Call, find: fn(&Tensor, usize) -> Tensor) -> Result<Tensor> {
    let x = call.x(0)?;
    let axis = call.axis(0, x.rank())?;
    let found =
        if call.flag("select_last_index") { -find(&x.flip(axis), axis) + (x.dim(axis) - 1) } else { find(&x, axis) };
    Ok(if call.int("keepdims", 1) != 0 { found.unsqueeze(axis) } else { found })
}

fn cumsum(call: &Call) -> Result<Tensor> {
    let x = call.x(0)?;
    let axis = position(crate::shape::guards::pin(&call.dim(1, "axis")?.size()?), x.rank())?;
    let turned = |x: &Tensor| if call.flag("reverse") { x.flip(axis) } else { x.clone() };
    let mut sums = turned(&x).cumsum(axis).cast(x.dtype());
    if call.flag("exclusive") {
        sums = super::arrange::padded(&sums, axis, [1.into(), 0.into()], 0).narrow(axis, 0, x.dim(axis));
    }
    Ok(turned(&sums))
}

fn top(call: &Call) -> Result<[Tensor; 2]> {
    let (x, count) = (call.x(0)?, call.dim(1, "k")?);
    let axis = call.axis(-1, x.rank())?;
    if call.int("largest", 1) != 0 {
        return Ok(x.topk(axis, count).into());
    }
    let (values, positions) = x.sort(axis, Order::Ascending);
    Ok([values, positions].map(|own| own.narrow(axis, 0, count)))
}

/// Before opset 13 it is over all the axes from the given one on.
fn softmax(call: &Call, function: fn(&Tensor, usize) -> Tensor) -> Result<Tensor> {
    let x = call.x(0)?;
    let axis = call.axis(if call.opset < 13 { 1 } else { -1 }, x.rank())?;
    Ok(if call.opset < 13 { function(&x.flatten(axis, -1), axis).reshape(x.shape()) } else { function(&x, axis) })
}

fn epsilon(call: &Call) -> f64 {
    call.float("epsilon", 1e-5)
}

fn layer_norm(call: &Call) -> Result<Vec<Tensor>> {
    let x = call.x(0)?;
    let axis = call.axis(-1, x.rank())?;
    let scaled = x.flatten(axis, -1).normalized(epsilon(call))?.reshape(x.shape()) * call.x(1)?;
    let mut results = vec![call.optional(2)?.iter().fold(scaled, |scaled, bias| scaled + bias)];
    if call.wants(1) {
        let (stashed, axes) =
            (x.cast(crate::io::protobuf::dtype(call.int("stash_type", 1))?), Vec::from_iter(axis..x.rank()));
        results.extend([stashed.mean_keepdim(&axes), (stashed.var_keepdim(&axes, 0) + epsilon(call)).rsqrt()]);
    }
    Ok(results)
}

fn rms_norm(call: &Call) -> Result<Tensor> {
    let (x, scale) = (call.x(0)?, call.x(1)?);
    let axes = Vec::from_iter(call.axis(-1, x.rank())?..x.rank());
    Ok(x.in_full_precision(|x| Ok(x * (x.square().mean_keepdim(&axes) + epsilon(call)).rsqrt()))?.cast(scale.dtype())
        * scale)
}

/// Before opset 21 the scale and the bias have one element for each group.
fn group_norm(call: &Call, groups: Dim) -> Result<Tensor> {
    let x = call.x(0)?;
    ensure!(groups > 0, Value, "there must be at least one group");
    let by_channel = |at| {
        call.x(at).map(|own| if own.dim(0) == x.dim(1) { own } else { own.repeat_interleave(0, x.dim(1) / groups) })
    };
    Ok(ops::group_norm(&x, groups.try_get()?, &by_channel(1)?, &by_channel(2)?, epsilon(call)).cast(x.dtype()))
}

fn batch_norm(call: &Call) -> Result<Vec<Tensor>> {
    let (given, old) = (call.x(0)?, [call.x(3)?, call.x(4)?]);
    let x = if given.rank() == 1 { given.unsqueeze(1) } else { given.clone() };
    let normalized = |[mean, variance]: &[Tensor; 2]| {
        Ok::<_, crate::Error>(
            ops::batch_norm(&x, mean, variance, &call.x(1)?, &call.x(2)?, epsilon(call))
                .cast(x.dtype())
                .reshape(given.shape()),
        )
    };
    if !call.flag("training_mode") {
        return Ok(vec![normalized(&old)?]);
    }
    let (axes, momentum) = (Vec::from_iter((0..x.rank()).filter(|&axis| axis != 1)), call.float("momentum", 0.9));
    let wide = if x.dtype().is_half() { x.cast(DType::F32) } else { x.clone() };
    let own = [wide.mean(&axes), wide.var(&axes, 0)];
    let running = old.iter().zip(&own).map(|(old, own)| old * momentum + own.cast(old.dtype()) * (1.0 - momentum));
    Ok([normalized(&own)?].into_iter().chain(running).collect())
}

operators! {
    |c| one {
        "ArgMax" => arg(c, |x, axis| x.argmax(axis))?,
        "ArgMin" => arg(c, |x, axis| x.argmin(axis))?,
        "CumSum" => cumsum(c)?,
        "Einsum" => ops::einsum(c.text("equation").ok_or_else(|| error!(Format, "it lacks its `equation`"))?, &c.all()?).cast(c.x(0)?.dtype()),
        "Gemm" => gemm(c)?,
        "GlobalAveragePool" => c.x(0).map(|x| x.mean_keepdim(Vec::from_iter(2..x.rank())))?,
        "GlobalMaxPool" => c.x(0).map(|x| x.max_keepdim(Vec::from_iter(2..x.rank())))?,
        "GroupNormalization" => group_norm(c, c.int("num_groups", 0).into())?,
        "InstanceNormalization" => group_norm(c, c.x(0)?.dim(1))?,
        "LogSoftmax" => softmax(c, |x, axis| x.log_softmax(axis))?,
        "MatMul" => c.x(0)?.matmul(&c.x(1)?),
        "RMSNormalization" => rms_norm(c)?,
        "ReduceL2" => reduce(c, |x, axes| real(x).norm_keepdim(axes))?,
        "ReduceLogSumExp" => reduce(c, |x, axes| real(x).logsumexp_keepdim(axes))?,
        "ReduceMax" => reduce(c, |x, axes| extremum(x, axes, true))?,
        "ReduceMean" => reduce(c, |x, axes| real(x).mean_keepdim(axes))?,
        "ReduceMin" => reduce(c, |x, axes| extremum(x, axes, false))?,
        "ReduceProd" => reduce(c, |x, axes| x.prod_keepdim(axes))?,
        "ReduceSum" => reduce(c, |x, axes| x.sum_keepdim(axes))?,
        "Softmax" => softmax(c, |x, axis| x.softmax(axis))?,
    }
    many {
        "BatchNormalization" => batch_norm(c)?,
        "LayerNormalization" => layer_norm(c)?,
        "TopK" => top(c)?,
    }
}
