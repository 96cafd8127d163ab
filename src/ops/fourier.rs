//! Fourier transforms. A complex tensor has a last axis of two: the real and the imaginary part.

use super::host::in_doubles;
use super::{Kernels, Operation, PadMode, TensorType, custom, require, stack};
use crate::error::{Result, ensure};
use crate::shape::{Axis, Dim};
use crate::tensor::{Tensor, operation};
use rustfft::num_complex::Complex;
use rustfft::{FftDirection, FftPlannerScalar};
use std::cell::RefCell;
use std::f64::consts::TAU;

/// Up to this length, a device without the kernel and an exported file multiply by the transform's matrix.
const MAX_MATRIX: usize = 4096;

/// The unscaled transform of `[.., length, 2]`.
#[derive(PartialEq)]
struct Fourier {
    is_inverse: bool,
}

impl Operation for Fourier {
    fn name(&self) -> &'static str {
        "fft"
    }

    fn infer(&self, operands: &[TensorType]) -> Result<Vec<TensorType>> {
        Ok(operands.to_vec())
    }

    fn kernels(&self) -> Kernels {
        /// The planner keeps every plan, so it is replaced once it has met so many elements in other lengths.
        const MAX_PLANNED: usize = 1 << 20;
        thread_local!(static PLANNER: RefCell<(FftPlannerScalar<f64>, [usize; 2])> = (FftPlannerScalar::new(), [0; 2]).into());
        let direction = if self.is_inverse { FftDirection::Inverse } else { FftDirection::Forward };
        in_doubles(move |shapes, operands| {
            let len = shapes[0][shapes[0].len() - 2];
            let plan = PLANNER.with_borrow_mut(|(planner, [latest, planned])| {
                *planned += if std::mem::replace(latest, len) == len { 0 } else { len };
                if *planned > MAX_PLANNED {
                    (*planner, *planned) = (FftPlannerScalar::new(), 0);
                }
                planner.plan_fft(len, direction)
            });
            let mut numbers = Vec::from_iter(operands[0].as_chunks().0.iter().map(|&[re, im]| Complex { re, im }));
            if !numbers.is_empty() {
                plan.process(&mut numbers);
            }
            Ok(vec![numbers.into_iter().flat_map(|number| [number.re, number.im]).collect()])
        })
    }

    fn decompose(&self, operands: &[Tensor]) -> Option<Vec<Tensor>> {
        let (x, len) = (&operands[0], operands[0].dim(-2));
        let positions = (len <= MAX_MATRIX).then(|| x.counting(len))?;
        let turns = (positions.unsqueeze(1) * &positions).remainder(len).cast(x.dtype()) / len;
        let angles = turns * if self.is_inverse { TAU } else { -TAU };
        let ([re, im], [cos, sin]) = ([0, 1].map(|part| x.select(-1, part)), [angles.cos(), angles.sin()]);
        Some(vec![stack(&[re.matmul(&cos) - im.matmul(&sin), re.matmul(&sin) + im.matmul(&cos)], -1)])
    }

    fn gradient(&self, _: &[Tensor], _: &[Tensor], gradients: &[Tensor]) -> Option<Vec<Tensor>> {
        Some(vec![Self { is_inverse: !self.is_inverse }.apply(&gradients[0]).into()])
    }

    fn batch(&self, operands: &[Tensor]) -> Option<Vec<Tensor>> {
        Some(vec![Self { ..*self }.apply(&operands[0]).into()])
    }

    fn flops(&self, operands: &[&[usize]]) -> u64 {
        let len = operands[0][operands[0].len() - 2];
        operands[0].iter().product::<usize>() as u64 * u64::from(len.max(1).ilog2()) * 5 / 2
    }
}

impl Fourier {
    fn apply(self, x: &Tensor) -> Result<Tensor> {
        Ok(custom(self, &[x])?.remove(0))
    }
}

/// The position of an axis of a complex tensor, where -1 is the one before the parts.
fn signal_axis(x: &Tensor, axis: impl Axis) -> Result<usize> {
    let is_complex = x.ty()?.rank() > 1 && x.dim(-1) == 2;
    ensure!(
        is_complex,
        Shape,
        "a complex tensor has a last axis of 2, unlike {}; for real numbers use `rfft`",
        x.shape()
    );
    crate::shape::resolve_axis(axis.index(), x.rank() - 1)
}

fn transform(x: &Tensor, axis: usize, is_inverse: bool) -> Result<Tensor> {
    ensure!(x.dim(axis) > 0, Shape, "a transform needs at least one element along its axis");
    x.in_full_precision(|x| {
        let result = Fourier { is_inverse }.apply(&x.transpose(axis, -2))?.transpose(axis, -2);
        Ok(if is_inverse { result / x.dim(axis) } else { result })
    })
}

impl Tensor {
    /// The discrete Fourier transform of a complex tensor, which has a last axis of two: the real and the imaginary part. `axis`
    /// does not count that one, so -1 is the axis before it.
    #[track_caller]
    pub fn fft(&self, axis: impl Axis) -> Tensor {
        operation("fft", &[self], || transform(self, signal_axis(self, axis)?, false))
    }

    /// Undoes [`fft`](Self::fft).
    #[track_caller]
    pub fn ifft(&self, axis: impl Axis) -> Tensor {
        operation("ifft", &[self], || transform(self, signal_axis(self, axis)?, true))
    }

    /// The [`fft`](Self::fft) of real numbers, without the negative frequencies: `len / 2 + 1` complex numbers.
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// let spectrum = Tensor::from([1.0f32, 0.0, -1.0, 0.0]).rfft(-1);
    /// assert!(spectrum.allclose(Tensor::from([[0.0f32, 0.0], [2.0, 0.0], [0.0, 0.0]]), 0.0, 1e-5)?);
    /// assert!(spectrum.irfft(-1, 4).allclose(Tensor::from([1.0f32, 0.0, -1.0, 0.0]), 0.0, 1e-5)?);
    /// # Ok::<(), sporecast::Error>(())
    /// ```
    #[track_caller]
    pub fn rfft(&self, axis: impl Axis) -> Tensor {
        operation("rfft", &[self], || {
            let axis = self.axis(axis)?.0;
            Ok(transform(&self.unsqueeze(-1).pad(&[(0, 1)], 0), axis, false)?.narrow(axis, 0, self.dim(axis) / 2 + 1))
        })
    }

    /// Undoes the [`rfft`](Self::rfft) of `len` numbers. Frequencies beyond theirs are dropped, and missing ones are 0.
    #[track_caller]
    pub fn irfft(&self, axis: impl Axis, len: impl Into<Dim>) -> Tensor {
        let len = len.into();
        operation("irfft", &[self], || {
            let axis = signal_axis(self, axis)?;
            ensure!(len > 0, Shape, "the length must be at least 1, not {len}");
            self.in_full_precision(|x| {
                let kept = x.dim(axis).min(len / 2 + 1);
                let spectrum = x.narrow(axis, 0, kept).pad_axis(axis, [0.into(), len - kept], 0);
                // The real part of a frequency's wave is that of its missing twin too.
                let bins = x.counting(len);
                let weights = (bins.gt(0) & (&bins * 2).lt(len)).cast(x.dtype()) + 1;
                let weights = weights.with_trailing_axes(x.rank().saturating_sub(axis + 1));
                Ok(transform(&(spectrum * weights), axis, true)?.select(-1, 0))
            })
        })
    }
}

/// The periodic Hann window of so many `f32`s.
#[track_caller]
pub fn hann_window(len: impl Into<Dim>) -> Tensor {
    let len = len.into();
    operation("hann_window", &[], || {
        let window = (Tensor::arange(len) * (TAU / 2.0) / len).sin().square();
        Ok(window + Tensor::from(len).eq(1))
    })
}

/// Settings for [`stft`] and [`istft`], with PyTorch's defaults.
#[derive(Clone, Debug)]
#[must_use]
pub struct StftOptions {
    n_fft: usize,
    hop_length: usize,
    window: Option<Tensor>,
    center: bool,
}

impl StftOptions {
    /// Frames of so many samples, which are a quarter of that apart, centred, and without a window.
    pub fn new(n_fft: usize) -> Self {
        Self { n_fft, hop_length: n_fft / 4, window: None, center: true }
    }

    /// The samples from one frame to the next.
    pub fn hop_length(self, hop_length: usize) -> Self {
        Self { hop_length, ..self }
    }

    /// A vector that multiplies each frame. A shorter one lies in its middle, between zeros.
    pub fn window(self, window: &Tensor) -> Self {
        Self { window: Some(window.clone()), ..self }
    }

    /// Whether the signal is reflected at both ends, so that frame `t` is centred on sample `t * hop_length`.
    pub fn center(self, center: bool) -> Self {
        Self { center, ..self }
    }

    fn whole_window(&self, x: &Tensor) -> Result<Tensor> {
        let Self { n_fft, hop_length, .. } = *self;
        ensure!(
            n_fft > 0 && hop_length > 0,
            Value,
            "`n_fft` and `hop_length` must be above 0, not {n_fft} and {hop_length}"
        );
        let Some(window) = &self.window else { return Ok(x.zeros_shaped(n_fft) + 1) };
        let fits = window.ty()?.rank() == 1 && window.dim(0) <= n_fft;
        ensure!(fits, Shape, "the window must be a vector of at most {n_fft} elements, not {}", window.shape());
        let spare = n_fft - window.dim(0);
        Ok(window.cast(x.dtype()).pad(&[(spare / 2, spare - spare / 2)], 0))
    }

    fn margin(&self) -> usize {
        if self.center { self.n_fft / 2 } else { 0 }
    }
}

/// The short-time Fourier transform of real signals `[.., samples]`, as complex `[.., n_fft / 2 + 1, frames, 2]`.
///
/// ```
/// # use sporecast::prelude::*;
/// let options = ops::StftOptions::new(400).hop_length(160).window(&ops::hann_window(400));
/// let power = ops::stft(&Tensor::randn([1600]), &options).square().sum(-1);
/// assert_eq!(power.shape().to_vec(), [201, 11]);
/// ```
#[track_caller]
pub fn stft(signals: &Tensor, options: &StftOptions) -> Tensor {
    operation("stft", &[signals], || {
        signals.in_full_precision(|x| {
            let (window, margin) = (options.whole_window(x)?, options.margin());
            let frames =
                x.pad_with(&[(margin, margin)], PadMode::Reflect).unfold(-1, options.n_fft, options.hop_length);
            Ok((frames * window).rfft(-1).transpose(-3, -2))
        })
    })
}

/// Undoes [`stft`], for signals of `len` samples. It is an error if the windows leave out a sample that a frame has.
#[track_caller]
pub fn istft(spectra: &Tensor, options: &StftOptions, len: impl Into<Dim>) -> Tensor {
    let len = len.into();
    operation("istft", &[spectra], || {
        spectra.in_full_precision(|x| {
            let (window, StftOptions { n_fft, hop_length, .. }) = (options.whole_window(x)?, options);
            x.axis(-3)?;
            ensure!(x.dim(-3) == n_fft / 2 + 1, Shape, "{} must have {} frequencies", x.shape(), n_fft / 2 + 1);
            let (frames, count) = (x.transpose(-3, -2).irfft(-1, *n_fft) * &window, x.dim(-2));
            let places = (x.counting(count) * *hop_length).unsqueeze(1) + x.counting(*n_fft);
            let covered = (count - 1) * *hop_length + *n_fft;
            let kept = len.min(covered - options.margin());
            let added = |frames: &Tensor| {
                let zeros = x.zeros_shaped([&frames.shape()[..frames.rank().saturating_sub(2)], &[covered]].concat());
                zeros.index_add(-1, &places, frames).narrow(-1, options.margin(), kept)
            };
            let weights = added(&window.square().broadcast_to(places.shape()));
            require(&weights.gt(1e-11), "the windows must overlap so that every sample has a weight")?;
            Ok((added(&frames) / weights).pad(&[(0, len - kept)], 0))
        })
    })
}
