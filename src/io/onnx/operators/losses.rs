//! ONNX's losses, whose classes are on axis 1.

use super::call::{Call, operators};
use crate::error::Result;
use crate::nn::{Loss, NLLLoss, Reduction};
use crate::tensor::Tensor;

fn negative_log_likelihood(call: &Call, logs: &Tensor) -> Result<Tensor> {
    let reduction = match call.choice("reduction", &["mean", "sum", "none"])? {
        "mean" => Reduction::Mean,
        "sum" => Reduction::Sum,
        _ => Reduction::None,
    };
    let loss = NLLLoss::new().reduction(reduction).ignore_index(call.int("ignore_index", i32::MIN.into()));
    let order = Vec::from_iter([0].into_iter().chain(2..logs.rank()).chain([1]));
    Ok(call.optional(2)?.iter().fold(loss, NLLLoss::weight).loss(&logs.permute(order), &call.x(1)?))
}

fn cross_entropy(call: &Call) -> Result<[Tensor; 2]> {
    let scores = call.x(0)?;
    let logs = scores.widened().log_softmax(1);
    Ok([negative_log_likelihood(call, &logs)?, logs].map(|x| x.cast(scores.dtype())))
}

operators! {
    |c| one {
        "NegativeLogLikelihoodLoss" => negative_log_likelihood(c, &c.x(0)?)?,
    }
    many {
        "SoftmaxCrossEntropyLoss" => cross_entropy(c)?,
    }
}
