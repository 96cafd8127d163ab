//! One step for several batches.

use super::Optimizer;
use super::core::{check_overlap, state_like};
use crate::cell::state::Transaction;
use crate::error::{Result, ensure};
use crate::ops::where_;
use crate::tensor::operation_with;
use crate::{Argument, Cell, Gradients, Parameter, ParameterTuple, Tensor, Walk};

/// An optimizer that collects the gradients of several steps, and at the last gives their mean to another. Those are
/// dense, even for a sparse parameter. One graph serves all the steps.
///
/// ```
/// # use sporecast::prelude::*;
/// let net = nn::Dense::new(4, 2);
/// let opt = optim::Accumulate::new(optim::Adam::new(net.trainable_params(), 1e-3), 8).max_norm(1.0);
/// ```
#[derive(Debug)]
#[must_use]
pub struct Accumulate<O> {
    inner: O,
    steps: usize,
    max_norm: Option<f64>,
    count: Parameter,
    sums: ParameterTuple,
}

impl<O: Optimizer> Accumulate<O> {
    /// `inner` takes a step for every so many.
    #[track_caller]
    pub fn new(inner: O, steps: usize) -> Self {
        let count = Parameter::frozen(Tensor::scalar(0i64).to(inner.learning_rate().value().device()));
        Self { sums: state_like(inner.parameters(), "accumulated", 0.0), inner, steps, max_norm: None, count }
    }

    /// Clips each mean by its [global norm](Gradients::clip_by_global_norm).
    pub fn max_norm(self, max_norm: f64) -> Self {
        Self { max_norm: Some(max_norm), ..self }
    }
}

impl<O: Optimizer> Optimizer for Accumulate<O> {
    fn step(&self, gradients: &Gradients) -> Result<()> {
        operation_with("step", &[], || {
            ensure!(self.steps > 0, Value, "gradients must be accumulated over at least one step");
            check_overlap(self.parameters(), gradients)?;
            let (transaction, count, mut totals) = (Transaction::open(), self.count.value() + 1, Vec::new());
            let is_last = count.ge(self.steps);
            for (parameter, sum) in self.parameters().iter().zip(&self.sums) {
                let Some(gradient) = gradients.get(parameter) else { continue };
                gradient.ty()?;
                let (own, given) = (sum.value().shape(), gradient.shape());
                ensure!(own == given, Shape, "a parameter has the shape {own}, but its gradient has {given}");
                let total = gradient + sum;
                sum.assign(&where_(&is_last, 0, &total))?;
                totals.push((parameter.clone(), total / self.steps));
            }
            self.count.assign(&where_(&is_last, 0, count))?;
            let means =
                self.max_norm.iter().fold(Gradients::from_iter(totals), |means, norm| means.clip_by_global_norm(norm));
            self.inner.step_if(&is_last, &means).and_then(|()| transaction.commit())
        })
    }

    fn parameters(&self) -> &ParameterTuple {
        self.inner.parameters()
    }

    fn learning_rate(&self) -> &Parameter {
        self.inner.learning_rate()
    }

    fn current_learning_rate(&self) -> Tensor {
        self.inner.current_learning_rate()
    }
}

impl<O: Optimizer> Argument for Accumulate<O> {
    fn walk(&self, walk: &mut Walk<'_>) {
        walk.own_cell(self);
        self.inner.walk(walk);
        walk.field("settings", &(self.steps, self.max_norm));
        walk.field("accumulated_steps", &self.count);
        self.sums.names().iter().zip(&self.sums).for_each(|(name, sum)| walk.field(name, sum));
    }
}

impl<O: Optimizer> Cell for Accumulate<O> {}
