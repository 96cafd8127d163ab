//! Queues one operation, with the kernels that compiled graphs use.

use super::kernels;
use super::launch::Schedule;
use super::runtime::{Buffer, Fault, Runtime, Sites};
use super::view::View;
use crate::backend::array::Memory;
use crate::backend::{Array, Arrays};
use crate::compiler::{Layout, result_order};
use crate::error::{Origin, Result};
use crate::ir::{Op, Region, Types};
use crate::shape::Size;
use smallvec::SmallVec;
use std::sync::Arc;

fn number(size: &Size) -> i64 {
    size.constant().unwrap_or(0)
}

/// # Safety
/// `types` are what the operation's rule gives for these operands, which are on the device.
pub(super) unsafe fn run(runtime: &'static Runtime, op: &Op, operands: &[&Array], types: Types) -> Result<Arrays> {
    match op {
        op if op.is_pointwise() || op.is_rowwise() => {
            let tys: SmallVec<[_; 3]> = operands.iter().map(|array| &array.ty).collect();
            run_kernel(runtime, &Op::Region(Arc::new(Region::of(op, &tys, &types))), operands, types)
        }
        op => run_kernel(runtime, op, operands, types),
    }
}

fn run_kernel(runtime: &'static Runtime, op: &Op, operands: &[&Array], types: Types) -> Result<Arrays> {
    let layouts: SmallVec<[_; 3]> = operands.iter().map(|array| (&array.ty, &array.layout)).collect();
    let order = result_order(op, &layouts, &runtime.device(), &number);
    let results: Vec<_> = types.into_iter().map(|ty| (Layout::dense(&ty.shape, order.as_ref()), ty)).collect();
    // The table has the record, the operands and the results.
    let places = layouts.iter().copied().chain(results.iter().map(|(layout, ty)| (ty, layout)));
    let views: Vec<_> = (1..).zip(places).map(|(buffer, (ty, layout))| View::new(buffer, ty, layout, number)).collect();
    let (inputs, outputs) = views.split_at(operands.len());
    let sizes = outputs.iter().map(|view| runtime.capabilities.bytes(view.dtype, view.len()));
    let sizes = sizes.collect::<Result<Vec<_>>>()?;

    let mut schedule = Schedule::new(&runtime.capabilities, 1 + views.len());
    schedule.judge = Some(&runtime);
    schedule.step.can_fail = kernels::can_fail(&runtime.capabilities, op, outputs);
    let mut sites = Sites::reserve(schedule.step.can_fail.into());
    if schedule.step.can_fail {
        let types: Vec<_> = operands.iter().map(|array| array.ty.to_string()).collect();
        schedule.step.site = sites.add(Origin::current(), types.join(", "));
    }
    kernels::add(&mut schedule, op, [inputs, outputs], &number)?;
    #[cfg(feature = "cuda")]
    super::ptx::export_operation(op, inputs, outputs)?;

    let mut queue = runtime.queue();
    if matches!(op, Op::Concat(_)) {
        // CubeCL passes the failure of an operand on to the result, but forgets it when the next part is written.
        queue.confirm(operands.iter().map(|array| &Buffer::of(array).handle))?;
    }
    let handles = sizes.into_iter().map(|bytes| queue.allocate(bytes)).collect::<Result<Vec<_>>>()?;
    let fault = Fault::following(&mut queue, operands.iter().copied(), sites.finish().as_ref())?;
    let mut table = vec![fault.as_ref().map_or(&runtime.no_fault, |fault| &fault.record).clone()];
    table.extend(operands.iter().map(|array| &Buffer::of(array).handle).chain(&handles).cloned());
    // SAFETY: the views are those of these very arrays. The results are new, as is a record that can be written.
    unsafe { queue.submit(&schedule, table) }?;
    let array = |(handle, (layout, ty))| Array {
        storage: Buffer { runtime, handle, fault: fault.clone() }.into_contents().into(),
        layout,
        ty,
    };
    Ok(handles.into_iter().zip(results).map(array).collect())
}

/// Copies `new` to where the row-major array `old` ends, and gives the memory that holds both.
///
/// # Safety
/// `old` starts its buffer. The memory after it exists, and nothing else touches it.
pub(super) unsafe fn write_after(old: &Array, new: &Array) -> Result<Arc<Memory>> {
    let (Buffer { runtime, handle, .. }, from) = (Buffer::of(old), View::new(1, &new.ty, &new.layout, number));
    let to = View { offset: old.len() as i64, ..View::dense(2, from.dtype, &from.shape) };
    let mut schedule = Schedule::new(&runtime.capabilities, 3);
    kernels::add(&mut schedule, &Op::Copy, [&[from], &[to]], &number)?;
    let mut queue = runtime.queue();
    // CubeCL would take `old` for lost too if `new` were not there.
    queue.confirm([&Buffer::of(new).handle])?;
    let fault = Fault::following(&mut queue, [old, new].into_iter(), None)?;
    // SAFETY: the caller's promise.
    unsafe { queue.submit(&schedule, vec![runtime.no_fault.clone(), Buffer::of(new).handle.clone(), handle.clone()]) }?;
    let contents = Buffer { runtime, handle: handle.clone(), fault }.into_contents();
    Ok(Arc::new(Memory { contents, room: old.storage.room.clone() }))
}
