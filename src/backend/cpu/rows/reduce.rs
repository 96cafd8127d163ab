//! Folding each row of any element type into one element, and repeating one element along each row.

use super::RowLoop;
use super::fold::{Fold, Max, Min, Product, Sum, each_span, fold_spans};
use crate::backend::cpu::kernel::Address;
use crate::backend::cpu::simd::{Float, Level, Vector, vectorize, with_float};
use crate::dtype::{Convert, DType, Element, Number, with_element};
use crate::ir::Reduction;
use pulp::Simd;
use std::slice::from_raw_parts;

/// Writes one element a row, of the type `result`. Rows without columns give 0, or 1 for a product.
pub(crate) fn reduce(reduction: Reduction, dtype: DType, result: DType) -> RowLoop {
    fn floats<T: Float, const WIDENS: bool>(reduction: Reduction) -> RowLoop {
        match reduction {
            Reduction::Sum => reduce_floats::<Sum, T, WIDENS>,
            Reduction::Prod => reduce_floats::<Product, T, WIDENS>,
            Reduction::Max => reduce_floats::<Max, T, WIDENS>,
            Reduction::Min => reduce_floats::<Min, T, WIDENS>,
        }
    }
    match (reduction, dtype) {
        _ if result == DType::F32 => with_float!(dtype, T => floats::<T, true>(reduction)),
        _ if result.is_half() => with_float!(dtype, T => floats::<T, false>(reduction)),
        (Reduction::Sum, _) => with_element!(dtype, T => accumulate::<T, false>),
        (Reduction::Prod, _) => with_element!(dtype, T => accumulate::<T, true>),
        (Reduction::Max, _) => with_element!(dtype, T => extremes::<T, true>),
        (Reduction::Min, _) => with_element!(dtype, T => extremes::<T, false>),
    }
}

/// Reads one element a row and repeats it along that row.
pub(crate) fn expand(dtype: DType) -> RowLoop {
    match dtype.size() {
        1 => repeat::<u8>,
        2 => repeat::<u16>,
        // SAFETY: the contract of `RowLoop`.
        4 => |level, &[out, _], &[input, ..], rows, columns, _| unsafe {
            vectorize!(level, |simd| repeat_vectors(simd, out.cast(), input.cast(), rows, columns))
        },
        _ => repeat::<u64>,
    }
}

unsafe fn reduce_floats<F: Fold, T: Float, const WIDENS: bool>(
    level: Level,
    &[out, _]: &[Address; 2],
    &[input, ..]: &[Address; 3],
    rows: usize,
    columns: usize,
    _: f32,
) {
    // SAFETY: the contract of `RowLoop`.
    unsafe { fold_rows::<F, T>(level, out, WIDENS, input.cast(), rows, columns) }
}

/// The results are `f32` if it `widens`, and otherwise `T`.
#[inline(never)]
unsafe fn fold_rows<F: Fold, T: Float>(
    level: Level,
    out: Address,
    widens: bool,
    input: *const T,
    rows: usize,
    columns: usize,
) {
    // SAFETY: the rows are within the tile.
    vectorize!(level, |simd| unsafe {
        for row in 0..rows {
            let total = fold_spans!(F, simd, columns, |span| span.load(input.add(row * columns)));
            if widens {
                out.cast::<f32>().add(row).write(total)
            } else {
                out.cast::<T>().add(row).write(T::narrow(total))
            }
        }
    })
}

/// Writes a function of each row of the input.
#[inline(always)]
unsafe fn map_rows<T>(out: Address, input: Address, rows: usize, columns: usize, function: impl Fn(&[T]) -> T) {
    for row in 0..rows {
        // SAFETY: the row is within the tile.
        unsafe {
            let elements =
                if columns == 0 { &[] } else { from_raw_parts(input.cast::<T>().add(row * columns), columns) };
            out.cast::<T>().add(row).write(function(elements));
        }
    }
}

/// Sums or products: of floats pairwise in `f64`, and of integers in 64 bits, which wrap like any fewer.
unsafe fn accumulate<T: Element, const PRODUCT: bool>(
    _: Level,
    &[out, _]: &[Address; 2],
    &[input, ..]: &[Address; 3],
    rows: usize,
    columns: usize,
    _: f32,
) {
    let fold = |row: &[T]| {
        if T::DTYPE.is_float() {
            return T::from_number(Number::Float(pairwise::<T, PRODUCT>(row)));
        }
        let terms = row.iter().map(|x| i64::from_number(x.to_number()));
        let total = if PRODUCT { terms.fold(1, i64::wrapping_mul) } else { terms.fold(0, i64::wrapping_add) };
        T::from_number(total.to_number())
    };
    // SAFETY: the contract of `RowLoop`.
    unsafe { map_rows(out, input, rows, columns, fold) }
}

fn pairwise<T: Element, const PRODUCT: bool>(row: &[T]) -> f64 {
    let combine = |a: f64, b: f64| if PRODUCT { a * b } else { a + b };
    if row.len() <= 32 {
        return row.iter().map(|x| x.to_number().to_f64()).fold(f64::from(PRODUCT), combine);
    }
    let (left, right) = row.split_at(row.len() / 2);
    combine(pairwise::<T, PRODUCT>(left), pairwise::<T, PRODUCT>(right))
}

unsafe fn extremes<T: Element, const LARGEST: bool>(
    _: Level,
    &[out, _]: &[Address; 2],
    &[input, ..]: &[Address; 3],
    rows: usize,
    columns: usize,
    _: f32,
) {
    let better = |best: T, x: T| if beats::<T, LARGEST>(x, best) { x } else { best };
    let fold = |row: &[T]| row.iter().copied().reduce(better).unwrap_or(T::from_number(Number::Int(0)));
    // SAFETY: the contract of `RowLoop`.
    unsafe { map_rows(out, input, rows, columns, fold) }
}

/// Whether `x` replaces the best element so far: ties keep the earlier one, and the first NaN wins.
#[inline(always)]
pub(crate) fn beats<T: Element, const LARGEST: bool>(x: T, best: T) -> bool {
    let no_better = if LARGEST { x <= best } else { x >= best };
    !no_better && best.partial_cmp(&best).is_some()
}

unsafe fn repeat<T: Copy>(
    _: Level,
    &[out, _]: &[Address; 2],
    &[input, ..]: &[Address; 3],
    rows: usize,
    columns: usize,
    _: f32,
) {
    for row in 0..rows {
        // SAFETY: the row is within the tile.
        unsafe {
            let value = input.cast::<T>().add(row).read();
            (0..columns).for_each(|column| out.cast::<T>().add(row * columns + column).write(value));
        }
    }
}

#[inline(always)]
unsafe fn repeat_vectors<S: Simd>(simd: S, out: *mut f32, input: *const f32, rows: usize, columns: usize) {
    for row in 0..rows {
        // SAFETY: the row is within the tile.
        unsafe {
            let (out, value) = (out.add(row * columns), Vector::splat(simd, *input.add(row)));
            each_span!(simd, columns, |span| span.store(out, value));
        }
    }
}
