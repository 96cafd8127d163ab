//! ONNX's transforms of signals, their windows, and the mel scale.

use super::call::{Call, operators, position};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::ops::where_;
use crate::shape::{Dim, guards};
use crate::tensor::Tensor;
use std::f64::consts::TAU;

const MAX_BANDS: f64 = (1 << 16) as f64;

/// A sum of the cosines of multiples of an angle, with these factors.
fn window(call: &Call, factors: &[f64]) -> Result<Tensor> {
    let (len, dtype) = (call.size(0, "size")?, call.dtype("output_datatype", DType::F32)?);
    let positions = call.x(0)?.counting(len).cast(if dtype == DType::F64 { dtype } else { DType::F32 });
    let angles = positions * TAU / (len - i32::from(call.int("periodic", 1) == 0));
    let term = |(multiple, factor): (usize, &f64)| (&angles * multiple).cos() * *factor;
    Ok(super::sampling::sum(factors.iter().enumerate().map(term).collect()).cast(dtype))
}

fn hamming(call: &Call) -> Result<Tensor> {
    window(
        call,
        &if call.opset < 29 {
            [25.0 / 46.0, -21.0 / 46.0]
        } else {
            [call.float("alpha", 0.54), -call.float("beta", 0.46)]
        },
    )
}

/// With a last axis of two, where the file may have one of real parts alone.
fn complex(x: &Tensor) -> Result<Tensor> {
    ensure!(
        x.rank() > 1 && (x.dim(-1) == 1 || x.dim(-1) == 2),
        Shape,
        "the last axis of {} must have 1 or 2 parts",
        x.shape()
    );
    Ok(x.pad(&[(0, 2 - x.dim(-1))], 0))
}

fn spectrum(x: &Tensor, axis: usize, is_one_sided: bool) -> Tensor {
    x.fft(axis).narrow(axis, 0, if is_one_sided { x.dim(axis) / 2 + 1 } else { x.dim(axis) })
}

fn dft(call: &Call) -> Result<Tensor> {
    let (x, is_one_sided) = (complex(&call.x(0)?)?, call.flag("onesided"));
    let given = if call.value(2).is_some() {
        guards::pin(&call.dim(2, "axis")?.size()?)
    } else {
        call.int("axis", if call.opset < 20 { 1 } else { -2 })
    };
    let (axis, is_real_result) = (position(given, x.rank())?, is_one_sided && call.flag("inverse"));
    let whole = if is_real_result { (x.dim(axis) - 1) * 2 } else { x.dim(axis) };
    let len = if call.value(1).is_some() { call.size(1, "dft_length")? } else { whole };
    if is_real_result {
        return Ok(x.irfft(axis, len).unsqueeze(-1));
    }
    let x = x.pad_axis(axis, [0.into(), (len - whole).max(0)], 0).narrow(axis, 0, len);
    Ok(if call.flag("inverse") { x.ifft(axis) } else { spectrum(&x, axis, is_one_sided) })
}

fn stft(call: &Call) -> Result<Tensor> {
    let (x, window) = (complex(&call.ranked(0, 3)?)?, call.optional(2)?);
    let len = if call.value(3).is_some() {
        call.size(3, "frame_length")?
    } else {
        window.as_ref().map_or(x.dim(1), |window| window.dim(0))
    };
    let frames =
        window.iter().fold(x.widened().unfold(1, len, call.size(1, "frame_step")?), |frames, window| frames * window);
    Ok(spectrum(&frames.t(), 2, call.int("onesided", 1) != 0).cast(x.dtype()))
}

/// The edges of the bands are whole bins, as in the specification's reference.
fn mel_weights(call: &Call) -> Result<Tensor> {
    let number = |at| call.number(at)?.ok_or_else(|| error!(Format, "it lacks its input {at}"));
    let (bands, len, rate) = (number(0)?, number(1)?, number(2)?);
    ensure!(
        (0.0..=MAX_BANDS).contains(&bands),
        Value,
        "the number of bands must be from 0 to {MAX_BANDS}, not {bands}"
    );
    let [low, high] = [number(3)?, number(4)?].map(|hertz| (hertz / 700.0).ln_1p());
    let edge = |at: usize| {
        ((len + 1.0) * 700.0 * (low + (high - low) * at as f64 / (bands + 2.0)).exp_m1() / rate).floor() as f32
    };
    let edges = Tensor::from(Vec::from_iter((0..bands as usize + 2).map(edge))).to(call.device);
    let [first, peak, last] = [0, 1, 2].map(|at| edges.narrow(0, at, bands as usize));
    let bins = edges.counting(Dim::from(len as i64) / 2 + 1).cast(DType::F32).unsqueeze(1);
    let slopes = where_(
        &bins.lt(&peak),
        (&bins - &first) / (&peak - &first).clamp_min(1),
        (&last - &bins) / (&last - &peak).clamp_min(1),
    );
    Ok(where_(&bins.eq(peak), 1, slopes.relu()).cast(call.dtype("output_datatype", DType::F32)?))
}

operators! {
    |c| one {
        "BlackmanWindow" => window(c, &[0.42, -0.5, 0.08])?,
        "DFT" => dft(c)?,
        "HammingWindow" => hamming(c)?,
        "HannWindow" => window(c, &[0.5, -0.5])?,
        "MelWeightMatrix" => mel_weights(c)?,
        "STFT" => stft(c)?,
    }
    many {}
}
