//! Random tensors. Each draw takes the next offset of its thread's generator, and its elements depend on the seed
//! and that offset alone: eager and compiled code get the same ones, on every device.

use super::heavy::Dropout;
use super::where_;
use crate::backend::{Array, Device, uniform_runs};
use crate::dtype::DType;
use crate::error::{Operation, Result, ensure};
use crate::ir::{Op, Type};
use crate::shape::guards::current_trace;
use crate::shape::{IntoShape, ProcessGroup, Shard, Size, Sizes};
use crate::tensor::{Tensor, apply, operation, operation_with, trace};
use crate::thread::{Name, Part};
use parking_lot::Mutex;
use std::cell::{Cell, RefCell};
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

impl Default for Generator {
    /// It is behind every count of seeds.
    fn default() -> Self {
        Self { seed: 0, offset: 0, epoch: Some(u64::MAX) }
    }
}

/// The seed for threads without their own, the number of seeds set, and the threads that have taken this one.
static SHARED: LazyLock<Mutex<(u64, u64, u64)>> = LazyLock::new(|| Mutex::new((RandomState::new().hash_one(0), 0, 0)));

const GENERATOR: Part<Cell<Generator>> = Part::new(Name::Generator);
/// In a trace, the state of each fork that has been entered, and its draws so far.
const FORKS: Part<RefCell<Vec<(Tensor, u64)>>> = Part::new(Name::GeneratorForks);

/// Restarts the random numbers, so that the same program draws the same ones on every run and every device.
///
/// Each thread has its own generator. Threads that never call this take the latest seed, each with numbers of its
/// own, in the order in which they first draw. Without any call the seed differs from run to run.
#[track_caller]
pub fn set_seed(seed: u64) {
    let _operation = Operation::enter("set_seed");
    trace::reseed("it sets the seed; set it before the call");
    GENERATOR.set(Generator { seed, offset: 0, epoch: None });
    let mut shared = SHARED.lock();
    *shared = (seed, shared.1 + 1, 0);
}

/// An offset from which the draws of stream `number` meet those of no other in any real run. That of stream 0 is 0.
pub(crate) fn far_offset(number: u64) -> u64 {
    // The multiples of the golden ratio lie as far apart as any can.
    number.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// Gives the threads this seed, unless one has been set.
pub(crate) fn suggest_seed(seed: u64) {
    let mut shared = SHARED.lock();
    if shared.1 == 0 {
        *shared = (seed, 1, 0);
    }
}

/// Takes `draws` offsets, and gives the seed and the first of them.
pub(crate) fn advance(draws: u64) -> [u64; 2] {
    let mut generator = GENERATOR.get();
    // A graph takes one state for all its draws, so another thread's seed waits until the trace is over.
    if let Some(seen_epoch) = generator.epoch.filter(|_| !trace::has_drawn()) {
        let (seed, epoch, threads) = &mut *SHARED.lock();
        if seen_epoch != *epoch {
            *threads += 1;
            generator = Generator { seed: *seed, offset: *threads << OFFSET_BITS_PER_THREAD, epoch: Some(*epoch) };
        }
    }
    GENERATOR.set(Generator { offset: generator.offset.wrapping_add(draws), ..generator });
    [generator.seed, generator.offset]
}

/// The state of this thread's generator, as `u32 [4]` on the CPU: the seed and the offset, each with its low half first.
#[track_caller]
pub fn get_rng_state() -> Tensor {
    operation("get_rng_state", &[], || {
        trace::break_here("it reads the random state; pass a `Generator` instead");
        words_of(advance(0), Device::CPU)
    })
}

/// Makes this thread's generator go on from what [`get_rng_state`] gave.
///
/// # Errors
/// If that is not such a state.
#[track_caller]
pub fn set_rng_state(state: &Tensor) -> Result<()> {
    operation_with("set_rng_state", &[state], || {
        trace::reseed("it sets the random state; pass a `Generator` instead");
        state_of(state).map(|[seed, offset]| GENERATOR.set(Generator { seed, offset, epoch: None }))
    })
}

pub(crate) fn state_of(words: &Tensor) -> Result<[u64; 2]> {
    let ty = words.ty()?;
    ensure!(ty.dtype == DType::U32 && words.shape() == [4], Value, "a random state is u32 [4], not {ty}");
    let words = words.to_vec::<u32>()?;
    Ok([0, 2].map(|low| u64::from(words[low + 1]) << 32 | u64::from(words[low])))
}

pub(crate) fn words_of(state: [u64; 2], device: Device) -> Result<Tensor> {
    upload(state, device).map(Tensor::stored)
}

/// Runs eager code that draws from this state, and gives the state after it too.
pub(crate) fn drawing_from<R>([seed, offset]: [u64; 2], work: impl FnOnce() -> R) -> (R, [u64; 2]) {
    struct Hidden(Vec<(Tensor, u64)>);
    impl Drop for Hidden {
        fn drop(&mut self) {
            FORKS.set(std::mem::take(&mut self.0));
        }
    }
    let _outer = (Hidden(FORKS.take()), Forked(Some(GENERATOR.replace(Generator { seed, offset, epoch: None }))));
    (work(), advance(0))
}

/// Runs traced code that draws from the state in a tensor, and gives the number of its draws too.
pub(crate) fn drawing_from_tensor<R>(state: Tensor, work: impl FnOnce() -> R) -> (R, u64) {
    let _forked = Fork::push(state);
    (work(), FORKS.with_borrow(|forks| forks.last().map_or(0, |(_, draws)| *draws)))
}

fn upload([seed, offset]: [u64; 2], device: Device) -> Result<Array> {
    let words = [seed as u32, (seed >> 32) as u32, offset as u32, (offset >> 32) as u32];
    Array::from_bytes(device, Type::new(DType::U32, &[Size::Const(4)]), bytemuck::cast_slice(&words))
}

/// Undoes the latest draws, for work that is going to be done again.
pub(crate) fn give_back_draws(draws: u64) {
    let generator = GENERATOR.get();
    GENERATOR.set(Generator { offset: generator.offset.wrapping_sub(draws), ..generator });
}

/// Whether draws come from a fork or a tensor, and not from the thread's generator.
#[inline]
pub(crate) fn is_forked() -> bool {
    FORKS.with_borrow(|forks| !forks.is_empty())
}

/// Takes one draw, and gives its state and what is added to that one's offset. For a tensor that is `split` among ranks,
/// each of them gets other numbers.
fn next_draw(device: Device, split: Option<ProcessGroup>) -> Result<(Tensor, u64)> {
    let forked = FORKS.with_borrow_mut(|forks| {
        let (state, draws) = forks.last_mut()?;
        *draws += 1;
        Some((state.clone(), *draws - 1))
    });
    let (state, stream) = match (forked, current_trace()) {
        (Some((state, stream)), _) => (state.to(device), stream),
        (None, Some(_)) => {
            let state = advance(1);
            trace::draw(state, device, || upload(state, device))?
        }
        (None, None) => (Tensor::stored(upload(advance(1), device)?), 0),
    };
    Ok((state, stream.wrapping_add(far_offset(split.map_or(0, ProcessGroup::rank) as u64))))
}

/// Takes some draws, and gives the state whose first streams they are.
pub(crate) fn take_draws(draws: u64, device: Device) -> Result<Tensor> {
    let (state, stream) = next_draw(device, None)?;
    (1..draws).try_for_each(|_| next_draw(device, None).map(drop))?;
    Ok(advanced(&state, stream))
}

/// A state in a tensor, after so many draws.
pub(crate) fn advanced(state: &Tensor, draws: u64) -> Tensor {
    if draws == 0 {
        return state.clone();
    }
    let (low, high) = (state.narrow(0, 2, 1), state.narrow(0, 3, 1));
    let sum = &low + draws as u32;
    let carry = sum.lt(&low).cast(DType::U32);
    super::concat(&[state.narrow(0, 0, 2), sum, high + (draws >> 32) as u32 + carry], 0)
}

fn uniform(shape: &Sizes, device: Device) -> Result<Tensor> {
    let (state, stream) = next_draw(device, None)?;
    apply(Op::Random { stream, shape: shape.clone() }, &[&state])
}

fn uniform_like(x: &Tensor) -> Result<Tensor> {
    let (state, stream) = next_draw(x.device(), x.split_among())?;
    Ok(apply(Op::Random { stream, shape: x.ty()?.shape.clone() }, &[&state])?.marked_split(x.split_among()))
}

/// The dropout for what is computed from these operands, and its random state. Nothing is drawn if nothing is dropped.
pub(super) fn next_dropout(p: f64, operands: &[Tensor]) -> Result<Option<(Dropout, Tensor)>> {
    check_probability(p)?;
    let draw = || next_draw(operands[0].device(), operands.iter().find_map(Tensor::split_among));
    let drawn = (p > 0.0).then(draw).transpose()?;
    Ok(drawn.map(|(state, stream)| (Dropout { probability: p, stream }, state)))
}

fn check_probability(p: f64) -> Result<()> {
    ensure!((0.0..=1.0).contains(&p), Value, "the probability of dropping must be from 0 to 1, not {p}");
    Ok(())
}

/// A generator for the inside of a branch or a loop, seeded by one draw. The code around it therefore draws the same
/// numbers whichever branch is taken and however many steps there are, and a graph can count its draws.
pub(crate) enum Fork {
    Eager([u32; 4]),
    Traced(Tensor),
}

/// While it lives, draws come from a fork.
pub(crate) struct Forked(Option<Generator>);

/// A uniform number has so many values.
const UNIFORM_VALUES: f32 = (1 << 24) as f32;

impl Fork {
    pub fn new(device: Device) -> Result<Self> {
        let shape: Sizes = [Size::Const(4)][..].into();
        if current_trace().is_some() {
            return Ok(Self::Traced((uniform(&shape, device)? * UNIFORM_VALUES).cast(DType::U32)));
        }
        let drawn = Device::CPU.apply(&Op::Random { stream: 0, shape }, &[&upload(advance(1), Device::CPU)?])?;
        let drawn = drawn[0].to_vec::<f32>()?;
        Ok(Self::Eager(std::array::from_fn(|word| (drawn[word] * UNIFORM_VALUES) as u32)))
    }

    /// Undoes its draw, which was the latest. A trace is broken by now, so its count does not matter.
    pub fn give_back(self) {
        if FORKS.with_borrow_mut(|forks| forks.last_mut().map(|(_, draws)| *draws -= 1)).is_none() {
            give_back_draws(1);
        }
    }

    /// In a trace, one that takes no draw, for a body that will never run.
    pub fn idle(device: Device) -> Result<Self> {
        crate::tensor::replay::zeros(Type::new(DType::U32, &[Size::Const(4)]), device).map(Self::Traced)
    }

    /// Starts the numbers of one step.
    pub fn enter(&self, step: i64) -> Forked {
        match self {
            Self::Eager(words) => {
                let [a, b, c, d] = words.map(|word| u64::from(word.wrapping_add(step as u32)));
                Forked(Some(GENERATOR.replace(Generator { seed: b << 32 | a, offset: d << 32 | c, epoch: None })))
            }
            Self::Traced(words) => Self::push(words + step),
        }
    }

    /// As [`enter`](Self::enter), in the body of a recorded loop.
    pub fn enter_recorded(&self, step: &Tensor) -> Forked {
        match self {
            Self::Eager(_) => unreachable!("a fork is made in the trace that records its loop"),
            Self::Traced(words) => Self::push(words + step.to(words.device()).cast(DType::U32)),
        }
    }

    fn push(state: Tensor) -> Forked {
        FORKS.with_borrow_mut(|forks| forks.push((state, 0)));
        Forked(None)
    }
}

impl Drop for Forked {
    fn drop(&mut self) {
        match self.0 {
            Some(outer) => GENERATOR.set(outer),
            None => drop(FORKS.with_borrow_mut(Vec::pop)),
        }
    }
}

/// A part of what [`Tensor::rand`] gives, in eager code.
pub(crate) fn uniform_part(shard: &Shard) -> Result<Tensor> {
    let (shape, mut elements) = (shard.own_shape(), Vec::new());
    let reserved = elements.try_reserve_exact(shape.iter().product());
    ensure!(reserved.is_ok(), Memory, "cannot allocate the random numbers for {shape:?}");
    uniform_runs(advance(1), shard.runs(), &mut elements);
    Ok(Tensor::from_vec(elements, shape))
}

/// Normal numbers from two draws of uniform ones, by the method of Box and Muller.
pub(crate) fn normal_from(uniform: impl Fn() -> Tensor) -> Tensor {
    let (radius, angle) = (uniform(), uniform());
    ((1f32 - radius).log() * -2.0).sqrt() * (angle * std::f64::consts::TAU).cos()
}

fn normal(shape: &Sizes, device: Device) -> Result<Tensor> {
    Ok(normal_from(|| uniform(shape, device).into()))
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
        operation("rand_like", &[self], || uniform_like(self))
    }

    /// As [`randn`](Self::randn), with this tensor's shape and device.
    #[track_caller]
    pub fn randn_like(&self) -> Tensor {
        operation("randn_like", &[self], || Ok(normal_from(|| uniform_like(self).into())))
    }
}

/// Zeroes each element with probability `p`, and divides the others by `1 - p`.
#[track_caller]
pub fn dropout(x: &Tensor, p: f64) -> Tensor {
    operation("dropout", &[x], || {
        check_probability(p)?;
        let scale = Dropout::factor(p);
        Ok(if p == 0.0 { x.clone() } else { where_(&x.rand_like().ge(p), x * scale, 0) })
    })
}
