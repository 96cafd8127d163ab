//! The operators behind MindSpore's layers: convolutions, pools, norms, padding, recurrence and losses.

use super::call::{ATTRIBUTE, Call};
use super::run::Value;
use crate::error::{Result, ensure, error};
use crate::nn::lstm::LstmSteps;
use crate::ops::{self, Conv2dOptions, Conv3dOptions, Interpolation, PadMode, Padding};
use crate::shape::Dim;
use crate::tensor::Tensor;

pub(super) fn convolve(c: &Call) -> Result<Tensor> {
    let options = Conv2dOptions::new()
        .stride(c.pair(ATTRIBUTE, "stride")?)
        .dilation(c.pair(ATTRIBUTE, "dilation")?)
        .padding(c.padding(ATTRIBUTE)?);
    let groups = c.count(ATTRIBUTE, "group")?;
    let weight = if c.has_channels_last(ATTRIBUTE)? { c.x(1)?.permute([0, 3, 1, 2]) } else { c.x(1)? };
    c.by_channels(ATTRIBUTE, |x| Ok(ops::conv2d(x, &weight, None, &options.groups(groups))))
}

pub(super) fn batch_norm(c: &Call) -> Result<Value> {
    ensure!(!c.flag(5, "is_training")?, Format, "it was exported while training; export it after `set_train(False)`");
    let y =
        c.by_channels(8, |x| Ok(ops::batch_norm(x, &c.x(3)?, &c.x(4)?, &c.x(1)?, &c.x(2)?, c.float(6, "epsilon")?)))?;
    Value::tuple([Value::Tensor(y)])
}

pub(super) fn layer_norm(c: &Call) -> Result<Value> {
    let (x, first) = (c.x(0)?, c.integer(3, "begin_norm_axis")?);
    let normal = x.flatten(first, -1).normalized(c.float(5, "epsilon")?)?.reshape(x.shape());
    Value::tuple([Value::Tensor((normal * c.x(1)? + c.x(2)?).cast(x.dtype()))])
}

/// The third operand is the shape of the result.
pub(super) fn convolve_transposed(c: &Call) -> Result<Tensor> {
    ensure!(!c.has_channels_last(ATTRIBUTE)?, Format, "it has its channels last, which is not supported");
    let (stride, padding) = (c.pair(ATTRIBUTE, "stride")?, c.padding(ATTRIBUTE)?);
    let options = Conv2dOptions::new().stride(stride).dilation(c.pair(ATTRIBUTE, "dilation")?).padding(Padding::Valid);
    let whole = ops::conv_transpose2d(&c.x(0)?, &c.x(1)?, None, &options.groups(c.count(ATTRIBUTE, "group")?), 0);
    let [_, _, height, width] = c.dims(2, "input_size")?[..] else {
        return Err(error!(Format, "its result is not images"));
    };
    Ok([height, width].into_iter().enumerate().fold(whole, |x, (side, len)| {
        let before = match padding {
            Padding::Pad(pixels) => pixels[2 * side].into(),
            Padding::Same => (x.dim(side + 2) - len).max(0) / 2,
            Padding::Valid => Dim::from(0),
        };
        x.pad_axis(side + 2, [0.into(), stride[side].into()], 0).narrow(side + 2, before, len)
    }))
}

/// What a window over volumes needs before and after each axis.
fn margins(c: &Call, x: &Tensor, reach: [usize; 3], stride: [usize; 3]) -> Result<[[Dim; 2]; 3]> {
    let given = match c.choice(ATTRIBUTE, "pad_mode", &["pad", "calculated", "same", "valid"])? {
        0 | 1 if c.attributes.contains_key("pads") => Some(c.last::<3>("pads")?.map(|both| [both; 2])),
        0 | 1 => Some(
            c.last::<6>("pad_list").map(|sides| std::array::from_fn(|axis| [sides[2 * axis], sides[2 * axis + 1]]))?,
        ),
        2 => None,
        _ => Some([[0; 2]; 3]),
    };
    Ok(std::array::from_fn(|axis| {
        let len = x.dim(axis + 2);
        let total = || ((len - 1) / stride[axis] * stride[axis] + reach[axis] - len).max(0);
        given.map_or_else(|| [total() / 2, total() - total() / 2], |given| given[axis].map(Dim::from))
    }))
}

fn reach(kernel: [usize; 3], dilation: [usize; 3]) -> [usize; 3] {
    std::array::from_fn(|axis| kernel[axis].saturating_sub(1).saturating_mul(dilation[axis]).saturating_add(1))
}

pub(super) fn convolve_volumes(c: &Call) -> Result<Tensor> {
    let (x, stride, dilation) = (c.x(0)?, c.last::<3>("strides")?, c.last::<3>("dilations")?);
    let margins =
        margins(c, &x, reach(c.last("kernel_size")?, dilation), stride)?.map(|[before, after]| (before, after));
    let options =
        Conv3dOptions::new().stride(stride).dilation(dilation).padding(0).groups(c.count(ATTRIBUTE, "group")?);
    Ok(ops::conv3d(&x.pad(&margins, 0), &c.x(1)?, None, &options))
}

/// MindSpore's pools of images become these when they have padding. It goes one axis at a time.
pub(super) fn pool_volumes(c: &Call, is_max: bool) -> Result<Tensor> {
    let has = |name: &str| c.attributes.contains_key(name);
    let (x, kernel, stride) =
        (c.x(0)?, c.last::<3>(if has("ksize") { "ksize" } else { "kernel_size" })?, c.last::<3>("strides")?);
    let dilation = if has("dilation") { c.last("dilation")? } else { [1; 3] };
    let (reach, rounds_up) = (reach(kernel, dilation), c.flag(ATTRIBUTE, "ceil_mode")?);
    let margins = margins(c, &x, reach, stride)?;
    let extra = [0, 1, 2].map(|side| {
        let (step, [before, after]) = (stride[side], margins[side]);
        let (inside, len) = (x.dim(side + 2) + before, x.dim(side + 2) + before + after);
        // A window that rounding up adds must start before the padding at the end.
        let last_start = ((len - reach[side] + step - 1) / step).min((inside - 1) / step) * step;
        (Dim::from(0), if rounds_up { (last_start + reach[side] - len).max(0) } else { 0.into() })
    });
    let pool = |x: &Tensor, outside: f64, beyond: f64| {
        (0..3).fold(x.pad(&margins.map(<(Dim, Dim)>::from), outside).pad(&extra, beyond), |x, side| {
            let taps = x.unfold(side + 2, reach[side], stride[side]).slice_step(-1, .., dilation[side] as i64);
            if is_max { taps.max(-1) } else { taps.sum(-1) }
        })
    };
    if is_max {
        return Ok(pool(&x, f64::NEG_INFINITY, f64::NEG_INFINITY));
    }
    Ok(match c.integer(ATTRIBUTE, "divisor_override")? {
        0 => pool(&x, 0.0, 0.0) / pool(&x.ones_like(), f64::from(c.flag(ATTRIBUTE, "count_include_pad")?), 0.0),
        divisor => pool(&x, 0.0, 0.0) / divisor,
    })
}

/// A size of -1 is that of the input.
pub(super) fn adapt(c: &Call, pool: fn(&Tensor, Vec<Dim>) -> Tensor) -> Result<Tensor> {
    let (x, sizes) = (c.x(0)?, c.dims(1, "output_size")?);
    let axes = -(sizes.len() as i64)..0;
    Ok(pool(&x, sizes.into_iter().zip(axes).map(|(size, axis)| if size < 0 { x.dim(axis) } else { size }).collect()))
}

pub(super) fn resize(c: &Call, is_linear: bool) -> Result<Tensor> {
    let mode = match (is_linear, c.flag(2, "align_corners")?, c.flag(3, "half_pixel_centers")?) {
        (false, false, false) => Interpolation::Nearest,
        (true, align_corners, half) if align_corners != half => Interpolation::Linear { align_corners },
        (_, corners, half) => {
            return Err(error!(Format, "align_corners={corners} with half_pixel_centers={half} is not supported"));
        }
    };
    Ok(ops::interpolate(&c.x(0)?, c.dims(1, "size")?, mode))
}

/// Its amounts start with the last axis, or else the first.
pub(super) fn pad(c: &Call, starts_last: bool) -> Result<Tensor> {
    let (x, sides) = (c.x(0)?, c.dims(1, "paddings")?);
    ensure!(
        !starts_last || c.flag(ATTRIBUTE, "paddings_contiguous")?,
        Format,
        "its paddings are not in pairs, which is not supported"
    );
    let mut amounts = Vec::from_iter(sides.chunks_exact(2).map(|pair| (pair[0], pair[1])));
    if starts_last {
        amounts.reverse();
    }
    Ok(match c.choice(ATTRIBUTE, "mode", &["constant", "reflect", "symmetric", "edge", "circular"])?.checked_sub(1) {
        None => x.pad(&amounts, c.optional(2)?.unwrap_or_else(|| x.zeros_shaped([0usize; 0]))),
        Some(mode) => {
            x.pad_with(&amounts, [PadMode::Reflect, PadMode::Symmetric, PadMode::Replicate, PadMode::Circular][mode])
        }
    })
}

/// One vector holds the weights of the input, those of the state, and up to two biases.
pub(super) fn lstm(c: &Call) -> Result<Value> {
    let is_plain = c.integer(ATTRIBUTE, "num_layers")? == 1
        && !c.flag(ATTRIBUTE, "bidirectional")?
        && !c.flag(ATTRIBUTE, "proj_size")?;
    ensure!(
        is_plain,
        Format,
        "it has several layers, two directions or a projection; `nn.LSTM` writes one for each layer and direction"
    );
    let (x, state, all) = (c.x(0)?, [c.x(1)?, c.x(2)?], c.x(3)?.flatten(0, -1));
    let (inputs, hidden, gates) = (x.dim(-1), state[0].dim(-1), state[0].dim(-1) * 4);
    let parts = all.split(0, [gates * inputs, gates * hidden, all.dim(0) - gates * (inputs + hidden)]);
    let [of_input, of_state, biases] = &parts[..] else {
        return Err(error!(Format, "its weights are not of its sizes"));
    };
    let sums = x.matmul(&of_input.reshape([gates, inputs]).t()) + biases.reshape([biases.dim(0) / gates, gates]).sum(0);
    let (last, outputs) = LstmSteps { output_gate_second: false }.run(
        &sums.unsqueeze(1),
        &of_state.reshape((1, gates, hidden)),
        &state,
    )?;
    Value::tuple([outputs.squeeze(1)].into_iter().chain(last).map(Value::Tensor))
}

pub(super) fn reduce_loss(c: &Call, at: usize, losses: Tensor) -> Result<Tensor> {
    Ok(match c.choice(at, "reduction", &["sum", "mean", "none"])? {
        0 => losses.sum_all(),
        1 => losses.mean_all(),
        _ => losses,
    })
}

pub(super) fn binary_cross_entropy(c: &Call) -> Result<Tensor> {
    let (logits, targets) = (c.x(0)?, c.x(1)?);
    let weighted = |losses: Tensor, at| {
        Ok::<_, crate::Error>(c.optional(at)?.into_iter().fold(losses, |losses, weight| losses * weight))
    };
    let losses = weighted(&targets * (-&logits).softplus(), 3)? + (1 - targets) * logits.softplus();
    reduce_loss(c, 4, weighted(losses, 2)?)
}

pub(super) fn smooth_l1(c: &Call) -> Result<Tensor> {
    let (distance, beta) = ((c.x(0)? - c.x(1)?).abs(), c.float(2, "beta")?);
    reduce_loss(c, 3, ops::where_(&distance.lt(beta), distance.square() * (0.5 / beta), &distance - 0.5 * beta))
}

pub(super) fn sparse_cross_entropy(c: &Call) -> Result<Tensor> {
    ensure!(!c.flag(ATTRIBUTE, "is_grad")?, Format, "it gives a gradient, which is not supported");
    Ok(ops::cross_entropy(&c.x(0)?, &c.x(1)?))
}
