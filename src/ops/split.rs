//! Between tensors of which each rank has a part, and those that every rank has whole.
//!
//! The gradients of the collectives are those of the *sum* of the ranks' losses. Split layers instead compute *one* loss,
//! of which every rank has a copy, so they wrap the collectives in rules of their own.

use super::Side;
use super::collective::{Part, collective, join_parts};
use crate::backend::world::{JOINING_OF_PARTS, SUM_OF_PARTS, World};
use crate::error::Result;
use crate::ir::{Exchange, Op, Unique};
use crate::shape::Shard;
use crate::tensor::tape::{self, CustomRule};
use crate::tensor::{Tensor, apply, watch};
use std::borrow::Cow;
use std::sync::Arc;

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
    with_rule(x, |x| Ok(x.clone().split_if(true)), sum_parts)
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

/// An operand beside these others, [shared](share) if it is whole and one of them is a part. Otherwise it would learn from
/// this rank's part alone. A single number is no part: it is a term of the loss, such as a penalty.
#[inline]
pub(super) fn beside<'a, 'b>(x: &'a Tensor, others: impl IntoIterator<Item = &'b Tensor>) -> Result<Cow<'a, Tensor>> {
    let meets_part = others.into_iter().any(|other| other.is_split() && other.rank() > 0);
    if meets_part && !x.is_split() && tape::may_be_differentiated(x) && !watch::IS_BACKWARD.get() {
        return share(x).map(Cow::Owned);
    }
    Ok(Cow::Borrowed(x))
}

/// As [`beside`], for one of the operands of an elementwise operation.
#[inline]
pub(super) fn shared_side(sides: &[Side], index: usize) -> Result<Option<Side<'static>>> {
    let Some(x) = sides[index].tensor() else { return Ok(None) };
    Ok(match beside(x, sides.iter().filter_map(Side::tensor))? {
        Cow::Owned(shared) => Some(Side::Tensor(Cow::Owned(shared))),
        Cow::Borrowed(_) => None,
    })
}
