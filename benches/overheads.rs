//! What compiling, dynamic shapes, calls, threads and memory cost, and the floor under each workload:
//! `cargo bench --bench overheads -- [PART...]`. Whatever is compared is timed in turns, so that a busy machine slows both alike.

#[path = "../examples/models/gpt.rs"]
mod gpt;
#[path = "workloads/timing.rs"]
#[expect(dead_code, reason = "only `repeat` is needed")]
mod timing;

use gpt::Gpt;
use pulp::{Simd, WithSimd};
use sporecast::prelude::*;
use std::hint::black_box;
use std::time::{Duration, Instant};

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The median microseconds of one of `batch` runs in a row.
fn time(batch: usize, mut unit: impl FnMut()) -> f64 {
    median(timing::repeat(Duration::from_millis(100), || (0..batch).for_each(|_| unit()))) / batch as f64
}

fn ratio(mut above: impl FnMut() -> f64, mut below: impl FnMut() -> f64) -> f64 {
    median((0..9).map(|_| above() / below()).collect())
}

fn once(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64() * 1e6
}

#[jit]
fn train_step(net: &Gpt, opt: &optim::Adam, tokens: &Tensor, labels: &Tensor) -> Result<Tensor> {
    let (loss, grads) = value_and_grad(net, || ops::cross_entropy(&net.call(tokens), labels))?;
    opt.step(&grads)?;
    Ok(loss)
}

/// A step of a new transformer, for a batch and a length.
fn transformer(layers: usize) -> impl Fn([usize; 2]) {
    let net = Gpt::new(256, 128, 128, 4, layers);
    let opt = optim::Adam::new(net.trainable_params(), 1e-3);
    move |shape| {
        let [tokens, labels] = [shape; 2].map(|shape| Tensor::randint(0, 256, shape));
        train_step(&net, &opt, &tokens, &labels).and_then(|loss| loss.check()).unwrap();
    }
}

/// A figure of `/proc/self/status`, in MB.
fn resident(name: &str) -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kilobytes = status.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?;
    Some(kilobytes.parse::<f64>().ok()? * 1024.0 / 1e6)
}

fn memory() -> Option<()> {
    let (idle, step) = (resident("VmRSS:")?, transformer(4));
    (0..5).for_each(|_| step([80, 64]));
    println!("peak memory of training on 80 x 64 tokens: {:.0} MB above the idle process", resident("VmHWM:")? - idle);
    Some(())
}

fn compiling() {
    for layers in [4, 10, 20, 40] {
        let rounds = (0..3).map(|_| {
            memory_recycle();
            let step = transformer(layers);
            let extra = once(|| step([8, 64])) - median((0..3).map(|_| once(|| step([8, 64]))).collect());
            (extra / 1e3, jit::report().functions[0].compile_time.as_secs_f64() * 1e3)
        });
        let (extra, compiling) = rounds.unzip();
        println!(
            "{layers:2} layers: {:5.1} ms tracing and compiling; the first step takes {:5.1} ms longer than a warm one",
            median(compiling),
            median(extra)
        );
    }
}

/// A shape stays in the partial or the full cache for three calls, so each round starts with empty caches.
fn dynamic_shapes() {
    let step = transformer(4);
    for (cache, others) in [("partial", [[8, 60], [8, 68]]), ("full", [[6, 80], [9, 60]])] {
        let timed = |before: &[[usize; 2]], between: [usize; 2]| {
            memory_recycle();
            before.iter().for_each(|&shape| step(shape));
            // Another shape in between, so that the timed call binds its sizes afresh.
            median((0..3).map(|_| (step(between), once(|| step([8, 64]))).1).collect())
        };
        let cost = ratio(|| timed(&others, others[0]), || timed(&[[8, 64], others[1]], others[0]));
        println!("a step from the {cache} cache takes {cost:.3} times as long as one from the real cache");
    }
}

#[jit]
fn infer(net: &[nn::Dense; 3], x: &Tensor) -> Tensor {
    net[2].call(&net[1].call(&net[0].call(x).relu()).relu())
}

#[jit]
fn no_kernels(_net: &[nn::Dense; 3], x: &Tensor) -> Tensor {
    x.clone()
}

fn tiny() -> ([nn::Dense; 3], Tensor) {
    ([(32, 64), (64, 64), (64, 8)].map(|(inputs, outputs)| nn::Dense::new(inputs, outputs)), Tensor::randn([1, 32]))
}

fn nanoseconds(unit: &dyn Fn() -> Tensor) -> f64 {
    1e3 * time(100, || drop(black_box(unit())))
}

fn calls() {
    let (net, x) = tiny();
    let (whole, bare) = (nanoseconds(&|| infer(&net, &x)), nanoseconds(&|| no_kernels(&net, &x)));
    println!("a call of the tiny MLP takes {whole:.0} ns; with its arguments and no kernel, {bare:.0} ns");
}

fn eager() {
    let (x, weight) = (Tensor::randn([1, 32]), Tensor::randn([32, 8]));
    let eager: [(_, &dyn Fn() -> Tensor); 6] = [
        ("x + x", &|| &x + &x),
        ("x * 2.0", &|| &x * 2.0),
        ("relu", &|| x.relu()),
        ("reshape", &|| x.reshape([4, 8])),
        ("sum", &|| x.sum(1)),
        ("matmul", &|| x.matmul(&weight)),
    ];
    eager.iter().for_each(|(name, unit)| println!("eager {name} on 32 elements takes {:.0} ns", nanoseconds(unit)));
}

fn threads() {
    let (net, _) = tiny();
    for (rows, calls) in [(1, 40_000), (8, 20_000), (256, 1000)] {
        let work = |threads: usize| {
            let share = || {
                let x = Tensor::randn([rows, 32]);
                (0..calls / threads).for_each(|_| drop(black_box(infer(&net, &x))));
            };
            once(|| std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(share)))))
        };
        println!("on {rows} rows, four threads get {:.2} times the throughput of one", ratio(|| work(1), || work(4)));
    }
}

#[jit]
fn table_step(table: &nn::Embedding, opt: &optim::Adam, ids: &Tensor) -> Result<()> {
    opt.step(&value_and_grad(table, || table.call(ids).square().sum_all())?.1)
}

fn sparse() {
    for rows in [10_000, 1_000_000] {
        let step = |is_sparse, is_compiled| {
            let (table, ids) = (nn::Embedding::new(rows, 64).sparse(is_sparse), Tensor::randint(0, rows as i64, [512]));
            let opt = optim::Adam::new(table.trainable_params(), 1e-3);
            let eager = || opt.step(&value_and_grad(&table, || table.call(&ids).square().sum_all())?.1);
            let step = || if is_compiled { table_step(&table, &opt, &ids) } else { eager() }.unwrap();
            (0..3).for_each(|_| step());
            time(1, step)
        };
        let [dense, compiled, eager] = [step(false, true), step(true, true), step(true, false)];
        println!(
            "Adam on 512 of {rows} rows: {dense:.0} us dense; sparse, {compiled:.0} us compiled and {eager:.0} us eager"
        );
    }
}

#[jit]
fn appended(cache: &nn::KvCache, new: &Tensor) -> nn::KvCache {
    cache.append(new, new)
}

fn cache() {
    let (new, mut cache) = (Tensor::randn([1, 12, 1, 64]), nn::KvCache::new(1, 12, 64));
    for len in [512, 8192] {
        let count = len - cache.len().get();
        let total = once(|| (0..count).for_each(|_| cache = appended(&cache, &new)));
        println!("up to {len} positions, appending one to a key-value cache takes {:.1} us", total / count as f64);
    }
}

/// Independent multiply-adds in registers. It gives the number of floating-point operations.
struct Peak;

impl WithSimd for Peak {
    type Output = usize;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> usize {
        const ROUNDS: usize = 2_000_000;
        let (factor, mut sums) = black_box((simd.splat_f32s(0.5), [simd.splat_f32s(0.0); 12]));
        for _ in 0..ROUNDS {
            for sum in &mut sums {
                *sum = simd.mul_add_e_f32s(factor, factor, *sum);
            }
        }
        2 * ROUNDS * black_box(sums).len() * S::F32_LANES
    }
}

/// The GFLOP/s of all cores together, in the instruction set that the kernels use.
fn peak() -> f64 {
    let one = || {
        let start = Instant::now();
        #[cfg(target_arch = "x86_64")]
        let narrow =
            pulp::x86::V3::try_new().filter(|_| std::env::var("SPORECAST_SIMD").is_ok_and(|name| name == "avx2"));
        #[cfg(not(target_arch = "x86_64"))]
        let narrow = None::<pulp::Scalar>;
        let flops = narrow.map_or_else(|| pulp::Arch::new().dispatch(Peak), |simd| Simd::vectorize(simd, Peak));
        flops as f64 / start.elapsed().as_secs_f64() / 1e9
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| {
        Vec::from_iter((0..cores).map(|_| scope.spawn(one))).into_iter().map(|thread| thread.join().unwrap()).sum()
    })
}

fn limits() {
    let [a, b] = [(); 2].map(|()| Tensor::randn([1024, 1024]));
    let product = || 2f64.powi(31) / time(1, || a.matmul(&b).check().unwrap()) / 1e3;
    println!(
        "the peak is {:.0} GFLOP/s, and matmul reaches {:.2} of it",
        median((0..9).map(|_| peak()).collect()),
        ratio(product, peak)
    );
    let [x, y] = [(); 2].map(|()| Tensor::randn([4096, 768]));
    println!(
        "adding two arrays of 12.6 MB moves {:.1} GB/s",
        12.0 * 4096.0 * 768.0 / time(1, || (&x + &y).check().unwrap()) / 1e3
    );
}

fn main() {
    let asked: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with("--")).collect();
    let parts: [(_, fn()); 9] = [
        ("memory", || _ = memory()),
        ("compiling", compiling),
        ("shapes", dynamic_shapes),
        ("calls", calls),
        ("eager", eager),
        ("threads", threads),
        ("sparse", sparse),
        ("cache", cache),
        ("limits", limits),
    ];
    parts
        .iter()
        .filter(|(name, _)| asked.is_empty() || asked.iter().any(|wanted| wanted == name))
        .for_each(|(_, part)| part());
}
