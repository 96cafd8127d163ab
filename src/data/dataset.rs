//! The sources of items, and the stages that keep them apart.

use super::seeds::{Draws, Pass, mixed};
use crate::cell::{Output, Parts, Return};
use crate::error::{Error, Origin, Result, ensure, error};
use crate::{Device, Tensor};
use std::ops::Range;
use std::sync::Arc;

/// The order of more items than this would not fit in memory. Such data is a stream.
const MAX_INDEXED: u64 = 1 << 32;

pub(super) type Items<T> = Box<dyn Iterator<Item = Result<T>> + Send>;
type Shared<A, R> = Arc<dyn Fn(A) -> R + Send + Sync>;
type Gather<T> = Arc<dyn Fn(&[usize]) -> Result<T> + Send + Sync>;

/// A sequence of items that can be gone through again and again. Each method adds a stage, and a clone is cheap.
///
/// Everything about an epoch follows from its number: the order, and the random tensors that closures draw. So it is the
/// same on any thread, and in a run that is resumed. A stage's error, or an impossible setting, comes out as an item.
#[must_use]
pub struct Dataset<T> {
    pub(super) source: Source<T>,
    pub(super) len: Option<usize>,
    /// Of the random numbers of the next stage.
    pub(super) seed: u64,
    /// Those of the stages so far that make items.
    pub(super) draws: Vec<Draws>,
}

pub(super) enum Source<T> {
    /// Items that can be read in any order.
    Indexed {
        /// Of an epoch.
        order: Shared<usize, Result<Vec<usize>>>,
        /// From the epoch and the index.
        read: Shared<[usize; 2], Result<T>>,
        /// Reads several, stacked, if that is quicker.
        gather: Option<Gather<T>>,
    },
    Stream(Shared<Pass, Items<T>>),
}

/// One pass over a [`Dataset`].
pub struct Epoch<T>(pub(super) Items<T>);

impl<T> Iterator for Epoch<T> {
    type Item = Result<T>;

    fn next(&mut self) -> Option<Result<T>> {
        self.0.next()
    }
}

pub(super) fn failing<T: 'static>(error: Error) -> Items<T> {
    Box::new(std::iter::once(error).map(Err))
}

impl<T: Send + 'static> Dataset<T> {
    pub(super) fn indexed(len: usize, read: Shared<[usize; 2], Result<T>>, gather: Option<Gather<T>>) -> Self {
        let order = move |_| {
            let mut order = Vec::new();
            ensure!(
                len as u64 <= MAX_INDEXED && order.try_reserve_exact(len).is_ok(),
                Memory,
                "cannot order {len} items; use `from_stream`"
            );
            order.extend(0..len);
            Ok(order)
        };
        Self {
            source: Source::Indexed { order: Arc::new(order), read, gather },
            len: Some(len),
            seed: 0,
            draws: Vec::new(),
        }
    }

    /// A dataset that follows this one, whose epochs `open` starts.
    pub(super) fn stage<U>(
        &self,
        len: Option<usize>,
        open: impl Fn(Pass) -> Items<U> + Send + Sync + 'static,
    ) -> Dataset<U> {
        Dataset {
            source: Source::Stream(Arc::new(open)),
            len,
            seed: mixed(self.seed, [0; 2]),
            draws: self.draws.clone(),
        }
    }

    #[track_caller]
    pub(super) fn refused(name: &'static str, error: Error) -> Self {
        let error = error.during(name);
        Self {
            source: Source::Stream(Arc::new(move |_| failing(error.clone()))),
            len: None,
            seed: 0,
            draws: Vec::new(),
        }
    }

    /// So many items, each of which `read` makes of its index when it is needed.
    pub fn from_fn(len: usize, read: impl Fn(usize) -> Result<T> + Send + Sync + 'static) -> Self {
        // A smaller set that is made alike, as for validation, is then not the start of a larger one.
        let draws = Draws::new(!(len as u64));
        Self {
            draws: vec![draws.clone()],
            ..Self::indexed(len, Arc::new(move |place| draws.run(place, || read(place[1]))), None)
        }
    }

    /// These items.
    pub fn from_vec(items: Vec<T>) -> Self
    where
        T: Clone + Sync,
    {
        Self::indexed(items.len(), Arc::new(move |[_, index]| Ok(items[index].clone())), None)
    }

    /// The items of the iterator that `open` gives for the number of each epoch.
    #[doc(alias = "GeneratorDataset", alias = "from_iter")]
    pub fn from_stream<I>(open: impl Fn(usize) -> I + Send + Sync + 'static) -> Self
    where
        I: IntoIterator<Item = Result<T>, IntoIter: Send + 'static>,
    {
        let draws = Draws::new(!0);
        let all = vec![draws.clone()];
        let open = move |pass: Pass| -> Items<T> {
            let (mut items, draws) = (draws.run([pass.order, 0], || open(pass.order).into_iter()), draws.clone());
            Box::new((1..).map_while(move |position| draws.run([pass.epoch, position], || items.next())))
        };
        Self { source: Source::Stream(Arc::new(open)), len: None, seed: 0, draws: all }
    }

    /// The number of items in an epoch, if it is known without reading them.
    pub fn size(&self) -> Option<usize> {
        self.len
    }

    /// The items of the epoch of this number.
    pub fn epoch(&self, number: usize) -> Epoch<T> {
        Epoch(self.open(Pass::of(number)))
    }

    pub(super) fn open(&self, pass: Pass) -> Items<T> {
        match &self.source {
            Source::Stream(open) => open(pass),
            Source::Indexed { order, read, .. } => order(pass.order).map_or_else(failing, |order| {
                let read = read.clone();
                Box::new(order.into_iter().map(move |index| read([pass.epoch, index])))
            }),
        }
    }

    /// For a stage that places items by what they hold. Each comes with its original, which is that item as the epoch of
    /// the pass's order has it, if random numbers may have made it another. The stage must go by the original.
    pub(super) fn with_originals(&self, pass: Pass) -> Items<(T, Option<T>)> {
        let (source, mut originals, mut read) = (self.clone(), None, 0);
        Box::new(self.open(pass).enumerate().map(move |(position, item)| {
            if pass.order == pass.epoch || !source.draws.iter().any(Draws::has_drawn) {
                return Ok((item?, None));
            }
            let skipped = position - std::mem::replace(&mut read, position + 1);
            let original = originals.get_or_insert_with(|| source.open(Pass::of(pass.order))).nth(skipped);
            Ok((item?, original.transpose()?))
        }))
    }

    /// Another order in each epoch, which follows from the seed. A stream is read whole for it: see
    /// [`shuffle_buffer`](Self::shuffle_buffer). The seed also changes the random numbers of the later stages.
    pub fn shuffle(self, seed: u64) -> Self {
        let Source::Indexed { order, read, gather } = self.source else { return self.shuffle_buffer(seed, usize::MAX) };
        let shuffled = move |epoch| {
            let mut order = order(epoch)?;
            (1..order.len())
                .rev()
                .for_each(|last| order.swap(last, (mixed(seed, [epoch, last]) % (last as u64 + 1)) as usize));
            Ok(order)
        };
        Self {
            source: Source::Indexed { order: Arc::new(shuffled), read, gather },
            len: self.len,
            seed: mixed(seed ^ self.seed, [!0; 2]),
            draws: self.draws,
        }
    }

    /// Keeps so many items, and gives a random one of them each time that it has read another.
    pub fn shuffle_buffer(self, seed: u64, size: usize) -> Self {
        let later = mixed(seed ^ self.seed, [!0; 2]);
        let shuffled = self.clone().stage(self.len, move |pass| {
            let (mut items, mut held) = (self.open(pass).fuse(), Vec::new());
            Box::new((0..).map_while(move |position| {
                while let Some(item) = (held.len() < size.max(1)).then(|| items.next()).flatten() {
                    let Ok(item) = item else { return Some(item) };
                    held.push(item);
                }
                let chosen = mixed(seed, [pass.order, position]).checked_rem(held.len() as u64)?;
                Some(Ok(held.swap_remove(chosen as usize)))
            }))
        });
        Self { seed: later, ..shuffled }
    }

    /// What `change` makes of each item: tensors, or a `Result` of them.
    pub fn map<R>(mut self, change: impl Fn(T) -> R + Send + Sync + 'static) -> Dataset<R::Value>
    where
        R: Return<Error = Error, Value: Send + 'static>,
    {
        let draws = Draws::new(self.seed);
        self.draws.push(draws.clone());
        let change = Arc::new(move |place, item: Result<T>| draws.run(place, || change(item?).into_result()));
        let Source::Indexed { order, read, .. } = self.source else {
            return self.clone().stage(self.len, move |pass| {
                let change = change.clone();
                Box::new(self.open(pass).enumerate().map(move |(position, item)| change([pass.epoch, position], item)))
            });
        };
        let source = Source::Indexed { order, read: Arc::new(move |place| change(place, read(place))), gather: None };
        Dataset { source, len: self.len, seed: mixed(self.seed, [0; 2]), draws: self.draws }
    }

    /// The items that pass a test.
    pub fn filter(self, test: impl Fn(&T) -> bool + Send + Sync + 'static) -> Self {
        let (test, draws) = (Arc::new(test), Draws::new(self.seed));
        self.clone().stage(None, move |pass| {
            let (test, draws) = (test.clone(), draws.clone());
            Box::new(self.with_originals(pass).enumerate().filter_map(move |(position, items)| {
                let passes = |item: &T| draws.run([pass.order, position], || test(item));
                let choose = |(item, original): (T, Option<T>)| match original {
                    None => Some(item).filter(passes),
                    Some(original) => passes(&original).then(|| Some(item).filter(passes).unwrap_or(original)),
                };
                items.map(choose).transpose()
            }))
        })
    }

    /// The items at these positions of the *first* epoch's order, in every epoch. So slices of a shuffled dataset that do
    /// not overlap share no item, and each needs a shuffle of its own. The range stops at the end.
    ///
    /// The stages before it still draw new random numbers for those items. One that then fails a [`filter`](Self::filter)
    /// comes as it was in the first epoch.
    pub fn slice(self, positions: Range<usize>) -> Self {
        let len = self.len.map(|len| (positions.start..positions.end.min(len)).len());
        let Source::Indexed { order, read, gather } = self.source else {
            // Later stages draw by an item's position, which starts from 0 in every slice.
            let (start, seed) = (positions.start, mixed(self.seed, [0, positions.start]));
            let part = self.clone().stage(len, move |pass| {
                let items = self.open(Pass { order: 0, ..pass }).take(positions.end).enumerate();
                Box::new(
                    items.filter(move |(position, item)| *position >= start || item.is_err()).map(|(_, item)| item),
                )
            });
            return Self { seed, ..part };
        };
        let part = move |_| Ok(order(0)?.into_iter().take(positions.end).skip(positions.start).collect());
        Self { source: Source::Indexed { order: Arc::new(part), read, gather }, len, ..self }
    }

    /// Of each epoch's items, every `count`th from the one at `index` on: the share of one of several ranks. Before this
    /// stage, all must shuffle with the same seed. Batches of `n` then make up the batches of `n * count` of the whole.
    #[doc(alias = "DistributedSampler")]
    #[track_caller]
    pub fn shard(self, index: usize, count: usize) -> Self {
        if index >= count {
            return Self::refused("Dataset::shard", error!(Value, "there is no shard {index} among {count}"));
        }
        let len = self.len.map(|len| len.saturating_sub(index).div_ceil(count));
        // Later stages draw by an item's position, which is the same on every rank.
        let seed = if count == 1 { self.seed } else { mixed(self.seed, [index, count]) };
        let Source::Indexed { order, read, gather } = self.source else {
            let dataset = self.clone().stage(len, move |pass| {
                let items = self.open(pass).enumerate();
                Box::new(items.filter(move |(at, item)| at % count == index || item.is_err()).map(|(_, item)| item))
            });
            return Self { seed, ..dataset };
        };
        let part = move |epoch| Ok(order(epoch)?.into_iter().skip(index).step_by(count).collect());
        Self { source: Source::Indexed { order: Arc::new(part), read, gather }, len, seed, draws: self.draws }
    }
}

impl<T: Output + Send + 'static> Dataset<T> {
    /// The rows of a tensor, or of each in a tuple or a struct: their slices along the first axis.
    #[track_caller]
    pub fn from_tensors(tensors: T) -> Self {
        let parts = Parts::of(&tensors);
        let len = match crate::transform::length(&Origin::of("Dataset::from_tensors"), &parts) {
            Ok((len, _)) => len.constant().ok_or_else(|| error!(Compile, "a dataset cannot be made inside #[jit]")),
            Err(error) => Err(error),
        };
        let each =
            move |pick: &dyn Fn(&Tensor) -> Tensor| parts.with(parts.tensors().map(pick)).build::<T>().into_result();
        let (rows, batches) = (each.clone(), each);
        let gather = move |indices: &[usize]| {
            let indices = Tensor::from_vec(indices.iter().map(|&index| index as i64).collect(), indices.len());
            batches(&|all| all.index_select(0, &indices.to(all.device())))
        };
        match len {
            Ok(len) => Self::indexed(
                len as usize,
                Arc::new(move |[_, index]| rows(&|all| all.select(0, index))),
                Some(Arc::new(gather)),
            ),
            Err(error) => Self::refused("Dataset::from_tensors", error),
        }
    }

    /// Each item's tensors on `device`. Before [`prefetch`](Self::prefetch), that moves them while the last step runs.
    pub fn to(self, device: Device) -> Self {
        self.map(move |item| {
            let parts = Parts::of(&item);
            parts.with(parts.tensors().map(|tensor| tensor.to(device))).build::<T>()
        })
    }
}

impl<T> Clone for Dataset<T> {
    fn clone(&self) -> Self {
        let source = match &self.source {
            Source::Indexed { order, read, gather } => {
                Source::Indexed { order: order.clone(), read: read.clone(), gather: gather.clone() }
            }
            Source::Stream(open) => Source::Stream(open.clone()),
        };
        Self { source, len: self.len, seed: self.seed, draws: self.draws.clone() }
    }
}

impl<T> std::fmt::Debug for Dataset<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Dataset").field("size", &self.len).finish_non_exhaustive()
    }
}

impl<T> std::fmt::Debug for Epoch<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Epoch").finish_non_exhaustive()
    }
}
