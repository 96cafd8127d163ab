//! Turns operations whose sizes are known into launches over a table of buffers, which come only when they run.

use super::capabilities::Capabilities;
use super::kernels::{
    attention, convolution, cross_entropy, generate, index, nonzero, ordered, pooling, product, reduce, region,
};
use super::launch::{Generated, check_count};
use super::library::Routine;
use super::view::View;
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::ir::{Composite, Op, Window};
use crate::shape::Size;
use cubecl::prelude::Client;
use cubecl::server::Handle;

pub(super) enum Launch {
    Generated(Generated),
    /// One of the library's kernels, and the launches that stand in for it if it refuses the operands.
    Library(Box<Routine>, Vec<Launch>),
}

/// Queues launches in order.
///
/// # Safety
/// Each buffer of `table` is as large as the schedule was told, and the written ones are nobody else's.
pub(super) unsafe fn submit(launches: &[Launch], client: &Client, table: &[Handle]) {
    for launch in launches {
        // SAFETY: the caller's promise.
        unsafe {
            match launch {
                Launch::Generated(generated) => generated.submit(client, table),
                Launch::Library(routine, _) if routine.submit(client, table) => {}
                Launch::Library(_, fallback) => submit(fallback, client, table),
            }
        }
    }
}

/// The operation that launches are being added for.
#[derive(Clone, Copy, Default)]
pub(super) struct Step {
    /// The number by which its faults are known.
    pub site: u32,
    pub can_fail: bool,
    /// It writes over a parameter, and must do nothing after a fault.
    pub is_gated: bool,
}

pub(super) struct Schedule<'d> {
    pub device: &'d Capabilities,
    pub launches: Vec<Launch>,
    pub step: Step,
    /// The sizes of the scratch buffers, which end the table. Each operation has them all to itself.
    pub scratch: Vec<u64>,
    first_scratch: usize,
    scratch_taken: usize,
}

impl<'d> Schedule<'d> {
    /// The buffer that holds the record of faults.
    pub const RECORD: usize = 0;

    /// The caller has numbered `buffers` buffers, the record among them.
    pub fn new(device: &'d Capabilities, buffers: usize) -> Self {
        let (launches, scratch) = (Vec::new(), Vec::new());
        Self { device, launches, step: Step::default(), scratch, first_scratch: buffers, scratch_taken: 0 }
    }

    pub fn push(&mut self, launch: Launch) {
        self.launches.push(launch);
    }

    /// The launches that `work` adds, taken out of the schedule.
    pub fn aside(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<Vec<Launch>> {
        let first = self.launches.len();
        work(self).map(|()| self.launches.split_off(first))
    }

    pub fn scratch(&mut self, dtype: DType, shape: &[usize]) -> Result<View> {
        let len = shape.iter().fold(1usize, |len, &size| len.saturating_mul(size));
        let (bytes, index) = (self.device.bytes(dtype, len)?, self.scratch_taken);
        self.scratch.resize(self.scratch.len().max(index + 1), 0);
        self.scratch[index] = self.scratch[index].max(bytes);
        self.scratch_taken += 1;
        Ok(View::dense(self.first_scratch + index, dtype, shape))
    }

    /// Runs `work`, and then frees the scratch buffers that it took.
    pub fn scoped(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let taken = self.scratch_taken;
        let outcome = work(self);
        self.scratch_taken = taken;
        outcome
    }

    pub fn check_iterations(&self, iterations: usize) -> Result<()> {
        let most = self.device.most_iterations;
        ensure!(
            iterations <= most,
            Device,
            "a kernel would loop {iterations} times, but this driver stops after {most}; use a shorter axis or `cpu`"
        );
        Ok(())
    }

    /// Whether a kernel of this operation can find a fault.
    pub fn can_fail(&self, op: &Op, results: &[View]) -> bool {
        let may_overflow = |dtype| dtype == DType::I64 && !self.device.has(dtype);
        match op {
            Op::Region(region) => {
                let computes = |own: &crate::ir::Instruction| !own.operands.is_empty() && may_overflow(own.dtype);
                region.can_fail() || region.instructions.iter().any(computes)
            }
            Op::Reduce(..) | Op::CumulativeSum | Op::MatMul(_) => may_overflow(results[0].dtype),
            Op::IndexSelect(_) | Op::IndexAdd(_) | Op::Gather(_) | Op::ScatterAdd(_) => true,
            Op::Composite(Composite::CrossEntropy | Composite::CrossEntropyGradient) => true,
            _ => false,
        }
    }

    /// Adds the launches of one operation. `value` gives each size in it.
    pub fn add(&mut self, op: &Op, operands: &[View], results: &[View], value: &dyn Fn(&Size) -> i64) -> Result<()> {
        for view in operands.iter().chain(results) {
            self.device.stored(view.dtype)?;
            check_count(view.len())?;
        }
        let out = &results[0];
        self.scoped(|schedule| match op {
            Op::Region(program) => region::add(schedule, program, operands, results),
            Op::Copy => region::copy(schedule, &operands[0], out),
            Op::SizeValue(size) => generate::count(schedule, value(size), out),
            Op::Iota(_) => generate::count(schedule, 0, out),
            Op::Nonzero(_) => nonzero::add(schedule, &operands[0], out),
            Op::Random { stream, .. } => generate::uniform(schedule, *stream, &operands[0], out),
            Op::Concat(axis) => {
                let mut start = 0;
                operands.iter().try_for_each(|part| {
                    let place = out.span(*axis, start, 1, part.shape[*axis]);
                    start += part.shape[*axis] as i64;
                    region::copy(schedule, part, &place)
                })
            }
            Op::Unslice(span) => {
                generate::zeros(schedule, out)?;
                let place = out.span(span.axis, value(&span.start), span.step, operands[0].shape[span.axis]);
                region::copy(schedule, &operands[0], &place)
            }
            Op::Reduce(reduction, _) => reduce::fold(schedule, *reduction, &operands[0], out),
            Op::ArgReduce(extreme, _) => reduce::find(schedule, *extreme, &operands[0], out),
            Op::CumulativeSum => ordered::cumulative_sum(schedule, &operands[0], out),
            Op::ArgSort(extreme, _) => ordered::arg_sort(schedule, *extreme, &operands[0], out),
            Op::PutRows => index::put_rows(schedule, [0, 1, 2].map(|at| &operands[at]), out),
            Op::MatMul(epilogue) => product::matmul(schedule, *epilogue, operands, out),
            Op::IndexSelect(axis) => {
                index::gather(schedule, *axis, &operands[0], &operands[1].along(*axis, &out.shape), out)
            }
            Op::Gather(axis) => index::gather(schedule, *axis, &operands[0], &operands[1], out),
            Op::IndexAdd(axis) => {
                let indices = operands[1].along(*axis, &operands[2].shape);
                index::scatter_add(schedule, *axis, [&operands[0], &indices, &operands[2]], out)
            }
            Op::ScatterAdd(axis) => index::scatter_add(schedule, *axis, [0, 1, 2].map(|at| &operands[at]), out),
            Op::Composite(composite) => schedule.add_composite(composite, operands, results, value),
            op => Err(error!(Compile, "{op:?} is not a kernel")),
        })
    }

    fn add_composite(
        &mut self,
        composite: &Composite,
        operands: &[View],
        results: &[View],
        value: &dyn Fn(&Size) -> i64,
    ) -> Result<()> {
        let known = |window: &Window<Size>| window.map(|padding| value(padding) as usize);
        let conv = |own: &crate::ir::Conv| convolution::Convolution { window: known(&own.window), groups: own.groups };
        let (first, out) = (&operands[0], &results[0]);
        use Composite::*;
        match composite {
            CrossEntropy => cross_entropy::add(self, None, first, &operands[1], out),
            CrossEntropyGradient => cross_entropy::add(self, Some(first), &operands[1], &operands[2], out),
            Attention(options) => attention::forward(self, options, operands, results),
            AttentionGradient(options) => attention::backward(self, options, operands, results),
            Conv(own, epilogue) => conv(own).forward(self, *epilogue, operands, out),
            ConvInputGradient(own, _) => conv(own).input_gradient(self, first, &operands[1], out),
            ConvWeightGradient(own, _) => conv(own).weight_gradient(self, first, &operands[1], out),
            MaxPool { window, .. } => {
                pooling::add(self, pooling::Kind::Max, &known(window), first, results.get(1), out)
            }
            MaxPoolGradient(window, _) => {
                pooling::add(self, pooling::Kind::MaxGradient, &known(window), first, operands.get(1), out)
            }
            SumPool(window) => pooling::add(self, pooling::Kind::Sum, &known(window), first, None, out),
            SumPoolGradient(window, _) => {
                pooling::add(self, pooling::Kind::SumGradient, &known(window), first, None, out)
            }
            Softmax | LogSoftmax | Normalize(_) | NormalizeGradient => {
                Err(error!(Compile, "{composite:?} runs only in a region"))
            }
        }
    }
}
