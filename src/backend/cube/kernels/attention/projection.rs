//! The product of each query's mixed values with their gradient, which is the weighted mean of its weights' gradients.

use crate::backend::cube::code::{Code, Slot, Word};
use crate::backend::cube::kernels::rows::{Rows, Team};
use crate::backend::cube::launch::{Call, Program, Schedule, Walk};
use crate::backend::cube::view::{Space, View};
use crate::dtype::DType;
use crate::error::Result;

/// Gives scratch with one number for each row.
pub fn add(schedule: &mut Schedule, factors: [&View; 2]) -> Result<View> {
    let (shape, features) = (&factors[0].shape, factors[0].shape[3]);
    let out = schedule.scratch(DType::F32, &[shape[0], shape[1], shape[2], 1])?;
    let team = Team::new(schedule, features, 1)?;
    let mut call = Call::new(schedule, usize::MAX);
    let program = Projection {
        out: call.output(&out),
        factors: factors.map(|view| (call.input(view), call.word(view.strides[3]))),
        walk: call.walk(&Space::of(0..3, &factors)),
        rows: team.rows(&mut call, features),
    };
    call.launch(program, team.tasks(out.len())).map(|()| out)
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Projection {
    out: Slot,
    /// Each with its stride along the features.
    factors: [(Slot, Word); 2],
    walk: Walk,
    rows: Rows,
}

impl Program for Projection {
    fn write(&self, code: &Code) {
        self.rows.each(code, |row| {
            let point = self.walk.at(code, row.index);
            let sum = row.sum(1, |feature| {
                let [a, b] = [0, 1].map(|at| {
                    let (slot, stride) = self.factors[at];
                    code.load(slot, point.offset(at) + feature * code.word(stride))
                });
                a * b
            });
            row.once(|| code.store(self.out, row.index, sum));
        });
    }
}
