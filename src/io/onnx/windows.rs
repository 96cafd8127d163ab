//! ONNX's convolutions and pools, over any number of axes.

use super::arrange::{dims, padded};
use super::call::{Call, operators};
use super::math::extreme;
use crate::error::{Result, ensure};
use crate::ir::{Op, Span};
use crate::ops::{Operand, Sweep};
use crate::shape::Dim;
use crate::tensor::{Tensor, apply};

/// Of a stride, a dilation, a kernel or a padding.
const MAX_SETTING: i64 = 1 << 20;
/// Of the taps along all axes but the last two, each of which is a convolution.
const MAX_PLANES: usize = 1 << 12;

/// How a window moves along one axis.
#[derive(Clone, Copy)]
struct Walk {
    kernel: usize,
    stride: usize,
    dilation: usize,
    pads: [Dim; 2],
}

impl Walk {
    fn still() -> Self {
        Self { kernel: 1, stride: 1, dilation: 1, pads: [0.into(); 2] }
    }

    fn reach(&self) -> usize {
        (self.kernel - 1) * self.dilation + 1
    }

    fn steps(&self, len: Dim) -> Dim {
        (len + self.pads[0] + self.pads[1] - self.reach()) / self.stride + 1
    }

    /// The length that the transposed convolution covers.
    fn spread(&self, len: Dim) -> Dim {
        (len - 1) * self.stride + self.reach()
    }
}

fn numbers(call: &Call, name: &str, count: usize, least: i64) -> Result<Vec<usize>> {
    let given = call.list(name).filter(|own| !own.is_empty()).map_or_else(|| vec![least; count], <[_]>::to_vec);
    let fits = given.len() == count && given.iter().all(|own| (least..=MAX_SETTING).contains(own));
    ensure!(fits, Value, "its `{name}` must be {count} numbers from {least} to 2^20, not {given:?}");
    Ok(given.into_iter().map(|own| own as usize).collect())
}

fn auto_pad(call: &Call) -> Result<&'static str> {
    call.choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
}

fn halves(total: Dim, is_upper: bool) -> [Dim; 2] {
    if is_upper { [total / 2, total - total / 2] } else { [total - total / 2, total / 2] }
}

fn walks(call: &Call, x: &Tensor, weight: Option<&Tensor>) -> Result<Vec<Walk>> {
    ensure!(
        x.rank() > 2 && weight.is_none_or(|own| own.rank() == x.rank()),
        Shape,
        "the input {} and any weight must have one rank, of 3 or more",
        x.shape()
    );
    let (count, mode) = (x.rank() - 2, auto_pad(call)?);
    let kernel = weight.map_or_else(
        || numbers(call, "kernel_shape", count, 1),
        |own| dims(own)[2..].iter().map(|own| own.try_get()).collect(),
    )?;
    ensure!(
        kernel.iter().all(|own| (1..=MAX_SETTING as usize).contains(own)),
        Shape,
        "the kernel {kernel:?} must have sizes from 1 to 2^20"
    );
    let planes = kernel.iter().rev().skip(2).fold(1usize, |planes, own| planes.saturating_mul(*own));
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
            _ => halves((walk.spread((len + (walk.stride - 1)) / walk.stride) - len).max(0), mode == "SAME_UPPER"),
        };
        Walk { pads, ..walk }
    };
    Ok((0..count).map(walk).collect())
}

fn sweep(walks: [Walk; 2], groups: usize) -> Sweep {
    let [before, after] = [0, 1].map(|side| walks.map(|own| own.pads[side]));
    Sweep { stride: walks.map(|own| own.stride), dilation: walks.map(|own| own.dilation), groups, before, after }
}

/// Runs `work` on the planes along axis 2, as part of the batch.
fn by_planes(x: &Tensor, work: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let result = work(&x.transpose(1, 2).flatten(0, 1))?.into_checked()?;
    Ok(result.reshape([&[x.dim(0), x.dim(2)], &dims(&result)[1..]].concat()).transpose(1, 2))
}

fn over_taps(walk: &Walk, term: impl Fn(usize) -> Result<Tensor>) -> Result<Tensor> {
    (1..walk.kernel).try_fold(term(0)?, |sum, tap| Ok(sum + term(tap)?))
}

fn convolve(x: &Tensor, weight: &Tensor, walks: &[Walk], groups: usize) -> Result<Tensor> {
    match *walks {
        [rows, columns] => sweep([rows, columns], groups).convolve(x, weight, None),
        [only] => Ok(convolve(&x.unsqueeze(2), &weight.unsqueeze(2), &[Walk::still(), only], groups)?.squeeze(2)),
        _ => over_taps(&walks[0], |tap| {
            let (walk, start) = (walks[0], Dim::from(tap * walks[0].dilation));
            let steps = walk.steps(x.dim(2));
            ensure!(steps > 0, Shape, "the window spans {} planes, which is more than there are", walk.reach());
            let planes = padded(x, 2, walk.pads, 0).slice_step(
                2,
                start..start + (steps - 1) * walk.stride + 1,
                walk.stride as i64,
            );
            by_planes(&planes, |planes| convolve(planes, &weight.select(2, tap), &walks[1..], groups))
        }),
    }
}

/// The transposed convolution, with nothing cut off.
fn spread(x: &Tensor, weight: &Tensor, walks: &[Walk], groups: usize) -> Result<Tensor> {
    match *walks {
        [rows, columns] => {
            let shape = [x.dim(0), weight.dim(1) * groups, rows.spread(x.dim(2)), columns.spread(x.dim(3))];
            sweep([rows, columns].map(|own| Walk { pads: [0.into(); 2], ..own }), groups).spread(x, weight, &shape)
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

fn conv(call: &Call) -> Result<Tensor> {
    let (x, weight, groups) = (call.x(0)?, call.x(1)?, numbers(call, "group", 1, 1)?[0]);
    match walks(call, &x, Some(&weight))?[..] {
        [rows, columns] => sweep([rows, columns], groups).convolve(&x, &weight, call.optional(2)?.as_ref()),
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
    let wanted = call.list("output_shape").and_then(|own| own.get(own.len().checked_sub(walks.len())?..));
    for (at, walk) in walks.iter().enumerate() {
        let (axis, whole) = (at + 2, result.dim(at + 2) + extra[at]);
        let len = wanted
            .map(|own| Dim::from(own[at]))
            .or_else(|| mode.starts_with("SAME").then(|| x.dim(axis) * walk.stride));
        let start = len.map_or(walk.pads[0], |len| halves(whole - len, mode == "SAME_UPPER")[0]);
        let len = len.unwrap_or(whole - start - walk.pads[1]);
        // A negative padding adds zeros.
        let zeros = [-start, start + len - result.dim(axis)].map(|count| count.max(0));
        result = padded(&result, axis, zeros, 0).narrow(axis, start.max(0), len);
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

/// The elements of each window, along a new last axis.
fn taps(x: &Tensor, walks: &[Walk], outside: impl Operand) -> Tensor {
    walks.iter().enumerate().fold(x.unsqueeze(-1), |taps, (at, walk)| {
        let (axis, last) = (at + 2, x.rank() + 1);
        let sources =
            (x.counting(walk.steps(x.dim(axis))) * walk.stride).unsqueeze(1) + x.counting(walk.kernel) * walk.dilation;
        let order = Vec::from_iter((0..=last).filter(|&own| own != axis + 1).chain([axis + 1]));
        padded(&taps, axis, walk.pads, &outside).index_select(axis, &sources).permute(order).flatten(-2, -1)
    })
}

fn pool(x: &Tensor, walks: &[Walk], is_max: bool) -> Result<Tensor> {
    let is_plain = || {
        x.dtype().is_float()
            && walks.iter().all(|own| own.dilation == 1 && own.pads.iter().all(|&pad| pad < own.kernel))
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

fn average_pool(call: &Call) -> Result<Tensor> {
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

operators! {
    |c| one {
        "AveragePool" => average_pool(c)?,
        "Conv" => c.in_full_precision(conv)?,
        "ConvTranspose" => c.in_full_precision(conv_transpose)?,
    }
    many {
        "MaxPool" => max_pool(c)?,
    }
}
