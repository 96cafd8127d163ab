//! Reductions over any axes, in stages: each unit folds a few elements, and the next stage folds what they found.
//! That keeps the device busy whatever the shape, and makes long sums pairwise.

use crate::backend::cube::capabilities::Units;
use crate::backend::cube::code::{Code, Slot, Val, Word};
use crate::backend::cube::launch::{Call, Program, Schedule, Walk};
use crate::backend::cube::view::{Axis, Space, View};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Extreme, Reduction};

/// The elements that one unit folds, unless it can finish the reduction with a few times as many.
const CHUNK: usize = 64;

/// Over the axes on which `out` is shorter than `input`.
pub fn fold(schedule: &mut Schedule, reduction: Reduction, input: &View, out: &View) -> Result<()> {
    stage(schedule, Goal::Fold(reduction), input, None, out)
}

pub fn find(schedule: &mut Schedule, extreme: Extreme, input: &View, out: &View) -> Result<()> {
    stage(schedule, Goal::Find(extreme), input, None, out)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Goal {
    Fold(Reduction),
    Find(Extreme),
}

/// `positions`, laid out like `input`, are where an earlier stage found each element.
fn stage(schedule: &mut Schedule, goal: Goal, input: &View, positions: Option<&View>, out: &View) -> Result<()> {
    let (kept, folded): (Vec<_>, Vec<_>) =
        input.order().into_iter().partition(|&axis| input.shape[axis] == out.shape[axis]);
    let (kept, inner) = (Space::of(kept, &[input, out]), Space::of(folded, &[input]));
    let (len, is_search) = (inner.len(), matches!(goal, Goal::Find(_)));
    let (chunk, parts) = if len <= 4 * CHUNK { (len, 1) } else { (CHUNK, len.div_ceil(CHUNK)) };
    // Neighbouring units should read neighbouring elements, and a thread should stay in one place.
    let parts_inside = inner.pace(0) < kept.pace(0);
    let interleaves = parts_inside && matches!(schedule.device.units, Units::Cubes(_));
    let (spacing, step) = if interleaves { (1, parts) } else { (chunk, 1) };

    let part_axis = if parts_inside { kept.axes.len() } else { 0 };
    let mut last = kept.view(1, out);
    last.shape.insert(part_axis, 1);
    last.strides.insert(part_axis, 0);
    let mut shape = last.shape.clone();
    shape[part_axis] = parts;
    let (values, found) = match (parts, is_search) {
        (1, false) => (Some(last.clone()), None),
        (1, true) => (None, Some(last.clone())),
        _ => {
            let values = schedule.scratch(if input.dtype.is_half() { DType::F32 } else { input.dtype }, &shape)?;
            (Some(values), is_search.then(|| schedule.scratch(schedule.index_type(), &shape)).transpose()?)
        }
    };
    let mut axes: Vec<_> = kept.axes.iter().map(|axis| Axis::new(axis.len, [axis.strides[0], 0, 0])).collect();
    axes.insert(part_axis, Axis::new(parts, [0, 0, spacing as i64]));
    let written = values.as_ref().or(found.as_ref()).unwrap_or(&last);
    axes.iter_mut().zip(&written.strides).for_each(|(axis, &stride)| axis.strides[1] = stride);

    let (outer, mut call) = (Space::new(3, axes), Call::new(schedule, input.len()));
    let reduce = Reduce {
        goal,
        dtype: input.dtype,
        values: values.as_ref().map(|view| (call.output(view), view.dtype)),
        found: found.as_ref().map(|view| (call.output(view), view.dtype)),
        input: call.input(input),
        positions: positions.map(|view| call.input(view)),
        outer: call.walk(&outer),
        inner: call.walk(&inner),
        bounds: [len, chunk * step, step].map(|bound| call.word(bound)),
    };
    call.launch(reduce, outer.len())?;
    match values {
        Some(values) if parts > 1 => stage(schedule, goal, &values, found.as_ref(), &last),
        _ => Ok(()),
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Reduce {
    goal: Goal,
    dtype: DType,
    input: Slot,
    positions: Option<Slot>,
    values: Option<(Slot, DType)>,
    found: Option<(Slot, DType)>,
    /// Gives the offsets in the input and the output, and the first element to fold.
    outer: Walk,
    inner: Walk,
    /// The number of elements, how far one unit goes among them, and its step.
    bounds: [Word; 3],
}

impl Program for Reduce {
    fn write(&self, code: &Code) {
        code.each(|task| {
            let point = self.outer.at(code, task);
            let (start, first) = (point.offset(0), point.offset(2));
            let [len, reach, step] = self.bounds.map(|bound| code.word(bound));
            let range = [first, (first + reach).smaller(len), step];
            let offset = |element| start + self.inner.at(code, element).offset(0);
            let (value, position) = match self.goal {
                Goal::Fold(reduction) => {
                    let [value] = code.fold(range, [code.identity(reduction, self.dtype)], |element, [sum]| {
                        [sum.combine(reduction, self.dtype, code.load(self.input, offset(element)))]
                    });
                    (value, first)
                }
                Goal::Find(extreme) => {
                    let candidate = |element| {
                        let at = offset(element);
                        [code.load(self.input, at), self.positions.map_or(element, |slot| code.load(slot, at))]
                    };
                    let [value, position] = code.fold(range, candidate(first), |element, best| {
                        let other = candidate(element);
                        let wins = beats(extreme, other, best);
                        [0, 1].map(|part| wins.select(other[part], best[part]))
                    });
                    (value, position)
                }
            };
            if let Some((slot, dtype)) = self.values {
                code.store(slot, point.offset(1), value.settled(dtype));
            }
            if let Some((slot, dtype)) = self.found {
                code.store(slot, point.offset(1), position.convert(code.working(dtype)));
            }
        });
    }
}

/// Whether one element, with its position, is to be preferred to another.
pub(super) fn beats<'c>(extreme: Extreme, [a, at]: [Val<'c>; 2], [b, other]: [Val<'c>; 2]) -> Val<'c> {
    let (a, b) = if a.ty == DType::Bool { (a.count(), b.count()) } else { (a, b) };
    let is_earlier = at.lt(other);
    let by_value = (if extreme == Extreme::Max { a.gt(b) } else { a.lt(b) }) | a.eq(b) & is_earlier;
    match a.ty.is_float() {
        true => b.is_nan().select(a.is_nan() & is_earlier, a.is_nan() | by_value),
        false => by_value,
    }
}
