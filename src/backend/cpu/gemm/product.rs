//! One `f32` product on one thread: cuts it into blocks that fit the caches, and those into tiles.

use super::dots::dots;
use super::matrix::{Matrix, Sizes, blocks};
use super::panels::{Packed, copy_panel, whole_vectors};
use super::tile::{Ahead, TILE_ROWS, Target, Tile, panel_width};
use crate::backend::cpu::simd::{Level, vectorize};
use std::ops::Range;

/// The most terms that a tile sums before it adds them to the output.
const BLOCK_DEPTH: usize = 512;
/// The most terms in a dot product, which spreads them over its lanes.
const DOT_DEPTH: usize = 4096;
/// Up to this many rows, dot products beat a transposing copy.
const MOST_DOT_ROWS: usize = 3;
/// Up to this many rows, all of them meet one panel before the next is read.
const FEW_ROWS: usize = 128;
/// The elements of the output that are reported as finished at once.
const REPORTED: usize = 8 << 10;
/// The fewest columns that are reported at once, if the output has them.
const REPORTED_COLUMNS: usize = 256;

/// Is told the rows and columns of each finished block of the output.
pub(super) type Report<'a> = &'a dyn Fn(Range<usize>, Range<usize>);

/// A product whose sizes may be 0.
#[derive(Clone, Copy)]
pub(crate) struct Product {
    pub level: Level,
    pub sizes: Sizes,
    pub a: Matrix,
    pub b: Matrix,
    pub target: Target,
}

/// The elements of scratch that serve any product at `level`: a block of `b` that fills part of the second-level
/// cache, which tends to be larger where vectors are wider.
pub(crate) fn scratch_len(level: Level) -> usize {
    BLOCK_DEPTH * level.lanes().max(8).pow(2)
}

impl Product {
    /// # Safety
    /// The operands and the target are valid for the sizes, and `scratch` for [`scratch_len`] aligned elements.
    #[inline]
    pub unsafe fn run(&self, scratch: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe { self.run_with(scratch, None, None) }
    }

    /// `packed` holds `b` from the given column on, which begins a panel.
    ///
    /// # Safety
    /// As for [`Self::run`]; `scratch` is not used if there is `packed`.
    #[inline]
    pub(super) unsafe fn run_with(&self, scratch: *mut f32, packed: Option<(&Packed, usize)>, report: Option<Report>) {
        let Self { sizes, a, b, .. } = *self;
        let contiguous = a.column_stride == 1 && b.row_stride == 1 && sizes.depth > 1;
        // SAFETY: the caller's promise.
        unsafe {
            if packed.is_none() && contiguous && sizes.rows <= MOST_DOT_ROWS {
                self.by_dots();
                if let Some(report) = report {
                    blocks(sizes.columns, REPORTED / 2).for_each(|columns| report(0..sizes.rows, columns));
                }
            } else {
                self.by_tiles(scratch, packed, report);
            }
        }
    }

    unsafe fn by_dots(&self) {
        let Self { level, sizes, a, b, target } = *self;
        let lanes = level.lanes();
        vectorize!(level, |simd| {
            for columns in blocks(sizes.columns, lanes) {
                for terms in blocks(sizes.depth, DOT_DEPTH) {
                    let target = target.for_block(terms.start == 0, terms.end == sizes.depth);
                    for row in 0..sizes.rows {
                        let (b, target) = (b.skip(terms.start, columns.start), target.skip(row, columns.start));
                        // SAFETY: these are parts of the operands and the target.
                        unsafe { dots(simd, a.at(row, terms.start), b, terms.len(), columns.len(), target) };
                    }
                }
            }
        })
    }

    /// Whether tiles read `b` where it is. They can if its rows are contiguous, and it pays if a copy would be
    /// laid out alike or read only a few times.
    fn reads_in_place(&self, width: usize) -> bool {
        let Self { sizes, b, .. } = *self;
        b.column_stride == 1
            && (sizes.rows <= 2 * TILE_ROWS || sizes.depth <= 64 || b.row_stride.unsigned_abs() <= width)
    }

    unsafe fn by_tiles(&self, scratch: *mut f32, packed: Option<(&Packed, usize)>, report: Option<Report>) {
        let Self { level, sizes, a, b, target } = *self;
        let (lanes, width) = (level.lanes(), panel_width(level));
        let in_place = self.reads_in_place(width);
        let block_depth = even_step(sizes.depth, BLOCK_DEPTH, lanes);
        let block_columns = match sizes.rows {
            ..=FEW_ROWS => width,
            _ => even_step(sizes.columns, scratch_len(level) / block_depth.max(64) / width * width, width),
        };
        let mut unreported = 0;
        for columns in blocks(sizes.columns, block_columns) {
            let reports = columns.end - unreported >= REPORTED_COLUMNS || columns.end == sizes.columns;
            // An empty sum still takes one pass, for the epilogue.
            for terms in blocks(sizes.depth.max(1), block_depth) {
                let (depth, last) = (terms.len().min(sizes.depth), terms.end >= sizes.depth);
                let (a, b) = (a.skip(0, terms.start), b.skip(terms.start, columns.start));
                let target = target.skip(0, columns.start).for_block(terms.start == 0, last);
                let is_copied = |part: &Range<usize>| packed.is_none() && !(in_place && part.len() & (lanes - 1) == 0);
                let panel = |part: &Range<usize>| match packed {
                    Some((packed, first)) => packed.panel(first + columns.start + part.start).skip(terms.start, 0),
                    None if is_copied(part) => {
                        Matrix::with_rows(scratch.wrapping_add(part.start * depth), whole_vectors(part.len(), lanes))
                    }
                    None => b.skip(0, part.start),
                };
                for part in blocks(columns.len(), width).filter(is_copied) {
                    // SAFETY: this is a part of `b`, and `block_columns` lets the block fit the scratch.
                    unsafe { copy_panel(level, b.skip(0, part.start), depth, part.len(), panel(&part)) };
                }
                let mut unreported_row = 0;
                for rows in tile_rows(sizes.rows) {
                    for part in blocks(columns.len(), width) {
                        let (a, b) = (a.skip(rows.start, 0), panel(&part));
                        let ahead = Ahead { start: b.start, step: 0 };
                        let target = target.skip(rows.start, part.start);
                        // SAFETY: these are parts of the operands and the target, and ragged panels are padded.
                        unsafe {
                            Tile { a, b, rows: rows.len(), depth, columns: part.len(), target, ahead }.run(level)
                        };
                    }
                    let waiting = (rows.end - unreported_row) * (columns.end - unreported);
                    if let Some(report) = report
                        && (last && reports)
                        && (waiting >= REPORTED || rows.end == sizes.rows)
                    {
                        report(unreported_row..rows.end, unreported..columns.end);
                        unreported_row = rows.end;
                    }
                }
            }
            if reports {
                unreported = columns.end;
            }
        }
    }
}

/// The multiple of `unit` that cuts `len` most evenly into the fewest blocks of at most `most`, itself a multiple.
#[inline]
fn even_step(len: usize, most: usize, unit: usize) -> usize {
    whole_vectors(if len <= most { len.max(1) } else { len.div_ceil(len.div_ceil(most)) }, unit)
}

/// The rows of each tile. The last two share what is left, rather than end with a slow tile of one or two rows.
#[inline(always)]
fn tile_rows(rows: usize) -> impl Iterator<Item = Range<usize>> {
    let mut end = 0;
    std::iter::from_fn(move || {
        let (start, left) = (end, rows - end);
        end += if left > TILE_ROWS && left < 2 * TILE_ROWS - 2 { left.div_ceil(2) } else { left.min(TILE_ROWS) };
        (left > 0).then_some(start..end)
    })
}
