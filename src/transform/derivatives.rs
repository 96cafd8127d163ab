//! Derivatives of functions that give more than one number. All come from reverse mode: a pullback is linear in its
//! argument, so differentiating it once more gives forward mode.

use super::vmap;
use crate::autodiff::{pull_back, variable};
use crate::cell::{Output, Parts, Return};
use crate::error::{Error, Origin, Result, ensure};
use crate::ir::Op;
use crate::shape::guards::all_equal;
use crate::tensor::tape::{Recording, Tape};
use crate::tensor::{Tensor, make};
use std::marker::PhantomData;

/// The gradient of a function at one point, for any gradient of its result. [`vjp`] makes it.
pub struct Pullback<X, Y> {
    tape: Tape,
    x: Parts,
    y: Parts,
    types: PhantomData<fn(Y) -> X>,
}

/// Gives what `function` makes of `x`, and the way from a gradient of that to the gradient of `x`. Both may be
/// tuples or structs of tensors; those of `x` hold floats.
///
/// ```
/// # use sporecast::prelude::*;
/// let (y, pullback) = vjp(&Tensor::full([2], 3), |x| x.square())?;
/// assert_eq!(y.to_vec::<f32>()?, [9.0, 9.0]);
/// assert_eq!(pullback.call(&Tensor::from_vec(vec![1.0f32, 0.0], [2]))?.to_vec::<f32>()?, [6.0, 0.0]);
/// # Ok::<(), sporecast::Error>(())
/// ```
///
/// # Errors
/// If a tensor of `x` is not a float tensor, or the function fails.
#[track_caller]
#[expect(clippy::type_complexity, reason = "an alias would hide the pair from the reader")]
pub fn vjp<X: Output, R: Return>(
    x: &X,
    function: impl FnOnce(&X) -> R,
) -> Result<(R::Value, Pullback<X, R::Value>), R::Error> {
    let (origin, x) = (Origin::of("vjp"), Parts::of(x));
    let x = x.with(origin.run(|| x.tensors().map(|tensor| variable("vjp", tensor)).collect::<Result<Vec<_>>>())?);
    // The pullback may be differentiated or batched, which a compiled one cannot be. Under two tapes none is made.
    let _second = Recording::start(Vec::new());
    let recording = Recording::start(x.to_tensors());
    let result = function(&x.clone().build()).into_result()?;
    let (tape, y) = (recording.finish(), Parts::of(&result));
    origin.run(|| y.tensors().try_for_each(|tensor| tape.check_seen(tensor)))?;
    Ok((result, Pullback { tape, x, y, types: PhantomData }))
}

/// Pairs each tensor with the one given for it, in its type.
fn paired(primals: &Parts, given: &Parts, what: &str) -> Result<Vec<(Tensor, Tensor)>> {
    let (count, wanted) = (given.tensors().count(), primals.tensors().count());
    ensure!(count == wanted, Gradient, "there are {count} {what}s for {wanted} tensors");
    let pair = |(tensor, given): (&Tensor, &Tensor)| {
        let (wanted, ty) = (tensor.ty()?, given.ty()?);
        ensure!(all_equal(&ty.shape, &wanted.shape), Shape, "the {what} is {ty} for a tensor that is {wanted}");
        Ok((tensor.clone(), given.cast(wanted.dtype)))
    };
    primals.tensors().zip(given.tensors()).map(pair).collect()
}

fn in_types_of(parts: &Parts, gradients: Vec<Tensor>) -> Parts {
    parts.with(parts.tensors().zip(gradients).map(|(x, gradient)| gradient.cast(x.dtype())))
}

impl<X: Output, Y: Output> Pullback<X, Y> {
    /// The gradient of the argument, given that of the result. It can be called any number of times.
    ///
    /// # Errors
    /// If the shapes are not those of the result.
    #[track_caller]
    pub fn call(&self, gradient: &Y) -> Result<X> {
        let seeds = Origin::of("Pullback::call").run(|| paired(&self.y, &Parts::of(gradient), "gradient"))?;
        Ok(in_types_of(&self.x, pull_back(self.tape.clone(), &seeds)?).build())
    }

    /// How the result changes as the argument moves along `tangent`.
    fn push_forward(&self, origin: &Origin, tangent: &X) -> Result<Y> {
        let tangents = origin.run(|| paired(&self.x, &Parts::of(tangent), "tangent"))?;
        let seeds = origin.resume(|| Vec::from_iter(self.y.tensors().map(|y| (y.clone(), y.uniform_like(0.0)))));
        let recording = Recording::start(seeds.iter().map(|(_, seed)| seed.clone()).collect());
        let gradients = pull_back(self.tape.clone(), &seeds)?.into_iter();
        let seeds = Vec::from_iter(gradients.zip(tangents).map(|(gradient, (_, tangent))| (gradient, tangent)));
        Ok(in_types_of(&self.y, pull_back(recording.finish(), &seeds)?).build())
    }
}

impl<X, Y> std::fmt::Debug for Pullback<X, Y> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pullback").finish_non_exhaustive()
    }
}

/// Gives what `function` makes of `x`, and how that changes as `x` moves along `tangent`.
///
/// ```
/// # use sporecast::prelude::*;
/// let (_, slope) = jvp(&Tensor::full([2], 3), &Tensor::ones([2]), |x| x.square())?;
/// assert_eq!(slope.to_vec::<f32>()?, [6.0, 6.0]);
/// # Ok::<(), sporecast::Error>(())
/// ```
///
/// # Errors
/// As for [`vjp`], or if the tangent's shapes are not those of `x`.
#[track_caller]
pub fn jvp<X: Output, R: Return>(
    x: &X,
    tangent: &X,
    function: impl FnOnce(&X) -> R,
) -> Result<(R::Value, R::Value), R::Error> {
    let (origin, (y, pullback)) = (Origin::of("jvp"), vjp(x, function)?);
    Ok((y, pullback.push_forward(&origin, tangent)?))
}

/// One tensor like `x` for each of its elements, with a 1 there and zeros elsewhere, stacked.
fn basis(x: &Tensor) -> Result<Tensor> {
    let ty = x.ty()?;
    let positions = make(Op::Iota(ty.len()), x.device())?;
    positions.unsqueeze(1).eq(&positions).cast(ty.dtype).reshaped(ty.stacked(ty.len()).shape)
}

fn shaped_for(jacobian: &Tensor, y: &Tensor, x: &Tensor) -> Result<Tensor> {
    jacobian.reshaped(y.ty()?.shape.iter().chain(&x.ty()?.shape).cloned())
}

/// The derivative of each element of the result by each element of `x`: its axes are the result's and then those of
/// `x`. The work is that of one gradient for each element of the result, batched.
///
/// ```
/// # use sporecast::prelude::*;
/// let x = Tensor::from_vec(vec![1.0f32, 2.0], [2]);
/// assert_eq!(jacrev(&x, |x| x.square())?.to_vec::<f32>()?, [2.0, 0.0, 0.0, 4.0]);
/// assert_eq!(hessian(&x, |x| x.prod_all())?.to_vec::<f32>()?, [0.0, 1.0, 1.0, 0.0]);
/// # Ok::<(), sporecast::Error>(())
/// ```
///
/// # Errors
/// As for [`vjp`].
#[doc(alias = "jacobian")]
#[track_caller]
pub fn jacrev<L: Into<Tensor>>(x: &Tensor, function: impl FnOnce(&Tensor) -> L) -> Result<Tensor> {
    let (origin, (y, pullback)) = (Origin::of("jacrev"), vjp(x, |x| function(x).into())?);
    origin.run(|| shaped_for(&vmap(&basis(&y)?, |seed| pullback.call(&seed))?, &y, x))
}

/// As [`jacrev`], with work for each element of `x` instead: the better choice where the result is the larger.
///
/// # Errors
/// As for [`vjp`].
#[track_caller]
pub fn jacfwd<L: Into<Tensor>>(x: &Tensor, function: impl FnOnce(&Tensor) -> L) -> Result<Tensor> {
    let (origin, (y, pullback)) = (Origin::of("jacfwd"), vjp(x, |x| function(x).into())?);
    origin.run(|| {
        let columns =
            vmap(&basis(x)?, |tangent| Ok::<_, Error>(pullback.push_forward(&origin, &tangent)?.flatten(0, -1)))?;
        shaped_for(&columns.t(), &y, x)
    })
}

/// The second derivatives of `function`: its axes are the result's, and then twice those of `x`.
///
/// # Errors
/// As for [`vjp`].
#[track_caller]
pub fn hessian<L: Into<Tensor>>(x: &Tensor, function: impl FnOnce(&Tensor) -> L) -> Result<Tensor> {
    jacrev(x, |x| jacrev(x, function))
}
