//! Elements on their way in from the host, and out to it.

use super::{Tensor, apply, operation, operation_with, trace};
use crate::backend::{Array, Device};
use crate::dtype::{DType, Element};
use crate::error::{Result, ensure, error};
use crate::ir::{Op, Type};
use crate::shape::guards::{self, current_trace, show};
use crate::shape::{Dim, IntoShape, Size, fill_in};
use std::borrow::Cow;

impl Tensor {
    /// A tensor of these elements, in row-major order. It has their type, and one size may be -1.
    ///
    /// Under `#[jit]` the elements become a constant of the graph, or an input once they have been seen to change.
    #[track_caller]
    pub fn from_vec<T: Element>(data: Vec<T>, shape: impl IntoShape) -> Tensor {
        operation("from_vec", &[], || Ok(Self::from_slice(&data, shape)))
    }

    /// As [`from_vec`](Self::from_vec), for borrowed elements.
    #[track_caller]
    pub fn from_slice<T: Element>(data: &[T], shape: impl IntoShape) -> Tensor {
        let shape = shape.into_shape();
        operation("from_slice", &[], || {
            Self::from_bytes(
                Type { dtype: T::DTYPE, shape: fill_in(shape.sizes()?, &data.len().into())? },
                bytemuck::cast_slice(data),
            )
        })
    }

    /// `bytes` are valid elements of the type's.
    pub(crate) fn from_bytes(ty: Type, bytes: &[u8]) -> Result<Tensor> {
        let ty = ty.map_sizes(|size| guards::pin(size).into());
        Op::Fill(crate::dtype::Number::Int(0), ty.clone()).infer(&[])?;
        let (given, wanted) = (bytes.len() / ty.dtype.size(), ty.len());
        ensure!(
            wanted == given.into(),
            Shape,
            "got {given} elements, but the shape {} holds {wanted}",
            show(&ty.shape)
        );
        let tensor = Self::stored(Array::from_bytes(Device::default_device()?, ty, bytes)?);
        if current_trace().is_some() {
            trace::adopt(&tensor, bytes)?;
        }
        Ok(tensor)
    }

    /// The elements, which a trace has to compute first.
    pub(crate) fn elements(&self) -> Result<Cow<'_, Array>> {
        if current_trace().is_some() { trace::read(self).map(Cow::Owned) } else { self.array().map(Cow::Borrowed) }
    }

    /// The elements in row-major order.
    ///
    /// # Errors
    /// If the tensor carries one, or `T` is not the type of its elements.
    #[track_caller]
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        operation_with("to_vec", &[self], || {
            let (dtype, asked) = (self.ty()?.dtype, T::DTYPE);
            ensure!(dtype == asked, DType, "the elements are {dtype}, not {asked}; ask for {dtype}, or `cast` first");
            self.elements()?.to_vec()
        })
    }

    /// The element of a tensor that has exactly one.
    ///
    /// # Errors
    /// As for [`to_vec`](Self::to_vec), or if there are more elements or none.
    #[track_caller]
    pub fn item<T: Element>(&self) -> Result<T> {
        operation_with("item", &[self], || {
            let len = self.ty()?.len();
            ensure!(
                guards::equal(&len, &Size::ONE),
                Shape,
                "the tensor has {len} elements, not 1; reduce it, or use `to_vec`"
            );
            Ok(self.to_vec()?[0])
        })
    }

    /// The one integer that the tensor holds, as a size. It waits for the device.
    ///
    /// Unlike with [`item`](Self::item), one compiled graph serves every value: the size is a symbol in it.
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// let lengths = Tensor::from_vec(vec![1, 3, 2], [3]);
    /// assert_eq!(Tensor::arange(lengths.max_all().to_dim()).to_vec::<i64>()?, [0, 1, 2]);
    /// # Ok::<(), sporecast::Error>(())
    /// ```
    #[track_caller]
    pub fn to_dim(&self) -> Dim {
        Dim::new(operation_with("to_dim", &[self], || {
            let ty = self.ty()?;
            ensure!(ty.dtype.is_integer(), DType, "a size is an integer, not {}; cast it first", ty.dtype);
            ensure!(guards::equal(&ty.len(), &Size::ONE), Shape, "the tensor has {} elements, not 1", ty.len());
            let count = apply(Op::Cast(DType::I64), &[&apply(Op::Reshape(Default::default()), &[self])?])?;
            if current_trace().is_some() { trace::bind(&count) } else { count.array()?.to_size().map(Size::from) }
        }))
    }

    /// Waits until the tensor has been computed.
    ///
    /// Under `#[jit]` that ends a segment, if a kernel could fail on the way to it. With `fullgraph` or `compile_once`, and inside
    /// a branch or a loop, an error that only a kernel can find fails the whole call instead.
    ///
    /// # Errors
    /// The one that the tensor carries.
    #[track_caller]
    pub fn check(&self) -> Result<()> {
        operation_with("check", &[self], || {
            if current_trace().is_some() { trace::check([self], None) } else { self.array()?.wait() }
        })
    }

    /// Gives the error known by now, and makes one that a compiled graph finds later count.
    pub(crate) fn keep(&self) -> Result<()> {
        self.ty()?;
        if current_trace().is_some() {
            trace::with(|recorder| recorder.value(self).map(|value| recorder.recorded.checked.push(value)))?;
        }
        Ok(())
    }
}

macro_rules! vectors {
    ($([$($generics:tt)*] $list:ty, $indices:ty;)*) => {$(
        /// A vector of these elements.
        impl<T: Element, $($generics)*> From<$list> for Tensor {
            #[track_caller]
            fn from(elements: $list) -> Self {
                Self::from_slice(&elements, [elements.len()])
            }
        }

        /// A vector of `i64`s, as indices and labels are.
        impl<$($generics)*> From<$indices> for Tensor {
            #[track_caller]
            fn from(indices: $indices) -> Self {
                let convert = |&index: &usize| i64::try_from(index).map_err(|_| error!(Value, "{index} is too large for an i64"));
                operation("from", &[], || indices.iter().map(convert).collect::<Result<Vec<_>>>().map(Self::from))
            }
        }
    )*};
}

vectors! {
    [] Vec<T>, Vec<usize>;
    [] &[T], &[usize];
    [const N: usize] [T; N], [usize; N];
}
