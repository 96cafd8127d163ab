//! Operations on tensors. Those of one tensor are its methods; the rest are the functions here.
//!
//! Operands broadcast and promote as in PyTorch, and a negative axis counts from the end. An operation that fails
//! gives a [`Tensor`](crate::Tensor) that carries the error.

mod activation;
mod arrange;
mod attention;
mod binary;
mod buckets;
pub(crate) mod collective;
mod create;
mod custom;
mod diagonal;
mod einsum;
mod fourier;
pub(crate) mod heavy;
mod host;
mod image;
mod index;
mod join;
#[cfg(feature = "linalg")]
mod linalg;
mod loss;
mod matmul;
mod norm;
mod numeric;
mod operand;
mod operators;
mod order;
mod patches;
pub(crate) mod precision;
mod print;
mod product;
mod quantize;
mod random;
mod range;
mod reduce;
mod require;
pub(crate) mod resample;
pub(crate) mod running;
mod sample;
mod search;
mod slice;
pub(crate) mod split;
mod subscript;
mod sweep;
mod transposed;
mod unary;
mod view;
mod volume;
pub(crate) mod walk;

pub use crate::backend::{HostArray, Kernels};
pub use arrange::PadMode;
pub use attention::{AttentionOptions, attention};
pub use binary::where_;
pub(crate) use buckets::Buckets;
pub(crate) use create::{filled, filled_lazily};
pub use custom::{Operation, TensorType, custom};
pub use diagonal::meshgrid;
pub use einsum::einsum;
pub use fourier::{StftOptions, hann_window, istft, stft};
pub use image::{Conv2dOptions, Padding, Pair, Pool2dOptions, avg_pool2d, conv2d, max_pool2d};
pub(crate) use index::positions;
pub use join::{concat, stack};
pub(crate) use loss::{IGNORED, mean_of_counted};
pub use loss::{cross_entropy, cross_entropy_per_item, mse_loss};
pub(crate) use matmul::batch_invariant;
pub(crate) use norm::normalize_batch;
pub use norm::{batch_norm, group_norm, layer_norm, rms_norm};
pub use operand::Operand;
#[cfg(feature = "onnx")]
pub(crate) use operand::broadcast;
pub(crate) use operand::{Side, expand};
pub use order::Order;
pub use patches::{pixel_shuffle, pixel_unshuffle, unfold};
pub use print::print;
pub(crate) use product::product_of_others;
pub(crate) use quantize::check_quantizable;
pub(crate) use random::{
    Fork, advance, advanced, drawing_from, drawing_from_tensor, far_offset, give_back_draws, is_forked, normal_from,
    state_of, suggest_seed, take_draws, uniform_part, words_of,
};
pub use random::{dropout, get_rng_state, set_rng_state, set_seed};
pub(crate) use range::{largest_magnitude, mean_square, range_factor, scaled_squares};
pub(crate) use reduce::wide_sum;
pub(crate) use require::require;
pub use resample::{Interpolation, adaptive_avg_pool, adaptive_max_pool, interpolate};
#[cfg(feature = "onnx")]
pub(crate) use search::unique_rows;
pub use search::{Tie, Unique};
pub use slice::SliceRange;
pub use subscript::{Subscript, Subscripts};
pub(crate) use sweep::Sweep;
pub use transposed::conv_transpose2d;
pub use volume::{Conv3dOptions, Padding3d, Triple, conv3d};
