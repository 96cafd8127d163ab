//! Arguments that change sides: numbers and lengths that are inputs of the graph, and tensors that are constants in it.

use crate::backend::Device;
use crate::cell::{Argument, Item, Walk};
use crate::dtype::{Convert, DType, Number};
use crate::error::{Result, ensure, error};
use crate::ir::{Literal, Type};
use crate::ops::{self, Operand, Side, filled};
use crate::shape::guards::{current_trace, equal};
use crate::shape::{Axis, Dim, Size, resolve_axis};
use crate::tensor::{Tensor, operation, operation_with};
use std::marker::PhantomData;
use std::sync::Arc;

/// Makes a value an input of compiled code from the first call on, even under `compile_once`.
///
/// | Of | The result is |
/// |---|---|
/// | `f32`, `f64`, `i32`, `i64`, `bool` | An operand, like the number itself. |
/// | `usize` | A size, through [`dim`](Mutable::dim), and an operand. |
/// | `Vec<Tensor>` | A sequence of any length, to [`stack`](Mutable::stack) or [`concat`](Mutable::concat). |
///
/// ```
/// # use sporecast::prelude::*;
/// #[jit]
/// fn scaled_start(x: &Tensor, len: &Mutable<usize>, scale: &Mutable<f64>) -> Tensor {
///     x.narrow(0, 0, len) * scale
/// }
///
/// for len in 1..4 {
///     let y = scaled_start(&Tensor::ones([5]), &mutable(len), &mutable(len as f64));
///     assert_eq!(y.to_vec::<f32>()?, vec![len as f32; len]);
/// }
/// assert_eq!(jit::report().function("scaled_start").unwrap().traces, 1);
/// # Ok::<(), sporecast::Error>(())
/// ```
#[track_caller]
pub fn mutable<T: Mutability>(value: T) -> Mutable<T> {
    let failed = |error: crate::Error| Held { tensors: [(); 2].map(|()| Tensor::failed(error.clone())), axis: None };
    Mutable(operation_with("mutable", &[], || value.hold()).unwrap_or_else(failed), PhantomData)
}

/// What [`mutable`] gives.
#[derive(Clone, Debug)]
pub struct Mutable<T>(Held, PhantomData<T>);

/// What can be made [`mutable`].
pub trait Mutability {
    #[doc(hidden)]
    fn hold(self) -> Result<Held>;
}

/// A trace knows tensors, so a number is held as two of them, and sizes as the shape of an empty one. It cannot be
/// named outside the crate, which seals [`Mutability`].
#[derive(Clone, Debug)]
pub struct Held {
    tensors: [Tensor; 2],
    /// That along which the tensors of a sequence are joined, unless they have none.
    axis: Option<usize>,
}

impl<T> Argument for Mutable<T> {
    fn walk(&self, walk: &mut Walk<'_>) {
        self.0.tensors.iter().for_each(|tensor| tensor.walk(walk));
        walk.key(&self.0.axis);
    }
}

macro_rules! numbers {
    ($($ty:ty: $claimed:ident $exact:ident),*) => {$(
        impl Mutability for $ty {
            fn hold(self) -> Result<Held> {
                let held = |dtype| filled(self.to_number(), Type::new(dtype, &[]), Device::CPU);
                Ok(Held { tensors: [held(DType::$claimed)?, held(DType::$exact)?], axis: None })
            }
        }

        impl Operand for Mutable<$ty> {
            fn side(&self) -> Side<'_> {
                Side::Live(&self.0.tensors)
            }
        }

        impl Mutable<$ty> {
            /// The number as a tensor without axes, on the default device: a condition, say.
            #[track_caller]
            pub fn tensor(&self) -> Tensor {
                operation("Mutable::tensor", &[], || Ok(self.0.tensors[0].to(Device::default_device()?)))
            }
        }
    )*};
}

numbers!(f32: F32 F64, f64: F32 F64, i32: I64 I64, i64: I64 I64, bool: Bool Bool);

fn carrying(sizes: &[Size]) -> Result<Tensor> {
    filled(Number::Int(0), Type::new(DType::Bool, &[sizes, &[Size::ZERO]].concat()), Device::CPU)
}

impl Mutability for usize {
    fn hold(self) -> Result<Held> {
        Ok(Held { tensors: [carrying(&[self.into()])?, carrying(&[])?], axis: None })
    }
}

impl Mutable<usize> {
    /// The number, as a size.
    pub fn dim(&self) -> Dim {
        self.0.tensors[0].dim(0)
    }
}

impl From<&Mutable<usize>> for Dim {
    fn from(size: &Mutable<usize>) -> Self {
        size.dim()
    }
}

impl Operand for Mutable<usize> {
    fn side(&self) -> Side<'_> {
        Side::Size(self.dim())
    }
}

/// The tensors have one rank, and may differ in the size of one axis. They are copied into one.
impl Mutability for Vec<Tensor> {
    fn hold(self) -> Result<Held> {
        let types = self.iter().map(Tensor::ty).collect::<Result<Vec<_>>>()?;
        let Some(first) = types.first() else {
            let nothing = Tensor::failed(error!(Value, "there must be at least one tensor to join"));
            return Ok(Held { tensors: [carrying(&[Size::ZERO, Size::ZERO, Size::ZERO])?, nothing], axis: None });
        };
        let differs = |axis: usize| {
            types.iter().any(|ty| ty.shape.get(axis).is_some_and(|size| !equal(size, &first.shape[axis])))
        };
        let ragged = (0..first.rank()).find(|&axis| differs(axis));
        let (axis, len) = (ragged.or((first.rank() > 0).then_some(0)), first.shape.first().unwrap_or(&Size::ONE));
        let joined = axis.map_or_else(|| ops::stack(&self, 0), |axis| ops::concat(&self, axis));
        let sizes = [self.len().into(), len.clone(), usize::from(ragged.is_some()).into()];
        Ok(Held { tensors: [carrying(&sizes)?, joined], axis })
    }
}

impl Mutable<Vec<Tensor>> {
    /// The number of tensors.
    pub fn len(&self) -> Dim {
        self.0.tensors[0].dim(0)
    }

    /// As [`ops::stack`]. `stack(0)` is what [`scan`](crate::scan) takes.
    #[track_caller]
    pub fn stack(&self, axis: impl Axis) -> Tensor {
        let [sizes, joined] = &self.0.tensors;
        operation("stack", &[joined], || {
            ensure!(
                sizes.dim(2) == 0,
                Shape,
                "the tensors differ on axis {}, so they can only be concatenated along it",
                self.0.axis.unwrap_or(0)
            );
            let row = self.0.axis.map(|_| [&[sizes.dim(1)], &joined.shape()[1..]].concat()).unwrap_or_default();
            let (stack, axis) =
                (joined.reshape([&[self.len()], &row[..]].concat()), resolve_axis(axis.index(), row.len() + 1)?);
            Ok(stack.permute(&Vec::from_iter((1..=axis).chain([0]).chain(axis + 1..=row.len()))[..]))
        })
    }

    /// As [`ops::concat`].
    #[track_caller]
    pub fn concat(&self, axis: impl Axis) -> Tensor {
        let joined = &self.0.tensors[1];
        operation("concat", &[joined], || {
            let axis = resolve_axis(axis.index(), self.0.axis.map_or(0, |_| joined.rank()))?;
            Ok(if Some(axis) == self.0.axis { joined.clone() } else { self.stack(axis).flatten(axis, axis + 1) })
        })
    }
}

/// Makes a tensor a constant of compiled code: the compiler computes with it ahead of time, the code may read its
/// elements, and other elements trace again. It gets no gradient. Every call compares all of it, so keep it small.
///
/// ```
/// # use sporecast::prelude::*;
/// #[jit(fullgraph)]
/// fn regroup(x: &Tensor, shape: &jit::Constant) -> Result<Tensor> {
///     Ok(x.reshape(shape.to_vec::<i64>()?))
/// }
///
/// let shape = jit::constant(&Tensor::from_vec(vec![2i64, -1], [2]));
/// assert_eq!(regroup(&Tensor::ones([6]), &shape)?.shape().to_vec(), [2, 3]);
/// # Ok::<(), sporecast::Error>(())
/// ```
#[doc(alias = "const_arg")]
#[track_caller]
pub fn constant(tensor: &Tensor) -> Constant {
    let literal = || current_trace().is_none().then(|| tensor.array()?.to_literal().map(Arc::new)).transpose();
    let held = operation_with("constant", &[tensor], || Ok(Constant(tensor.stop_gradient(), literal()?)));
    held.unwrap_or_else(|error| Constant(Tensor::failed(error), None))
}

/// What [`constant`] gives. It dereferences to the tensor.
#[derive(Clone, Debug)]
pub struct Constant(Tensor, Option<Arc<Literal>>);

impl std::ops::Deref for Constant {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.0
    }
}

impl Operand for Constant {
    fn side(&self) -> Side<'_> {
        self.0.side()
    }
}

impl Argument for Constant {
    fn walk(&self, walk: &mut Walk<'_>) {
        let Some(literal) = &self.1 else { return self.0.walk(walk) };
        walk.key(literal);
        self.0.device().walk(walk);
        walk.item(Item::Constant(&self.0, literal));
    }
}
