//! Scattering, with each of ONNX's ways to combine the updates for one place.

use super::call::Call;
use super::math::{as_64_bits, extreme};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ops::{Order, where_};
use crate::tensor::Tensor;

pub(super) fn scatter(call: &Call, x: Tensor, axis: usize, indices: Tensor, updates: Tensor) -> Result<Tensor> {
    // Of the updates for one place the last stays, so the winner is put last.
    let winners = |keys: &Tensor, order| {
        let order = keys.argsort(axis, order);
        x.scatter(axis, &indices.gather(axis, &order), &updates.gather(axis, &order))
    };
    let result = match call.choice("reduction", &["none", "add", "mul", "max", "min", "mean"])? {
        "none" => x.scatter(axis, &indices, &updates),
        "add" => call.widened(&x).scatter_add(axis, &indices, &call.widened(&updates)),
        "mul" => product(&call.widened(&x), axis, &indices, &call.widened(&updates)),
        "max" => x.maximum(winners(&updates, Order::Ascending)),
        "min" => x.minimum(winners(&updates.masked_fill(&updates.is_nan(), extreme(&x, false)), Order::Descending)),
        _ => mean(&call.widened(&x), axis, &indices, &call.widened(&updates))?,
    };
    Ok(result.cast(x.dtype()))
}

/// Sorted by place, each update takes in those of its place that are 1, 2, 4 and so on before it. The last then has all.
fn product(x: &Tensor, axis: usize, indices: &Tensor, updates: &Tensor) -> Tensor {
    let (places, order) = indices.sort(axis, Order::Ascending);
    let (len, mut products, mut distance) = (places.dim(axis), updates.gather(axis, &order), 1usize);
    while len > distance {
        let earlier = |x: &Tensor| x.narrow(axis, 0, len - distance).pad_axis(axis, [distance.into(), 0.into()], 0);
        let is_same_place = earlier(&(&places + 1)).eq(&places + 1);
        products = where_(&is_same_place, earlier(&products), products.ones_like()) * products;
        distance *= 2;
    }
    x * x.ones_like().scatter(axis, &places, &products)
}

/// The element that was there counts too. Integers are rounded down.
fn mean(x: &Tensor, axis: usize, indices: &Tensor, updates: &Tensor) -> Result<Tensor> {
    ensure!(x.dtype() != DType::Bool, DType, "bools have no mean; cast them first");
    let is_float = x.dtype().is_float();
    let [x, updates] = [x, updates].map(|operand| if is_float { operand.clone() } else { as_64_bits(operand) });
    let counts = x.ones_like().cast(DType::I64).scatter_add(axis, indices, &indices.ones_like()).cast(x.dtype());
    let sum_of = |term: fn(&Tensor, &Tensor) -> Tensor| {
        term(&x, &counts).scatter_add(axis, indices, &term(&updates, &counts.gather(axis, indices)))
    };
    // Dividing first keeps the sum from overflowing. It rounds floats more often, so they do it only then.
    if is_float {
        let sums = x.scatter_add(axis, indices, &updates);
        return Ok(where_(&sums.is_finite(), &sums / &counts, sum_of(|x, count| x / count)));
    }
    Ok(sum_of(|x, count| x.floor_divide(count)) + sum_of(|x, count| x.remainder(count)).floor_divide(&counts))
}
