//! Softmax and the normalisations. They compute in `f32` from half precision, and round once.

use super::heavy::{LogSoftmax, Normalize, RmsNormalize, Softmax, apply_wide, float_type};
use super::operand::expand;
use super::precision::Operations;
use super::range::Centred;
use crate::error::{Result, ensure};
use crate::shape::Axis;
use crate::shape::guards::{all_equal, show};
use crate::tensor::heavy::Definition;
use crate::tensor::{Tensor, operation};

impl Tensor {
    /// `exp(x) / sum(exp(x))` along an axis. It is finite for finite elements, and NaN where all are minus infinity.
    #[track_caller]
    pub fn softmax(&self, axis: impl Axis) -> Tensor {
        let x = &*self.autocast(Operations::Softmax);
        operation("softmax", &[x], || x.along(axis.index(), Softmax::default()))
    }

    /// The logarithm of [`softmax`](Self::softmax), without its underflow.
    #[track_caller]
    pub fn log_softmax(&self, axis: impl Axis) -> Tensor {
        let x = &*self.autocast(Operations::Softmax);
        operation("log_softmax", &[x], || x.along(axis.index(), LogSoftmax::default()))
    }

    /// Each row of the last axis with a mean of 0 and a variance of 1.
    pub(crate) fn normalized(&self, epsilon: f64) -> Result<Tensor> {
        check_epsilon(epsilon).and(self.axis(-1))?;
        Ok(apply_wide(Normalize { epsilon }, &[self])?.cast(float_type(self)))
    }

    fn along(&self, axis: i64, function: impl Definition) -> Result<Tensor> {
        if self.ty()?.rank() == 0 {
            return Ok(self.unsqueeze(0).along(axis, function)?.squeeze(0));
        }
        // The gradient is computed from the result, and needs its digits.
        Ok(apply_wide(function, &[&self.transpose(axis, -1)])?.cast(float_type(self)).transpose(axis, -1))
    }
}

fn check_epsilon(epsilon: f64) -> Result<()> {
    ensure!(epsilon >= 0.0, Value, "epsilon must be 0 or more, not {epsilon}");
    Ok(())
}

/// Applies `normalize` to the last axes of `x`, those that `gamma` has, merged into one, and scales by `gamma`.
fn scaled(x: &Tensor, gamma: &Tensor, normalize: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let (shape, sizes) = (&x.ty()?.shape, &gamma.ty()?.shape);
    let first = shape.len().saturating_sub(sizes.len());
    let fits = !sizes.is_empty() && all_equal(&shape[first..], sizes);
    ensure!(fits, Shape, "the shape {} must end in gamma's, {}", show(shape), show(sizes));
    let normal = normalize(&x.flatten(first, -1))?.reshaped(shape.clone())?;
    Ok(&normal * gamma.cast(normal.dtype()))
}

/// `(x - mean) / sqrt(variance + epsilon) * gamma + beta`, over the last axes of `x`: those that `gamma` has.
#[track_caller]
pub fn layer_norm(x: &Tensor, gamma: &Tensor, beta: &Tensor, epsilon: f64) -> Tensor {
    let x = &*x.autocast(Operations::Norm);
    operation("layer_norm", &[x, gamma, beta], || {
        check_epsilon(epsilon)?;
        let y = scaled(x, gamma, |rows| apply_wide(Normalize { epsilon }, &[rows]))?;
        Ok((&y + expand(beta, &gamma.ty()?.shape)?.cast(y.dtype())).cast(float_type(x)))
    })
}

/// `x / sqrt(mean(x * x) + epsilon) * gamma`, over the last axes of `x`: those that `gamma` has.
#[track_caller]
pub fn rms_norm(x: &Tensor, gamma: &Tensor, epsilon: f64) -> Tensor {
    let x = &*x.autocast(Operations::Norm);
    operation("rms_norm", &[x, gamma], || {
        check_epsilon(epsilon)?;
        Ok(scaled(x, gamma, |rows| apply_wide(RmsNormalize { epsilon }, &[rows]))?.cast(float_type(x)))
    })
}

/// `(x - mean) / sqrt(variance + epsilon) * gamma + beta`, where those four have one element for each channel, which
/// is axis 1 of `x`.
#[track_caller]
pub fn batch_norm(x: &Tensor, mean: &Tensor, variance: &Tensor, gamma: &Tensor, beta: &Tensor, epsilon: f64) -> Tensor {
    let x = &*x.autocast(Operations::Norm);
    operation("batch_norm", &[x, mean, variance, gamma, beta], || {
        check_epsilon(epsilon)?;
        check_channels(x, &[mean, variance, gamma, beta])?;
        x.in_full_precision(|x| {
            let spread = |tensor: &Tensor| tensor.by_channel(x);
            Ok((x - spread(mean)) * (spread(gamma) * (spread(variance) + epsilon).rsqrt()) + spread(beta))
        })
    })
}

/// As [`batch_norm`] with the batch's own mean and variance, which it gives too. `x` is `f32` or `f64`.
pub(crate) fn normalize_batch(
    x: &Tensor,
    gamma: &Tensor,
    beta: &Tensor,
    epsilon: f64,
) -> Result<(Tensor, [Tensor; 2])> {
    check_epsilon(epsilon)?;
    check_channels(x, &[gamma, beta])?;
    let axes = Vec::from_iter((0..x.rank()).filter(|&axis| axis != 1));
    let centred = Centred::new(x, &axes, epsilon);
    let variance = centred.variance(&axes, 0);
    let y = &centred.deviations * (gamma.by_channel(x) * centred.scale(&variance, epsilon)) + beta.by_channel(x);
    let statistics = [centred.mean, variance / &centred.factor / &centred.factor];
    Ok((y.into_checked()?, statistics.map(|statistic| statistic.flatten(0, -1))))
}

/// As [`layer_norm`], over each of so many groups of channels of `[batch, channels, ..]` and all the axes after them.
/// `gamma` and `beta` have one element for each channel.
#[track_caller]
pub fn group_norm(x: &Tensor, groups: usize, gamma: &Tensor, beta: &Tensor, epsilon: f64) -> Tensor {
    let x = &*x.autocast(Operations::Norm);
    operation("group_norm", &[x, gamma, beta], || {
        check_epsilon(epsilon)?;
        check_channels(x, &[gamma, beta])?;
        let channels = x.dim(1);
        ensure!(groups > 0 && channels % groups == 0, Shape, "{channels} channels do not divide into {groups} groups");
        let group = x.shape()[2..].iter().fold(channels / groups, |len, &size| len * size);
        let normal = apply_wide(Normalize { epsilon }, &[&x.reshape((x.dim(0), groups, group))])?.reshape(x.shape());
        Ok((&normal * gamma.by_channel(&normal) + beta.by_channel(&normal)).cast(float_type(x)))
    })
}

fn check_channels(x: &Tensor, vectors: &[&Tensor]) -> Result<()> {
    let channels = [x.axis(1)?.1];
    vectors.iter().try_for_each(|vector| {
        let shape = &vector.ty()?.shape;
        let (fits, text) = (all_equal(shape, &channels), show(shape));
        ensure!(fits, Shape, "the input has {} channels, but the statistics or weights are {text}", channels[0]);
        Ok(())
    })
}

impl Tensor {
    /// This vector along axis 1 of `x`, and in its type.
    pub(crate) fn by_channel(&self, x: &Tensor) -> Tensor {
        self.cast(x.dtype()).with_trailing_axes(x.rank().saturating_sub(2))
    }
}
