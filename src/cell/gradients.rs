//! The gradients of a cell's parameters.

use super::{Argument, Output, Parameter, Parts, Walk};
use crate::dtype::DType;
use crate::error::ensure;
use crate::ops::split::sum_parts;
use crate::ops::{Operand, concat, largest_magnitude, range_factor, scaled_squares, stack, where_};
use crate::shape::guards::{TraceId, current_trace};
use crate::shape::{ProcessGroup, Shard};
use crate::sparse::RowTensor;
use crate::tensor::{Tensor, operation, operation_with};
use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;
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
    /// By the identities of the parameters.
    entries: IndexMap<usize, Entry, FxBuildHasher>,
    batch_weight: BatchWeight,
    /// The stages of a pipeline, if the other ranks among them have the model's other gradients.
    pub(crate) stages: Option<ProcessGroup>,
}

/// A gradient with a condition, a `bool`, is zeros and counts as absent unless that is true.
type Entry = (Parameter, Gradient, Option<Tensor>);

/// How much a batch counts among those whose gradients are accumulated.
#[derive(Clone, Debug, Default, crate::Argument, crate::Output)]
pub(crate) enum BatchWeight {
    /// As much as each of the others.
    #[default]
    Unknown,
    /// Its loss is a sum over this divisor.
    Mean(Tensor),
    /// Its loss is a sum, so the gradients are added.
    Sum,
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
        self.entries.values().map(|(parameter, gradient, _)| (parameter, gradient.dense()))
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
        operation("global_norm", &[], || self.scaled_norm().map(|(unit, norm)| (unit * norm).cast(DType::F32)))
    }

    /// Whether no element is NaN or infinite, as a `bool`.
    #[track_caller]
    pub fn all_finite(&self) -> Tensor {
        operation("all_finite", &[], || {
            Ok(self
                .figures(|tensor| (!tensor.is_finite().all_all()).cast(DType::F32), Tensor::sum_keepdim)?
                .sum(0)
                .eq(0))
        })
    }

    /// Each times a number, or a tensor without axes. Half precision becomes `f32`.
    #[track_caller]
    #[must_use]
    pub fn scale(&self, factor: impl Operand) -> Self {
        self.map("scale", |tensor| Ok(tensor.widened() * &factor))
    }

    /// All scaled down alike, if their [`global_norm`](Self::global_norm) is above `max_norm`.
    #[doc(alias = "clip_grad_norm")]
    #[track_caller]
    #[must_use]
    pub fn clip_by_global_norm(&self, max_norm: impl Operand) -> Self {
        // Neither the norm nor the one factor that would do need be within the type's range.
        let factors = operation_with("clip_by_global_norm", &[], || {
            let (unit, norm) = self.scaled_norm()?;
            let clips = (&unit * &norm).gt(check_bound(&max_norm)?);
            Ok([where_(&clips, unit.recip(), 1), where_(&clips, norm.recip() * &max_norm, 1)])
        });
        self.map("clip_by_global_norm", |gradient| {
            let [first, second] = factors.clone()?;
            Ok(gradient.widened() * first * second)
        })
    }

    /// Each element brought within `-bound..=bound`.
    #[track_caller]
    #[must_use]
    pub fn clip_by_value(&self, bound: impl Operand) -> Self {
        self.map("clip_by_value", |tensor| Ok(-(-tensor.clamp_max(check_bound(&bound)?)).clamp_max(&bound)))
    }

    /// The same, of a batch that counts so much when [`Accumulate`](crate::optim::Accumulate) adds it to others.
    ///
    /// A gradient call finds that weight by itself if the loss is a mean: one of the library's, or any sum divided by a
    /// count, scaled or with other terms added. Of several means, the first that data has gone into counts. Otherwise all
    /// batches count alike, as they do for a sum, for a mean that is taken inside control flow or `recompute`, and for
    /// gradients that have been collected from pairs.
    #[track_caller]
    #[must_use]
    pub fn weighted(self, weight: impl Operand) -> Self {
        self.with_batch_weight(BatchWeight::Mean(Tensor::full([], weight)))
    }

    pub(crate) fn with_batch_weight(self, batch_weight: BatchWeight) -> Self {
        Self { batch_weight, ..self }
    }

    pub(crate) fn batch_weight(&self) -> &BatchWeight {
        &self.batch_weight
    }

    /// What must be true for the parameter's gradient to count, if that is not certain.
    pub(crate) fn condition(&self, parameter: &Parameter) -> Option<&Tensor> {
        self.entries.get(&parameter.identity())?.2.as_ref()
    }

    /// For one sparse parameter, from rows that may repeat.
    pub(crate) fn of_rows(parameter: &Parameter, indices: Tensor, rows: Tensor) -> crate::Result<Self> {
        let mut all = Self::default();
        all.add(parameter.clone(), Gradient::rows(RowTensor::of(&parameter.value(), indices, rows)?.merged()));
        Ok(all)
    }

    /// Adds the gradient of a parameter that has none yet.
    pub(crate) fn add_if(&mut self, parameter: Parameter, gradient: Tensor, condition: Option<Tensor>) {
        self.push((parameter, Gradient::Dense(gradient), condition));
    }

    fn push(&mut self, entry: Entry) {
        self.entries.insert(entry.0.identity(), entry);
    }

    pub(crate) fn contains(&self, parameter: &Parameter) -> bool {
        self.find(parameter).is_some()
    }

    pub(crate) fn has_rows(&self) -> bool {
        self.entries.values().any(|(_, gradient, _)| matches!(gradient, Gradient::Rows(..)))
    }

    pub(super) fn add(&mut self, parameter: Parameter, gradient: Gradient) {
        let Some((_, sum, _)) = self.entries.get_mut(&parameter.identity()) else {
            return self.push((parameter, gradient, None));
        };
        *sum = Gradient::Dense(operation("Gradients", &[], || Ok(sum.dense().widened() + gradient.dense().widened())));
    }

    fn find(&self, parameter: &Parameter) -> Option<&Gradient> {
        self.entries.get(&parameter.identity()).map(|(_, gradient, _)| gradient)
    }

    /// A power of two, and the global norm in units of that, which neither overflows nor vanishes.
    fn scaled_norm(&self) -> crate::Result<(Tensor, Tensor)> {
        let largest = self.figures(|gradient| largest_magnitude(&gradient.widened()), Tensor::max_keepdim)?.max(0);
        let factor = range_factor(&largest, 0.0);
        let squares = self.figures(
            |gradient| scaled_squares(&gradient.widened(), &factor.to(gradient.device())),
            Tensor::sum_keepdim,
        )?;
        Ok((factor.recip(), squares.sum(0).sqrt()))
    }

    /// A vector of one figure of each gradient, and of each rank's part of one that is split.
    fn figures(
        &self,
        figure: impl Fn(&Tensor) -> Tensor,
        combine: fn(&Tensor, usize) -> Tensor,
    ) -> crate::Result<Tensor> {
        let device = self.entries.values().next().map(|(_, first, _)| first.elements().device());
        let mut by_groups = IndexMap::<Vec<ProcessGroup>, Vec<Tensor>>::new();
        for ((parameter, gradient, _), device) in self.entries.values().zip(device.into_iter().cycle()) {
            let groups = parameter.layout().into_iter().flat_map(Shard::splits).map(|shard| shard.group);
            by_groups.entry(groups.collect()).or_default().push(figure(gradient.elements()).to(device));
        }
        let of_all_ranks = |tensor: Tensor, group: &ProcessGroup| {
            let (before, len) = (group.rank(), tensor.dim(0));
            sum_parts(*group, &tensor.pad(&[(len * before, len * (group.size() - 1 - before))], 0))
        };
        let vectors = by_groups.iter().map(|(groups, figures)| groups.iter().try_fold(stack(figures, 0), of_all_ranks));
        let vectors = vectors.collect::<crate::Result<Vec<_>>>()?;
        let all = if vectors.is_empty() { Tensor::zeros([1]) } else { concat(&vectors, 0) };
        // Stages have different numbers of figures, so each combines its own first.
        self.stages.iter().try_fold(all, |all, group| of_all_ranks(combine(&all, 0), group))
    }

    /// `change` keeps zeros.
    #[track_caller]
    fn map(&self, name: &'static str, change: impl Fn(&Tensor) -> crate::Result<Tensor>) -> Self {
        let mut all =
            Self { entries: IndexMap::default(), batch_weight: self.batch_weight.clone(), stages: self.stages };
        for (parameter, gradient, condition) in self.entries.values() {
            let values = operation(name, &[gradient.elements()], || change(gradient.elements()));
            let changed = match gradient {
                Gradient::Dense(_) => Gradient::Dense(values),
                Gradient::Rows(rows, _) => Gradient::rows(RowTensor { values, ..rows.clone() }),
            };
            all.push((parameter.clone(), changed, condition.clone()));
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
        walk.key(&self.len());
        self.entries.values().enumerate().for_each(|(index, entry)| walk.field(index, entry));
        self.batch_weight.walk(walk);
        walk.key(&self.stages);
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
        self.len().take_apart(parts);
        self.entries.values().for_each(|entry| entry.take_apart(parts));
        self.batch_weight.take_apart(parts);
        ProcessGroup::to_word(self.stages).take_apart(parts);
    }

    fn put_together(parts: &mut Parts) -> Self {
        let mut all = Self::default();
        (0..usize::put_together(parts)).for_each(|_| all.push(Entry::put_together(parts)));
        Self {
            batch_weight: Output::put_together(parts),
            stages: ProcessGroup::from_word(u64::put_together(parts)),
            ..all
        }
    }
}

impl Argument for ProcessGroup {
    fn walk(&self, walk: &mut Walk<'_>) {
        walk.key(self);
    }
}
