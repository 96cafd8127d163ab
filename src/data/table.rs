//! The columns of a table as tensors.

use super::CsvOptions;
use super::csv::Row;
use crate::error::{Error, Result, ensure, error};
use crate::tensor::{Tensor, operation_with};
use std::collections::BTreeSet;
use std::path::Path;

/// The cells of a CSV file, in memory. A cell that is not what is asked for is an error that names its line and column.
///
/// ```
/// # use sporecast::prelude::*;
/// let table = data::Table::parse("length;width;kind\r\n5.1;3.5;setosa\r\n7;3.2;versicolor\r\n", &data::CsvOptions::new())?;
/// let (labels, kinds) = table.classes("kind")?;
/// let set = data::Dataset::from_tensors((table.floats(["length", "width"])?, labels));
/// assert_eq!((set.size(), kinds), (Some(2), vec!["setosa".into(), "versicolor".into()]));
/// # Ok::<(), sporecast::Error>(())
/// ```
pub struct Table {
    file: String,
    names: Vec<String>,
    rows: Vec<Row>,
    options: CsvOptions,
}

/// A column's name, in any letter case unless two differ only in that, or its position from 0.
pub trait Column {
    #[doc(hidden)]
    fn position(&self, table: &Table) -> Result<usize>;
}

impl Column for usize {
    fn position(&self, table: &Table) -> Result<usize> {
        ensure!(
            *self < table.width(),
            Index,
            "{} has {} columns, so none at position {self}",
            table.file,
            table.width()
        );
        Ok(*self)
    }
}

impl Column for str {
    fn position(&self, Table { file, names, .. }: &Table) -> Result<usize> {
        let find =
            |test: &dyn Fn(&str) -> bool| Vec::from_iter((0..names.len()).filter(|&column| test(&names[column])));
        let exact = find(&|name| name == self);
        match if exact.is_empty() { find(&|name| name.to_lowercase() == self.to_lowercase()) } else { exact }[..] {
            [only] => Ok(only),
            [] if names.is_empty() => {
                Err(error!(Format, "{file} has no header, so no column `{self}`; use positions, or set `header`"))
            }
            [] => Err(error!(Format, "{file} has no column `{self}`; its columns are {names:?}")),
            [a, b, ..] => {
                Err(error!(Format, "columns {} and {} of {file} are both named `{self}`; use a position", a + 1, b + 1))
            }
        }
    }
}

impl Column for String {
    fn position(&self, table: &Table) -> Result<usize> {
        self.as_str().position(table)
    }
}

impl<C: Column + ?Sized> Column for &C {
    fn position(&self, table: &Table) -> Result<usize> {
        C::position(self, table)
    }
}

fn is_missing(cell: &str) -> bool {
    ["", "na", "n/a", "nan", "null", "?"].iter().any(|word| cell.eq_ignore_ascii_case(word))
}

impl Table {
    /// Reads a UTF-8 file. Any line ends, a byte-order mark, spaces around cells, blank rows and empty columns at the end
    /// make no difference.
    ///
    /// # Errors
    /// If the file cannot be read or has no rows, its rows differ in length, or it needs an option.
    #[track_caller]
    pub fn read(path: impl AsRef<Path>, options: &CsvOptions) -> Result<Self> {
        let file = path.as_ref().display().to_string();
        operation_with("Table::read", &[], || {
            let bytes = std::fs::read(&path).map_err(|cause| Error::io(format_args!("cannot read {file}"), cause))?;
            let text = str::from_utf8(&bytes).map_err(|cause| {
                let line = bytes[..cause.valid_up_to()].split(|&byte| byte == b'\n').count();
                error!(Format, "{file}, line {line}: the text is not UTF-8; save it as \"CSV UTF-8\"")
            })?;
            Self::new(file.clone(), text, options)
        })
    }

    /// As [`read`](Self::read), from text.
    ///
    /// # Errors
    /// As for [`read`](Self::read).
    #[track_caller]
    pub fn parse(text: &str, options: &CsvOptions) -> Result<Self> {
        operation_with("Table::parse", &[], || Self::new("the table".into(), text, options))
    }

    fn new(file: String, text: &str, options: &CsvOptions) -> Result<Self> {
        let (header, rows) = options.parse(text, &file)?;
        let names = header.iter().flat_map(|header| &header.cells).map(str::to_owned).collect();
        Ok(Self { file, names, rows, options: options.clone() })
    }

    /// The names of the columns, or none without a header.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// The number of rows, without the header.
    pub fn height(&self) -> usize {
        self.rows.len()
    }

    /// The number of columns.
    pub fn width(&self) -> usize {
        self.rows[0].cells.len()
    }

    /// These columns as `f32 [rows, columns]`.
    ///
    /// # Errors
    /// If a column is not there, or a cell is not a finite number.
    #[track_caller]
    pub fn floats(&self, columns: impl IntoIterator<Item = impl Column>) -> Result<Tensor> {
        operation_with("Table::floats", &[], || {
            let columns = columns.into_iter().map(|column| column.position(self)).collect::<Result<Vec<_>>>()?;
            let float =
                |row: &Row, column: usize| {
                    match (
                &row.cells[column],
                self.options.number::<f32>(&row.cells[column]),
            ) {
                (_, Some(number)) if number.is_finite() => Ok(number),
                (cell, _) if is_missing(cell) => {
                    self.options.missing.ok_or_else(|| self.blame(row, column, "marks a missing value; set `missing`"))
                }
                (_, Some(_)) => Err(self.blame(row, column, "is too large for an f32")),
                (cell, None) if cell.contains(',') => Err(self.blame(
                    row,
                    column,
                    "is not a number; set `decimal_comma` for a decimal comma, and save without thousands separators",
                )),
                (_, None) => Err(self.blame(row, column, "is not a number")),
            }
                };
            let floats = self.rows.iter().flat_map(|row| columns.iter().map(move |&column| float(row, column)));
            tensor(floats.collect::<Result<_>>()?, &[self.height(), columns.len()])
        })
    }

    /// A column as `i64 [rows]`.
    ///
    /// # Errors
    /// If it is not there, or a cell is not a whole number.
    #[track_caller]
    pub fn integers(&self, column: impl Column) -> Result<Tensor> {
        operation_with("Table::integers", &[], || {
            let column = column.position(self)?;
            let integer = |row: &Row| {
                let whole = || {
                    self.options
                        .number::<f64>(&row.cells[column])
                        .filter(|own| own.fract() == 0.0 && own.abs() < 2f64.powi(53))
                };
                let integer = row.cells[column].parse().ok().or_else(|| Some(whole()? as i64));
                integer.ok_or_else(|| {
                    self.blame(row, column, "is not a whole number; `classes` numbers a column of names")
                })
            };
            tensor::<i64>(self.rows.iter().map(integer).collect::<Result<_>>()?, &[self.height()])
        })
    }

    /// The different texts of a column in order, and for each row the position of its own among them, as `i64 [rows]`.
    /// For a second file, give these texts to [`classes_among`](Self::classes_among).
    ///
    /// # Errors
    /// If the column is not there, or a cell is empty.
    #[track_caller]
    pub fn classes(&self, column: impl Column) -> Result<(Tensor, Vec<String>)> {
        operation_with("Table::classes", &[], || {
            let names = BTreeSet::from_iter(self.texts(&column)?.into_iter().filter(|text| !text.is_empty()));
            let names = Vec::from_iter(names.into_iter().map(str::to_owned));
            Ok((self.classes_among(column, &names)?, names))
        })
    }

    /// For each row, the position of its text among `names`, as `i64 [rows]`.
    ///
    /// # Errors
    /// If the column is not there, or a cell is none of them.
    #[track_caller]
    pub fn classes_among(&self, column: impl Column, names: &[impl AsRef<str>]) -> Result<Tensor> {
        operation_with("Table::classes_among", &[], || {
            let column = column.position(self)?;
            let places: rustc_hash::FxHashMap<_, i64> = names.iter().map(AsRef::as_ref).zip(0..).collect();
            let class = |row: &Row| {
                places
                    .get(&row.cells[column])
                    .copied()
                    .ok_or_else(|| self.blame(row, column, "is not the name of a class"))
            };
            tensor(self.rows.iter().map(class).collect::<Result<_>>()?, &[self.height()])
        })
    }

    /// The cells of a column.
    ///
    /// # Errors
    /// If it is not there.
    pub fn texts(&self, column: impl Column) -> Result<Vec<&str>> {
        column.position(self).map(|column| self.rows.iter().map(|row| &row.cells[column]).collect())
    }

    fn blame(&self, row: &Row, column: usize, cause: &str) -> Error {
        let name = self.names.get(column).map(|name| format!(" (`{name}`)")).unwrap_or_default();
        error!(
            Format,
            "{}, line {}, column {}{name}: \"{:.60}\" {cause}",
            self.file,
            row.line,
            column + 1,
            &row.cells[column]
        )
    }
}

fn tensor<T: crate::Element>(elements: Vec<T>, shape: &[usize]) -> Result<Tensor> {
    Tensor::from_vec(elements, shape).into_checked()
}

impl std::fmt::Debug for Table {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Table({} x {}, {:?})", self.height(), self.width(), self.names)
    }
}
