//! Single kernels, at round sizes and at odd ones beside them, and the cache look-up: `cargo bench --bench kernels`.
//! Throughput counts floating-point operations for products, convolutions and attention, and bytes for the rest.

use criterion::{Criterion, Throughput};
use sporecast::ops::{AttentionOptions, Conv2dOptions, Pool2dOptions};
use sporecast::prelude::*;
use std::time::Duration;

type Function = fn(&Tensor, &Tensor) -> Tensor;

#[derive(Argument)]
struct Kernel {
    /// Stands for the function in the cache key.
    name: &'static str,
    #[cell(skip)]
    function: Function,
}

#[jit]
fn compiled(kernel: &Kernel, a: &Tensor, b: &Tensor) -> Tensor {
    (kernel.function)(a, b)
}

fn bench(criterion: &mut Criterion, name: &'static str, function: Function, shapes: &[[&[usize]; 2]]) {
    let (mut group, kernel) = (criterion.benchmark_group(name), Kernel { name, function });
    for shapes in shapes {
        let [a, b] = shapes.map(Tensor::randn);
        let run = || compiled(&kernel, &a, &b).check().unwrap();
        let (_, profile) = jit::profile(run);
        let (flops, bytes) =
            profile.kernels.iter().fold((0, 0), |sum, kernel| (sum.0 + kernel.flops, sum.1 + kernel.bytes));
        group.throughput(if flops > 2 * bytes { Throughput::Elements(flops) } else { Throughput::Bytes(bytes) });
        group.bench_function(format!("{shapes:?}"), |bencher| bencher.iter(run));
    }
}

fn kernels(criterion: &mut Criterion) {
    let square: &[[&[usize]; 2]] =
        &[[&[512, 512], &[512, 512]], [&[509, 509], &[509, 509]], [&[127, 127], &[127, 127]]];
    bench(criterion, "matmul", |a, b| a.matmul(b), square);
    bench(
        criterion,
        "matmul by a weight",
        |a, b| a.matmul(&b.t()),
        &[[&[512, 128], &[512, 128]], [&[503, 131], &[521, 131]]],
    );
    bench(
        criterion,
        "gradient of a weight",
        |a, b| a.t().matmul(b),
        &[[&[512, 512], &[512, 128]], [&[503, 521], &[503, 131]]],
    );
    let convolve: Function = |x, w| ops::conv2d(x, w, None, &Conv2dOptions::new().padding(1));
    let images: &[[&[usize]; 2]] = &[
        [&[64, 6, 14, 14], &[16, 6, 5, 5]],
        [&[61, 7, 15, 13], &[17, 7, 5, 5]],
        [&[1, 64, 56, 56], &[64, 64, 3, 3]],
        [&[1, 67, 53, 57], &[61, 67, 3, 3]],
    ];
    bench(criterion, "convolution", convolve, images);
    bench(criterion, "max pooling", |x, _| ops::max_pool2d(x, &Pool2dOptions::new(2)), &images[..2]);
    let attend: Function = |q, k| ops::attention(q, k, k, &AttentionOptions::new().causal(true));
    bench(criterion, "attention", attend, &[[&[8, 4, 64, 32]; 2], [&[7, 5, 67, 31]; 2], [&[1, 8, 1024, 64]; 2]]);
    let rows: &[[&[usize]; 2]] = &[[&[512, 768], &[768]], [&[509, 773], &[773]]];
    bench(criterion, "layer norm", |x, gamma| ops::layer_norm(x, gamma, gamma, 1e-5), rows);
    bench(criterion, "softmax", |x, _| x.softmax(-1), rows);
    bench(criterion, "pointwise chain", |x, y| (x * y + 1).relu() * x - y, rows);
    bench(criterion, "column sums", |x, _| x.sum(0), rows);
}

#[jit]
fn identity(_net: &[nn::Dense], x: &Tensor) -> Tensor {
    x.clone()
}

/// The graph has no kernel, so this is all that a call costs beyond them.
fn look_up(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("look-up");
    for layers in [0, 3, 100] {
        let (net, x) = (Vec::from_iter((0..layers).map(|_| nn::Dense::new(1, 1))), Tensor::ones([1]));
        group.bench_function(format!("{} parameters", 2 * layers), |bencher| bencher.iter(|| identity(&net, &x)));
    }
    let mut inputs = Vec::from_iter((1..1000).map(|len| Tensor::ones([len]))).into_iter().cycle();
    group.bench_function("another shape on each call", |bencher| {
        bencher.iter(|| inputs.next().map(|x| identity(&[], &x)))
    });
}

fn main() {
    let quick = Criterion::default().warm_up_time(Duration::from_millis(200)).measurement_time(Duration::from_secs(1));
    let mut criterion = quick.sample_size(20).configure_from_args();
    kernels(&mut criterion);
    look_up(&mut criterion);
}
