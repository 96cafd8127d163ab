//! MindSpore's files: checkpoints, MindIR models, and the encrypted container of both.

mod checkpoint;
mod container;
mod model;
mod operators;
mod run;
mod schema;

pub(super) use checkpoint::{decode_checkpoint, encode_checkpoint};
pub(super) use container::decrypt;
pub(super) use model::load;
