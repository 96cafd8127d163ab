//! Makes each collective of a call happen once, however often this rank computes it.
//!
//! Eager `recompute` may compute a value to read it, and then its whole section; a call that is compared with eager code runs
//! several times. Meanwhile the other ranks may make the same call in one go.

use super::Array;
use crate::error::{Result, ensure};
use crate::ir::{Collective, Type};
use crate::thread::{Name, Part};
use std::cell::RefCell;

const JOURNAL: Part<RefCell<Journal>> = Part::new(Name::Journal);

#[derive(Default)]
struct Journal {
    attempts: usize,
    dry_runs: usize,
    /// Each collective since the outermost attempt began, with the type of its operand and its result.
    entries: Vec<(Collective, Type, Array)>,
    next: usize,
}

/// Work on this thread that may start again. While it lives, the results of collectives are kept.
pub(crate) struct Attempt {
    first: usize,
    pretends: bool,
}

impl Attempt {
    pub fn start() -> Self {
        Self::new(false)
    }

    /// Work of which the other ranks know nothing. Its collectives give results of the right types, and meet nobody.
    pub fn pretending() -> Self {
        Self::new(true)
    }

    fn new(pretends: bool) -> Self {
        JOURNAL.with_borrow_mut(|journal| {
            journal.attempts += 1;
            journal.dry_runs += usize::from(pretends);
            Self { first: journal.next, pretends }
        })
    }

    /// The collectives that come next are those from its start once more.
    pub fn again(&self) {
        JOURNAL.with_borrow_mut(|journal| journal.next = self.first);
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        JOURNAL.with_borrow_mut(|journal| {
            journal.attempts -= 1;
            journal.dry_runs -= usize::from(self.pretends);
            if journal.attempts == 0 {
                *journal = Journal::default();
            }
        });
    }
}

pub(super) fn is_pretending() -> bool {
    JOURNAL.with_borrow(|journal| journal.dry_runs > 0)
}

/// What `exchange` gives, or has given in this place before.
pub(super) fn once(collective: Collective, x: &Array, exchange: impl FnOnce() -> Result<Array>) -> Result<Array> {
    let earlier = JOURNAL.with_borrow(|journal| journal.entries.get(journal.next).cloned());
    let result = match &earlier {
        Some((done, ty, result)) => {
            ensure!(
                (done, ty) == (&collective, x.ty()),
                Distributed,
                "the call had to start again, and came to {} where it had come to {}; let it depend on its arguments alone",
                collective.purpose,
                done.purpose
            );
            result.to(x.device())?
        }
        None => exchange()?,
    };
    JOURNAL.with_borrow_mut(|journal| {
        if journal.attempts > 0 {
            journal.entries.extend(earlier.is_none().then(|| (collective, x.ty().clone(), result.clone())));
            journal.next += 1;
        }
    });
    Ok(result)
}
