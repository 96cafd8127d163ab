#![doc = include_str!("../docs/crate.md")]

// The macros name this crate, and the layers use them too.
extern crate self as sporecast;

mod autodiff;
mod backend;
mod cell;
mod compiler;
mod dtype;
mod error;
pub mod io;
mod ir;
pub mod jit;
pub mod nn;
pub mod ops;
pub mod optim;
mod shape;
mod tensor;

pub use autodiff::grad;
pub use backend::Device;
pub use cell::{Argument, Cell, Gradients, Mode, Parameter, ParameterTuple, Walk, value_and_grad, value_and_grad_at};
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
pub use jit::{Output, memory_recycle};
pub use nn::Construct;
pub use ops::set_seed;
pub use shape::{Axes, Axis, Dim, IntoShape, Shape};
pub use sporecast_macros::{Argument, Cell, Output, jit};
pub use tensor::Tensor;

/// What most programs need: `use sporecast::prelude::*`.
pub mod prelude {
    #[doc(no_inline)]
    pub use crate::{
        Argument, Cell, Construct, DType, Device, Dim, Gradients, Mode, Output, Parameter, ParameterTuple, Result,
        Tensor, grad, io, jit, memory_recycle, nn, ops, optim, optim::Optimizer, set_seed, value_and_grad,
        value_and_grad_at,
    };
}

/// Runs the examples in the manual as tests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/jit.md")]
#[doc = include_str!("../docs/training.md")]
struct Manual;
