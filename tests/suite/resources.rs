//! Memory and stack.

use crate::support::*;
use sporecast::prelude::*;
use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static BYTES: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);
static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(BYTES.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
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

/// The most bytes that the process has had beyond those at the start.
pub fn peak_during<R>(work: impl FnOnce() -> R) -> (R, usize) {
    let before = BYTES.load(Relaxed);
    PEAK.store(before, Relaxed);
    (work(), PEAK.load(Relaxed) - before)
}

const ON_CPU: &[(&str, &str)] = &[("SPORECAST_DEVICE", "cpu")];

#[jit(compile_once)]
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
        let (calls, slack) = if x.device() == Device::CPU { (10_000, 0) } else { (200, 1 << 18) };
        // A leak grows in every stretch. The harness's own thread allocates too, but only as it starts the test.
        let bytes = [200, calls, calls, calls].map(after);
        assert!(bytes.windows(2).any(|pair| pair[1] <= pair[0] + slack), "{bytes:?}");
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
    let resident = || memory("RssAnon");
    in_own_process(ON_CPU, || {
        let serve = |net: &_| (0..3).for_each(|_| served(net, &Tensor::ones([2, 4])).check().unwrap());
        // An emulator takes memory for the code that it meets.
        serve(&net(1 << 15));
        memory_recycle();
        let (before, large) = (resident(), net(1 << 21));
        serve(&large);
        let held = 4 * large.summary().trainable;
        assert!(resident() > before + held);
        drop(large);
        memory_recycle();
        assert!(resident() < before + held / 8);
    });
}

#[jit]
fn trained(net: &nn::SequentialCell, opt: &optim::Adam, x: &Tensor) -> Result<Tensor> {
    let (loss, grads) = value_and_grad(net, || (net.call(x) - x.sum_keepdim(-1)).square().mean_all())?;
    opt.step(&grads).map(|()| loss)
}

/// After the first fifth of its rounds, `round` may not take more memory. It tells the allocator's bytes and the resident ones.
fn assert_flat(rounds: usize, round: impl Fn(usize)) {
    let after = |rounds: std::ops::Range<usize>| {
        rounds.for_each(&round);
        [BYTES.load(Relaxed), if cfg!(target_os = "linux") { memory("RssAnon") } else { 0 }]
    };
    let (warm, end) = (after(0..rounds / 5), after(rounds / 5..rounds));
    println!("after {} rounds {warm:?}, and after {rounds} {end:?}", rounds / 5);
    assert!(end[0] <= warm[0] + (256 << 10) && end[1] <= warm[1] + (4 << 20));
}

#[test]
fn memory_is_flat_while_shapes_change() {
    in_own_process(ON_CPU, || {
        let net = net(8);
        let opt = optim::Adam::new(net.trainable_params(), 1e-3);
        // Each shape comes twice in a row, and again within the first fifth, so that every cache is full by then.
        let (batches, lengths) = if stress() { (61, 37) } else { (9, 8) };
        let shape = |step: usize| [1 + step / 2 * 7 % batches, 1 + step / 2 * 5 % lengths, 4];
        let step = |step| trained(&net, &opt, &Tensor::randn(shape(step))).unwrap().check().unwrap();
        assert_flat(if stress() { 100_000 } else { 2000 }, step);
        assert_traces("trained", 1);
    })
    .inspect(|output| print!("{output}"));
}

#[test]
fn models_that_are_dropped_leave_nothing() {
    in_own_process(ON_CPU, || {
        assert_flat(if stress() { 10_000 } else { 1000 }, |model| {
            // There are more widths than a function keeps graphs for.
            let net = net(1 + model % 150);
            let opt = optim::Adam::new(net.trainable_params(), 1e-3);
            net.register_forward_hook(|_, _| ()).unwrap();
            (trained(&net, &opt, &Tensor::ones([2, 4])).unwrap() + served(&net, &Tensor::ones([3, 4])))
                .check()
                .unwrap();
        });
    })
    .inspect(|output| print!("{output}"));
}

/// One thread keeps replacing the weights, and each answer must come from one version of them.
#[test]
fn sixteen_threads_share_a_model() {
    let (net, versions) = (net(8), [net(8), net(8)]);
    let (weights, x) = (versions.each_ref().map(io::Weights::of), Tensor::randn([9, 4]));
    let expected = versions.map(|version| version.call(&x));
    weights[0].load_into(&net).unwrap();
    let calls = cases(if stress() { 20_000 } else { 300 }) as usize;
    let serve = |thread: usize| {
        for rows in (0..calls).map(|call| 1 + (call + thread) % 9) {
            let answer = values(&served(&net, &x.narrow(0, 0, rows)));
            let is_from = |version: &Tensor| answer.iter().zip(values(version)).all(|(a, b)| (a - b).abs() < 1e-5);
            assert!(answer.len() == 2 * rows && expected.iter().any(is_from));
        }
    };
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..16).map(|thread| scope.spawn(move || serve(thread))));
        for weights in weights.iter().cycle().take_while(|_| threads.iter().any(|thread| !thread.is_finished())) {
            weights.load_into(&net).unwrap();
            std::thread::yield_now();
        }
    });
}

#[test]
fn a_chain_of_two_hundred_thousand_operations_needs_little_stack() {
    fn chain(x: &Tensor) -> Tensor {
        (0..66_667).fold(x.clone(), |x, _| ops::concat(&[x.narrow(0, 1, 1), x.narrow(0, 0, 1)], 0))
    }
    fn arithmetic(x: &Tensor) -> Tensor {
        (0..50_000).fold(x.clone(), |x, _| ((x + 1) * 2 - 2).relu() / 2)
    }
    #[jit]
    fn compiled_chain(x: &Tensor) -> Tensor {
        chain(x)
    }
    #[jit]
    fn compiled_slopes(x: &Tensor) -> Result<Tensor> {
        grad(x, |x| (chain(x).select(0, 0) + arithmetic(x)).sum_all())
    }
    let work = || {
        let x = floats(&[1.0, 2.0]);
        assert_values(&compiled_chain(&x), &[2.0, 1.0]);
        assert_values(&grad(&x, |x| chain(x).select(0, 0)).unwrap(), &[0.0, 1.0]);
        if stress() {
            assert_values(&compiled_slopes(&x).unwrap(), &[1.0, 3.0]);
        }
        memory_recycle();
    };
    in_own_process(ON_CPU, || std::thread::Builder::new().stack_size(256 << 10).spawn(work).unwrap().join().unwrap());
}
