//! Reads and writes the fields of a protocol buffer one by one, without holding what they contain.

use crate::error::Result;
use crate::io::extent::Extent;
use crate::io::protobuf::{damaged, delimited_head};
use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};

/// A key and a varint take no more.
const MAX_HEAD_LEN: u64 = 20;

pub(super) enum Field {
    Varint(u64),
    /// The bytes of a number of fixed size.
    Fixed(Extent),
    /// Bytes, a string, a message or packed numbers.
    Delimited(Extent),
}

/// Removes the first field of a message, and gives it with its number.
pub(super) fn take_field(message: &mut Extent) -> Result<Option<(u32, Field)>> {
    if message.len() == 0 {
        return Ok(None);
    }
    let head = message.slice(0, MAX_HEAD_LEN).to_vec()?;
    let mut rest = &head[..];
    let (number, kind) = decode_key(&mut rest).map_err(damaged)?;
    let value = match kind {
        WireType::Varint | WireType::LengthDelimited => decode_varint(&mut rest).map_err(damaged)?,
        WireType::ThirtyTwoBit => 4,
        WireType::SixtyFourBit => 8,
        WireType::StartGroup | WireType::EndGroup => return Err(damaged("it has a group")),
    };
    message.take((head.len() - rest.len()) as u64);
    let mut content = || message.take(value).ok_or_else(|| damaged("a field is longer than what holds it"));
    let field = match kind {
        WireType::Varint => Field::Varint(value),
        WireType::LengthDelimited => Field::Delimited(content()?),
        _ => Field::Fixed(content()?),
    };
    Ok(Some((number, field)))
}

pub(super) fn key(number: u32, kind: WireType) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_key(number, kind, &mut bytes);
    bytes
}

pub(super) fn varint_field(number: u32, value: usize) -> Vec<u8> {
    let mut bytes = key(number, WireType::Varint);
    encode_varint(value as u64, &mut bytes);
    bytes
}

pub(super) fn text_field(number: u32, text: &str) -> Vec<u8> {
    [&delimited_head(number, text.len())[..], text.as_bytes()].concat()
}
