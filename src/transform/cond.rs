//! A branch on a tensor's value.

use super::convert::{can_pad, padded};
use super::staging::{Escape, LEARNT, Obstacle, Recording, attempt, refuse, truth, unrolled};
use crate::cell::{Parts, Return};
use crate::error::Origin;
use crate::ir::Type;
use crate::ops::Fork;
use crate::shape::guards::all_equal;
use crate::tensor::Tensor;
use crate::tensor::body::Branches;

/// Gives what `if_true` does if the one `bool` in `condition` is true, and else what `if_false` does. Only that branch
/// is computed, and only it is differentiated. The closures may assign parameters, and may return a `Result`.
///
/// Under `#[jit]` both are traced, and the graph chooses on every call. Their results must then have the same shapes,
/// types and plain values, or else the condition is read, which ends a segment. It waits for the device.
///
/// ```
/// # use sporecast::prelude::*;
/// #[jit]
/// fn clip(x: &Tensor) -> Tensor {
///     let norm = x.square().sum_all().sqrt();
///     cond(&norm.gt(1), || x / &norm, || x.clone())
/// }
///
/// assert_eq!(clip(&Tensor::full([4], 3)).to_vec::<f32>()?, [0.5; 4]);
/// assert_eq!(clip(&Tensor::full([4], 0.25)).to_vec::<f32>()?, [0.25; 4]);
/// # Ok::<(), sporecast::Error>(())
/// ```
#[track_caller]
pub fn cond<R: Return>(
    condition: &Tensor,
    if_true: impl FnOnce() -> R + Clone,
    if_false: impl FnOnce() -> R + Clone,
) -> R {
    let (origin, branch) = (Origin::of("cond"), |taken| if taken { if_true.clone()() } else { if_false.clone()() });
    Escape::run(|escape| choose(&origin, condition, &|taken| escape.parts(branch(taken))))
}

pub(super) fn choose(origin: &Origin, condition: &Tensor, branch: &dyn Fn(bool) -> Option<Parts>) -> Option<Parts> {
    let start = || Ok((truth(origin, condition)?, Fork::new(condition.device())?));
    let (condition, fork) = match origin.run(start) {
        Ok(started) => started,
        Err(error) => return refuse(error, || branch(true)),
    };
    let branch = |taken: bool| {
        let _forked = origin.resume(|| fork.enter(0));
        branch(taken)
    };
    attempt(origin, || record(origin, &condition, &branch)).or_else(|| match origin.run(|| condition.item()) {
        Ok(taken) => branch(taken).map(unrolled),
        Err(error) => refuse(error, || branch(true)),
    })
}

fn record(origin: &Origin, condition: &Tensor, branch: &dyn Fn(bool) -> Option<Parts>) -> Result<Parts, Obstacle> {
    let ((branches, parts), recording) = Recording::settled(|recording| {
        let mut first: Option<(Parts, Vec<_>)> = None;
        let branches = Branches::record(condition.device(), |taken| {
            let ([parts], values) = recording.body(&[], || Some([padded(branch(taken)?)]))?;
            // The first branch's own tensors cannot be asked once it has ended.
            let types = parts.tensors().map(|tensor| Ok((tensor.ty()?.into_owned(), tensor.device())));
            let types = types.collect::<crate::Result<Vec<_>>>()?;
            let (first, first_types) = first.get_or_insert((parts.clone(), types.clone()));
            if can_pad(first) {
                return Err(Obstacle(LEARNT));
            }
            let is_same = |((a, here), (b, there)): (&(Type, _), &(Type, _))| {
                a.dtype == b.dtype && here == there && all_equal(&a.shape, &b.shape)
            };
            if !origin.resume(|| first.is_like(&parts) && first_types.iter().zip(&types).all(is_same)) {
                return Err(Obstacle("the two branches give different shapes, types or plain values; make them alike"));
            }
            Ok([parts.to_tensors(), values].concat())
        })?;
        Ok((branches, first.unwrap_or_default().0))
    })?;
    let results = origin.run(|| branches.apply(condition))?;
    recording.publish(&results[parts.tensors().count()..])?;
    Ok(parts.with(&results))
}
