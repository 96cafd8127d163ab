//! From a CSV file to the names and the rows of a table.

mod cell;
mod header;
mod layout;
mod records;
mod source;

pub(super) use cell::is_missing;
pub(super) use layout::Layout;
pub(super) use source::CsvSource;

/// How [`Table::read`](super::Table::read) takes what a file leaves open.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CsvOptions {
    delimiter: Option<u8>,
    header: Option<bool>,
    skip_lines: usize,
    decimal_comma: Option<bool>,
    pub(super) missing: Option<f32>,
}

impl CsvOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// What separates the cells. By default it is a tab if the first row has one between cells, else a semicolon if it
    /// has that, and else a comma.
    pub fn delimiter(self, delimiter: u8) -> Self {
        Self { delimiter: Some(delimiter), ..self }
    }

    /// Whether the first row names the columns. By default it does if it has no number, and a word above a column of
    /// numbers or an empty first cell above row numbers. It is data if it has numbers wherever the rows below do,
    /// unless they look like labels, as years do. Any other file is an error that asks for this option.
    pub fn header(self, header: bool) -> Self {
        Self { header: Some(header), ..self }
    }

    /// Passes over so many lines at the start. A title of one cell to a line, above names, needs no option.
    pub fn skip_lines(self, skip_lines: usize) -> Self {
        Self { skip_lines, ..self }
    }

    /// Whether `1,5` is one and a half, and `1.5` is not a number. The other mark then separates thousands. By default
    /// each column's cells decide, with those of the others; a `1,234` that they leave open is an error.
    pub fn decimal_comma(self, decimal_comma: bool) -> Self {
        Self { decimal_comma: Some(decimal_comma), ..self }
    }

    /// The float for a cell that is empty, or says `NA`, `N/A`, `#N/A`, `<NA>`, `NaN`, `null`, `None` or `?`. Without it
    /// those are errors.
    pub fn missing(self, value: f32) -> Self {
        Self { missing: Some(value), ..self }
    }
}
