//! What a model computes for one batch, compiled.

use crate::amp::{LossScaler, Policy, in_precision};
use crate::cell::BatchWeight;
use crate::distributed::{DataParallel, ReduceOp, all_reduce};
use crate::error::Result;
use crate::nn::{Loss, loss_and_divisor};
use crate::ops::where_;
use crate::optim::Optimizer;
use crate::{Argument, Cell, Construct, DType, Output, Tensor, Walk, jit, value_and_grad};

pub(super) struct Steps<N, O> {
    pub net: N,
    pub optimizer: O,
    loss: Box<dyn Loss>,
    pub policy: Option<Policy>,
    pub scaler: Option<LossScaler>,
    pub max_norm: Option<f64>,
    pub is_data_parallel: bool,
}

impl<N: Cell, O: Optimizer> Steps<N, O> {
    pub fn new<L: Loss + 'static>(net: N, loss: L, optimizer: O) -> Self {
        let (policy, scaler, max_norm, is_data_parallel) = Default::default();
        Self { net, optimizer, loss: Box::new(loss), policy, scaler, max_norm, is_data_parallel }
    }

    /// Whether it is trained by all ranks together.
    pub fn is_joint(&self) -> bool {
        self.is_data_parallel || self.get_parameters().has_shards()
    }

    fn forward<X: Argument + 'static, Y: Output>(&self, input: &X) -> Y
    where
        N: Construct<X, Y>,
    {
        self.policy.map_or_else(|| self.net.call(input), |policy| in_precision(policy, || self.net.call(input)))
    }
}

/// The sum of the items' losses so far, and what that is divided by for their mean.
pub(super) type Totals = (Tensor, Tensor);

/// A data-parallel step gets the number of `items` of this rank, and that of all.
#[jit]
pub(super) fn train_step<N: Construct<X>, O: Optimizer, X: Argument + 'static>(
    steps: &Steps<N, O>,
    input: &X,
    target: &Tensor,
    totals: &Totals,
    items: &Option<[Tensor; 2]>,
) -> Result<Totals> {
    let Steps { net, optimizer, scaler, max_norm, .. } = steps;
    let forward = || loss_and_divisor(&*steps.loss, &steps.forward(input), target);
    // The optimizer may train what is outside the net, such as a parameter of the loss.
    let (trained, mut divisor) = ((net, optimizer.parameters()), None);
    let mut conclude = |(loss, tensor): (Tensor, Option<Tensor>)| {
        let factor;
        (factor, divisor) = items.as_ref().map_or((None, tensor.clone()), |items| among_ranks(tensor.as_ref(), items));
        factor.map_or(loss.clone(), |factor| factor.to(loss.device()) * loss)
    };
    let (loss, gradients) = match (items, scaler) {
        (Some([x, _]), _) => DataParallel::scaling(scaler.clone()).value_and_grad_of(&trained, x, forward, conclude)?,
        (None, Some(scaler)) => scaler.value_and_grad(&trained, || conclude(forward()))?,
        (None, None) => value_and_grad(&trained, || conclude(forward()))?,
    };
    let gradients = gradients.with_batch_weight(divisor.clone().map_or(BatchWeight::Sum, BatchWeight::Mean));
    let gradients = max_norm.iter().fold(gradients, |gradients, max_norm| gradients.clip_by_global_norm(max_norm));
    let count = items.as_ref().map_or_else(|| Tensor::from(target.dim(0)), |[_, all]| all.clone());
    let (sum, weight) = added(totals, &loss, divisor, count);
    let Some(scaler) = scaler else { return optimizer.step(&gradients).map(|()| (sum, weight)) };
    // A loss that has overflowed in a skipped step says nothing of the model.
    let counts = scaler.step(optimizer, &gradients)?.to(loss.device()) | loss.reshape(()).is_finite();
    let choose = |new: Tensor, old: &Tensor| where_(&counts, new, old.to(loss.device()));
    Ok((choose(sum, &totals.0), choose(weight, &totals.1)))
}

/// What makes the mean of the ranks' losses by their items the loss of all items together, and the divisor of that loss.
fn among_ranks(divisor: Option<&Tensor>, [tensor, all]: &[Tensor; 2]) -> (Option<Tensor>, Option<Tensor>) {
    let [x, all] = [tensor, all].map(|items| items.cast(DType::F32));
    let factor = all / x.maximum(1);
    let Some(divisor) = divisor else { return (Some(factor), None) };
    let divisor = where_(&x.gt(0), divisor.to(x.device()), 0);
    let total = all_reduce(&divisor, ReduceOp::Sum);
    (Some(where_(&divisor.eq(0), 0, &divisor / &total) * factor), Some(total))
}

/// Gives the prediction too.
#[jit]
pub(super) fn eval_step<N: Construct<X>, O: Optimizer, X: Argument + 'static>(
    steps: &Steps<N, O>,
    input: &X,
    target: &Tensor,
    totals: &Totals,
) -> Result<(Totals, Tensor)> {
    let prediction = steps.forward(input);
    let (loss, divisor) = loss_and_divisor(&*steps.loss, &prediction, target);
    Ok((added(totals, &loss, divisor, target.dim(0).into()), prediction))
}

#[jit]
pub(super) fn predict_step<N: Construct<X, Y>, O: Optimizer, X: Argument + 'static, Y: Output>(
    steps: &Steps<N, O>,
    input: &X,
) -> Y {
    steps.forward(input)
}

/// With the loss of a batch of so many `items`, which is their sum if it has no divisor.
fn added((sum, weight): &Totals, loss: &Tensor, divisor: Option<Tensor>, items: Tensor) -> Totals {
    let (loss, device) = (loss.cast(DType::F32).reshape(()), loss.device());
    let (loss, count) = match divisor.map(|divisor| divisor.to(device)) {
        Some(divisor) => (divisor.chain(loss), divisor),
        None => (loss, items.to(device)),
    };
    (loss + sum.to(device), weight.to(device) + count)
}

/// The net's parameters keep their names, so that a net alone can be restored from a model's checkpoint.
impl<N: Cell, O: Optimizer> Argument for Steps<N, O> {
    fn walk(&self, walk: &mut Walk<'_>) {
        self.net.walk(walk);
        walk.field("optimizer", &self.optimizer);
        walk.field("loss_scaler", &self.scaler);
        walk.field("settings", &(self.policy, self.max_norm));
        walk.field("loss_function", &Criterion(&*self.loss));
    }
}

impl<N: Cell, O: Optimizer> Cell for Steps<N, O> {}

struct Criterion<'a>(&'a dyn Loss);

impl Argument for Criterion<'_> {
    fn walk(&self, walk: &mut Walk<'_>) {
        self.0.walk_settings(walk);
    }
}
