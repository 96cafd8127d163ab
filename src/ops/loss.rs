//! Loss functions.

use super::heavy::{CrossEntropy, apply_wide, float_type};
use super::index::positions;
use super::operand::expand;
use super::precision::Operations;
use super::where_;
use crate::error::{Result, ensure, error};
use crate::shape::guards::{all_equal, at_most, show};
use crate::shape::{Size, product};
use crate::tensor::{Tensor, operation};

/// The label that counts for nothing, as in PyTorch and MindSpore.
pub(crate) const IGNORED: i64 = -100;

/// The sum of the losses over that of their weights, and 0 if that is 0. The first sum may overflow where the result does not.
pub(crate) fn mean_of_counted(losses: &Tensor, weights: &Tensor) -> Tensor {
    let total = weights.cast(losses.dtype()).sum_all();
    where_(&total.eq(0), 0, losses.mean_all() / (&total / losses.numel().max(1)))
}

/// The mean of [`cross_entropy_per_item`] over the labels that are not ignored, and 0 if there are none.
///
/// ```
/// # use sporecast::prelude::*;
/// let loss = ops::cross_entropy(&Tensor::zeros([2, 4]), &Tensor::from_vec(vec![0, 3], [2]));
/// assert!((loss.item::<f32>()? - 4f32.ln()).abs() < 1e-6);
/// # Ok::<(), sporecast::Error>(())
/// ```
#[track_caller]
pub fn cross_entropy(logits: &Tensor, labels: &Tensor) -> Tensor {
    let logits = &*logits.autocast(Operations::Loss);
    operation("cross_entropy", &[logits, labels], || {
        let mean = || {
            let (losses, counts) = unrounded_losses(logits, labels)?;
            Ok(counts
                .map_or_else(|| losses.mean_all(), |counts| mean_of_counted(&losses, &counts))
                .cast(float_type(logits)))
        };
        crate::tensor::trace::event::around("cross_entropy", &[logits, labels], mean)
    })
}

/// The cross-entropy of each item's logits, with the classes on the *last* axis.
///
/// `labels` holds either integer classes, in the shape of the logits without that axis, or probabilities, in the
/// shape of the logits. The class -100 is ignored, and has the loss 0. Any other that is out of range is an error.
#[track_caller]
pub fn cross_entropy_per_item(logits: &Tensor, labels: &Tensor) -> Tensor {
    let logits = &*logits.autocast(Operations::Loss);
    operation("cross_entropy_per_item", &[logits, labels], || {
        Ok(unrounded_losses(logits, labels)?.0.cast(float_type(logits)))
    })
}

/// With which of them count, if the labels are integers.
fn unrounded_losses(logits: &Tensor, labels: &Tensor) -> Result<(Tensor, Option<Tensor>)> {
    let (shape, given) = (&logits.ty()?.shape, &labels.ty()?.shape);
    let (classes, items) = shape.split_last().ok_or_else(|| error!(Shape, "the logits need an axis of classes"))?;
    ensure!(at_most(&Size::ONE, classes), Shape, "the logits need at least one class");
    let soft = labels.dtype().is_float();
    ensure!(
        all_equal(given, if soft { shape } else { items }),
        Shape,
        "the labels must be integer classes {} or float probabilities {}, not {}; classes are on the last axis",
        show(items),
        show(shape),
        labels.ty()?
    );
    if soft {
        let logs = logits.widened().log_softmax(-1);
        return Ok((-labels.cast(logs.dtype()).chain(logs).sum(-1), None));
    }
    let (rows, labels) = (logits.reshaped([product(items), classes.clone()])?, positions(labels)?.flatten(0, -1));
    let counts = labels.ne(IGNORED);
    let losses = where_(&counts, apply_wide(CrossEntropy, &[&rows, &where_(&counts, labels, 0)])?, 0);
    Ok((losses.reshaped(items.iter().cloned())?, Some(counts)))
}

/// The mean squared difference. The target may broadcast to the prediction's shape, but not the other way round: a
/// column `[n, 1]` against a row `[n]` is an error, not a table of every pair.
#[track_caller]
pub fn mse_loss(prediction: &Tensor, target: &Tensor) -> Tensor {
    let prediction = &*prediction.autocast(Operations::Loss);
    operation("mse_loss", &[prediction, target], || {
        let target = expand(target, &prediction.ty()?.shape)?;
        prediction.in_full_precision(|prediction| super::mean_square(&(prediction - target)))
    })
}
