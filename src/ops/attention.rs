//! Scaled dot-product attention.

use super::heavy::{self, Attention, PagedAttention};
use super::operand::{broadcast, expand, promote};
use super::precision::Operations;
use super::random::next_dropout;
use super::split::beside;
use super::where_;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::shape::{Size, Sizes, product};
use crate::tensor::{Tensor, operation};

/// Settings for [`attention`]. By default every query sees every key.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct AttentionOptions {
    causal: bool,
    window: Option<usize>,
    has_grouped_keys: bool,
    mask: Option<Tensor>,
    scale: Option<f64>,
    dropout: f64,
}

impl AttentionOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets the last query see every key, and each earlier query one key fewer. With fewer queries than keys, as
    /// with a key-value cache, the queries are thus the latest positions.
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Makes it causal, and lets each query see only so many keys: its own position's and those just before.
    #[doc(alias = "sliding_window")]
    pub fn window(self, window: usize) -> Self {
        Self { window: Some(window), ..self }
    }

    /// Lets keys and values have fewer heads than the queries, on the third axis from the end. Each of their heads then serves an
    /// equal run of the queries' heads, and is not copied.
    #[doc(alias = "enable_gqa")]
    pub fn grouped_keys(self, has_grouped_keys: bool) -> Self {
        Self { has_grouped_keys, ..self }
    }

    /// A mask that broadcasts to `[.., queries, keys]`: bools that are true where a query *may* see a key, or floats
    /// that are added to the scores.
    pub fn mask(self, mask: &Tensor) -> Self {
        Self { mask: Some(mask.clone()), ..self }
    }

    /// The factor of the scores, in place of `1 / sqrt(features)`.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// The probability of dropping each weight.
    pub fn dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }
}

/// `softmax(query · keyᵀ * scale + mask) · value`, without ever holding all the scores.
///
/// The operands are `[.., queries, features]`, `[.., keys, features]` and `[.., keys, value features]`, and the axes
/// in front broadcast. A query that sees no key gets zeros.
///
/// ```
/// # use sporecast::prelude::*;
/// let x = Tensor::randn([2, 4, 10, 16]); // batch, heads, positions, features
/// let mixed = ops::attention(&x, &x, &x, &ops::AttentionOptions::new().causal(true));
/// assert_eq!(mixed.shape().to_vec(), [2, 4, 10, 16]);
/// ```
#[doc(alias = "scaled_dot_product_attention")]
#[track_caller]
pub fn attention(query: &Tensor, key: &Tensor, value: &Tensor, options: &AttentionOptions) -> Tensor {
    let cast = [query, key, value].map(|tensor| tensor.autocast(Operations::Attention));
    let [query, key, value] = cast.each_ref().map(|tensor| &**tensor);
    let operands: Vec<_> = [query, key, value].into_iter().chain(&options.mask).collect();
    operation("attention", &operands, || {
        if options.has_grouped_keys {
            return in_groups([query, key, value], options);
        }
        let mut batch = Sizes::new();
        for x in [query, key, value] {
            let shape = &x.ty()?.shape;
            ensure!(shape.len() >= 2, Shape, "queries, keys and values each need axes of positions and of features");
            batch = broadcast(&batch, &shape[..shape.len() - 2])?;
        }
        let dtype = promote(promote(query.dtype(), key.dtype())?, value.dtype())?;
        attend([query, key, value], if dtype.is_float() { dtype } else { DType::F32 }, &batch, options)
    })
}

/// Gives each group of heads an axis, along which the keys and values broadcast.
fn in_groups([query, key, value]: [&Tensor; 3], options: &AttentionOptions) -> Result<Tensor> {
    ensure!(
        [query, key, value].iter().all(|x| x.rank() >= 3),
        Shape,
        "grouped keys need an axis of heads before the positions"
    );
    let (heads, key_heads) = (query.dim(-3), key.dim(-3));
    let divides = key_heads > 0 && heads % key_heads == 0 && value.dim(-3) == key_heads;
    ensure!(
        divides,
        Shape,
        "{key_heads} heads of keys and {} of values do not divide {heads} heads of queries",
        value.dim(-3)
    );
    let grouped = |x: &Tensor| match x.rank() {
        ..3 => x.clone(),
        _ if x.dim(-3) == heads => x.unflatten(-3, (key_heads, heads / key_heads)),
        _ => x.unflatten(-3, (1, 1)),
    };
    let options =
        AttentionOptions { has_grouped_keys: false, mask: options.mask.as_ref().map(grouped), ..options.clone() };
    Ok(attention(&grouped(query), &key.unsqueeze(-3), &value.unsqueeze(-3), &options).flatten(-4, -3))
}

impl AttentionOptions {
    fn checked_window(&self) -> Result<Option<u64>> {
        ensure!(self.window != Some(0), Value, "a window must hold at least one key");
        Ok(self.window.map(|window| window as u64))
    }

    /// These options for attention over a pool of pages, with so many features in a head.
    pub(crate) fn paged(&self, features: usize, page_len: usize) -> Result<PagedAttention> {
        ensure!(
            self.mask.is_none() && self.dropout == 0.0,
            Value,
            "attention over a paged cache takes no mask and no dropout"
        );
        let scale = self.scale.unwrap_or_else(|| (features.max(1) as f64).sqrt().recip());
        Ok(PagedAttention { scale, window: self.checked_window()?.unwrap_or(u64::MAX), page_len })
    }
}

fn attend(
    [query, key, value]: [&Tensor; 3],
    dtype: DType,
    batch: &[Size],
    options: &AttentionOptions,
) -> Result<Tensor> {
    let (heads, items) = batch.split_last().unwrap_or((&Size::ONE, &[]));
    let batched = |matrix: [Size; 2]| batch.iter().cloned().chain(matrix).collect::<Sizes>();
    let with_four_axes = |x: &Tensor, matrix: [Size; 2]| {
        let x = expand(&beside(x, [query, key, value])?.accumulable(dtype), &batched(matrix.clone()))?;
        x.reshaped([product(items), heads.clone()].into_iter().chain(matrix))
    };
    let with_heads = |x: &Tensor| with_four_axes(x, [x.axis(-2)?.1, x.axis(-1)?.1]);
    let mut operands = vec![with_heads(query)?, with_heads(key)?, with_heads(value)?];
    if let Some(mask) = &options.mask {
        ensure!(
            !mask.dtype().is_integer(),
            DType,
            "the mask must be bool or float, not {}; cast it first",
            mask.dtype()
        );
        let mask = if mask.dtype() == DType::Bool { where_(mask, 0.0, f64::NEG_INFINITY) } else { mask.clone() };
        operands.push(with_four_axes(&mask, [query.axis(-2)?.1, key.axis(-2)?.1])?);
    }
    let scale = match (options.scale, query.dim(-1).max(1).size()?) {
        (Some(scale), _) => scale,
        (None, Size::Const(features)) => (features as f64).sqrt().recip(),
        (None, _) => {
            let features =
                super::Side::Size(query.dim(-1).max(1)).expanded(dtype.widened(), &[], query.device())?.rsqrt();
            operands[0] = operands[0].widened() * features;
            1.0
        }
    };
    let (dropout, state) = next_dropout(options.dropout, &operands[..3])?.unzip();
    operands.extend(state);
    let (causal, window) = (options.causal || options.window.is_some(), options.checked_window()?);
    let mixed = heavy::apply(Attention { scale, causal, window, dropout }, dtype, &Vec::from_iter(&operands))?;
    mixed.reshaped(batched([query.axis(-2)?.1, value.axis(-1)?.1]))
}
