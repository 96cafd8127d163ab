//! The keys and values of the positions so far.

use crate::error::ensure;
use crate::ir::Op;
use crate::tensor::{Tensor, apply, operation};
use crate::{Argument, DType, Device, Dim, Output};

/// The keys and values that one attention layer has seen, for generating a sequence a few positions at a time.
///
/// Like a tensor it is a value: [`append`](Self::append) gives a longer cache and leaves this one as it is. The longer
/// one takes the room behind this one's elements, so only the new positions are copied, but for a move each time that
/// the room is used up. Its length is a size like any other, and compiled code serves every one.
///
/// ```
/// # use sporecast::prelude::*;
/// #[jit]
/// fn step(layer: &nn::MultiheadAttention, x: &Tensor, cache: &nn::KvCache) -> (Tensor, nn::KvCache) {
///     layer.attend_cached(x, cache)
/// }
///
/// let layer = nn::MultiheadAttention::new(16, 2).causal(true);
/// let (mut x, mut cache) = step(&layer, &Tensor::randn([1, 5, 16]), &layer.new_cache(1));
/// for _ in 0..20 {
///     (x, cache) = step(&layer, &x.narrow(1, -1, 1), &cache);
/// }
/// assert_eq!(cache.len().get(), 25);
/// ```
#[derive(Argument, Output, Clone, Debug)]
pub struct KvCache {
    /// Both are `[positions, batch, heads, features]`.
    keys: Tensor,
    values: Tensor,
    /// The position of the first, an `i64`, once the cache has been sliced.
    start: Option<Tensor>,
}

impl KvCache {
    /// An empty cache of `f32`s on the default device.
    #[track_caller]
    pub fn new(batch: impl Into<Dim>, heads: impl Into<Dim>, features: impl Into<Dim>) -> Self {
        let shape = (0, batch.into(), heads.into(), features.into());
        Self { keys: Tensor::zeros(shape), values: Tensor::zeros(shape), start: None }
    }

    /// The number of positions.
    pub fn len(&self) -> Dim {
        self.keys.dim(0)
    }

    /// The `i64` positions of the next `count` tokens, for [`Rotary::apply_at`](super::Rotary::apply_at). They follow those
    /// in the cache, even if earlier ones have been [sliced](Self::slice) off.
    #[track_caller]
    pub fn next_positions(&self, count: impl Into<Dim>) -> Tensor {
        operation("KvCache::next_positions", &[&self.keys], || {
            Ok(self.start.iter().fold(self.keys.counting(count) + self.len(), |positions, start| positions + start))
        })
    }

    /// `[batch, heads, positions, features]`, as [`ops::attention`](crate::ops::attention) takes them.
    #[track_caller]
    pub fn keys(&self) -> Tensor {
        self.keys.permute([1, 2, 0, 3])
    }

    /// In the same form.
    #[track_caller]
    pub fn values(&self) -> Tensor {
        self.values.permute([1, 2, 0, 3])
    }

    /// With more positions, `[batch, heads, positions, features]`, which are cast to the cache's type.
    #[track_caller]
    #[must_use]
    pub fn append(&self, keys: &Tensor, values: &Tensor) -> Self {
        Self { keys: appended(&self.keys, keys), values: appended(&self.values, values), start: self.start.clone() }
    }

    /// The sequences of the batch at these indices, as a beam search needs.
    #[track_caller]
    #[must_use]
    pub fn index_select(&self, indices: &Tensor) -> Self {
        Self {
            keys: self.keys.index_select(1, indices),
            values: self.values.index_select(1, indices),
            start: self.start.clone(),
        }
    }

    /// A range of the positions. They keep their numbers, and the next token follows the last that is kept.
    #[track_caller]
    #[must_use]
    pub fn slice(&self, range: impl crate::ops::SliceRange + Clone) -> Self {
        let dropped = range.clone().bounds().0.map(|first| {
            operation("KvCache::slice", &[&self.keys], || {
                let count = self.len() - self.keys.slice(0, first..).dim(0);
                Ok(self.start.clone().unwrap_or_else(|| self.keys.counting(0).zeros_shaped(())) + count)
            })
        });
        let (keys, values) = (self.keys.slice(0, range.clone()), self.values.slice(0, range));
        Self { keys, values, start: dropped.or_else(|| self.start.clone()) }
    }

    /// The same in another type.
    #[track_caller]
    #[must_use]
    pub fn cast(&self, dtype: DType) -> Self {
        Self { keys: self.keys.cast(dtype), values: self.values.cast(dtype), start: self.start.clone() }
    }

    /// The same on `device`.
    #[track_caller]
    #[must_use]
    pub fn to(&self, device: Device) -> Self {
        let start = self.start.as_ref().map(|start| start.to(device));
        Self { keys: self.keys.to(device), values: self.values.to(device), start }
    }
}

#[track_caller]
fn appended(old: &Tensor, new: &Tensor) -> Tensor {
    operation("KvCache::append", &[old, new], || {
        let (shape, given) = (old.shape(), new.shape());
        let fits = given.len() == 4 && given == [shape[1], shape[2], given[2], shape[3]];
        ensure!(fits, Shape, "the cache takes [{}, {}, positions, {}], not {given}", shape[1], shape[2], shape[3]);
        apply(Op::Append, &[old, &new.cast(old.dtype()).permute([2, 0, 1, 3])])
    })
}
