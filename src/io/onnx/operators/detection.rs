//! ONNX's operators for boxes: pooling over regions, and suppressing overlaps.

use super::call::{Call, operators};
use super::indexing::along;
use super::sampling::{around, inside, sum, terms};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::ops::{self, Kernels, Operation, TensorType, where_};
use crate::shape::Dim;
use crate::tensor::Tensor;

/// The largest of some counts, and at least 1.
fn largest(counts: &Tensor) -> Dim {
    counts.flatten(0, -1).cast(DType::I64).pad(&[(0, 1)], 1).max_all().to_dim()
}

/// Places have the axes `[regions, rows, samples, columns, samples]`, or those that they vary along.
fn align_regions(call: &Call) -> Result<Tensor> {
    let (x, regions) = (call.ranked(0, 4)?, call.ranked(1, 2)? * call.float("spatial_scale", 1.0));
    let is_centred = call.opset >= 16
        && call.choice("coordinate_transformation_mode", &["half_pixel", "output_half_pixel"])? == "half_pixel";
    let (mut taps, mut counts, mut is_real) = (Vec::new(), Vec::new(), Vec::new());
    for (at, name) in ["output_height", "output_width"].into_iter().enumerate() {
        let (bins, len) = (call.int(name, 1), x.dim(at + 2));
        let [start, end] = [1, 3].map(|column| along(&regions.select(1, column - at), 0, 5));
        let size = if is_centred { end - &start } else { (end - &start).clamp_min(1) } / bins;
        let (count, most) = match call.int("sampling_ratio", 0) {
            ..=0 => (size.stop_gradient().ceil(), largest(&size.ceil())),
            ratio => (size.uniform_like(ratio as f64), ratio.into()),
        };
        let samples = along(&x.counting(most), 2 * at + 2, 5);
        let shares = along(&x.counting(bins), 2 * at + 1, 5) + (&samples + 0.5) / count.clamp_min(1);
        let places = shares * size + start - if is_centred { 0.5 } else { 0.0 };
        let is_near = samples.lt(&count) & places.ge(-1) & places.le(len);
        let weighed = |(pixels, weights)| inside((pixels, where_(&is_near, weights, 0)), len);
        taps.push(Vec::from_iter(around(&places.clamp(0, len - 1), None).into_iter().map(weighed)));
        is_real.push(samples.lt(count.clamp_min(1)));
        counts.push(count.clamp_min(1));
    }
    let terms = terms(&x, &along(&ops::positions(&call.ranked(2, 1)?)?, 0, 5), &taps);
    let pooled = match call.choice("mode", &["avg", "max"])? {
        "avg" => (sum(terms) / (&counts[0] * &counts[1]).unsqueeze(-1)).sum([2, 4]),
        _ => where_(&(&is_real[0] & &is_real[1]).unsqueeze(-1), ops::stack(&terms, 0).max(0), f64::NEG_INFINITY)
            .max([2, 4]),
    };
    Ok(pooled.permute([0, 3, 1, 2]))
}

/// A bin repeats its last pixel up to the size of the largest.
fn pool_regions(call: &Call) -> Result<Tensor> {
    let (x, regions) = (call.ranked(0, 4)?, call.ranked(1, 2)?.stop_gradient());
    let Some(&[rows, columns]) = call.list("pooled_shape") else {
        return Err(error!(Format, "its `pooled_shape` must be two numbers"));
    };
    let scaled = &regions * call.float("spatial_scale", 1.0);
    let corners = (scaled.abs() + 0.5).floor() * scaled.sign();
    let (mut indices, mut is_empty) = (vec![(0, along(&regions.select(1, 0).cast(DType::I64), 0, 5))], Vec::new());
    for (at, bins) in [rows, columns].into_iter().enumerate() {
        let [start, end] = [2, 4].map(|column| along(&corners.select(1, column - at), 0, 5));
        let (size, numbers) = ((end - &start + 1).clamp_min(1) / bins, along(&x.counting(bins), 2 * at + 1, 5));
        let [first, after] = [(&numbers * &size).floor(), ((numbers + 1) * size).ceil()]
            .map(|edge| (edge + &start).clamp(0, x.dim(at + 2)).cast(DType::I64));
        let pixels = &first + along(&x.counting(largest(&(&after - &first))), 2 * at + 2, 5);
        indices.push((at + 2, pixels.minimum(&after - 1).maximum(0)));
        is_empty.push(after.le(first));
    }
    let values = x.indexed(&indices)?.masked_fill(&(&is_empty[0] | &is_empty[1]).unsqueeze(-1), 0);
    Ok(values.max([2, 4]).permute([0, 3, 1, 2]))
}

/// From boxes `[batch, boxes, 4]`, scores `[batch, classes, boxes]` and the three limits, to the boxes that each class keeps, best
/// first and then -1.
#[derive(PartialEq)]
struct Suppression {
    has_centres: bool,
}

/// The area that two boxes share, over that which they cover. Each is its low and high end on both axes.
fn overlap(a: &[[f32; 2]; 2], b: &[[f32; 2]; 2]) -> f32 {
    let area = |sides: &[[f32; 2]; 2]| sides.iter().map(|[low, high]| (high - low).max(0.0)).product::<f32>();
    let shared = area(&[0, 1].map(|axis| [a[axis][0].max(b[axis][0]), a[axis][1].min(b[axis][1])]));
    if shared > 0.0 { shared / (area(a) + area(b) - shared) } else { 0.0 }
}

impl Operation for Suppression {
    fn name(&self) -> &'static str {
        "non_max_suppression"
    }

    fn infer(&self, operands: &[TensorType]) -> Result<Vec<TensorType>> {
        let (boxes, scores) = (&operands[0].shape, &operands[1].shape);
        ensure!(*boxes == (scores[0], scores[2], 4), Shape, "the boxes {boxes} do not fit the scores {scores}");
        Ok(vec![TensorType::new(DType::I64, scores)])
    }

    fn kernels(&self) -> Kernels {
        let has_centres = self.has_centres;
        let sides = move |numbers: &[f32; 4]| {
            [0, 1].map(|axis| match (numbers[axis], numbers[axis + 2]) {
                (centre, size) if has_centres => [centre - size / 2.0, centre + size / 2.0],
                (a, b) => [a.min(b), a.max(b)],
            })
        };
        Kernels::new().host(&[DType::F32, DType::I64], move |operands, results| {
            let [most, max_overlap, least_score] =
                [2, 3, 4].map(|at| operands[at].elements::<f32>().map(|limit| limit[0]));
            let (most, max_overlap, least_score) = (most? as usize, max_overlap?, least_score?);
            let (classes, len) = (operands[1].shape()[1], operands[1].shape()[2].max(1));
            let boxes = Vec::from_iter(operands[0].elements::<f32>()?.as_chunks().0.iter().map(sides));
            let rows =
                operands[1].elements::<f32>()?.chunks(len).zip(results[0].elements_mut::<i64>()?.chunks_mut(len));
            for (row, (scores, chosen)) in rows.enumerate() {
                let (boxes, mut kept) = (&boxes[row / classes * len..], Vec::<usize>::new());
                let mut order = Vec::from_iter((0..len).filter(|&index| scores[index] > least_score));
                order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
                for index in order {
                    if kept.len() < most
                        && kept.iter().all(|&other| overlap(&boxes[index], &boxes[other]) <= max_overlap)
                    {
                        kept.push(index);
                    }
                }
                chosen
                    .iter_mut()
                    .enumerate()
                    .for_each(|(rank, chosen)| *chosen = kept.get(rank).map_or(-1, |&index| index as i64));
            }
            Ok(())
        })
    }
}

fn suppress(call: &Call) -> Result<Tensor> {
    let [boxes, scores] = [call.ranked(0, 3)?, call.ranked(1, 3)?].map(|x| x.stop_gradient().cast(DType::F32));
    let limit = |at, default: f64| {
        let given = call.optional(at)?.filter(|limit| limit.numel() > 0);
        Result::<_>::Ok(
            given.map_or_else(|| boxes.zeros_shaped(()) + default, |limit| limit.cast(DType::F32).reshape(())),
        )
    };
    // Exporters write the largest integer for no limit, which not every device holds.
    let most = if let Some(super::call::Value::Known(_)) = call.value(2) {
        limit(usize::MAX, call.number(2)?.unwrap_or(0.0))
    } else {
        limit(2, 0.0)
    };
    let operands = [&boxes, &scores, &most?, &limit(3, 0.0)?, &limit(4, f64::NEG_INFINITY)?];
    let chosen = ops::custom(Suppression { has_centres: call.flag("center_point_box") }, &operands)?.remove(0);
    let places = chosen.ge(0).nonzero();
    let boxes = chosen.indexed(&Vec::from_iter(places.unbind(1).into_iter().enumerate()))?;
    Ok(ops::concat(&[places.narrow(1, 0, 2), boxes.unsqueeze(1)], 1))
}

operators! {
    |c| one {
        "MaxRoiPool" => c.in_full_precision(pool_regions)?,
        "NonMaxSuppression" => suppress(c)?,
        "RoiAlign" => c.in_full_precision(align_regions)?,
    }
    many {}
}
