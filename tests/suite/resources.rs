//! Memory and stack.

use crate::support::*;
use sporecast::prelude::*;
use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static BYTES: AtomicUsize = AtomicUsize::new(0);
static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        BYTES.fetch_add(layout.size(), Relaxed);
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const ON_CPU: &[(&str, &str)] = &[("SPORECAST_DEVICE", "cpu")];

#[jit]
fn served(net: &nn::SequentialCell, x: &Tensor) -> Tensor {
    net.call(x)
}

fn net(width: usize) -> nn::SequentialCell {
    nn::SequentialCell::new().append(nn::Dense::new(4, width)).append(nn::ReLU).append(nn::Dense::new(width, 2))
}

#[test]
fn memory_is_flat_without_gradients() {
    in_own_process(&[], || {
        let (net, x) = (net(8), Tensor::ones([8, 4]));
        let after = |calls| {
            (0..calls).for_each(|_| (net.call(&x) + served(&net, &x)).check().unwrap());
            BYTES.load(Relaxed)
        };
        let (calls, slack) = if x.device() == Device::CPU { (10_000, 0) } else { (500, 1 << 20) };
        let warm = after(200);
        assert!(after(calls) <= warm + slack);
    });
}

#[test]
fn a_warm_call_allocates_only_its_result() {
    in_own_process(ON_CPU, || {
        let (net, x) = (net(8), Tensor::ones([1, 4]));
        let allocations = |_| {
            let before = ALLOCATIONS.load(Relaxed);
            served(&net, &x).check().unwrap();
            ALLOCATIONS.load(Relaxed) - before
        };
        // The handle, its storage and its elements.
        assert_eq!((0..5).map(allocations).collect::<Vec<_>>()[4], 3);
    });
}

/// Large buffers are mapped, so the allocator does not see them.
#[test]
#[cfg(target_os = "linux")]
fn the_cache_keeps_no_weights_alive() {
    let resident = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
        line.split_whitespace().next().unwrap().parse::<usize>().unwrap() << 10
    };
    in_own_process(ON_CPU, || {
        let (before, large) = (resident(), net(1 << 21));
        (0..3).for_each(|_| served(&large, &Tensor::ones([2, 4])).check().unwrap());
        let held = 4 * large.summary().trainable;
        assert!(resident() > before + held);
        drop(large);
        memory_recycle();
        assert!(resident() < before + held / 8);
    });
}

#[test]
fn a_chain_of_two_hundred_thousand_operations_needs_little_stack() {
    fn chain(x: &Tensor) -> Tensor {
        (0..66_667).fold(x.clone(), |x, _| ops::concat(&[x.narrow(0, 1, 1), x.narrow(0, 0, 1)], 0))
    }
    #[jit]
    fn compiled_chain(x: &Tensor) -> Tensor {
        chain(x)
    }
    let work = || {
        let x = floats(&[1.0, 2.0]);
        assert_values(&compiled_chain(&x), &[2.0, 1.0]);
        assert_values(&grad(&x, |x| chain(x).select(0, 0)).unwrap(), &[0.0, 1.0]);
    };
    in_own_process(ON_CPU, || std::thread::Builder::new().stack_size(256 << 10).spawn(work).unwrap().join().unwrap());
}
