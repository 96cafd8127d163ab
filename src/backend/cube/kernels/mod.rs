//! The kernels that sporecast generates. Each file has the function that schedules one, and its program.

pub mod attention;
pub mod convolution;
pub mod cross_entropy;
pub mod generate;
mod image;
pub mod index;
pub mod nonzero;
pub mod ordered;
pub mod pooling;
pub mod product;
pub mod reduce;
pub mod region;
mod rows;
mod tiles;
pub mod transfer;
