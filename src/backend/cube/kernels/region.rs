//! A fused region as one kernel. One with row-wise work walks each row once for every reduction, and computes the
//! elements anew each time: they are in cache, and registers could not hold a row of any length.

use super::row_operations::Statistics;
use super::rows::{Row, Rows, Team};
use crate::backend::cube::code::{Code, Slot, Val, Word};
use crate::backend::cube::launch::{Call, Program, Schedule, Walk};
use crate::backend::cube::view::{Axis, Space, View};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Action, Binary, Epilogue, Instruction, Op, Reduction, Region, Unary};
use std::sync::Arc;

/// The elements that a unit loads and stores at once, where the layouts allow.
const WIDTH: usize = 4;

pub fn add(schedule: &mut Schedule, region: &Arc<Region>, operands: &[View], results: &[View]) -> Result<()> {
    region.instructions.iter().try_for_each(|instruction| schedule.device.stored(instruction.dtype).map(drop))?;
    let (full, has_rows) = (&operands[0], region.has_rows());
    // Results come first, for the sake of those that replace an operand.
    let mut views: Vec<View> = results.iter().chain(operands).cloned().collect();
    let last = full.rank().saturating_sub(1);
    for view in views.iter_mut().filter(|view| has_rows && view.shape[last] != full.shape[last]) {
        (view.shape[last], view.strides[last]) = (full.shape[last], 0);
    }
    let all: Vec<&View> = views.iter().collect();
    let (mut space, mut inner) = match has_rows {
        true => (Space::of(0..last, &all), Axis::of(last, &all)),
        false => {
            let mut space = Space::of(results[0].order(), &all);
            let inner = space.axes.pop().unwrap_or_else(|| Axis::new(1, vec![0; views.len()]));
            (space, inner)
        }
    };
    let divides = |instruction: &Instruction| {
        matches!(instruction.action, Action::Apply(Op::Binary(Binary::FloorDiv | Binary::Rem)))
    };
    let suits_vectors = !schedule.step.can_fail && !region.instructions.iter().any(divides);
    let passes = 1 + 2 * region.instructions.iter().filter(|item| item.needs_rows()).count();
    let width =
        if suits_vectors && !Call::is_small(full.len()) { vectorise(&views, &mut space, &mut inner) } else { 1 };
    let team = has_rows.then(|| Team::new(schedule, inner.len, passes)).transpose()?;

    let is_gated = schedule.step.is_gated;
    let mut call = Call::new(schedule, full.len());
    if is_gated {
        call.bind_record(false);
    }
    let bind = |(at, view)| call.bind(view, if inner.strides[at] == 0 { 1 } else { width }, at < results.len());
    let slots = views.iter().enumerate().map(bind).collect();
    let rows = team.map(|team| {
        let steps = inner.strides.iter().map(|&stride| call.word(stride)).collect();
        (team.rows(&mut call, inner.len), steps)
    });
    if !has_rows {
        space.axes.push(inner);
    }
    let fused = Fused { region: region.clone(), width, slots, walk: call.walk(&space), rows, is_gated };
    call.launch(fused, team.map_or(space.len(), |team| team.tasks(space.len())))
}

/// Counts in vectors, if every array has whole and aligned ones along `inner` or repeats one element there.
fn vectorise(views: &[View], outer: &mut Space, inner: &mut Axis) -> usize {
    let is_aligned = |at: usize| {
        outer
            .axes
            .iter()
            .map(|axis| axis.strides[at])
            .chain([views[at].offset])
            .all(|number| number % WIDTH as i64 == 0)
    };
    let suits = |at: usize| inner.strides[at] == 0 || inner.strides[at] == 1 && is_aligned(at);
    if !inner.len.is_multiple_of(WIDTH) || !(0..views.len()).all(suits) {
        return 1;
    }
    inner.len /= WIDTH;
    for axis in &mut outer.axes {
        let vectors = axis.strides.iter_mut().zip(&inner.strides).filter(|(_, step)| **step == 1);
        vectors.for_each(|(stride, _)| *stride /= WIDTH as i64);
    }
    WIDTH
}

fn instruction(action: Action, operands: &[usize], dtype: DType) -> Instruction {
    Instruction { action, operands: operands.into(), dtype, per_row: false }
}

/// Also casts, if the types differ.
pub fn copy(schedule: &mut Schedule, from: &View, to: &View) -> Result<()> {
    let mut instructions = vec![instruction(Action::Load(0), &[], from.dtype)];
    if from.dtype != to.dtype {
        instructions.push(instruction(Action::Apply(Op::Cast(to.dtype)), &[0], to.dtype));
    }
    let region = Region { results: vec![instructions.len() - 1], instructions };
    add(schedule, &Arc::new(region), std::slice::from_ref(from), std::slice::from_ref(to))
}

/// Applies an epilogue to `sums`, after a kernel that could not. They may be `out`. The bias, if any, lies along `axis`.
pub fn finish(
    schedule: &mut Schedule,
    epilogue: Epilogue,
    (terms, axis): (&[View], usize),
    sums: &View,
    out: &View,
) -> Result<()> {
    if epilogue == Epilogue::NONE {
        return Ok(());
    }
    let mut operands = [std::slice::from_ref(sums), terms].concat();
    if epilogue.bias {
        operands[1] = terms[0].along(axis, &out.shape);
    }
    let mut instructions = vec![instruction(Action::Load(0), &[], sums.dtype)];
    for term in 1..operands.len() {
        let sum = instructions.len() - 1;
        instructions.push(instruction(Action::Load(term), &[], sums.dtype));
        instructions.push(instruction(Action::Apply(Op::Binary(Binary::Add)), &[sum, sum + 1], sums.dtype));
    }
    if epilogue.relu {
        instructions.push(instruction(Action::Apply(Op::Unary(Unary::Relu)), &[instructions.len() - 1], sums.dtype));
    }
    if sums.dtype != out.dtype {
        instructions.push(instruction(Action::Apply(Op::Cast(out.dtype)), &[instructions.len() - 1], out.dtype));
    }
    let region = Region { results: vec![instructions.len() - 1], instructions };
    add(schedule, &Arc::new(region), &operands, std::slice::from_ref(out))
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Fused {
    region: Arc<Region>,
    width: usize,
    /// The results and then the operands.
    slots: Vec<Slot>,
    walk: Walk,
    /// With the stride of each array along a row.
    rows: Option<(Rows, Vec<Word>)>,
    is_gated: bool,
}

impl Program for Fused {
    fn is_update(&self) -> bool {
        self.is_gated && self.rows.is_none()
    }

    fn write(&self, code: &Code) {
        let writer = |position| {
            let (point, len) = (self.walk.at(code, position), self.region.instructions.len());
            let starts = (0..self.slots.len()).map(|array| point.offset(array)).collect();
            Writer { code, fused: self, starts, per_row: vec![None; len], statistics: vec![None; len] }
        };
        match &self.rows {
            Some((rows, _)) => rows.each(code, |row| writer(row.index).write_row(row)),
            None if self.is_gated => code.when(!code.has_failed(), || code.each(|at| writer(at).store(None, false))),
            None => code.each(|at| writer(at).store(None, false)),
        }
    }
}

struct Writer<'c> {
    code: &'c Code<'c>,
    fused: &'c Fused,
    /// Each array's offset of the element, or of the row.
    starts: Vec<Val<'c>>,
    /// The values that are known for the whole row.
    per_row: Vec<Option<Val<'c>>>,
    /// What each row-wise operation has learnt of the row.
    statistics: Vec<Option<Statistics<'c>>>,
}

impl<'c> Writer<'c> {
    fn offset(&self, array: usize, column: Option<Val<'c>>) -> Val<'c> {
        match (column, &self.fused.rows) {
            (Some(column), Some((_, steps))) => self.starts[array] + column * self.code.word(steps[array]),
            _ => self.starts[array],
        }
    }

    /// The values of some instructions at one column.
    fn values(&self, wanted: &[usize], column: Option<Val<'c>>) -> Vec<Val<'c>> {
        let mut known = self.per_row.clone();
        wanted.iter().map(|&position| self.value(position, column, &mut known)).collect()
    }

    fn value(&self, position: usize, column: Option<Val<'c>>, known: &mut [Option<Val<'c>>]) -> Val<'c> {
        if let Some(value) = known[position] {
            return value;
        }
        let Region { instructions, results } = &*self.fused.region;
        let Instruction { action, operands, .. } = &instructions[position];
        let x: Vec<_> = operands.iter().map(|&operand| self.value(operand, column, known)).collect();
        let value = match (action, self.statistics[position]) {
            (Action::Load(operand), _) => {
                let array = results.len() + operand;
                self.code.load(self.fused.slots[array], self.offset(array, column))
            }
            (Action::MultiplyAdd, _) => x[0] * x[1] + x[2],
            (_, Some(statistics)) => statistics.element(&x),
            (Action::Apply(op), _) => self.code.apply(op, instructions[operands[x.len() - 1]].dtype, &x),
            (Action::Expand, _) => x[0],
            (Action::Second, _) => unreachable!("a second result is known for the whole row"),
        };
        *known[position].insert(value)
    }

    /// Stores the results that are per row, or the others. All are computed first, as one may replace an operand.
    fn store(&self, column: Option<Val<'c>>, per_row: bool) {
        let Region { instructions, results } = &*self.fused.region;
        let (arrays, wanted): (Vec<_>, Vec<_>) =
            results.iter().copied().enumerate().filter(|&(_, number)| instructions[number].per_row == per_row).unzip();
        for (array, value) in arrays.into_iter().zip(self.values(&wanted, column)) {
            self.code.store(self.fused.slots[array], self.offset(array, column), value);
        }
    }

    fn write_row(&mut self, row: &Row<'c>) {
        let (instructions, width) = (&self.fused.region.instructions, self.fused.width);
        for (position, Instruction { action, operands, dtype, per_row }) in instructions.iter().enumerate() {
            match action {
                Action::Apply(Op::Reduce(reduction, ..)) => {
                    let folded = row.fold(*reduction, *dtype, width, |column| self.values(operands, Some(column))[0]);
                    let is_choice = matches!(reduction, Reduction::Max | Reduction::Min);
                    self.per_row[position] = Some(if is_choice { folded } else { folded.settled(*dtype) });
                }
                Action::Apply(Op::Heavy(heavy)) => {
                    let elements = |count: usize, column| self.values(&operands[..count], Some(column));
                    self.statistics[position] = Some(Statistics::measure(row, heavy, width, elements));
                }
                Action::Second => self.per_row[position] = self.statistics[position - 1].map(Statistics::scale),
                _ if *per_row => self.per_row[position] = Some(self.values(&[position], None)[0]),
                _ => {}
            }
        }
        row.for_columns(|column| self.store(Some(column), false));
        if self.fused.region.results.iter().any(|&result| instructions[result].per_row) {
            row.once(|| self.store(None, true));
        }
    }
}
