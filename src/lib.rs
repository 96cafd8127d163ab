//! An embeddable deep-learning framework.
#![allow(dead_code, unused_imports)]

mod backend;
mod compiler;
mod dtype;
mod error;
mod ir;
mod shape;

pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
