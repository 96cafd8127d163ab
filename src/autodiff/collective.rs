//! The gradient rules of the collectives, which differentiate the *sum* of the ranks' losses.

use crate::error::Result;
use crate::ir::{Collective, Exchange};
use crate::tensor::Tensor;

pub(super) fn pull_back(collective: Collective, gradient: &Tensor) -> Result<Tensor> {
    let sum = |purpose| collective.group.exchange(Exchange::Sum, purpose, gradient);
    match collective.exchange {
        Exchange::Sum | Exchange::End(_) => sum("the gradient of a sum over the ranks"),
        Exchange::Gather(_) => collective.group.exchange(Exchange::Scatter, "the gradient of all_gather", gradient),
        Exchange::Scatter => collective.group.stack("the gradient of reduce_scatter", gradient),
        Exchange::Broadcast(root) => {
            let sum = sum("the gradient of broadcast")?;
            Ok(if collective.group.rank() == root { sum } else { sum.uniform_like(0.0) })
        }
        Exchange::Begin(_) => Ok(gradient.clone()),
    }
}
