//! ONNX files, read and written.

mod arrange;
mod builder;
mod call;
mod export;
mod file;
mod known;
mod lower;
mod lower_pointwise;
mod lower_reduce;
mod math;
mod model;
mod pointwise;
mod ratio;
mod scatter;
mod schema;
mod windows;

pub(super) use export::encode;
pub(super) use model::load;
