//! Exchanges between NVIDIA's GPUs that do not pass through the host.

mod devices;
#[cfg(feature = "mpi")]
pub(super) mod ranks;

pub(super) use devices::sum;
