//! Small tensors of integers that come from constants and shapes alone. Their elements are `Dim`s, so a file's
//! arithmetic on shapes runs no kernel and keeps sizes symbolic.

use super::call::{Call, Setting, Value, position};
use crate::backend::Device;
use crate::dtype::DType;
use crate::error::Result;
use crate::io::protobuf;
use crate::io::stored::Stored;
use crate::ops;
use crate::shape::Dim;
use crate::tensor::Tensor;

const MAX_ITEMS: usize = 64;

#[derive(Clone)]
pub(super) struct Known {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub items: Vec<Dim>,
}

fn constant(size: Dim) -> Option<i64> {
    size.size().ok()?.constant()
}

impl Known {
    pub fn holds(stored: &Stored) -> bool {
        let is_small = stored
            .shape()
            .iter()
            .try_fold(1usize, |count, &size| count.checked_mul(size.max(1)))
            .is_some_and(|number| number <= MAX_ITEMS);
        matches!(stored.ty.dtype, DType::I64 | DType::I32 | DType::Bool) && is_small
    }

    pub fn of(stored: &Stored) -> Option<Self> {
        let item = |bytes: &[u8]| match bytes.len() {
            8 => Dim::from(bytemuck::pod_read_unaligned::<i64>(bytes)),
            4 => bytemuck::pod_read_unaligned::<i32>(bytes).into(),
            _ => i32::from(bytes[0]).into(),
        };
        let dtype = stored.ty.dtype;
        Self::holds(stored).then(|| Self {
            dtype,
            shape: stored.shape(),
            items: stored.bytes.chunks(dtype.size()).map(item).collect(),
        })
    }

    pub fn vector(items: Vec<Dim>) -> Self {
        Self { dtype: DType::I64, shape: vec![items.len()], items }
    }

    pub fn tensor(&self, device: Device) -> Result<Tensor> {
        let numbers: Option<Vec<i64>> = self.items.iter().copied().map(constant).collect();
        let flat = match numbers.filter(|number| number.len() != 1) {
            Some(numbers) => Tensor::from_slice(&numbers, [numbers.len()]).to(device),
            None => ops::stack(&Vec::from_iter(self.items.iter().map(|&item| Tensor::from(item).to(device))), 0),
        };
        flat.reshape(&self.shape[..]).cast(self.dtype).into_checked()
    }

    /// Nothing if an item has failed or its type cannot hold it.
    fn valid(self) -> Option<Self> {
        let fits = |&dim: &Dim| match self.dtype {
            DType::I64 => dim.size().is_ok(),
            DType::I32 => dim.max(-dim) <= i32::MAX,
            DType::Bool => dim == 0 || dim == 1,
            _ => false,
        };
        let count = |least| self.shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(least)));
        let is_whole = count(0)? == self.items.len() && count(1)? <= MAX_ITEMS && self.shape.len() <= 2;
        (is_whole && self.items.iter().all(fits)).then_some(self)
    }

    /// The rows at these positions of the first axis, which take this shape.
    fn rows(&self, positions: impl Iterator<Item = Option<usize>>, shape: &[usize]) -> Option<Self> {
        let (width, mut items) = (self.shape.get(1..)?.iter().product::<usize>(), Vec::new());
        for at in positions {
            items.extend(self.items.get(at? * width..)?.get(..width)?);
        }
        Some(Self { dtype: self.dtype, shape: [shape, &self.shape[1..]].concat(), items })
    }

    fn slice(&self, call: &Call) -> Option<Self> {
        let [(0, start, end, step @ (..=-1 | 1..))] = call.ranges(self.shape.len()).ok()?[..] else { return None };
        let len = self.shape[0] as i64;
        let bound = |dim, low: i64, high: i64| {
            constant(dim).map(|number| (if number < 0 { number + len } else { number }).max(low).min(high))
        };
        let (start, end) = if step > 0 {
            (bound(start, 0, len)?, bound(end, 0, len)?)
        } else {
            (bound(start, 0, len - 1)?, bound(end, -1, len - 1)?)
        };
        let positions =
            Vec::from_iter((0..len).map(|at| start + at * step).take_while(|at| (end - at) * step.signum() > 0));
        self.rows(positions.iter().map(|&at| at.try_into().ok()), &[positions.len()])
    }

    fn split(&self, call: &Call) -> Option<Vec<Value>> {
        let (&[len], count) = (&self.shape[..], call.node.outputs.len()) else { return None };
        if call.axis(0, 1).is_err() || call.value(1).is_some_and(|value| !matches!(value, Value::Known(_))) {
            return None;
        }
        let sizes = match call.dims(1, "split").ok()? {
            Some(sizes) => sizes.into_iter().map(|size| constant(size)?.try_into().ok()).collect::<Option<_>>()?,
            None => vec![len.checked_div(count)?; count],
        };
        let mut rest = &self.items[..];
        let part = |size: usize| {
            Some(Value::Known(Self { dtype: self.dtype, ..Self::vector(rest.split_off(..size)?.to_vec()) }))
        };
        sizes.into_iter().map(part).collect::<Option<_>>().filter(|_| rest.is_empty())
    }

    /// That of a vector with elements, along its axis.
    fn reduced(&self, call: &Call, combine: fn(Dim, Dim) -> Dim) -> Option<Self> {
        let axes = call.integers(1, "axes").ok()?.unwrap_or_default();
        let is_along = matches!(axes[..], [0 | -1]) || axes.is_empty() && !call.flag("noop_with_empty_axes");
        let items = vec![self.items.iter().copied().reduce(combine).filter(|_| is_along && self.shape.len() == 1)?];
        Some(Self { dtype: self.dtype, shape: vec![1; usize::from(call.int("keepdims", 1) != 0)], items })
    }

    fn reshaped(&self, call: &Call) -> Option<Self> {
        let sizes = call.new_shape(&Vec::from_iter(self.shape.iter().copied().map(Dim::from))).ok()?;
        let sizes: Vec<i64> = sizes.into_iter().map(constant).collect::<Option<_>>()?;
        let rest = sizes.iter().filter(|size| **size != -1).try_fold(1i64, |rest, number| rest.checked_mul(*number))?;
        let size = |&number: &i64| {
            if number == -1 { (self.items.len() as i64).checked_div(rest)? } else { number }.try_into().ok()
        };
        Some(Self { shape: sizes.iter().map(size).collect::<Option<_>>()?, ..self.clone() })
    }
}

/// For operands of one shape, or of one element.
fn zip(operands: &[&Known], dtype: DType, function: impl Fn(&[Dim]) -> Dim) -> Option<Known> {
    let widest = operands.iter().max_by_key(|known| (known.items.len() != 1, known.shape.len()))?;
    let fits = |known: &&Known| {
        known.shape == widest.shape || known.items.len() == 1 && known.shape.len() <= widest.shape.len()
    };
    let item = |at| function(&Vec::from_iter(operands.iter().map(|operand| operand.items[at % operand.items.len()])));
    operands.iter().all(fits).then(|| Known {
        dtype,
        shape: widest.shape.clone(),
        items: (0..widest.items.len()).map(item).collect(),
    })
}

fn truth(holds: bool) -> Dim {
    i32::from(holds).into()
}

/// Rounds towards zero.
pub(super) fn quotient(a: Dim, b: Dim) -> Dim {
    if (a < 0) == (b < 0) { a / b } else { -(-a / b) }
}

/// The results of a node, if they can be known. Otherwise the node runs on tensors, which also reports its errors.
pub(super) fn compute(call: &Call) -> Option<Vec<Value>> {
    match call.value(0)? {
        Value::Known(known) if call.node.op_type == "Split" => known.split(call),
        _ => one(call).map(Value::Known).or_else(|| super::ratio::compute(call)).map(|value| vec![value]),
    }
}

fn one(call: &Call) -> Option<Known> {
    let operands = call
        .operands
        .iter()
        .flatten()
        .map(|operand| if let Value::Known(known) = operand { Some(known) } else { None });
    let operands: Vec<&Known> = operands.collect::<Option<_>>()?;
    let (&first, name) = (operands.first()?, call.node.op_type.as_str());
    let (same, pair) = (|function: fn(&[Dim]) -> Dim| zip(&operands, first.dtype, function), operands.len() == 2);
    let test =
        |function: fn(&Dim, &Dim) -> bool| zip(&operands, DType::Bool, |dims| truth(function(&dims[0], &dims[1])));
    let is_along_rows = || call.axis(0, first.shape.len()).is_ok_and(|axis| axis == 0);
    let result = match name {
        "Add" if pair => same(|dims| dims[0] + dims[1]),
        "Sub" if pair => same(|dims| dims[0] - dims[1]),
        "Mul" | "And" if pair => same(|dims| dims[0] * dims[1]),
        "Div" if pair => same(|dims| quotient(dims[0], dims[1])),
        "Mod" if pair && !call.flag("fmod") => same(|dims| dims[0] % dims[1]),
        "Max" | "Or" if pair => same(|dims| dims[0].max(dims[1])),
        "Min" if pair => same(|dims| dims[0].min(dims[1])),
        "Neg" => same(|dims| -dims[0]),
        "Abs" => same(|dims| dims[0].max(-dims[0])),
        "Not" => same(|dims| 1 - dims[0]),
        "Equal" if pair => test(Dim::eq),
        "Less" if pair => test(Dim::lt),
        "LessOrEqual" if pair => test(Dim::le),
        "Greater" if pair => test(Dim::gt),
        "GreaterOrEqual" if pair => test(Dim::ge),
        "Where" if operands.len() == 3 => {
            zip(&operands, operands[1].dtype, |dims| if dims[0] != 0 { dims[1] } else { dims[2] })
        }
        "Cast" => Some(Known { dtype: protobuf::dtype(call.int("to", 0)).ok()?, ..first.clone() }),
        "Reshape" | "Squeeze" | "Unsqueeze" => first.reshaped(call),
        "Slice" => first.slice(call),
        "Gather" if pair && is_along_rows() => first
            .rows(operands[1].items.iter().map(|&at| position(constant(at)?, first.shape[0]).ok()), &operands[1].shape),
        "Concat" if is_along_rows() && operands.iter().all(|operand| operand.shape.len() == 1) => Some(Known {
            dtype: first.dtype,
            ..Known::vector(operands.iter().flat_map(|operand| operand.items.clone()).collect())
        }),
        "Transpose" if call.list("perm").is_none_or(|axes| axes == [1, 0]) => {
            let [rows, columns] = first.shape[..] else { return None };
            let items = (0..rows * columns).map(|at| first.items[at % rows * columns + at / rows]).collect();
            Some(Known { dtype: first.dtype, shape: vec![columns, rows], items })
        }
        "ReduceProd" if first.shape == [0] && operands.len() == 1 => {
            Known { items: vec![1.into()], ..first.clone() }.reduced(call, |a, b| a * b)
        }
        "ReduceProd" => first.reduced(call, |a, b| a * b),
        "ReduceSum" => first.reduced(call, |a, b| a + b),
        "ReduceMax" => first.reduced(call, Dim::max),
        "ReduceMin" => first.reduced(call, Dim::min),
        "Clip" if operands.len() == 3 => same(|dims| dims[0].max(dims[1]).min(dims[2])),
        "Clip" if pair && call.value(1).is_some() => same(|dims| dims[0].max(dims[1])),
        "Clip" if pair => same(|dims| dims[0].min(dims[1])),
        "Expand" if pair && first.items.len() == 1 && first.shape.len() <= 1 => {
            let [len] = operands[1].items[..] else { return None };
            let len = usize::try_from(constant(len)?).ok().filter(|len| *len <= MAX_ITEMS)?;
            Some(Known { dtype: first.dtype, shape: vec![len], items: first.items.repeat(len) })
        }
        "ConstantOfShape" => {
            let (Some(Setting::Tensor(value)), [len]) = (call.node.settings.get("value"), &first.items[..]) else {
                return None;
            };
            let (value, len) =
                (Known::of(value)?, usize::try_from(constant(*len)?).ok().filter(|len| *len <= MAX_ITEMS)?);
            Some(Known { dtype: value.dtype, shape: vec![len], items: value.items.repeat(len) })
        }
        _ => None,
    };
    result?.valid()
}
