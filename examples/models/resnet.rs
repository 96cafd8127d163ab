//! ResNet-18, from images `[batch, 3, height, width]` to the logits of 1,000 classes.

use sporecast::prelude::*;

#[derive(Cell)]
struct ConvNorm {
    conv: nn::Conv2d,
    bn: nn::BatchNorm2d,
}

impl ConvNorm {
    fn new(inputs: usize, outputs: usize, kernel: usize, stride: usize) -> Self {
        Self {
            conv: nn::Conv2d::new(inputs, outputs, kernel).stride(stride).padding(kernel / 2),
            bn: nn::BatchNorm2d::new(outputs),
        }
    }
}

impl Construct for ConvNorm {
    fn construct(&self, x: &Tensor) -> Tensor {
        self.bn.call(&self.conv.call(x))
    }
}

#[derive(Cell)]
struct Block {
    first: ConvNorm,
    second: ConvNorm,
    downsample: Option<ConvNorm>,
}

impl Block {
    fn new(inputs: usize, outputs: usize) -> Self {
        let stride = outputs / inputs;
        Self {
            first: ConvNorm::new(inputs, outputs, 3, stride),
            second: ConvNorm::new(outputs, outputs, 3, 1),
            downsample: (stride > 1).then(|| ConvNorm::new(inputs, outputs, 1, stride)),
        }
    }
}

impl Construct for Block {
    fn construct(&self, x: &Tensor) -> Tensor {
        let shortcut = self.downsample.as_ref().map_or_else(|| x.clone(), |downsample| downsample.call(x));
        (self.second.call(&self.first.call(x).relu()) + shortcut).relu()
    }
}

#[jit]
pub struct ResNet18 {
    stem: ConvNorm,
    pool: nn::MaxPool2d,
    blocks: Vec<Block>,
    fc: nn::Dense,
}

impl ResNet18 {
    pub fn new() -> Self {
        let widths = [64, 64, 64, 128, 128, 256, 256, 512, 512];
        Self {
            stem: ConvNorm::new(3, 64, 7, 2),
            pool: nn::MaxPool2d::new(3).stride(2).padding(1),
            blocks: widths.windows(2).map(|pair| Block::new(pair[0], pair[1])).collect(),
            fc: nn::Dense::new(512, 1000),
        }
    }
}

impl Construct for ResNet18 {
    fn construct(&self, images: &Tensor) -> Tensor {
        let x = self.pool.call(&self.stem.call(images).relu());
        self.fc.call(&self.blocks.iter().fold(x, |x, block| block.call(&x)).mean([2, 3]))
    }
}
