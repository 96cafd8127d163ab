//! The records of a text one at a time, each with its line.

use super::CsvSource;
use crate::error::{Result, ensure, error};
use csv::{ErrorKind, Reader, ReaderBuilder, StringRecord};
use std::io::{self, BufRead, Read};
use std::ops::Range;

/// Hands the CSV reader no more than a line at once, and so knows where it is. That reader's own count misses lone
/// carriage returns, and it tells neither of the empty lines that it skips nor of a quote that never closes.
struct Lines<'a> {
    text: &'a mut dyn BufRead,
    /// That of the next byte, from 1.
    line: usize,
    /// How many came last. With a line feed after them, they all end one line.
    carriage_returns: usize,
    /// The first line with anything on it since this was last taken.
    record_start: Option<usize>,
    reads_past_end: usize,
}

fn find_line_end(bytes: &[u8]) -> Option<usize> {
    const BLOCK: usize = 32;
    let is_end = |byte: &u8| (*byte == b'\n') | (*byte == b'\r');
    // Without a branch for each byte, a block is tested in vectors.
    let start =
        BLOCK * bytes.chunks(BLOCK).position(|block| block.iter().fold(false, |any, byte| any | is_end(byte)))?;
    Some(start + bytes[start..].iter().position(is_end)?)
}

impl Lines<'_> {
    /// Passes over so many lines, and the empty ones after them.
    fn skip(&mut self, count: usize) -> io::Result<()> {
        while let Some(&next) = self.text.fill_buf()?.first()
            && (self.line <= count || matches!(next, b'\r' | b'\n'))
        {
            _ = self.read(&mut [0; 256])?;
        }
        self.record_start = None;
        Ok(())
    }
}

impl Read for Lines<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let available = self.text.fill_buf()?;
        if available.is_empty() {
            // One more line end closes any record but one that is inside a quote.
            self.reads_past_end += 1;
            return if self.reads_past_end == 1 { (&b"\n"[..]).read(out) } else { Ok(0) };
        }
        let available = &available[..available.len().min(out.len())];
        let end = find_line_end(available);
        let len = end.map_or(available.len(), |end| end + 1);
        out[..len].copy_from_slice(&available[..len]);
        self.text.consume(len);
        if end != Some(0) {
            self.carriage_returns = 0;
            self.record_start.get_or_insert(self.line);
        }
        match end.map(|end| out[end]) {
            Some(b'\r') => (self.line, self.carriage_returns) = (self.line + 1, self.carriage_returns + 1),
            Some(_) => self.line = self.line + 1 - std::mem::take(&mut self.carriage_returns),
            None => {}
        }
        Ok(len)
    }
}

pub(super) struct Records<'a> {
    source: &'a CsvSource,
    reader: Reader<Lines<'a>>,
}

impl<'a> Records<'a> {
    pub fn new(source: &'a CsvSource, text: &'a mut dyn BufRead, delimiter: u8, skip_lines: usize) -> Result<Self> {
        let mut lines = Lines { text, line: 1, carriage_returns: 0, record_start: None, reads_past_end: 0 };
        lines.skip(skip_lines).map_err(|cause| source.unreadable(cause))?;
        let reader = ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(lines);
        Ok(Self { source, reader })
    }

    /// Reads the next record into `cells`, with the spaces around them, and gives the lines that it takes up.
    pub fn next(&mut self, cells: &mut StringRecord) -> Result<Option<Range<usize>>> {
        let (outcome, file) = (self.reader.read_record(cells), &self.source.name);
        let lines = self.reader.get_mut();
        let line = lines.record_start.take().unwrap_or(lines.line);
        match outcome.map_err(csv::Error::into_kind) {
            Ok(false) => Ok(None),
            Ok(true) => {
                let (is_closed, column) = (lines.reads_past_end < 2, cells.len());
                ensure!(is_closed, Format, "{file}, line {line}, column {column}: a quote opens here and never closes");
                Ok(Some(line..lines.line))
            }
            Err(ErrorKind::Io(cause)) => Err(self.source.unreadable(cause)),
            Err(_) => Err(error!(Format, "{file}, line {line}: the text is not UTF-8; save it as \"CSV UTF-8\"")),
        }
    }
}

/// The number of cells up to the last that is not blank.
pub(super) fn filled_len(cells: &StringRecord) -> usize {
    cells.len() - cells.iter().rev().take_while(|cell| cell.trim().is_empty()).count()
}
