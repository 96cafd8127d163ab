//! Every rank has the whole model and a share of each batch.

use crate::amp::LossScaler;
use crate::backend::world::{Met, collectives_met};
use crate::cell::{Argument, Cell, GradientCall, Gradients, Output, Parts};
use crate::dtype::DType;
use crate::error::{Origin, Result, ensure, error};
use crate::ir::Exchange;
use crate::ops::{Buckets, Fork, Operand, require, where_};
use crate::shape::ProcessGroup;
use crate::tensor::{Tensor, operation_with};

/// Gradient calls that give every rank what one process would get from all their batches together.
///
/// ```
/// # use sporecast::prelude::*;
/// # use distributed::DataParallel;
/// #[jit]
/// fn step(all: &DataParallel, net: &nn::Dense, opt: &optim::SGD, batch: &(Tensor, Tensor), items: &Tensor) -> Result<Tensor> {
///     let (loss, grads) = all.value_and_grad(net, items, || ops::mse_loss(&net.call(&batch.0), &batch.1))?;
///     opt.step(&grads).map(|()| loss)
/// }
///
/// distributed::init()?;
/// let net = nn::Dense::new(4, 1);
/// let opt = optim::SGD::new(net.trainable_params(), 0.1);
/// let all = DataParallel::new(&(&net, &opt))?;
/// let set = data::Dataset::from_tensors((Tensor::randn([50, 4]), Tensor::ones([50, 1])));
/// for next in all.batches(set.shard(distributed::rank(), distributed::size()).batch(8).epoch(0)) {
///     let (batch, items) = next?;
///     step(&all, &net, &opt, &batch, &items)?;
/// }
/// # Ok::<(), sporecast::Error>(())
/// ```
#[doc(alias = "DDP", alias = "DistributedDataParallel")]
#[derive(crate::Argument, Clone, Debug)]
#[must_use]
pub struct DataParallel {
    bucket_bytes: Option<usize>,
    scaler: Option<LossScaler>,
    /// Without one, all ranks.
    group: Option<ProcessGroup>,
}

impl DataParallel {
    /// It first [synchronizes](super::synchronize) the cell, which should include the optimizer.
    ///
    /// # Errors
    /// As for that, or if the ranks differ in a setting, such as the length of a schedule, or in a tensor that is no parameter.
    #[track_caller]
    pub fn new(cell: &(impl Cell + ?Sized)) -> Result<Self> {
        super::start(&cell, None, true).map(|()| Self::scaling(None))
    }

    /// As [`new`](Self::new), among the ranks of a group. The cell may be split along a mesh's other axes.
    ///
    /// # Errors
    /// As for that.
    #[track_caller]
    pub fn among(group: ProcessGroup, cell: &(impl Cell + ?Sized)) -> Result<Self> {
        super::start(&cell, Some(group), true).map(|()| Self { group: Some(group), ..Self::scaling(None) })
    }

    pub(crate) fn scaling(scaler: Option<LossScaler>) -> Self {
        Self { bucket_bytes: None, scaler, group: None }
    }

    /// The size at which a bucket of gradients is full, and its sum begins. By default that is a quarter of them all, but
    /// from 1 to 25 MiB.
    pub fn bucket_bytes(self, bytes: usize) -> Self {
        Self { bucket_bytes: Some(bytes), ..self }
    }

    /// Scales the loss as [`LossScaler::value_and_grad`] does. Take the step with that scaler.
    pub fn loss_scaler(self, scaler: &LossScaler) -> Self {
        Self { scaler: Some(scaler.clone()), ..self }
    }

    /// As [`value_and_grad`](crate::value_and_grad), for the mean of the ranks' losses. Each counts by its `weight`: for a
    /// loss that is a mean, the number of items in it. That may be 0.
    ///
    /// Each rank draws random numbers of its own in `function`. What that assigns to float parameters, such as running
    /// statistics, is averaged likewise. Hooks see the averaged gradients, and all are dense.
    ///
    /// # Errors
    /// As for that, or if a weight is negative, a layer is split, or the ranks do not keep in step.
    #[track_caller]
    pub fn value_and_grad<L: Into<Tensor>>(
        &self,
        cell: &(impl Cell + ?Sized),
        weight: impl Operand,
        function: impl FnOnce() -> L,
    ) -> Result<(Tensor, Gradients)> {
        self.value_and_grad_of(&cell, &Tensor::full([], weight), || function().into(), |loss| loss)
    }

    /// As [`value_and_grad`](Self::value_and_grad), with the gradients of that mean for some of this rank's `inputs` too, which
    /// `function` must take from its argument.
    ///
    /// # Errors
    /// As for that, or if an input is not a float tensor.
    #[track_caller]
    pub fn value_and_grad_at<L: Into<Tensor>>(
        &self,
        cell: &(impl Cell + ?Sized),
        weight: impl Operand,
        inputs: &[&Tensor],
        function: impl FnOnce(&[Tensor]) -> L,
    ) -> Result<(Tensor, Gradients, Vec<Tensor>)> {
        self.differentiate(&cell, &Tensor::full([], weight), inputs, |inputs| function(inputs).into(), |loss| loss)
    }

    /// The loss is what `conclude` makes of the function's result. Its collectives are not differentiated, so unlike those
    /// of `function` they do not keep the buckets waiting.
    #[track_caller]
    pub(crate) fn value_and_grad_of<R>(
        &self,
        cell: &dyn Argument,
        weight: &Tensor,
        function: impl FnOnce() -> R,
        conclude: impl FnOnce(R) -> Tensor,
    ) -> Result<(Tensor, Gradients)> {
        self.differentiate(cell, weight, &[], |_| function(), conclude).map(|(loss, gradients, _)| (loss, gradients))
    }

    #[track_caller]
    fn differentiate<R>(
        &self,
        cell: &dyn Argument,
        weight: &Tensor,
        inputs: &[&Tensor],
        function: impl FnOnce(&[Tensor]) -> R,
        conclude: impl FnOnce(R) -> Tensor,
    ) -> Result<(Tensor, Gradients, Vec<Tensor>)> {
        let step = self.start(cell, weight, inputs)?;
        let result = {
            let _forked = step.fork.as_ref().map(|fork| fork.enter(step.group.rank() as i64));
            function(&step.call.inputs)
        };
        let met = collectives_met();
        self.finish(cell, step, met, conclude(result))
    }

    #[track_caller]
    fn start(&self, cell: &dyn Argument, weight: &Tensor, inputs: &[&Tensor]) -> Result<ReducedStep> {
        let mut call = GradientCall::start(NAME, cell, inputs)?;
        call.skips_overflow = self.scaler.is_some();
        operation_with(NAME, &[weight], || {
            let (group, weight) = (self.group.map_or_else(ProcessGroup::all, Ok)?, weight.stop_gradient());
            let is_whole = call.parameters.iter().all(|parameter| {
                parameter.layout().is_none_or(|layout| self.group.is_some() && !layout.overlaps(group))
            });
            check_whole(is_whole)?;
            require(&(weight.ge(0) & weight.is_finite()), "a rank's weight must be finite and not negative")?;
            let total = group.exchange(Exchange::Sum, "the start of a data-parallel step", &weight)?;
            let fork = (group.size() > 1).then(|| Fork::new(weight.device())).transpose()?;
            Ok(ReducedStep { call, group, weights: [weight, total], fork, collectives: collectives_met() })
        })
    }

    #[track_caller]
    fn finish(
        &self,
        cell: &dyn Argument,
        ReducedStep { call, group, weights, collectives, .. }: ReducedStep,
        met: Met,
        loss: Tensor,
    ) -> Result<(Tensor, Gradients, Vec<Tensor>)> {
        let origin = Origin::of(NAME);
        // Those that are frozen, or outside the cell, show only by what they do.
        origin.run(|| check_whole(self.group.is_some() || met.of_split_layers == collectives.of_split_layers))?;
        let weighted = |x: &Tensor| {
            let wide = if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
            let [tensor, total] = weights.each_ref().map(|weight| weight.to(x.device()).cast(wide));
            // The mean of no items is NaN.
            origin.resume(|| where_(&tensor.gt(0), x.cast(wide), 0) * where_(&tensor.gt(0), &tensor / total, 0))
        };
        let is_float = loss.dtype().is_float();
        let objective = self
            .scaler
            .iter()
            .fold(if is_float { weighted(&loss) } else { loss.clone() }, |tensor, scaler| scaler.scaled(&tensor));
        // The backward pass then has collectives too, and ranks could begin a bucket on different sides of one.
        let overlaps = collectives.all == met.all;
        let buckets = |samples: &[Tensor]| Buckets::new(group, samples, self.bucket_bytes, overlaps);
        let (loss, gradients, inputs) =
            call.finish_on_all_ranks(cell, [loss, objective], weighted, (group.size(), buckets))?;
        let (gradients, inputs) = match &self.scaler {
            Some(scaler) => {
                let unscaled =
                    |tensor: &Tensor| (tensor.widened() / scaler.scale().to(tensor.device())).cast(tensor.dtype());
                (scaler.unscaled(&gradients, &loss), inputs.iter().map(unscaled).collect())
            }
            None => (gradients, inputs),
        };
        Ok((loss, gradients.weighted(&weights[1]), inputs))
    }

    /// The batches of this rank's epoch, each with its weight: the size of the first axis of its last tensor. They go on
    /// until those of *every* rank have ended. A rank that runs out repeats its last batch, with a weight of 0.
    ///
    /// An item is an error if a rank has no batch at all while another has.
    #[track_caller]
    pub fn batches<T, I>(&self, epoch: I) -> impl Iterator<Item = Result<(T, Tensor)>> + use<T, I>
    where
        T: Output,
        I: IntoIterator<Item = Result<T>>,
    {
        let (origin, mut last) = (Origin::of("DataParallel::batches"), Parts::default());
        let counting = origin.clone();
        let count = move |batch: &T| {
            let parts = Parts::of(batch);
            let tensor = parts.tensors().last().ok_or_else(|| error!(Value, "a batch has no tensor"));
            counting.run(|| tensor?.dim(0).try_get())
        };
        in_step(origin, epoch.into_iter(), count, self.group).map(move |next| {
            let (batch, [items, _]) = next?;
            batch.iter().for_each(|batch| last = Parts::of(batch));
            Ok((batch.unwrap_or_else(|| last.clone().build()), Tensor::full([], items)))
        })
    }
}

const NAME: &str = "DataParallel::value_and_grad";

struct ReducedStep {
    call: GradientCall,
    group: ProcessGroup,
    /// This rank's, and the sum of all.
    weights: [Tensor; 2],
    fork: Option<Fork>,
    collectives: Met,
}

pub(crate) fn check_whole(is_whole: bool) -> Result<()> {
    ensure!(is_whole, Value, "split layers need the same batch on every rank, so they cannot be data-parallel");
    Ok(())
}

/// A batch of this rank's, or none if it has run out after at least one, for as long as any rank has one. With each come
/// the items of this rank and those of the group, which is all ranks if there is none.
pub(crate) fn in_step<T>(
    origin: Origin,
    batches: impl Iterator<Item = Result<T>>,
    count: impl Fn(&T) -> Result<usize>,
    group: Option<ProcessGroup>,
) -> impl Iterator<Item = Result<(Option<T>, [usize; 2])>> {
    const ENDED: u64 = u64::MAX;
    const FAILED: u64 = u64::MAX - 1;
    let mut batches = batches.fuse();
    let mut next = move |is_first: bool| {
        let entry = batches.next().map(|batch| batch.and_then(|batch| Ok((count(&batch)?, batch)))).transpose();
        let word = entry.as_ref().map_or(FAILED, |pair| pair.as_ref().map_or(ENDED, |(items, _)| *items as u64));
        let all = origin.run(|| group.map_or_else(ProcessGroup::all, Ok)?.gather_number("the next batch", word));
        let (pair, all) = (entry?, all?);
        let rank_of = |word: u64| all.iter().position(|&other| other == word);
        origin.run(|| match (rank_of(FAILED), rank_of(ENDED)) {
            (Some(rank), _) => Err(error!(Distributed, "rank {rank} could not read its batch")),
            _ if all.iter().all(|&other| other == ENDED) => Ok(None),
            (_, Some(rank)) if is_first => Err(error!(Value, "rank {rank} has no batch; each needs at least one")),
            _ => {
                let total = all.iter().filter(|&&other| other != ENDED).sum::<u64>() as usize;
                let (items, batch) = pair.unzip();
                Ok(Some((batch, [items.unwrap_or(0), total])))
            }
        })
    };
    let mut has_failed = false;
    (0..).map_while(move |step| {
        let next = (!has_failed).then(|| next(step == 0).transpose()).flatten();
        has_failed = matches!(next, Some(Err(_)));
        next
    })
}
