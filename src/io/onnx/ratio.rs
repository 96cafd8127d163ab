//! Sizes that a file casts to floats, scales by constants and rounds again. As fractions they stay symbolic, for as long as
//! the floats would have been rounded once at most.

use super::call::{Call, Value};
use super::known::{Known, quotient};
use crate::backend::Device;
use crate::dtype::DType;
use crate::error::Result;
use crate::io::protobuf;
use crate::shape::Dim;
use crate::tensor::Tensor;

/// An `f32` holds every integer below this.
const EXACT: i64 = 1 << 24;

#[derive(Clone)]
pub(super) struct Ratio {
    above: Known,
    below: i64,
    dtype: DType,
}

/// The float as an integer, if it is one that can be computed with.
pub(super) fn whole(float: f64) -> Option<i64> {
    (float.fract() == 0.0 && float.abs() < EXACT as f64).then_some(float as i64)
}

impl Ratio {
    pub fn tensor(&self, device: Device) -> Result<Tensor> {
        let above = self.above.tensor(device)?.cast(self.dtype);
        if self.below == 1 { Ok(above) } else { (above / self.below).into_checked() }
    }

    /// Its elements, if they are whole numbers.
    pub fn integers(&self) -> Option<&[Dim]> {
        (self.below == 1).then_some(&self.above.items)
    }

    fn map(&self, below: i64, function: impl Fn(Dim) -> Dim) -> Option<Self> {
        let items = Vec::from_iter(self.above.items.iter().copied().map(function));
        // Rounding a negative number could give -0.
        let fits = (1..EXACT).contains(&below)
            && items.iter().all(|&item| item.size().is_ok() && (Dim::from(0)..EXACT.into()).contains(&item));
        let above = Known { dtype: DType::I64, shape: self.above.shape.clone(), items };
        fits.then_some(Self { above, below, dtype: self.dtype })
    }

    fn with_constant(&self, name: &str, constant: f64) -> Option<Self> {
        let below = Some(self.below).filter(|below| below.count_ones() == 1)?;
        let (top, bottom) = (0..24).find_map(|bits| Some((whole(constant * f64::from(1 << bits))?, 1 << bits)))?;
        match name {
            "Mul" if top > 0 => self.map(below * bottom, |dim| dim * top),
            "Div" => self.map(below * top, |dim| dim * bottom),
            "Add" => self.map(below * bottom, |dim| dim * bottom + top * below),
            "Sub" => self.map(below * bottom, |dim| dim * bottom - top * below),
            _ => None,
        }
    }
}

/// As [`known::compute`](super::known::compute).
pub(super) fn compute(call: &Call) -> Option<Value> {
    let (name, to) = (call.node.op_type.as_str(), || protobuf::dtype(call.int("to", 0)).ok());
    let ratio = match (name, &call.operands[..]) {
        ("Cast", [Some(Value::Known(known))]) => {
            let dtype = to().filter(|dtype| matches!(dtype, DType::F32 | DType::F64))?;
            Ratio { above: known.clone(), below: 1, dtype }.map(1, |dim| dim)
        }
        ("Cast", [Some(Value::Ratio(ratio))]) => {
            let dtype = to().filter(|dtype| matches!(dtype, DType::I32 | DType::I64))?;
            return Some(Value::Known(Known {
                dtype,
                ..ratio.map(1, |size| quotient(size, ratio.below.into()))?.above
            }));
        }
        ("Floor", [Some(Value::Ratio(ratio))]) => ratio.map(1, |size| size / ratio.below),
        ("Ceil", [Some(Value::Ratio(ratio))]) => ratio.map(1, |size| (size + (ratio.below - 1)) / ratio.below),
        (_, [Some(Value::Ratio(ratio)), Some(Value::Float(constant, dtype))])
        | ("Add" | "Mul", [Some(Value::Float(constant, dtype)), Some(Value::Ratio(ratio))])
            if *dtype == ratio.dtype =>
        {
            ratio.with_constant(name, *constant)
        }
        _ => None,
    };
    ratio.map(Value::Ratio)
}
