//! Operations on tensors. Those of one tensor are its methods; the rest are the functions here.
//!
//! Operands broadcast and promote as in PyTorch, and a negative axis counts from the end. An operation that fails
//! gives a [`Tensor`](crate::Tensor) that carries the error.

mod attention;
mod binary;
pub(crate) mod composite;
mod create;
mod image;
mod index;
mod join;
mod loss;
mod matmul;
mod norm;
mod operand;
mod operators;
mod print;
mod random;
mod reduce;
mod slice;
mod unary;
mod view;

pub use attention::{AttentionOptions, attention};
pub use binary::where_;
pub(crate) use create::filled;
pub use image::{Conv2dOptions, Padding, Pair, Pool2dOptions, avg_pool2d, conv2d, max_pool2d};
pub use join::{concat, stack};
pub use loss::{cross_entropy, cross_entropy_per_item, mse_loss};
pub use norm::{batch_norm, layer_norm, rms_norm};
pub use operand::Operand;
pub(crate) use operand::Side;
pub use print::print;
pub(crate) use random::{Fork, give_back_draws, next_draws};
pub use random::{dropout, set_seed};
pub use slice::SliceRange;
