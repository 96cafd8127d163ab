//! Layers, with MindSpore's names and defaults. A constructor that gets an impossible size gives a layer whose
//! parameters carry the error, and it comes out when the layer is used.

mod activation;
mod attention;
mod construct;
mod dense;
mod image;
mod norm;
mod sequential;

pub use crate::ops::Padding;
pub use activation::{Dropout, Flatten, GELU, ReLU, Sigmoid, Tanh};
pub use attention::MultiheadAttention;
pub use construct::Construct;
pub use dense::{Dense, Embedding};
pub use image::{AvgPool2d, Conv2d, MaxPool2d};
pub use norm::{BatchNorm, BatchNorm1d, BatchNorm2d, LayerNorm};
pub use sequential::SequentialCell;

use crate::cell::Parameter;
use crate::shape::IntoShape;
use crate::tensor::{Tensor, operation};

/// A parameter drawn uniformly from `-bound..bound`.
#[track_caller]
fn uniform(layer: &'static str, shape: impl IntoShape, bound: f64) -> Parameter {
    Parameter::new(operation(layer, &[], || Ok(Tensor::rand(shape) * (2.0 * bound) - bound)))
}

/// The bound for the weights and biases of a layer with this many inputs to each output.
fn fan_in_bound(fan_in: usize) -> f64 {
    (fan_in.max(1) as f64).sqrt().recip()
}
