//! Datasets: where items come from, and their way into batches.
//!
//! ```
//! # use sporecast::prelude::*;
//! let (images, labels) = (Tensor::randn([10, 8]), Tensor::arange(10));
//! let set = data::Dataset::from_tensors((images, labels)).shuffle(7).batch(4).prefetch(2);
//! let sizes = set.epoch(0).map(|batch| Ok(batch?.1.dim(0).get())).collect::<Result<Vec<_>>>()?;
//! assert_eq!(sizes, [4, 4, 2]);
//! # Ok::<(), sporecast::Error>(())
//! ```

mod batch;
mod column;
mod csv;
mod dataset;
mod mnist;
mod parallel;
mod prefetch;
pub(crate) mod seeds;
mod table;
pub mod vision;

pub use self::csv::CsvOptions;
pub use column::Column;
pub use dataset::{Dataset, Epoch};
pub use mnist::{Usage, mnist, mnist_files};
pub use table::Table;
