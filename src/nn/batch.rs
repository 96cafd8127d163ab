//! What a language model is called with. One `construct` then serves training and serving.

use crate::cell::state::is_written;
use crate::error::{Result, ensure, error};
use crate::ir::Op;
use crate::ops::{self, AttentionOptions, heavy};
use crate::shape::guards::current_trace;
use crate::tensor::{Tensor, apply, operation};
use crate::{Argument, DType, Parameter, jit};

/// The positions in a page of a [`PagedCache`](super::PagedCache).
pub(super) const PAGE_LEN: usize = 16;

/// The tokens of one call of a causal language model, and what its attention needs to know of them.
///
/// [`new`](Self::new) makes one of whole sequences, for training. [`PagedCache::step`](super::PagedCache::step) makes one of the next tokens of
/// several sequences, in one list.
///
/// ```
/// # use sporecast::prelude::*;
/// #[jit]
/// struct Model {
///     embed: nn::Embedding,
///     attention: nn::GroupedQueryAttention,
///     head: nn::Dense,
/// }
///
/// impl Construct<nn::Batch> for Model {
///     fn construct(&self, batch: &nn::Batch) -> Tensor {
///         let x = self.embed.call(batch.tokens());
///         let x = &x + self.attention.call(&(x.clone(), batch.layer(0)));
///         self.head.call(&batch.last_positions(&x))
///     }
/// }
///
/// let (embed, head) = (nn::Embedding::new(100, 32), nn::Dense::new(32, 100));
/// let model = Model { embed, attention: nn::GroupedQueryAttention::new(32, 4, 2, 8), head };
/// let whole = model.call(&nn::Batch::new(&Tensor::from_vec(vec![5, 6, 7], [1, 3])));
///
/// let mut cache = nn::PagedCache::new(1, 2, 8, 64);
/// let sequence = cache.join();
/// cache.step(&[(sequence, &[5, 6])], |batch| model.call(batch))?;
/// let next = cache.step(&[(sequence, &[7])], |batch| model.call(batch))?;
/// assert!((next - whole).abs().max_all().item::<f32>()? < 1e-5);
/// # Ok::<(), sporecast::Error>(())
/// ```
#[derive(Argument, Clone, Debug)]
pub struct Batch {
    pub(super) tokens: Tensor,
    /// Unless they count from 0.
    pub(super) positions: Option<Tensor>,
    pub(super) paging: Option<Paging>,
}

#[derive(Argument, Clone, Debug)]
pub(super) struct Paging {
    /// One for each layer.
    pub pools: Vec<Parameter>,
    pub tables: Tables,
    /// The index of each sequence's last token.
    pub last: Tensor,
}

#[derive(Argument, Clone, Debug)]
pub(super) struct Tables {
    /// The last two operands of [`PagedAttention`](heavy::PagedAttention).
    pub pages: Tensor,
    pub places: Tensor,
    /// For each token, the row of a pool for each head of its keys and of its values.
    pub rows: Tensor,
}

/// What the attention of one layer knows of a [`Batch`].
#[derive(Argument, Clone, Debug)]
pub struct AttentionContext {
    positions: Tensor,
    cache: Option<(Parameter, Tables)>,
}

impl Batch {
    /// Whole sequences of one length, `[batch, positions]`, with no cache. Pad shorter ones at the end.
    pub fn new(tokens: &Tensor) -> Self {
        Self { tokens: tokens.clone(), positions: None, paging: None }
    }

    /// With a position for each token, in the shape of the tokens. They decide the rotary angles, and not which keys a query sees.
    #[must_use]
    pub fn with_positions(&self, positions: &Tensor) -> Self {
        Self { positions: Some(positions.clone()), ..self.clone() }
    }

    /// The tokens: `[batch, positions]` without a cache, and `[tokens]` with one.
    pub fn tokens(&self) -> &Tensor {
        &self.tokens
    }

    /// The position of each token in its sequence, in the shape of the tokens.
    #[track_caller]
    pub fn positions(&self) -> Tensor {
        let tokens = &self.tokens;
        let counted = || {
            operation("Batch::positions", &[tokens], || {
                Ok(tokens.counting(tokens.dim(-1)).broadcast_to(tokens.shape()))
            })
        };
        self.positions.clone().unwrap_or_else(counted)
    }

    /// Of features for each token, those of each sequence's last: `[sequences, features]`.
    #[track_caller]
    pub fn last_positions(&self, x: &Tensor) -> Tensor {
        match &self.paging {
            Some(paging) => x.index_select(0, &paging.last),
            None => x.select(-2, -1),
        }
    }

    /// For the attention of the layer with this number. Each layer must use its own, and once.
    #[track_caller]
    pub fn layer(&self, index: usize) -> AttentionContext {
        let Some(Paging { pools, tables, .. }) = &self.paging else {
            return AttentionContext { positions: self.positions(), cache: None };
        };
        let missing =
            || Err(error!(Index, "the cache has {} layers, and so none with the number {index}", pools.len()));
        match pools.get(index) {
            Some(pool) => AttentionContext { positions: self.positions(), cache: Some((pool.clone(), tables.clone())) },
            None => AttentionContext { positions: operation("Batch::layer", &[], missing), cache: None },
        }
    }
}

impl AttentionContext {
    /// As [`Batch::positions`].
    pub fn positions(&self) -> &Tensor {
        &self.positions
    }

    /// Causal attention of each token to its own sequence. With a cache, that takes the new keys and values in.
    ///
    /// All three have the axes of the tokens, and then `[heads, features]`. Keys and values may have fewer heads, as with
    /// [`grouped_keys`](AttentionOptions::grouped_keys). With a cache, the options can have a scale and a window, but no mask and no dropout.
    #[track_caller]
    pub fn attend(&self, query: &Tensor, key: &Tensor, value: &Tensor, options: &AttentionOptions) -> Tensor {
        operation("attend", &[query, key, value, &self.positions], || {
            let fits = [query, key, value].iter().all(|x| x.rank() == self.positions.rank() + 2);
            ensure!(
                fits,
                Shape,
                "queries, keys and values must have the axes of the tokens, {}, and then heads and features",
                self.positions.shape()
            );
            let Some((pool, tables)) = &self.cache else {
                let [query, key, value] = [query, key, value].map(|x| x.transpose(-2, -3));
                return Ok(ops::attention(&query, &key, &value, &options.clone().causal(true).grouped_keys(true))
                    .transpose(-2, -3));
            };
            ensure!(
                !is_written(pool),
                Value,
                "a layer of the cache is used twice in one step; give each its own number"
            );
            let (old, key_heads) = (pool.value(), tables.rows.dim(1) / 2);
            let wanted = [query.dim(0), key_heads, old.dim(1)];
            let fits = key.shape() == wanted && value.shape() == wanted;
            ensure!(
                fits,
                Shape,
                "the cache takes keys and values [tokens, {key_heads}, {}], not {} and {}",
                wanted[2],
                key.shape(),
                value.shape()
            );
            let (new, definition) =
                (ops::concat(&[key, value], 1).cast(old.dtype()), options.paged(old.dim(1).get(), PAGE_LEN)?);
            let mixed = heavy::apply(
                definition,
                DType::F32,
                &[&query.cast(DType::F32), &new, &old, &tables.pages, &tables.places],
            )?;
            drop(old);
            write_rows(pool, &tables.rows.flatten(0, 1), &new.flatten(0, 1).stop_gradient())?;
            Ok(mixed.cast(heavy::float_type(query)))
        })
    }
}

/// Replaces rows of a pool in place. Only a graph can, because it knows that nothing fails afterwards.
pub(super) fn write_rows(pool: &Parameter, rows: &Tensor, new: &Tensor) -> Result<()> {
    fn write(pool: &Parameter, rows: &Tensor, new: &Tensor) -> Result<()> {
        pool.assign(&apply(Op::PutRows, &[&pool.value(), rows, new])?)
    }
    #[jit(compile_once, shapes = full)]
    fn write_to_paged_cache(pool: &Parameter, rows: &Tensor, new: &Tensor) -> Result<()> {
        write(pool, rows, new)
    }
    if current_trace().is_some() { write(pool, rows, new) } else { write_to_paged_cache(pool, rows, new) }
}
