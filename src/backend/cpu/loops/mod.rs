//! The loops kernels.
