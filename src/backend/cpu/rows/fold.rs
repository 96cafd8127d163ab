//! Passes along one row of floats, a vector at a time, and the ways to fold its vectors into a number.

use crate::backend::cpu::simd::{Float, Vector};
use pulp::Simd;

/// An associative way to combine numbers.
pub(crate) trait Fold {
    const IDENTITY: f32;

    fn combine<S: Simd>(a: Vector<S>, b: Vector<S>) -> Vector<S>;

    /// Combines the lanes of one vector.
    fn across<S: Simd>(vector: Vector<S>) -> f32;

    /// Combines the results of two blocks of a long row.
    fn join(a: f64, b: f64) -> f64;
}

macro_rules! folds {
    ($(
        $(#[$doc:meta])*
        $name:ident, $identity:expr, |$a:ident, $b:ident| $combine:expr, $join:expr, |$v:ident| $across:expr;
    )*) => {$(
        $(#[$doc])*
        pub(crate) struct $name;

        impl Fold for $name {
            const IDENTITY: f32 = $identity;

            #[inline(always)]
            fn combine<S: Simd>($a: Vector<S>, $b: Vector<S>) -> Vector<S> {
                $combine
            }

            #[inline(always)]
            fn across<S: Simd>($v: Vector<S>) -> f32 {
                $across
            }

            #[inline(always)]
            fn join($a: f64, $b: f64) -> f64 {
                $join
            }
        }
    )*};
}

folds! {
    Sum, 0.0, |a, b| a + b, a + b, |v| v.sum();
    Product, 1.0, |a, b| a * b, a * b, |v| v.simd.reduce_product_f32s(v.raw);
    Max, f32::NEG_INFINITY, |a, b| a.maximum(b), if a < b || b.is_nan() { b } else { a },
        |v| if has_nan(v) { f32::NAN } else { v.simd.reduce_max_f32s(v.raw) };
    Min, f32::INFINITY, |a, b| a.minimum(b), if b < a || b.is_nan() { b } else { a },
        |v| if has_nan(v) { f32::NAN } else { v.simd.reduce_min_f32s(v.raw) };
    /// A cheaper maximum, which skips NaN.
    Peak, f32::NEG_INFINITY, |a, b| a.at_least(b), a.max(b), |v| v.simd.reduce_max_f32s(v.raw);
}

#[inline(always)]
fn has_nan<S: Simd>(vector: Vector<S>) -> bool {
    vector.simd.first_true_m32s(vector.simd.not_m32s(vector.equal(vector))) < Vector::<S>::LANES
}

/// The place in a row of one vector. Only the last may be partial.
#[derive(Clone, Copy)]
pub(crate) struct Span<S> {
    simd: S,
    start: usize,
    /// The number of lanes in use, unless they all are.
    partial: Option<usize>,
}

impl<S: Simd> Span<S> {
    #[inline(always)]
    pub fn is_whole(self) -> bool {
        self.partial.is_none()
    }

    /// # Safety
    /// `row` is readable for the length that the pass was given.
    #[inline(always)]
    pub unsafe fn load<T: Float>(self, row: *const T) -> Vector<S> {
        // SAFETY: the span lies within that length.
        unsafe {
            match self.partial {
                None => T::load(self.simd, row.add(self.start)),
                Some(len) => T::load_first(self.simd, row.add(self.start), len),
            }
        }
    }

    /// # Safety
    /// `row` is writable for the length that the pass was given.
    #[inline(always)]
    pub unsafe fn store<T: Float>(self, row: *mut T, vector: Vector<S>) {
        // SAFETY: the span lies within that length.
        unsafe {
            match self.partial {
                None => T::store(vector, row.add(self.start)),
                Some(len) => T::store_first(vector, row.add(self.start), len),
            }
        }
    }
}

/// Visits every span of a row.
#[inline(always)]
pub(crate) fn run_each<S: Simd>(simd: S, len: usize, visit: impl Fn(Span<S>)) {
    let lanes = Vector::<S>::LANES;
    for vector in 0..len / lanes {
        visit(Span { simd, start: vector * lanes, partial: None });
    }
    if !len.is_multiple_of(lanes) {
        visit(Span { simd, start: len / lanes * lanes, partial: Some(len % lanes) });
    }
}

/// Folds one term for each span of a row.
#[inline(always)]
pub(crate) fn run_fold<F: Fold, S: Simd>(simd: S, len: usize, term: impl Fn(Span<S>) -> Vector<S>) -> f32 {
    /// Blocks of this many vectors are joined in `f64`, so the error of a sum does not grow with its length.
    const BLOCK: usize = 128;
    let (lanes, identity) = (Vector::<S>::LANES, Vector::splat(simd, F::IDENTITY));
    let (whole, rest) = (len / lanes * lanes, len % lanes);
    let mut total = identity;
    if rest != 0 {
        let used = simd.mask_between_m32s(0, rest as u32).mask();
        total = F::combine(total, term(Span { simd, start: whole, partial: Some(rest) }).when(used, identity));
        if whole == 0 {
            return F::across(total);
        }
    }
    let (mut start, mut joined) = (0, f64::from(F::IDENTITY));
    loop {
        let end = whole.min(start + BLOCK * lanes);
        if start + 4 * lanes <= end {
            let mut chains = [total, identity, identity, identity];
            while start + 4 * lanes <= end {
                for chain in &mut chains {
                    *chain = F::combine(*chain, term(Span { simd, start, partial: None }));
                    start += lanes;
                }
            }
            total = F::combine(F::combine(chains[0], chains[1]), F::combine(chains[2], chains[3]));
        }
        while start < end {
            total = F::combine(total, term(Span { simd, start, partial: None }));
            start += lanes;
        }
        let block = F::across(total);
        if whole <= BLOCK * lanes {
            return block;
        }
        (joined, total) = (F::join(joined, block.into()), identity);
        if end == whole {
            return joined as f32;
        }
    }
}

/// [`run_each`] with a closure that is sure to be inlined.
macro_rules! each_span {
    ($simd:expr, $len:expr, |$span:ident| $body:expr) => {
        $crate::backend::cpu::rows::fold::run_each(
            $simd,
            $len,
            #[inline(always)]
            |$span| $body,
        )
    };
}

/// [`run_fold`] with a closure that is sure to be inlined.
macro_rules! fold_spans {
    ($fold:ty, $simd:expr, $len:expr, |$span:ident| $body:expr) => {
        $crate::backend::cpu::rows::fold::run_fold::<$fold, _>(
            $simd,
            $len,
            #[inline(always)]
            |$span| $body,
        )
    };
}

pub(crate) use {each_span, fold_spans};
