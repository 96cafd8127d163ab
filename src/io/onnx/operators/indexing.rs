//! ONNX's operators that read or write at indices, or find them.

use super::call::{Call, Value, operators, position};
use super::scatter::scatter;
use crate::error::{Result, ensure};
use crate::ops::{self, Order, where_};
use crate::shape::Dim;
use crate::tensor::Tensor;

/// With negative ones counted from the end.
pub(super) fn from_start(indices: &Tensor, len: Dim) -> Result<Tensor> {
    let indices = ops::positions(indices)?;
    Ok(where_(&(indices.lt(0) & indices.ge(-len)), &indices + len, &indices))
}

/// A vector along one of so many axes.
pub(super) fn along(vector: &Tensor, axis: usize, rank: usize) -> Tensor {
    vector.with_trailing_axes(rank.saturating_sub(axis + 1))
}

/// The data, the axis, and the indices.
fn indexed(call: &Call) -> Result<(Tensor, usize, Tensor)> {
    let x = call.x(0)?;
    let axis = call.axis(0, x.rank())?;
    from_start(&call.x(1)?, x.dim(axis)).map(|indices| (x, axis, indices))
}

fn gather(call: &Call) -> Result<Tensor> {
    let (x, axis, indices) = indexed(call)?;
    Ok(match call.value(1) {
        Some(Value::Known(known)) if known.shape.is_empty() => x.select(axis, known.items[0]),
        _ => x.index_select(axis, &indices),
    })
}

/// The indices of each axis that tuples address, after so many that are a batch.
fn components(x: &Tensor, tuples: &Tensor, batched: usize) -> Result<Vec<(usize, Tensor)>> {
    let (rank, len) = (tuples.axis(-1)?.0, tuples.dim(-1).try_get()?);
    let fits = batched <= rank && batched + len <= x.rank() && (0..batched).all(|axis| x.dim(axis) == tuples.dim(axis));
    ensure!(fits, Shape, "the indices {} do not fit the data {}", tuples.shape(), x.shape());
    let batch = (0..batched).map(|axis| Ok((axis, along(&x.counting(x.dim(axis)), axis, rank))));
    batch
        .chain((0..len).map(|at| Ok((batched + at, from_start(&tuples.select(-1, at), x.dim(batched + at))?))))
        .collect()
}

fn gather_nd(call: &Call) -> Result<Tensor> {
    let (x, tuples) = (call.x(0)?, call.x(1)?);
    ensure!(tuples.dim(-1) > 0, Shape, "the indices {} address no axis", tuples.shape());
    x.indexed(&components(&x, &tuples, usize::try_from(call.int("batch_dims", 0)).unwrap_or(usize::MAX))?)
}

/// `x` with the rows of `updates` at these places. Of those for one place the last stays.
fn put_rows(x: &Tensor, places: &Tensor, updates: &Tensor) -> Tensor {
    let sources = x.counting(x.dim(0)).scatter(0, places, &(x.counting(places.dim(0)) + x.dim(0)));
    ops::concat(&[x, updates], 0).index_select(0, &sources)
}

fn product(sizes: &[Dim]) -> Dim {
    sizes.iter().fold(1.into(), |product: Dim, &size| product * size)
}

fn scatter_nd(call: &Call) -> Result<Tensor> {
    let (x, tuples, updates) = (call.x(0)?, call.x(1)?, call.x(2)?);
    let (components, shape, listed) = (components(&x, &tuples, 0)?, x.shape(), tuples.shape());
    let ((outer, inner), listed) = (shape.split_at(components.len()), &listed[..listed.len() - 1]);
    let wanted = [listed, inner].concat();
    ensure!(updates.shape() == wanted, Shape, "the updates must have the shape {wanted:?}, not {}", updates.shape());
    let places = x.counting(product(outer)).reshape(outer).indexed(&components)?.broadcast_to(listed).flatten(0, -1);
    let (rows, updates) =
        (x.reshape([product(outer), product(inner)]), updates.reshape([product(listed), product(inner)]));
    let result = match call.text("reduction") {
        None | Some("none") => put_rows(&rows, &places, &updates),
        _ => scatter(call, rows, 0, places.unsqueeze(1).broadcast_to(updates.shape()), updates)?,
    };
    Ok(result.reshape(shape))
}

fn scatter_into_cache(call: &Call) -> Result<Tensor> {
    let (cache, updates) = (call.x(0)?, call.x(1)?);
    let (axis, rank) = (call.axis(-2, cache.rank())?, cache.rank());
    let (room, len) = (cache.dim(axis), updates.dim(axis));
    ensure!(
        axis > 0 && len <= room,
        Shape,
        "the updates {} do not fit axis {axis} of {}",
        updates.shape(),
        cache.shape()
    );
    let starts = call.optional(2)?.unwrap_or_else(|| cache.counting(1));
    let mut offsets = along(&cache.counting(room), axis, rank) - along(&starts, 0, rank);
    if call.choice("mode", &["linear", "circular"])? == "circular" {
        offsets %= room;
    } else {
        ops::require(&(starts.ge(0) & starts.le(room - len)), "the updates must lie within the cache")?;
    }
    let is_new = offsets.ge(0) & offsets.lt(len);
    let sources = where_(&is_new, offsets, len).broadcast_to(cache.shape());
    Ok(where_(&is_new, updates.pad_axis(axis, [0.into(), 1.into()], 0).gather(axis, &sources), cache))
}

fn max_unpool(call: &Call) -> Result<Tensor> {
    let x = call.x(0)?;
    let count = x.axis(1).map(|_| x.rank() - 2)?;
    let numbers = |name, count, least| super::windows::numbers(call, name, count, least);
    let (kernel, strides, pads) =
        (numbers("kernel_shape", count, 1)?, numbers("strides", count, 1)?, numbers("pads", 2 * count, 0)?);
    let sides = (0..count).map(|at| (x.dim(at + 2) - 1) * strides[at] + kernel[at] - pads[at] - pads[at + count]);
    let shape = if call.value(2).is_some() {
        call.sizes(2, "output_shape")?
    } else {
        x.shape().into_iter().take(2).chain(sides).collect()
    };
    Ok(put_rows(&x.zeros_shaped(product(&shape)), &call.x(1)?.flatten(0, -1), &x.flatten(0, -1)).reshape(shape))
}

/// The data with the axis that the node names, or as a vector if it names none.
fn with_axis(call: &Call) -> Result<(Tensor, usize)> {
    let x = call.x(0)?;
    if call.has("axis") { call.axis(0, x.rank()).map(|axis| (x, axis)) } else { Ok((x.flatten(0, -1), 0)) }
}

fn unique(call: &Call) -> Result<[Tensor; 4]> {
    let (x, axis) = with_axis(call)?;
    let order = Vec::from_iter([axis].into_iter().chain((0..x.rank()).filter(|&other| other != axis)));
    let ops::Unique { mut indices, mut inverse, mut counts, .. } =
        ops::unique_rows(&x.permute(order).unsqueeze(-1).flatten(1, -1))?;
    if call.int("sorted", 1) == 0 {
        let order = indices.argsort(0, Order::Ascending);
        inverse = order.argsort(0, Order::Ascending).index_select(0, &inverse);
        [indices, counts] = [indices, counts].map(|x| x.index_select(0, &order));
    }
    Ok([x.index_select(axis, &indices), indices, inverse, counts])
}

fn reverse_sequences(call: &Call) -> Result<Tensor> {
    let (x, lengths) = (call.x(0)?, call.ranked(1, 1)?);
    let [batch, time] =
        [("batch_axis", 1), ("time_axis", 0)].map(|(name, default)| position(call.int(name, default), x.rank()));
    let (time, lengths) = (time?, along(&lengths, batch?, x.rank()));
    ops::require(&lengths.ge(0), "a length cannot be negative")?;
    let steps = along(&x.counting(x.dim(time)), time, x.rank());
    Ok(x.gather(time, &where_(&steps.lt(&lengths), lengths - 1 - &steps, &steps).broadcast_to(x.shape())))
}

operators! {
    |c| one {
        "Compress" => with_axis(c).and_then(|(x, axis)| Ok(x.index_select(axis, &c.ranked(1, 1)?.nonzero().squeeze(1))))?,
        "Gather" => gather(c)?,
        "GatherElements" => indexed(c).map(|(x, axis, indices)| x.gather(axis, &indices))?,
        "GatherND" => gather_nd(c)?,
        "MaxUnpool" => max_unpool(c)?,
        "NonZero" => c.x(0)?.nonzero().t(),
        "ReverseSequence" => reverse_sequences(c)?,
        "Scatter" | "ScatterElements" => indexed(c).and_then(|(x, axis, indices)| scatter(c, x, axis, indices, c.x(2)?))?,
        "ScatterND" => scatter_nd(c)?,
        "TensorScatter" => scatter_into_cache(c)?,
    }
    many {
        "Unique" => unique(c)?,
    }
}
