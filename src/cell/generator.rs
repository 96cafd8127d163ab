//! Random numbers apart from the thread's.

use super::parameter::Kind;
use super::{Argument, Cell, Parameter, Parts, Return, Walk};
use crate::backend::Device;
use crate::error::{Origin, Result};
use crate::ops::{self, drawing_from, drawing_from_tensor, state_of, words_of};
use crate::shape::guards::current_trace;
use crate::tensor::Tensor;
use parking_lot::ReentrantMutex;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// A source of random numbers with a seed and an offset of its own. It is a cell whose one parameter, `state`, is
/// frozen: compiled code takes it as an input, a checkpoint holds it, and a clone is the same generator.
///
/// In a cell that is trained [data-parallel](crate::distributed), it draws other numbers on each rank.
///
/// ```
/// # use sporecast::prelude::*;
/// let (a, b) = (Generator::new(3), Generator::new(3));
/// assert_eq!(a.draw(|| Tensor::rand([4])).to_vec::<f32>()?, b.draw(|| Tensor::rand([4])).to_vec::<f32>()?);
/// # Ok::<(), sporecast::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Generator {
    state: Parameter,
}

/// What keeps apart the numbers that come from one state. None of it is in a checkpoint.
#[derive(Default)]
pub(super) struct Stream {
    rank: AtomicU64,
    /// Held by the thread that draws, with the number of its calls of `draw` that are under way.
    depth: ReentrantMutex<std::cell::Cell<u64>>,
}

impl Stream {
    /// What is added to the offset in a call of `draw` that starts now.
    fn shift(&self) -> u64 {
        let depth = if self.depth.is_owned_by_current_thread() { self.depth.lock().get() } else { 0 };
        ops::far_offset(depth << 32 | self.rank.load(Relaxed))
    }
}

impl Parameter {
    fn stream(&self) -> Option<&Stream> {
        if let Kind::Random(stream) = &self.0.kind { Some(stream) } else { None }
    }

    pub(crate) fn is_random_state(&self) -> bool {
        self.stream().is_some()
    }

    /// Keeps other threads from drawing, if this is a generator's state.
    pub(crate) fn hold_draws(&self) -> Option<impl Sized> {
        self.stream().map(|stream| stream.depth.lock())
    }

    /// Gives a generator the numbers of this rank, if this is its state.
    pub(crate) fn draw_as_rank(&self, rank: usize) {
        self.stream().into_iter().for_each(|stream| stream.rank.store(rank as u64, Relaxed));
    }
}

/// Keeps other threads from drawing from the generator whose state this is. It stays on its thread.
pub(crate) struct Drawing(Parameter, PhantomData<*const ()>);

impl Drawing {
    pub fn start(state: &Parameter, patience: Duration) -> Option<Self> {
        std::mem::forget(state.stream()?.depth.try_lock_for(patience)?);
        Some(Self(state.clone(), PhantomData))
    }
}

impl Drop for Drawing {
    fn drop(&mut self) {
        if let Some(stream) = self.0.stream() {
            // SAFETY: `start` has locked it on this thread, and forgotten the guard.
            unsafe { stream.depth.force_unlock() }
        }
    }
}

impl Generator {
    /// One that gives the numbers that follow [`set_seed`](crate::set_seed) with this seed.
    #[track_caller]
    pub fn new(seed: u64) -> Self {
        Self { state: Parameter::of_kind(words_of([seed, 0], Device::CPU).into(), None, Kind::Random(Box::default())) }
    }

    fn stream(&self) -> &Stream {
        self.state.stream().expect("`new` made the state")
    }

    /// Runs `function` with all its random numbers, those of dropout and of new layers too, taken from this generator.
    /// Another thread that calls this waits until `function` has returned.
    #[track_caller]
    pub fn draw<R: Return>(&self, function: impl FnOnce() -> R) -> R {
        struct Nested<'a>(&'a std::cell::Cell<u64>);
        impl Drop for Nested<'_> {
            fn drop(&mut self) {
                self.0.update(|depth| depth - 1);
            }
        }
        let (origin, depth) = (Origin::of("Generator::draw"), self.stream().depth.lock());
        let (before, shift) = (self.state.value(), self.stream().shift());
        depth.update(|depth| depth + 1);
        let _nested = Nested(&depth);
        // The state is read again at the end, as `function` may itself have called `draw`.
        let (result, after) = match current_trace() {
            Some(_) => {
                let (result, draws) = drawing_from_tensor(origin.resume(|| ops::advanced(&before, shift)), function);
                (result, origin.resume(|| ops::advanced(&self.state.value(), draws)))
            }
            None => match origin.run(|| state_of(&before)) {
                Ok([seed, first]) => {
                    let start = first.wrapping_add(shift);
                    let (result, [_, end]) = drawing_from([seed, start], function);
                    let advance = |[seed, offset]: [u64; 2]| [seed, offset.wrapping_add(end.wrapping_sub(start))];
                    (result, origin.run(|| words_of(advance(state_of(&self.state.value())?), Device::CPU)).into())
                }
                Err(error) => (function(), Tensor::failed(error)),
            },
        };
        match (origin.run(|| self.state.assign(&after)), result.parts()) {
            (Err(error), Some(parts)) => R::from_parts(Parts { failure: Some(error), ..parts }),
            _ => result,
        }
    }

    /// Starts again from a seed.
    ///
    /// # Errors
    /// If the state cannot be put on its device.
    #[track_caller]
    pub fn manual_seed(&self, seed: u64) -> Result<()> {
        self.state.assign(&words_of([seed, 0], Device::CPU)?)
    }

    /// The seed that it last started from.
    ///
    /// # Errors
    /// If the state cannot be read from its device.
    pub fn initial_seed(&self) -> Result<u64> {
        state_of(&self.state.value()).map(|[seed, _]| seed)
    }

    /// Its state, in the form of [`get_rng_state`](crate::get_rng_state).
    pub fn get_state(&self) -> Tensor {
        self.state.value()
    }

    /// Goes on from a state.
    ///
    /// # Errors
    /// If that is not `u32 [4]`.
    #[track_caller]
    pub fn set_state(&self, state: &Tensor) -> Result<()> {
        Origin::of("set_state").run(|| state_of(state).and_then(|_| self.state.assign(state)))
    }
}

impl Argument for Generator {
    fn walk(&self, walk: &mut Walk<'_>) {
        walk.own_cell(self);
        walk.field("state", &self.state);
        walk.local(|walk| walk.key(&self.stream().shift()));
    }
}

impl Cell for Generator {}
