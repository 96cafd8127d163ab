//! Runs one operation at once, with the kernels that compiled graphs use.

use super::kernel::Address;
use super::loops::Source;
use super::prepare::{Geometry, prepare};
use super::region;
use super::simd::Level;
use super::storage::Storage;
use crate::backend::array::Memory;
use crate::backend::{Array, Arrays, Device};
use crate::compiler::{Layout, result_order};
use crate::error::Result;
use crate::ir::{Op, Region, Type, Types};
use crate::shape::Size;
use smallvec::{SmallVec, smallvec};
use std::sync::Arc;

/// Up to here, one call of a loop is quicker than planning tiles and threads.
const MOST_DIRECT: usize = 1 << 14;

fn number(size: &Size) -> i64 {
    size.constant().unwrap_or(0)
}

fn allocate(ty: Type, layout: Layout) -> Result<Array> {
    let storage = Arc::new(Memory::Host(Storage::new(number(&ty.len()) as usize * ty.dtype.size())?));
    Ok(Array { storage, layout, ty })
}

/// `types` are what the operation's rule gave for these operands.
pub(crate) fn run(op: &Op, operands: &[&Array], mut types: Types) -> Result<Arrays> {
    let flat = |array: &&Array| array.is_row_major() || array.layout.is_uniform();
    match op {
        op if op.is_pointwise() && operands[0].len() <= MOST_DIRECT && operands.iter().all(flat) => {
            Ok(smallvec![run_flat(op, operands, types.remove(0))?])
        }
        op if op.is_pointwise() || op.is_rowwise() => {
            let own: SmallVec<[_; 3]> = operands.iter().map(|array| &array.ty).collect();
            run_kernel(&Op::Region(Arc::new(Region::of(op, &own, &types))), operands, types)
        }
        op => run_kernel(op, operands, types),
    }
}

fn run_flat(op: &Op, operands: &[&Array], ty: Type) -> Result<Array> {
    let result = allocate(ty, Layout::ROW_MAJOR)?;
    let sources = std::array::from_fn(|index| {
        let array = operands[index.min(operands.len() - 1)];
        Source { address: array.address(), scalar: !array.is_row_major() }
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
