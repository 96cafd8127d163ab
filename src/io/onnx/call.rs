//! What an operator is given: its operands and its attributes.

use super::known::Known;
use super::model::Node;
use super::ratio::Ratio;
use crate::backend::Device;
use crate::dtype::{DType, Number};
use crate::error::{Result, ensure, error};
use crate::io::protobuf::{self, MOST_ENTRIES};
use crate::io::stored::Stored;
use crate::ir::Type;
use crate::ops::filled;
use crate::shape::{Dim, guards};
use crate::tensor::Tensor;

pub(super) type Operator = fn(&Call) -> Result<Vec<Value>>;

/// Makes `find`, from operators that give one tensor and those that give several values.
macro_rules! operators {
    (|$call:ident| one { $($one:literal => $tensor:expr,)* } many { $($many:literal => $values:expr,)* }) => {
        pub(super) fn find(name: &str) -> Option<super::call::Operator> {
            Some(match name {
                $($one => |$call| Ok(vec![super::call::Value::Tensor($tensor)]),)*
                $($many => |$call| Ok($values.into_iter().map(Into::into).collect()),)*
                _ => return None,
            })
        }
    };
}
pub(super) use operators;

pub(super) enum Setting {
    Integers(Vec<i64>),
    Floats(Vec<f32>),
    Text(String),
    Tensor(Stored),
}

#[derive(Clone)]
pub(super) enum Value {
    Tensor(Tensor),
    Known(Known),
    Ratio(Ratio),
    /// A constant without axes, which kernels then hold as a number.
    Float(f64, DType),
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

/// The one element of a tensor of floats.
pub(super) fn only_float(stored: &Stored) -> Option<f64> {
    let bytes = &stored.bytes[..];
    Some(match stored.ty.dtype {
        DType::F16 => half::f16::from_le_bytes(bytes.try_into().ok()?).into(),
        DType::BF16 => half::bf16::from_le_bytes(bytes.try_into().ok()?).into(),
        DType::F32 => f32::from_le_bytes(bytes.try_into().ok()?).into(),
        DType::F64 => f64::from_le_bytes(bytes.try_into().ok()?),
        _ => return None,
    })
}

impl Value {
    pub fn of(stored: &Stored, device: Device) -> Result<Self> {
        let float = only_float(stored).filter(|_| stored.ty.rank() == 0).map(|own| Self::Float(own, stored.ty.dtype));
        float.or_else(|| Known::of(stored).map(Self::Known)).map_or_else(|| Ok(stored.tensor()?.to(device).into()), Ok)
    }

    pub fn checked(self) -> Result<Self> {
        if let Self::Tensor(tensor) = self { tensor.into_checked().map(Self::Tensor) } else { Ok(self) }
    }

    pub fn tensor(&self, device: Device) -> Result<Tensor> {
        match self {
            Self::Tensor(tensor) => Ok(tensor.clone()),
            Self::Known(known) => known.tensor(device),
            Self::Ratio(ratio) => ratio.tensor(device),
            Self::Float(float, dtype) => filled(Number::Float(*float), Type::new(*dtype, &[]), device),
        }
    }
}

pub(super) struct Call<'a> {
    pub node: &'a Node,
    pub opset: i64,
    pub device: Device,
    pub operands: Vec<Option<&'a Value>>,
}

/// An axis counted from the front.
pub(super) fn position(axis: i64, rank: usize) -> Result<usize> {
    ensure!((-(rank as i64)..rank as i64).contains(&axis), Shape, "there is no axis {axis} among {rank}");
    Ok(axis.rem_euclid(rank as i64) as usize)
}

impl Call<'_> {
    pub fn value(&self, at: usize) -> Option<&Value> {
        self.operands.get(at).copied().flatten()
    }

    pub fn optional(&self, at: usize) -> Result<Option<Tensor>> {
        self.value(at).map(|own| own.tensor(self.device)).transpose()
    }

    pub fn x(&self, at: usize) -> Result<Tensor> {
        self.optional(at)?.ok_or_else(|| error!(Format, "it lacks its input {at}"))
    }

    pub fn all(&self) -> Result<Vec<Tensor>> {
        (0..self.operands.len().max(1)).map(|at| self.x(at)).collect()
    }

    /// The type in which the operator computes with elements of `dtype`: no half precision, and at least its `stash_type`.
    fn inner_dtype(&self, dtype: DType) -> DType {
        let stashes_f64 = protobuf::dtype(self.int("stash_type", 1)).is_ok_and(|stash| stash == DType::F64);
        match dtype {
            _ if dtype.is_float() && stashes_f64 => DType::F64,
            _ if dtype.is_half() => DType::F32,
            _ => dtype,
        }
    }

    pub fn widened(&self, x: &Tensor) -> Tensor {
        x.cast(self.inner_dtype(x.dtype()))
    }

    /// Runs an operator of several steps on widened operands, and rounds its result once, to the type of the first.
    pub fn in_full_precision(&self, operator: impl FnOnce(&Call) -> Result<Tensor>) -> Result<Tensor> {
        let first = self.x(0)?;
        if self.inner_dtype(first.dtype()) == first.dtype() {
            return operator(self);
        }
        let widened = |at| Ok(self.optional(at)?.map(|x| Value::Tensor(self.widened(&x))));
        let values = (0..self.operands.len()).map(widened).collect::<Result<Vec<_>>>()?;
        Ok(operator(&Call { operands: values.iter().map(Option::as_ref).collect(), ..*self })?.cast(first.dtype()))
    }

    pub fn wants(&self, output: usize) -> bool {
        self.node.outputs.iter().skip(output).any(|name| !name.is_empty())
    }

    /// The integers of an operand, or else of the attribute that earlier opsets have in its place. Those that depend on
    /// the elements of an input have to be read, which ends a segment.
    pub fn dims(&self, at: usize, name: &str) -> Result<Option<Vec<Dim>>> {
        let dims = |numbers: &[i64]| numbers.iter().copied().map(Dim::from).collect();
        Ok(match self.value(at) {
            Some(Value::Known(known)) => Some(known.items.clone()),
            Some(other) => {
                let tensor = other.tensor(self.device)?;
                ensure!(tensor.numel() <= MOST_ENTRIES, Format, "its input {at} has more than 2^20 entries");
                Some(dims(&tensor.cast(DType::I64).to_vec()?))
            }
            None => self.list(name).map(dims),
        })
    }

    pub fn needed_dims(&self, at: usize, name: &str) -> Result<Vec<Dim>> {
        self.dims(at, name)?.ok_or_else(|| error!(Format, "it lacks its `{name}`"))
    }

    pub fn dim(&self, at: usize, name: &str) -> Result<Dim> {
        match self.needed_dims(at, name)?[..] {
            [only] => Ok(only),
            _ => Err(error!(Format, "its `{name}` must be one number")),
        }
    }

    pub fn integers(&self, at: usize, name: &str) -> Result<Option<Vec<i64>>> {
        self.dims(at, name)?.map(|dims| dims.into_iter().map(|own| Ok(guards::pin(&own.size()?))).collect()).transpose()
    }

    pub fn number(&self, at: usize) -> Result<Option<f64>> {
        match self.value(at) {
            Some(Value::Float(float, _)) => Ok(Some(*float)),
            Some(Value::Known(_)) => Ok(Some(guards::pin(&self.dim(at, "number")?.size()?) as f64)),
            _ => self.optional(at)?.map(|own| own.to(Device::CPU).cast(DType::F64).item()).transpose(),
        }
    }

    pub fn list(&self, name: &str) -> Option<&[i64]> {
        if let Some(Setting::Integers(own)) = self.node.settings.get(name) { Some(own) } else { None }
    }

    pub fn int(&self, name: &str, default: i64) -> i64 {
        self.list(name).and_then(<[_]>::first).map_or(default, |own| *own)
    }

    pub fn flag(&self, name: &str) -> bool {
        self.int(name, 0) != 0
    }

    pub fn float(&self, name: &str, default: f32) -> f64 {
        let given = match self.node.settings.get(name) {
            Some(Setting::Floats(floats)) => floats.first().copied(),
            // What ONNX's helpers write for `alpha=2`.
            Some(Setting::Integers(integers)) => integers.first().map(|&integer| integer as f32),
            _ => None,
        };
        given.unwrap_or(default).into()
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        if let Some(Setting::Text(own)) = self.node.settings.get(name) { Some(own) } else { None }
    }

    /// One of these words. The first is the default.
    pub fn choice(&self, name: &str, words: &[&'static str]) -> Result<&'static str> {
        let given = self.text(name).filter(|own| !own.is_empty()).unwrap_or(words[0]);
        words
            .iter()
            .copied()
            .find(|word| *word == given)
            .ok_or_else(|| error!(Format, "its `{name}` is `{given}`, which is none of {words:?}"))
    }

    pub fn axis(&self, default: i64, rank: usize) -> Result<usize> {
        position(self.int("axis", default), rank)
    }

    /// The axes, starts, ends and steps of a `Slice`.
    pub fn ranges(&self, rank: usize) -> Result<Vec<(usize, Dim, Dim, i64)>> {
        let (starts, ends) = (self.needed_dims(1, "starts")?, self.needed_dims(2, "ends")?);
        let axes = self.integers(3, "axes")?.unwrap_or_else(|| (0..starts.len() as i64).collect());
        let steps = self.integers(4, "steps")?.unwrap_or_else(|| vec![1; starts.len()]);
        ensure!(
            [ends.len(), axes.len(), steps.len()] == [starts.len(); 3],
            Format,
            "its starts, ends, axes and steps differ in number"
        );
        (0..starts.len())
            .map(|at| Ok((position(axes[at], rank)?, starts[at], ends[at], steps[at].clamp(-1 << 36, 1 << 36))))
            .collect()
    }

    /// The shape that a `Reshape`, `Squeeze` or `Unsqueeze` makes of this one. It may have a -1.
    pub fn new_shape(&self, shape: &[Dim]) -> Result<Vec<Dim>> {
        if self.node.op_type == "Reshape" {
            let own = |at: usize| {
                shape
                    .get(at)
                    .copied()
                    .ok_or_else(|| error!(Shape, "the 0 at place {at} of the shape has no size to copy"))
            };
            let size = |(at, size): (usize, Dim)| if !self.flag("allowzero") && size == 0 { own(at) } else { Ok(size) };
            return self.needed_dims(1, "shape")?.into_iter().enumerate().map(size).collect();
        }
        let (axes, is_squeeze) = (self.integers(1, "axes")?, self.node.op_type == "Squeeze");
        let Some(axes) = axes.filter(|axes| !is_squeeze || !axes.is_empty()) else {
            ensure!(is_squeeze, Format, "it lacks its `axes`");
            return Ok(shape.iter().copied().filter(|size| *size != 1).collect());
        };
        let mut is_named = vec![false; shape.len() + if is_squeeze { 0 } else { axes.len() }];
        for axis in axes {
            let at = position(axis, is_named.len())?;
            ensure!(!std::mem::replace(&mut is_named[at], true), Shape, "it names the axis {axis} twice");
            ensure!(!is_squeeze || shape[at] == 1, Shape, "the axis {axis} has the size {}, not 1", shape[at]);
        }
        let mut sizes = shape.iter().copied();
        let size = |is_named: bool| {
            if is_squeeze {
                sizes.next().filter(|_| !is_named)
            } else if is_named {
                Some(1.into())
            } else {
                sizes.next()
            }
        };
        Ok(is_named.into_iter().filter_map(size).collect())
    }
}
