//! The values that parameters start at.

use crate::backend::Device;
use crate::dtype::{DType, Number};
use crate::error::{Result, ensure};
use crate::ir::{Op, Type};
use crate::ops::{self, Order, advance, drawing_from, normal_from, uniform_part};
use crate::shape::guards::{current_trace, pin};
use crate::shape::{IntoShape, Shard};
use crate::tensor::{Tensor, operation};
use std::f64::consts::{FRAC_2_SQRT_PI, SQRT_2};

/// MindSpore's initialisers. The fans of a shape `[outputs, inputs, kernel..]` are `inputs` and `outputs`, each times
/// the elements of the kernel.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// This number everywhere.
    Constant(f64),
    /// Uniform between this bound and its negative.
    Uniform(f64),
    /// Normal around 0, with this deviation.
    Normal(f64),
    /// As [`Normal`](Self::Normal), without what lies beyond two deviations.
    TruncatedNormal(f64),
    /// Uniform, with a deviation of this gain times `sqrt(2 / (fan in + fan out))`.
    XavierUniform(f64),
    /// Normal, with that deviation.
    XavierNormal(f64),
    /// Uniform, with a deviation of `sqrt(2 / fan)`, which suits a ReLU.
    HeUniform(Fan),
    /// Normal, with that deviation.
    HeNormal(Fan),
    /// Truncated normal, with a variance of this scale over the fan.
    VarianceScaling(f64, Fan),
    /// Orthonormal rows, or columns if those are fewer, times this gain. The axes after the first count as one.
    Orthogonal(f64),
    /// Ones on the diagonal of a matrix. For a convolution, at the centre of each kernel on it: MindSpore's `Dirac`.
    Identity,
    /// A normal matrix in which a share of each column is zero.
    Sparse {
        /// That share.
        sparsity: f64,
        /// The deviation of the rest.
        sigma: f64,
    },
}

/// Which fan an [`Init`] goes by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fan {
    /// The inputs of one output.
    In,
    /// The outputs of one input.
    Out,
    /// The mean of both.
    Average,
}

/// That of a standard normal distribution within two deviations.
const TRUNCATED_DEVIATION: f64 = 0.879_625_661_034_239_8;

/// An `f32` tensor of starting values. It takes its random numbers now, but computes its elements only when they are
/// first used, so a parameter that is loaded before that costs nothing.
///
/// ```
/// # use sporecast::prelude::*;
/// let scale = Parameter::new(nn::initializer(nn::Init::TruncatedNormal(0.02), [768]));
/// assert!(scale.value().abs().max_all().item::<f32>()? <= 0.04);
/// # Ok::<(), sporecast::Error>(())
/// ```
#[track_caller]
pub fn initializer(init: Init, shape: impl IntoShape) -> Tensor {
    let shape = shape.into_shape();
    operation("initializer", &[], || {
        let ty = Type { dtype: DType::F32, shape: shape.sizes()?.iter().map(|size| pin(size).into()).collect() };
        Op::Fill(Number::Float(0.0), ty.clone()).infer(&[])?;
        let shape = shape.to_vec();
        let draws = init.check(&shape)?;
        if current_trace().is_some() {
            return Ok(init.make(&shape, None));
        }
        let state = advance(draws);
        Ok(Tensor::lazy(ty, Device::default_device()?, move |part| drawing_from(state, || init.make(&shape, part)).0))
    })
}

impl Init {
    /// Gives the number of its draws.
    fn check(self, shape: &[usize]) -> Result<u64> {
        let (setting, ranks, draws) = match self {
            Self::Constant(_) => (0.0, 0..=usize::MAX, 0),
            Self::Uniform(number) | Self::TruncatedNormal(number) => (number, 0..=usize::MAX, 1),
            Self::Normal(float) => (float, 0..=usize::MAX, 2),
            Self::XavierUniform(number) | Self::VarianceScaling(number, _) => (number, 2..=usize::MAX, 1),
            Self::XavierNormal(number) | Self::Orthogonal(number) => (number, 2..=usize::MAX, 2),
            Self::HeUniform(_) => (0.0, 2..=usize::MAX, 1),
            Self::HeNormal(_) => (0.0, 2..=usize::MAX, 2),
            Self::Identity => (0.0, 2..=usize::MAX, 0),
            Self::Sparse { sparsity, sigma } => {
                ensure!((0.0..=1.0).contains(&sparsity), Value, "the sparsity must be from 0 to 1, not {sparsity}");
                (sigma, 2..=2, 3)
            }
        };
        ensure!(
            (0.0..f64::INFINITY).contains(&setting),
            Value,
            "the number in {self:?} must be finite and not negative"
        );
        ensure!(
            ranks.contains(&shape.len()),
            Shape,
            "{self:?} is for weights with outputs and inputs, not for {shape:?}"
        );
        Ok(draws)
    }

    fn make(self, shape: &[usize], part: Option<&Shard>) -> Tensor {
        let rand = || part.map_or_else(|| Tensor::rand(shape), |part| uniform_part(part).into());
        let (uniform, normal) = (|bound: f64| rand() * (2.0 * bound) - bound, || normal_from(rand));
        let truncated = || truncated_normal(&uniform(libm::erf(SQRT_2)));
        let fan = |fan: Fan| {
            let sides = [shape[1], shape[0]].map(|side| (side * shape[2..].iter().product::<usize>()).max(1) as f64);
            if fan == Fan::Average { sides[0].midpoint(sides[1]) } else { sides[usize::from(fan == Fan::Out)] }
        };
        match self {
            Self::Constant(value) => Tensor::full(part.map_or_else(|| shape.to_vec(), Shard::own_shape), value),
            Self::Uniform(bound) => uniform(bound),
            Self::Normal(sigma) => normal() * sigma,
            Self::TruncatedNormal(sigma) => truncated() * sigma,
            Self::XavierUniform(gain) => uniform(gain * (3.0 / fan(Fan::Average)).sqrt()),
            Self::XavierNormal(gain) => normal() * (gain / fan(Fan::Average).sqrt()),
            Self::HeUniform(mode) => uniform((6.0 / fan(mode)).sqrt()),
            Self::HeNormal(mode) => normal() * (2.0 / fan(mode)).sqrt(),
            Self::VarianceScaling(scale, mode) => truncated() * ((scale / fan(mode)).sqrt() / TRUNCATED_DEVIATION),
            // The elements of the others depend on one another, or on their places.
            _ if part.is_some() => part.into_iter().fold(self.make(shape, None), |whole, part| whole.shard_of(part)),
            Self::Orthogonal(gain) => {
                Tensor::from(orthonormal(&Tensor::randn(shape).flatten(1, -1))).reshape(shape) * gain
            }
            Self::Identity => {
                let diagonal = Tensor::arange(shape[0]).unsqueeze(1).eq(Tensor::arange(shape[1]));
                let centre = |ones: Tensor, &size: &usize| ones.unsqueeze(-1) & Tensor::arange(size).eq(size / 2);
                shape[2..].iter().fold(diagonal, centre).cast(DType::F32)
            }
            Self::Sparse { sparsity, sigma } => {
                let is_zero = Tensor::rand(shape).argsort(0, Order::Ascending).lt((sparsity * shape[0] as f64).ceil());
                ops::where_(&is_zero, 0, Tensor::randn(shape) * sigma)
            }
        }
    }
}

/// Inverts `erf` by Newton's method, which from 0 approaches the root from one side.
fn truncated_normal(wanted: &Tensor) -> Tensor {
    let step = |x: Tensor, _| &x + (wanted - x.erf()) * x.square().exp() / FRAC_2_SQRT_PI;
    ((0..5).fold(wanted / FRAC_2_SQRT_PI, step) * SQRT_2).clamp(-2, 2)
}

/// By the method of Gram and Schmidt, on the host and in `f64`.
fn orthonormal(matrix: &Tensor) -> Result<Tensor> {
    if matrix.dim(0) > matrix.dim(1) {
        return Ok(orthonormal(&matrix.t())?.t());
    }
    let (len, mut elements) =
        (matrix.dim(1).get().max(1), Vec::from_iter(matrix.to_vec::<f32>()?.into_iter().map(f64::from)));
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let mut rest = &mut elements[..];
    while let Some((row, later)) = rest.split_at_mut_checked(len) {
        let norm = dot(row, row).sqrt();
        row.iter_mut().for_each(|number| *number /= norm);
        for other in later.chunks_mut(len) {
            let share = dot(row, other);
            other.iter_mut().zip(&*row).for_each(|(number, unit)| *number -= share * unit);
        }
        rest = later;
    }
    Ok(Tensor::from_vec(elements.into_iter().map(|element| element as f32).collect(), matrix.shape()))
}
