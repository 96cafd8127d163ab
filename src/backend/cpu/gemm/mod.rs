//! The gemm kernels.
