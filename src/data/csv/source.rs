//! The text of a table, which can be read again and again.

use crate::error::{Error, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::CrcReader;
use parking_lot::Mutex;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek};
use std::path::Path;
use std::sync::OnceLock;

/// A larger file stays on disk, because its text takes several times the room of its numbers.
const MAX_BYTES_IN_MEMORY: u64 = 4 << 20;
const BUFFER_BYTES: usize = 64 << 10;

pub(in crate::data) struct CsvSource {
    /// What errors call it.
    pub name: String,
    text: Text,
}

enum Text {
    InMemory(Vec<u8>),
    /// The checksum is from the first time that all of it was read.
    OnDisk {
        file: Mutex<File>,
        len: u64,
        checksum: OnceLock<u32>,
    },
}

/// UTF-8 without a byte-order mark, also of UTF-16 that has one.
fn decoded(bytes: impl Read) -> impl BufRead {
    BufReader::with_capacity(
        BUFFER_BYTES,
        DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes),
    )
}

impl CsvSource {
    pub fn open(path: &Path) -> Result<Self> {
        let text = || {
            let (mut file, mut bytes) = (File::open(path)?, Vec::new());
            let metadata = file.metadata()?;
            if metadata.is_file() && metadata.len() > MAX_BYTES_IN_MEMORY {
                return Ok(Text::OnDisk { file: file.into(), len: metadata.len(), checksum: OnceLock::new() });
            }
            file.read_to_end(&mut bytes).map(|_| Text::InMemory(bytes))
        };
        let name = path.display().to_string();
        let text = text().map_err(|cause| Error::io(format_args!("cannot read {name}"), cause))?;
        if let Text::InMemory(bytes) = &text
            && let Some(error) = crate::io::lfs_pointer(bytes)
        {
            return Err(error.prefixed(&name));
        }
        Ok(Self { text, name })
    }

    pub fn of_text(text: &str) -> Self {
        Self { name: "the table".into(), text: Text::InMemory(text.into()) }
    }

    pub(super) fn unreadable(&self, cause: std::io::Error) -> Error {
        Error::io(format_args!("cannot read {}", self.name), cause)
    }

    /// Gives `work` the text from its start. One that `reads_all` fails if the text is no longer what it was.
    pub(super) fn read<T>(&self, reads_all: bool, work: impl FnOnce(&mut dyn BufRead) -> Result<T>) -> Result<T> {
        let (mut file, len, checksum) = match &self.text {
            Text::InMemory(bytes) => return work(&mut decoded(&bytes[..])),
            Text::OnDisk { file, len, checksum } => (file.lock(), *len, checksum),
        };
        file.rewind().map_err(|cause| self.unreadable(cause))?;
        let mut reader = CrcReader::new((&*file).take(len));
        let outcome = work(&mut decoded(&mut reader));
        if reads_all {
            std::io::copy(&mut reader, &mut std::io::sink()).map_err(|cause| self.unreadable(cause))?;
            let found = reader.crc().sum();
            ensure!(
                found == *checksum.get_or_init(|| found),
                Io,
                "{} has been written over since the table was read; read it again",
                self.name
            );
        }
        outcome
    }
}
