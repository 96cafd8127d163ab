//! The usual transforms of images `[.., channels, height, width]`, as torchvision defines them.
//!
//! A random one draws once for each call, so apply it to single images, before [`batch`](super::Dataset::batch).
//!
//! ```
//! # use sporecast::prelude::*;
//! use data::vision;
//!
//! let pixels = Tensor::zeros([10, 40, 60, 3]).cast(DType::U8);
//! let set = data::Dataset::from_tensors(pixels).shuffle(7).parallel_map(2, |pixels| {
//!     let image = vision::random_resized_crop(&vision::to_tensor(&pixels), 32, 0.08..=1.0);
//!     vision::normalize(&vision::random_horizontal_flip(&image, 0.5), &[0.5; 3], &[0.25; 3])
//! });
//! assert_eq!(set.batch(4).epoch(0).next().unwrap()?.shape().to_vec(), [4, 3, 32, 32]);
//! # Ok::<(), sporecast::Error>(())
//! ```

use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ops::resample::{Filter, split};
use crate::ops::{Pair, stack};
use crate::shape::Dim;
use crate::tensor::{Tensor, operation};
use std::ops::RangeInclusive;

/// Numbers that are uniform in [0, 1).
fn draws<const N: usize>() -> Result<[f64; N]> {
    let numbers = Tensor::rand([N]).to_vec::<f32>()?;
    Ok(std::array::from_fn(|index| numbers[index].into()))
}

fn sides(image: &Tensor) -> Result<[Dim; 2]> {
    ensure!(image.ty()?.rank() >= 3, Shape, "an image must be [.., channels, height, width], not {}", image.shape());
    Ok([image.dim(-2), image.dim(-1)])
}

/// Makes `u8` pixels `[.., height, width, channels]`, as decoders give them, into `f32` images from 0 to 1.
#[track_caller]
pub fn to_tensor(pixels: &Tensor) -> Tensor {
    operation("to_tensor", &[pixels], || {
        ensure!(pixels.dtype() == DType::U8, DType, "the pixels must be u8, not {}", pixels.dtype());
        Ok(pixels.transpose(-1, -3).transpose(-1, -2).cast(DType::F32) / 255)
    })
}

/// Subtracts each channel's mean, and divides by its deviation.
#[track_caller]
pub fn normalize(image: &Tensor, mean: &[f32], std: &[f32]) -> Tensor {
    operation("normalize", &[image], || {
        let channels = sides(image).map(|_| image.dim(-3))?;
        ensure!(image.dtype().is_float(), DType, "the image must be of floats, not {}; use `to_tensor`", image.dtype());
        let fits = [mean, std].iter().all(|numbers| numbers.len() == 1 || channels == numbers.len());
        ensure!(
            fits,
            Shape,
            "there must be a mean and a deviation for each of the {channels} channels, or one for all"
        );
        ensure!(std.iter().all(|&deviation| deviation > 0.0), Value, "the deviations must be above 0, not {std:?}");
        let [mean, std] = [mean, std].map(|numbers| Tensor::from_slice(numbers, [-1, 1, 1]).to(image.device()));
        image.in_full_precision(|image| Ok((image - mean) / std))
    })
}

/// To this height and width, bilinearly and without aliasing. Integers are rounded.
#[track_caller]
pub fn resize(image: &Tensor, size: impl Pair) -> Tensor {
    operation("resize", &[image], || resized(image, size.pair().map(Dim::from)))
}

/// As [`resize`], so that the shorter side has this size and the proportions stay.
#[track_caller]
pub fn resize_shorter(image: &Tensor, size: usize) -> Tensor {
    operation("resize_shorter", &[image], || {
        let [height, width] = sides(image)?;
        resized(image, [height, width].map(|side| side * size / height.min(width)))
    })
}

fn resized(image: &Tensor, sizes: [Dim; 2]) -> Result<Tensor> {
    let (old, dtype) = (sides(image)?, image.dtype().dequantized());
    ensure!(old.iter().chain(&sizes).all(|&side| side > 0), Shape, "cannot resize from {old:?} to {sizes:?}");
    let mut x = image.cast(if dtype == DType::F64 { dtype } else { DType::F32 });
    for (axis, (old, new)) in (image.rank() - 2..).zip(old.into_iter().zip(sizes)) {
        let filter = Filter { cubic: None, antialias: Some([new, old]), excludes_outside: true };
        x = filter.apply(&x, axis, split(&((x.counting(new) * 2 + 1) * old - new), new * 2, &x));
    }
    Ok(if dtype.is_float() { x } else { x.round() }.cast(dtype))
}

/// The middle of the image. Zeros surround one that is too small.
#[track_caller]
pub fn center_crop(image: &Tensor, size: impl Pair) -> Tensor {
    operation("center_crop", &[image], || {
        let crop = |x: Tensor, (axis, (old, new)): (usize, (Dim, usize))| {
            let (missing, spare) = ((new - old).max(0), (old - new).max(0));
            // A half goes to the even neighbour.
            let start = (spare + spare / 2 % 2) / 2;
            x.pad_axis(axis, [missing / 2, missing - missing / 2], 0).narrow(axis, start, new)
        };
        let sizes = sides(image)?.into_iter().zip(size.pair());
        Ok((image.rank() - 2..).zip(sizes).fold(image.clone(), crop))
    })
}

/// A part at a random place, after so many zeros have been put on every side.
#[track_caller]
pub fn random_crop(image: &Tensor, size: impl Pair, padding: usize) -> Tensor {
    operation("random_crop", &[image], || {
        let padded = image.pad(&[(padding, padding); 2], 0);
        crop_at(&padded, size.pair(), draws()?)
    })
}

/// `places` are shares of the room that the part has.
fn crop_at(image: &Tensor, size: [usize; 2], places: [f64; 2]) -> Result<Tensor> {
    let sides = sides(image)?.map(Dim::get);
    ensure!(size[0] <= sides[0] && size[1] <= sides[1], Shape, "a part of {size:?} does not fit in {sides:?}");
    let [top, left] = [0, 1].map(|at| (places[at] * (sides[at] - size[at] + 1) as f64) as usize);
    Ok(image.narrow(-2, top, size[0]).narrow(-1, left, size[1]))
}

/// A random part, resized. It has this share of the area, and proportions from 3:4 to 4:3.
#[track_caller]
pub fn random_resized_crop(image: &Tensor, size: impl Pair, scale: RangeInclusive<f64>) -> Tensor {
    const WIDEST: f64 = 4.0 / 3.0;
    operation("random_resized_crop", &[image], || {
        let ([height, width], (low, high)) = (sides(image)?.map(|side| side.get() as f64), scale.into_inner());
        ensure!(
            0.0 < low && low <= high,
            Value,
            "the shares of the area must be above 0 and ascend, not {low} to {high}"
        );
        let tries = draws::<20>()?;
        let parts = tries.as_chunks().0.iter().map(|&[share, shape]| {
            let (area, ratio) = (height * width * (low + share * (high - low)), WIDEST.powf(2.0 * shape - 1.0));
            [area / ratio, area * ratio].map(|square| square.sqrt().round())
        });
        let found =
            parts.into_iter().find(|part| (1.0..=height).contains(&part[0]) && (1.0..=width).contains(&part[1]));
        let largest = [height.min((width * WIDEST).round()), width.min((height * WIDEST).round())];
        let (part, places) = if let Some(part) = found { (part, draws()?) } else { (largest, [0.5; 2]) };
        resized(&crop_at(image, part.map(|side| side as usize), places)?, size.pair().map(Dim::from))
    })
}

#[track_caller]
fn random_flip(name: &'static str, image: &Tensor, axis: i32, p: f64) -> Tensor {
    operation(name, &[image], || {
        sides(image)?;
        ensure!((0.0..=1.0).contains(&p), Value, "the probability must be from 0 to 1, not {p}");
        Ok(if draws::<1>()?[0] < p { image.flip(axis) } else { image.clone() })
    })
}

/// Swaps left and right, with the probability `p`.
#[track_caller]
pub fn random_horizontal_flip(image: &Tensor, p: f64) -> Tensor {
    random_flip("random_horizontal_flip", image, -1, p)
}

/// Swaps top and bottom, with the probability `p`.
#[track_caller]
pub fn random_vertical_flip(image: &Tensor, p: f64) -> Tensor {
    random_flip("random_vertical_flip", image, -2, p)
}

/// Turns the image about its centre by a random angle of at most so many degrees either way. Each pixel is the nearest one, and the
/// corners become 0.
#[track_caller]
pub fn random_rotation(image: &Tensor, degrees: f64) -> Tensor {
    operation("random_rotation", &[image], || {
        ensure!(degrees.is_finite(), Value, "the angle must be finite, not {degrees}");
        let (sin, cos) = ((2.0 * draws::<1>()?[0] - 1.0) * degrees).to_radians().sin_cos();
        let [height, width] = sides(image)?;
        let centre = |side: Dim| (side.get() as f64 - 1.0) / 2.0;
        let (y, x) = ((image.counting(height) - centre(height)).unsqueeze(1), image.counting(width) - centre(width));
        let places = [(&y * cos + &x * sin + centre(height), height), (x * cos - y * sin + centre(width), width)];
        let [rows, columns] = places.map(|(places, side)| (places.round().cast(DType::I64) + 1).clamp(0, side + 1));
        Ok(image.pad(&[(1, 1); 2], 0).flatten(-2, -1).index_select(-1, &(rows * (width + 2) + columns)))
    })
}

/// The brightness of red, green and blue, as one channel.
#[track_caller]
pub fn grayscale(image: &Tensor) -> Tensor {
    operation("grayscale", &[image], || {
        ensure!(
            sides(image).map(|_| image.dim(-3))? == 3,
            Shape,
            "the image must have 3 channels, not {}",
            image.dim(-3)
        );
        let terms = [(0, 0.2989), (1, 0.587), (2, 0.114)]
            .map(|(channel, share)| image.narrow(-3, channel, 1).widened() * share);
        Ok(stack(&terms, 0).sum(0).cast(image.dtype().dequantized()))
    })
}

/// Multiplies the brightness, the contrast and the saturation of an image from 0 to 1, in that order, each by a random factor that is
/// at most so far from 1.
#[track_caller]
pub fn color_jitter(image: &Tensor, brightness: f64, contrast: f64, saturation: f64) -> Tensor {
    operation("color_jitter", &[image], || {
        let (spreads, numbers) = ([brightness, contrast, saturation], draws::<3>()?);
        ensure!(
            spreads.iter().all(|spread| (0.0..f64::INFINITY).contains(spread)),
            Value,
            "{spreads:?} must be 0 or more"
        );
        ensure!(image.dtype().is_float(), DType, "the image must be of floats, not {}; use `to_tensor`", image.dtype());
        let factors = [0, 1, 2].map(|at| 1.0 + spreads[at] - numbers[at] * (spreads[at] + spreads[at].min(1.0)));
        let is_grey = sides(image).map(|_| image.dim(-3) == 1)?;
        let grey = |x: &Tensor| if is_grey { x.clone() } else { grayscale(x) };
        let bright = (image * factors[0]).clamp(0, 1);
        let sharp = grey(&bright).mean_keepdim([-2, -1]).lerp(&bright, factors[1]).clamp(0, 1);
        Ok(grey(&sharp).lerp(&sharp, factors[2]).clamp(0, 1))
    })
}
