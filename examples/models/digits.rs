//! Small images of digits, built into the program.

use sporecast::data::{CsvOptions, Dataset, Table};
use sporecast::prelude::*;

/// Optical Recognition of Handwritten Digits, E. Alpaydin and C. Kaynak, UCI Machine Learning Repository, CC BY 4.0.
/// Each line has 64 pixels from 0 to 16, and then the label.
const DIGITS: &str = include_str!("digits.csv");

/// The digits to train on, and every fifth to test on.
pub fn digits() -> Result<[Dataset<(Tensor, Tensor)>; 2]> {
    let table = Table::parse(DIGITS, &CsvOptions::new())?;
    let (images, labels) = ((table.floats(0..64)? / 16).reshape([-1, 1, 8, 8]), table.integers(64)?);
    let held_out = (Tensor::arange(table.height()) % 5).eq(4);
    let parts = [!&held_out, held_out].map(|part| part.nonzero().squeeze(1));
    Ok(parts.map(|rows| Dataset::from_tensors((images.index_select(0, &rows), labels.index_select(0, &rows)))))
}
