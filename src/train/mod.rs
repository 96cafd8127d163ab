//! A training loop that is ready to use: [`Model`], with metrics and callbacks.
//!
//! ```
//! # use sporecast::prelude::*;
//! let x = Tensor::randn([256, 4]);
//! let set = data::Dataset::from_tensors((x.clone(), x.argmax(1))).shuffle(1).batch(32);
//! let net = nn::Dense::new(4, 4);
//! let opt = optim::Adam::new(net.trainable_params(), 0.1);
//! let mut model = train::Model::new(net, ops::cross_entropy, opt).metric(train::Accuracy);
//! model.train(10, &set, &mut [])?;
//! assert!(model.eval(&set)?["accuracy"] > 0.9);
//! # Ok::<(), sporecast::Error>(())
//! ```

mod callbacks;
mod context;
mod history;
mod logs;
mod metrics;
mod model;
mod offload;
#[cfg(all(feature = "progress", not(target_family = "wasm")))]
mod progress;
mod run;
mod steps;

pub use callbacks::{EarlyStopping, ModelCheckpoint};
pub use context::{Callback, RunContext};
pub use history::{Goal, History};
pub use logs::{CsvLogger, TensorBoard};
pub use metrics::{Accuracy, F1, MAE, MSE, Metric, Precision, Recall, TopKAccuracy};
pub use model::Model;
pub use offload::Offloaded;
#[cfg(all(feature = "progress", not(target_family = "wasm")))]
pub use progress::ProgressBar;
