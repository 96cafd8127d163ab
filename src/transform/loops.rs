//! Loops whose number of steps is not known when they are traced.

use super::convert::{can_pad, padded};
use super::staging::{Escape, LEARNT, Obstacle, Recording, are_alike, attempt, refuse, truth, unrolled};
use crate::backend::Device;
use crate::cell::state::Transaction;
use crate::cell::{Output, Parts, Return};
use crate::error::{Error, Origin, Result, ensure, error};
use crate::ir::Trips;
use crate::ops::{self, Fork};
use crate::shape::Size;
use crate::shape::guards::{equal, late_symbol, pin};
use crate::tensor::Tensor;
use crate::tensor::body::Steps;
use crate::tensor::replay::{rows, traced, zeros};

/// From the carry and a row of what is scanned, to the next carry and what is stacked. Nothing, for the user's `Err`.
pub(super) type Step<'a> = &'a dyn Fn(Parts, Parts) -> Option<[Parts; 2]>;

/// Replaces `state` by what `body` makes of it, for as long as the one `bool` that `condition` gives is true. The body
/// may assign parameters, and may return a `Result`.
///
/// Under `#[jit]` the loop is part of the graph, gradient included. The state must then keep its shapes, types and
/// plain values, or else it goes step by step, and each ends a segment. It waits for the device at every step.
///
/// ```
/// # use sporecast::prelude::*;
/// #[jit]
/// fn root(x: &Tensor) -> Tensor {
///     while_loop(x.clone(), |y| (y * y - x).abs().max_all().gt(1e-4), |y| (x / &y + y) / 2)
/// }
///
/// assert!((root(&Tensor::full([], 9)).item::<f32>()? - 3.0).abs() < 1e-4);
/// # Ok::<(), sporecast::Error>(())
/// ```
#[track_caller]
pub fn while_loop<S: Output, R: Return<Value = S>>(
    state: S,
    condition: impl Fn(&S) -> Tensor,
    body: impl Fn(S) -> R,
) -> R {
    let (origin, first) = (Origin::of("while_loop"), condition(&state));
    Escape::run(|escape| {
        let step = |state: Parts| {
            let next = escape.parts(body(state.build()))?;
            Some((condition(&next.clone().build()), next))
        };
        repeat_while(&origin, &first, Parts::of(&state), &step)
    })
}

/// Runs `body` on each row of `xs` in turn: each position along the first axis of all its tensors. The body takes a
/// carry too, and gives the next one and a value. The result is the last carry and those values, stacked. The body may
/// assign parameters, and may return a `Result`.
///
/// Under `#[jit]` one graph serves every length, gradient included. The carry must then keep its shapes, types and
/// plain values, or else each step is traced.
///
/// ```
/// # use sporecast::prelude::*;
/// #[jit]
/// fn running_sum(xs: &Tensor) -> Tensor {
///     scan(Tensor::zeros([]), xs, |sum, x| (&sum + &x, sum + x)).1
/// }
///
/// assert_eq!(running_sum(&Tensor::ones([3])).to_vec::<f32>()?, [1.0, 2.0, 3.0]);
/// # Ok::<(), sporecast::Error>(())
/// ```
#[track_caller]
pub fn scan<C: Output, X: Output, Y: Output, R: Return<Value = (C, Y)>>(
    carry: C,
    xs: &X,
    body: impl Fn(C, X) -> R,
) -> R {
    let origin = Origin::of("scan");
    Escape::run(|escape| {
        let step = |carry: Parts, row: Parts| {
            let (carry, y): (C, Y) = escape.parts(body(carry.build(), row.build()))?.build();
            Some([Parts::of(&carry), Parts::of(&y)])
        };
        scan_parts(&origin, Parts::of(&carry), &Parts::of(xs), &step)
    })
}

/// `step` gives the next condition and the next state.
pub(super) fn repeat_while(
    origin: &Origin,
    first: &Tensor,
    state: Parts,
    step: &dyn Fn(Parts) -> Option<(Tensor, Parts)>,
) -> Option<Parts> {
    // The condition goes before the state, as the first carry.
    let with_condition = |condition: &Tensor, state| Parts::of(&Tensor::from(truth(origin, condition))).and(state);
    let without = |mut carry: Parts| (carry.pieces.remove(0), carry).1;
    let step =
        |carry: Parts, _| step(without(carry)).map(|(next, state)| [with_condition(&next, state), Parts::default()]);
    let mut carry = with_condition(first, state);
    let fork = match carry.error().map_or_else(|| origin.run(|| Fork::new(first.device())), Err) {
        Ok(fork) => fork,
        Err(error) => return Some(Parts { failure: Some(error), ..without(carry) }),
    };
    let record = || Recorded::new(origin, &fork, &carry, &Parts::default(), first.device(), &step);
    if let Some(parts) = attempt(origin, || record()?.apply(origin, Trips::While(late_symbol(2)))) {
        return Some(without(parts));
    }
    for number in 0.. {
        match origin.run(|| carry.to_tensors()[0].item()) {
            Ok(true) => {}
            Ok(false) => break,
            Err(error) => return Some(Parts { failure: Some(error), ..without(carry) }),
        }
        let _forked = origin.resume(|| fork.enter(number));
        [carry, _] = step(carry, Parts::default())?;
    }
    Some(unrolled(without(carry)))
}

/// The size of the first axis, which the tensors share, and the device of the first.
pub(crate) fn length(origin: &Origin, xs: &Parts) -> Result<(Size, Device)> {
    origin.run(|| {
        let first = xs.tensors().next().ok_or_else(|| error!(Value, "there must be a tensor to go through"))?;
        let len = |x: &Tensor| {
            x.ty()?.shape.first().cloned().ok_or_else(|| error!(Shape, "a tensor has no axis to go along"))
        };
        let wanted = len(first)?;
        for size in xs.tensors().map(len) {
            let len = size?;
            ensure!(equal(&len, &wanted), Shape, "the first axes must be equal, but one is {wanted} and another {len}");
        }
        Ok((wanted, first.device()))
    })
}

pub(super) fn scan_parts(origin: &Origin, carry: Parts, xs: &Parts, step: Step) -> Option<Parts> {
    let start = || {
        carry.error().map_or(Ok(()), Err)?;
        let (len, device) = length(origin, xs)?;
        Ok((len, device, Fork::new(device)?))
    };
    let fail = |error: Error| {
        let rows = xs.with(std::iter::repeat(Tensor::failed(error.clone())));
        refuse(error, || step(carry.clone(), rows).map(|[carry, y]| carry.and(y)))
    };
    let (len, device, fork) = match origin.run(start) {
        Ok(started) => started,
        Err(error) => return fail(error),
    };
    let record = || Recorded::new(origin, &fork, &carry, xs, device, step)?.apply(origin, Trips::Count(len.clone()));
    if let Some(parts) = attempt(origin, record) {
        return Some(parts);
    }
    let count = origin.resume(|| pin(&len));
    if count == 0 {
        return without_steps(origin, &carry, xs, device, step).map_or_else(fail, |ys| Some(carry.clone().and(ys?)));
    }
    let columns = match origin.run(|| xs.tensors().map(rows).collect::<Result<Vec<_>>>()) {
        Ok(columns) => columns,
        Err(error) => return fail(error),
    };
    let (mut carry, mut ys) = (carry, Vec::new());
    for number in 0..count {
        let _forked = origin.resume(|| fork.enter(number));
        let [next, y] = step(carry, xs.with(columns.iter().map(|rows| &rows[number as usize])))?;
        carry = next;
        ys.push(y);
    }
    Some(unrolled(carry).and(stacked(origin, &ys)))
}

/// There is at least one value.
fn stacked(origin: &Origin, ys: &[Parts]) -> Parts {
    let stacks = origin.run(|| {
        let are_alike = ys.iter().all(|y| y.is_like(&ys[0]));
        ensure!(are_alike, Value, "the values to stack differ from step to step in more than their tensors");
        let ys: Vec<_> = ys.iter().map(Parts::to_tensors).collect();
        Ok(Vec::from_iter((0..ys[0].len()).map(|at| ops::stack(&Vec::from_iter(ys.iter().map(|y| &y[at])), 0))))
    });
    stacks.map_or_else(|error| Parts { failure: Some(error), ..ys[0].clone() }, |stacks| ys[0].with(stacks))
}

/// Empty stacks. The body is traced to learn their types, and nothing of it is computed.
fn without_steps(origin: &Origin, carry: &Parts, xs: &Parts, device: Device, step: Step) -> Result<Option<Parts>> {
    let mut ys = None;
    let stacks = traced(device, || {
        let (fork, _undone, mut types) = (origin.run(|| Fork::idle(device))?, Transaction::open(), Vec::new());
        Steps::record(&carry.to_tensors(), &xs.to_tensors(), device, |number, carries, rows| {
            let _forked = fork.enter_recorded(number);
            ys = step(carry.with(carries), xs.with(rows)).map(|[_, y]| y);
            for y in ys.iter().flat_map(Parts::tensors) {
                types.push((y.ty()?.stacked(Size::ZERO), y.device()));
            }
            Ok::<_, Error>(Vec::new())
        })?;
        types.into_iter().map(|(ty, device)| zeros(ty, device)).collect::<Result<_>>()
    })?;
    Ok(ys.map(|ys| ys.with(stacks)))
}

/// The body of a loop, as a graph.
pub(super) struct Recorded {
    pub steps: Steps,
    pub recording: Recording,
    carry: Parts,
    /// What a step gives to be stacked.
    pub y: Parts,
}

impl Recorded {
    pub fn new(
        origin: &Origin,
        fork: &Fork,
        carry: &Parts,
        xs: &Parts,
        device: Device,
        step: Step,
    ) -> Result<Self, Obstacle> {
        let carry = &padded(carry.clone());
        let ((steps, y), recording) = Recording::settled(|recording| {
            let (firsts, mut stacked) = ([carry.to_tensors(), recording.values()].concat(), Parts::default());
            let steps = Steps::record(&firsts, &xs.to_tensors(), device, |number, carries, rows| {
                let _forked = origin.resume(|| fork.enter_recorded(number));
                let (taken, values) = (carry.with(carries), &carries[carry.tensors().count()..]);
                let ([next, y], values) =
                    recording.body(values, || step(taken.clone(), xs.with(rows)).map(|partss| partss.map(padded)))?;
                if can_pad(&taken) {
                    return Err(Obstacle(LEARNT));
                }
                if !are_alike(origin, &taken, &next) {
                    return Err(Obstacle(
                        "what a loop carries changes its shape, type or plain values; keep them fixed",
                    ));
                }
                stacked = y;
                Ok([next.to_tensors(), values, stacked.to_tensors()].concat())
            })?;
            Ok((steps, stacked))
        })?;
        Ok(Self { steps, recording, carry: carry.clone(), y })
    }

    /// Gives the last carry and the stacks.
    pub fn apply(self, origin: &Origin, trips: Trips) -> Result<Parts, Obstacle> {
        let results = origin.run(|| self.steps.apply(trips))?;
        let (carries, rest) = results.split_at(self.carry.tensors().count());
        let (values, stacks) = rest.split_at(self.recording.assigned.len());
        self.recording.publish(values)?;
        Ok(self.carry.with(carries).and(self.y.with(stacks)))
    }
}
