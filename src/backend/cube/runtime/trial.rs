//! Runs the plain kernel and the candidates of a contest on one case, with random operands.

use super::buffer::{cast, on_host};
use super::{Buffer, Runtime, encode};
use crate::backend::Array;
use crate::backend::cube::launch::{Candidate, Case, Contest, Schedule};
use crate::backend::cube::view::View;
use crate::compiler::Layout;
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::ir::Type;
use cubecl::server::Handle;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

/// After so many elements the random ones repeat. It is a prime, so that no two rows are alike.
const PERIOD: usize = 8191;
/// A result of more elements is compared at its end alone. The ragged cases are smaller.
const MAX_COMPARED: usize = 1 << 18;
const TAIL: usize = 1 << 14;
const TIMED_RUNS: usize = 3;

pub struct Trial<'a> {
    runtime: &'static Runtime,
    contest: &'a Contest<'a>,
    case: &'a Case,
    /// The record and the operands.
    table: Vec<Handle>,
    expected: Vec<Vec<f32>>,
}

/// The elements of a buffer, up to the view's last.
fn extent(view: &View) -> usize {
    let spans = view.shape.iter().zip(&view.strides).map(|(len, &stride)| (len - 1) * stride as usize);
    view.offset as usize + spans.sum::<usize>() + 1
}

/// A buffer for `view` that repeats `pattern`.
fn filled(runtime: &'static Runtime, view: &View, pattern: &[f32]) -> Result<Handle> {
    let elements = cast(&on_host(DType::F32, bytemuck::cast_slice(pattern))?, view.dtype)?;
    let bytes = runtime.capabilities.bytes(view.dtype, extent(view))?;
    encode(runtime, view.dtype, elements.bytes(), |_, stored| {
        runtime.queue().upload(bytes, &stored.repeat((bytes as usize).div_ceil(stored.len()))[..bytes as usize])
    })
}

impl<'a> Trial<'a> {
    /// Runs the plain kernel.
    pub fn new(runtime: &'static Runtime, contest: &'a Contest<'a>, case: &'a Case) -> Result<Self> {
        let (mut table, mut state) = (vec![runtime.no_fault.clone()], 1u32);
        let mut draw = |_| {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            state.cast_signed() as f32 / i32::MAX as f32
        };
        for view in &case.operands {
            table.push(filled(runtime, view, &Vec::from_iter((0..PERIOD).map(&mut draw)))?);
        }
        let mut trial = Self { runtime, contest, case, table, expected: Vec::new() };
        if let Some(prepare) = contest.prepare {
            let mut schedule = case.schedule(&runtime.capabilities);
            prepare(&mut schedule, case)?;
            trial.run(&schedule, &trial.blank_table()?)?;
        }
        trial.expected = trial.results(None)?;
        ensure!(trial.expected.iter().flatten().all(|number| number.is_finite()), Device, "the plain kernel gave NaN");
        Ok(trial)
    }

    /// With results of NaN, so that an element which a kernel leaves out is wrong.
    fn blank_table(&self) -> Result<Vec<Handle>> {
        let results = self.case.results.iter().map(|view| filled(self.runtime, view, &[f32::NAN; 64]));
        self.table.iter().cloned().map(Ok).chain(results).collect()
    }

    fn schedule(&self, candidate: Option<usize>) -> Result<Schedule<'static>> {
        let mut schedule = self.case.schedule(&self.runtime.capabilities);
        (self.contest.add)(&mut schedule, candidate, self.case).map(|()| schedule)
    }

    fn run(&self, schedule: &Schedule, table: &[Handle]) -> Result<Duration> {
        let mut queue = self.runtime.queue();
        queue.drain();
        let start = Instant::now();
        // SAFETY: each buffer holds its view, and belongs to this trial.
        let submit = AssertUnwindSafe(|| unsafe { queue.submit(schedule, table.to_vec()) });
        catch_unwind(submit).map_err(|_| error!(Device, "its launch panicked"))??;
        queue.drain();
        Ok(start.elapsed())
    }

    fn results(&self, candidate: Option<usize>) -> Result<Vec<Vec<f32>>> {
        let table = self.blank_table()?;
        self.run(&self.schedule(candidate)?, &table)?;
        let read = |view: &View| {
            let len = if view.len() > MAX_COMPARED { TAIL } else { view.len() };
            let buffer = Buffer { runtime: self.runtime, handle: table[view.buffer].clone(), fault: None };
            let mut layout = Layout::ROW_MAJOR;
            layout.offset = (extent(view) - len).into();
            let array =
                Array { storage: buffer.into_contents().into(), layout, ty: Type::new(view.dtype, &[len.into()]) };
            cast(&Buffer::of(&array).download(&array)?, DType::F32)?.to_vec()
        };
        self.case.results.iter().map(read).collect()
    }

    /// Says why a candidate cannot be trusted.
    pub fn check(&self, candidate: usize) -> Result<()> {
        let results = self.results(Some(candidate))?;
        for ((found, expected), view) in results.iter().zip(&self.expected).zip(&self.case.results) {
            let rounding = self.contest.candidates[candidate].rounding.max(Candidate::rounding_of(view.dtype));
            let largest = expected.iter().fold(0.0, |largest, number| number.abs().max(largest));
            let tolerance = largest * (4.0 * rounding as f32).max(1e-4);
            for (found, expected) in found.iter().zip(expected) {
                let is_close = (found - expected).abs() <= tolerance;
                ensure!(is_close, Device, "it gave {found} where the plain kernel gives {expected}");
            }
        }
        Ok(())
    }

    /// The shortest of a few runs.
    pub fn time(&self, candidate: Option<usize>) -> Result<Duration> {
        let (schedule, table) = (self.schedule(candidate)?, self.blank_table()?);
        (0..TIMED_RUNS).try_fold(Duration::MAX, |shortest, _| Ok(self.run(&schedule, &table)?.min(shortest)))
    }
}
