//! The CubeCL back end, behind the devices `wgpu`, `cuda` and `cubecl-cpu`.
//!
//! [`schedule`] turns operations into launches of the [`kernels`] that [`code`] generates, or of the [`library`]'s.
//! [`eager`] queues those of one operation, and [`executable`] those of a whole plan, which [`replay`] can capture.
//! Neither waits for the device: what a kernel finds wrong travels with its results as a [`fault`].

mod binding;
mod buffer;
#[cfg(feature = "compile-cache")]
mod cache;
mod capabilities;
mod code;
mod eager;
mod executable;
mod fault;
mod kernels;
mod launch;
mod library;
#[cfg(feature = "cuda")]
pub(super) mod nccl;
#[cfg(feature = "cuda")]
mod ptx;
mod replay;
mod runtime;
mod schedule;
#[cfg(test)]
mod tests;
mod view;

pub(super) use buffer::Buffer;
pub(super) use eager::{run, write_after};
pub(super) use executable::Executable;
pub(super) use runtime::{Runtime, release_memory};
