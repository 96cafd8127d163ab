//! Runs a compiled graph: one plan, or stages between which the host acts.

use super::contract::Executable;
use super::sizes::Sizes;
use super::{Array, Device, display, observer};
use crate::compiler::{Compiled, Plan, Routine, Stage, StageInput, Work};
use crate::dtype::{DType, Number};
use crate::error::{Result, ensure};
use crate::ir::{Op, Trips, Type};
use crate::shape::Size;
use crate::shape::guards::Guard;
use parking_lot::Mutex;
use smallvec::SmallVec;
use std::sync::Arc;

/// The values of its late symbols for which a plan stays bound.
const MAX_BINDINGS: usize = 8;

/// A compiled graph on a device, at exact sizes for the symbols that are not late.
pub(crate) struct Runnable(Kind);

enum Kind {
    Whole(Box<dyn Executable>),
    Staged(Staged),
}

type Bindings = Vec<(SmallVec<[i64; 2]>, Arc<dyn Executable>)>;

struct Staged {
    device: Device,
    routine: Arc<Routine>,
    /// For each plan, the latest first.
    bindings: Vec<Mutex<Bindings>>,
}

/// What a run needs to bind late symbols.
pub(crate) struct Late<'a> {
    /// Empty, or the value of every symbol so far, with -1 for those that are not bound. The run adds to it.
    pub found: &'a mut Vec<i64>,
    pub is_silent: bool,
    /// The run stops with an error as soon as one of these does not hold.
    pub guards: &'a [Guard],
}

impl Runnable {
    /// `symbols` meet the guards under which the graph was traced.
    pub fn bind(device: Device, compiled: &Compiled, symbols: &[i64]) -> Result<Self> {
        Ok(Self(match compiled {
            Compiled::Plan(plan) => Kind::Whole(device.backend().bind(plan, symbols)?),
            Compiled::Routine(routine, plans) => {
                let bindings = (0..*plans).map(|_| Mutex::default()).collect();
                Kind::Staged(Staged { device, routine: routine.clone(), bindings })
            }
        }))
    }

    /// As [`Executable::run`].
    #[inline]
    pub fn run(
        &self,
        symbols: &[i64],
        late: Late,
        inputs: &[&Array],
        expendable: &dyn Fn(usize) -> bool,
        emit: &mut dyn FnMut(Array),
    ) -> Result<()> {
        let staged = match &self.0 {
            Kind::Whole(executable) => return executable.run(inputs, expendable, emit),
            Kind::Staged(staged) => staged,
        };
        if late.found.is_empty() {
            late.found.extend(symbols);
        }
        let mut run = Run { staged, late };
        let outputs = run.routine(&staged.routine, &|index| inputs[index], Some(expendable));
        outputs.map(|outputs| outputs.into_iter().for_each(emit))
    }
}

struct Run<'a> {
    staged: &'a Staged,
    late: Late<'a>,
}

fn is_true(array: &Array) -> Result<bool> {
    array.read(|bytes| Ok(bytes[0] != 0))
}

impl Run<'_> {
    /// `expendable` is given for the outermost routine.
    fn routine<'a>(
        &mut self,
        routine: &Routine,
        input: &dyn Fn(usize) -> &'a Array,
        expendable: Option<&dyn Fn(usize) -> bool>,
    ) -> Result<Vec<Array>> {
        fn find<'b, 'a: 'b>(
            source: StageInput,
            input: &dyn Fn(usize) -> &'a Array,
            results: &'b [Option<Array>],
        ) -> &'b Array {
            match source {
                StageInput::Input(index) => input(index),
                StageInput::Result(index) => results[index].as_ref().expect("a result lives until its last read"),
            }
        }
        let mut results = Vec::new();
        for (index, stage) in routine.stages.iter().enumerate() {
            let operands: SmallVec<[_; 8]> =
                stage.operands.iter().map(|&operand| find(operand, input, &results)).collect();
            let is_expendable = |operand: usize| match (stage.operands[operand], expendable) {
                // An output that is this very input must stay as it is.
                (source @ StageInput::Input(input), Some(expendable)) => {
                    expendable(input) && !routine.outputs.contains(&source)
                }
                _ => false,
            };
            let new = self
                .stage(stage, &operands, &is_expendable)
                .map_err(|error| error.at(|| (stage.origin.clone(), String::new())))?;
            drop(operands);
            // A later stage that does not read these would miss their faults, and would update parameters.
            if expendable.is_some() && index + 1 < routine.stages.len() {
                new.iter().try_for_each(Array::check_fault)?;
            }
            results.extend(new.into_iter().map(Some));
            stage.last_reads.iter().for_each(|&dead| results[dead] = None);
        }
        Ok(routine.outputs.iter().map(|&output| find(output, input, &results).clone()).collect())
    }

    /// The first outputs of a routine inside a stage.
    fn body<'a>(&mut self, body: &Routine, input: &dyn Fn(usize) -> &'a Array, count: usize) -> Result<Vec<Array>> {
        let mut outputs = self.routine(body, input, None)?;
        outputs.drain(count..).try_for_each(|kept| kept.check_fault())?;
        Ok(outputs)
    }

    fn stage(&mut self, stage: &Stage, operands: &[&Array], expendable: &dyn Fn(usize) -> bool) -> Result<Vec<Array>> {
        match &stage.work {
            Work::Kernels { plan, number, late } => {
                let mut results = Vec::with_capacity(plan.outputs.len());
                let (bound, emit) = (self.bound(plan, *number, late)?, &mut |array| results.push(array));
                bound.run(operands, expendable, emit)?;
                return Ok(results);
            }
            Work::Cond { branches, results } => {
                let branch = &branches[usize::from(!is_true(operands[0])?)];
                return self.body(branch, &|index| operands[1 + index], *results);
            }
            Work::Loop { body, trips, carries, scanned, stacks } => {
                return self.repeat(body, trips, [*carries, *scanned], stacks, operands);
            }
            Work::Bind(symbol) => {
                self.bind(*symbol, operands[0].to_size()?);
                let holds = self.late.guards.iter().all(|guard| guard.may_hold(self.late.found));
                ensure!(holds, Compile, "the graph was traced for another size here");
            }
            Work::Observe(observer) => {
                let arrays = Vec::from_iter(operands.iter().copied().cloned());
                if !self.late.is_silent {
                    observer::show_later(observer, arrays.clone());
                }
                return Ok(arrays);
            }
            Work::Print(_) if self.late.is_silent => {}
            Work::Print(label) => display::print(&operands[0].labelled(label)?),
        }
        Ok(vec![operands[0].clone()])
    }

    fn bound(&self, plan: &Arc<Plan>, number: usize, late: &[usize]) -> Result<Arc<dyn Executable>> {
        let values: SmallVec<_> = late.iter().map(|&symbol| self.late.found[symbol]).collect();
        let mut bindings = self.staged.bindings[number].lock();
        if let Some((_, bound)) = bindings.iter().find(|(numbers, _)| *numbers == values) {
            return Ok(bound.clone());
        }
        let bound = Arc::<dyn Executable>::from(self.staged.device.backend().bind(plan, self.late.found)?);
        bindings.truncate(MAX_BINDINGS - 1);
        bindings.insert(0, (values, bound.clone()));
        Ok(bound)
    }

    fn bind(&mut self, symbol: usize, value: i64) {
        let found = &mut *self.late.found;
        found.resize(found.len().max(symbol + 1), -1);
        found[symbol] = value;
    }

    fn repeat(
        &mut self,
        body: &Routine,
        trips: &Trips,
        [carries, scanned]: [usize; 2],
        stacks: &[Type],
        operands: &[&Array],
    ) -> Result<Vec<Array>> {
        let device = self.staged.device;
        let count = if let Trips::Count(size) = trips { Some(Sizes::new(self.late.found).value(size)) } else { None };
        let mut sources = body.stages.iter().flat_map(|stage| &stage.operands).chain(&body.outputs);
        let reads_step = sources.any(|source| *source == StageInput::Input(0));
        let number = |step: i64| Array::filled(device, Number::Int(step.into()), Type::new(DType::I64, &[]));
        let (mut step, mut state) = (0, Vec::from_iter(operands[..carries].iter().copied().cloned()));
        let mut rows = vec![Vec::new(); stacks.len()];
        while count.map_or_else(|| is_true(&state[0]), |count| Ok(step < count))? {
            for scanned in &operands[carries..carries + scanned] {
                state.push(scanned.row(step)?);
            }
            let number = reads_step.then(|| number(step)).transpose()?;
            let input = |index: usize| match index.checked_sub(1) {
                Some(operand) => state.get(operand).unwrap_or(operands[operand]),
                None => number.as_ref().expect("the body reads its step"),
            };
            state = self.body(body, &input, carries + stacks.len())?;
            rows.iter_mut().zip(state.drain(carries..)).for_each(|(rows, row)| rows.push(row));
            step += 1;
        }
        if let Trips::While(symbol) = trips {
            self.bind(*symbol, step);
        }
        for (ty, rows) in stacks.iter().zip(rows) {
            state.push(stack(device, rows, Sizes::new(self.late.found).ty(ty)?)?);
        }
        Ok(state)
    }
}

fn stack(device: Device, mut rows: Vec<Array>, ty: Type) -> Result<Array> {
    if rows.is_empty() {
        return Array::filled(device, Number::Int(0), ty)?.copied();
    }
    // They are row-major.
    rows.iter_mut().for_each(|row| row.ty.shape.insert(0, Size::ONE));
    Ok(device.apply(&Op::Concat(0), &Vec::from_iter(&rows))?.remove(0))
}
