//! The stages that join items into batches.

use super::dataset::{Dataset, Items, Source, failing};
use crate::cell::{Output, Parts, Return};
use crate::error::{Origin, Result, ensure, error};
use crate::{Tensor, ops};
use std::sync::Arc;

impl<T: Send + 'static> Dataset<T> {
    /// Lists of `size` items, for a [`map`](Self::map) that joins them in a way of its own. The last may be shorter.
    #[track_caller]
    pub fn group(self, size: usize) -> Dataset<Vec<T>> {
        self.grouped(size, Some(size), |_| Ok(0))
    }

    /// Collects items of one `bucket` until there are `size`. What is left comes at the end. Only with one bucket is
    /// `divisor` given, and then the number of groups is known.
    #[track_caller]
    fn grouped(
        self,
        size: usize,
        divisor: Option<usize>,
        bucket: impl Fn(&T) -> Result<usize> + Send + Sync + 'static,
    ) -> Dataset<Vec<T>> {
        if size == 0 {
            return Dataset::refused("batch", error!(Value, "a batch must have at least one item"));
        }
        let (len, bucket) = (self.len.zip(divisor).map(|(len, size)| len.div_ceil(size)), Arc::new(bucket));
        self.clone().stage(len, move |pass| {
            let items: Items<_> = match divisor {
                Some(_) => Box::new(self.open(pass).map(|item| Ok((item?, None)))),
                None => self.with_originals(pass),
            };
            let (mut items, bucket) = (items.fuse(), bucket.clone());
            let mut waiting = std::collections::BTreeMap::<usize, Vec<T>>::new();
            let mut next = move || {
                for item in &mut items {
                    let (item, original) = item?;
                    let key = bucket(original.as_ref().unwrap_or(&item))?;
                    let group = waiting.entry(key).or_default();
                    group.push(item);
                    if group.len() == size {
                        return Ok(waiting.remove(&key));
                    }
                }
                Ok(waiting.pop_first().map(|(_, rest)| rest))
            };
            Box::new(std::iter::from_fn(move || next().transpose()))
        })
    }
}

impl<T: Output + Send + 'static> Dataset<T> {
    /// Stacks the tensors of `size` items along a new first axis. The last batch may be smaller.
    #[track_caller]
    pub fn batch(self, size: usize) -> Self {
        let (Source::Indexed { order, gather: Some(gather), .. }, 1..) = (self.clone().source, size) else {
            return joined("batch", self.group(size), None);
        };
        self.stage(self.len.map(|len| len.div_ceil(size)), move |pass| {
            order(pass.order).map_or_else(failing, |order| -> Items<T> {
                let (gather, len) = (gather.clone(), order.len());
                Box::new(
                    (0..len).step_by(size).map(move |start| gather(&order[start..len.min(start.saturating_add(size))])),
                )
            })
        })
    }

    /// As [`batch`](Self::batch), without a last batch that is smaller.
    #[doc(alias = "drop_remainder", alias = "drop_last")]
    #[track_caller]
    pub fn batch_exact(self, size: usize) -> Self {
        let len = self.len.and_then(|len| len.checked_div(size));
        let mut whole =
            self.batch(size).filter(move |batch| Parts::of(batch).tensors().all(|tensor| tensor.dim(0) == size));
        whole.len = len;
        whole
    }

    /// As [`batch`](Self::batch), after padding each tensor at the end of every axis to the largest of its batch.
    /// `padding` has one value for all of an item's tensors, or one for each.
    #[track_caller]
    pub fn padded_batch(self, size: usize, padding: &[f64]) -> Self {
        joined("padded_batch", self.group(size), Some(padding.to_vec()))
    }

    /// As [`padded_batch`](Self::padded_batch), with batches of items whose lengths lie between the same two
    /// `boundaries`. A length is the size of the first axis of an item's first tensor, and a boundary starts a bucket.
    #[track_caller]
    pub fn bucket_by_length(self, boundaries: &[usize], size: usize, padding: &[f64]) -> Self {
        let (boundaries, origin) = (boundaries.to_vec(), Origin::of("bucket_by_length"));
        let bucket = move |item: &T| {
            let first = Parts::of(item).tensors().next().cloned().ok_or_else(|| error!(Value, "an item has no tensor"));
            let len = origin.run(|| first?.dim(0).try_get())?;
            Ok(boundaries.iter().filter(|&&boundary| boundary <= len).count())
        };
        joined("bucket_by_length", self.grouped(size, None, bucket), Some(padding.to_vec()))
    }
}

#[track_caller]
fn joined<T: Output + Send + 'static>(
    name: &'static str,
    groups: Dataset<Vec<T>>,
    padding: Option<Vec<f64>>,
) -> Dataset<T> {
    let origin = Origin::of(name);
    groups.map(move |items| {
        origin
            .run(|| join(&Vec::from_iter(items.iter().map(Parts::of)), padding.as_deref())?.build::<T>().into_result())
    })
}

fn join(items: &[Parts], padding: Option<&[f64]>) -> Result<Parts> {
    items.iter().find_map(Parts::error).map_or(Ok(()), Err)?;
    let are_alike = items.iter().all(|item| item.is_like(&items[0]));
    ensure!(
        are_alike,
        Value,
        "the items differ in more than their tensors; make numbers tensors, as with `Tensor::scalar`"
    );
    let (tensors, count) = (Vec::from_iter(items.iter().map(Parts::to_tensors)), items[0].tensors().count());
    let values = padding.map_or(1, <[f64]>::len);
    ensure!(values == 1 || values == count, Value, "there are {values} padding values for {count} tensors");
    let stack = |at: usize| {
        let column = Vec::from_iter(tensors.iter().map(|item| item[at].clone()));
        let Some(padding) = padding else { return Ok(ops::stack(&column, 0)) };
        ensure!(
            column.iter().all(|tensor| tensor.rank() == column[0].rank()),
            Shape,
            "the items' tensors differ in rank"
        );
        let longest = |axis| column.iter().map(|tensor| tensor.dim(axis).get()).max().unwrap_or(0);
        let shape = Vec::from_iter((0..column[0].rank()).map(longest));
        let padded = |tensor: &Tensor| {
            let amounts = shape.iter().zip(tensor.shape().to_vec()).map(|(wanted, number)| (0, wanted - number));
            tensor.pad(&Vec::from_iter(amounts), padding[at % values])
        };
        Ok(ops::stack(&Vec::from_iter(column.iter().map(padded)), 0))
    };
    Ok(items[0].with((0..count).map(stack).collect::<Result<Vec<_>>>()?))
}
