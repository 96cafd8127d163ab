//! ONNX's convolutions and pools, over any number of axes.

use super::arrange::dims;
use super::call::{Call, operators};
use super::math::extreme;
use crate::error::{Result, ensure};
use crate::ir::{Op, Span};
use crate::ops::walk::{MAX_PLANES, Walk, by_planes, convolve, over_taps, sweep, taps};
use crate::shape::Dim;
use crate::tensor::{Tensor, apply};

/// Of a stride, a dilation, a kernel or a padding.
const MAX_SETTING: i64 = 1 << 20;

pub(super) fn numbers(call: &Call, name: &str, count: usize, least: i64) -> Result<Vec<usize>> {
    let given = call.list(name).filter(|numbers| !numbers.is_empty()).map_or_else(|| vec![least; count], <[_]>::to_vec);
    let fits = given.len() == count && given.iter().all(|number| (least..=MAX_SETTING).contains(number));
    ensure!(fits, Value, "its `{name}` must be {count} numbers from {least} to 2^20, not {given:?}");
    Ok(given.into_iter().map(|number| number as usize).collect())
}

fn auto_pad(call: &Call) -> Result<&'static str> {
    call.choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
}

fn halves(total: Dim, is_upper: bool) -> [Dim; 2] {
    if is_upper { [total / 2, total - total / 2] } else { [total - total / 2, total / 2] }
}

pub(super) fn walks(call: &Call, x: &Tensor, weight: Option<&Tensor>) -> Result<Vec<Walk>> {
    ensure!(
        x.rank() > 2 && weight.is_none_or(|tensor| tensor.rank() == x.rank()),
        Shape,
        "the input {} and any weight must have one rank, of 3 or more",
        x.shape()
    );
    let (count, mode) = (x.rank() - 2, auto_pad(call)?);
    let kernel = weight.map_or_else(
        || numbers(call, "kernel_shape", count, 1),
        |tensor| dims(tensor)[2..].iter().map(|dim| dim.try_get()).collect(),
    )?;
    ensure!(
        kernel.iter().all(|number| (1..=MAX_SETTING as usize).contains(number)),
        Shape,
        "the kernel {kernel:?} must have sizes from 1 to 2^20"
    );
    let planes = kernel.iter().rev().skip(2).fold(1usize, |planes, number| planes.saturating_mul(*number));
    ensure!(planes <= MAX_PLANES, Shape, "the kernel {kernel:?} has more than {MAX_PLANES} planes");
    let (strides, dilations, pads) = (
        numbers(call, "strides", count, 1)?,
        numbers(call, "dilations", count, 1)?,
        numbers(call, "pads", 2 * count, 0)?,
    );
    let walk = |at: usize| {
        let walk = Walk { kernel: kernel[at], stride: strides[at], dilation: dilations[at], pads: [0.into(); 2] };
        let len = x.dim(at + 2);
        let pads = match mode {
            "NOTSET" => [pads[at].into(), pads[at + count].into()],
            "VALID" => walk.pads,
            _ => halves(walk.same_padding(len), mode == "SAME_UPPER"),
        };
        Walk { pads, ..walk }
    };
    Ok((0..count).map(walk).collect())
}

/// The transposed convolution, with nothing cut off.
fn spread(x: &Tensor, weight: &Tensor, walks: &[Walk], groups: usize) -> Result<Tensor> {
    match *walks {
        [rows, columns] => {
            let shape = [x.dim(0), weight.dim(1) * groups, rows.spread(x.dim(2)), columns.spread(x.dim(3))];
            sweep([rows, columns].map(|walk| Walk { pads: [0.into(); 2], ..walk }), groups).spread(x, weight, &shape)
        }
        [only] => Ok(spread(&x.unsqueeze(2), &weight.unsqueeze(2), &[Walk::still(), only], groups)?.squeeze(2)),
        _ => over_taps(&walks[0], |tap| {
            let (walk, planes) =
                (walks[0], by_planes(x, |planes| spread(planes, &weight.select(2, tap), &walks[1..], groups))?);
            let span = Span {
                axis: 2,
                start: (tap * walk.dilation).into(),
                step: walk.stride as i64,
                len: walk.spread(x.dim(2)).size()?,
            };
            apply(Op::Unslice(span), &[&planes])
        }),
    }
}

fn with_bias(call: &Call, result: Tensor) -> Result<Tensor> {
    Ok(call.optional(2)?.iter().fold(result, |result, bias| bias.by_channel(&result) + result))
}

pub(super) fn conv(call: &Call) -> Result<Tensor> {
    let (x, weight, groups) = (call.x(0)?, call.x(1)?, numbers(call, "group", 1, 1)?[0]);
    match walks(call, &x, Some(&weight))?[..] {
        [rows, columns] => sweep([rows, columns], groups).convolve(&x, &weight, call.optional(2)?.as_ref()),
        [only] => {
            let [x, weight] = [x, weight].map(|x| x.unsqueeze(2));
            Ok(sweep([Walk::still(), only], groups).convolve(&x, &weight, call.optional(2)?.as_ref())?.squeeze(2))
        }
        ref walks => with_bias(call, convolve(&x, &weight, walks, groups)?),
    }
}

fn conv_transpose(call: &Call) -> Result<Tensor> {
    let (x, weight, mode) = (call.x(0)?, call.x(1)?, auto_pad(call)?);
    let walks = walks(call, &x, Some(&weight))?;
    let (extra, mut result) = (
        numbers(call, "output_padding", walks.len(), 0)?,
        spread(&x, &weight, &walks, numbers(call, "group", 1, 1)?[0])?,
    );
    let wanted = call.list("output_shape").and_then(|numbers| numbers.get(numbers.len().checked_sub(walks.len())?..));
    for (at, walk) in walks.iter().enumerate() {
        let (axis, whole) = (at + 2, result.dim(at + 2) + extra[at]);
        let len = wanted
            .map(|numbers| Dim::from(numbers[at]))
            .or_else(|| mode.starts_with("SAME").then(|| x.dim(axis) * walk.stride));
        let start = len.map_or(walk.pads[0], |len| halves(whole - len, mode == "SAME_UPPER")[0]);
        let len = len.unwrap_or(whole - start - walk.pads[1]);
        // A negative padding adds zeros.
        let zeros = [-start, start + len - result.dim(axis)].map(|count| count.max(0));
        result = result.pad_axis(axis, zeros, 0).narrow(axis, start.max(0), len);
    }
    with_bias(call, result)
}

/// With more padding at the end, where `ceil_mode` lets a last window start inside the image and reach beyond it.
fn rounded(call: &Call, x: &Tensor, walks: &[Walk]) -> Vec<Walk> {
    let walk = |(walk, len): (&Walk, Dim)| {
        let steps = walk.steps(len + (walk.stride - 1)).min((len + walk.pads[0] + (walk.stride - 1)) / walk.stride);
        Walk { pads: [walk.pads[0], (walk.spread(steps) - len - walk.pads[0]).max(0)], ..*walk }
    };
    if call.flag("ceil_mode") { walks.iter().zip(dims(x).split_off(2)).map(walk).collect() } else { walks.to_vec() }
}

fn pool(x: &Tensor, walks: &[Walk], is_max: bool) -> Result<Tensor> {
    let is_plain = || {
        x.dtype().is_float()
            && walks.iter().all(|walk| walk.dilation == 1 && walk.pads.iter().all(|&pad| pad < walk.kernel))
    };
    match *walks {
        [rows, columns] if is_plain() => sweep([rows, columns], 1).pool(x, [rows.kernel, columns.kernel], is_max),
        [only] if is_plain() => Ok(pool(&x.unsqueeze(2), &[Walk::still(), only], is_max)?.squeeze(2)),
        // One axis at a time, so that only a line of each window is ever laid out.
        _ => Ok((0..walks.len()).fold(x.clone(), |x, at| {
            let line = [&vec![Walk::still(); at], &walks[at..=at]].concat();
            if is_max { taps(&x, &line, extreme(&x, false)).max(-1) } else { taps(&x, &line, 0).sum(-1) }
        })),
    }
}

fn max_pool(call: &Call) -> Result<Vec<Tensor>> {
    let x = call.x(0)?;
    let walks = rounded(call, &x, &walks(call, &x, None)?);
    let maxima = pool(&x, &walks, true)?;
    if !call.wants(1) {
        return Ok(vec![maxima]);
    }
    let order = Vec::from_iter(
        (0..x.rank()).map(|axis| if axis < 2 || !call.flag("storage_order") { axis } else { x.rank() + 1 - axis }),
    );
    let places = taps(&x.counting(x.numel()).reshape(x.permute(&order).shape()).permute(&order), &walks, -1);
    let values = taps(&x, &walks, 0);
    let winners =
        ((values.eq(maxima.unsqueeze(-1)) | values.is_nan()) & places.ge(0)).cast(crate::DType::I32).argmax(-1);
    Ok(vec![maxima, places.gather(-1, &winners.unsqueeze(-1)).squeeze(-1)])
}

pub(super) fn average_pool(call: &Call) -> Result<Tensor> {
    let x = call.x(0)?;
    let plain = walks(call, &x, None)?;
    let mut walks = rounded(call, &x, &plain);
    x.in_full_precision(|x| {
        let (sums, mut counted) = (pool(x, &walks, false)?, [&[1.into(); 2], &dims(x)[2..]].concat());
        if call.flag("count_include_pad") {
            for ((walk, plain), len) in walks.iter_mut().zip(&plain).zip(&mut counted[2..]) {
                let after = plain.pads[1].min(walk.pads[1]);
                (*len, walk.pads) = (*len + walk.pads[0] + after, [0.into(), walk.pads[1] - after]);
            }
        }
        Ok(sums / pool(&(x.zeros_shaped(counted) + 1), &walks, false)?)
    })
}

fn lp_pool(call: &Call) -> Result<Tensor> {
    let (x, p) = (call.x(0)?, if call.has("p") { call.count("p")? as f64 } else { 2.0 });
    Ok(pool(&x.abs().pow(p), &rounded(call, &x, &walks(call, &x, None)?), false)?.pow(p.recip()))
}

/// Adds each tap to the pixel that it stands for. Those of the padding go to one more pixel, which is dropped.
fn columns_to_images(call: &Call) -> Result<Tensor> {
    let (x, sides, kernel) = (call.ranked(0, 3)?, call.sizes(1, "image_shape")?, call.needed_dims(2, "block_shape")?);
    let [image, kernel] = [&sides, &kernel].map(|sizes| x.zeros_shaped([&[1.into(); 2], &sizes[..]].concat()));
    let (walks, pixels) = (walks(call, &image.clone().into_checked()?, Some(&kernel))?, image.numel());
    let places = taps(&x.counting(pixels).reshape(image.shape()), &walks, pixels).flatten(0, -2).t();
    let columns = x.unflatten(1, (x.dim(1) / kernel.numel(), kernel.numel()));
    let sums = x.zeros_shaped([x.dim(0), columns.dim(1), pixels + 1]).index_add(2, &places, &columns);
    Ok(sums.narrow(2, 0, pixels).unflatten(2, sides))
}

/// The output, and the latest inputs for the next call.
fn causal_conv(call: &Call) -> Result<[Tensor; 2]> {
    let (x, weight) = (call.ranked(0, 3)?, call.ranked(1, 3)?);
    let walk = Walk {
        kernel: weight.dim(2).try_get()?.max(1),
        dilation: numbers(call, "dilation", 1, 1)?[0],
        ..Walk::still()
    };
    let (len, kept) = (x.dim(2), walk.reach() - 1);
    let past = call.optional(3)?.unwrap_or_else(|| x.zeros_shaped((x.dim(0), x.dim(1), kept)));
    ensure!(past.dim(2) == kept, Shape, "its state must have {kept} positions, not the shape {}", past.shape());
    let whole = crate::ops::concat(&[past, x.clone()], 2);
    let sums = match len == 0 {
        true => x.clone(),
        false => with_bias(call, convolve(&whole.widened(), &weight.widened(), &[walk], x.dim(1).try_get()?)?)?,
    };
    let result = if call.choice("activation", &["none", "silu", "swish"])? == "none" { sums } else { sums.silu() };
    Ok([result.cast(x.dtype()), whole.narrow(2, len, kept)])
}

operators! {
    |c| one {
        "AveragePool" => average_pool(c)?,
        "Col2Im" => columns_to_images(c)?,
        "Conv" => c.in_full_precision(conv)?,
        "ConvTranspose" => c.in_full_precision(conv_transpose)?,
        "LpPool" => c.in_full_precision(lp_pool)?,
    }
    many {
        "CausalConvWithState" => causal_conv(c)?,
        "MaxPool" => max_pool(c)?,
    }
}
