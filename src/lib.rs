#![doc = include_str!("../docs/crate.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

// The macros name this crate, and the layers use them too.
extern crate self as sporecast;

pub mod amp;
mod autodiff;
mod backend;
mod cell;
mod compiler;
pub mod data;
pub mod distributed;
mod dtype;
mod error;
pub mod io;
mod ir;
pub mod jit;
pub mod llm;
pub mod nn;
pub mod ops;
pub mod optim;
mod platform;
mod shape;
mod sparse;
mod tensor;
mod thread;
pub mod train;
mod transform;

pub use autodiff::grad;
pub use backend::{Device, num_threads, set_num_threads, set_tf32};
pub use cell::{
    Argument, Cell, CellSettings, Generator, Gradients, HookHandle, HookResult, Mode, Output, Parameter,
    ParameterTuple, Summary, Walk, value_and_grad, value_and_grad_at, value_and_grad_aux,
};
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
pub use jit::{Mutable, memory_recycle, mutable};
pub use nn::Construct;
pub use ops::{get_rng_state, set_rng_state, set_seed};
pub use shape::{Axes, Axis, Dim, IntoShape, Shape};
pub use sparse::{COOTensor, CSRTensor, RowTensor};
pub use sporecast_macros::{Argument, Cell, Output, jit};
pub use tensor::Tensor;
pub use transform::{Pullback, bprop, cond, hessian, jacfwd, jacrev, jvp, recompute, scan, vjp, vmap, while_loop};

/// What most programs need: `use sporecast::prelude::*`.
pub mod prelude {
    #[doc(no_inline)]
    pub use crate::{
        Argument, Cell, CellSettings, Construct, DType, Device, Dim, Generator, Gradients, Mode, Mutable, Output,
        Parameter, ParameterTuple, Result, Tensor, amp, bprop, cond, data, distributed, grad, hessian, io, jacfwd,
        jacrev, jit, jvp, llm, memory_recycle, mutable, nn, nn::Loss, ops, optim, optim::Optimizer, recompute, scan,
        set_seed, train, value_and_grad, value_and_grad_at, value_and_grad_aux, vjp, vmap, while_loop,
    };
}

/// Runs the examples in the manual as tests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/debugging.md")]
#[doc = include_str!("../docs/dynamic-shapes.md")]
#[doc = include_str!("../docs/files.md")]
#[doc = include_str!("../docs/jit.md")]
#[doc = include_str!("../docs/language-models.md")]
#[doc = include_str!("../docs/onnx.md")]
#[doc = include_str!("../docs/performance.md")]
#[doc = include_str!("../docs/quantization.md")]
#[doc = include_str!("../docs/start.md")]
#[doc = include_str!("../docs/training.md")]
struct Manual;
