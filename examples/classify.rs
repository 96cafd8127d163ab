//! Trains a convolutional network to classify small images.

#[path = "models/digits.rs"]
mod digits;
#[path = "models/lenet.rs"]
mod lenet;

use clap::{Parser, ValueEnum};
use sporecast::data::Usage;
use sporecast::prelude::*;
use std::path::PathBuf;
use std::process::ExitCode;

/// Trains a convolutional network on the built-in 8 x 8 digits, or LeNet-5 on MNIST-format files.
#[derive(Parser)]
struct Options {
    /// A folder with the four MNIST-format files, gzipped or not
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// Passes over the training images [default: 20, or 5 with --data]
    #[arg(long)]
    epochs: Option<usize>,
    /// Trains in mixed precision
    #[arg(long, value_name = "TYPE")]
    amp: Option<Half>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Half {
    Bf16,
    F16,
}

fn digit_net() -> nn::SequentialCell {
    nn::SequentialCell::new()
        .append(nn::Conv2d::new(1, 16, 3))
        .append(nn::BatchNorm2d::new(16))
        .append(nn::ReLU)
        .append(nn::Conv2d::new(16, 32, 3).has_bias(true))
        .append(nn::ReLU)
        .append(nn::MaxPool2d::new(2))
        .append(nn::Flatten)
        .append(nn::Dropout::new(0.2))
        .append(nn::Dense::new(32 * 4 * 4, 10))
}

fn run(options: Options) -> Result<()> {
    set_seed(1);
    let ([train, test], net, epochs) = match &options.data {
        Some(folder) => {
            let parts = [data::mnist(folder, Usage::Train)?, data::mnist(folder, Usage::Test)?];
            (parts, lenet::lenet(), options.epochs.unwrap_or(5))
        }
        None => (digits::digits()?, digit_net(), options.epochs.unwrap_or(20)),
    };
    let [train_size, test_size] = [&train, &test].map(|set| set.size().unwrap_or(0));
    println!(
        "{}\n\n{train_size} images to train on, {test_size} to test on, on {}",
        net.summary(),
        Device::default_device()?
    );

    let train = train.shuffle(1).batch(64);
    let schedule = optim::Schedule::linear((epochs * train_size.div_ceil(64)).max(1), 0.0);
    let opt = optim::Adam::new(net.trainable_params(), 3e-3).schedule(schedule);
    let mut model = train::Model::new(net, ops::cross_entropy, opt).metric(train::Accuracy);
    if let Some(half) = options.amp {
        model =
            model.amp(amp::Policy::new(amp::Level::Auto, if let Half::F16 = half { DType::F16 } else { DType::BF16 }));
    }
    model.train(epochs, &train, &mut [&mut train::ProgressBar::new()])?;
    let accuracy = model.eval(&test.batch(256))?["accuracy"];
    println!("\n{}\n\ntest accuracy: {accuracy:.3}", jit::report());
    Ok(())
}

fn main() -> ExitCode {
    run(Options::parse())
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
