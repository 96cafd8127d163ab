//! Files: weights and checkpoints, whole graphs, and dumps of what a cell computes.
//!
//! ```
//! # use sporecast::prelude::*;
//! # let folder = tempfile::tempdir().unwrap();
//! # let path = folder.path().join("net.safetensors");
//! let (trained, fresh) = (nn::Dense::new(4, 2), nn::Dense::new(4, 2));
//! io::save_checkpoint(&trained, &path)?;
//! io::restore(&fresh, &path)?;
//! assert_eq!(fresh.weight.value().to_vec::<f32>()?, trained.weight.value().to_vec::<f32>()?);
//! # Ok::<(), sporecast::Error>(())
//! ```

mod archive;
mod assignment;
#[cfg(feature = "burn")]
mod burn;
#[cfg(feature = "encryption")]
mod cipher;
mod dump;
mod extent;
mod files;
mod gguf;
mod graph;
mod json;
#[cfg(feature = "mindspore")]
mod mindspore;
mod numpy;
#[cfg(feature = "onnx")]
mod onnx;
mod open_file;
mod options;
mod parameters;
pub(crate) mod parts;
mod pickle;
#[cfg(any(feature = "mindspore", feature = "onnx"))]
mod pieces;
#[cfg(any(feature = "mindspore", feature = "onnx"))]
mod protobuf;
mod python;
mod pytorch;
mod replacement;
mod safetensors;
mod shards;
mod stored;
mod weights;

pub use dump::{Dump, set_dump};
pub(crate) use files::lfs_pointer;
pub use gguf::Metadata;
pub use graph::{GraphCell, GraphInput, export, export_with, load, load_with};
pub use options::Options;
pub use parameters::{LoadReport, load_param_into_net, restore, save_checkpoint};
pub(crate) use parameters::{matched, restore_from, save_with_extras};
pub(crate) use replacement::{check_replaceable, replace};
pub use weights::{Weights, load_checkpoint, save_tensors};
