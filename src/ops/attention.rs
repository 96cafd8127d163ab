//! Scaled dot-product attention.

use super::heavy::{self, Attention};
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
    let cast = [query, key, value].map(|own| own.autocast(Operations::Attention));
    let [query, key, value] = cast.each_ref().map(|own| &**own);
    let operands: Vec<_> = [query, key, value].into_iter().chain(&options.mask).collect();
    operation("attention", &operands, || {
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
    let own = |x: &Tensor| with_four_axes(x, [x.axis(-2)?.1, x.axis(-1)?.1]);
    let mut operands = vec![own(query)?, own(key)?, own(value)?];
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
    let mixed = heavy::apply(Attention { scale, causal: options.causal, dropout }, dtype, &Vec::from_iter(&operands))?;
    mixed.reshaped(batched([query.axis(-2)?.1, value.axis(-1)?.1]))
}
