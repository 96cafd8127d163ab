//! Runs a call's graph: inputs in, parameters updated, and the results out.

use super::compare;
use super::key::{Input, Key, Lists};
use super::trace::{Bound, Trace};
use crate::backend::{Array, Device, Late, observer};
use crate::cell::Parameter;
use crate::cell::state::{self, Locked};
use crate::dtype::Number;
use crate::error::Result;
use crate::ir::Value;
use crate::shape::guards::Guard;
use crate::tensor::Tensor;
use crate::tensor::tape::{self, Rule};
use crate::tensor::trace::Recorded;
use smallvec::SmallVec;
use std::borrow::Cow;
use std::sync::Arc;

pub(super) type Outputs = SmallVec<[Tensor; 2]>;

/// The array as a graph takes it, if it is not so already.
#[inline]
pub(super) fn conformed(array: &Array, device: Device) -> Result<Option<Array>> {
    if array.is_row_major() && array.device() == device {
        return Ok(None);
    }
    Ok(Some(array.to(device)?.row_major()?.into_owned()))
}

/// The inputs of a graph that updates none.
pub(super) fn arrays_for<'a>(
    trace: &Trace,
    inputs: impl IntoIterator<Item = &'a Tensor>,
) -> Result<Vec<Cow<'a, Array>>> {
    let array = |(tensor, is_read): (&'a Tensor, &bool)| {
        let array = tensor.array()?;
        Ok(is_read
            .then(|| conformed(array, trace.device))
            .transpose()?
            .flatten()
            .map_or(Cow::Borrowed(array), Cow::Owned))
    };
    inputs.into_iter().zip(&trace.is_read).map(array).collect()
}

#[inline]
pub(super) fn moved(array: Array, device: Device) -> Result<Tensor> {
    Ok(Tensor::stored(if array.device() == device { array } else { array.to(device)? }))
}

/// Runs a segment that ends at a cut.
pub(super) fn run_segment(bound: &Bound, recorded: &mut Recorded) -> Result<Vec<Array>> {
    let (trace, mut outputs) = (bound.trace(), Vec::new());
    let kept = trace.arranged(recorded.fetch(&trace.kept));
    let inputs = || recorded.inputs[..trace.roles.len() - kept.len()].iter().chain(&kept);
    let _attempt = compare::if_asked(bound, || inputs().cloned().collect(), &recorded.found)?;
    let (arrays, late) =
        (arrays_for(trace, inputs())?, Late { found: &mut recorded.found, is_silent: false, guards: &[] });
    let arrays = Vec::from_iter(arrays.iter().map(|array| &**array));
    let outcome = bound.forward.run(&bound.sizes, late, &arrays, &|_| false, &mut |array| outputs.push(array));
    observer::deliver();
    outcome.map(|()| outputs)
}

/// Lets weights that the kernels keep packing anew be replaced by their packed form. That is one at a time, so that a
/// model is never held twice.
#[inline]
fn pack_weights(key: &mut Key) {
    for index in 0..key.inputs.len() {
        if let Input { tensor, parameter: Some(parameter) } = &key.inputs[index]
            && tensor.array().is_ok_and(Array::wants_packing)
            && !tape::is_tracked(tensor)
            && let Some(packed) = state::pack(parameter, tensor)
        {
            key.substitute(index, packed);
        }
    }
}

/// The parameters that a call assigns.
pub(super) struct Updates<'a> {
    parameters: &'a [Parameter],
    /// Inside a transaction or a gradient call they are not locked.
    locked: Option<Locked<'a>>,
    /// Whether another thread has changed one since the call began.
    pub are_stale: bool,
}

impl<'a> Updates<'a> {
    /// Gives `work` these inputs' parameters, whose latest values the key then has.
    #[inline]
    pub fn with<R>(
        key: &mut Key,
        inputs: impl Iterator<Item = usize> + Clone,
        work: impl FnOnce(&mut Key, Updates) -> R,
    ) -> R {
        let parameters = Vec::from_iter(inputs.clone().filter_map(|input| key.inputs[input].parameter.clone()));
        if parameters.is_empty() {
            return work(key, Updates { parameters: &[], locked: None, are_stale: false });
        }
        let generators = state::generators(&mut parameters.iter());
        let _draws = Vec::from_iter(generators.into_iter().map(Parameter::hold_draws));
        let locked = (key.tracked.is_empty() && !state::in_transaction()).then(|| Locked::new(&parameters));
        let (mut values, mut are_stale) = (locked.iter().flat_map(Locked::values), false);
        for (input, parameter) in inputs.zip(&parameters) {
            let value = values
                .next()
                .map(Cow::Borrowed)
                .or_else(|| parameter.is_random_state().then(|| Cow::Owned(parameter.value())));
            if let Some(value) = value.filter(|value| value.identity() != key.inputs[input].tensor.identity()) {
                key.substitute(input, value.into_owned());
                are_stale = true;
            }
        }
        drop(values);
        work(key, Updates { parameters: &parameters, locked, are_stale })
    }

    #[inline]
    pub fn commit(self, values: Vec<Tensor>) -> Result<()> {
        match self.locked {
            Some(locked) => locked.replace(values),
            None if values.is_empty() => {}
            None => {
                let write = |(parameter, value): (&Parameter, Tensor)| {
                    Ok((parameter.clone(), state::succeeding(parameter, value)?))
                };
                state::publish(self.parameters.iter().zip(values).map(write).collect::<Result<_>>()?)?;
            }
        }
        Ok(())
    }
}

/// Computes values again from the key's inputs, because those have changed.
pub(super) fn recompute(recorded: &mut Recorded, key: &Key, values: &[Value]) -> Vec<Tensor> {
    recorded.inputs = key.inputs.iter().map(|input| input.tensor.clone()).collect();
    recorded.forget(|_| false);
    recorded.fetch(values)
}

/// Runs the graph that ends a call. `recorded` has what earlier segments have kept, `guards` are those on late sizes that no code has
/// checked, and `place` makes a tensor of each result.
#[inline]
pub(super) fn execute(
    bound: &Arc<Bound>,
    key: &mut Key,
    mut recorded: Option<&mut Recorded>,
    guards: &[Guard],
    place: &mut dyn FnMut(Array) -> Result<Tensor>,
) -> Result<Outputs> {
    let trace = bound.trace();
    let (mut tracked, mut kept) = (Vec::new(), Vec::new());
    key.tracked.iter().for_each(|&index| tracked.push(key.inputs[index].tensor.clone()));
    if let Some(recorded) = recorded.as_mut().filter(|_| !trace.kept.is_empty()) {
        kept = trace.arranged(recorded.fetch(&trace.kept));
    }
    let inputs = || key.inputs.iter().map(|input| &input.tensor).chain(&kept).cloned().collect();
    let _attempt = compare::if_asked(bound, inputs, if key.found.is_empty() { &key.sizes } else { &key.found })?;
    if let Some(recorded) = &mut recorded {
        // Whatever else holds a parameter's value keeps it from being updated in place.
        recorded.release();
    }
    pack_weights(key);
    if trace.updated.is_empty() && trace.backward.is_none() && trace.results > 0 && key.mark == 0 {
        let arrays = run(bound, key, &kept, guards, false);
        observer::deliver();
        let mut outputs = Outputs::new();
        for array in arrays?.into_iter().take(trace.results) {
            outputs.push(place(array)?);
        }
        return Ok(outputs);
    }
    let outcome = Updates::with(key, trace.updated.iter().map(|(input, _)| *input), |key, updates| {
        if let Some(recorded) = recorded.filter(|_| updates.are_stale && !kept.is_empty()) {
            kept = trace.arranged(recompute(recorded, key, &trace.kept));
        }
        let mut arrays = run(bound, key, &kept, guards, updates.locked.is_some())?.into_iter();
        let mut outputs = Outputs::new();
        for array in arrays.by_ref().take(trace.results) {
            outputs.push(place(array)?);
        }
        if outputs.is_empty() {
            // No result is there to carry what a kernel finds later.
            arrays.as_slice().iter().try_for_each(Array::check_fault)?;
        }
        let values = trace.updated.iter().zip(&mut arrays).map(|((_, device), array)| moved(array, *device));
        updates.commit(values.collect::<Result<_>>()?).map(|()| (outputs, arrays))
    });
    observer::deliver();
    let (outputs, arrays) = outcome?;
    match &trace.backward {
        Some(backward) => {
            let others = arrays.len() - backward.means.len() - backward.saved;
            let mut arrays = arrays.skip(others);
            let divisors = Vec::from_iter(arrays.by_ref().take(backward.means.len()));
            record(bound, key, &tracked, &outputs, arrays.collect())?;
            for (&index, divisor) in backward.means.iter().zip(divisors) {
                tape::record_mean(&outputs[index], || tape::Mean { divisor: Tensor::stored(divisor), terms: None });
            }
        }
        None if key.mark != 0 && tape::depth() == 0 => tape::pass_on(key.mark, &outputs),
        None => {}
    }
    Ok(outputs)
}

#[inline(always)]
fn run(
    bound: &Bound,
    key: &mut Key,
    kept: &[Tensor],
    guards: &[Guard],
    is_locked: bool,
) -> Result<SmallVec<[Array; 2]>> {
    let (trace, mut arrays) = (bound.trace(), SmallVec::new());
    for input in 0..key.inputs.len() {
        let array = key.inputs[input].tensor.array()?;
        if trace.is_read[input]
            && let Some(array) = conformed(array, trace.device)?
        {
            key.substitute(input, Tensor::stored(array));
        }
    }
    let conform = |tensor: &Tensor| {
        tensor.array().and_then(|array| Ok(conformed(array, trace.device)?.unwrap_or_else(|| array.clone())))
    };
    let kept = if kept.is_empty() { Vec::new() } else { kept.iter().map(conform).collect::<Result<_>>()? };
    let Lists { inputs, sizes, found, .. } = &mut **key;
    let mut given = SmallVec::<[&Array; 16]>::with_capacity(inputs.len() + kept.len());
    for input in inputs.iter() {
        given.push(input.tensor.array()?);
    }
    kept.iter().for_each(|array| given.push(array));
    // The parameter holds one handle and the key the other.
    let expendable = |index: usize| is_locked && inputs.get(index).is_some_and(|input| input.tensor.handles() == 2);
    let late = Late { found, is_silent: false, guards };
    bound.forward.run(sizes, late, &given, &expendable, &mut |array| arrays.push(array))?;
    Ok(arrays)
}

/// Tells the gradient call around this one that the backward program leads from the results to the `tracked` inputs.
fn record(bound: &Arc<Bound>, key: &Key, tracked: &[Tensor], outputs: &[Tensor], saved: Vec<Array>) -> Result<()> {
    let seeded = bound.trace().backward.iter().flat_map(|backward| &backward.seeded);
    let results: Vec<_> = seeded.map(|&index| outputs[index].clone()).collect();
    let inputs = key.inputs.iter().map(|input| input.tensor.array().cloned()).collect::<Result<Vec<_>>>()?;
    let types = results.iter().map(|result| Ok(result.array()?.ty().clone())).collect::<Result<Vec<_>>>()?;
    let (bound, devices): (_, Vec<_>) = (bound.clone(), tracked.iter().map(Tensor::device).collect());
    let found = key.found.clone();
    let pullback = move |gradients: &[Option<Tensor>]| {
        let device = bound.trace().device;
        let seed = |(gradient, ty): (&Option<Tensor>, &crate::ir::Type)| match gradient
            .as_ref()
            .map(Tensor::array)
            .transpose()?
        {
            Some(array) => Ok(conformed(array, device)?.unwrap_or_else(|| array.clone())),
            None => Array::filled(device, Number::Int(0), ty.clone()),
        };
        let seeds = gradients.iter().zip(&types).map(seed).collect::<Result<Vec<_>>>()?;
        let (all, mut arrays): (Vec<_>, _) = (inputs.iter().chain(&seeds).chain(&saved).collect(), Vec::new());
        let backward = bound.backward(&Vec::from_iter(gradients.iter().map(Option::is_some)))?;
        let late = Late { found: &mut found.clone(), is_silent: false, guards: &[] };
        let outcome = backward.run(&bound.sizes, late, &all, &|_| false, &mut |array| arrays.push(array));
        observer::deliver();
        outcome?;
        arrays.into_iter().zip(&devices).map(|(array, &device)| moved(array, device).map(Some)).collect()
    };
    tape::record(|| Rule::Custom(Arc::new(pullback)), &Vec::from_iter(tracked), &results)
}
