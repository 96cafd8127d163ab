//! One product in `f32` on one thread: picks the method for its sizes, layouts and types.
//!
//! A right operand of half precision is converted as it is loaded into registers or copied into a panel. A left one is
//! converted into scratch, a cache's worth at a time, and a result of half precision is rounded from there.

use super::ahead::Ahead;
use super::dots::by_dots;
use super::matrix::{AnyMatrix, Matrix, Sizes, blocks};
use super::panels::{Packed, copy_panel, store_rounded, whole_vectors};
use super::rows::{COLUMNS, MIN_PANEL_STREAMS, PANEL_STREAMS, along_panels, along_rows};
use super::target::Target;
use super::tile::{Strip, TILE_ROWS, panel_width};
use crate::backend::cpu::simd::{Float, Level, MAX_LANES, registers, vectorize, with_float};
use crate::dtype::DType;
use pulp::Simd;

/// The most terms that a tile sums before it adds them to the output.
pub(super) const BLOCK_DEPTH: usize = 512;
/// The same when `a` is transposed, so that this block and the next of both operands fit the second-level cache.
pub(super) const COPIED_DEPTH: usize = 128;
/// A panel of this depth stays in the first-level cache.
pub(super) const SHALLOW: usize = 64;
/// Up to this many rows, all of them meet one panel before the next is read.
pub(super) const FEW_ROWS: usize = 128;
/// The rows that meet one panel before the next, when there are more.
pub(super) const ROW_GROUP: usize = 8 * TILE_ROWS;
/// The elements of scratch for a left operand of half precision, and for the sums of such a result.
const WIDENED_LEN: usize = 1 << 18;
pub(super) const SUMS_LEN: usize = 1 << 17;
/// Up to this many rows, dot products beat a transposing copy.
const MAX_DOT_ROWS: usize = 3;
/// From this many columns, one row is better multiplied along the rows of `b` than down its panels.
const LONG_ROW: usize = 256;

/// A product whose sizes may be 0.
#[derive(Clone, Copy)]
pub(crate) struct Product {
    pub level: Level,
    pub sizes: Sizes,
    pub a: AnyMatrix,
    pub b: AnyMatrix,
    pub target: Target,
    /// A result of half precision. The target then has no addend, and its own matrix is not used.
    pub rounded: Option<AnyMatrix>,
    /// Whether both operands are `bf16`, and are multiplied as [`pairs`](super::pairs).
    pub in_pairs: bool,
}

/// The most elements in a copied block of `b`. It fills a quarter of the second-level cache, which tends to be larger
/// where vectors are wider.
pub(super) fn block_len(level: Level) -> usize {
    BLOCK_DEPTH * 8 * level.lanes().max(8)
}

/// The elements of scratch for a product whose left operand and result are `f32`: a block of `b`, and a group of rows
/// of `a`.
pub(crate) fn scratch_len(level: Level) -> usize {
    block_len(level) + COPIED_DEPTH * ROW_GROUP
}

/// The same for any product. After those come the sums, and then more of `a`.
pub(super) fn mixed_scratch_len(level: Level) -> usize {
    scratch_len(level) + SUMS_LEN + WIDENED_LEN
}

impl Product {
    #[inline(always)]
    pub fn new(level: Level, sizes: Sizes, a: AnyMatrix, b: AnyMatrix, target: Target) -> Self {
        Self { level, sizes, a, b, target, rounded: None, in_pairs: false }
    }

    /// # Safety
    /// The operands and the target are valid for the sizes, and `scratch` is aligned and long enough for their types.
    #[inline]
    pub unsafe fn run(&self, scratch: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe { self.run_with(scratch, None) }
    }

    /// `packed` holds `b` from the given column on, which begins a panel.
    ///
    /// # Safety
    /// As for [`Self::run`], but if there is `packed` and all else is `f32`, `scratch` is not used.
    #[inline(never)]
    pub(super) unsafe fn run_with(&self, scratch: *mut f32, packed: Option<(&Packed, usize)>) {
        let Self { level, sizes: Sizes { rows, depth, columns }, a, b, target, .. } = *self;
        let width = panel_width(level);
        // So small a product is all in the first-level cache, and needs neither blocks nor fetching.
        let is_small = depth <= SHALLOW && columns <= width.max(SHALLOW) && rows <= FEW_ROWS && self.rounded.is_none();
        let is_streamed = packed.is_none() && depth > 1;
        // SAFETY: the caller's promise.
        unsafe {
            if a.dtype != DType::F32 {
                self.with_half_rows(scratch, packed);
            } else if is_streamed && a.column_stride == 1 && b.row_stride == 1 && rows <= MAX_DOT_ROWS {
                self.in_parts(scratch, |part, _| part.by_dots(scratch));
            } else if is_streamed && b.column_stride == 1 && rows == 1 && columns >= LONG_ROW {
                self.in_parts(scratch, |part, _| part.by_rows(scratch));
            } else if let Some((packed, first)) =
                packed.filter(|_| rows == 1 && depth > 0 && columns >= MIN_PANEL_STREAMS * width)
            {
                self.in_parts(scratch, |part, column| part.by_panels(packed, first + column));
            } else if is_small && (packed.is_some() || self.reads_in_place(columns)) {
                for part in blocks(columns, width) {
                    let b = packed.map_or(b.skip(0, part.start), |(packed, first)| packed.panel(first + part.start));
                    let (columns, target, ahead) = (part.len(), target.skip(0, part.start), &mut [Ahead::NOTHING; 2]);
                    Strip { a: a.of(), tile_step: None, b, depth, columns, target, ahead, round: depth }
                        .run(level, rows);
                }
            } else {
                self.by_blocks(scratch, packed);
            }
        }
    }

    /// Few rows are converted once. More are converted group by group, for each block that they meet.
    unsafe fn with_half_rows(&self, scratch: *mut f32, packed: Option<(&Packed, usize)>) {
        let Sizes { rows, depth, .. } = self.sizes;
        let widened = self.widened_rows(scratch, depth);
        // SAFETY: the promise of `run_with`, and the rows fit the scratch.
        unsafe {
            if self.in_pairs || rows > FEW_ROWS || rows * widened.row_stride as usize > WIDENED_LEN {
                return self.by_blocks(scratch, packed);
            }
            copy_panel(self.level, self.a, rows, depth, widened);
            Self { a: widened.into(), ..*self }.run_with(scratch, packed)
        }
    }

    /// Scratch for rows of `a`. The gaps keep them from competing for the same cache sets.
    pub(super) fn widened_rows(&self, scratch: *mut f32, depth: usize) -> Matrix {
        let pitch = (depth.div_ceil(MAX_LANES) | 1) * MAX_LANES;
        Matrix::with_rows(scratch.wrapping_add(scratch_len(self.level) + SUMS_LEN), pitch)
    }

    /// Scratch for sums that have yet to be rounded.
    pub(super) fn sums(&self, scratch: *mut f32, columns: usize) -> Matrix {
        Matrix::with_rows(scratch.wrapping_add(scratch_len(self.level)), whole_vectors(columns, MAX_LANES))
    }

    /// For a few rows: has `multiply` compute [`COLUMNS`] columns at a time, from the one that it is told, into `f32`.
    #[inline(always)]
    unsafe fn in_parts(&self, scratch: *mut f32, multiply: impl Fn(&Self, usize)) {
        if self.sizes.columns <= COLUMNS && self.rounded.is_none() {
            return multiply(self, 0);
        }
        for part in blocks(self.sizes.columns, COLUMNS) {
            let (sizes, mut target) = (Sizes { columns: part.len(), ..self.sizes }, self.target.skip(0, part.start));
            if self.rounded.is_some() {
                target.out = self.sums(scratch, part.len());
            }
            multiply(&Self { sizes, b: self.b.skip(0, part.start), target, ..*self }, part.start);
            if let Some(out) = self.rounded {
                // SAFETY: this is a part of the result, whose sums have just been written.
                unsafe { store_rounded(self.level, target.out, sizes.rows, sizes.columns, out.skip(0, part.start)) };
            }
        }
    }

    unsafe fn by_dots(&self, scratch: *mut f32) {
        let Self { level, sizes, a, b, target, .. } = *self;
        // SAFETY: the promise of `run_with`, and a block of `b` is longer than the sums.
        with_float!(b.dtype, T => vectorize!(level, |simd| unsafe {
            by_dots(simd, (a.of(), b.of::<T>()), sizes, scratch, target)
        }))
    }

    /// For one row, whose first column is `first` among the packed ones.
    #[inline(never)]
    unsafe fn by_panels(&self, packed: &Packed, first: usize) {
        // SAFETY: the promise of `run_with`.
        unsafe {
            if self.sizes.columns >= PANEL_STREAMS * panel_width(self.level) {
                self.by_streams::<PANEL_STREAMS>(packed, first)
            } else {
                self.by_streams::<MIN_PANEL_STREAMS>(packed, first)
            }
        }
    }

    #[inline]
    unsafe fn by_streams<const STREAMS: usize>(&self, packed: &Packed, first: usize) {
        #[inline(always)]
        unsafe fn run<S: Simd, T: Float, const STREAMS: usize>(simd: S, product: &Product, start: *const T) -> usize {
            let (operands, Sizes { depth, columns, .. }) = ((product.a.of(), start), product.sizes);
            // SAFETY: the caller's promise.
            unsafe {
                if const { registers::<S>() >= 32 } {
                    along_panels::<S, T, 4, STREAMS>(simd, operands, [depth, columns], product.target)
                } else {
                    along_panels::<S, T, 2, STREAMS>(simd, operands, [depth, columns], product.target)
                }
            }
        }
        let (Self { level, sizes, a, b, target, .. }, start) = (self, packed.panel(first).start);
        // SAFETY: the promise of `run_with`. The rest is one row of `f32` sums, which needs no scratch.
        unsafe {
            let done =
                with_float!(b.dtype, T => vectorize!(*level, |simd| run::<_, T, STREAMS>(simd, self, start.cast())));
            if done < sizes.columns {
                let rest =
                    Self::new(*level, Sizes { columns: sizes.columns - done, ..*sizes }, *a, *b, target.skip(0, done));
                rest.by_blocks(std::ptr::null_mut(), Some((packed, first + done)));
            }
        }
    }

    unsafe fn by_rows(&self, scratch: *mut f32) {
        let Self { level, sizes: Sizes { depth, columns, .. }, a, b, target, .. } = *self;
        // SAFETY: the promise of `run_with`, and a block of `b` is longer than the sums.
        with_float!(b.dtype, T => vectorize!(level, |simd| unsafe {
            along_rows(simd, (a.of(), b.of::<T>()), [depth, columns], scratch, target)
        }))
    }

    /// Whether tiles read a panel of `b` with this many columns where it is. They can if its rows are contiguous
    /// whole vectors, and it pays if a copy would be laid out alike or would be read from afar only a few times.
    #[inline]
    pub(super) fn reads_in_place(&self, columns: usize) -> bool {
        let Self { level, sizes, b, .. } = *self;
        let is_small = sizes.depth <= SHALLOW && sizes.rows <= SHALLOW;
        let pays = sizes.rows <= 2 * TILE_ROWS || is_small || b.row_stride.unsigned_abs() <= columns;
        b.column_stride == 1 && whole_vectors(columns, level.lanes()) == columns && pays
    }
}
