//! The random kernels.
