//! MobileNetV2, whose blocks widen the channels, filter each by itself, and narrow them again.

use sporecast::nn::{BatchNorm2d, Conv2d, SequentialCell};
use sporecast::prelude::*;

/// How much each block of a stage widens, its channels, the number of blocks, and the stride of the first.
const STAGES: [[usize; 4]; 7] =
    [[1, 16, 1, 1], [6, 24, 2, 2], [6, 32, 3, 2], [6, 64, 4, 2], [6, 96, 3, 1], [6, 160, 3, 2], [6, 320, 1, 1]];

fn activated(net: SequentialCell, conv: Conv2d, channels: usize) -> SequentialCell {
    net.append(conv).append(BatchNorm2d::new(channels)).append(nn::ReLU6)
}

#[derive(Cell)]
struct Block {
    layers: SequentialCell,
    is_residual: bool,
}

impl Construct for Block {
    fn construct(&self, x: &Tensor) -> Tensor {
        if self.is_residual { self.layers.call(x) + x } else { self.layers.call(x) }
    }
}

#[jit]
pub struct MobileNet {
    features: SequentialCell,
    head: nn::Dense,
}

impl MobileNet {
    pub fn new() -> Self {
        let (mut features, mut inputs) =
            (activated(SequentialCell::new(), Conv2d::new(3, 32, 3).stride(2).padding(1), 32), 32);
        for [factor, outputs, blocks, stride] in STAGES {
            for stride in (0..blocks).map(|block| if block == 0 { stride } else { 1 }) {
                let (wide, mut layers) = (inputs * factor, SequentialCell::new());
                if factor > 1 {
                    layers = activated(layers, Conv2d::new(inputs, wide, 1), wide);
                }
                layers = activated(layers, Conv2d::new(wide, wide, 3).stride(stride).padding(1).groups(wide), wide);
                let layers = layers.append(Conv2d::new(wide, outputs, 1)).append(BatchNorm2d::new(outputs));
                (features, inputs) =
                    (features.append(Block { layers, is_residual: stride == 1 && inputs == outputs }), outputs);
            }
        }
        Self { features: activated(features, Conv2d::new(inputs, 1280, 1), 1280), head: nn::Dense::new(1280, 1000) }
    }
}

impl Construct for MobileNet {
    fn construct(&self, x: &Tensor) -> Tensor {
        self.head.call(&self.features.call(x).mean([2, 3]))
    }
}
