//! ONNX's `Resize` and `Upsample`. Places are fractions of integers, so ties are exact and sizes stay symbolic.

use super::call::{Call, operators, position};
use super::indexing::along;
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::ops::resample::{Filter, split};
use crate::shape::Dim;
use crate::tensor::Tensor;

/// The denominator of places that come from a region's floats.
const STEPS: i64 = 1 << 16;

/// The simplest fraction that rounds to a scale, which is what its writer meant.
fn fraction(scale: f32) -> Result<[Dim; 2]> {
    ensure!(scale > 0.0 && scale.is_finite(), Value, "a scale must be finite and above 0, not {scale}");
    let over = |below: i64| [(f64::from(scale) * below as f64).round() as i64, below];
    let simplest = (1..=1 << 12).map(over).find(|[above, below]| (*above as f64 / *below as f64) as f32 == scale);
    Ok(simplest.unwrap_or(over(1 << 28)).map(Dim::from))
}

/// For each axis, its new size and its scale.
fn targets(call: &Call, old: &[Dim]) -> Result<Vec<(Dim, [Dim; 2])>> {
    let scales = call.floats(if call.opset < 11 { 1 } else { 2 }, "scales")?;
    let sizes = if scales.is_empty() { call.sizes(3, "scales or sizes")? } else { Vec::new() };
    ensure!(
        scales.len() + sizes.len() == old.len(),
        Shape,
        "it needs a scale or a size for each of {} axes",
        old.len()
    );
    if sizes.is_empty() {
        return old
            .iter()
            .zip(scales)
            .map(|(&old, scale)| fraction(scale).map(|scale| (old * scale[0] / scale[1], scale)))
            .collect();
    }
    let scales = sizes.iter().zip(old).map(|(&new, &old)| [new, old]);
    let policy = call.choice("keep_aspect_ratio_policy", &["stretch", "not_larger", "not_smaller"])?;
    let chosen =
        |a: [Dim; 2], b: [Dim; 2]| if (a[0] * b[1] <= b[0] * a[1]) == (policy == "not_larger") { a } else { b };
    Ok(match (policy != "stretch").then(|| scales.clone().reduce(chosen)).flatten() {
        Some([above, below]) => {
            old.iter().map(|&old| ((old * above * 2 + below) / (below * 2), [above, below])).collect()
        }
        None => scales.map(|scale| (scale[0], scale)).collect(),
    })
}

/// Where each new element lies among the old ones, as numerators and their denominator.
fn places(mode: &str, x: &Tensor, [old, new]: [Dim; 2], [above, below]: [Dim; 2]) -> (Tensor, Dim) {
    let (positions, centres) = (x.counting(new), (x.counting(new) * 2 + 1) * below);
    match mode {
        "asymmetric" => (positions * below, above),
        "align_corners" => (positions * (old - 1), (new - 1).max(1)),
        "tf_half_pixel_for_nn" => (centres, above * 2),
        "half_pixel_symmetric" => (centres + ((old - 1) * above - new * below), above * 2),
        "pytorch_half_pixel" => ((centres - above) * (new - 1).min(1), above * 2),
        _ => (centres - above, above * 2),
    }
}

fn nearest(call: &Call, above: Tensor, below: Dim, scale: [Dim; 2]) -> Result<Tensor> {
    let mode = match call.opset {
        ..11 if scale[0] < scale[1] => "ceil",
        ..11 => "floor",
        _ => call.choice("nearest_mode", &["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])?,
    };
    let added = match mode {
        "floor" => 0.into(),
        "ceil" => below - 1,
        "round_prefer_floor" => (below - 1) / 2,
        _ => below / 2,
    };
    Ok((above + added).floor_divide(below))
}

fn resize(call: &Call) -> Result<Tensor> {
    const CROP: &str = "tf_crop_and_resize";
    let (given, kind) = (call.x(0)?, call.choice("mode", &["nearest", "linear", "bilinear", "cubic"])?);
    let modes = [
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_half_pixel_for_nn",
        CROP,
    ];
    let mode = if call.opset < 11 { "asymmetric" } else { call.choice("coordinate_transformation_mode", &modes)? };
    let axes = call.list("axes").map_or_else(|| (0..given.rank() as i64).collect(), <[_]>::to_vec);
    let axes = axes.into_iter().map(|axis| position(axis, given.rank())).collect::<Result<Vec<_>>>()?;
    let targets = targets(call, &Vec::from_iter(axes.iter().map(|&axis| given.dim(axis))))?;
    let is_rounded = kind != "nearest" && !given.dtype().is_float();
    let mut x = if is_rounded {
        given.cast(DType::F32)
    } else if kind == "nearest" {
        given.clone()
    } else {
        given.widened()
    };
    // The last axis goes first, while the tensor is small: its elements are fetched one by one.
    for (at, (&axis, (new, scale))) in axes.iter().zip(targets).enumerate().rev() {
        let (old, mut is_outside) = (given.dim(axis), None);
        let (above, below) = if mode == CROP {
            let region = call.optional(1)?.ok_or_else(|| error!(Format, "it lacks its `roi`"))?.cast(DType::F32);
            let [start, end] = [at, at + axes.len()].map(|at| region.select(0, at));
            let shares = if new == 1 { x.counting(1) + 0.5 } else { x.counting(new) / (new - 1).max(1) };
            let above = (((end - &start) * shares + start) * (old - 1) * STEPS).round().cast(DType::I64);
            is_outside = Some(above.lt(0) | above.gt((old - 1) * STEPS));
            (above, STEPS.into())
        } else if scale[0] == scale[1] {
            continue;
        } else {
            places(mode, &x, [old, new], scale.map(|part| part.max(1)))
        };
        x = if kind == "nearest" {
            x.index_select(axis, &nearest(call, above, below, scale)?.maximum(0).minimum(old - 1))
        } else {
            let cubic = (kind == "cubic").then(|| call.float("cubic_coeff_a", -0.75));
            let antialias = call.flag("antialias").then(|| scale.map(|part| part.max(1)));
            Filter { cubic, antialias, excludes_outside: call.flag("exclude_outside") }.apply(
                &x,
                axis,
                split(&above, below, &x),
            )
        };
        x = is_outside
            .iter()
            .fold(x, |x, mask| x.masked_fill(&along(mask, axis, x.rank()), call.float("extrapolation_value", 0.0)));
    }
    Ok(if is_rounded { x.round() } else { x }.cast(given.dtype()))
}

operators! {
    |c| one {
        "Resize" | "Upsample" => resize(c)?,
    }
    many {}
}
