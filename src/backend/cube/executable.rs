//! Runs a bound plan: finds the memory for its table, and queues its launches or replays them.

use super::binding::{Binding, BufferKind};
use super::runtime::{Buffer, Fault, Heat, Queue, Runtime, encode};
use super::{launch, replay};
use crate::backend::array::Memory;
use crate::backend::growth::Claim;
use crate::backend::sizes::Sizes;
use crate::backend::timeline::Stopwatch;
use crate::backend::{Array, contract};
use crate::compiler::{Layout, Place, Plan, Role, Step};
use crate::error::Result;
use crate::ir::Type;
use crate::shape::Size;
use cubecl::server::Handle;
use std::borrow::Cow;
use std::sync::Arc;

pub(super) struct Executable {
    runtime: &'static Runtime,
    plan: Arc<Plan>,
    symbols: Vec<i64>,
    binding: Binding,
    /// The type of each input that is read.
    inputs: Vec<Option<Type>>,
    /// The constants in their places, and a stand-in for every other buffer.
    table: Vec<Handle>,
    heat: Arc<Heat>,
}

impl contract::Executable for Executable {
    fn run(&self, given: &[&Array], expendable: &dyn Fn(usize) -> bool, emit: &mut dyn FnMut(Array)) -> Result<()> {
        let Self { runtime, binding: binding @ Binding { sources, sites, outputs, .. }, .. } = self;
        let inputs = (0..self.inputs.len()).map(|index| self.prepare(index, given[index], expendable));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let claim = |source: &BufferKind| {
            let BufferKind::Appended { ty, input: old, old_len, .. } = source else { return Ok(None) };
            Ok(Some(Claim::for_plan(runtime.device(), old.map(|old| given[old]), *old_len, ty)?.array(ty.clone())))
        };
        let appended = sources.iter().map(claim).collect::<Result<Vec<_>>>()?;
        let used = inputs.iter().zip(&binding.inputs).filter(|(_, used)| used.is_some()).map(|(array, _)| &**array);

        let mut queue = runtime.queue();
        let fault = Fault::following(&mut queue, used, sites.as_ref())?;
        let mut table = self.table.clone();
        for ((handle, source), appended) in table.iter_mut().zip(sources).zip(&appended) {
            match (source, &fault, appended) {
                (BufferKind::Record, Some(fault), _) => *handle = fault.record.clone(),
                (BufferKind::Input(index), ..) if binding.inputs[*index].is_some() => {
                    *handle = Buffer::of(&inputs[*index]).handle.clone();
                }
                (BufferKind::Result(bytes), ..) => *handle = queue.allocate(*bytes)?,
                (.., Some(array)) => *handle = Buffer::of(array).handle.clone(),
                _ => {}
            }
        }
        let stopwatch = Stopwatch::new(&self.plan, &self.symbols);
        // SAFETY: the inputs have the types that the plan was bound for, and those that are written are ours alone.
        unsafe {
            if stopwatch.is_some() || !replay::run(&mut queue, (binding, &self.heat), &inputs, &table)? {
                self.launch(queue, &mut table, fault.as_deref(), stopwatch)?;
            } else {
                drop(queue);
            }
        }

        let mut results = vec![None; table.len()];
        let mut result = |buffer: usize| {
            let new = || {
                let contents = Buffer { runtime, handle: table[buffer].clone(), fault: fault.clone() }.into_contents();
                Arc::new(Memory {
                    contents,
                    room: appended[buffer].as_ref().and_then(|array| array.storage.room.clone()),
                })
            };
            results[buffer].get_or_insert_with(new).clone()
        };
        // With no result to carry it, a fault would never be reported.
        let has_carrier = outputs.iter().any(|(buffer, _)| sources[*buffer].is_kept());
        if let Some(fault) = fault.as_ref().filter(|_| !has_carrier) {
            fault.wait(runtime)?;
        }
        for (buffer, ty) in outputs {
            emit(match sources[*buffer] {
                BufferKind::Input(index) => Array { ty: ty.clone(), ..Array::clone(&inputs[index]) },
                _ => Array { storage: result(*buffer), layout: Layout::ROW_MAJOR, ty: ty.clone() },
            });
        }
        Ok(())
    }
}

impl Executable {
    pub fn bind(runtime: &'static Runtime, plan: &Arc<Plan>, symbols: &[i64]) -> Result<Self> {
        let binding = Binding::new(&runtime.capabilities, &runtime, plan, symbols)?;
        #[cfg(feature = "cuda")]
        super::ptx::export_plan(plan, symbols)?;
        let handle = |source: &BufferKind| match source {
            BufferKind::Constant(literal) => {
                encode(runtime, literal.ty.dtype, &literal.bytes, |size, stored| runtime.queue().constant(size, stored))
            }
            _ => Ok(runtime.no_fault.clone()),
        };
        let table = binding.sources.iter().map(handle).collect::<Result<_>>()?;
        let mut inputs = Sizes::new(symbols).inputs(plan)?;
        for (input, role) in inputs.iter_mut().zip(&plan.roles) {
            // A parameter that is only replaced is written in place too.
            if let (None, Role::Updated(output)) = (&input, role) {
                *input = Some(binding.outputs[*output].1.clone());
            }
        }
        Ok(Self { runtime, plan: plan.clone(), symbols: symbols.into(), binding, inputs, table, heat: Arc::default() })
    }

    /// An input that starts its buffer, and that nobody else holds if it is to be overwritten.
    fn prepare<'a>(
        &self,
        index: usize,
        array: &'a Array,
        expendable: &dyn Fn(usize) -> bool,
    ) -> Result<Cow<'a, Array>> {
        let Some(ty) = &self.inputs[index] else { return Ok(Cow::Borrowed(array)) };
        array.check_input(self.runtime.device(), ty)?;
        let is_updated = matches!(self.plan.roles[index], Role::Updated(_));
        if is_updated && !(expendable(index) && array.is_sole_owner()) || array.layout.offset != Size::ZERO {
            array.copied().map(Cow::Owned)
        } else {
            Ok(Cow::Borrowed(array))
        }
    }

    /// Adds the temporaries to the table, and goes through the steps.
    ///
    /// # Safety
    /// As for [`launch::submit`].
    unsafe fn launch(
        &self,
        mut queue: Queue,
        table: &mut [Handle],
        fault: Option<&Fault>,
        mut stopwatch: Option<Stopwatch>,
    ) -> Result<()> {
        let (Binding { sources, launches, step_ends, roles, .. }, client) = (&self.binding, queue.client);
        for (handle, source) in table.iter_mut().zip(sources) {
            if let BufferKind::Temporary(bytes) = source {
                *handle = queue.allocate(*bytes)?;
            }
        }
        // CubeCL would take the parameters and the old rows for lost if a launch that writes them met a buffer that is not there.
        let is_appended = |source: &BufferKind| matches!(source, BufferKind::Appended { .. });
        if roles.iter().any(|role| matches!(role, Role::Updated(_))) || sources.iter().any(is_appended) {
            queue.confirm(&*table)?;
        }
        if stopwatch.is_none() && step_ends.iter().all(|end| end.on_host.is_none()) {
            // SAFETY: the caller's promise.
            unsafe { launch::submit(&self.binding.batched, client, table) };
            return Ok(());
        }
        let mut lap = |queue: &Queue| {
            if let Some(stopwatch) = &mut stopwatch {
                queue.drain();
                stopwatch.lap();
            }
        };
        lap(&queue);
        let mut submitted = 0;
        for (end, step) in step_ends.iter().zip(&self.plan.steps) {
            // SAFETY: the caller's promise, and each launch is submitted once, in order.
            unsafe {
                launch::submit(&launches[std::mem::replace(&mut submitted, end.launches)..end.launches], client, table)
            };
            if let Some(buffers) = &end.on_host {
                // Other threads can use the device while this one waits.
                drop(queue);
                let (operands, results) = buffers.split_at(step.operands.len());
                let arrays = self.run_on_host(step, operands.iter().map(|&buffer| &table[buffer]), fault)?;
                queue = self.runtime.queue();
                let pairs = arrays.iter().zip(results).map(|(array, &to)| [&Buffer::of(array).handle, &table[to]]);
                // SAFETY: each result has a buffer of its own.
                unsafe { queue.transfer(pairs) }?;
            }
            lap(&queue);
        }
        stopwatch.into_iter().for_each(Stopwatch::stop);
        // SAFETY: as above.
        unsafe { launch::submit(&launches[submitted..], client, table) };
        Ok(())
    }

    /// Runs a step as eager code would, which moves its operands to the host and back. The results start their buffers.
    fn run_on_host<'h>(
        &self,
        step: &Step,
        handles: impl Iterator<Item = &'h Handle>,
        fault: Option<&Fault>,
    ) -> Result<Vec<Array>> {
        let (runtime, sizes) = (self.runtime, Sizes::new(&self.symbols));
        let array = |(place, handle): (&Place, &Handle)| {
            let storage =
                Buffer { runtime, handle: handle.clone(), fault: fault.map(Fault::so_far) }.into_contents().into();
            Ok(Array {
                storage,
                layout: place.layout.map_sizes(|size| sizes.value(size).into()),
                ty: sizes.ty(&place.ty)?,
            })
        };
        let run = || {
            let operands = step.operands.iter().zip(handles).map(array).collect::<Result<Vec<_>>>()?;
            runtime
                .device()
                .apply(&step.op, &Vec::from_iter(&operands))?
                .iter()
                .map(Array::copied)
                .collect::<Result<_>>()
        };
        run().map_err(|error| sizes.blame(error, step))
    }
}
