//! The `com.microsoft` operators for attention and rotary embeddings.

use super::attention::{Scores, after_past, distances, join_heads, rotate, rotate_input, split_heads};
use super::call::{Call, Setting, operators};
use super::indexing::along;
use super::qlinear::scaled_product;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::io::onnx::body::Node;
use crate::ops::{self, where_};
use crate::shape::Dim;
use crate::tensor::Tensor;

/// These operators keep gaining inputs and attributes. For each: the inputs that are supported, and the attributes, between spaces.
const KNOWN: &[(&str, usize, &str)] = &[
    ("Attention", 6, "num_heads scale mask_filter_value unidirectional qkv_hidden_sizes"),
    (
        "GroupQueryAttention",
        12,
        "num_heads kv_num_heads scale softcap causal local_window_size do_rotary rotary_interleaved smooth_softmax q_norm_epsilon k_norm_epsilon qk_norm_epsilon",
    ),
    ("MatMulNBits", 6, "K N bits block_size accuracy_level"),
    ("MultiHeadAttention", 8, "num_heads scale mask_filter_value unidirectional"),
    ("QAttention", 9, "num_heads scale mask_filter_value unidirectional"),
    ("RotaryEmbedding", 4, "num_heads interleaved rotary_embedding_dim scale"),
];

pub(super) fn missing_features(node: &Node) -> Vec<String> {
    let Some((_, inputs, attributes)) = KNOWN.iter().find(|(name, ..)| *name == node.op_type) else {
        return Vec::new();
    };
    let is_off = |setting: &Setting| match setting {
        Setting::Integers(integers) => *integers == [0],
        Setting::Texts(texts) => *texts == ["NONE"],
        _ => false,
    };
    let unknown = node
        .settings
        .iter()
        .filter(|(name, setting)| !is_off(setting) && !attributes.split(' ').any(|known| known == *name));
    let further = node.inputs.iter().enumerate().skip(*inputs).filter(|(_, name)| !name.is_empty());
    unknown.map(|(name, _)| format!("`{name}`")).chain(further.map(|(at, _)| format!("its input {at}"))).collect()
}

/// Attention with ONNX Runtime's mask of keys: their ends, their ends and then starts, or 0 and 1 for each.
fn attend(
    call: &Call,
    [query, key, value]: [&Tensor; 3],
    mask: Option<Tensor>,
    bias: Option<Tensor>,
) -> Result<Tensor> {
    let (mut scores, batch, keys) = (Scores { bias, ..Scores::of(call) }, query.dim(0), query.counting(key.dim(2)));
    if let Some(mask) = mask {
        let bound = |half: usize| along(&mask.narrow(0, batch * half, batch), 0, 4);
        let is_kept = match mask.rank() {
            1 if mask.dim(0) == batch => keys.lt(bound(0)),
            1 if mask.dim(0) == batch * 2 => keys.lt(bound(0)) & keys.ge(bound(1)),
            2 => mask.gt(0).unsqueeze(1).unsqueeze(1),
            3 => mask.gt(0).unsqueeze(1),
            _ => return Err(crate::error::error!(Shape, "a mask of the shape {} is not supported", mask.shape())),
        };
        scores.add(where_(&is_kept, 0.0, call.float("mask_filter_value", -10000.0)));
    }
    scores.is_causal = call.flag("unidirectional");
    Ok(join_heads(&scores.attend([query, key, value])))
}

/// From the projections of queries, keys and values side by side. The past and the present are keys and values, stacked.
fn self_attention(call: &Call, projected: Tensor, [mask, past, bias]: [usize; 3]) -> Result<[Tensor; 2]> {
    let (heads, third) = (call.count("num_heads")?, projected.dim(2) / 3);
    let sizes =
        call.list("qkv_hidden_sizes").map_or(vec![third; 3], |sizes| sizes.iter().copied().map(Dim::from).collect());
    ensure!(sizes.len() == 3, Format, "its `qkv_hidden_sizes` must be three numbers");
    let (parts, past) = (projected.into_checked()?.split(2, sizes), call.optional(past)?);
    let [query, key, value] = [0, 1, 2].map(|at| {
        let new = split_heads(&parts[at], heads);
        past.iter().filter(|_| at > 0).fold(new, |new, past| ops::concat(&[past.select(0, at - 1), new], 2))
    });
    let mixed = attend(call, [&query, &key, &value], call.optional(mask)?, call.optional(bias)?)?;
    Ok([mixed, if call.wants(1) { ops::stack(&[key, value], 0) } else { key }])
}

fn plain_attention(call: &Call) -> Result<[Tensor; 2]> {
    let product = call.ranked(0, 3)?.matmul(&call.x(1)?);
    self_attention(call, call.optional(2)?.iter().fold(product, |product, bias| product + bias), [3, 4, 5])
}

fn quantized_attention(call: &Call) -> Result<[Tensor; 2]> {
    let [x, weight] =
        [(call.ranked(0, 3)?, call.x(3)?, call.optional(6)?), (call.x(1)?, call.x(4)?, call.optional(7)?)];
    self_attention(call, scaled_product(x, weight, call.optional(2)?)?, [5, 8, usize::MAX])
}

fn multi_head(call: &Call) -> Result<[Tensor; 3]> {
    let (heads, first, bias) = (call.count("num_heads")?, call.x(0)?, call.optional(3)?);
    // Five axes are `[batch, positions, heads, parts, features]`.
    let part = |x: &Tensor, at: usize| x.select(3, at).flatten(2, 3);
    let parts = match call.optional(1)? {
        None => [0, 1, 2].map(|at| part(&first, at)),
        Some(both) if both.rank() == 5 => [first, part(&both, 0), part(&both, 1)],
        Some(key) => [first, key, call.x(2)?],
    };
    let width = parts[0].dim(2);
    let [query, key, value] = [0, 1, 2].map(|at| match &parts[at] {
        split if split.rank() == 4 => split.clone(),
        x => split_heads(&bias.iter().fold(x.clone(), |x, bias| bias.narrow(0, width * at, x.dim(2)) + x), heads),
    });
    let (key, value) = (after_past(call, 6, key)?, after_past(call, 7, value)?);
    Ok([attend(call, [&query, &key, &value], call.optional(4)?, call.optional(5)?)?, key, value])
}

/// Each sequence has a length of its own. The past may have room for the new positions already, and otherwise grows.
fn grouped_query(call: &Call) -> Result<[Tensor; 3]> {
    let (heads, key_heads, given) = (call.count("num_heads")?, call.count("kv_num_heads")?, call.ranked(0, 3)?);
    let [mut query, mut key, value] = match call.optional(1)? {
        Some(key) => [split_heads(&given, heads), split_heads(&key, key_heads), split_heads(&call.x(2)?, key_heads)],
        None => {
            let all = split_heads(&given, Dim::from(key_heads) * 2 + heads);
            [
                all.narrow(1, 0, heads),
                all.narrow(1, heads, key_heads),
                all.narrow(1, Dim::from(heads) + key_heads, key_heads),
            ]
        }
    };
    let (len, total, lengths) =
        (given.dim(1), call.size(6, "total_sequence_length")?, call.x(5)?.cast(DType::I64).flatten(0, -1) + 1);
    // A first prompt is padded on the right, so a shorter one starts at 0 too.
    let starts = (&lengths - len).maximum(0);
    if call.flag("do_rotary") {
        let positions = call.optional(9)?.unwrap_or_else(|| starts.unsqueeze(1) + given.counting(len));
        let angles = [call.x(7)?, call.x(8)?].map(|table| table.index_select(0, &positions));
        let turn = |x: Tensor| rotate(&x.into_checked()?, angles.clone(), call.flag("rotary_interleaved"));
        (query, key) = (turn(query)?, turn(key)?);
    }
    let present = |at, new: Tensor| {
        let past = call.optional(at)?.unwrap_or_else(|| new.narrow(2, 0, 0));
        let (old, places) = (past.dim(2), new.counting(total.max(past.dim(2))));
        let offsets = &places - starts.unsqueeze(1);
        // Each head's rows are the old ones, the new ones, and one of zeros.
        let sources = where_(&offsets.lt(0), &places, offsets.minimum(len) + old).unsqueeze(1);
        let table = ops::concat(&[past, new.clone(), new.narrow(2, 0, 0).pad_axis(2, [0.into(), 1.into()], 0)], 2);
        let firsts = (new.counting(new.dim(0) * key_heads) * table.dim(2)).reshape((new.dim(0), key_heads, 1));
        table.flatten(0, 2).index_select(0, &(firsts + sources)).into_checked()
    };
    let (key, value) = (present(3, key)?, present(4, value)?);
    ops::require(&lengths.le(total), "`seqlens_k` must be below `total_sequence_length`")?;
    let mut scores = Scores { sinks: call.optional(11)?, ..Scores::of(call) };
    if call.int("smooth_softmax", 0) == 1 && scores.sinks.is_none() {
        scores.sinks = Some(given.zeros_shaped(1));
    }
    scores.bias = call.optional(10)?.map(|bias| bias.narrow(-1, 0, total));
    let (distances, window) = (distances(&query, total, along(&starts, 0, 4)), call.int("local_window_size", -1));
    scores.allow(if call.int("causal", 1) != 0 {
        distances.ge(0)
    } else {
        given.counting(total).lt(along(&lengths, 0, 4))
    });
    if window >= 0 {
        scores.allow(distances.lt(window));
    }
    Ok([join_heads(&scores.attend([&query, &key.narrow(2, 0, total), &value.narrow(2, 0, total)])), key, value])
}

/// One position alone is that of the first token.
fn rotary(call: &Call) -> Result<Tensor> {
    let (x, positions, cos) = (call.x(0)?, call.x(1)?, call.ranked(2, 2)?);
    let positions = if positions.rank() < 2 { positions.reshape(()) + x.counting(x.dim(-2)) } else { positions };
    let heads =
        || Ok(if call.flag("num_heads") { call.count("num_heads")?.into() } else { x.dim(2) / (cos.dim(1) * 2) });
    rotate_input(call, heads, [&cos, &call.x(3)?].map(|table| table.index_select(0, &positions)))
}

operators! {
    |c| one {
        "RotaryEmbedding" => rotary(c)?,
    }
    many {
        "Attention" => plain_attention(c)?,
        "GroupQueryAttention" => grouped_query(c)?,
        "MultiHeadAttention" => multi_head(c)?,
        "QAttention" => quantized_attention(c)?,
    }
}
