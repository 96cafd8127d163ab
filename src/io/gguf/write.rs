//! Writes version 3 of GGUF.

use super::metadata::STRING;
use super::{DTYPES, MAGIC, MAX_AXES, MAX_DEPTH, Metadata, alignment};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::io::extent::Sink;
use crate::io::stored::{self, Contents, Elements, Unwritten};
use crate::ir::Type;
use crate::shape::guards::example;
use std::collections::BTreeMap;

/// llama.cpp refuses a longer name of a tensor.
const MAX_NAME_BYTES: usize = 63;
/// What `general.file_type` says of a file whose weights all have one type.
const FILE_TYPES: [(DType, u32); 8] = {
    use DType::*;
    [(F32, 0), (F16, 1), (Q4_0, 2), (Q4_1, 3), (Q8_0, 7), (Q5_0, 8), (Q5_1, 9), (BF16, 32)]
};

fn has_whole_blocks(ty: &Type, dtype: DType) -> bool {
    (ty.shape.last().map_or(1, example) as usize).is_multiple_of(dtype.block_len())
}

/// As [`stored::converted_type`], but vectors become `f32`, as llama.cpp needs them, and only whole blocks are made.
pub(in crate::io) fn converted_type(ty: &Type, floats: Option<DType>) -> DType {
    stored::converted_type(
        ty,
        floats.map(|to| if ty.rank() < 2 { DType::F32 } else { to }).filter(|&to| has_whole_blocks(ty, to)),
    )
}

fn put_string(header: &mut Vec<u8>, bytes: &[u8]) {
    header.extend((bytes.len() as u64).to_le_bytes());
    header.extend(bytes);
}

fn put_value(header: &mut Vec<u8>, name: &str, value: &Metadata, depth: usize) -> Result<()> {
    match value {
        Metadata::Array(values) => {
            let code = values.first().map_or(STRING, Metadata::code);
            ensure!(
                values.iter().all(|value| value.code() == code),
                Value,
                "the array `{name}` has values of several types"
            );
            ensure!(depth < MAX_DEPTH, Value, "the arrays of `{name}` are nested deeper than the limit of {MAX_DEPTH}");
            header.extend(code.to_le_bytes());
            header.extend((values.len() as u64).to_le_bytes());
            return values.iter().try_for_each(|value| put_value(header, name, value, depth + 1));
        }
        _ if value.code() == STRING => put_string(header, value.bytes()),
        _ => header.extend(value.bytes()),
    }
    Ok(())
}

/// The metadata with the texts, and with what it says of the tensors' types made true.
fn completed(
    Contents { tensors, texts }: &Contents<Unwritten>,
    metadata: &BTreeMap<String, Metadata>,
) -> Result<BTreeMap<String, Metadata>> {
    let mut metadata = metadata.clone();
    for (name, text) in texts {
        ensure!(
            metadata.insert(name.clone(), text.as_str().into()).is_none(),
            Value,
            "a text and a value are both named `{name}`"
        );
    }
    let weights = || tensors.values().map(Elements::ty).filter(|ty| ty.rank() > 1).map(|ty| ty.dtype);
    if weights().any(DType::is_quantized) {
        metadata.insert("general.quantization_version".into(), 2u32.into());
    }
    let file_type = FILE_TYPES.iter().find(|(dtype, _)| weights().all(|weight| weight == *dtype));
    if let Some((value, (_, code))) = metadata.get_mut("general.file_type").zip(file_type) {
        *value = (*code).into();
    }
    Ok(metadata)
}

pub(in crate::io) fn write(
    contents: &Contents<Unwritten>,
    metadata: &BTreeMap<String, Metadata>,
    sink: Sink,
) -> Result<()> {
    let (tensors, metadata) = (&contents.tensors, completed(contents, metadata)?);
    let (alignment, mut offset) = (alignment(&metadata)? as usize, 0);
    let mut header = [MAGIC, 3u32.to_le_bytes()].concat();
    header.extend([tensors.len(), metadata.len()].into_iter().flat_map(|count| (count as u64).to_le_bytes()));
    for (name, value) in &metadata {
        put_string(&mut header, name.as_bytes());
        header.extend(value.code().to_le_bytes());
        put_value(&mut header, name, value, 0)?;
    }
    for (name, tensor) in tensors {
        let ty = tensor.ty();
        let code = DTYPES.iter().find(|(dtype, _)| *dtype == ty.dtype).map(|(_, code)| code);
        let code = code.ok_or_else(|| error!(Format, "GGUF cannot hold `{name}`, which has {} elements", ty.dtype))?;
        ensure!(
            name.len() <= MAX_NAME_BYTES,
            Format,
            "GGUF cannot hold `{name}`: a name has at most {MAX_NAME_BYTES} bytes"
        );
        ensure!(ty.rank() <= MAX_AXES, Format, "GGUF cannot hold `{name}`, which has over {MAX_AXES} axes");
        ensure!(
            has_whole_blocks(ty, ty.dtype),
            Format,
            "GGUF cannot hold `{name}`, {ty}: its last axis is no whole blocks; save as safetensors"
        );
        put_string(&mut header, name.as_bytes());
        header.extend((ty.rank() as u32).to_le_bytes());
        header.extend(tensor.shape().into_iter().rev().flat_map(|size| (size as u64).to_le_bytes()));
        header.extend(code.to_le_bytes());
        header.extend((offset as u64).to_le_bytes());
        offset += tensor.byte_len().next_multiple_of(alignment);
    }
    header.resize(header.len().next_multiple_of(alignment), 0);
    sink(&header)?;
    tensors.values().try_for_each(|tensor| {
        tensor.stream(sink)?;
        sink(&vec![0; tensor.byte_len().next_multiple_of(alignment) - tensor.byte_len()])
    })
}
