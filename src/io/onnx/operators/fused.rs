//! The `com.microsoft` operators in which ONNX Runtime's optimiser joins activations, products and norms.

use super::call::{Call, operators};
use super::pointwise::swish;
use super::recurrent::Activation;
use crate::dtype::DType;
use crate::error::Result;
use crate::ops;
use crate::tensor::Tensor;

/// One operand, plus those that are given at other positions.
fn sum(call: &Call, first: usize, others: &[usize]) -> Result<Tensor> {
    others.iter().try_fold(call.widened(&call.x(first)?), |sum, &at| {
        Ok(call.optional(at)?.iter().fold(sum, |sum, term| sum + term))
    })
}

fn activated(call: &Call, x: Tensor) -> Result<Tensor> {
    let Some(name) = call.text("activation") else { return Ok(x) };
    let listed = call.floats(usize::MAX, "activation_params")?;
    let number = |at: usize, name| listed.get(at).copied().or(call.has(name).then(|| call.float(name, 0.0) as f32));
    Ok(Activation::new(name, &mut || number(0, "activation_alpha"), &mut || number(1, "activation_beta"))?.apply(&x))
}

fn conv(call: &Call) -> Result<Tensor> {
    activated(call, call.optional(3)?.iter().fold(super::windows::conv(call)?, |result, addend| result + addend))
}

fn product(call: &Call) -> Result<Tensor> {
    let oriented = |at, side: &str| {
        let mut x = call.x(at)?;
        if call.flag(&format!("transBatch{side}")) && x.rank() > 2 {
            x = x.permute(Vec::from_iter((1..x.rank() - 1).chain([0, x.rank() - 1])));
        }
        Result::<_>::Ok(if call.flag(&format!("trans{side}")) && x.rank() > 1 { x.t() } else { x })
    };
    Ok(oriented(0, "A")?.matmul(&oriented(1, "B")?) * call.float("alpha", 1.0))
}

fn layer_norm(call: &Call, x: &Tensor, [gamma, beta]: [usize; 2]) -> Result<Tensor> {
    let gamma = call.x(gamma)?;
    Ok(ops::layer_norm(
        x,
        &gamma,
        &call.optional(beta)?.unwrap_or_else(|| gamma.zeros_like()),
        call.float("epsilon", 1e-12),
    )
    .cast(gamma.dtype()))
}

/// The norm of a sum, its mean and scale, and the sum.
fn skip_norm(call: &Call, is_centred: bool) -> Result<[Tensor; 4]> {
    let (x, epsilon, dtype) =
        (sum(call, 0, &[1, 3 + usize::from(is_centred)])?, call.float("epsilon", 1e-12), call.x(0)?.dtype());
    let normalized = if is_centred { layer_norm(call, &x, [2, 3])? } else { ops::rms_norm(&x, &call.x(2)?, epsilon) };
    let mean = if is_centred { x.mean_keepdim(-1) } else { x.narrow(-1, 0, 1).zeros_like() };
    let scale = ((&x - &mean).square().mean_keepdim(-1) + epsilon).rsqrt();
    Ok([normalized.cast(dtype), mean, scale, x.cast(dtype)])
}

/// The norm of the embeddings, the length of each sequence, and their sum.
fn embed(call: &Call) -> Result<[Tensor; 3]> {
    let (ids, words) = (call.ranked(0, 2)?, call.x(2)?);
    let positions = call.optional(8)?.unwrap_or_else(|| ids.counting(ids.dim(1)));
    let mut sum = words.index_select(0, &ids).widened() + call.x(3)?.index_select(0, &positions);
    if let Some(segments) = call.optional(1)? {
        sum += call.x(4)?.index_select(0, &segments);
    }
    let lengths = call.optional(7)?.map_or_else(|| ids.zeros_shaped(ids.dim(0)), |mask| mask.eq(1).sum(1));
    Ok([layer_norm(call, &sum, [5, 6])?, lengths.cast(DType::I32), sum.cast(words.dtype())])
}

operators! {
    |c| one {
        "BiasGelu" | "Gelu" => c.in_full_precision(|c| Ok(sum(c, 0, &[1])?.gelu_erf()))?,
        "FastGelu" => c.in_full_precision(|c| Ok(sum(c, 0, &[1])?.gelu()))?,
        "FusedConv" => c.in_full_precision(conv)?,
        "FusedGemm" => c.in_full_precision(|c| activated(c, super::math::gemm(c)?))?,
        "FusedMatMul" => product(c)?,
        "QuickGelu" => c.in_full_precision(|c| Ok(swish(&c.x(0)?, c.float("alpha", 1.702))))?,
    }
    many {
        "EmbedLayerNormalization" => embed(c)?,
        "SkipLayerNormalization" => skip_norm(c, true)?,
        "SkipSimplifiedLayerNormalization" => skip_norm(c, false)?,
    }
}
