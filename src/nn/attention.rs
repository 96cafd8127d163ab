//! Attention with several heads.

use super::{Construct, Dense, Dropout, Init, KvCache, Rotary, parameter};
use crate::cell::affine;
use crate::error::{Result, ensure};
use crate::ops::{self, AttentionOptions};
use crate::shape::guards::show;
use crate::tensor::{Tensor, operation, operation_with};
use crate::{Cell, CellSettings, Dim, Parameter};

/// Projects to queries, keys and values, applies [`ops::attention`] in each head, and projects the result.
///
/// Sequences are `[batch, positions, embed_dim]`, with the batch first, or `[positions, embed_dim]`. `call` is
/// self-attention; [`attend`](Self::attend) takes another sequence and a mask.
///
/// ```
/// # use sporecast::prelude::*;
/// let layer = nn::MultiheadAttention::new(32, 4).causal(true);
/// assert_eq!(layer.call(&Tensor::randn([2, 7, 32])).shape().to_vec(), [2, 7, 32]);
/// ```
#[derive(Cell, Clone, Debug)]
#[cell(layer)]
#[must_use]
pub struct MultiheadAttention {
    /// `[3 * embed_dim, embed_dim]`: the weights for queries, keys and values.
    pub in_proj_weight: Parameter,
    /// `[3 * embed_dim]`.
    pub in_proj_bias: Option<Parameter>,
    /// The projection of the result.
    pub out_proj: Dense,
    num_heads: usize,
    causal: bool,
    rotary: Option<Rotary>,
    dropout: Dropout,
    settings: CellSettings,
}

impl MultiheadAttention {
    /// `num_heads` must divide `embed_dim`. The input weights start Xavier-uniform, and the biases at 0.
    #[track_caller]
    pub fn new(embed_dim: usize, num_heads: usize) -> Self {
        const NAME: &str = "MultiheadAttention::new";
        let (joint, bound) = (embed_dim.saturating_mul(3), (1.5 / embed_dim.max(1) as f64).sqrt());
        let in_proj_weight = Parameter::new(operation(NAME, &[], || {
            let divides = num_heads > 0 && embed_dim.is_multiple_of(num_heads);
            ensure!(divides, Value, "{embed_dim} features do not divide into {num_heads} heads");
            Ok(parameter(NAME, [joint, embed_dim], Init::Uniform(bound)).value())
        }));
        let (in_proj_bias, out_bias) = (
            Some(parameter(NAME, [joint], Init::Constant(0.0))),
            Some(parameter(NAME, [embed_dim], Init::Constant(0.0))),
        );
        let out_proj = Dense::from_parameters(Dense::new(embed_dim, embed_dim).weight, out_bias);
        Self {
            in_proj_weight,
            in_proj_bias,
            out_proj,
            num_heads,
            causal: false,
            rotary: None,
            dropout: Dropout::new(0.0),
            settings: CellSettings::new(),
        }
    }

    /// Keeps the biases, or drops them.
    pub fn has_bias(self, has_bias: bool) -> Self {
        Self {
            in_proj_bias: self.in_proj_bias.filter(|_| has_bias),
            out_proj: self.out_proj.has_bias(has_bias),
            settings: self.settings.fork(),
            ..self
        }
    }

    /// Lets each position see only itself and those before it.
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, settings: self.settings.fork(), ..self }
    }

    /// Turns the queries and keys of each head by their positions.
    pub fn rotary(self, rotary: Rotary) -> Self {
        Self { rotary: Some(rotary), settings: self.settings.fork(), ..self }
    }

    /// The probability of dropping each attention weight while training.
    pub fn dropout(self, p: f64) -> Self {
        Self { dropout: Dropout::new(p), settings: self.settings.fork(), ..self }
    }

    /// Lets `query` attend to `key` and `value`. The mask broadcasts to `[batch, heads, queries, keys]`, and is as
    /// [`AttentionOptions::mask`] has it: true where a query *may* see a key.
    #[track_caller]
    pub fn attend(&self, query: &Tensor, key: &Tensor, value: &Tensor, mask: Option<&Tensor>) -> Tensor {
        let weight = self.in_proj_weight.value();
        operation("MultiheadAttention", &[query, key, value, &weight], || {
            let (weights, biases) =
                (weight.chunk(0, 3), self.in_proj_bias.as_ref().map(|bias| bias.value().chunk(0, 3)));
            let project = |part: usize, x| project(x, &weights[part], biases.as_ref().map(|biases| &biases[part]));
            let parts = [project(0, query)?, project(1, key)?, project(2, value)?];
            Ok(self.mix(self.placed(parts.map(|x| self.heads(&x, 1).select(-3, 0)), None), mask))
        })
    }

    /// An empty cache for [`attend_cached`](Self::attend_cached).
    #[track_caller]
    pub fn new_cache(&self, batch: impl Into<Dim>) -> KvCache {
        let weight = self.in_proj_weight.value();
        KvCache::new(batch, self.num_heads, weight.dim(1) / self.num_heads)
            .cast(weight.dtype().dequantized())
            .to(weight.device())
    }

    /// Self-attention for the next positions of sequences `[batch, positions, embed_dim]`, which see the earlier ones in
    /// the cache too. It also gives the cache with the new ones.
    #[track_caller]
    pub fn attend_cached(&self, x: &Tensor, cache: &KvCache) -> (Tensor, KvCache) {
        let attend = || {
            let [query, key, value] = self.placed(self.projected(x)?, Some(cache));
            let cache = cache.append(&key, &value);
            Ok((self.mix([query, cache.keys(), cache.values()], None), cache))
        };
        operation_with("MultiheadAttention", &[x], attend).unwrap_or_else(|error| {
            let failed = Tensor::failed(error);
            (failed.clone(), cache.append(&failed, &failed))
        })
    }

    /// The queries, keys and values of one sequence, each `[.., positions, heads, features]`.
    fn projected(&self, x: &Tensor) -> Result<[Tensor; 3]> {
        let (weight, bias) = (self.in_proj_weight.value(), self.in_proj_bias.as_ref().map(Parameter::value));
        let joint = self.heads(&project(x, &weight, bias.as_ref())?, 3);
        Ok([0, 1, 2].map(|part| joint.select(-3, part)))
    }

    /// Those with the heads before the positions, which follow those of the cache.
    fn placed(&self, parts: [Tensor; 3], cache: Option<&KvCache>) -> [Tensor; 3] {
        let [query, key, value] = parts.map(|x| x.transpose(-2, -3));
        let turned = |x: Tensor| {
            self.rotary.iter().fold(x, |x, rotary| match cache {
                Some(cache) => rotary.apply_at(&x, &cache.next_positions(x.dim(-2))),
                None => rotary.apply(&x, 0),
            })
        };
        [turned(query), turned(key), value]
    }

    /// `[.., positions, parts * embed_dim]` as `[.., positions, parts, heads, features]`.
    fn heads(&self, x: &Tensor, parts: usize) -> Tensor {
        let inner = [parts.into(), self.num_heads.into(), x.dim(-1) / parts / self.num_heads];
        x.reshape([&x.shape()[..x.rank().saturating_sub(1)], &inner].concat())
    }

    fn mix(&self, [query, key, value]: [Tensor; 3], mask: Option<&Tensor>) -> Tensor {
        let options = AttentionOptions::new().causal(self.causal).dropout(self.dropout.probability());
        let mixed = ops::attention(&query, &key, &value, &mask.into_iter().fold(options, AttentionOptions::mask));
        self.out_proj.call(&mixed.transpose(-2, -3).flatten(-2, -1))
    }
}

fn project(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let (shape, features) = (&x.ty()?.shape, weight.dim(1));
    let fits = shape.len() >= 2 && x.dim(-1) == features;
    ensure!(fits, Shape, "a sequence must be [.., positions, {features}], not {}", show(shape));
    Ok(affine(x, weight, bias))
}

impl Construct for MultiheadAttention {
    #[track_caller]
    fn construct(&self, x: &Tensor) -> Tensor {
        let weight = self.in_proj_weight.value();
        operation("MultiheadAttention", &[x, &weight], || Ok(self.mix(self.placed(self.projected(x)?, None), None)))
    }
}
