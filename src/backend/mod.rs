//! Devices, and the code that runs operations and planned graphs on them.

pub(crate) mod cpu;
