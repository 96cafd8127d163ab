//! A schedule: launches in order, over a table of buffers that comes only when they run.

mod batch;
#[cfg(feature = "compile-cache")]
pub mod cache;
mod call;
mod contest;
mod generated;

pub(super) use batch::batched;
pub(super) use call::{Call, Point, Walk, check_count};
pub(super) use contest::{Candidate, Case, Contest, Judge};
#[cfg(any(test, feature = "cuda"))]
pub(super) use generated::Generated;
pub(super) use generated::Program;

use super::capabilities::Capabilities;
use super::view::View;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use cubecl::prelude::Client;
use cubecl::server::Handle;
use std::any::Any;
use std::sync::Arc;

pub(super) trait Launch: Any + Send + Sync {
    /// # Safety
    /// Each buffer of `table` is as large as the schedule was told, and the written ones are nobody else's.
    unsafe fn submit(&self, client: &Client, table: &[Handle]);
}

pub(super) type Launches = Vec<Arc<dyn Launch>>;

/// Queues launches in order.
///
/// # Safety
/// As for [`Launch::submit`].
pub(super) unsafe fn submit(launches: &[Arc<dyn Launch>], client: &Client, table: &[Handle]) {
    // SAFETY: the caller's promise.
    launches.iter().for_each(|launch| unsafe { launch.submit(client, table) });
}

/// The operation that launches are being added for.
#[derive(Clone, Copy, Default)]
pub(super) struct StepContext {
    /// The number by which its faults are known.
    pub site: u32,
    pub can_fail: bool,
    /// It writes over a parameter, and must do nothing after a fault.
    pub is_gated: bool,
    /// Its kernels count in 64 bits.
    pub is_wide: bool,
}

pub(super) struct Schedule<'d> {
    pub device: &'d Capabilities,
    /// Without one, only plain kernels are scheduled.
    pub judge: Option<&'d dyn Judge>,
    pub launches: Launches,
    pub step: StepContext,
    /// The sizes of the scratch buffers, which end the table. Each operation has them all to itself.
    pub scratch: Vec<u64>,
    first_scratch: usize,
    scratch_taken: usize,
}

impl<'d> Schedule<'d> {
    /// The buffer that holds the record of faults.
    pub const RECORD: usize = 0;

    /// The caller has numbered `buffers` buffers, the record among them.
    pub fn new(device: &'d Capabilities, buffers: usize) -> Self {
        let (launches, scratch) = (Vec::new(), Vec::new());
        Self {
            device,
            judge: None,
            launches,
            step: StepContext::default(),
            scratch,
            first_scratch: buffers,
            scratch_taken: 0,
        }
    }

    /// The number of the candidate to schedule for a class of sizes, or `None` for the plain kernel.
    pub fn choose(&self, contest: &Contest, class: usize) -> Option<usize> {
        self.judge.filter(|_| !contest.candidates.is_empty() && !self.step.is_wide)?.choose(contest, class)
    }

    pub fn push(&mut self, launch: impl Launch) {
        self.launches.push(Arc::new(launch));
    }

    /// The launches that `work` adds, taken out of the schedule.
    pub fn aside(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<Launches> {
        let first = self.launches.len();
        work(self).map(|()| self.launches.split_off(first))
    }

    pub fn scratch(&mut self, dtype: DType, shape: &[usize]) -> Result<View> {
        let len = shape.iter().fold(1usize, |len, &size| len.saturating_mul(size));
        self.check_count(len)?;
        let (bytes, index) = (self.device.bytes(dtype, len)?, self.scratch_taken);
        self.scratch.resize(self.scratch.len().max(index + 1), 0);
        self.scratch[index] = self.scratch[index].max(bytes);
        self.scratch_taken += 1;
        Ok(View::dense(self.first_scratch + index, dtype, shape))
    }

    /// Runs `work`, and then frees the scratch buffers that it took.
    pub fn scoped(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let taken = self.scratch_taken;
        let outcome = work(self);
        self.scratch_taken = taken;
        outcome
    }

    /// The type in which the step's kernels count.
    pub fn index_type(&self) -> DType {
        if self.step.is_wide { DType::U64 } else { DType::U32 }
    }

    pub fn check_count(&self, count: usize) -> Result<()> {
        if self.step.is_wide { Ok(()) } else { check_count(count) }
    }

    pub fn check_iterations(&self, iterations: usize) -> Result<()> {
        let most = self.device.max_iterations;
        ensure!(
            iterations <= most,
            Device,
            "a kernel would loop {iterations} times, but this driver stops after {most}; use a shorter axis or `cpu`"
        );
        Ok(())
    }
}
