//! Runs a bound program for one call: inputs in, parameters updated, and the parts of the result out.

use super::key::{Input, Key, Lists};
use super::trace::{Bound, Slot, Trace};
use crate::backend::{Array, Device, Late, Stop, observer};
use crate::cell::state::{self, Locked};
use crate::cell::{Parameter, Parts, Piece};
use crate::dtype::Number;
use crate::error::{Error, Result, error};
use crate::ops::{give_back_draws, next_draws};
use crate::shape::Dim;
use crate::tensor::Tensor;
use crate::tensor::tape::{self, Rule};
use smallvec::SmallVec;
use std::sync::Arc;

type Outputs = SmallVec<[Tensor; 2]>;

/// `random_state` is given for the call that was traced, which has made its draws already. There is no result if a
/// size that depends on data breaks a guard. Nothing has changed then, but for what the key has found.
pub(super) fn execute(bound: &Arc<Bound>, key: &mut Key, random_state: Option<Tensor>) -> Option<Parts> {
    let outcome = run(bound, key, random_state);
    if matches!(outcome, Err(Stop::Missed)) {
        observer::discard()
    } else {
        observer::deliver()
    }
    match outcome {
        Ok(outputs) => Some(result(bound.trace(), key, outputs.into_iter(), None)),
        Err(Stop::Failed(error)) => Some(failed(bound.trace(), key, error)),
        Err(Stop::Missed) => {
            give_back_draws(bound.trace().draws);
            None
        }
    }
}

pub(super) fn failed(trace: &Trace, key: &Key, error: Error) -> Parts {
    result(trace, key, std::iter::repeat(Tensor::failed(error.clone())), Some(error))
}

#[inline]
fn result(trace: &Trace, key: &Key, mut tensors: impl Iterator<Item = Tensor>, failure: Option<Error>) -> Parts {
    let piece = |slot: &Slot| match slot {
        Slot::Tensor(_, is_split) => tensors.next().map(|tensor| Piece::Tensor(tensor.split_if(*is_split))),
        Slot::Size(size) => {
            let symbols = if key.found.is_empty() { &key.sizes } else { &key.found };
            let value =
                size.evaluate(symbols).ok_or_else(|| error!(Shape, "a size that the function returns overflows"));
            Some(Piece::Dim(Dim::new(value.map(Into::into))))
        }
        Slot::Parameter(input) => key.inputs[*input].parameter.clone().map(Piece::Parameter),
        Slot::Plain(piece) => Some(piece.clone()),
    };
    Parts { pieces: trace.result.iter().filter_map(piece).collect(), failure }
}

/// The array as a graph takes it, if it is not so already.
#[inline]
pub(super) fn conformed(array: &Array, device: Device) -> Result<Option<Array>> {
    if array.is_row_major() && array.device() == device {
        return Ok(None);
    }
    Ok(Some(array.to(device)?.row_major()?.into_owned()))
}

fn moved(array: Array, device: Device) -> Result<Tensor> {
    Ok(Tensor::stored(if array.device() == device { array } else { array.to(device)? }))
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

fn run(bound: &Arc<Bound>, key: &mut Key, random_state: Option<Tensor>) -> Result<Outputs, Stop> {
    let trace = bound.trace();
    let tracked: Vec<_> = key.tracked.iter().map(|&index| key.inputs[index].tensor.clone()).collect();
    if trace.draws > 0 {
        let tensor = random_state.map_or_else(|| next_draws(trace.draws, trace.device), Ok)?;
        key.inputs.push(Input { tensor, parameter: None });
    }
    pack_weights(key);
    let updated: Vec<Parameter> =
        trace.updated.iter().filter_map(|&input| key.inputs[input].parameter.clone()).collect();
    let locked = (!updated.is_empty() && tracked.is_empty() && !state::in_transaction()).then(|| Locked::new(&updated));
    // Another thread may have taken a step since the key was made.
    for (&input, value) in trace.updated.iter().zip(locked.iter().flat_map(Locked::values)) {
        if key.inputs[input].tensor.identity() != value.identity() {
            key.substitute(input, value.clone());
        }
    }
    let devices: SmallVec<[Device; 8]> = trace.updated.iter().map(|&input| key.inputs[input].tensor.device()).collect();
    for input in 0..key.inputs.len() {
        let array = key.inputs[input].tensor.array()?;
        if let Some(array) = trace.is_read[input].then(|| conformed(array, trace.device)).transpose()?.flatten() {
            key.substitute(input, Tensor::stored(array));
        }
    }

    let mut arrays = SmallVec::<[Array; 2]>::new();
    let Lists { inputs, sizes, found, .. } = &mut **key;
    let mut given = SmallVec::<[&Array; 16]>::with_capacity(inputs.len());
    for input in inputs.iter() {
        given.push(input.tensor.array()?);
    }
    // The parameter holds one handle and the key the other.
    let expendable = |index: usize| locked.is_some() && inputs[index].tensor.handles() == 2;
    found.clear();
    let late = Late { guards: &trace.late_guards, found, is_silent: false };
    bound.forward.run(sizes, late, &given, &expendable, &mut |array| arrays.push(array))?;

    drop(given);

    let mut arrays = arrays.into_iter();
    let mut outputs = Outputs::new();
    for slot in &trace.result {
        if let Slot::Tensor(device, _) = slot {
            outputs.extend(arrays.next().map(|array| moved(array, *device).into()));
        }
    }
    if outputs.is_empty() {
        // No result is there to carry what a kernel finds later.
        arrays.as_slice().iter().try_for_each(Array::check_fault)?;
    }
    if !updated.is_empty() {
        let values = devices
            .into_iter()
            .zip(&mut arrays)
            .map(|(device, array)| moved(array, device))
            .collect::<Result<Vec<_>>>()?;
        match locked {
            Some(locked) => locked.replace(values),
            None => {
                let write = |(own, value): (&Parameter, Tensor)| Ok((own.clone(), state::succeeding(own, value)?));
                state::publish(updated.iter().zip(values).map(write).collect::<Result<_>>()?)?;
            }
        }
    }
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
        let late = Late { guards: &[], found: &mut found.clone(), is_silent: false };
        let outcome = backward.run(&bound.sizes, late, &all, &|_| false, &mut |array| arrays.push(array));
        observer::deliver();
        if let Err(Stop::Failed(error)) = outcome {
            return Err(error);
        }
        arrays.into_iter().zip(&devices).map(|(array, &device)| moved(array, device).map(Some)).collect()
    };
    tape::record(|| Rule::Custom(Arc::new(pullback)), &Vec::from_iter(tracked), &results)
}
