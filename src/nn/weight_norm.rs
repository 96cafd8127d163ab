//! Layers whose weight is normalised before each call.

use super::Construct;
use crate::cell::state::with_values;
use crate::error::{Result, ensure};
use crate::tensor::{Tensor, operation};
use crate::{Cell, CellSettings, Mode, Parameter};

/// A weight as a matrix with a row for each position of its first axis.
fn rows(weight: &Parameter) -> Result<Tensor> {
    ensure!(weight.layout().is_none(), Value, "a split weight cannot be normalised");
    weight.value().widened().unsqueeze(-1).flatten(1, -1).into_checked()
}

/// Calls a layer as though its weight had these rows.
fn call_with(layer: &impl Construct, weight: &Parameter, rows: Tensor, x: &Tensor) -> Result<Tensor> {
    let old = weight.value();
    with_values([(weight, rows.reshape(old.shape()).cast(old.dtype().dequantized()).into_checked()?)], || {
        Ok(layer.call(x))
    })
}

/// Weight normalisation: each row of a layer's weight gives only a direction, and its length is a parameter of its own.
///
/// ```
/// # use sporecast::prelude::*;
/// let conv = nn::WeightNorm::new(nn::Conv1d::new(8, 16, 3), |conv| &conv.weight);
/// assert_eq!(conv.get_parameters().names(), ["layer.weight", "weight_g"]);
/// ```
#[derive(Cell, Clone, Debug)]
#[must_use]
pub struct WeightNorm<L: Construct> {
    /// The layer. Its weight is what PyTorch saves as `weight_v`.
    pub layer: L,
    /// The length of each row, with as many axes as the weight.
    pub weight_g: Parameter,
    #[cell(skip)]
    weight: fn(&L) -> &Parameter,
    settings: CellSettings,
}

impl<L: Construct> WeightNorm<L> {
    /// `weight` picks the parameter. At first the layer computes what it did before.
    #[track_caller]
    pub fn new(layer: L, weight: fn(&L) -> &Parameter) -> Self {
        let value = weight(&layer).value();
        let lengths = operation("WeightNorm::new", &[&value], || {
            let lengths = rows(weight(&layer))?.norm(1).cast(value.dtype().dequantized());
            Ok(lengths.with_trailing_axes(value.rank().saturating_sub(1)))
        });
        Self { layer, weight_g: Parameter::new(lengths), weight, settings: CellSettings::new() }
    }
}

impl<L: Construct> Construct for WeightNorm<L> {
    #[track_caller]
    fn construct(&self, x: &Tensor) -> Tensor {
        operation("WeightNorm", &[x], || {
            let weight = (self.weight)(&self.layer);
            let directions = rows(weight)?;
            let factors = self.weight_g.value().widened().reshape([-1, 1]) / directions.norm_keepdim(1);
            call_with(&self.layer, weight, directions * factors, x)
        })
    }
}

/// Spectral normalisation: a layer's weight is divided by its largest singular value. Each call in training refines the estimate
/// of that by one step of the power method.
#[derive(Cell, Clone, Debug)]
#[must_use]
pub struct SpectralNorm<L: Construct> {
    /// The layer. Its weight is what PyTorch saves as `weight_orig`.
    pub layer: L,
    /// The estimate of the left singular vector, which is not trained.
    pub weight_u: Parameter,
    /// That of the right one.
    pub weight_v: Parameter,
    #[cell(skip)]
    weight: fn(&L) -> &Parameter,
    mode: Mode,
    settings: CellSettings,
}

/// One step of the power method from `u`, to the next `u` and `v`.
fn refined(rows: &Tensor, u: &Tensor) -> [Tensor; 2] {
    let unit = |x: Tensor| &x / x.norm_all().clamp_min(1e-12);
    let v = unit((rows * u.unsqueeze(1)).sum(0));
    [unit((rows * &v).sum(1)), v]
}

impl<L: Construct> SpectralNorm<L> {
    /// `weight` picks the parameter. The estimates start from 15 steps.
    #[track_caller]
    pub fn new(layer: L, weight: fn(&L) -> &Parameter) -> Self {
        let rows = operation("SpectralNorm::new", &[], || rows(weight(&layer)));
        let first = refined(&rows, &rows.select(1, 0).randn_like());
        let [weight_u, weight_v] = (1..15).fold(first, |[u, _], _| refined(&rows, &u)).map(Parameter::frozen);
        Self { layer, weight_u, weight_v, weight, mode: Mode::default(), settings: CellSettings::new() }
    }
}

impl<L: Construct> Construct for SpectralNorm<L> {
    #[track_caller]
    fn construct(&self, x: &Tensor) -> Tensor {
        operation("SpectralNorm", &[x], || {
            let (weight, vectors) = ((self.weight)(&self.layer), [&self.weight_u, &self.weight_v]);
            let rows = rows(weight)?;
            if self.mode.is_training() {
                let next = refined(&rows.stop_gradient(), &self.weight_u.value());
                vectors.iter().zip(next).try_for_each(|(old, new)| old.assign(&new.cast(old.value().dtype())))?;
            }
            let [u, v] = vectors.map(|vector| vector.value().stop_gradient());
            call_with(&self.layer, weight, &rows / ((&rows * v).sum(1) * u).sum_all(), x)
        })
    }
}
