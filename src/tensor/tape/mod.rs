//! What a gradient call records. Each thread has a stack of tapes, one for each gradient call under way, and a tape
//! holds the operations that depend on what it watches. Outside a gradient call nothing is recorded.

mod stretch;

pub(super) use stretch::{Stretch, len, skip, stretch};

use super::{Tensor, Tensors};
use crate::error::{Origin, Result, ensure};
use crate::ir::Op;
use crate::thread::{Name, Part};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const TAPES: Part<RefCell<Vec<Tape>>> = Part::new(Name::Tapes);
const AWAITED: Part<Cell<Awaited>> = Part::new(Name::AwaitedTapes);

/// Who may differentiate the graph that is being made, once it has been.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Awaited {
    #[default]
    No,
    ByHiddenTapes,
    ByReadersOfFile,
}

/// From the gradients of the results to those of the operands.
pub(crate) type Pullback = dyn Fn(&[Option<Tensor>]) -> Result<Vec<Option<Tensor>>>;

type Backward = dyn Fn(&[Tensor], &[Tensor], &[Tensor]) -> Result<Vec<Tensor>> + Send + Sync;

/// What the primitive `Custom` holds: from the inputs, the outputs and their gradients to those of the inputs.
pub(crate) struct CustomRule(pub Box<Backward>);

#[derive(Clone)]
pub(crate) enum Rule {
    Primitive(Op),
    Custom(Arc<Pullback>),
}

/// A tensor is the sum of some terms over a divisor, however it was computed.
#[derive(Clone)]
pub(crate) struct Mean {
    pub divisor: Tensor,
    /// If they may be means themselves.
    pub terms: Option<Tensor>,
}

#[derive(Clone)]
pub(crate) struct Entry {
    pub rule: Rule,
    pub operands: SmallVec<[Tensor; 2]>,
    pub results: Tensors,
    pub origin: Origin,
}

#[derive(Clone)]
pub(crate) struct Tape {
    id: u64,
    pub watched: Vec<Tensor>,
    pub entries: Vec<Entry>,
    /// By the identities of the entries' results that are known to be means.
    pub means: FxHashMap<usize, Mean>,
    /// The identities of the watched tensors and of the entries' float results.
    tracked: FxHashSet<usize>,
    /// For the tape of a compiled call, the same of the tapes around it. It watches whatever the code takes from those.
    outer: Vec<Rc<FxHashSet<usize>>>,
    skipped: Vec<stretch::Skipped>,
}

impl Tape {
    #[inline(never)]
    pub fn tracks(&self, tensor: &Tensor) -> bool {
        let identity = tensor.identity();
        self.tracked.contains(&identity) || self.outer.iter().any(|outer| outer.contains(&identity))
    }

    /// Refuses a tensor that depends on the watched ones through operations that this tape did not see.
    pub fn check_seen(&self, tensor: &Tensor) -> Result<()> {
        ensure!(
            mark(tensor) != self.id || self.tracks(tensor),
            Gradient,
            "a tensor was computed on another thread from what is being differentiated, where gradients cannot \
             follow it; compute it on this thread, or call `stop_gradient` on it"
        );
        Ok(())
    }
}

/// A tape on this thread's stack.
pub(crate) struct Recording {
    depth: usize,
    id: u64,
    /// The watched tensors that another tape had marked, which get that mark back.
    displaced: Vec<(Tensor, u64)>,
}

impl Recording {
    pub fn start(watched: Vec<Tensor>) -> Self {
        static STARTED: AtomicU64 = AtomicU64::new(1);
        let id = STARTED.fetch_add(1, Relaxed);
        let marks = watched.iter().map(|tensor| (tensor.clone(), tensor.0.mark.swap(id, Relaxed)));
        let displaced = marks.filter(|(_, mark)| *mark != 0).collect();
        let tracked = watched.iter().map(Tensor::identity).collect();
        TAPES.with_borrow_mut(|tapes| {
            let (entries, means, outer, skipped) = Default::default();
            tapes.push(Tape { id, watched, entries, means, tracked, outer, skipped });
            Self { depth: tapes.len() - 1, id, displaced }
        })
    }

    pub fn finish(self) -> Tape {
        let mut tape = self.finish_unexpanded();
        // Events are skipped only in a trace, which outlasts the gradient calls in it.
        _ = tape.expand();
        tape
    }

    /// It lacks the entries of skipped events until it is [expanded](Tape::expand).
    pub fn finish_unexpanded(self) -> Tape {
        TAPES.with_borrow_mut(|tapes| tapes.remove(self.depth))
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        TAPES.with_borrow_mut(|tapes| tapes.truncate(self.depth));
        self.displaced
            .iter()
            .for_each(|(tensor, mark)| _ = tensor.0.mark.compare_exchange(self.id, *mark, Relaxed, Relaxed));
    }
}

/// Hides this thread's tapes until it is dropped.
pub(crate) struct Suspension {
    tapes: Vec<Tape>,
    was_awaited: Awaited,
    /// What each of them tracks, while that is lent to another.
    lent: Vec<Rc<FxHashSet<usize>>>,
}

impl Suspension {
    pub fn start() -> Self {
        Self { tapes: TAPES.take(), was_awaited: AWAITED.replace(Awaited::No), lent: Vec::new() }
    }

    /// Starts a tape that tracks all that the hidden ones do, if there are any. It must end first.
    #[inline]
    pub fn stand_in(&mut self) -> Option<Recording> {
        self.tapes.first()?;
        self.lent = self.tapes.iter_mut().map(|tape| Rc::new(std::mem::take(&mut tape.tracked))).collect();
        let recording = Recording::start(Vec::new());
        TAPES.with_borrow_mut(|tapes| tapes[recording.depth].outer.clone_from(&self.lent));
        Some(recording)
    }

    /// For the making of a graph that anyone may differentiate later.
    pub fn for_export() -> Self {
        let suspension = Self::start();
        AWAITED.set(Awaited::ByReadersOfFile);
        suspension
    }

    /// For the making of a graph that those tapes will see later.
    pub fn for_graph() -> Self {
        let suspension = Self::start();
        let awaited = if suspension.tapes.is_empty() { Awaited::No } else { Awaited::ByHiddenTapes };
        AWAITED.set(awaited.max(suspension.was_awaited));
        suspension
    }
}

impl Drop for Suspension {
    fn drop(&mut self) {
        for (tape, tracked) in self.tapes.iter_mut().zip(self.lent.drain(..)) {
            tape.tracked = Rc::unwrap_or_clone(tracked);
        }
        TAPES.set(std::mem::take(&mut self.tapes));
        AWAITED.set(self.was_awaited);
    }
}

/// Whether what is computed from this tensor may be differentiated: by a tape that tracks it, or by a hidden one.
pub(crate) fn may_be_differentiated(tensor: &Tensor) -> bool {
    is_awaited() && is_float(tensor) || is_tracked(tensor)
}

/// Whether hidden tapes will see the graph that is being made.
pub(crate) fn is_awaited() -> bool {
    AWAITED.get() != Awaited::No
}

/// Whether the graph that is being made goes into a file.
pub(crate) fn is_exported() -> bool {
    AWAITED.get() == Awaited::ByReadersOfFile
}

/// Whether a gradient call is under way, or will see the graph that is being made.
pub(crate) fn is_listening() -> bool {
    is_awaited() || depth() > 0
}

#[inline]
pub(crate) fn mark(tensor: &Tensor) -> u64 {
    tensor.0.mark.load(Relaxed)
}

#[inline]
pub(crate) fn depth() -> usize {
    TAPES.with_borrow(Vec::len)
}

pub(crate) fn is_tracked(tensor: &Tensor) -> bool {
    mark(tensor) != 0 && TAPES.with_borrow(|tapes| tapes.iter().any(|tape| tape.tracks(tensor)))
}

pub(crate) fn check_seen(tensor: &Tensor) -> Result<()> {
    TAPES.with_borrow(|tapes| tapes.iter().try_for_each(|tape| tape.check_seen(tensor)))
}

/// Tells each tape that tracks `result` that it is a mean.
pub(crate) fn record_mean(result: &Tensor, mean: impl FnOnce() -> Mean) {
    if is_tracked(result) {
        let mean = mean();
        TAPES.with_borrow_mut(|tapes| {
            for tape in tapes.iter_mut().filter(|tape| tape.tracks(result)) {
                tape.means.insert(result.identity(), mean.clone());
            }
        });
    }
}

/// A result of control flow, of which a tape cannot tell whether it is a mean. It cannot in a compiled graph either.
pub(crate) fn opaque(x: &Tensor) -> Tensor {
    if is_tracked(x) { super::apply(Op::StopGradient, &[x, x]).into() } else { x.clone() }
}

/// Gives float results the mark of their operands, so that a tape on another thread can tell where they came from.
pub(crate) fn pass_on(mark: u64, results: &[Tensor]) {
    results.iter().filter(|result| is_float(result)).for_each(|result| result.0.mark.store(mark, Relaxed));
}

fn is_float(tensor: &Tensor) -> bool {
    tensor.ty().is_ok_and(|ty| ty.dtype.is_float())
}

/// Tells each tape that tracks an operand how the results came about.
#[inline]
pub(crate) fn record(rule: impl FnOnce() -> Rule, operands: &[&Tensor], results: &[Tensor]) -> Result<()> {
    match operands.iter().map(|operand| mark(operand)).max() {
        None | Some(0) => Ok(()),
        Some(mark) => record_marked(mark, rule(), operands, results),
    }
}

fn record_marked(mark: u64, rule: Rule, operands: &[&Tensor], results: &[Tensor]) -> Result<()> {
    let floats: SmallVec<[_; 2]> = results.iter().filter(|result| is_float(result)).map(Tensor::identity).collect();
    if floats.is_empty() {
        return Ok(());
    }
    pass_on(mark, results);
    let followed = matches!(rule, Rule::Primitive(_)).then(|| super::trace::followed_origin(&results[0])).flatten();
    TAPES.with_borrow_mut(|tapes| {
        for tape in tapes {
            operands.iter().try_for_each(|operand| tape.check_seen(operand))?;
            if operands.iter().any(|operand| tape.tracks(operand)) {
                tape.tracked.extend(floats.iter().copied());
                let (operands, results) = (operands.iter().copied().cloned().collect(), results.into());
                let origin = followed.clone().unwrap_or_else(Origin::current);
                tape.entries.push(Entry { rule: rule.clone(), operands, results, origin });
            }
        }
        Ok(())
    })
}
