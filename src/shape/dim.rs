//! The size that users hold: a number in eager code, and a handle on an expression while a trace runs.

use super::guards::{self, TraceId};
use super::size::{Size, floor_div};
use crate::error::{Error, Operation, Result, ensure, error};
use parking_lot::Mutex;
use std::cmp::Ordering;
use std::collections::VecDeque;
use std::fmt;
use std::ops::{Add, Div, Mul, Neg, Rem, Sub};

/// The size of an axis, or an integer computed from sizes.
///
/// Under `#[jit]` a `Dim` stands for whatever size a later call brings, so arithmetic on it keeps the graph general.
/// [`get`](Self::get) and comparisons give plain Rust values; the graph then serves only the calls for which they
/// come out the same, and other calls trace again. `/` and `%` round down.
///
/// Like a tensor, a `Dim` that could not be computed carries its error into the operation that uses it.
///
/// ```
/// # use sporecast::prelude::*;
/// let x = Tensor::zeros([6, 4]);
/// let pairs = x.reshape((x.dim(0) / 2, 2, -1));
/// assert_eq!(pairs.shape().to_vec(), [3, 2, 4]);
/// assert_eq!((x.dim(0) * x.dim(1) + 1).get(), 25);
/// ```
#[derive(Clone, Copy)]
pub struct Dim(Repr);

#[derive(Clone, Copy)]
enum Repr {
    Const(i64),
    Symbolic {
        example: i64,
        trace: TraceId,
        handle: u32,
    },
    /// The number of an error in [`FAILURES`].
    Failed(u64),
}

/// A `Copy` type cannot own an error, so the latest few are kept here, after a count of those dropped.
static FAILURES: Mutex<(u64, VecDeque<Error>)> = Mutex::new((0, VecDeque::new()));
const MAX_FAILURES: usize = 256;

impl Dim {
    pub(crate) fn new(size: Result<Size>) -> Self {
        Self(match (size.map(|size| guards::simplify(&size)), guards::current_trace()) {
            (Ok(size @ Size::Sum(_)), Some(trace)) => {
                Repr::Symbolic { example: guards::example(&size), trace, handle: guards::handle(size) }
            }
            (Ok(size), _) => Repr::Const(guards::example(&size)),
            (Err(error), _) => {
                let (dropped, errors) = &mut *FAILURES.lock();
                if errors.len() == MAX_FAILURES {
                    errors.pop_front();
                    *dropped += 1;
                }
                errors.push_back(error);
                Repr::Failed(*dropped + errors.len() as u64 - 1)
            }
        })
    }

    pub(crate) fn size(self) -> Result<Size> {
        match self.0 {
            Repr::Const(value) => Ok(value.into()),
            Repr::Symbolic { trace, handle, .. } if guards::current_trace() == Some(trace) => {
                Ok(guards::behind(handle))
            }
            Repr::Symbolic { example, .. } => Ok(example.into()),
            Repr::Failed(number) => {
                let (dropped, errors) = &*FAILURES.lock();
                let error = number.checked_sub(*dropped).and_then(|index| errors.get(index as usize)).cloned();
                Err(error.unwrap_or_else(|| error!(Shape, "this size comes from an operation that failed")))
            }
        }
    }

    /// Its value in the present call, without a guard.
    pub(crate) fn example(self) -> Option<i64> {
        match self.0 {
            Repr::Const(value) | Repr::Symbolic { example: value, .. } => Some(value),
            Repr::Failed(_) => None,
        }
    }

    /// The size as a number, or 0 where [`try_get`](Self::try_get) gives an error.
    #[track_caller]
    pub fn get(self) -> usize {
        self.try_get().unwrap_or(0)
    }

    /// The size as a number.
    ///
    /// # Errors
    /// If it is negative, or comes from a failed tensor, a missing axis, a division by zero or an overflow.
    #[track_caller]
    pub fn try_get(self) -> Result<usize> {
        let _operation = Operation::enter("Dim::get");
        let value = guards::pin(&self.size()?);
        usize::try_from(value).map_err(|_| error!(Shape, "the size {value} is negative").during("Dim::get"))
    }

    /// The smaller of two sizes, without a guard.
    #[track_caller]
    pub fn min(self, other: impl Into<Dim>) -> Self {
        self.combine("Dim::min", other.into(), |a, b| Some(a.min(b)), |a, b| Ok(a.smaller(b)))
    }

    /// The larger of two sizes, without a guard.
    #[track_caller]
    pub fn max(self, other: impl Into<Dim>) -> Self {
        self.combine("Dim::max", other.into(), |a, b| Some(a.max(b)), |a, b| Ok(a.larger(b)))
    }

    #[track_caller]
    fn combine(
        self,
        name: &'static str,
        other: Self,
        numbers: fn(i64, i64) -> Option<i64>,
        sizes: fn(&Size, &Size) -> Result<Size>,
    ) -> Self {
        let _operation = Operation::enter(name);
        let combine = || {
            let (a, b) = (self.size()?, other.size()?);
            let result = sizes(&a, &b)?;
            let value = numbers(guards::example(&a), guards::example(&b));
            if result.constant().is_some() && a.constant().is_some() && b.constant().is_some()
                || result.is_unwieldy()
                || value.is_none()
            {
                let (a, b) = (guards::pin(&a), guards::pin(&b));
                return value.map(Size::Const).ok_or_else(|| error!(Shape, "the result for {a} and {b} overflows"));
            }
            Ok(result)
        };
        Self::new(combine().map_err(|error: Error| error.during(name)))
    }

    #[track_caller]
    fn test(self, other: Self, question: impl FnOnce(&Size, &Size) -> bool) -> bool {
        let _operation = Operation::enter("comparison");
        matches!((self.size(), other.size()), (Ok(a), Ok(b)) if question(&a, &b))
    }
}

fn divide(a: &Size, b: &Size) -> Result<Size> {
    ensure!(!guards::equal(b, &Size::ZERO), Value, "the size {a} is divided by zero");
    Ok(a.floor_div(b))
}

macro_rules! arithmetic {
    ($($trait:ident $method:ident $numbers:expr, $sizes:expr;)*) => {$(
        impl<T: Into<Dim>> $trait<T> for Dim {
            type Output = Dim;

            #[track_caller]
            fn $method(self, other: T) -> Dim {
                self.combine(concat!("Dim::", stringify!($method)), other.into(), $numbers, $sizes)
            }
        }

        arithmetic!(@reversed $trait $method usize, isize, i32, i64);
    )*};
    (@reversed $trait:ident $method:ident $($integer:ty),*) => {$(
        impl $trait<Dim> for $integer {
            type Output = Dim;

            #[track_caller]
            fn $method(self, other: Dim) -> Dim {
                Dim::from(self).$method(other)
            }
        }
    )*};
}

arithmetic! {
    Add add i64::checked_add, |a, b| Ok(a + b);
    Sub sub i64::checked_sub, |a, b| Ok(a - b);
    Mul mul i64::checked_mul, |a, b| Ok(a * b);
    Div div floor_div, divide;
    Rem rem |a, b| Some(a.wrapping_sub(floor_div(a, b)?.wrapping_mul(b))), |a, b| Ok(a - &(b * &divide(a, b)?));
}

impl Neg for Dim {
    type Output = Dim;

    #[track_caller]
    fn neg(self) -> Dim {
        self * -1
    }
}

/// A failed size is, like NaN, neither equal to, less than nor greater than any.
impl<T: Into<Dim> + Copy> PartialEq<T> for Dim {
    #[track_caller]
    fn eq(&self, other: &T) -> bool {
        self.test((*other).into(), guards::equal)
    }

    #[track_caller]
    #[expect(clippy::partialeq_ne_impl, reason = "the default would hide the caller's line from the guard")]
    fn ne(&self, other: &T) -> bool {
        !self.eq(other)
    }
}

// Each operator asks its own question: going through `partial_cmp` would guard on more than was asked.
impl<T: Into<Dim> + Copy> PartialOrd<T> for Dim {
    #[track_caller]
    fn partial_cmp(&self, other: &T) -> Option<Ordering> {
        if self.lt(other) {
            Some(Ordering::Less)
        } else if self.eq(other) {
            Some(Ordering::Equal)
        } else {
            self.gt(other).then_some(Ordering::Greater)
        }
    }

    #[track_caller]
    fn lt(&self, other: &T) -> bool {
        self.test((*other).into(), |a, b| !guards::at_most(b, a))
    }

    #[track_caller]
    fn le(&self, other: &T) -> bool {
        self.test((*other).into(), guards::at_most)
    }

    #[track_caller]
    fn gt(&self, other: &T) -> bool {
        self.test((*other).into(), |a, b| !guards::at_most(a, b))
    }

    #[track_caller]
    fn ge(&self, other: &T) -> bool {
        self.test((*other).into(), |a, b| guards::at_most(b, a))
    }
}

macro_rules! from_integers {
    ($($integer:ty),*) => {$(
        impl From<$integer> for Dim {
            fn from(value: $integer) -> Self {
                match i64::try_from(i128::try_from(value).unwrap_or(i128::MAX)) {
                    Ok(value) => Self(Repr::Const(value)),
                    Err(_) => Self::new(Err(error!(Memory, "the size {value} is too large for any tensor"))),
                }
            }
        }
    )*};
}

from_integers!(usize, isize, u32, i32, u64, i64);

/// Shows the size of the present call, and records no guard.
impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.example() {
            Some(value) => value.fmt(f),
            None => f.pad("<failed>"),
        }
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
