//! Reading and adding at the positions that an array of indices gives along one axis.

use super::region;
use crate::backend::cube::code::record::Cause;
use crate::backend::cube::code::{Code, Slot, Val, Word};
use crate::backend::cube::launch::{Call, Program, Schedule, Walk};
use crate::backend::cube::view::{Space, View};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::Binary;

/// The indices that one launch adds at, so that no unit runs for long.
const BATCH: usize = 1 << 14;

/// The axis that indices point into.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Target {
    axis: Word,
    len: Word,
    stride: Word,
}

impl Target {
    fn new(call: &mut Call, axis: usize, array: &View) -> Self {
        Self { axis: call.word(axis), len: call.word(array.shape[axis]), stride: call.word(array.strides[axis]) }
    }

    /// Whether an index is in range, which is reported if not, and the position that it means.
    fn resolve<'c>(&self, code: &'c Code, index: Val<'c>) -> (Val<'c>, Val<'c>) {
        let size = code.word(self.len);
        let is_valid = index.bits().lt(size.convert(index.ty).bits());
        code.report(!is_valid, Cause::Index { index, size, axis: code.word(self.axis) });
        (is_valid, index.bits().as_index())
    }
}

/// `indices` have the shape of `out`.
pub fn gather(schedule: &mut Schedule, axis: usize, array: &View, indices: &View, out: &View) -> Result<()> {
    let space = Space::of(0..out.rank(), &[out, indices, &array.span(axis, 0, 0, 2)]);
    let mut call = Call::new(schedule, out.len());
    let gather = Gather {
        slots: [call.output(out), call.input(indices), call.input(array)],
        target: Target::new(&mut call, axis, array),
        walk: call.walk(&space),
    };
    call.launch(gather, out.len())
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Gather {
    slots: [Slot; 3],
    target: Target,
    walk: Walk,
}

impl Program for Gather {
    fn write(&self, code: &Code) {
        let [out, indices, array] = self.slots;
        code.each(|task| {
            let point = self.walk.at(code, task);
            let (is_valid, position) = self.target.resolve(code, code.load(indices, point.offset(1)));
            let offset = point.offset(2) + position * code.word(self.target.stride);
            code.store(out, point.offset(0), code.load_if(is_valid, array, offset));
        });
    }
}

/// Each element of `out` belongs to one unit, which looks through the indices in order. That needs no atomic
/// addition, so it serves every type and gives the same bits on every run.
pub fn scatter_add(schedule: &mut Schedule, axis: usize, operands: [&View; 3], out: &View) -> Result<()> {
    let [base, indices, updates] = operands;
    let sums = if out.dtype.is_half() { schedule.scratch(DType::F32, &out.shape)? } else { out.clone() };
    region::copy(schedule, base, &sums)?;
    let count = updates.shape[axis];
    for start in (0..count).step_by(BATCH) {
        let [indices, updates] =
            [indices, updates].map(|view| view.span(axis, start as i64, 1, BATCH.min(count - start)));
        let lines = Space::of((0..out.rank()).filter(|&other| other != axis), &[&sums, &indices, &updates]);
        let owners = (schedule.device.parallelism / lines.len().max(1)).min(out.shape[axis]).max(1);
        let owners = 1usize << owners.ilog2();
        let mut call = Call::new(schedule, updates.len());
        let scatter = Scatter {
            dtype: sums.dtype,
            slots: [call.output(&sums), call.input(&indices), call.input(&updates)],
            target: Target::new(&mut call, axis, &sums),
            walk: call.walk(&lines),
            counts: [lines.len(), owners, updates.shape[axis]].map(|count| call.word(count)),
            steps: [&indices, &updates].map(|view| call.word(view.strides[axis])),
        };
        call.launch(scatter, lines.len() * owners)?;
    }
    if out.dtype.is_half() { region::copy(schedule, &sums, out) } else { Ok(()) }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Scatter {
    dtype: DType,
    slots: [Slot; 3],
    target: Target,
    walk: Walk,
    /// The lines along the axis, the units that share each, which are a power of two, and the indices in each.
    counts: [Word; 3],
    /// The strides of the indices and of the updates along the axis.
    steps: [Word; 2],
}

impl Program for Scatter {
    fn write(&self, code: &Code) {
        let ([sums, indices, updates], [lines, owners, count]) =
            (self.slots, self.counts.map(|count| code.word(count)));
        code.each(|task| {
            let (point, owner) = (self.walk.at(code, task % lines), task / lines);
            let starts = [0, 1, 2].map(|array| point.offset(array));
            code.repeat(code.index(0), count, code.index(1), |turn| {
                let index = code.load(indices, starts[1] + turn * code.word(self.steps[0]));
                let (is_valid, position) = self.target.resolve(code, index);
                code.when(is_valid & (position & (owners - 1)).eq(owner), || {
                    let at = starts[0] + position * code.word(self.target.stride);
                    let update = code.load(updates, starts[2] + turn * code.word(self.steps[1]));
                    code.store(
                        sums,
                        at,
                        code.load(sums, at).binary(Binary::Add, self.dtype, update).settled(self.dtype),
                    );
                });
            });
        });
    }
}

/// `out` may be the base itself, and then only the rows that change are touched.
pub fn put_rows(schedule: &mut Schedule, [base, indices, rows]: [&View; 3], out: &View) -> Result<()> {
    if base.buffer != out.buffer {
        region::copy(schedule, base, out)?;
    }
    let space = Space::of(0..2, &[rows, &indices.along(0, &rows.shape), &out.span(0, 0, 0, 2)]);
    let is_gated = schedule.step.is_gated;
    let mut call = Call::new(schedule, rows.len());
    if is_gated {
        call.bind_record(false);
    }
    let slots = [call.output(out), call.input(indices), call.input(rows)];
    let put = PutRows { slots, target: Target::new(&mut call, 0, out), walk: call.walk(&space), is_gated };
    call.launch(put, rows.len())
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct PutRows {
    slots: [Slot; 3],
    target: Target,
    walk: Walk,
    is_gated: bool,
}

impl Program for PutRows {
    fn write(&self, code: &Code) {
        let [out, indices, rows] = self.slots;
        code.each(|task| {
            let point = self.walk.at(code, task);
            let index = code.load(indices, point.offset(1));
            let is_valid = index.bits().lt(code.word(self.target.len).convert(index.ty).bits());
            code.when(if self.is_gated { is_valid & !code.has_failed() } else { is_valid }, || {
                let at = point.offset(2) + index.bits().as_index() * code.word(self.target.stride);
                code.store(out, at, code.load(rows, point.offset(0)));
            });
        });
    }
}
