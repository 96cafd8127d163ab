//! The gradients of a cell's parameters.

use super::{Argument, Output, Parameter, Parts, Walk};
use crate::autodiff::sum_parts;
use crate::dtype::DType;
use crate::error::ensure;
use crate::ops::{Operand, stack, where_};
use crate::shape::guards::{TraceId, current_trace};
use crate::sparse::RowTensor;
use crate::tensor::{Tensor, operation};
use rustc_hash::FxHashMap;
use std::sync::OnceLock;

/// The gradient of a loss for each trainable parameter of a cell.
///
/// It can be collected from pairs, which is how to change gradients before a step:
///
/// ```
/// # use sporecast::prelude::*;
/// let net = nn::Dense::new(2, 1);
/// let (_, grads) = value_and_grad(&net, || net.call(&Tensor::full([4, 2], 9)).sum_all())?;
/// let signs: Gradients = grads.iter().map(|(p, g)| (p.clone(), g.sign())).collect();
/// assert_eq!(signs.get(&net.weight).unwrap().to_vec::<f32>()?, [1.0, 1.0]);
/// # Ok::<(), sporecast::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Gradients {
    entries: Vec<(Parameter, Gradient)>,
    positions: FxHashMap<usize, usize>,
}

#[derive(Clone, Debug)]
pub(super) enum Gradient {
    Dense(Tensor),
    /// No index has two rows that are not zero.
    Rows(RowTensor, OnceLock<Box<Spread>>),
}

/// The dense form of rows, once for each trace that has asked for it.
#[derive(Clone)]
pub(super) struct Spread {
    trace: Option<TraceId>,
    dense: Tensor,
    next: OnceLock<Box<Spread>>,
}

impl std::fmt::Debug for Spread {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("..")
    }
}

impl Gradient {
    pub fn rows(rows: RowTensor) -> Self {
        Self::Rows(rows, OnceLock::new())
    }

    pub fn dense(&self) -> &Tensor {
        let (rows, mut place) = match self {
            Self::Dense(dense) => return dense,
            Self::Rows(rows, first) => (rows, first),
        };
        let new = || Box::new(Spread { trace: current_trace(), dense: rows.to_dense(), next: OnceLock::new() });
        loop {
            match &**place.get_or_init(new) {
                Spread { trace, dense, .. } if *trace == current_trace() => return dense,
                Spread { next, .. } => place = next,
            }
        }
    }

    /// Its elements, but for some zeros.
    fn elements(&self) -> &Tensor {
        let (Self::Dense(elements) | Self::Rows(RowTensor { values: elements, .. }, _)) = self;
        elements
    }
}

impl Gradients {
    /// The gradient for a parameter: zeros if the loss does not depend on it, and `None` if it is frozen or not in
    /// the cell.
    pub fn get(&self, parameter: &Parameter) -> Option<&Tensor> {
        self.find(parameter).map(Gradient::dense)
    }

    /// The gradient of a [sparse](Parameter::set_sparse_grad) parameter as rows, if the loss only looked rows up and did
    /// so outside `recompute`, control flow and compiled calls that the gradient call surrounds.
    pub fn get_rows(&self, parameter: &Parameter) -> Option<&RowTensor> {
        if let Gradient::Rows(rows, _) = self.find(parameter)? { Some(rows) } else { None }
    }

    /// Each parameter with its dense gradient, in the order of the cell's fields.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Parameter, &Tensor)> {
        self.entries.iter().map(|(parameter, gradient)| (parameter, gradient.dense()))
    }

    /// The number of parameters.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The `f32` Euclidean norm of all their elements together. If parameters are split, every rank must ask.
    #[track_caller]
    pub fn global_norm(&self) -> Tensor {
        operation("global_norm", &[], || Ok(self.total(|own| own.cast(DType::F32).square().sum_all())?.sqrt()))
    }

    /// Whether no element is NaN or infinite, as a `bool`.
    #[track_caller]
    pub fn all_finite(&self) -> Tensor {
        operation("all_finite", &[], || Ok(self.total(|own| (!own.is_finite().all_all()).cast(DType::F32))?.eq(0)))
    }

    /// Each times a number, or a tensor without axes.
    #[track_caller]
    #[must_use]
    pub fn scale(&self, factor: impl Operand) -> Self {
        self.map("scale", |own| Ok(own * &factor))
    }

    /// All scaled down alike, if their [`global_norm`](Self::global_norm) is above `max_norm`.
    #[doc(alias = "clip_grad_norm")]
    #[track_caller]
    #[must_use]
    pub fn clip_by_global_norm(&self, max_norm: impl Operand) -> Self {
        self.scale(operation("clip_by_global_norm", &[], || {
            let norm = self.global_norm();
            Ok(where_(&norm.gt(&max_norm), norm.recip() * check_bound(&max_norm)?, 1))
        }))
    }

    /// Each element brought within `-bound..=bound`.
    #[track_caller]
    #[must_use]
    pub fn clip_by_value(&self, bound: impl Operand) -> Self {
        self.map("clip_by_value", |own| Ok(-(-own.clamp_max(check_bound(&bound)?)).clamp_max(&bound)))
    }

    pub(crate) fn contains(&self, parameter: &Parameter) -> bool {
        self.find(parameter).is_some()
    }

    pub(crate) fn has_rows(&self) -> bool {
        self.entries.iter().any(|(_, gradient)| matches!(gradient, Gradient::Rows(..)))
    }

    pub(super) fn add(&mut self, parameter: Parameter, gradient: Gradient) {
        let position = *self.positions.entry(parameter.identity()).or_insert(self.entries.len());
        match self.entries.get_mut(position) {
            Some((_, sum)) => *sum = Gradient::Dense(sum.dense() + gradient.dense()),
            None => self.entries.push((parameter, gradient)),
        }
    }

    fn find(&self, parameter: &Parameter) -> Option<&Gradient> {
        self.positions.get(&parameter.identity()).map(|&position| &self.entries[position].1)
    }

    /// The sum of an `f32` figure of each gradient, and of each rank's part of one that is split.
    fn total(&self, figure: impl Fn(&Tensor) -> Tensor) -> crate::Result<Tensor> {
        let Some((_, first)) = self.entries.first() else { return Ok(Tensor::scalar(0f32)) };
        let figures = |are_split: bool| {
            let chosen = self.entries.iter().filter(|(parameter, _)| parameter.layout().is_some() == are_split);
            Vec::from_iter(chosen.map(|(_, own)| figure(own.elements()).to(first.elements().device())))
        };
        let (mut whole, split) = (figures(false), figures(true));
        if !split.is_empty() {
            whole.push(sum_parts(&stack(&split, 0).sum(0))?);
        }
        Ok(stack(&whole, 0).sum(0))
    }

    /// `change` keeps zeros.
    #[track_caller]
    fn map(&self, name: &'static str, change: impl Fn(&Tensor) -> crate::Result<Tensor>) -> Self {
        let mut all = Self::default();
        for (parameter, gradient) in &self.entries {
            let values = operation(name, &[gradient.elements()], || change(gradient.elements()));
            let changed = match gradient {
                Gradient::Dense(_) => Gradient::Dense(values),
                Gradient::Rows(rows, _) => Gradient::rows(RowTensor { values, ..rows.clone() }),
            };
            all.add(parameter.clone(), changed);
        }
        all
    }
}

fn check_bound<T: Operand>(bound: &T) -> crate::Result<&T> {
    if let crate::ops::Side::Number(number) = bound.side() {
        ensure!(number.to_f64() >= 0.0, Value, "the bound must be 0 or more, not {number}");
    }
    Ok(bound)
}

/// The gradients of a parameter that comes more than once are added.
impl FromIterator<(Parameter, Tensor)> for Gradients {
    fn from_iter<I: IntoIterator<Item = (Parameter, Tensor)>>(pairs: I) -> Self {
        let mut all = Self::default();
        pairs.into_iter().for_each(|(parameter, gradient)| all.add(parameter, Gradient::Dense(gradient)));
        all
    }
}

impl Argument for Gradient {
    fn walk(&self, walk: &mut Walk<'_>) {
        walk.key(&matches!(self, Self::Rows(..)));
        match self {
            Self::Dense(dense) => dense.walk(walk),
            Self::Rows(rows, _) => rows.walk(walk),
        }
    }
}

impl Argument for Gradients {
    fn walk(&self, walk: &mut Walk<'_>) {
        self.entries.walk(walk);
    }
}

impl Output for Gradient {
    fn take_apart(&self, parts: &mut Parts) {
        matches!(self, Self::Rows(..)).take_apart(parts);
        match self {
            Self::Dense(dense) => dense.take_apart(parts),
            Self::Rows(rows, _) => rows.take_apart(parts),
        }
    }

    fn put_together(parts: &mut Parts) -> Self {
        if bool::put_together(parts) {
            Self::rows(Output::put_together(parts))
        } else {
            Self::Dense(Output::put_together(parts))
        }
    }
}

impl Output for Gradients {
    fn take_apart(&self, parts: &mut Parts) {
        self.entries.take_apart(parts);
    }

    fn put_together(parts: &mut Parts) -> Self {
        let mut all = Self::default();
        Vec::put_together(parts).into_iter().for_each(|(parameter, gradient)| all.add(parameter, gradient));
        all
    }
}
