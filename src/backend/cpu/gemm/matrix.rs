//! Strided views of matrices in memory.

use crate::backend::cpu::kernel::Address;
use crate::dtype::{DType, Element};
use std::ops::Range;

/// The first element of a matrix, and the steps in elements to the next row and the next column.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<T = f32> {
    pub start: *mut T,
    pub row_stride: isize,
    pub column_stride: isize,
}

impl<T: Copy> Matrix<T> {
    #[inline(always)]
    pub fn new(address: Address, [row_stride, column_stride]: [isize; 2]) -> Self {
        Self { start: address.cast(), row_stride, column_stride }
    }

    /// Contiguous rows that begin `row_stride` elements apart.
    #[inline(always)]
    pub fn with_rows(start: *mut T, row_stride: usize) -> Self {
        Self { start, row_stride: row_stride as isize, column_stride: 1 }
    }

    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> *mut T {
        let down = self.start.wrapping_offset((row as isize).wrapping_mul(self.row_stride));
        down.wrapping_offset((column as isize).wrapping_mul(self.column_stride))
    }

    /// The view whose first element is the one at `row` and `column`.
    #[inline(always)]
    pub fn skip(self, row: usize, column: usize) -> Self {
        Self { start: self.at(row, column), ..self }
    }

    /// The same layout, `elements` further on in memory.
    #[inline(always)]
    pub fn shifted(self, elements: isize) -> Self {
        Self { start: self.start.wrapping_offset(elements), ..self }
    }

    #[inline(always)]
    pub fn transposed(self) -> Self {
        Self { start: self.start, row_stride: self.column_stride, column_stride: self.row_stride }
    }
}

/// A [`Matrix`] whose type of element is a value.
#[derive(Clone, Copy)]
pub(crate) struct AnyMatrix {
    pub start: Address,
    pub dtype: DType,
    pub row_stride: isize,
    pub column_stride: isize,
}

impl<T: Element> From<Matrix<T>> for AnyMatrix {
    #[inline(always)]
    fn from(Matrix { start, row_stride, column_stride }: Matrix<T>) -> Self {
        Self { start: Address::of(start), dtype: T::DTYPE, row_stride, column_stride }
    }
}

impl AnyMatrix {
    #[inline(always)]
    pub fn new(start: Address, dtype: DType, [row_stride, column_stride]: [isize; 2]) -> Self {
        Self { start, dtype, row_stride, column_stride }
    }

    /// `T` is the type of its elements.
    #[inline(always)]
    pub fn of<T: Copy>(self) -> Matrix<T> {
        Matrix::new(self.start, [self.row_stride, self.column_stride])
    }

    #[inline(always)]
    pub fn skip(self, row: usize, column: usize) -> Self {
        let down = (row as isize).wrapping_mul(self.row_stride);
        self.shifted(down.wrapping_add((column as isize).wrapping_mul(self.column_stride)))
    }

    #[inline(always)]
    pub fn shifted(self, elements: isize) -> Self {
        Self { start: self.start.offset(elements.wrapping_mul(self.dtype.size() as isize)), ..self }
    }

    #[inline(always)]
    pub fn transposed(self) -> Self {
        Self { row_stride: self.column_stride, column_stride: self.row_stride, ..self }
    }
}

/// The sizes of a product of `rows` by `depth` with `depth` by `columns`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
}

/// Cuts `0..len` into ranges of `step` and a last one of what is left.
#[inline(always)]
pub(crate) fn blocks(len: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    let mut end = 0;
    std::iter::from_fn(move || {
        let start = end;
        end = len.min(start + step);
        (start < len).then_some(start..end)
    })
}
