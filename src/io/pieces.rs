//! A protocol buffer in stretches, so that the weights in it are never copied.

use super::extent::Sink;
use super::protobuf;
use super::stored::{Elements, Unwritten};
use crate::error::Result;
use bytes::Bytes;

/// Of a protocol buffer.
pub(super) const MAX_LEN: usize = (1 << 31) - 1;

/// A stretch of the file.
#[derive(Clone)]
pub(super) enum Piece {
    Encoded(Bytes),
    Weight(Unwritten),
}

impl Piece {
    pub fn stream(&self, sink: Sink) -> Result<()> {
        match self {
            Self::Encoded(bytes) => sink(bytes),
            Self::Weight(weight) => weight.stream(sink),
        }
    }
}

pub(super) fn total_len(pieces: &[Piece]) -> usize {
    let len = |piece: &Piece| match piece {
        Piece::Encoded(bytes) => bytes.len(),
        Piece::Weight(weight) => weight.byte_len(),
    };
    pieces.iter().map(len).sum()
}

/// The pieces as a field that can follow a message's others. Encoding each message would copy all the weights in it.
pub(super) fn field(tag: u32, mut pieces: Vec<Piece>) -> Vec<Piece> {
    let header = protobuf::delimited_head(tag, total_len(&pieces));
    pieces.insert(0, Piece::Encoded(header.into()));
    pieces
}
