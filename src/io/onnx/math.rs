//! ONNX's products, reductions and norms.

use super::call::{Call, operators, position};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::ops::{self, Order};
use crate::shape::Dim;
use crate::tensor::Tensor;

fn gemm(call: &Call) -> Result<Tensor> {
    let (a, b) = (call.x(0)?, call.x(1)?);
    ensure!(b.rank() == 2, Shape, "its B must be a matrix, not {}", b.shape());
    ensure!(a.rank() == 2 || call.opset >= 29, Shape, "before opset 29 its A must be a matrix, not {}", a.shape());
    let oriented = |x: &Tensor, name| if call.flag(name) && x.rank() > 1 { x.transpose(-2, -1) } else { x.clone() };
    let scaled = |x: Tensor, name| match call.float(name, 1.0) {
        1.0 => x,
        factor if x.dtype().is_float() => x * factor,
        factor if factor.fract() == 0.0 => x * factor as i64,
        factor => real(&x) * factor,
    };
    let product = scaled(oriented(&a, "transA").matmul(&oriented(&b, "transB")), "alpha");
    Ok(match call.optional(2)?.filter(|_| call.float("beta", 1.0) != 0.0) {
        Some(addend) => product + scaled(addend, "beta"),
        None => product,
    }
    .cast(a.dtype()))
}

fn einsum(call: &Call) -> Result<Tensor> {
    let equation = call.text("equation").ok_or_else(|| error!(Format, "it lacks its `equation`"))?;
    Ok(ops::einsum(equation, &call.all()?).cast(call.x(0)?.dtype()))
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

/// Integers in a type in which remainders can be added up.
pub(super) fn as_64_bits(x: &Tensor) -> Tensor {
    if x.dtype() == DType::U64 { x.clone() } else { x.cast(DType::I64) }
}

/// That of integers is exact, and rounded towards zero. Dividing them first keeps their sum from overflowing.
fn mean(x: &Tensor, axes: &[i64]) -> Tensor {
    if x.dtype().is_float() {
        return x.mean_keepdim(axes);
    }
    let (x, count) = (as_64_bits(x), axes.iter().fold(Dim::from(1), |count, &axis| count * x.dim(axis)).max(1));
    let rests = x.remainder(count).sum_keepdim(axes);
    let floor = x.floor_divide(count).sum_keepdim(axes) + rests.floor_divide(count);
    &floor + (floor.lt(0) & rests.remainder(count).ne(0)).cast(x.dtype())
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
    let normalized = call.in_full_precision(|call| {
        let scaled = call.x(0)?.flatten(axis, -1).normalized(epsilon(call))?.reshape(x.shape()) * call.x(1)?;
        Ok(call.optional(2)?.iter().fold(scaled, |scaled, bias| scaled + bias))
    });
    let mut results = vec![normalized?];
    if call.wants(1) {
        let (wide, axes) = (call.widened(&x), Vec::from_iter(axis..x.rank()));
        let statistics = [wide.mean_keepdim(&axes), (wide.var_keepdim(&axes, 0) + epsilon(call)).rsqrt()];
        let stash_type = crate::io::protobuf::dtype(call.int("stash_type", 1))?;
        results.extend(statistics.map(|statistic| statistic.cast(stash_type)));
    }
    Ok(results)
}

fn rms_norm(call: &Call) -> Result<Tensor> {
    let (x, scale) = (call.widened(&call.x(0)?), call.x(1)?);
    let rows = x.flatten(call.axis(-1, x.rank())?, -1);
    let normalized = ops::rms_norm(&rows, &(rows.zeros_shaped([rows.dim(-1)]) + 1), epsilon(call)).reshape(x.shape());
    Ok((normalized * call.widened(&scale)).cast(scale.dtype()))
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
    let wide = call.widened(&x);
    let current = [wide.mean(&axes), wide.var(&axes, 0)];
    let running = |(old, current): (&Tensor, &Tensor)| {
        (call.widened(old) * momentum + current * (1.0 - momentum)).cast(old.dtype())
    };
    Ok([normalized(&current)?].into_iter().chain(old.iter().zip(&current).map(running)).collect())
}

operators! {
    |c| one {
        "ArgMax" => arg(c, |x, axis| x.argmax(axis))?,
        "ArgMin" => arg(c, |x, axis| x.argmin(axis))?,
        "CumSum" => cumsum(c)?,
        "Einsum" => c.in_full_precision(einsum)?,
        "Gemm" => c.in_full_precision(gemm)?,
        "GlobalAveragePool" => c.x(0).map(|x| x.mean_keepdim(Vec::from_iter(2..x.rank())))?,
        "GlobalMaxPool" => c.x(0).map(|x| x.max_keepdim(Vec::from_iter(2..x.rank())))?,
        "GroupNormalization" => c.in_full_precision(|c| group_norm(c, c.int("num_groups", 0).into()))?,
        "InstanceNormalization" => group_norm(c, c.x(0)?.dim(1))?,
        "LogSoftmax" => softmax(c, |x, axis| x.log_softmax(axis))?,
        "MatMul" => c.x(0)?.matmul(&c.x(1)?),
        "RMSNormalization" => rms_norm(c)?,
        "ReduceL2" => reduce(c, |x, axes| real(x).norm_keepdim(axes))?,
        "ReduceLogSumExp" => reduce(c, |x, axes| real(x).logsumexp_keepdim(axes))?,
        "ReduceMax" => reduce(c, |x, axes| extremum(x, axes, true))?,
        "ReduceMean" => reduce(c, mean)?,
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
