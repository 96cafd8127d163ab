//! MindSpore's files: checkpoints, MindIR models, and the encrypted container of both.

mod checkpoint;
mod container;
mod fields;
mod model;
mod operators;
mod run;
mod schema;

pub(super) use checkpoint::{read_checkpoint, write_checkpoint};
pub(super) use container::decrypt;
pub(super) use model::load;
