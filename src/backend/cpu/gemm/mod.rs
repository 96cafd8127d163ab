//! Matrix products of strided operands, with batch axes and an epilogue. This file walks the batch and hands parts
//! to threads; `product` picks the method for a part, `block` cuts it to fit the caches, and `tile` multiplies in registers.

mod ahead;
mod block;
mod dots;
mod matrix;
mod pairs;
mod panels;
mod plain;
mod product;
mod rows;
mod scratch;
mod split;
mod target;
#[cfg(test)]
pub(super) mod tests;
mod tile;

pub(super) use dots::sum_lanes;
pub(super) use matrix::{AnyMatrix, Matrix, Sizes, blocks};
pub(super) use pairs::{Pair, are_faster as pairs_are_faster};
pub(crate) use panels::{Packed, pack};
pub(super) use panels::{copy_panel, store_rounded, whole_vectors};
pub(super) use product::{Product, scratch_len};
pub(super) use scratch::Scratch;
pub(super) use target::Target;
pub(super) use tile::{Factor, panel_width};

use super::kernel::{Address, Epilogue, Kernel, Operand};
use super::simd::{Level, vectorize};
use super::threads;
use crate::dtype::DType;
use crate::error::Result;
use num_traits::Num;
use smallvec::SmallVec;
use split::Split;
use std::num::Wrapping;

/// From this depth, adding up the lanes of a dot product is a small part of its time.
const LONG: usize = 512;
/// From this many rows, multiplying pairs of `bf16` repays copying both operands.
const MIN_PAIRED_ROWS: usize = 24;

/// A prepared product.
pub(crate) struct Gemm {
    level: Level,
    /// Those of `a`, `b` and the output.
    types: [DType; 3],
    in_pairs: bool,
    epilogue: Epilogue,
    sizes: Sizes,
    a_strides: [isize; 2],
    b_strides: [isize; 2],
    /// From the innermost to the outermost.
    batch: SmallVec<[BatchAxis; 2]>,
    products: usize,
    split: Split,
}

struct BatchAxis {
    len: usize,
    a_stride: isize,
    b_stride: isize,
}

/// Prepares `a [batch.., M, K]` times `b [batch.., K, N]` into a row-major output: all in F64, all in I64, or each in F32 or half
/// precision. Only the last, without batch axes, may have an epilogue.
pub(crate) fn prepare(level: Level, epilogue: Epilogue, inputs: &[Operand], output: Operand) -> Gemm {
    let (a, b, rank) = (inputs[0], inputs[1], output.shape.len() - 2);
    let mut sizes = Sizes { rows: a.shape[rank], depth: a.shape[rank + 1], columns: b.shape[rank + 1] };
    let mut a_strides = [a.strides[rank], a.strides[rank + 1]];
    let mut batch = SmallVec::<[BatchAxis; 2]>::new();
    let is_empty = output.shape.contains(&0);
    for axis in (0..rank).rev().filter(|&axis| !is_empty && a.shape[axis] != 1) {
        let (len, a_stride, b_stride) = (a.shape[axis], a.strides[axis], b.strides[axis]);
        // Products that share `b` and whose rows follow each other are one taller product.
        if batch.is_empty() && b_stride == 0 && (sizes.rows == 1 || a_stride == a_strides[0] * sizes.rows as isize) {
            a_strides[0] = if sizes.rows == 1 { a_stride } else { a_strides[0] };
            sizes.rows *= len;
        } else {
            batch.push(BatchAxis { len, a_stride, b_stride });
        }
    }
    let products = if is_empty { 0 } else { batch.iter().map(|axis| axis.len).product() };
    let b_strides = [b.strides[rank], if sizes.columns == 1 { 1 } else { b.strides[rank + 1] }];
    let split = Split::new(products, sizes, panel_width(level), a_strides[1] == 1);
    let types = [a.dtype, b.dtype, output.dtype];
    let in_pairs = types[..2] == [DType::BF16; 2] && sizes.rows >= MIN_PAIRED_ROWS && pairs::are_faster(level);
    Gemm { level, types, in_pairs, epilogue, sizes, a_strides, b_strides, batch, products, split }
}

impl Gemm {
    /// Whether a kept [`pack`] of `b` would make runs faster. It does unless `b` is laid out much like one already, or
    /// one row meets long contiguous columns, which arrive from memory as fast where they are.
    pub fn wants_packed(&self) -> bool {
        let (Sizes { rows, depth, columns }, [row_stride, column_stride]) = (self.sizes, self.b_strides);
        let is_panel = column_stride == 1
            && row_stride.unsigned_abs() <= panel_width(self.level)
            && columns.is_multiple_of(self.level.lanes());
        let is_streamed = rows == 1 && depth >= LONG && row_stride == 1 && self.a_strides[1] == 1;
        self.accepts_packed() && !is_panel && !is_streamed
    }

    pub fn accepts_packed(&self) -> bool {
        self.types[1].widened() == DType::F32 && self.products == 1 && self.sizes.depth > 0
    }

    /// As [`Kernel::run`]. With `packed`, which has `b` from this column on, `b` is not read.
    ///
    /// # Safety
    /// As for [`Kernel::run`]. The product accepts `packed`, which was made at this level, and the column starts a panel.
    pub unsafe fn run_with(
        &self,
        inputs: &[Address],
        outputs: &[Address],
        packed: Option<(&Packed, usize)>,
    ) -> Result<()> {
        let (level, out) = (self.level, outputs[0]);
        let is_bare = self.epilogue == Epilogue::NONE && packed.is_none() && self.types == [DType::F32; 3];
        // SAFETY: the caller's promise; tasks write different parts of the output.
        threads::try_run(self.split.tasks, &|task| unsafe {
            match self.types[2] {
                DType::F64 => self.run_plain::<f64>(task, inputs, out, |sizes, matrices| {
                    vectorize!(level, |_simd| plain::by_blocks(sizes, matrices))
                }),
                DType::I64 => self
                    .run_plain::<Wrapping<i64>>(task, inputs, out, |sizes, matrices| plain::by_blocks(sizes, matrices)),
                _ if is_bare && plain::is_tiny(self.sizes) => self.run_tiny::<f32>(task, inputs, out),
                _ => return self.run_floats(task, inputs, out, packed),
            }
            Ok(())
        })
    }

    unsafe fn run_floats(
        &self,
        task: usize,
        inputs: &[Address],
        out: Address,
        packed: Option<(&Packed, usize)>,
    ) -> Result<()> {
        let (level, Epilogue { bias, addend, relu, .. }) = (self.level, self.epilogue);
        let addend = addend.then(|| inputs[2 + usize::from(bias)].cast::<f32>().cast_const());
        let bias = bias.then(|| inputs[2].cast::<f32>().cast_const());
        let len = match self.types {
            [DType::F32, _, DType::F32] => packed.is_none().then(|| scratch_len(level)),
            _ => Some(product::mixed_scratch_len(level)),
        };
        let scratch = len.map(Scratch::new).transpose()?;
        let scratch = scratch.as_ref().map_or(std::ptr::null_mut(), Scratch::start);
        self.for_each_part(task, inputs, out, |[row, column], sizes, [a, b, out]| {
            let target = Target { out: out.of(), bias, addend, relu }.skip(row, column);
            let (a, b, rounded) =
                (a.skip(row, 0), b.skip(0, column), out.dtype.is_half().then(|| out.skip(row, column)));
            let product = Product { level, sizes, a, b, target, rounded, in_pairs: self.in_pairs };
            let packed = packed.map(|(packed, first)| (packed, first + column));
            // SAFETY: the promise of `run_with`.
            unsafe { product.run_with(scratch, packed) };
        });
        Ok(())
    }

    #[inline(never)]
    unsafe fn run_plain<T: Copy + Num>(
        &self,
        task: usize,
        inputs: &[Address],
        out: Address,
        multiply: impl Fn(Sizes, [Matrix<T>; 3]),
    ) {
        if plain::is_tiny(self.sizes) {
            // SAFETY: the promise of `run_with`.
            return unsafe { self.run_tiny::<T>(task, inputs, out) };
        }
        self.for_each_part(task, inputs, out, |[row, column], sizes, [a, b, out]| {
            multiply(sizes, [a.of().skip(row, 0), b.of().skip(0, column), out.of().skip(row, column)]);
        });
    }

    #[inline(never)]
    unsafe fn run_tiny<T: Copy + Num>(&self, task: usize, inputs: &[Address], out: Address) {
        self.for_each_part(task, inputs, out, |[row, column], sizes, [a, b, out]| {
            // SAFETY: the promise of `run_with`.
            unsafe {
                plain::by_elements::<T>(
                    sizes,
                    [a.of().skip(row, 0), b.of().skip(0, column), out.of().skip(row, column)],
                )
            }
        });
    }

    /// Calls `visit` for each part of a task, with its first row and column, its sizes, and the whole `a`, `b` and
    /// output of its product.
    #[inline(always)]
    fn for_each_part(
        &self,
        task: usize,
        inputs: &[Address],
        out: Address,
        visit: impl Fn([usize; 2], Sizes, [AnyMatrix; 3]),
    ) {
        let whole = [
            AnyMatrix::new(inputs[0], self.types[0], self.a_strides),
            AnyMatrix::new(inputs[1], self.types[1], self.b_strides),
            AnyMatrix::new(out, self.types[2], [self.sizes.columns as isize, 1]),
        ];
        let parts = self.split.parts();
        if (self.split.tasks, self.products, parts) == (1, 1, 1) {
            return visit([0, 0], self.sizes, whole);
        }
        let (mut product, mut part, count) = match self.split.tasks {
            1 => (0, 0, self.products * parts),
            tasks => {
                let share = threads::share(self.products * parts, task, tasks);
                (share.start / parts, share.start % parts, share.len())
            }
        };
        // Dividing finds a product's operands; those that follow along the innermost axis take a step each.
        let (mut matrices, mut steps_left) = self.locate(whole, product);
        for _ in 0..count {
            let (rows, columns) = self.split.part(part, self.sizes);
            visit(
                [rows.start, columns.start],
                Sizes { rows: rows.len(), columns: columns.len(), ..self.sizes },
                matrices,
            );
            part += 1;
            if let Some(axis) = self.batch.first().filter(|_| part == parts) {
                (product, part) = (product + 1, 0);
                (matrices, steps_left) = match steps_left {
                    0 => self.locate(whole, product),
                    _ => {
                        let [a, b, out] = matrices;
                        let out = out.skip(self.sizes.rows, 0);
                        ([a.shifted(axis.a_stride), b.shifted(axis.b_stride), out], steps_left - 1)
                    }
                };
            }
        }
    }

    /// The matrices of a product, and the number of products after it along the innermost batch axis.
    #[inline]
    fn locate(&self, [mut a, mut b, out]: [AnyMatrix; 3], product: usize) -> ([AnyMatrix; 3], usize) {
        let mut rest = product;
        for axis in &self.batch {
            let index = (rest % axis.len) as isize;
            (a, b, rest) = (a.shifted(index * axis.a_stride), b.shifted(index * axis.b_stride), rest / axis.len);
        }
        let steps_left = self.batch.first().map_or(0, |axis| axis.len - 1 - product % axis.len);
        ([a, b, out.skip(product * self.sizes.rows, 0)], steps_left)
    }
}

impl Kernel for Gemm {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.run_with(inputs, outputs, None) }
    }
}
