//! The safetensors format. Files that we write carry `sporecast_version` in their metadata.
//!
//! A quantised tensor is stored as `U8 [rows, bytes]`, and the text `sporecast_quantized` gives its type and its shape in JSON.

use super::extent::{Extent, Sink};
use super::json::UniqueMap;
use super::stored::{Contents, Elements, Unread, Unwritten};
use crate::dtype::DType;
use crate::error::{Error, Result, ensure, error};
use safetensors::tensor::{Dtype, Metadata, TensorInfo};
use serde::de::IgnoredAny;
use std::cmp::Reverse;
use std::collections::BTreeMap;

const VERSION: (&str, &str) = ("sporecast_version", "1");
const QUANTIZED: &str = "sporecast_quantized";
/// MindSpore gives a tensor of `qint4x2` this text under its own name.
pub(super) const INT4: &str = "Int4";
/// The format keeps this name for its own use.
const RESERVED: &str = "__metadata__";
/// Other readers refuse more.
const MAX_HEADER_LEN: u64 = 100_000_000;

const DTYPES: [(DType, Dtype); 13] = [
    (DType::F64, Dtype::F64),
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::U8, Dtype::U8),
    (DType::U16, Dtype::U16),
    (DType::U32, Dtype::U32),
    (DType::U64, Dtype::U64),
    (DType::Bool, Dtype::BOOL),
];

pub(super) fn write(Contents { tensors, texts }: &Contents<Unwritten>, sink: Sink) -> Result<()> {
    ensure!(!tensors.contains_key(RESERVED), Value, "a tensor cannot be named `{RESERVED}`");
    let (key, version) = VERSION;
    ensure!(texts.get(key).is_none_or(|text| text == version), Value, "a text cannot be named `{key}`");
    ensure!(!texts.contains_key(QUANTIZED), Value, "a text cannot be named `{QUANTIZED}`");
    let dtype_of = |tensor: &Unwritten| {
        DTYPES.iter().find(|(ours, _)| *ours == tensor.ty().dtype).map_or(Dtype::U8, |(_, theirs)| *theirs)
    };
    // With the widest elements first, every tensor is aligned.
    let mut ordered = Vec::from_iter(tensors);
    ordered.sort_by_key(|(_, tensor)| Reverse(dtype_of(tensor)));
    let (mut entries, mut quantized, mut end) = (Vec::new(), BTreeMap::new(), 0);
    for &(name, tensor) in &ordered {
        let (ty, mut shape, data_offsets) = (tensor.ty(), tensor.shape(), (end, end + tensor.byte_len()));
        if ty.dtype.is_quantized() {
            let [rows, columns] = ty.matrix();
            quantized.insert(
                name,
                (ty.dtype.to_string(), std::mem::replace(&mut shape, vec![rows, ty.dtype.row_bytes(columns)])),
            );
        }
        entries.push((name.clone(), TensorInfo { dtype: dtype_of(tensor), shape, data_offsets }));
        end = data_offsets.1;
    }
    let blocks = (!quantized.is_empty()).then(|| (QUANTIZED.to_owned(), serde_json::json!(quantized).to_string()));
    let metadata = texts.clone().into_iter().chain([(key.to_owned(), version.to_owned())]).chain(blocks).collect();
    let header = Metadata::new(Some(metadata), entries).map_err(Error::other)?;
    let mut header = serde_json::to_vec(&header).map_err(Error::other)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    ensure!(header.len() as u64 <= MAX_HEADER_LEN, Value, "its names and texts take more than the limit of 100 MB");
    sink(&(header.len() as u64).to_le_bytes())?;
    sink(&header)?;
    ordered.into_iter().try_for_each(|(_, tensor)| tensor.stream(sink))
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    error!(Format, "it is not a whole safetensors file: {cause}")
}

pub(super) fn read(mut file: Extent) -> Result<Contents<Unread>> {
    let header_len = u64::from_le_bytes(file.take_array()?.ok_or_else(|| damaged("it is too short"))?);
    if header_len > MAX_HEADER_LEN {
        return Err(damaged("its header would take more than the limit of 100 MB"));
    }
    let text = file.take(header_len).ok_or_else(|| damaged("it ends within its header"))?.to_vec()?;
    serde_json::from_slice::<UniqueMap<IgnoredAny>>(&text).map_err(damaged)?;
    // This checks that the tensors follow one another without a gap.
    let header: Metadata = serde_json::from_slice(&text).map_err(damaged)?;
    let entries = BTreeMap::from_iter(header.tensors());
    let len = entries.values().map(|info| info.data_offsets.1 as u64).max().unwrap_or(0);
    if len != file.len() {
        return Err(damaged(format_args!("its tensors take {len} bytes, but it has {} for them", file.len())));
    }
    let mut texts = BTreeMap::from_iter(header.metadata().clone().into_iter().flatten());
    if let Some(version) = texts.remove(VERSION.0) {
        ensure!(version == VERSION.1, Format, "it has format version {version}; update sporecast to read it");
    }
    let quantized =
        texts.remove(QUANTIZED).map(|text| serde_json::from_str::<BTreeMap<String, (String, Vec<u64>)>>(&text));
    let quantized = quantized.transpose().map_err(damaged)?.unwrap_or_default();
    let tensor = |(name, info): (String, &TensorInfo)| {
        let known = DTYPES.iter().find(|(_, theirs)| *theirs == info.dtype);
        let (dtype, _) =
            known.ok_or_else(|| error!(Format, "`{name}` has {} elements, which tensors cannot hold", info.dtype))?;
        let (start, end) = info.data_offsets;
        let extent = file.slice(start as u64, (end - start) as u64);
        let tensor = match quantized.get(&name) {
            Some((blocks, shape)) => {
                let known = DType::QUANTIZED.iter().find(|known| known.to_string() == *blocks);
                let unknown = || error!(Format, "`{name}` has {blocks} elements; update sporecast to read it");
                Unread::new(&name, *known.ok_or_else(unknown)?, shape, extent)
            }
            None if *dtype == DType::I8 && texts.get(&name).is_some_and(|text| text == INT4) => {
                texts.remove(&name);
                Unread::of_nibbles(&name, &info.shape, extent)
            }
            None => Unread::new(&name, *dtype, &info.shape, extent),
        };
        tensor.map(|tensor| (name, tensor))
    };
    let tensors = entries.into_iter().map(tensor).collect::<Result<_>>()?;
    Ok(Contents { tensors, texts })
}
