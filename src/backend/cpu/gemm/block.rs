//! Cuts a product into blocks that fit the caches, and those into strips.

use super::ahead::{Ahead, LINE};
use super::matrix::{AnyMatrix, Matrix, Sizes, blocks};
use super::pairs::{pair_columns, pair_rows};
use super::panels::{BAND, Packed, copy_panel, copy_tiles, store_rounded, whole_vectors};
use super::product::{BLOCK_DEPTH, COPIED_DEPTH, FEW_ROWS, Product, ROW_GROUP, SHALLOW, SUMS_LEN, block_len};
use super::target::Target;
use super::tile::{Strip, TILE_ROWS, panel_width};
use crate::dtype::DType;
use std::ops::Range;

impl Product {
    /// Whether `a` is transposed, and read often enough to be worth a copy. In place, each term of a tile would
    /// take a cache line of its own, and lines a power of two apart crowd each other out.
    fn is_transposed(&self) -> bool {
        let Self { level, sizes, a, .. } = *self;
        a.row_stride == 1
            && a.column_stride.unsigned_abs() > SHALLOW
            && sizes.columns > panel_width(level)
            && sizes.rows > TILE_ROWS
    }

    /// The depth and the columns of the blocks of `b`.
    fn block_size(&self, is_packed: bool, copies_a: bool) -> (usize, usize) {
        let (Self { level, sizes, b, .. }, width) = (*self, panel_width(self.level));
        let depth =
            even_step(sizes.depth, if copies_a && self.is_transposed() { COPIED_DEPTH } else { BLOCK_DEPTH }, LINE);
        if sizes.rows <= FEW_ROWS && !copies_a && (is_packed || b.column_stride != 1) {
            return (depth, width);
        }
        (depth, even_step(sizes.columns, block_len(level) / depth.max(SHALLOW) / width * width, width))
    }

    /// # Safety
    /// As for [`Self::run_with`].
    pub(super) unsafe fn by_blocks(&self, scratch: *mut f32, packed: Option<(&Packed, usize)>) {
        let (sizes, copies_a) = (self.sizes, self.a.dtype != DType::F32 || packed.is_none() && self.is_transposed());
        let (depth, width) = self.block_size(packed.is_some(), copies_a);
        if let Some(out) = self.rounded.filter(|_| sizes.rows.saturating_mul(width + LINE) > SUMS_LEN) {
            let half = sizes.rows / 2;
            for (first, rows) in [(0, half), (half, sizes.rows - half)] {
                let (sizes, a, rounded) = (Sizes { rows, ..sizes }, self.a.skip(first, 0), Some(out.skip(first, 0)));
                // SAFETY: the caller's promise, for some of the rows.
                unsafe { Self { sizes, a, rounded, ..*self }.by_blocks(scratch, packed) };
            }
            return;
        }
        // An empty sum still takes one pass, for the epilogue.
        let block = |term: usize, column: usize| {
            let (terms, columns) = (term..sizes.depth.min(term + depth), column..sizes.columns.min(column + width));
            (column < sizes.columns).then_some(Block { product: self, scratch, packed, copies_a, terms, columns })
        };
        let mut current = block(0, 0);
        while let Some(this @ Block { terms, columns, .. }) = &current {
            let next = if terms.end < sizes.depth { block(terms.end, columns.start) } else { block(0, columns.end) };
            // SAFETY: the caller's promise, and the block fits the scratch.
            unsafe { this.run(next.as_ref()) };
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
        let Product { level, sizes, a, in_pairs, .. } = *self.product;
        let (depth, width, is_last) = (self.terms.len(), panel_width(level), self.terms.end == sizes.depth);
        // SAFETY: the block fits the scratch.
        unsafe { self.copy_panels() };
        // Few rows leave little time for each line, and short rounds keep the requests from queueing.
        let round = if sizes.rows <= ROW_GROUP { 32 } else { 64 };
        let steps = if in_pairs { depth.div_ceil(2) } else { depth };
        let rounds =
            |rows: usize| rows.div_ceil(TILE_ROWS).max(2) * self.columns.len().div_ceil(width) * steps.div_ceil(round);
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
            let target = self.target(rows.start);
            // SAFETY: these are parts of the operands and the target, and ragged panels are padded.
            unsafe {
                let (a, tile_step) = self.left(rows.clone());
                for (column, columns) in self.panels() {
                    let (b, target) = (self.panel(column, columns), target.skip(0, column - self.columns.start));
                    let mut strip = Strip { a, tile_step, b, depth: steps, columns, target, ahead: &mut ahead, round };
                    if in_pairs { strip.run_pairs(level, rows.len()) } else { strip.run(level, rows.len()) }
                }
                if let Some(out) = self.product.rounded.filter(|_| is_last) {
                    store_rounded(
                        level,
                        target.out,
                        rows.len(),
                        self.columns.len(),
                        out.skip(rows.start, self.columns.start),
                    );
                }
            }
        }
    }

    /// The first column and the width of each panel.
    #[inline]
    fn panels(&self) -> impl Iterator<Item = (usize, usize)> {
        blocks(self.columns.len(), panel_width(self.product.level))
            .map(|part| (self.columns.start + part.start, part.len()))
    }

    /// Where the sums of the block's columns go, from this row on.
    #[inline]
    fn target(&self, row: usize) -> Target {
        let (Product { sizes, target, rounded, .. }, terms) = (self.product, &self.terms);
        let mut target = target.skip(row, self.columns.start);
        if rounded.is_some() {
            // Sums that are finished in one block all use the same scratch, which stays in the cache.
            let kept = if terms.len() == sizes.depth { 0 } else { row };
            target.out = self.product.sums(self.scratch, self.columns.len()).skip(kept, 0);
        }
        target.for_block(terms.start == 0, terms.end == sizes.depth)
    }

    #[inline]
    unsafe fn copy_panels(&self) {
        let (Product { level, b, in_pairs, .. }, depth) = (*self.product, self.terms.len());
        let copied = || self.panels().filter(|&(_, columns)| self.is_copied(columns));
        let has_long_rows = b.column_stride == 1 && self.columns.len() > panel_width(level);
        // SAFETY: these are parts of `b`, and the block fits the scratch.
        unsafe {
            for band in blocks(depth, if has_long_rows { BAND } else { BLOCK_DEPTH }) {
                for (column, columns) in copied() {
                    let (from, to) = (self.source(column), self.panel(column, columns));
                    copy_panel(level, from.skip(band.start, 0), band.len(), columns, to.of().skip(band.start, 0));
                }
            }
            if in_pairs {
                copied().for_each(|(column, columns)| pair_rows(level, self.panel(column, columns).of(), depth));
            }
        }
    }

    /// Where tiles find the block's terms of these rows of `a`, and the step between tiles if those lie one after another.
    #[inline]
    unsafe fn left(&self, rows: Range<usize>) -> (Matrix, Option<usize>) {
        let (Product { level, a, in_pairs, .. }, depth) = (*self.product, self.terms.len());
        let a = a.skip(rows.start, self.terms.start);
        // SAFETY: this is a part of `a`, and the scratch has room for a group.
        unsafe {
            if a.dtype != DType::F32 {
                let widened = self.product.widened_rows(self.scratch, depth);
                copy_panel(level, a, rows.len(), depth, widened);
                if in_pairs {
                    pair_columns(level, widened, rows.len(), depth);
                }
                (widened, None)
            } else if self.copies_a {
                let copy = self.scratch.add(block_len(level));
                copy_tiles(a.of(), rows.len(), depth, copy);
                (Matrix::with_rows(copy, TILE_ROWS).transposed(), Some(depth * TILE_ROWS))
            } else {
                (a.of(), None)
            }
        }
    }

    /// Fetches the block's part of `b`: of packed weights, the first panel.
    fn ahead(&self, rounds: usize) -> Ahead {
        let source = self.source(self.columns.start);
        let columns = if self.packed.is_some() { source.row_stride as usize } else { self.columns.len() };
        Ahead::new(source, self.terms.len(), columns, rounds)
    }

    fn is_copied(&self, columns: usize) -> bool {
        self.product.in_pairs || self.packed.is_none() && !self.product.reads_in_place(columns)
    }

    /// The block's terms of `b`, from a column that begins a panel.
    #[inline]
    fn source(&self, column: usize) -> AnyMatrix {
        let columns =
            self.packed.map_or_else(|| self.product.b.skip(0, column), |(packed, first)| packed.panel(first + column));
        columns.skip(self.terms.start, 0)
    }

    /// Where tiles find the block's terms of the panel with these columns.
    #[inline]
    fn panel(&self, column: usize, columns: usize) -> AnyMatrix {
        if !self.is_copied(columns) {
            return self.source(column);
        }
        let start = self.scratch.wrapping_add((column - self.columns.start) * self.terms.len());
        Matrix::with_rows(start, whole_vectors(columns, self.product.level.lanes())).into()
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
