//! Reductions over any axes. The input is read in memory order, where it is a few alternating groups of kept and
//! reduced axes. Each stage shrinks one group block by block, which keeps long sums accurate and makes the result
//! the same for any number of threads.

mod arg;
mod stage;
#[cfg(test)]
mod tests;

use super::axes::sort_outermost_first;
use super::chain::{Chain, Map, Strides, row_major};
use super::kernel::{Kernel, Operand};
use super::loops;
use super::simd::Level;
use crate::dtype::{Convert, DType, Number, with_element};
use crate::ir::{Binary, Reduction};
pub(crate) use arg::arg;
use smallvec::SmallVec;
use stage::Stage;

type Sizes = SmallVec<[usize; 8]>;

/// Neighbours in memory that are all kept or all reduced.
struct Group {
    len: usize,
    reduced: bool,
}

/// The output has the input's rank, with 1 on the axes to reduce.
pub(crate) fn prepare(level: Level, reduction: Reduction, input: Operand, output: Operand) -> impl Kernel + use<> {
    let (dtype, wide) = (input.dtype, input.dtype.widened());
    if input.shape.contains(&0) {
        let mut chain = Chain::default();
        chain.push(Stage::new(level, reduction, wide, [output.len(), 0, 1]), wide, output.len());
        chain.cast(level, wide, output.dtype, output.len());
        return chain;
    }
    // A broadcast axis is read once. If it is kept, the last copy restores it; if summed, a multiplication does.
    let reduced = |axis: usize| output.shape[axis] == 1;
    let skipped = |axis: usize| input.strides[axis] == 0 && !(reduced(axis) && reduction == Reduction::Prod);
    let axes = || (0..input.shape.len()).filter(|&axis| input.shape[axis] != 1);
    let repeats: usize = axes().filter(|&axis| skipped(axis) && reduced(axis)).map(|axis| input.shape[axis]).product();
    let mut order: Sizes = axes().filter(|&axis| !skipped(axis)).collect();
    sort_outermost_first(&mut order, input.strides);
    let shape: Sizes = order.iter().map(|&axis| input.shape[axis]).collect();
    let strides: Strides = order.iter().map(|&axis| input.strides[axis]).collect();

    let mut chain = Chain::dense(level, Operand { dtype, shape: &shape, strides: &strides }, dtype);
    let groups = order.iter().map(|&axis| Group { len: input.shape[axis], reduced: reduced(axis) });
    let len = push_stages(&mut chain, level, reduction, dtype, groups.collect());
    if reduction == Reduction::Sum && repeats > 1 {
        chain.push(scaling(level, wide, len, repeats), wide, len);
    }
    chain.cast(level, wide, output.dtype, len);

    let kept: Sizes = order.iter().map(|&axis| output.shape[axis]).collect();
    let mut strides = Strides::from_elem(0, output.shape.len());
    order.iter().zip(row_major(&kept)).for_each(|(&axis, stride)| strides[axis] = stride);
    let result = Operand { strides: &strides, ..output };
    chain.make_dense(level, result);
    if chain.is_empty() {
        chain.copy(level, result);
    }
    chain
}

/// Reduces a dense array, the longest group first, and returns the number of elements that are left. Those of half
/// precision are `f32` by then.
fn push_stages(
    chain: &mut Chain,
    level: Level,
    reduction: Reduction,
    mut dtype: DType,
    mut groups: SmallVec<[Group; 8]>,
) -> usize {
    let len = |groups: &[Group]| groups.iter().map(|group| group.len).product::<usize>();
    loop {
        groups.retain(|group| group.len != 1);
        groups.dedup_by(|inner, outer| {
            let merges = inner.reduced == outer.reduced;
            outer.len *= if merges { inner.len } else { 1 };
            merges
        });
        let candidates = (0..groups.len()).filter(|&index| groups[index].reduced);
        let Some(index) = candidates.max_by_key(|&index| groups[index].len) else {
            chain.cast(level, dtype, dtype.widened(), len(&groups));
            return len(&groups);
        };
        let sizes = [len(&groups[..index]), groups[index].len, len(&groups[index + 1..])];
        if !Stage::takes_half(reduction, sizes[2]) {
            chain.cast(level, dtype, dtype.widened(), len(&groups));
            dtype = dtype.widened();
        }
        let stage = Stage::new(level, reduction, dtype, sizes);
        groups[index].len = stage.blocks;
        dtype = dtype.widened();
        chain.push(stage, dtype, len(&groups));
    }
}

fn scaling(level: Level, dtype: DType, len: usize, factor: usize) -> Map {
    let (mut constant, factor) = (0u64, Number::Int(factor as i128));
    // SAFETY: no element is larger or more strictly aligned than a `u64`.
    with_element!(dtype, T => unsafe { (&raw mut constant).cast::<T>().write(T::from_number(factor)) });
    Map { level, run: loops::binary(Binary::Mul, dtype), from: dtype, to: dtype, len, constant }
}
