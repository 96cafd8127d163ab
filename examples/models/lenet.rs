//! LeNet-5, for images `[batch, 1, 28, 28]`.

use sporecast::prelude::*;

pub fn lenet() -> nn::SequentialCell {
    nn::SequentialCell::new()
        .append(nn::Conv2d::new(1, 6, 5).padding(2).has_bias(true))
        .append(nn::ReLU)
        .append(nn::MaxPool2d::new(2))
        .append(nn::Conv2d::new(6, 16, 5).padding(nn::Padding::Valid).has_bias(true))
        .append(nn::ReLU)
        .append(nn::MaxPool2d::new(2))
        .append(nn::Flatten)
        .append(nn::Dense::new(400, 120))
        .append(nn::ReLU)
        .append(nn::Dense::new(120, 84))
        .append(nn::ReLU)
        .append(nn::Dense::new(84, 10))
}
