//! How the ranks of one machine share the cores that they may use, and a cgroup's limit on their time.

use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives};
use std::thread::available_parallelism;

/// The number of threads for this rank. All ranks of the machine call it together.
pub(super) fn share(machine: &SimpleCommunicator) -> usize {
    let (mask, quota) = limits();
    let mut masks = vec![0u8; mask.len() * machine.size() as usize];
    machine.all_gather_into(&mask[..], &mut masks[..]);
    divide(&Vec::from_iter(masks.chunks(mask.len())), machine.rank() as usize, quota)
}

/// Each mask has a 1 for the cores that its rank may run on. Those go to the ranks that may use any of them, and the quota
/// to all.
fn divide(masks: &[&[u8]], rank: usize, quota: Option<usize>) -> usize {
    let cores = masks[rank].iter().filter(|&&allowed| allowed == 1).count();
    let rivals = masks.iter().filter(|mask| mask.iter().zip(masks[rank]).any(|(a, b)| a & b == 1)).count();
    (cores / rivals.max(1)).min(quota.map_or(usize::MAX, |quota| quota / masks.len())).max(1)
}

const MAX_CORES: usize = 1024;

fn first_cores(count: usize) -> Vec<u8> {
    (0..MAX_CORES).map(|core| u8::from(core < count)).collect()
}

fn parallelism() -> usize {
    available_parallelism().map_or(1, usize::from)
}

/// This rank's mask, and the number of cores that its cgroup may keep busy, if that is fewer than the cgroup has.
#[cfg(target_os = "linux")]
fn limits() -> (Vec<u8>, Option<usize>) {
    use libc::{CPU_ISSET, CPU_SET, cpu_set_t, sched_getaffinity, sched_setaffinity};
    const _: () = assert!(8 * size_of::<cpu_set_t>() >= MAX_CORES);

    // SAFETY: all zeros are an empty set, which has room for `MAX_CORES`, and the call is told its size.
    let mask = || unsafe {
        let mut set: cpu_set_t = std::mem::zeroed();
        let is_known = sched_getaffinity(0, size_of::<cpu_set_t>(), &mut set) == 0;
        is_known.then(|| Vec::from_iter((0..MAX_CORES).map(|core| u8::from(CPU_ISSET(core, &set)))))
    };
    // The standard library tells the lesser of the quota and a thread's cores, and a launcher may have bound the rank to
    // fewer than the quota. So a thread asks that has first unbound itself.
    let quota = move || {
        // SAFETY: as above. It changes only the calling thread.
        unsafe {
            let mut all: cpu_set_t = std::mem::zeroed();
            (0..MAX_CORES).for_each(|core| CPU_SET(core, &mut all));
            sched_setaffinity(0, size_of::<cpu_set_t>(), &all);
        }
        let cores = mask()?.into_iter().map(usize::from).sum::<usize>();
        Some(parallelism()).filter(|&quota| quota < cores)
    };
    let quota = std::thread::Builder::new().spawn(quota).ok().and_then(|thread| thread.join().ok()?);
    (mask().unwrap_or_else(|| first_cores(parallelism())), quota)
}

#[cfg(not(target_os = "linux"))]
fn limits() -> (Vec<u8>, Option<usize>) {
    (first_cores(parallelism()), None)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::ops::Range;

    #[test]
    fn ranks_share_their_cores_and_their_quota() {
        let rows: [([Range<usize>; 4], Option<usize>, usize); 7] = [
            ([0..64, 0..64, 0..64, 0..64], None, 16),
            ([0..64, 0..64, 0..64, 0..64], Some(8), 2),
            ([0..64, 0..64, 0..64, 0..64], Some(2), 1),
            ([4..12, 4..12, 4..12, 4..12], None, 2),
            ([0..32, 32..64, 0..32, 32..64], None, 16),
            ([0..16, 16..32, 32..48, 48..64], None, 16),
            ([0..16, 16..32, 32..48, 48..64], Some(20), 5),
        ];
        for (cores, quota, threads) in rows {
            let masks = cores.clone().map(|cores| Vec::from_iter((0..64).map(|core| u8::from(cores.contains(&core)))));
            let shares = [0, 1, 2, 3].map(|rank| divide(&masks.each_ref().map(Vec::as_slice), rank, quota));
            assert_eq!(shares, [threads; 4], "{cores:?} under {quota:?}");
        }
    }

    #[test]
    fn the_limits_agree_with_the_standard_library() {
        let (mask, quota) = limits();
        assert_eq!(divide(&[&mask], 0, quota), parallelism());
    }
}
