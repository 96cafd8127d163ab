//! The native CPU back end. [`prepare`] picks the kernel for an operation; [`eager`] runs one at once, and
//! [`executable`] runs a whole plan over an arena.

mod arena;
mod assemble;
mod attention;
mod axes;
mod backend;
mod chain;
mod collective;
mod conv;
mod copy;
mod cross_entropy;
mod custom;
mod eager;
mod executable;
mod gemm;
pub(crate) mod heavy;
mod index;
mod kernel;
mod linear;
mod loops;
mod lstm;
mod memory;
mod ordered;
mod packing;
mod paged_attention;
mod pages;
mod pooling;
mod prepare;
mod quantized;
mod random;
mod reduce;
mod region;
mod resample;
mod rotate;
mod rows;
#[cfg(test)]
mod samples;
mod simd;
mod storage;
mod threads;

pub(super) use backend::Host;
pub use custom::HostArray;
pub(crate) use eager::Small;
pub(crate) use random::uniform_runs;
pub(super) use storage::Storage;
#[cfg(feature = "mpi")]
pub(super) use threads::limit_threads;
pub use threads::{num_threads, set_num_threads};
