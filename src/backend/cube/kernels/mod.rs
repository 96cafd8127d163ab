//! The kernels. Each file has the function that schedules one, and its program; this one picks the kernel of a primitive.

mod attention;
mod cross_entropy;
mod custom;
pub mod generate;
mod heavy;
mod image;
mod index;
pub mod inherit;
mod nonzero;
mod ordered;
mod paged_attention;
mod pooling;
mod product;
mod quantized;
mod reduce;
mod region;
mod row_operations;
mod rows;
mod stage;
pub mod transfer;

pub(super) use heavy::has_kernel;
pub(super) use product::wants_channels_last;

use super::capabilities::Capabilities;
use super::launch::Schedule;
use super::view::View;
use crate::dtype::DType;
use crate::error::{Result, error};
use crate::ir::{Instruction, Op};
use crate::shape::Size;

/// Whether a kernel of this operation can find a fault.
pub(super) fn can_fail(device: &Capabilities, op: &Op, results: &[View]) -> bool {
    let may_overflow = |dtype| dtype == DType::I64 && !device.has(dtype);
    match op {
        Op::Region(region) => {
            let computes =
                |instruction: &Instruction| !instruction.operands.is_empty() && may_overflow(instruction.dtype);
            region.can_fail() || region.instructions.iter().any(computes)
        }
        Op::Reduce(..) | Op::CumulativeSum => may_overflow(results[0].dtype),
        Op::IndexSelect(_) | Op::IndexAdd(_) | Op::Gather(_) | Op::ScatterAdd(_) => true,
        Op::Heavy(heavy) => heavy.is_built_in() && (may_overflow(results[0].dtype) || heavy::checks_elements(heavy)),
        _ => false,
    }
}

/// Adds the launches of one operation. `value` gives each size in it.
pub(super) fn add(
    schedule: &mut Schedule,
    op: &Op,
    [operands, results]: [&[View]; 2],
    value: &dyn Fn(&Size) -> i64,
) -> Result<()> {
    let mut reach = 0;
    for view in operands.iter().chain(results) {
        schedule.device.stored(view.dtype)?;
        reach = view.reach().max(reach);
    }
    schedule.step.is_wide = schedule.device.wide_from.is_some_and(|least| reach >= least);
    schedule.check_count(reach)?;
    let out = &results[0];
    schedule.scoped(|schedule| match op {
        Op::Region(program) => region::add(schedule, program, operands, results),
        Op::Copy | Op::Append => region::copy(schedule, &operands[0], out),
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
        Op::Reduce(reduction, ..) => reduce::fold(schedule, *reduction, &operands[0], out),
        Op::ArgReduce(extreme, _) => reduce::find(schedule, *extreme, &operands[0], out),
        Op::CumulativeSum => ordered::cumulative_sum(schedule, &operands[0], out),
        Op::ArgSort(extreme, _) => ordered::arg_sort(schedule, *extreme, &operands[0], out),
        Op::PutRows => index::put_rows(schedule, [0, 1, 2].map(|at| &operands[at]), out),
        Op::IndexSelect(axis) => {
            index::gather(schedule, *axis, &operands[0], &operands[1].along(*axis, &out.shape), out)
        }
        Op::Gather(axis) => index::gather(schedule, *axis, &operands[0], &operands[1], out),
        Op::IndexAdd(axis) => {
            let indices = operands[1].along(*axis, &operands[2].shape);
            index::scatter_add(schedule, *axis, [&operands[0], &indices, &operands[2]], out)
        }
        Op::ScatterAdd(axis) => index::scatter_add(schedule, *axis, [0, 1, 2].map(|at| &operands[at]), out),
        Op::Heavy(heavy) => heavy::add(schedule, heavy, [operands, results], value),
        op => Err(error!(Compile, "{op:?} is not a kernel")),
    })
}
