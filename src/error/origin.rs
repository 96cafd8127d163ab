//! Where in the user's program this thread is: the public operation under way, and the cells being called.
//! Keeping track costs a few stores; names are worked out only when an error or a trace asks.

use crate::thread::{Name, Part};
use std::any::{Any, TypeId};
use std::cell::{Cell, RefCell};
use std::fmt;
use std::panic::Location;
use std::sync::{Arc, OnceLock, Weak};

pub(crate) type Line = &'static Location<'static>;

const OPERATION: Part<Cell<Option<(&'static str, Line)>>> = Part::new(Name::Operation);
const CALLS: Part<RefCell<Vec<Frame>>> = Part::new(Name::CellCalls);

/// The place in the user's program that asked for an operation.
#[derive(Clone, Debug)]
pub(crate) struct Origin {
    pub operation: &'static str,
    pub location: Line,
    pub cell: Option<Arc<CellPath>>,
}

impl Origin {
    #[track_caller]
    pub fn current() -> Self {
        let (operation, location) = OPERATION.get().unwrap_or(("operation", Location::caller()));
        Self { operation, location, cell: CALLS.with_borrow_mut(|frames| innermost_path(frames)) }
    }

    /// That of a public function which runs the user's closures, and so cannot be under way all the while.
    #[track_caller]
    pub fn of(name: &'static str) -> Self {
        let _operation = Operation::enter(name);
        Self::current()
    }

    /// As [`resume`](Self::resume), and blames an error on this place.
    pub fn run<R>(&self, work: impl FnOnce() -> super::Result<R>) -> super::Result<R> {
        self.resume(work).map_err(|error| error.at(|| (self.clone(), String::new())))
    }

    /// What watches the innermost of its cells that is watched.
    pub fn watcher(&self) -> Option<Arc<dyn Any + Send + Sync>> {
        let mut paths = std::iter::successors(self.cell.as_deref(), |path| path.parent.as_deref());
        paths.find_map(|path| path.watcher.get()?.upgrade())
    }

    /// Runs `work` as though from here, so that a gradient is blamed on the operation that it belongs to.
    pub fn resume<R>(&self, work: impl FnOnce() -> R) -> R {
        let _operation = Operation { outer: OPERATION.replace(Some((self.operation, self.location))) };
        let _call = self.cell.as_ref().map(|path| {
            let call = CellCall::enter((0, TypeId::of::<()>()), path.type_name);
            CALLS.with_borrow_mut(|frames| frames[call.depth].path = Some(path.clone()));
            call
        });
        work()
    }
}

/// A public operation under way. Those that it uses in turn are not the user's, and leave no mark.
pub(crate) struct Operation {
    outer: Option<(&'static str, Line)>,
}

impl Operation {
    #[track_caller]
    #[inline(never)]
    pub fn enter(name: &'static str) -> Self {
        let outer = OPERATION.get();
        OPERATION.set(outer.or(Some((name, Location::caller()))));
        Self { outer }
    }

    pub fn is_outermost(&self) -> bool {
        self.outer.is_none()
    }

    /// The user's line.
    #[track_caller]
    pub fn line() -> Line {
        Self::current_line().unwrap_or(Location::caller())
    }

    pub fn current_line() -> Option<Line> {
        OPERATION.get().map(|(_, line)| line)
    }
}

impl Drop for Operation {
    #[inline(never)]
    fn drop(&mut self) {
        OPERATION.set(self.outer);
    }
}

/// A cell's address and type. The address alone would not tell it from its first field.
pub(crate) type CellIdentity = (usize, TypeId);

/// One link in the chain of cells whose `call` was running.
#[derive(Debug)]
pub(crate) struct CellPath {
    parent: Option<Arc<CellPath>>,
    type_name: &'static str,
    /// The field that holds this cell. The parent fills it in when its own call ends.
    field: OnceLock<String>,
    watcher: OnceLock<Weak<dyn Any + Send + Sync>>,
}

struct Frame {
    identity: CellIdentity,
    type_name: &'static str,
    path: Option<Arc<CellPath>>,
    unnamed_children: Vec<(CellIdentity, Arc<CellPath>)>,
}

fn innermost_path(frames: &mut [Frame]) -> Option<Arc<CellPath>> {
    let known = frames.iter().rposition(|frame| frame.path.is_some()).map_or(0, |depth| depth + 1);
    for depth in known..frames.len() {
        let Frame { identity, type_name, .. } = frames[depth];
        let parent = frames[..depth].last_mut();
        let link = parent.as_ref().and_then(|parent| parent.path.clone());
        let path = Arc::new(CellPath { parent: link, type_name, field: OnceLock::new(), watcher: OnceLock::new() });
        if let Some(parent) = parent {
            parent.unnamed_children.push((identity, path.clone()));
        }
        frames[depth].path = Some(path);
    }
    frames.last()?.path.clone()
}

/// A cell's `call` under way.
pub(crate) struct CellCall {
    depth: usize,
}

impl CellCall {
    pub fn enter(identity: CellIdentity, type_name: &'static str) -> Self {
        CALLS.with_borrow_mut(|frames| {
            frames.push(Frame { identity, type_name, path: None, unnamed_children: Vec::new() });
            Self { depth: frames.len() - 1 }
        })
    }

    /// Gives the origins within this call, which is the innermost, a watcher.
    pub fn watch(&self, watcher: Arc<dyn Any + Send + Sync>) {
        CALLS.with_borrow_mut(|frames| innermost_path(frames)).map(|path| path.watcher.set(Arc::downgrade(&watcher)));
    }

    /// Ends the call. `fields` lists the cells inside this one, and is asked only if a path runs through them.
    pub fn leave(self, fields: impl FnOnce() -> rustc_hash::FxHashMap<CellIdentity, String>) {
        let children = CALLS.with_borrow_mut(|frames| std::mem::take(&mut frames[self.depth].unnamed_children));
        if !children.is_empty() {
            let fields = fields();
            for (identity, path) in children {
                fields.get(&identity).map(|field| path.field.set(field.clone()));
            }
        }
    }
}

impl Drop for CellCall {
    fn drop(&mut self) {
        CALLS.with_borrow_mut(|frames| frames.truncate(self.depth));
    }
}

impl fmt::Display for CellPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(parent) = &self.parent {
            write!(f, "{parent}.")?;
        }
        f.write_str(self.field.get().map_or(self.type_name, String::as_str))
    }
}
