//! Tensors of any shape between two ranks, for code that is not compiled.

use crate::backend::world::swap_bytes;
use crate::backend::{Array, Device};
use crate::dtype::DType;
use crate::error::{Error, Result, error};
use crate::ir::Type;
use crate::shape::Size;
use crate::tensor::{Tensor, trace};

/// Gives each of some ranks its tensors, and takes those that it has for this one, on the host. Each must name this rank too.
pub(super) fn swap(purpose: &'static str, messages: Vec<(usize, Vec<Tensor>)>) -> Result<Vec<Vec<Tensor>>> {
    trace::depend_on_call("it waits for the other ranks; do that outside the function");
    let encoded = messages.into_iter().map(|(rank, tensors)| Ok((rank, encode(&tensors)?))).collect::<Result<_>>()?;
    swap_bytes(purpose, encoded)?.iter().map(|bytes| decode(bytes)).collect()
}

/// A line of JSON with the types, and then the elements.
fn encode(tensors: &[Tensor]) -> Result<Vec<u8>> {
    let arrays = tensors.iter().map(|tensor| Ok(tensor.elements()?.into_owned())).collect::<Result<Vec<_>>>()?;
    let types = Vec::from_iter(tensors.iter().map(|tensor| (tensor.dtype().to_string(), tensor.shape().to_vec())));
    let mut bytes = serde_json::to_vec(&types).map_err(Error::other)?;
    bytes.push(b'\n');
    for array in arrays {
        array.read(|elements| {
            bytes.extend_from_slice(elements);
            Ok(())
        })?;
    }
    Ok(bytes)
}

fn decode(bytes: &[u8]) -> Result<Vec<Tensor>> {
    let garbled = || error!(Distributed, "another rank has failed in the middle of a message");
    let line = bytes.split(|&byte| byte == b'\n').next().unwrap_or_default();
    let types: Vec<(String, Vec<usize>)> = serde_json::from_slice(line).map_err(|_| garbled())?;
    let mut rest = bytes.get(line.len() + 1..).ok_or_else(garbled)?;
    let tensor = |(name, shape): (String, Vec<usize>)| {
        let dtype = *DType::ALL.iter().find(|dtype| dtype.to_string() == name).ok_or_else(garbled)?;
        let ty = Type { dtype, shape: shape.into_iter().map(Size::from).collect() };
        let elements = rest.split_off(..ty.bytes()).ok_or_else(garbled)?;
        Array::from_bytes(Device::CPU, ty, elements).map(Tensor::stored)
    };
    types.into_iter().map(tensor).collect()
}
