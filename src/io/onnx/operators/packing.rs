//! ONNX's operators for integers of any number of bits, and for GGUF's blocks.

use super::call::{Call, operators};
use crate::backend::Array;
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::ir::Type;
use crate::shape::{Dim, IntoShape};
use crate::tensor::Tensor;

/// Groups of digits, each of which is one number of so many bits.
struct Code {
    radix: i64,
    /// The value of each place of a group.
    places: Tensor,
    bits: usize,
}

impl Code {
    fn of(call: &Call, x: &Tensor) -> Result<Self> {
        let (radix, digits) = match call.has("bits") {
            true => (1 << call.count("bits")?.min(9), 1),
            false => (call.int("radix", 0), call.count("group_size")?),
        };
        let count = u32::try_from(digits)
            .ok()
            .and_then(|digits| radix.checked_pow(digits))
            .filter(|_| (2..=256).contains(&radix));
        let count = count.ok_or_else(|| error!(Format, "it cannot pack groups of {digits} digits in base {radix}"))?;
        Ok(Self {
            radix,
            places: x.counting(digits).full_like(radix).pow(x.counting(digits)),
            bits: (count - 1).ilog2() as usize + 1,
        })
    }
}

/// The last axis in rows of this length, of which the last is filled with zeros.
fn in_rows(x: &Tensor, len: impl Into<Dim>) -> Tensor {
    let len = len.into();
    let rows = (x.dim(-1) + len - 1) / len;
    x.pad(&[(0, rows * len - x.dim(-1))], 0).unflatten(-1, (rows, len))
}

/// Integers of `from` bits along the last axis, as a stream of bits that is cut into integers of `to` bits.
fn recut(x: &Tensor, from: usize, to: usize, dtype: DType) -> Tensor {
    let bits = ((x.unsqueeze(-1) >> x.counting(from).cast(x.dtype())) & 1).flatten(-2, -1);
    (in_rows(&bits, to).cast(dtype) << x.counting(to).cast(dtype)).sum(-1).cast(dtype)
}

fn pack(call: &Call) -> Result<Tensor> {
    let (x, dtype) = (call.x(0)?, call.dtype("output_type", DType::U8)?);
    let (axis, code) = (call.axis(-1, x.rank())?, Code::of(call, &x)?);
    let groups = (in_rows(&x.transpose(axis, -1), code.places.dim(0)) * &code.places).sum(-1);
    Ok(recut(&groups, code.bits, 8 * dtype.size(), dtype).transpose(axis, -1))
}

fn unpack(call: &Call) -> Result<Tensor> {
    let x = call.x(0)?;
    let (axis, code) = (call.axis(-1, x.rank())?, Code::of(call, &x)?);
    let groups = recut(&x.transpose(axis, -1), 8 * x.dtype().size(), code.bits, DType::I64);
    let digits = (groups.unsqueeze(-1).floor_divide(&code.places) % code.radix).flatten(-2, -1);
    Ok(digits.narrow(-1, 0, call.size(1, "count")?).cast(DType::U8).transpose(axis, -1))
}

pub(super) fn block_type(format: &str) -> Option<DType> {
    use DType::*;
    let name = format.strip_prefix("gguf:")?;
    [Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K].into_iter().find(|dtype| dtype.to_string() == name)
}

/// The quantised tensor that the bytes are.
pub(super) fn blocks(call: &Call) -> Result<Tensor> {
    let (x, shape) = (call.x(0)?, call.list("shape").unwrap_or_default());
    let dtype = call.text("format").and_then(block_type).ok_or_else(|| error!(Format, "it lacks its `format`"))?;
    if x.dtype() == dtype {
        return Ok(x);
    }
    let fits =
        shape.iter().all(|&size| size >= 0) && shape.last().is_some_and(|last| last % dtype.block_len() as i64 == 0);
    ensure!(fits, Shape, "the shape {shape:?} does not have rows of whole blocks of {dtype}");
    let ty = Type::new(dtype, &shape.into_shape().sizes()?);
    ty.check_limits()?;
    let bytes = x.to_vec::<u8>()?;
    ensure!(bytes.len() == ty.bytes(), Shape, "{ty} takes {} bytes, not {}", ty.bytes(), bytes.len());
    Array::from_bytes(call.device, ty, &bytes).map(Tensor::stored)
}

operators! {
    |c| one {
        "DequantizePacked" => blocks(c)?.cast(DType::F32).cast(c.dtype("output_dtype", DType::F32)?),
        "Pack" => pack(c)?,
        "Unpack" => unpack(c)?,
    }
    many {}
}
