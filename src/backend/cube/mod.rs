//! The CubeCL back end, behind the devices `wgpu`, `cuda` and `cubecl-cpu`. Its layers are listed in
//! `docs/architecture.md`.
//!
//! Operations become [`launch`]es of [`kernels`], which [`code`] generates or `cubek` has. [`eager`] queues those of one
//! operation, and [`executable`] those of a whole plan, which [`replay`] can capture. Neither waits for the device: what a
//! kernel finds wrong travels with its results as a fault.

mod backend;
mod binding;
mod capabilities;
mod code;
mod eager;
mod executable;
mod kernels;
mod launch;
#[cfg(feature = "cuda")]
mod nccl;
#[cfg(feature = "cuda")]
mod ptx;
mod replay;
mod runtime;
#[cfg(test)]
mod tests;
mod view;

pub(super) use backend::open;
#[cfg(all(feature = "cuda", feature = "mpi"))]
pub(super) use nccl::ranks::Nccl;
