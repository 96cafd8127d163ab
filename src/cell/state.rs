//! How parameters are read and written. Writes inside a [`Transaction`] are seen by their own thread alone until it
//! commits, so a step that fails changes nothing, and a trace can collect its writes as outputs.

use super::Parameter;
use super::flag::{Flag, Holder};
use crate::error::Result;
use crate::ir::Op;
use crate::shape::guards::current_trace;
use crate::tensor::{Tensor, apply, tape, trace};
use crate::thread::{Name, Part};
use indexmap::IndexMap;
use parking_lot::RwLockWriteGuard;
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

const LEVELS: Part<RefCell<Vec<Level>>> = Part::new(Name::Transactions);
const STRANGERS: Part<RefCell<Option<Vec<Holder>>>> = Part::new(Name::CapturedParameters);

/// Counts the times that parameters have changed.
static COMMITS: AtomicU64 = AtomicU64::new(0);

/// The parameters and flags as a trace's cache key saw them, by identity.
#[derive(Default)]
pub(crate) struct Snapshot {
    pub values: FxHashMap<usize, Tensor>,
    pub flags: FxHashMap<usize, bool>,
}

#[derive(Default)]
struct Level {
    snapshot: Snapshot,
    /// By identity, in the order of their first writes. Their values are in the snapshot.
    written: IndexMap<usize, Parameter, FxBuildHasher>,
}

impl Level {
    fn write(&mut self, parameter: &Parameter, value: Tensor) {
        self.snapshot.values.insert(parameter.identity(), value);
        self.written.entry(parameter.identity()).or_insert_with(|| parameter.clone());
    }
}

/// Dropping it undoes its writes. Transactions nest.
pub(crate) struct Transaction {
    depth: usize,
}

impl Transaction {
    pub fn open() -> Self {
        Self::over(Snapshot::default())
    }

    pub fn over(snapshot: Snapshot) -> Self {
        LEVELS.with_borrow_mut(|levels| {
            levels.push(Level { snapshot, ..Level::default() });
            Self { depth: levels.len() - 1 }
        })
    }

    pub fn into_writes(self) -> Vec<(Parameter, Tensor)> {
        let Level { snapshot, written } = LEVELS.with_borrow_mut(|levels| levels.remove(self.depth));
        written.into_iter().map(|(identity, parameter)| (parameter, snapshot.values[&identity].clone())).collect()
    }

    pub fn commit(self) -> Result<()> {
        publish(self.into_writes())
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        LEVELS.with_borrow_mut(|levels| levels.truncate(self.depth));
    }
}

#[inline]
pub(crate) fn in_transaction() -> bool {
    LEVELS.with_borrow(|levels| !levels.is_empty())
}

#[inline]
pub(super) fn read(parameter: &Parameter) -> Tensor {
    let pending = |level: &Level| level.snapshot.values.get(&parameter.identity()).cloned();
    LEVELS.with_borrow(|levels| levels.iter().rev().find_map(pending)).unwrap_or_else(|| {
        if current_trace().is_some() {
            meet(Holder::Parameter(parameter.clone()));
        }
        parameter.slot().read().clone()
    })
}

fn meet(stranger: Holder) {
    STRANGERS.with_borrow_mut(|strangers| strangers.as_mut().map(|strangers| strangers.push(stranger)));
}

/// Runs traced code, and also gives the parameters and modes that it used and was not given.
pub(crate) fn with_strangers<R>(work: impl FnOnce() -> R) -> (R, Vec<Holder>) {
    struct Listening;
    impl Drop for Listening {
        fn drop(&mut self) {
            STRANGERS.set(None);
        }
    }
    let _listening = (STRANGERS.set(Some(Vec::new())), Listening);
    (work(), STRANGERS.take().unwrap_or_default())
}

/// `value` has the parameter's shape and type.
pub(crate) fn write(parameter: &Parameter, value: &Tensor) -> Result<()> {
    let value = value.stop_gradient();
    value.keep()?;
    // A new handle, which is split only if the parameter is.
    let value = match current_trace() {
        Some(_) => trace::relabel(&value, value.device())?,
        None => Tensor::stored(value.array()?.row_major()?.into_owned()),
    };
    publish(vec![(parameter.clone(), succeeding(parameter, value)?)])
}

/// The parameter's next value, whose gradient counts for the parameter as that of the present one does.
pub(crate) fn succeeding(parameter: &Parameter, next: Tensor) -> Result<Tensor> {
    let present = read(parameter);
    let is_followed = tape::may_be_differentiated(&present) && present.device() == next.device();
    if is_followed { apply(Op::StopGradient, &[&next, &present]) } else { Ok(next) }
}

/// Hands writes to the innermost transaction, or else to every thread, all at once.
pub(crate) fn publish(writes: Vec<(Parameter, Tensor)>) -> Result<()> {
    if in_transaction() {
        let into_last = |levels: &mut Vec<Level>| {
            levels.last_mut().map(|last| writes.into_iter().for_each(|(own, value)| last.write(&own, value)))
        };
        LEVELS.with_borrow_mut(into_last);
    } else if !writes.is_empty() {
        writes.iter().try_for_each(|(_, value)| value.array()?.wait())?;
        let (parameters, values): (Vec<_>, Vec<_>) = writes.into_iter().unzip();
        Locked::new(&parameters).replace(values);
    }
    Ok(())
}

/// The positions of parameters in the one order in which any thread locks them.
fn lock_order(parameters: &[Parameter]) -> Vec<usize> {
    let mut order: Vec<_> = (0..parameters.len()).collect();
    order.sort_unstable_by_key(|&position| parameters[position].identity());
    order
}

fn lock_all<'a, G>(parameters: &'a [Parameter], lock: impl Fn(&'a Parameter) -> G) -> impl Iterator<Item = G> {
    let mut guards: Vec<_> = parameters.iter().map(|_| None).collect();
    lock_order(parameters).into_iter().for_each(|position| guards[position] = Some(lock(&parameters[position])));
    guards.into_iter().flatten()
}

/// Distinct parameters that no other thread can read or write for now.
pub(crate) struct Locked<'a> {
    parameters: &'a [Parameter],
    guards: Vec<RwLockWriteGuard<'a, Tensor>>,
}

impl<'a> Locked<'a> {
    pub fn new(parameters: &'a [Parameter]) -> Self {
        Self { parameters, guards: lock_all(parameters, |parameter| parameter.slot().write()).collect() }
    }

    pub fn values(&self) -> impl Iterator<Item = &Tensor> {
        self.guards.iter().map(|guard| &**guard)
    }

    pub fn replace(mut self, values: impl IntoIterator<Item = Tensor>) {
        for ((parameter, guard), value) in self.parameters.iter().zip(&mut self.guards).zip(values) {
            parameter.note_type_of(&value);
            **guard = value;
        }
        COMMITS.fetch_add(1, SeqCst);
    }
}

/// Packs a parameter's `value` in its place, unless it has changed meanwhile, and gives the new one.
#[cold]
pub(crate) fn pack(parameter: &Parameter, value: &Tensor) -> Option<Tensor> {
    let locked = Locked::new(std::slice::from_ref(parameter));
    let present = locked.values().find(|present| present.identity() == value.identity())?;
    let packed = Tensor::stored(present.array().ok()?.packed()?);
    locked.replace([packed.clone()]);
    Some(packed)
}

/// If this is the same before and after reading several parameters, their values belong together.
#[inline]
pub(crate) fn commits() -> u64 {
    COMMITS.load(SeqCst)
}

/// The values of distinct parameters at one moment.
pub(crate) fn read_together(parameters: &[Parameter]) -> Vec<Tensor> {
    if in_transaction() {
        return parameters.iter().map(read).collect();
    }
    let guards: Vec<_> = lock_all(parameters, |parameter| parameter.slot().read()).collect();
    guards.iter().map(|guard| Tensor::clone(guard)).collect()
}

/// Whether the cache key of the trace under way has the flag. If not, a compiled closure adds it to its captures.
pub(super) fn is_in_key(flag: &Flag, holder: impl FnOnce() -> Holder) -> bool {
    let has_flag = |level: &Level| level.snapshot.flags.contains_key(&flag.identity());
    let is_in_key = LEVELS.with_borrow(|levels| levels.iter().any(has_flag));
    if !is_in_key {
        meet(holder());
    }
    is_in_key
}

/// In a trace, the flag's position as the cache key has it. Setting it to another breaks the trace, and so does any
/// use of a flag that is not in the key.
#[inline]
pub(super) fn traced_flag(flag: &Flag, new: Option<bool>, holder: impl FnOnce() -> Holder) -> Option<bool> {
    current_trace()?;
    LEVELS.with_borrow_mut(|levels| {
        let Some(known) = levels.iter_mut().rev().find_map(|level| level.snapshot.flags.get_mut(&flag.identity()))
        else {
            trace::break_here("it uses a cell that is not among its arguments; pass it in, or make it a field");
            meet(holder());
            return None;
        };
        if let Some(new) = new.filter(|new| new != known) {
            trace::break_here("it changes the training mode or `requires_grad`; change it before the call");
            *known = new;
        }
        Some(*known)
    })
}
