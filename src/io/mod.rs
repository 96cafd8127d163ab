//! Checkpoints, and dumps of what a cell computes, as safetensors files.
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

#[cfg(feature = "burn")]
mod burn;
mod dump;
mod parameters;
mod safetensors;

pub(crate) use self::safetensors::replace;
pub use self::safetensors::{load_checkpoint, save_tensors};
pub use dump::{Dump, set_dump};
pub(crate) use parameters::restore_from;
pub use parameters::{LoadReport, load_param_into_net, restore, save_checkpoint};
