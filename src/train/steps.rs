//! What a model computes for one batch, compiled.

use crate::amp::{LossScaler, Policy, in_precision};
use crate::distributed::{DataParallel, ReduceOp, all_reduce};
use crate::error::Result;
use crate::nn::Loss;
use crate::ops::{Operand, where_};
use crate::optim::Optimizer;
use crate::{Argument, Cell, Construct, DType, Output, Tensor, Walk, jit, value_and_grad};
use std::any::TypeId;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(super) struct Steps<N, O> {
    pub net: N,
    pub optimizer: O,
    loss: Box<dyn Loss>,
    /// The loss's type, and a number that no other model has.
    loss_identity: (TypeId, u64),
    pub policy: Option<Policy>,
    pub scaler: Option<LossScaler>,
    pub max_norm: Option<f64>,
    pub is_data_parallel: bool,
}

impl<N: Cell, O: Optimizer> Steps<N, O> {
    pub fn new<L: Loss + 'static>(net: N, loss: L, optimizer: O) -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let loss_identity = (TypeId::of::<L>(), MADE.fetch_add(1, Relaxed));
        let (policy, scaler, max_norm, is_data_parallel) = Default::default();
        Self { net, optimizer, loss: Box::new(loss), loss_identity, policy, scaler, max_norm, is_data_parallel }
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

/// Gives `total` plus the batch's loss, which counts for each of its items unless it is their sum. A data-parallel step gets the number of `items` of this
/// rank, and that of all.
#[jit]
pub(super) fn train_step<N: Construct<X>, O: Optimizer, X: Argument + 'static>(
    steps: &Steps<N, O>,
    input: &X,
    target: &Tensor,
    total: &Tensor,
    items: &Option<[Tensor; 2]>,
) -> Result<Tensor> {
    let Steps { net, optimizer, scaler, max_norm, .. } = steps;
    let forward = || steps.loss.loss(&steps.forward(input), target);
    // The optimizer may train what is outside the net, such as a parameter of the loss.
    let (trained, divisor) = ((net, optimizer.parameters()), steps.loss.divisor(target));
    let (loss, gradients) = match (items, scaler) {
        (Some(items @ [own, _]), _) => {
            let factor = factor(divisor.as_ref(), items);
            DataParallel::scaling(scaler.clone()).value_and_grad(&trained, own, || {
                let loss = forward();
                factor.to(loss.device()) * loss
            })?
        }
        (None, Some(scaler)) => scaler.value_and_grad(&trained, forward)?,
        (None, None) => value_and_grad(&trained, forward)?,
    };
    let gradients = max_norm.iter().fold(gradients, |own, max_norm| own.clip_by_global_norm(max_norm));
    scaler
        .as_ref()
        .map_or_else(|| optimizer.step(&gradients), |scaler| scaler.step(optimizer, &gradients).map(drop))?;
    Ok(match items {
        _ if divisor.is_none() => added(total, &loss, 1),
        Some([_, all]) => added(total, &loss, all.to(loss.device())),
        None => added(total, &loss, target.dim(0)),
    })
}

/// What makes the mean of the ranks' losses by their items the loss of all items together.
fn factor(divisor: Option<&Tensor>, [own, all]: &[Tensor; 2]) -> Tensor {
    let [own, all] = [own, all].map(|items| items.cast(DType::F32));
    let share = divisor.map_or_else(
        || own.ones_like(),
        |divisor| {
            let divisor = where_(&own.gt(0), divisor.stop_gradient().cast(DType::F32).to(own.device()), 0);
            where_(&divisor.eq(0), 0, &divisor / all_reduce(&divisor, ReduceOp::Sum))
        },
    );
    share * all / own.maximum(1)
}

/// Adds to the sum of the items' losses and to what it is divided by, and gives the prediction too.
#[jit]
pub(super) fn eval_step<N: Construct<X>, O: Optimizer, X: Argument + 'static>(
    steps: &Steps<N, O>,
    input: &X,
    target: &Tensor,
    (total, count): &(Tensor, Tensor),
) -> Result<((Tensor, Tensor), Tensor)> {
    let prediction = steps.forward(input);
    let loss = steps.loss.loss(&prediction, target);
    let sums = match steps.loss.divisor(target).map(|own| own.cast(DType::F32).to(loss.device())) {
        Some(divisor) => (added(total, &loss, &divisor), added(count, &divisor, 1)),
        None => (added(total, &loss, 1), count + target.dim(0)),
    };
    Ok((sums, prediction))
}

#[jit]
pub(super) fn predict_step<N: Construct<X, Y>, O: Optimizer, X: Argument + 'static, Y: Output>(
    steps: &Steps<N, O>,
    input: &X,
) -> Y {
    steps.forward(input)
}

fn added(total: &Tensor, loss: &Tensor, items: impl Operand) -> Tensor {
    loss.cast(DType::F32).reshape(()) * items + total.to(loss.device())
}

/// The net's parameters keep their names, so that a net alone can be restored from a model's checkpoint.
impl<N: Cell, O: Optimizer> Argument for Steps<N, O> {
    fn walk(&self, walk: &mut Walk<'_>) {
        self.net.walk(walk);
        walk.field("optimizer", &self.optimizer);
        walk.field("loss_scaler", &self.scaler);
        walk.field("settings", &(self.policy, self.max_norm));
        walk.field("loss_function", &Criterion(&*self.loss, self.loss_identity));
    }
}

impl<N: Cell, O: Optimizer> Cell for Steps<N, O> {}

struct Criterion<'a>(&'a dyn Loss, (TypeId, u64));

impl Argument for Criterion<'_> {
    fn walk(&self, walk: &mut Walk<'_>) {
        let Self(loss, (kind, number)) = self;
        walk.local(|walk| walk.key(kind));
        if !loss.walk_settings(walk) {
            walk.local(|walk| walk.key(number));
        }
    }
}
