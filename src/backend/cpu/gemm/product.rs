//! One `f32` product on one thread: cuts it into blocks that fit the caches, and those into strips.

use super::ahead::{Ahead, LINE};
use super::dots::dots;
use super::matrix::{Matrix, Sizes, blocks};
use super::panels::{BAND, Packed, copy_panel, copy_tiles, whole_vectors};
use super::target::Target;
use super::tile::{Strip, TILE_ROWS, panel_width};
use crate::backend::cpu::simd::{Level, vectorize};
use std::ops::Range;

/// The most terms that a tile sums before it adds them to the output.
const BLOCK_DEPTH: usize = 512;
/// The same when `a` is copied too, so that this block and the next of both operands fit the second-level cache.
const COPIED_DEPTH: usize = 128;
/// A panel of this depth stays in the first-level cache.
const SHALLOW: usize = 64;
/// The most terms in a dot product, which spreads them over its lanes.
const DOT_DEPTH: usize = 4096;
/// Up to this many rows, dot products beat a transposing copy.
const MOST_DOT_ROWS: usize = 3;
/// Up to this many rows, all of them meet one panel before the next is read.
const FEW_ROWS: usize = 128;
/// The rows that meet one panel before the next, when there are more.
const ROW_GROUP: usize = 8 * TILE_ROWS;

/// A product whose sizes may be 0.
#[derive(Clone, Copy)]
pub(crate) struct Product {
    pub level: Level,
    pub sizes: Sizes,
    pub a: Matrix,
    pub b: Matrix,
    pub target: Target,
}

/// The most elements in a copied block of `b`. It fills a quarter of the second-level cache, which tends to be larger
/// where vectors are wider.
fn block_len(level: Level) -> usize {
    BLOCK_DEPTH * 8 * level.lanes().max(8)
}

/// The elements of scratch that serve any product at `level`: a block of `b`, and a group of rows of `a`.
pub(crate) fn scratch_len(level: Level) -> usize {
    block_len(level) + COPIED_DEPTH * ROW_GROUP
}

impl Product {
    /// # Safety
    /// The operands and the target are valid for the sizes, and `scratch` for [`scratch_len`] aligned elements.
    #[inline]
    pub unsafe fn run(&self, scratch: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe { self.run_with(scratch, None) }
    }

    /// `packed` holds `b` from the given column on, which begins a panel.
    ///
    /// # Safety
    /// As for [`Self::run`], but if there is `packed`, `scratch` is not used.
    #[inline]
    pub(super) unsafe fn run_with(&self, scratch: *mut f32, packed: Option<(&Packed, usize)>) {
        let Self { level, sizes: Sizes { rows, depth, columns }, a, b, target } = *self;
        let width = panel_width(level);
        // So small a product is all in the first-level cache, and needs neither blocks nor fetching.
        let is_small = depth <= SHALLOW && columns <= width.max(SHALLOW) && rows <= FEW_ROWS;
        // SAFETY: the caller's promise.
        unsafe {
            if packed.is_none() && a.column_stride == 1 && b.row_stride == 1 && depth > 1 && rows <= MOST_DOT_ROWS {
                self.by_dots();
            } else if is_small && (packed.is_some() || self.reads_in_place(columns)) {
                for part in blocks(columns, width) {
                    let b = packed.map_or(b.skip(0, part.start), |(packed, first)| packed.panel(first + part.start));
                    let (columns, target, ahead) = (part.len(), target.skip(0, part.start), &mut [Ahead::NOTHING; 2]);
                    Strip { a, tile_step: None, b, depth, columns, target, ahead, round: depth }.run(level, rows);
                }
            } else {
                self.by_blocks(scratch, packed);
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

    /// Whether tiles read a panel of `b` with this many columns where it is. They can if its rows are contiguous
    /// whole vectors, and it pays if a copy would be laid out alike or would be read from afar only a few times.
    #[inline]
    fn reads_in_place(&self, columns: usize) -> bool {
        let Self { level, sizes, b, .. } = *self;
        let is_small = sizes.depth <= SHALLOW && sizes.rows <= SHALLOW;
        let pays = sizes.rows <= 2 * TILE_ROWS || is_small || b.row_stride.unsigned_abs() <= columns;
        b.column_stride == 1 && whole_vectors(columns, level.lanes()) == columns && pays
    }

    /// Whether `a` is transposed, and read often enough to be worth a copy. In place, each term of a tile would
    /// take a cache line of its own, and lines a power of two apart crowd each other out.
    fn copies_a(&self) -> bool {
        let Self { level, sizes, a, .. } = *self;
        a.row_stride == 1
            && a.column_stride.unsigned_abs() > SHALLOW
            && sizes.columns > panel_width(level)
            && sizes.rows > TILE_ROWS
    }

    /// The depth and the columns of the blocks of `b`.
    fn block_size(&self, is_packed: bool, copies_a: bool) -> (usize, usize) {
        let (Self { level, sizes, b, .. }, width) = (*self, panel_width(self.level));
        let depth = even_step(sizes.depth, if copies_a { COPIED_DEPTH } else { BLOCK_DEPTH }, LINE);
        if sizes.rows <= FEW_ROWS && !copies_a && (is_packed || b.column_stride != 1) {
            return (depth, width);
        }
        (depth, even_step(sizes.columns, block_len(level) / depth.max(SHALLOW) / width * width, width))
    }

    unsafe fn by_blocks(&self, scratch: *mut f32, packed: Option<(&Packed, usize)>) {
        let (sizes, copies_a) = (self.sizes, packed.is_none() && self.copies_a());
        let (depth, width) = self.block_size(packed.is_some(), copies_a);
        // An empty sum still takes one pass, for the epilogue.
        let block = |term: usize, column: usize| {
            let (terms, columns) = (term..sizes.depth.min(term + depth), column..sizes.columns.min(column + width));
            (column < sizes.columns).then_some(Block { product: self, scratch, packed, copies_a, terms, columns })
        };
        let mut current = block(0, 0);
        while let Some(own @ Block { terms, columns, .. }) = &current {
            let next = if terms.end < sizes.depth { block(terms.end, columns.start) } else { block(0, columns.end) };
            // SAFETY: the caller's promise, and the block fits the scratch.
            unsafe { own.run(next.as_ref()) };
            current = next;
        }
    }
}

/// Some terms of some columns of a product.
struct Block<'a> {
    product: &'a Product,
    scratch: *mut f32,
    packed: Option<(&'a Packed, usize)>,
    copies_a: bool,
    terms: Range<usize>,
    columns: Range<usize>,
}

impl Block<'_> {
    unsafe fn run(&self, next: Option<&Self>) {
        let Product { level, sizes, a, b, target } = *self.product;
        let (terms, depth, width) = (&self.terms, self.terms.len(), panel_width(level));
        let panels = || blocks(self.columns.len(), width).map(|part| (self.columns.start + part.start, part.len()));
        for band in blocks(depth, if b.column_stride == 1 && self.columns.len() > width { BAND } else { BLOCK_DEPTH }) {
            for (column, columns) in panels().filter(|&(_, columns)| self.is_copied(columns)) {
                let (from, to) = (b.skip(terms.start + band.start, column), self.panel(column, columns));
                // SAFETY: this is a part of `b`, and the block fits the scratch.
                unsafe { copy_panel(level, from, band.len(), columns, to.skip(band.start, 0)) };
            }
        }
        let target = target.for_block(terms.start == 0, terms.end == sizes.depth);
        // Few rows leave little time for each line, and short rounds keep the requests from queueing.
        let round = if sizes.rows <= ROW_GROUP { 32 } else { 64 };
        let rounds =
            |rows: usize| rows.div_ceil(TILE_ROWS).max(2) * self.columns.len().div_ceil(width) * depth.div_ceil(round);
        let mut ahead = [Ahead::NOTHING; 2];
        let is_one_group = self.columns.len() <= width && !self.copies_a;
        let group = if is_one_group { sizes.rows } else { even_rows(sizes.rows, ROW_GROUP) };
        for rows in blocks(sizes.rows, group) {
            // Fetched any earlier, the next block would be evicted before it is used.
            if let Some(next) = next.filter(|_| rows.start == sizes.rows.saturating_sub(2 * FEW_ROWS) / group * group) {
                ahead[0] = next.ahead(rounds(sizes.rows - rows.start));
            }
            let (row, following) = if rows.end < sizes.rows { (rows.end, Some(self)) } else { (0, next) };
            if let Some(Self { terms, .. }) = following.filter(|_| !is_one_group) {
                ahead[1] =
                    Ahead::new(a.skip(row, terms.start), group.min(sizes.rows - row), terms.len(), rounds(rows.len()));
            }
            let (mut a, mut tile_step) = (a.skip(rows.start, terms.start), None);
            if self.copies_a {
                let copy = self.scratch.wrapping_add(block_len(level));
                // SAFETY: this is a part of `a`, and the scratch ends with room for a group.
                unsafe { copy_tiles(a, rows.len(), depth, copy) };
                (a, tile_step) = (Matrix::with_rows(copy, TILE_ROWS).transposed(), Some(depth * TILE_ROWS));
            }
            for (column, columns) in panels() {
                let (b, target, ahead) = (self.panel(column, columns), target.skip(rows.start, column), &mut ahead);
                // SAFETY: these are parts of the operands and the target, and ragged panels are padded.
                unsafe { Strip { a, tile_step, b, depth, columns, target, ahead, round }.run(level, rows.len()) };
            }
        }
    }

    /// Fetches the block's part of `b`: of packed weights, the first panel.
    fn ahead(&self, rounds: usize) -> Ahead {
        let Self { product, terms, columns, .. } = self;
        match self.packed {
            Some(_) => {
                let panel = self.panel(columns.start, 0);
                Ahead::new(panel, terms.len(), panel.row_stride as usize, rounds)
            }
            None => Ahead::new(product.b.skip(terms.start, columns.start), terms.len(), columns.len(), rounds),
        }
    }

    fn is_copied(&self, columns: usize) -> bool {
        self.packed.is_none() && !self.product.reads_in_place(columns)
    }

    /// Where tiles find the block's terms of the panel with these columns.
    #[inline]
    fn panel(&self, column: usize, columns: usize) -> Matrix {
        match self.packed {
            Some((packed, first)) => packed.panel(first + column).skip(self.terms.start, 0),
            None if self.is_copied(columns) => {
                let start = self.scratch.wrapping_add((column - self.columns.start) * self.terms.len());
                Matrix::with_rows(start, whole_vectors(columns, self.product.level.lanes()))
            }
            None => self.product.b.skip(self.terms.start, column),
        }
    }
}

/// The multiple of `unit` that cuts `len` most evenly into the fewest blocks of at most `most`, itself a multiple.
#[inline]
fn even_step(len: usize, most: usize, unit: usize) -> usize {
    whole_vectors(if len <= most { len.max(1) } else { len.div_ceil(len.div_ceil(most)) }, unit)
}

/// As [`even_step`], in whole tiles.
#[inline]
fn even_rows(rows: usize, most: usize) -> usize {
    if rows <= most { most } else { rows.div_ceil(rows.div_ceil(most)).next_multiple_of(TILE_ROWS) }
}
