//! The stage that works ahead on another thread.

use super::dataset::{Dataset, Items, failing};
use crate::error::{Result, error};
use std::sync::mpsc::sync_channel;

/// A queue has room for all its items from the start.
const MAX_WAITING: usize = 1 << 12;

pub(super) fn panicked<T>(panic: Box<dyn std::any::Any + Send>) -> Result<T> {
    let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
    Err(error!(Other, "a stage of the dataset panicked: {}", message.unwrap_or("with no message")))
}

impl<T: crate::Output + Send + 'static> Dataset<T> {
    /// As [`prefetch`](Self::prefetch), with each item's tensors moved to `device` on that thread too. So loading and transfer go on
    /// while a step runs.
    #[doc(alias = "dataset_sink_mode", alias = "data_sink")]
    pub fn sink(self, device: crate::Device, depth: usize) -> Self {
        let source = self.clone();
        let moved = move |item: Result<T>| {
            let parts = crate::cell::Parts::of(&item?);
            let moved = parts.with(parts.tensors().map(|tensor| tensor.to(device)));
            moved.error().map_or_else(|| Ok(moved.build()), Err)
        };
        self.stage(self.len, move |pass| Box::new(source.open(pass).map(moved))).prefetch(depth)
    }
}

impl<T: Send + 'static> Dataset<T> {
    /// Runs the stages so far on a thread of their own, which keeps up to `depth` items ready, and at most 4096. A panic
    /// there comes out as an error. The thread ends when the epoch has been read or dropped.
    pub fn prefetch(self, depth: usize) -> Self {
        if crate::platform::IS_BARE {
            return self;
        }
        self.clone().stage(self.len, move |pass| {
            let ((sender, ready), source) = (sync_channel(depth.min(MAX_WAITING)), self.clone());
            let work = move || _ = source.open(pass).map(|item| sender.send(item)).find(Result::is_err);
            let worker = std::thread::Builder::new().name("sporecast-data".into()).spawn(work);
            worker.map_err(|cause| error!(Memory, "cannot start a thread to prefetch: {cause}")).map_or_else(
                failing,
                |worker| -> Items<T> {
                    let panic = std::iter::once(worker).filter_map(|worker| worker.join().err()).map(panicked);
                    Box::new(ready.into_iter().chain(panic))
                },
            )
        })
    }
}
