//! The safetensors format. Files that we write carry `sporecast_version` in their metadata.

use super::stored::Stored;
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use bytes::Bytes;
use safetensors::tensor::{Dtype, SafeTensors, TensorView};
use std::collections::BTreeMap;

const VERSION: (&str, &str) = ("sporecast_version", "1");
/// The format keeps this name for its own use.
const RESERVED: &str = "__metadata__";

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

/// What a file of weights holds.
#[derive(Default)]
pub(super) struct Contents {
    pub tensors: BTreeMap<String, Stored>,
    pub texts: BTreeMap<String, String>,
}

pub(super) fn encode(Contents { tensors, texts }: &Contents) -> Result<Vec<u8>> {
    let unwritten = |cause| error!(Io, "cannot write it: {cause}");
    let mut views = Vec::new();
    for (name, stored) in tensors {
        ensure!(name != RESERVED, Value, "a tensor cannot be named `{RESERVED}`");
        let dtype = DTYPES.iter().find(|(own, _)| *own == stored.ty.dtype).map_or(Dtype::U8, |(_, theirs)| *theirs);
        views.push((name, TensorView::new(dtype, stored.shape(), &stored.bytes).map_err(unwritten)?));
    }
    let metadata = texts.clone().into_iter().chain([(VERSION.0.to_owned(), VERSION.1.to_owned())]).collect();
    safetensors::serialize(views, Some(metadata)).map_err(unwritten)
}

pub(super) fn decode(bytes: &Bytes) -> Result<Contents> {
    let (len, header) = SafeTensors::read_metadata(bytes)
        .map_err(|cause| error!(Format, "it is not a whole safetensors file: {cause}"))?;
    let mut texts = BTreeMap::from_iter(header.metadata().clone().into_iter().flatten());
    if let Some(version) = texts.remove(VERSION.0) {
        ensure!(version == VERSION.1, Format, "it has format version {version}; update sporecast to read it");
    }
    let tensor = |(name, info): (String, &safetensors::tensor::TensorInfo)| {
        let known = DTYPES.iter().find(|(_, theirs)| *theirs == info.dtype);
        let (dtype, _) =
            known.ok_or_else(|| error!(Format, "`{name}` has {} elements, which tensors cannot hold", info.dtype))?;
        let (start, end) = info.data_offsets;
        Stored::new(&name, *dtype, &info.shape, bytes.slice(8 + len..).slice(start..end)).map(|stored| (name, stored))
    };
    Ok(Contents { tensors: header.tensors().into_iter().map(tensor).collect::<Result<_>>()?, texts })
}
