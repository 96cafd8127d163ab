//! The copy kernels.
