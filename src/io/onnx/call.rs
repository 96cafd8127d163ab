//! What an operator is given: its operands and its attributes.

use super::body::{Body, Node, Scope};
use super::known::Known;
use super::ratio::Ratio;
use crate::backend::Device;
use crate::dtype::{DType, Number};
use crate::error::{Result, ensure, error};
use crate::io::protobuf::{self, MAX_ENTRIES};
use crate::io::stored::Stored;
use crate::ir::Type;
use crate::ops::filled;
use crate::shape::{Dim, MAX_AXES, guards};
use crate::tensor::Tensor;

pub(super) type Operator = fn(&Call) -> Result<Vec<Value>>;

/// Makes `find`, from operators that give one tensor and those that give several values.
macro_rules! operators {
    (|$call:ident| one { $($one:pat => $tensor:expr,)* } many { $($many:pat => $values:expr,)* }) => {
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
    Texts(Vec<String>),
    Tensor(Stored),
    /// Of integers of so many bits.
    Narrow(Stored, usize),
    Body(Body),
}

#[derive(Clone)]
pub(super) enum Value {
    Tensor(Tensor),
    Known(Known),
    Ratio(Ratio),
    /// A constant without axes, which kernels then hold as a number.
    Float(f64, DType),
    /// A constant vector of a few `f32`s, which an operator can read without ending a segment.
    Floats(Vec<f32>),
    /// Of integers of so many bits, fewer than its type has.
    Narrow(Tensor, usize),
    Sequence(Vec<Tensor>),
    /// An optional that is empty. Any other is its element.
    Absent,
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
        if stored.ty.dtype == DType::F32 && matches!(stored.shape()[..], [len] if len <= 2 * MAX_AXES) {
            return Ok(Self::Floats(bytemuck::pod_collect_to_vec(&stored.bytes)));
        }
        let float =
            only_float(stored).filter(|_| stored.ty.rank() == 0).map(|number| Self::Float(number, stored.ty.dtype));
        float.or_else(|| Known::of(stored).map(Self::Known)).map_or_else(|| Ok(stored.tensor()?.to(device).into()), Ok)
    }

    pub fn checked(self) -> Result<Self> {
        let tensors = match &self {
            Self::Tensor(tensor) | Self::Narrow(tensor, _) => std::slice::from_ref(tensor),
            Self::Sequence(tensors) => tensors,
            _ => &[],
        };
        tensors.iter().find_map(Tensor::error).cloned().map_or(Ok(self), Err)
    }

    pub fn tensor(&self, device: Device) -> Result<Tensor> {
        match self {
            Self::Tensor(tensor) | Self::Narrow(tensor, _) => Ok(tensor.clone()),
            Self::Floats(floats) => Tensor::from(&floats[..]).to(device).into_checked(),
            Self::Sequence(_) => Err(error!(Format, "a sequence stands where a tensor belongs")),
            Self::Absent => Err(error!(Value, "an optional is empty where a tensor belongs")),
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
    pub scope: &'a Scope<'a>,
    pub operands: Vec<Option<&'a Value>>,
}

/// An axis counted from the front.
pub(super) fn position(axis: i64, rank: usize) -> Result<usize> {
    ensure!((-(rank as i64)..rank as i64).contains(&axis), Shape, "there is no axis {axis} among {rank}");
    Ok(axis.rem_euclid(rank as i64) as usize)
}

impl<'a> Call<'a> {
    pub fn new(node: &'a Node, scope: &'a Scope<'a>, operands: Vec<Option<&'a Value>>) -> Self {
        Self { node, opset: node.opset, device: scope.device, scope, operands }
    }

    /// Runs an operator with this node's attributes on other operands.
    pub fn on<R>(&self, operands: impl IntoIterator<Item = Option<Tensor>>, operator: impl FnOnce(&Call) -> R) -> R {
        let values = Vec::from_iter(operands.into_iter().map(|operand| operand.map(Value::Tensor)));
        operator(&Call { operands: values.iter().map(Option::as_ref).collect(), ..*self })
    }

    pub fn value(&self, at: usize) -> Option<&Value> {
        self.operands.get(at).copied().flatten()
    }

    pub fn optional(&self, at: usize) -> Result<Option<Tensor>> {
        self.value(at).map(|value| value.tensor(self.device)).transpose()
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
        let widened = |at| Ok(self.optional(at)?.map(|x| self.widened(&x)));
        Ok(self.on((0..self.operands.len()).map(widened).collect::<Result<Vec<_>>>()?, operator)?.cast(first.dtype()))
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
                ensure!(tensor.numel() <= MAX_ENTRIES, Format, "its input {at} has more than 2^20 entries");
                Some(dims(&tensor.cast(DType::I64).to_vec()?))
            }
            None => self.list(name).map(dims),
        })
    }

    pub fn needed_dims(&self, at: usize, name: &str) -> Result<Vec<Dim>> {
        self.dims(at, name)?.ok_or_else(|| error!(Format, "it lacks its `{name}`"))
    }

    /// As [`needed_dims`](Self::needed_dims), for integers that cannot be negative. Those need not be read: the graph binds them.
    pub fn sizes(&self, at: usize, name: &str) -> Result<Vec<Dim>> {
        match self.value(at) {
            Some(Value::Tensor(tensor)) if tensor.dtype().is_integer() && tensor.numel() <= MAX_AXES => {
                let sizes = Vec::from_iter(tensor.flatten(0, -1).unbind(0).iter().map(Tensor::to_dim));
                sizes.iter().try_for_each(|size| size.size().map(drop)).map(|()| sizes)
            }
            _ => self.needed_dims(at, name),
        }
    }

    pub fn size(&self, at: usize, name: &str) -> Result<Dim> {
        match self.sizes(at, name)?[..] {
            [only] => Ok(only),
            _ => Err(error!(Format, "its `{name}` must be one number")),
        }
    }

    /// The floats of an operand, or else of the attribute that earlier opsets have in its place.
    pub fn floats(&self, at: usize, name: &str) -> Result<Vec<f32>> {
        match (self.value(at), self.node.settings.get(name)) {
            (Some(Value::Floats(floats)), _) | (None, Some(Setting::Floats(floats))) => Ok(floats.clone()),
            (Some(other), _) => other.tensor(self.device)?.cast(DType::F32).to_vec(),
            _ => Ok(Vec::new()),
        }
    }

    pub fn dim(&self, at: usize, name: &str) -> Result<Dim> {
        match self.needed_dims(at, name)?[..] {
            [only] => Ok(only),
            _ => Err(error!(Format, "its `{name}` must be one number")),
        }
    }

    pub fn integers(&self, at: usize, name: &str) -> Result<Option<Vec<i64>>> {
        self.dims(at, name)?.map(|dims| dims.into_iter().map(|dim| Ok(guards::pin(&dim.size()?))).collect()).transpose()
    }

    pub fn number(&self, at: usize) -> Result<Option<f64>> {
        match self.value(at) {
            Some(Value::Float(float, _)) => Ok(Some(*float)),
            Some(Value::Known(_)) => Ok(Some(guards::pin(&self.dim(at, "number")?.size()?) as f64)),
            _ => self.optional(at)?.map(|tensor| tensor.to(Device::CPU).cast(DType::F64).item()).transpose(),
        }
    }

    pub fn list(&self, name: &str) -> Option<&[i64]> {
        if let Some(Setting::Integers(integers)) = self.node.settings.get(name) { Some(integers) } else { None }
    }

    pub fn int(&self, name: &str, default: i64) -> i64 {
        self.list(name).and_then(<[_]>::first).map_or(default, |number| *number)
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
        self.texts(name).first().map(String::as_str)
    }

    pub fn texts(&self, name: &str) -> &[String] {
        if let Some(Setting::Texts(texts)) = self.node.settings.get(name) { texts } else { &[] }
    }

    pub fn has(&self, name: &str) -> bool {
        self.node.settings.contains_key(name)
    }

    /// An attribute that must be given, and above 0.
    pub fn count(&self, name: &str) -> Result<usize> {
        let count = usize::try_from(self.int(name, 0)).ok().filter(|&count| count > 0);
        count.ok_or_else(|| error!(Format, "its `{name}` must be a number above 0"))
    }

    pub fn dtype(&self, name: &str, default: DType) -> Result<DType> {
        if self.flag(name) { protobuf::dtype(self.int(name, 0)) } else { Ok(default) }
    }

    pub fn body(&self, name: &str) -> Result<&Body> {
        let Some(Setting::Body(body)) = self.node.settings.get(name) else {
            return Err(error!(Format, "it lacks its `{name}`"));
        };
        Ok(body)
    }

    /// An operand that must have so many axes.
    pub fn ranked(&self, at: usize, rank: usize) -> Result<Tensor> {
        let x = self.x(at)?;
        ensure!(x.rank() == rank, Shape, "its input {at} must have {rank} axes, not the shape {}", x.shape());
        Ok(x)
    }

    /// One of these words. The first is the default.
    pub fn choice(&self, name: &str, words: &[&'static str]) -> Result<&'static str> {
        let given = self.text(name).filter(|text| !text.is_empty()).unwrap_or(words[0]);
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
            let old_size = |at: usize| {
                shape
                    .get(at)
                    .copied()
                    .ok_or_else(|| error!(Shape, "the 0 at place {at} of the shape has no size to copy"))
            };
            let size =
                |(at, size): (usize, Dim)| if !self.flag("allowzero") && size == 0 { old_size(at) } else { Ok(size) };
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
