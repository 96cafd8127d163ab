//! ONNX files, read and written.

mod body;
mod builder;
mod call;
mod elements;
mod export;
mod file;
mod known;
mod lower;
mod lower_pointwise;
mod lower_reduce;
mod model;
mod operators;
mod ratio;
mod reader;
mod schema;

pub(super) use export::write;
pub(super) use model::load;
