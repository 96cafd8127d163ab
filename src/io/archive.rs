//! Zip archives, as PyTorch and NumPy write them.

use super::extent::{Extent, Sink, zeroed};
use crate::error::{Error, Result, ensure, error};
use std::collections::BTreeMap;
use std::io::{self, Read, Seek, SeekFrom, Write};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

pub(super) const SIGNATURE: &[u8] = b"PK\x03\x04";
/// How one without entries starts.
pub(super) const EMPTY: &[u8] = b"PK\x05\x06";
/// Deflate cannot shrink anything by more.
const MAX_RATIO: u64 = 1100;

/// Reads an extent as a stream.
pub(super) struct Cursor(pub Extent, pub u64);

impl Read for Cursor {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let part = self.0.slice(self.1, buffer.len() as u64);
        part.read_at(0, &mut buffer[..part.len() as usize]).map_err(io::Error::other)?;
        self.1 += part.len();
        Ok(part.len() as usize)
    }
}

impl Seek for Cursor {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => self.0.len().checked_add_signed(offset),
            SeekFrom::Current(offset) => self.1.checked_add_signed(offset),
        };
        self.1 = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.1)
    }
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    error!(Format, "it is a zip archive that is cut short or damaged: {cause}")
}

/// The entries by name. Those that are compressed are expanded now, and the others stay in the file.
pub(super) fn entries(file: &Extent) -> Result<BTreeMap<String, Extent>> {
    let mut archive = ZipArchive::new(io::BufReader::new(Cursor(file.clone(), 0))).map_err(damaged)?;
    let (mut entries, mut room) = (BTreeMap::new(), file.len().saturating_mul(MAX_RATIO));
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index).map_err(damaged)?;
        let (name, len) = (entry.name().map_err(damaged)?.into_owned(), entry.size());
        room = room.checked_sub(len).ok_or_else(|| damaged("its entries are larger than it can hold"))?;
        let extent = match entry.data_start().filter(|_| entry.compression() == CompressionMethod::Stored) {
            Some(start) => file.slice(start, len),
            None => {
                let mut bytes = zeroed(len)?;
                // Reading to the end compares the checksum.
                entry.read_exact(&mut bytes).and_then(|()| entry.read(&mut [0])).map_err(damaged)?;
                bytes::Bytes::from(bytes).into()
            }
        };
        ensure!(extent.len() == len, Format, "it is cut short within `{name}`");
        entries.insert(name, extent);
    }
    Ok(entries)
}

/// Hands on what is written, and keeps the first error.
struct Forward<'a>(Sink<'a>, &'a mut Result<()>);

impl Write for Forward<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.1.is_ok() {
            *self.1 = self.0(bytes);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Writes an archive without compression, of what `produce` hands on for each entry.
pub(super) fn write<T>(
    entries: impl Iterator<Item = (String, T)>,
    produce: impl Fn(T, Sink) -> Result<()>,
    sink: Sink,
) -> Result<()> {
    let (unwritten, mut outcome) =
        (|cause: &dyn std::fmt::Display| error!(Format, "cannot write the archive: {cause}"), Ok(()));
    let mut writer = ZipWriter::new_stream(Forward(sink, &mut outcome));
    for (name, entry) in entries {
        let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
        writer.start_file(name, options).map_err(|cause| unwritten(&cause))?;
        produce(entry, &mut |bytes| writer.write_all(bytes).map_err(|cause| unwritten(&cause)))?;
    }
    writer.finish().map_err(|cause| unwritten(&cause))?;
    outcome
}
