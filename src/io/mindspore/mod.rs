//! MindSpore's files: checkpoints, MindIR models, and the encrypted container of both.

mod builder;
mod call;
mod checkpoint;
mod container;
mod export;
mod fields;
mod layers;
mod lower;
mod model;
mod operators;
mod run;
mod schema;

pub(super) use checkpoint::{read_checkpoint, write_checkpoint};
pub(super) use container::decrypt;
pub(super) use export::export;
pub(super) use model::load;
