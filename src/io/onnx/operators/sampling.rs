//! ONNX's operators that read images between their pixels.

use super::call::{Call, operators};
use super::indexing::along;
use super::windows::{numbers, walks};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ops::resample::Filter;
use crate::ops::where_;
use crate::shape::Dim;
use crate::tensor::Tensor;

/// Further places are taken for this one, which every device's integers hold.
const FAR: f64 = (1 << 29) as f64;
/// Of an image that is sampled. The number of terms grows with their power.
const MAX_AXES: usize = 5;

/// Pixels along one axis, and their weights.
pub(super) type Tap = (Tensor, Tensor);

/// The pixels around places along an axis. They may lie outside it.
pub(super) fn around(places: &Tensor, cubic: Option<f64>) -> Vec<Tap> {
    let (filter, left) = (Filter { cubic, ..Filter::default() }, places.stop_gradient().floor());
    let (fractions, left) = (places - &left, left.clamp(-FAR, FAR).cast(DType::I64));
    match cubic {
        None => vec![(left.clone(), 1f32 - &fractions), (left + 1, fractions)],
        Some(_) => (-1..3).map(|offset: i32| (&left + offset, filter.weights(&(&fractions - offset).abs()))).collect(),
    }
}

/// With no weight for what lies outside.
pub(super) fn inside((pixels, weights): Tap, len: Dim) -> Tap {
    let is_inside = pixels.ge(0) & pixels.lt(len);
    (where_(&is_inside, pixels, 0), where_(&is_inside, weights, 0))
}

/// The weighted pixels of each combination of taps, with the channels last. The images are `[images, channels, ..]`, and
/// `chosen` says which one each place is in.
pub(super) fn terms(images: &Tensor, chosen: &Tensor, taps: &[Vec<Tap>]) -> Vec<Tensor> {
    let table = images.permute(Vec::from_iter([0].into_iter().chain(2..images.rank()).chain([1]))).flatten(0, -2);
    let first = vec![(chosen.clone(), images.zeros_shaped(()) + 1)];
    let combined = taps.iter().enumerate().fold(first, |earlier: Vec<Tap>, (axis, taps)| {
        let join =
            |(rows, weights): &Tap, (pixels, factors): &Tap| (rows * images.dim(axis + 2) + pixels, weights * factors);
        earlier.iter().flat_map(|earlier| taps.iter().map(move |tap| join(earlier, tap))).collect()
    });
    combined.iter().map(|(rows, weights)| weights.unsqueeze(-1).chain(table.index_select(0, rows))).collect()
}

pub(super) fn sum(terms: Vec<Tensor>) -> Tensor {
    terms.into_iter().reduce(|sum, term| sum + term).expect("every place has a tap")
}

fn grid_sample(call: &Call) -> Result<Tensor> {
    let (given, is_aligned) = (call.x(0)?, call.flag("align_corners"));
    let (rank, grid) = (given.rank(), call.ranked(1, given.rank())?.widened());
    let fits = (3..=MAX_AXES + 2).contains(&rank) && grid.dim(-1) == rank - 2 && grid.dim(0) == given.dim(0);
    ensure!(fits, Shape, "the grid {} does not fit the images {}", grid.shape(), given.shape());
    let mode = call.choice("mode", &["linear", "bilinear", "nearest", "cubic", "bicubic"])?;
    let padding = call.choice("padding_mode", &["zeros", "border", "reflection"])?;
    let x = if given.dtype().is_float() { given.widened() } else { given.cast(DType::F32) };
    let taps = (2..rank).map(|axis| {
        let (len, shares) = (x.dim(axis), grid.select(-1, rank - 1 - axis) + 1);
        let places = if is_aligned { shares / 2 * (len - 1) } else { (shares * len - 1) / 2 };
        let taps = match mode {
            "nearest" => vec![(places.round().clamp(-FAR, FAR).cast(DType::I64), places.uniform_like(1.0))],
            _ => around(&places, mode.ends_with("cubic").then_some(-0.75)),
        };
        let period = if is_aligned { (len * 2 - 2).max(1) } else { len * 2 };
        let padded = |(pixels, weights): Tap| match padding {
            "zeros" => inside((pixels, weights), len),
            "border" => (pixels.maximum(0).minimum(len - 1), weights),
            _ => ((&pixels % period).minimum(-(pixels % period) + (period - i32::from(!is_aligned))), weights),
        };
        Vec::from_iter(taps.into_iter().map(padded))
    });
    let values = sum(terms(&x, &along(&x.counting(x.dim(0)), 0, rank - 1), &Vec::from_iter(taps)));
    Ok(values.permute(Vec::from_iter([0, rank - 1].into_iter().chain(1..rank - 1))).cast(given.dtype()))
}

fn affine_grid(call: &Call) -> Result<Tensor> {
    let (given, sizes) = (call.ranked(0, 3)?, call.sizes(1, "size")?);
    let (theta, sides) = (given.widened(), sizes.get(2..).unwrap_or_default());
    let fits = theta.dim(1) == sides.len() && theta.dim(2) == sides.len() + 1;
    ensure!(fits, Shape, "the matrices {} do not fit images of the size {sizes:?}", theta.shape());
    let column = |at: usize| sides.iter().fold(theta.select(2, at), |x, _| x.unsqueeze(1));
    let grid = sides.iter().rev().enumerate().fold(column(sides.len()), |grid, (at, &len)| {
        let doubled = (theta.counting(len) * 2).cast(theta.dtype());
        let places = if call.flag("align_corners") { doubled / (len - 1).max(1) } else { (doubled + 1) / len } - 1;
        grid + along(&places, 0, at + 2) * column(at)
    });
    Ok(grid.cast(given.dtype()))
}

fn deformable_conv(call: &Call) -> Result<Tensor> {
    let (x, weight) = (call.x(0)?, call.x(1)?);
    let (walks, groups, parts) =
        (walks(call, &x, Some(&weight))?, numbers(call, "group", 1, 1)?[0], numbers(call, "offset_group", 1, 1)?[0]);
    ensure!(walks.len() <= MAX_AXES, Shape, "the images {} have too many axes", x.shape());
    let (batch, count) = (x.dim(0), walks.len());
    let steps = Vec::from_iter(walks.iter().enumerate().map(|(at, walk)| walk.steps(x.dim(at + 2))));
    let kernel = Vec::from_iter(walks.iter().map(|walk| Dim::from(walk.kernel)));
    // Every place is `[batch * parts, kernel.., steps..]`.
    let shape = [&[batch * parts], &kernel[..], &steps].concat();
    let offsets = call.x(2)?.reshape([&shape[..=count], &[count.into()], &steps].concat());
    let taps = walks.iter().enumerate().map(|(at, walk)| {
        let tap = along(&(x.counting(walk.kernel) * walk.dilation), at, 2 * count);
        let places = offsets.select(count + 1, at)
            + (tap + along(&(x.counting(steps[at]) * walk.stride - walk.pads[0]), at, count));
        Vec::from_iter(around(&places, None).into_iter().map(|tap| inside(tap, x.dim(at + 2))))
    });
    let images = x.unflatten(1, (parts, x.dim(1) / parts)).flatten(0, 1);
    let values = sum(terms(&images, &along(&x.counting(shape[0]), 0, shape.len()), &Vec::from_iter(taps)));
    let values = call.optional(4)?.iter().fold(values, |values, mask| values * mask.reshape(&shape).unsqueeze(-1));
    let columns = values.flatten(count + 1, -2).flatten(1, count).permute([0, 3, 1, 2]);
    let rows = weight.flatten(1, -1).unflatten(0, (groups, weight.dim(0) / groups));
    let sums =
        rows.matmul(&columns.reshape((batch, groups, rows.dim(2), columns.dim(3)))).flatten(1, 2).unflatten(2, steps);
    Ok(call.optional(3)?.iter().fold(sums, |sums, bias| bias.by_channel(&sums) + sums))
}

operators! {
    |c| one {
        "AffineGrid" => affine_grid(c)?,
        "DeformConv" => c.in_full_precision(deformable_conv)?,
        "GridSample" => grid_sample(c)?,
    }
    many {}
}
