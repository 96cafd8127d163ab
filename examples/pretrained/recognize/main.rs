//! The five likeliest ImageNet classes of a JPEG or PNG file, by ResNet-18.
//!
//! `cargo run --release --example recognize -- photo.jpg`

mod classifier;
#[path = "../hub.rs"]
mod hub;
#[path = "../../models/resnet.rs"]
mod resnet;

use clap::Parser;
use image::{DynamicImage, ImageDecoder, ImageReader, ImageResult, imageops::FilterType};
use sporecast::Error;
use sporecast::prelude::*;
use std::path::{Path, PathBuf};

#[derive(Parser)]
struct Arguments {
    image: PathBuf,
    /// A name on the Hugging Face Hub, or a folder.
    #[arg(long, default_value = classifier::MODEL)]
    model: String,
    /// A file with the name of each class on a line. Without it, classes are shown by number.
    #[arg(long)]
    labels: Option<PathBuf>,
}

/// The middle 95% of the largest square, upright and 224 pixels wide, as the weights were evaluated.
fn pixels(path: &Path) -> ImageResult<Vec<u8>> {
    let mut decoder = ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
    let (orientation, mut image) = (decoder.orientation()?, DynamicImage::from_decoder(decoder)?);
    image.apply_orientation(orientation);
    Ok(image.resize_to_fill(235, 235, FilterType::CatmullRom).crop(6, 6, 224, 224).into_rgb8().into_raw())
}

fn main() -> Result<()> {
    let Arguments { image, model, labels } = Arguments::parse();
    let pixels = pixels(&image).map_err(|cause| Error::other(format!("{}: {cause}", image.display())))?;
    let read = |path: PathBuf| {
        std::fs::read_to_string(&path).map_err(|cause| Error::other(format!("{}: {cause}", path.display())))
    };
    let labels = labels.map(read).transpose()?.unwrap_or_default();

    let [mean, deviation] =
        [[0.485f32, 0.456, 0.406], [0.229, 0.224, 0.225]].map(|numbers| Tensor::from_slice(&numbers, [3]));
    let x = (Tensor::from_vec(pixels, [1, 224, 224, 3]) / 255.0 - mean) / deviation;
    let (chances, classes) = classifier::pretrained(&model)?.call(&x.permute([0, 3, 1, 2])).softmax(-1).topk(-1, 5);
    for (chance, class) in chances.to_vec::<f32>()?.into_iter().zip(classes.to_vec::<i64>()?) {
        println!("{:5.1}%  class {class} {}", 100.0 * chance, labels.lines().nth(class as usize).unwrap_or_default());
    }
    Ok(())
}
