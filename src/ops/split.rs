//! Between tensors of which each rank has a part, and those that every rank has whole.
//!
//! The gradients of the collectives are those of the *sum* of the ranks' losses. Split layers instead compute *one* loss,
//! of which every rank has a copy, so they wrap the collectives in rules of their own.

use super::Side;
use super::collective::{Part, join_parts};
use crate::backend::world::{JOINING_OF_PARTS, SUM_OF_PARTS};
use crate::error::Result;
use crate::ir::{Exchange, Op, Unique};
use crate::shape::{ProcessGroup, Shard};
use crate::tensor::tape::{self, CustomRule};
use crate::tensor::{Tensor, apply, watch};
use std::borrow::Cow;
use std::sync::Arc;

fn with_rule(
    group: ProcessGroup,
    x: &Tensor,
    forward: impl FnOnce(&Tensor) -> Result<Tensor>,
    backward: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    if group.size() == 1 {
        return Ok(x.clone());
    }
    let rule = CustomRule(Box::new(move |_, _, gradients| Ok(vec![backward(&gradients[0])?])));
    apply(Op::Custom(1, Unique(Arc::new(rule))), &[&forward(&x.stop_gradient())?, x])
}

/// A tensor that every rank has, for each to use in its own part of the work.
pub(crate) fn share(group: ProcessGroup, x: &Tensor) -> Result<Tensor> {
    with_rule(group, x, |x| Ok(x.clone().marked_split(Some(group))), move |gradient| sum_parts(group, gradient))
}

/// The sum of the ranks' parts of the work, from which all go on alike.
pub(crate) fn sum_parts(group: ProcessGroup, x: &Tensor) -> Result<Tensor> {
    with_rule(group, x, |x| group.exchange(Exchange::Sum, SUM_OF_PARTS, x), move |gradient| share(group, gradient))
}

/// The whole of a tensor whose `axis` is split as that of `shard` is, from which all ranks go on alike.
pub(crate) fn gather_parts(x: &Tensor, axis: usize, shard: &Shard) -> Result<Tensor> {
    let (len, layout) = (shard.shape[shard.axis], shard.clone());
    let forward =
        |tensor: &Tensor| Ok(join_parts(shard.group, JOINING_OF_PARTS, &[Part { tensor, axis, len }])?.remove(0));
    with_rule(shard.group, x, forward, move |gradient| take_part(gradient, axis, &layout))
}

/// The inverse of [`gather_parts`].
pub(crate) fn take_part(x: &Tensor, axis: usize, shard: &Shard) -> Result<Tensor> {
    let (Shard { range, group, .. }, layout) = (shard, shard.clone());
    let forward = |x: &Tensor| Ok(x.narrow(axis, range.start, range.len()).marked_split(Some(*group)));
    with_rule(*group, x, forward, move |gradient| gather_parts(gradient, axis, &layout))
}

/// An operand beside these others, [shared](share) if it is whole and one of them is a part. Otherwise it would learn from
/// this rank's part alone. A single number is no part: it is a term of the loss, such as a penalty.
#[inline]
pub(super) fn beside<'a, 'b>(x: &'a Tensor, others: impl IntoIterator<Item = &'b Tensor>) -> Result<Cow<'a, Tensor>> {
    if let Some(group) = others.into_iter().find_map(|other| other.split_among().filter(|_| other.rank() > 0))
        && !x.is_split()
        && tape::may_be_differentiated(x)
        && !watch::IS_BACKWARD.get()
    {
        return share(group, x).map(Cow::Owned);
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
