//! Behaviour on several ranks. Each test starts itself again under `mpirun`, on this machine alone.

mod collectives;
#[path = "../../examples/models/decoder.rs"]
mod decoder;
mod failures;
mod launch;
mod meshes;
mod random;
mod recovery;
mod servers;
mod strategies;
#[allow(dead_code)]
#[path = "../suite/support.rs"]
mod support;
mod training;
