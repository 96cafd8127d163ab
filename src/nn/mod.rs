//! Layers, with MindSpore's names and defaults. A constructor that gets an impossible size gives a layer whose
//! parameters carry the error, and it comes out when the layer is used.

mod activation;
mod attention;
mod batch;
mod cache;
mod construct;
mod convolution;
mod ctc;
mod dense;
mod grouped_attention;
mod hooks;
mod init;
mod lora;
mod loss;
pub(crate) mod lstm;
mod norm;
mod paged_cache;
mod pooling;
mod recurrent;
mod rotary;
mod sequential;
mod transformer;
mod volume;
mod weight_norm;

pub use crate::ops::Padding;
pub use activation::{
    Dropout, Dropout2d, ELU, Flatten, GELU, GLU, HSigmoid, HSwish, Identity, LeakyReLU, LogSigmoid, LogSoftmax, Mish,
    PReLU, ReLU, ReLU6, SeLU, SiLU, Sigmoid, Softmax, Softplus, Softsign, Tanh, Unflatten,
};
pub use attention::MultiheadAttention;
pub use batch::{AttentionContext, Batch};
pub use cache::KvCache;
pub use construct::Construct;
pub use convolution::{Conv1d, Conv1dTranspose, Conv2d, Conv2dTranspose};
pub use ctc::CTCLoss;
pub use dense::{Dense, Embedding};
pub use grouped_attention::GroupedQueryAttention;
pub use init::{Fan, Init, initializer};
pub use lora::LoRA;
pub(crate) use loss::loss_and_divisor;
pub use loss::{
    BCEWithLogitsLoss, CrossEntropyLoss, KLDivLoss, L1Loss, Loss, MSELoss, NLLLoss, Reduction, SmoothL1Loss,
};
pub use norm::{BatchNorm, BatchNorm1d, BatchNorm2d, GroupNorm, InstanceNorm, LayerNorm, RMSNorm};
pub use paged_cache::{PagedCache, Sequence, Swap};
pub use pooling::{
    AdaptiveAvgPool1d, AdaptiveAvgPool2d, AdaptiveMaxPool1d, AdaptiveMaxPool2d, AvgPool1d, AvgPool2d, MaxPool1d,
    MaxPool2d, Upsample,
};
pub use recurrent::{GRU, LSTM, RNN};
pub use rotary::{Rotary, RotaryScaling};
pub use sequential::SequentialCell;
pub use transformer::{TransformerDecoderLayer, TransformerEncoderLayer};
pub use volume::Conv3d;
pub use weight_norm::{SpectralNorm, WeightNorm};

use crate::cell::Parameter;
use crate::shape::IntoShape;
use crate::tensor::operation;

#[track_caller]
fn parameter(layer: &'static str, shape: impl IntoShape, init: Init) -> Parameter {
    Parameter::new(operation(layer, &[], || Ok(initializer(init, shape))))
}

/// A parameter like the old one, with other starting values.
#[track_caller]
fn restarted(old: &Parameter, init: Init) -> Parameter {
    let value = match old.whole_shape() {
        Ok(shape) => operation("weight_init", &[], || Ok(initializer(init, shape))),
        Err(error) => Err(error).into(),
    };
    old.new_like(value)
}

/// What the weights and biases of a layer with this many inputs to each output start at.
fn by_fan_in(fan_in: usize) -> Init {
    Init::Uniform((fan_in.max(1) as f64).sqrt().recip())
}

/// The methods that restart the `weight` and the `bias` of a layer.
macro_rules! initialisers {
    () => {
        /// Starts the weight afresh.
        #[track_caller]
        pub fn weight_init(self, init: $crate::nn::Init) -> Self {
            Self { weight: $crate::nn::restarted(&self.weight, init), settings: self.settings.fork(), ..self }
        }

        /// Starts the bias afresh, if there is one.
        #[track_caller]
        pub fn bias_init(self, init: $crate::nn::Init) -> Self {
            let Some(bias) = &self.bias else { return self };
            Self { bias: Some($crate::nn::restarted(bias, init)), settings: self.settings.fork(), ..self }
        }
    };
}

use initialisers;
