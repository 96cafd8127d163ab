//! Connectionist temporal classification.

use super::Reduction;
use crate::error::{Result, ensure};
use crate::ops::precision::Operations;
use crate::ops::running::delayed;
use crate::ops::{positions, require, stack, where_};
use crate::tensor::{Tensor, operation};
use crate::{Argument, scan};

/// The logarithm of a probability of 0. It is finite, so that no gradient becomes NaN.
const IMPOSSIBLE: f64 = -1e30;

/// The loss of a sequence model whose outputs are not aligned with its labels: minus the log-probability of all alignments.
/// The mean divides each sequence's loss by its number of labels first.
///
/// ```
/// # use sporecast::prelude::*;
/// let log_probs = Tensor::randn([50, 2, 20]).log_softmax(-1); // positions, batch, classes
/// let labels = Tensor::from([[3, 3, 7], [5, 0, 0]]);
/// nn::CTCLoss::new().loss(&log_probs, &labels, &Tensor::from([50, 30]), &Tensor::from([3, 1])).check()?;
/// # Ok::<(), sporecast::Error>(())
/// ```
#[derive(Argument, Clone, Debug, Default)]
#[must_use]
pub struct CTCLoss {
    blank: usize,
    reduction: Reduction,
    zero_infinity: bool,
}

impl CTCLoss {
    /// With the class 0 as the blank, and the mean.
    pub fn new() -> Self {
        Self::default()
    }

    /// The class that stands for no label.
    pub fn blank(self, blank: usize) -> Self {
        Self { blank, ..self }
    }

    /// How the sequences' losses are combined.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }

    /// Whether a sequence that is too short for its labels has the loss 0, and not infinity. It has no gradient either way.
    pub fn zero_infinity(self, zero_infinity: bool) -> Self {
        Self { zero_infinity, ..self }
    }

    /// The loss of log-probabilities `[positions, batch, classes]` and integer labels `[batch, labels]`. What lies beyond a
    /// sequence's two lengths is ignored.
    #[track_caller]
    pub fn loss(&self, log_probs: &Tensor, labels: &Tensor, input_lengths: &Tensor, label_lengths: &Tensor) -> Tensor {
        let log_probs = &*log_probs.autocast(Operations::Loss);
        operation("CTCLoss", &[log_probs, labels, input_lengths, label_lengths], || {
            let [labels, lengths, counts] = [positions(labels)?, positions(input_lengths)?, positions(label_lengths)?];
            log_probs.in_full_precision(|log_probs| {
                let losses = self.each(log_probs, &labels, &lengths, &counts)?;
                Ok(self.reduction.apply(if self.reduction == Reduction::Mean {
                    losses / counts.maximum(1)
                } else {
                    losses
                }))
            })
        })
    }

    fn each(&self, log_probs: &Tensor, labels: &Tensor, lengths: &Tensor, counts: &Tensor) -> Result<Tensor> {
        let (shape, given) = (log_probs.shape(), labels.shape());
        let fits = shape.len() == 3 && given.len() == 2 && given[0] == shape[1];
        ensure!(fits, Shape, "it takes [positions, batch, classes] and [batch, labels], not {shape} and {given}");
        let (len, batch, width) = (shape[0], shape[1], given[1]);
        ensure!(
            lengths.shape() == [batch] && counts.shape() == [batch],
            Shape,
            "the lengths must have the shape [{batch}]"
        );
        let are_within = lengths.ge(0) & lengths.le(len) & counts.ge(0) & counts.le(width);
        require(&are_within, "each length must be from 0 to the size of its axis")?;
        let is_label = labels.counting(width).lt(counts.unsqueeze(1));
        require(&!(&is_label & labels.eq(self.blank)), "a label cannot be the blank")?;

        // The states are the labels, with a blank before each and after the last.
        let labels = where_(&is_label, labels, self.blank);
        let states = stack(&[labels.full_like(self.blank), labels], -1).flatten(1, 2).pad(&[(0, 1)], self.blank);
        let may_skip = states.ne(delayed(&states, 2, self.blank));
        let is_live = log_probs.counting(len).unsqueeze(1).lt(lengths).unsqueeze(2);
        let emitted = log_probs.gather(2, &states.broadcast_to((len, batch, states.dim(1))));
        let emitted = where_(&is_live, emitted.clamp_min(IMPOSSIBLE), 0);
        let places = states.counting(states.dim(1));
        let first = where_(&places.eq(0), emitted.zeros_shaped(states.shape()), IMPOSSIBLE);
        let (last, ()) = scan(first, &(emitted, is_live), |logs, (emitted, is_live)| {
            let skipped = where_(&may_skip, delayed(&logs, 2, IMPOSSIBLE), IMPOSSIBLE);
            let next = stack(&[&logs, &delayed(&logs, 1, IMPOSSIBLE), &skipped], 0).logsumexp(0) + emitted;
            (where_(&is_live, next, logs), ())
        });
        let end = (counts * 2).unsqueeze(1);
        let losses = -where_(&(places.eq(&end) | places.eq(end - 1)), last, IMPOSSIBLE).logsumexp(1);
        Ok(where_(&losses.gt(-IMPOSSIBLE / 2.0), if self.zero_infinity { 0.0 } else { f64::INFINITY }, losses))
    }
}
