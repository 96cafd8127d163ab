//! Reading CSV files.

use crate::cost::{Case, Cost, Outcome, measure};
use sporecast::Error;
use sporecast::data::{CsvOptions, Table};
use std::io::{BufWriter, Write};
use tempfile::NamedTempFile;

pub const CASES: &[Case] = &[("csv_long", long), ("csv_crate", bare_crate), ("csv_wide", wide)];

/// With `COLUMNS`, a file of 111 MB.
const ROWS: usize = 365_000;
const COLUMNS: usize = 32;

fn name(column: usize) -> String {
    format!("feature{column}")
}

/// A header, and numbers from -1 to 1 with six decimals.
fn numeric_file(rows: usize, columns: usize) -> Outcome<NamedTempFile> {
    let file = NamedTempFile::new()?;
    let mut out = BufWriter::new(file.reopen()?);
    writeln!(out, "{}", Vec::from_iter((0..columns).map(name)).join(","))?;
    for cell in 0..rows * columns {
        write!(out, "{:.6}{}", (cell as f64).sin(), if (cell + 1) % columns == 0 { '\n' } else { ',' })?;
    }
    out.flush()?;
    Ok(file)
}

fn long(scale: usize) -> Outcome<Cost> {
    let file = numeric_file(ROWS * scale, COLUMNS)?;
    measure(4 * ROWS * scale * COLUMNS, || Table::read(&file, &CsvOptions::new())?.floats(0..COLUMNS))
}

/// The same numbers into a `Vec`, with nothing but the `csv` crate.
fn bare_crate(scale: usize) -> Outcome<Cost> {
    let file = numeric_file(ROWS * scale, COLUMNS)?;
    measure(4 * ROWS * scale * COLUMNS, || {
        let mut reader = csv::Reader::from_path(&file).map_err(Error::other)?;
        let (mut cells, mut floats) = (csv::StringRecord::new(), Vec::new());
        while reader.read_record(&mut cells).map_err(Error::other)? {
            for cell in &cells {
                floats.push(cell.parse::<f32>().map_err(Error::other)?);
            }
        }
        Ok(floats)
    })
}

/// Every column is asked for by its name.
fn wide(scale: usize) -> Outcome<Cost> {
    let (rows, columns) = (50, 50_000 * scale);
    let file = numeric_file(rows, columns)?;
    measure(4 * rows * columns, || Table::read(&file, &CsvOptions::new())?.floats((0..columns).map(name)))
}
