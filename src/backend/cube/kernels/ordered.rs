//! Kernels that depend on the order within each row: running sums and sorting. Their outputs are row-major.

use super::reduce::beats;
use super::{generate, region};
use crate::backend::cube::code::{Code, Slot, Word};
use crate::backend::cube::launch::{Call, Program, Schedule, Walk};
use crate::backend::cube::view::{Space, View};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Extreme, Reduction};

/// The elements that one unit adds up in turn.
const STRETCH: usize = 64;

/// The rows of an array.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Rows {
    slot: Slot,
    walk: Walk,
    len: Word,
    stride: Word,
}

impl Rows {
    fn new(call: &mut Call, view: &View) -> Self {
        let last = view.rank() - 1;
        let walk = call.walk(&Space::of(0..last, &[view]));
        Self { slot: call.input(view), walk, len: call.word(view.shape[last]), stride: call.word(view.strides[last]) }
    }
}

/// Units add up stretches of a row. The running sums of those totals, found in the same way, tell each where to start.
pub fn cumulative_sum(schedule: &mut Schedule, input: &View, out: &View) -> Result<()> {
    if input.len() == 0 {
        return Ok(());
    }
    let len = input.shape[input.rank() - 1];
    let shape = [input.len() / len, len.div_ceil(STRETCH)];
    let launch = |schedule: &mut Schedule, out: &View, before: Option<&View>, is_running| {
        let mut call = Call::new(schedule, input.len());
        let sums = Sums {
            dtype: input.dtype,
            out: call.output(out),
            input: Rows::new(&mut call, input),
            before: before.map(|view| call.input(view)),
            stretches: call.word(shape[1]),
            is_running,
        };
        call.launch(sums, shape[0] * shape[1])
    };
    if shape[1] == 1 {
        return launch(schedule, out, None, true);
    }
    let (totals, before) = (schedule.scratch(input.dtype, &shape)?, schedule.scratch(input.dtype, &shape)?);
    launch(schedule, &totals, None, false)?;
    cumulative_sum(schedule, &totals, &before)?;
    launch(schedule, out, Some(&before), true)
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Sums {
    dtype: DType,
    out: Slot,
    input: Rows,
    before: Option<Slot>,
    stretches: Word,
    /// Whether it writes every sum, or only each stretch's last.
    is_running: bool,
}

impl Program for Sums {
    fn write(&self, code: &Code) {
        let [len, stride, stretches] = [self.input.len, self.input.stride, self.stretches].map(|word| code.word(word));
        code.each(|task| {
            let (row, first) = (task / stretches, task % stretches * STRETCH as u32);
            let start = self.input.walk.at(code, row).offset(0);
            let zero = || code.identity(Reduction::Sum, self.dtype);
            let before = self.before.map_or_else(zero, |before| code.load_if(first.gt(0), before, task - 1));
            let [total] =
                code.fold([first, (first + STRETCH as u32).smaller(len), code.index(1)], [before], |at, [sum]| {
                    let sum = sum.combine(Reduction::Sum, self.dtype, code.load(self.input.slot, start + at * stride));
                    if self.is_running {
                        code.store(self.out, row * len + at, sum);
                    }
                    [sum]
                });
            if !self.is_running {
                code.store(self.out, task, total);
            }
        });
    }
}

/// Sorts positions with a bitonic network, one launch for each of its layers. Every comparison points the same way, so
/// those that reach past the end of a row can be left out.
pub fn arg_sort(schedule: &mut Schedule, extreme: Extreme, input: &View, out: &View) -> Result<()> {
    if out.len() == 0 {
        return Ok(());
    }
    let (last, len) = (input.rank() - 1, input.shape[input.rank() - 1]);
    let (counted, positions) = (schedule.scratch(DType::I64, &[len])?, schedule.scratch(DType::I64, &input.shape)?);
    generate::count(schedule, 0, &counted)?;
    region::copy(schedule, &counted.along(last, &input.shape), &positions)?;
    for round in 0..len.next_power_of_two().ilog2() {
        for layer in (0..=round).rev() {
            let mut call = Call::new(schedule, input.len());
            let distance = if layer == round { (2usize << round) - 1 } else { 1 << layer };
            let (positions, distance) = (call.output(&positions), call.word(distance));
            let swaps = Swaps { extreme, positions, input: Rows::new(&mut call, input), distance };
            call.launch(swaps, input.len())?;
        }
    }
    region::copy(schedule, &positions.span(last, 0, 1, out.shape[last]), out)
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Swaps {
    extreme: Extreme,
    positions: Slot,
    input: Rows,
    /// The bits in which the two places of a comparison differ.
    distance: Word,
}

impl Program for Swaps {
    fn write(&self, code: &Code) {
        let [len, stride, distance] = [self.input.len, self.input.stride, self.distance].map(|word| code.word(word));
        code.each(|task| {
            let (row, place) = (task / len, task % len);
            let partner = place ^ distance;
            code.when(place.lt(partner) & partner.lt(len), || {
                let (start, places) = (self.input.walk.at(code, row).offset(0), [task, row * len + partner]);
                let positions = places.map(|at| code.load(self.positions, at));
                let [a, b] =
                    positions.map(|position| code.load(self.input.slot, start + position.bits().as_index() * stride));
                // The larger one beats the other. Among equals that must be the later one if the smallest come first.
                let must_swap = match self.extreme {
                    Extreme::Max => beats(Extreme::Max, [b, positions[1]], [a, positions[0]]),
                    Extreme::Min => beats(Extreme::Max, [a, positions[1]], [b, positions[0]]),
                };
                code.when(must_swap, || {
                    code.store(self.positions, places[0], positions[1]);
                    code.store(self.positions, places[1], positions[0]);
                });
            });
        });
    }
}
