//! Errors that only a kernel can find. An operation that can meet one gets a small record on the device, which starts
//! as a copy of its operands' and takes the first fault reported to it. Results carry the record, so nobody waits
//! until they are read, and a chain of any length keeps only one.

use super::buffer::Buffer;
use super::code::{Code, Val};
use super::launch::{Call, Program, Slot};
use super::runtime::{Queue, Runtime};
use super::schedule::Schedule;
use super::view::View;
use crate::backend::Array;
use crate::dtype::DType;
use crate::error::{Origin, Result, error};
use cubecl::server::Handle;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

/// The words of a record: whether there is a fault, its kind, its site, an `i64` in two halves, a size and an axis.
const RECORD_WORDS: usize = 8;
pub(super) const RECORD_BYTES: u64 = 4 * RECORD_WORDS as u64;
/// The operations and graphs whose origins a record remembers: half the oldest, and half the latest.
const MOST_SITES: usize = 64;

const INDEX: u32 = 1;
const LABEL: u32 = 2;
const ZERO_DIVISOR: u32 = 3;
const OVERFLOW: u32 = 4;

pub(super) fn record_view(buffer: usize) -> View {
    View::dense(buffer, DType::U32, &[RECORD_WORDS])
}

pub(super) enum Cause<'c> {
    Index { index: Val<'c>, size: Val<'c>, axis: Val<'c> },
    Label { label: Val<'c>, classes: Val<'c> },
    ZeroDivisor,
    Overflow,
}

impl Code<'_> {
    /// Records a fault where `condition` holds, unless there is one already.
    pub fn report<'c>(&'c self, condition: Val<'c>, cause: Cause<'c>) {
        let (record, site) = self.header().record.expect("a step that can fail has a record");
        let zero = self.index(0);
        let (kind, [number, size, axis]) = match cause {
            Cause::Index { index, size, axis } => (INDEX, [index, size, axis]),
            Cause::Label { label, classes } => (LABEL, [label, classes, zero]),
            Cause::ZeroDivisor => (ZERO_DIVISOR, [zero; 3]),
            Cause::Overflow => (OVERFLOW, [zero; 3]),
        };
        self.when(condition, || {
            self.when(self.exchange(record, zero, self.index(1)).eq(0), || {
                let high = if number.ty == DType::I64 {
                    (number.bits() >> 32).convert(DType::U32)
                } else {
                    -number.lt(0).count()
                };
                let words = [self.index(kind), self.word(site), number.cast(DType::U32), high, size, axis];
                (1..).zip(words).for_each(|(at, word)| self.store(record, self.index(at), word));
            });
        });
    }

    pub fn has_failed(&self) -> Val<'_> {
        let (record, _) = self.header().record.expect("a gated step has a record");
        self.load(record, self.index(0)).ne(0)
    }
}

/// Consecutively numbered steps that can fail: where each comes from, and the types of its operands.
pub(super) struct Sites {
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

pub(super) struct Fault {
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
        inherit(&mut schedule, table.len())?;
        // SAFETY: all the buffers are records, and the one that is written is new.
        unsafe { queue.submit(&schedule, table) }?;

        let mut known: Vec<Arc<Sites>> = Vec::new();
        for own in sources.iter().flat_map(|fault| &fault.sites).chain(sites) {
            if !known.iter().any(|other| Arc::ptr_eq(other, own)) {
                known.push(own.clone());
            }
        }
        if known.len() > MOST_SITES {
            known.drain(MOST_SITES / 2..known.len() - MOST_SITES / 2);
        }
        Ok(Some(Arc::new(Self { record, sites: known, is_cleared: AtomicBool::new(false) })))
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
        let [failed, kind, site, low, high, size, axis, _]: [u32; RECORD_WORDS] =
            bytemuck::pod_read_unaligned(contents);
        if failed == 0 {
            self.is_cleared.store(true, Ordering::Relaxed);
            return Ok(());
        }
        let number = (u64::from(high) << 32 | u64::from(low)) as i64;
        let error = match kind {
            INDEX => error!(Index, "index {number} is out of range for axis {axis} of size {size}"),
            LABEL => error!(Index, "label {number} is out of range for {size} classes"),
            ZERO_DIVISOR => error!(Value, "an integer is divided by zero"),
            _ => error!(DType, "this device has only 32 bits for an i64, and a result needs more; use `cpu`"),
        };
        let step = self.sites.iter().find_map(|sites| sites.steps.get(site.wrapping_sub(sites.first) as usize));
        Err(step.into_iter().fold(error, |error, step| error.at(|| step.clone())))
    }
}

/// Starts the schedule's record from the others of a table that has so many, and nothing else.
pub(super) fn inherit(schedule: &mut Schedule, records: usize) -> Result<()> {
    // Two sources at a time, the first of which is the new record itself from the second launch on.
    for first in (1..records.max(2)).step_by(2) {
        let mut call = Call::new(schedule, 1);
        let out = call.output(&record_view(Schedule::RECORD));
        let others = (first..records.min(first + 2)).map(|source| call.input(&record_view(source)));
        let inherit = Inherit { out, sources: (first > 1).then_some(out).into_iter().chain(others).collect() };
        call.launch(inherit, 1)?;
    }
    Ok(())
}

/// Fills a record with the first of some others that holds a fault.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Inherit {
    out: Slot,
    sources: Vec<Slot>,
}

impl Program for Inherit {
    fn write(&self, code: &Code) {
        code.each(|_| {
            let failed: Vec<_> = self.sources.iter().map(|&source| code.load(source, code.index(0)).ne(0)).collect();
            code.repeat(code.index(0), code.index(RECORD_WORDS as u32), code.index(1), |at| {
                let sources = self.sources.iter().zip(&failed).rev();
                let word =
                    sources.fold(code.index(0), |later, (&source, failed)| failed.select(code.load(source, at), later));
                code.store(self.out, at, word);
            });
        });
    }
}
