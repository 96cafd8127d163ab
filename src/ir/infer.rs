//! The type rule of each primitive. Kernels trust what these rules have checked.

use super::{Op, Reduction, Span, Type, Types};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::shape::guards::{all_equal, at_most, equal, example, show};
use crate::shape::{Size, product};
use smallvec::smallvec;

impl Op {
    /// The types of the results, or why the operands do not fit.
    pub fn infer(&self, operands: &[&Type]) -> Result<Types> {
        for (position, operand) in operands.iter().enumerate().filter(|(_, operand)| operand.dtype.is_quantized()) {
            accepted(self.takes_quantized(position), operand)?;
        }
        let ty = match (self, operands) {
            (Self::Constant(literal), []) => literal.ty.clone(),
            (Self::Fill(_, ty), []) => sized(ty.dtype, &ty.shape)?,
            (Self::SizeValue(_), []) => Type::new(DType::I64, &[]),
            (Self::Iota(len), []) => sized(DType::I64, std::slice::from_ref(len))?,
            (Self::Random { shape, .. }, [_]) => sized(DType::F32, shape)?,
            (Self::Unary(unary), [x]) => accepted(unary.accepts(x.dtype), x)?,
            (Self::Binary(binary), [a, b]) => accepted(binary.accepts(a.dtype), alike(a, b)?)?,
            (Self::Compare(_), [a, b]) => Type::new(DType::Bool, &alike(a, b)?.shape),
            (Self::Select, [condition, a, b]) => {
                alike(condition, &Type::new(DType::Bool, &a.shape))?;
                alike(a, b)?.clone()
            }
            (Self::Cast(dtype), [x]) => Type::new(*dtype, &x.shape),
            (Self::StopGradient | Self::Barrier | Self::Copy | Self::Bind(_) | Self::Print(_), [x])
            | (Self::StopGradient, [x, _]) => (*x).clone(),
            (Self::Reshape(shape), [x]) => {
                let ty = sized(x.dtype, shape)?;
                let (from, to) = (x.len(), ty.len());
                ensure!(
                    equal(&from, &to),
                    Shape,
                    "cannot arrange {from} elements as {}, which holds {to}",
                    show(shape)
                );
                ty
            }
            (Self::Permute(axes), [x]) => {
                let rank = x.rank();
                let whole = axes.len() == rank && (0..rank).all(|axis| axes.contains(&axis));
                ensure!(whole, Shape, "the axes {axes:?} must name each of the tensor's {rank} axes once");
                Type { dtype: x.dtype, shape: axes.iter().map(|&axis| x.shape[axis].clone()).collect() }
            }
            (Self::Broadcast(shape), [x]) => {
                let fits = |(from, to): (&Size, &Size)| *from == Size::ONE || equal(from, to);
                let fits = x.rank() == shape.len() && x.shape.iter().zip(shape).all(fits);
                ensure!(fits, Shape, "cannot broadcast {} to {}", show(&x.shape), show(shape));
                sized(x.dtype, shape)?
            }
            (Self::Slice(span), [x]) => {
                inside(span, &span.len, &x.shape[span.axis])?;
                x.resized(span.axis, span.len.clone())
            }
            (Self::Unslice(span), [x]) => {
                x.resized(span.axis, span.len.clone()).check_limits()?;
                inside(span, &x.shape[span.axis], &span.len)?;
                x.resized(span.axis, span.len.clone())
            }
            (Self::Concat(axis), [first, rest @ ..]) => concat(*axis, first, rest)?,
            (Self::Reduce(reduction, axes, dtype), [x]) => {
                accepted(reduction.accepts(x.dtype) && [x.dtype, x.dtype.widened()].contains(dtype), x)?;
                Type { dtype: *dtype, ..reduced(x, axes, matches!(reduction, Reduction::Max | Reduction::Min))? }
            }
            (Self::ArgReduce(_, axis), [x]) => Type { dtype: DType::I64, ..reduced(x, &[*axis], true)? },
            (Self::CumulativeSum, [x]) => accepted(is_wide(x.dtype), x)?,
            (Self::ArgSort(_, len), [x]) => {
                let (axis, size) = (accepted(is_wide(x.dtype), x)?.rank() - 1, &x.shape[x.rank() - 1]);
                ensure!(at_most(&Size::ZERO, len) && at_most(len, size), Shape, "cannot take {len} of {size} elements");
                ensure!(example(size) <= i64::from(u32::MAX), Memory, "at most 2^32 - 1 elements can be sorted");
                Type { dtype: DType::I64, ..x.resized(axis, len.clone()) }
            }
            (Self::PutRows, [x, indices, rows]) if x.rank() == 2 => added(x, &selected(x, 0, indices)?, rows)?,
            (Self::Append, [old, new]) => concat(0, old, &[new])?,
            (Self::Collective(collective), [x]) => collective.exchange.infer(x)?,
            (Self::Observe(_), _) => return Ok(operands.iter().copied().cloned().collect()),
            (Self::IndexSelect(axis), [x, indices]) => selected(x, *axis, indices)?,
            (Self::Gather(axis), [x, indices]) => gathered(x, *axis, indices)?,
            (Self::IndexAdd(axis), [x, indices, updates]) => added(x, &selected(x, *axis, indices)?, updates)?,
            (Self::ScatterAdd(axis), [x, indices, updates]) => added(x, &gathered(x, *axis, indices)?, updates)?,
            (Self::Nonzero(len), [_]) => sized(DType::I64, std::slice::from_ref(len))?,
            (Self::Cond(cond), _) => return Ok(cond.infer()),
            (Self::Loop(iteration), _) => return iteration.infer(operands),
            (Self::Custom(results, _), _) => return Ok(operands[..*results].iter().copied().cloned().collect()),
            (Self::Heavy(heavy), _) => return heavy.infer(operands),
            _ => return Err(error!(Compile, "{self:?} does not take {} operands", operands.len())),
        };
        ensure!(!ty.dtype.is_quantized() || self.takes_quantized(0), DType, "it cannot give {} elements", ty.dtype);
        ty.check_limits()?;
        Ok(smallvec![ty])
    }
}

pub(crate) fn sized(dtype: DType, shape: &[Size]) -> Result<Type> {
    let negative = shape.iter().any(|size| !at_most(&Size::ZERO, size));
    ensure!(!negative, Shape, "the shape {} has a negative size", show(shape));
    let ty = Type::new(dtype, shape);
    ty.check_limits()?;
    Ok(ty)
}

fn is_wide(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F64 | DType::I64 | DType::U64)
}

fn accepted(accepts: bool, x: &Type) -> Result<Type> {
    ensure!(accepts, DType, "it is not defined for {} elements; cast them first", x.dtype);
    Ok(x.clone())
}

pub(crate) fn alike<'a>(a: &'a Type, b: &Type) -> Result<&'a Type> {
    ensure!(a.dtype == b.dtype, DType, "got {} elements where {} ones belong; cast them first", a.dtype, b.dtype);
    ensure!(all_equal(&a.shape, &b.shape), Shape, "got the shape {} where {} belongs", show(&a.shape), show(&b.shape));
    Ok(a)
}

/// Checks that `count` positions of the span lie on an axis of `size`. An empty span lies anywhere.
fn inside(span: &Span, count: &Size, size: &Size) -> Result<()> {
    let last = &span.start + &(&(count - 1) * span.step);
    let (low, high) = if span.step < 0 { (&last, &span.start) } else { (&span.start, &last) };
    let room = low.smaller(&(&(size - 1) - high));
    let fits = at_most(&Size::ZERO, count) && at_most(&Size::ZERO, &room.larger(&-count));
    let (axis, start) = (span.axis, &span.start);
    ensure!(fits, Shape, "{count} elements from position {start} do not fit in axis {axis}, whose size is {size}");
    Ok(())
}

fn concat(axis: usize, first: &Type, rest: &[&Type]) -> Result<Type> {
    let mut joined = first.clone();
    for part in rest {
        let fits = part.rank() == first.rank()
            && (0..first.rank()).all(|other| other == axis || equal(&part.shape[other], &first.shape[other]));
        let (a, b) = (&first.shape, &part.shape);
        ensure!(fits, Shape, "the shapes {} and {} must be equal on every axis but {axis}", show(a), show(b));
        ensure!(part.dtype == first.dtype, DType, "cannot join {} and {} elements", first.dtype, part.dtype);
        joined.shape[axis] = &joined.shape[axis] + &part.shape[axis];
    }
    Ok(joined)
}

fn reduced(x: &Type, axes: &[usize], needs_element: bool) -> Result<Type> {
    let empty = needs_element && !at_most(&Size::ONE, &product(axes.iter().map(|&axis| &x.shape[axis])));
    ensure!(!empty, Shape, "the axes {axes:?} hold no element to choose");
    Ok(axes.iter().fold(x.clone(), |ty, &axis| ty.resized(axis, Size::ONE)))
}

fn selected(x: &Type, axis: usize, indices: &Type) -> Result<Type> {
    alike(indices, &Type::new(DType::I64, &[indices.len()]))?;
    Ok(x.resized(axis, indices.shape[0].clone()))
}

fn gathered(x: &Type, axis: usize, indices: &Type) -> Result<Type> {
    ensure!(indices.rank() == x.rank(), Shape, "the indices need the tensor's rank, {}", x.rank());
    let ty = x.resized(axis, indices.shape[axis].clone());
    alike(indices, &Type::new(DType::I64, &ty.shape))?;
    Ok(ty)
}

fn added(x: &Type, wanted: &Type, updates: &Type) -> Result<Type> {
    alike(updates, wanted)?;
    accepted(x.dtype != DType::Bool, x)
}
