//! GGUF, llama.cpp's format: a header with metadata and a list of tensors, and then their bytes. It lists a shape from the
//! innermost axis outwards.

mod metadata;
mod read;
mod write;

pub use metadata::Metadata;
pub(super) use read::{is_gguf, open};
pub(super) use write::{converted_type, write};

use crate::dtype::DType::{self, *};
use crate::error::{Result, error};
use std::collections::BTreeMap;

const MAGIC: [u8; 4] = *b"GGUF";
/// The most arrays within one another.
const MAX_DEPTH: usize = 8;
const MAX_AXES: usize = 4;

/// Each with its number in a file.
const DTYPES: [(DType, u32); 16] = [
    (F32, 0),
    (F16, 1),
    (Q4_0, 2),
    (Q4_1, 3),
    (Q5_0, 6),
    (Q5_1, 7),
    (Q8_0, 8),
    (Q4_K, 12),
    (Q5_K, 13),
    (Q6_K, 14),
    (I8, 24),
    (I16, 25),
    (I32, 26),
    (I64, 27),
    (F64, 28),
    (BF16, 30),
];

/// The bytes to a multiple of which the header and each tensor are padded.
fn alignment(metadata: &BTreeMap<String, Metadata>) -> Result<u64> {
    match metadata.get("general.alignment") {
        None => Ok(32),
        Some(&Metadata::U32(bytes)) if bytes.is_power_of_two() && bytes <= 1 << 24 => Ok(bytes.into()),
        Some(other) => {
            Err(error!(Format, "`general.alignment` must be a u32 that is a power of two up to 2^24, not {other:?}"))
        }
    }
}
