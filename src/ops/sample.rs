//! Drawing classes by their weights.

use super::{Order, concat, require, where_};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::shape::Dim;
use crate::tensor::{Tensor, operation};

/// Up to so many draws are each compared with every class, and more are sorted in among the classes.
const MAX_COMPARED: i64 = 16;

impl Tensor {
    /// Draws `samples` `i64` classes for each row of weights, whose last axis is that of the classes. They need not add
    /// up to 1. Eager code waits for the device to check them.
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// let weights = Tensor::from_vec(vec![0.0f32, 5.0, 0.0], [3]);
    /// assert_eq!(weights.multinomial(2, true).to_vec::<i64>()?, [1, 1]);
    /// # Ok::<(), sporecast::Error>(())
    /// ```
    #[track_caller]
    pub fn multinomial(&self, samples: impl Into<Dim>, replacement: bool) -> Tensor {
        let samples = samples.into();
        operation("multinomial", &[self], || {
            ensure!(
                self.ty()?.rank() > 0 && self.dim(-1) > 0,
                Shape,
                "the weights need an axis with at least one class"
            );
            let weights = self.stop_gradient().cast(if self.dtype() == DType::F64 { DType::F64 } else { DType::F32 });
            require(&(weights.ge(0) & weights.is_finite()), "the weights of classes must be finite and not negative")?;
            let possible = weights.gt(0).sum(-1);
            require(&possible.gt(0), "each row needs a class whose weight is above 0")?;
            if replacement {
                return with_replacement(&(&weights / weights.max_keepdim(-1)), samples);
            }
            require(&possible.ge(samples), "without replacement, each row needs a weight above 0 for every sample")?;
            // Each class waits for an exponential time with its weight as the rate, and the first to arrive are drawn.
            let time = -(-weights.rand_like()).log1p() + 1e-10;
            Ok(where_(&weights.gt(0), weights.log() - time.log(), f64::NEG_INFINITY).topk(-1, samples).1)
        })
    }
}

/// Counts the classes whose running total a uniform draw has reached.
fn with_replacement(weights: &Tensor, samples: Dim) -> Result<Tensor> {
    let (totals, classes) = (weights.cumsum(-1), weights.dim(-1));
    let total = totals.narrow(-1, -1, 1);
    let draws = total.zeros_shaped([&total.shape()[..total.rank() - 1], &[samples]].concat()).rand_like() * total;
    if samples.size()?.constant().is_some_and(|samples| samples <= MAX_COMPARED) {
        return Ok(totals.unsqueeze(-2).le(draws.unsqueeze(-1)).sum(-1).minimum(classes - 1));
    }
    let order = concat(&[totals, draws], -1).argsort(-1, Order::Ascending);
    let reached = order.uniform_like(0.0).scatter_add(-1, &order, &order.lt(classes).cumsum(-1));
    Ok(reached.narrow(-1, classes, samples).minimum(classes - 1))
}
