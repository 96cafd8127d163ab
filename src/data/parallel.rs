//! The stage that changes several items at once.

use super::dataset::{Dataset, Items, Source, failing};
use super::prefetch::panicked;
use super::seeds::Draws;
use crate::cell::Return;
use crate::error::{Error, Result, error};
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};

const MAX_WORKERS: usize = 256;

impl<T: Send + 'static> Dataset<T> {
    /// As [`map`](Self::map), on so many threads, and at most 256. The items, their order and their random numbers are the same.
    ///
    /// Where items are read by their index, as with [`from_fn`](Self::from_fn), the threads also do the reading and any `map`
    /// before this. The result is a stream, so [`shuffle`](Self::shuffle) first. A panic comes out as an error.
    #[doc(alias = "num_workers", alias = "num_parallel_workers")]
    pub fn parallel_map<R>(
        mut self,
        workers: usize,
        change: impl Fn(T) -> R + Send + Sync + 'static,
    ) -> Dataset<R::Value>
    where
        R: Return<Error = Error, Value: Send + 'static>,
    {
        let draws = Draws::new(self.seed);
        self.draws.push(draws.clone());
        let change = Arc::new(move |place, item: Result<T>| draws.run(place, || change(item?).into_result()));
        self.clone().stage(self.len, move |pass| {
            let (change, epoch) = (change.clone(), pass.epoch);
            match &self.source {
                Source::Stream(open) => {
                    in_order(workers, open(pass).enumerate(), move |(position, item)| change([epoch, position], item))
                }
                Source::Indexed { order, read, .. } => order(pass.order).map_or_else(failing, |order| {
                    let read = read.clone();
                    in_order(workers, order.into_iter(), move |index| change([epoch, index], read([epoch, index])))
                }),
            }
        })
    }
}

/// What `work` makes of each job, with two jobs ahead for each thread. The threads end when the items are dropped.
fn in_order<J: Send + 'static, T: Send + 'static>(
    workers: usize,
    jobs: impl Iterator<Item = J> + Send + 'static,
    work: impl Fn(J) -> Result<T> + Send + Sync + 'static,
) -> Items<T> {
    if crate::platform::IS_BARE {
        return Box::new(jobs.map(work));
    }
    let (workers, (queue, queued)) = (workers.clamp(1, MAX_WORKERS), channel::<(J, Sender<Result<T>>)>());
    let shared = Arc::new((Mutex::new(queued), work));
    for shared in std::iter::repeat_n(shared, workers) {
        let serve = move || {
            for (job, reply) in std::iter::from_fn(|| shared.0.lock().recv().ok()) {
                _ = reply.send(catch_unwind(AssertUnwindSafe(|| shared.1(job))).unwrap_or_else(panicked));
            }
        };
        if let Err(cause) = std::thread::Builder::new().name("sporecast-data".into()).spawn(serve) {
            return failing(error!(Memory, "cannot start a thread to map: {cause}"));
        }
    }
    let (mut jobs, mut waiting) = (jobs.fuse(), VecDeque::new());
    Box::new(std::iter::from_fn(move || {
        for job in jobs.by_ref().take(2 * workers - waiting.len()) {
            let (reply, result) = channel();
            waiting.push_back(result);
            _ = queue.send((job, reply));
        }
        Some(waiting.pop_front()?.recv().unwrap_or_else(|_| Err(error!(Other, "a thread of the dataset has ended"))))
    }))
}
