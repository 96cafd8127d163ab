//! Loss functions with settings. A target may broadcast to the prediction's shape, but not the other way round.

use crate::error::{Result, ensure};
use crate::ops::precision::Operations;
use crate::ops::{self, IGNORED, expand, mean_of_counted, where_};
use crate::tensor::{Tensor, operation};
use crate::{Argument, DType, Walk};

/// Compares a prediction with its target. Any function of two tensors is one, such as [`ops::cross_entropy`].
pub trait Loss: Send + Sync {
    /// The loss.
    #[track_caller]
    fn loss(&self, prediction: &Tensor, target: &Tensor) -> Tensor;

    /// What the loss divides the sum of the items' losses by, or `None` if it is that sum. By this a
    /// [`Model`](crate::train::Model) weighs batches and ranks, unless it sees the division itself, as
    /// [`Gradients::weighted`](crate::Gradients::weighted) describes. By default it is the size of the target's first axis.
    fn divisor(&self, target: &Tensor) -> Option<Tensor> {
        Reduction::Mean.divisor(target)
    }

    /// Shows a [`Model`](crate::train::Model) the loss's fields, as [`Argument::walk`] does, and says whether those are all. The
    /// model's checkpoints then hold its parameters.
    fn walk_settings(&self, _walk: &mut Walk<'_>) -> bool {
        size_of_val(self) == 0
    }
}

/// The loss, and the `f32` that it divides its sum by unless it is that sum. A function cannot declare its divisor, so
/// the one that it is seen to use comes first.
pub(crate) fn loss_and_divisor(loss: &dyn Loss, prediction: &Tensor, target: &Tensor) -> (Tensor, Option<Tensor>) {
    let recording = crate::tensor::tape::Recording::start(vec![prediction.clone()]);
    let value = loss.loss(prediction, target);
    let seen = crate::autodiff::divisor(&recording.finish(), &value);
    let divisor = loss.divisor(target).map(|declared| seen.unwrap_or(declared));
    (value, divisor.map(|divisor| divisor.stop_gradient().cast(DType::F32).reshape(()).abs()))
}

impl<F: Fn(&Tensor, &Tensor) -> Tensor + Send + Sync> Loss for F {
    fn loss(&self, prediction: &Tensor, target: &Tensor) -> Tensor {
        self(prediction, target)
    }
}

/// How a loss combines those of its items.
#[derive(Argument, Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Their mean.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// Their sum over the size of the first axis, which is how the KL divergence is defined.
    BatchMean,
    /// Not at all.
    None,
}

impl Reduction {
    fn divisor(self, target: &Tensor) -> Option<Tensor> {
        (self != Self::Sum).then(|| target.cast(DType::F32).zeros_shaped(()) + target.dim(0))
    }

    /// As [`apply`](Self::apply), with the mean over these weights.
    fn weighted(self, losses: Tensor, weights: &Tensor) -> Tensor {
        if self == Self::Mean { mean_of_counted(&losses, weights) } else { self.apply(losses) }
    }

    pub(super) fn apply(self, losses: Tensor) -> Tensor {
        match self {
            Self::Mean => losses.mean_all(),
            Self::BatchMean if losses.rank() > 0 => losses.sum_all() / losses.dim(0),
            Self::Sum | Self::BatchMean => losses.sum_all(),
            Self::None => losses,
        }
    }
}

macro_rules! losses {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $ty:ty = $default:expr),* } $(by $weights:ident)?;)*) => {$(
        $(#[$doc])*
        #[derive(Argument, Clone, Debug)]
        #[must_use]
        pub struct $name {
            reduction: Reduction,
            $($field: $ty,)*
        }

        impl $name {
            /// With the default settings, and the mean over the items.
            pub fn new() -> Self {
                Self { reduction: Reduction::Mean, $($field: $default,)* }
            }

            /// How the items' losses are combined.
            pub fn reduction(mut self, reduction: Reduction) -> Self {
                self.reduction = reduction;
                self
            }
        }

        impl Default for $name {
            fn default() -> Self {
                Self::new()
            }
        }

        impl Loss for $name {
            fn loss(&self, prediction: &Tensor, target: &Tensor) -> Tensor {
                let prediction = &*prediction.autocast(Operations::Loss);
                operation(stringify!($name), &[prediction, target], || prediction.in_full_precision(|tensor| self.compute(tensor, target)))
            }

            fn divisor(&self, target: &Tensor) -> Option<Tensor> {
                $(if self.reduction == Reduction::Mean && !target.dtype().is_float() {
                    return Some(operation(stringify!($name), &[target], || Ok($weights(target, self.ignore_index, &self.weight)?.1.cast(DType::F32).sum_all())));
                })?
                self.reduction.divisor(target)
            }

            fn walk_settings(&self, walk: &mut Walk<'_>) -> bool {
                self.walk(walk);
                true
            }
        }
    )*};
}

losses! {
    /// The absolute difference.
    L1Loss {};
    /// The squared difference.
    MSELoss {};
    /// Half the squared difference over `beta` where the difference is below that, and else its size less `beta / 2`.
    SmoothL1Loss { beta: f64 = 1.0 };
    /// `target * (log(target) - prediction)`, for predicted log-probabilities and target probabilities.
    KLDivLoss {};
    /// The binary cross-entropy of each logit with its target probability.
    BCEWithLogitsLoss { weight: Option<Tensor> = None, pos_weight: Option<Tensor> = None };
    /// [`ops::cross_entropy_per_item`], whose classes are on the *last* axis, with settings. For integer labels the mean
    /// is over the weights of those that are not ignored, and 0 if there are none.
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// let criterion = nn::CrossEntropyLoss::new().ignore_index(0).label_smoothing(0.1);
    /// let loss = criterion.loss(&Tensor::zeros([2, 4]), &Tensor::from_vec(vec![0, 3], [2]));
    /// assert!((loss.item::<f32>()? - 4f32.ln()).abs() < 1e-6);
    /// # Ok::<(), sporecast::Error>(())
    /// ```
    CrossEntropyLoss { weight: Option<Tensor> = None, ignore_index: i64 = IGNORED, label_smoothing: f64 = 0.0 } by weigh;
    /// Minus the log-probability of each integer label, with the classes on the *last* axis. Its mean is that of [`CrossEntropyLoss`].
    NLLLoss { weight: Option<Tensor> = None, ignore_index: i64 = IGNORED } by weigh;
}

/// In the shape and the type of the prediction.
fn like(prediction: &Tensor, other: &Tensor) -> Result<Tensor> {
    expand(&other.cast(prediction.dtype()), &prediction.ty()?.shape)
}

impl L1Loss {
    fn compute(&self, prediction: &Tensor, target: &Tensor) -> Result<Tensor> {
        Ok(self.reduction.apply((prediction - like(prediction, target)?).abs()))
    }
}

impl MSELoss {
    fn compute(&self, prediction: &Tensor, target: &Tensor) -> Result<Tensor> {
        let gaps = prediction - like(prediction, target)?;
        if self.reduction == Reduction::Mean {
            ops::mean_square(&gaps)
        } else {
            Ok(self.reduction.apply(gaps.square()))
        }
    }
}

impl SmoothL1Loss {
    /// The difference at which it turns from a square into a line: 1 by default.
    pub fn beta(self, beta: f64) -> Self {
        Self { beta, ..self }
    }

    fn compute(&self, prediction: &Tensor, target: &Tensor) -> Result<Tensor> {
        let (beta, gap) = (self.beta, (prediction - like(prediction, target)?).abs());
        ensure!(beta >= 0.0, Value, "beta must be 0 or more, not {beta}");
        Ok(self.reduction.apply(where_(&gap.lt(beta), gap.square() * (0.5 / beta), &gap - 0.5 * beta)))
    }
}

impl KLDivLoss {
    fn compute(&self, prediction: &Tensor, target: &Tensor) -> Result<Tensor> {
        let target = like(prediction, target)?;
        Ok(self.reduction.apply(where_(&target.eq(0), 0, &target * (target.log() - prediction))))
    }
}

impl BCEWithLogitsLoss {
    /// A factor for each element's loss, which broadcasts to the logits.
    pub fn weight(self, weight: &Tensor) -> Self {
        Self { weight: Some(weight.clone()), ..self }
    }

    /// A factor for the part of each loss that the positive class gives, which broadcasts to the logits.
    pub fn pos_weight(self, pos_weight: &Tensor) -> Self {
        Self { pos_weight: Some(pos_weight.clone()), ..self }
    }

    fn compute(&self, logits: &Tensor, target: &Tensor) -> Result<Tensor> {
        let weighted = |x: Tensor, weight: &Option<Tensor>| {
            weight.iter().try_fold(x, |x, tensor| like(logits, tensor).map(|operand| x * operand))
        };
        let target = like(logits, target)?;
        let positive = weighted(target.clone(), &self.pos_weight)?.chain((-logits).softplus());
        Ok(self.reduction.apply(weighted(positive + (1f32 - target).chain(logits.softplus()), &self.weight)?))
    }
}

/// The labels, with 0 for those that are ignored, and the weight of each.
fn weigh(labels: &Tensor, ignore_index: i64, weights: &Option<Tensor>) -> Result<(Tensor, Tensor)> {
    let labels = ops::positions(labels)?;
    let counts = labels.ne(ignore_index);
    // With another label to ignore, the usual one is as wrong as any that is negative.
    let labels = where_(&counts, where_(&labels.eq(IGNORED), -1, labels), 0);
    let weights = weights.as_ref().map(|weights| where_(&counts, weights.index_select(0, &labels), 0));
    Ok((labels, weights.unwrap_or(counts)))
}

macro_rules! class_settings {
    () => {
        /// A factor for each class.
        pub fn weight(self, weight: &Tensor) -> Self {
            Self { weight: Some(weight.clone()), ..self }
        }

        /// The integer label that counts for nothing: -100 by default.
        pub fn ignore_index(self, ignore_index: i64) -> Self {
            Self { ignore_index, ..self }
        }
    };
}

impl NLLLoss {
    class_settings!();

    fn compute(&self, logs: &Tensor, labels: &Tensor) -> Result<Tensor> {
        let (items, classes) = (logs.axis(-1)?.0, logs.dim(-1));
        let (shape, given) = (logs.shape(), labels.shape());
        ensure!(
            given == &shape[..items],
            Shape,
            "the labels {given} do not fit {shape}, whose classes are on the last axis"
        );
        let fits = self.weight.as_ref().is_none_or(|weights| weights.shape() == [classes]);
        ensure!(fits, Shape, "there must be a weight for each of the {classes} classes");
        let (labels, weights) = weigh(labels, self.ignore_index, &self.weight)?;
        let weights = weights.cast(logs.dtype());
        Ok(self.reduction.weighted(weights.chain(-logs.gather(-1, &labels.unsqueeze(-1)).squeeze(-1)), &weights))
    }
}

impl CrossEntropyLoss {
    class_settings!();

    /// The share of each label that is spread evenly over the classes.
    pub fn label_smoothing(self, label_smoothing: f64) -> Self {
        Self { label_smoothing, ..self }
    }

    fn compute(&self, logits: &Tensor, labels: &Tensor) -> Result<Tensor> {
        let (spread, classes) = (self.label_smoothing, logits.dim(-1));
        ensure!((0.0..=1.0).contains(&spread), Value, "the label smoothing must be from 0 to 1, not {spread}");
        let weights =
            self.weight.as_ref().map_or_else(|| logits.zeros_shaped(classes) + 1, |tensor| tensor.cast(logits.dtype()));
        weights.ty()?;
        ensure!(
            weights.shape() == [classes],
            Shape,
            "there are {classes} classes, but the weights are {}",
            weights.shape()
        );
        if labels.dtype().is_float() {
            let smoothed = labels * (1.0 - spread) + labels.uniform_like(spread) / classes;
            ensure!(labels.shape() == logits.shape(), Shape, "float labels must have the shape {}", logits.shape());
            return Ok(self.reduction.apply(ops::cross_entropy_per_item(logits, &(smoothed * weights))));
        }
        let (counts, (labels, own_weights)) =
            (ops::positions(labels)?.ne(self.ignore_index), weigh(labels, self.ignore_index, &self.weight)?);
        let own_weights = own_weights.cast(logits.dtype());
        let mut losses = own_weights.chain(ops::cross_entropy_per_item(logits, &labels));
        if spread > 0.0 {
            let even = -weights.chain(logits.log_softmax(-1)).sum(-1) / classes;
            losses = losses * (1.0 - spread) + where_(&counts, even * spread, 0);
        }
        Ok(self.reduction.weighted(losses, &own_weights))
    }
}
