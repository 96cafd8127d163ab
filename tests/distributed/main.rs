//! Behaviour on several ranks. Each test starts itself again under `mpirun`, on this machine alone.

mod collectives;
mod failures;
mod launch;
mod random;
#[allow(dead_code)]
#[path = "../suite/support.rs"]
mod support;
mod training;
