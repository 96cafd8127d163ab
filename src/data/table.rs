//! The columns of a table as tensors.

use super::column::Names;
use super::csv::{CsvSource, Layout, is_missing};
use super::{Column, CsvOptions};
use crate::backend::{Array, Device};
use crate::dtype::DType;
use crate::error::{Error, Result, ensure, error};
use crate::ir::{Op, Span, Type};
use crate::shape::guards::current_trace;
use crate::tensor::{Tensor, operation_with};
use once_cell::sync::OnceCell;
use rustc_hash::{FxHashMap, FxHashSet};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// After so many passes for the text of one column each, the next takes all, so that time does not grow as their square.
const MAX_SINGLE_PASSES: usize = 4;

const AMBIGUOUS_POINT: &str =
    "has a point that could be decimal; set `decimal_comma` to false if so, or to true for thousands";

/// The cells of a CSV file. A cell that is not what is asked for is an error that names its line and column.
///
/// It holds an `f32` for each cell, and the text of a column once that is asked for. A file of more than 4 MiB stays open
/// for that.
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
    pub(super) source: CsvSource,
    pub(super) names: Names,
    layout: Layout,
    height: usize,
    /// `f32 [height, width]` on the host. A cell that is no float has a 0.
    numbers: Array,
    columns: Vec<ColumnState>,
    text_passes: AtomicUsize,
    /// Those of every column, once too many have had passes of their own.
    all_texts: OnceCell<Box<[Texts]>>,
}

#[derive(Default)]
struct ColumnState {
    /// The line and the text of the first cell that is no float.
    first_non_float: Option<Box<(usize, String)>>,
    /// Whether a cell is anything but a whole number that its `f32` holds exactly.
    has_non_integer: bool,
    /// Its own alone, if it has had a pass over the file to itself.
    texts: OnceCell<Box<[Texts]>>,
}

/// The cells of a column, end to end.
#[derive(Default)]
struct Texts {
    joined: String,
    ends: Vec<usize>,
}

impl ColumnState {
    #[inline]
    fn note_float(&mut self, cell: &str, float: f32) {
        // A longer cell may have a fraction that the float has lost, and so may one with an exponent.
        let is_exact =
            || float as i32 as f32 == float && float.abs() < 1e7 && cell.len() <= 8 && !cell.contains(['e', 'E']);
        self.has_non_integer = self.has_non_integer || !is_exact();
    }

    /// The float that stands for the cell.
    fn note_non_float(&mut self, line: usize, cell: &str, missing: Option<f32>) -> f32 {
        self.has_non_integer = true;
        missing.filter(|_| is_missing(cell)).unwrap_or_else(|| {
            self.first_non_float.get_or_insert_with(|| (line, cell.to_owned()).into());
            0.0
        })
    }
}

impl Table {
    /// Reads a UTF-8 or UTF-16 file. Any line ends, a byte-order mark, a title, spaces around cells, blank rows and empty columns at
    /// the end make no difference. In a table of one column, a blank line between rows is a missing value.
    ///
    /// # Errors
    /// If the file cannot be read or has no rows, its rows differ in length, or it needs an option.
    #[track_caller]
    pub fn read(path: impl AsRef<Path>, options: &CsvOptions) -> Result<Self> {
        operation_with("Table::read", &[], || Self::new(CsvSource::open(path.as_ref())?, options))
    }

    /// As [`read`](Self::read), from text.
    ///
    /// # Errors
    /// As for [`read`](Self::read).
    #[track_caller]
    pub fn parse(text: &str, options: &CsvOptions) -> Result<Self> {
        operation_with("Table::parse", &[], || Self::new(CsvSource::of_text(text), options))
    }

    fn new(source: CsvSource, options: &CsvOptions) -> Result<Self> {
        let (layout, names) = Layout::detect(&source, options)?;
        let mut columns = Vec::from_iter((0..layout.width).map(|_| ColumnState::default()));
        let mut floats = Vec::<f32>::new();
        layout.for_each_row(&source, |line, cells| {
            let reserved = floats.try_reserve(layout.width);
            reserved.map_err(|_| error!(Memory, "{}, line {line}: there is no memory for more rows", source.name))?;
            floats.extend(columns.iter_mut().zip(&layout.notations).zip(cells).map(|((column, notation), cell)| {
                match notation.parse::<f32>(cell) {
                    Some(float) if float.is_finite() => {
                        column.note_float(cell, float);
                        float
                    }
                    _ if column.first_non_float.is_some() => 0.0,
                    _ => column.note_non_float(line, cell.trim(), options.missing),
                }
            }));
            Ok(())
        })?;
        let height = floats.len() / layout.width;
        ensure!(height > 0, Format, "{} has a header and no rows", source.name);
        let ty = Type::new(DType::F32, &[height.into(), layout.width.into()]);
        let numbers = Array::from_vec(ty, floats)?;
        let (names, text_passes, all_texts) = (Names::new(names), 0.into(), OnceCell::new());
        Ok(Self { source, names, layout, height, numbers, columns, text_passes, all_texts })
    }

    /// The names of the columns, or none without a header.
    pub fn names(&self) -> &[String] {
        &self.names.list
    }

    /// The number of rows, without the header.
    pub fn height(&self) -> usize {
        self.height
    }

    /// The number of columns.
    pub fn width(&self) -> usize {
        self.layout.width
    }

    /// These columns as `f32 [rows, columns]`.
    ///
    /// # Errors
    /// If a column is not there, or a cell is not a finite number.
    #[track_caller]
    pub fn floats(&self, columns: impl IntoIterator<Item = impl Column>) -> Result<Tensor> {
        operation_with("Table::floats", &[], || {
            let columns = columns.into_iter().map(|column| column.position(self)).collect::<Result<Vec<_>>>()?;
            let faults =
                columns.iter().filter_map(|&column| Some((self.columns[column].first_non_float.as_ref()?, column)));
            if let Some((fault, column)) = faults.min_by_key(|(fault, _)| fault.0) {
                return Err(self.cell_error(fault.0, column, &fault.1, self.why_no_float(column, &fault.1)));
            }
            let (array, device) = (self.select(&columns)?, Device::default_device()?);
            match current_trace() {
                Some(_) => array.read(|bytes| Tensor::from_bytes(array.ty().clone(), bytes)),
                None => array.to(device).map(Tensor::stored),
            }
        })
    }

    /// Most of the table's columns, side by side, share its memory. Fewer are copied, so as not to keep it all alive.
    fn select(&self, columns: &[usize]) -> Result<Array> {
        let are_adjacent = columns.windows(2).all(|pair| pair[0] + 1 == pair[1]);
        if are_adjacent && 2 * columns.len() > self.width() {
            let span = Span { axis: 1, start: columns[0].into(), step: 1, len: columns.len().into() };
            return self.numbers.view(&Op::Slice(span), self.numbers.ty().resized(1, columns.len().into()));
        }
        let positions = Vec::from_iter(columns.iter().map(|&column| column as i64));
        let ty = Type::new(DType::I64, &[columns.len().into()]);
        let positions = Array::from_bytes(Device::CPU, ty, bytemuck::cast_slice(&positions))?;
        Ok(Device::CPU.apply(&Op::IndexSelect(1), &[&self.numbers, &positions])?.remove(0))
    }

    fn why_no_float(&self, column: usize, cell: &str) -> &'static str {
        let notation = self.layout.notations[column];
        match notation.parse::<f32>(cell) {
            _ if cell.is_empty() && self.width() == 1 => {
                "marks a missing value; set `missing`, or remove the blank line"
            }
            _ if is_missing(cell) => "marks a missing value; set `missing`",
            Some(_) => "is too large for an f32",
            None if !cell.chars().all(|symbol| symbol.is_ascii_digit() || "+-.,".contains(symbol)) => "is not a number",
            None if notation.is_ambiguous(cell) => AMBIGUOUS_POINT,
            None if notation.decimal_comma => {
                "is not a number with a decimal comma; set `decimal_comma(false)` for a decimal point"
            }
            None if cell.contains(',') => {
                "is not a number; set `decimal_comma` to true for a decimal comma, or to false for thousands"
            }
            None => "is not a number",
        }
    }

    /// A column as `i64 [rows]`.
    ///
    /// # Errors
    /// If it is not there, or a cell is not a whole number. Also as for [`texts`](Self::texts).
    #[track_caller]
    pub fn integers(&self, column: impl Column) -> Result<Tensor> {
        operation_with("Table::integers", &[], || {
            let column = column.position(self)?;
            let notation = self.layout.notations[column];
            if !self.columns[column].has_non_integer {
                let floats = self.select(&[column])?.to_vec::<f32>()?;
                return vector(floats.into_iter().map(|float| float as i64).collect());
            }
            let is_whole = |float: &f64| float.fract() == 0.0 && float.abs() < 2f64.powi(53);
            let cause = |cell: &str| match notation.is_ambiguous(cell) {
                true => AMBIGUOUS_POINT,
                false => "is not a whole number; `classes` numbers a column of names",
            };
            self.map_texts(column, cause, |cell| {
                notation.parse(cell).or_else(|| Some(notation.parse(cell).filter(is_whole)? as i64))
            })
        })
    }

    /// The different texts of a column in order, and for each row the position of its own among them, as `i64 [rows]`.
    /// For a second file, give these texts to [`classes_among`](Self::classes_among).
    ///
    /// # Errors
    /// If a cell is empty. Also as for [`texts`](Self::texts).
    #[track_caller]
    pub fn classes(&self, column: impl Column) -> Result<(Tensor, Vec<String>)> {
        operation_with("Table::classes", &[], || {
            let mut distinct = FxHashSet::default();
            self.cells(column.position(self)?)?
                .filter(|cell| !cell.is_empty())
                .for_each(|cell| _ = distinct.insert(cell));
            let mut names = Vec::from_iter(distinct.into_iter().map(str::to_owned));
            names.sort_unstable();
            Ok((self.classes_among(column, &names)?, names))
        })
    }

    /// For each row, the position of its text among `names`, as `i64 [rows]`.
    ///
    /// # Errors
    /// If a cell is none of them. Also as for [`texts`](Self::texts).
    #[track_caller]
    pub fn classes_among(&self, column: impl Column, names: &[impl AsRef<str>]) -> Result<Tensor> {
        operation_with("Table::classes_among", &[], || {
            let classes: FxHashMap<_, i64> = names.iter().map(AsRef::as_ref).zip(0..).collect();
            self.map_texts(column.position(self)?, |_| "is not the name of a class", |cell| classes.get(cell).copied())
        })
    }

    /// The cells of a column.
    ///
    /// # Errors
    /// If it is not there, or its text is in a large file that has been written over since it was read.
    pub fn texts(&self, column: impl Column) -> Result<Vec<&str>> {
        Ok(self.cells(column.position(self)?)?.collect())
    }

    fn cells(&self, column: usize) -> Result<impl Iterator<Item = &str>> {
        let single = &self.columns[column].texts;
        let is_single = single.get().is_some()
            || self.all_texts.get().is_none() && self.text_passes.fetch_add(1, Relaxed) < MAX_SINGLE_PASSES;
        let Texts { joined, ends } = if is_single {
            &single.get_or_try_init(|| self.read_texts(column..column + 1))?[0]
        } else {
            &self.all_texts.get_or_try_init(|| self.read_texts(0..self.width()))?[column]
        };
        Ok(ends.iter().scan(0, |start, &end| Some(&joined[std::mem::replace(start, end)..end])))
    }

    /// In one pass over the file.
    fn read_texts(&self, columns: std::ops::Range<usize>) -> Result<Box<[Texts]>> {
        let mut all = Box::from_iter(columns.clone().map(|_| Texts::default()));
        self.layout.for_each_row(&self.source, |_, cells| {
            for (texts, column) in all.iter_mut().zip(columns.clone()) {
                texts.joined.push_str(cells[column].trim());
                texts.ends.push(texts.joined.len());
            }
            Ok(())
        })?;
        Ok(all)
    }

    /// `cause` is for a cell that gives no integer.
    fn map_texts(
        &self,
        column: usize,
        cause: impl Fn(&str) -> &'static str,
        integer: impl Fn(&str) -> Option<i64>,
    ) -> Result<Tensor> {
        let integers = self.cells(column)?.enumerate().map(|(row, cell)| match integer(cell) {
            Some(integer) => Ok(integer),
            None => Err(self.cell_error(self.line_of(row)?, column, cell, cause(cell))),
        });
        vector(integers.collect::<Result<_>>()?)
    }

    fn line_of(&self, row: usize) -> Result<usize> {
        let (mut rows, mut found) = (0.., 0);
        self.layout.for_each_row(&self.source, |line, _| {
            found = if rows.next() == Some(row) { line } else { found };
            Ok(())
        })?;
        Ok(found)
    }

    fn cell_error(&self, line: usize, column: usize, cell: &str, cause: &str) -> Error {
        let name = self.names().get(column).map(|name| format!(" (`{name}`)")).unwrap_or_default();
        error!(Format, "{}, line {line}, column {}{name}: \"{cell:.60}\" {cause}", self.source.name, column + 1)
    }
}

fn vector(integers: Vec<i64>) -> Result<Tensor> {
    Tensor::from_slice(&integers, [integers.len()]).into_checked()
}

impl std::fmt::Debug for Table {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Table({} x {}, {:?})", self.height(), self.width(), self.names())
    }
}
