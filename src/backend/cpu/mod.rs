//! The native CPU back end. [`prepare`] picks the kernel for an operation; [`eager`] runs one at once, and
//! [`executable`] runs a whole plan over an arena.

mod arena;
mod assemble;
mod attention;
mod axes;
mod chain;
mod conv;
mod copy;
mod cross_entropy;
mod eager;
mod executable;
mod gemm;
mod index;
mod kernel;
mod loops;
mod memory;
mod ordered;
mod packing;
mod pages;
mod pooling;
mod prepare;
mod random;
mod reduce;
mod region;
mod rows;
#[cfg(test)]
mod samples;
mod simd;
mod storage;
mod threads;

pub(crate) use arena::release_memory;
pub(crate) use eager::Small;
pub(super) use eager::{run, write_after};
pub(super) use executable::Executable;
pub(super) use prepare::image_order;
pub(crate) use random::uniform_runs;
pub(super) use storage::Storage;
#[cfg(feature = "mpi")]
pub(super) use threads::limit_threads;
