//! Random numbers apart from the thread's.

use super::{Argument, Cell, Parameter, Parts, Return, Walk};
use crate::backend::Device;
use crate::dtype::DType;
use crate::error::{Origin, Result};
use crate::ops::{self, drawing_from, drawing_from_tensor, state_of, words_of};
use crate::shape::guards::current_trace;
use crate::tensor::Tensor;

/// A source of random numbers with a seed and an offset of its own. It is a cell whose one parameter, `state`, is
/// frozen: compiled code takes it as an input, a checkpoint holds it, and a clone is the same generator.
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

impl Generator {
    /// One that gives the numbers that follow [`set_seed`](crate::set_seed) with this seed.
    #[track_caller]
    pub fn new(seed: u64) -> Self {
        Self { state: Parameter::frozen(words_of([seed, 0], Device::CPU).into()) }
    }

    /// Runs `function` with all its random numbers, those of dropout and of new layers too, taken from this generator.
    /// Threads that draw from one generator at once in eager code can get the same numbers.
    #[track_caller]
    pub fn draw<R: Return>(&self, function: impl FnOnce() -> R) -> R {
        let (origin, before) = (Origin::of("Generator::draw"), self.state.value());
        let (result, after) = match current_trace() {
            Some(_) => {
                let (result, draws) = drawing_from_tensor(before.clone(), function);
                (result, origin.resume(|| advanced(&before, draws)))
            }
            None => match origin.run(|| state_of(&before)) {
                Ok(state) => {
                    let (result, after) = drawing_from(state, function);
                    (result, words_of(after, Device::CPU).into())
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

fn advanced(state: &Tensor, draws: u64) -> Tensor {
    let (low, high) = (state.narrow(0, 2, 1), state.narrow(0, 3, 1));
    let sum = &low + draws as u32;
    let carry = sum.lt(&low).cast(DType::U32);
    ops::concat(&[state.narrow(0, 0, 2), sum, high + carry], 0)
}

impl Argument for Generator {
    fn walk(&self, walk: &mut Walk<'_>) {
        walk.own_cell(self);
        walk.field("state", &self.state);
    }
}

impl Cell for Generator {}
