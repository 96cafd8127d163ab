//! Hands a fault on from the records of an operation's operands to its own.

use crate::backend::cube::code::record::{RECORD_WORDS, record_view};
use crate::backend::cube::code::{Code, Slot};
use crate::backend::cube::launch::{Call, Program, Schedule};
use crate::error::Result;

/// Starts the schedule's record from the others of a table that has so many, and nothing else.
pub fn add(schedule: &mut Schedule, records: usize) -> Result<()> {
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
