//! Integer polynomials over symbols, floor divisions, minima and maxima, kept in a normal form.
//! Equal forms are equal numbers; different forms may still be. Symbols are never negative.

use super::Formula;
use smallvec::{SmallVec, smallvec};
use std::fmt;
use std::ops::{Add, Mul, Neg, RangeInclusive, Sub};
use std::sync::Arc;

/// The sizes of a tensor's axes.
pub(crate) type Sizes = SmallVec<[Size; 4]>;

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Size {
    Const(i64),
    /// Terms sorted by their factors, none with a zero coefficient and at least one with factors.
    Sum(Arc<Vec<Term>>),
}

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Term {
    /// Sorted; a power repeats its base.
    factors: SmallVec<[Factor; 2]>,
    coefficient: i64,
}

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
enum Factor {
    Symbol(usize),
    Apply(Function, Size, Size),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
enum Function {
    FloorDiv,
    Min,
    Max,
}

/// Past these, an expression is too costly to carry and its arithmetic could saturate.
const MAX_FACTORS: usize = 256;
const MAX_COEFFICIENT: u64 = 1 << 40;

#[inline]
pub(crate) fn product<'a>(sizes: impl IntoIterator<Item = &'a Size>) -> Size {
    let (mut number, mut rest) = (1i64, None);
    for size in sizes {
        match size {
            Size::Const(size) => number = number.saturating_mul(*size),
            Size::Sum(_) => rest = Some(rest.map_or_else(|| size.clone(), |rest| &rest * size)),
        }
    }
    rest.map_or(Size::Const(number), |rest| &rest * number)
}

/// Division that rounds down, or `None` for a zero divisor or an overflow.
pub(super) fn floor_div(a: i64, b: i64) -> Option<i64> {
    let quotient = a.checked_div(b)?;
    Some(quotient - i64::from(a % b != 0 && (a < 0) != (b < 0)))
}

impl Size {
    pub const ZERO: Self = Self::Const(0);
    pub const ONE: Self = Self::Const(1);

    pub fn symbol(index: usize) -> Self {
        Self::factor(Factor::Symbol(index))
    }

    fn factor(factor: Factor) -> Self {
        Self::Sum(Arc::new(vec![Term { factors: smallvec![factor], coefficient: 1 }]))
    }

    #[inline]
    pub fn constant(&self) -> Option<i64> {
        match self {
            Self::Const(value) => Some(*value),
            Self::Sum(_) => None,
        }
    }

    fn terms(&self) -> Vec<Term> {
        match self {
            Self::Const(0) => Vec::new(),
            Self::Const(value) => vec![Term { factors: SmallVec::new(), coefficient: *value }],
            Self::Sum(terms) => terms.to_vec(),
        }
    }

    fn from_terms(mut terms: Vec<Term>) -> Self {
        terms.sort_unstable();
        terms.dedup_by(|next, kept| {
            let alike = next.factors == kept.factors;
            if alike {
                kept.coefficient = kept.coefficient.saturating_add(next.coefficient);
            }
            alike
        });
        terms.retain(|term| term.coefficient != 0);
        match &terms[..] {
            [] => Self::ZERO,
            [only] if only.factors.is_empty() => Self::Const(only.coefficient),
            _ => Self::Sum(Arc::new(terms)),
        }
    }

    /// Division that rounds down. The divisor is not zero.
    pub fn floor_div(&self, divisor: &Self) -> Self {
        if let (Some(a), Some(b)) = (self.constant(), divisor.constant()) {
            return Self::Const(floor_div(a, b).unwrap_or(0));
        }
        if self == divisor {
            return Self::ONE;
        }
        let [by] = &divisor.terms()[..] else {
            return Self::factor(Factor::Apply(Function::FloorDiv, self.clone(), divisor.clone()));
        };
        // Whatever the divisor goes into exactly leaves the division.
        let (mut whole, mut rest) = (Vec::new(), Vec::new());
        for term in self.terms() {
            match (term.without(&by.factors), floor_div(term.coefficient, by.coefficient)) {
                (Some(factors), Some(times)) if factors.is_empty() || term.coefficient % by.coefficient == 0 => {
                    let left = term.coefficient.wrapping_sub(times.wrapping_mul(by.coefficient));
                    whole.push(Term { factors, coefficient: times });
                    rest.push(Term { coefficient: left, ..term });
                }
                _ => rest.push(term),
            }
        }
        let rest = match Self::from_terms(rest) {
            Self::Const(0) => Self::ZERO,
            rest @ Self::Const(_) if divisor.constant().is_some() => rest.floor_div(divisor),
            rest => Self::factor(Factor::Apply(Function::FloorDiv, rest, divisor.clone())),
        };
        &Self::from_terms(whole) + &rest
    }

    /// Division by a positive number that rounds up.
    pub fn ceil_div(&self, divisor: i64) -> Self {
        (self + (divisor - 1)).floor_div(&divisor.into())
    }

    pub fn smaller(&self, other: &Self) -> Self {
        self.extreme(Function::Min, other)
    }

    pub fn larger(&self, other: &Self) -> Self {
        self.extreme(Function::Max, other)
    }

    fn extreme(&self, function: Function, other: &Self) -> Self {
        let (if_less, if_more) = if function == Function::Min { (self, other) } else { (other, self) };
        let nested = |sum: &Self, number: &Self| {
            let (inner, bound) = sum.shifted_extreme(function).filter(|_| number.constant().is_some())?;
            Some(inner.extreme(function, &bound.extreme(function, number)))
        };
        match (self - other).range() {
            gap if *gap.end() <= 0 => if_less.clone(),
            gap if *gap.start() >= 0 => if_more.clone(),
            _ => nested(self, other).or_else(|| nested(other, self)).unwrap_or_else(|| {
                Self::factor(Factor::Apply(function, self.min(other).clone(), self.max(other).clone()))
            }),
        }
    }

    /// For `function(a, number) + shift`, gives `a + shift` and `number + shift`.
    fn shifted_extreme(&self, function: Function) -> Option<(Self, Self)> {
        let Self::Sum(terms) = self else { return None };
        let (shift, term) = match &terms[..] {
            [term] => (0, term),
            [shift, term] if shift.factors.is_empty() => (shift.coefficient, term),
            _ => return None,
        };
        match &term.factors[..] {
            [Factor::Apply(applied, number @ Self::Const(_), a)] if *applied == function && term.coefficient == 1 => {
                Some((a + shift, number + shift))
            }
            _ => None,
        }
    }

    /// Bounds on the value. The limits of `i64` stand for no bound.
    pub fn range(&self) -> RangeInclusive<i64> {
        let (low, high) = self.bounds();
        low as i64..=high as i64
    }

    /// Floats have the infinities that interval arithmetic needs; a bound that they cannot hold exactly is dropped.
    fn bounds(&self) -> (f64, f64) {
        const EXACT: f64 = (1u64 << 52) as f64;
        let widen = |(low, high): (f64, f64)| {
            (
                if low < -EXACT { f64::NEG_INFINITY } else { low.min(EXACT) },
                if high > EXACT { f64::INFINITY } else { high.max(-EXACT) },
            )
        };
        let times = |a: (f64, f64), b: (f64, f64)| {
            let corners = [a.0 * b.0, a.0 * b.1, a.1 * b.0, a.1 * b.1].map(|x| if x.is_nan() { 0.0 } else { x });
            widen((
                corners.into_iter().fold(f64::INFINITY, f64::min),
                corners.into_iter().fold(f64::NEG_INFINITY, f64::max),
            ))
        };
        let point = |value: i64| widen((value as f64, value as f64));
        match self {
            Self::Const(value) => point(*value),
            Self::Sum(terms) => terms.iter().fold((0.0, 0.0), |sum, term| {
                let term = term.factors.iter().map(Factor::bounds).fold(point(term.coefficient), times);
                widen((sum.0 + term.0, sum.1 + term.1))
            }),
        }
    }

    /// The value when the symbols have these values, or `None` for a zero divisor or an overflow.
    #[inline(never)]
    pub fn evaluate(&self, symbols: &[i64]) -> Option<i64> {
        match self {
            Self::Const(value) => Some(*value),
            Self::Sum(terms) => terms.iter().try_fold(0i64, |sum, term| sum.checked_add(term.evaluate(symbols)?)),
        }
    }

    /// Replaces each symbol for which `replacement` has a size.
    pub fn substitute(&self, replacement: &dyn Fn(usize) -> Option<Size>) -> Self {
        let Self::Sum(terms) = self else { return self.clone() };
        if !self.mentions(&|symbol| replacement(symbol).is_some()) {
            return self.clone();
        }
        let substitute = |factor: &Factor| match factor {
            Factor::Symbol(symbol) => replacement(*symbol).unwrap_or_else(|| Self::symbol(*symbol)),
            Factor::Apply(function, a, b) => match (a.substitute(replacement), b.substitute(replacement)) {
                (a, b) if *function == Function::FloorDiv => a.floor_div(&b),
                (a, b) => a.extreme(*function, &b),
            },
        };
        let term =
            |term: &Term| term.factors.iter().map(substitute).fold(term.coefficient.into(), |a: Self, b| &a * &b);
        terms.iter().map(term).fold(Self::ZERO, |sum, term| &sum + &term)
    }

    pub fn mentions(&self, wanted: &dyn Fn(usize) -> bool) -> bool {
        let Self::Sum(terms) = self else { return false };
        terms.iter().flat_map(|term| &term.factors).any(|factor| match factor {
            Factor::Symbol(symbol) => wanted(*symbol),
            Factor::Apply(_, a, b) => a.mentions(wanted) || b.mentions(wanted),
        })
    }

    /// The symbols that it mentions, some perhaps more than once.
    pub fn symbols(&self) -> Vec<usize> {
        let Self::Sum(terms) = self else { return Vec::new() };
        let symbols = terms.iter().flat_map(|term| &term.factors).flat_map(|factor| match factor {
            Factor::Symbol(symbol) => vec![*symbol],
            Factor::Apply(_, a, b) => [a.symbols(), b.symbols()].concat(),
        });
        symbols.collect()
    }

    /// Given that this is zero, a symbol and what it equals in the others. Later symbols give way to earlier ones.
    pub fn solve(&self) -> Option<(usize, Self)> {
        let Self::Sum(terms) = self else { return None };
        terms.iter().rev().find_map(|term| {
            let [Factor::Symbol(symbol)] = term.factors[..] else { return None };
            let rest = &(&Self::symbol(symbol) * term.coefficient) - self;
            let exact = term.coefficient.unsigned_abs() == 1 || rest.constant().is_some();
            (exact && !rest.mentions(&|other| other == symbol))
                .then(|| (symbol, rest.floor_div(&term.coefficient.into())))
        })
    }

    /// Whether the expression has grown so far that a trace should settle for its value.
    pub fn is_unwieldy(&self) -> bool {
        self.constant().is_none() && self.weight() > MAX_FACTORS
    }

    fn weight(&self) -> usize {
        let of_number = |number: i64| if number.unsigned_abs() > MAX_COEFFICIENT { 2 * MAX_FACTORS } else { 0 };
        let of_factor = |factor: &Factor| match factor {
            Factor::Symbol(_) => 1,
            Factor::Apply(_, a, b) => 1 + a.weight() + b.weight(),
        };
        let of_term = |term: &Term| of_number(term.coefficient) + term.factors.iter().map(of_factor).sum::<usize>();
        match self {
            Self::Const(value) => of_number(*value),
            Self::Sum(terms) => terms.iter().map(of_term).sum(),
        }
    }

    pub fn formula(&self) -> Formula {
        let Self::Sum(terms) = self else { return Formula::Number(self.constant().unwrap_or(0)) };
        let factor = |factor: &Factor| match factor {
            Factor::Symbol(symbol) => Formula::Symbol(*symbol),
            Factor::Apply(function, a, b) => {
                [Formula::FloorDiv, Formula::Min, Formula::Max][*function as usize](Box::new([
                    a.formula(),
                    b.formula(),
                ]))
            }
        };
        let one_or = |mut parts: Vec<Formula>, many: fn(Vec<Formula>) -> Formula| {
            if parts.len() == 1 { parts.remove(0) } else { many(parts) }
        };
        let term = |term: &Term| {
            let scale = (term.coefficient != 1 || term.factors.is_empty()).then_some(Formula::Number(term.coefficient));
            one_or(scale.into_iter().chain(term.factors.iter().map(factor)).collect(), Formula::Product)
        };
        one_or(terms.iter().map(term).collect(), Formula::Sum)
    }

    /// The sum of the positive terms, and the negated sum of the others.
    pub fn sides(&self) -> (Self, Self) {
        let (positive, negative) = self.terms().into_iter().partition(|term| term.coefficient > 0);
        (Self::from_terms(positive), -&Self::from_terms(negative))
    }

    /// Writes the expression with a name for each symbol.
    pub fn describe(&self, name: &dyn Fn(usize) -> String) -> String {
        let Self::Sum(terms) = self else { return self.constant().unwrap_or(0).to_string() };
        let factor = |factor: &Factor| match factor {
            Factor::Symbol(symbol) => name(*symbol),
            Factor::Apply(function, a, b) => {
                format!(
                    "{}({}, {})",
                    ["floor_div", "min", "max"][*function as usize],
                    a.describe(name),
                    b.describe(name)
                )
            }
        };
        let mut text = String::new();
        for term in terms.iter().rev() {
            text += match (text.is_empty(), term.coefficient < 0) {
                (true, false) => "",
                (true, true) => "-",
                (false, false) => " + ",
                (false, true) => " - ",
            };
            let scale = term.coefficient.unsigned_abs();
            let scale = (scale != 1 || term.factors.is_empty()).then(|| scale.to_string());
            text += &scale.into_iter().chain(term.factors.iter().map(factor)).collect::<Vec<_>>().join(" * ");
        }
        text
    }
}

impl Term {
    /// The factors left when `divisor`'s are taken out, if they are all there.
    fn without(&self, divisor: &[Factor]) -> Option<SmallVec<[Factor; 2]>> {
        let mut left = self.factors.clone();
        for factor in divisor {
            left.remove(left.iter().position(|other| other == factor)?);
        }
        Some(left)
    }

    fn evaluate(&self, symbols: &[i64]) -> Option<i64> {
        self.factors.iter().try_fold(self.coefficient, |product, factor| {
            product.checked_mul(match factor {
                Factor::Symbol(symbol) => *symbols.get(*symbol)?,
                Factor::Apply(function, a, b) => match (function, a.evaluate(symbols)?, b.evaluate(symbols)?) {
                    (Function::FloorDiv, a, b) => floor_div(a, b)?,
                    (Function::Min, a, b) => a.min(b),
                    (Function::Max, a, b) => a.max(b),
                },
            })
        })
    }
}

impl Factor {
    fn bounds(&self) -> (f64, f64) {
        let Self::Apply(function, a, b) = self else { return (0.0, f64::INFINITY) };
        match (function, a.bounds(), b.bounds()) {
            (Function::Min, a, b) => (a.0.min(b.0), a.1.min(b.1)),
            (Function::Max, a, b) => (a.0.max(b.0), a.1.max(b.1)),
            (Function::FloorDiv, a, b) if b.0 > 0.0 && b.0 == b.1 => ((a.0 / b.0).floor(), (a.1 / b.0).floor()),
            (Function::FloorDiv, a, b) if b.0 >= 0.0 => (a.0.min(0.0), a.1.max(0.0)),
            (Function::FloorDiv, ..) => (f64::NEG_INFINITY, f64::INFINITY),
        }
    }
}

impl Add for &Size {
    type Output = Size;

    #[inline]
    fn add(self, other: Self) -> Size {
        match (self, other) {
            (Size::Const(a), Size::Const(b)) => Size::Const(a.saturating_add(*b)),
            (Size::Const(0), only) | (only, Size::Const(0)) => only.clone(),
            _ => Size::from_terms([self.terms(), other.terms()].concat()),
        }
    }
}

impl Mul for &Size {
    type Output = Size;

    #[inline]
    fn mul(self, other: Self) -> Size {
        match (self, other) {
            (Size::Const(a), Size::Const(b)) => Size::Const(a.saturating_mul(*b)),
            (Size::Const(1), only) | (only, Size::Const(1)) => only.clone(),
            _ => multiply_out(&self.terms(), &other.terms()),
        }
    }
}

fn multiply_out(left: &[Term], right: &[Term]) -> Size {
    let times = |a: &Term, b: &Term| {
        let mut factors: SmallVec<[Factor; 2]> = a.factors.iter().chain(&b.factors).cloned().collect();
        factors.sort_unstable();
        Term { factors, coefficient: a.coefficient.saturating_mul(b.coefficient) }
    };
    Size::from_terms(left.iter().flat_map(|a| right.iter().map(move |b| times(a, b))).collect())
}

impl Neg for &Size {
    type Output = Size;

    #[inline]
    fn neg(self) -> Size {
        self * -1
    }
}

impl Sub for &Size {
    type Output = Size;

    #[inline]
    fn sub(self, other: Self) -> Size {
        self + &-other
    }
}

macro_rules! with_integers {
    ($($trait:ident $method:ident),*) => {$(
        impl $trait<i64> for &Size {
            type Output = Size;

            #[inline]
            fn $method(self, other: i64) -> Size {
                self.$method(&Size::Const(other))
            }
        }
    )*};
}

with_integers!(Add add, Sub sub, Mul mul);

impl From<i64> for Size {
    fn from(value: i64) -> Self {
        Self::Const(value)
    }
}

impl From<usize> for Size {
    fn from(value: usize) -> Self {
        Self::Const(value.try_into().unwrap_or(i64::MAX))
    }
}

impl fmt::Debug for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.describe(&|symbol| format!("s{symbol}")))
    }
}
