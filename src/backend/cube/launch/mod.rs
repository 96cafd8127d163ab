//! A schedule: launches in order, over a table of buffers that comes only when they run.

#[cfg(feature = "compile-cache")]
pub mod cache;
mod call;
mod generated;

pub(super) use call::{Call, Point, Walk, check_count};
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

pub(super) trait Launch: Any + Send + Sync {
    /// # Safety
    /// Each buffer of `table` is as large as the schedule was told, and the written ones are nobody else's.
    unsafe fn submit(&self, client: &Client, table: &[Handle]);
}

pub(super) type Launches = Vec<Box<dyn Launch>>;

/// Queues launches in order.
///
/// # Safety
/// As for [`Launch::submit`].
pub(super) unsafe fn submit(launches: &[Box<dyn Launch>], client: &Client, table: &[Handle]) {
    // SAFETY: the caller's promise.
    launches.iter().for_each(|launch| unsafe { launch.submit(client, table) });
}

/// The operation that launches are being added for.
#[derive(Clone, Copy, Default)]
pub(super) struct Step {
    /// The number by which its faults are known.
    pub site: u32,
    pub can_fail: bool,
    /// It writes over a parameter, and must do nothing after a fault.
    pub is_gated: bool,
}

pub(super) struct Schedule<'d> {
    pub device: &'d Capabilities,
    pub launches: Launches,
    pub step: Step,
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
        Self { device, launches, step: Step::default(), scratch, first_scratch: buffers, scratch_taken: 0 }
    }

    pub fn push(&mut self, launch: impl Launch) {
        self.launches.push(Box::new(launch));
    }

    /// The launches that `work` adds, taken out of the schedule.
    pub fn aside(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<Launches> {
        let first = self.launches.len();
        work(self).map(|()| self.launches.split_off(first))
    }

    pub fn scratch(&mut self, dtype: DType, shape: &[usize]) -> Result<View> {
        let len = shape.iter().fold(1usize, |len, &size| len.saturating_mul(size));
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

    pub fn check_iterations(&self, iterations: usize) -> Result<()> {
        let most = self.device.most_iterations;
        ensure!(
            iterations <= most,
            Device,
            "a kernel would loop {iterations} times, but this driver stops after {most}; use a shorter axis or `cpu`"
        );
        Ok(())
    }
}
