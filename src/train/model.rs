//! The training loop.

use super::run::{Run, no_totals};
use super::steps::{Steps, eval_step, predict_step, train_step};
use super::{Callback, History, Metric, RunContext};
use crate::amp::{LossScaler, Policy};
use crate::data::Dataset;
use crate::distributed::{check_whole, in_step, start};
use crate::error::{Origin, Result, ensure};
use crate::nn::Loss;
use crate::optim::Optimizer;
use crate::shape::ProcessGroup;
use crate::{Argument, Cell, Construct, DType, Output, Tensor};
use std::collections::BTreeMap;
use std::path::Path;

/// A net with its loss and its optimizer, and the loops that train and evaluate it with compiled steps.
///
/// A batch is the net's input and a target, whose first axis counts the items. Each method leaves the net in evaluation.
#[must_use]
pub struct Model<N, O> {
    steps: Steps<N, O>,
    metrics: Vec<Box<dyn Metric>>,
    run: Run,
}

type Callbacks<'a, 'b> = &'a mut [&'b mut dyn Callback];

impl<N: Cell, O: Optimizer> Model<N, O> {
    /// `loss` is a function such as [`ops::cross_entropy`](crate::ops::cross_entropy), or one of `nn`'s losses.
    pub fn new(net: N, loss: impl Loss + 'static, optimizer: O) -> Self {
        Self { steps: Steps::new(net, loss, optimizer), metrics: Vec::new(), run: Run::new() }
    }

    /// Adds a figure to those of [`eval`](Self::eval).
    pub fn metric(mut self, metric: impl Metric + 'static) -> Self {
        self.metrics.push(Box::new(metric));
        self
    }

    /// Runs the net in mixed precision. With `f16` the loss is scaled dynamically.
    pub fn amp(mut self, policy: Policy) -> Self {
        let scales = policy.dtype == DType::F16 && policy.level != crate::amp::Level::O0;
        self.steps.scaler = self.steps.scaler.or_else(|| scales.then(LossScaler::new));
        self.steps.policy = Some(policy);
        self
    }

    /// Scales the loss with this scaler.
    pub fn loss_scaler(mut self, scaler: LossScaler) -> Self {
        self.steps.scaler = Some(scaler);
        self
    }

    /// Clips the gradients of each step by their [global norm](crate::Gradients::clip_by_global_norm): those of a batch, or
    /// of a window that the optimizer accumulates.
    pub fn max_norm(mut self, max_norm: f64) -> Self {
        self.steps.max_norm = (!self.steps.optimizer.defer_clipping(max_norm)).then_some(max_norm);
        self
    }

    /// Lets every rank train on a [shard](Dataset::shard) of the data, as one process would on all of it: see
    /// [`distributed`](crate::distributed). Every rank must then make each call of `train`, `eval` and `save_checkpoint`.
    /// The figures are those of all ranks' items, and rank 0 alone writes and prints.
    pub fn data_parallel(mut self) -> Self {
        self.steps.is_data_parallel = true;
        self
    }

    /// The net.
    pub fn net(&self) -> &N {
        &self.steps.net
    }

    /// The net, without the rest.
    pub fn into_net(self) -> N {
        self.steps.net
    }

    /// The optimizer.
    pub fn optimizer(&self) -> &O {
        &self.steps.optimizer
    }

    /// The figures of the epochs so far.
    pub fn history(&self) -> &History {
        &self.run.history
    }

    /// Trains for so many epochs. If the last call did not finish, or a checkpoint from the middle of one has been
    /// [restored](Self::restore), it goes on from there, and `epochs` includes those that that call had done.
    ///
    /// # Errors
    /// The first of the dataset, a step or a callback, or if an epoch has no batches.
    #[track_caller]
    pub fn train<X>(&mut self, epochs: usize, set: &Dataset<(X, Tensor)>, callbacks: Callbacks) -> Result<()>
    where
        N: Construct<X>,
        X: Argument + Send + 'static,
    {
        self.run_epochs(&Origin::of("Model::train"), epochs, set, None, callbacks)
    }

    /// As [`train`](Self::train), with an [`eval`](Self::eval) on `valid` after each epoch.
    ///
    /// # Errors
    /// As for both.
    #[track_caller]
    pub fn fit<X>(
        &mut self,
        epochs: usize,
        set: &Dataset<(X, Tensor)>,
        valid: &Dataset<(X, Tensor)>,
        callbacks: Callbacks,
    ) -> Result<()>
    where
        N: Construct<X>,
        X: Argument + Send + 'static,
    {
        self.run_epochs(&Origin::of("Model::fit"), epochs, set, Some(valid), callbacks)
    }

    /// The mean `loss` over the items of the dataset's first epoch, and each metric under its name. Batches count by the
    /// loss's [divisor](Loss::divisor), so their size does not matter.
    ///
    /// # Errors
    /// The first of the dataset, the net, the loss or a metric, or if there are no items.
    #[track_caller]
    pub fn eval<X>(&self, set: &Dataset<(X, Tensor)>) -> Result<BTreeMap<String, f64>>
    where
        N: Construct<X>,
        X: Argument + Send + 'static,
    {
        let origin = Origin::of("Model::eval");
        origin.run(|| self.check_layers())?;
        self.steps.net.set_train(false);
        let mut total = no_totals();
        let (mut items, mut sums) = (0, vec![Vec::new(); self.metrics.len()]);
        for batch in set.epoch(0) {
            let ((input, target), prediction);
            (input, target) = batch?;
            (total, prediction) = eval_step(&self.steps, &input, &target, &total)?;
            items += target.dim(0).get();
            for (metric, sums) in self.metrics.iter().zip(&mut sums) {
                let counts = metric.count(&prediction, &target).cast(DType::F32).to_vec::<f32>()?;
                add(sums, counts.into_iter().map(f64::from));
            }
        }
        sums.push(vec![total.0.item::<f32>()?.into(), total.1.item::<f32>()?.into(), items as f64]);
        if self.steps.is_data_parallel {
            sums = origin.run(|| added_over_ranks(&sums))?;
        }
        let [total, divisor, items] = [0, 1, 2].map(|index| sums[self.metrics.len()][index]);
        origin.run(|| check_items(items as usize))?;
        let figures = self.metrics.iter().zip(&sums).map(|(metric, sums)| (metric.name(), metric.value(sums)));
        Ok(figures.chain([("loss".into(), if divisor == 0.0 { total } else { total / divisor })]).collect())
    }

    /// What the net makes of one batch.
    pub fn predict<X: Argument + 'static, Y: Output>(&self, input: &X) -> Y
    where
        N: Construct<X, Y>,
    {
        self.steps.net.set_train(false);
        predict_step(&self.steps, input)
    }

    /// Saves the parameters, the optimizer, the loss scale, this thread's random state, the position in the data and the
    /// history, in one file. [`io::restore`](crate::io::restore) loads a net alone from it.
    ///
    /// # Errors
    /// As for [`io::save_tensors`](crate::io::save_tensors).
    #[track_caller]
    pub fn save_checkpoint(&self, path: impl AsRef<Path>) -> Result<()> {
        self.run.save(&self.steps, path.as_ref(), self.steps.is_data_parallel)
    }

    /// Loads all of that. The same call of [`train`](Self::train) then ends where it would have.
    ///
    /// # Errors
    /// As for [`io::restore`](crate::io::restore), or if no model saved the file. Then nothing changes.
    #[track_caller]
    pub fn restore(&mut self, path: impl AsRef<Path>) -> Result<()> {
        Run::restore(&self.steps, path.as_ref()).map(|run| self.run = run)
    }

    fn check_layers(&self) -> Result<()> {
        check_whole(!self.steps.is_data_parallel || !self.steps.net.get_parameters().has_shards())
    }

    fn run_epochs<X>(
        &mut self,
        origin: &Origin,
        epochs: usize,
        set: &Dataset<(X, Tensor)>,
        valid: Option<&Dataset<(X, Tensor)>>,
        callbacks: Callbacks,
    ) -> Result<()>
    where
        N: Construct<X>,
        X: Argument + Send + 'static,
    {
        let (last_epoch, is_joint) = (self.run.first_epoch.saturating_add(epochs), self.steps.is_joint());
        let mut steps = set.size();
        if is_joint {
            let sizes = origin.run(|| {
                start(&self.steps, None, self.steps.is_data_parallel).and_then(|()| self.check_layers())?;
                self.run
                    .check_ranks(last_epoch)
                    .and_then(|()| ProcessGroup::all()?.gather_value("the start of training", &steps))
            })?;
            steps = sizes.into_iter().try_fold(0, |most, size| Some(size?.max(most)));
        }
        // Gives whether one has asked to stop.
        let mut tell = |model: &Self, event: fn(&mut dyn Callback, &mut RunContext) -> Result<()>| {
            let Self { steps: state, run, .. } = model;
            let mut context =
                RunContext { run, state, optimizer: &state.optimizer, last_epoch, steps, stops: false, is_joint };
            callbacks.iter_mut().try_for_each(|callback| event(*callback, &mut context))?;
            if !is_joint {
                return Ok(context.stops);
            }
            Ok(origin
                .run(|| ProcessGroup::all()?.gather_number("the end of the callbacks", context.stops.into()))?
                .contains(&1))
        };
        let mut train = || {
            let mut stops = tell(self, |callback, context| callback.on_train_begin(context))?;
            while !stops && self.run.epoch < last_epoch {
                self.steps.net.set_train(true);
                let (mut latest, is_data_parallel) = (None, self.steps.is_data_parallel);
                let count = |(_, target): &(X, Tensor)| origin.run(|| target.dim(0).try_get());
                for (step, next) in in_step(
                    origin.clone(),
                    set.epoch(self.run.epoch),
                    count,
                    (!is_data_parallel).then_some(ProcessGroup::ALONE),
                )
                .enumerate()
                {
                    let ((batch, items), run) = (next?, &mut self.run);
                    latest = batch.or(latest);
                    let Some((input, target)) = latest.as_ref().filter(|_| step >= run.step) else { continue };
                    let weights = is_data_parallel.then(|| items.map(|items| Tensor::full([], items)));
                    run.totals = train_step(&self.steps, input, target, &run.totals, &weights)?;
                    (run.step, run.global_step, run.items) = (run.step + 1, run.global_step + 1, run.items + items[1]);
                    if tell(self, |callback, context| callback.on_step_end(context))? {
                        return tell(self, |callback, context| callback.on_train_end(context));
                    }
                }
                origin.run(|| check_items(self.run.items).and_then(|()| self.steps.optimizer.flush()))?;
                let (loss, figures) = (self.run.mean_loss()?, valid.map(|valid| self.eval(valid)).transpose()?);
                let figures = figures.into_iter().flatten().map(|(name, value)| (format!("eval_{name}"), value));
                self.run.end_epoch(figures.chain([("loss".into(), loss)]));
                stops = tell(self, |callback, context| callback.on_epoch_end(context))?;
            }
            tell(self, |callback, context| callback.on_train_end(context))
                .inspect(|_| self.run.first_epoch = self.run.epoch)
        };
        let mut outcome = train().map(drop);
        self.steps.net.set_train(false);
        // An error that a device found stays in the sum, and would fail every later step.
        if let Err(error) = self.run.totals.0.check() {
            (self.run.totals, self.run.items, self.run.step, outcome) = (no_totals(), 0, 0, Err(error));
        }
        outcome
    }
}

fn add(sums: &mut Vec<f64>, terms: impl ExactSizeIterator<Item = f64>) {
    sums.resize(sums.len().max(terms.len()), 0.0);
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}

fn added_over_ranks(local: &[Vec<f64>]) -> Result<Vec<Vec<f64>>> {
    let bits = Vec::from_iter(local.iter().map(|sums| Vec::from_iter(sums.iter().map(|sum| sum.to_bits()))));
    let mut totals = vec![Vec::new(); local.len()];
    for rank in ProcessGroup::all()?.gather_value("the end of an evaluation", &bits)? {
        ensure!(rank.len() == local.len(), Distributed, "the ranks have different metrics");
        totals.iter_mut().zip(rank).for_each(|(sums, bits)| add(sums, bits.into_iter().map(f64::from_bits)));
    }
    Ok(totals)
}

fn check_items(items: usize) -> Result<()> {
    ensure!(items > 0, Value, "the dataset has no items");
    Ok(())
}

impl<N: Cell, O> std::fmt::Debug for Model<N, O> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Model after {} epochs:\n{}", self.run.epoch, self.steps.net.summary())
    }
}
