//! Copies of whole buffers, several in one launch.

use crate::backend::cube::code::{Code, Slot, Word};
use crate::backend::cube::launch::{Call, Program, Schedule};
use crate::backend::cube::view::View;
use crate::dtype::DType;
use crate::error::Result;

const MAX_MOVES: usize = 8;

/// The first `bytes` of one buffer go to another. They are a multiple of 16.
#[derive(Clone, Copy)]
pub struct Move {
    pub from: usize,
    pub to: usize,
    pub bytes: u64,
}

/// No buffer is both read and written. If the step is gated, nothing moves after a fault.
pub fn add(schedule: &mut Schedule, moves: &[Move]) -> Result<()> {
    let is_gated = schedule.step.is_gated;
    for batch in moves.chunks(((schedule.device.max_bindings - 1) / 2).clamp(1, MAX_MOVES)) {
        let longest = batch.iter().map(|copy| copy.bytes as usize / 16).max().unwrap_or(0);
        let mut call = Call::new(schedule, longest);
        if is_gated {
            call.bind_record(false);
        }
        let bind = |copy: &Move| {
            let words = |buffer| View::dense(buffer, DType::U32, &[]);
            (call.bind(&words(copy.from), 4, false), call.bind(&words(copy.to), 4, true), call.word(copy.bytes / 16))
        };
        let transfer = Transfer { moves: batch.iter().map(bind).collect(), is_gated };
        call.launch(transfer, longest)?;
    }
    Ok(())
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Transfer {
    moves: Vec<(Slot, Slot, Word)>,
    is_gated: bool,
}

impl Program for Transfer {
    fn write(&self, code: &Code) {
        let copy = || {
            code.each(|at| {
                for &(from, to, len) in &self.moves {
                    code.when(at.lt(code.word(len)), || code.store(to, at, code.load(from, at)));
                }
            });
        };
        if self.is_gated { code.when(!code.has_failed(), copy) } else { copy() }
    }
}
