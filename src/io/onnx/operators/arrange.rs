//! ONNX's operators that make tensors or move their elements.

use super::call::{Call, Setting, Value, only_float, operators, position};
use super::known::Known;
use super::ratio;
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::io::stored::Stored;
use crate::ops::{self, where_};
use crate::shape::{Dim, IntoShape};
use crate::tensor::Tensor;
use bytes::Bytes;

pub(super) fn dims(x: &Tensor) -> Vec<Dim> {
    x.shape().into_iter().collect()
}

fn constant(call: &Call) -> Result<Value> {
    let (name, setting) = call.node.settings.iter().next().ok_or_else(|| error!(Format, "it has no value"))?;
    let listed = |dtype: DType, bytes: &[u8]| {
        let shape = Vec::from_iter(name.ends_with('s').then_some(bytes.len() / dtype.size()));
        Value::of(&Stored::new(name, dtype, &shape, Bytes::copy_from_slice(bytes))?, call.device)
    };
    match setting {
        Setting::Tensor(stored) => Value::of(stored, call.device),
        Setting::Integers(numbers) => listed(DType::I64, bytemuck::cast_slice(numbers)),
        Setting::Floats(floats) => listed(DType::F32, bytemuck::cast_slice(floats)),
        Setting::Narrow(stored, bits) => Ok(Value::Narrow(stored.tensor()?.to(call.device), *bits)),
        Setting::Texts(_) | Setting::Body(_) => Err(error!(Format, "its value is not of numbers")),
    }
}

fn constant_of_shape(call: &Call) -> Result<Tensor> {
    let value = match call.node.settings.get("value") {
        Some(Setting::Tensor(stored)) => only_float(stored)
            .map_or_else(|| Value::of(stored, call.device), |float| Ok(Value::Float(float, stored.ty.dtype)))?,
        _ => Value::Float(0.0, DType::F32),
    };
    Ok(value.tensor(call.device)?.reshape([0; 0]).broadcast_to(call.sizes(0, "shape")?))
}

fn range(call: &Call) -> Result<Tensor> {
    let (start, step) = (call.x(0)?, call.x(2)?);
    let whole = |at| match call.value(at)? {
        Value::Float(float, _) => ratio::whole(*float).map(Dim::from),
        Value::Ratio(ratio) => ratio.integers().filter(|items| items.len() == 1).map(|items| items[0]),
        _ => None,
    };
    let len = if let [Some(start), Some(limit), Some(delta)] = [0, 1, 2].map(whole) {
        -((start - limit) / delta)
    } else if start.dtype().is_float() {
        let number = |at| call.number(at).map(|number| number.unwrap_or(f64::NAN));
        let len = ((number(1)? - number(0)?) / number(2)?).ceil();
        ensure!(len.is_finite(), Value, "the range has no end");
        Dim::from(len as i64)
    } else if (0..3).any(|at| matches!(call.value(at), Some(Value::Tensor(_)))) {
        let [start, limit, step] = [start.clone(), call.x(1)?, step.clone()].map(|x| x.cast(DType::I64));
        (-(start - limit).floor_divide(step)).maximum(0).to_dim()
    } else {
        -((call.dim(0, "start")? - call.dim(1, "limit")?) / call.dim(2, "delta")?)
    };
    let first = call.widened(&start);
    Ok((start.counting(len.max(0)).cast(first.dtype()) * call.widened(&step) + first).cast(start.dtype()))
}

fn shape(call: &Call) -> Result<Value> {
    let sizes = dims(&call.x(0)?);
    let rank = sizes.len() as i64;
    let bound = |number: i64| if number < 0 { number + rank } else { number }.clamp(0, rank) as usize;
    Ok(Value::Known(Known::vector(
        sizes.get(bound(call.int("start", 0))..bound(call.int("end", rank))).unwrap_or(&[]).to_vec(),
    )))
}

fn flatten(call: &Call) -> Result<Tensor> {
    let (x, axis) = (call.x(0)?, call.int("axis", 1));
    let (sizes, axis) = (dims(&x), if axis == x.rank() as i64 { x.rank() } else { position(axis, x.rank())? });
    Ok(x.reshape(
        [&sizes[..axis], &sizes[axis..]].map(|part| part.iter().fold(Dim::from(1), |product, &dim| product * dim)),
    ))
}

fn expand(call: &Call) -> Result<Tensor> {
    let x = call.x(0)?;
    ops::expand(&x, &ops::broadcast(&x.ty()?.shape, &call.sizes(1, "shape")?.into_shape().sizes()?)?)
}

fn slice(call: &Call) -> Result<Tensor> {
    let x = call.x(0)?;
    call.ranges(x.rank())?.into_iter().try_fold(x, |x, (axis, start, end, step)| {
        // Unlike Python's, a start before the axis becomes its first element.
        let start = if step < 0 && start < -x.dim(axis) { 0.into() } else { start };
        x.python_slice(axis, Some(start), Some(end), step)
    })
}

fn split(call: &Call) -> Result<Vec<Tensor>> {
    let (x, count) = (call.x(0)?, call.node.outputs.len().max(1));
    let axis = call.axis(0, x.rank())?;
    let (len, each) = (x.dim(axis), (x.dim(axis) + (count - 1)) / count);
    let even =
        || (0..count).map(|at| if each * count == len { each } else { (len - each * at).min(each).max(0) }).collect();
    Ok(x.split(axis, call.dims(1, "split")?.filter(|sizes| !sizes.is_empty()).unwrap_or_else(even)))
}

fn pad(call: &Call) -> Result<Tensor> {
    let (mut x, amounts) = (call.x(0)?, call.needed_dims(1, "pads")?);
    let axes = call.integers(3, "axes")?.unwrap_or_else(|| (0..x.rank() as i64).collect());
    ensure!(
        amounts.len() == 2 * axes.len(),
        Shape,
        "{} axes need {} pads, not {}",
        axes.len(),
        2 * axes.len(),
        amounts.len()
    );
    let mode = call.choice("mode", &["constant", "reflect", "edge", "wrap"])?;
    let value = call.optional(2)?.unwrap_or_else(|| x.zeros_shaped(()).full_like(call.float("value", 0.0))).reshape(());
    for (at, &axis) in axes.iter().enumerate() {
        let (axis, both) = (position(axis, x.rank())?, [amounts[at], amounts[at + axes.len()]]);
        let ([before, after], [front, back]) = (both.map(|dim| dim.max(0)), both.map(|dim| (-dim).max(0)));
        let len = x.dim(axis) - front - back;
        if len <= 0 {
            let total = before + len + after;
            ensure!(total >= 0, Shape, "the pads {both:?} take more than the {} elements of axis {axis}", x.dim(axis));
            ensure!(mode == "constant" || total == 0, Shape, "axis {axis} has no elements left for the mode `{mode}`");
            x = x.narrow(axis, 0, 0).pad_axis(axis, [total, 0.into()], &value);
            continue;
        }
        x = x.narrow(axis, front, len);
        let sources = || x.counting(before + len + after) - before;
        x = match mode {
            _ if (before + after).size()?.constant() == Some(0) => x,
            "constant" => x.pad_axis(axis, [before, after], &value),
            "edge" => x.index_select(axis, &sources().clamp(0, len - 1)),
            "wrap" => x.index_select(axis, &sources().remainder(len)),
            _ => x.index_select(axis, &(-(sources().remainder((len * 2 - 2).max(1)) - (len - 1)).abs() + (len - 1))),
        };
    }
    Ok(x)
}

fn one_hot(call: &Call) -> Result<Tensor> {
    let (indices, values) = (call.x(0)?.cast(DType::I64), call.x(2)?);
    let depth =
        if let Some(Value::Float(depth, _)) = call.value(1) { Dim::from(*depth as i64) } else { call.dim(1, "depth")? };
    let axis = call.axis(-1, indices.rank() + 1)?;
    let classes = indices.counting(depth).with_trailing_axes(indices.rank().saturating_sub(axis));
    let is_hot = where_(&indices.lt(0), &indices + depth, &indices).unsqueeze(axis).eq(classes);
    Ok(where_(&is_hot, values.select(0, 1), values.select(0, 0)))
}

fn triangle(call: &Call) -> Result<Tensor> {
    let diagonal = if call.value(1).is_some() { call.dim(1, "k")? } else { 0.into() };
    Ok(if call.int("upper", 1) != 0 { call.x(0)?.triu(diagonal) } else { call.x(0)?.tril(diagonal) })
}

fn reshape(call: &Call) -> Result<Tensor> {
    let x = call.x(0)?;
    Ok(x.reshape(call.new_shape(&dims(&x))?))
}

fn crop_or_pad(call: &Call) -> Result<Tensor> {
    let (x, sizes) = (call.x(0)?, call.sizes(1, "shape")?);
    let axes = call.list("axes").map_or_else(|| (0..x.rank() as i64).collect(), <[_]>::to_vec);
    ensure!(axes.len() == sizes.len(), Shape, "it has {} sizes for {} axes", sizes.len(), axes.len());
    axes.into_iter().zip(sizes).try_fold(x, |x, (axis, new)| {
        let axis = position(axis, x.rank())?;
        let (missing, spare) = ((new - x.dim(axis)).max(0), (x.dim(axis) - new).max(0));
        x.pad_axis(axis, [missing / 2, missing - missing / 2], 0).narrow(axis, spare / 2, new).into_checked()
    })
}

/// In the mode `DCR` the place in the block is the outer part of the channel, and in `CRD` the inner one.
fn blocks(call: &Call, is_to_space: bool) -> Result<Tensor> {
    let (x, side) = (call.ranked(0, 4)?, call.count("blocksize")?);
    let (area, is_outer) = (Dim::from(side) * side, call.choice("mode", &["DCR", "CRD"])? == "DCR");
    let swapped = |x: &Tensor, sizes: [Dim; 2]| {
        if is_outer { x.unflatten(1, sizes).transpose(1, 2).flatten(1, 2) } else { x.clone() }
    };
    Ok(match is_to_space {
        true => ops::pixel_shuffle(&swapped(&x, [area, x.dim(1) / area]), side),
        false => swapped(&ops::pixel_unshuffle(&x, side), [x.dim(1), area]),
    })
}

fn eye(call: &Call) -> Result<Tensor> {
    let x = call.ranked(0, 2)?;
    let diagonals = x.counting(x.dim(1)) - x.counting(x.dim(0)).unsqueeze(1);
    Ok(diagonals.eq(call.int("k", 0)).cast(call.dtype("dtype", x.dtype())?))
}

operators! {
    |c| one {
        "CenterCropPad" => crop_or_pad(c)?,
        "Concat" => ops::concat(&c.all()?, c.int("axis", 0)),
        "ConstantOfShape" => constant_of_shape(c)?,
        "DepthToSpace" => blocks(c, true)?,
        "Expand" => expand(c)?,
        "EyeLike" => eye(c)?,
        "Flatten" => flatten(c)?,
        "OneHot" => one_hot(c)?,
        "Pad" => pad(c)?,
        "Range" => range(c)?,
        "Reshape" => reshape(c)?,
        "Slice" => slice(c)?,
        "SpaceToDepth" => blocks(c, false)?,
        "Squeeze" => reshape(c)?,
        "Tile" => c.x(0)?.tile(c.sizes(1, "repeats")?),
        "Transpose" => c.x(0).map(|x| x.permute(c.list("perm").map_or_else(|| (0..x.rank() as i64).rev().collect(), <[_]>::to_vec)))?,
        "Trilu" => triangle(c)?,
        "Unsqueeze" => reshape(c)?,
    }
    many {
        "Constant" => [constant(c)?],
        "Identity" => c.value(0).cloned(),
        "Shape" => [shape(c)?],
        "Size" => [Value::Known(Known { dtype: DType::I64, shape: Vec::new(), items: vec![c.x(0)?.numel()] })],
        "Split" => split(c)?,
    }
}
