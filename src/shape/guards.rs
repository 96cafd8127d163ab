//! Answers questions about sizes. While a thread traces, a question that the algebra cannot settle is answered from
//! the sizes of the call being traced, and the answer becomes a guard that later calls must agree with.
//!
//! The first symbols are the sizes of the call's tensors. Those after them are *late*: the graph binds them as it runs.

use super::Size;
use crate::error::{Line, Operation};
use crate::thread::{Name, Part};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;
use std::cell::{Cell, RefCell};
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

const SCOPE: Part<RefCell<Option<Symbols>>> = Part::new(Name::Symbols);
const TRACE: Part<Cell<Option<TraceId>>> = Part::new(Name::Trace);

/// Tells one trace from every other in the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TraceId(std::num::NonZeroU64);

/// The trace that this thread is recording.
#[inline]
pub(crate) fn current_trace() -> Option<TraceId> {
    TRACE.get()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Sign {
    Zero,
    NotZero,
    NotNegative,
}

impl Sign {
    fn admits(self, value: i64) -> bool {
        match self {
            Self::Zero => value == 0,
            Self::NotZero => value != 0,
            Self::NotNegative => value >= 0,
        }
    }

    fn admits_all(self, values: RangeInclusive<i64>) -> bool {
        match self {
            Self::NotZero => !values.contains(&0),
            _ => self.admits(*values.start()) && self.admits(*values.end()),
        }
    }
}

/// A fact about the symbols that a trace relied on. It may assume the guards before it.
#[derive(Clone, Debug)]
pub(crate) struct Guard {
    pub size: Size,
    pub sign: Sign,
    pub line: Line,
    /// Nobody asked for it: a formula had grown too long to carry.
    pub is_forced: bool,
    /// It is a rule of the function's signature.
    pub is_declared: bool,
    /// The last of the late symbols that it mentions. It can be checked once that is bound.
    pub waits_for: Option<usize>,
}

impl Guard {
    #[inline(never)]
    pub fn holds(&self, symbols: &[i64]) -> bool {
        self.size.evaluate(symbols).is_some_and(|value| self.sign.admits(value))
    }

    /// As [`Self::holds`], where a negative value is that of a symbol which is not bound.
    pub fn may_hold(&self, symbols: &[i64]) -> bool {
        self.size.mentions(&|symbol| symbols.get(symbol).is_none_or(|value| *value < 0)) || self.holds(symbols)
    }

    pub fn describe(&self, name: &dyn Fn(usize) -> String) -> String {
        let (left, right) = self.size.sides();
        match (left.constant().is_some(), left.describe(name), right.describe(name)) {
            (false, left, right) => format!("{left} {} {right}", ["==", "!=", ">="][self.sign as usize]),
            (true, left, right) => format!("{right} {} {left}", ["==", "!=", "<="][self.sign as usize]),
        }
    }
}

/// What a trace has come to assume, in a form that a later one can [`assume`] too.
#[derive(Clone)]
pub(crate) enum Fact {
    Guard { size: Size, sign: Sign, line: Line, is_forced: bool },
    Declared(Vec<(Size, Progression)>),
}

pub(crate) type Facts = Arc<[Fact]>;

/// What one trace has learnt about its symbols.
#[derive(Default)]
pub(crate) struct Symbols {
    /// Each symbol's value in the call being traced.
    pub examples: Vec<i64>,
    first_late: usize,
    /// For a symbol that a signature confines, a formula that gives just the values allowed as the symbol takes all.
    confined: FxHashMap<usize, Size>,
    /// For a symbol that an equality has replaced, its value in the symbols that are left.
    replaced: Vec<Option<Size>>,
    pub guards: Vec<Guard>,
    guarded: FxHashSet<(Size, Sign)>,
    /// Its own since they were last taken, and those of an earlier trace that it takes in when it is next asked.
    facts: Vec<Fact>,
    assumed: SmallVec<[Facts; 2]>,
    /// The expressions behind the `Dim`s given out, and the index of each.
    handles: Vec<Size>,
    handle_of: FxHashMap<Size, u32>,
}

impl Symbols {
    /// The size without the symbols that have been replaced.
    pub fn resolve(&self, size: &Size) -> Size {
        size.substitute(&|symbol| self.replaced.get(symbol)?.clone())
    }

    fn example(&self, size: &Size) -> i64 {
        size.evaluate(&self.examples).unwrap_or(i64::MAX)
    }

    fn guard(&mut self, size: Size, sign: Sign, is_forced: bool) {
        let line = Operation::line();
        if self.add_guard(size.clone(), sign, line, is_forced) {
            self.facts.push(Fact::Guard { size, sign, line, is_forced });
        }
    }

    /// Tells whether it is new.
    fn add_guard(&mut self, size: Size, sign: Sign, line: Line, is_forced: bool) -> bool {
        let is_known_negated = sign != Sign::NotNegative && self.guarded.contains(&(-&size, sign));
        if is_known_negated || !self.guarded.insert((size.clone(), sign)) {
            return false;
        }
        let waits_for = size.symbols().into_iter().max().filter(|&symbol| symbol >= self.first_late);
        // A symbol cannot give way to one that is bound after it.
        let is_usable = |(symbol, value): &(usize, Size)| {
            sign == Sign::Zero && !value.is_unwieldy() && waits_for.is_none_or(|last| last == *symbol)
        };
        if let Some((symbol, value)) = size.solve().filter(is_usable) {
            for known in self.replaced.iter_mut().flatten().filter(|known| known.mentions(&|other| other == symbol)) {
                *known = known.substitute(&|other| (other == symbol).then(|| value.clone()));
            }
            self.replaced.resize(self.examples.len(), None);
            self.replaced[symbol] = Some(value);
        }
        if !sign.admits_all(size.substitute(&|symbol| self.confined.get(&symbol).cloned()).range()) {
            self.guards.push(Guard { size, sign, line, is_forced, is_declared: false, waits_for });
        }
        true
    }

    fn declare(&mut self, confined: &[(Size, Progression)]) {
        self.guards.iter_mut().for_each(|guard| guard.is_declared = true);
        for (size, Progression { first, step, last }) in confined {
            let size = self.resolve(size);
            if let Some(symbol) = size.symbols().pop().filter(|&symbol| size == Size::symbol(symbol)) {
                let steps = last.map_or(size.clone(), |last| size.smaller(&((last - first) / step).into()));
                self.confined.insert(symbol, &(&steps * *step) + *first);
            }
        }
    }

    #[cold]
    fn take_in_assumed(&mut self) {
        for fact in std::mem::take(&mut self.assumed).iter().flat_map(|facts| &**facts) {
            match fact {
                Fact::Guard { size, sign, .. } if self.guarded.contains(&(size.clone(), *sign)) => {}
                Fact::Guard { size, sign, line, is_forced } => {
                    let size = Some(self.resolve(size)).filter(|size| size.constant().is_none());
                    size.map(|size| self.add_guard(size, *sign, line, *is_forced));
                }
                Fact::Declared(confined) => self.declare(confined),
            }
        }
    }

    /// Fixes every symbol of the size at its example.
    fn pin_symbols(&mut self, size: &Size) {
        for symbol in (0..self.examples.len()).filter(|&symbol| size.mentions(&|other| other == symbol)) {
            let gap = &self.resolve(&Size::symbol(symbol)) - self.examples[symbol];
            if gap.constant().is_none() {
                self.guard(gap, Sign::Zero, true);
            }
        }
    }

    /// The difference of two sizes: exact as an expression, or else a number whose symbols are now fixed.
    fn gap(&mut self, a: &Size, b: &Size) -> Size {
        let (a, b) = (self.resolve(a), self.resolve(b));
        let gap = &a - &b;
        if !gap.is_unwieldy() {
            return gap;
        }
        self.pin_symbols(&a);
        self.pin_symbols(&b);
        self.example(&a).saturating_sub(self.example(&b)).into()
    }
}

/// Makes this thread's sizes symbolic until it is closed or dropped.
pub(crate) struct Scope(pub TraceId);

impl Scope {
    /// Opens a scope with one symbol for each example.
    pub fn open(examples: Vec<i64>) -> Self {
        static TRACES: AtomicU64 = AtomicU64::new(0);
        let id = TraceId(std::num::NonZeroU64::MIN.saturating_add(TRACES.fetch_add(1, Ordering::Relaxed)));
        SCOPE.set(Some(Symbols { first_late: examples.len(), examples, ..Symbols::default() }));
        TRACE.set(Some(id));
        Self(id)
    }

    pub fn close(self) -> Symbols {
        with(std::mem::take)
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        TRACE.set(None);
        SCOPE.set(None);
    }
}

/// Runs `work` as though the thread were not tracing.
pub(crate) fn paused<R>(work: impl FnOnce() -> R) -> R {
    struct Pause(Option<TraceId>);
    impl Drop for Pause {
        fn drop(&mut self) {
            TRACE.set(self.0);
        }
    }
    let _pause = Pause(TRACE.replace(None));
    work()
}

/// A new late symbol, with this value in the call being traced.
pub(crate) fn late_symbol(example: i64) -> usize {
    with_examples(|examples| {
        examples.push(example);
        examples.len() - 1
    })
}

pub(crate) fn symbol_count() -> usize {
    with_examples(|examples| examples.len())
}

/// What has replaced each symbol so far.
pub(crate) fn replacements() -> Vec<Option<Size>> {
    with(|symbols| symbols.replaced.clone())
}

/// Makes the trace assume what an earlier one has, which holds for this call too.
#[inline]
pub(crate) fn assume(facts: &Facts) {
    SCOPE.with_borrow_mut(|scope| scope.get_or_insert_default().assumed.push(facts.clone()));
}

/// What the trace has come to assume since they were last taken, if anything.
pub(crate) fn new_facts() -> Option<Facts> {
    with(|symbols| (!symbols.facts.is_empty()).then(|| symbols.facts[..].into()))
}

pub(crate) fn take_facts() -> Option<Facts> {
    with(|symbols| (!symbols.facts.is_empty()).then(|| symbols.facts.drain(..).collect()))
}

/// How far a trace had come.
#[derive(Clone, Copy)]
pub(crate) struct Mark {
    symbols: usize,
    guards: usize,
}

impl Mark {
    pub fn now() -> Self {
        with(|symbols| Self { symbols: symbols.examples.len(), guards: symbols.guards.len() })
    }

    /// Whether the size mentions a symbol that has been added since.
    pub fn is_before(self, size: &Size) -> bool {
        size.mentions(&|symbol| symbol >= self.symbols)
    }

    /// Whether a guard does.
    pub fn has_later_symbols_guarded(self) -> bool {
        with(|symbols| symbols.guards[self.guards..].iter().any(|guard| self.is_before(&guard.size)))
    }
}

/// The values `first`, `first + step` and so on, up to `last` if there is one.
#[derive(Clone, Copy)]
pub(crate) struct Progression {
    pub first: i64,
    pub step: i64,
    pub last: Option<i64>,
}

/// Makes the guards so far those of a signature, which confines these sizes. Later guards that follow are dropped.
pub(crate) fn declare(confined: &[(Size, Progression)]) {
    with(|symbols| {
        symbols.declare(confined);
        symbols.facts.push(Fact::Declared(confined.into()));
    });
}

fn with<R>(question: impl FnOnce(&mut Symbols) -> R) -> R {
    SCOPE.with_borrow_mut(|scope| {
        let symbols = scope.get_or_insert_default();
        if !symbols.assumed.is_empty() {
            symbols.take_in_assumed();
        }
        question(symbols)
    })
}

fn with_examples<R>(question: impl FnOnce(&mut Vec<i64>) -> R) -> R {
    SCOPE.with_borrow_mut(|scope| question(&mut scope.get_or_insert_default().examples))
}

#[inline(never)]
pub(crate) fn equal(a: &Size, b: &Size) -> bool {
    match (a, b) {
        (Size::Const(a), Size::Const(b)) => a == b,
        _ => a == b || symbolic_equal(a, b),
    }
}

fn symbolic_equal(a: &Size, b: &Size) -> bool {
    with(|symbols| {
        let gap = symbols.gap(a, b);
        let equal = symbols.example(&gap) == 0;
        if gap.constant().is_none() && gap.range().contains(&0) {
            symbols.guard(gap, if equal { Sign::Zero } else { Sign::NotZero }, false);
        }
        equal
    })
}

pub(crate) fn all_equal(a: &[Size], b: &[Size]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| equal(a, b))
}

#[inline]
pub(crate) fn at_most(a: &Size, b: &Size) -> bool {
    if let (Size::Const(a), Size::Const(b)) = (a, b) {
        return a <= b;
    }
    with(|symbols| {
        let gap = symbols.gap(b, a);
        let holds = symbols.example(&gap) >= 0;
        let fact = if holds { gap } else { &-&gap - 1 };
        if *fact.range().start() < 0 {
            symbols.guard(fact, Sign::NotNegative, false);
        }
        holds
    })
}

/// The size's value, which the trace from now on depends on.
pub(crate) fn pin(size: &Size) -> i64 {
    let value = example(size);
    equal(size, &value.into());
    value
}

/// The size's value in the call being traced. It records nothing, so it may only choose between things that are
/// right for every value: which guard to ask for, or the wording of a message.
#[inline(never)]
pub(crate) fn example(size: &Size) -> i64 {
    size.constant().unwrap_or_else(|| with_examples(|examples| size.evaluate(examples).unwrap_or(i64::MAX)))
}

/// The simplest form of a size that the trace knows, which is its value once the expression has grown unwieldy.
#[inline]
pub(crate) fn simplify(size: &Size) -> Size {
    if size.constant().is_some() { size.clone() } else { with(|symbols| symbols.gap(size, &Size::ZERO)) }
}

/// A number that stands for the size until the trace ends.
pub(super) fn handle(size: Size) -> u32 {
    with(|symbols| {
        *symbols.handle_of.entry(size).or_insert_with_key(|size| {
            symbols.handles.push(size.clone());
            symbols.handles.len() as u32 - 1
        })
    })
}

pub(super) fn behind(handle: u32) -> Size {
    with(|symbols| symbols.resolve(&symbols.handles[handle as usize]))
}

/// Messages show the sizes that the user passed, not symbols.
impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        example(self).fmt(f)
    }
}

/// Sizes as a message shows them: `[2, 3]`.
pub(crate) fn show(sizes: &[Size]) -> String {
    format!("{:?}", sizes.iter().map(example).collect::<Vec<_>>())
}
