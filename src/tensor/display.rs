//! Tensors as text.

use super::{Tensor, operation_with};
use std::fmt;

impl Tensor {
    fn text(&self, decimals: Option<usize>, is_bare: bool) -> String {
        let text = operation_with("printing", &[self], || {
            let text = self.cast(self.dtype().dequantized()).elements()?.describe(decimals, is_bare)?;
            Ok(if self.is_quantized() { format!("{text}, from {}", self.dtype()) } else { text })
        });
        text.unwrap_or_else(|error| format!("failed tensor: {error}"))
    }
}

/// Shows the elements and the type, or the error. A tensor without axes is just its number. A precision, as in `{:.2}`,
/// sets the decimals; the default is 4.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text(f.precision(), self.rank() == 0))
    }
}

/// As `Display`, always with the type.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text(f.precision(), false))
    }
}
