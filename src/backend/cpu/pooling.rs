//! The pooling kernels.
