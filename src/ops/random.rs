//! Random tensors. Each draw takes the next offset of its thread's generator, and its elements depend on the seed
//! and that offset alone: eager and compiled code get the same ones, on every device.

use super::where_;
use crate::backend::{Array, Device};
use crate::dtype::DType;
use crate::error::{Operation, Result, ensure};
use crate::ir::{Op, Type};
use crate::shape::guards::current_trace;
use crate::shape::{IntoShape, Size, Sizes};
use crate::tensor::{Tensor, apply, operation, trace};
use parking_lot::Mutex;
use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

/// A thread that has not set a seed itself starts at an offset of its own, this many bits apart from the next.
const OFFSET_BITS_PER_THREAD: u32 = 44;

#[derive(Clone, Copy)]
struct Generator {
    seed: u64,
    offset: u64,
    /// How many seeds had been set when the thread took this one over; `None` if it set the seed itself.
    epoch: Option<u64>,
}

/// The seed for threads without their own, the number of seeds set, and the threads that have taken this one.
static SHARED: LazyLock<Mutex<(u64, u64, u64)>> = LazyLock::new(|| Mutex::new((RandomState::new().hash_one(0), 0, 0)));

thread_local! {
    static GENERATOR: Cell<Generator> = const { Cell::new(Generator { seed: 0, offset: 0, epoch: Some(u64::MAX) }) };
}

/// Restarts the random numbers, so that the same program draws the same ones on every run and every device.
///
/// Each thread has its own generator. Threads that never call this take the latest seed, each with numbers of its
/// own, in the order in which they first draw. Without any call the seed differs from run to run.
#[track_caller]
pub fn set_seed(seed: u64) {
    let _operation = Operation::enter("set_seed");
    trace::break_here("it sets the seed; set it before the call");
    GENERATOR.set(Generator { seed, offset: 0, epoch: None });
    let mut shared = SHARED.lock();
    *shared = (seed, shared.1 + 1, 0);
}

/// Takes `draws` offsets, and gives the seed and the first of them.
fn advance(draws: u64) -> [u64; 2] {
    let mut generator = GENERATOR.get();
    // A graph takes one state for all its draws, so another thread's seed waits until the trace is over.
    if let Some(own) = generator.epoch.filter(|_| !trace::has_drawn()) {
        let (seed, epoch, threads) = &mut *SHARED.lock();
        if own != *epoch {
            *threads += 1;
            generator = Generator { seed: *seed, offset: *threads << OFFSET_BITS_PER_THREAD, epoch: Some(*epoch) };
        }
    }
    GENERATOR.set(Generator { offset: generator.offset.wrapping_add(draws), ..generator });
    [generator.seed, generator.offset]
}

fn upload([seed, offset]: [u64; 2], device: Device) -> Result<Array> {
    let words = [seed as u32, (seed >> 32) as u32, offset as u32, (offset >> 32) as u32];
    Array::from_bytes(device, Type::new(DType::U32, &[Size::Const(4)]), bytemuck::cast_slice(&words))
}

/// The random state for a graph that draws this many times.
pub(crate) fn next_draws(draws: u64, device: Device) -> Result<Tensor> {
    upload(advance(draws), device).map(Tensor::stored)
}

fn uniform(shape: &Sizes, device: Device) -> Result<Tensor> {
    let state = advance(1);
    let (state, stream) = match current_trace() {
        Some(_) => trace::draw(state, device, || upload(state, device))?,
        None => (Tensor::stored(upload(state, device)?), 0),
    };
    apply(Op::Random { stream, shape: shape.clone() }, &[&state])
}

/// By the method of Box and Muller.
fn normal(shape: &Sizes, device: Device) -> Result<Tensor> {
    let (radius, angle) = (uniform(shape, device)?, uniform(shape, device)?);
    Ok(((1f32 - radius).log() * -2.0).sqrt() * (angle * std::f64::consts::TAU).cos())
}

impl Tensor {
    /// `f32`s drawn uniformly from `0..1`.
    #[track_caller]
    pub fn rand(shape: impl IntoShape) -> Tensor {
        let shape = shape.into_shape();
        operation("rand", &[], || uniform(&shape.sizes()?, Device::default_device()?))
    }

    /// `f32`s drawn from the standard normal distribution.
    #[track_caller]
    pub fn randn(shape: impl IntoShape) -> Tensor {
        let shape = shape.into_shape();
        operation("randn", &[], || normal(&shape.sizes()?, Device::default_device()?))
    }

    /// `i64`s drawn uniformly from `low..high`, a range of at most 2^32 values.
    #[track_caller]
    pub fn randint(low: i64, high: i64, shape: impl IntoShape) -> Tensor {
        let shape = shape.into_shape();
        operation("randint", &[], || {
            let span = high.saturating_sub(low);
            ensure!((1..=1 << 32).contains(&span), Value, "the range {low}..{high} must hold from 1 to 2^32 values");
            // 48 random bits leave no bias that a test could find.
            let bits = || {
                Ok::<_, crate::Error>(
                    (uniform(&shape.sizes()?, Device::default_device()?)? * (1 << 24)).cast(DType::I64),
                )
            };
            Ok((bits()? * (1 << 24) + bits()?) % span + low)
        })
    }

    /// As [`rand`](Self::rand), with this tensor's shape and device.
    #[track_caller]
    pub fn rand_like(&self) -> Tensor {
        operation("rand_like", &[self], || uniform(&self.ty()?.shape, self.device()))
    }

    /// As [`randn`](Self::randn), with this tensor's shape and device.
    #[track_caller]
    pub fn randn_like(&self) -> Tensor {
        operation("randn_like", &[self], || normal(&self.ty()?.shape, self.device()))
    }
}

/// Zeroes each element with probability `p`, and divides the others by `1 - p`.
#[track_caller]
pub fn dropout(x: &Tensor, p: f64) -> Tensor {
    operation("dropout", &[x], || {
        ensure!((0.0..=1.0).contains(&p), Value, "the probability of dropping must be from 0 to 1, not {p}");
        let scale = if p < 1.0 { 1.0 / (1.0 - p) } else { 0.0 };
        Ok(if p == 0.0 { x.clone() } else { where_(&x.rand_like().ge(p), x * scale, 0) })
    })
}
