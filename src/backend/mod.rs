//! Devices, the arrays that live on them, and the code that runs single operations and planned graphs there.

mod array;
mod cpu;
mod device;
mod executable;
mod sizes;

pub(crate) use array::{Array, Arrays};
pub(crate) use cpu::release_memory;
pub use device::Device;
pub(crate) use executable::Executable;
