//! ONNX's random operators. They draw from the library's generator, whatever `seed` they name.

use super::call::{Call, operators};
use crate::dtype::DType;
use crate::error::Result;
use crate::tensor::Tensor;

/// With the shape and the type of the input, or else of the attributes.
fn drawn(call: &Call, is_normal: bool) -> Result<Tensor> {
    let like =
        call.optional(0)?.unwrap_or_else(|| Tensor::zeros(call.list("shape").unwrap_or_default()).to(call.device));
    let (zeros, low) = (like.cast(DType::F32).uniform_like(0.0), call.float("low", 0.0));
    let numbers = match is_normal {
        true => zeros.randn_like() * call.float("scale", 1.0) + call.float("mean", 0.0),
        false => zeros.rand_like() * (call.float("high", 1.0) - low) + low,
    };
    Ok(numbers.cast(call.dtype("dtype", like.dtype())?))
}

fn bernoulli(call: &Call) -> Result<Tensor> {
    let p = call.x(0)?;
    Ok(p.cast(DType::F32).rand_like().lt(&p).cast(call.dtype("dtype", p.dtype())?))
}

operators! {
    |c| one {
        "Bernoulli" => bernoulli(c)?,
        "Multinomial" => c.ranked(0, 2)?.widened().softmax(1).multinomial(c.int("sample_size", 1), true).cast(c.dtype("dtype", DType::I32)?),
        "RandomNormal" | "RandomNormalLike" => drawn(c, true)?,
        "RandomUniform" | "RandomUniformLike" => drawn(c, false)?,
    }
    many {}
}
