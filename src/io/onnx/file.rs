//! Opens an ONNX file without reading its initializers, so that they can be loaded one at a time.

use super::schema;
use crate::error::{Result, ensure};
use crate::io::extent::Extent;
use crate::io::protobuf::decode;
use bytes::Bytes;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

/// A key, and a length or a number.
const MAX_HEADER_LEN: u64 = 20;
/// Each takes a read of its own.
const MAX_FIELDS: usize = 1 << 18;

pub(super) struct File {
    pub opsets: Vec<Bytes>,
    pub functions: Vec<Bytes>,
    /// Without its initializers.
    pub graph: schema::Graph,
    pub initializers: Vec<Extent>,
}

impl File {
    pub fn open(file: Extent) -> Result<Self> {
        let mut rest = Vec::new();
        let mut graphs = split_off(file, schema::GRAPH_FIELD, &mut rest)?;
        let model: schema::Model = decode(&std::mem::take(&mut rest).into())?;
        graphs.extend(model.graph.map(Extent::from));
        ensure!(!graphs.is_empty(), Format, "it has no graph, so it is not a whole ONNX file");
        // A message that comes in several parts is what they are end to end.
        let mut initializers = Vec::new();
        for part in graphs {
            initializers.extend(split_off(part, schema::INITIALIZER_FIELD, &mut rest)?);
        }
        let mut graph: schema::Graph = decode(&rest.into())?;
        initializers.extend(graph.initializers.drain(..).map(Extent::from));
        Ok(Self { opsets: model.opsets, functions: model.functions, graph, initializers })
    }
}

/// The tag of the field that these bytes start with if it has a body, and the lengths of its header and its body.
fn field_header(bytes: &[u8]) -> Option<(Option<u32>, u64, u64)> {
    let mut rest = bytes;
    let (tag, body_len) = match decode_key(&mut rest).ok()? {
        (tag, WireType::LengthDelimited) => (Some(tag), decode_varint(&mut rest).ok()?),
        (tag, kind) => skip_field(kind, tag, &mut rest, DecodeContext::default()).map(|()| (None, 0)).ok()?,
    };
    Some((tag, (bytes.len() - rest.len()) as u64, body_len))
}

/// The bodies of a message's fields with this tag, unread. Its other fields are added to `rest`, and so is everything from
/// a damaged field on, for the decoder to report.
fn split_off(message: Extent, tag: u32, rest: &mut Vec<u8>) -> Result<Vec<Extent>> {
    let (mut bodies, mut copied, mut offset) = (Vec::new(), 0, 0);
    for _ in 0..MAX_FIELDS {
        let header = field_header(&message.slice(offset, MAX_HEADER_LEN).to_vec()?);
        let fits = |&(_, header_len, body_len): &(_, u64, u64)| body_len <= message.len() - offset - header_len;
        let Some((found, header_len, body_len)) = header.filter(fits) else { break };
        if found == Some(tag) {
            rest.extend(message.slice(copied, offset - copied).to_vec()?);
            bodies.push(message.slice(offset + header_len, body_len));
            copied = offset + header_len + body_len;
        }
        offset += header_len + body_len;
    }
    rest.extend(message.slice(copied, u64::MAX).to_vec()?);
    Ok(bodies)
}
