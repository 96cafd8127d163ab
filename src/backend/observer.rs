//! The user's functions that are shown values from inside a graph. A compiled call locks parameters, which those
//! functions may read, so what it has to show waits until it has ended.

use super::Array;
use crate::thread::{Name, Part};
use std::any::Any;
use std::cell::RefCell;
use std::sync::Arc;

type Shared = Arc<dyn Any + Send + Sync>;
type Observation = (Shared, Vec<Array>);

const WAITING: Part<RefCell<Vec<Observation>>> = Part::new(Name::Observations);

/// What the primitive `Observe` holds, unless it has been silenced.
pub(crate) struct Observer {
    /// Two that are equal in this do the same.
    pub identity: (usize, String),
    pub show: Box<dyn Fn(Vec<Array>) + Send + Sync>,
}

pub(super) fn show(observer: &(dyn Any + Send + Sync), arrays: Vec<Array>) {
    if let Some(Observer { show, .. }) = observer.downcast_ref() {
        // The thread may be in the middle of a trace.
        crate::thread::isolated(|| show(arrays));
    }
}

pub(super) fn show_later(observer: &Shared, arrays: Vec<Array>) {
    WAITING.with_borrow_mut(|waiting| waiting.push((observer.clone(), arrays)));
}

/// Shows what this thread's last run has left.
#[inline]
pub(crate) fn deliver() {
    if !WAITING.with_borrow(Vec::is_empty) {
        WAITING.take().into_iter().for_each(|(observer, arrays)| show(&*observer, arrays));
    }
}
