//! Choosing the next token from its logits.

use crate::data::seeds::mixed;
use crate::error::{Result, ensure, error};
use crate::ops::advance;
use crate::tensor::{Tensor, operation_with};
use crate::{DType, Device};
use rustc_hash::FxHashSet;

/// Draws tokens on the host. The repetition penalty, the temperature, top-k, top-p and min-p apply in this order, as in Hugging Face's
/// `generate`. By default none does anything, so tokens are drawn by their probabilities.
///
/// ```
/// # use sporecast::prelude::*;
/// let logits = Tensor::from_vec(vec![0.0f32, 9.0, 8.0, -3.0], [4]);
/// assert_eq!(llm::Sampler::greedy().sample(&logits, &[])?, 1);
/// let mut sampler = llm::Sampler::new().temperature(0.8).top_k(2).seed(7);
/// assert!([1, 2].contains(&sampler.sample(&logits, &[])?));
/// # Ok::<(), sporecast::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Sampler {
    temperature: f64,
    top_k: usize,
    top_p: f64,
    min_p: f64,
    repetition_penalty: f64,
    /// Without one, it is taken from the thread's generator at the first draw.
    seed: Option<u64>,
    draws: usize,
}

impl Default for Sampler {
    fn default() -> Self {
        Self::new()
    }
}

impl Sampler {
    /// The defaults. Its numbers follow [`set_seed`](crate::set_seed), unless it gets a [`seed`](Self::seed).
    pub fn new() -> Self {
        Self { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0, repetition_penalty: 1.0, seed: None, draws: 0 }
    }

    /// One with a temperature of 0, which takes the likeliest token, or the first of several.
    pub fn greedy() -> Self {
        Self::new().temperature(0.0)
    }

    /// What the logits are divided by.
    pub fn temperature(self, temperature: f64) -> Self {
        Self { temperature, ..self }
    }

    /// Keeps so many of the likeliest tokens, and those that tie with the last. 0 keeps all.
    pub fn top_k(self, top_k: usize) -> Self {
        Self { top_k, ..self }
    }

    /// Keeps the fewest likeliest tokens that have this much of the probability.
    pub fn top_p(self, top_p: f64) -> Self {
        Self { top_p, ..self }
    }

    /// Keeps the tokens that have at least this share of the likeliest one's probability.
    pub fn min_p(self, min_p: f64) -> Self {
        Self { min_p, ..self }
    }

    /// Divides the logit of each token of the history by this, or multiplies it if it is negative.
    pub fn repetition_penalty(self, repetition_penalty: f64) -> Self {
        Self { repetition_penalty, ..self }
    }

    /// Starts its own random numbers, which are the same on every run and every device.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), draws: 0, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        let Self { temperature, top_p, min_p, repetition_penalty: penalty, .. } = *self;
        ensure!(
            temperature >= 0.0 && temperature.is_finite(),
            Value,
            "the temperature must be finite and 0 or more, not {temperature}"
        );
        ensure!((0.0..=1.0).contains(&top_p), Value, "top-p must be from 0 to 1, not {top_p}");
        ensure!((0.0..=1.0).contains(&min_p), Value, "min-p must be from 0 to 1, not {min_p}");
        ensure!(
            penalty > 0.0 && penalty.is_finite(),
            Value,
            "the repetition penalty must be finite and above 0, not {penalty}"
        );
        Ok(())
    }

    /// Takes a seed from the thread's generator, if it needs one and has none.
    pub(super) fn settle_seed(&mut self) {
        if self.seed.is_none() && self.temperature > 0.0 {
            let [seed, offset] = advance(1);
            self.seed = Some(mixed(seed, [(offset >> 32) as usize, offset as u32 as usize]));
        }
    }

    /// The next token, from the logits `[tokens]` or `[1, tokens]` of one sequence. `history` has the tokens to penalise.
    ///
    /// # Errors
    /// If a setting is out of its range, a logit is NaN or infinity, or all are minus infinity.
    #[track_caller]
    pub fn sample(&mut self, logits: &Tensor, history: &[u32]) -> Result<u32> {
        operation_with("Sampler::sample", &[logits], || {
            let fits = logits.rank() > 0 && logits.numel() == logits.dim(-1);
            ensure!(fits, Shape, "it takes the logits of one sequence, not {}", logits.shape());
            self.choose(&mut logits.to(Device::CPU).cast(DType::F32).to_vec()?, history)
        })
    }

    pub(super) fn choose(&mut self, logits: &mut [f32], history: &[u32]) -> Result<u32> {
        self.check()?;
        if self.repetition_penalty != 1.0 {
            let penalty = self.repetition_penalty as f32;
            for token in FxHashSet::from_iter(history.iter().map(|&token| token as usize)) {
                logits
                    .get_mut(token)
                    .into_iter()
                    .for_each(|logit| *logit = if *logit < 0.0 { *logit * penalty } else { *logit / penalty });
            }
        }
        let (largest, is_sound) = largest(logits);
        ensure!(is_sound && largest < f32::INFINITY, Value, "a logit is NaN or infinity");
        let best = logits.iter().position(|&logit| logit == largest && logit.is_finite());
        let best =
            best.ok_or_else(|| error!(Value, "no token is possible: there are no logits above minus infinity"))?;
        if self.temperature == 0.0 {
            return Ok(best as u32);
        }
        let candidates = self.candidates(logits, largest);
        self.settle_seed();
        self.draws += 1;
        let uniform = (mixed(self.seed.unwrap_or(0), [0, self.draws]) >> 11) as f64 / (1u64 << 53) as f64;
        let mut rest = uniform * candidates.iter().map(|(_, weight)| weight).sum::<f64>();
        let is_drawn = |(_, weight): &&(u32, f64)| {
            rest -= weight;
            rest < 0.0
        };
        Ok(candidates.iter().find(is_drawn).map_or(best as u32, |(token, _)| *token))
    }

    /// The tokens that stay, with their probabilities over the likeliest one's.
    fn candidates(&self, logits: &[f32], largest: f32) -> Vec<(u32, f64)> {
        let least = match self.top_k.checked_sub(1).filter(|&last| last < logits.len()) {
            Some(last) => *logits.to_vec().select_nth_unstable_by(last, |a, b| b.total_cmp(a)).1,
            None => f32::NEG_INFINITY,
        };
        let weight = |logit: f32| f64::from(((f64::from(logit - largest) / self.temperature) as f32).exp());
        let kept = (0..).zip(logits).filter(|(_, logit)| **logit >= least);
        let mut candidates = Vec::from_iter(kept.map(|(token, &logit)| (token, weight(logit))));
        if self.top_p < 1.0 {
            let total: f64 = candidates.iter().map(|(_, weight)| weight).sum();
            // All that are this unlikely would be dropped together, so they need no sorting.
            let negligible = (total * (1.0 - self.top_p) / candidates.len() as f64).min(1.0);
            candidates.retain(|(_, weight)| *weight >= negligible);
            candidates.sort_by(|a, b| b.1.total_cmp(&a.1));
            let totals = candidates.iter().scan(0.0, |sum, (_, weight)| Some(std::mem::replace(sum, *sum + weight)));
            candidates.truncate(totals.take_while(|before| *before < self.top_p * total).count().max(1));
        }
        candidates.retain(|(_, weight)| *weight >= self.min_p);
        candidates
    }
}

/// The largest, and whether none is NaN. Several maxima at once let the compiler use vectors.
fn largest(logits: &[f32]) -> (f32, bool) {
    let (chunks, rest) = logits.as_chunks::<16>();
    let mut peaks = [f32::NEG_INFINITY; 16];
    for chunk in chunks {
        peaks.iter_mut().zip(chunk).for_each(|(peak, &logit)| *peak = if logit > *peak { logit } else { *peak });
    }
    let is_sound = logits.iter().fold(true, |is_sound, logit| is_sound & !logit.is_nan());
    (peaks.iter().chain(rest).copied().fold(f32::NEG_INFINITY, f32::max), is_sound)
}
