//! ONNX's linear quantisation, and its products of bytes, which are exact.

use super::call::{Call, Value, operators};
use super::indexing::along;
use super::windows::{numbers, walks};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::io::onnx::elements::narrow_type;
use crate::ops::heavy::{self, IntegerProduct, MAX_EXACT_TERMS, exact_product};
use crate::ops::walk::{convolve, taps};
use crate::ops::{self, where_};
use crate::tensor::Tensor;

/// A scale or a zero point, so that it broadcasts to `x`: one for all, one for each position of the axis, or one for each block.
fn spread(call: &Call, given: &Tensor, x: &Tensor) -> Result<Tensor> {
    let block = call.int("block_size", 0);
    if given.rank() <= 1 && given.numel() == 1 {
        return Ok(given.reshape(()));
    }
    let axis = if x.rank() == 1 { 0 } else { call.axis(1, x.rank())? };
    if block > 0 {
        return Ok(given.index_select(axis, &x.counting(x.dim(axis)).floor_divide(block)));
    }
    ensure!(given.shape() == [x.dim(axis)], Shape, "{} does not fit axis {axis} of {}", given.shape(), x.shape());
    Ok(along(given, axis, x.rank()))
}

/// The nearest integers of a type of so many bits, after the zero point has been added.
fn saturated(steps: &Tensor, zero: Option<&Tensor>, dtype: DType, bits: usize) -> Tensor {
    let low = if matches!(dtype, DType::I8 | DType::I16 | DType::I32) { -(2f64.powi(bits as i32 - 1)) } else { 0.0 };
    let shifted = zero.into_iter().fold(steps.widened().round(), |steps, zero| zero.cast(steps.dtype()) + steps);
    // A cast saturates by itself.
    if bits < 8 { shifted.clamp(low, low + 2f64.powi(bits as i32) - 1.0) } else { shifted }.cast(dtype)
}

/// By one scale and zero point, from the operands at `at` and after it. Without a zero point the type is `default`.
pub(super) fn requantized(call: &Call, x: &Tensor, at: usize, default: DType) -> Result<Tensor> {
    let zero = call.optional(at + 1)?.map(|zero| zero.reshape(()));
    let dtype = zero.as_ref().map_or(default, Tensor::dtype);
    Ok(saturated(&(x / call.x(at)?.widened().reshape(())), zero.as_ref(), dtype, 8 * dtype.size()))
}

pub(super) fn quantize(call: &Call) -> Result<Value> {
    let (x, scale, zero) = (call.x(0)?, call.x(1)?, call.optional(2)?);
    let dtype = call.dtype("precision", if scale.dtype().is_float() { scale.dtype() } else { DType::F32 })?;
    let steps = x.cast(dtype) / spread(call, &scale, &x)?.cast(dtype);
    let (dtype, bits) = match (call.value(2), narrow_type(call.int("output_dtype", 0))) {
        (Some(Value::Narrow(zero, bits)), _) => (zero.dtype(), *bits),
        (_, Some(narrow)) => narrow,
        _ => call
            .dtype("output_dtype", zero.as_ref().map_or(DType::U8, Tensor::dtype))
            .map(|dtype| (dtype, 8 * dtype.size()))?,
    };
    let integers = saturated(&steps, zero.map(|zero| spread(call, &zero, &x)).transpose()?.as_ref(), dtype, bits);
    Ok(if bits < 8 { Value::Narrow(integers, bits) } else { integers.into() })
}

pub(super) fn dequantize(call: &Call) -> Result<Tensor> {
    let (x, scale) = (call.x(0)?, call.x(1)?);
    let zero = call.optional(2)?.map(|zero| spread(call, &zero, &x)).transpose()?;
    Ok((centred(&x, zero.as_ref()) * spread(call, &scale, &x)?.widened())
        .cast(call.dtype("output_dtype", scale.dtype())?))
}

/// As `f32`, less the zero point.
pub(super) fn centred(x: &Tensor, zero: Option<&Tensor>) -> Tensor {
    zero.into_iter().fold(x.cast(DType::F32), |x, zero| x - zero.cast(DType::F32))
}

/// The `u8`s, their scale and their zero point, for a range that has every element and 0.
pub(super) fn quantize_dynamically(x: &Tensor) -> [Tensor; 3] {
    let x = x.stop_gradient();
    let elements = if x.numel() > 0 { x.clone() } else { x.zeros_shaped(1) };
    let (low, high) = (elements.min_all().minimum(0), elements.max_all().maximum(0));
    let scale = where_(&high.eq(&low), 1, (&high - &low) / 255);
    let zero = saturated(&(-low / &scale), None, DType::U8, 8);
    [saturated(&(x / &scale), Some(&zero), DType::U8, 8), scale, zero]
}

/// A scale or a zero point of a left operand, which may have one for each row.
pub(super) fn by_row(given: Tensor) -> Tensor {
    if given.rank() == 1 && given.numel() > 1 { given.unsqueeze(1) } else { single(given) }
}

/// Without axes, if it is one number.
pub(super) fn single(given: Tensor) -> Tensor {
    if given.rank() == 1 && given.numel() == 1 { given.reshape(()) } else { given }
}

/// The `i32` product of two tensors of bytes, each less its zero point.
pub(super) fn integer_product(a: &Tensor, b: &Tensor, zeros: [Option<Tensor>; 2]) -> Result<Tensor> {
    let are_bytes = [a, b].iter().all(|x| matches!(x.dtype(), DType::U8 | DType::I8));
    ensure!(are_bytes, DType, "it multiplies bytes, not {} and {}", a.dtype(), b.dtype());
    ensure!(a.rank() > 0 && b.rank() > 0, Shape, "both operands need an axis");
    let [left, right] = zeros;
    let zeros = [left.map(by_row), right.map(single)];
    if b.rank() == 1 {
        return Ok(integer_product(a, &b.unsqueeze(1), zeros)?.squeeze(-1));
    }
    if a.rank() == 1 {
        return Ok(integer_product(&a.unsqueeze(0), b, zeros)?.squeeze(-2));
    }
    if b.rank() > 2 {
        return Ok(exact_product(&centred(a, zeros[0].as_ref()), &centred(b, zeros[1].as_ref())));
    }
    let [left, right] = zeros.map(|zero| zero.unwrap_or_else(|| a.zeros_shaped(())).cast(DType::I32));
    let front = &a.shape()[..a.rank() - 1];
    let left = left.broadcast_to([front, &[1.into()]].concat()).flatten(0, -1);
    let operands = [&a.flatten(0, -2), b, &left, &right.broadcast_to((1, b.dim(1))).squeeze(0)];
    operands.iter().try_for_each(|operand| operand.ty().map(drop))?;
    Ok(heavy::apply(IntegerProduct, DType::F32, &operands)?.unflatten(0, front))
}

/// The `i32` sums. The operands are at these positions, and their zero points `gap` further on.
fn integer_conv(call: &Call, [at, weights_at]: [usize; 2], gap: usize) -> Result<Tensor> {
    let (x, weight, groups) = (call.x(at)?, call.x(weights_at)?, numbers(call, "group", 1, 1)?[0]);
    let (walks, rank) = (walks(call, &x, Some(&weight))?, x.rank());
    let zero = call.optional(at + gap)?.map_or_else(|| x.zeros_shaped(()), |zero| zero.reshape(()));
    let weight_zeros =
        call.optional(weights_at + gap)?.map_or_else(|| weight.zeros_shaped(1), |zeros| zeros.flatten(0, -1));
    let (weight_zeros, each) = (weight_zeros.broadcast_to(weight.dim(0)), weight.dim(0) / groups);
    // Floats hold such sums, and with so few channels no convolution rearranges them.
    if groups > 1 && weight.dim(1) < 16 && weight.numel() <= weight.dim(0) * MAX_EXACT_TERMS {
        let weight = centred(&weight, Some(&along(&weight_zeros, 0, rank)));
        return Ok(convolve(&centred(&x, Some(&zero)), &weight, &walks, groups)?.round().cast(DType::I32));
    }
    ensure!(
        x.dim(1) == weight.dim(1) * groups,
        Shape,
        "the images {} do not fit the weights {}",
        x.shape(),
        weight.shape()
    );
    let order = Vec::from_iter([0].into_iter().chain(2..rank).chain([1, rank]));
    let windows = taps(&x, &walks, &zero).permute(order);
    let group = |group: usize| {
        let rows = windows.narrow(-2, weight.dim(1) * group, weight.dim(1)).flatten(-2, -1);
        let [weight, zeros] = [&weight, &weight_zeros].map(|x| x.narrow(0, each * group, each));
        integer_product(
            &rows.into_checked()?,
            &weight.flatten(1, -1).t().into_checked()?,
            [Some(zero.clone()), Some(zeros)],
        )
    };
    let sums = ops::concat(&(0..groups).map(group).collect::<Result<Vec<_>>>()?, -1);
    Ok(sums.permute(Vec::from_iter([0, rank - 1].into_iter().chain(1..rank - 1))))
}

/// Sums times their scales, as integers of the scale and the zero point from the operand at `at` on.
pub(super) fn rescaled(call: &Call, sums: &Tensor, scales: Tensor, at: usize) -> Result<Tensor> {
    let (zero, factors) = (by_row(call.x(at + 1)?), scales / by_row(call.x(at)?).widened());
    Ok(saturated(&(sums.cast(DType::F32) * factors), Some(&zero), zero.dtype(), 8))
}

fn linear_product(call: &Call) -> Result<Tensor> {
    let sums = integer_product(&call.x(0)?, &call.x(3)?, [call.optional(2)?, call.optional(5)?])?;
    rescaled(call, &sums, by_row(call.x(1)?).widened() * single(call.x(4)?).widened(), 6)
}

fn linear_conv(call: &Call) -> Result<Tensor> {
    let sums = integer_conv(call, [0, 3], 2)?;
    let sums = call.optional(8)?.iter().fold(sums, |sums, bias| bias.by_channel(&sums) + sums);
    rescaled(call, &sums, call.x(1)?.reshape(()) * along(&call.x(4)?.flatten(0, -1), 1, sums.rank()), 6)
}

operators! {
    |c| one {
        "ConvInteger" => integer_conv(c, [0, 1], 2)?,
        "DequantizeLinear" => dequantize(c)?,
        "MatMulInteger" => integer_product(&c.x(0)?, &c.x(1)?, [c.optional(2)?, c.optional(3)?])?,
        "QLinearConv" => linear_conv(c)?,
        "QLinearMatMul" => linear_product(c)?,
    }
    many {
        "DynamicQuantizeLinear" => quantize_dynamically(&c.x(0)?),
        "QuantizeLinear" => [quantize(c)?],
    }
}
