//! Shows each primitive that runs to those who are debugging: the search for NaN, and the watchers of cells.

use super::{Tensor, trace};
use crate::backend::Array;
use crate::backend::observer::Observer;
use crate::dtype::DType;
use crate::error::{Origin, Result, error, warn};
use crate::ir::{Op, Unique};
use crate::thread::{Name, Part};
use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// While there are none in the process, operations pay for one load.
static WATCHES: AtomicUsize = AtomicUsize::new(0);

pub(crate) const FINDS_NAN: Part<Cell<bool>> = Part::new(Name::FindsNan);
/// Whether a lazy tensor is being made, which is no part of what happens to need it first.
pub(super) const IS_HIDDEN: Part<Cell<bool>> = Part::new(Name::IsHidden);
/// Whether gradient rules are running.
pub(crate) const IS_BACKWARD: Part<Cell<bool>> = Part::new(Name::IsBackward);

/// Makes every thread show its operations, until it is dropped.
pub(crate) struct Watch(());

impl Watch {
    pub fn start() -> Self {
        WATCHES.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        WATCHES.fetch_sub(1, Relaxed);
    }
}

pub(crate) struct Event<'a> {
    pub origin: &'a Origin,
    /// That of the primitive.
    pub name: &'a str,
    /// Those that are not quantised.
    pub operands: &'a [&'a Array],
    pub results: &'a [Array],
    pub is_backward: bool,
}

type Observe = dyn Fn(&Event) -> Result<()> + Send + Sync;

/// What [`Origin::watcher`] gives.
pub(crate) struct Watcher(pub Box<Observe>);

#[inline]
pub(crate) fn is_on() -> bool {
    WATCHES.load(Relaxed) > 0
}

#[cold]
pub(super) fn show(op: &Op, operands: &[&Array], results: &[Array]) -> Result<()> {
    let (origin, is_backward) = (&Origin::current(), IS_BACKWARD.get());
    if !computes(op) || IS_HIDDEN.get() {
        return Ok(());
    }
    let operands = &Vec::from_iter(operands.iter().copied().filter(|array| !array.ty().dtype.is_quantized()));
    if let Some(Watcher(watcher)) = origin.watcher().as_ref().and_then(|watcher| watcher.downcast_ref()) {
        watcher(&Event { origin, name: &op.name(), operands, results, is_backward })?;
    }
    if FINDS_NAN.get() && any_has_nan(results.iter())? {
        let (pass, name) = (if is_backward { "its gradient" } else { "it" }, op.name());
        return Err(match any_has_nan(operands.iter().copied())? {
            false => error!(Value, "{pass} is the first to produce NaN, in `{name}`"),
            true => error!(Value, "{pass} is the first to be given NaN, in `{name}`; look at the data and parameters"),
        });
    }
    Ok(())
}

fn computes(op: &Op) -> bool {
    !op.is_view() && !op.needs_host() && !matches!(op, Op::Fill(..) | Op::Custom(..))
}

/// Has the graph of a compiled call show a primitive to the watcher of its cell, once the call has ended.
#[cold]
pub(super) fn record(op: &Op, operands: &[&Tensor], results: &[Tensor]) -> Result<()> {
    let (origin, is_backward) = (Origin::current(), IS_BACKWARD.get());
    let is_shown = |_: &_| computes(op) && trace::is_recording_call() && !IS_HIDDEN.get();
    let Some(watcher) = origin.watcher().filter(is_shown) else { return Ok(()) };
    let operands = Vec::from_iter(operands.iter().copied().filter(|operand| !operand.is_quantized()));
    let (watcher, name, count) = (Arc::downgrade(&watcher), op.name(), operands.len());
    let identity = (watcher.as_ptr().addr(), format!("{name} {is_backward} {} {}", origin.operation, origin.location));
    let show = move |arrays: Vec<Array>| {
        let (Some(watcher), (operands, results)) = (watcher.upgrade(), arrays.split_at(count)) else { return };
        let event = Event { origin: &origin, name: &name, operands: &Vec::from_iter(operands), results, is_backward };
        if let Some(Err(error)) = watcher.downcast_ref().map(|Watcher(watcher)| watcher(&event)) {
            warn(&format!("a compiled call could not be dumped: {error}"));
        }
    };
    let (observer, shown) = (Observer { identity, show: Box::new(show) }, operands.iter().copied().chain(results));
    trace::record(&Op::Observe(Unique(Arc::new(observer))), &Vec::from_iter(shown), results[0].device())?[0].keep()
}

fn any_has_nan<'a>(arrays: impl Iterator<Item = &'a Array>) -> Result<bool> {
    for array in arrays.filter(|array| array.ty().dtype.is_float()) {
        let floats = array.device().apply(&Op::Cast(DType::F32), &[array])?[0].to_vec::<f32>()?;
        if floats.iter().any(|float| float.is_nan()) {
            return Ok(true);
        }
    }
    Ok(false)
}
