//! Sums across the CUDA devices of this process, through CubeCL's use of NCCL.

use crate::backend::Array;
use crate::backend::cube::capabilities::element_type;
use crate::backend::cube::runtime::Buffer;
use crate::error::Result;
use cubecl::server::ReduceOperation;
use parking_lot::Mutex;

/// Gives nothing unless the arrays are on several different devices that NCCL serves.
pub fn sum(arrays: &[&Array]) -> Result<Option<Vec<Array>>> {
    /// Two collectives that reach two devices in different orders would wait for each other.
    static TURN: Mutex<()> = Mutex::new(());
    let is_served = |array: &&Array| {
        Buffer::find(array).is_some_and(|buffer| buffer.runtime.queue().client.has_device_transport())
            && array.len() > 0
    };
    let repeats = |at: usize| arrays[..at].iter().any(|earlier| earlier.device() == arrays[at].device());
    if arrays.len() < 2 || (0..arrays.len()).any(repeats) || !arrays.iter().all(is_served) {
        return Ok(None);
    }
    // Whatever can fail comes first: a device that has begun waits for all the others.
    let sums = arrays.iter().map(|array| array.copied()).collect::<Result<Vec<_>>>()?;
    for sum in &sums {
        sum.check_fault()?;
        Buffer::of(sum).runtime.queue().confirm([&Buffer::of(sum).handle])?;
    }
    let ids = Vec::from_iter(sums.iter().map(|sum| Buffer::of(sum).runtime.queue().client.service_id().device));
    let _turn = TURN.lock();
    for sum in &sums {
        let (Buffer { runtime, handle, .. }, element) = (Buffer::of(sum), element_type(sum.ty.dtype));
        let queue = runtime.queue();
        let mut client = queue.client.clone();
        client.all_reduce(handle.clone(), handle.clone(), element, ids.clone(), ReduceOperation::Sum);
        client.sync_collective();
    }
    Ok(Some(sums))
}
