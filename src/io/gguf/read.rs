//! Reads a GGUF file's header. Its tensors are read when they are first used.

use super::metadata::{ARRAY, STRING};
use super::{DTYPES, MAGIC, MAX_AXES, MAX_DEPTH, Metadata, alignment};
use crate::error::{Error, Result, ensure, error};
use crate::io::extent::Extent;
use crate::io::files::{self, about};
use crate::io::stored::{Contents, Unread};
use crate::io::weights::by_name;
use crate::io::{Options, Weights};
use crate::shape::Size;
use std::collections::BTreeMap;
use std::path::Path;

/// The largest vocabularies take 20 MB and a million values.
const MAX_HEADER_BYTES: u64 = 1 << 28;
const MAX_VALUES: u64 = 1 << 23;
const BUFFER_LEN: usize = 64 << 10;

/// The block types that tensors cannot have.
const OTHER_TYPES: [(u32, &str); 18] = [
    (9, "Q8_1"),
    (10, "Q2_K"),
    (11, "Q3_K"),
    (15, "Q8_K"),
    (16, "IQ2_XXS"),
    (17, "IQ2_XS"),
    (18, "IQ3_XXS"),
    (19, "IQ1_S"),
    (20, "IQ4_NL"),
    (21, "IQ3_S"),
    (22, "IQ2_S"),
    (23, "IQ4_XS"),
    (29, "IQ1_M"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (39, "MXFP4"),
    (40, "NVFP4"),
    (41, "Q1_0"),
];

pub(in crate::io) fn is_gguf(file: &Extent) -> bool {
    file.clone().take_array().is_ok_and(|start| start == Some(MAGIC))
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    error!(Format, "it is a damaged GGUF file: {cause}")
}

struct Header {
    file: Extent,
    /// Some bytes of the file, and where they start in it.
    buffer: Vec<u8>,
    start: u64,
    position: u64,
    values: u64,
}

impl Header {
    fn bytes(&mut self, len: u64) -> Result<&[u8]> {
        let end = self.position.saturating_add(len);
        ensure!(end <= self.file.len(), Format, "it is cut short or damaged: it ends within its header");
        ensure!(end <= MAX_HEADER_BYTES, Format, "its header is larger than the limit of 256 MiB");
        if end > self.start + self.buffer.len() as u64 {
            (self.buffer, self.start) =
                (self.file.slice(self.position, len.max(BUFFER_LEN as u64)).to_vec()?, self.position);
        }
        let first = std::mem::replace(&mut self.position, end) - self.start;
        Ok(&self.buffer[first as usize..][..len as usize])
    }

    fn number<T: bytemuck::Pod>(&mut self) -> Result<T> {
        self.bytes(size_of::<T>() as u64).map(bytemuck::pod_read_unaligned)
    }

    /// The number of values or tensors that follow.
    fn count(&mut self) -> Result<u64> {
        let count = self.number::<u64>()?;
        ensure!(
            count <= self.file.len() - self.position,
            Format,
            "it is cut short or damaged: it has no room for a list of {count}"
        );
        self.values += count;
        ensure!(self.values <= MAX_VALUES, Format, "its header has more values than the limit of 2^23");
        Ok(count)
    }

    fn string(&mut self) -> Result<Vec<u8>> {
        let len = self.number()?;
        self.bytes(len).map(Vec::from)
    }

    fn name(&mut self) -> Result<String> {
        String::from_utf8(self.string()?).map_err(|_| damaged("a name is not UTF-8"))
    }

    fn value(&mut self, code: u32, depth: usize) -> Result<Metadata> {
        match code {
            STRING => Ok(String::from_utf8(self.string()?)
                .map_or_else(|text| Metadata::Bytes(text.into_bytes()), Metadata::String)),
            ARRAY => {
                ensure!(depth < MAX_DEPTH, Format, "its arrays are nested deeper than the limit of {MAX_DEPTH}");
                let code = self.number()?;
                (0..self.count()?).map(|_| self.value(code, depth + 1)).collect()
            }
            _ => {
                let (size, read) = Metadata::number_reader(code)
                    .ok_or_else(|| damaged(format_args!("a value has the type {code}")))?;
                self.bytes(size as u64).map(read)
            }
        }
    }

    /// Its name, its type, and its offset.
    fn tensor(&mut self) -> Result<(String, crate::ir::Type, u64)> {
        let (name, rank) = (self.name()?, self.number::<u32>()?);
        ensure!(rank as usize <= MAX_AXES, Format, "`{name}` has {rank} axes, and GGUF allows {MAX_AXES}");
        let mut shape = (0..rank).map(|_| self.number::<i64>()).collect::<Result<Vec<_>>>()?;
        let code = self.number::<u32>()?;
        let Some(&(dtype, _)) = DTYPES.iter().find(|(_, known)| *known == code) else {
            let other = OTHER_TYPES.iter().find(|(known, _)| *known == code);
            let other = other.map_or_else(|| format!("number {code}"), |(_, name)| (*name).into());
            let known = "F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K and Q6_K";
            return Err(error!(Format, "`{name}` has the block type {other}; those that can be read are {known}"));
        };
        let columns = shape.first().copied().unwrap_or(1);
        ensure!(
            columns % dtype.block_len() as i64 == 0,
            Format,
            "`{name}` has rows of {columns}, which are no whole blocks of {dtype}"
        );
        shape.reverse();
        let ty = crate::ir::sized(dtype, &Vec::from_iter(shape.into_iter().map(Size::from)));
        Ok((name.clone(), ty.map_err(|error| damaged(format_args!("`{name}`: {error}")))?, self.number()?))
    }
}

fn read(file: Extent, path: &Path, options: &Options) -> Result<Weights> {
    ensure!(is_gguf(&file), Format, "it is not a GGUF file: it does not start with `GGUF`");
    let mut header = Header { file, buffer: Vec::new(), start: 0, position: MAGIC.len() as u64, values: 0 };
    match header.number::<u32>()? {
        2 | 3 => {}
        version if (1..=3).contains(&version.swap_bytes()) => {
            return Err(error!(Format, "it is a big-endian GGUF file; use a little-endian one"));
        }
        version => return Err(error!(Format, "it has GGUF version {version}, and only 2 and 3 can be read")),
    }
    let ([tensors, values], mut metadata) = ([header.count()?, header.count()?], BTreeMap::new());
    for _ in 0..values {
        let (name, code) = (header.name()?, header.number()?);
        ensure!(!metadata.contains_key(&name), Format, "two of its values are named `{name}`");
        metadata.insert(name, header.value(code, 0)?);
    }
    let mut list = (0..tensors).map(|_| header.tensor()).collect::<Result<Vec<_>>>()?;
    list.sort_by_key(|(_, ty, offset)| (*offset, ty.bytes()));
    let (alignment, mut end) = (alignment(&metadata)?, 0);
    let data = header.file.slice(header.position.next_multiple_of(alignment), u64::MAX);
    let unread = |(name, ty, offset): (String, crate::ir::Type, u64)| {
        // A wrong type or size in the header would otherwise give wrong numbers.
        ensure!(
            offset == end,
            Format,
            "it is damaged: `{name}` starts at {offset}, where the tensor before it ends at {end}"
        );
        let extent = data.slice(offset, ty.bytes() as u64);
        let missing = ty.bytes() as u64 - extent.len();
        ensure!(missing == 0, Format, "it is cut short: `{name}` lacks {missing} of its {} bytes", ty.bytes());
        end = (offset + extent.len()).next_multiple_of(alignment);
        let shape = Vec::from_iter(ty.shape.iter().filter_map(Size::constant));
        Unread::new(&name, ty.dtype, &shape, extent).map(|tensor| (name, tensor))
    };
    let tensors = by_name(list.into_iter().map(unread).collect::<Result<Vec<_>>>()?)?;
    Ok(Weights { metadata, ..Weights::lazy(Contents { tensors, texts: BTreeMap::new() }, path, options)? })
}

/// The file at `path`, and the others if it is one of several parts.
pub(in crate::io) fn open(file: Extent, path: &Path, options: &Options) -> Result<Weights> {
    let weights = read(file, path, options)?;
    let count = weights.metadata.get("split.count").and_then(Metadata::as_usize).unwrap_or(1);
    if count <= 1 {
        return Ok(weights);
    }
    files::check_on_disk(options)?;
    let ending = format!("-of-{count:05}.gguf");
    let stem = path.file_name().and_then(|name| name.to_str()?.strip_suffix(&ending)?.rsplit_once('-'));
    let (stem, _) =
        stem.ok_or_else(|| error!(Format, "it is one of {count} parts, so its name must end like `-00001{ending}`"))?;
    let (mut tensors, mut metadata) = (Vec::new(), BTreeMap::new());
    for name in (1..=count).map(|part| format!("{stem}-{part:05}{ending}")) {
        let path = path.with_file_name(&name);
        let part = about(Path::new(&name), || read(files::open(&path, options)?, &path, options))?;
        tensors.extend(part.tensors);
        metadata.extend(part.metadata);
    }
    let promised = metadata.get("split.tensors.count").and_then(Metadata::as_usize).unwrap_or(tensors.len());
    ensure!(promised == tensors.len(), Format, "its parts have {} tensors, and should have {promised}", tensors.len());
    metadata.retain(|name, _| !name.starts_with("split."));
    Ok(Weights { tensors: by_name(tensors)?, metadata, ..Weights::default() })
}
