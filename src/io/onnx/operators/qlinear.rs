//! The `com.microsoft` operators that ONNX Runtime's quantisers write.

use super::call::{Call, Value, operators, position};
use super::indexing::from_start;
use super::quantized::{self, by_row, centred, integer_product, quantize_dynamically, requantized, rescaled, single};
use super::recurrent::{Kind, layer};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ops::{self, where_};
use crate::shape::Dim;
use crate::tensor::Tensor;

/// The operand at `at`, by the scale and the zero point that follow it.
fn real(call: &Call, at: usize) -> Result<Tensor> {
    Ok(centred(&call.x(at)?, call.optional(at + 2)?.map(single).as_ref()) * single(call.x(at + 1)?))
}

/// Runs a float operator on the first operand. The result's scale and zero point follow those of that.
fn in_floats(call: &Call, operator: impl FnOnce(&Call) -> Result<Tensor>) -> Result<Tensor> {
    requantized(call, &call.on([Some(real(call, 0)?)], operator)?, 3, call.x(0)?.dtype())
}

fn pooled(call: &Call, pool: fn(&Call) -> Result<Tensor>) -> Result<Tensor> {
    in_floats(call, |call| {
        let (x, is_last) = (call.x(0)?, call.flag("channels_last"));
        let last = x.axis(-1)?.0;
        let first = if is_last { x.permute(Vec::from_iter([0, last].into_iter().chain(1..last))) } else { x };
        let result = call.on([Some(first.into_checked()?)], pool)?;
        Ok(if is_last { result.permute(Vec::from_iter([0].into_iter().chain(2..=last).chain([1]))) } else { result })
    })
}

fn concat(call: &Call) -> Result<Tensor> {
    let parts = (2..call.operands.len()).step_by(3).map(|at| real(call, at)).collect::<Result<Vec<_>>>()?;
    requantized(call, &ops::concat(&parts, call.int("axis", 0)), 0, call.x(2)?.dtype())
}

/// The product of bytes as floats. Each operand comes with its scale and its zero point.
pub(super) fn scaled_product(
    a: (Tensor, Tensor, Option<Tensor>),
    b: (Tensor, Tensor, Option<Tensor>),
    bias: Option<Tensor>,
) -> Result<Tensor> {
    let (dtype, scales) = (a.1.dtype(), by_row(a.1).widened() * single(b.1).widened());
    let product = integer_product(&a.0, &b.0, [a.2, b.2])?.cast(DType::F32) * scales;
    Ok(bias.iter().fold(product, |product, bias| product + bias).cast(dtype))
}

fn dynamic_product(call: &Call) -> Result<Tensor> {
    let [a, scale, zero] = quantize_dynamically(&call.x(0)?);
    scaled_product((a, scale, Some(zero)), (call.x(1)?, call.x(2)?, call.optional(3)?), call.optional(4)?)
}

fn gemm(call: &Call) -> Result<Tensor> {
    let oriented = |at, name| call.ranked(at, 2).map(|x| if call.flag(name) { x.t() } else { x });
    let sums =
        integer_product(&oriented(0, "transA")?, &oriented(3, "transB")?, [call.optional(2)?, call.optional(5)?])?;
    let sums = call.optional(6)?.iter().fold(sums, |sums, bias| sums + bias);
    let scales = call.x(1)? * call.float("alpha", 1.0) * single(call.x(4)?);
    if call.value(7).is_some() { rescaled(call, &sums, scales, 7) } else { Ok(sums.cast(DType::F32) * scales) }
}

/// The weights become floats, and the states are not rounded.
fn lstm(call: &Call) -> Result<Vec<Tensor>> {
    let by_direction = |at| call.x(at).map(|x| if x.rank() == 1 { x.unsqueeze(1) } else { x }.unsqueeze(1));
    let operand = |at| match at {
        1 | 2 => Ok(Some(
            (centred(&call.x(at)?, Some(&by_direction(7 + 2 * at)?)) * by_direction(6 + 2 * at)?).t().into_checked()?,
        )),
        _ => call.optional(at),
    };
    call.on((0..8).map(operand).collect::<Result<Vec<_>>>()?, |call| layer(call, Kind::Lstm))
}

fn bits(call: &Call) -> Result<usize> {
    let bits = call.int("bits", 4);
    ensure!([2, 4, 8].contains(&bits), Format, "its integers must have 2, 4 or 8 bits, not {bits}");
    Ok(bits as usize)
}

/// The integers in each byte of the last axis, the lowest bits first, as `f32`.
fn unpacked(bytes: &Tensor, bits: usize) -> Tensor {
    let part = |shift: usize| (bytes & (((1 << bits) - 1) << shift)).cast(DType::F32) * 0.5f64.powi(shift as i32);
    ops::stack(&Vec::from_iter((0..8).step_by(bits).map(part)), -1).flatten(-2, -1)
}

/// Of a `MatMulNBits`: the integers `[outputs, inputs]` less their zero points, the scale of each, and that of each block.
fn integers_and_scales(call: &Call) -> Result<[Tensor; 3]> {
    let (bits, rows, columns, block) = (bits(call)?, call.count("N")?, call.count("K")?, call.count("block_size")?);
    let blocks = columns.div_ceil(block);
    let (integers, scales) =
        (unpacked(&call.x(1)?.reshape((rows, -1)), bits).narrow(1, 0, columns), call.x(2)?.reshape((rows, blocks)));
    let spread = |x: &Tensor| match call.optional(4) {
        Ok(Some(groups)) => x.index_select(1, &groups.narrow(0, 0, columns)),
        _ => x.repeat_interleave(1, block).narrow(1, 0, columns),
    };
    let integers = match call.optional(3)?.map(|zeros| zeros.reshape((rows, -1))) {
        Some(zeros) if zeros.dtype().is_float() => integers - spread(&zeros),
        Some(zeros) => integers - spread(&unpacked(&zeros, bits).narrow(1, 0, blocks)),
        None => integers - (1 << (bits - 1)),
    };
    Ok([integers, spread(&scales), scales])
}

/// As blocks for the quantised kernels, if the node lets its input be rounded to 8 bits, and otherwise as floats.
pub(super) fn unpacked_weights(call: &Call) -> Result<Tensor> {
    let [integers, spread, scales] = integers_and_scales(call)?;
    let is_regular = call.value(4).is_none() && call.optional(3)?.is_none_or(|zeros| !zeros.dtype().is_float());
    let suits = is_regular && call.int("accuracy_level", 0) == 4 && call.count("K")? % call.count("block_size")? == 0;
    let dtype = if bits(call)? == 8 {
        DType::Q8_0
    } else if call.value(3).is_some() {
        DType::Q5_0
    } else {
        DType::Q4_0
    };
    let blocks = suits.then(|| integers.cast(DType::I16).quantize_with(&scales, dtype).into_checked().ok());
    Ok(blocks.flatten().unwrap_or_else(|| (integers * spread).cast(scales.dtype())))
}

fn packed_product(call: &Call) -> Result<Tensor> {
    let (x, mut weights) = (call.x(0)?, call.x(1)?);
    if !weights.dtype().is_float() {
        weights = integers_and_scales(call).map(|[integers, scales, _]| (integers * scales).cast(x.dtype()))?;
    }
    Ok(call.optional(5)?.iter().fold(x.matmul(&weights.t()), |product, bias| product + bias))
}

/// Only the rows that are looked up are unpacked.
fn gather_blocks(call: &Call) -> Result<Tensor> {
    let (data, scales) = (call.x(0)?, call.x(2)?);
    let (axis, blocked) =
        (position(call.int("gather_axis", 0), data.rank())?, position(call.int("quantize_axis", 1), data.rank())?);
    let (block, is_packed) = (call.int("block_size", 128), !matches!(call.value(0), Some(Value::Narrow(..))));
    let (bits, given) = (bits(call)?, call.x(1)?);
    let wide = |x: Tensor| if is_packed { unpacked(&x, bits) } else { x.cast(DType::F32) };
    let indices = from_start(&given.flatten(0, -1), data.dim(axis))?;
    let integers = wide(data.index_select(axis, &indices));
    let spread = |x: &Tensor, convert: &dyn Fn(Tensor) -> Tensor| match axis == blocked {
        true => convert(x.clone()).index_select(axis, &indices.floor_divide(block)),
        false => convert(x.index_select(axis, &indices))
            .index_select(blocked, &data.counting(integers.dim(blocked)).floor_divide(block)),
    };
    let middle = Dim::from(if is_packed { 1 << (bits - 1) } else { 0 });
    let centred = call.optional(3)?.map_or_else(|| &integers - middle, |zeros| &integers - spread(&zeros, &wide));
    Ok((centred * spread(&scales, &|x| x.widened())).cast(scales.dtype()).unflatten(axis, given.shape()))
}

operators! {
    |c| one {
        "DequantizeLinear" => quantized::dequantize(c)?,
        "DynamicQuantizeMatMul" => dynamic_product(c)?,
        "GatherBlockQuantized" => gather_blocks(c)?,
        "MatMulIntegerToFloat" => scaled_product((c.x(0)?, c.x(2)?, c.optional(4)?), (c.x(1)?, c.x(3)?, c.optional(5)?), c.optional(6)?)?,
        "MatMulNBits" => packed_product(c)?,
        "QGemm" => gemm(c)?,
        "QLinearAdd" => requantized(c, &(real(c, 0)? + real(c, 3)?), 6, c.x(0)?.dtype())?,
        "QLinearAveragePool" => pooled(c, super::windows::average_pool)?,
        "QLinearConcat" => concat(c)?,
        "QLinearGlobalAveragePool" => pooled(c, |c| c.x(0).map(|x| x.mean_keepdim(Vec::from_iter(2..x.rank()))))?,
        "QLinearLeakyRelu" => in_floats(c, |c| Ok(c.x(0)?.leaky_relu(c.float("alpha", 0.01))))?,
        "QLinearMul" => requantized(c, &(real(c, 0)? * real(c, 3)?), 6, c.x(0)?.dtype())?,
        "QLinearSigmoid" => in_floats(c, |c| Ok(c.x(0)?.sigmoid()))?,
        "QLinearSoftmax" => in_floats(c, |c| super::math::softmax(&Call { opset: c.int("opset", 13), operands: c.operands.clone(), ..*c }, |x, axis| x.softmax(axis)))?,
        "QLinearWhere" => requantized(c, &where_(&c.x(0)?, real(c, 1)?, real(c, 4)?), 7, c.x(1)?.dtype())?,
    }
    many {
        "DynamicQuantizeLSTM" => lstm(c)?,
        "QuantizeLinear" => [quantized::quantize(c)?],
    }
}
