//! Runs a bound program for one call: inputs in, parameters updated, and the parts of the result out.

use super::key::{Input, Key};
use super::output::{Parts, Piece};
use super::trace::{Bound, Slot, Trace};
use crate::backend::{Array, Device};
use crate::cell::Parameter;
use crate::cell::state::{self, Locked};
use crate::dtype::Number;
use crate::error::{Error, Result, error};
use crate::ops::next_draws;
use crate::shape::Dim;
use crate::tensor::Tensor;
use crate::tensor::tape::{self, Rule};
use smallvec::SmallVec;
use std::sync::Arc;

type Outputs = SmallVec<[Tensor; 2]>;

/// `random_state` is given for the call that was traced, which has made its draws already.
pub(super) fn execute(bound: &Arc<Bound>, key: &mut Key, random_state: Option<Tensor>) -> Parts {
    match run(bound, key, random_state) {
        Ok(outputs) => result(bound.trace(), key, outputs.into_iter(), None),
        Err(error) => failed(bound.trace(), key, error),
    }
}

pub(super) fn failed(trace: &Trace, key: &Key, error: Error) -> Parts {
    result(trace, key, std::iter::repeat(Tensor::failed(error.clone())), Some(error))
}

#[inline]
fn result(trace: &Trace, key: &Key, mut tensors: impl Iterator<Item = Tensor>, failure: Option<Error>) -> Parts {
    let piece = |slot: &Slot| match slot {
        Slot::Tensor(_) => tensors.next().map(Piece::Tensor),
        Slot::Size(size) => {
            let value =
                size.evaluate(&key.sizes).ok_or_else(|| error!(Shape, "a size that the function returns overflows"));
            Some(Piece::Dim(Dim::new(value.map(Into::into))))
        }
        Slot::Parameter(input) => key.inputs[*input].parameter.clone().map(Piece::Parameter),
        Slot::Plain(piece) => Some(piece.clone()),
    };
    Parts { pieces: trace.result.iter().filter_map(piece).collect(), failure }
}

/// The array as a graph takes it, if it is not so already.
#[inline]
fn conformed(array: &Array, device: Device) -> Result<Option<Array>> {
    if array.is_row_major() && array.device() == device {
        return Ok(None);
    }
    Ok(Some(array.to(device)?.row_major()?.into_owned()))
}

fn moved(array: Array, device: Device) -> Result<Tensor> {
    Ok(Tensor::stored(if array.device() == device { array } else { array.to(device)? }))
}

fn run(bound: &Arc<Bound>, key: &mut Key, random_state: Option<Tensor>) -> Result<Outputs> {
    let trace = bound.trace();
    let tracked: Vec<_> = key.tracked.iter().map(|&index| key.inputs[index].tensor.clone()).collect();
    if trace.draws > 0 {
        let tensor = random_state.map_or_else(|| next_draws(trace.draws, trace.device), Ok)?;
        key.inputs.push(Input { tensor, parameter: None });
    }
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
        if let Some(array) = conformed(key.inputs[input].tensor.array()?, trace.device)? {
            key.substitute(input, Tensor::stored(array));
        }
    }

    let mut arrays = SmallVec::<[Array; 2]>::new();
    let input = |index: usize| key.inputs[index].tensor.array().expect("every input has just been read");
    // The parameter holds one handle and the key the other.
    let expendable = |index: usize| locked.is_some() && key.inputs[index].tensor.handles() == 2;
    bound.forward.run(&key.sizes, &input, &expendable, &mut |array| arrays.push(array))?;

    let mut arrays = arrays.into_iter();
    let mut outputs = Outputs::new();
    for slot in &trace.result {
        if let Slot::Tensor(device) = slot {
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
            let saved = arrays.len() - backward.saved;
            record(bound, key, &tracked, &outputs, arrays.skip(saved).collect())?;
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
        backward.run(&bound.sizes, &|index| all[index], &|_| false, &mut |array| arrays.push(array))?;
        arrays.into_iter().zip(&devices).map(|(array, &device)| moved(array, device).map(Some)).collect()
    };
    tape::record(|| Rule::Custom(Arc::new(pullback)), &Vec::from_iter(tracked), &results)
}
