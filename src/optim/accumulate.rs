//! One step for several batches.

use super::Optimizer;
use super::core::{check_overlap, counters, state_like};
use crate::cell::BatchWeight;
use crate::cell::state::atomically;
use crate::error::{Result, ensure};
use crate::ops::where_;
use crate::tensor::operation_with;
use crate::{Argument, Cell, DType, Gradients, Parameter, ParameterTuple, Tensor, Walk};

/// An optimizer that collects the gradients of a window of batches, and then gives another the gradient that one large
/// batch would have. That is dense, even for a sparse parameter. One graph serves all the steps.
///
/// Each batch counts by what its loss divides its sum by, such as its size or the number of labels that are not
/// ignored: see [`Gradients::weighted`]. A parameter is stepped if any batch of the window has a gradient for it.
///
/// ```
/// # use sporecast::prelude::*;
/// let net = nn::Dense::new(4, 2);
/// let opt = optim::Accumulate::new(optim::Adam::new(net.trainable_params(), 1e-3), 8).max_norm(1.0);
/// for rows in [16, 16, 5] {
///     opt.step(&value_and_grad(&net, || net.call(&Tensor::randn([rows, 4])).square().mean_all())?.1)?;
/// }
/// opt.flush()?; // the window is not full, and there are no more batches
/// # Ok::<(), sporecast::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Accumulate<O> {
    inner: O,
    steps: usize,
    max_norm: Option<f64>,
    /// The batches in the window so far.
    count: Parameter,
    /// Their total weight. It is 0 if that is unknown, and then each counts as much as the next batch.
    weight: Parameter,
    /// `count` times their gradient.
    sums: ParameterTuple,
    /// For each parameter, how many of them had no gradient for it. If all, its sum means nothing.
    missed: Vec<Parameter>,
}

/// A parameter's sum over the window, and whether any batch has added to it unless that is certain.
type Total<'a> = (&'a Parameter, Tensor, Option<Tensor>);

impl<O: Optimizer> Accumulate<O> {
    /// `inner` takes a step for every so many.
    #[track_caller]
    pub fn new(inner: O, steps: usize) -> Self {
        let device = inner.learning_rate().value().device();
        Self {
            count: Parameter::frozen(Tensor::scalar(0i64).to(device)),
            weight: Parameter::optional_state(DType::F32, &[], device),
            sums: state_like(inner.parameters(), "accumulated", 0.0),
            missed: counters(inner.parameters(), device),
            max_norm: None,
            inner,
            steps,
        }
    }

    /// Clips the gradient of each window by its [global norm](Gradients::clip_by_global_norm).
    pub fn max_norm(self, max_norm: f64) -> Self {
        Self { max_norm: Some(max_norm), ..self }
    }

    /// The factors of the sums so far and of a new batch's gradient, and the total weight with that batch.
    fn shares(&self, batch: &BatchWeight) -> [Tensor; 3] {
        let count = self.count.value().cast(DType::F32);
        let (next, one) = (&count + 1, count.ones_like());
        let new = match batch {
            BatchWeight::Sum => return [&next / count, next, one],
            BatchWeight::Mean(weight) => weight.reshape(()).cast(DType::F32).abs().to(count.device()),
            BatchWeight::Unknown => one,
        };
        let old = where_(&self.weight.value().eq(0), &count * &new, &self.weight);
        let total = (&old + &new).maximum(f32::MIN_POSITIVE);
        [&next * old / (count * &total), next * new / &total, total]
    }

    /// Leaves the window with these batches and their weight. If it `is_due`, it is stepped and starts again.
    fn finish(&self, is_due: &Tensor, count: &Tensor, weight: &Tensor, totals: Vec<Total>) -> Result<()> {
        self.count.assign(&where_(is_due, 0, count))?;
        self.weight.assign(&where_(is_due, 0, weight))?;
        let mut means = Gradients::default().weighted(weight);
        for (parameter, total, is_used) in totals {
            means.add_if(parameter.clone(), total / count.maximum(1), is_used);
        }
        self.inner.step_if(is_due, &self.max_norm.iter().fold(means, |means, norm| means.clip_by_global_norm(norm)))
    }

    fn states(&self) -> impl Iterator<Item = ((&Parameter, &Parameter), &Parameter)> {
        self.parameters().iter().zip(&self.sums).zip(&self.missed)
    }
}

impl<O: Optimizer> Optimizer for Accumulate<O> {
    fn step(&self, gradients: &Gradients) -> Result<()> {
        let is_whole = || {
            ensure!(gradients.stages.is_none(), Value, "a pipeline accumulates by itself; give it more micro-batches");
            Ok(())
        };
        operation_with("step", &[], is_whole)?;
        let work = || {
            ensure!(self.steps > 0, Value, "gradients must be accumulated over at least one step");
            check_overlap(self.parameters(), gradients)?;
            let (before, mut totals) = (self.count.value(), Vec::new());
            let (count, [old_share, new_share, weight]) = (&before + 1, self.shares(gradients.batch_weight()));
            let is_last = count.ge(self.steps);
            for ((parameter, sum), missed) in self.states() {
                let gradient = gradients.get(parameter);
                let now_missed = match (gradient, gradients.condition(parameter)) {
                    (Some(_), None) => missed.value(),
                    (Some(_), Some(condition)) => missed.value() + !condition,
                    (None, _) if parameter.requires_grad() => missed.value() + 1,
                    (None, _) => {
                        missed.assign(&where_(&is_last, 0, &count))?;
                        continue;
                    }
                };
                let mut total = where_(&before.gt(missed), &old_share, 0).chain(sum);
                if let Some(gradient) = gradient {
                    gradient.ty()?;
                    let (shape, given) = (total.shape(), gradient.shape());
                    ensure!(shape == given, Shape, "a parameter has the shape {shape}, but its gradient has {given}");
                    total += new_share.chain(gradient.widened());
                }
                sum.assign(&total)?;
                missed.assign(&where_(&is_last, 0, &now_missed))?;
                let is_certain = gradient.is_some() && gradients.condition(parameter).is_none();
                totals.push((parameter, total, (!is_certain).then(|| count.gt(now_missed))));
            }
            self.finish(&is_last, &count, &weight, totals)
        };
        operation_with("step", &[], || atomically(work))
    }

    fn step_if(&self, condition: &Tensor, gradients: &Gradients) -> Result<()> {
        // A parameter that this batch has not used may still be due for those before.
        super::keep_if(condition, || self.step(gradients), |_| None)
    }

    fn flush(&self) -> Result<()> {
        let work = || {
            let (count, mut totals) = (self.count.value(), Vec::new());
            for ((parameter, sum), missed) in self.states() {
                let is_used = count.gt(missed);
                missed.assign(&count.zeros_like())?;
                if parameter.requires_grad() {
                    totals.push((parameter, where_(&is_used, sum, 0), Some(is_used)));
                }
            }
            if !totals.is_empty() {
                self.finish(&count.gt(0), &count, &self.weight.value(), totals)?;
            }
            self.inner.flush()
        };
        operation_with("flush", &[], || atomically(work))
    }

    fn defer_clipping(&mut self, max_norm: f64) -> bool {
        self.max_norm = Some(self.max_norm.filter(|&tighter| tighter < max_norm).unwrap_or(max_norm));
        true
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
        walk.field("accumulated_weight", &self.weight);
        self.sums.names().iter().zip(&self.sums).for_each(|(name, sum)| walk.field(name, sum));
        for (name, missed) in self.parameters().names().iter().zip(&self.missed) {
            walk.field(format_args!("missed_batches.{name}"), missed);
        }
    }
}

impl<O: Optimizer> Cell for Accumulate<O> {}
