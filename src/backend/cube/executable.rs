//! Runs a bound plan: finds the memory for its table, and queues its launches or replays them.

use super::binding::{Binding, Source};
use super::buffer::{Buffer, encode};
use super::fault::Fault;
use super::replay::{self, Heat};
use super::runtime::Runtime;
use super::schedule;
use crate::backend::timeline::Stopwatch;
use crate::backend::{Array, Device};
use crate::compiler::{Layout, Plan, Role};
use crate::error::{Result, ensure};
use crate::shape::Size;
use cubecl::server::Handle;
use std::borrow::Cow;
use std::sync::Arc;

pub(in crate::backend) struct Executable {
    runtime: &'static Runtime,
    pub(super) roles: Vec<Role>,
    pub(super) binding: Binding,
    /// The constants in their places, and a stand-in for every other buffer.
    table: Vec<Handle>,
    pub(super) heat: Arc<Heat>,
    pub(super) is_never_replayed: bool,
}

impl Executable {
    pub fn bind(runtime: &'static Runtime, plan: &Plan, symbols: &[i64]) -> Result<Self> {
        let binding = Binding::new(&runtime.capabilities, plan, symbols)?;
        #[cfg(feature = "cuda")]
        super::ptx::export_plan(plan, symbols)?;
        let handle = |source: &Source| match source {
            Source::Constant(literal) => {
                encode(runtime, literal.ty.dtype, &literal.bytes, |size, stored| runtime.queue().constant(size, stored))
            }
            _ => Ok(runtime.no_fault.clone()),
        };
        let table = binding.sources.iter().map(handle).collect::<Result<_>>()?;
        let (roles, is_never_replayed) = (plan.roles.clone(), plan.is_never_replayed);
        Ok(Self { runtime, roles, binding, table, heat: Arc::default(), is_never_replayed })
    }

    pub fn run<'a>(
        &self,
        stopwatch: Option<Stopwatch>,
        input: &dyn Fn(usize) -> &'a Array,
        expendable: &dyn Fn(usize) -> bool,
        emit: &mut dyn FnMut(Array),
    ) -> Result<()> {
        let Self { runtime, binding: Binding { sources, launches, sites, outputs, .. }, .. } = self;
        let inputs = (0..self.roles.len()).map(|index| self.prepare(index, input(index), expendable));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let used = || inputs.iter().zip(&self.binding.inputs).filter(|(_, used)| used.is_some()).map(|(own, _)| &**own);

        let mut queue = runtime.queue();
        let fault = Fault::following(&mut queue, used(), sites.as_ref())?;
        let mut table = self.table.clone();
        for (handle, source) in table.iter_mut().zip(sources) {
            match (source, &fault) {
                (Source::Record, Some(fault)) => *handle = fault.record.clone(),
                (Source::Input(index), _) if self.binding.inputs[*index].is_some() => {
                    *handle = Buffer::of(&inputs[*index]).handle.clone();
                }
                (Source::Result(bytes), _) => *handle = queue.allocate(*bytes)?,
                _ => {}
            }
        }
        // SAFETY: the inputs have the types that the plan was bound for, and those that are written are ours alone.
        if stopwatch.is_some() || !unsafe { replay::run(&mut queue, self, &inputs, &table) }? {
            for (handle, source) in table.iter_mut().zip(sources) {
                if let Source::Temporary(bytes) = source {
                    *handle = queue.allocate(*bytes)?;
                }
            }
            // CubeCL would take the parameters for lost if a launch that writes them met a buffer that is not there.
            if self.roles.iter().any(|role| matches!(role, Role::Updated(_))) {
                queue.confirm(&table)?;
            }
            // SAFETY: as above, and each launch is submitted once, in order.
            let submit = |launches| unsafe { schedule::submit(launches, queue.client, &table) };
            let mut submitted = 0;
            if let Some(mut stopwatch) = stopwatch {
                queue.drain();
                stopwatch.lap();
                for &end in &self.binding.step_ends {
                    submit(&launches[std::mem::replace(&mut submitted, end)..end]);
                    queue.drain();
                    stopwatch.lap();
                }
                stopwatch.stop();
            }
            submit(&launches[submitted..]);
        }
        drop(queue);

        let mut results = vec![None; table.len()];
        let mut result = |buffer: usize| {
            let new =
                || Buffer { runtime, handle: table[buffer].clone(), fault: fault.clone(), room: None }.into_memory();
            results[buffer].get_or_insert_with(new).clone()
        };
        // With no result to carry it, a fault would never be heard of.
        let has_carrier = sources.iter().any(|source| matches!(source, Source::Result(_)));
        if let Some(fault) = fault.as_ref().filter(|_| !has_carrier) {
            fault.wait(runtime)?;
        }
        for (buffer, ty) in outputs {
            emit(match sources[*buffer] {
                Source::Input(index) => Array { ty: ty.clone(), ..Array::clone(&inputs[index]) },
                _ => Array { storage: result(*buffer), layout: Layout::ROW_MAJOR, ty: ty.clone() },
            });
        }
        Ok(())
    }

    /// An input that starts its buffer, and that nobody else holds if it is to be overwritten.
    fn prepare<'a>(
        &self,
        index: usize,
        array: &'a Array,
        expendable: &dyn Fn(usize) -> bool,
    ) -> Result<Cow<'a, Array>> {
        let Some(bytes) = self.binding.inputs[index] else { return Ok(Cow::Borrowed(array)) };
        Device::on(self.runtime).check_holds(array)?;
        let has_size = self.runtime.capabilities.bytes(array.ty.dtype, array.len())? == bytes;
        ensure!(has_size, Compile, "a compiled graph was given {} where it has another size", array.ty);
        let is_shared = matches!(self.roles[index], Role::Updated(_)) && !(expendable(index) && array.is_sole_owner());
        if is_shared || array.layout.offset != Size::ZERO {
            array.copied().map(Cow::Owned)
        } else {
            Ok(Cow::Borrowed(array))
        }
    }
}
