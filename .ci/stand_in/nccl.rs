//! A stand-in for `libnccl.so`, whose ranks pass files through the folder `NCCL_DIR`. It needs `DRIVER_KEEPS_DATA`.
//! `NCCL_FAULT` makes rank 1 fail to `join`, or get a wrong `sum`.

use super::device;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const INVALID_USAGE: i32 = 5;
const NAME: [u8; 128] = [7; 128];

pub static CALLS: AtomicUsize = AtomicUsize::new(0);

#[repr(C)]
struct Name([u8; 128]);

struct Group {
    rank: usize,
    size: usize,
}

fn has_fault(rank: usize, fault: &str) -> bool {
    rank == 1 && std::env::var("NCCL_FAULT").is_ok_and(|chosen| chosen == fault)
}

/// Bytes, `u64`, `f32` and `f64`.
fn size_of_element(element: i32) -> usize {
    [(1, 1), (5, 8), (7, 4), (8, 8)].into_iter().find(|(code, _)| *code == element).expect("a known type").1
}

impl Group {
    /// What each rank has sent.
    unsafe fn swap(&self, sent: *const u8, bytes: usize, stream: usize) -> Vec<Vec<u8>> {
        assert_eq!(stream, device().last_stream, "it must follow the device's other work");
        let (folder, call) = (std::env::var("NCCL_DIR").unwrap(), CALLS.fetch_add(1, Relaxed));
        let path = |rank| format!("{folder}/{call}-{rank}");
        std::fs::write(path(self.rank), unsafe { std::slice::from_raw_parts(sent, bytes) }).unwrap();
        let read = |rank| loop {
            match std::fs::read(path(rank)) {
                Ok(contents) if contents.len() == bytes => return contents,
                _ => std::thread::yield_now(),
            }
        };
        (0..self.size).map(read).collect()
    }

    unsafe fn sum(&self, sent: *const u8, count: usize, element: i32, stream: usize) -> Vec<u8> {
        macro_rules! add {
            ($ty:ty, $all:expr) => {{
                let number = |bytes: &[u8], at: usize| bytes.as_chunks().0.get(at).copied().map(<$ty>::from_ne_bytes);
                let total = |at| $all.iter().filter_map(|bytes| number(bytes, at)).sum::<$ty>();
                (0..count).flat_map(|at| total(at).to_ne_bytes()).collect()
            }};
        }
        let all = unsafe { self.swap(sent, count * size_of_element(element), stream) };
        match element {
            _ if has_fault(self.rank, "sum") => all[0].clone(),
            5 => add!(u64, all),
            7 => add!(f32, all),
            _ => add!(f64, all),
        }
    }
}

unsafe fn write(to: *mut u8, bytes: &[u8]) {
    unsafe { to.copy_from(bytes.as_ptr(), bytes.len()) }
}

functions! {
    [ncclGetUniqueId] (out: *mut Name) { *out = Name(NAME) }
    [ncclCommInitRank] (out: *mut *mut Group, size: i32, name: Name, rank: i32) {
        if name.0 != NAME || has_fault(rank as usize, "join") {
            return INVALID_USAGE;
        }
        *out = Box::into_raw(Box::new(Group { rank: rank as usize, size: size as usize }))
    }
    [ncclAllReduce] (sent: *const u8, to: *mut u8, count: usize, element: i32, _: i32, group: &Group, stream: usize) {
        write(to, &group.sum(sent, count, element, stream))
    }
    [ncclReduceScatter] (sent: *const u8, to: *mut u8, count: usize, element: i32, _: i32, group: &Group, stream: usize) {
        let bytes = count * size_of_element(element);
        write(to, &group.sum(sent, count * group.size, element, stream)[group.rank * bytes..][..bytes])
    }
    [ncclAllGather] (sent: *const u8, to: *mut u8, count: usize, element: i32, group: &Group, stream: usize) {
        write(to, &group.swap(sent, count * size_of_element(element), stream).concat())
    }
    [ncclBroadcast] (sent: *const u8, to: *mut u8, count: usize, element: i32, root: i32, group: &Group, stream: usize) {
        write(to, &group.swap(sent, count * size_of_element(element), stream)[root as usize])
    }
}
