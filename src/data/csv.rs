//! From the text of a CSV file to the names and the rows of a table.

use crate::error::{Result, ensure, error};
use csv::{Reader, ReaderBuilder, StringRecord, Trim};

/// How [`Table::read`](super::Table::read) takes what a file leaves open.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CsvOptions {
    delimiter: Option<u8>,
    header: Option<bool>,
    skip_lines: usize,
    decimal_comma: bool,
    pub(super) missing: Option<f32>,
}

pub(super) struct Row {
    pub line: usize,
    pub cells: StringRecord,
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

    /// Whether the first row names the columns. By default it does if it has no number and the second has one, it does not
    /// if it has numbers wherever the second has, and any other file is an error that asks for this option.
    pub fn header(self, header: bool) -> Self {
        Self { header: Some(header), ..self }
    }

    /// Passes over so many lines at the start, such as a title.
    pub fn skip_lines(self, skip_lines: usize) -> Self {
        Self { skip_lines, ..self }
    }

    /// Reads `1,5` as one and a half, and refuses points in numbers.
    pub fn decimal_comma(self, decimal_comma: bool) -> Self {
        Self { decimal_comma, ..self }
    }

    /// The float for a cell that is empty, or says `NA`, `N/A`, `NaN`, `null` or `?`. Without it those are errors.
    pub fn missing(self, value: f32) -> Self {
        Self { missing: Some(value), ..self }
    }

    pub(super) fn number<T: std::str::FromStr>(&self, cell: &str) -> Option<T> {
        match self.decimal_comma {
            true if cell.contains('.') => None,
            true => cell.replace(',', ".").parse().ok(),
            false => cell.parse().ok(),
        }
    }

    /// The header, if there is one, and the other rows. They have one length, and none is blank.
    pub(super) fn parse(&self, text: &str, file: &str) -> Result<(Option<Row>, Vec<Row>)> {
        let text = text.trim_start_matches('\u{feff}');
        let start = line_starts(text).take(self.skip_lines).last().unwrap_or(0);
        let separates = |&delimiter: &u8| {
            let mut records = reader(&text[start..], delimiter).into_records().map_while(Result::ok);
            records.find(|cells| !is_blank(cells)).is_some_and(|cells| cells.len() > 1)
        };
        let mut rows =
            rows(text, start, self.delimiter.or_else(|| b"\t;".iter().copied().find(separates)).unwrap_or(b','), file)?;
        ensure!(!rows.is_empty(), Format, "{file} has no rows");
        let width = rows
            .iter()
            .filter_map(|row| Some(row.cells.iter().enumerate().filter(|(_, cell)| !cell.is_empty()).last()?.0 + 1))
            .max();
        let (first, len) = (rows[0].line, rows[0].cells.len().min(width.unwrap_or(0)));
        for Row { line, cells } in &mut rows {
            let (own, is_extra) = (cells.len(), cells.iter().skip(len).any(|cell| !cell.is_empty()));
            ensure!(
                own >= len && !is_extra,
                Format,
                "{file}, line {line}, column {}: the row has {own} cells, but line {first} has {len}; if the table has a title \
                 or another delimiter, set `skip_lines` or `delimiter`",
                own.min(len) + 1
            );
            cells.truncate(len);
        }
        let has_header = self.header.map_or_else(|| shows_header(&rows, file), Ok)?;
        let header = has_header.then(|| rows.remove(0));
        ensure!(!rows.is_empty(), Format, "{file} has a header and no rows");
        Ok((header, rows))
    }
}

fn reader(text: &str, delimiter: u8) -> Reader<&[u8]> {
    ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .trim(Trim::All)
        .from_reader(text.as_bytes())
}

fn is_blank(cells: &StringRecord) -> bool {
    cells.iter().all(str::is_empty)
}

/// Where each line after the first starts.
fn line_starts(text: &str) -> impl Iterator<Item = usize> {
    text.match_indices(['\n', '\r']).map(|(at, _)| at + 1).filter(|&next| !text[next - 1..].starts_with("\r\n"))
}

fn rows(text: &str, start: usize, delimiter: u8, file: &str) -> Result<Vec<Row>> {
    let (mut starts, mut line, mut rows, mut last) = (line_starts(text).peekable(), 1, Vec::<Row>::new(), "");
    for cells in reader(&text[start..], delimiter).into_records() {
        let cells = cells.map_err(|cause| error!(Format, "{file}: {cause}"))?;
        // The reader's own position lies before the empty lines that it skips.
        let rest = text[start + cells.position().map_or(0, |at| at.byte() as usize)..].trim_start_matches(['\n', '\r']);
        line += std::iter::from_fn(|| starts.next_if(|&next| next <= text.len() - rest.len())).count();
        if !is_blank(&cells) {
            last = rest;
            rows.push(Row { line, cells });
        }
    }
    if let Some(Row { line, cells }) = rows.last() {
        let is_open = last.matches('"').count() % 2 == 1 && cells[cells.len() - 1].contains(['\n', '\r']);
        ensure!(!is_open, Format, "{file}, line {line}, column {}: a quote opens here and never closes", cells.len());
    }
    Ok(rows)
}

fn shows_header(rows: &[Row], file: &str) -> Result<bool> {
    let is_number = |cell: &str| cell.replace(',', ".").parse::<f64>().is_ok_and(f64::is_finite);
    let (first, second) = (&rows[0].cells, &rows[rows.len().min(2) - 1].cells);
    let (has_numbers, line) = (first.iter().any(is_number), rows[0].line);
    let odd = first.iter().zip(second).position(|(own, below)| !is_number(own) && is_number(below));
    // Data frames without names are saved with these.
    let counts = first.len() > 1 && first.iter().enumerate().all(|(column, cell)| cell.parse() == Ok(column));
    ensure!(
        has_numbers == odd.is_none() && !counts || rows.len() == 1,
        Format,
        "{file}, line {line}, column {}: this row could be names or data; set `header`, or `skip_lines` for rows above the names",
        odd.unwrap_or(0) + 1
    );
    Ok(!has_numbers)
}
