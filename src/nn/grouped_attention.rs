//! The attention of today's language models.

use super::{AttentionContext, Construct, Dense, Init, RMSNorm, Rotary};
use crate::error::ensure;
use crate::ops::AttentionOptions;
use crate::tensor::{Tensor, operation};
use crate::{Cell, CellSettings, Parameter};

/// Causal self-attention in which several heads of queries share a head of keys and values, as Llama, Mistral and Qwen have it. The fields
/// have Hugging Face's names.
///
/// It is called with the features of a [`Batch`](super::Batch)'s tokens and that batch's [`layer`](super::Batch::layer). For another kind of
/// attention, call [`AttentionContext::attend`] yourself, which is as fast.
#[doc(alias = "GQA")]
#[derive(Cell, Clone, Debug)]
#[cell(layer)]
#[must_use]
pub struct GroupedQueryAttention {
    /// The projection to the queries of all heads.
    pub q_proj: Dense,
    /// The same to the keys.
    pub k_proj: Dense,
    /// The same to the values.
    pub v_proj: Dense,
    /// The projection of the result.
    pub o_proj: Dense,
    /// A norm of each head's query, before it is turned. There is none at first.
    pub q_norm: Option<RMSNorm>,
    /// The same of each key.
    pub k_norm: Option<RMSNorm>,
    /// What each pair's rotary frequency is divided by, as GGUF's `rope_freqs` has Llama 3's scaling. There is none at first.
    pub rotary_divisors: Option<Parameter>,
    features: usize,
    rotary: Option<Rotary>,
    window: Option<usize>,
    scale: Option<f64>,
    settings: CellSettings,
}

impl GroupedQueryAttention {
    /// For tokens of `width` features. `key_heads` must divide `heads`, and each head has so many `features`. The projections start as a
    /// [`Dense`] does, without biases.
    #[track_caller]
    pub fn new(width: usize, heads: usize, key_heads: usize, features: usize) -> Self {
        let [queries, keys] = [heads, key_heads].map(|count| count.saturating_mul(features));
        let checked = operation("GroupedQueryAttention::new", &[], || {
            let divides = key_heads > 0 && heads > 0 && heads.is_multiple_of(key_heads) && features > 0;
            ensure!(divides, Value, "{heads} heads of {features} features do not divide into {key_heads} groups");
            Ok(Dense::new(width, queries).weight.value())
        });
        Self {
            q_proj: Dense::from_parameters(Parameter::new(checked), None),
            k_proj: Dense::new(width, keys).has_bias(false),
            v_proj: Dense::new(width, keys).has_bias(false),
            o_proj: Dense::new(queries, width).has_bias(false),
            q_norm: None,
            k_norm: None,
            rotary_divisors: None,
            features,
            rotary: None,
            window: None,
            scale: None,
            settings: CellSettings::new(),
        }
    }

    /// Gives the queries, keys and values biases that start at 0, or drops them.
    #[track_caller]
    pub fn has_bias(mut self, has_bias: bool) -> Self {
        for layer in [&mut self.q_proj, &mut self.k_proj, &mut self.v_proj] {
            let zeros = || Parameter::new(super::initializer(Init::Constant(0.0), [layer.weight.value().dim(0)]));
            layer.bias = has_bias.then(|| layer.bias.clone().unwrap_or_else(zeros));
        }
        Self { settings: self.settings.fork(), ..self }
    }

    /// Turns the queries and keys by their positions.
    pub fn rotary(self, rotary: Rotary) -> Self {
        Self { rotary: Some(rotary), settings: self.settings.fork(), ..self }
    }

    /// Lets each position see only so many: itself and those just before.
    #[doc(alias = "sliding_window")]
    pub fn window(self, window: impl Into<Option<usize>>) -> Self {
        Self { window: window.into(), settings: self.settings.fork(), ..self }
    }

    /// The factor of the scores, in place of `1 / sqrt(features)`.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), settings: self.settings.fork(), ..self }
    }
}

impl Construct<(Tensor, AttentionContext)> for GroupedQueryAttention {
    #[track_caller]
    fn construct(&self, (x, context): &(Tensor, AttentionContext)) -> Tensor {
        // The projections are called outside the frame, because their hooks are the user's code.
        let (query, key, value) = (self.q_proj.call(x), self.k_proj.call(x), self.v_proj.call(x));
        let heads = |x: &Tensor| x.unflatten(-1, (x.dim(-1) / self.features.max(1), self.features));
        let normed = |x: &Tensor, norm: &Option<RMSNorm>| norm.iter().fold(heads(x), |x, norm| norm.call(&x));
        let (query, key) = (normed(&query, &self.q_norm), normed(&key, &self.k_norm));
        let mixed = operation("GroupedQueryAttention", &[&query, &key, &value, context.positions()], || {
            let (positions, divisors) =
                (context.positions().unsqueeze(-1), self.rotary_divisors.as_ref().map(Parameter::value));
            let turned = |x: &Tensor| {
                self.rotary
                    .map_or_else(|| Ok(x.clone()), |rotary| rotary.turn(x, || positions.clone(), divisors.as_ref()))
            };
            let options = self.window.into_iter().fold(AttentionOptions::new(), AttentionOptions::window);
            let options = self.scale.into_iter().fold(options, AttentionOptions::scale);
            Ok(context.attend(&turned(&query)?, &turned(&key)?, &heads(&value), &options).flatten(-2, -1))
        });
        self.o_proj.call(&mixed)
    }
}
