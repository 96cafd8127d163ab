//! The elements of a file's tensors, in each way that it can store them.

use super::schema::{Entry, SparseTensor, TensorProto};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::io::extent::zeroed;
use crate::io::protobuf::{self, Neighbours, decode, each};
use crate::io::stored::Stored;
use bytes::Bytes;
use rustc_hash::FxHashMap;

/// Of a sparse tensor, once it is dense.
const MAX_DENSE_BYTES: u64 = 1 << 31;

/// For the code of an integer of less than a byte, the type that holds it and its bits.
pub(super) fn narrow_type(code: i64) -> Option<(DType, usize)> {
    [(21, DType::U8, 4), (22, DType::I8, 4), (25, DType::U8, 2), (26, DType::I8, 2)]
        .into_iter()
        .find_map(|(known, dtype, bits)| (known == code).then_some((dtype, bits)))
}

/// What an error calls the type of this code, if no tensor has it.
pub(super) fn missing_type(code: i64) -> Option<String> {
    let name = match code {
        _ if protobuf::dtype(code).is_ok() => return None,
        8 => "strings",
        14 | 15 => "complex numbers",
        17..=20 | 24 => "8-bit floats",
        23 | 27 | 28 => "4-bit and 6-bit floats",
        _ if narrow_type(code).is_some() => "integers of less than a byte, other than as quantised values",
        _ => return Some(format!("the element type {code}")),
    };
    Some(name.into())
}

fn external(tensor: &TensorProto, neighbours: &mut Neighbours) -> Result<Bytes> {
    let entries = each::<Entry>(&tensor.external_data).map(|entry| entry.map(|entry| (entry.key, entry.value)));
    let entries: FxHashMap<_, _> = entries.collect::<Result<_>>()?;
    let number = |key| {
        let parse = |text: &String| text.parse().map_err(|_| error!(Format, "the {key} `{text}` is not a number"));
        entries.get(key).map(parse).transpose()
    };
    let unplaced = || error!(Format, "`{}` is in another file, and does not say which", tensor.name);
    neighbours.read(entries.get("location").ok_or_else(unplaced)?, number("offset")?.unwrap_or(0), number("length")?)
}

/// Integers of less than a byte get one each.
pub(super) fn dense(tensor: &TensorProto, neighbours: &mut Neighbours) -> Result<Stored> {
    let (code, name) = (tensor.data_type.into(), &tensor.name);
    let narrow = narrow_type(code);
    let dtype = narrow.map_or_else(|| protobuf::dtype(code), |(dtype, _)| Ok(dtype));
    let dtype = dtype.map_err(|error| error.prefixed(&format_args!("`{name}`")))?;
    let narrowed =
        |words: &[u8], width| words.chunks(width).flat_map(|word: &[u8]| word[..dtype.size()].to_vec()).collect();
    let bytes = match (&tensor.raw_data, dtype) {
        _ if tensor.data_location == 1 => external(tensor, neighbours)?,
        (Some(raw), _) => raw.clone(),
        (None, DType::F32) => Bytes::copy_from_slice(bytemuck::cast_slice(&tensor.float_data)),
        (None, DType::F64) => Bytes::copy_from_slice(bytemuck::cast_slice(&tensor.double_data)),
        (None, DType::I64) => Bytes::copy_from_slice(bytemuck::cast_slice(&tensor.int64_data)),
        (None, DType::U32 | DType::U64) => narrowed(bytemuck::cast_slice(&tensor.uint64_data), 8),
        (None, _) => narrowed(bytemuck::cast_slice(&tensor.int32_data), 4),
    };
    let Some((_, bits)) = narrow else { return Stored::new(name, dtype, &tensor.dims, bytes) };
    let integer = |high: u8| if dtype == DType::I8 { (high as i8 >> (8 - bits)) as u8 } else { high >> (8 - bits) };
    let integers = bytes.iter().flat_map(|byte| (1..=8 / bits).map(move |place| integer(byte << (8 - place * bits))));
    let count = tensor.dims.iter().fold(1usize, |count, &size| count.saturating_mul(size as usize));
    Stored::new(name, dtype, &tensor.dims, integers.take(count).collect())
}

/// With its name.
pub(super) fn sparse(bytes: &Bytes, neighbours: &mut Neighbours) -> Result<(String, Stored)> {
    let SparseTensor { values, indices, dims } = decode(bytes)?;
    let values: TensorProto = decode(&values)?;
    let (name, values, indices) =
        (values.name.clone(), dense(&values, neighbours)?, dense(&decode(&indices)?, neighbours)?);
    let (size, count) =
        (values.ty.dtype.size(), dims.iter().fold(1u64, |count, &size| count.saturating_mul(size as u64)));
    ensure!(
        count <= MAX_DENSE_BYTES / size as u64,
        Format,
        "the sparse `{name}` would take more than the limit of 2 GiB"
    );
    let axes = if indices.ty.rank() == 2 { dims.clone() } else { vec![count as i64] };
    let fits = indices.ty.dtype == DType::I64 && indices.bytes.len() * size == values.bytes.len() * 8 * axes.len();
    ensure!(fits && !axes.is_empty(), Format, "the sparse `{name}` does not have an index for each value");
    let mut elements = zeroed(count * size as u64)?;
    for (value, index) in values.bytes.chunks(size).zip(indices.bytes.chunks(8 * axes.len())) {
        let add = |place: i64, (index, &len): (&[u8], &i64)| {
            let index = Some(bytemuck::pod_read_unaligned::<i64>(index)).filter(|index| (0..len).contains(index))?;
            place.checked_mul(len)?.checked_add(index)
        };
        let place = index.chunks(8).zip(&axes).try_fold(0, add);
        let place = place.ok_or_else(|| error!(Format, "the sparse `{name}` has an index out of range"))?;
        elements[place as usize * size..][..size].copy_from_slice(value);
    }
    Stored::new(&name, values.ty.dtype, &dims, elements.into()).map(|stored| (name, stored))
}
