//! How parameters are read and written. Writes inside a [`Transaction`] are seen by their own thread alone until it
//! commits, so a step that fails changes nothing, and a trace can collect its writes as outputs.

use super::flag::{Flag, Holder};
use super::{Argument, Item, Parameter, walk};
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

/// Counts the times that parameters have changed.
static COMMITS: AtomicU64 = AtomicU64::new(0);

/// An input of a compiled call: a tensor, or the value of a parameter.
pub(crate) struct Input {
    pub tensor: Tensor,
    pub parameter: Option<Parameter>,
}

/// The parameters and flags as a trace's cache key saw them, by identity.
#[derive(Default)]
pub(crate) struct Snapshot {
    pub values: FxHashMap<usize, Tensor>,
    pub flags: FxHashMap<usize, bool>,
    /// What a compiled call's key lends it while the code runs. `values` go before these.
    pub inputs: Vec<Input>,
    pub positions: FxHashMap<usize, usize>,
}

impl Snapshot {
    /// For a trace of a cell by itself: its flags as they are, and these values of its parameters.
    pub fn of(cell: &dyn Argument, parameters: &[Parameter], values: &[Tensor]) -> Self {
        let values = parameters.iter().map(Parameter::identity).zip(values.iter().cloned()).collect();
        let mut flags = FxHashMap::default();
        walk(cell, &mut |item| match item {
            Item::Mode(mode) => _ = flags.insert(mode.0.identity(), mode.is_training()),
            Item::Settings(settings) => _ = flags.insert(settings.0.identity(), false),
            Item::Parameter(parameter) => _ = flags.insert(parameter.flag().identity(), parameter.requires_grad()),
            _ => {}
        });
        Self { values, flags, ..Self::default() }
    }

    #[inline]
    fn find(&self, identity: usize) -> Option<&Tensor> {
        self.values.get(&identity).or_else(|| Some(&self.inputs[*self.positions.get(&identity)?].tensor))
    }
}

#[derive(Default)]
struct Level {
    snapshot: Snapshot,
    /// By identity, in the order of their first writes. Their values are in the snapshot.
    written: IndexMap<usize, Parameter, FxBuildHasher>,
    pins: Option<Pins>,
}

/// What a transaction has read beyond its first snapshot.
#[derive(Default)]
pub(crate) struct Pins {
    /// Each keeps the value that it had when it was first read.
    pub parameters: Vec<(Parameter, Tensor)>,
    /// If they are wanted.
    pub flags: Option<Vec<Holder>>,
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

    #[inline(never)]
    pub fn over(snapshot: Snapshot) -> Self {
        Self::start(Level { snapshot, ..Level::default() })
    }

    /// One that notes whatever else is read. Unless it `wants_flags`, a trace inside sees flags as they are.
    #[inline]
    pub fn pinning(snapshot: Snapshot, wants_flags: bool) -> Self {
        let pins = Some(Pins { parameters: Vec::new(), flags: wants_flags.then(Vec::new) });
        Self::start(Level { snapshot, pins, ..Level::default() })
    }

    #[inline]
    fn start(level: Level) -> Self {
        LEVELS.with_borrow_mut(|levels| {
            levels.push(level);
            Self { depth: levels.len() - 1 }
        })
    }

    pub fn into_writes(self) -> Vec<(Parameter, Tensor)> {
        self.close().0
    }

    /// Gives its writes, its pins, and its snapshot's memory.
    #[inline]
    pub fn close(self) -> (Vec<(Parameter, Tensor)>, Pins, Snapshot) {
        let Level { mut snapshot, written, pins } = LEVELS.with_borrow_mut(|levels| levels.remove(self.depth));
        let write = |(identity, parameter)| (parameter, snapshot.values[&identity].clone());
        let writes = if written.is_empty() { Vec::new() } else { written.into_iter().map(write).collect() };
        snapshot.values.clear();
        snapshot.flags.clear();
        (writes, pins.unwrap_or_default(), snapshot)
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

/// Whether a transaction under way has assigned the parameter.
pub(crate) fn is_written(parameter: &Parameter) -> bool {
    LEVELS.with_borrow(|levels| levels.iter().any(|level| level.written.contains_key(&parameter.identity())))
}

#[inline]
pub(super) fn read(parameter: &Parameter) -> Tensor {
    let identity = parameter.identity();
    let (value, is_new) = LEVELS.with_borrow_mut(|levels| {
        let pending = levels
            .iter()
            .enumerate()
            .rev()
            .find_map(|(depth, level)| Some((depth + 1, level.snapshot.find(identity)?.clone())));
        let ((above, value), mut is_new) = (pending.unwrap_or_else(|| (0, parameter.slot().read().clone())), false);
        for Level { snapshot, pins, .. } in &mut levels[above..] {
            if let Some(pins) = pins {
                snapshot.values.insert(identity, value.clone());
                pins.parameters.push((parameter.clone(), value.clone()));
                is_new = true;
            }
        }
        (value, is_new)
    });
    if is_new {
        trace::add_parameter(&value);
    }
    value
}

/// The input of the compiled call under way that the parameter is, unless it has been given another value since.
#[inline]
pub(super) fn input_of(parameter: &Parameter) -> Option<usize> {
    let identity = parameter.identity();
    LEVELS.with_borrow(|levels| {
        let mut unwritten = levels.iter().rev().take_while(|level| !level.snapshot.values.contains_key(&identity));
        let call = unwritten.find(|level| level.pins.is_some())?;
        call.snapshot.positions.get(&identity).copied()
    })
}

/// Runs `work` while parameters seem, to this thread, to have these values. What it assigns is kept.
pub(crate) fn with_values<'a, R>(
    values: impl IntoIterator<Item = (&'a Parameter, Tensor)>,
    work: impl FnOnce() -> Result<R>,
) -> Result<R> {
    let values = values.into_iter().map(|(parameter, value)| (parameter.identity(), value)).collect();
    let transaction = Transaction::over(Snapshot { values, ..Snapshot::default() });
    let result = work()?;
    transaction.into_writes().iter().try_for_each(|(parameter, value)| parameter.assign(value))?;
    Ok(result)
}

/// Runs `work` in a transaction and commits that. If another thread has meanwhile changed a parameter that it assigns, it
/// runs again while those are locked. So no update is lost.
pub(crate) fn atomically(work: impl Fn() -> Result<()>) -> Result<()> {
    if in_transaction() {
        let transaction = Transaction::open();
        return work().and_then(|()| transaction.commit());
    }
    let attempt = |values| {
        let transaction = Transaction::pinning(Snapshot { values, ..Snapshot::default() }, false);
        work()?;
        let (writes, pins, _) = transaction.close();
        writes.iter().try_for_each(|(_, value)| value.array()?.wait())?;
        let read =
            FxHashMap::from_iter(pins.parameters.into_iter().map(|(parameter, value)| (parameter.identity(), value)));
        Ok::<((Vec<_>, Vec<_>), _), crate::Error>((writes.into_iter().unzip(), read))
    };
    loop {
        let ((parameters, mut values), mut read) = attempt(FxHashMap::default())?;
        let locked = Locked::new(&parameters);
        let present = || parameters.iter().map(Parameter::identity).zip(locked.values());
        if present().any(|(identity, value)| read.get(&identity).is_some_and(|old| old.identity() != value.identity()))
        {
            read.extend(present().map(|(identity, value)| (identity, value.clone())));
            let ((assigned, new), _) = attempt(read)?;
            if assigned != parameters {
                continue;
            }
            values = new;
        }
        locked.replace(values);
        return Ok(());
    }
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

/// Hands writes to the innermost transaction, or else to every thread, all at once. A generator that has drawn moves on for
/// every thread in any case, or others would draw the same.
pub(crate) fn publish(mut writes: Vec<(Parameter, Tensor)>) -> Result<()> {
    if in_transaction() {
        for (generator, state) in
            writes.extract_if(.., |(parameter, _)| parameter.is_random_state() && current_trace().is_none())
        {
            Locked::new(&[generator]).replace([state]);
        }
        let into_last = |levels: &mut Vec<Level>| {
            levels
                .last_mut()
                .map(|last| writes.into_iter().for_each(|(parameter, value)| last.write(&parameter, value)))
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
    let mut order = Vec::from_iter(parameters.iter().map(Parameter::identity).zip(0..));
    order.sort_unstable();
    order.into_iter().map(|(_, position)| position).collect()
}

/// The generators among these parameters, in the one order in which any thread waits for them.
pub(crate) fn generators<'a>(parameters: &mut dyn Iterator<Item = &'a Parameter>) -> Vec<&'a Parameter> {
    let mut generators = Vec::from_iter(parameters.filter(|parameter| parameter.is_random_state()));
    generators.sort_unstable_by_key(|generator| generator.identity());
    generators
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
            parameter.note_new_value(&value);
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

/// Whether the trace under way keeps a list of the flags that it meets beyond its key.
#[inline]
pub(super) fn wants_flags() -> bool {
    LEVELS.with_borrow(|levels| {
        levels.iter().rev().find_map(|level| level.pins.as_ref()).is_some_and(|pins| pins.flags.is_some())
    })
}

/// Whether the trace under way may depend on the flag: its key has it, or it is that of a compiled call, which checks what comes
/// of it or notes it.
#[inline]
pub(super) fn is_in_key(flag: &Flag, holder: impl FnOnce() -> Holder) -> bool {
    LEVELS.with_borrow_mut(|levels| {
        for Level { snapshot, pins, .. } in levels.iter_mut().rev() {
            if snapshot.flags.contains_key(&flag.identity()) {
                return true;
            }
            if let Some(Pins { flags, .. }) = pins {
                if let Some(flags) = flags.as_mut().filter(|_| flag.predates_trace()) {
                    snapshot.flags.insert(flag.identity(), flag.load().position());
                    flags.push(holder());
                }
                return true;
            }
        }
        false
    })
}

/// In a trace, the flag's position as the key has it, if it does. Setting it to another breaks the trace, and so does any use of
/// a flag that it may not depend on.
#[inline]
pub(super) fn traced_flag(flag: &Flag, new: Option<bool>, holder: impl FnOnce() -> Holder) -> Option<bool> {
    current_trace()?;
    if !is_in_key(flag, holder) {
        trace::break_here("it uses a cell that is not among its arguments; pass it in, or make it a field");
    }
    LEVELS.with_borrow_mut(|levels| {
        let known = levels.iter_mut().rev().find_map(|level| level.snapshot.flags.get_mut(&flag.identity()))?;
        if let Some(new) = new.filter(|new| new != known) {
            trace::break_here("it changes the training mode or `requires_grad`; change it before the call");
            *known = new;
        }
        Some(*known)
    })
}
