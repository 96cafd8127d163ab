//! ONNX's norms.

use super::call::{Call, operators};
use crate::error::{Result, ensure};
use crate::ops::{self, where_};
use crate::shape::Dim;
use crate::tensor::Tensor;

fn epsilon(call: &Call) -> f64 {
    call.float("epsilon", 1e-5)
}

fn layer_norm(call: &Call) -> Result<Vec<Tensor>> {
    let x = call.x(0)?;
    let axis = call.axis(-1, x.rank())?;
    let normalized = call.in_full_precision(|call| {
        let scaled = call.x(0)?.flatten(axis, -1).normalized(epsilon(call))?.reshape(x.shape()) * call.x(1)?;
        Ok(call.optional(2)?.iter().fold(scaled, |scaled, bias| scaled + bias))
    });
    let mut results = vec![normalized?];
    if call.wants(1) {
        let (wide, axes) = (call.widened(&x), Vec::from_iter(axis..x.rank()));
        let statistics = [wide.mean_keepdim(&axes), (wide.var_keepdim(&axes, 0) + epsilon(call)).rsqrt()];
        let stash_type = crate::io::protobuf::dtype(call.int("stash_type", 1))?;
        results.extend(statistics.map(|statistic| statistic.cast(stash_type)));
    }
    Ok(results)
}

fn rms_norm(call: &Call) -> Result<Tensor> {
    let (x, scale) = (call.widened(&call.x(0)?), call.x(1)?);
    let rows = x.flatten(call.axis(-1, x.rank())?, -1);
    let normalized = ops::rms_norm(&rows, &(rows.zeros_shaped([rows.dim(-1)]) + 1), epsilon(call)).reshape(x.shape());
    Ok((normalized * call.widened(&scale)).cast(scale.dtype()))
}

/// Before opset 21 the scale and the bias have one element for each group.
fn group_norm(call: &Call, groups: Dim) -> Result<Tensor> {
    let x = call.x(0)?;
    ensure!(groups > 0, Value, "there must be at least one group");
    let by_channel = |at| {
        call.x(at).map(
            |tensor| if tensor.dim(0) == x.dim(1) { tensor } else { tensor.repeat_interleave(0, x.dim(1) / groups) },
        )
    };
    Ok(ops::group_norm(&x, groups.try_get()?, &by_channel(1)?, &by_channel(2)?, epsilon(call)).cast(x.dtype()))
}

fn batch_norm(call: &Call) -> Result<Vec<Tensor>> {
    let (given, old) = (call.x(0)?, [call.x(3)?, call.x(4)?]);
    let x = if given.rank() == 1 { given.unsqueeze(1) } else { given.clone() };
    let normalized = |[mean, variance]: &[Tensor; 2]| {
        Ok::<_, crate::Error>(
            ops::batch_norm(&x, mean, variance, &call.x(1)?, &call.x(2)?, epsilon(call))
                .cast(x.dtype())
                .reshape(given.shape()),
        )
    };
    if call.int("spatial", 1) == 0 {
        let scaled = (&x - &old[0]) / (&old[1] + epsilon(call)).sqrt();
        return Ok(vec![(scaled * call.x(1)? + call.x(2)?).cast(x.dtype())]);
    }
    // Before opset 14, further outputs ask for training.
    if !(call.flag("training_mode") || call.opset < 14 && call.wants(1)) {
        return Ok(vec![normalized(&old)?]);
    }
    let (axes, momentum) = (Vec::from_iter((0..x.rank()).filter(|&axis| axis != 1)), call.float("momentum", 0.9));
    let wide = call.widened(&x);
    let current = [wide.mean(&axes), wide.var(&axes, 0)];
    let running = |(old, current): (&Tensor, &Tensor)| {
        (call.widened(old) * momentum + current * (1.0 - momentum)).cast(old.dtype())
    };
    Ok([normalized(&current)?]
        .into_iter()
        .chain(old.iter().zip(&current).map(running))
        .chain(current.clone())
        .collect())
}

/// The `p`-norm along axes, which stay.
fn norm(call: &Call, x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    Ok(match if call.has("p") { call.count("p")? } else { 2 } {
        1 => x.abs().sum_keepdim(axes),
        2 => x.norm_keepdim(axes),
        p => x.abs().pow(p as f64).sum_keepdim(axes).pow(1.0 / p as f64),
    })
}

fn unit_vectors(call: &Call) -> Result<Tensor> {
    let x = call.x(0)?;
    let lengths = norm(call, &x, &[call.axis(-1, x.rank())?])?;
    Ok(x / where_(&lengths.eq(0), 1, &lengths))
}

fn local_response(call: &Call) -> Result<Tensor> {
    let (x, size) = (call.x(0)?, call.count("size")?);
    x.axis(1)?;
    let sums = x.square().pad_axis(1, [(size - 1) / 2, size / 2].map(Dim::from), 0).unfold(1, size, 1).sum(-1);
    Ok(x / (sums * (call.float("alpha", 1e-4) / size as f64) + call.float("bias", 1.0)).pow(call.float("beta", 0.75)))
}

fn standardized(call: &Call) -> Result<Tensor> {
    let (x, axes) = (call.x(0)?, call.list("axes").unwrap_or(&[0, 2, 3]));
    let axes = if axes.is_empty() { (0..x.rank() as i64).collect() } else { axes.to_vec() };
    Ok((&x - x.mean_keepdim(&axes)) / (x.var_keepdim(&axes, 0).sqrt() + call.float("epsilon", 1e-9)))
}

/// ONNX Runtime writes it into the default domain.
fn simplified(call: &Call) -> Result<Vec<Tensor>> {
    let x = call.widened(&call.x(0)?);
    let axes = Vec::from_iter(call.axis(-1, x.rank())?..x.rank());
    let factors = call.wants(1).then(|| (x.square().mean_keepdim(axes) + epsilon(call)).rsqrt());
    Ok([rms_norm(call)?].into_iter().chain(factors).collect())
}

operators! {
    |c| one {
        "GlobalLpPool" => c.in_full_precision(|c| norm(c, &c.x(0)?, &Vec::from_iter(2..c.x(0)?.rank())))?,
        "GroupNormalization" => c.in_full_precision(|c| group_norm(c, c.int("num_groups", 0).into()))?,
        "InstanceNormalization" => group_norm(c, c.x(0)?.dim(1))?,
        "LRN" => c.in_full_precision(local_response)?,
        "LpNormalization" => c.in_full_precision(unit_vectors)?,
        "MeanVarianceNormalization" => c.in_full_precision(standardized)?,
        "RMSNormalization" => rms_norm(c)?,
    }
    many {
        "BatchNormalization" => batch_norm(c)?,
        "LayerNormalization" => layer_norm(c)?,
        "SimplifiedLayerNormalization" => simplified(c)?,
    }
}
