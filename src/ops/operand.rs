//! Brings the operands of an elementwise operation to one type, one shape and one device, by PyTorch's rules.

use super::filled;
use crate::backend::{Array, Device, Small};
use crate::dtype::{Convert, DType, Number};
use crate::error::{Result, ensure, error};
use crate::ir::{Op, Type};
use crate::shape::guards::{equal, example, show};
use crate::shape::{Dim, Size, Sizes};
use crate::tensor::trace::as_recorded;
use crate::tensor::{Tensor, apply, is_unobserved, make};
use smallvec::SmallVec;
use std::borrow::Cow;

/// What can stand beside a tensor in an elementwise operation: a [`Tensor`], a [`Parameter`](crate::Parameter), a
/// Rust number or `bool`, a [`Dim`], or a reference to one of them.
///
/// A number or a size takes the tensor's element type, unless it is of a higher kind (bool, integer, float).
pub trait Operand {
    #[doc(hidden)]
    fn side(&self) -> Side<'_>;
}

/// One operand. It cannot be named outside the crate, which seals [`Operand`].
pub enum Side<'a> {
    Tensor(Cow<'a, Tensor>),
    Number(Number),
    Size(Dim),
    /// A number that is an input of compiled code: in the type that a plain one would claim, and as exactly as it is known.
    Live(&'a [Tensor; 2]),
}

impl Operand for Tensor {
    fn side(&self) -> Side<'_> {
        Side::Tensor(Cow::Borrowed(self))
    }
}

impl Operand for Dim {
    fn side(&self) -> Side<'_> {
        Side::Size(*self)
    }
}

impl<T: Operand> Operand for &T {
    fn side(&self) -> Side<'_> {
        T::side(self)
    }
}

macro_rules! numbers {
    ($($ty:ty $(as $wide:ty)?),*) => {$(
        impl Operand for $ty {
            fn side(&self) -> Side<'_> {
                Side::Number((*self $(as $wide)?).to_number())
            }
        }
    )*};
}

numbers!(f64, f32, half::f16, half::bf16, i8, i16, i32, i64, u8, u16, u32, u64, bool, usize as u64, isize as i64);

impl Side<'_> {
    pub(crate) fn tensor(&self) -> Option<&Tensor> {
        match self {
            Self::Tensor(tensor) => Some(tensor),
            _ => None,
        }
    }

    /// Its type, and its say in the result's: 0 for a tensor with axes, 1 for one without, 2 for a number.
    fn claim(&self) -> Result<(DType, usize)> {
        Ok(match self {
            Self::Tensor(tensor) => tensor.ty().map(|ty| (ty.dtype.dequantized(), usize::from(ty.rank() == 0)))?,
            Self::Number(Number::Float(_)) => (DType::F32, 2),
            Self::Number(Number::Bool(_)) => (DType::Bool, 2),
            Self::Number(Number::Int(_)) | Self::Size(_) => (DType::I64, 2),
            Self::Live([claimed, _]) => (claimed.ty()?.dtype, 2),
        })
    }

    /// Whether it is an integer that an element of `dtype` may not hold.
    fn may_overflow(&self, dtype: DType) -> bool {
        match self {
            Self::Number(number @ Number::Int(_)) => dtype.is_integer() && number.cast(dtype) != *number,
            Self::Size(_) => dtype.is_integer() && dtype.size() < 8,
            Self::Live([tensor, _]) => tensor.dtype().is_integer() && dtype.is_integer() && dtype.size() < 8,
            _ => false,
        }
    }

    /// As a tensor of this type, to which its own shape broadcasts.
    pub(crate) fn expanded(&self, dtype: DType, shape: &[Size], device: Device) -> Result<Cow<'_, Tensor>> {
        let tensor = match self {
            Self::Tensor(tensor) if tensor.ty()?.dtype == dtype => Cow::Borrowed(&**tensor),
            Self::Tensor(tensor) => Cow::Owned(apply(Op::Cast(dtype), &[tensor])?),
            Self::Number(number) => return filled(*number, Type::new(dtype, shape), device).map(Cow::Owned),
            Self::Live(forms) => Cow::Owned(forms[usize::from(dtype == DType::F64)].cast(dtype).to(device)),
            Self::Size(dim) => match dim.size()? {
                Size::Const(size) => Cow::Owned(filled(Number::Int(size.into()), Type::new(dtype, &[]), device)?),
                size => Cow::Owned(make(Op::SizeValue(size), device)?.cast(dtype)),
            },
        };
        if tensor.ty()?.shape[..] == *shape { Ok(tensor) } else { expand(&tensor, shape).map(Cow::Owned) }
    }
}

/// The short way for eager arithmetic on small `f32` tensors, where nothing needs promoting, broadcasting or
/// recording. `op` accepts `f32`, and a unary one takes its operand twice.
#[inline]
pub(super) fn shortcut(op: &Op, sides: [&Side; 2]) -> Option<Tensor> {
    if !is_unobserved() {
        return None;
    }
    let [a, b] = sides.map(|side| match side {
        Side::Tensor(tensor) => tensor.array().ok().filter(|_| tensor.is_unmarked()).map(Small::Array),
        Side::Number(number) => Some(Small::Number(f32::from_number(*number))),
        Side::Size(_) | Side::Live(_) => None,
    });
    Array::small_pointwise(op, [a?, b?]).map(Tensor::stored)
}

/// The elements, if nothing needs to record what is computed from them.
#[inline]
pub(super) fn unwatched(x: &Tensor) -> Option<&Array> {
    (is_unobserved() && x.is_unmarked()).then(|| x.array().ok())?
}

/// The tensors among the operands.
pub(super) fn tensors<'a>(sides: &'a [Side]) -> SmallVec<[&'a Tensor; 3]> {
    sides.iter().filter_map(Side::tensor).collect()
}

pub(super) fn promote(a: DType, b: DType) -> Result<DType> {
    a.promote(b).ok_or_else(|| error!(DType, "no type holds both {a} and {b} elements; cast one of them"))
}

/// The type of the result. Unless the operation `wraps` anyway, it is one that holds every integer operand.
pub(super) fn result_type(sides: &[Side], wraps: bool) -> Result<DType> {
    let mut claims = [None; 3];
    for side in sides {
        let (dtype, say) = side.claim()?;
        claims[say] = Some(claims[say].map_or(Ok(dtype), |other| promote(other, dtype))?);
    }
    let higher_kind =
        |result: DType, lesser: DType| if lesser.category() > result.category() { lesser } else { result };
    let dtype = claims.into_iter().flatten().reduce(higher_kind).unwrap_or(DType::F32);
    if wraps || !sides.iter().any(|side| side.may_overflow(dtype)) {
        return Ok(dtype);
    }
    let fits = dtype != DType::U64 && !sides.iter().any(|side| side.may_overflow(DType::I64));
    ensure!(fits, Value, "a number lies outside the range of {dtype}; cast the tensor first");
    Ok(DType::I64)
}

/// The shape that the operands broadcast to, and their device.
pub(super) fn extent(sides: &[Side]) -> Result<(Sizes, Device)> {
    let tensors = tensors(sides);
    let Some((first, rest)) = tensors.split_first() else { return Ok((Sizes::new(), Device::default_device()?)) };
    let shape =
        rest.iter().try_fold(first.ty()?.shape.clone(), |shape, other| broadcast(&shape, &other.ty()?.shape))?;
    Ok((shape, first.device()))
}

/// The shape that both broadcast to.
pub(crate) fn broadcast(a: &[Size], b: &[Size]) -> Result<Sizes> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = Sizes::from(long);
    for (size, other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        if repeats(size, other) {
            *size = other.clone();
        } else if !repeats(other, size) {
            // Code may go on after the error, so the trace must also learn that neither is 1.
            let fits = equal(size, other) || equal(size, &Size::ONE) || equal(other, &Size::ONE);
            ensure!(
                fits,
                Shape,
                "the shapes {} and {} do not broadcast: {size} and {other} differ, and neither is 1",
                show(a),
                show(b)
            );
        }
    }
    Ok(shape)
}

/// Whether an axis of size `from` is repeated to fill `to`. Sizes that are both 1 by chance count as equal instead, unless
/// the path that a compiled call follows has repeated it.
fn repeats(from: &Size, to: &Size) -> bool {
    let did_repeat = || as_recorded(from) == 1 && as_recorded(to) != 1;
    *from == Size::ONE || example(from) == 1 && (example(to) != 1 || did_repeat()) && equal(from, &Size::ONE)
}

/// A view of `x` with a shape that it broadcasts to.
pub(crate) fn expand(x: &Tensor, shape: &[Size]) -> Result<Tensor> {
    let sizes = &x.ty()?.shape;
    let added = shape.len().checked_sub(sizes.len());
    let added = added
        .ok_or_else(|| error!(Shape, "cannot broadcast {} to {}, which has fewer axes", show(sizes), show(shape)))?;
    let kept = sizes.iter().zip(&shape[added..]).map(|(from, to)| {
        if repeats(from, to) || !equal(from, to) && equal(from, &Size::ONE) { Size::ONE } else { from.clone() }
    });
    let aligned: Sizes = std::iter::repeat_n(Size::ONE, added).chain(kept).collect();
    let x = if aligned == *sizes { x.clone() } else { apply(Op::Reshape(aligned.clone()), &[x])? };
    if aligned[..] == *shape { Ok(x) } else { apply(Op::Broadcast(shape.into()), &[&x]) }
}
