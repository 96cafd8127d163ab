//! Trading time for memory in a gradient call.

use crate::cell::state::{self, Transaction};
use crate::cell::{Parts, Return};
use crate::error::Origin;
use crate::tensor::section::Section;
use crate::tensor::tape;

/// Gives what `function` does, and keeps nothing that it computed on the way: the backward pass computes that again, with
/// the same random numbers and precision. The closure itself runs once, so it assigns parameters once.
///
/// Whatever is used afterwards must be in its result. For a cell there is
/// [`set_recompute`](crate::Construct::set_recompute).
///
/// ```
/// # use sporecast::prelude::*;
/// let slope = grad(&Tensor::zeros([]), |x| recompute(|| x.sin().exp()))?;
/// assert_eq!(slope.item::<f32>()?, 1.0);
/// # Ok::<(), sporecast::Error>(())
/// ```
#[doc(alias = "checkpoint")]
#[track_caller]
pub fn recompute<R: Return>(function: impl FnOnce() -> R) -> R {
    // Without a section the operations meet the same error.
    let Some(Ok(section)) = tape::is_listening().then(Section::start) else { return function() };
    let (origin, transaction) = (Origin::of("recompute"), Transaction::open());
    let result = function();
    let Some(parts) = result.parts() else { return result };
    let (parameters, values): (Vec<_>, Vec<_>) = transaction.into_writes().into_iter().unzip();
    let finish = || {
        parts.error().map_or(Ok(()), Err)?;
        let (results, transaction) = (section.finish(&[parts.to_tensors(), values].concat())?, Transaction::open());
        let mut assigned = parameters.iter().zip(&results[results.len() - parameters.len()..]);
        assigned.try_for_each(|(parameter, value)| state::write(parameter, value))?;
        transaction.commit().map(|()| parts.with(results))
    };
    R::from_parts(origin.run(finish).unwrap_or_else(|error| Parts { failure: Some(error), ..parts.clone() }))
}
