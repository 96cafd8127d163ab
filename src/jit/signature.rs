//! Declared types and shapes. A trace starts by checking them, which makes them its first guards: a call that is
//! served from the cache has met them, at no cost of its own.

use crate::backend::Device;
use crate::cell::{Argument, Item, for_tuples, walk_with_paths};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::ir::Type;
use crate::shape::Size;
use crate::shape::guards::{self, Progression, at_most, equal, show};
use crate::tensor::replay::zeros;
use crate::tensor::{Tensor, operation};
use std::ops::RangeFull;
use std::sync::Arc;

/// The types and shapes that a function or a cell accepts. A call that breaks a rule is refused.
///
/// ```
/// # use sporecast::prelude::*;
/// use sporecast::jit::{Signature, Symbol};
///
/// fn batches() -> Signature {
///     let batch = Symbol::new("batch").max(64).divisor(8);
///     Signature::new().shape("x", DType::F32, (&batch, .., 3)).shape("weights", DType::F32, [&batch])
/// }
///
/// #[jit(input_signature = batches())]
/// fn weighted(x: &Tensor, weights: &Tensor) -> Tensor {
///     x.sum([1, 2]) * weights
/// }
///
/// weighted(&Tensor::ones([16, 5, 3]), &Tensor::ones([16])).check()?;
/// let error = weighted(&Tensor::ones([12, 5, 3]), &Tensor::ones([12])).check().unwrap_err();
/// assert!(error.to_string().contains("axis 0 of `x` has size 12, but `batch` must be a multiple of 8"));
/// # Ok::<(), sporecast::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct Signature(Vec<Declaration>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Declaration {
    name: String,
    dtype: DType,
    /// Nothing, for any rank.
    axes: Option<Vec<Extent>>,
}

/// A named size with rules. All the axes of a signature that have one name must be equal.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Symbol {
    name: Arc<str>,
    min: usize,
    max: Option<usize>,
    divisor: usize,
    remainder: usize,
}

/// What a signature says of one axis. It converts from a number, from `..` and from a [`Symbol`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Extent {
    /// Exactly this size.
    Fixed(usize),
    /// Any size, 0 included.
    Any,
    /// One that meets the symbol's rules.
    Symbol(Symbol),
}

/// The axes of a declared shape: an array, a `Vec` or a tuple of what converts to an [`Extent`].
pub trait Extents {
    /// One for each axis.
    #[doc(hidden)]
    fn extents(self) -> Vec<Extent>;
}

/// No axis is longer.
fn number(size: usize) -> i64 {
    (size as u64).min(1 << 38) as i64
}

impl Symbol {
    /// Any size from 1 up.
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), min: 1, max: None, divisor: 1, remainder: 0 }
    }

    /// The least size. It may be 0.
    pub fn min(self, min: usize) -> Self {
        Self { min, ..self }
    }

    /// The greatest size.
    pub fn max(self, max: usize) -> Self {
        Self { max: Some(max), ..self }
    }

    /// The size is a multiple of this, plus the [`remainder`](Self::remainder).
    pub fn divisor(self, divisor: usize) -> Self {
        Self { divisor, ..self }
    }

    /// What is left when the size is divided by the [`divisor`](Self::divisor).
    pub fn remainder(self, remainder: usize) -> Self {
        Self { remainder, ..self }
    }

    fn sizes(&self) -> Result<Progression> {
        let (name, [min, step, remainder]) = (&self.name, [self.min, self.divisor, self.remainder].map(number));
        ensure!(
            remainder < step,
            Value,
            "the remainder of `{name}`, {remainder}, must be less than its divisor, {step}"
        );
        let (first, last) = (min + (remainder - min).rem_euclid(step), self.max.map(number));
        ensure!(last.is_none_or(|last| first <= last), Value, "no size meets all the rules of `{name}`");
        Ok(Progression { first, step, last })
    }

    /// The rule that a size breaks, if any.
    fn broken_by(&self, size: &Size) -> Option<String> {
        let Self { min, divisor, remainder, .. } = *self;
        let rest = size - &(&size.floor_div(&number(divisor).into()) * number(divisor));
        if !at_most(&number(min).into(), size) {
            Some(format!("at least {min}"))
        } else if let Some(max) = self.max.filter(|&max| !at_most(size, &number(max).into())) {
            Some(format!("at most {max}"))
        } else {
            let plus = if remainder == 0 { String::new() } else { format!(", plus {remainder}") };
            (!equal(&rest, &number(remainder).into())).then(|| format!("a multiple of {divisor}{plus}"))
        }
    }
}

impl Signature {
    /// One that accepts anything.
    pub fn new() -> Self {
        Self::default()
    }

    /// Declares the tensors at or under a path: an argument's name, perhaps with fields, as in `batch.tokens`. The
    /// argument of a cell or a closure is `input`, and the parts of a tuple are `input.0` and so on.
    pub fn shape(mut self, name: &str, dtype: DType, axes: impl Extents) -> Self {
        self.0.push(Declaration { name: name.into(), dtype, axes: Some(axes.extents()) });
        self
    }

    /// As [`shape`](Self::shape), for any number of axes. Each rank is traced by itself.
    pub fn any_rank(mut self, name: &str, dtype: DType) -> Self {
        self.0.push(Declaration { name: name.into(), dtype, axes: None });
        self
    }

    /// Zeros that meet a declaration, to [`compile`](super::compile) with. They take no memory.
    #[track_caller]
    pub fn example(&self, name: &str) -> Tensor {
        /// Sizes of 0 and 1 can take ways of their own through the code.
        const TYPICAL: i64 = 8;
        let size = |extent: &Extent| match extent {
            Extent::Fixed(size) => Ok(Size::from(*size)),
            Extent::Any => Ok(TYPICAL.into()),
            Extent::Symbol(symbol) => symbol.sizes().map(|Progression { first, step, last }| {
                let wanted = TYPICAL.clamp(first, last.unwrap_or(i64::MAX));
                (wanted - (wanted - first) % step).into()
            }),
        };
        operation("Signature::example", &[], || {
            let entry = self.0.iter().find_map(|declaration| {
                (declaration.name == name).then_some(declaration.dtype).zip(declaration.axes.as_ref())
            });
            let (dtype, axes) = entry.ok_or_else(|| error!(Value, "the signature has no shape for `{name}`"))?;
            zeros(Type { dtype, shape: axes.iter().map(size).collect::<Result<_>>()? }, Device::default_device()?)
        })
    }

    pub(super) fn is_dynamic(&self) -> bool {
        let varies = |axes: &Vec<Extent>| axes.iter().any(|axis| !matches!(axis, Extent::Fixed(_)));
        self.0.iter().any(|declaration| declaration.axes.as_ref().is_none_or(varies))
    }

    /// Checks the arguments of a trace that has just started, and tells it what it may assume.
    pub(super) fn declare(&self, arguments: &dyn Argument) -> Result<()> {
        self.confined(arguments).map(|confined| guards::declare(&confined))
    }

    pub(crate) fn check(&self, arguments: &dyn Argument) -> Result<()> {
        self.confined(arguments).map(drop)
    }

    /// Checks the arguments, and gives the sizes that symbols confine.
    fn confined(&self, arguments: &dyn Argument) -> Result<Vec<(Size, Progression)>> {
        let mut items = Vec::new();
        walk_with_paths(arguments, &mut |item, path| {
            let tensor =
                if let Item::Tensor(tensor) | Item::Constant(tensor, _) = item { Some(tensor.clone()) } else { None };
            items.push((path.to_owned(), tensor));
        });
        let mut checker = Checker::default();
        for declaration @ Declaration { name, .. } in &self.0 {
            let is_under =
                |path: &str| path.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
            let mut found = items.iter().filter(|(path, _)| is_under(path)).peekable();
            let tensors =
                || Vec::from_iter(items.iter().filter(|(_, tensor)| tensor.is_some()).map(|(path, _)| path).take(8));
            ensure!(found.peek().is_some(), Value, "the signature names `{name}`, but the tensors are {:?}", tensors());
            for (path, tensor) in found.filter_map(|(path, tensor)| Some((path, tensor.as_ref()?))) {
                checker.check(declaration, path, &*tensor.ty()?)?;
            }
        }
        Ok(checker.confined)
    }
}

#[derive(Default)]
struct Checker<'a> {
    /// Each symbol's name, with the size, the path and the axis of its first use.
    named: Vec<(&'a str, Size, &'a str, usize)>,
    confined: Vec<(Size, Progression)>,
}

impl<'a> Checker<'a> {
    fn check(&mut self, Declaration { dtype, axes, .. }: &'a Declaration, path: &'a str, ty: &Type) -> Result<()> {
        ensure!(ty.dtype == *dtype, DType, "`{path}` has {} elements, but the signature says {dtype}", ty.dtype);
        let Some(axes) = axes else { return Ok(()) };
        let (shape, rank) = (show(&ty.shape), axes.len());
        ensure!(ty.rank() == rank, Shape, "`{path}` has the shape {shape}, but the signature says {rank} axes");
        for (axis, (size, extent)) in ty.shape.iter().zip(axes).enumerate() {
            if let Some(rule) = self.broken_by(size, extent, path, axis)? {
                return Err(error!(Shape, "axis {axis} of `{path}` has size {size}, but {rule}"));
            }
        }
        Ok(())
    }

    fn broken_by(&mut self, size: &Size, extent: &'a Extent, path: &'a str, axis: usize) -> Result<Option<String>> {
        let symbol @ Symbol { name, .. } = match extent {
            Extent::Fixed(fixed) if !equal(size, &number(*fixed).into()) => {
                return Ok(Some(format!("the signature says {fixed}")));
            }
            Extent::Symbol(symbol) => symbol,
            _ => return Ok(None),
        };
        self.confined.push((size.clone(), symbol.sizes()?));
        match self.named.iter().find(|(text, ..)| *text == &**name) {
            Some((_, first, path, axis)) if !equal(size, first) => {
                return Ok(Some(format!("it must equal `{name}`, which is {first} on axis {axis} of `{path}`")));
            }
            Some(_) => {}
            None => self.named.push((name, size.clone(), path, axis)),
        }
        Ok(symbol.broken_by(size).map(|rule| format!("`{name}` must be {rule}")))
    }
}

impl From<usize> for Extent {
    fn from(size: usize) -> Self {
        Self::Fixed(size)
    }
}

impl From<RangeFull> for Extent {
    fn from(_: RangeFull) -> Self {
        Self::Any
    }
}

impl From<Symbol> for Extent {
    fn from(symbol: Symbol) -> Self {
        Self::Symbol(symbol)
    }
}

impl From<&Symbol> for Extent {
    fn from(symbol: &Symbol) -> Self {
        Self::Symbol(symbol.clone())
    }
}

impl Extents for () {
    fn extents(self) -> Vec<Extent> {
        Vec::new()
    }
}

impl<T: Into<Extent>> Extents for Vec<T> {
    fn extents(self) -> Vec<Extent> {
        self.into_iter().map(Into::into).collect()
    }
}

impl<T: Into<Extent>, const N: usize> Extents for [T; N] {
    fn extents(self) -> Vec<Extent> {
        Vec::from(self).extents()
    }
}

macro_rules! tuples {
    ($($T:ident $index:tt)+) => {
        impl<$($T: Into<Extent>),+> Extents for ($($T,)+) {
            fn extents(self) -> Vec<Extent> {
                vec![$(self.$index.into()),+]
            }
        }
    };
}

for_tuples!(tuples);
