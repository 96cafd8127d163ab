//! Tensors from nothing but a shape.

use super::{Operand, Side};
use crate::backend::Device;
use crate::dtype::{DType, Element, Number};
use crate::error::{Result, ensure, error};
use crate::ir::{Op, Type};
use crate::shape::guards::{at_most, current_trace, pin};
use crate::shape::{Dim, IntoShape, Size};
use crate::tensor::{Tensor, apply, make, operation};

/// One stored number that stands for every element.
pub(crate) fn filled(value: Number, ty: Type, device: Device) -> Result<Tensor> {
    make(Op::Fill(value.cast(ty.dtype), ty), device)
}

/// One that takes no memory until it is used, by when it may have been split or replaced.
pub(crate) fn filled_lazily(value: f64, ty: Type, device: Device) -> Tensor {
    Tensor::lazy(ty.clone(), device, move |part| {
        let ty = part.map_or_else(|| ty.clone(), |part| ty.resized(part.axis, part.range.len().into()));
        filled(Number::Float(value), ty, device).into()
    })
}

/// Eager code gets memory for every element, so that a shape too large fails here and later uses copy nothing.
fn full(value: &Side, ty: &Type, device: Device) -> Result<Tensor> {
    let repeated = value.expanded(ty.dtype, &ty.shape, device)?;
    if current_trace().is_some() { Ok(repeated.into_owned()) } else { apply(Op::Copy, &[&repeated]) }
}

impl Tensor {
    /// `f32` zeros.
    #[track_caller]
    pub fn zeros(shape: impl IntoShape) -> Tensor {
        operation("zeros", &[], || Ok(Self::full(shape, 0)))
    }

    /// `f32` ones.
    #[track_caller]
    pub fn ones(shape: impl IntoShape) -> Tensor {
        operation("ones", &[], || Ok(Self::full(shape, 1)))
    }

    /// `value`, as an `f32`, in every element.
    #[track_caller]
    pub fn full(shape: impl IntoShape, value: impl Operand) -> Tensor {
        let shape = shape.into_shape();
        operation("full", &[], || {
            full(&value.side(), &Type::new(DType::F32, &shape.sizes()?), Device::default_device()?)
        })
    }

    /// Zeros with this tensor's shape, type and device.
    #[track_caller]
    pub fn zeros_like(&self) -> Tensor {
        operation("zeros_like", &[self], || Ok(self.full_like(0)))
    }

    /// Ones with this tensor's shape, type and device.
    #[track_caller]
    pub fn ones_like(&self) -> Tensor {
        operation("ones_like", &[self], || Ok(self.full_like(1)))
    }

    /// `value` in every element of a tensor with this one's shape, type and device.
    #[track_caller]
    pub fn full_like(&self, value: impl Operand) -> Tensor {
        operation("full_like", &[self], || full(&value.side(), &*self.ty()?, self.device()))
    }

    /// As [`full_like`](Self::full_like), without memory for each element.
    pub(crate) fn uniform_like(&self, value: f64) -> Tensor {
        self.ty().and_then(|ty| filled(Number::Float(value), ty.into_owned(), self.device())).into()
    }

    /// As [`arange`](Self::arange), on this tensor's device.
    pub(crate) fn counting(&self, len: impl Into<Dim>) -> Tensor {
        len.into().size().and_then(|len| make(Op::Iota(len), self.device())).into()
    }

    /// Zeros of this tensor's type and device, without memory for each element.
    pub(crate) fn zeros_shaped(&self, shape: impl IntoShape) -> Tensor {
        let ty = shape.into_shape().sizes().map(|shape| Type::new(self.dtype(), &shape));
        ty.and_then(|ty| filled(Number::Int(0), ty, self.device())).into()
    }

    /// The `i64`s from 0 up to, but without, `len`.
    #[track_caller]
    pub fn arange(len: impl Into<Dim>) -> Tensor {
        operation("arange", &[], || make(Op::Iota(len.into().size()?), Device::default_device()?))
    }

    /// The numbers from `start`, `step` apart, up to but without `end`. They are `i64` if all three are integers or [`Dim`]s,
    /// and otherwise `f32`.
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// assert_eq!(Tensor::arange_step(7, 0, -3).to_vec::<i64>()?, [7, 4, 1]);
    /// assert_eq!(Tensor::arange_step(1, 2, 0.5).to_vec::<f32>()?, [1.0, 1.5]);
    /// # Ok::<(), sporecast::Error>(())
    /// ```
    #[track_caller]
    pub fn arange_step(start: impl Operand, end: impl Operand, step: impl Operand) -> Tensor {
        let sides = [start.side(), end.side(), step.side()];
        operation("arange_step", &[], || {
            let whole = |side: &Side| match side {
                Side::Size(size) => Some(*size),
                Side::Number(Number::Int(integer)) => i64::try_from(*integer).ok().map(Dim::from),
                _ => None,
            };
            if let [Some(start), Some(end), Some(step)] = sides.each_ref().map(whole) {
                ensure!(step != 0, Value, "the step must not be 0");
                return Ok(Self::arange((-((start - end) / step)).max(0)) * step + start);
            }
            let number = |side: &Side| match side {
                Side::Number(number) => Ok(number.to_f64()),
                Side::Size(size) => Ok(pin(&size.size()?) as f64),
                _ => Err(error!(Value, "a range takes numbers and sizes; use `item` or `to_dim` for a tensor")),
            };
            let (start, end, step) = (number(&sides[0])?, number(&sides[1])?, number(&sides[2])?);
            let len = ((end - start) / step).ceil();
            ensure!(len.is_finite(), Value, "the range from {start} to {end} by {step} has no end");
            Ok(Self::arange(len.max(0.0) as i64) * step + start)
        })
    }

    /// `len` evenly spaced `f32`s from `start` to `end`, both included.
    #[track_caller]
    pub fn linspace(start: f64, end: f64, len: impl Into<Dim>) -> Tensor {
        operation("linspace", &[], || {
            let len = len.into();
            let way = Self::arange(len) / (len - 1).max(1);
            Ok((1.0 - &way) * start + way * end)
        })
    }

    /// The `f32` identity matrix with `size` rows.
    #[track_caller]
    pub fn eye(size: impl Into<Dim>) -> Tensor {
        operation("eye", &[], || {
            let size = size.into().size()?;
            ensure!(at_most(&Size::ZERO, &size), Shape, "the size {size} is negative");
            Type::new(DType::F32, &[size.clone(), size.clone()]).check_limits()?;
            let positions = make(Op::Iota(size), Device::default_device()?)?;
            Ok(positions.unsqueeze(1).eq(&positions).cast(DType::F32))
        })
    }

    /// A tensor without axes that holds this number, in its own type.
    #[track_caller]
    pub fn scalar<T: Element>(value: T) -> Tensor {
        operation("scalar", &[], || filled(value.to_number(), Type::new(T::DTYPE, &[]), Device::default_device()?))
    }
}

/// The size as an `i64` without axes. Under `#[jit]` it follows the size of each call.
impl From<Dim> for Tensor {
    #[track_caller]
    fn from(size: Dim) -> Self {
        operation("from", &[], || full(&size.side(), &Type::new(DType::I64, &[]), Device::default_device()?))
    }
}
