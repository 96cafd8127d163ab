//! The `.ckpt` format: a protocol buffer that is a list of entries, each with a name and a tensor or a slice of one.
//!
//! Nothing in it says where the list ends. So we add two fields, which MindSpore skips: the first entry has the number of
//! tensors and texts, and the last one ends with the CRC-32 of all bytes before that value.

use super::container;
use super::fields::{Field, key, take_field, text_field, varint_field};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::io::Options;
use crate::io::extent::{Extent, Sink};
use crate::io::protobuf::{MAX_ENTRIES, damaged, delimited_head};
use crate::io::stored::{Contents, Elements, Unread, Unwritten};
use crc32fast::Hasher;
use prost::encoding::{WireType, decode_varint};

/// A larger tensor is cut into several entries.
const SLICE_LEN: usize = 512 << 20;
/// It is followed by the CRC, as a big-endian number of ten bytes.
const TRAILER: &[u8] = b"crc_num\0\0\0\0\0\0";
const TEXT: &str = "str";
/// Far more than a tensor can have.
const MAX_DIMS: usize = 64;

/// The field of the file.
const ENTRY: u32 = 1;
/// The fields of an entry. The last two are ours.
const NAME: u32 = 1;
const TENSOR: u32 = 2;
const HASH_TABLE: u32 = 3;
const COUNT: u32 = 1900;
const CHECKSUM: u32 = 1901;
/// The fields of its tensor.
const DIMS: u32 = 1;
const DTYPE: u32 = 2;
const CONTENT: u32 = 3;

const DTYPES: [(&str, DType); 13] = [
    ("Float64", DType::F64),
    ("Float32", DType::F32),
    ("Float16", DType::F16),
    ("BFloat16", DType::BF16),
    ("Int8", DType::I8),
    ("Int16", DType::I16),
    ("Int32", DType::I32),
    ("Int64", DType::I64),
    ("UInt8", DType::U8),
    ("UInt16", DType::U16),
    ("UInt32", DType::U32),
    ("UInt64", DType::U64),
    ("Bool", DType::Bool),
];

pub(in crate::io) fn write_checkpoint(contents: &Contents<Unwritten>, options: &Options, sink: Sink) -> Result<()> {
    let entries = |sink: Sink| write_entries(contents, SLICE_LEN, sink);
    match (&options.key, options.is_cbc, options.has_crc) {
        (None, false, false) => entries(sink).map(drop),
        (None, false, true) => entries(sink).and_then(|crc| sink(&[TRAILER, &crc.to_be_bytes()].concat())),
        (None, true, _) => Err(error!(Value, "the option `cbc` needs a key")),
        (Some(_), _, true) => Err(error!(Value, "MindSpore cannot read a checkpoint that has both a key and a CRC")),
        (Some(key), is_cbc, false) => container::encrypt(key, is_cbc, |sink| entries(sink).map(drop), sink),
    }
}

/// Gives the CRC-32 of what it has written.
fn write_entries(Contents { tensors, texts }: &Contents<Unwritten>, slice_len: usize, sink: Sink) -> Result<u32> {
    let count = tensors.len() + texts.len();
    ensure!(count > 0, Value, "there is nothing to save, and a `.ckpt` of nothing cannot be read");
    let mut writer = Writer { sink, crc: Hasher::new(), slice_len, count: Some(count), left: count };
    for (name, tensor) in tensors {
        ensure!(
            tensor.byte_len() > 0,
            Value,
            "a `.ckpt` cannot hold `{name}`, which has no elements; save as safetensors"
        );
        ensure!(!texts.contains_key(name), Value, "a tensor and a text are both named `{name}`");
        let dtype = DTYPES.iter().find(|(_, dtype)| *dtype == tensor.ty().dtype).map(|(name, _)| name);
        let unfit = || {
            error!(
                Format,
                "a `.ckpt` cannot hold `{name}`, which is {}; save as safetensors, or with `Options::dtype`",
                tensor.ty()
            )
        };
        let dtype = dtype.ok_or_else(unfit)?;
        tensor.read(|bytes| writer.value(name, &tensor.shape(), dtype, bytes))?;
    }
    for (name, text) in texts {
        ensure!(!text.ends_with('\0'), Value, "a `.ckpt` cannot hold `{name}`, which ends with a null character");
        let letters = text.chars().chain(text.is_empty().then_some('\0'));
        writer.value(name, &[0], TEXT, &Vec::from_iter(letters.flat_map(|letter| u32::from(letter).to_le_bytes())))?;
    }
    Ok(writer.crc.finalize())
}

struct Writer<'a> {
    sink: Sink<'a>,
    crc: Hasher,
    slice_len: usize,
    /// The number of values, until it has been written.
    count: Option<usize>,
    /// The number that are still to come.
    left: usize,
}

impl Writer<'_> {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.crc.update(bytes);
        (self.sink)(bytes)
    }

    /// Writes the entries of one tensor or text.
    fn value(&mut self, name: &str, dims: &[usize], dtype: &str, bytes: &[u8]) -> Result<()> {
        self.left -= 1;
        let dims = Vec::from_iter(dims.iter().flat_map(|&size| varint_field(DIMS, size)));
        let mut slices = bytes.chunks(self.slice_len);
        while let Some(slice) = slices.next() {
            let tensor = [&dims[..], &text_field(DTYPE, dtype), &delimited_head(CONTENT, slice.len())].concat();
            let head = [text_field(NAME, name), delimited_head(TENSOR, tensor.len() + slice.len()), tensor].concat();
            let mut tail = self.count.take().map(|count| varint_field(COUNT, count)).unwrap_or_default();
            let is_last = self.left == 0 && slices.len() == 0;
            if is_last {
                tail.extend(key(CHECKSUM, WireType::ThirtyTwoBit));
            }
            let len = head.len() + slice.len() + tail.len() + if is_last { size_of::<u32>() } else { 0 };
            [&delimited_head(ENTRY, len), &head, slice, &tail].into_iter().try_for_each(|part| self.write(part))?;
            if is_last {
                self.write(&self.crc.clone().finalize().to_le_bytes())?;
            }
        }
        Ok(())
    }
}

struct Entry {
    name: String,
    dtype: String,
    dims: Vec<i64>,
    content: Extent,
}

/// Our own fields, as far as a file has them.
#[derive(Default)]
struct Additions {
    count: Option<u64>,
    checksum: Option<u32>,
}

fn text_of(field: &Extent) -> Result<String> {
    String::from_utf8(field.to_vec()?).map_err(damaged)
}

fn read_entry(mut entry: Extent, additions: &mut Additions) -> Result<Entry> {
    let (mut name, mut dtype, mut dims, mut content, mut is_table) = (None, None, Vec::new(), None, false);
    while let Some(field) = take_field(&mut entry)? {
        match field {
            (NAME, Field::Delimited(text)) => name = Some(text_of(&text)?),
            (HASH_TABLE, _) => is_table = true,
            (COUNT, Field::Varint(count)) => additions.count = Some(count),
            (CHECKSUM, Field::Fixed(mut crc)) => additions.checksum = crc.take_array()?.map(u32::from_le_bytes),
            (TENSOR, Field::Delimited(mut tensor)) => {
                while let Some(field) = take_field(&mut tensor)? {
                    match field {
                        (DIMS, Field::Varint(size)) => dims.push(size as i64),
                        (DIMS, Field::Delimited(packed)) if packed.len() <= 10 * MAX_DIMS as u64 => {
                            let mut rest = &packed.to_vec()?[..];
                            while !rest.is_empty() {
                                dims.push(decode_varint(&mut rest).map_err(damaged)? as i64);
                            }
                        }
                        (DTYPE, Field::Delimited(text)) => dtype = Some(text_of(&text)?),
                        (CONTENT, Field::Delimited(bytes)) => content = Some(bytes),
                        (DIMS | DTYPE | CONTENT, _) => return Err(damaged("a tensor has a field of the wrong kind")),
                        _ => {}
                    }
                    ensure!(dims.len() <= MAX_DIMS, Format, "it is damaged: a tensor has over {MAX_DIMS} axes");
                }
            }
            _ => {}
        }
    }
    match (name, dtype, content) {
        (Some(name), Some(dtype), Some(content)) => Ok(Entry { name, dtype, dims, content }),
        (Some(name), ..) if is_table => Err(error!(Format, "`{name}` is a hash table, which is not supported")),
        _ => Err(error!(Format, "it is damaged: an entry lacks its name, its type or its elements")),
    }
}

fn check_crc(bytes: &Extent, expected: u32) -> Result<()> {
    let mut crc = Hasher::new();
    bytes.stream(&mut |buffer| {
        crc.update(buffer);
        Ok(())
    })?;
    ensure!(crc.finalize() == expected, Format, "it is damaged: its CRC does not match");
    Ok(())
}

/// Checks MindSpore's own CRC, if there is one, and gives what comes before it.
fn without_trailer(file: Extent) -> Result<Extent> {
    let message = file.slice(0, file.len().saturating_sub((TRAILER.len() + size_of::<u32>()) as u64));
    let end = file.slice(message.len(), u64::MAX).to_vec()?;
    let Some(Ok(crc)) = end.strip_prefix(TRAILER).map(<[u8; 4]>::try_from) else { return Ok(file) };
    check_crc(&message, u32::from_be_bytes(crc)).map(|()| message)
}

fn read_entries(message: &Extent) -> Result<Vec<Entry>> {
    let (mut rest, mut entries, mut additions) = (message.clone(), Vec::new(), Additions::default());
    while let Some(field) = take_field(&mut rest)? {
        ensure!(entries.len() < MAX_ENTRIES, Format, "it has a list of more entries than the limit of 2^20");
        // The schema has no other field, so skipping one would drop an entry whose first byte is damaged.
        let (ENTRY, Field::Delimited(entry)) = field else { return Err(damaged("it has a field that is no entry")) };
        entries.push(read_entry(entry, &mut additions)?);
    }
    ensure!(!entries.is_empty(), Format, "it has no entries, so it is not MindSpore's checkpoint");
    match (additions.count, additions.checksum) {
        (None, None) => {}
        (_, Some(crc)) => check_crc(&message.slice(0, message.len() - size_of::<u32>() as u64), crc)?,
        (Some(count), None) => {
            let found = entries.chunk_by(|a, b| a.name == b.name).count();
            return Err(error!(
                Format,
                "it is cut short or damaged: it lacks its end, and has {found} of {count} values"
            ));
        }
    }
    Ok(entries)
}

pub(in crate::io) fn read_checkpoint(file: Extent) -> Result<Contents<Unread>> {
    let (entries, mut contents) = (read_entries(&without_trailer(file)?)?, Contents::default());
    for slices in entries.chunk_by(|a, b| (&a.name, &a.dtype, &a.dims) == (&b.name, &b.dtype, &b.dims)) {
        let Entry { name, dtype, dims, .. } = &slices[0];
        ensure!(
            !contents.tensors.contains_key(name) && !contents.texts.contains_key(name),
            Format,
            "two entries are named `{name}`"
        );
        let content = Extent::concat(slices.iter().map(|slice| slice.content.clone()).collect());
        if dtype == TEXT {
            let content = content.to_vec()?;
            let (letters, rest) = content.as_chunks();
            let text =
                letters.iter().map(|letter| char::from_u32(u32::from_le_bytes(*letter))).collect::<Option<String>>();
            let text = text.filter(|_| rest.is_empty()).ok_or_else(|| error!(Format, "`{name}` is not valid text"))?;
            contents.texts.insert(name.clone(), text.trim_end_matches('\0').into());
            continue;
        }
        if dtype == crate::io::safetensors::INT4 {
            contents.tensors.insert(name.clone(), Unread::of_nibbles(name, dims, content)?);
            continue;
        }
        let known = DTYPES.iter().find(|(known, _)| known == dtype);
        let (_, dtype) =
            known.ok_or_else(|| error!(Format, "`{name}` has {dtype} elements, which tensors cannot hold"))?;
        // MindSpore's earlier releases wrote a scalar so.
        let dims = if *dims == [0] && content.len() > 0 { &[] } else { &dims[..] };
        contents.tensors.insert(name.clone(), Unread::new(name, *dtype, dims, content)?);
    }
    Ok(contents)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::Tensor;

    #[test]
    fn slices_of_a_tensor_are_joined_and_must_all_be_there() -> Result<()> {
        let elements = Vec::from_iter(0..10i16);
        let tensor = Unwritten::of(&Tensor::from_slice(&elements, [2, 5]))?;
        let (contents, mut bytes) = (Contents { tensors: [("w".into(), tensor)].into(), texts: [].into() }, Vec::new());
        write_entries(&contents, 8, &mut |part| {
            bytes.extend(part);
            Ok(())
        })?;
        let file = Extent::from(bytes::Bytes::from(bytes));
        assert_eq!(Vec::from_iter(read_entries(&file)?.iter().map(|entry| entry.content.len())), [8, 8, 4]);
        assert_eq!(read_checkpoint(file.clone())?.tensors["w"].read()?.tensor()?.to_vec::<i16>()?, elements);
        for len in 0..file.len() {
            assert!(read_checkpoint(file.slice(0, len)).is_err(), "cut at {len}");
        }
        Ok(())
    }
}
