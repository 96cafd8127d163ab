//! Tensors as text.

use super::{Tensor, operation_with};
use std::fmt;

/// Shows the elements and the type, or the error. A precision, as in `{:.2}`, sets the decimals; the default is 4.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match operation_with("printing", &[self], || self.elements()?.describe(f.precision())) {
            Ok(text) => f.write_str(&text),
            Err(error) => write!(f, "failed tensor: {error}"),
        }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
