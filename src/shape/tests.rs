//! The algebra and its guards against plain integers.

use super::guards::{self, Scope};
use super::{Dim, Size};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

#[derive(Clone, Debug)]
enum Formula {
    Symbol(usize),
    Number(i64),
    Apply(usize, Box<Formula>, Box<Formula>),
}

impl Formula {
    fn plain(&self, symbols: &[i64]) -> Option<i64> {
        let (function, a, b) = match self {
            Self::Symbol(symbol) => return Some(symbols[*symbol]),
            Self::Number(number) => return Some(*number),
            Self::Apply(function, a, b) => (*function, a.plain(symbols)?, b.plain(symbols)?),
        };
        let quotient = (b != 0).then(|| (a as f64 / b as f64).floor() as i64);
        [Some(a + b), Some(a - b), Some(a * b), Some(a.min(b)), Some(a.max(b)), quotient, quotient.map(|q| a - q * b)]
            [function]
    }

    fn dim(&self) -> Dim {
        match self {
            Self::Symbol(symbol) => Dim::new(Ok(Size::symbol(*symbol))),
            Self::Number(number) => (*number).into(),
            Self::Apply(function, a, b) => {
                let functions: [fn(Dim, Dim) -> Dim; 7] =
                    [|a, b| a + b, |a, b| a - b, |a, b| a * b, Dim::min, Dim::max, |a, b| a / b, |a, b| a % b];
                functions[*function](a.dim(), b.dim())
            }
        }
    }
}

fn formula() -> impl Strategy<Value = Formula> {
    let leaf = prop_oneof![(0..3usize).prop_map(Formula::Symbol), (-4..7i64).prop_map(Formula::Number)];
    leaf.prop_recursive(4, 12, 2, |inner| {
        (0..7usize, inner.clone(), inner).prop_map(|(function, a, b)| Formula::Apply(function, a.into(), b.into()))
    })
}

/// Every way to give three symbols small values.
fn assignments() -> impl Iterator<Item = [i64; 3]> {
    (0..125).map(|code| [code % 5, code / 5 % 5, code / 25].map(|digit| [0, 1, 2, 3, 8][digit]))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn a_size_equals_its_formula_wherever_the_guards_hold(formula in formula(), example in [0..5i64, 0..5, 0..5]) {
        let scope = Scope::open(example.to_vec());
        let size = formula.dim().size();
        let guards = scope.close().guards;
        prop_assert!(guards.iter().all(|guard| guard.holds(&example)));
        prop_assert_eq!(size.as_ref().ok().and_then(|size| size.evaluate(&example)), formula.plain(&example));
        let Ok(size) = size else { return Ok(()) };
        for symbols in assignments().filter(|symbols| guards.iter().all(|guard| guard.holds(symbols))) {
            let expected = formula.plain(&symbols);
            prop_assert_eq!(size.evaluate(&symbols), expected, "{:?} at {:?}", size, symbols);
            prop_assert!(size.range().contains(&expected.unwrap()), "{:?} at {:?}", size, symbols);
            let partly = size.substitute(&|symbol| (symbol != 1).then(|| symbols[symbol].into()));
            prop_assert_eq!(partly.evaluate(&symbols), expected);
        }
    }

    #[test]
    fn comparisons_come_out_the_same_wherever_the_guards_hold(
        questions in prop::collection::vec((0..6usize, formula(), formula()), 1..4),
        example in [0..5i64, 0..5, 0..5],
    ) {
        fn ask<T: PartialOrd>(question: usize, a: T, b: T) -> bool {
            [T::eq, T::ne, T::lt, T::le, T::gt, T::ge][question](&a, &b)
        }
        let plain = |symbols: &[i64]| -> Option<Vec<bool>> {
            questions.iter().map(|(question, a, b)| Some(ask(*question, a.plain(symbols)?, b.plain(symbols)?))).collect()
        };
        let Some(expected) = plain(&example) else { return Ok(()) };
        let scope = Scope::open(example.to_vec());
        let answers: Vec<_> = questions.iter().map(|(question, a, b)| ask(*question, a.dim(), b.dim())).collect();
        let guards = scope.close().guards;
        prop_assert_eq!(&answers, &expected);
        prop_assert!(guards.iter().all(|guard| guard.holds(&example)));
        for symbols in assignments().filter(|symbols| guards.iter().all(|guard| guard.holds(symbols))) {
            prop_assert_eq!(plain(&symbols), Some(answers.clone()), "at {:?} under {:?}", symbols, guards);
        }
    }
}

#[test]
fn identities_need_no_guard() {
    let scope = Scope::open(vec![6, 4]);
    let [a, b] = [0, 1].map(|symbol| Dim::new(Ok(Size::symbol(symbol))));
    assert!((a + b) * (a - b) == a * a - b * b);
    assert!(a * b * 6 / 3 == b * a * 2);
    assert!(a / 2 + (a - a / 2) == a);
    assert!((a * 4 + 3) % 4 == 3);
    assert!(a.max(0) == a && a.min(b) == b.min(a) && a + 1 > 0);
    assert!(scope.close().guards.is_empty());
}

#[test]
fn an_expression_that_keeps_growing_settles_for_its_value() {
    let scope = Scope::open(vec![1000]);
    let start = Dim::new(Ok(Size::symbol(0)));
    let dim = (0..100_000).fold(start, |dim, _| (dim * 3 + 1) % 1009);
    assert_eq!(guards::example(&dim.size().unwrap()), (0..100_000).fold(1000, |x, _| (x * 3 + 1) % 1009));
    assert!(!scope.close().guards.iter().all(|guard| guard.holds(&[999])));
}

#[test]
fn overflow_and_zero_divisors_are_errors() {
    for (dim, cause) in
        [(Dim::from(i64::MAX) + 1, "overflows"), (Dim::from(3) / 0, "zero"), (usize::MAX.into(), "large")]
    {
        assert!((dim + 1).try_get().unwrap_err().to_string().contains(cause));
    }
}
