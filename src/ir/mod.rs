//! The graph and its primitives.

mod elementwise;
mod window;

pub(crate) use elementwise::{Binary, Compare, Extreme, Reduction, Unary};
pub(crate) use window::Window;
