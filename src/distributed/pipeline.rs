//! Each rank has some consecutive layers, and micro-batches pass from one to the next.

use super::messages;
use crate::backend::Device;
use crate::cell::state::Transaction;
use crate::cell::{BatchWeight, GradientCall, Gradients, Parameter, Suspended};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::nn::{Construct, Identity, Loss, SequentialCell, loss_and_divisor};
use crate::ops::{Buckets, Fork, where_};
use crate::shape::{ProcessGroup, Shard};
use crate::tensor::{Tensor, operation, operation_with};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;

const PURPOSE: &str = "a step of a pipeline";

/// Trains a model whose stages are on the ranks of a group, in order.
///
/// A batch is cut into micro-batches. Once the pipeline is full, each stage takes one forward and one backward pass in turn, so the
/// first keeps the activations of as many micro-batches as there are stages, and the last of one.
///
/// ```
/// # use sporecast::prelude::*;
/// let mesh = distributed::Mesh::new([("stage", distributed::size())])?;
/// let pipeline = distributed::Pipeline::new(mesh.group("stage")?, 4);
/// let net = nn::SequentialCell::new().append(nn::Dense::new(8, 8)).append(nn::ReLU).append(nn::Dense::new(8, 3));
/// let stage = pipeline.stage_of(net, |layer| layer * distributed::size() / 3)?;
/// let (x, labels) = (Tensor::randn([16, 8]), Tensor::randint(0, 3, [16]));
/// let (_loss, gradients) = pipeline.value_and_grad(&stage, &x, &labels, &ops::cross_entropy)?;
/// optim::Adam::new(stage.trainable_params(), 1e-3).step(&gradients.clip_by_global_norm(1))?;
/// # Ok::<(), sporecast::Error>(())
/// ```
#[doc(alias = "PipelineCell", alias = "1F1B")]
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Pipeline {
    stages: ProcessGroup,
    micro_batches: usize,
    replicas: ProcessGroup,
}

impl Pipeline {
    /// This rank's number in the group is its stage. A batch of fewer items than `micro_batches` has one for each.
    pub fn new(stages: ProcessGroup, micro_batches: usize) -> Self {
        Self { stages, micro_batches, replicas: ProcessGroup::ALONE }
    }

    /// Makes it one of several pipelines, each with its own batches, whose gradients are averaged. `replicas` are the ranks that have
    /// this stage, and they must start with the same values.
    pub fn data_parallel(self, replicas: ProcessGroup) -> Self {
        Self { replicas, ..self }
    }

    /// This rank's stage of a model: the layers to whose positions `stage` gives its number. They keep their names, and the others'
    /// weights are never computed. A stage can also be any cell of your own.
    ///
    /// # Errors
    /// Unless the stages go from the first to the last without a gap, or if two of them share a trained parameter.
    #[doc(alias = "pipeline_stage")]
    #[track_caller]
    pub fn stage_of(&self, net: SequentialCell, stage: impl Fn(usize) -> usize) -> Result<SequentialCell> {
        operation_with("Pipeline::stage_of", &[], || {
            let (stages, mut owners) = (Vec::from_iter((0..net.cells().len()).map(stage)), FxHashMap::default());
            let mut distinct = stages.clone();
            distinct.dedup();
            let count = self.stages.size();
            ensure!(
                distinct.into_iter().eq(0..count),
                Value,
                "the layers must go through the {count} stages in order, not {stages:?}"
            );
            for (layer, stage) in net.cells().iter().zip(&stages) {
                let is_own = |parameter: &Parameter| owners.entry(parameter.identity()).or_insert(stage) == &stage;
                ensure!(
                    layer.trainable_params().iter().all(is_own),
                    Value,
                    "stage {stage} shares a weight with an earlier one"
                );
            }
            let place_layer = |(layer, stage): (_, usize)| {
                if stage == self.stages.rank() { layer } else { Box::new(Identity::new()) as Box<dyn Construct> }
            };
            Ok(Vec::from_iter(net.into_cells().into_iter().zip(stages).map(place_layer)).into())
        })
    }

    /// What the whole model makes of `x`, on every stage. Every stage gives a batch with the same number of items, and only the first
    /// one's is read. No gradient passes from one stage to another.
    #[track_caller]
    pub fn call(&self, stage: &impl Construct, x: &Tensor) -> Tensor {
        operation("Pipeline::call", &[x], || {
            let (device, mut results) = (x.device(), Vec::new());
            for part in self.cut(x)? {
                let input = self.swap(-1, None, device)?.unwrap_or(part);
                let result = stage.call(&input).stop_gradient().into_checked()?;
                self.swap(1, Some(&result), device)?;
                results.extend(self.neighbour(1).is_none().then_some(result));
            }
            // The result goes back from stage to stage.
            let result = self.swap(1, None, device)?.unwrap_or_else(|| crate::ops::concat(&results, 0));
            self.swap(-1, Some(&result), device).map(|_| result)
        })
    }

    /// The loss of the whole model on a batch, on every stage, and the gradients for this one. Every stage gives a batch with the same
    /// number of items. Only the first reads `x`, and only the last `target`. Micro-batches count by the loss's
    /// [divisor](Loss::divisor), and the gradients' norm is that of all stages together.
    ///
    /// Call it outside `#[jit]`, and put that on the stage.
    ///
    /// # Errors
    /// If a stage or the loss fails, or the ranks have different numbers of items or micro-batches. Then no parameter changes.
    #[track_caller]
    pub fn value_and_grad(
        &self,
        stage: &impl Construct,
        x: &Tensor,
        target: &Tensor,
        loss: &dyn Loss,
    ) -> Result<(Tensor, Gradients)> {
        operation_with("Pipeline::value_and_grad", &[x, target], || self.train(stage, x, target, loss))
    }

    fn train(
        &self,
        stage: &dyn Construct,
        x: &Tensor,
        target: &Tensor,
        loss: &dyn Loss,
    ) -> Result<(Tensor, Gradients)> {
        ensure!(
            !self.stages.overlaps(self.replicas),
            Value,
            "the stages and the replicas must be different axes of the mesh"
        );
        let (device, items) = (x.device(), x.dim(0).try_get()?);
        ensure!(target.dim(0) == items, Shape, "there are {items} inputs but {} targets", target.dim(0));
        let (mut parts, transaction) = (self.cut(x)?.into_iter().zip(self.cut_alone(target)?), Transaction::open());
        let (count, fork) = (parts.len(), Fork::new(device)?);
        let _forked = fork.enter((self.replicas.rank() * self.stages.size() + self.stages.rank()) as i64);
        let mut step = PipelineStep {
            stage,
            loss,
            is_last: self.neighbour(1).is_none(),
            pending: VecDeque::new(),
            sums: Sums::new(items, device),
        };
        let mut forward = |step: &mut PipelineStep, given: Option<Tensor>| {
            let (part, target) = parts.next().expect("there is one for each forward pass");
            step.forward(given, &part, &target)
        };
        let warmup = count.min(self.stages.size() - 1 - self.stages.rank());
        for _ in 0..warmup {
            let result = forward(&mut step, self.swap(-1, None, device)?)?;
            self.swap(1, Some(&result), device)?;
        }
        let mut given = if warmup < count { self.swap(-1, None, device)? } else { None };
        for turn in warmup..warmup + count {
            let result = (turn < count).then(|| forward(&mut step, given.take())).transpose()?;
            let gradient = step.backward(self.swap(1, result.as_ref(), device)?)?;
            // The stage before sends its next result as it takes this gradient.
            given = self.swap(-1, gradient.as_ref(), device)?;
        }
        self.conclude(step.sums, transaction)
    }

    /// Sums over the replicas, and brings the last stage's loss to all.
    fn conclude(&self, sums: Sums, transaction: Transaction) -> Result<(Tensor, Gradients)> {
        let Sums { parameters, gradients, totals, items, .. } = sums;
        let totals = self.stages.broadcast(&totals, self.stages.size() - 1);
        let (mut statistics, others): (Vec<_>, Vec<_>) =
            transaction.into_writes().into_iter().partition(|entry| entry.1.dtype().is_float());
        // The replicas have different numbers of items, so each undoes its own scaling before the sum.
        let (is_mean, mut all) = (totals.select(0, 2).gt(0), Vec::new());
        all.extend(gradients.iter().map(|gradient| gradient * items));
        all.extend(statistics.iter().map(|(_, value)| value.widened() / self.replicas.size()));
        all.push(totals);
        if self.replicas.size() > 1 {
            let mut buckets = Buckets::new(self.replicas, &all, None, false)?;
            all.into_iter().enumerate().try_for_each(|(position, tensor)| buckets.offer(position, tensor))?;
            all = buckets.finish()?;
        }
        let totals = all.pop().expect("they come last");
        let divisor = where_(&(&is_mean & totals.select(0, 1).gt(0)), totals.select(0, 1), 1);
        let means = all.iter().take(parameters.len()).map(|sum| sum / divisor.to(sum.device()));
        let weight = if is_mean.item()? { BatchWeight::Mean(totals.select(0, 1)) } else { BatchWeight::Sum };
        let mut gradients = Gradients::hooked(&parameters, means)?.with_batch_weight(weight);
        gradients.stages = Some(self.stages).filter(|stages| stages.size() > 1);
        statistics.iter_mut().zip(&all[parameters.len()..]).for_each(|((_, value), mean)| *value = mean.clone());
        let transaction = Transaction::open();
        statistics.iter().chain(&others).try_for_each(|(parameter, value)| parameter.assign(value))?;
        transaction.commit().map(|()| (totals.select(0, 0) / divisor, gradients))
    }

    /// The micro-batches, once the stages have agreed on them.
    fn cut(&self, x: &Tensor) -> Result<Vec<Tensor>> {
        let pair = [x.dim(0).try_get()?, self.micro_batches];
        let all = self.stages.gather_value("the start of a pipeline's step", &pair)?;
        ensure!(
            all.iter().all(|other| *other == pair),
            Distributed,
            "the stages have different items and micro-batches: {all:?}"
        );
        self.cut_alone(x)
    }

    fn cut_alone(&self, x: &Tensor) -> Result<Vec<Tensor>> {
        let (items, count) = (x.dim(0).try_get()?, self.micro_batches);
        ensure!(items > 0 && count > 0, Value, "a pipeline needs an item and a micro-batch, not {items} and {count}");
        let parts = ProcessGroup::new(0, 1, count.min(items).min(ProcessGroup::MAX_RANKS));
        (0..parts.size()).map(|part| Ok(x.shard_of(&Shard::new(vec![items], 0, parts, part)?))).collect()
    }

    /// The job's rank of the stage before or after this one.
    fn neighbour(&self, side: isize) -> Option<usize> {
        let stage = self.stages.rank().checked_add_signed(side).filter(|&stage| stage < self.stages.size())?;
        Some(self.stages.member(super::rank(), stage))
    }

    /// Sends a neighbour a tensor or none, and takes what it sends, if there is a neighbour.
    fn swap(&self, side: isize, sent: Option<&Tensor>, device: Device) -> Result<Option<Tensor>> {
        let Some(rank) = self.neighbour(side) else { return Ok(None) };
        let received = messages::swap(PURPOSE, vec![(rank, sent.into_iter().cloned().collect())])?;
        Ok(received.concat().pop().map(|tensor| tensor.to(device)))
    }
}

/// What the micro-batches have added up to.
struct Sums {
    parameters: Vec<Parameter>,
    /// Those of the sum of the items' losses, over `items`, which keeps half precision in its range.
    gradients: Vec<Tensor>,
    items: usize,
    /// The sum of the items' losses, that of the divisors, and whether there were any.
    totals: Tensor,
}

impl Sums {
    fn new(items: usize, device: Device) -> Self {
        Self { parameters: Vec::new(), gradients: Vec::new(), items, totals: Tensor::zeros([3]).to(device) }
    }
}

struct PipelineStep<'a> {
    stage: &'a dyn Construct,
    loss: &'a dyn Loss,
    is_last: bool,
    /// Each micro-batch's result, and on the last stage its gradient.
    pending: VecDeque<(Suspended, Tensor, Option<Tensor>)>,
    sums: Sums,
}

impl PipelineStep<'_> {
    fn forward(&mut self, given: Option<Tensor>, part: &Tensor, target: &Tensor) -> Result<Tensor> {
        let watched = Vec::from_iter(given.iter().filter(|given| given.dtype().is_float()));
        let call = GradientCall::start("Pipeline::value_and_grad", &self.stage, &watched)?;
        let mut result = self.stage.call(call.inputs.first().or(given.as_ref()).unwrap_or(part));
        let mut seed = None;
        if self.is_last {
            let divisor;
            (result, divisor) = loss_and_divisor(self.loss, &result, &target.to(result.device()));
            result.ty()?;
            ensure!(result.numel() == 1, Gradient, "the loss must be one number, not {}", result.shape());
            let (loss, one) = (
                result.stop_gradient().cast(DType::F32).reshape(()),
                result.uniform_like(1.0).cast(DType::F32).reshape(()),
            );
            let (weight, is_mean) = (divisor.clone().unwrap_or(one.clone()), one * u8::from(divisor.is_some()));
            let totals = crate::ops::stack(&[weight.chain(loss), weight.clone(), is_mean], 0);
            self.sums.totals = &self.sums.totals + totals.to(self.sums.totals.device());
            seed = Some((weight / self.sums.items).cast(result.dtype()).reshape(result.shape()));
        }
        let result = result.into_checked()?;
        self.pending.push_back((call.suspend()?, result.clone(), seed));
        Ok(result)
    }

    /// For the oldest micro-batch. It gives the gradient of the stage's input, if that has one.
    fn backward(&mut self, given: Option<Tensor>) -> Result<Option<Tensor>> {
        let (call, result, seed) =
            self.pending.pop_front().ok_or_else(|| error!(Distributed, "the stages have lost step"))?;
        self.sums.parameters = call.parameters.clone();
        let mut gradients = call.pull_back(&result, seed.or(given))?;
        let of_input = gradients.split_off(self.sums.parameters.len()).pop();
        gradients.iter_mut().zip(&self.sums.gradients).for_each(|(gradient, sum)| *gradient = sum + &*gradient);
        self.sums.gradients = gradients;
        Ok(of_input)
    }
}
