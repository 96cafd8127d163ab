//! Gradients across ranks.
//!
//! The primitives' rules differentiate the *sum* of the ranks' losses. Split layers instead compute *one* loss, of which
//! every rank has a copy, so they wrap the primitives in rules of their own.

use super::CustomRule;
use crate::backend::world::{JOINING_OF_PARTS, SUM_OF_PARTS, World};
use crate::error::Result;
use crate::ir::{Collective, Exchange, Op, Unique};
use crate::ops::collective::{Part, collective, join_parts, stack_ranks};
use crate::shape::Shard;
use crate::tensor::{Tensor, apply};
use std::sync::Arc;

pub(super) fn pull_back(own: Collective, gradient: &Tensor) -> Result<Tensor> {
    let sum = |purpose| collective(Exchange::Sum, purpose, gradient);
    match own.exchange {
        Exchange::Sum | Exchange::End(_) => sum("the gradient of a sum over the ranks"),
        Exchange::Gather(_) => collective(Exchange::Scatter, "the gradient of all_gather", gradient),
        Exchange::Scatter => stack_ranks("the gradient of reduce_scatter", gradient),
        Exchange::Broadcast(root) => {
            let sum = sum("the gradient of broadcast")?;
            Ok(if World::get()?.rank == root { sum } else { sum.uniform_like(0.0) })
        }
        Exchange::Begin(_) => Ok(gradient.clone()),
    }
}

fn with_rule(
    x: &Tensor,
    forward: impl FnOnce(&Tensor) -> Result<Tensor>,
    backward: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    if World::get()?.size == 1 {
        return Ok(x.clone());
    }
    let rule = CustomRule(Box::new(move |_, _, gradients| Ok(vec![backward(&gradients[0])?])));
    apply(Op::Custom(1, Unique(Arc::new(rule))), &[&forward(&x.stop_gradient())?, x])
}

/// A tensor that every rank has, for each to use in its own part of the work.
pub(crate) fn share(x: &Tensor) -> Result<Tensor> {
    with_rule(x, |x| Ok(x.clone()), sum_parts)
}

/// The sum of the ranks' parts of the work, from which all go on alike.
pub(crate) fn sum_parts(x: &Tensor) -> Result<Tensor> {
    with_rule(x, |x| collective(Exchange::Sum, SUM_OF_PARTS, x), share)
}

/// The whole of a tensor whose `axis` is split as that of `shard` is, from which all ranks go on alike.
pub(crate) fn gather_parts(x: &Tensor, axis: usize, shard: &Shard) -> Result<Tensor> {
    let (len, range) = (shard.shape[shard.axis], shard.range.clone());
    let forward = |own: &Tensor| Ok(join_parts(JOINING_OF_PARTS, &[Part { own, axis, len }])?.remove(0));
    with_rule(x, forward, move |gradient| Ok(share(gradient)?.narrow(axis, range.start, range.len())))
}
