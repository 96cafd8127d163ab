//! Captures the launches of a plan that keeps running at the same sizes, and from then on replays them in one go.
//!
//! A captured graph is tied to its buffers. Parameters stay where they are, so it uses theirs. It has its own for all
//! else: arguments are copied in and results out, so no later replay touches what the caller holds.

use super::binding::{Binding, BufferKind};
use super::code::record::RECORD_BYTES;
use super::kernels::generate;
use super::launch::{self, Schedule};
use super::runtime::{Heat, LARGE_BYTES, Queue, Replay};
use crate::backend::Array;
use crate::compiler::Role;
use crate::error::Result;
use cubecl::MemoryAllocationMode;
use cubecl::client::Graph;
use cubecl::server::Handle;
use std::borrow::Cow;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

const MAX_GRAPHS: usize = 16;
/// With fewer launches, the copies in and out cost as much as a replay saves.
const MIN_LAUNCHES: usize = 8;
/// The run that is first captured. Each later try, for other parameters, comes after twice as many.
const FIRST_CAPTURE: u64 = 4;

impl Binding {
    /// The size of a graph's own copy of a buffer, if it has one.
    fn private_bytes(&self, source: &BufferKind) -> Option<u64> {
        match *source {
            BufferKind::Record => Some(RECORD_BYTES),
            BufferKind::Input(index) => self.inputs[index].filter(|_| self.roles[index] == Role::Argument),
            BufferKind::Constant(_) => None,
            BufferKind::Result(bytes) | BufferKind::Temporary(bytes) | BufferKind::Appended { bytes, .. } => {
                Some(bytes)
            }
        }
    }

    /// Runs `work` on a graph's table, between the copies from and to that of the call.
    unsafe fn staged(
        &self,
        queue: &mut Queue,
        [call, private]: [&[Handle]; 2],
        work: impl FnOnce(&mut Queue) -> Result<()>,
    ) -> Result<()> {
        let copies = || self.sources.iter().enumerate().filter(|(_, source)| self.private_bytes(source).is_some());
        let inward = copies().filter(|(_, source)| {
            matches!(source, BufferKind::Record | BufferKind::Input(_) | BufferKind::Appended { .. })
        });
        let can_fail = self.sites.is_some();
        let outward =
            copies().filter(|(_, source)| source.is_kept() || can_fail && matches!(source, BufferKind::Record));
        // SAFETY: the graph's buffers are its own, and the caller promises the same of the results and the record.
        unsafe {
            queue.transfer(inward.map(|(at, _)| [&call[at], &private[at]]))?;
            work(queue)?;
            queue.transfer(outward.map(|(at, _)| [&private[at], &call[at]]))
        }
    }
}

/// Runs the plan if it has a graph for these parameters, or has earned one. `table` lacks the temporaries.
///
/// # Safety
/// As for [`launch::submit`].
pub(super) unsafe fn run(
    queue: &mut Queue,
    (binding, heat): (&Binding, &Arc<Heat>),
    inputs: &[Cow<Array>],
    table: &[Handle],
) -> Result<bool> {
    let replays = &mut queue.state.replays;
    replays.age();
    if replays.is_unsupported || binding.is_never_replayed || binding.launches.len() < MIN_LAUNCHES {
        return Ok(false);
    }
    let is_parameter = |&index: &usize| binding.roles[index] != Role::Argument && binding.inputs[index].is_some();
    let parameters = || (0..inputs.len()).filter(is_parameter).map(|index| &inputs[index]);
    let (calls, memories) = (replays.calls, || parameters().map(|array| Arc::as_ptr(&array.storage)));
    let fits = |item: &&mut Replay| {
        item.owner.as_ptr() == Arc::as_ptr(heat) && item.parameters.iter().map(Weak::as_ptr).eq(memories())
    };
    let found = replays.graphs.iter_mut().find(fits).map(|replay| {
        replay.last_call = calls;
        (replay.graph.clone(), replay.table.clone())
    });
    if let Some((graph, private)) = found {
        #[cfg(test)]
        (replays.replayed += 1);
        // A replay does not look at the state of what it reads.
        queue.confirm(table)?;
        // SAFETY: the graph's table keeps its buffers alive, and they are used on this queue alone.
        let replay = |queue: &mut Queue| unsafe { graph.replay() }.map_err(|error| queue.runtime.failure(&error));
        // SAFETY: the caller's promise.
        return unsafe { binding.staged(queue, [table, &private], replay) }.map(|()| true);
    }

    let misses = heat.0.fetch_add(1, Ordering::Relaxed) + 1;
    let bytes: u64 = binding.sources.iter().filter_map(|source| binding.private_bytes(source)).sum();
    let held: u64 = replays.graphs.iter().map(|graph| graph.bytes).sum();
    let has_room = replays.graphs.len() < MAX_GRAPHS && held + bytes <= queue.runtime.capabilities.max_bytes;
    let is_steady = parameters().all(|array| matches!(array, Cow::Borrowed(_)));
    if misses < FIRST_CAPTURE || !misses.is_power_of_two() || !has_room || !is_steady {
        return Ok(false);
    }
    if bytes >= LARGE_BYTES {
        // The earlier runs' temporaries lie in the pools, and the graph will not use them.
        queue.free_unused();
    }
    let private = own_table(queue, binding, table);
    if queue.confirm(&private).and_then(|()| queue.confirm(table)).is_err() {
        return Ok(false);
    }
    let work = |queue: &mut Queue| {
        // SAFETY: the caller's promise, and the rest of the table is new.
        if let Some(graph) = unsafe { run_and_capture(queue, binding, &private) }? {
            let parameters = parameters().map(|array| Arc::downgrade(&array.storage)).collect();
            let (table, owner) = (private.clone(), Arc::downgrade(heat));
            queue.state.replays.graphs.push(Replay { graph, table, owner, parameters, bytes, last_call: calls });
        }
        Ok(())
    };
    // SAFETY: the caller's promise.
    unsafe { binding.staged(queue, [table, &private], work) }.map(|()| true)
}

/// The new buffers are outside CubeCL's pools, because a graph freezes every page that it touches.
fn own_table(queue: &Queue, binding: &Binding, table: &[Handle]) -> Vec<Handle> {
    let handle = |(source, handle): (_, &Handle)| {
        binding.private_bytes(source).map_or_else(|| handle.clone(), |bytes| queue.client.empty(bytes as usize))
    };
    // SAFETY: the mode holds only for the allocations in between, since this thread has the queue.
    unsafe {
        queue.client.allocation_mode(MemoryAllocationMode::Dedicated);
        let table = binding.sources.iter().zip(table).map(handle).collect();
        queue.client.allocation_mode(MemoryAllocationMode::Auto);
        table
    }
}

/// Runs the launches once, as the rehearsal that CubeCL needs, and then records them without running them.
unsafe fn run_and_capture(queue: &mut Queue, binding: &Binding, table: &[Handle]) -> Result<Option<Graph>> {
    let client = queue.client;
    // SAFETY: the caller's promise.
    let submit = || unsafe { launch::submit(&binding.batched, client, table) };
    let is_prepared = client.graph_prepare().is_ok();
    submit();
    let has_run = queue.confirm(table).is_ok();
    if !(is_prepared && has_run && client.start_capture().is_ok()) {
        queue.state.replays.is_unsupported = has_run;
        // This only ends the preparation.
        client.stop_capture().ok();
        return Ok(None);
    }
    submit();
    let graph = end_capture(queue, table)?;
    queue.state.replays.is_unsupported = graph.is_none();
    Ok(graph)
}

pub(super) fn end_capture(queue: &mut Queue, table: &[Handle]) -> Result<Option<Graph>> {
    match queue.client.stop_capture() {
        Ok(graph) => return Ok(Some(graph)),
        Err(error) => {
            log::warn!("compiled graphs will be launched kernel by kernel: {}", queue.runtime.failure(&error))
        }
    }
    // CubeCL now takes all that the recording would have written for lost, though it holds what the rehearsal wrote.
    let mut schedule = Schedule::new(&queue.runtime.capabilities, table.len());
    (0..table.len()).try_for_each(|buffer| generate::zero_words(&mut schedule, buffer, 0))?;
    // SAFETY: these launches write nothing.
    unsafe { queue.submit(&schedule, table.to_vec()) }.map(|()| None)
}
