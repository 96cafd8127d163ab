//! Devices, the arrays that live on them, and the code that runs single operations and planned graphs there.

mod array;
mod cpu;
#[cfg(feature = "__cube")]
mod cube;
mod device;
mod display;
mod executable;
mod growth;
pub(crate) mod observer;
mod routine;
mod sizes;
pub(crate) mod timeline;
pub(crate) mod world;

pub(crate) use array::{Array, Arrays};
pub(crate) use cpu::{Small, uniform_runs};
pub use device::Device;
#[cfg(all(test, feature = "__cube"))]
use executable::Executable;
pub(crate) use routine::{Late, Runnable, Stop};

/// Frees the memory that every device keeps for reuse.
pub(crate) fn release_memory() {
    cpu::release_memory();
    #[cfg(feature = "__cube")]
    cube::release_memory();
}

/// The sum of float arrays of one type on each of their devices, if those can exchange them directly.
#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub(crate) fn sum_on_devices(arrays: &[&Array]) -> crate::Result<Option<Vec<Array>>> {
    #[cfg(feature = "cuda")]
    return cube::nccl::sum(arrays);
    #[cfg(not(feature = "cuda"))]
    Ok(None)
}
