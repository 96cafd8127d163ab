//! What ONNX's and MindSpore's files share: protocol buffers, the codes of element types, and weights in other files.
//!
//! The schemas keep a list of messages as a list of bytes, whose length is checked as it grows, and which is decoded later.
//! Otherwise two bytes of a file could take hundreds of memory.

use super::extent::Extent;
use super::{Options, files, open_file};
use crate::dtype::DType;
use crate::error::{Error, Result, ensure, error};
use bytes::Bytes;
use prost::Message;
use prost::encoding::{DecodeContext, WireType, decode_key, encode_key, encode_varint};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// Of nodes, weights or anything else in one list.
pub(super) const MAX_ENTRIES: usize = 1 << 20;

/// Of tuples, calls or graphs within one another.
pub(super) const MAX_DEPTH: usize = 32;

pub(super) const DTYPES: [(i32, DType); 13] = [
    (1, DType::F32),
    (2, DType::U8),
    (3, DType::I8),
    (4, DType::U16),
    (5, DType::I16),
    (6, DType::I32),
    (7, DType::I64),
    (9, DType::Bool),
    (10, DType::F16),
    (11, DType::F64),
    (12, DType::U32),
    (13, DType::U64),
    (16, DType::BF16),
];

pub(super) fn dtype(code: i64) -> Result<DType> {
    let known = DTYPES.iter().find(|(number, _)| i64::from(*number) == code).map(|(_, dtype)| *dtype);
    known.ok_or_else(|| {
        error!(
            Format,
            "tensors cannot hold elements of the type with the code {code}: strings, complex, 8-bit floats or 4 bits"
        )
    })
}

pub(super) fn code(dtype: DType) -> i32 {
    DTYPES.iter().find(|entry| entry.1 == dtype).map_or(0, |entry| entry.0)
}

pub(super) fn damaged(cause: impl std::fmt::Display) -> Error {
    error!(Format, "it is cut short, damaged, or of another format: {cause}")
}

pub(super) fn decode<M: Message + Default>(bytes: &Bytes) -> Result<M> {
    let (mut message, mut rest, mut lengths) = (M::default(), bytes.clone(), [0; 32]);
    while !rest.is_empty() {
        let (tag, kind) = decode_key(&mut rest).map_err(damaged)?;
        // No schema has a later field. Numbers take at most eight times their room in the file.
        if let Some(len) = lengths.get_mut(tag as usize).filter(|_| kind == WireType::LengthDelimited) {
            *len += 1;
            ensure!(*len <= MAX_ENTRIES, Format, "it has a list of more entries than the limit of 2^20");
        }
        message.merge_field(tag, kind, &mut rest, DecodeContext::default()).map_err(damaged)?;
    }
    Ok(message)
}

pub(super) fn each<M: Message + Default>(list: &[Bytes]) -> impl Iterator<Item = Result<M>> {
    list.iter().map(decode)
}

pub(super) fn encode(message: &impl Message) -> Bytes {
    message.encode_to_vec().into()
}

/// What comes before the bytes of a field that has so many.
pub(super) fn delimited_head(number: u32, len: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_key(number, WireType::LengthDelimited, &mut bytes);
    encode_varint(len as u64, &mut bytes);
    bytes
}

#[cfg(feature = "mindspore")]
pub(super) fn check_supported(missing: std::collections::BTreeSet<String>) -> Result<()> {
    ensure!(
        missing.is_empty(),
        Format,
        "it has operators that are not supported: {}",
        Vec::from_iter(missing).join(", ")
    );
    Ok(())
}

/// A model can have a file for each weight, and a process only so many open.
const MAX_OPEN_FILES: usize = 32;

/// The files beside a model that hold its weights.
pub(super) struct Neighbours<'a> {
    model: &'a Path,
    options: Options,
    open: BTreeMap<PathBuf, Extent>,
    /// What each was like at its first use, and the number of bytes that have been taken from it.
    used: BTreeMap<PathBuf, (std::fs::Metadata, u64)>,
}

impl<'a> Neighbours<'a> {
    /// With a key they must be encrypted, and offsets count in the plaintext.
    pub fn new(model: &'a Path, options: Options) -> Self {
        Self { model, options, open: BTreeMap::new(), used: BTreeMap::new() }
    }

    /// Without a length, up to the end.
    pub fn read(&mut self, name: &str, offset: i64, len: Option<i64>) -> Result<Bytes> {
        files::check_on_disk(&self.options)?;
        let path = files::external_path(self.model, name)?;
        let (file, taken) = files::about(Path::new(name), || self.open(path))?;
        let (size, end) = (file.len(), len.map_or(file.len() as i64, |len| offset.saturating_add(len)));
        ensure!(
            0 <= offset && offset <= end && end <= size as i64,
            Format,
            "it wants the bytes {offset}..{end} of `{name}`, which has {size}"
        );
        *taken += (end - offset) as u64;
        ensure!(*taken / 16 <= size, Format, "it reads the bytes of `{name}` more than 16 times over");
        files::about(Path::new(name), || file.slice(offset as u64, (end - offset) as u64).to_vec()).map(Bytes::from)
    }

    fn open(&mut self, path: PathBuf) -> Result<(Extent, &mut u64)> {
        let metadata = || path.metadata().map_err(|cause| Error::io("cannot read it", cause));
        let (first_seen, taken) = self.used.entry(path.clone()).or_insert((metadata()?, 0));
        if let Some(file) = self.open.get(&path) {
            return Ok((file.clone(), taken));
        }
        let file = files::open_external(&path, &self.options)?;
        if !open_file::is_same_version(first_seen, &metadata()?) {
            return Err(open_file::changed());
        }
        if self.open.len() == MAX_OPEN_FILES {
            self.open.clear();
        }
        self.open.insert(path, file.clone());
        Ok((file, taken))
    }
}
