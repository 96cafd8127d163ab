//! Functions that take the user's closures and stay compilable: control flow, `vmap`, and derivatives of any shape.
//!
//! Eager code takes a branch or runs a loop as Rust would. A trace records the closures once, as a primitive. Where
//! that cannot be, it too goes step by step, and serves this call alone.

mod batch;
mod bprop;
mod cond;
pub mod convert;
mod derivatives;
mod loops;
mod recompute;
mod staging;
mod vmap;

pub use bprop::bprop;
pub(crate) use bprop::intercept;
pub use cond::cond;
pub use derivatives::{Pullback, hessian, jacfwd, jacrev, jvp, vjp};
pub(crate) use loops::length;
pub use loops::{scan, while_loop};
pub use recompute::recompute;
pub use vmap::vmap;
