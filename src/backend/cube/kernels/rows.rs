//! Work on whole rows. Some lanes of a cube share each row, and combine what they find through their plane or
//! through shared memory.

use crate::backend::cube::capabilities::Units;
use crate::backend::cube::code::{Code, Val, Word};
use crate::backend::cube::launch::{Call, Schedule};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::Reduction;

/// The terms that one lane adds up before it starts a new sum, so that long sums keep their digits.
const BLOCK: u32 = 64;
/// The most values that a lane reads from shared memory between two barriers.
const RADIX: u32 = 16;

/// How a launch shares out rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Team {
    lanes: u32,
    /// The lanes that can exchange values without shared memory.
    plane: u32,
}

impl Team {
    /// For a kernel that walks its rows so many times.
    pub fn new(schedule: &Schedule, columns: usize, passes: usize) -> Result<Self> {
        let lanes = match (schedule.device.units, columns) {
            (Units::Threads(_), _) | (_, ..=32) => 1,
            (_, ..=2048) if !schedule.device.has_quick_barriers => 1,
            (Units::Cubes(units), ..=2048) => units.min(32),
            (Units::Cubes(units), _) => units,
        };
        let rounds = columns.div_ceil(lanes as usize);
        schedule.check_iterations((rounds + rounds / 16 + 64) * passes)?;
        Ok(Self { lanes, plane: schedule.device.plane.unwrap_or(1).min(lanes) })
    }

    pub fn rows(self, call: &mut Call, columns: usize) -> Rows {
        Rows { team: self, columns: call.word(columns) }
    }

    pub fn tasks(self, rows: usize) -> usize {
        rows * self.lanes as usize
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Rows {
    team: Team,
    columns: Word,
}

/// One lane's part in one row.
pub struct Row<'c> {
    code: &'c Code<'c>,
    team: Team,
    pub index: Val<'c>,
    pub columns: Val<'c>,
    lane: Val<'c>,
    /// False past the last row. Those lanes repeat that row, to meet every barrier, and store nothing.
    is_real: Val<'c>,
}

impl Rows {
    pub fn each<'c>(&self, code: &'c Code, body: impl FnOnce(&Row<'c>)) {
        let (team, columns) = (self.team, code.word(self.columns));
        if team.lanes == 1 {
            let (lane, is_real) = (code.index(0), code.integer(DType::Bool, 1));
            return code.each(|index| body(&Row { code, team, index, columns, lane, is_real }));
        }
        let (task, tasks) = (code.cube() * code.units() + code.unit(), code.word(Word::TASKS));
        let index = task.smaller(tasks - 1) / team.lanes;
        body(&Row { code, team, index, columns, lane: task % team.lanes, is_real: task.lt(tasks) });
    }
}

impl<'c> Row<'c> {
    /// Folds the elements of the row, which are vectors of `width`. Every lane gets the result.
    pub fn fold(
        &self,
        reduction: Reduction,
        dtype: DType,
        width: usize,
        element: impl FnOnce(Val<'c>) -> Val<'c>,
    ) -> Val<'c> {
        let (code, lanes) = (self.code, self.team.lanes);
        let combine = |a: Val<'c>, b| a.combine(reduction, dtype, b);
        let identity = code.identity(reduction, dtype).spread(width);
        let run = |start: Val<'c>, end| {
            code.fold([start, end, code.index(lanes)], [identity], |column, [sum]| [combine(sum, element(column))])[0]
        };
        let value = if reduction == Reduction::Sum && dtype.is_float() {
            let blocks = [self.lane, self.columns, code.index(lanes * BLOCK)];
            code.fold(blocks, [identity], |start, [sum]| {
                [sum + run(start, (start + lanes * BLOCK).smaller(self.columns))]
            })[0]
        } else {
            run(self.lane, self.columns)
        };
        let number = value.lanes().into_iter().reduce(combine).unwrap_or(value);
        match dtype {
            DType::Bool => self.exchange(number.count(), reduction, DType::U32).ne(0),
            _ => self.exchange(number, reduction, dtype),
        }
    }

    fn exchange(&self, mut value: Val<'c>, reduction: Reduction, dtype: DType) -> Val<'c> {
        let (code, Team { lanes, plane }) = (self.code, self.team);
        // Not every device can shuffle 64 bits.
        let mut done = if value.ty.size() == 4 { plane } else { 1 };
        for bit in 0..done.ilog2() {
            value = value.combine(reduction, dtype, value.shuffle(1 << bit));
        }
        let shared = (done < lanes).then(|| code.shared(value.ty, 1, code.units()));
        while let Some(shared) = shared.filter(|_| done < lanes) {
            let (unit, span) = (code.unit(), lanes.min(done * RADIX));
            code.write(shared, unit, value);
            code.barrier();
            let first = unit & !(span - 1);
            let others = [first + done, first + span, code.index(done)];
            [value] = code.fold(others, [code.read(shared, first)], |other, [sum]| {
                [sum.combine(reduction, dtype, code.read(shared, other))]
            });
            code.barrier();
            done = span;
        }
        value
    }

    pub fn sum(&self, width: usize, element: impl FnOnce(Val<'c>) -> Val<'c>) -> Val<'c> {
        self.fold(Reduction::Sum, DType::F32, width, element)
    }

    pub fn max(&self, width: usize, element: impl FnOnce(Val<'c>) -> Val<'c>) -> Val<'c> {
        self.fold(Reduction::Max, DType::F32, width, element)
    }

    /// Runs `body` on each column, in the lane that has read it.
    pub fn for_columns(&self, body: impl FnOnce(Val<'c>)) {
        let code = self.code;
        code.when(self.is_real, || code.repeat(self.lane, self.columns, code.index(self.team.lanes), body));
    }

    /// Runs `body` in one lane, once the others have read all that they need.
    pub fn once(&self, body: impl FnOnce()) {
        if self.team.lanes > 1 {
            self.code.barrier();
        }
        self.code.when(self.is_real & self.lane.eq(0), body);
    }
}
