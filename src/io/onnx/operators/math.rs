//! ONNX's products and reductions.

use super::call::{Call, operators, position};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::ops::{self, Order, where_};
use crate::shape::Dim;
use crate::tensor::Tensor;

pub(super) fn gemm(call: &Call) -> Result<Tensor> {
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

/// `first` is the fold of no elements.
fn running(call: &Call, fold: fn(&Tensor, usize) -> Tensor, first: i32) -> Result<Tensor> {
    let x = call.x(0)?;
    let axis = position(crate::shape::guards::pin(&call.dim(1, "axis")?.size()?), x.rank())?;
    let turned = |x: &Tensor| if call.flag("reverse") { x.flip(axis) } else { x.clone() };
    let mut folds = fold(&turned(&x), axis).cast(x.dtype());
    if call.flag("exclusive") {
        folds = folds.pad_axis(axis, [1.into(), 0.into()], first).narrow(axis, 0, x.dim(axis));
    }
    Ok(turned(&folds))
}

/// Gaussian elimination, with the largest element of each column as its pivot.
fn determinant(call: &Call) -> Result<Tensor> {
    const MAX_SIDE: usize = 1 << 12;
    let mut x = call.x(0)?;
    let is_square = x.rank() > 1 && x.dim(-1) == x.dim(-2) && x.dim(-1) <= MAX_SIDE;
    ensure!(is_square, Shape, "the matrices must be square, of at most {MAX_SIDE} rows, not {}", x.shape());
    let mut factors = vec![x.zeros_shaped(&x.shape()[..x.rank() - 2]) + 1];
    for side in (1..=x.dim(-1).try_get()?).rev() {
        let chosen = x.narrow(-1, 0, 1).abs().argmax(-2).unsqueeze(-1);
        let row = x.gather(-2, &chosen.broadcast_to(x.narrow(-2, 0, 1).shape()));
        let rest = where_(&x.counting(side).unsqueeze(1).eq(&chosen), x.narrow(-2, 0, 1), &x).narrow(-2, 1, side - 1);
        let pivot = row.narrow(-1, 0, 1);
        factors.push(where_(&chosen.eq(0), &pivot, -&pivot).squeeze([-2, -1]));
        x = (&rest - rest.narrow(-1, 0, 1) / where_(&pivot.eq(0), 1, &pivot) * row).narrow(-1, 1, side - 1);
    }
    Ok(ops::stack(&factors, 0).prod(0))
}

/// Each group multiplies only the rows that have chosen it.
fn grouped_product(call: &Call) -> Result<Tensor> {
    let (x, weights, chosen) = (call.ranked(0, 2)?, call.ranked(1, 3)?, call.ranked(2, 2)?);
    ensure!(chosen.dim(0) == x.dim(0), Shape, "the indices {} do not fit the rows {}", chosen.shape(), x.shape());
    let weights = if call.flag("transB") { weights.t() } else { weights };
    let groups = x.counting(weights.dim(0)).index_select(0, &chosen.flatten(0, 1));
    let mut results = x.zeros_shaped([groups.dim(0), weights.dim(2)]);
    for group in 0..weights.dim(0).try_get()? {
        let places = groups.eq(group).nonzero().squeeze(1);
        let rows = x.index_select(0, &places.floor_divide(chosen.dim(1).max(1)));
        results = results.index_add(0, &places, &rows.matmul(&weights.select(0, group)));
    }
    let biased = call.optional(3)?.iter().fold(results, |results, bias| results + bias.index_select(0, &groups));
    Ok(biased.unflatten(0, chosen.shape()))
}

fn top(call: &Call) -> Result<[Tensor; 2]> {
    let (x, count) = (call.x(0)?, call.size(1, "k")?);
    let axis = call.axis(-1, x.rank())?;
    if call.int("largest", 1) != 0 {
        return Ok(x.topk(axis, count).into());
    }
    let (values, positions) = x.sort(axis, Order::Ascending);
    Ok([values, positions].map(|tensor| tensor.narrow(axis, 0, count)))
}

/// Before opset 13 it is over all the axes from the given one on.
pub(super) fn softmax(call: &Call, function: fn(&Tensor, usize) -> Tensor) -> Result<Tensor> {
    let x = call.x(0)?;
    let axis = call.axis(if call.opset < 13 { 1 } else { -1 }, x.rank())?;
    Ok(if call.opset < 13 { function(&x.flatten(axis, -1), axis).reshape(x.shape()) } else { function(&x, axis) })
}

operators! {
    |c| one {
        "ArgMax" => arg(c, |x, axis| x.argmax(axis))?,
        "ArgMin" => arg(c, |x, axis| x.argmin(axis))?,
        "CumProd" => running(c, |x, axis| x.cumprod(axis), 1)?,
        "CumSum" => running(c, |x, axis| x.cumsum(axis), 0)?,
        "Det" => c.in_full_precision(determinant)?,
        "Einsum" => c.in_full_precision(einsum)?,
        "Gemm" => c.in_full_precision(gemm)?,
        "GlobalAveragePool" => c.x(0).map(|x| x.mean_keepdim(Vec::from_iter(2..x.rank())))?,
        "GlobalMaxPool" => c.x(0).map(|x| x.max_keepdim(Vec::from_iter(2..x.rank())))?,
        "GroupedMatMul" => c.in_full_precision(grouped_product)?,
        "Hardmax" => softmax(c, |x, axis| x.zeros_like().scatter_add(axis, &x.argmax(axis).unsqueeze(axis), &x.ones_like()))?,
        "LogCumSumExp" => c.x(0)?.logcumsumexp(c.int("axis", 0)),
        "LogSoftmax" => softmax(c, |x, axis| x.log_softmax(axis))?,
        "MatMul" => c.x(0)?.matmul(&c.x(1)?),
        "ReduceL1" => reduce(c, |x, axes| x.abs().sum_keepdim(axes))?,
        "ReduceL2" => reduce(c, |x, axes| real(x).norm_keepdim(axes))?,
        "ReduceLogSum" => reduce(c, |x, axes| real(x).widened().sum_keepdim(axes).log())?,
        "ReduceLogSumExp" => reduce(c, |x, axes| real(x).logsumexp_keepdim(axes))?,
        "ReduceMax" => reduce(c, |x, axes| extremum(x, axes, true))?,
        "ReduceMean" => reduce(c, mean)?,
        "ReduceMin" => reduce(c, |x, axes| extremum(x, axes, false))?,
        "ReduceProd" => reduce(c, |x, axes| x.prod_keepdim(axes))?,
        "ReduceSum" => reduce(c, |x, axes| x.sum_keepdim(axes))?,
        "ReduceSumSquare" => reduce(c, |x, axes| x.widened().square().sum_keepdim(axes))?,
        "Softmax" => softmax(c, |x, axis| x.softmax(axis))?,
    }
    many {
        "TopK" => top(c)?,
    }
}
