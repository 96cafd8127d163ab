//! The keys and values of many sequences, in pages.

mod swap;

pub use swap::Swap;

use super::batch::{Batch, PAGE_LEN, Paging, Tables};
use crate::backend::Array;
use crate::cell::Return;
use crate::cell::state::in_transaction;
use crate::error::{Origin, Result, ensure, error};
use crate::ir::{Type, sized};
use crate::ops::batch_invariant;
use crate::tensor::{Tensor, operation};
use crate::{DType, Device, Parameter};
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use swap::Swapped;

/// The keys and values of all layers of a model, for sequences that join and leave.
///
/// Its memory is a pool of pages of 16 positions, which a sequence takes as it grows. A [`step`](Self::step) serves any mixture of
/// prompts and single tokens, and its tensors do not depend on how long the sequences are, so compiled code runs one plan at every position.
/// [`Batch`] has an example, and [`llm::Engine`](crate::llm::Engine) schedules requests over it.
#[derive(Debug)]
#[must_use]
pub struct PagedCache {
    /// One for each layer, as [`PagedAttention`](crate::ops::heavy::PagedAttention) takes it.
    pools: Vec<Parameter>,
    key_heads: usize,
    features: usize,
    pages: usize,
    /// The pages from this one on have never been taken. Those in `spare` are free again.
    fresh: usize,
    spare: Vec<usize>,
    sequences: FxHashMap<Sequence, Entry>,
}

/// Names a sequence in a [`PagedCache`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Sequence(u64);

#[derive(Debug, Default)]
struct Entry {
    len: usize,
    /// There are none while it is swapped out.
    pages: Vec<usize>,
    swapped: Option<Swapped>,
}

impl PagedCache {
    /// An empty cache of `f32`s on the default device, with room for so many positions of all sequences together. On the CPU a page takes
    /// memory only once it has been used. Impossible sizes are an error of the first step.
    #[track_caller]
    pub fn new(layers: usize, key_heads: usize, features: usize, positions: usize) -> Self {
        let (pages, (spare, sequences)) = (positions.div_ceil(PAGE_LEN), Default::default());
        Self { pools: Vec::new(), key_heads, features, pages, fresh: 0, spare, sequences }.with_pools(
            layers,
            DType::F32,
            Device::default_device(),
        )
    }

    /// An empty cache like this one, of `f32`, `f16` or `bf16`. Half precision takes half the memory and the time to read.
    #[track_caller]
    pub fn dtype(self, dtype: DType) -> Self {
        let (layers, device) = (self.pools.len(), self.device());
        self.with_pools(layers, dtype, Ok(device))
    }

    /// An empty cache like this one, on a device.
    #[track_caller]
    pub fn on(self, device: Device) -> Self {
        let (layers, dtype) = (self.pools.len(), self.pools.first().map_or(DType::F32, |pool| pool.value().dtype()));
        self.with_pools(layers, dtype, Ok(device))
    }

    #[track_caller]
    fn with_pools(self, layers: usize, dtype: DType, device: Result<Device>) -> Self {
        let Self { key_heads, features, pages, .. } = self;
        let zeros = operation("PagedCache::new", &[], || {
            ensure!(dtype.widened() == DType::F32, DType, "a paged cache holds f32, f16 or bf16, not {dtype}");
            ensure!(
                key_heads > 0 && features > 0 && pages > 0,
                Value,
                "a paged cache needs heads, features and positions"
            );
            let rows = [key_heads, 2 * PAGE_LEN].into_iter().fold(pages, usize::saturating_mul);
            let (ty, device) = (sized(dtype, &[rows.into(), features.into()])?, device?);
            Ok(Tensor::lazy(ty.clone(), device, move |_| Array::zeros(device, ty.clone()).map(Tensor::stored).into()))
        });
        let pools = (0..layers).map(|_| Parameter::frozen(zeros.clone())).collect();
        Self { pools, fresh: 0, spare: Vec::new(), sequences: FxHashMap::default(), ..self }
    }

    pub(crate) fn device(&self) -> Device {
        self.pools.first().map_or(Device::CPU, |pool| pool.value().device())
    }

    /// The positions that it has room for.
    pub fn capacity(&self) -> usize {
        self.pages.saturating_mul(PAGE_LEN)
    }

    /// The positions in the pages that no sequence has.
    pub fn free(&self) -> usize {
        (self.pages - self.fresh + self.spare.len()).saturating_mul(PAGE_LEN)
    }

    /// Starts an empty sequence.
    pub fn join(&mut self) -> Sequence {
        static JOINED: AtomicU64 = AtomicU64::new(0);
        let sequence = Sequence(JOINED.fetch_add(1, Relaxed));
        self.sequences.insert(sequence, Entry::default());
        sequence
    }

    /// Ends a sequence, if it is there, and frees its pages.
    pub fn leave(&mut self, sequence: Sequence) {
        self.spare.extend(self.sequences.remove(&sequence).into_iter().flat_map(|entry| entry.pages));
    }

    /// The number of a sequence's positions, if it is there.
    pub fn len(&self, sequence: Sequence) -> Option<usize> {
        self.sequences.get(&sequence).map(|entry| entry.len)
    }

    /// Keeps at most the first `len` positions of a sequence.
    pub fn truncate(&mut self, sequence: Sequence, len: usize) {
        if let Some(entry) = self.sequences.get_mut(&sequence) {
            entry.len = entry.len.min(len);
            self.spare.extend(entry.pages.drain(entry.len.div_ceil(PAGE_LEN).min(entry.pages.len())..));
        }
    }

    /// How many of the [`free`](Self::free) positions a step takes in which a sequence gets so many more tokens.
    pub fn needed(&self, sequence: Sequence, tokens: usize) -> usize {
        let (len, pages) = self.sequences.get(&sequence).map_or((0, 0), |entry| (entry.len, entry.pages.len()));
        (len.saturating_add(tokens).div_ceil(PAGE_LEN) - pages).saturating_mul(PAGE_LEN)
    }

    fn entry(&mut self, sequence: Sequence) -> Result<&mut Entry> {
        self.sequences
            .get_mut(&sequence)
            .ok_or_else(|| error!(Value, "{sequence:?} has left, or belongs to another cache"))
    }

    fn check_room(&self, needed: usize) -> Result<()> {
        let (free, capacity) = (self.free(), self.capacity());
        ensure!(
            needed <= free,
            Memory,
            "{needed} more positions are needed, but only {free} of the cache's {capacity} are free; let a sequence leave, or swap one out"
        );
        Ok(())
    }

    /// So many free pages, which there are.
    fn take_pages(&mut self, count: usize) -> Vec<usize> {
        let mut pages = self.spare.split_off(self.spare.len().saturating_sub(count));
        let end = self.fresh + count - pages.len();
        pages.extend(std::mem::replace(&mut self.fresh, end)..end);
        pages
    }

    /// The rows of a pool that one page takes.
    fn page_rows(&self) -> usize {
        2 * self.key_heads * PAGE_LEN
    }

    /// Gives each sequence its next tokens, and calls `model` with them all. A sequence that is swapped out comes back first.
    ///
    /// On the CPU, what a sequence gets does not depend on the others, or on how its tokens are cut into steps, down to the last bit. For that,
    /// products with a transposed matrix, as in [`Dense`](super::Dense), use kernels of their own inside `model`.
    ///
    /// # Errors
    /// If a sequence is unknown, comes twice or has no token; the free pages are too few; or the model fails or does not use each layer once. Then
    /// every sequence keeps its length.
    #[track_caller]
    pub fn step<R: Return<Error = crate::Error>>(
        &mut self,
        inputs: &[(Sequence, &[u32])],
        model: impl FnOnce(&Batch) -> R,
    ) -> Result<R::Value> {
        let origin = Origin::of("PagedCache::step");
        let batch = origin.run(|| self.batch(inputs));
        let outcome = batch.and_then(|batch| {
            let before = Vec::from_iter(self.pools.iter().map(Parameter::version));
            let output = batch_invariant(|| model(&batch)).into_result()?;
            output
                .parts()
                .iter()
                .flat_map(|parts| parts.tensors())
                .try_for_each(|tensor| tensor.array()?.check_fault())?;
            let uses = before.iter().zip(&self.pools).map(|(&old, pool)| pool.version().wrapping_sub(old));
            origin.run(|| match uses.enumerate().find(|(_, uses)| *uses != 1) {
                None => Ok(output),
                Some((layer, 0)) => Err(error!(Value, "the model has not used layer {layer} of the cache")),
                Some((layer, _)) => Err(error!(Value, "layer {layer} of the cache is used twice in one step")),
            })
        });
        for &(sequence, tokens) in inputs {
            if let Ok(entry) = self.entry(sequence) {
                entry.len += if outcome.is_ok() { tokens.len() } else { 0 };
                self.truncate(sequence, usize::MAX);
            }
        }
        outcome
    }

    /// Gives the sequences the pages for their tokens.
    fn batch(&mut self, inputs: &[(Sequence, &[u32])]) -> Result<Batch> {
        ensure!(
            !in_transaction(),
            Value,
            "a step cannot be inside #[jit] or a gradient call; compile the model that it calls"
        );
        ensure!(!inputs.is_empty(), Value, "a step needs a sequence");
        self.pools.iter().try_for_each(|pool| pool.value().into_checked().map(drop))?;
        let mut seen = FxHashSet::default();
        for &(sequence, tokens) in inputs {
            self.entry(sequence)?;
            ensure!(seen.insert(sequence), Value, "{sequence:?} comes twice in one step");
            ensure!(!tokens.is_empty(), Value, "{sequence:?} has no token in this step");
        }
        self.check_room(inputs.iter().map(|(sequence, tokens)| self.needed(*sequence, tokens.len())).sum())?;
        let ([mut tokens, mut positions, mut pages, mut places, mut rows, mut last], heads) =
            ([const { Vec::new() }; 6], 2 * self.key_heads);
        for &(sequence, new) in inputs {
            self.swap_in(sequence)?;
            let more = self.take_pages(self.needed(sequence, new.len()) / PAGE_LEN);
            let entry = self.entry(sequence)?;
            entry.pages.extend(more);
            for (position, &token) in (entry.len..).zip(new) {
                let first = entry.pages[position / PAGE_LEN] * heads * PAGE_LEN + position % PAGE_LEN;
                rows.extend((0..heads).map(|head| first + head * PAGE_LEN));
                places.extend([pages.len(), position, entry.len]);
                positions.push(position);
                tokens.push(token as usize);
            }
            pages.extend(&entry.pages);
            last.push(tokens.len() - 1);
        }
        // With a length of its own, the list would make each step's shapes differ.
        pages.resize(self.pages, 0);
        let (count, device) = (tokens.len(), self.device());
        let table = |numbers: Vec<usize>, shape: &[usize]| indices(&numbers, shape, device);
        let tables = Tables {
            pages: table(pages, &[self.pages])?,
            places: table(places, &[count, 3])?,
            rows: table(rows, &[count, heads])?,
        };
        let paging = Paging { pools: self.pools.clone(), tables, last: table(last, &[inputs.len()])? };
        Ok(Batch {
            tokens: table(tokens, &[count])?,
            positions: Some(table(positions, &[count])?),
            paging: Some(paging),
        })
    }
}

fn indices(numbers: &[usize], shape: &[usize], device: Device) -> Result<Tensor> {
    let (numbers, shape) =
        (Vec::from_iter(numbers.iter().map(|&number| number as i64)), shape.iter().map(|&size| size.into()).collect());
    Array::from_bytes(device, Type { dtype: DType::I64, shape }, bytemuck::cast_slice(&numbers)).map(Tensor::stored)
}
