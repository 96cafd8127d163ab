//! The `.ckpt` format.

use super::container;
use super::schema::{Checkpoint, Entry, Slice};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::io::Options;
use crate::io::protobuf::{decode, each, encode};
use crate::io::safetensors::Contents;
use crate::io::stored::Stored;
use bytes::Bytes;
use prost::Message;

/// A larger tensor is cut into several entries.
const SLICE: usize = 512 << 20;
/// It is followed by the CRC, as a big-endian number of ten bytes.
const TRAILER: &[u8] = b"crc_num\0\0\0\0\0\0";
const TEXT: &str = "str";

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

pub(in crate::io) fn encode_checkpoint(contents: &Contents, options: &Options) -> Result<Vec<u8>> {
    let plain = encode_entries(contents, SLICE)?;
    match (&options.key, options.is_cbc, options.has_crc) {
        (None, false, false) => Ok(plain),
        (None, false, true) => Ok([&plain[..], TRAILER, &crc32fast::hash(&plain).to_be_bytes()].concat()),
        (None, true, _) => Err(error!(Value, "the option `cbc` needs a key")),
        (Some(_), _, true) => Err(error!(Value, "MindSpore cannot read a checkpoint that has both a key and a CRC")),
        (Some(key), is_cbc, false) => container::encrypt(&plain, key, is_cbc),
    }
}

fn encode_entries(Contents { tensors, texts }: &Contents, slice: usize) -> Result<Vec<u8>> {
    let mut entries = Vec::new();
    let mut add = |name: &str, dims: Vec<i64>, dtype: &str, content: Bytes| {
        let tensor = Slice { dims, dtype: Some(dtype.into()), content: Some(content) };
        entries.push(encode(&Entry { tag: Some(name.into()), tensor: Some(tensor), map_tensor: None }));
    };
    for (name, stored) in tensors {
        ensure!(
            !stored.bytes.is_empty(),
            Value,
            "a `.ckpt` cannot hold `{name}`, which has no elements; save as safetensors"
        );
        ensure!(!texts.contains_key(name), Value, "a tensor and a text are both named `{name}`");
        let dtype = DTYPES.iter().find(|(_, own)| *own == stored.ty.dtype).map_or("", |(name, _)| name);
        for part in stored.bytes.chunks(slice) {
            add(
                name,
                stored.shape().into_iter().map(|size| size as i64).collect(),
                dtype,
                stored.bytes.slice_ref(part),
            );
        }
    }
    for (name, text) in texts {
        let letters = text.chars().chain(text.is_empty().then_some('\0'));
        add(name, vec![0], TEXT, letters.flat_map(|letter| u32::from(letter).to_le_bytes()).collect());
    }
    ensure!(!entries.is_empty(), Value, "there is nothing to save, and a `.ckpt` of nothing cannot be read");
    Ok(Checkpoint { entries }.encode_to_vec())
}

pub(in crate::io) fn decode_checkpoint(mut bytes: Bytes) -> Result<Contents> {
    if let Some((plain, sum)) =
        bytes.split_last_chunk().and_then(|(rest, sum)| Some((rest.strip_suffix(TRAILER)?, *sum)))
    {
        ensure!(crc32fast::hash(plain) == u32::from_be_bytes(sum), Format, "it is damaged: its CRC does not match");
        bytes.truncate(plain.len());
    }
    let entry = |entry: Result<Entry>| match entry? {
        Entry { tag: Some(name), tensor: Some(Slice { dims, dtype: Some(dtype), content: Some(content) }), .. } => {
            Ok(((name, dtype, dims), content))
        }
        Entry { tag: Some(name), map_tensor: Some(_), .. } => {
            Err(error!(Format, "`{name}` is a hash table, which is not supported"))
        }
        _ => Err(error!(Format, "it is damaged: an entry lacks its name, its type or its elements")),
    };
    let (entries, mut contents) =
        (each(&decode::<Checkpoint>(&bytes)?.entries).map(entry).collect::<Result<Vec<_>>>()?, Contents::default());
    ensure!(!entries.is_empty(), Format, "it has no entries, so it is not MindSpore's checkpoint");
    for slices in entries.chunk_by(|a, b| a.0 == b.0) {
        let (name, dtype, dims) = &slices[0].0;
        ensure!(
            !contents.tensors.contains_key(name) && !contents.texts.contains_key(name),
            Format,
            "two entries are named `{name}`"
        );
        let content = if let [(_, whole)] = slices {
            whole.clone()
        } else {
            Vec::from_iter(slices.iter().map(|own| &own.1[..])).concat().into()
        };
        if dtype == TEXT {
            let (letters, rest) = content.as_chunks();
            let text =
                letters.iter().map(|letter| char::from_u32(u32::from_le_bytes(*letter))).collect::<Option<String>>();
            let text = text.filter(|_| rest.is_empty()).ok_or_else(|| error!(Format, "`{name}` is not valid text"))?;
            contents.texts.insert(name.clone(), text.trim_end_matches('\0').into());
            continue;
        }
        let known = DTYPES.iter().find(|(own, _)| own == dtype);
        let (_, dtype) =
            known.ok_or_else(|| error!(Format, "`{name}` has {dtype} elements, which tensors cannot hold"))?;
        // Earlier releases wrote a scalar so.
        let dims = if *dims == [0] && !content.is_empty() { &[] } else { &dims[..] };
        contents.tensors.insert(name.clone(), Stored::new(name, *dtype, dims, content)?);
    }
    Ok(contents)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_of_a_tensor_are_joined_and_must_all_be_there() {
        let stored = Stored::new("w", DType::I16, &[2, 5], (0..20).collect()).unwrap();
        let contents = Contents { tensors: [("w".into(), stored.clone())].into(), ..Contents::default() };
        let mut entries = decode::<Checkpoint>(&encode_entries(&contents, 8).unwrap().into()).unwrap().entries;
        assert_eq!(entries.len(), 3);
        let read = |entries: &[Bytes]| decode_checkpoint(encode(&Checkpoint { entries: entries.to_vec() }));
        assert_eq!(read(&entries).unwrap().tensors["w"].bytes, stored.bytes);
        entries.pop();
        assert!(read(&entries).err().unwrap().to_string().contains("takes 20 bytes, but the file has 16"));
    }
}
