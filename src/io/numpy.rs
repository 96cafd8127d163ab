//! NumPy's `.npy`, which is one array, and `.npz`, which is an archive of those.

use super::archive;
use super::extent::{Extent, Sink};
use super::stored::{Contents, Elements, Unread, Unwritten};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use std::collections::BTreeMap;

pub(super) const SIGNATURE: &[u8] = b"\x93NUMPY";
/// What NumPy calls the first array of an archive, and we the one of an `.npy`.
pub(super) const ONLY: &str = "arr_0";
const MAX_HEADER_LEN: u64 = 1 << 20;

const DTYPES: [(&str, DType); 12] = [
    ("f8", DType::F64),
    ("f4", DType::F32),
    ("f2", DType::F16),
    ("i1", DType::I8),
    ("i2", DType::I16),
    ("i4", DType::I32),
    ("i8", DType::I64),
    ("u1", DType::U8),
    ("u2", DType::U16),
    ("u4", DType::U32),
    ("u8", DType::U64),
    ("b1", DType::Bool),
];

/// The type of a code such as `f4`.
fn dtype(code: &str) -> Option<DType> {
    DTYPES.iter().find(|(known, _)| *known == code).map(|(_, dtype)| *dtype)
}

/// The text of a value in the header, which is a Python dictionary, up to the first of some characters.
fn field<'a>(header: &'a str, key: &str, ends: &[char]) -> Result<&'a str> {
    let value =
        header.split_once(key).and_then(|(_, rest)| rest.split_once(':')).and_then(|(_, rest)| rest.split(ends).next());
    value
        .map(|value| value.trim_matches([' ', '\'', '"', '(']))
        .ok_or_else(|| error!(Format, "its header lacks `{key}`"))
}

fn read_array(name: &str, mut file: Extent) -> Result<Unread> {
    let cut = || error!(Format, "it is cut short");
    let start = file.take_array::<8>()?.filter(|start| start.starts_with(SIGNATURE));
    let len = match start.ok_or_else(|| error!(Format, "it is not an array of NumPy's"))?[6] {
        1 => file.take_array()?.map(|len| u16::from_le_bytes(len).into()),
        2 | 3 => file.take_array()?.map(|len| u32::from_le_bytes(len).into()),
        version => return Err(error!(Format, "it has version {version} of NumPy's format, which is not supported")),
    };
    let header = len.filter(|&len| len <= MAX_HEADER_LEN).and_then(|len| file.take(len)).ok_or_else(cut)?.to_vec()?;
    let header = String::from_utf8_lossy(&header);
    let code = field(&header, "descr", &[',', '}'])?;
    let unknown = || {
        error!(
            Format,
            "tensors cannot hold elements of the type `{code}`, such as objects, strings, records or complex numbers"
        )
    };
    let dtype = dtype(code.trim_start_matches(['<', '>', '|', '='])).ok_or_else(unknown)?;
    let sizes = field(&header, "shape", &[')'])?
        .split(',')
        .map(|size| size.trim_matches([' ', 'L']))
        .filter(|size| !size.is_empty());
    let shape = sizes
        .map(|size| size.parse().map_err(|_| error!(Format, "its shape has the size `{size}`")))
        .collect::<Result<Vec<u64>>>()?;
    let file = if code.starts_with('>') { file.byte_swapped(dtype.size()) } else { file };
    if field(&header, "fortran_order", &[',', '}'])? != "True" {
        return Unread::new(name, dtype, &shape, file);
    }
    let strides = shape.iter().scan(1u64, |stride, &size| Some(std::mem::replace(stride, stride.saturating_mul(size))));
    Unread::strided(name, dtype, &shape, &Vec::from_iter(strides), file)
}

pub(super) fn read_npy(file: Extent) -> Result<Contents<Unread>> {
    Ok(Contents { tensors: [(ONLY.into(), read_array(ONLY, file)?)].into(), ..Contents::default() })
}

pub(super) fn read_npz(entries: BTreeMap<String, Extent>) -> Result<Contents<Unread>> {
    let array = |(name, entry): (String, Extent)| {
        let foreign =
            || error!(Format, "it is a zip archive with `{name}`, so neither PyTorch nor NumPy has written it");
        let name = name.strip_suffix(".npy").ok_or_else(foreign)?;
        Ok((name.into(), read_array(name, entry).map_err(|error| error.prefixed(&format_args!("`{name}`")))?))
    };
    Ok(Contents { tensors: entries.into_iter().map(array).collect::<Result<_>>()?, ..Contents::default() })
}

fn write_array(tensor: &Unwritten, sink: Sink) -> Result<()> {
    let given = tensor.ty().dtype;
    let code = DTYPES.iter().find(|(_, dtype)| *dtype == given).map(|(code, _)| code);
    let code =
        code.ok_or_else(|| error!(DType, "NumPy has no {given}; name another type with `io::Options::dtype`"))?;
    let shape = String::from_iter(tensor.shape().iter().map(|size| format!("{size},")));
    let header = format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': ({shape}), }}");
    // The elements start at a multiple of 64.
    let len = (header.len() + 11).next_multiple_of(64) - 10;
    sink(&[SIGNATURE, &[1, 0], &(len as u16).to_le_bytes(), format!("{header:0$}\n", len - 1).as_bytes()].concat())?;
    tensor.stream(sink)
}

pub(super) fn write(Contents { tensors, texts }: &Contents<Unwritten>, is_archive: bool, sink: Sink) -> Result<()> {
    ensure!(
        texts.is_empty(),
        Value,
        "NumPy's files hold no texts and no metadata; clear those, or save as safetensors"
    );
    if is_archive {
        return archive::write(tensors.iter().map(|(name, tensor)| (format!("{name}.npy"), tensor)), write_array, sink);
    }
    ensure!(tensors.len() == 1, Value, "an `.npy` holds one tensor, not {}; end the name in `.npz`", tensors.len());
    tensors.values().try_for_each(|tensor| write_array(tensor, sink))
}
