//! Gradients that the user gives.

use crate::cell::{Output, Parts, Return};
use crate::error::{Origin, Result, ensure, error};
use crate::ir::{Op, Unique};
use crate::shape::guards::all_equal;
use crate::tensor::tape::CustomRule;
use crate::tensor::trace;
use crate::tensor::{Tensor, apply_all};
use std::sync::Arc;

/// Gives what `forward` makes of `inputs`, with a gradient of your own. `backward` takes the inputs, the output and
/// the output's gradient, and gives the gradients of the inputs. Call it in `construct` to give a cell its own.
///
/// Whatever needs a gradient must be among the inputs, the values of parameters included. If `backward` is made of
/// tensor operations, it is compiled, batched and differentiated again like any other code.
///
/// ```
/// # use sporecast::prelude::*;
/// // Rounds, and lets the gradient straight through.
/// let quantize = |x: &Tensor| bprop(x, |x| x.round(), |_x, _y, gradient| gradient.clone());
/// assert_eq!(grad(&Tensor::full([], 2.4), |x| quantize(x).square())?.item::<f32>()?, 4.0);
/// # Ok::<(), sporecast::Error>(())
/// ```
#[doc(alias = "custom_vjp")]
#[track_caller]
pub fn bprop<X: Output + 'static, R: Return, G: Return<Value = X, Error = crate::Error>>(
    inputs: &X,
    forward: impl FnOnce(&X) -> R,
    backward: impl Fn(&X, &R::Value, &R::Value) -> G + Send + Sync + 'static,
) -> R
where
    R::Value: 'static,
{
    let (origin, inputs) = (Origin::of("bprop"), Parts::of(inputs));
    let result = forward(&origin.resume(|| inputs.with(inputs.tensors().map(Tensor::stop_gradient))).build());
    let Some(outputs) = result.parts() else { return result };
    let backward = move |[x, y, gradient]: [Parts; 3]| {
        Ok(Parts::of(&backward(&x.build(), &y.build(), &gradient.build()).into_result()?))
    };
    R::from_parts(match origin.run(|| attach(&inputs, &outputs, Box::new(backward))) {
        Ok(results) => outputs.with(results),
        Err(error) => Parts { failure: Some(error), ..outputs },
    })
}

type Backward = dyn Fn([Parts; 3]) -> Result<Parts> + Send + Sync;

/// The same tensors, whose gradients pass through `change`.
pub(crate) fn intercept(parts: Parts, change: impl Fn(Parts) -> Parts + Send + Sync + 'static) -> Parts {
    let (same, backward) =
        (parts.with(parts.tensors().map(Tensor::stop_gradient)), move |[_, _, parts]: [Parts; 3]| Ok(change(parts)));
    attach(&parts, &same, Box::new(backward))
        .map_or_else(|error| Parts { failure: Some(error), ..same }, |tensors| parts.with(tensors))
}

fn attach(inputs: &Parts, outputs: &Parts, backward: Box<Backward>) -> Result<Vec<Tensor>> {
    let Some(device) = outputs.tensors().next().map(Tensor::device) else { return Ok(Vec::new()) };
    // The rule lives as long as the graph, and must not keep this call's tensors.
    let [x, y] = [inputs, outputs].map(|parts| parts.with(std::iter::repeat(Tensor::failed(error!(Gradient, "")))));
    let rule = move |inputs: &[Tensor], outputs: &[Tensor], gradients: &[Tensor]| {
        ensure!(!trace::defers_rule(), Compile, "`backward` runs only when the gradient is asked for");
        let given = backward([x.with(inputs), y.with(outputs), y.with(gradients)])?.to_tensors();
        ensure!(
            given.len() == inputs.len(),
            Gradient,
            "`backward` gives {} gradients for {} inputs",
            given.len(),
            inputs.len()
        );
        let fitted = |(gradient, input): (&Tensor, &Tensor)| {
            let (ty, wanted) = (gradient.ty()?, input.ty()?);
            ensure!(
                all_equal(&ty.shape, &wanted.shape),
                Gradient,
                "`backward` gives {ty} for an input that is {wanted}"
            );
            Ok(gradient.cast(wanted.dtype))
        };
        given.iter().zip(inputs).map(fitted).collect()
    };
    let op = Op::Custom(outputs.tensors().count(), Unique(Arc::new(CustomRule(Box::new(rule)))));
    Ok(apply_all(op, &Vec::from_iter(outputs.tensors().chain(inputs.tensors())), device)?.into_vec())
}
