//! Errors that only a kernel can find. An operation that can meet one gets a small record on the device, which starts
//! as a copy of its operands' and takes the first fault reported to it. Results carry the record, so nobody waits
//! until they are read, and a chain of any length keeps only one.

use super::{Buffer, Queue, Runtime};
use crate::backend::Array;
use crate::backend::cube::code::record::{self, RECORD_BYTES};
use crate::backend::cube::kernels::inherit;
use crate::backend::cube::launch::Schedule;
use crate::error::{Origin, Result};
use cubecl::server::Handle;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

/// The operations and graphs whose origins a record remembers: half the oldest, and half the latest.
const MAX_SITES: usize = 64;

/// Consecutively numbered steps that can fail: where each comes from, and the types of its operands.
pub struct Sites {
    first: u32,
    steps: Vec<(Origin, String)>,
}

impl Sites {
    /// Takes numbers for at most so many steps.
    pub fn reserve(steps: usize) -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        Self { first: NEXT.fetch_add(steps as u32, Ordering::Relaxed), steps: Vec::new() }
    }

    pub fn add(&mut self, origin: Origin, operands: String) -> u32 {
        self.steps.push((origin, operands));
        self.first.wrapping_add(self.steps.len() as u32 - 1)
    }

    /// Nothing, if no step can fail.
    pub fn finish(self) -> Option<Arc<Self>> {
        (!self.steps.is_empty()).then(|| Arc::new(self))
    }
}

pub struct Fault {
    pub record: Handle,
    sites: Vec<Arc<Sites>>,
    is_cleared: AtomicBool,
}

impl Fault {
    /// What the results of work on `operands` carry. If the work has `sites` of its own, the record is new.
    pub fn following<'a>(
        queue: &mut Queue,
        operands: impl Iterator<Item = &'a Array>,
        sites: Option<&Arc<Sites>>,
    ) -> Result<Option<Arc<Self>>> {
        let mut sources: Vec<&Arc<Self>> = Vec::new();
        for fault in operands.filter_map(|array| Buffer::of(array).fault.as_ref()) {
            if fault.is_pending() && !sources.iter().any(|known| Arc::ptr_eq(known, fault)) {
                sources.push(fault);
            }
        }
        if sites.is_none() && sources.len() <= 1 {
            return Ok(sources.pop().cloned());
        }
        let record = queue.allocate(RECORD_BYTES)?;
        let mut table = vec![record.clone()];
        table.extend(sources.iter().map(|fault| fault.record.clone()));
        let mut schedule = Schedule::new(&queue.runtime.capabilities, table.len());
        inherit::add(&mut schedule, table.len())?;
        // SAFETY: all the buffers are records, and the one that is written is new.
        unsafe { queue.submit(&schedule, table) }?;

        let mut known: Vec<Arc<Sites>> = Vec::new();
        for more in sources.iter().flat_map(|fault| &fault.sites).chain(sites) {
            if !known.iter().any(|other| Arc::ptr_eq(other, more)) {
                known.push(more.clone());
            }
        }
        if known.len() > MAX_SITES {
            known.drain(MAX_SITES / 2..known.len() - MAX_SITES / 2);
        }
        Ok(Some(Arc::new(Self { record, sites: known, is_cleared: AtomicBool::new(false) })))
    }

    /// The same record, to be read while later kernels may still write it.
    pub fn so_far(&self) -> Arc<Self> {
        Arc::new(Self { record: self.record.clone(), sites: self.sites.clone(), is_cleared: AtomicBool::new(false) })
    }

    /// False once the record has been read and found empty.
    pub fn is_pending(&self) -> bool {
        !self.is_cleared.load(Ordering::Relaxed)
    }

    pub fn wait(&self, runtime: &'static Runtime) -> Result<()> {
        if self.is_pending() { self.judge(&runtime.download(vec![self.record.clone()])?[0]) } else { Ok(()) }
    }

    /// The error that the record's contents tell of.
    pub fn judge(&self, contents: &[u8]) -> Result<()> {
        let Some((error, site)) = record::read(contents) else {
            self.is_cleared.store(true, Ordering::Relaxed);
            return Ok(());
        };
        let step = self.sites.iter().find_map(|sites| sites.steps.get(site.wrapping_sub(sites.first) as usize));
        Err(step.into_iter().fold(error, |error, step| error.at(|| step.clone())))
    }
}
