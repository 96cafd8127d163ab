//! Operations that users define, under the same contract as the library's own heavy ones.

use super::heavy::sizeless;
use crate::backend::Kernels;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ir::{Attributes, Heavy, Op, Precision, Signature, Type, Types, sized};
use crate::shape::{AxisList, IntoShape, Shape};
use crate::tensor::heavy::{Batch, Definition, GradientStep, Gradients};
use crate::tensor::{Tensor, apply_all, operation_with};
use std::any::Any;
use std::sync::Arc;

/// The element type and the shape of an operand or a result. Inside [`#[jit]`](macro@crate::jit) the sizes are symbolic.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TensorType {
    /// The type of the elements.
    pub dtype: DType,
    /// The size of every axis.
    pub shape: Shape,
}

impl TensorType {
    /// Of these elements and sizes.
    pub fn new(dtype: DType, shape: impl IntoShape) -> Self {
        Self { dtype, shape: shape.into_shape() }
    }
}

/// An operation of your own, which [`custom`] applies. It is one node of a compiled graph, works under gradient calls and
/// `vmap`, and runs on every device by the first of these that it has:
///
/// 1. a [kernel](Self::kernels) for that device and its types,
/// 2. one for `f32` in place of half precision,
/// 3. its [decomposition](Self::decompose),
/// 4. a host kernel, to which the operands are moved.
///
/// Its results must depend on its operands and its fields alone, because the compiler may drop it or fold it into a
/// constant. A compiled call compares the fields with those in its graph. Tensors and parameters must be operands, not fields.
///
/// ```
/// # use sporecast::prelude::*;
/// use sporecast::ops::{Kernels, Operation, TensorType};
///
/// #[derive(PartialEq)]
/// struct Cube;
///
/// impl Operation for Cube {
///     fn name(&self) -> &'static str {
///         "cube"
///     }
///
///     fn infer(&self, operands: &[TensorType]) -> Result<Vec<TensorType>> {
///         Ok(vec![operands[0].clone()])
///     }
///
///     fn kernels(&self) -> Kernels {
///         Kernels::new().host(&[DType::F32], |operands, results| {
///             let (x, y) = (operands[0].elements::<f32>()?, results[0].elements_mut::<f32>()?);
///             x.iter().zip(y).for_each(|(x, y)| *y = x * x * x);
///             Ok(())
///         })
///     }
///
///     fn gradient(&self, operands: &[Tensor], _results: &[Tensor], gradients: &[Tensor]) -> Option<Vec<Tensor>> {
///         Some(vec![&gradients[0] * operands[0].square() * 3])
///     }
/// }
///
/// let slope = grad(&Tensor::full([], 2.0), |x| Ok(ops::custom(Cube, &[x])?.remove(0)))?;
/// assert_eq!(slope.item::<f32>()?, 12.0);
/// # Ok::<(), sporecast::Error>(())
/// ```
#[doc(alias = "Custom")]
#[doc(alias = "Primitive")]
pub trait Operation: PartialEq + Send + Sync + 'static {
    /// What errors, graphs and profiles call it.
    fn name(&self) -> &'static str;

    /// The types of its results, of which there is at least one.
    ///
    /// # Errors
    /// If the operands do not fit.
    fn infer(&self, operands: &[TensorType]) -> Result<Vec<TensorType>>;

    /// The kernels that compute it.
    fn kernels(&self) -> Kernels {
        Kernels::new()
    }

    /// Its results from other operations. The operands have `f32` in place of half precision, and the results are rounded
    /// afterwards. It is also what an export writes.
    fn decompose(&self, _operands: &[Tensor]) -> Option<Vec<Tensor>> {
        None
    }

    /// The gradient of each operand, from those of the results. Those given for operands that are not floats are ignored.
    /// Without it, the decomposition is differentiated.
    fn gradient(&self, _operands: &[Tensor], _results: &[Tensor], _gradients: &[Tensor]) -> Option<Vec<Tensor>> {
        None
    }

    /// For [`vmap`](crate::vmap): its results for operands that all have one more axis in front. Without it, it is
    /// applied to each row in a loop.
    fn batch(&self, _operands: &[Tensor]) -> Option<Vec<Tensor>> {
        None
    }

    /// The arithmetic that it does on operands of these shapes, for profiles.
    fn flops(&self, _operands: &[&[usize]]) -> u64 {
        0
    }
}

/// Applies an [`Operation`] of your own to at least one operand, and gives its results.
///
/// # Errors
/// If an operand has failed, the operation refuses the operands, or it has no way to run on their device.
#[track_caller]
pub fn custom(operation: impl Operation, operands: &[&Tensor]) -> Result<Vec<Tensor>> {
    operation_with(operation.name(), operands, || {
        ensure!(!operands.is_empty(), Value, "an operation needs at least one operand, which gives it its device");
        let dtypes = operands.iter().map(|operand| operand.dtype()).collect();
        let definition = Arc::new(Custom { kernels: operation.kernels(), operation, dtypes });
        Ok(apply_all(Op::Heavy(Heavy::new(definition, AS_INFERRED)), operands, operands[0].device())?.into_vec())
    })
}

/// The `Precision::result` of a node whose results have the types that the operation gives them. Widening makes it `f32`.
const AS_INFERRED: DType = DType::F16;

struct Custom<O> {
    operation: O,
    kernels: Kernels,
    /// Those of the operands that it was applied to.
    dtypes: Vec<DType>,
}

impl<O: Operation> Custom<O> {
    /// Checks that one of the operation's methods has given a tensor of each of these shapes.
    fn fitted(&self, method: &str, given: Vec<Tensor>, types: &[Type]) -> Result<Vec<Tensor>> {
        let (name, count, wanted) = (self.name(), given.len(), types.len());
        ensure!(count == wanted, Value, "`{method}` of `{name}` gives {count} tensors where {wanted} belong");
        for (tensor, ty) in given.iter().zip(types) {
            let found = tensor.ty()?;
            let fits = crate::shape::guards::all_equal(&found.shape, &ty.shape);
            ensure!(fits, Shape, "`{method}` of `{name}` gives {found} where {ty} belongs");
        }
        Ok(given)
    }
}

fn types_of(tensors: &[Tensor]) -> Result<Vec<Type>> {
    tensors.iter().map(|tensor| Ok(tensor.ty()?.into_owned())).collect()
}

impl<O: Operation> Signature for Custom<O> {
    sizeless!();

    fn name(&self) -> &'static str {
        self.operation.name()
    }

    fn attributes(&self) -> Attributes {
        Attributes::default()
    }

    fn infer(&self, operands: &[&Type], precision: Precision) -> Result<Types> {
        let given = |(ty, &dtype): (&&Type, _)| TensorType { dtype, shape: Shape::new(Ok(&ty.shape)) };
        let results = self.operation.infer(&Vec::from_iter(operands.iter().zip(&self.dtypes).map(given)))?;
        ensure!(!results.is_empty(), Value, "`infer` of `{}` gives no result", self.name());
        let dtype = |ty: &TensorType| if precision.result == AS_INFERRED { ty.dtype } else { ty.dtype.widened() };
        results.iter().map(|ty| sized(dtype(ty), &ty.shape.sizes()?)).collect()
    }

    fn flops(&self, operands: &[AxisList], _: &[AxisList]) -> u64 {
        self.operation.flops(&Vec::from_iter(operands.iter().map(|shape| &shape[..])))
    }

    fn has_fields_of(&self, other: &dyn Any) -> bool {
        other.downcast_ref::<Self>().is_some_and(|other| self.operation == other.operation)
    }

    fn custom_kernels(&self) -> Option<&dyn Any> {
        Some(&self.kernels)
    }
}

impl<O: Operation> Definition for Custom<O> {
    fn decompose(&self, operands: &[Tensor]) -> Result<Option<Vec<Tensor>>> {
        let Some(results) = self.operation.decompose(operands) else { return Ok(None) };
        let types = types_of(operands)?;
        let types = self.infer(&Vec::from_iter(&types), Precision::of(DType::F32))?;
        self.fitted("decompose", results, &types).map(Some)
    }

    fn gradient(&self, step: &GradientStep) -> Result<Option<Gradients>> {
        let incoming = Vec::from_iter((0..step.results.len()).map(|result| step.gradient(result)));
        let Some(mut given) = self.operation.gradient(step.operands, step.results, &incoming) else { return Ok(None) };
        let ignored = given.iter_mut().zip(step.operands).filter(|(_, operand)| !operand.dtype().is_float());
        ignored.for_each(|(gradient, operand)| *gradient = operand.clone());
        let gradients = self.fitted("gradient", given, &types_of(step.operands)?)?;
        step.each(|operand| Ok(gradients[operand].cast(step.operands[operand].dtype().widened()))).map(Some)
    }

    fn batch(&self, batch: &Batch) -> Result<Option<Vec<Tensor>>> {
        let Some(stacks) = self.operation.batch(&batch.stacks()?) else { return Ok(None) };
        let types = Vec::from_iter(batch.results.iter().map(|ty| ty.stacked(batch.len.clone())));
        let stacks = self.fitted("batch", stacks, &types)?;
        Ok(Some(stacks.iter().zip(&types).map(|(stack, ty)| stack.cast(ty.dtype)).collect()))
    }
}
