//! How a file lays out its table, found from its first rows, and the walk over all of its rows.

use super::cell::{Marks, Notation, is_missing};
use super::header::{FirstRow, classify};
use super::records::{Records, filled_len};
use super::{CsvOptions, CsvSource};
use crate::error::{Result, ensure, error};
use csv::StringRecord;
use std::io::Read;

/// In order of preference: cells contain commas more often than semicolons, and those more often than tabs.
const DELIMITERS: [u8; 3] = *b"\t;,";
const SAMPLE_ROWS: usize = 100;
/// Ends a sample of long rows early, though not before `MIN_SAMPLE_ROWS`.
const SAMPLE_BYTES: usize = 1 << 20;
const MIN_SAMPLE_ROWS: usize = 2;

pub(in crate::data) struct Layout {
    delimiter: u8,
    /// That of the names, or of the first row.
    first_line: usize,
    has_header: bool,
    /// Without the empty columns at the end.
    pub width: usize,
    /// One for each column.
    pub notations: Vec<Notation>,
}

/// The first rows that are not blank, trimmed, and the line of each.
struct Sample {
    delimiter: u8,
    lines: Vec<usize>,
    rows: Vec<StringRecord>,
}

impl Sample {
    fn read(source: &CsvSource, delimiter: u8, skip_lines: usize, max_rows: usize) -> Result<Self> {
        source.read(false, |text| {
            let (mut records, mut cells) = (Records::new(source, text, delimiter, skip_lines)?, StringRecord::new());
            let (mut lines, mut rows, mut bytes) = (Vec::new(), Vec::new(), 0);
            while rows.len() < max_rows
                && (bytes < SAMPLE_BYTES || rows.len() < MIN_SAMPLE_ROWS)
                && let Some(span) = records.next(&mut cells)?
            {
                if filled_len(&cells) > 0 {
                    bytes += cells.as_slice().len() + cells.len();
                    lines.push(span.start);
                    rows.push(StringRecord::from_iter(cells.iter().map(str::trim)));
                }
            }
            Ok(Self { delimiter, lines, rows })
        })
    }

    /// What is left without the rows of one cell at the start, if there are some and names follow them.
    fn below_title(mut self) -> Option<Self> {
        let start = self.rows.iter().position(|row| filled_len(row) > 1).filter(|&start| start > 0)?;
        let (title, names) = (&self.rows[start - 1], &self.rows[start]);
        // A title that is padded to the table's width may be a row with a label and no values.
        let fits_as_row = title.len() == names.len()
            && self.lines[start - 1] + 1 == self.lines[start]
            && Notation::parse_any(&self.rows.get(start + 1)?[0]).is_none();
        if fits_as_row && (!title[0].contains(' ') || names.iter().any(|name| !name.is_empty() && is_missing(name))) {
            return None;
        }
        (self.lines, self.rows) = (self.lines.split_off(start), self.rows.split_off(start));
        let is_table = self.rows.get(1)?.len() >= filled_len(&self.rows[0]);
        (is_table && matches!(classify(&self.rows), FirstRow::Names)).then_some(self)
    }

    /// With the delimiter that the file has, from the row at which its table starts.
    fn of_table(source: &CsvSource, options: &CsvOptions) -> Result<Self> {
        let declared = declared_delimiter(source)?;
        let (given, skip_lines) = (options.delimiter.or(declared), options.skip_lines.max(declared.is_some().into()));
        let read = |delimiter: u8, rows: usize| Self::read(source, delimiter, skip_lines, rows);
        let candidates = given.as_ref().map_or(&DELIMITERS[..], std::slice::from_ref);
        let separates =
            |&delimiter: &u8| read(delimiter, 1).is_ok_and(|first| first.rows.iter().any(|row| row.len() > 1));
        let (&last, preferred) = candidates.split_last().expect("there is a delimiter");
        let plain = read(preferred.iter().copied().find(separates).unwrap_or(last), SAMPLE_ROWS)?;
        let first = plain.rows.first().ok_or_else(|| error!(Format, "{} has no rows", source.name))?;
        let could_be_spaced = plain.rows.iter().all(|row| row.len() == 1 && row[0].contains(' '))
            && plain.rows.iter().any(|row| Notation::parse_any(&row[0]).is_some());
        ensure!(
            given.is_some() || !could_be_spaced,
            Format,
            "{}, line {}, column 1: the spaces could separate cells or thousands; set `delimiter` to a space for cells, or \
             to a comma for thousands",
            source.name,
            plain.lines[0]
        );
        let is_table = filled_len(first) > 1
            && plain.rows.iter().all(|row| row.len() >= filled_len(first) && filled_len(row) <= first.len());
        if is_table || options.header.is_some() {
            return Ok(plain);
        }
        Ok(candidates.iter().find_map(|&delimiter| read(delimiter, SAMPLE_ROWS).ok()?.below_title()).unwrap_or(plain))
    }
}

/// That of a first line such as Excel's `sep=;`.
fn declared_delimiter(source: &CsvSource) -> Result<Option<u8>> {
    let mut start = Vec::new();
    source.read(false, |text| text.take(6).read_to_end(&mut start).map_err(|cause| source.unreadable(cause)))?;
    Ok(match start[..] {
        [b's', b'e', b'p', b'=', delimiter, b'\r' | b'\n'] if delimiter != b'\r' => Some(delimiter),
        _ => None,
    })
}

impl Layout {
    /// With the names of the columns, if the file has any.
    pub fn detect(source: &CsvSource, options: &CsvOptions) -> Result<(Self, Vec<String>)> {
        let Sample { delimiter, lines, rows } = Sample::of_table(source, options)?;
        let (first, first_line) = (&rows[0], lines[0]);
        let mut layout = Self {
            delimiter,
            first_line,
            has_header: false,
            width: rows.iter().map(filled_len).fold(0, usize::max).min(first.len()),
            notations: Vec::new(),
        };
        if layout.width < first.len() {
            // The columns that are empty so far may have a cell further down.
            layout.width = layout.max_filled_len(source)?.min(first.len());
        }
        lines.iter().zip(&rows).try_for_each(|(&line, cells)| layout.check_width(source, line, cells))?;
        layout.has_header = options.header.map_or_else(
            || match classify(&rows) {
                FirstRow::Names => Ok(true),
                FirstRow::Data => Ok(false),
                FirstRow::Ambiguous(column, reason) => Err(error!(
                    Format,
                    "{}, line {first_line}, column {}: this row could be names or data; set `header`, or `skip_lines` \
                     for rows above the names ({reason})",
                    source.name,
                    column + 1
                )),
            },
            Ok,
        )?;
        layout.notations = layout.find_notations(source, &rows, options.decimal_comma)?;
        let names = first.iter().take(if layout.has_header { layout.width } else { 0 }).map(str::to_owned).collect();
        Ok((layout, names))
    }

    fn find_notations(
        &self,
        source: &CsvSource,
        sample: &[StringRecord],
        decimal_comma: Option<bool>,
    ) -> Result<Vec<Notation>> {
        let note = |marks: &mut [Marks], row: &StringRecord| {
            marks.iter_mut().zip(row).for_each(|(marks, cell)| marks.note(cell));
        };
        let mut marks = vec![Marks::default(); self.width];
        sample.iter().skip(self.has_header.into()).for_each(|row| note(&mut marks, row));
        // Between semicolons either mark is common, so `1.234` is refused unless some row shows which it is.
        if self.delimiter == b';' && decimal_comma.is_none() && !marks.iter().any(Marks::is_conclusive) {
            self.for_each_row(source, |_, row| {
                note(&mut marks, row);
                Ok(())
            })?;
        }
        Ok(Notation::detect(&marks, self.delimiter, decimal_comma))
    }

    fn max_filled_len(&self, source: &CsvSource) -> Result<usize> {
        source.read(true, |text| {
            let mut records = Records::new(source, text, self.delimiter, self.first_line - 1)?;
            let (mut cells, mut len) = (StringRecord::new(), 0);
            while records.next(&mut cells)?.is_some() {
                len = len.max(filled_len(&cells));
            }
            Ok(len)
        })
    }

    fn check_width(&self, source: &CsvSource, line: usize, cells: &StringRecord) -> Result<()> {
        let (width, first_line, len) = (self.width, self.first_line, cells.len());
        ensure!(
            len == width || len > width && filled_len(cells) <= width,
            Format,
            "{}, line {line}, column {}: the row has {len} cells, but line {first_line} has {width}; if the table has a \
             title or another delimiter, set `skip_lines` or `delimiter`",
            source.name,
            len.min(width) + 1
        );
        Ok(())
    }

    /// Shows `visit` each row of data with its line. It has at least `width` cells, with the spaces around them.
    pub fn for_each_row(
        &self,
        source: &CsvSource,
        mut visit: impl FnMut(usize, &StringRecord) -> Result<()>,
    ) -> Result<()> {
        source.read(true, |text| {
            let mut records = Records::new(source, text, self.delimiter, self.first_line - 1)?;
            let (mut cells, empty, mut next_line) =
                (StringRecord::new(), StringRecord::from(vec![""]), self.first_line);
            while let Some(lines) = records.next(&mut cells)? {
                // A table of one column has its missing values as blank lines, or as `""`.
                let is_quoted_empty = self.width == 1 && cells == empty;
                if filled_len(&cells) == 0 && !is_quoted_empty {
                    continue;
                }
                if self.width == 1 {
                    (next_line..lines.start).try_for_each(|line| visit(line, &empty))?;
                    next_line = lines.end;
                }
                self.check_width(source, lines.start, &cells)?;
                if lines.start > self.first_line || !self.has_header {
                    visit(lines.start, &cells)?;
                }
            }
            Ok(())
        })
    }
}
