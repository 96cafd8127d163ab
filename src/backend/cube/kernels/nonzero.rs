//! Lists the true elements of a vector: units count them in stretches, learn how many come before their own, and
//! then write their positions.

use crate::backend::cube::code::{Code, Slot, Word};
use crate::backend::cube::launch::{Call, Program, Schedule};
use crate::backend::cube::view::View;
use crate::dtype::DType;
use crate::error::Result;

pub fn add(schedule: &mut Schedule, mask: &View, out: &View) -> Result<()> {
    super::generate::zeros(schedule, out)?;
    // Then neither a stretch nor the list of their counts is long.
    let stretch = mask.len().isqrt().max(16);
    let stretches = mask.len().div_ceil(stretch);
    schedule.check_iterations(stretch + stretches)?;
    let counts = schedule.scratch(schedule.index_type(), &[stretches])?;
    for is_listing in [false, true].into_iter().filter(|_| out.len() > 0) {
        let mut call = Call::new(schedule, mask.len());
        let program = Stretches {
            mask: call.input(mask),
            counts: if is_listing { call.input(&counts) } else { call.output(&counts) },
            out: is_listing.then(|| call.output(out)),
            stride: call.word(mask.strides[0]),
            sizes: [mask.len(), stretch, out.len()].map(|size| call.word(size)),
        };
        call.launch(program, stretches)?;
    }
    Ok(())
}

/// Writes the counts, or given `out`, reads them and writes the positions.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Stretches {
    mask: Slot,
    counts: Slot,
    out: Option<Slot>,
    stride: Word,
    /// Of the mask, of a stretch and of the output.
    sizes: [Word; 3],
}

impl Program for Stretches {
    fn write(&self, code: &Code) {
        let [len, stretch, room] = self.sizes.map(|size| code.word(size));
        code.each(|task| {
            let [before] = match self.out {
                Some(_) => code.fold(code.up_to(task), [code.index(0)], |at, [sum]| [sum + code.load(self.counts, at)]),
                None => [code.index(0)],
            };
            let values = [task * stretch, (task * stretch + stretch).smaller(len), code.index(1)];
            let [count] = code.fold(values, [before], |at, [count]| {
                let is_true = code.load(self.mask, at * code.word(self.stride));
                if let Some(out) = self.out {
                    code.when(is_true & count.lt(room), || {
                        code.store(out, count, at.convert(code.working(DType::I64)))
                    });
                }
                [count + is_true.count()]
            });
            if self.out.is_none() {
                code.store(self.counts, task, count);
            }
        });
    }
}
