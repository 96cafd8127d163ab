//! Collectives as the rest of the library uses them. In a group of one each gives its result without a primitive.

use super::concat;
use crate::backend::world::count_collective;
use crate::backend::{Array, Device};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Collective, Exchange, Op, Type};
use crate::shape::{ProcessGroup, Shard, Size};
use crate::tensor::{Tensor, apply, tape, trace};

impl ProcessGroup {
    pub(crate) fn exchange(self, exchange: Exchange, purpose: &'static str, x: &Tensor) -> Result<Tensor> {
        if self.size() == 1 {
            return x.reshaped(exchange.infer(&*x.ty()?)?.shape);
        }
        // Their gradient computes the body again, which a rank that runs it step by step would not.
        if trace::is_in_body() && tape::is_awaited() {
            trace::depend_on_call(
                "it differentiates a collective inside a branch or a loop; use a Rust loop or `where_`",
            );
        }
        count_collective(purpose);
        let result = apply(Op::Collective(Collective { exchange, group: self, purpose }), &[x])?;
        result.keep().map(|()| result)
    }

    /// The ranks' tensors, stacked.
    pub(crate) fn stack(self, purpose: &'static str, x: &Tensor) -> Result<Tensor> {
        self.exchange(Exchange::Gather(self.size()), purpose, x)
    }

    /// The bytes of each rank. All have as many, and at least one.
    fn gather_alike(self, purpose: &'static str, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        if self.size() == 1 {
            return Ok(vec![bytes.to_vec()]);
        }
        trace::depend_on_call("it waits for the other ranks; do that outside the function");
        let array = Array::from_bytes(Device::CPU, Type::new(DType::U8, &[bytes.len().into()]), bytes)?;
        let all = self.stack(purpose, &Tensor::stored(array))?.to_vec::<u8>()?;
        Ok(all.chunks(bytes.len()).map(<[u8]>::to_vec).collect())
    }

    /// The number of each rank.
    pub(crate) fn gather_number(self, purpose: &'static str, number: u64) -> Result<Vec<u64>> {
        Ok(self
            .gather_alike(purpose, &number.to_ne_bytes())?
            .iter()
            .map(|bytes| bytemuck::pod_read_unaligned(bytes))
            .collect())
    }

    /// The value of each rank.
    pub(crate) fn gather_value<T>(self, purpose: &'static str, value: &T) -> Result<Vec<T>>
    where
        T: serde::Serialize + serde::de::DeserializeOwned,
    {
        let mut text = serde_json::to_vec(value).map_err(crate::Error::other)?;
        text.resize(self.gather_number(purpose, text.len() as u64)?.into_iter().max().unwrap_or(0) as usize, b' ');
        let parsed = |bytes: &Vec<u8>| serde_json::from_slice(bytes).map_err(crate::Error::other);
        self.gather_alike(purpose, &text)?.iter().map(parsed).collect()
    }
}

impl Tensor {
    /// This rank's part of what the shard splits.
    pub(crate) fn shard_of(&self, shard: &Shard) -> Tensor {
        self.lazy_part(shard).unwrap_or_else(|| self.narrow(shard.axis, shard.range.start, shard.range.len()))
    }
}

/// This rank's part of a tensor that is split along an axis, whose whole size is `len`.
pub(crate) struct Part<'a> {
    pub tensor: &'a Tensor,
    pub axis: usize,
    pub len: usize,
}

/// The whole tensors, in one collective. They have one type and one device.
pub(crate) fn join_parts(group: ProcessGroup, purpose: &'static str, parts: &[Part]) -> Result<Vec<Tensor>> {
    let ranks = group.size();
    let padded = |Part { tensor, axis, len }: &Part| {
        let tensor = tensor.transpose(0, *axis);
        tensor.padded(
            0,
            &Size::ZERO,
            &(&Size::from(len.div_ceil(ranks)) - &tensor.ty()?.shape[0]),
            &super::Operand::side(&false),
        )
    };
    let padded = parts.iter().map(padded).collect::<Result<Vec<_>>>()?;
    let all = group.stack(purpose, &concat(&Vec::from_iter(padded.iter().map(|tensor| tensor.flatten(0, -1))), 0))?;
    let mut start = Size::ZERO;
    let whole = |(Part { axis, len, .. }, padded): (&Part, &Tensor)| {
        let ty = padded.ty()?;
        let stack = all.part(1, start.clone(), ty.len())?.reshaped(ty.stacked(ranks.into()).shape)?;
        start = &start + &ty.len();
        let whole = match len % ranks {
            0 => stack.flatten(0, 1),
            longer => {
                let rest = stack.narrow(0, longer, ranks - longer).narrow(1, 0, len / ranks);
                concat(&[stack.narrow(0, 0, longer).flatten(0, 1), rest.flatten(0, 1)], 0)
            }
        };
        whole.transpose(0, *axis).into_checked()
    };
    parts.iter().zip(&padded).map(whole).collect()
}
