//! The native CPU back end.

mod attention;
mod axes;
mod chain;
mod conv;
mod copy;
mod cross_entropy;
mod gemm;
mod index;
mod kernel;
mod loops;
mod memory;
mod pooling;
mod random;
mod reduce;
mod rows;
#[cfg(test)]
mod samples;
mod simd;
mod threads;
