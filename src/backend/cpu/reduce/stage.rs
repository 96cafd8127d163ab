//! One stage of a reduction: a dense `[outer, len, inner]` array becomes `[outer, blocks, inner]`, where each block
//! stands for a stretch of the middle axis.

use crate::backend::cpu::kernel::{Address, Kernel};
use crate::backend::cpu::loops::{self, LoopInput};
use crate::backend::cpu::rows::fold::{Fold, Max, Min, Product, Sum, each_span};
use crate::backend::cpu::simd::{Float, Level, vectorize, with_float};
use crate::backend::cpu::{rows, threads};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Binary, Reduction};
use pulp::Simd;
use std::ops::Range;

/// The length of a block when `inner` is 1. Row loops are accurate at any length, so this only lets threads share.
const ROW_BLOCK: usize = 1 << 15;
/// The length of a block otherwise.
const COLUMN_BLOCK: usize = 256;
/// The columns taken at a time, so that their running totals stay in the first-level cache.
const PANEL: usize = 2048;
/// The rows that are folded in registers before they meet the totals.
const DEPTH: usize = 8;
/// The fewest elements worth a thread.
const GRAIN: usize = 1 << 15;

pub(super) struct Stage {
    level: Level,
    reduction: Reduction,
    dtype: DType,
    outer: usize,
    len: usize,
    inner: usize,
    pub blocks: usize,
}

impl Stage {
    /// Whether it reads half precision, where `inner` elements lie between those that it folds.
    pub fn takes_half(reduction: Reduction, inner: usize) -> bool {
        inner == 1 || reduction == Reduction::Sum
    }

    /// `len` may be 0 only if `inner` is 1.
    pub fn new(level: Level, reduction: Reduction, dtype: DType, [outer, len, inner]: [usize; 3]) -> Self {
        assert!(!dtype.is_half() || Self::takes_half(reduction, inner));
        let blocks = len.div_ceil(if inner == 1 { ROW_BLOCK } else { COLUMN_BLOCK }).max(1);
        Self { level, reduction, dtype, outer, len, inner, blocks }
    }

    fn element(&self, input: Address, index: usize) -> Address {
        input.offset((index * self.dtype.size()) as isize)
    }

    /// Half precision gives `f32`.
    fn total(&self, output: Address, index: usize) -> Address {
        output.offset((index * self.dtype.widened().size()) as isize)
    }

    /// The first element and the length of a block, counting blocks through the whole array.
    fn block(&self, input: Address, block: usize) -> (Address, usize) {
        let stretch = threads::share(self.len, block % self.blocks, self.blocks);
        (self.element(input, (block / self.blocks * self.len + stretch.start) * self.inner), stretch.len())
    }

    unsafe fn along_rows(&self, input: Address, output: Address, blocks: Range<usize>) {
        let reduce = rows::reduce(self.reduction, self.dtype, self.dtype.widened());
        let together = if self.blocks == 1 { blocks.len().max(1) } else { 1 };
        for block in blocks.step_by(together) {
            let (first, len) = self.block(input, block);
            // SAFETY: blocks that are whole rows lie side by side in the input, and no other task has them.
            unsafe { reduce(self.level, &[self.total(output, block); 2], &[first; 3], together, len, 0.0) };
        }
    }

    unsafe fn along_columns(&self, input: Address, output: Address, pieces: Range<usize>) {
        let panels = self.inner.div_ceil(PANEL);
        for piece in pieces {
            let (block, skipped) = (piece / panels, piece % panels * PANEL);
            let (first, rows) = self.block(input, block);
            let panel = Panel {
                totals: self.total(output, block * self.inner + skipped),
                first: self.element(first, skipped),
                rows,
                columns: PANEL.min(self.inner - skipped),
                stride: self.inner,
            };
            // SAFETY: the panel is within the arrays, and no other task has its totals.
            unsafe {
                match self.reduction {
                    _ if self.dtype.widened() != DType::F32 => self.fold_plainly(panel),
                    Reduction::Sum => with_float!(self.dtype, T => panel.fold::<Sum, T>(self.level)),
                    Reduction::Prod => panel.fold::<Product, f32>(self.level),
                    Reduction::Max => panel.fold::<Max, f32>(self.level),
                    Reduction::Min => panel.fold::<Min, f32>(self.level),
                }
            }
        }
    }

    unsafe fn fold_plainly(&self, panel: Panel) {
        let operation = match self.reduction {
            Reduction::Sum => Binary::Add,
            Reduction::Prod => Binary::Mul,
            Reduction::Max => Binary::Max,
            Reduction::Min => Binary::Min,
        };
        let combine = loops::binary(operation, self.dtype);
        // SAFETY: the panel has at least one row, and the totals are as long as a row.
        unsafe {
            panel.totals.0.copy_from_nonoverlapping(panel.first.0, panel.columns * self.dtype.size());
            for row in 1..panel.rows {
                let row = LoopInput::array(self.element(panel.first, row * panel.stride));
                combine(
                    self.level,
                    panel.totals,
                    &[LoopInput::array(panel.totals), row, LoopInput::UNUSED],
                    panel.columns,
                );
            }
        }
    }
}

impl Kernel for Stage {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        let pieces = self.outer * self.blocks * self.inner.div_ceil(PANEL);
        let tasks = threads::tasks_for(self.outer * self.len * self.inner, GRAIN).min(pieces);
        threads::run(tasks, &|task| {
            let fold = if self.inner == 1 { Self::along_rows } else { Self::along_columns };
            // SAFETY: the contract of `Kernel`; tasks have different pieces.
            unsafe { fold(self, inputs[0], outputs[0], threads::share(pieces, task, tasks)) }
        });
        Ok(())
    }
}

/// Some columns of one block.
#[derive(Clone, Copy)]
struct Panel {
    totals: Address,
    first: Address,
    rows: usize,
    columns: usize,
    stride: usize,
}

impl Panel {
    unsafe fn fold<F: Fold, T: Float>(self, level: Level) {
        // SAFETY: the caller's promise that the panel is valid and holds `T`.
        unsafe { vectorize!(level, |simd| self.fold_vectors::<F, T, _>(simd)) }
    }

    #[inline(always)]
    unsafe fn fold_vectors<F: Fold, T: Float, S: Simd>(self, simd: S) {
        let Self { rows, columns, stride, .. } = self;
        let (totals, first) = (self.totals.cast::<f32>(), self.first.cast::<T>());
        let mut row = 1;
        // SAFETY: every row is within the panel.
        unsafe {
            each_span!(simd, columns, |span| span.store(totals, span.load(first)));
            while row + DEPTH <= rows {
                let top = first.add(row * stride);
                each_span!(simd, columns, |span| {
                    let mut sum = span.load(top);
                    for below in 1..DEPTH {
                        sum = F::combine(sum, span.load(top.add(below * stride)));
                    }
                    span.store(totals, F::combine(span.load(totals), sum));
                });
                row += DEPTH;
            }
            each_span!(simd, columns, |span| {
                let mut sum = span.load(totals);
                for row in row..rows {
                    sum = F::combine(sum, span.load(first.add(row * stride)));
                }
                span.store(totals, sum);
            });
        }
    }
}
