//! Checks a device against the CPU and times it: `cargo run --release --features cuda --example check_device -- cuda`.
//!
//! Without a name it takes the first device after the CPU. A fast kernel that the device has dropped shows as a warning.

use sporecast::prelude::*;
use std::process::ExitCode;
use std::time::{Duration, Instant};

/// A case doubles its size until a run takes this long, so that a weak device is done as soon as a strong one.
const LONG_ENOUGH: Duration = Duration::from_millis(4);

struct Case {
    name: &'static str,
    /// The shapes of the operands at a size.
    shapes: fn(usize) -> Vec<Vec<usize>>,
    run: fn(&[Tensor]) -> Result<Tensor>,
    /// The operations, or with `unit` the elements moved, at a size.
    work: fn(f64) -> f64,
    unit: &'static str,
}

const CASES: [Case; 5] = [
    Case {
        name: "matmul",
        shapes: |size| vec![vec![size, size]; 2],
        run: |x| Ok(x[0].matmul(&x[1])),
        work: |size| 2.0 * size.powi(3),
        unit: "GFLOP/s",
    },
    Case {
        name: "convolution",
        shapes: |size| vec![vec![size / 32, 64, 28, 28], vec![64, 64, 3, 3]],
        run: |x| Ok(convolve(&x[0], &x[1])),
        work: |size| 2.0 * (size / 32.0).floor() * 64.0 * 64.0 * 9.0 * 26.0 * 26.0,
        unit: "GFLOP/s",
    },
    Case {
        name: "attention",
        shapes: |size| vec![vec![1, size / 64, size, 64]; 3],
        run: |x| Ok(attend(&x[0], &x[1], &x[2])),
        work: |size| 2.0 * (size / 64.0).floor() * size * size * 64.0,
        unit: "GFLOP/s",
    },
    Case {
        name: "its gradient",
        shapes: |size| vec![vec![1, size / 64, size, 64]; 3],
        run: |x| attend_backward(&Parameter::new(x[0].clone()), &x[1], &x[2]),
        work: |size| 7.0 * (size / 64.0).floor() * size * size * 64.0,
        unit: "GFLOP/s",
    },
    Case {
        name: "norm and GELU",
        shapes: |size| vec![vec![8 * size, 1024], vec![1024], vec![1024]],
        run: |x| Ok(norm_gelu(&x[0], &x[1], &x[2])),
        work: |size| 2.0 * 8.0 * size * 1024.0,
        unit: "GB/s",
    },
];

#[jit]
fn convolve(images: &Tensor, weights: &Tensor) -> Tensor {
    ops::conv2d(images, weights, None, &ops::Conv2dOptions::new())
}

#[jit]
fn attend(q: &Tensor, k: &Tensor, v: &Tensor) -> Tensor {
    ops::attention(q, k, v, &ops::AttentionOptions::new().causal(true))
}

#[jit]
fn attend_backward(x: &Parameter, k: &Tensor, v: &Tensor) -> Result<Tensor> {
    let (_, grads) = value_and_grad(x, || (attend(&x.value(), &(x.value() + k), &(x.value() + v)) * v).sum_all())?;
    grads.get(x).cloned().ok_or_else(|| sporecast::Error::other("there is no gradient"))
}

#[jit]
fn norm_gelu(x: &Tensor, gamma: &Tensor, beta: &Tensor) -> Tensor {
    ops::layer_norm(x, gamma, beta, 1e-5).gelu()
}

impl Case {
    fn operands(&self, size: usize, dtype: DType, device: Device) -> Vec<Tensor> {
        (self.shapes)(size).iter().map(|shape| Tensor::randn(&shape[..]).to(device).cast(dtype)).collect()
    }

    /// The largest difference from the CPU's result in `f32`, as a share of its largest element.
    fn error(&self, dtype: DType, device: Device) -> Result<f32> {
        let operands = self.operands(200, dtype, device);
        let on_cpu = |x: &Tensor| x.to(Device::CPU).cast(DType::F32);
        let expected = (self.run)(&Vec::from_iter(operands.iter().map(on_cpu)))?;
        ((on_cpu(&(self.run)(&operands)?) - &expected).abs().max_all() / expected.abs().max_all()).item()
    }

    fn speed(&self, dtype: DType, device: Device) -> Result<f64> {
        let mut size = 256;
        loop {
            let (operands, mut shortest) = (self.operands(size, dtype, device), Duration::MAX);
            for _ in 0..3 {
                let start = Instant::now();
                (self.run)(&operands)?.check()?;
                shortest = shortest.min(start.elapsed());
            }
            if shortest >= LONG_ENOUGH || size == 4096 {
                let bytes = if self.unit == "GB/s" { dtype.size() } else { 1 };
                return Ok((self.work)(size as f64) * bytes as f64 / shortest.as_secs_f64() / 1e9);
            }
            size *= 2;
        }
    }
}

fn main() -> Result<ExitCode> {
    let device = match std::env::args().nth(1) {
        Some(name) => name.parse()?,
        None => Device::all().get(1).copied().unwrap_or(Device::CPU),
    };
    println!("device: {device}");
    let mut failures = 0;
    for case in &CASES {
        for (dtype, tolerance) in [(DType::F32, 1e-4), (DType::F16, 4e-3), (DType::BF16, 3e-2)] {
            let name = format!("{} in {dtype}", case.name);
            match case.error(dtype, device).and_then(|error| Ok((error, case.speed(dtype, device)?))) {
                Ok((error, speed)) => {
                    let verdict = if error <= tolerance { "ok" } else { "WRONG" };
                    failures += usize::from(verdict != "ok");
                    println!("{name:22} {verdict:5} error {error:7.1e} {speed:10.1} {}", case.unit);
                }
                Err(error) => {
                    failures += 1;
                    println!("{name:22} FAILED: {error}");
                }
            }
        }
    }
    println!("failures: {failures}");
    Ok(if failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
