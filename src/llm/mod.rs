//! Generating tokens with a language model: a [`Sampler`] chooses each, and an [`Engine`] serves many requests at once. The layers and the
//! cache are in [`nn`](crate::nn), from [`Batch`](crate::nn::Batch) on.

mod engine;
mod sampler;

pub use engine::{Engine, Finish, Progress, Request, RequestId};
pub use sampler::Sampler;
