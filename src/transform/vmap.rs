//! Applies a function to every row of a batch at once. It means what a `scan` without a carry does, and is one where
//! the function cannot be batched.

use super::batch;
use super::loops::{Recorded, Step, length, scan_parts};
use super::staging::{Escape, Obstacle};
use crate::cell::{Output, Parts, Return};
use crate::error::Origin;
use crate::ir::{Op, Trips};
use crate::ops::Fork;
use crate::shape::guards::current_trace;
use crate::tensor::heavy::Row;
use crate::tensor::replay::traced;
use crate::tensor::{Tensor, make, trace};

/// Gives what `function` makes of each row of `xs`, stacked. A row is one position along the first axis of all its
/// tensors; what the closure captures is the same for every row. Each row draws random numbers of its own.
///
/// The function is traced once, and its operations run on the whole batch. One that reads elements, assigns
/// parameters, runs a `while_loop` or has sizes that depend on data goes row by row, with the same results.
///
/// ```
/// # use sporecast::prelude::*;
/// let (w, xs) = (Tensor::ones([2]), Tensor::from_vec(vec![1.0f32, 2.0, 3.0, 4.0], [2, 2]));
/// let per_example = vmap(&xs, |x| grad(&w, |w| w.matmul(&x).square()))?;
/// assert_eq!(per_example.to_vec::<f32>()?, [6.0, 12.0, 42.0, 56.0]);
/// # Ok::<(), sporecast::Error>(())
/// ```
#[track_caller]
pub fn vmap<X: Output, R: Return>(xs: &X, function: impl Fn(X) -> R) -> R {
    let origin = Origin::of("vmap");
    Escape::run(|escape| map(&origin, &Parts::of(xs), &|none, row| Some([none, escape.parts(function(row.build()))?])))
}

fn map(origin: &Origin, xs: &Parts, step: Step) -> Option<Parts> {
    let by_rows = || scan_parts(origin, Parts::default(), xs, step);
    let (is_eager, mut fork, mut y) = (current_trace().is_none(), None, Parts::default());
    let is_worth_trying = |_: &_| is_eager || origin.resume(|| trace::may_record(origin.location));
    let Some((len, device)) = length(origin, xs).ok().filter(is_worth_trying) else { return by_rows() };
    let batched = traced(device, || {
        let fork = fork.insert(origin.run(|| Fork::new(device))?);
        let recorded = Recorded::new(origin, fork, &Parts::default(), xs, device, step)?;
        y = recorded.y.clone();
        if !recorded.recording.assigned.is_empty() || !batch::is_possible(&recorded.steps.body) {
            // A trace that is only replayed would gain nothing, and could not assign.
            let parts = if is_eager { Err(Obstacle("")) } else { recorded.apply(origin, Trips::Count(len.clone())) };
            return parts.map(|parts| parts.to_tensors());
        }
        let stacks = origin.run(|| {
            let rows = [make(Op::Iota(len.clone()), device)?].into_iter().chain(xs.to_tensors());
            let shared = recorded.steps.captured().iter().map(|tensor| Row::Shared(tensor.to(device)));
            let inputs: Vec<_> = rows.map(|row| Row::Each(row.to(device))).chain(shared).collect();
            let stacks = batch::run(&recorded.steps.body, &inputs, y.tensors().count(), &len, device)?;
            Ok(Vec::<Tensor>::from_iter(stacks.iter().zip(y.tensors()).map(|(stack, y)| stack.to(y.device()))))
        });
        Ok::<_, Obstacle>(stacks?)
    });
    match batched {
        Ok(stacks) => Some(y.with(stacks)),
        Err(Obstacle(reason)) => {
            origin.resume(|| trace::unroll(origin.location, reason));
            fork.into_iter().for_each(Fork::give_back);
            by_rows()
        }
    }
}
