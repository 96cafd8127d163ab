//! The record in which a kernel reports the first fault that it finds, and how the host reads it.

use super::{Code, Val};
use crate::backend::cube::view::View;
use crate::dtype::DType;
use crate::error::{Error, error};

/// The words of a record: whether there is a fault, its kind, its site, an `i64` in two halves, a size and an axis.
pub const RECORD_WORDS: usize = 8;
pub const RECORD_BYTES: u64 = 4 * RECORD_WORDS as u64;

const INDEX: u32 = 1;
const LABEL: u32 = 2;
const ZERO_DIVISOR: u32 = 3;
const OVERFLOW: u32 = 4;

pub fn record_view(buffer: usize) -> View {
    View::dense(buffer, DType::U32, &[RECORD_WORDS])
}

pub enum Cause<'c> {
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

/// The error that a record's contents tell of, and its site.
pub fn read(contents: &[u8]) -> Option<(Error, u32)> {
    let [failed, kind, site, low, high, size, axis, _]: [u32; RECORD_WORDS] = bytemuck::pod_read_unaligned(contents);
    let number = (u64::from(high) << 32 | u64::from(low)) as i64;
    let error = || match kind {
        INDEX => error!(Index, "index {number} is out of range for axis {axis} of size {size}"),
        LABEL => error!(Index, "label {number} is out of range for {size} classes"),
        ZERO_DIVISOR => error!(Value, "an integer is divided by zero"),
        _ => error!(DType, "this device has only 32 bits for an i64, and a result needs more; use `cpu`"),
    };
    (failed != 0).then(|| (error(), site))
}
