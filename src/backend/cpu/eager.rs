//! Runs one operation at once, with the kernels that compiled graphs use.

use super::gemm::{self, Matrix};
use super::kernel::Address;
use super::loops::LoopInput;
use super::prepare::{Geometry, prepare};
use super::simd::Level;
use super::storage::Storage;
use super::{region, rows};
use crate::backend::{Array, Arrays, Device};
use crate::compiler::{Layout, result_order};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Op, Reduction, Region, Type, Types};
use crate::shape::Size;
use smallvec::{SmallVec, smallvec};
use std::sync::Arc;

/// Up to here, one call of a loop is quicker than planning tiles and threads.
const MAX_DIRECT: usize = 1 << 14;

fn number(size: &Size) -> i64 {
    size.constant().unwrap_or(0)
}

#[inline]
fn allocate(ty: Type, layout: Layout) -> Result<Array> {
    let storage = Storage::new(number(&ty.len()) as usize * ty.dtype.size())?.into();
    Ok(Array { storage, layout, ty })
}

/// # Safety
/// `types` are what the operation's rule gives for these operands, which are on the host.
pub(super) unsafe fn run(op: &Op, operands: &[&Array], mut types: Types) -> Result<Arrays> {
    let flat = |array: &&Array| array.is_row_major() || array.layout.is_uniform();
    match op {
        op if op.is_pointwise() && operands[0].len() <= MAX_DIRECT && operands.iter().all(flat) => {
            Ok(smallvec![run_flat(op, operands, types.remove(0))?])
        }
        op if op.is_pointwise() || op.is_rowwise() => {
            let tys: SmallVec<[_; 3]> = operands.iter().map(|array| &array.ty).collect();
            run_kernel(&Op::Region(Arc::new(Region::of(op, &tys, &types))), operands, types)
        }
        Op::Reduce(reduction, axes, _) if axes[0] + axes.len() == operands[0].ty.rank() => {
            let small = operands[0].small_reduction(*reduction, axes.len(), true);
            small.map_or_else(|| run_kernel(op, operands, types), |result| Ok(smallvec![result]))
        }
        op => run_kernel(op, operands, types),
    }
}

/// Copies `new` to where the row-major array `old` ends.
///
/// # Safety
/// The memory there exists, and nothing else touches it.
pub(super) unsafe fn write_after(old: &Array, new: &Array) -> Result<()> {
    let [from, to] = [&new.layout, &Layout::ROW_MAJOR].map(|layout| Geometry::new(&new.ty, layout, number));
    let end = old.address().offset((old.len() * old.ty.dtype.size()) as isize);
    // SAFETY: the caller's promise.
    unsafe { prepare(&Op::Copy, &[from], &[to], &number)?.run(&[new.address()], &[end], None) }
}

/// An operand of [`Array::small_pointwise`].
#[derive(Clone, Copy)]
pub(crate) enum Small<'a> {
    Array(&'a Array),
    Number(f32),
}

impl Array {
    /// Whether it is a few contiguous `f32` on the host, for which deciding how to compute takes longer than computing.
    #[inline]
    fn is_small(&self) -> bool {
        self.ty.dtype == DType::F32
            && self.is_row_major()
            && self.device() == Device::CPU
            && (1..=MAX_DIRECT).contains(&self.len())
    }

    /// A unary or binary operation that `f32` accepts, if the arrays among the operands are small and of one shape.
    /// A unary one takes its operand twice.
    #[inline]
    pub fn small_pointwise(op: &Op, operands: [Small; 2]) -> Option<Self> {
        let first = match operands {
            [Small::Array(a), Small::Array(b)] if a.ty == b.ty && b.is_small() => a,
            [Small::Array(a), Small::Number(_)] | [Small::Number(_), Small::Array(a)] => a,
            _ => return None,
        };
        let result = first.is_small().then(|| allocate(first.ty.clone(), Layout::ROW_MAJOR))?.ok()?;
        let [a, b] = operands.each_ref().map(|operand| match operand {
            Small::Array(array) => LoopInput::array(array.address()),
            Small::Number(number) => LoopInput::scalar(Address::of(number)),
        });
        // SAFETY: each source is one element or as long as the result, which is new.
        unsafe { region::pointwise_loop(op, DType::F32)(Level::chosen(), result.address(), &[a, b, b], first.len()) };
        Some(result)
    }

    /// A reduction of the last `axes` axes of a small array, which stay with size 1 if `keep`.
    #[inline]
    pub fn small_reduction(&self, reduction: Reduction, axes: usize, keep: bool) -> Option<Self> {
        let outer = self.ty.shape[..self.ty.rank().checked_sub(axes).filter(|_| self.is_small())?].iter().cloned();
        let shape = outer.chain(std::iter::repeat_n(Size::ONE, if keep { axes } else { 0 })).collect();
        let result = allocate(Type { dtype: DType::F32, shape }, Layout::ROW_MAJOR).ok()?;
        let (reduce, rows) = (rows::reduce(reduction, DType::F32, DType::F32), result.len());
        // SAFETY: the operand is that many contiguous rows, and the result is new.
        unsafe { reduce(Level::chosen(), &[result.address(); 2], &[self.address(); 3], rows, self.len() / rows, 0.0) };
        Some(result)
    }

    /// The product of two small matrices that fit each other. The second may be a transposed one.
    #[inline]
    pub fn small_product(&self, other: &Self) -> Option<Self> {
        let ([rows, depth], [inner, columns]) = (&self.ty.shape[..], &other.ty.shape[..]) else { return None };
        let is_plain = other.ty.dtype == DType::F32 && other.device() == Device::CPU && inner == depth;
        let [rows, depth, columns] = [rows, depth, columns].map(|size| number(size) as usize);
        (is_plain && self.is_small() && (1..=MAX_DIRECT).contains(&(self.len() * columns))).then_some(())?;
        let strides =
            other.layout.explicit_strides().map_or([columns as i64, 1], |shape| [number(&shape[0]), number(&shape[1])]);
        let result = allocate(Type::new(DType::F32, &[rows.into(), columns.into()]), Layout::ROW_MAJOR).ok()?;
        let [a, out] = [(self, depth), (&result, columns)]
            .map(|(array, len)| Matrix::<f32>::new(array.address(), [len as isize, 1]));
        let b = Matrix::<f32>::new(
            other.address(),
            if columns == 1 { [strides[0] as isize, 1] } else { strides.map(|stride| stride as isize) },
        );
        let (level, sizes) = (Level::chosen(), gemm::Sizes { rows, depth, columns });
        let scratch = gemm::Scratch::new(gemm::scratch_len(level)).ok()?;
        // SAFETY: the matrices are those of the arrays, and the result is new.
        unsafe {
            gemm::Product::new(level, sizes, a.into(), b.into(), gemm::Target::new(out, false)).run(scratch.start())
        };
        Some(result)
    }
}

fn run_flat(op: &Op, operands: &[&Array], ty: Type) -> Result<Array> {
    let result = allocate(ty, Layout::ROW_MAJOR)?;
    let sources = std::array::from_fn(|index| {
        let array = operands[index.min(operands.len() - 1)];
        LoopInput { address: array.address(), scalar: !array.is_row_major() }
    });
    let pointwise = region::pointwise_loop(op, operands[operands.len() - 1].ty.dtype);
    let len = result.len();
    // SAFETY: each source is one element or as long as the result, which is new.
    let done = len == 0 || unsafe { pointwise(Level::chosen(), result.address(), &sources, len) };
    done.then_some(result).ok_or_else(region::zero_divisor)
}

fn run_kernel(op: &Op, operands: &[&Array], types: Types) -> Result<Arrays> {
    let layouts: SmallVec<[_; 3]> = operands.iter().map(|array| (&array.ty, &array.layout)).collect();
    let order = result_order(op, &layouts, &Device::CPU, &number);
    let allocate = |ty: Type| {
        let layout = Layout::dense(&ty.shape, order.as_ref());
        allocate(ty, layout)
    };
    let results = types.into_iter().map(allocate).collect::<Result<Arrays>>()?;
    let describe = |array: &Array| (Geometry::new(&array.ty, &array.layout, number), array.address());
    type Side = (SmallVec<[Geometry; 3]>, SmallVec<[Address; 3]>);
    let (inputs, outputs): (Side, Side) =
        (operands.iter().copied().map(describe).unzip(), results.iter().map(describe).unzip());
    // SAFETY: the kernel is prepared for these very arrays, and the results are new.
    unsafe { prepare(op, &inputs.0, &outputs.0, &number)?.run(&inputs.1, &outputs.1, None) }?;
    Ok(results)
}
