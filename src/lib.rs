//! An embeddable deep-learning framework.
#![allow(dead_code, unused_imports)]

mod backend;
mod dtype;
mod error;
mod ir;

pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
