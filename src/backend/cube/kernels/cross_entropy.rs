//! The cross-entropy of rows of logits against labels, and its gradient.

use super::rows::{Rows, Team};
use crate::backend::cube::code::record::Cause;
use crate::backend::cube::code::{Code, Slot, Word};
use crate::backend::cube::launch::{Call, Program, Schedule};
use crate::backend::cube::view::View;
use crate::dtype::DType;
use crate::error::Result;

/// `out` gets the losses, or, given the `gradient` of those, that of the logits.
pub fn add(schedule: &mut Schedule, gradient: Option<&View>, logits: &View, labels: &View, out: &View) -> Result<()> {
    let (examples, classes) = (logits.shape[0], logits.shape[1]);
    let team = Team::new(schedule, classes, 3)?;
    let mut call = Call::new(schedule, logits.len());
    let mut bind = |view: &View, written| (call.bind(view, 1, written), call.word(view.strides[0]));
    let program = CrossEntropy {
        dtype: out.dtype,
        out: bind(out, true),
        logits: bind(logits, false),
        labels: bind(labels, false),
        gradient: gradient.map(|view| bind(view, false)),
        step: call.word(logits.strides[1]),
        rows: team.rows(&mut call, classes),
    };
    call.launch(program, team.tasks(examples))
}

/// Each array comes with the stride between its examples.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct CrossEntropy {
    /// That of `out`.
    dtype: DType,
    out: (Slot, Word),
    logits: (Slot, Word),
    labels: (Slot, Word),
    gradient: Option<(Slot, Word)>,
    step: Word,
    rows: Rows,
}

impl Program for CrossEntropy {
    fn write(&self, code: &Code) {
        self.rows.each(code, |row| {
            let start = |(_, stride): (Slot, Word)| row.index * code.word(stride);
            let offset = |class| start(self.logits) + code.word(self.step) * class;
            let logit = |class| code.load(self.logits.0, offset(class));
            let peak = row.max(1, logit);
            let sum = row.sum(1, |class| (logit(class) - peak).exp());
            let label = code.load(self.labels.0, start(self.labels));
            let is_valid = label.bits().lt(row.columns.convert(label.ty).bits());
            let class = label.bits().as_index();
            match self.gradient {
                None => row.once(|| {
                    let loss = peak - code.load_if(is_valid, self.logits.0, offset(class)) + sum.log();
                    code.store(self.out.0, start(self.out), loss.settled(self.dtype));
                }),
                Some(gradient) => {
                    let gradient = code.load(gradient.0, start(gradient));
                    row.for_columns(|value| {
                        let share = (logit(value) - peak).exp() * (gradient / sum);
                        let slope = value.eq(class).select(share - gradient, share);
                        code.store(self.out.0, start(self.out) + value, slope.settled(self.dtype));
                    });
                }
            }
            code.report(!is_valid, Cause::Label { label, classes: row.columns });
        });
    }
}
