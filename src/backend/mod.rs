//! Devices, the arrays that live on them, and the code that runs single operations and planned graphs there. A back end
//! is a folder that implements [`contract::Backend`], and only this file names the optional ones.

mod array;
mod contract;
mod cpu;
#[cfg(feature = "__cube")]
mod cube;
mod device;
mod display;
mod growth;
mod kernels;
pub(crate) mod observer;
mod routine;
mod sizes;
mod tf32;
pub(crate) mod timeline;
pub(crate) mod world;

pub(crate) use array::{Array, Arrays};
pub use cpu::{HostArray, num_threads, set_num_threads};
pub(crate) use cpu::{Small, heavy as host, heavy::host_kernels, uniform_runs};
pub use device::Device;
pub(crate) use device::{release_memory, sum_on_devices};
pub use kernels::Kernels;
pub(crate) use routine::{Late, Runnable};
pub(crate) use tf32::allows_tf32;
pub use tf32::set_tf32;

/// The back ends of this build, besides the host's.
const BACKENDS: &[contract::Open] = &[
    #[cfg(feature = "__cube")]
    cube::open,
];

/// What carries collectives from device to device.
#[cfg(all(feature = "mpi", feature = "cuda"))]
const NETWORK: Option<&dyn world::Network> = Some(&cube::Nccl);
#[cfg(all(feature = "mpi", not(feature = "cuda")))]
const NETWORK: Option<&dyn world::Network> = None;
