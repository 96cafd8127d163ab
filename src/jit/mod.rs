//! Compiled functions: their caches, and the [`report`] of what those hold.
//!
//! A call's arguments are walked into a key. Calls with one key form a *family*, which holds a *trace* for each
//! outcome of the guards on sizes. A trace is lowered for exact sizes (the real cache), with symbols for the axes
//! seen to vary (partial), or with symbols for all (full).

mod cache;
mod call;
mod capture;
mod doubts;
mod execute;
mod function;
mod key;
mod output;
mod profile;
mod report;
mod split;
mod trace;

#[doc(hidden)]
pub use call::{Call, Dispatch, Site};
pub use function::memory_recycle;
pub use output::{Output, Parts, Return};
pub use profile::{KernelProfile, Profile, profile};
pub use report::{CacheReport, FunctionReport, Report, TraceReport, report};
