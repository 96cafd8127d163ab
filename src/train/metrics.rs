//! Figures of how good predictions are.

use crate::DType;
use crate::error::{Result, ensure};
use crate::ops::{self, expand};
use crate::tensor::{Tensor, operation};

/// A figure over a whole dataset, which follows from sums over its batches.
pub trait Metric: Send + Sync {
    /// Its key in what [`eval`](super::Model::eval) gives.
    fn name(&self) -> String;

    /// The numbers that one batch adds to the sums.
    fn count(&self, prediction: &Tensor, target: &Tensor) -> Tensor;

    /// The figure, from the sums.
    fn value(&self, sums: &[f64]) -> f64;
}

/// Scores `[items, classes]`, and the `i64` class of each item. One score is a logit for class 1 of two.
fn scored(prediction: &Tensor, target: &Tensor) -> Result<(Tensor, Tensor)> {
    let (shape, given) = (prediction.shape(), target.shape());
    let is_alike = shape == given;
    ensure!(
        !shape.is_empty() && (is_alike || given == &shape[..shape.len() - 1]),
        Shape,
        "the targets {given} do not fit the predictions {shape}"
    );
    if is_alike && shape.len() == 1 || prediction.dim(-1) == 1 {
        let (logits, target) = (prediction.flatten(0, -1), target.flatten(0, -1));
        return Ok((ops::stack(&[logits.zeros_like(), logits], 1), ops::where_(&target.lt(0), -1, target.gt(0.5))));
    }
    let labels = if is_alike { target.argmax(-1) } else { ops::positions(target)? };
    Ok((prediction.unsqueeze(0).flatten(0, -2), labels.flatten(0, -1)))
}

/// The items whose label is among the best `k` classes, and those that have a label.
fn hits(name: &'static str, prediction: &Tensor, target: &Tensor, k: usize) -> Tensor {
    operation(name, &[prediction, target], || {
        let (scores, labels) = scored(prediction, target)?;
        let found = scores.topk(1, scores.dim(1).min(k)).1.eq(labels.unsqueeze(1));
        Ok(ops::stack(&[found.sum_all(), labels.ge(0).sum_all()], 0))
    })
}

/// For each class: its hits, its predictions and its items.
fn by_class(name: &'static str, prediction: &Tensor, target: &Tensor) -> Tensor {
    operation(name, &[prediction, target], || {
        let (scores, labels) = scored(prediction, target)?;
        let (chosen, counts, zeros) = (scores.argmax(1), labels.ge(0), labels.zeros_shaped(scores.dim(1)));
        let columns = [(&chosen, &chosen.eq(&labels)), (&chosen, &counts), (&labels.relu(), &counts)];
        Ok(ops::stack(&columns.map(|(classes, ones)| zeros.index_add(0, classes, ones)), 1))
    })
}

/// The mean over the classes that came up of a quotient that is 0 where there is nothing to divide by.
fn over_classes(sums: &[f64], share: fn([f64; 3]) -> f64) -> f64 {
    let seen = || sums.as_chunks().0.iter().filter(|&&[_, predicted, items]| predicted + items > 0.0);
    seen().map(|&counts| share(counts).max(0.0)).sum::<f64>() / seen().count() as f64
}

fn errors(name: &'static str, prediction: &Tensor, target: &Tensor, size: fn(&Tensor) -> Tensor) -> Tensor {
    operation(name, &[prediction, target], || {
        let gaps = prediction.cast(DType::F32) - expand(target, &prediction.ty()?.shape)?.cast(DType::F32);
        let total = size(&gaps).sum_all();
        Ok(ops::stack(&[&total, &total.full_like(gaps.numel())], 0))
    })
}

fn quotient(sums: &[f64]) -> f64 {
    if let [above, below] = sums { above / below } else { f64::NAN }
}

macro_rules! metrics {
    ($($(#[$doc:meta])* $name:ident $key:literal: $count:ident($($setting:expr)?), $value:ident($($share:expr)?);)*) => {$(
        $(#[$doc])*
        #[doc = concat!("\n\nIts name is `", $key, "`.")]
        #[derive(Clone, Copy, Debug, Default)]
        pub struct $name;

        impl Metric for $name {
            fn name(&self) -> String {
                $key.into()
            }

            fn count(&self, prediction: &Tensor, target: &Tensor) -> Tensor {
                $count(stringify!($name), prediction, target $(, $setting)?)
            }

            fn value(&self, sums: &[f64]) -> f64 {
                $value(sums $(, $share)?)
            }
        }
    )*};
}

metrics! {
    /// The share of the items whose class has the highest score. Scores have the classes on their last axis, or are one
    /// logit for each item. Targets are classes, of which negative ones do not count, or probabilities.
    Accuracy "accuracy": hits(1), quotient();
    /// The share of a class's predictions that are right, as a mean over the classes. It takes what [`Accuracy`] does.
    Precision "precision": by_class(), over_classes(|[hits, predicted, _]| hits / predicted);
    /// The share of a class's items that are found, as a mean over the classes.
    Recall "recall": by_class(), over_classes(|[hits, _, items]| hits / items);
    /// The harmonic mean of a class's precision and recall, as a mean over the classes.
    F1 "f1": by_class(), over_classes(|[hits, predicted, items]| 2.0 * hits / (predicted + items));
    /// The mean absolute error.
    MAE "mae": errors(Tensor::abs), quotient();
    /// The mean squared error.
    MSE "mse": errors(Tensor::square), quotient();
}

/// As [`Accuracy`], for a class among so many with the highest scores. With 5, its name is `top5_accuracy`.
#[derive(Clone, Copy, Debug)]
pub struct TopKAccuracy(pub usize);

impl Metric for TopKAccuracy {
    fn name(&self) -> String {
        format!("top{}_accuracy", self.0)
    }

    fn count(&self, prediction: &Tensor, target: &Tensor) -> Tensor {
        hits("TopKAccuracy", prediction, target, self.0)
    }

    fn value(&self, sums: &[f64]) -> f64 {
        quotient(sums)
    }
}
