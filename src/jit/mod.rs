//! Compiled functions: their options and caches, and ways to see inside them.
//!
//! A call's arguments are walked into a key. Calls with one key form a *family*, which holds a *path* for each way that
//! the code has gone. Each call runs the code and checks it against those. A path's graph is lowered for exact sizes (the real
//! cache), with symbols for the axes seen to vary (partial), or with symbols for all (full).

mod cache;
mod call;
mod capture;
mod closure;
mod compare;
mod config;
mod execute;
mod function;
mod inspect;
mod key;
mod marks;
mod modes;
mod path;
mod profile;
mod report;
mod running;
mod segments;
mod shortcut;
mod signature;
mod split;
mod trace;
mod turns;

pub use crate::cell::{Parts, Return};
pub use crate::compiler::Level;
#[doc(hidden)]
pub use crate::transform::convert;
#[doc(hidden)]
pub use call::{Call, Dispatch, Site};
pub use closure::{Closure, closure};
pub use config::{JitConfig, Shapes};
pub(crate) use function::IDENTITY;
pub use function::memory_recycle;
pub use inspect::{GraphView, Inspection, PassReport, inspect};
pub use marks::{Constant, Mutability, Mutable, constant, mutable};
pub use modes::{compare_with_eager, compile, find_nan};
pub use profile::{KernelProfile, Profile, profile};
pub use report::{CacheReport, FunctionReport, Report, TraceReport, report};
pub use signature::{Extent, Extents, Signature, Symbol};
