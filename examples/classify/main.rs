//! Trains a convolutional network to classify small images.

mod data;
#[path = "../models/lenet.rs"]
mod lenet;

use clap::Parser;
use data::Images;
use sporecast::prelude::*;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

const BATCH: usize = 64;

/// Trains a convolutional network on the built-in 8 x 8 digits, or LeNet-5 on MNIST-format files.
#[derive(Parser)]
struct Options {
    /// A folder with the four MNIST-format files, gzipped or not
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// Passes over the training images [default: 20, or 5 with --data]
    #[arg(long)]
    epochs: Option<usize>,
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

/// Picking the batch, the forward pass, the backward pass and the update are one graph.
#[jit]
fn train_step(net: &nn::SequentialCell, opt: &optim::Adam, set: &Images, batch: &Tensor) -> Result<Tensor> {
    let (images, labels) = (set.pixels.index_select(0, batch), set.labels.index_select(0, batch));
    let (loss, grads) = value_and_grad(net, || ops::cross_entropy(&net.call(&images), &labels))?;
    opt.step(&grads)?;
    Ok(loss)
}

#[jit]
fn count_correct(net: &nn::SequentialCell, images: &Tensor, labels: &Tensor) -> Tensor {
    net.call(images).argmax(1).eq(labels).sum_all()
}

fn accuracy(net: &nn::SequentialCell, set: &Images) -> Result<f64> {
    net.set_train(false);
    let mut correct = 0;
    for start in (0..set.len()).step_by(256) {
        let part = |x: &Tensor| x.slice(0, start..start + 256);
        correct += count_correct(net, &part(&set.pixels), &part(&set.labels)).item::<i64>()?;
    }
    Ok(correct as f64 / set.len() as f64)
}

fn shuffled(len: usize) -> Result<Vec<i64>> {
    let (keys, mut order) = (Tensor::rand([len]).to_vec::<f32>()?, Vec::from_iter(0..len as i64));
    order.sort_by(|&a, &b| keys[a as usize].total_cmp(&keys[b as usize]));
    Ok(order)
}

fn run(options: Options) -> Result<(), Box<dyn std::error::Error>> {
    set_seed(1);
    let ((train, test), net, epochs) = match &options.data {
        Some(folder) => (data::mnist(folder)?, lenet::lenet(), options.epochs.unwrap_or(5)),
        None => (data::digits()?, digit_net(), options.epochs.unwrap_or(20)),
    };
    println!("{} images to train on, {} to test on, on {}", train.len(), test.len(), train.pixels.device());
    let opt = optim::Adam::new(net.trainable_params(), 0.0);
    for epoch in 0..epochs {
        let (start, mut total) = (Instant::now(), Tensor::zeros([]));
        opt.set_learning_rate(3e-3 * (epochs - epoch) as f64 / epochs as f64)?;
        net.set_train(true);
        for batch in shuffled(train.len())?.chunks(BATCH) {
            total += train_step(&net, &opt, &train, &Tensor::from_slice(batch, [batch.len()]))? * batch.len();
        }
        let (loss, seconds) = (total.item::<f32>()? / train.len() as f32, start.elapsed().as_secs_f64());
        println!("epoch {:2}/{epochs}: loss {loss:.4}, {seconds:.2} s", epoch + 1);
    }
    let accuracy = accuracy(&net, &test)?;
    println!("\n{}\n\ntest accuracy: {accuracy:.3}", jit::report());
    Ok(())
}

fn main() -> ExitCode {
    run(Options::parse())
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
