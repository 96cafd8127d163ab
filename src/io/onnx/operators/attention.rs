//! ONNX's attention, linear attention and rotary embeddings. Heads are `[batch, heads, positions, features]`.

use super::call::{Call, operators};
use super::indexing::along;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ops::heavy::{self, Rotate};
use crate::ops::{self, AttentionOptions, where_};
use crate::shape::Dim;
use crate::tensor::Tensor;
use crate::transform::scan;

/// From `[batch, positions, heads * features]`.
pub(super) fn split_heads(x: &Tensor, heads: impl Into<Dim>) -> Tensor {
    let heads = heads.into();
    x.unflatten(2, (heads, x.dim(2) / heads)).transpose(1, 2)
}

pub(super) fn join_heads(x: &Tensor) -> Tensor {
    x.transpose(1, 2).flatten(2, 3)
}

/// What happens to the scores of queries and keys.
#[derive(Default)]
pub(super) struct Scores {
    pub scale: Option<f64>,
    /// There is none if it is 0.
    pub cap: f64,
    pub bias: Option<Tensor>,
    pub allowed: Option<Tensor>,
    /// Whether the last query sees every key, and each earlier one a key fewer.
    pub is_causal: bool,
    /// For each head, the score of one more key, which has no value.
    pub sinks: Option<Tensor>,
}

impl Scores {
    /// With the scale and the cap of a node.
    pub fn of(call: &Call) -> Self {
        Self {
            scale: Some(call.float("scale", 0.0)).filter(|&scale| scale != 0.0),
            cap: call.float("softcap", 0.0),
            ..Self::default()
        }
    }

    pub fn allow(&mut self, mask: Tensor) {
        self.allowed = Some(self.allowed.iter().fold(mask, |mask, earlier| mask & earlier));
    }

    pub fn add(&mut self, bias: Tensor) {
        self.bias = Some(self.bias.iter().fold(bias, |bias, earlier| bias + earlier));
    }

    fn mask(&self) -> Option<Tensor> {
        match (&self.allowed, &self.bias) {
            (Some(allowed), Some(bias)) => Some(where_(allowed, bias, f64::NEG_INFINITY)),
            (allowed, bias) => allowed.clone().or(bias.clone()),
        }
    }

    pub fn attend(mut self, [query, key, value]: [&Tensor; 3]) -> Tensor {
        if self.cap > 0.0 || self.sinks.is_some() {
            let [.., weights] = self.stages(query, key);
            return weights.matmul(&repeated(value, query.dim(1)).widened()).cast(query.dtype());
        }
        let mut options = AttentionOptions::new().causal(self.is_causal).grouped_keys(query.dim(1) != key.dim(1));
        options = self.scale.into_iter().fold(options, AttentionOptions::scale);
        ops::attention(query, key, value, &self.mask().iter().fold(options, AttentionOptions::mask)).cast(query.dtype())
    }

    /// The scores as they are, capped, and masked, and then the weights.
    pub fn stages(&mut self, query: &Tensor, key: &Tensor) -> [Tensor; 4] {
        if std::mem::take(&mut self.is_causal) {
            self.allow(distances(query, key.dim(2), key.dim(2) - query.dim(2)).ge(0));
        }
        let products = query.widened().matmul(&repeated(key, query.dim(1)).widened().t());
        let plain = products * self.scale.unwrap_or_else(|| (query.dim(3).get() as f64).sqrt().recip());
        let capped = if self.cap > 0.0 { (&plain / self.cap).tanh() * self.cap } else { plain.clone() };
        let biased = self.bias.iter().fold(capped.clone(), |scores, bias| scores + bias);
        let masked = self.allowed.iter().fold(biased, |scores, allowed| where_(allowed, scores, f64::NEG_INFINITY));
        let with_sink = |scores: Tensor, sinks: &Tensor| {
            ops::concat(
                &[
                    &scores,
                    &along(sinks, 0, 3).cast(scores.dtype()).broadcast_to([&scores.shape()[..3], &[1.into()]].concat()),
                ],
                3,
            )
        };
        let all = self.sinks.iter().fold(masked.clone(), with_sink);
        let is_blind = all.eq(f64::NEG_INFINITY).all_keepdim(3);
        let weights = all.masked_fill(&is_blind, 0).softmax(3).masked_fill(&is_blind, 0).narrow(3, 0, key.dim(2));
        [plain, capped, masked, weights]
    }
}

/// Each head for a run of so many in all.
fn repeated(x: &Tensor, heads: Dim) -> Tensor {
    x.repeat_interleave(1, heads / x.dim(1))
}

/// How far each key lies before each query, if the first query has this position.
pub(super) fn distances(query: &Tensor, keys: Dim, first: impl ops::Operand) -> Tensor {
    query.counting(query.dim(2)).unsqueeze(1) + first - query.counting(keys)
}

/// After the past that an operand has, if there is one.
pub(super) fn after_past(call: &Call, at: usize, x: Tensor) -> Result<Tensor> {
    Ok(call.optional(at)?.map_or_else(|| x.clone(), |past| ops::concat(&[&past, &x], 2)))
}

fn attention(call: &Call) -> Result<Vec<Tensor>> {
    let is_packed = call.x(0)?.rank() == 3;
    let heads = |at, name| {
        if is_packed { Ok(split_heads(&call.ranked(at, 3)?, call.count(name)?)) } else { call.ranked(at, 4) }
    };
    let (query, new_keys) = (heads(0, "q_num_heads")?, heads(1, "kv_num_heads")?);
    let (key, value) =
        (after_past(call, 4, new_keys.clone())?.into_checked()?, after_past(call, 5, heads(2, "kv_num_heads")?)?);
    let (mut scores, keys, past) = (Scores::of(call), key.dim(2), key.dim(2) - new_keys.dim(2));
    scores.scale = call.has("scale").then(|| call.float("scale", 0.0));
    if let Some(mask) = call.optional(3)? {
        let missing = [(0, (keys - mask.dim(-1)).max(0))];
        match mask.dtype() {
            DType::Bool => scores.allow(mask.pad(&missing, false)),
            dtype => scores
                .add(mask.cast(if dtype.is_float() { dtype } else { query.dtype() }).pad(&missing, f64::NEG_INFINITY)),
        }
    }
    let lengths = call.optional(6)?.map(|lengths| along(&lengths, 0, 4));
    let distances = lengths
        .as_ref()
        .map_or_else(|| distances(&query, keys, past), |lengths| distances(&query, keys, lengths - query.dim(2)));
    scores.is_causal = call.flag("is_causal") && lengths.is_none() && new_keys.dim(2) == query.dim(2);
    let ahead = if call.flag("is_causal") && !scores.is_causal { 0 } else { call.int("right_window_size", -1) };
    let behind = call.int("left_window_size", -1);
    let limits = [
        lengths.map(|lengths| query.counting(keys).lt(lengths)),
        (ahead >= 0).then(|| distances.ge(-ahead)),
        (behind >= 0).then(|| distances.le(behind)),
    ];
    limits.into_iter().flatten().for_each(|mask| scores.allow(mask));
    let stage = usize::try_from(call.int("qk_matmul_output_mode", 0)).ok().filter(|&stage| stage < 4).unwrap_or(0);
    let shown = call.wants(3).then(|| scores.stages(&query, &key)[stage].cast(query.dtype()));
    let mixed = scores.attend([&query, &key, &value]);
    Ok([if is_packed { join_heads(&mixed) } else { mixed }, key, value].into_iter().chain(shown).collect())
}

/// Turns the first features of each head by cosines and sines `[batch, positions, pairs]`.
pub(super) fn rotate(x: &Tensor, angles: [Tensor; 2], interleaved: bool) -> Result<Tensor> {
    let (wide, turned) = (x.widened().transpose(1, 2), angles[0].dim(-1) * 2);
    let shape = [&wide.shape()[..3], &[turned / 2]].concat();
    let [cos, sin] = angles.map(|table| table.cast(wide.dtype()).unsqueeze(-2).broadcast_to(&shape));
    let front = heavy::apply(
        Rotate { interleaved },
        wide.dtype(),
        &[&wide.narrow(3, 0, turned).into_checked()?, &cos.into_checked()?, &sin.into_checked()?],
    )?;
    let whole =
        if turned == x.dim(3) { front } else { ops::concat(&[front, wide.narrow(3, turned, x.dim(3) - turned)], 3) };
    Ok(whole.transpose(1, 2).cast(x.dtype()))
}

/// `heads` is for an input of three axes.
pub(super) fn rotate_input(call: &Call, heads: impl FnOnce() -> Result<Dim>, angles: [Tensor; 2]) -> Result<Tensor> {
    let is_packed = call.x(0)?.rank() == 3;
    let x = if is_packed { split_heads(&call.x(0)?, heads()?).into_checked()? } else { call.ranked(0, 4)? };
    let turned = if call.flag("rotary_embedding_dim") { call.int("rotary_embedding_dim", 0).into() } else { x.dim(3) };
    let result = rotate(&x, angles.map(|table| table.narrow(-1, 0, turned / 2)), call.flag("interleaved"))?;
    Ok(if is_packed { join_heads(&result) } else { result })
}

fn rotary(call: &Call) -> Result<Tensor> {
    let positions = call.optional(3)?;
    let angles = [call.x(1)?, call.x(2)?]
        .map(|table| positions.iter().fold(table, |table, positions| table.index_select(0, positions)));
    rotate_input(call, || Ok(call.count("num_heads")?.into()), angles)
}

fn linear_attention(call: &Call) -> Result<Vec<Tensor>> {
    let (given, key_heads) = (call.ranked(0, 3)?, call.count("kv_num_heads")?);
    let state_heads = if call.flag("v_num_heads") { call.count("v_num_heads")? } else { key_heads };
    let heads = Dim::from(call.count("q_num_heads")?.max(state_heads));
    let split = |x: Tensor, count: Dim| split_heads(&x.widened(), count);
    let query = repeated(&split(given.clone(), call.count("q_num_heads")?.into()), heads);
    let (key, value) = (
        repeated(&split(call.ranked(1, 3)?, key_heads.into()), state_heads.into()),
        split(call.ranked(2, 3)?, state_heads.into()),
    );
    let rule = call.choice("update_rule", &["gated_delta", "linear", "gated", "delta"])?;
    let (decay, rate) = (call.optional(4)?, call.optional(5)?);
    let fits = decay.is_some() == rule.starts_with("gated") && rate.is_some() == rule.ends_with("delta");
    ensure!(fits, Format, "its decay and beta do not fit the rule `{rule}`");
    let (decay, rate) =
        (decay.map(|decay| split(decay, state_heads.into()).exp()), rate.map(|rate| split(rate.clone(), rate.dim(2))));
    let past =
        call.optional(3)?.unwrap_or_else(|| given.zeros_shaped((given.dim(0), state_heads, key.dim(3), value.dim(3))));
    // The rows are `[batch, heads, 1, features]`.
    let rows = |x: &Tensor| x.permute([2, 0, 1, 3]).unsqueeze(3);
    let inputs = ([&query, &key, &value].map(rows), decay.as_ref().map(rows), rate.as_ref().map(rows));
    let (last, (outputs, states)) = scan(past.widened(), &inputs, |state, ([query, key, value], decay, rate)| {
        let state = decay.iter().fold(state, |state, decay| state * decay.t());
        let news = rate.iter().fold(value, |value, rate| rate * (value - key.matmul(&state)));
        let state = state + key.t() * news;
        (state.clone(), (query.matmul(&repeated(&state, heads)), call.wants(2).then_some(state)))
    });
    let scale = Scores::of(call).scale.unwrap_or_else(|| (key.dim(3).get() as f64).sqrt().recip());
    let outputs = (outputs * scale).transpose(0, 1).flatten(2, 4).cast(given.dtype());
    Ok([outputs, last.cast(past.dtype())]
        .into_iter()
        .chain(states.map(|states| states.transpose(0, 1).cast(past.dtype())))
        .collect())
}

operators! {
    |c| one {
        "RotaryEmbedding" => rotary(c)?,
    }
    many {
        "Attention" => attention(c)?,
        "LinearAttention" => linear_attention(c)?,
    }
}
